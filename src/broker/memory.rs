//! `limits.max_buffered`: the memory that all connections' input, output and pages take together.
//!
//! Every such buffer carries a [`Charge`], so it counts once however many hold it, and stops
//! counting when the last lets go, on whatever thread.
//!
//! Each kind of input has a part of the limit. Those of clients stay under half, and what bridges
//! fetch under an eighth. Output cannot take the last quarter. So output never waits for input that
//! cannot finish, nor input for output that nobody reads.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// A packet or a page of up to this size needs no room. A connection has only a few at a time.
pub const SMALL_BYTES: usize = 4 << 10;

// These are parts of the limit, in 64ths.
const MOST_ARRIVED: usize = 6;
const MOST_RESERVED: usize = 24;
const MOST_FOR_CONNECTS: usize = 2;
const MOST_FETCHED: usize = 8;
const KEPT_FOR_INPUT: usize = 16;
/// A large packet leaves this much, or its own size, for smaller ones.
const KEPT_FOR_SMALLER: usize = 4;
/// While no more than this is taken, any one packet has room, though it be larger than the limit.
const NEXT_TO_NO_INPUT: usize = 1;
const NEXT_TO_NO_OUTPUT: usize = 8;

/// Bytes that many connections can be sent without a copy.
pub type Shared = Arc<dyn AsRef<[u8]> + Send + Sync>;

#[derive(Clone, Copy)]
pub enum Purpose {
    /// Input that was read before its size was known.
    Arrived,
    /// Room for the whole of a large packet.
    Reserved,
    /// The same for a CONNECT. Anyone can send one, so it takes no room from clients that are let in.
    Connect,
    /// What bridges have fetched, and have yet to store.
    Fetched,
    /// Unsent output, and pages that have been read ahead.
    Output,
    /// Replies that wait their turn, perhaps behind a message that waits for room.
    Replies,
}

pub struct Memory {
    limit: usize,
    used: [AtomicUsize; 6],
    /// A wrapping count of the reservations that have failed. Whoever waits tries again and again.
    refusals: AtomicUsize,
}

/// Bytes that count against the limit until this is dropped.
pub struct Charge {
    memory: Arc<Memory>,
    purpose: Purpose,
    bytes: usize,
}

pub struct Charged<T> {
    value: T,
    _charge: Charge,
}

impl<T: AsRef<[u8]>> AsRef<[u8]> for Charged<T> {
    fn as_ref(&self) -> &[u8] {
        self.value.as_ref()
    }
}

