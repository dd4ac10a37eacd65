//! Reading certificate revocation lists.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use rustls_pki_types::pem::PemObject;
use rustls_pki_types::{CertificateRevocationListDer, UnixTime};
use tracing::warn;
use x509_parser::extensions::{ParsedExtension, X509Extension};
use x509_parser::oid_registry::OID_X509_EXT_DELTA_CRL_INDICATOR;
use x509_parser::parse_x509_crl;
use x509_parser::time::ASN1Time;

use super::certificate::{Certificate, CertificateId, locations};
use super::signature::verify_issuer;
use crate::config::{FileError, read_pem};

/// The lists of one file, by their issuers' names.
#[derive(Default)]
pub(super) struct RevocationLists(HashMap<Vec<u8>, RevocationList>);

/// What all of one issuer's lists say.
#[derive(Default)]
struct RevocationList {
    issuer_name: String,
    serials: HashSet<Vec<u8>>,
    /// A client outside all of these may be revoked by a list that the file lacks.
    scopes: Vec<ListScope>,
    /// When the newest of them is due to be replaced.
    next_update: Option<ASN1Time>,
    has_warned: AtomicBool,
}

/// The clients of whom one list has every revocation.
struct ListScope {
    /// The key that signed it, if that is known. Two CAs may have one name.
    signer: Option<Vec<u8>>,
    /// If the CA splits its list, the names by which certificates refer to this part.
    locations: Option<Vec<String>>,
}

impl ListScope {
    /// It is `None` for a list that can only add to another, such as a delta (RFC 5280, 5.2).
    fn of(extensions: &[X509Extension<'_>], signer: Option<Vec<u8>>) -> Option<Self> {
        let mut point = None;
        for extension in extensions {
            match extension.parsed_extension() {
                ParsedExtension::IssuingDistributionPoint(it)
                    if !it.only_contains_ca_certs
                        && !it.only_contains_attribute_certs
                        && it.only_some_reasons.is_none() =>
                {
                    point = it.distribution_point.as_ref();
                }
                ParsedExtension::IssuingDistributionPoint(_) => return None,
                ParsedExtension::AuthorityKeyIdentifier(_) => {}
                _ if extension.critical || extension.oid == OID_X509_EXT_DELTA_CRL_INDICATOR => {
                    return None;
                }
                _ => {}
            }
        }
        let locations = point.map(locations);
        Some(Self { signer, locations })
    }

    fn is_from(&self, ca: &Certificate) -> bool {
        self.signer.as_ref().is_none_or(|key| *key == ca.key)
    }

    fn holds(&self, client: &Certificate) -> bool {
        let is_named = |it: &String| client.list_locations.contains(it);
        (self.locations.as_ref()).is_none_or(|names| names.iter().any(is_named))
    }
}

/// The lists in a file that holds one in DER, or any number in PEM.
pub(crate) fn read_crls(path: &Path) -> Result<Vec<Vec<u8>>, FileError> {
    let text = read_pem(path)?;
    let blocks = CertificateRevocationListDer::pem_slice_iter(text.as_bytes());
    let lists: Result<Vec<_>, _> = blocks.map(|der| der.map(|der| der.to_vec())).collect();
    match lists.map_err(|_| FileError::new(path, "a PEM block is cut short or damaged"))? {
        none if none.is_empty() => {
            let der = fs::read(path).map_err(|error| FileError::new(path, error))?;
            Ok(vec![der])
        }
        lists => Ok(lists),
    }
}

impl RevocationLists {
    /// `trusted` are the certificates of `tls.client_ca`.
    pub fn load(file: &Path, trusted: &[Certificate]) -> Result<Self, FileError> {
        let mut lists = Self::default();
        for der in read_crls(file)? {
            let added = lists.add(&der, trusted);
            added.map_err(|cause| FileError::new(file, cause))?;
        }
        let authorities = trusted.iter().filter(|it| it.is_ca);
        let mut unlisted = authorities.filter(|ca| lists.list_from(ca, |_| true).is_none());
        if let Some(first) = unlisted.next() {
            warn!(
                ?file,
                count = 1 + unlisted.count(),
                first = first.name,
                "some CAs have no revocation list, so the clients that they signed are refused"
            );
        }
        let now = UnixTime::now();
        lists.0.values().for_each(|it| it.warn_if_expired(now));
        Ok(lists)
    }

    /// Adds a list. One whose issuer only clients send cannot be checked here, and is believed as
    /// the file that holds it is.
    pub fn add(&mut self, der: &[u8], trusted: &[Certificate]) -> Result<(), String> {
        let Ok(([], crl)) = parse_x509_crl(der) else {
            return Err("holds no revocation list in PEM or DER, or a damaged one".to_owned());
        };
        let (issuer, name) = (crl.issuer().as_raw(), crl.issuer().to_string());
        let namesakes = trusted.iter().filter(|ca| ca.subject == issuer);
        let verdicts = namesakes.map(|ca| verify_issuer(der, &ca.key).map(|()| ca.key.clone()));
        let signer = (verdicts.reduce(Result::or).transpose())
            .map_err(|fault| format!("the signature of {name:?} on its list {fault}"))?;
        let list = self.0.entry(issuer.to_vec()).or_default();
        list.scopes.extend(ListScope::of(crl.extensions(), signer));
        for entry in crl.iter_revoked_certificates() {
            // Such an extension gives the entries to another issuer, whose clients would get in.
            if entry.iter_extensions().any(|extension| extension.critical) {
                return Err(format!("the list of {name:?} speaks for other CAs"));
            }
            list.serials.insert(entry.serial().to_bytes_be());
        }
        list.next_update = list.next_update.max(crl.next_update());
        list.issuer_name = name;
        Ok(())
    }

    pub fn revokes(&self, id: &CertificateId) -> bool {
        (self.0.get(&id.issuer)).is_some_and(|list| list.serials.contains(&id.serial))
    }

    /// What a CA has revoked, if one of its lists has a scope that is `wanted`.
    fn list_from(
        &self,
        ca: &Certificate,
        wanted: impl Fn(&ListScope) -> bool,
    ) -> Option<&RevocationList> {
        let list = self.0.get(&ca.subject);
        list.filter(|list| list.scopes.iter().any(|it| it.is_from(ca) && wanted(it)))
    }

    /// Judges a verified chain. As in OpenSSL, whoever signed for the client must have a list.
    pub fn check(&self, chain: &[&Certificate], now: UnixTime) -> Result<(), String> {
        if let Some(revoked) = chain.iter().find(|link| self.revokes(&link.id)) {
            return Err(format!("{:?} is revoked (tls.crl)", revoked.name));
        }
        if let [client, issuer, ..] = chain {
            let list = (self.list_from(issuer, |it| it.holds(client))).ok_or_else(|| {
                let (client, issuer) = (&client.name, &issuer.name);
                format!("tls.crl has no list from {issuer:?} that covers its client {client:?}")
            })?;
            list.warn_if_expired(now);
        }
        Ok(())
    }
}

impl RevocationList {
    /// Refusing an expired list would shut a whole fleet out, and ignoring it would let thieves in.
    fn warn_if_expired(&self, now: UnixTime) {
        if let Some(due) = self.next_update
            && due.timestamp() < now.as_secs().cast_signed()
            && !self.has_warned.swap(true, Ordering::Relaxed)
        {
            warn!(
                issuer = self.issuer_name,
                %due,
                "a revocation list has expired, and stays in force until tls.crl has a new one"
            );
        }
    }
}
