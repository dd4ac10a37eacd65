//! The core's side of durability: sealing batches, releasing what waited for a sync, storing
//! subscribers' progress, and checkpoints.

use std::collections::BTreeSet;

use super::Core;
use super::backlog::Backlog;

use super::fetch::Read;
use super::keys::{ConnectionKey, FeedKey, SessionKey};

use super::publish::Refusal;
use super::replica::FIRST_REPORT_TICKET;
use super::rows;
use super::unread::OwedCursors;
use super::window::InFlight;

use crate::log::{Batch, Checkpoint, Offset, Space, Ticket};

/// This much is worth writing even though nobody waits for it.
const WRITE_BYTES: usize = 512 << 10;

/// How far subscribers' QoS 1 progress may lag on disk. A crash repeats that much.
const PROGRESS_INTERVAL_MS: u64 = 100;
/// Session and feed numbers are reserved in the log this many at a time.
const NUMBER_BLOCK: u64 = 4096;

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
    pub space: Space,
    /// Whether all writes are refused, for want of room on disk or for backlogs in memory.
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
    /// How far the broker's clock is ahead of the log's time. It is 0 unless format 1 made it another.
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
    cursors: Option<OwedCursors>,
}

impl PendingCheckpoint {
    /// It may be run once this is synced.
    pub fn ticket(&self) -> Ticket {
        self.checkpoint.ticket()
    }

    pub fn finish(mut self) -> Checkpoint {
        for offsets in self.backlogs.iter().flat_map(Backlog::ranges) {
            self.checkpoint.pin(offsets);
        }
        if let Some(cursors) = self.cursors {
            self.checkpoint.pin_for(cursors.compile());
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
        self.durability.is_awaited
            || self.journal.unsealed_bytes() >= WRITE_BYTES
            || self.is_disk_behind()
    }

    #[inline]
    pub fn is_disk_behind(&self) -> bool {
        self.journal.unsealed_bytes() >= self.journal.max_unsealed()
    }

    /// Whether what clients send has to wait for the writer, for room, or for the cluster's stream.
    #[inline]
    pub fn is_backed_up(&self) -> bool {
        self.awaits_room() || self.is_disk_behind() || self.has_many_proposals()
    }

    /// Whether writes wait for history to make room, or for a census to say whose are refused.
    #[inline]
    pub fn awaits_room(&self) -> bool {
        match self.durability.space {
            Space::Reclaiming => true,
            Space::Tight => !self.holders.has_judged,
            Space::Enough | Space::Full => false,
        }
    }

    pub fn seal(&mut self) -> Commit {
        if !self.is_replica() {
            self.begin_command();
            if self.durability.progress_due <= self.now.clock {
                self.store_progress();
                self.durability.postpone_progress(self.now.clock);
            }
            // The next start measures its downtime from the last record.
            if self.is_stopping {
                self.store_timeline();
            }
        }
        let batch = self.journal.seal();
        self.durability.sealed = self.journal.ticket();
        self.wake_paused();
        Commit {
            batch,
            point: SyncPoint {
                ticket: self.durability.sealed,
                next_offset: self.journal.next_offset(),
            },
            is_awaited: std::mem::take(&mut self.durability.is_awaited),
        }
    }

    pub(super) fn wake_paused(&mut self) {
        for key in std::mem::take(&mut self.durability.paused) {
            self.wake(key);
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
        if std::mem::replace(&mut self.durability.space, space) != space {
            self.set_memory_full(self.holders.is_memory_full);
            self.wake_paused();
        }
    }

    /// Has the writer commit at once if writes wait for room, since it then measures the disk.
    pub fn measure_again(&mut self) {
        self.durability.is_awaited |= self.awaits_room();
    }

    pub(super) fn set_memory_full(&mut self, is_full: bool) {
        if is_full && !self.holders.is_memory_full {
            tracing::error!(
                "limits.max_backlog_memory is reached: writes are refused until subscribers catch up"
            );
        }
        self.holders.is_memory_full = is_full;
        self.durability.is_full = is_full || self.durability.space == Space::Full;
    }

    #[inline]
    pub(super) fn check_space(&self) -> Result<(), Refusal> {
        match self.durability.is_full {
            true if self.holders.is_memory_full => {
                Err(Refusal::quota("limits.max_backlog_memory is reached"))
            }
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
            if self.sessions[session].is_durable
                || feed.cursor.as_ref().is_some_and(|it| it.is_owed)
            {
                self.mark_for_report(session);
            }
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

    /// Always all of it in one command: a message that has left a feed must be in a session's window.
    pub(super) fn store_progress(&mut self) {
        let next_offset = self.journal.next_offset();
        let mut row = Vec::new();
        for key in self.durability.dirty_sessions.drain(..) {
            if let Some(session) = self.sessions.get_mut(key) {
                session.is_dirty = false;
                row.clear();
                let dropped = session.dropped;
                session.outbox().encode(dropped, next_offset, &mut row);
                self.journal
                    .put(rows::OUTBOXES, &rows::key(session.number, &[]), &row);
            }
        }
        self.store_dirty_feeds();
    }

    /// Stores a session's outbox as part of the command that has changed it.
    pub(super) fn store_changed_outbox(&mut self, key: SessionKey) {
        if !self.is_replica() {
            return self.touch_session(key);
        }
        let session = &mut self.sessions[key];
        if session.is_durable {
            let (dropped, mut row) = (session.dropped, Vec::new());
            (session.stored_outbox()).encode(dropped, self.journal.next_offset(), &mut row);
            (self.journal).put(rows::OUTBOXES, &rows::key(session.number, &[]), &row);
        }
    }

    pub(super) fn store_dirty_feeds(&mut self) {
        while let Some(key) = self.durability.dirty_feeds.pop() {
            if let Some(feed) = self.feeds.get_mut(key) {
                feed.is_dirty = false;
                self.store_feed(key);
            }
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
            self.begin_command();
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
                in_flight.extend(outbox.loans.iter().map(|loan| loan.offset));
            }
        }
        for feed in self.feeds.values_mut() {
            note(feed.number, feed.is_stored, &mut feed.backlog);
            in_flight.extend(feed.unacknowledged());
        }
        let mut checkpoint = self.journal.checkpoint();
        in_flight
            .into_iter()
            .for_each(|offset| checkpoint.pin(offset..offset + 1));
        self.durability.sync_soon();
        PendingCheckpoint {
            checkpoint,
            backlogs,
            cursors: self.owed_cursors(),
        }
    }
}
