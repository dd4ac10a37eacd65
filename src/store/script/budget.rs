//! What one run of a script may use, and the ways in which it can fail.

use std::time::Duration;

use bytesize::ByteSize;

use crate::store::{Code, Error};

/// The limits of one run. A script that passes one is stopped, whatever `pcall` surrounds it.
#[derive(Debug, Clone, Copy)]
pub struct ScriptBudget {
    /// The longest run, in wall-clock time.
    pub time: Duration,
    /// The most bytes in the Lua heap.
    pub memory: usize,
    /// The most bytes written or published, counting [`Self::ITEM_COST`] for each argument.
    pub written: usize,
    /// The most messages published.
    pub messages: usize,
    /// The most bytes of the result as JSON.
    pub result: usize,
}

impl ScriptBudget {
    /// What an argument costs beyond its bytes, so that empty ones are not free.
    pub const ITEM_COST: usize = 8;
}

impl Default for ScriptBudget {
    fn default() -> Self {
        Self {
            time: Duration::from_secs(1),
            memory: 64 << 20,
            written: 8 << 20,
            messages: 10_000,
            result: 4 << 20,
        }
    }
}

/// Why a run changed nothing.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ScriptFailure {
    /// The script raised an error, or asked for what only Redis can do.
    #[error("{0}")]
    Raised(String),
    #[error("no right to {right} {topic:?}")]
    Forbidden { right: &'static str, topic: String },
    #[error("the script exceeded its time budget of {0:?}")]
    Time(Duration),
    #[error("the script exceeded its memory budget of {}", ByteSize(*.0 as u64))]
    Memory(usize),
    #[error("the script exceeded its write budget of {}", ByteSize(*.0 as u64))]
    Written(usize),
    #[error("the script exceeded its budget of {0} published messages")]
    Messages(usize),
    #[error("the script exceeded its result budget of {}", ByteSize(*.0 as u64))]
    Result(usize),
}

impl From<ScriptFailure> for Error {
    fn from(failure: ScriptFailure) -> Self {
        let code = match failure {
            ScriptFailure::Forbidden { .. } => Code::Forbidden,
            _ => Code::ScriptError,
        };
        code.because(failure.to_string())
    }
}
