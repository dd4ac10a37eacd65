//! The durable log: messages at offsets, and rows that are opaque to it.
//!
//! It has no threads and no clock. Its parts are driven from outside, each from its own thread.
//! `docs/storage.md` gives the byte layout, the commit protocol and the recovery rules.

pub mod codec;
mod entry;
mod journal;
mod query;

pub use codec::Malformed;
pub use entry::{Message, Recovered};
pub use journal::{Batch, Checkpoint, Journal};
pub use query::{Found, Query};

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
