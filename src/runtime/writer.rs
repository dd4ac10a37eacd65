//! The thread that writes and syncs the log. Whatever arrives during one sync shares the next.

use std::time::{Duration, Instant};

use super::Runtime;

use crate::broker::{Commit, SyncPoint};
use crate::config::SyncMode;
use crate::log::{Batch, Error, Space, Writer};

/// How often the writer takes records that nobody waits for, and looks at the room on the disk.
const SEAL_INTERVAL: Duration = Duration::from_millis(200);
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

/// Records that nobody waits for are promised to the disk within a second. Each sync wears the disk,
/// so they wait for this much of it, less the time that a commit may take.
const PATIENCE: Duration = Duration::from_millis(700);

/// Decides when records that nobody waits for are written and synced.
struct Schedule {
    mode: SyncMode,
    /// When the records of the last write and the last sync were sealed.
    last_write: Instant,
    last_sync: Instant,
    /// The same for the last sync that had any records.
    last_commit: Instant,
    /// The longest that a commit has lately taken.
    slowest: Duration,
    is_short_of_room: bool,
}

impl Schedule {
    fn new(mode: SyncMode, now: Instant) -> Self {
        Self {
            mode,
            last_write: now,
            last_sync: now,
            last_commit: now,
            slowest: Duration::ZERO,
            is_short_of_room: false,
        }
    }

    fn patience(&self) -> Duration {
        match self.is_short_of_room {
            // What is given up for room is judged by what is synced.
            true => SEAL_INTERVAL,
            false => PATIENCE.saturating_sub(2 * self.slowest).max(SEAL_INTERVAL),
        }
    }

    fn is_sync_due(&self, now: Instant) -> bool {
        now - self.last_sync
            >= match self.mode {
                SyncMode::Always => self.patience(),
                SyncMode::Every(interval) => interval,
            }
    }

    /// Whether the log has been quiet for so long that a record of its own must say how far it is synced.
    fn is_mark_due(&self, now: Instant) -> bool {
        now - self.last_commit >= self.patience()
    }

    /// Without a sync, a write goes only to the system's cache, which wears nothing.
    fn is_write_due(&self, now: Instant) -> bool {
        self.mode != SyncMode::Always && now - self.last_write >= SEAL_INTERVAL
    }

    /// When to seal next, at the latest.
    fn deadline(&self, now: Instant) -> Instant {
        match self.mode {
            SyncMode::Always => (self.last_sync + self.patience()).min(now + SEAL_INTERVAL),
            SyncMode::Every(interval) => self.last_write + interval.min(SEAL_INTERVAL),
        }
    }

    fn synced(&mut self, sealed_at: Instant, now: Instant) {
        // The memory of a slow commit halves in about five seconds.
        let fading = (sealed_at - self.last_sync).as_secs_f64() / 7.0;
        self.slowest = (self.slowest.mul_f64((-fading).exp())).max(now - sealed_at);
        self.last_sync = sealed_at;
    }
}

