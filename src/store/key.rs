//! The keys and names of things in the store.

use std::sync::Arc;

use crate::mqtt::topic;

pub const KEYS: &str = "$kv/";
pub const ROOMS: &str = "$rooms/";
pub const SERVICES: &str = "$services/";

/// The longest key or name, in bytes.
pub const MAX_KEY_LEN: usize = 1024;

/// Why text is not a key or a name. It reads as the end of a sentence about a field.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum KeyError {
    #[error("cannot be empty")]
    Empty,
    #[error("cannot be longer than {MAX_KEY_LEN} bytes")]
    TooLong,
    #[error("cannot start with $")]
    Reserved,
    #[error("cannot hold + or #")]
    Wildcard,
    #[error("cannot hold a control character or a Unicode non-character")]
    UncleanText,
    #[error("cannot hold /")]
    Slash,
    #[error("must name both a service and an instance")]
    NoInstance,
}

/// A key, service instance or room, spelled as its topic: `$kv/k1`, `$services/chat/2`,
/// `$rooms/1004`. One spelling thus serves the table, the ACL, waits and retained messages.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(Arc<str>);

impl Key {
    /// Checks a key that the `kv/*` ops may write.
    pub fn plain(text: &str) -> Result<Self, KeyError> {
        check_key(text)?;
        Ok(Self([KEYS, text].concat().into()))
    }

    /// Checks a plain key, or the topic of a room or an instance.
    pub fn readable(text: &str) -> Result<Self, KeyError> {
        if let Some(id) = text.strip_prefix(ROOMS) {
            Ok(Self::room(&Name::new(id)?))
        } else if let Some(path) = text.strip_prefix(SERVICES) {
            let (service, instance) = path.split_once('/').ok_or(KeyError::NoInstance)?;
            Ok(Self::instance(&Name::new(service)?, &Name::new(instance)?))
        } else {
            Self::plain(text)
        }
    }

    pub fn room(id: &Name) -> Self {
        Self([ROOMS, id.as_str()].concat().into())
    }

    pub fn instance(service: &Name, instance: &Name) -> Self {
        Self(
            [SERVICES, service.as_str(), "/", instance.as_str()]
                .concat()
                .into(),
        )
    }

    /// Wraps a topic that came out of the store, and so was checked on the way in.
    pub(super) fn stored(topic: &str) -> Self {
        Self(topic.into())
    }

    /// It sorts below every key, and is only for the bounds of a range.
    pub(super) fn first() -> Self {
        Self(Arc::default())
    }

    pub fn topic(&self) -> &str {
        &self.0
    }

    /// The key as users write it.
    pub fn text(&self) -> &str {
        text_of(&self.0)
    }
}

/// A room's id, or the name of a service or an instance: a key without `/`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Name(Box<str>);

impl Name {
    pub fn new(text: &str) -> Result<Self, KeyError> {
        check_key(text)?;
        if text.contains('/') {
            return Err(KeyError::Slash);
        }
        Ok(Self(text.into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// Checks text that keys may start with: a key, or nothing.
pub fn check_prefix(text: &str) -> Result<(), KeyError> {
    if text.len() > MAX_KEY_LEN {
        Err(KeyError::TooLong)
    } else if text.starts_with('$') {
        Err(KeyError::Reserved)
    } else if text.contains(['+', '#']) {
        Err(KeyError::Wildcard)
    } else if !topic::is_clean_text(text) {
        Err(KeyError::UncleanText)
    } else {
        Ok(())
    }
}

fn check_key(text: &str) -> Result<(), KeyError> {
    if text.is_empty() {
        Err(KeyError::Empty)
    } else {
        check_prefix(text)
    }
}

pub(super) fn text_of(topic: &str) -> &str {
    topic.strip_prefix(KEYS).unwrap_or(topic)
}
