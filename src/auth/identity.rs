//! Who a client is.

use std::sync::Arc;
use std::time::SystemTime;

use super::RuleList;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Identity {
    /// A client of an open listener, where everyone is the same admin.
    Open,
    Anonymous,
    /// A user of the password file.
    Password(Arc<str>),
    /// The common name of a client certificate.
    Certificate(Arc<str>),
    /// A stored user, by its stored password.
    Stored(Arc<str>),
    External(Arc<ExternalLogin>),
}

/// What a token or the login service has said of a client.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct ExternalLogin {
    pub(super) source: LoginSource,
    pub(super) name: Arc<str>,
    pub(super) rules: Arc<RuleList>,
    /// When its connection ends, in Unix milliseconds. Its session and its will keep their rights.
    pub(super) expires_at: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum LoginSource {
    Token,
    Service,
}

impl Identity {
    pub(crate) fn name(&self) -> Option<&Arc<str>> {
        match self {
            Self::Open | Self::Anonymous => None,
            Self::Password(name) | Self::Certificate(name) | Self::Stored(name) => Some(name),
            Self::External(login) => Some(&login.name),
        }
    }

    #[inline]
    pub(crate) fn user(&self) -> Option<&str> {
        self.name().map(|name| &**name)
    }

    pub(super) fn external(&self) -> Option<&ExternalLogin> {
        match self {
            Self::External(login) => Some(login),
            _ => None,
        }
    }

    pub(crate) fn is_external(&self) -> bool {
        self.external().is_some()
    }

    pub(crate) fn expires_at(&self) -> Option<u64> {
        self.external()?.expires_at
    }

    /// What the rules that it brings count for in memory.
    pub(crate) fn size(&self) -> usize {
        self.external().map_or(0, |it| it.rules.size())
    }

    /// Whether both are one user. A name is one user however this broker proved it, but tokens and
    /// the login service each have users of their own. All anonymous clients are one user.
    pub(crate) fn same_user(&self, other: &Self) -> bool {
        let source = |it: &Self| it.external().map(|login| login.source);
        match (self.user(), other.user()) {
            (Some(name), Some(other_name)) => name == other_name && source(self) == source(other),
            _ => self == other,
        }
    }

    /// Appends the stored form: a tag, then the name. It does not hold its own length.
    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        out.push(match self {
            Self::Open => 0,
            Self::Anonymous => 1,
            Self::Password(_) => 2,
            Self::Certificate(_) => 3,
            Self::Stored(_) => 4,
            Self::External(login) if login.source == LoginSource::Token => 5,
            Self::External(_) => 6,
        });
        out.extend_from_slice(self.user().unwrap_or_default().as_bytes());
        if let Some(login) = self.external() {
            // No name from outside holds a control character.
            out.push(0);
            out.extend(login.expires_at.unwrap_or(0).to_be_bytes());
            out.extend(login.rules.encode());
        }
    }

    pub(crate) fn decode(stored: &[u8]) -> Option<Self> {
        let text = |bytes| str::from_utf8(bytes).ok().map(Arc::from);
        let (source, rest) = match stored {
            [0] => return Some(Self::Open),
            [1] => return Some(Self::Anonymous),
            [2, name @ ..] => return text(name).map(Self::Password),
            [3, name @ ..] => return text(name).map(Self::Certificate),
            [4, name @ ..] => return text(name).map(Self::Stored),
            [5, rest @ ..] => (LoginSource::Token, rest),
            [6, rest @ ..] => (LoginSource::Service, rest),
            _ => return None,
        };
        let (name, rest) = rest.split_at(rest.iter().position(|&byte| byte == 0)?);
        let (expires_at, rules) = rest[1..].split_first_chunk()?;
        Some(Self::External(Arc::new(ExternalLogin {
            source,
            name: text(name)?,
            rules: Arc::new(RuleList::parse(rules).ok()?),
            expires_at: Some(u64::from_be_bytes(*expires_at)).filter(|&at| at != 0),
        })))
    }

    /// The holder of a token with these rules, as JSON.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn with_token(name: &str, rules: &[u8], expires_at: Option<u64>) -> Option<Self> {
        Some(Self::External(Arc::new(ExternalLogin {
            source: LoginSource::Token,
            name: name.into(),
            rules: Arc::new(RuleList::parse(rules).ok()?),
            expires_at,
        })))
    }
}

/// Reads a JSON number of seconds since 1970, and returns milliseconds.
pub(super) fn unix_ms(json: &str) -> Option<u64> {
    let seconds = json.parse::<f64>().ok().filter(|it| it.is_finite())?;
    // The cast saturates, so a time before 1970 is long past.
    Some((seconds * 1000.0) as u64)
}

pub(super) fn wall_clock_ms() -> u64 {
    (SystemTime::UNIX_EPOCH.elapsed()).map_or(0, |since| since.as_millis() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_is_fixed() {
        let cases: [(Identity, &[u8]); 6] = [
            (Identity::Open, b"\0"),
            (Identity::Anonymous, b"\x01"),
            (Identity::Password("ann".into()), b"\x02ann"),
            (Identity::Certificate("ann".into()), b"\x03ann"),
            (Identity::Stored("ann".into()), b"\x04ann"),
            (
                Identity::with_token("ann", b"[]", Some(2)).unwrap(),
                b"\x05ann\0\0\0\0\0\0\0\0\x02[]",
            ),
        ];
        for (identity, stored) in cases {
            let mut out = Vec::new();
            identity.encode(&mut out);
            assert_eq!(out, stored);
            assert_eq!(Identity::decode(stored), Some(identity));
        }
        for malformed in [&b""[..], b"\0x", b"\x02\xff", b"\x05ann\0", b"\x07"] {
            assert_eq!(Identity::decode(malformed), None);
        }
    }

    #[test]
    fn a_name_is_one_user_however_it_was_proved() {
        let ann = Identity::Password("ann".into());
        assert!(ann.same_user(&Identity::Certificate("ann".into())));
        assert!(!ann.same_user(&Identity::Password("bob".into())));
        assert!(ann.same_user(&Identity::Stored("ann".into())));
        assert!(!ann.same_user(&Identity::with_token("ann", b"[]", None).unwrap()));
        assert!(!ann.same_user(&Identity::Anonymous));
        assert!(!Identity::Open.same_user(&Identity::Anonymous));
    }
}
