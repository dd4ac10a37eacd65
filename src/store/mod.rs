//! Versioned keys, and the transactions, services and rooms that are built on them.
//!
//! The store is one ordered table of JSON values named by their topics. It does no I/O and reads
//! no clock: the same ops at the same times always leave the same rows and messages. Every change
//! is a [`Txn`]; `keys`, `services` and `rooms` are recipes for one.

mod dependents;
mod discontinuities;
mod encode;
mod error;
pub mod json;
mod key;
mod keys;
mod leases;
mod list;
mod members;
mod ops;
mod record;
mod rooms;
mod rows;
pub mod script;
mod services;
mod table;
mod txn;
mod watch;

pub use encode::{Encoded, Object, WallTime, to_json, write_json};
pub use error::{Code, Error, Result};
pub use json::Json;
pub use key::{Key, KeyError, MAX_KEY_LEN, Name, check_prefix};
pub use leases::Pace;
pub use list::{ListPage, Paging};
pub use ops::{
    Condition, Liveness, NewRoom, Op, OpOutcome, PublishOp, RoomHost, RoomState, SetOp, Test,
};
pub use record::{EntryJson, KeyEntry, Owner};
pub use rooms::RoomJson;
pub use services::InstanceJson;
pub use txn::{Draft, Effect, Principal, Txn};
pub use watch::Watch;

use crate::config::Limits;

use members::Members;

use table::KeyTable;
use watch::RecentChanges;

/// How many bytes it counts as in [`Store::effort`] to skip a key.
const SKIP_EFFORT: usize = 32;

/// A moment on both of the broker's clocks, in milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Now {
    /// A monotonic clock for deadlines. It continues across restarts, and counts the downtime.
    pub clock: u64,
    /// Unix time, which is only ever shown.
    pub wall: u64,
}

impl Now {
    pub fn after(self, ms: u64) -> Self {
        Self {
            clock: self.clock.saturating_add(ms),
            wall: self.wall.saturating_add(ms),
        }
    }
}

/// How much the store holds, or may hold. Instances and rooms count as keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    pub keys: usize,
    pub bytes: usize,
}

pub struct Store {
    table: KeyTable,
    members: Members,
    scripts: script::Library,
    /// The number of transactions that have changed something.
    revision: u64,
    /// New keys start above this, so that no version of a key ever names two values.
    forgotten_version: u64,
    /// Since a restore, every key's next version is above this.
    version_floor: u64,
    /// Deletions up to this revision may have left no trace.
    forgotten_revision: u64,
    recent: RecentChanges,
    /// The count that [`Self::effort`] returns.
    effort: usize,
    limit: Usage,
    /// Whether deletions are made as the release of format 1 made them, with no lapses.
    is_format_1: bool,
}

impl Store {
    pub fn new(limits: &Limits) -> Self {
        Self {
            table: KeyTable::default(),
            members: Members::default(),
            scripts: script::Library::default(),
            revision: 0,
            forgotten_version: 0,
            version_floor: 0,
            forgotten_revision: 0,
            recent: RecentChanges::default(),
            effort: 0,
            is_format_1: false,
            limit: Usage {
                keys: limits.max_keys,
                bytes: limits.max_key_bytes,
            },
        }
    }

    pub fn set_rules(&mut self, limits: &Limits, is_format_1: bool) {
        self.is_format_1 = is_format_1;
        self.limit = Usage {
            keys: limits.max_keys,
            bytes: limits.max_key_bytes,
        };
    }

    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// A wrapping count of the bytes that requests have gone through, to share out time by. It
    /// differs between the nodes of a cluster.
    pub fn effort(&self) -> usize {
        self.effort
    }

    pub fn count_effort(&mut self, bytes: usize) {
        self.effort = self.effort.wrapping_add(bytes);
    }

    pub fn usage(&self) -> Usage {
        Usage {
            keys: self.table.live.len(),
            bytes: self.table.live.bytes() + self.members.bytes(),
        }
    }

    /// What is known of a key, with no check of rights.
    pub fn entry<'a>(&'a self, key: &'a Key) -> KeyEntry<'a> {
        self.as_seen(self.table.entry(key))
    }

    /// Shows a key that has lapsed as its sweep will leave it. Its revision is yet to come.
    #[inline]
    fn as_seen<'a>(&self, entry: KeyEntry<'a>) -> KeyEntry<'a> {
        match self.table.has_lapsed(&entry) {
            false => entry,
            true => KeyEntry {
                topic: entry.topic,
                version: self.version_after(entry.version),
                revision: u64::MAX,
                ..KeyEntry::default()
            },
        }
    }

    fn version_after(&self, version: u64) -> u64 {
        match version {
            0 => self.forgotten_version + 1,
            version => version.max(self.version_floor) + 1,
        }
    }

    /// The keys, instances and rooms whose topics start with `prefix` and sort above `after`. They
    /// are the retained messages of those topics. Those that have lapsed are among them, with no
    /// value, so that a scan can pause however many there are.
    pub fn entries_under<'a>(
        &'a self,
        prefix: &str,
        after: Option<&str>,
    ) -> impl Iterator<Item = KeyEntry<'a>> {
        self.table
            .live
            .under(prefix, after)
            .map(|it| self.as_seen(it.entry()))
    }
}
