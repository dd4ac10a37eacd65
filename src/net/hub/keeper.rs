//! The thread that trims history and writes checkpoints.

use std::time::Duration;

use super::Hub;
use crate::log::{Error, Keeper};

/// History overshoots its size by what arrives in this time, so it is short while much is written.
const BUSY_INTERVAL: Duration = Duration::from_millis(10);
const QUIET_INTERVAL: Duration = Duration::from_millis(100);

impl Hub {
    pub(super) fn run_keeper(&self, mut keeper: Keeper) -> Result<(), Error> {
        let mut interval = BUSY_INTERVAL;
        loop {
            let mut state = self.lock_from_thread();
            if !state.is_stopping {
                state.wait(&self.0.wake_keeper, interval);
            }
            if state.is_stopping || self.has_failed() {
                return Ok(());
            }
            let (wall, floor) = (state.core.now().wall, state.core.history_floor());
            drop(state);

            let wanted_floor = keeper.retention_floor(wall);
            interval = (interval + Duration::from_millis(1)).min(QUIET_INTERVAL);
            if wanted_floor > floor {
                self.lock_from_thread().core.trim_history(wanted_floor);
            }
            if keeper.checkpoint_due() {
                self.checkpoint(&mut keeper)?;
                interval = BUSY_INTERVAL;
            }
        }
    }

    fn checkpoint(&self, keeper: &mut Keeper) -> Result<(), Error> {
        let mut state = self.lock_from_thread();
        if state.is_stopping {
            return Ok(());
        }
        let pending = state.core.checkpoint();
        state.wanted_on_disk = pending.ticket();
        while state.on_disk < state.wanted_on_disk {
            if state.is_stopping || self.has_failed() {
                return Ok(());
            }
            state.wait(&self.0.wake_keeper, QUIET_INTERVAL);
        }
        drop(state);
        match keeper.checkpoint(pending.finish()) {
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
