//! The cluster's time. Its clock is that of its fastest node, and its wall clock that of the node
//! that has served longest, so that one which joins with a wrong clock moves nothing.

use super::entry::{FIRST_VERSION, Header};
use super::{ClusterState, Replica};
use crate::broker::state::{Context, State};
use crate::log::Journal;
use crate::store::Now;

/// Where an empty cluster's clock starts. It leaves decades to count back, and it is no node's wall
/// clock, which could be wrong.
const FIRST_CLOCK: u64 = 1 << 40;

impl ClusterState {
    /// The time at which a broker starts on this log.
    pub fn time_at_start(&self, state: &State, journal: &Journal, wall: u64) -> Now {
        let clock = match self.binding {
            // A node adds its downtime once it has caught up, since the others may have been running.
            Some(_) => self.clock,
            None if journal.time() == 0 => wall,
            None => state.last_clock(journal) + state.believed_downtime(journal, wall),
        };
        Now { clock, wall }
    }

    /// Starts the command that an entry is to the log.
    pub(super) fn begin_entry(
        &mut self,
        state: &mut State,
        cx: &mut Context<'_>,
        header: &Header<'_>,
    ) {
        if header.version != FIRST_VERSION {
            state.tie_log_to_clock(cx.journal, self.clock);
        }
        self.clock = self.clock.max(header.now.clock);
        cx.now.clock = self.clock;
        cx.journal.begin(match header.version {
            FIRST_VERSION => header.now.wall,
            _ => state.log_time(cx.now),
        });
        cx.now.wall = wall(state, cx.journal);
    }

    /// A node that joins may be the first after an outage, so it keeps time until an older one writes.
    pub(super) fn keep_time(&self, state: &mut State, cx: &mut Context<'_>, header: &Header<'_>) {
        let timekeeper = state.timeline().timekeeper;
        let has_elder =
            cx.proposer > timekeeper && self.living().any(|(_, it)| it.id == timekeeper);
        if header.version == FIRST_VERSION || has_elder && !header.is_join() {
            return;
        }
        state.set_timekeeper(cx.journal, cx.proposer);
        match header.is_join() {
            // Its own clock is behind if it had yet to catch up.
            true => state.follow_wall_from_start(
                cx,
                Now {
                    clock: self.clock,
                    ..header.now
                },
            ),
            false => state.follow_wall(cx, header.now),
        }
        cx.now.wall = wall(state, cx.journal);
    }
}

fn wall(state: &State, journal: &Journal) -> u64 {
    journal
        .time()
        .saturating_add_signed(state.timeline().lead())
}

impl Replica {
    /// The time of the last entry applied, which this node's clock must not be behind.
    pub fn clock(&self) -> u64 {
        self.cluster.clock
    }

    /// The clock after the time since the last entry, which is a downtime if every node was down.
    pub fn clock_after_downtime(&self, state: &State, journal: &Journal, wall: u64) -> u64 {
        match journal.time() {
            0 => FIRST_CLOCK,
            _ => self.cluster.clock + state.believed_downtime(journal, wall),
        }
    }
}
