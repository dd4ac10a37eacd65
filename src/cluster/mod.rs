//! Ordering by NATS JetStream: one stream of entries, and an object store for snapshots.
//!
//! This module moves bytes and files. The core gives entries their meaning, and `runtime` connects
//! the two. `docs/cluster.md` describes the whole.

mod appender;
mod bucket;
mod continuity;
mod detach;
mod erasure;
mod fault;
mod folder;
mod gossip;
mod joining;
mod metadata;
mod monitor;
mod nats;
mod snapshots;
mod tail;

pub use appender::Appender;
pub use continuity::Continuity;
pub use detach::detach;
pub use erasure::ErasingNode;
pub use fault::Fault;
pub use folder::DataFolder;
pub use joining::{EntryStream, join};
pub use nats::{Nats, connect_options};
pub use tail::Tail;
