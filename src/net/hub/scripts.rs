//! The threads that run scripts.
//!
//! Most scripts take microseconds, and waking a thread costs more than that. So one thread runs all
//! that are waiting, and tells the dispatcher once, when it has finished. For scripts that turn out
//! to be slow, the dispatcher looks in on a timer: it sends what the others have finished, and
//! calls another thread.

use std::thread::Builder;
use std::time::Duration;

use super::Hub;
use super::lock::State;
use crate::Error;
use crate::store::script::{Budget, STACK_SIZE, Sandbox};

/// So many runaways must run at once to delay a script that shares no key with them.
const THREADS: usize = 4;
/// How long a script runs before it counts as slow.
const PATIENCE_MS: u64 = 2;

impl Hub {
    pub(super) fn spawn_script_threads(&self) -> Result<(), Error> {
        (0..THREADS).try_for_each(|_| {
            self.spawn_as(Builder::new().stack_size(STACK_SIZE), "script", |hub| {
                hub.run_scripts();
                Ok(())
            })
        })
    }

    fn run_scripts(&self) {
        let mut sandbox = Sandbox::new(Budget::default());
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

impl State {
    /// Whether scripts are waiting while no thread is at work, or on its way.
    #[inline]
    pub(super) fn has_unattended_scripts(&self) -> bool {
        self.core.is_script_kept_waiting(u64::MAX) && !self.is_script_thread_called
    }

    /// The dispatcher's part. Returns whether it is to wake a thread.
    pub(super) fn attend_to_scripts(&mut self) -> bool {
        if self.core.has_scripts() {
            self.dispatch_at = self.dispatch_at.min(self.core.now().clock + PATIENCE_MS);
        }
        let calls = self.core.is_script_kept_waiting(PATIENCE_MS) && !self.is_script_thread_called;
        self.is_script_thread_called |= calls;
        calls
    }
}
