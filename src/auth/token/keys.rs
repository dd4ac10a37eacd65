//! The keys that sign tokens. Each has one algorithm, which a token cannot change.

use std::path::Path;

use jsonwebtoken::{Algorithm, DecodingKey, crypto};
use serde::Deserialize;
use serde_json::value::RawValue;
use x509_parser::oid_registry as oid;
use x509_parser::pem::Pem;
use x509_parser::prelude::{FromDer, SubjectPublicKeyInfo, X509Certificate};

use super::{Token, TokenHeader};
use crate::config::{FileError, read_pem};

/// A token that names no key is tried against every one.
const MAX_KEYS: usize = 64;
/// RFC 7518, section 3.2, demands a secret as long as the hash. Whoever has one token could guess
/// a shorter one offline.
const MIN_SECRET_LEN: usize = 32;

#[derive(Default)]
pub(super) struct Keys(Vec<TokenKey>);

struct TokenKey {
    id: Option<String>,
    algorithm: Algorithm,
    key: DecodingKey,
}

/// A member of a JSON Web Key Set (RFC 7517).
#[derive(Deserialize)]
struct WebKey {
    kty: String,
    kid: Option<String>,
    r#use: Option<String>,
    alg: Option<Algorithm>,
    crv: Option<String>,
    n: Option<String>,
    e: Option<String>,
    x: Option<String>,
    y: Option<String>,
}

impl TokenKey {
    /// Returns `None` for a key that is of no use here. A published secret is one, as anyone has it.
    fn from_json(json: &RawValue) -> Option<Self> {
        let it: WebKey = serde_json::from_str(json.get()).ok()?;
        let curve = || DecodingKey::from_ec_components(it.x.as_ref()?, it.y.as_ref()?).ok();
        let (algorithm, key) = match (&*it.kty, it.crv.as_deref()) {
            _ if it.r#use.as_ref().is_some_and(|it| it != "sig") => return None,
            ("RSA", _) => (
                it.alg.unwrap_or(Algorithm::RS256),
                DecodingKey::from_rsa_components(it.n.as_ref()?, it.e.as_ref()?).ok()?,
            ),
            ("EC", Some("P-256")) => (Algorithm::ES256, curve()?),
            ("EC", Some("P-384")) => (Algorithm::ES384, curve()?),
            ("OKP", Some("Ed25519")) => (
                Algorithm::EdDSA,
                DecodingKey::from_ed_components(it.x.as_ref()?).ok()?,
            ),
            _ => return None,
        };
        let id = it.kid;
        (key.family().algorithms().contains(&algorithm)).then_some(Self { id, algorithm, key })
    }

    fn from_pem(block: &Pem) -> Result<Self, &'static str> {
        const BROKEN: &str = "a key in it is broken";
        let info = match &*block.label {
            "RSA PUBLIC KEY" => {
                let key = DecodingKey::from_rsa_der(&block.contents);
                return Ok(Self::unnamed(Algorithm::RS256, key));
            }
            "PUBLIC KEY" => (SubjectPublicKeyInfo::from_der(&block.contents).or(Err(BROKEN))?).1,
            "CERTIFICATE" => {
                let (_, certificate) =
                    X509Certificate::from_der(&block.contents).or(Err(BROKEN))?;
                certificate.tbs_certificate.subject_pki
            }
            _ => return Err("expected only public keys or certificates (openssl pkey -pubout)"),
        };
        let (kind, bytes) = (&info.algorithm.algorithm, &*info.subject_public_key.data);
        let curve = (info.algorithm.parameters.as_ref()).and_then(|it| it.as_oid().ok());
        let (algorithm, key) = if *kind == oid::OID_PKCS1_RSAENCRYPTION {
            (Algorithm::RS256, DecodingKey::from_rsa_der(bytes))
        } else if *kind == oid::OID_SIG_ED25519 {
            (Algorithm::EdDSA, DecodingKey::from_ed_der(bytes))
        } else if curve == Some(oid::OID_EC_P256) {
            (Algorithm::ES256, DecodingKey::from_ec_der(bytes))
        } else if curve == Some(oid::OID_NIST_EC_P384) {
            (Algorithm::ES384, DecodingKey::from_ec_der(bytes))
        } else {
            return Err("a key in it is not RSA, P-256, P-384 or Ed25519");
        };
        Ok(Self::unnamed(algorithm, key))
    }

    fn unnamed(algorithm: Algorithm, key: DecodingKey) -> Self {
        let id = None;
        Self { id, algorithm, key }
    }
}

