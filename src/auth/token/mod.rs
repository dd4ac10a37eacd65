//! `[auth.jwt]`: JSON Web Tokens (RFC 7519) as passwords.
//!
//! `jsonwebtoken` checks signatures. The claims are read here, because its reader refuses an `exp`
//! with a fraction, and the expiry is needed to the millisecond.

mod key_server;
mod keys;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use parking_lot::RwLock;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::value::RawValue;

use super::LoginError::{self, BadToken};
use super::identity::{ExternalLogin, LoginSource, unix_ms, wall_clock_ms};
use super::queue::LoginQueue;
use super::{Identity, RuleList, hash_concurrency, validate_name};
use crate::config::{FileError, Jwt};
use key_server::KeyServer;
use keys::Keys;

/// How far the issuer's clock may be ahead of ours.
const NOT_BEFORE_LEEWAY_MS: u64 = 60_000;

const BAD_SIGNATURE: LoginError = BadToken("no key of [auth.jwt] has signed the token");

/// Text that has the form of a token. Nothing in it is believed yet.
#[derive(Clone)]
pub(super) struct Token {
    /// The header and the claims as they were signed.
    signed: String,
    header: Vec<u8>,
    signature: String,
}

#[derive(Clone, Deserialize)]
struct TokenHeader {
    alg: String,
    kid: Option<String>,
    crit: Option<IgnoredAny>,
}

struct TokenClaims(HashMap<String, Box<RawValue>>);

impl Token {
    /// Takes any three parts, of which the first is the start of a JSON object.
    pub(super) fn parse(password: &[u8]) -> Option<Self> {
        let (signed, signature) = str::from_utf8(password).ok()?.trim().rsplit_once('.')?;
        let (header, claims) = signed.split_once('.')?;
        let header = decode(header).filter(|it| it.trim_ascii_start().starts_with(b"{"))?;
        (!claims.contains('.')).then(|| Self {
            signed: signed.to_owned(),
            header,
            signature: signature.to_owned(),
        })
    }

    fn claims(&self) -> Option<TokenClaims> {
        let (_, claims) = self.signed.split_once('.')?;
        (serde_json::from_slice(&decode(claims)?).ok()).map(TokenClaims)
    }
}

fn decode(part: &str) -> Option<Vec<u8>> {
    (BASE64_URL_SAFE_NO_PAD.decode(part.trim_end_matches('='))).ok()
}

impl TokenClaims {
    /// A claim's JSON, unless it is missing or null.
    fn json(&self, name: &str) -> Option<&str> {
        Some(self.0.get(name)?.get()).filter(|&json| json != "null")
    }

    fn get<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_str(self.json(name)?).ok()
    }

    /// Reads a string, or a whole number as its digits.
    fn word(&self, name: &str) -> Option<String> {
        (self.get(name)).or_else(|| self.get::<u64>(name).map(|it| it.to_string()))
    }

    /// Whether a claim is this string, or a list that holds it.
    fn has(&self, name: &str, wanted: &str) -> bool {
        let values = (self.get(name)).or_else(|| self.get(name).map(|one: String| vec![one]));
        values.is_some_and(|it: Vec<String>| it.iter().any(|value| value == wanted))
    }

    /// Checks that they are for this broker at `now`, and returns when they expire.
    fn check(&self, settings: &Jwt, now: u64) -> Result<u64, &'static str> {
        let expires_at = (self.json("exp").and_then(unix_ms)).ok_or("the token has no exp")?;
        let not_before = self.json("nbf").map_or(Some(0), unix_ms);
        let differs =
            |name, wanted: &Option<String>| wanted.as_ref().is_some_and(|it| !self.has(name, it));
        if expires_at <= now {
            return Err("the token has expired");
        } else if not_before.is_none_or(|at| at > now + NOT_BEFORE_LEEWAY_MS) {
            return Err("the token is not valid yet (nbf)");
        } else if differs("iss", &settings.issuer) {
            return Err("the token's iss is not auth.jwt.issuer");
        } else if differs("aud", &settings.audience) {
            return Err("the token's aud is not auth.jwt.audience");
        }
        Ok(expires_at)
    }

    /// The login that they stand for, once their signature has been checked.
    fn login(&self, settings: &Jwt, expires_at: u64) -> Result<ExternalLogin, &'static str> {
        let name = (self.word(&settings.user_claim)).filter(|it| validate_name(it).is_ok());
        let rules = self.json(&settings.acl_claim).unwrap_or("[]");
        Ok(ExternalLogin {
            source: LoginSource::Token,
            name: (name.ok_or("the token has no user's name in auth.jwt.user_claim")?).into(),
            rules: Arc::new(RuleList::parse(rules.as_bytes()).or(Err(
                "the token's auth.jwt.acl_claim is not a list of valid rules",
            ))?),
            expires_at: Some(expires_at),
        })
    }
}

