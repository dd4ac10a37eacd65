//! What happens at `limits.max_buffered`: who waits for room, and who has to give it up.
//!
//! The smallest need is met first. Room comes back on any thread, so while someone waits this looks
//! for it on a timer.

use std::collections::{BTreeMap, BTreeSet};

use super::connection::Phase;
use super::input::{Packets, Unfinished};
use super::reads::Read;
use super::timers::Timer;
use super::{ConnectionKey, Delivery};
use crate::broker::memory::{Charge, Memory, Pace, SMALL_BYTES};
use crate::broker::state::{DisconnectCause, View};
use crate::mqtt::Reason;

const POLL_MS: u64 = 2;
/// How many of those who wait go on at a time.
const WAKES_PER_POLL: usize = 256;
/// How often memory is taken back from those who make no use of it.
const RELIEF_MS: u64 = 1000;
/// How many connections are closed for it at a time.
const CLOSED_PER_RELIEF: usize = 64;
/// How long a client may read nothing of its output while others wait for the room.
const UNREAD_MS: u64 = 20_000;
/// How long an unfinished packet may get no further.
const UNFINISHED_MS: u64 = 30_000;

#[derive(Default)]
pub struct Pressure {
    /// The connections that wait to read a packet of this size. Each is here once.
    senders: BTreeSet<(usize, ConnectionKey)>,
    /// Those that wait to be sent something of this size. Each is here once for each size.
    receivers: BTreeSet<(usize, ConnectionKey)>,
    /// The reads whose page, of this size, had no room. They are by serial, one for each `Fetch`.
    reads: BTreeMap<(usize, u64), Read>,
    /// Whether a subscriber that keeps up has lost a message for want of room since the last relief.
    has_dropped: bool,
    is_polling: bool,
    next_relief: u64,
}

/// A packet that has begun to arrive.
pub struct Upload {
    packet: Unfinished,
    /// When it last got further, or its room was reserved.
    moved_at: u64,
    pace: Pace,
    /// The room that it has been given, until its driver comes for it.
    granted: Option<Charge>,
}

/// Output that a driver has taken, and its socket has not.
#[derive(Clone, Copy, Default)]
pub struct Unsent {
    pub bytes: usize,
    moved_at: u64,
}

impl Delivery {
    fn poll_for_room(&mut self, clock: u64) {
        if !std::mem::replace(&mut self.pressure.is_polling, true) {
            self.timers.insert((clock + POLL_MS, Timer::Room));
        }
    }

    /// Wakes the connection once output may grow by `size`.
    #[cold]
    pub(super) fn await_output_room(&mut self, key: ConnectionKey, size: usize, clock: u64) {
        // Sizes are rounded, so that a connection which asks again is not listed over and over.
        let rounded = size >> size.ilog2() << size.ilog2();
        self.pressure.receivers.insert((rounded, key));
        self.poll_for_room(clock);
    }

    /// Has a read done again once there is room for its page.
    #[cold]
    pub(super) fn await_page_room(&mut self, read: Read, size: usize, clock: u64) {
        self.pressure.reads.insert((size, read.serial()), read);
        self.poll_for_room(clock);
    }

    /// Those who wait for a page of this size may be waiting for the one that has just been read.
    pub(super) fn retry_reads_of_size(&mut self, size: usize) {
        let mut reads = std::mem::take(&mut self.pressure.reads);
        let is_shared = |_: &_, read: &mut Read| {
            read.offsets()
                .is_some_and(|it| self.pages.find(it).is_some())
        };
        let shared = Vec::from_iter(reads.extract_if((size, 0)..=(size, u64::MAX), is_shared));
        self.pressure.reads = reads;
        shared.into_iter().for_each(|(_, it)| self.queue_read(it));
    }

    #[cold]
    pub(super) fn note_drop_for_room(&mut self, clock: u64) {
        self.pressure.has_dropped = true;
        self.poll_for_room(clock);
    }

    pub(super) fn look_for_room(&mut self, view: &View<'_>) {
        let clock = view.now.clock;
        self.pressure.is_polling = false;
        self.admit_senders(clock);
        self.admit_receivers();
        let wants_room = !self.pressure.receivers.is_empty() || !self.pressure.reads.is_empty();
        if (wants_room || self.pressure.has_dropped) && clock >= self.pressure.next_relief {
            (self.pressure.next_relief, self.pressure.has_dropped) = (clock + RELIEF_MS, false);
            self.relieve(view);
        }
        if wants_room || !self.pressure.senders.is_empty() {
            self.poll_for_room(clock);
        }
    }

    fn admit_senders(&mut self, clock: u64) {
        for _ in 0..WAKES_PER_POLL {
            let Some(&(size, key)) = self.pressure.senders.first() else {
                return;
            };
            let Some(granted) = self.memory.reserve(size) else {
                return;
            };
            self.pressure.senders.pop_first();
            let upload = self.connections[key].upload.as_mut();
            let upload = upload.expect("it leaves the queue when its upload ends");
            **upload = Upload::new(&self.memory, upload.packet, clock, Some(granted));
            self.wake(key);
        }
    }

