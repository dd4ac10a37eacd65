//! The core's side of durability: sealing batches, releasing what waited for a sync, storing
//! subscribers' progress, and checkpoints.

use std::collections::BTreeSet;

use super::Core;
use super::backlog::Backlog;
use super::command::Command;
use super::fetch::Read;
use super::keys::{ConnectionKey, FeedKey, SessionKey};
use super::output::Lane;
use super::publish::Refusal;
use super::replica::FIRST_REPORT_TICKET;
use super::rows;
use super::window::InFlight;

use crate::log::{Batch, Checkpoint, Offset, Space, Ticket};

/// This much is worth writing even though nobody waits for it.
const WRITE_BYTES: usize = 512 << 10;
/// Publishers are not read from while this much waits for the writer.
const MAX_UNSEALED_BYTES: usize = 8 << 20;
/// How far subscribers' QoS 1 progress may lag on disk. A crash repeats that much.
const PROGRESS_INTERVAL_MS: u64 = 100;
/// Session and feed numbers are reserved in the log this many at a time.
const NUMBER_BLOCK: u64 = 4096;
/// The stored skew is renewed when the two clocks have drifted apart by this much.
const SKEW_TOLERANCE_MS: u64 = 1000;

#[derive(Default)]
pub struct Durability {
    pub synced: SyncPoint,
    /// Output that waits for this ticket or an earlier one may leave.
    pub released: Ticket,
    /// The stream is what makes things durable, so no output waits for the disk.
    is_replica: bool,
    sealed: Ticket,
    /// Something waits for the next sync.
    is_awaited: bool,
    /// The disk or `storage.max_size` is.
    pub is_full: bool,
    /// The log is being read back, and what the core writes goes nowhere.
    pub is_recovering: bool,
    /// Connections with output that waits for a sync. Each is here once.
    pub holding: Vec<ConnectionKey>,
    /// Connections that are not read from until the writer has caught up.
    pub paused: BTreeSet<ConnectionKey>,
    pub waiting_reads: Vec<Read>,
    pub dirty_sessions: Vec<SessionKey>,
    pub dirty_feeds: Vec<FeedKey>,
    /// When progress is next stored, at the latest.
    pub progress_due: u64,
    pub last_number: u64,
    pub reserved_numbers: u64,
    /// The broker's clock less the log's time, as last stored.
    pub skew: i64,
}

/// All that a sync makes durable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SyncPoint {
    pub ticket: Ticket,
    pub next_offset: Offset,
}

pub struct Commit {
    pub batch: Option<Batch>,
    /// To be given to `synced` once this batch and all before it are.
    pub point: SyncPoint,
    /// The sync should follow at once.
    pub is_awaited: bool,
}

/// A checkpoint, and a copy of the backlogs to go through outside the lock.
pub struct PendingCheckpoint {
    checkpoint: Checkpoint,
    backlogs: Vec<Backlog>,
}

impl PendingCheckpoint {
    /// It may be run once this is synced.
    pub fn ticket(&self) -> Ticket {
        self.checkpoint.ticket()
    }

    pub fn finish(mut self) -> Checkpoint {
        for offsets in self.backlogs.iter().flat_map(Backlog::ranges) {
            self.checkpoint.keep(offsets);
        }
        self.checkpoint
    }
}

impl Durability {
    /// `ticket`, unless it is synced. Asking for one that is not brings its sync forward.
    #[inline]
    pub fn needs(&mut self, ticket: Ticket) -> Option<Ticket> {
        let is_needed = ticket > self.released;
        self.is_awaited |= is_needed && !self.is_replica;
        is_needed.then_some(ticket)
    }

    /// Has everything so far made durable at once, subscribers' progress included.
    pub fn hurry(&mut self) {
        self.is_awaited |= !self.is_replica;
        self.progress_due = 0;
    }

    pub fn sync_soon(&mut self) {
        self.is_awaited = true;
    }

    pub fn postpone_progress(&mut self, clock: u64) {
        self.progress_due = clock + PROGRESS_INTERVAL_MS;
    }

