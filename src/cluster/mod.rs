//! Ordering by NATS JetStream: one stream of entries, and an object store for snapshots.
//!
//! This module moves bytes and files. What entries mean is the core's affair (`broker::replica`),
//! and the hub connects the two. `docs/cluster.md` describes the whole.

mod appender;
mod bucket;
mod charter;
mod detach;
mod engine;
mod fault;
mod folder;
mod joining;
mod monitor;
mod past;
mod snapshots;
mod tail;

pub use appender::Appender;
pub use detach::detach;
pub use engine::{Engine, connect_options};
pub use fault::Fault;
pub use folder::DataFolder;
pub use joining::{Stream, join};
pub use past::Relation;
pub use tail::Tail;
