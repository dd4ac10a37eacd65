//! Who a client is.

use std::sync::Arc;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Identity {
    /// A client of an open listener, where everyone is the same admin.
    Open,
    Anonymous,
    /// A user of the password file.
    Password(Arc<str>),
    /// The common name of a client certificate.
    Certificate(Arc<str>),
}

impl Identity {
    pub(crate) fn user(&self) -> Option<&str> {
        match self {
            Self::Open | Self::Anonymous => None,
            Self::Password(name) | Self::Certificate(name) => Some(name),
        }
    }

    /// Whether both are one user, however each logged in. All anonymous clients are one user.
    pub(crate) fn same_user(&self, other: &Self) -> bool {
        match (self.user(), other.user()) {
            (Some(name), Some(other_name)) => name == other_name,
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
        });
        out.extend_from_slice(self.user().unwrap_or_default().as_bytes());
    }

    pub(crate) fn decode(stored: &[u8]) -> Option<Self> {
        match stored {
            [0] => Some(Self::Open),
            [1] => Some(Self::Anonymous),
            [2, name @ ..] => Some(Self::Password(str::from_utf8(name).ok()?.into())),
            [3, name @ ..] => Some(Self::Certificate(str::from_utf8(name).ok()?.into())),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_is_fixed() {
        let cases: [(Identity, &[u8]); 4] = [
            (Identity::Open, b"\0"),
            (Identity::Anonymous, b"\x01"),
            (Identity::Password("ann".into()), b"\x02ann"),
            (Identity::Certificate("ann".into()), b"\x03ann"),
        ];
        for (identity, stored) in cases {
            let mut out = Vec::new();
            identity.encode(&mut out);
            assert_eq!(out, stored);
            assert_eq!(Identity::decode(stored), Some(identity));
        }
        for malformed in [&b""[..], b"\0x", b"\x02\xff", b"\x04"] {
            assert_eq!(Identity::decode(malformed), None);
        }
    }

    #[test]
    fn a_name_is_one_user_however_it_was_proved() {
        let ann = Identity::Password("ann".into());
        assert!(ann.same_user(&Identity::Certificate("ann".into())));
        assert!(!ann.same_user(&Identity::Password("bob".into())));
        assert!(!ann.same_user(&Identity::Anonymous));
        assert!(!Identity::Open.same_user(&Identity::Anonymous));
    }
}
