//! The broker's own certificate, with its key and its chain.

use std::path::Path;
use std::sync::Arc;

use rustls_pki_types::CertificateDer;
use tokio_rustls::rustls::crypto::CryptoProvider;
use tokio_rustls::rustls::sign::{CertifiedKey, SigningKey};
use tracing::warn;
use x509_parser::parse_x509_certificate;

use super::certificate::Certificate;
use super::signature::verify_issuer;
use crate::config::{FileError, Tls, certificates, private_key};

/// Compares the keys itself, because rustls's own check refuses the X.509 v1 certificates that
/// Mosquitto's recipe makes.
pub(super) fn load(tls: &Tls, provider: &CryptoProvider) -> Result<CertifiedKey, FileError> {
    let mut chain = certificates(&tls.cert)?;
    if let Some(file) = &tls.chain {
        complete(&mut chain, &certificates(file)?);
    }
    let key = signing_key(&tls.key, provider)?;
    let (_, own) = parse_x509_certificate(&chain[0])
        .map_err(|error| FileError::new(&tls.cert, format_args!("bad certificate: {error}")))?;
    if (key.public_key()).is_some_and(|it| *it != *own.public_key().raw) {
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

/// Appends the issuers that are in `pool`, as OpenSSL does, but not the root, which clients have.
fn complete(chain: &mut Vec<CertificateDer<'static>>, pool: &[CertificateDer<'static>]) {
    let mut pool = Vec::from_iter(pool.iter().flat_map(Certificate::parse));
    pool.retain(|it| !it.is_self_issued() && !chain.contains(&it.der));
    // Of a CA's renewals, the one that lasts longest is found first.
    pool.sort_by_key(|it| std::cmp::Reverse(it.validity.not_after));
    while let Some(Ok(last)) = chain.last().map(Certificate::parse)
        && let Some(issuer) = pool.iter().position(|ca| {
            ca.subject == last.id.issuer && verify_issuer(&last.der, &ca.key).is_ok()
        })
    {
        chain.push(pool.remove(issuer).der);
    }
}

fn signing_key(path: &Path, provider: &CryptoProvider) -> Result<Arc<dyn SigningKey>, FileError> {
    let cause = "the key is not RSA of 2048 to 8192 bits, P-256, P-384, P-521 or Ed25519";
    let loaded = provider.key_provider.load_private_key(private_key(path)?);
    loaded.map_err(|_| FileError::new(path, cause))
}
