//! Keeps a run to its budget.

use std::cell::{Cell, RefCell};
use std::time::Instant;

use crate::store::script::budget::{ScriptBudget, ScriptFailure};

/// The meter of one run. Once it is stopped, every later check fails too. The VM checks at each
/// call, return and loop, so a script that catches the error is stopped again at once.
pub struct Meter {
    pub budget: ScriptBudget,
    deadline: Cell<Option<Instant>>,
    stopped: RefCell<Option<ScriptFailure>>,
}

impl Meter {
    pub fn new(budget: ScriptBudget) -> Self {
        Self {
            budget,
            deadline: Cell::new(None),
            stopped: RefCell::new(None),
        }
    }

    pub fn start(&self) {
        self.deadline.set(Some(Instant::now() + self.budget.time));
    }

    /// Ends the run, and returns what stopped it.
    pub fn finish(&self) -> Option<ScriptFailure> {
        self.deadline.set(None);
        self.stopped.take()
    }

    pub fn check(&self) -> mlua::Result<()> {
        let is_late = |deadline| Instant::now() >= deadline;
        if self.stopped.borrow().is_some() || self.deadline.get().is_some_and(is_late) {
            return Err(self.stop(ScriptFailure::Time(self.budget.time)));
        }
        Ok(())
    }

    /// Returns the error with which to unwind the script. Only the first cause is kept.
    pub fn stop(&self, cause: ScriptFailure) -> mlua::Error {
        mlua::Error::runtime(self.stopped.borrow_mut().get_or_insert(cause))
    }

    pub fn out_of_memory(&self) -> mlua::Error {
        self.stop(ScriptFailure::Memory(self.budget.memory))
    }

    /// Stops the run if `result` is a failed allocation.
    pub fn watch<T>(&self, result: mlua::Result<T>) -> mlua::Result<T> {
        match result {
            Err(mlua::Error::MemoryError(_)) => Err(self.out_of_memory()),
            other => other,
        }
    }
}
