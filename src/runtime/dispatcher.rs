//! The task that fires timers, starts commits, and wakes connections for the disk's threads.

use std::time::{Duration, Instant};

use super::Runtime;
use crate::broker::Core;

/// The dispatcher runs at least this often, so a much longer gap shows that the broker stood still.
const MAX_SLEEP: Duration = Duration::from_millis(250);

impl Runtime {
    pub(super) async fn run_dispatcher(self) {
        let timer = tokio::time::sleep(Duration::ZERO);
        let mut timer = std::pin::pin!(timer);
        while let Some((deadline, has_more)) = self.dispatch() {
            if has_more {
                // Clients keep waking this task, and each would be followed by a turn of this work.
                tokio::task::yield_now().await;
            }
            let deadline = self
                .0
                .clock
                .instant_of(deadline)
                .min(Instant::now() + MAX_SLEEP)
                .into();
            if timer.is_elapsed() || deadline < timer.deadline() {
                timer.as_mut().reset(deadline);
            }
            tokio::select! {
                biased;
                () = self.0.wake_dispatcher.notified() => {}
                // Many timers may be due, and connections get a turn between their ticks.
                () = &mut timer => tokio::task::yield_now().await,
            }
        }
    }

    /// Whether clients may have been kept waiting by a stall of the whole broker.
    pub fn has_just_stalled(&self) -> bool {
        let core = &mut self.lock().core;
        core.pulse();
        core.has_just_stalled()
    }

    /// Does what is due. Returns when to run next and whether that was one turn of many, or `None`
    /// once the broker has shut down.
    pub(super) fn dispatch(&self) -> Option<(u64, bool)> {
        let mut state = self.lock();
        state.core.pulse();
        let is_due = |core: &Core| {
            core.next_deadline()
                .is_some_and(|at| at <= core.now().clock)
        };
        let mut has_more = false;
        if is_due(&state.core) {
            has_more = state.core.has_turns_waiting();
            state.core.tick();
            has_more |= is_due(&state.core);
        }
        let starts_commit = state.is_writer_idle && state.core.wants_commit();
        state.is_writer_idle &= !starts_commit;
        state.dispatch_at = state.core.next_deadline().unwrap_or(u64::MAX).max(1);
        let calls_script_thread = state.attend_to_scripts();
        let next = state.dispatch_at.saturating_sub(state.core.clock_lead());
        let (starts_append, has_ended) = (state.wants_append(), state.has_ended);
        state.is_appender_idle &= !starts_append;
        drop(state);
        if starts_append {
            self.0.wake_appender.notify_one();
        }
        if starts_commit {
            self.0.wake_writer.notify_one();
        }
        if calls_script_thread {
            self.0.wake_scripts.notify_one();
        }
        (!has_ended).then_some((next, has_more))
    }
}
