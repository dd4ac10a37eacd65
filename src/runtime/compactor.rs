//! The thread that trims history, writes checkpoints and finds out who holds messages.

use std::time::Duration;

use super::Runtime;
use super::compressor::CompressorThread;
use crate::broker::{Census, CheckpointDraft};
use crate::log::{Compactor, Error, Reader};

/// History overshoots its size by what arrives in one interval, so that is short under load.
const BUSY_INTERVAL: Duration = Duration::from_millis(10);
const QUIET_INTERVAL: Duration = Duration::from_millis(100);

/// The lock is not fair, so a thread that took it again at once could keep everyone waiting.
const BETWEEN_TURNS: Duration = Duration::from_micros(200);

impl Runtime {
    pub(super) fn run_compactor(&self, mut compactor: Compactor) -> Result<(), Error> {
        std::thread::scope(|scope| {
            let outcome = self.compact(&mut compactor, CompressorThread::spawn(scope));
            outcome.and(compactor.cancel_compression())
        })
    }

    fn compact(
        &self,
        compactor: &mut Compactor,
        mut compressor: CompressorThread,
    ) -> Result<(), Error> {
        let mut interval = BUSY_INTERVAL;
        loop {
            let mut state = self.lock_from_thread();
            if !state.is_stopping {
                state.wait(&self.0.wake_compactor, interval);
            }
            if state.is_stopping || self.has_failed() {
                return Ok(());
            }
            let (now, retention) = (state.core.log_time(), state.core.retention());
            let census = state.core.is_census_due().then(|| state.core.census());
            drop(state);
            if let Some(census) = census {
                self.run_census(census, compactor.reader());
            }
            interval = (interval + Duration::from_millis(1)).min(QUIET_INTERVAL);
            if let Some(trims) = compactor.next_trims(now, &retention)? {
                self.lock_from_thread().core.trim_budgets(trims);
            }
            if let Some(trim) = compactor.next_yield() {
                self.lock_from_thread().core.yield_history(trim);
            }
            if compactor.checkpoint_due() {
                self.checkpoint(compactor)?;
                interval = BUSY_INTERVAL;
                // Writes may be waiting for the space that the checkpoint has freed.
                self.lock_from_thread().core.measure_again();
            }
            if compactor.wipe()? {
                interval = Duration::ZERO;
            }
            compressor.tend(compactor)?;
        }
    }

    fn run_census(&self, mut census: Census, reader: Reader) {
        while !self.lock_from_thread().core.continue_census(&mut census) {
            std::thread::sleep(BETWEEN_TURNS);
        }
        // What the census has found so far still holds, and the next one tries again.
        if let Err(error) = census.run(&reader) {
            tracing::error!("cannot find out what subscribers hold: {error}");
        }
        self.lock_from_thread().core.finish_census(census);
    }

    fn checkpoint(&self, compactor: &mut Compactor) -> Result<(), Error> {
        let draft = &mut CheckpointDraft::default();
        let (mut state, pending) = loop {
            let mut state = self.lock_from_thread();
            if state.is_stopping {
                return Ok(());
            } else if let Some(pending) = state.core.continue_checkpoint(draft) {
                break (state, pending);
            }
            drop(state);
            std::thread::sleep(BETWEEN_TURNS);
        };
        state.wanted_on_disk = pending.ticket();
        while state.on_disk < state.wanted_on_disk {
            if state.is_stopping || self.has_failed() {
                return Ok(());
            }
            state.wait(&self.0.wake_compactor, QUIET_INTERVAL);
        }
        drop(state);
        match compactor.checkpoint(pending.finish()) {
            Ok(stats) => {
                let activity = &mut self.lock_from_thread().activity;
                activity.checkpoints += 1;
                activity.compactions += stats.segments_rewritten;
            }
            Err(error) if error.is_full() => tracing::warn!("a checkpoint is put off: {error}"),
            Err(error) => return Err(error),
        }
        Ok(())
    }
}
