//! Ordering by NATS JetStream: one stream of entries, and an object store for snapshots.
//!
//! This module moves bytes and files. The core gives entries their meaning, and `runtime` connects
//! the two. `docs/cluster.md` describes the whole.

mod appender;
mod bucket;
mod choice;
mod continuity;
mod damage;
mod detach;
mod download;
mod erasure;
mod fault;
mod folder;
mod gossip;
mod health;
mod joining;
mod metadata;
mod monitor;
mod nats;
mod parts;
mod snapshots;
mod tail;
mod upload;

pub use appender::Appender;
pub use continuity::Continuity;
pub use detach::{detach, node_progress};
pub use erasure::ErasingNode;
pub use fault::Fault;
pub use folder::DataFolder;
pub use health::{Health, JoinProgress, StreamHealth};
pub use joining::{EntryStream, join};
pub use nats::{Nats, connect_options};
pub use snapshots::SnapshotStatus;
pub use tail::Tail;
