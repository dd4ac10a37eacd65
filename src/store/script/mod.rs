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
mod loading;
#[cfg(feature = "scripts")]
mod lua;
#[cfg(feature = "scripts")]
mod plan;
#[cfg(feature = "scripts")]
mod plan_codec;
#[cfg(feature = "scripts")]
mod redis;
#[cfg(all(test, feature = "scripts"))]
mod tests;

pub(super) use library::Library;
pub use library::Sha;
#[cfg(feature = "scripts")]
pub use {
    budget::Budget,
    loading::{Call, Script},
    lua::{STACK_SIZE, Sandbox, Success},
    plan::{Plan, Snapshot, may_use},
};
