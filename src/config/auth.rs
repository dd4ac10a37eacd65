//! `[auth]`: who is let in, and what they may do.

use std::path::PathBuf;
use std::time::Duration;

use hyper::HeaderMap;
use serde::Deserialize;

use super::{SecretUrl, secret, value};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Auth {
    #[serde(deserialize_with = "value::some_path")]
    pub password_file: Option<PathBuf>,
    #[serde(deserialize_with = "value::some_path")]
    pub acl_file: Option<PathBuf>,
    pub admins: Vec<String>,
    #[serde(deserialize_with = "value::boolean")]
    pub allow_anonymous: bool,
    pub jwt: Option<Jwt>,
    pub http: Option<HttpLogin>,
}

/// `[auth.jwt]`: where tokens' keys come from, and what their claims must say.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Jwt {
    pub jwks_url: Option<SecretUrl>,
    #[serde(deserialize_with = "value::some_path")]
    pub key_file: Option<PathBuf>,
    #[serde(deserialize_with = "value::some_path")]
    pub secret_file: Option<PathBuf>,
    pub issuer: Option<String>,
    pub audience: Option<String>,
    pub user_claim: String,
    pub acl_claim: String,
}

impl Default for Jwt {
    fn default() -> Self {
        Self {
            jwks_url: None,
            key_file: None,
            secret_file: None,
            issuer: None,
            audience: None,
            user_claim: "sub".to_owned(),
            acl_claim: "acl".to_owned(),
        }
    }
}

/// `[auth.http]`: the service that judges the logins that nothing else does.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct HttpLogin {
    /// It is required, but a variable may give it after the file has been read.
    pub url: Option<SecretUrl>,
    #[serde(deserialize_with = "value::positive_duration")]
    pub timeout: Duration,
    #[serde(deserialize_with = "secret::headers")]
    pub headers: HeaderMap,
}

impl Default for HttpLogin {
    fn default() -> Self {
        Self {
            url: None,
            timeout: Duration::from_secs(5),
            headers: HeaderMap::new(),
        }
    }
}

/// A key, and what is wrong with it.
type AuthFault = (&'static str, &'static str);

impl Auth {
    /// Whether it names anything that a password or a token is checked against.
    pub(crate) fn checks_passwords(&self) -> bool {
        self.password_file.is_some() || self.jwt.is_some() || self.http.is_some()
    }

    pub(super) fn check(&self) -> Result<(), AuthFault> {
        if let Some(http) = &self.http {
            let url = http.url.as_ref().ok_or(("auth.http.url", "is missing"))?;
            check_url("auth.http.url", url)?;
        }
        self.jwt.as_ref().map_or(Ok(()), Jwt::check)
    }

    /// Its paths, with the keys that set them.
    pub(super) fn paths(&mut self) -> impl Iterator<Item = (&'static str, &mut PathBuf)> {
        let mut files = vec![
            ("auth.acl_file", &mut self.acl_file),
            ("auth.password_file", &mut self.password_file),
        ];
        if let Some(jwt) = &mut self.jwt {
            files.push(("auth.jwt.key_file", &mut jwt.key_file));
            files.push(("auth.jwt.secret_file", &mut jwt.secret_file));
        }
        (files.into_iter()).filter_map(|(key, path)| Some((key, path.as_mut()?)))
    }
}

impl Jwt {
    fn check(&self) -> Result<(), AuthFault> {
        let files = self.key_file.iter().chain(&self.secret_file);
        if files.count() + self.jwks_url.iter().count() != 1 {
            let cause = "needs exactly one of jwks_url, key_file and secret_file";
            return Err(("auth.jwt", cause));
        }
        for (key, value) in [
            ("auth.jwt.issuer", &self.issuer),
            ("auth.jwt.audience", &self.audience),
        ] {
            if value.as_ref().is_some_and(String::is_empty) {
                return Err((key, "is empty"));
            } else if value.is_none() && self.jwks_url.is_some() {
                let cause = "is required with jwks_url, whose keys sign for other services too";
                return Err((key, cause));
            }
        }
        (self.jwks_url.as_ref()).map_or(Ok(()), |url| check_url("auth.jwt.jwks_url", url))
    }
}

fn check_url(key: &'static str, url: &SecretUrl) -> Result<(), AuthFault> {
    let url = url.expose();
    if !matches!(url.scheme(), "http" | "https") {
        Err((key, "must start with https:// or http://"))
    } else if !url.username().is_empty() || url.password().is_some() {
        Err((key, "cannot hold a user name or a password"))
    } else {
        Ok(())
    }
}
