//! The threads that run scripts.
//!
//! Most scripts take microseconds, and waking a thread costs more than that. So one thread runs all
//! that are waiting, and tells the dispatcher once, when it has finished. For scripts that turn out
//! to be slow, the dispatcher looks in on a timer: it sends what the others have finished, and
//! calls another thread.

use std::thread::Builder;
use std::time::Duration;

use super::Runtime;
use super::lock::LockedState;
use crate::Error;
use crate::store::script::{STACK_SIZE, Sandbox, ScriptBudget};

/// This many runaway scripts must run at once to delay a script that shares no key with them.
const THREADS: usize = 4;
/// How long a script runs before it counts as slow.
const SLOW_SCRIPT_MS: u64 = 2;

impl Runtime {
    pub(super) fn spawn_script_threads(&self) -> Result<(), Error> {
        (0..THREADS).try_for_each(|_| {
            let builder = Builder::new().stack_size(STACK_SIZE);
            self.spawn(builder, "script", |runtime| {
                runtime.run_scripts();
                Ok(())
            })
        })
    }

    fn run_scripts(&self) {
        let mut sandbox = Sandbox::new(ScriptBudget::default());
        let mut state = self.lock_from_thread();
        while !state.is_stopping {
            state.is_script_thread_called = false;
            let Some(task) = state.core.next_script() else {
                state.wait(&self.0.wake_scripts, Duration::from_hours(1));
                continue;
            };
            state.unlock_quietly();
            let finished = task.run(&mut sandbox);
            state = self.lock_from_thread();
            state.core.finish_script(finished);
        }
    }
}

impl LockedState {
    /// Whether scripts are waiting while no thread is running them or has been called to.
    #[inline]
    pub(super) fn has_unattended_scripts(&self) -> bool {
        self.core.is_script_kept_waiting(u64::MAX) && !self.is_script_thread_called
    }

    /// Sets the dispatcher's timer for running scripts. Returns whether to wake another thread.
    pub(super) fn attend_to_scripts(&mut self) -> bool {
        if self.core.has_scripts() {
            self.dispatch_at = self.dispatch_at.min(self.core.now().clock + SLOW_SCRIPT_MS);
        }
        let calls =
            self.core.is_script_kept_waiting(SLOW_SCRIPT_MS) && !self.is_script_thread_called;
        self.is_script_thread_called |= calls;
        calls
    }
}
