//! Lua scripts, as written for Redis.
//!
//! A run has three steps, of which only the first and the last need the store. [`Store::snapshot`]
//! copies the declared keys. A [`Sandbox`] runs the script against that copy, and returns a
//! [`Plan`]. Unless the plan is stale by then, [`Txn::carry_out`] makes it one transaction.
//!
//! Without the `scripts` feature nothing can be run, but loaded scripts and sets are still kept.
//!
//! [`Store::snapshot`]: super::Store::snapshot
//! [`Txn::carry_out`]: super::Txn::carry_out

#[cfg(feature = "scripts")]
mod budget;
mod library;
#[cfg(feature = "scripts")]
mod lua;
#[cfg(feature = "scripts")]
mod plan;
#[cfg(feature = "scripts")]
mod redis;
#[cfg(all(test, feature = "scripts"))]
mod tests;

pub(super) use library::Library;
pub use library::{Script, Sha};
#[cfg(feature = "scripts")]
pub use {
    budget::Budget,
    lua::{STACK_SIZE, Sandbox, Success},
    plan::{Plan, Snapshot},
};

use super::Key;

/// What a script is run with.
#[derive(Clone, Debug)]
pub struct Call {
    pub sha: Sha,
    pub keys: Vec<Key>,
    pub args: Vec<String>,
}