impl Memory {
    pub fn new(limit: usize) -> Arc<Self> {
        let (used, refusals) = Default::default();
        Arc::new(Self {
            limit,
            used,
            refusals,
        })
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    #[inline]
    fn part(&self, sixty_fourths: usize) -> usize {
        self.limit / 64 * sixty_fourths
    }

    #[inline]
    fn used_for(&self, purpose: Purpose) -> usize {
        self.used[purpose as usize].load(Relaxed)
    }

    #[inline]
    fn input(&self) -> usize {
        self.used_for(Purpose::Arrived)
            + self.used_for(Purpose::Reserved)
            + self.used_for(Purpose::Connect)
    }

    #[inline]
    fn all_but_input(&self) -> usize {
        self.used_for(Purpose::Fetched)
            + self.used_for(Purpose::Output)
            + self.used_for(Purpose::Replies)
    }

    pub fn used(&self) -> usize {
        self.input() + self.all_but_input()
    }

    /// How much more output there may be.
    #[inline]
    pub fn output_room(&self) -> usize {
        let taken = self.input().max(self.part(KEPT_FOR_INPUT)) + self.all_but_input();
        self.limit.saturating_sub(taken)
    }

    /// Whether output may grow by `bytes`. Replies alone never keep it out, since they may be
    /// waiting for it.
    #[inline]
    pub fn has_room_for_output(&self, bytes: usize) -> bool {
        self.has_room_beside(self.used_for(Purpose::Output), bytes)
    }

    /// Whether a reply of `bytes` may wait its turn.
    pub fn has_room_for_reply(&self, bytes: usize) -> bool {
        let held = self.used_for(Purpose::Output) + self.used_for(Purpose::Replies);
        self.has_room_beside(held, bytes)
    }

    #[inline]
    fn has_room_beside(&self, held: usize, bytes: usize) -> bool {
        bytes <= SMALL_BYTES || bytes <= self.output_room() || held <= self.part(NEXT_TO_NO_OUTPUT)
    }

    /// Two holders of output may each keep this much for ever, and any one packet still has room.
    /// They are the pool of buffers, and deferred messages.
    pub fn harmless_output(&self) -> usize {
        self.part(NEXT_TO_NO_OUTPUT) / 2
    }

    /// Whether connections must read only a little at a time, until they have reserved room.
    #[inline]
    pub fn is_input_tight(&self) -> bool {
        self.used_for(Purpose::Arrived) > self.part(MOST_ARRIVED)
    }

    /// How much is free of the part that all bridges share.
    #[inline]
    pub fn room_for_fetched(&self) -> usize {
        (self.part(MOST_FETCHED)).saturating_sub(self.used_for(Purpose::Fetched))
    }

    /// Reserves room for a packet that has yet to arrive.
    pub fn reserve(self: &Arc<Self>, bytes: usize) -> Option<Charge> {
        let others = self.used_for(Purpose::Arrived) + self.all_but_input();
        let most = self
            .part(MOST_RESERVED)
            .min(self.limit.saturating_sub(others));
        let most = most.saturating_sub(bytes.min(self.part(KEPT_FOR_SMALLER)));
        let charge = self.charge_within(Purpose::Reserved, bytes, most);
        self.refusals
            .fetch_add(usize::from(charge.is_none()), Relaxed);
        charge
    }

    pub fn reserve_for_connect(self: &Arc<Self>, bytes: usize) -> Option<Charge> {
        self.charge_within(Purpose::Connect, bytes, self.part(MOST_FOR_CONNECTS))
    }

    fn charge_within(
        self: &Arc<Self>,
        purpose: Purpose,
        bytes: usize,
        most: usize,
    ) -> Option<Charge> {
        let grow = |used: usize| {
            (used <= self.part(NEXT_TO_NO_INPUT) || used + bytes <= most).then(|| used + bytes)
        };
        (self.used[purpose as usize].try_update(Relaxed, Relaxed, grow)).ok()?;
        Some(Charge {
            memory: self.clone(),
            purpose,
            bytes,
        })
    }

    /// Counts memory that is already taken.
    pub fn charge(self: &Arc<Self>, purpose: Purpose, bytes: usize) -> Charge {
        let mut charge = Charge {
            memory: self.clone(),
            purpose,
            bytes: 0,
        };
        charge.set(bytes);
        charge
    }

    /// Counts `value` as `bytes` of output.
    pub fn charged<T>(self: &Arc<Self>, value: T, bytes: usize) -> Charged<T> {
        let _charge = self.charge(Purpose::Output, bytes);
        Charged { value, _charge }
    }

    /// Makes `value` shareable, and counts it as `bytes` of output for as long as anyone holds it.
    pub fn share(
        self: &Arc<Self>,
        value: impl AsRef<[u8]> + Send + Sync + 'static,
        bytes: usize,
    ) -> Shared {
        Arc::new(self.charged(value, bytes))
    }
}

impl Charge {
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub fn set(&mut self, bytes: usize) {
        if bytes != self.bytes {
            let change = bytes.wrapping_sub(std::mem::replace(&mut self.bytes, bytes));
            self.memory.used[self.purpose as usize].fetch_add(change, Relaxed);
        }
    }
}

impl Drop for Charge {
    #[inline]
    fn drop(&mut self) {
        self.set(0);
    }
}

/// Watches a packet that has room reserved, so that one which trickles in cannot keep others out.
pub struct UploadMeter {
    began_at: u64,
    arrived: usize,
    refusals: usize,
}

impl UploadMeter {
    pub const PERIOD_MS: u64 = 5000;
    /// While others wait for room, a packet must arrive fast enough to be whole in this many periods.
    const PERIODS: usize = 120;
    pub const TOO_SLOW: &str =
        "a large packet arrives too slowly, and limits.max_buffered is reached";

    pub fn new(memory: &Memory, clock: u64, arrived: usize) -> Self {
        Self {
            began_at: clock,
            arrived,
            refusals: memory.refusals.load(Relaxed),
        }
    }

    pub fn period_ends_at(&self) -> u64 {
        self.began_at + Self::PERIOD_MS
    }

    /// Whether a packet of `size` has kept others waiting through a period in which it got too little further.
    pub fn is_too_slow(
        &mut self,
        memory: &Memory,
        clock: u64,
        arrived: usize,
        size: usize,
    ) -> bool {
        if clock < self.period_ends_at() {
            return false;
        }
        let next = Self::new(memory, clock, arrived);
        let is_too_slow = size > SMALL_BYTES
            && next.refusals != self.refusals
            && arrived - self.arrived < size / Self::PERIODS;
        if !is_too_slow {
            *self = next;
        }
        is_too_slow
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn large_packets_leave_room_for_smaller_ones_and_take_under_half() {
        let memory = Memory::new(256 * MIB);
        let large = Vec::from_iter(std::iter::from_fn(|| memory.reserve(16 * MIB)));
        assert_eq!(large.len(), 5);
        let smaller = Vec::from_iter(std::iter::from_fn(|| memory.reserve(MIB)));
        assert!(!smaller.is_empty() && memory.used() <= 128 * MIB);
        drop((large, smaller));
        assert_eq!(memory.used(), 0);
    }

    #[test]
    fn output_that_nobody_reads_leaves_room_for_the_largest_packet() {
        let memory = Memory::new(64 * MIB);
        let _fetched = memory.charge(Purpose::Fetched, 4 * MIB);
        let _unread = memory.charge(Purpose::Output, memory.output_room());
        assert!(!memory.has_room_for_output(SMALL_BYTES + 1));
        let _packet = memory.reserve(16 * MIB).unwrap();
        assert_eq!(memory.used(), 64 * MIB);
    }
}
