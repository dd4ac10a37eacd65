//! What a waiting request waits for.

use super::key::{KEYS, Key, Name, SERVICES};
use super::record::Record;
use super::{Store, rooms, services};
use crate::auth::Rights;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Watch {
    /// The key's version is above this one.
    Version { key: Key, above: u64 },
    /// The room is active, or gone.
    Activation { room: Key },
    /// Something whose topic starts with `prefix` has changed since that revision.
    Change { prefix: Box<str>, since: u64 },
}

impl Watch {
    /// The key or room that it is about, unless it is about a list.
    pub fn key(&self) -> Option<&Key> {
        match self {
            Self::Version { key, .. } | Self::Activation { room: key } => Some(key),
            Self::Change { .. } => None,
        }
    }

    pub fn keys(prefix: &str, since: u64) -> Self {
        Self::Change {
            prefix: [KEYS, prefix].concat().into(),
            since,
        }
    }

    pub fn instances(service: Option<&Name>, since: u64) -> Self {
        let prefix = service.map_or_else(
            || SERVICES.into(),
            |service| services::prefix_of(service.as_str()),
        );
        Self::Change {
            prefix: prefix.into(),
            since,
        }
    }
}

impl Store {
    /// Whether a wait is over. One on a key that may not be read is, so that it fails at once.
    pub fn has_happened(&self, watch: &Watch, rights: &Rights) -> bool {
        match watch {
            Watch::Version { key, above } => {
                !rights.may_read(key.topic()) || self.entry(key).version > *above
            }
            Watch::Activation { room } => !rights.may_read(room.topic()) || self.is_settled(room),
            Watch::Change { since, .. } if *since >= self.revision => false,
            // A deletion since then may have left no trace, and a needless answer is harmless.
            Watch::Change { since, .. } if *since < self.forgotten_revision => true,
            Watch::Change { prefix, since } => {
                let is_news =
                    |record: &Record| record.revision() > *since && rights.may_read(record.topic());
                [&self.table.live, &self.table.dead]
                    .into_iter()
                    .any(|shelf| shelf.under(prefix, None).any(is_news))
            }
        }
    }

    /// Whether a room is active or gone.
    pub fn is_settled(&self, room: &Key) -> bool {
        self.entry(room).value.is_none_or(rooms::is_active)
    }
}
