//! Which client certificates `tls.client_ca` admits.
//!
//! rustls takes a trust anchor to be a name and a key, and ignores the rest of its certificate. So
//! this module picks the chains that the certificates themselves allow, and rustls verifies those.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use rustls_pki_types::{CertificateDer, TrustAnchor, UnixTime};
use tokio_rustls::rustls::client::danger::HandshakeSignatureValid;
use tokio_rustls::rustls::crypto::{self, CryptoProvider};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use tokio_rustls::rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, OtherError, RootCertStore,
    SignatureScheme,
};
use tracing::{info, warn};

use super::certificate::Certificate;
use crate::config::FileError;
use crate::config::certificates;

/// The most chains that are tried for one client, which bounds the work that a stranger can cause.
const MAX_CHAINS: usize = 32;

/// The most bytes of CAs' names that a handshake lists. TLS has room for 64 KiB, and devices less.
const MAX_HINT_BYTES: usize = 16 * 1024;

/// A reason to refuse a certificate for which rustls has no error of its own.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct CertificateRefusal(String);

fn refusal(cause: String) -> Error {
    CertificateError::Other(OtherError(Arc::new(CertificateRefusal(cause)))).into()
}

pub(super) struct ClientCa {
    /// The CAs at which a chain may end, by subject.
    roots: HashMap<Vec<u8>, Vec<Root>>,
    /// The CAs whose issuers are in the file too, and whose issuers' limits therefore bind them.
    intermediates: Vec<Certificate>,
    /// The certificates that admit their own holders with no chain.
    pinned: HashSet<Vec<u8>>,
    hints: Vec<DistinguishedName>,
    provider: Arc<CryptoProvider>,
}

struct Root {
    certificate: Certificate,
    anchor: TrustAnchor<'static>,
}

impl ClientCa {
    pub fn load(path: &Path, provider: Arc<CryptoProvider>) -> Result<Self, FileError> {
        let entries = read(path)?;
        report(path, &entries);
        let authorities = entries.iter().filter(|entry| entry.is_ca);
        let names: HashSet<_> = authorities.map(|ca| ca.subject.clone()).collect();
        let mut this = Self {
            roots: HashMap::new(),
            intermediates: Vec::new(),
            pinned: HashSet::new(),
            hints: hints(&entries),
            provider,
        };
        for entry in entries {
            if entry.is_ca && !entry.is_self_issued() && names.contains(&entry.issuer) {
                this.intermediates.push(entry);
                continue;
            }
            this.pinned.insert(entry.der.to_vec());
            if entry.is_ca {
                let mut store = RootCertStore::empty();
                let added = store.add(entry.der.clone());
                added
                    .map_err(|error| FileError::new(path, format!("{:?}: {error}", entry.name)))?;
                let namesakes = this.roots.entry(entry.subject.clone()).or_default();
                namesakes.push(Root {
                    certificate: entry,
                    anchor: store.roots.remove(0),
                });
            }
        }
        Ok(this)
    }

    /// Tries the chains whose names fit, shortest first.
    fn verify_any_chain(
        &self,
        client: &Certificate,
        sent: &[Certificate],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let mut failure = None;
        let mut chains = vec![Vec::<&Certificate>::new()];
        let mut tried = 0;
        while let Some(chain) = chains.get(tried).cloned() {
            tried += 1;
            let issuer = &chain.last().unwrap_or(&client).issuer;
            if let Some(roots) = self.roots.get(issuer) {
                match self.verify_chain(client, &chain, roots, now) {
                    Ok(verified) => return Ok(verified),
                    Err(error) => failure = Some(error),
                }
            }
            // No name comes twice, so that rustls has only this one path to try.
            if chain.iter().all(|link| link.subject != *issuer) {
                let known = sent.iter().chain(&self.intermediates);
                let issuers = known.filter(|ca| ca.is_ca && ca.subject == *issuer);
                let longer = issuers.map(|ca| [&chain[..], &[ca]].concat());
                chains.extend(longer.take(MAX_CHAINS - chains.len()));
            }
        }
        Err(failure.unwrap_or(CertificateError::UnknownIssuer.into()))
    }

    fn verify_chain(
        &self,
        client: &Certificate,
        chain: &[&Certificate],
        roots: &[Root],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let path_len = chain.iter().filter(|ca| !ca.is_self_issued()).count();
        let (mut store, mut failure) = (RootCertStore::empty(), None);
        for root in roots {
            match check_root(&root.certificate, path_len, now) {
                Ok(()) => store.roots.push(root.anchor.clone()),
                Err(error) => failure = Some(error),
            }
        }
        if let Some(error) = failure.filter(|_| store.is_empty()) {
            return Err(error);
        }
        let chain: Vec<_> = chain.iter().map(|ca| ca.der[..].into()).collect();
        WebPkiClientVerifier::builder_with_provider(store.into(), Arc::clone(&self.provider))
            .build()
            .map_err(|error| Error::General(error.to_string()))?
            .verify_client_cert(&client.der, &chain, now)
    }
}