    /// They take the room only when they come for it, so no more go on than it would all fit.
    fn admit_receivers(&mut self) {
        let mut promised = 0;
        for _ in 0..WAKES_PER_POLL {
            let Pressure {
                receivers, reads, ..
            } = &mut self.pressure;
            let receiver = receivers.first().map_or(usize::MAX, |(size, _)| *size);
            let read = (reads.first_key_value()).map_or(usize::MAX, |((size, _), _)| *size);
            promised = receiver.min(read).saturating_add(promised);
            if !self.memory.has_room_for_output(promised) {
                return;
            } else if read < receiver {
                let (_, read) = reads.pop_first().expect("it has a size");
                self.queue_read(read);
            } else if let Some((_, key)) = receivers.pop_first() {
                self.wake(key);
            }
        }
    }

    /// Drops the pages that were read ahead, which can be read again, and closes the connections
    /// that hold the most and read nothing. It takes a pass over all connections and consumers.
    #[cold]
    fn relieve(&mut self, view: &View<'_>) {
        if self.has_log_room(view.now.clock) {
            tracing::warn!("limits.max_buffered is reached: large messages wait or are dropped");
        }
        let mut reads = std::mem::take(&mut self.pressure.reads);
        reads.retain(|_, read| self.is_awaited(read));
        self.pressure.reads = reads;
        (self.pressure.receivers).retain(|(_, key)| self.connections.contains_key(*key));
        for reader in self.readers.values_mut() {
            reader.cursor_fetch.drop_used_page();
            reader.backlog_fetch.drop_used_page();
            reader.parked_fetch.drop_used_page();
        }
        let mut stuck = Vec::new();
        for (key, connection) in &mut self.connections {
            if let Some(outgoing) = &mut connection.outgoing {
                outgoing.fetch.drop_used_page();
            }
            let (unsent, held) = (connection.unsent, connection.queued());
            if unsent.bytes > 0
                && held > SMALL_BYTES
                && unsent.moved_at + UNREAD_MS <= view.now.clock
            {
                stuck.push((held, key));
            }
        }
        stuck.sort_unstable();
        let mut freed = 0;
        for &(held, key) in stuck.iter().rev().take(CLOSED_PER_RELIEF) {
            if freed >= self.memory.limit() / 4 {
                break;
            }
            freed += held;
            let why = "the client reads nothing, and limits.max_buffered is reached";
            let (cause, reason) = (DisconnectCause::Kicked, Reason::QUOTA_EXCEEDED);
            self.disconnect_for(view, key, cause, reason, why);
            self.connections[key].phase = Phase::Dead;
            self.wake(key);
        }
    }

    /// The driver says this whenever its socket takes no more.
    pub fn note_unsent(&mut self, key: ConnectionKey, bytes: usize, clock: u64) {
        let unsent = &mut self.connections[key].unsent;
        if unsent.bytes != bytes {
            *unsent = Unsent {
                bytes,
                moved_at: clock,
            };
        }
    }

    /// Follows the packet that a turn has ended in the middle of, and reserves room for it if it is large.
    pub(super) fn follow_upload(
        &mut self,
        key: ConnectionKey,
        packet: Unfinished,
        packets: &mut Packets<'_>,
        clock: u64,
    ) {
        let connection = &mut self.connections[key];
        let upload = (connection.upload)
            .get_or_insert_with(|| Upload::new(&self.memory, packet, clock, None).into());
        if upload.packet.arrived < packet.arrived {
            upload.moved_at = clock;
        }
        upload.packet = packet;
        if packet.size > SMALL_BYTES && packets.reservation.is_none() {
            let smallest_waiting = self.pressure.senders.first().map(|(size, _)| *size);
            let is_next = smallest_waiting.is_none_or(|size| packet.size < size);
            packets.reservation = (upload.granted.take())
                .or_else(|| is_next.then(|| self.memory.reserve(packet.size))?);
            if packets.reservation.is_none() {
                connection.phase = Phase::WaitingForRoom;
                self.pressure.senders.insert((packet.size, key));
                self.poll_for_room(clock);
            }
        }
        self.check_connection_by(key, clock + Pace::PERIOD_MS);
    }

    #[inline]
    pub(super) fn end_upload(&mut self, key: ConnectionKey) {
        if let Some(upload) = self.connections[key].upload.take() {
            self.pressure.senders.remove(&(upload.packet.size, key));
        }
    }

    /// When to look at a connection's unfinished packet again. It fails if that is too slow.
    pub(super) fn check_upload(
        &mut self,
        key: ConnectionKey,
        clock: u64,
    ) -> Result<Option<u64>, &'static str> {
        let connection = &mut self.connections[key];
        let is_excused = connection.waits_for_broker();
        let Some(upload) = &mut connection.upload else {
            return Ok(None);
        };
        let Unfinished { arrived, size } = upload.packet;
        if is_excused {
            (upload.moved_at, upload.pace) = (clock, Pace::new(&self.memory, clock, arrived));
        } else if upload.moved_at + UNFINISHED_MS <= clock {
            return Err("an unfinished packet got no further for 30 seconds");
        } else if upload.pace.is_too_slow(&self.memory, clock, arrived, size) {
            return Err(Pace::TOO_SLOW);
        }
        Ok(Some(
            (upload.moved_at + UNFINISHED_MS).min(upload.pace.period_ends_at()),
        ))
    }
}

impl Upload {
    fn new(memory: &Memory, packet: Unfinished, clock: u64, granted: Option<Charge>) -> Self {
        Self {
            packet,
            moved_at: clock,
            pace: Pace::new(memory, clock, packet.arrived),
            granted,
        }
    }
}
