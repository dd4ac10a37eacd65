//! A connection's unsent bytes: those that may leave now, and those that wait for a sync.

use std::collections::VecDeque;

use super::buffer::{BufferSlot, Pool, SendBuffer};
use crate::log::Ticket;
use crate::mqtt::encode;

/// PINGRESP goes in front once this much is waiting, for clients that give up when it is late.
const PING_OVERTAKES: usize = 4 << 10;

/// What a packet must not overtake.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lane {
    /// Everything after a CONNACK, a SUBACK or an UNSUBACK stays after it.
    Barrier,
    /// Other acknowledgements, and replies, go behind all that is held.
    Answer,
    /// A delivery goes behind barriers and earlier deliveries.
    Delivery,
    /// Live QoS 0 that was deferred goes behind deliveries, and is a barrier to what follows.
    Deferred,
    /// Live QoS 0 goes behind barriers only, so that a slow disk does not hold it up.
    Express,
}

#[derive(Default)]
pub struct Output {
    ready: BufferSlot,
    held: Option<Box<Held>>,
    /// Live QoS 0 messages that wait until a resumed backlog or retained messages have gone.
    deferred: BufferSlot,
    /// What must be on disk before they leave.
    deferred_needs: Ticket,
    deferred_count: u32,
    pings_owed: u32,
    /// Whether nothing has been released yet, so that CONNACK is still held.
    is_opening: bool,
}

#[derive(Default)]
struct Held {
    /// What each sync lets go, in ticket order. Only a few are ever outstanding.
    groups: VecDeque<(Ticket, BufferSlot)>,
    last_barrier: Ticket,
    last_delivery: Ticket,
}

impl Output {
    pub fn new() -> Self {
        Self {
            is_opening: true,
            ..Self::default()
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        let held = |held: &Held| held.groups.iter().map(|(_, it)| len_of(it)).sum();
        len_of(&self.ready) + self.held.as_deref().map_or(0, held)
    }

    #[inline]
    pub fn deferred_len(&self) -> usize {
        len_of(&self.deferred)
    }

    pub fn deferred_memory(&self) -> usize {
        self.deferred.as_deref().map_or(0, SendBuffer::memory)
    }

    #[inline]
    pub fn is_holding(&self) -> bool {
        self.held
            .as_ref()
            .is_some_and(|held| !held.groups.is_empty())
    }

    /// The buffer to append a packet to, and whether it may leave at once. `needs` is a ticket that
    /// is not synced yet.
    #[inline]
    pub fn buffer(
        &mut self,
        lane: Lane,
        needs: Option<Ticket>,
        pool: &mut Pool,
    ) -> (&mut SendBuffer, bool) {
        let behind = self.held.as_ref().and_then(|held| held.ahead_of(lane));
        let Some(ticket) = needs.max(behind) else {
            self.is_opening = false;
            return (pool.supply(&mut self.ready), true);
        };
        let held = self.held.get_or_insert_default();
        match lane {
            Lane::Barrier | Lane::Deferred | Lane::Express => held.last_barrier = ticket,
            Lane::Delivery => held.last_delivery = ticket,
            Lane::Answer => {}
        }
        (pool.supply(held.group(ticket)), false)
    }

    pub fn defer(&mut self, needs: Ticket, pool: &mut Pool) -> &mut SendBuffer {
        self.deferred_needs = self.deferred_needs.max(needs);
        self.deferred_count += 1;
        pool.supply(&mut self.deferred)
    }

    pub fn take_deferred(&mut self) -> Option<(Box<SendBuffer>, Ticket)> {
        self.deferred_count = 0;
        Some((self.deferred.take()?, self.deferred_needs))
    }

    /// Returns how many messages that loses.
    pub fn discard_deferred(&mut self) -> u64 {
        self.deferred = None;
        std::mem::take(&mut self.deferred_count).into()
    }

    pub fn answer_ping(&mut self, pool: &mut Pool) {
        let waiting = len_of(&self.ready);
        let buffer = if self.is_opening {
            self.buffer(Lane::Answer, None, pool).0
        } else if waiting < PING_OVERTAKES || self.pings_owed == u32::from(u8::MAX) {
            pool.supply(&mut self.ready)
        } else {
            return self.pings_owed += 1;
        };
        buffer.fill(|it| encode::pingresp(it.own()));
    }

    /// Lets go of what waited for `synced`. Returns whether there was any.
    pub fn release(&mut self, synced: Ticket, pool: &mut Pool) -> bool {
        let Some(held) = &mut self.held else {
            return false;
        };
        let before = held.groups.len();
        while let Some((_, mut group)) = held.groups.pop_front_if(|group| group.0 <= synced) {
            match (&mut self.ready, &mut group) {
                (Some(ready), Some(group)) => ready.fill(|it| it.append(group)),
                (None, _) => self.ready = group.take(),
                (_, None) => {}
            }
            pool.recycle(group);
            self.is_opening = false;
        }
        held.groups.len() < before
    }

    pub fn discard_held(&mut self) {
        self.held = None;
    }

    pub fn take_ready(&mut self, pool: &mut Pool) -> BufferSlot {
        let mut ready = self.ready.take();
        if self.pings_owed > 0 {
            let mut pings = Vec::new();
            (0..std::mem::take(&mut self.pings_owed)).for_each(|_| encode::pingresp(&mut pings));
            pool.supply(&mut ready).fill(|it| it.prepend(&pings));
        }
        pool.recycle(ready.take_if(|it| it.is_empty()));
        ready
    }
}

#[inline]
fn len_of(slot: &BufferSlot) -> usize {
    slot.as_deref().map_or(0, SendBuffer::len)
}

impl Held {
    /// The ticket of the last held packet that one in `lane` must not overtake.
    #[inline]
    fn ahead_of(&self, lane: Lane) -> Option<Ticket> {
        let first = self.groups.front()?.0;
        let last = match lane {
            Lane::Barrier | Lane::Answer => self.groups.back()?.0,
            Lane::Delivery | Lane::Deferred => self.last_barrier.max(self.last_delivery),
            Lane::Express => self.last_barrier,
        };
        (last >= first).then_some(last)
    }

