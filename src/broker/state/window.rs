//! QoS 1 and 2 deliveries that have a packet id and await the subscriber's acknowledgement.

use std::collections::VecDeque;
use std::ops::Range;

use super::DeliveryOptions;
use super::message::OwnedMessage;
use super::rows::decode_number;
use crate::log::Offset;
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::mqtt::QoS;

const PACKET_IDS: u64 = u16::MAX as u64;
/// An empty window keeps room for this many entries.
const IDLE_CAPACITY: usize = 64;

#[derive(Clone)]
pub enum Source {
    Log(Offset),
    Retained(OwnedMessage),
    /// It is never sent again: a reply, a message that a seek has let go, or a retained message that
    /// was replaced before a restart.
    Gone,
}

/// Which kind of subscription a delivery is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Via {
    Plain,
    Replay { after_gap: bool },
}

#[derive(Clone)]
pub struct InFlight {
    pub source: Source,
    pub options: DeliveryOptions,
    pub via: Via,
    /// Whether its group takes the message back if this member leaves without acknowledging it.
    pub is_assigned: bool,
    /// The number of the consumer that it came from, or 0 for a plain subscription.
    pub consumer: u64,
    /// How many times its group has sent it, or 0 unless that is a standing group.
    pub deliveries: u32,
    /// Whether PUBREC has arrived, so that PUBREL is what is owed.
    pub is_released: bool,
    /// Whether it was last sent on an earlier connection.
    is_unsent: bool,
    /// Its packet id is `sequence % PACKET_IDS + 1`.
    sequence: u64,
}

impl InFlight {
    #[inline]
    pub fn new(source: Source, options: DeliveryOptions, via: Via) -> Self {
        Self {
            source,
            options,
            via,
            is_assigned: false,
            consumer: 0,
            deliveries: 0,
            is_released: false,
            is_unsent: false,
            sequence: 0,
        }
    }

    #[inline]
    pub fn packet_id(&self) -> u16 {
        packet_id_of(self.sequence)
    }

    /// The message, if it may have to be sent again from the log.
    pub fn offset(&self) -> Option<Offset> {
        match self.source {
            Source::Log(offset) if !self.is_released => Some(offset),
            _ => None,
        }
    }

    #[inline]
    fn counts_as_backlog(&self) -> bool {
        matches!(self.source, Source::Log(_)) && self.via == Via::Plain && !self.is_assigned
    }
}

#[inline]
fn packet_id_of(sequence: u64) -> u16 {
    (sequence % PACKET_IDS) as u16 + 1
}

/// The entries are in the order in which they were first sent, which is the order in which they are sent again.
#[derive(Clone, Default)]
pub struct Window {
    entries: VecDeque<InFlight>,
    next_sequence: u64,
    unsent: usize,
    backlog: usize,
}

impl Window {
    pub fn iter(&self) -> impl Iterator<Item = &InFlight> {
        self.entries.iter()
    }

    pub fn sources_mut(&mut self) -> impl Iterator<Item = &mut Source> {
        self.entries.iter_mut().map(|entry| &mut entry.source)
    }

    /// Never sends again the messages of this consumer, or of plain subscriptions, that are in `ranges`.
    pub fn release(&mut self, consumer: u64, ranges: &[Range<Offset>]) {
        for entry in self
            .entries
            .iter_mut()
            .filter(|entry| entry.consumer == consumer)
        {
            if entry
                .offset()
                .is_some_and(|offset| ranges.iter().any(|it| it.contains(&offset)))
            {
                self.backlog -= usize::from(entry.counts_as_backlog());
                entry.source = Source::Gone;
            }
        }
    }

    /// The unacknowledged messages of this consumer, or of plain subscriptions.
    pub fn offsets_of(&self, consumer: u64) -> impl Iterator<Item = Offset> {
        (self
            .entries
            .iter()
            .filter(move |entry| entry.consumer == consumer))
        .filter_map(InFlight::offset)
    }

    /// How many count towards `sessions.max_backlog`.
    #[inline]
    pub fn backlog(&self) -> u64 {
        self.backlog as u64
    }