    pub fn become_replica(&mut self) {
        (self.is_replica, self.released) = (true, FIRST_REPORT_TICKET);
    }

    fn next_ticket(&self) -> Ticket {
        Ticket(self.sealed.0 + 1)
    }
}

impl Core {
    /// Whether the writer should call `seal` now. It must do so every fraction of a second anyway.
    #[inline]
    pub fn wants_commit(&self) -> bool {
        self.durability.is_awaited || self.journal.unsealed_bytes() >= WRITE_BYTES
    }

    #[inline]
    pub fn is_disk_behind(&self) -> bool {
        self.journal.unsealed_bytes() >= MAX_UNSEALED_BYTES
    }

    /// Whether what clients send has to wait for the writer, or for the cluster's stream.
    #[inline]
    pub fn is_backed_up(&self) -> bool {
        self.is_disk_behind() || self.has_many_proposals()
    }

    pub fn seal(&mut self) -> Commit {
        if !self.is_replica() {
            self.journal.begin(self.now.wall);
            if self.durability.progress_due <= self.now.clock {
                self.store_progress();
                self.durability.postpone_progress(self.now.clock);
            }
            self.store_skew();
        }
        let batch = self.journal.seal();
        self.durability.sealed = self.journal.ticket();
        for key in std::mem::take(&mut self.durability.paused) {
            self.wake(key);
        }
        Commit {
            batch,
            point: SyncPoint {
                ticket: self.durability.sealed,
                next_offset: self.journal.next_offset(),
            },
            is_awaited: std::mem::take(&mut self.durability.is_awaited),
        }
    }

    pub fn written(&mut self, batch: Batch) {
        self.journal.written(batch);
    }

    pub fn synced(&mut self, point: SyncPoint) {
        self.durability.synced = point;
        if !self.is_replica() {
            self.release_output(point.ticket);
        }
        for read in std::mem::take(&mut self.durability.waiting_reads) {
            self.queue_read(read);
        }
    }

    pub(super) fn release_output(&mut self, ticket: Ticket) {
        self.durability.released = ticket;
        let mut holding = std::mem::take(&mut self.durability.holding);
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
        self.durability.holding = holding;
    }

    pub fn is_synced(&mut self, ticket: Ticket) -> bool {
        self.durability.needs(ticket).is_none()
    }

    pub fn set_space(&mut self, space: Space) {
        self.durability.is_full = space == Space::Full;
    }

    #[inline]
    pub(super) fn check_space(&self) -> Result<(), Refusal> {
        match self.durability.is_full {
            true => Err(Refusal::quota("the disk or storage.max_size is full")),
            false => Ok(()),
        }
    }

    /// Notes that the session's outbox has changed.
    #[inline]
    pub(super) fn touch_session(&mut self, key: SessionKey) {
        let session = &mut self.sessions[key];
        let is_ours = session.connection.is_some() || !self.durability.is_replica;
        if session.is_durable && is_ours && !std::mem::replace(&mut session.is_dirty, true) {
            self.durability.dirty_sessions.push(key);
        }
    }

    #[inline]
    pub(super) fn touch_feed(&mut self, key: FeedKey) {
        let feed = &mut self.feeds[key];
        if !feed.is_stored || feed.is_dirty {
            return;
        }
        if !self.durability.is_replica || feed.is_shared() {
            feed.is_dirty = true;
            self.durability.dirty_feeds.push(key);
        } else if let (Some(_), Some(&(session, _))) = (&feed.agreed, feed.members.first()) {
            // A session's own cursor goes in its report.
            feed.is_dirty = true;
            self.touch_session(session);
        }
    }

    /// The ticket that covers a durable session's outbox as it will be when it is next stored.
    pub(super) fn progress_ticket(&mut self, key: SessionKey) -> Ticket {
        if self.is_replica() {
            return self.report_ticket(key);
        }
        self.touch_session(key);
        self.durability.hurry();
        self.durability.next_ticket()
    }

