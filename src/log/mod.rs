//! The durable log: messages at offsets, and rows that are opaque to it.
//!
//! It has no threads and no clock. Its parts are driven from outside, each from its own thread. Its
//! times are milliseconds that never go back, and only the broker can turn them into dates.
//! `docs/maintainers/format.md` gives the byte layout and the commit protocol, and `docs/storage.md`
//! the recovery rules.

mod budget;
mod catalog;
mod changes;
pub mod codec;
mod compactor;
mod damage;
mod disk;
mod entry;
mod erasure;
mod error;
mod files;
mod format;
mod frame;
mod index;
mod inventory;
mod journal;
mod live_set;
mod pinned;
mod query;
mod reader;
mod recover;
mod restore;
mod rewrite;
mod segment;
#[cfg(test)]
pub mod sim;
mod snapshot;
mod space;
mod state;
mod stored;
#[cfg(test)]
mod tests;
mod transfer;
mod visit;
mod wipe;
mod writer;

use std::time::Duration;

pub use budget::{Budgets, Retention, Trim, Trimmed, Trims, UNKNOWN_TIME};
pub use catalog::DiskUsage;
#[cfg(test)]
pub use compactor::CheckpointStats;
pub use compactor::Compactor;
pub use disk::{Disk, FileVersion, Folder};
#[cfg(any(test, fuzzing))]
pub use entry::sound_entries;
pub use entry::{Message, Recovered};
pub use erasure::{Erasure, ErasureRows, Erasures};
pub use error::Error;
#[cfg(any(test, fuzzing))]
pub use frame::compression::fuzz_compression;
pub use journal::{Batch, Checkpoint, Journal};
pub use live_set::Cursors;
pub use query::{Found, Messages, Query};
pub use reader::Reader;
pub use recover::open;
pub use restore::Jump;
pub use rewrite::Compression;
pub use snapshot::{Snapshot, Verification};
pub use space::Space;
pub use transfer::{Import, SnapshotFile, TransferError, import};
pub use visit::{BackwardVisitor, Effort, TreeSizes, Visited};
pub use writer::Writer;

const MIB: u64 = 1024 * 1024;

/// A message's number. Offsets start at 1 and only grow, with a gap after a crash.
pub type Offset = u64;

/// The number of a group commit. The default, 0, is nothing to wait for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(pub u64);

/// A place between two records on disk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct DiskPosition {
    segment: u64,
    byte: u64,
}

/// The limits from which the log works out the size of its segments.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub history_max_size: u64,
    pub history_max_age: Duration,
    /// The most that the whole folder may take: see [`Space`].
    pub max_size: Option<u64>,
    /// Whether what a crash loses is appended again at the same offsets, as a cluster's stream
    /// does. If so, no offsets are skipped after a crash.
    pub is_refilled: bool,
}

impl Options {
    /// The options of a lone broker.
    pub fn new(config: &crate::config::Config) -> Self {
        Self {
            history_max_size: config.history.max_size,
            history_max_age: config.history.max_age,
            max_size: config.storage.max_size,
            is_refilled: false,
        }
    }

    /// The budgets until the compactor is told of any rules.
    fn budgets(&self) -> Budgets {
        Budgets::new(&crate::config::History {
            max_size: self.history_max_size,
            max_age: self.history_max_age,
            ..Default::default()
        })
    }
}