impl Keys {
    fn new(keys: Vec<TokenKey>) -> Result<Self, &'static str> {
        match keys.len() {
            0 => Err("it has no public key that can check a token"),
            1..=MAX_KEYS => Ok(Self(keys)),
            _ => Err("it has more than 64 keys"),
        }
    }

    /// Reads a key server's answer. As RFC 7517 asks, it passes over keys that it cannot use.
    pub(super) fn parse_set(json: &[u8]) -> Result<Self, &'static str> {
        #[derive(Deserialize)]
        struct KeySet<'a> {
            #[serde(borrow)]
            keys: Vec<&'a RawValue>,
        }
        let set: KeySet<'_> = serde_json::from_slice(json).or(Err("it is not a JSON key set"))?;
        Self::new(Vec::from_iter(
            set.keys.into_iter().filter_map(TokenKey::from_json),
        ))
    }

    pub(super) fn read_pem(path: &Path) -> Result<Self, FileError> {
        let text = read_pem(path)?;
        let blocks = Pem::iter_from_buffer(text.as_bytes());
        let keys = blocks.map(|block| TokenKey::from_pem(&block.or(Err("it is not whole PEM"))?));
        (keys.collect::<Result<_, _>>().and_then(Self::new))
            .map_err(|cause| FileError::new(path, cause))
    }

    /// White space around a secret does not count, unless it is binary.
    pub(super) fn read_secret(path: &Path) -> Result<Self, FileError> {
        let bytes = std::fs::read(path).map_err(|error| FileError::new(path, error))?;
        let secret = str::from_utf8(&bytes).map_or(&*bytes, |text| {
            text.trim_start_matches('\u{FEFF}').trim().as_bytes()
        });
        if secret.starts_with(b"-----BEGIN ") {
            let cause = "a PEM key is no secret: name it in auth.jwt.key_file";
            return Err(FileError::new(path, cause));
        } else if secret.len() < MIN_SECRET_LEN {
            let cause = "an HS256 secret needs at least 32 bytes (openssl rand -hex 32)";
            return Err(FileError::new(path, cause));
        }
        let key = DecodingKey::from_secret(secret).map_err(|error| FileError::new(path, error))?;
        Ok(Self(vec![TokenKey::unnamed(Algorithm::HS256, key)]))
    }

    pub(super) fn has_id(&self, id: &str) -> bool {
        self.0.iter().any(|key| key.id.as_deref() == Some(id))
    }

    /// The keys that a token with this header may be from.
    fn candidates(&self, header: &TokenHeader) -> impl Iterator<Item = &TokenKey> {
        let algorithm = header.alg.parse().ok();
        self.0.iter().filter(move |it| {
            let is_named = it.id.is_none() || header.kid.is_none() || it.id == header.kid;
            is_named && algorithm == Some(it.algorithm)
        })
    }

    pub(super) fn count_candidates(&self, header: &TokenHeader) -> usize {
        self.candidates(header).count()
    }

    pub(super) fn have_signed(&self, token: &Token, header: &TokenHeader) -> bool {
        let (signature, signed) = (
            token.signature.trim_end_matches('='),
            token.signed.as_bytes(),
        );
        (self.candidates(header))
            .any(|it| crypto::verify(signature, signed, &it.key, it.algorithm).unwrap_or(false))
    }
}
