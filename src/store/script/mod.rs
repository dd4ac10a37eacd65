//! Lua scripts, as written for Redis.
//!
//! A run has three steps, of which only the first and the last need the store. [`Store::snapshot`]
//! copies the declared keys. A [`Sandbox`] runs the script against that copy, and returns a
//! [`Plan`]. Unless the plan is stale by then, [`Txn::apply_plan`] makes it one transaction.
//!
//! Without the `scripts` feature nothing can be run, but loaded scripts and sets are still kept.
//!
//! [`Store::snapshot`]: super::Store::snapshot
//! [`Txn::apply_plan`]: super::Txn::apply_plan

// What only the interpreter uses is left unused without it.
#![cfg_attr(not(feature = "scripts"), allow(dead_code))]

mod budget;
mod library;
mod loading;
#[cfg_attr(not(feature = "scripts"), path = "no_lua.rs")]
mod lua;
mod plan;
mod plan_codec;
mod redis;
pub mod source;
#[cfg(all(test, feature = "scripts"))]
mod tests;

pub use budget::ScriptBudget;
pub(super) use library::Library;
pub use library::Sha;
pub use loading::{Script, ScriptCall};
pub use lua::{STACK_SIZE, Sandbox};
pub use plan::{KeySnapshot, Plan, may_use};

use super::Code;

/// Whether this build has the interpreter.
pub const HAS_INTERPRETER: bool = cfg!(feature = "scripts");

/// A run that came to its end.
#[derive(Debug)]
pub struct Success {
    /// The script's result as JSON, or the error reply that it returned. The plan holds either way.
    pub result: std::result::Result<String, String>,
    pub plan: Plan,
}

pub fn missing_interpreter() -> super::Error {
    Code::ScriptError.because("this broker was built without the scripts feature")
}