pub(super) struct TokenVerifier {
    settings: Jwt,
    keys: Arc<RwLock<Arc<Keys>>>,
    server: Option<Arc<KeyServer>>,
    /// For tokens that several keys have to be tried on.
    queue: LoginQueue,
}

impl TokenVerifier {
    pub(super) fn load(settings: &Jwt) -> Result<Self, FileError> {
        let verifier = Self {
            settings: settings.clone(),
            keys: Arc::default(),
            queue: LoginQueue::new(hash_concurrency()),
            server: (settings.jwks_url.as_ref().map(KeyServer::new))
                .transpose()?
                .map(Arc::new),
        };
        verifier.read_key_file()?;
        Ok(verifier)
    }

    pub(super) fn read_key_file(&self) -> Result<(), FileError> {
        let keys = match (&self.settings.key_file, &self.settings.secret_file) {
            (Some(path), _) => Keys::read_pem(path)?,
            (None, Some(path)) => Keys::read_secret(path)?,
            (None, None) => return Ok(()),
        };
        *self.keys.write() = Arc::new(keys);
        Ok(())
    }

    pub(super) async fn refresh_keys(&self) {
        if let Some(server) = &self.server {
            server.keep_fresh(&self.keys).await;
        }
    }

    pub(super) fn claimed_user(&self, token: &Token) -> Option<String> {
        token.claims()?.word(&self.settings.user_claim)
    }

    pub(super) async fn verify(&self, token: &Token, from: IpAddr) -> Result<Identity, LoginError> {
        // The signature comes second, so that an old token never sets off a fetch.
        let (header, claims) = read(token).map_err(BadToken)?;
        let expires_at = (claims.check(&self.settings, wall_clock_ms())).map_err(BadToken)?;
        let keys = self.keys.read().clone();
        if !self.is_signed_by(&keys, token, &header, from).await? {
            // It may be from a key that is newer than ours, even under an id that we know.
            let server = self.server.as_ref().ok_or(BAD_SIGNATURE)?;
            let fetched = server.fetch_now(&self.keys).await;
            let fresh = self.keys.read().clone();
            if Arc::ptr_eq(&keys, &fresh)
                || !self.is_signed_by(&fresh, token, &header, from).await?
            {
                let is_key_known = header.kid.is_some_and(|id| fresh.has_id(&id));
                return Err(fetched
                    .err()
                    .filter(|_| !is_key_known)
                    .unwrap_or(BAD_SIGNATURE));
            }
        }
        let login = claims.login(&self.settings, expires_at).map_err(BadToken)?;
        Ok(Identity::External(Arc::new(login)))
    }

    /// One signature costs less than a TLS handshake, so it is checked in the connection's task too.
    async fn is_signed_by(
        &self,
        keys: &Arc<Keys>,
        token: &Token,
        header: &TokenHeader,
        from: IpAddr,
    ) -> Result<bool, LoginError> {
        if keys.count_candidates(header) <= 1 {
            return Ok(keys.have_signed(token, header));
        }
        let (keys, token, header) = (keys.clone(), token.clone(), header.clone());
        let check = move || keys.have_signed(&token, &header);
        self.queue.run_on_thread(from, check).await
    }
}

fn read(token: &Token) -> Result<(TokenHeader, TokenClaims), &'static str> {
    let header = serde_json::from_slice::<TokenHeader>(&token.header).ok();
    let (header, claims) = header.zip(token.claims()).ok_or("the token is malformed")?;
    if header.crit.is_some() {
        return Err("the token needs an extension (crit) that is not supported");
    } else if header.alg.parse::<jsonwebtoken::Algorithm>().is_err() {
        return Err("the token is not signed by a supported algorithm");
    }
    Ok((header, claims))
}

/// Reads a header, claims and a set of keys, a line each. No key may have signed an empty signature.
#[cfg(any(test, fuzzing))]
pub(crate) fn fuzz_token(input: &[u8]) {
    let [header, claims, keys] = Vec::from_iter(input.splitn(3, |&it| it == b'\n'))[..] else {
        return;
    };
    let [header, claims] = [header, claims].map(|it| BASE64_URL_SAFE_NO_PAD.encode(it));
    let (text, keys) = (format!("{header}.{claims}."), Keys::parse_set(keys));
    if let Some(token) = Token::parse(text.as_bytes())
        && let Ok((header, claims)) = read(&token)
        && let Ok(expires_at) = claims.check(&Jwt::default(), 0)
        && let Ok(login) = claims.login(&Jwt::default(), expires_at)
    {
        assert!(!keys.is_ok_and(|keys| keys.have_signed(&token, &header)));
        let (identity, mut stored) = (Identity::External(Arc::new(login)), Vec::new());
        identity.encode(&mut stored);
        assert_eq!(Identity::decode(&stored), Some(identity));
    }
}