fn check_root(root: &Certificate, path_len: usize, now: UnixTime) -> Result<(), Error> {
    check_validity(root, now)?;
    if path_len > root.max_path_len {
        let (name, most) = (&root.name, root.max_path_len);
        return Err(refusal(format!(
            "the chain has more intermediates than the CA {name:?} allows (pathlen:{most})"
        )));
    }
    Ok(())
}

fn check_validity(entry: &Certificate, now: UnixTime) -> Result<(), Error> {
    if entry.is_valid_at(now) {
        return Ok(());
    }
    let (from, until) = (entry.validity.not_before, entry.validity.not_after);
    Err(refusal(format!(
        "{:?} in tls.client_ca has expired or is not yet valid: it runs from {from} to {until}",
        entry.name
    )))
}

fn read(path: &Path) -> Result<Vec<Certificate>, FileError> {
    let parse = |(der, number): (_, usize)| {
        Certificate::parse(&der)
            .map_err(|error| FileError::new(path, format!("bad certificate {number}: {error}")))
    };
    let numbered = certificates(path)?.into_iter().zip(1..);
    numbered.map(parse).collect()
}

/// The name of a certificate in the file that has no issuer there. Caddis trusts such a one, and
/// OpenSSL by default does not.
pub(crate) fn entry_without_root(path: &Path) -> Result<Option<String>, FileError> {
    let entries = read(path)?;
    let authorities = entries.iter().filter(|entry| entry.is_ca);
    let names: HashSet<_> = authorities.map(|ca| &ca.subject).collect();
    let is_rootless = |it: &&Certificate| !it.is_self_issued() && !names.contains(&it.issuer);
    Ok(entries.iter().find(is_rootless).map(|it| it.name.clone()))
}

/// Logs the entries that do less than an operator may expect, in one line for each kind.
fn report(file: &Path, entries: &[Certificate]) {
    let mut others = entries.iter().filter(|entry| !entry.is_ca);
    if let Some(first) = others.next() {
        info!(
            ?file,
            count = 1 + others.count(),
            first = first.name,
            "some certificates are not CAs for clients, so each admits only itself"
        );
    }
    let now = UnixTime::now();
    let mut stale = entries.iter().filter(|entry| !entry.is_valid_at(now));
    if let Some(first) = stale.next() {
        warn!(
            ?file,
            count = 1 + stale.count(),
            first = first.name,
            "some certificates are out of date, so they admit nobody"
        );
    }
}

/// The issuers by which a client chooses among its certificates. With none, it may send any.
fn hints(entries: &[Certificate]) -> Vec<DistinguishedName> {
    let issuers = entries.iter().map(|entry| match entry.is_ca {
        true => &entry.subject,
        false => &entry.issuer,
    });
    let names: HashSet<_> = issuers.collect();
    if names.iter().map(|name| name.len()).sum::<usize>() > MAX_HINT_BYTES {
        return Vec::new();
    }
    names.into_iter().map(|name| name.clone().into()).collect()
}

impl ClientCertVerifier for ClientCa {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.hints
    }

    fn verify_client_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let client = Certificate::parse(end_entity).map_err(|_| CertificateError::BadEncoding)?;
        if !client.is_for_clients {
            let cause = "its key usage, or another extension, does not allow a TLS client's login";
            return Err(refusal(cause.to_owned()));
        }
        if self.pinned.contains(&end_entity[..]) {
            // The handshake's signature, which is checked below, proves that the client has the key.
            return check_validity(&client, now).map(|()| ClientCertVerified::assertion());
        }
        let sent: Vec<_> = intermediates.iter().flat_map(Certificate::parse).collect();
        self.verify_any_chain(&client, &sent, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let algorithms = &self.provider.signature_verification_algorithms;
        crypto::verify_tls12_signature(message, certificate, signature, algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let algorithms = &self.provider.signature_verification_algorithms;
        crypto::verify_tls13_signature(message, certificate, signature, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        let algorithms = &self.provider.signature_verification_algorithms;
        algorithms.supported_schemes()
    }
}

impl fmt::Debug for ClientCa {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("ClientCa").finish_non_exhaustive()
    }
}
