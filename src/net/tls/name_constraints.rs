//! Whether a client's names are within those that its CAs may sign for.
//!
//! webpki checks alternative names. RFC 5280 and OpenSSL also hold the subject to the constraints,
//! which is done here.

use rustls_pki_types::{CertificateDer, UnixTime};
use webpki::{ALL_VERIFICATION_ALGS, EndEntityCert, KeyUsage, anchor_from_trusted_cert};
use x509_parser::extensions::{GeneralName, GeneralSubtree, NameConstraints};
use x509_parser::prelude::X509Certificate;

use super::certificate::Certificate;

/// The part of a CA's name constraints that bears on a subject.
pub(super) struct SubjectLimits {
    permitted_hosts: Vec<String>,
    excluded_hosts: Vec<String>,
    limits_email: bool,
}

/// The names in a subject that constraints apply to.
pub(super) struct SubjectNames {
    /// The common names that look like a host's, unless an alternative name takes their place.
    hosts: Vec<String>,
    has_email: bool,
}

impl SubjectLimits {
    pub fn of(constraints: &NameConstraints<'_>) -> Self {
        let subtrees = [
            &constraints.permitted_subtrees,
            &constraints.excluded_subtrees,
        ];
        let [permitted_hosts, excluded_hosts] = subtrees.map(|list| {
            let hosts = list.iter().flatten().filter_map(|it| match it.base {
                GeneralName::DNSName(host) => Some(host.to_ascii_lowercase()),
                _ => None,
            });
            hosts.collect()
        });
        let is_email = |it: &GeneralSubtree<'_>| matches!(it.base, GeneralName::RFC822Name(_));
        Self {
            permitted_hosts,
            excluded_hosts,
            limits_email: subtrees.into_iter().flatten().flatten().any(is_email),
        }
    }

    /// Like webpki, this takes no email address to be within a constraint.
    fn allow(&self, names: &SubjectNames) -> bool {
        let allows_host = |host: &String| {
            let is_under = |base: &String| is_in_domain(host, base);
            (self.permitted_hosts.is_empty() || self.permitted_hosts.iter().any(is_under))
                && !self.excluded_hosts.iter().any(is_under)
        };
        !(self.limits_email && names.has_email) && names.hosts.iter().all(allows_host)
    }
}

impl SubjectNames {
    pub fn of(x509: &X509Certificate<'_>) -> Self {
        let is_host = |name: &GeneralName<'_>| matches!(name, GeneralName::DNSName(_));
        let alternatives = x509.subject_alternative_name().ok().flatten();
        let is_replaced = alternatives.is_some_and(|it| it.value.general_names.iter().any(is_host));
        let common_names = x509.subject().iter_common_name().filter(|_| !is_replaced);
        let texts = common_names.map(|it| String::from_utf8_lossy(it.attr_value().data));
        let is_host_char = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        let hosts = texts.filter(|it| it.contains('.') && it.chars().all(is_host_char));
        Self {
            hosts: hosts.map(|it| it.to_ascii_lowercase()).collect(),
            has_email: x509.subject().iter_email().next().is_some(),
        }
    }
}

/// A domain that starts with a dot holds only the names below it.
fn is_in_domain(host: &str, domain: &str) -> bool {
    host.strip_suffix(domain).is_some_and(|rest| {
        rest.is_empty() || rest.ends_with('.') || domain.is_empty() || domain.starts_with('.')
    })
}

/// Checks a chain whose signatures hold. The error is for the log.
pub(super) fn verify(chain: &[&Certificate], now: UnixTime) -> Result<(), String> {
    let [client, between @ .., root] = chain else {
        return Ok(());
    };
    let limits = Vec::from_iter(chain[1..].iter().flat_map(|ca| &ca.name_limits));
    if limits.is_empty() {
        return Ok(());
    }
    let outcome = match limits.iter().all(|it| it.allow(&client.subject_names)) {
        true => verify_alternative_names(client, between, root, now),
        false => Err(webpki::Error::NameConstraintViolation),
    };
    outcome.map_err(|error| {
        let name = &client.name;
        format!("{name:?} is not shown to be within its CA's name constraints ({error})")
    })
}

/// A certificate that webpki cannot read is refused.
fn verify_alternative_names(
    client: &Certificate,
    between: &[&Certificate],
    root: &Certificate,
    now: UnixTime,
) -> Result<(), webpki::Error> {
    let anchors = [anchor_from_trusted_cert(&root.der)?];
    let between = Vec::from_iter(between.iter().map(|ca| CertificateDer::from(&ca.der[..])));
    let (client, usage) = (
        EndEntityCert::try_from(&client.der)?,
        KeyUsage::client_auth(),
    );
    let algorithms = ALL_VERIFICATION_ALGS;
    (client.verify_for_usage(algorithms, &anchors, &between, now, usage, None, None)).map(drop)
}
