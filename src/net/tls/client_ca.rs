//! Which client certificates `tls.client_ca` admits.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use rustls_pki_types::{CertificateDer, UnixTime};
use tokio_rustls::rustls::client::danger::HandshakeSignatureValid;
use tokio_rustls::rustls::crypto::{self, WebPkiSupportedAlgorithms};
use tokio_rustls::rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use tokio_rustls::rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, OtherError, SignatureScheme,
};
use tracing::{info, warn};

use super::certificate::Certificate;
use super::revocation::{RevocationWatch, Revocations};
use super::{chain, signature};
use crate::config::{FileError, certificates};

/// The most chains that are tried for one client, which bounds the work that a stranger can cause.
const MAX_CHAINS: usize = 32;

/// The most bytes of CAs' names that a handshake lists. TLS has room for 64 KiB, and devices less.
const MAX_HINT_BYTES: usize = 16 * 1024;

/// Why a certificate is refused. rustls's own errors have no room to say whose it is.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct CertificateRefusal(String);

fn refusal(cause: String) -> Error {
    CertificateError::Other(OtherError(Arc::new(CertificateRefusal(cause)))).into()
}

pub(super) struct ClientCa {
    /// The CAs at which a chain may end, by subject.
    roots: HashMap<Vec<u8>, Vec<Certificate>>,
    /// The CAs whose issuers are in the file too, and whose issuers' limits therefore bind them.
    intermediates: Vec<Certificate>,
    /// The certificates that admit their own holders with no chain.
    pinned: HashSet<Vec<u8>>,
    revocations: Option<Arc<Revocations>>,
    hints: Vec<DistinguishedName>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ClientCa {
    pub fn load(
        path: &Path,
        revocations: Option<Arc<Revocations>>,
        algorithms: WebPkiSupportedAlgorithms,
    ) -> Result<Self, FileError> {
        let entries = read(path)?;
        report(path, &entries);
        let authorities = entries.iter().filter(|entry| entry.is_ca);
        let names: HashSet<_> = authorities.map(|ca| ca.subject.clone()).collect();
        let mut this = Self {
            roots: HashMap::new(),
            intermediates: Vec::new(),
            pinned: HashSet::new(),
            hints: hints(&entries),
            revocations,
            algorithms,
        };
        for entry in entries {
            if entry.is_ca && !entry.is_self_issued() && names.contains(&entry.id.issuer) {
                this.intermediates.push(entry);
                continue;
            }
            this.pinned.insert(entry.der.to_vec());
            if entry.is_ca {
                let namesakes = this.roots.entry(entry.subject.clone()).or_default();
                namesakes.push(entry);
            }
        }
        Ok(this)
    }

    /// The user of a client whose handshake has succeeded, and a watch if its chain can be revoked.
    pub fn admit(
        &self,
        presented: &[CertificateDer<'_>],
    ) -> Result<(Arc<str>, Option<RevocationWatch>), String> {
        let (client, sent) = presented.split_first().ok_or("there is no certificate")?;
        let client = parse_client(client)?;
        let user = client.user.clone().ok_or_else(|| {
            let name = &client.name;
            format!("the certificate {name:?} has no common name (CN) in UTF-8 to be its user name")
        })?;
        let Some(revocations) = &self.revocations else {
            return Ok((user, None));
        };
        // rustls does not keep the chain that it was shown to be good.
        let sent = parse_intermediates(sent);
        let chain = self.find_chain(&client, &sent, UnixTime::now())?;
        Ok((user, Some(revocations.watch(&chain))))
    }

    /// Tries the chains whose names fit, shortest first, and gives the first that holds.
    fn find_chain<'a>(
        &'a self,
        client: &'a Certificate,
        sent: &'a [Certificate],
        now: UnixTime,
    ) -> Result<Vec<&'a Certificate>, String> {
        if self.pinned.contains(&client.der[..]) {
            // The handshake's signature proves that the client has the key.
            return self.verify(vec![client], now);
        }
        let (name, issuer) = (&client.name, &client.issuer_name);
        let mut failure = format!(
            "{name:?} is signed by {issuer:?}, which leads to no CA in tls.client_ca; add that CA, \
             or have the client send its intermediates"
        );
        let mut chains = vec![vec![client]];
        let mut tried = 0;
        while let Some(chain) = chains.get(tried).cloned() {
            tried += 1;
            let issuer = &chain[chain.len() - 1].id.issuer;
            let ending_with = |ca: &'a Certificate| [&chain[..], &[ca]].concat();
            for root in self.roots.get(issuer).into_iter().flatten() {
                match self.verify(ending_with(root), now) {
                    Ok(chain) => return Ok(chain),
                    Err(cause) => failure = cause,
                }
            }
            // No CA's name comes twice, so that a chain cannot go round in a circle.
            if chain[1..].iter().all(|ca| ca.subject != *issuer) {
                let known = sent.iter().chain(&self.intermediates);
                let issuers = known.filter(|ca| ca.is_intermediate && ca.subject == *issuer);
                chains.extend(issuers.map(ending_with).take(MAX_CHAINS - chains.len()));
            }
        }
        Err(failure)
    }

    fn verify<'a>(
        &self,
        chain: Vec<&'a Certificate>,
        now: UnixTime,
    ) -> Result<Vec<&'a Certificate>, String> {
        chain::verify(&chain, now)?;
        if let Some(revocations) = &self.revocations {
            revocations.lists.read().check(&chain, now)?;
        }
        Ok(chain)
    }
}

fn parse_client(der: &CertificateDer<'_>) -> Result<Certificate, String> {
    let client = Certificate::parse(der).map_err(|error| format!("it is malformed ({error})"))?;
    if !client.is_for_clients {
        let name = &client.name;
        return Err(format!(
            "the key usage of {name:?}, or another extension, does not allow a TLS client's login"
        ));
    }
    Ok(client)
}

fn parse_intermediates(sent: &[CertificateDer<'_>]) -> Vec<Certificate> {
    sent.iter().flat_map(Certificate::parse).collect()
}

pub(super) fn read(path: &Path) -> Result<Vec<Certificate>, FileError> {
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
    let is_rootless = |it: &&Certificate| !it.is_self_issued() && !names.contains(&it.id.issuer);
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
        false => &entry.id.issuer,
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
        let client = parse_client(end_entity).map_err(refusal)?;
        let sent = parse_intermediates(intermediates);
        self.find_chain(&client, &sent, now).map_err(refusal)?;
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let client = parse_client(certificate).map_err(refusal)?;
        let schemes = self.algorithms.mapping.iter();
        let named = schemes.filter(|(scheme, _)| *scheme == signed.scheme);
        let algorithms = named.flat_map(|(_, algorithms)| algorithms.iter().copied());
        signature::verify(algorithms, &client.key, message, signed.signature())
            .map(|()| HandshakeSignatureValid::assertion())
            .map_err(|_| unproven(&client))
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let client = parse_client(certificate).map_err(refusal)?;
        let key = client.key[..].into();
        crypto::verify_tls13_signature_with_raw_key(message, &key, signed, &self.algorithms)
            .map_err(|_| unproven(&client))
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn unproven(client: &Certificate) -> Error {
    refusal(format!(
        "the client does not have the key of {:?}, or that key is not RSA of 2048 bits or more, \
         P-256, P-384, P-521 or Ed25519",
        client.name
    ))
}

impl fmt::Debug for ClientCa {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("ClientCa").finish_non_exhaustive()
    }
}
