//! Following the wall clock without being moved by it: its steps, and the time between two runs.

use std::sync::Arc;

use super::timeline::{Doubt, Downtime, Timeline};
use super::{Context, State, rows};
use crate::log::Journal;
use crate::mqtt::position::format_time;
use crate::store::Now;

const HOUR_MS: u64 = 60 * 60 * 1000;
/// A downtime of up to this long counts at once.
const DAY_MS: u64 = 24 * HOUR_MS;
/// A clock that is before this, 2026-12-01, is older than the release and so has not been set.
pub const RELEASED_MS: u64 = 1_796_083_200_000;
/// The two clocks are read one after the other, so smaller differences are no step.
const STEP_MS: u64 = 20;
/// A step of this size is logged, and means that the wall clock has not held.
const LARGE_STEP_MS: u64 = 5_000;

impl State {
    /// The time that the log gives to what happens now.
    #[inline]
    pub fn log_time(&self, now: Now) -> u64 {
        now.clock.saturating_add_signed(-self.skew)
    }

    /// How far the wall clock is ahead of the log's time.
    #[inline]
    fn lead_at(&self, now: Now) -> i64 {
        now.wall
            .wrapping_sub(now.clock)
            .cast_signed()
            .wrapping_add(self.skew)
    }

    /// Whether the log has ever seen a wall clock that was set.
    fn was_wall_set(&self, now: Now) -> bool {
        self.log_time(now)
            .saturating_add_signed(self.timeline.anchor)
            >= RELEASED_MS
    }

    /// Starts a command at this machine's own time.
    #[inline(always)]
    pub fn begin(&mut self, cx: &mut Context<'_>) {
        // All the packets of one read have the same time, so it is looked at once.
        if self.last_begun == cx.now {
            cx.journal.begin(cx.journal.time());
        } else {
            self.begin_later(cx);
        }
    }

    #[inline(never)]
    fn begin_later(&mut self, cx: &mut Context<'_>) {
        self.last_begun = cx.now;
        cx.journal.begin(self.log_time(cx.now));
        self.follow_wall(cx, cx.now);
    }

    /// The clock when the log's last record was written.
    pub fn last_clock(&self, journal: &Journal) -> u64 {
        journal.time().saturating_add_signed(self.skew)
    }

    /// In format 1 the log's time could follow the wall clock. From here on it follows `clock`.
    pub fn tie_log_to_clock(&mut self, journal: &mut Journal, clock: u64) {
        let skew = clock.wrapping_sub(journal.time()).cast_signed();
        if skew != self.skew && journal.time() > 0 {
            self.skew = skew;
            journal.put(rows::BROKER, rows::CLOCK_SKEW, &skew.to_be_bytes());
        }
    }

    pub fn set_timekeeper(&mut self, journal: &mut Journal, node: u64) {
        if node != self.timeline.timekeeper {
            self.change_timeline(journal, |timeline| timeline.timekeeper = node);
        }
    }

    /// How far the clock goes on from the last record, at a start whose wall clock reads `wall`.
    pub fn believed_downtime(&self, journal: &Journal, wall: u64) -> u64 {
        let doubted = self.timeline.doubt.map_or(0, |doubt| doubt.downtime.ms);
        let last = journal.time().saturating_add_signed(self.timeline.anchor);
        match wall.checked_sub(last.saturating_add(doubted)) {
            Some(ms @ ..=DAY_MS) if wall >= RELEASED_MS => ms,
            // The downtime must fall between two times of the log.
            _ => 1,
        }
    }

