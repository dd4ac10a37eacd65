//! Signatures on certificates, revocation lists and handshakes. webpki does the mathematics.
//!
//! Keys are given bare, because webpki's own parsers refuse the X.509 v1 certificates and lists
//! that `openssl` makes by default.

use rustls_pki_types::{SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer};
use webpki::{ALL_VERIFICATION_ALGS, RawPublicKeyEntity};
use x509_parser::asn1_rs::{Any, FromDer};
use x509_parser::public_key::PublicKey;
use x509_parser::x509::SubjectPublicKeyInfo;

const SHORTEST_RSA_BITS: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum SignatureError {
    #[error("uses a scheme that is not accepted, such as SHA-1; sign it again with -sha256")]
    Algorithm,
    #[error("is by a key that is not RSA of 2048 bits or more, P-256, P-384, P-521 or Ed25519")]
    Key,
    #[error("was made with another key")]
    Mismatch,
}

/// Checks a certificate or a revocation list against its issuer's `SubjectPublicKeyInfo`.
pub(crate) fn verify_issuer(der: &[u8], key: &[u8]) -> Result<(), SignatureError> {
    let [content, algorithm, signature] = signed_parts(der).ok_or(SignatureError::Mismatch)?;
    let known = ALL_VERIFICATION_ALGS.iter().copied();
    let named = known.filter(|it| it.signature_alg_id().as_ref() == algorithm);
    verify(named, key, content, signature)
}

/// Checks a signature by whichever of `algorithms` is for this kind of key.
pub(super) fn verify<'a>(
    algorithms: impl Iterator<Item = &'a dyn SignatureVerificationAlgorithm>,
    key: &[u8],
    message: &[u8],
    signature: &[u8],
) -> Result<(), SignatureError> {
    let der = SubjectPublicKeyInfoDer::from(key);
    let signer = RawPublicKeyEntity::try_from(&der).map_err(|_| SignatureError::Key)?;
    let mut failure = SignatureError::Algorithm;
    for algorithm in algorithms {
        match signer.verify_signature(algorithm, message, signature) {
            Ok(()) => return Ok(()),
            Err(webpki::Error::InvalidSignatureForPublicKey) if !is_short_rsa(key) => {
                return Err(SignatureError::Mismatch);
            }
            Err(_) => failure = SignatureError::Key,
        }
    }
    Err(failure)
}

/// What was signed, the content of the algorithm's identifier, and the signature (RFC 5280, 4.1).
fn signed_parts(der: &[u8]) -> Option<[&[u8]; 3]> {
    let (_, whole) = Any::from_der(der).ok()?;
    let (rest, _) = Any::from_der(whole.data).ok()?;
    let content = &whole.data[..whole.data.len() - rest.len()];
    let (rest, algorithm) = Any::from_der(rest).ok()?;
    let (_, bits) = Any::from_der(rest).ok()?;
    // A BIT STRING starts with its number of unused bits.
    Some([content, algorithm.data, bits.data.strip_prefix(&[0])?])
}

fn is_short_rsa(key: &[u8]) -> bool {
    SubjectPublicKeyInfo::from_der(key).is_ok_and(|(_, info)| {
        matches!(info.parsed(), Ok(PublicKey::RSA(rsa)) if rsa.key_size() < SHORTEST_RSA_BITS)
    })
}
