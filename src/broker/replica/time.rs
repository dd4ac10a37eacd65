//! The cluster's time. Its clock is that of its fastest node, and its wall clock that of the node
//! that has served longest, so that one which joins with a wrong clock moves nothing.

use super::entry::{FIRST_VERSION, Header};
use crate::broker::{Core, rows};
use crate::store::Now;

/// Where an empty cluster's clock starts. It leaves decades to count back, and it is no node's wall
/// clock, which could be wrong.
const FIRST_CLOCK: u64 = 1 << 40;

impl Core {
    /// Starts the command that an entry is to the log.
    pub(super) fn begin_entry(&mut self, header: &Header<'_>) {
        if header.version != FIRST_VERSION {
            self.tie_log_to_clock();
        }
        self.membership.clock = self.membership.clock.max(header.now.clock);
        self.now.clock = self.membership.clock;
        self.journal.begin(match header.version {
            FIRST_VERSION => header.now.wall,
            _ => self.log_time(),
        });
        self.now.wall = self.cluster_wall();
    }

    fn cluster_wall(&self) -> u64 {
        self.journal
            .time()
            .saturating_add_signed(self.timeline.lead())
    }

    /// In format 1 the log's time followed the wall clock. From here on it follows the clock.
    pub(super) fn tie_log_to_clock(&mut self) {
        let skew = self
            .membership
            .clock
            .wrapping_sub(self.journal.time())
            .cast_signed();
        if skew != self.durability.skew && self.journal.time() > 0 {
            self.durability.skew = skew;
            self.journal
                .put(rows::BROKER, rows::CLOCK_SKEW, &skew.to_be_bytes());
        }
    }

    /// A node that joins may be the first after an outage, so it keeps time until an older one writes.
    pub(super) fn keep_time(&mut self, header: &Header<'_>, node: u64) {
        let (is_join, timekeeper) = (header.number == 1, self.timeline.timekeeper);
        if header.version == FIRST_VERSION
            || !is_join && node > timekeeper && self.is_alive(timekeeper)
        {
            return;
        }
        if node != timekeeper {
            self.change_timeline(|timeline, _| timeline.timekeeper = node);
        }
        match is_join {
            // Its own clock is behind if it had yet to catch up.
            true => self.follow_wall_from_start(Now {
                clock: self.now.clock,
                ..header.now
            }),
            false => self.follow_wall(header.now),
        }
        self.now.wall = self.cluster_wall();
    }

    /// Goes on by the time since the last entry, which is a downtime if every node was down.
    pub(super) fn add_downtime(&mut self) {
        self.catch_up_with_clock(match self.journal.time() {
            0 => FIRST_CLOCK,
            _ => self.membership.clock + self.believed_downtime(self.now.wall),
        });
    }

    pub(super) fn catch_up_with_clock(&mut self, clock: u64) {
        let ahead = clock.saturating_sub(self.now.clock);
        self.now.clock += ahead;
        self.clock_lead += ahead;
        // Connections must not time out for it. Small steps are within keepalive's slack.
        if ahead > 100 {
            for connection in self.connections.values_mut() {
                connection.last_heard += ahead;
            }
        }
    }
}
