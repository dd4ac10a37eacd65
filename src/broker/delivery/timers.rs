//! This node's own deadlines, all on the broker's monotonic clock.

use std::sync::Arc;

use super::{ConnectionKey, Delivery};
use crate::broker::state::{Command, ConsumerKey, View};

/// How many timers fire at a time, so that a mass expiry does not keep the lock to itself.
const TIMERS_PER_TICK: usize = 256;

/// Timers with the same deadline fire in this order.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    /// It is the keepalive while the connection is open, and the time to flush once it is closing.
    Connection(ConnectionKey),
    /// Ends a connection whose token or login has expired.
    Login(ConnectionKey),
    /// Ends a round of reading a connection before it is judged.
    Probe(ConnectionKey),
    /// Forgets how far a client id's deadlines have been put off.
    Allowance(Arc<str>),
    /// Ends the pause in expiry that follows a stall.
    StallHold,
    /// Ends the wait for a SUBSCRIBE after a seek.
    Cursor(ConsumerKey),
    /// Ends the wait for other nodes' answers to the pending request with this number.
    ClientQuery(u64),
    SessionSearch,
    LogInterval,
    /// Looks for room for those who wait for `limits.max_buffered`.
    Room,
}

impl Delivery {
    #[inline]
    pub fn next_deadline(&self, view: &View<'_>) -> Option<u64> {
        let mut next = self.timers.first().map_or(u64::MAX, |(at, _)| *at);
        next = next.min(self.waits_deadline(view.now.clock).unwrap_or(u64::MAX));
        if self.has_searches() || self.must_announce_bridges() {
            next = next.min(view.now.clock);
        }
        if self.role.is_member {
            if !self.to_plan.is_empty() {
                next = next.min(view.now.clock);
            }
            next = next.min(self.report_deadline().unwrap_or(u64::MAX));
            next = next.min(self.erasure_deadline(view).unwrap_or(u64::MAX));
            next = next.min(self.next_expiry(view).unwrap_or(u64::MAX));
        }
        (next < u64::MAX).then_some(next)
    }

    /// A node has one `Command::Expire` under way at a time.
    #[inline]
    fn next_expiry(&self, view: &View<'_>) -> Option<u64> {
        // A sweep must not fill the journal, or every publisher would wait for the disk.
        let sweeps = view.is_sweeping() && !view.is_log_busy();
        sweeps
            .then_some(view.now.clock)
            .or_else(|| view.next_expiry())
            .filter(|_| !self.is_expiring && !self.has_just_stalled())
    }

    pub fn fire_timers(&mut self, view: &View<'_>) {
        let clock = view.now.clock;
        for _ in 0..TIMERS_PER_TICK {
            if self.timers.first().is_none_or(|(at, _)| *at > clock) {
                break;
            }
            match self.timers.pop_first().expect("one is due").1 {
                Timer::Connection(key) if self.is_out_of_time(key, clock) => {
                    self.probe_before_timeout(key, clock)
                }
                Timer::Connection(_) => {}
                Timer::Login(key) => self.end_login(view, key),
                Timer::Probe(key) => self.end_probe_round(view, key),
                Timer::Allowance(client_id) => self.forget_allowance(&client_id),
                Timer::StallHold => self.arrivals.held_until = 0,
                Timer::Cursor(key) => self.release_cursor(view, key),
                Timer::ClientQuery(number) => self.end_client_query(view, number),
                Timer::SessionSearch => self.continue_session_search(view),
                Timer::LogInterval => self.end_log_interval(),
                Timer::Room => self.look_for_room(view),
            }
        }
        self.continue_searches(view);
        self.report_if_due(view);
        self.drive_erasure(view);
        if self.role.is_member && self.next_expiry(view).is_some_and(|at| at <= clock) {
            self.is_expiring = true;
            self.propose(Command::Expire);
        }
    }

    #[inline]
    pub fn is_report_due(&self, clock: u64) -> bool {
        self.role.is_member && self.report_deadline().is_some_and(|at| at <= clock)
    }

    pub fn report_if_due(&mut self, view: &View<'_>) {
        if self.is_report_due(view.now.clock) {
            self.report_all(view);
        }
    }

    /// Moves a timer from one deadline to another. Either may be none.
    pub(super) fn move_timer(&mut self, timer: Timer, from: Option<u64>, to: Option<u64>) {
        if let Some(at) = from {
            self.timers.remove(&(at, timer.clone()));
        }
        self.timers.extend(to.map(|at| (at, timer)));
    }
}