    #[inline]
    fn group(&mut self, ticket: Ticket) -> &mut BufferSlot {
        let index = self.groups.partition_point(|group| group.0 < ticket);
        if self.groups.get(index).is_none_or(|group| group.0 != ticket) {
            self.groups.insert(index, (ticket, None));
        }
        &mut self.groups[index].1
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::broker::Memory;

    struct Wire(Output, Pool);

    impl Default for Wire {
        fn default() -> Self {
            Self(Output::default(), Pool::new(Memory::new(1 << 20)))
        }
    }

    impl Wire {
        fn put(&mut self, text: &str, lane: Lane, needs: Option<u64>) {
            let (buffer, _) = self.0.buffer(lane, needs.map(Ticket), &mut self.1);
            buffer.own().extend(text.bytes());
        }

        fn after_sync(&mut self, synced: u64) -> String {
            self.0.release(Ticket(synced), &mut self.1);
            let ready = self.0.take_ready(&mut self.1).unwrap();
            String::from_utf8(Vec::from_iter(ready.pieces()).concat()).unwrap()
        }
    }

    #[test]
    fn live_messages_pass_answers_that_wait_for_a_sync() {
        let mut wire = Wire::default();
        wire.put("a", Lane::Answer, Some(1));
        wire.put("b", Lane::Answer, None);
        wire.put("c", Lane::Answer, Some(2));
        wire.put("1", Lane::Delivery, None);
        wire.put("0", Lane::Express, None);
        assert_eq!(wire.after_sync(0), "10");
        assert_eq!(wire.after_sync(1), "ab");
        assert_eq!(wire.after_sync(2), "c");
    }

    #[test]
    fn only_qos_0_passes_a_held_delivery() {
        let mut wire = Wire::default();
        wire.put("2", Lane::Delivery, Some(1));
        wire.put("1", Lane::Delivery, None);
        wire.put("0", Lane::Express, None);
        assert_eq!(wire.after_sync(0), "0");
        assert_eq!(wire.after_sync(1), "21");
    }

    #[test]
    fn messages_held_by_a_barrier_wait_for_nothing_after_it() {
        let mut wire = Wire::default();
        wire.put("S", Lane::Barrier, Some(1));
        wire.put("a", Lane::Answer, Some(2));
        wire.put("x", Lane::Express, None);
        assert_eq!(wire.after_sync(1), "Sx");
        wire.put("y", Lane::Express, None);
        assert_eq!(wire.after_sync(1), "y");
        assert_eq!(wire.after_sync(2), "a");
    }
}
