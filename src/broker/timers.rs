//! Deadlines, all on the broker's monotonic clock.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Core;
use super::command::Command;
use super::keys::{ConnectionKey, FeedKey, SessionKey};

/// How many timers fire at a time, so that a mass expiry does not keep the core to itself.
const TIMERS_PER_TICK: usize = 1024;
/// A will can be a large transaction, and a command is one record of the log.
const WRITTEN_BYTES_PER_TICK: usize = 8 << 20;

/// Those with the same deadline fire in this order.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    /// Keepalive while the connection is open, and the time to flush once it is closing.
    Connection(ConnectionKey),
    /// Ends a round of reading a connection before it is judged.
    Probe(ConnectionKey),
    /// Forgets how far a client id's deadlines have been put off.
    Allowance(Arc<str>),
    /// Ends the pause in expiry that follows a stall.
    StallHold,
    /// Ends the wait for a SUBSCRIBE after a seek.
    Cursor(FeedKey),
    Report,
    // These two change what is shared, and so fire inside a command.
    Will(Arc<str>),
    /// With its number, which orders sessions the same way on every node.
    Session(u64, SessionKey),
}

fn first(timers: &BTreeSet<(u64, Timer)>) -> Option<u64> {
    timers.first().map(|(at, _)| *at)
}

#[inline]
fn earliest(a: Option<u64>, b: Option<u64>) -> Option<u64> {
    a.zip(b).map(|(a, b)| a.min(b)).or(a).or(b)
}

impl Core {
    /// When `tick` is next due.
    #[inline]
    pub fn next_deadline(&self) -> Option<u64> {
        let serving = self.has_feeds_to_serve().then_some(self.now.clock);
        let own = earliest(
            earliest(first(&self.timers), serving),
            self.waits_deadline(),
        );
        let shared = earliest(self.next_expiry(), self.replica_deadline());
        earliest(own, shared).filter(|_| !self.is_stopping)
    }

    #[inline]
    fn next_expiry(&self) -> Option<u64> {
        let data = earliest(self.retained.next_expiry(), self.store.next_deadline());
        let may_expire = || !self.has_just_stalled() && self.may_expire();
        earliest(first(&self.deadlines), data).filter(|_| may_expire())
    }

    fn is_due(&self, deadline: Option<u64>) -> bool {
        deadline.is_some_and(|at| at <= self.now.clock)
    }

    pub fn tick(&mut self) {
        if self.is_stopping {
            return;
        }
        self.replica_tick();
        self.fire(|core| &mut core.timers);
        if self.is_due(self.next_expiry()) {
            self.set_expiring(true);
            self.propose(Command::Expire);
        }
        self.answer_due_waits();
        self.serve_feeds();
    }

    pub(super) fn apply_expire(&mut self) {
        if self.is_own_command() {
            self.set_expiring(false);
        }
        self.fire(|core| &mut core.deadlines);
        self.expire_retained();
        // Last, so that a will goes out before its client's keys are deleted.
        if !self.is_due(first(&self.deadlines)) && self.is_due(self.store.next_deadline()) {
            self.expire_keys();
        }
    }

    fn fire(&mut self, timers: fn(&mut Self) -> &mut BTreeSet<(u64, Timer)>) {
        let written_before = self.written_bytes;
        for _ in 0..TIMERS_PER_TICK {
            let next = first(timers(self));
            let written = self.written_bytes.saturating_sub(written_before);
            if !self.is_due(next) || written >= WRITTEN_BYTES_PER_TICK {
                return;
            }
            match timers(self).pop_first().expect("one is due").1 {
                Timer::Connection(key) => self.connection_timer(key),
                Timer::Probe(key) => self.probe_timer(key),
                Timer::Allowance(client_id) => self.forget_allowance(&client_id),
                Timer::StallHold => self.arrivals.held_until = 0,
                Timer::Cursor(key) => self.release_cursor(key),
                Timer::Report => self.close_report_interval(),
                Timer::Will(client_id) => self.publish_due_will(&client_id),
                Timer::Session(_, key) => self.expire_session(key),
            }
        }
    }

    /// Moves a timer from one deadline to another. Either may be none.
    pub(super) fn move_timer(&mut self, timer: Timer, from: Option<u64>, to: Option<u64>) {
        let timers = match timer {
            Timer::Connection(_)
            | Timer::Probe(_)
            | Timer::Allowance(_)
            | Timer::StallHold
            | Timer::Cursor(_)
            | Timer::Report => &mut self.timers,
            Timer::Will(_) | Timer::Session(..) => &mut self.deadlines,
        };
        if let Some(at) = from {
            timers.remove(&(at, timer.clone()));
        }
        if let Some(at) = to {
            timers.insert((at, timer));
        }
    }

    pub(super) fn seconds_from_now(&self, seconds: u32) -> u64 {
        self.now.clock + u64::from(seconds) * 1000
    }
}
