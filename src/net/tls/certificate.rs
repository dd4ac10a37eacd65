//! What a certificate says that it may be used for, read by OpenSSL's rules for TLS clients.

use std::sync::Arc;

use rustls_pki_types::{CertificateDer, UnixTime};
use x509_parser::asn1_rs::Tag;
use x509_parser::error::X509Error;
use x509_parser::extensions::{DistributionPointName, ParsedExtension, X509Extension};
use x509_parser::parse_x509_certificate;
use x509_parser::prelude::{Validity, X509Name, X509Version};

use super::name_constraints::{SubjectLimits, SubjectNames};
use crate::mqtt::topic::is_clean_text;

/// The most characters of a subject that are logged, since a stranger chooses it.
const MAX_NAME_CHARS: usize = 200;

/// What a revocation list knows a certificate by.
#[derive(Clone)]
pub(super) struct CertificateId {
    pub issuer: Vec<u8>,
    pub serial: Vec<u8>,
}

pub(super) struct Certificate {
    pub der: CertificateDer<'static>,
    /// The subject as text, for messages.
    pub name: String,
    pub issuer_name: String,
    /// The common name, if it can serve as a user's.
    pub user: Option<Arc<str>>,
    pub subject: Vec<u8>,
    pub id: CertificateId,
    /// The `SubjectPublicKeyInfo`.
    pub key: Vec<u8>,
    pub validity: Validity,
    /// Whether the certificate may sign clients' certificates.
    pub is_ca: bool,
    /// Whether it may do so on another CA's word. That takes `CA:TRUE`, so X.509 v1 never can.
    pub is_intermediate: bool,
    /// It is there if the certificate has name constraints of any kind.
    pub name_limits: Option<SubjectLimits>,
    pub subject_names: SubjectNames,
    /// Where it says that its revocation list is published.
    pub list_locations: Vec<String>,
    /// Whether the certificate's own holder may log in with it.
    pub is_for_clients: bool,
    /// How many intermediates may stand between this certificate and a client's.
    pub max_path_len: usize,
}

impl Certificate {
    pub fn parse(der: &CertificateDer<'_>) -> Result<Self, X509Error> {
        let (_, x509) = parse_x509_certificate(der)?;
        if x509.signature_algorithm != x509.tbs_certificate.signature {
            return Err(X509Error::InvalidAlgorithmIdentifier);
        }
        let (subject, issuer) = (x509.subject().as_raw(), x509.issuer().as_raw());
        let constraints = x509.basic_constraints()?.map(|found| found.value);
        let usage = x509.key_usage()?.map(|found| found.value);
        let purposes = x509.extended_key_usage()?.map(|found| found.value);
        let netscape_type = (x509.iter_extensions()).find_map(|it| match it.parsed_extension() {
            ParsedExtension::NSCertType(kind) => Some(kind),
            _ => None,
        });

        let is_usable = purposes.is_none_or(|purposes| purposes.client_auth)
            && x509.iter_extensions().all(is_understood);
        let claims_to_be_ca = match constraints {
            Some(constraints) => constraints.ca,
            // Roots that predate basicConstraints say so in older ways.
            None => {
                (x509.version() == X509Version::V1 && subject == issuer)
                    || usage.is_some()
                    || netscape_type.is_some_and(|kind| kind.ssl_ca())
            }
        };
        let is_ca = is_usable && claims_to_be_ca && usage.is_none_or(|it| it.key_cert_sign());
        let max_path_len = constraints.and_then(|it| it.path_len_constraint);
        Ok(Self {
            der: der.clone().into_owned(),
            name: shown(x509.subject()),
            issuer_name: shown(x509.issuer()),
            user: common_name(x509.subject()).map(Arc::from),
            subject: subject.to_vec(),
            id: CertificateId {
                issuer: issuer.to_vec(),
                serial: x509.serial.to_bytes_be(),
            },
            key: x509.public_key().raw.to_vec(),
            validity: x509.validity().clone(),
            is_ca,
            is_intermediate: is_ca && constraints.is_some(),
            name_limits: (x509.name_constraints()?).map(|it| SubjectLimits::of(it.value)),
            subject_names: SubjectNames::of(&x509),
            list_locations: x509.iter_extensions().flat_map(list_locations).collect(),
            is_for_clients: is_usable
                && usage.is_none_or(|it| it.digital_signature() || it.key_agreement())
                && netscape_type.is_none_or(|kind| kind.ssl_client()),
            max_path_len: max_path_len.map_or(usize::MAX, |len| len as usize),
        })
    }

    pub fn is_self_issued(&self) -> bool {
        self.subject == self.id.issuer
    }

    pub fn is_valid_at(&self, now: UnixTime) -> bool {
        let (from, until) = (self.validity.not_before, self.validity.not_after);
        (from.timestamp()..=until.timestamp()).contains(&now.as_secs().cast_signed())
    }
}

fn list_locations(extension: &X509Extension) -> Vec<String> {
    let ParsedExtension::CRLDistributionPoints(points) = extension.parsed_extension() else {
        return Vec::new();
    };
    let names = points.iter().flat_map(|it| &it.distribution_point);
    names.flat_map(locations).collect()
}

/// The names of a distribution point, as text.
pub(super) fn locations(point: &DistributionPointName) -> Vec<String> {
    match point {
        DistributionPointName::FullName(names) => names.iter().map(ToString::to_string).collect(),
        DistributionPointName::NameRelativeToCRLIssuer(_) => Vec::new(),
    }
}

fn shown(name: &X509Name) -> String {
    name.to_string().chars().take(MAX_NAME_CHARS).collect()
}

/// Takes the bytes of any 8-bit string as UTF-8, as Mosquitto does. Old tools wrote a T61String
/// for a name with so much as an underscore.
fn common_name<'a>(subject: &'a X509Name) -> Option<&'a str> {
    let value = subject.iter_common_name().next()?.attr_value();
    let is_8_bit = matches!(
        value.tag(),
        Tag::Utf8String
            | Tag::PrintableString
            | Tag::Ia5String
            | Tag::NumericString
            | Tag::T61String
    );
    let name = str::from_utf8(value.data).ok()?;
    (is_8_bit && !name.is_empty() && is_clean_text(name)).then_some(name)
}

/// Whether an extension is known or harmless. An unknown critical one may be a restriction.
fn is_understood(extension: &X509Extension) -> bool {
    use ParsedExtension as Parsed;
    !extension.critical
        || matches!(
            extension.parsed_extension(),
            Parsed::BasicConstraints(_)
                | Parsed::KeyUsage(_)
                | Parsed::ExtendedKeyUsage(_)
                | Parsed::NSCertType(_)
                | Parsed::SubjectAlternativeName(_)
                | Parsed::NameConstraints(_)
                | Parsed::CRLDistributionPoints(_)
                | Parsed::CertificatePolicies(_)
                | Parsed::PolicyConstraints(_)
                | Parsed::PolicyMappings(_)
                | Parsed::InhibitAnyPolicy(_)
        )
}