impl Runtime {
    pub(super) fn run_writer(&self, mut writer: Writer, mode: SyncMode) -> Result<(), Error> {
        super::scheduling::prefer_short_turns();
        // With a `sync` interval, the point is that an acknowledgement waits only for the cache.
        if mode == SyncMode::Always {
            writer.bypass_cache();
        }
        let mut last_upkeep = Instant::now();
        let mut schedule = Schedule::new(mode, last_upkeep);
        let (mut was_full, mut has_unsynced) = (false, false);
        loop {
            let until = schedule.deadline(Instant::now());
            let Some((mut commit, must_sync, is_last)) = self.next_commit(until) else {
                return Ok(());
            };
            let now = Instant::now();
            let is_promised = commit.is_awaited && mode == SyncMode::Always;
            let syncs = is_promised || must_sync || schedule.is_sync_due(now);
            let writes = syncs || commit.is_awaited || schedule.is_write_due(now);
            if let Some(batch) = &mut commit.batch {
                self.retry_while_full(|| writer.spool(batch))?;
                has_unsynced = true;
            } else if !has_unsynced && schedule.is_mark_due(now) {
                self.retry_while_full(|| writer.record_sync())?;
            }
            if syncs {
                let start = Instant::now();
                self.retry_while_full(|| writer.sync())?;
                let end = Instant::now();
                schedule.synced(now, end);
                // A sync with nothing to write is not timed, as it would make the disk look faster.
                if std::mem::take(&mut has_unsynced) {
                    schedule.last_commit = now;
                    self.0.syncs.observe((end - start).as_secs_f64());
                    writer.note_sync_time(end - start);
                }
            } else if writes {
                self.retry_while_full(|| writer.flush())?;
            } else {
                writer.flush_behind();
            }
            if writes {
                schedule.last_write = now;
            }
            let space = writer.space();
            writer.yield_history()?;
            schedule.is_short_of_room = space != Space::Enough;
            let is_full = space == Space::Full || was_full && space == Space::Reclaiming;
            report_space(std::mem::replace(&mut was_full, is_full), is_full);
            self.finish_commit(commit.batch, writes.then_some(commit.point), syncs, space);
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
    fn next_commit(&self, until: Instant) -> Option<(Commit, bool, bool)> {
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

    /// Runs a step of a commit. The core has already accepted the records, so on a full disk this
    /// waits for space.
    fn retry_while_full(&self, mut step: impl FnMut() -> Result<(), Error>) -> Result<(), Error> {
        let mut is_reported = false;
        loop {
            match step() {
                Err(error) if error.is_full() => {
                    if !std::mem::replace(&mut is_reported, true) {
                        tracing::error!("{error}");
                    }
                    let mut state = self.lock_from_thread();
                    if state.is_stopping {
                        return Err(error);
                    }
                    state.core.set_space(Space::Full);
                    state.wait(&self.0.wake_writer, SEAL_INTERVAL);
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

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    /// Plays a minute in which nobody waits. Returns the number of syncs, and the longest time from
    /// a record's arrival to the end of its sync, after the first sync.
    fn play(commit_time: Duration) -> (u32, Duration) {
        let start = Instant::now();
        let (mut schedule, mut now) = (Schedule::new(SyncMode::Always, start), start);
        let (mut syncs, mut longest) = (0, Duration::ZERO);
        while now - start < 60_000 * MS {
            now = now.max(schedule.deadline(now));
            if schedule.is_sync_due(now) {
                if syncs > 0 {
                    longest = longest.max(now + commit_time - schedule.last_sync);
                }
                schedule.synced(now, now + commit_time);
                (now, syncs) = (now + commit_time, syncs + 1);
            }
        }
        (syncs, longest)
    }

    #[test]
    fn what_nobody_waits_for_is_synced_seldom_but_within_a_second() {
        assert!(play(MS).0 < 90);
        for commit_time in [1, 100, 350, 490] {
            assert!(play(commit_time * MS).1 < 1000 * MS, "{commit_time} ms");
        }
    }

    #[test]
    fn syncs_of_nothing_do_not_put_off_the_mark_of_the_last_commit() {
        let start = Instant::now();
        let mut schedule = Schedule::new(SyncMode::Every(100 * MS), start);
        for tenths in 1..10 {
            let now = start + tenths * 100 * MS;
            schedule.synced(now, now);
        }
        assert!(schedule.is_mark_due(start + 950 * MS));
    }

    #[test]
    fn with_a_long_interval_records_are_written_long_before_they_are_synced() {
        let start = Instant::now();
        let schedule = Schedule::new(SyncMode::Every(60_000 * MS), start);
        let now = schedule.deadline(start);
        assert!(now - start < 1000 * MS);
        assert!(schedule.is_write_due(now) && !schedule.is_sync_due(now));
    }
}
