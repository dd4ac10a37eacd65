//! What happens at `limits.max_buffered`: who waits for room, and who has to give it up.
//!
//! The smallest need is met first. Room comes back on any thread, so while someone waits this looks
//! for it on a timer.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;

use super::connection::Phase;
use super::input::{Packets, Unfinished};
use super::reads::Read;
use super::timers::Timer;
use super::{ConnectionKey, Delivery};
use crate::broker::memory::{Charge, Memory, SMALL_BYTES, UploadMeter};
use crate::broker::state::{DisconnectCause, DropCause, View};
use crate::mqtt::Reason;

const POLL_MS: u64 = 2;
/// How many of those who wait go on at a time.
const WAKES_PER_POLL: usize = 256;
/// How often memory is taken back from those who make no use of it.
const RELIEF_MS: u64 = 1000;
/// How many connections it is taken from at a time.
const PICKED_PER_RELIEF: usize = 256;
/// How long a client may read nothing of its output while others wait for the room.
const UNREAD_MS: u64 = 20_000;
/// How long an unfinished packet may get no further.
const UNFINISHED_MS: u64 = 30_000;

#[derive(Default)]
pub struct Pressure {
    /// The connections that wait to read a packet of this size. Each is here once.
    senders: BTreeSet<(usize, ConnectionKey)>,
    /// Those that wait to be sent something of this size, and the same by connection.
    receivers: BTreeSet<(usize, ConnectionKey)>,
    awaited_sizes: HashMap<ConnectionKey, usize>,
    /// The reads whose page, of this size, had no room. They are by serial, one for each `Fetch`.
    reads: BTreeMap<(usize, u64), Read>,
    /// The smallest need for output that could not be met when room was last looked for.
    unmet: usize,
    /// Whether a subscriber has lost a message for want of room since the last relief.
    has_dropped: bool,
    is_polling: bool,
    next_relief: u64,
}

/// A packet that has begun to arrive.
pub struct Upload {
    packet: Unfinished,
    /// When it last got further, or its room was reserved.
    moved_at: u64,
    meter: UploadMeter,
    /// The room that it has been given, until its driver comes for it.
    granted: Option<Charge>,
}

/// Output that a driver has taken, and its socket has not.
#[derive(Clone, Copy, Default)]
pub struct Unsent {
    pub bytes: usize,
    moved_at: u64,
    /// Whether the driver has been asked since then to try the socket itself.
    is_probed: bool,
}

impl Pressure {
    /// What a connection's unsent output counts for. One that is behind has to leave room for the
    /// smallest need that waits, or together such ones would take back all that comes free.
    #[inline]
    pub fn weigh(&self, unsent: Unsent) -> usize {
        if unsent.bytes == 0 {
            0
        } else {
            unsent.bytes + self.unmet
        }
    }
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
        if let Some(earlier) = self.pressure.awaited_sizes.insert(key, size) {
            self.pressure.receivers.remove(&(earlier, key));
        }
        self.pressure.receivers.insert((size, key));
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
        let wants_room = self.pressure.unmet > 0;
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

    /// Wakes only as many as would all fit, since each takes its room later, when it runs.
    fn admit_receivers(&mut self) {
        let mut promised = 0;
        for _ in 0..WAKES_PER_POLL {
            let pressure = &mut self.pressure;
            let receiver = pressure.receivers.first().map(|(size, _)| *size);
            let read = (pressure.reads.first_key_value()).map(|((size, _), _)| *size);
            pressure.unmet = receiver.into_iter().chain(read).min().unwrap_or(0);
            promised += pressure.unmet;
            if pressure.unmet == 0 || !self.memory.has_room_for_output(promised) {
                return;
            } else if receiver == Some(pressure.unmet) {
                let (_, key) = pressure.receivers.pop_first().expect("it has a size");
                pressure.awaited_sizes.remove(&key);
                self.wake(key);
            } else {
                let (_, read) = pressure.reads.pop_first().expect("it has a size");
                self.queue_read(read);
            }
        }
    }

    /// Takes memory back from those who make no use of it, by a pass over connections and consumers.
    #[cold]
    fn relieve(&mut self, view: &View<'_>) {
        if self.has_log_room(view.now.clock) {
            tracing::warn!("limits.max_buffered is reached: large messages wait or are dropped");
        }
        let mut reads = std::mem::take(&mut self.pressure.reads);
        reads.retain(|_, read| self.is_awaited(read));
        self.pressure.reads = reads;
        let is_here = |key: &ConnectionKey| self.connections.contains_key(*key);
        self.pressure.receivers.retain(|(_, key)| is_here(key));
        self.pressure.awaited_sizes.retain(|key, _| is_here(key));
        self.drop_pages();
        if self.pressure.unmet > 0 {
            self.drop_deferred(view);
        }
        self.close_stuck(view);
    }

