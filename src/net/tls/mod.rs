//! TLS: loading certificates and keys, and learning who a client's certificate names.

mod certificate;
mod client_ca;

use std::io;
use std::path::Path;
use std::sync::Arc;

use tokio_rustls::rustls::crypto::{CryptoProvider, aws_lc_rs};
use tokio_rustls::rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use tokio_rustls::rustls::sign::{CertifiedKey, SigningKey, SingleCertAndKey};
use tokio_rustls::rustls::{self, CertificateError, ServerConfig, ServerConnection};
use tracing::warn;
use x509_parser::parse_x509_certificate;

use crate::auth::Identity;
use crate::config::{FileError, Tls, certificates, private_key};
use crate::mqtt::topic::is_clean_text;
pub(crate) use client_ca::entry_without_root;
use client_ca::{CertificateRefusal, ClientCa};

/// The most that encryption adds to a record, which rustls leaves out of its own limit.
const CIPHER_OVERHEAD: usize = 24;
/// How much is encrypted ahead for a client that does not read. It is a copy of its own.
pub(super) const UNSENT_BYTES: usize = 32 << 10;

/// Reads a listener's files. No ALPN is offered, as that would shut out clients that name a
/// protocol of their own.
pub(crate) fn load(tls: &Tls) -> Result<Arc<ServerConfig>, FileError> {
    let provider = Arc::new(aws_lc_rs::default_provider());
    let verifier = match &tls.client_ca {
        Some(path) => Arc::new(ClientCa::load(path, Arc::clone(&provider))?),
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let own = SingleCertAndKey::from(certified_key(tls, &provider)?);
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|error| FileError::new(&tls.cert, error))?
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(Arc::new(own));
    config.max_fragment_size = tls.max_fragment_size.map(|size| size - CIPHER_OVERHEAD);
    if tls.client_ca.is_some() {
        // A resumed session skips the verifier, and each one hands out tickets for the next.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
    }
    Ok(Arc::new(config))
}

/// Compares the keys itself, because rustls's own check refuses the X.509 v1 certificates that
/// Mosquitto's recipe makes.
fn certified_key(tls: &Tls, provider: &CryptoProvider) -> Result<CertifiedKey, FileError> {
    let chain = certificates(&tls.cert)?;
    let key = signing_key(&tls.key, provider)?;
    let (_, own) = parse_x509_certificate(&chain[0])
        .map_err(|error| FileError::new(&tls.cert, format_args!("bad certificate: {error}")))?;
    if key
        .public_key()
        .is_some_and(|k| *k != *own.public_key().raw)
    {
        let cert = tls.cert.display();
        let cause = format!("this is not the key of the first certificate in {cert}");
        return Err(FileError::new(&tls.key, cause));
    }
    let validity = own.validity();
    if !validity.is_valid() {
        warn!(
            file = ?tls.cert, from = %validity.not_before, until = %validity.not_after,
            "the certificate is out of date, so clients will refuse it"
        );
    }
    Ok(CertifiedKey::new(chain, key))
}

fn signing_key(path: &Path, provider: &CryptoProvider) -> Result<Arc<dyn SigningKey>, FileError> {
    let cause = "the key is not RSA of 2048 to 4096 bits, P-256, P-384 or Ed25519";
    let loaded = provider.key_provider.load_private_key(private_key(path)?);
    loaded.map_err(|_| FileError::new(path, cause))
}

/// The user that the client's certificate names, or `None` if none was asked for.
pub(super) fn certified_user(session: &ServerConnection) -> io::Result<Option<Identity>> {
    let Some(certificate) = session.peer_certificates().and_then(<[_]>::first) else {
        return Ok(None);
    };
    let (_, certificate) = parse_x509_certificate(certificate).map_err(io::Error::other)?;
    let name = certificate.subject().iter_common_name().next();
    match name.and_then(|name| name.as_str().ok()) {
        Some(name) if !name.is_empty() && is_clean_text(name) => {
            Ok(Some(Identity::Certificate(name.into())))
        }
        _ => Err(io::Error::other(
            "the client's certificate has no common name (CN) to serve as its user name",
        )),
    }
}

/// Why a handshake failed, with the cure where rustls's words do not suggest it.
pub(super) fn explain(error: &io::Error) -> String {
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(CertificateError::Other(cause)))
            if cause.0.is::<CertificateRefusal>() =>
        {
            format!("invalid peer certificate: {cause}")
        }
        // The cause is a type of webpki's that rustls does not export.
        Some(rustls::Error::InvalidCertificate(cause))
            if format!("{cause:?}").contains("UnsupportedCertVersion") =>
        {
            "the client's certificate is X.509 v1; sign it again as v3, by giving \
             `openssl x509 -req` an -extfile that holds extendedKeyUsage=clientAuth"
                .to_owned()
        }
        Some(rustls::Error::InvalidMessage(rustls::InvalidMessage::InvalidContentType)) => {
            "the client is not speaking TLS".to_owned()
        }
        _ => error.to_string(),
    }
}