    /// Whether a new delivery may start.
    #[inline]
    pub fn has_room(&self, receive_maximum: u16) -> bool {
        self.unsent == 0 && self.entries.len() < receive_maximum.into()
    }

    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.unsent > 0
    }

    pub fn sent(&self) -> usize {
        self.entries.len() - self.unsent
    }

    pub fn unsent(&self) -> impl Iterator<Item = &InFlight> {
        // They are sent again from the front, so the unsent ones are the last.
        self.entries.range(self.sent()..)
    }

    /// Has every replayed message that is yet to be sent again say that it follows a gap.
    pub fn note_gap(&mut self) {
        for entry in self.entries.iter_mut().filter(|entry| entry.is_unsent) {
            if let Via::Replay { after_gap } = &mut entry.via {
                *after_gap = true;
            }
        }
    }

    /// Has the consumer's next message that is yet to be sent again say so. Returns whether it has one.
    pub fn note_gap_for(&mut self, consumer: u64) -> bool {
        let is_next = |it: &&mut InFlight| {
            it.is_unsent && it.consumer == consumer && it.via != Via::Plain && it.offset().is_some()
        };
        let next = self.entries.iter_mut().find(is_next);
        next.map(|it| it.via = Via::Replay { after_gap: true })
            .is_some()
    }

    /// Notes that the first unsent entry has been sent again.
    pub fn resent(&mut self) {
        let index = self.sent();
        self.entries[index].is_unsent = false;
        self.unsent -= 1;
    }

    /// The packet id that the next `push` gives out.
    #[inline]
    pub fn free_packet_id(&mut self) -> u16 {
        // An id can be in use only once the sequence has come full circle since the oldest.
        while (self.entries.front()).is_some_and(|e| self.next_sequence - e.sequence >= PACKET_IDS)
            && self.position(packet_id_of(self.next_sequence)).is_some()
        {
            self.next_sequence += 1;
        }
        packet_id_of(self.next_sequence)
    }

    #[inline]
    pub fn push(&mut self, entry: InFlight) {
        self.free_packet_id();
        self.backlog += usize::from(entry.counts_as_backlog());
        let sequence = self.next_sequence;
        self.next_sequence += 1;
        self.entries.push_back(InFlight { sequence, ..entry });
    }

    #[inline]
    fn position(&self, packet_id: u16) -> Option<usize> {
        self.entries.iter().position(|e| e.packet_id() == packet_id)
    }

    #[inline]
    pub fn get_mut(&mut self, packet_id: u16) -> Option<&mut InFlight> {
        self.position(packet_id)
            .map(|index| &mut self.entries[index])
    }

    #[inline]
    pub fn remove(&mut self, packet_id: u16) -> Option<InFlight> {
        let entry = match self.position(packet_id)? {
            0 => self.entries.pop_front(),
            index => self.entries.remove(index),
        }?;
        self.unsent -= usize::from(entry.is_unsent);
        self.backlog -= usize::from(entry.counts_as_backlog());
        if self.entries.is_empty() && self.entries.capacity() > IDLE_CAPACITY {
            self.entries.shrink_to(IDLE_CAPACITY);
        }
        Some(entry)
    }

    /// The window that the next connection would start with. What is assigned goes back to its group.
    pub fn to_resend(&self) -> Self {
        let own = self.entries.iter().filter(|entry| !entry.is_assigned);
        let entries = VecDeque::from_iter(own.map(|it| InFlight {
            is_unsent: true,
            ..it.clone()
        }));
        Self {
            unsent: entries.len(),
            entries,
            ..*self
        }
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        out.put_varint(self.next_sequence % PACKET_IDS);
        out.put_varint(self.entries.len() as u64);
        for entry in &self.entries {
            debug_assert!(
                !entry.is_assigned,
                "what is assigned is stored with its group"
            );
            out.put_varint(entry.sequence % PACKET_IDS);
            entry.options.encode(out);
            let via = match entry.via {
                Via::Plain => 0,
                Via::Replay { after_gap } => 1 + u8::from(after_gap),
            };
            let flags =
                u8::from(entry.consumer != 0) << 5 | u8::from(entry.is_released) << 4 | via << 2;
            match &entry.source {
                Source::Log(offset) => {
                    out.put_u8(flags);
                    out.put_varint(*offset);
                }
                Source::Retained(message) => {
                    out.put_u8(flags | 1);
                    out.put_bytes(message.topic());
                    out.put_varint(message.serial());
                }
                Source::Gone => out.put_u8(flags | 2),
            }
            if entry.consumer != 0 {
                out.put_varint(entry.consumer);
            }
        }
    }

    /// A retained message comes back as a reference, which the state has to look up.
    pub fn decode(input: &mut Decoder<'_>) -> Result<Self, Malformed> {
        let mut window = Self {
            // Two laps ahead of every restored entry, so that their ids are checked for.
            next_sequence: u64::from(decode_number::<u16>(input)?) + 2 * PACKET_IDS,
            ..Self::default()
        };
        for _ in 0..input.varint()? {
            let sequence = decode_number::<u16>(input)?.into();
            let (options, flags) = (DeliveryOptions::decode(input)?, input.u8()?);
            let source = match flags & 3 {
                0 => Source::Log(input.varint()?),
                1 => Source::Retained(OwnedMessage::reference(input.bytes()?, input.varint()?)?),
                _ => Source::Gone,
            };
            let via = match flags >> 2 & 3 {
                0 => Via::Plain,
                via => Via::Replay {
                    after_gap: via == 2,
                },
            };
            if options.qos == QoS::AtMostOnce {
                return Err(Malformed);
            }
            let entry = InFlight {
                consumer: if flags >> 5 & 1 == 1 {
                    input.varint()?
                } else {
                    0
                },
                is_released: flags >> 4 & 1 == 1,
                is_unsent: true,
                sequence,
                ..InFlight::new(source, options, via)
            };
            window.backlog += usize::from(entry.counts_as_backlog());
            window.unsent += 1;
            window.entries.push_back(entry);
        }
        Ok(window)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn send(window: &mut Window) -> u16 {
        let packet_id = window.free_packet_id();
        let options = DeliveryOptions {
            qos: QoS::AtLeastOnce,
            ..DeliveryOptions::default()
        };
        window.push(InFlight::new(Source::Log(1), options, Via::Plain));
        packet_id
    }

    #[test]
    fn a_packet_id_in_flight_is_not_given_out_again_even_after_a_restart() {
        let mut window = Window::default();
        let mut stuck = Vec::new();
        for round in 0..200_000 {
            let packet_id = send(&mut window);
            assert!(packet_id != 0 && !stuck.contains(&packet_id));
            if round % 50_000 == 7 {
                stuck.push(packet_id);
            } else {
                assert!(window.remove(packet_id).is_some());
            }
            if round == 100_100 {
                let mut row = Vec::new();
                window.encode(&mut row);
                window = Window::decode(&mut Decoder::new(&row)).unwrap();
            }
        }
        assert!(window.iter().map(InFlight::packet_id).eq(stuck));
    }
}
