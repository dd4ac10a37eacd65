//! What a waiting request waits for.

use std::collections::VecDeque;

use super::key::{KEYS, Key, Name, SERVICES};
use super::record::KeyRecord;
use super::{SKIP_EFFORT, Store, rooms, services};
use crate::auth::Rights;

const RECENT_CHANGES: usize = 4096;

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
    /// The key or room that is watched, unless a list is.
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

/// The keys that changed last, so that a watcher who keeps up never costs a pass over its prefix.
/// It is not stored, and starts empty.
#[derive(Default)]
pub(super) struct RecentChanges {
    changes: VecDeque<(u64, Key)>,
    /// The revision after which every change is listed, or `None` while the list is empty.
    complete_since: Option<u64>,
}

impl RecentChanges {
    pub fn push(&mut self, revision: u64, key: Key) {
        self.complete_since.get_or_insert(revision - 1);
        if self.changes.len() == RECENT_CHANGES {
            self.complete_since = self.changes.pop_front().map(|(lost, _)| lost);
        }
        self.changes.push_back((revision, key));
    }

    /// The keys that changed after a revision, or `None` if the list does not reach back that far.
    fn since(&self, revision: u64) -> Option<impl Iterator<Item = &str>> {
        let start = self.changes.partition_point(|(at, _)| *at <= revision);
        (revision >= self.complete_since?)
            .then(|| self.changes.range(start..).map(|(_, key)| key.topic()))
    }
}

impl Store {
    /// Whether a wait is over. A wait on an unreadable key is over at once, so that it fails.
    pub fn has_happened(&mut self, watch: &Watch, rights: &Rights) -> bool {
        match watch {
            Watch::Version { key, above } => {
                !rights.may_read(key.topic()) || self.entry(key).version > *above
            }
            Watch::Activation { room } => {
                self.count_effort(self.table.record(room).map_or(0, KeyRecord::size));
                !rights.may_read(room.topic()) || self.is_settled(room)
            }
            Watch::Change { since, .. } if *since >= self.revision => false,
            Watch::Change { prefix, since } => {
                let mut seen = 0;
                let has_changed = self.has_changed(prefix, *since, rights, &mut seen);
                self.count_effort(seen * SKIP_EFFORT);
                has_changed
            }
        }
    }

    /// Whether a readable key under `prefix` has changed. It counts the keys it looks at in `seen`.
    fn has_changed(&self, prefix: &str, since: u64, rights: &Rights, seen: &mut usize) -> bool {
        if let Some(topics) = self.recent.since(since) {
            let mut topics = topics.inspect(|_| *seen += 1);
            return topics.any(|topic| topic.starts_with(prefix) && rights.may_read(topic));
        }
        let tables = [&self.table.live, &self.table.dead];
        let parts = rights.narrow(prefix);
        let mut records = parts
            .iter()
            .flat_map(|part| tables.map(|records| records.under(part, None)))
            .flatten()
            .inspect(|_| *seen += 1);
        // A forgotten deletion has left no trace, and a needless answer is harmless.
        since < self.forgotten_revision
            || records.any(|record| record.revision() > since && rights.may_read(record.topic()))
    }

    /// Whether a room is active or gone.
    pub fn is_settled(&self, room: &Key) -> bool {
        self.entry(room).value.is_none_or(rooms::is_active)
    }
}