    /// Notes the wall clock of a start. If it is far ahead, or not set, the downtime is in doubt.
    pub fn follow_wall_from_start(&mut self, cx: &mut Context<'_>, now: Now) {
        let gap = self.lead_at(now).saturating_sub(self.timeline.anchor);

        if now.wall < RELEASED_MS {
            tracing::warn!(time = %format_time(now.wall), "the clock is not set, so the downtime counts only once it is");
        }
        if self.timeline.doubt.is_none()
            && self.was_wall_set(cx.now)
            && (now.wall < RELEASED_MS || gap > DAY_MS.cast_signed())
        {
            let (time, offset) = (self.log_time(cx.now), cx.journal.next_offset());
            let serial = self.retained.serial;
            self.change_timeline(cx.journal, |timeline| {
                let downtime = Downtime {
                    ms: 0,
                    time,
                    offset,
                };
                timeline.doubt = Some(Doubt {
                    downtime,
                    serial,
                    held_since: time,
                });
            });
        }
        self.follow_wall(cx, now);
    }

    /// Notes a reading of both clocks, inside a command.
    #[inline]
    pub fn follow_wall(&mut self, cx: &mut Context<'_>, now: Now) {
        let lead = self.lead_at(now);
        if lead.abs_diff(self.timeline.lead()) > STEP_MS {
            self.note_step(cx, now.wall, lead);
        }
        if self.timeline.doubt.is_some() && now.wall >= RELEASED_MS {
            self.review_doubt(cx, lead);
        }
    }

    #[cold]
    fn note_step(&mut self, cx: &mut Context<'_>, wall: u64, lead: i64) {
        let step = lead.saturating_sub(self.timeline.lead());
        if step.unsigned_abs() >= LARGE_STEP_MS
            && self.timeline.doubt.is_none()
            && self.was_wall_set(cx.now)
            && cx.may_log()
        {
            tracing::warn!(
                seconds = step / 1000,
                "the wall clock has stepped: message times follow it, and ages and deadlines do not"
            );
        }
        let from = cx.journal.next_offset();
        self.change_timeline(cx.journal, |timeline| {
            timeline.step(from, lead);
            if timeline.doubt.is_none() && wall >= RELEASED_MS {
                timeline.anchor = lead;
            }
        });
    }

    #[cold]
    fn review_doubt(&mut self, cx: &mut Context<'_>, lead: i64) {
        let (time, mut doubt) = (
            self.log_time(cx.now),
            self.timeline.doubt.expect("there is one"),
        );
        let ms = u64::try_from(lead.saturating_sub(self.timeline.anchor)).unwrap_or(0);
        let has_held = ms.abs_diff(doubt.downtime.ms) < LARGE_STEP_MS;
        doubt.downtime.ms = ms;
        if ms <= DAY_MS || has_held && time >= doubt.held_since + HOUR_MS {
            self.count_downtime(cx, doubt, lead);
        } else if !has_held {
            tracing::warn!(
                hours = ms / HOUR_MS,
                "by the clock the broker was down for over a day: nothing is removed on that account until the clock has held for an hour"
            );
            doubt.held_since = time;
            self.change_timeline(cx.journal, |timeline| timeline.doubt = Some(doubt));
        }
    }

    /// Brings forward the deadlines that were set before the downtime.
    fn count_downtime(&mut self, cx: &mut Context<'_>, doubt: Doubt, lead: i64) {
        let Downtime { ms, time, .. } = doubt.downtime;
        tracing::info!(seconds = ms / 1000, "the downtime now counts");
        let (skew, anchor) = (self.skew, self.timeline.anchor);
        self.change_timeline(cx.journal, |timeline| {
            (timeline.doubt, timeline.anchor) = (None, lead);
            if ms > 0 {
                timeline.add_downtime(doubt.downtime);
            }
        });
        if ms > 0 {
            let clock = time.saturating_add_signed(skew);
            self.age_sessions(cx, clock, ms);
            self.age_retained(cx, doubt.serial, ms);
            self.store
                .get_mut()
                .count_downtime(clock, anchor.saturating_sub(skew), ms, cx.journal);
        }
    }

    pub(super) fn change_timeline(
        &mut self,
        journal: &mut Journal,
        change: impl FnOnce(&mut Timeline),
    ) {
        change(Arc::make_mut(&mut self.timeline));
        self.store_timeline(journal);
    }

    pub fn store_timeline(&self, journal: &mut Journal) {
        journal.put(rows::BROKER, rows::TIMELINE, &self.timeline.encode());
    }
}
