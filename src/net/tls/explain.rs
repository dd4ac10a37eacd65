//! Why a handshake failed, and what to do about it, in words for an operator.

use std::io;

use tokio_rustls::rustls::{
    AlertDescription, CertificateError, Error, InvalidMessage, PeerIncompatible,
};

use super::client_ca::CertificateRefusal;

const USE_A_PROXY: &str = "update the client, or put a TLS proxy in front (docs/proxies.md)";

/// `has_common_suite` is whether the client offered any cipher suite that Caddis has, for any key.
pub(super) fn explain(error: io::Error, has_common_suite: bool) -> io::Error {
    let Some(cause) = error.get_ref().and_then(|inner| inner.downcast_ref()) else {
        return error;
    };
    let words = match cause {
        Error::InvalidCertificate(CertificateError::Other(cause))
            if cause.0.is::<CertificateRefusal>() =>
        {
            format!("the client's certificate is refused: {cause}")
        }
        Error::NoCertificatesPresented => {
            "the client sent no certificate, and this listener needs one (tls.client_ca)".to_owned()
        }
        Error::InvalidMessage(InvalidMessage::InvalidContentType) => {
            "the client is not speaking TLS".to_owned()
        }
        Error::AlertReceived(
            alert @ (AlertDescription::UnknownCA
            | AlertDescription::BadCertificate
            | AlertDescription::CertificateUnknown
            | AlertDescription::CertificateExpired
            | AlertDescription::UnsupportedCertificate),
        ) => format!(
            "the client does not trust the broker's certificate ({alert:?}); check the client's CA \
             file, clock and host name, and that tls.cert or tls.chain holds any intermediates"
        ),
        Error::PeerIncompatible(lack) => incompatibility(lack, has_common_suite),
        other => other.to_string(),
    };
    io::Error::new(error.kind(), format!("TLS failed: {words}"))
}

fn incompatibility(lack: &PeerIncompatible, has_common_suite: bool) -> String {
    use PeerIncompatible::*;
    match lack {
        // That extension came with TLS 1.2, and rustls misses it before it looks at the version.
        Tls12NotOffered | Tls12NotOfferedOrEnabled | SignatureAlgorithmsExtensionRequired => {
            format!("the client knows neither TLS 1.3 nor all of 1.2; {USE_A_PROXY}")
        }
        _ if !has_common_suite => format!(
            "the client has only old cipher suites, such as CBC ones, and Caddis needs ECDHE with \
             AES-GCM or ChaCha20; {USE_A_PROXY}"
        ),
        NoCipherSuitesInCommon | NoSignatureSchemesInCommon => {
            "the client cannot use the kind of key in tls.key; most such clients need an RSA \
             certificate, which `caddis cert --rsa` makes"
                .to_owned()
        }
        NoKxGroupsInCommon => {
            format!("the client has none of the curves X25519, P-256 and P-384; {USE_A_PROXY}")
        }
        other => format!("the client lacks a part of TLS ({other:?}); {USE_A_PROXY}"),
    }
}