    /// They can be read again.
    fn drop_pages(&mut self) {
        (self.readers.values_mut().flat_map(|it| it.fetches())).for_each(|it| it.drop_used_page());
        let outgoing = self
            .connections
            .values_mut()
            .flat_map(|it| &mut it.outgoing);
        outgoing.for_each(|it| it.fetch.drop_used_page());
    }

    /// Deferred messages may be behind the very message that waits for their room. They may stay
    /// only if all connections' together could not keep it out.
    fn drop_deferred(&mut self, view: &View<'_>) {
        let open = self
            .connections
            .iter()
            .filter(|(_, it)| it.session.is_some());
        let holders = open.map(|(key, it)| (it.output.deferred_memory(), key));
        let holders = Vec::from_iter(holders.filter(|(held, _)| *held > 0));
        let held = (holders.iter()).fold(0, |sum, (held, _)| usize::saturating_add(sum, *held));
        if held <= self.memory.harmless_output() {
            return;
        }
        for key in self.largest(holders) {
            let connection = &mut self.connections[key];
            let count = connection.output.discard_deferred();
            connection.outgoing().outbox.dropped += count;
            self.count_drops(
                view,
                &self.session_of(view, key).client_id,
                DropCause::BufferFull,
                count,
            );
        }
    }

    fn close_stuck(&mut self, view: &View<'_>) {
        let since = view.now.clock.saturating_sub(UNREAD_MS);
        let open = self
            .connections
            .iter()
            .filter(|(_, it)| it.session.is_some());
        let holders = open.map(|(key, it)| {
            let is_unread = it.unsent.bytes > 0 && it.unsent.moved_at <= since;
            let replies = (it.replies.as_ref()).filter(|_| is_unread || it.unsent.bytes == 0);
            let replies = replies.map_or(0, |it| it.bytes_if_still_since(since));
            (if is_unread { it.queued() } else { 0 } + replies, key)
        });
        for key in self.largest(holders.filter(|(held, _)| *held > SMALL_BYTES).collect()) {
            let unsent = &mut self.connections[key].unsent;
            if unsent.bytes > 0 && !std::mem::replace(&mut unsent.is_probed, true) {
                // The kernel says that a socket has room only once it has a good deal.
                self.probe_before_timeout(key, view.now.clock);
                continue;
            }
            let why =
                "the client takes nothing that it is sent, and limits.max_buffered is reached";
            self.disconnect_for(
                view,
                key,
                DisconnectCause::Kicked,
                Reason::QUOTA_EXCEEDED,
                why,
            );
            self.connections[key].phase = Phase::Dead;
            self.wake(key);
        }
    }

    /// Picks those that hold the most, until they hold a quarter of the limit between them.
    fn largest(&self, mut holders: Vec<(usize, ConnectionKey)>) -> Vec<ConnectionKey> {
        holders.sort_unstable();
        let mut wanted = self.memory.limit() / 4;
        let picked = holders
            .iter()
            .rev()
            .take(PICKED_PER_RELIEF)
            .take_while(|(held, _)| {
                let is_needed = wanted > 0;
                wanted = wanted.saturating_sub(*held);
                is_needed
            });
        picked.map(|&(_, key)| key).collect()
    }

    /// The driver says this whenever its socket takes no more.
    pub fn note_unsent(&mut self, key: ConnectionKey, bytes: usize, clock: u64) {
        let unsent = &mut self.connections[key].unsent;
        if unsent.bytes != bytes {
            *unsent = Unsent {
                bytes,
                moved_at: clock,
                is_probed: false,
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
                connection.phase = Phase::WaitingForMemory;
                self.pressure.senders.insert((packet.size, key));
                self.poll_for_room(clock);
            }
        }
        self.check_connection_by(key, clock + UploadMeter::PERIOD_MS);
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
            (upload.moved_at, upload.meter) =
                (clock, UploadMeter::new(&self.memory, clock, arrived));
        } else if upload.moved_at + UNFINISHED_MS <= clock {
            return Err("an unfinished packet got no further for 30 seconds");
        } else if upload.meter.is_too_slow(&self.memory, clock, arrived, size) {
            return Err(UploadMeter::TOO_SLOW);
        }
        Ok(Some(
            (upload.moved_at + UNFINISHED_MS).min(upload.meter.period_ends_at()),
        ))
    }
}

impl Upload {
    fn new(memory: &Memory, packet: Unfinished, clock: u64, granted: Option<Charge>) -> Self {
        Self {
            packet,
            moved_at: clock,
            meter: UploadMeter::new(memory, clock, packet.arrived),
            granted,
        }
    }
}
