//! The thread that writes and syncs the log. Whatever arrives during one sync shares the next.

use std::time::{Duration, Instant};

use super::Runtime;

use crate::broker::{Commit, SyncPoint};
use crate::config::SyncMode;
use crate::log::{Batch, Error, Space, Writer};

/// How often records that nobody waits for are written, and with `sync = "always"`, synced.
const LAZY_INTERVAL: Duration = Duration::from_millis(200);
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

impl Runtime {
    pub(super) fn run_writer(&self, mut writer: Writer, mode: SyncMode) -> Result<(), Error> {
        super::scheduling::prefer_short_turns();
        let sync_interval = match mode {
            SyncMode::Always => LAZY_INTERVAL,
            SyncMode::Every(interval) => interval,
        };
        let (mut last_sync, mut last_upkeep) = (Instant::now(), Instant::now());
        let (mut was_full, mut has_written) = (false, false);
        loop {
            let Some((mut commit, must_sync, is_last)) = self.next_commit(sync_interval) else {
                return Ok(());
            };
            if let Some(batch) = &mut commit.batch {
                self.write_or_wait_for_space(&mut writer, batch)?;
                has_written = true;
            }
            let is_promised = commit.is_awaited && mode == SyncMode::Always;
            let syncs = is_promised || must_sync || last_sync.elapsed() >= sync_interval;
            if syncs {
                last_sync = Instant::now();
                writer.sync()?;
                // A sync with nothing to write is not timed, as it would make the disk look faster.
                if std::mem::take(&mut has_written) {
                    self.0.syncs.observe(last_sync.elapsed().as_secs_f64());
                }
            }
            let space = writer.space();
            writer.yield_history()?;
            let is_full = space == Space::Full || was_full && space == Space::Reclaiming;
            report_space(std::mem::replace(&mut was_full, is_full), is_full);
            let released = (syncs || mode != SyncMode::Always).then_some(commit.point);
            self.finish_commit(commit.batch, released, syncs, space);
            if is_last {
                return writer.close();
            }
            if last_upkeep.elapsed() >= UPKEEP_INTERVAL {
                last_upkeep = Instant::now();
                let now = self.lock_from_thread().core.log_time();
                writer.tick(now)?;
            }
        }
    }

    /// Waits until there is a reason to commit. Also says whether the commit must be synced whatever
    /// the mode, and whether it is the last.
    fn next_commit(&self, sync_interval: Duration) -> Option<(Commit, bool, bool)> {
        let until = Instant::now() + LAZY_INTERVAL.min(sync_interval);
        let mut state = self.lock_from_thread();
        while !state.core.wants_commit()
            && !state.is_stopping
            && let Some(left) = until.checked_duration_since(Instant::now())
        {
            state.is_writer_idle = true;
            state.wait(&self.0.wake_writer, left);
        }
        state.is_writer_idle = false;
        let must_sync = state.is_stopping || state.wanted_on_disk > state.on_disk;
        (!self.has_failed()).then(|| (state.core.seal(), must_sync, state.is_stopping))
    }

    /// Writes a batch. The core has already accepted it, so on a full disk this waits for space.
    fn write_or_wait_for_space(&self, writer: &mut Writer, batch: &mut Batch) -> Result<(), Error> {
        let mut is_reported = false;
        loop {
            match writer.write(batch) {
                Err(error) if error.is_full() => {
                    if !std::mem::replace(&mut is_reported, true) {
                        tracing::error!("{error}");
                    }
                    let mut state = self.lock_from_thread();
                    if state.is_stopping {
                        return Err(error);
                    }
                    state.core.set_space(Space::Full);
                    state.wait(&self.0.wake_writer, LAZY_INTERVAL);
                }
                outcome => return outcome,
            }
        }
    }

    fn finish_commit(
        &self,
        batch: Option<Batch>,
        released: Option<SyncPoint>,
        is_synced: bool,
        space: Space,
    ) {
        let mut state = self.lock_from_thread();
        state.core.set_space(space);
        if state.core.awaits_room() {
            self.0.wake_compactor.notify_one();
        }
        if let Some(batch) = batch {
            state.core.written(batch);
        }
        let Some(point) = released else { return };
        state.core.synced(point);
        if is_synced {
            if state.wanted_on_disk > state.on_disk {
                self.0.wake_compactor.notify_one();
            }
            state.on_disk = point.ticket;
        }
    }
}

fn report_space(was_full: bool, is_full: bool) {
    match (was_full, is_full) {
        (false, true) => tracing::error!(
            "the disk or storage.max_size is full: writes are refused until there is room"
        ),
        (true, false) => tracing::info!("there is room again, and writes are accepted"),
        _ => {}
    }
}