    /// Holds the connection's next deliveries until a durable feed's progress is on disk, or after a
    /// crash another member would get them too.
    pub(super) fn fence_on_feed_progress(&mut self, connection: ConnectionKey, key: FeedKey) {
        self.touch_feed(key);
        self.durability.hurry();
        self.write(
            connection,
            Lane::Delivery,
            self.durability.next_ticket(),
            |_, _| {},
        );
    }

    /// Always all of it in one command: a message that has left a feed must be in a session's window.
    pub(super) fn store_progress(&mut self) {
        let next_offset = self.journal.next_offset();
        let mut row = Vec::new();
        for key in self.durability.dirty_sessions.drain(..) {
            if let Some(session) = self.sessions.get_mut(key) {
                session.is_dirty = false;
                row.clear();
                session.encode_outbox(next_offset, &mut row);
                self.journal
                    .put(rows::OUTBOXES, &rows::key(session.number, &[]), &row);
            }
        }
        self.store_dirty_feeds();
    }

    pub(super) fn store_dirty_feeds(&mut self) {
        while let Some(key) = self.durability.dirty_feeds.pop() {
            if let Some(feed) = self.feeds.get_mut(key) {
                feed.is_dirty = false;
                self.store_feed(key);
            }
        }
    }

    /// With the skew, the next start can tell the broker's clock from the wall's.
    fn store_skew(&mut self) {
        let skew = self
            .now
            .clock
            .wrapping_sub(self.journal.time())
            .cast_signed();
        if skew.abs_diff(self.durability.skew) > SKEW_TOLERANCE_MS && !self.durability.is_full {
            self.durability.skew = skew;
            self.journal
                .put(rows::BROKER, rows::CLOCK_SKEW, &skew.to_be_bytes());
        }
    }

    pub(super) fn next_number(&mut self) -> u64 {
        let durability = &mut self.durability;
        durability.last_number += 1;
        // A node of a cluster stores the number itself with every entry.
        if durability.last_number > durability.reserved_numbers && !durability.is_replica {
            durability.reserved_numbers = durability.last_number + NUMBER_BLOCK;
            let reserved = durability.reserved_numbers.to_be_bytes();
            self.journal
                .put(rows::BROKER, rows::RESERVED_NUMBERS, &reserved);
        }
        durability.last_number
    }

    pub fn history_floor(&self) -> Offset {
        self.journal.history_floor()
    }

    pub fn trim_history(&mut self, floor: Offset) {
        if self.is_member() && !self.is_stopping {
            self.propose(Command::TrimHistory(floor));
        }
    }

    /// Marks a place that recovery can start from.
    pub fn checkpoint(&mut self) -> PendingCheckpoint {
        for key in self.feeds.keys() {
            // A live cursor moves with the head without its row changing.
            if (self.feeds[key].cursor.as_ref()).is_some_and(|cursor| cursor.is_live) {
                self.touch_feed(key);
            }
        }
        if self.is_replica() {
            self.store_dirty_feeds();
        } else {
            self.journal.begin(self.now.wall);
            self.store_progress();
        }
        let (mut backlogs, mut in_flight) = (Vec::new(), Vec::new());
        let mut note = |number, is_stored, backlog: &mut Backlog| {
            if is_stored {
                rows::store_backlog(&mut self.journal, number, backlog);
            }
            backlogs.extend((!backlog.is_empty()).then(|| backlog.clone()));
        };
        for session in self.sessions.values_mut() {
            let mut is_stored = session.is_durable;
            // The agreed outbox is the stored one, if there are two.
            for outbox in session.agreed.iter_mut().chain(&mut session.outbox) {
                note(
                    session.number,
                    std::mem::take(&mut is_stored),
                    &mut outbox.backlog,
                );
                in_flight.extend(outbox.window.iter().filter_map(InFlight::offset));
            }
        }
        for feed in self.feeds.values_mut() {
            note(feed.number, feed.is_stored, &mut feed.backlog);
            in_flight.extend(feed.unacknowledged());
        }
        let mut checkpoint = self.journal.checkpoint();
        in_flight
            .into_iter()
            .for_each(|offset| checkpoint.keep(offset..offset + 1));
        self.durability.sync_soon();
        PendingCheckpoint {
            checkpoint,
            backlogs,
        }
    }
}
