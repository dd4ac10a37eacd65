//! The durable log: messages at offsets, and rows that are opaque to it.
//!
//! It has no threads and no clock. Its parts are driven from outside, each from its own thread.
//! `docs/storage.md` gives the byte layout, the commit protocol and the recovery rules.

mod catalog;
pub mod codec;
mod compact;
mod damage;
mod disk;
mod entry;
mod error;
mod files;
mod format;
mod frame;
mod index;
mod journal;
mod keeper;
mod kept;
mod query;
mod reader;
mod recover;
mod segment;
#[cfg(test)]
pub mod sim;
mod snapshot;
mod space;
mod state;
mod survey;
#[cfg(test)]
mod tests;
mod transfer;
mod writer;

use std::time::Duration;

pub use catalog::Usage;
pub use disk::{Disk, Folder};
#[cfg(any(test, fuzzing))]
pub use entry::sound_entries;
pub use entry::{Message, Recovered};
pub use error::Error;
pub use journal::{Batch, Checkpoint, Journal};
pub use keeper::Keeper;
#[cfg(test)]
pub use keeper::Stats;
pub use query::{Found, Query};
pub use reader::Reader;
pub use recover::open;
pub use snapshot::{Report, Snapshot};
pub use space::Space;
pub use transfer::{TransferError, import};
pub use writer::Writer;

const MIB: u64 = 1024 * 1024;

/// A message's number. Offsets start at 1 and only grow, with a gap after a crash.
pub type Offset = u64;

/// The number of a group commit. The default, 0, is nothing to wait for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(pub u64);

/// A place between two records on disk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Position {
    segment: u64,
    byte: u64,
}

/// How much the log keeps.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub history_max_size: u64,
    pub history_max_age: Duration,
    /// Of everything. Reaching it evicts nothing: see [`Space::Full`].
    pub max_size: Option<u64>,
    /// Whatever a crash loses is appended again, at the same offsets, as a cluster's stream does.
    /// So none are skipped afterwards.
    pub is_refilled: bool,
}

impl Options {
    /// A lone broker's.
    pub fn new(config: &crate::config::Config) -> Self {
        Self {
            history_max_size: config.history.max_size,
            history_max_age: config.history.max_age,
            max_size: config.storage.max_size,
            is_refilled: false,
        }
    }

    /// Room is given back a segment at a time, so a segment is an eighth of the tighter limit.
    fn segment_size(&self) -> u64 {
        let limit = self.max_size.unwrap_or(u64::MAX);
        (self.history_max_size.min(limit) / 8).clamp(1024, 32 * MIB)
    }

    fn reserve_size(&self) -> u64 {
        (self.segment_size() / 4).min(4 * MIB)
    }

    fn max_age_ms(&self) -> u64 {
        u64::try_from(self.history_max_age.as_millis()).unwrap_or(u64::MAX)
    }
}
