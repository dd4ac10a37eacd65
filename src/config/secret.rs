//! Settings that must never reach a log, a reply or an error. None of them can be printed whole, and
//! no complaint about one repeats it.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::percent_decode_str;
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use url::Url;

use super::{FileError, read_text};

/// A password or a token.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Secret(String);

impl Secret {
    /// Reads a file that holds one secret. White space around it does not count.
    pub(crate) fn read(path: &Path) -> Result<Self, FileError> {
        match read_text(path)?.trim() {
            "" => Err(FileError::new(path, "the file is empty")),
            text if text.contains('\n') => {
                let cause = "expected the secret alone, on one line";
                Err(FileError::new(path, cause))
            }
            text => Ok(Self(text.to_owned())),
        }
    }

    pub(crate) fn expose(&self) -> &str {
        &self.0
    }
}

impl From<String> for Secret {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("(secret)")
    }
}

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let text = String::deserialize(input);
        (text.map(Self)).map_err(|_| D::Error::custom("expected text"))
    }
}

/// A URL that shows only its scheme, host and port, since its login, path and query may be secret.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct SecretUrl(Url);

impl SecretUrl {
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let url = Url::parse(text.trim()).map_err(|error| format!("is not a URL: {error}"))?;
        if !url.has_authority() {
            return Err("is not a URL: expected SCHEME://HOST".to_owned());
        }
        // A password with a `/`, `?` or `#` ends the host early, and its start would pass for one.
        let after_host = &url[url::Position::BeforePath..];
        if after_host.contains('@') && (url.port().is_some() || url.password().is_some()) {
            return Err(
                "has an @ after its host: percent-encode any @, /, ? or # in it".to_owned(),
            );
        }
        Ok(Self(url))
    }

    pub(crate) fn expose(&self) -> &Url {
        &self.0
    }

    /// Checks that this is the address of an MQTT broker.
    pub(crate) fn check_as_broker(&self) -> Result<(), &'static str> {
        let has_host = self.0.host_str().is_some_and(|host| !host.is_empty());
        match (self.0.scheme(), &self.0[url::Position::BeforePath..]) {
            ("mqtt" | "mqtts", "" | "/") | ("ws" | "wss", _) if has_host => Ok(()),
            _ => Err("expected mqtt://HOST[:PORT], mqtts://HOST[:PORT], or a ws:// or wss:// URL"),
        }
    }

    /// Removes the user name and the password, and returns them decoded.
    pub(crate) fn take_login(&mut self) -> (Option<String>, Option<Secret>) {
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let user = Some(self.0.username()).filter(|user| !user.is_empty());
        let login = (user.map(decode), self.0.password().map(decode).map(Secret));
        // These fail only on a URL with no host, which has no login either.
        let _ = (self.0.set_password(None), self.0.set_username(""));
        login
    }
}

impl fmt::Display for SecretUrl {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host_and_port = &self.0[url::Position::BeforeHost..url::Position::AfterPort];
        write!(out, "{}://{host_and_port}", self.0.scheme())
    }
}

impl fmt::Debug for SecretUrl {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}

impl<'de> Deserialize<'de> for SecretUrl {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Self::parse(Secret::deserialize(input)?.expose()).map_err(D::Error::custom)
    }
}

/// Reads a table of HTTP headers. Each value is marked as sensitive, which hides it from `Debug`.
pub(super) fn headers<'de, D: Deserializer<'de>>(input: D) -> Result<HeaderMap, D::Error> {
    let expected = "expected a table such as { authorization = \"Bearer ...\" }";
    let table =
        BTreeMap::<String, Secret>::deserialize(input).map_err(|_| D::Error::custom(expected))?;
    let header = |(name, value): (String, Secret)| {
        let name = HeaderName::try_from(name)
            .map_err(|_| D::Error::custom("a name has a character that no header may have"))?;
        let mut value = HeaderValue::try_from(value.expose().trim())
            .map_err(|_| D::Error::custom(format_args!("{name} has a control character")))?;
        value.set_sensitive(true);
        Ok((name, value))
    };
    table.into_iter().map(header).collect()
}
