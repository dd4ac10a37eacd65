//! This node's side of durability: the tickets that output waits for, room on disk, and checkpoints.

use std::collections::BTreeSet;
use std::ops::Range;

use super::progress::REPORT_INTERVAL_MS;
use super::unread::OwedCursors;
use super::{ConnectionKey, Delivery, Read};
use crate::broker::notice::Durability;
use crate::broker::state::{Backlog, Fullness, InFlight, View};
use crate::log::{Checkpoint, Offset, Space, Ticket};

/// With `Durability::Order`, output waits only for reports. Their tickets start above all of the
/// log's, which so count as released.
const FIRST_REPORT_TICKET: Ticket = Ticket(1 << 62);

#[derive(Default)]
pub struct LocalStorage {
    pub synced: SyncPoint,
    /// Output that waits for this ticket or an earlier one may leave.
    pub released: Ticket,
    /// The ticket that will cover the next round of reports.
    pub next_report: Ticket,
    /// Whether something waits for the next sync.
    is_awaited: bool,
    /// When progress is next stored in the log, at the latest.
    progress_due: u64,
    pub space: Space,
    fullness: Fullness,
    /// The connections with output that waits for a ticket. Each is here once.
    pub holding: Vec<ConnectionKey>,
    /// The connections that are not read from until the writer has caught up.
    pub paused: BTreeSet<ConnectionKey>,
    /// The reads that must see what is not yet synced.
    pub waiting_reads: Vec<Read>,
    /// How many batches have gone to the writer.
    seals: u32,
    /// The size that the open batch had when it was first found full.
    full_at: Option<usize>,
}

/// How many bytes one connection has added to the batch that had this many seals before it.
#[derive(Clone, Copy, Default)]
pub struct BatchShare {
    seals: u32,
    bytes: u32,
}

/// All that a sync makes durable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SyncPoint {
    pub ticket: Ticket,
    pub next_offset: Offset,
}

/// A checkpoint, and a copy of the backlogs to go through outside the lock.
pub struct PendingCheckpoint {
    checkpoint: Checkpoint,
    ranges: Vec<Range<Offset>>,
    backlogs: Vec<Backlog>,
    cursors: Option<OwedCursors>,
}

impl PendingCheckpoint {
    /// It may be run once this is synced.
    pub fn ticket(&self) -> Ticket {
        self.checkpoint.ticket()
    }

    pub fn finish(mut self) -> Checkpoint {
        for offsets in self
            .ranges
            .into_iter()
            .chain(self.backlogs.iter().flat_map(Backlog::ranges))
        {
            self.checkpoint.pin(offsets);
        }
        if let Some(cursors) = self.cursors {
            self.checkpoint.pin_for(cursors.compile());
        }
        self.checkpoint
    }
}

impl LocalStorage {
    pub fn new(next_offset: Offset, durability: Durability) -> Self {
        let released = match durability {
            Durability::Sync => Ticket::default(),
            Durability::Order => FIRST_REPORT_TICKET,
        };
        Self {
            synced: SyncPoint {
                next_offset,
                ..SyncPoint::default()
            },
            released,
            next_report: Ticket(released.0 + 1),
            ..Self::default()
        }
    }

    /// Returns `ticket` unless it is released. Asking for one of the log's brings its sync forward.
    #[inline]
    pub fn needs(&mut self, ticket: Ticket) -> Option<Ticket> {
        let is_needed = ticket > self.released;
        self.is_awaited |= is_needed && ticket < FIRST_REPORT_TICKET;
        is_needed.then_some(ticket)
    }

    pub fn sync_soon(&mut self) {
        self.is_awaited = true;
    }

    /// Whether a connection may have `own` bytes in a batch that is full.
    ///
    /// Such a batch has an overdraft of the same size again, for light publishers. One is light while
    /// it has no more in the batch than an eighth of what is left of that.
    #[cold]
    pub fn may_overdraw(&mut self, view: &View<'_>, own: usize) -> bool {
        let overdrawn = view.unsealed_bytes() - *self.full_at.get_or_insert(view.unsealed_bytes());
        own <= view.max_unsealed().saturating_sub(overdrawn) / 8
    }

    #[inline]
    pub fn batch_share(&self, bytes: usize) -> BatchShare {
        BatchShare {
            seals: self.seals,
            bytes: bytes.try_into().unwrap_or(u32::MAX),
        }
    }

    #[inline]
    pub fn own_unsealed(&self, share: BatchShare) -> usize {
        if share.seals == self.seals {
            share.bytes as usize
        } else {
            0
        }
    }
}

