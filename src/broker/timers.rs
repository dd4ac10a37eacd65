//! Deadlines, all on the broker's monotonic clock.

use std::sync::Arc;

use super::Core;
use super::command::Command;
use super::keys::{ConnectionKey, SessionKey};

/// How many timers one tick fires, so that a mass expiry does not keep the core to itself.
const TIMERS_PER_TICK: usize = 1024;

/// Those with the same deadline fire in this order.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    /// Keepalive while the connection is open, and the time to flush once it is closing.
    Connection(ConnectionKey),
    Will(Arc<str>),
    Session(SessionKey),
    Report,
}

impl Core {
    /// When `tick` is next due.
    #[inline]
    pub fn next_deadline(&self) -> Option<u64> {
        let own = self.timers.first().map(|(at, _)| *at);
        [own, self.retained.next_expiry(), self.requests_deadline()]
            .into_iter()
            .flatten()
            .min()
            .filter(|_| !self.is_stopping)
    }

    pub fn tick(&mut self) {
        if self.is_stopping {
            return;
        }
        for _ in 0..TIMERS_PER_TICK {
            if self
                .timers
                .first()
                .is_none_or(|(at, _)| *at > self.now.clock)
            {
                if (self.retained.next_expiry()).is_some_and(|at| at <= self.now.clock) {
                    self.propose(Command::ExpireRetained);
                }
                // Last, so that a will goes out before its client's keys are deleted.
                return self.requests_tick();
            }
            match self.timers.pop_first().expect("one is due").1 {
                Timer::Connection(key) => self.connection_timer(key),
                Timer::Will(client_id) => self.propose(Command::PublishWill(client_id)),
                Timer::Session(key) => self.propose(Command::ExpireSession(key)),
                Timer::Report => self.close_report_interval(),
            }
        }
    }

    /// Moves a timer from one deadline to another. Either may be none.
    pub(super) fn move_timer(&mut self, timer: Timer, from: Option<u64>, to: Option<u64>) {
        if let Some(at) = from {
            self.timers.remove(&(at, timer.clone()));
        }
        if let Some(at) = to {
            self.timers.insert((at, timer));
        }
    }

    pub(super) fn seconds_from_now(&self, seconds: u32) -> u64 {
        self.now.clock + u64::from(seconds) * 1000
    }
}