impl Delivery {
    /// Has everything so far made durable at once, subscribers' progress included.
    pub fn hurry(&mut self) {
        self.storage.is_awaited |= self.durability == Durability::Sync;
        self.storage.progress_due = 0;
    }

    pub fn sync_soon(&mut self) {
        self.storage.sync_soon();
    }

    #[inline]
    pub fn awaits_sync(&self) -> bool {
        self.storage.is_awaited
    }

    /// Whether the batch that is about to be sealed should hold subscribers' progress.
    pub fn takes_progress(&mut self, clock: u64) -> bool {
        let is_due = self.storage.progress_due <= clock;
        if is_due {
            self.storage.progress_due = clock + REPORT_INTERVAL_MS;
        }
        is_due
    }

    /// Notes that all up to `ticket` has gone to the writer. Returns whether something waits for its sync.
    pub fn sealed(&mut self, ticket: Ticket) -> bool {
        if self.durability == Durability::Sync {
            self.storage.next_report = Ticket(ticket.0 + 1);
        }
        (self.storage.seals, self.storage.full_at) = (self.storage.seals.wrapping_add(1), None);
        self.wake_paused();
        std::mem::take(&mut self.storage.is_awaited)
    }

    pub fn wake_paused(&mut self) {
        for key in std::mem::take(&mut self.storage.paused) {
            self.wake(key);
        }
    }

    pub fn synced(&mut self, point: SyncPoint) {
        self.storage.synced = point;
        if self.durability == Durability::Sync {
            self.release_output(point.ticket);
        }
        for read in std::mem::take(&mut self.storage.waiting_reads) {
            self.queue_read(read);
        }
    }

    pub(super) fn release_output(&mut self, ticket: Ticket) {
        debug_assert!(
            ticket >= self.storage.released,
            "tickets are released in order"
        );
        self.storage.released = ticket;
        let mut holding = std::mem::take(&mut self.storage.holding);
        holding.retain(|&key| {
            let Some(connection) = self.connections.get_mut(key) else {
                return false;
            };
            let has_released = connection.output.release(ticket, &mut self.pool);
            let is_holding = connection.output.is_holding();
            if has_released {
                self.wake(key);
            }
            is_holding
        });
        self.storage.holding = holding;
    }

    #[inline]
    pub fn fullness(&self) -> Fullness {
        self.storage.fullness
    }

    /// Whether writes wait for history to make room, or for a census to say whose are refused.
    #[inline]
    pub fn awaits_room(&self) -> bool {
        match self.storage.space {
            Space::Reclaiming => true,
            Space::Tight => !self.holders.has_judged,
            Space::Enough | Space::Full => false,
        }
    }

    pub fn set_space(&mut self, space: Space) {
        if std::mem::replace(&mut self.storage.space, space) != space {
            self.set_memory_full(self.fullness() == Fullness::BacklogMemory);
            self.wake_paused();
        }
    }

    pub(super) fn set_memory_full(&mut self, is_full: bool) {
        if is_full && self.fullness() != Fullness::BacklogMemory {
            tracing::error!(
                "limits.max_backlog_memory is reached: writes are refused until subscribers catch up"
            );
        }
        self.storage.fullness = match self.storage.space {
            _ if is_full => Fullness::BacklogMemory,
            Space::Full => Fullness::Disk,
            _ => Fullness::Nothing,
        };
    }

    /// Pins what the state is owed, and what this node's connections have yet to report.
    pub fn pin(
        &mut self,
        view: &View<'_>,
        checkpoint: Checkpoint,
        mut pins: (Vec<Range<Offset>>, Vec<Backlog>),
    ) -> PendingCheckpoint {
        for connection in self.connections.values() {
            let Some(outgoing) = &connection.outgoing else {
                continue;
            };
            // The state's backlog of a durable session has all that this one has.
            if !connection.is_durable {
                outgoing.outbox.backlog.add_to(&mut pins);
            }
            let in_flight = outgoing.outbox.window.iter().filter_map(InFlight::offset);
            let assigned = (outgoing.assigned.iter()).chain(outgoing.held_back.iter().flatten());
            let offsets = (in_flight.chain(assigned.map(|it| it.offset)))
                .chain(outgoing.setbacks.iter().map(|it| it.offset));
            pins.0.extend(offsets.map(|it| it..it + 1));
        }
        self.storage.sync_soon();
        PendingCheckpoint {
            checkpoint,
            ranges: pins.0,
            backlogs: pins.1,
            cursors: self.owed_cursors(view),
        }
    }
}
