//! A connection's input on its way to the core. The driver holds it, and decodes it outside the lock.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use crate::broker::memory::{Charge, Memory, Purpose, SMALL_BYTES, Shared};
use crate::mqtt::encode::OutgoingPublish;
use crate::mqtt::{self, FilterWindow, Packet, QoS, Version, Violation};

/// The most packets that are decoded, and so handled under the lock, in one turn.
const PACKETS_PER_TURN: usize = 1024;
/// A SUBSCRIBE or an UNSUBSCRIBE is taken this many bytes of filters to a turn.
const FILTER_BYTES_PER_TURN: usize = 32 << 10;

pub struct Input {
    memory: Arc<Memory>,
    version: Version,
    max_packet_size: u32,
    /// This is `FilterWindow::left` for the first packet that the core has left.
    filters_left: u32,
    /// It is there only while the core has left some bytes, so an idle connection holds no buffer.
    left: Option<Box<Leftover>>,
}

struct Leftover {
    bytes: LeftBytes,
    charge: Charge,
    /// The room for all of an unfinished packet, if that is large.
    reservation: Option<Charge>,
}

enum LeftBytes {
    /// The start of one packet.
    Unfinished(Vec<u8>),
    /// Whole packets that the core has put off, from this position on.
    Whole(Arc<InputChunk>, usize),
}

/// Bytes as they were read. Subscribers may be sent parts of it, and then it counts as output.
struct InputChunk {
    bytes: Vec<u8>,
    charge: OnceLock<Charge>,
}

impl AsRef<[u8]> for InputChunk {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// What one turn offers to the core.
#[derive(Default)]
pub struct Packets<'a> {
    /// The bytes that the packets borrow from.
    pub(in crate::broker) chunk: Option<Shared>,
    pub(in crate::broker) decoded: Vec<Decoded<'a>>,
    /// What follows those packets.
    pub(in crate::broker) ending: Ending,
    /// If the last of them is a part and not the last, this has where its packet starts, and
    /// `FilterWindow::left`.
    part: Option<(usize, usize)>,
    /// The core sets this to how many of them it has taken.
    pub(in crate::broker) taken: usize,
    /// The core sets this if it wants no more input.
    pub(in crate::broker) is_discarded: bool,
    pub(super) reservation: Option<Charge>,
}

pub struct Decoded<'a> {
    pub packet: Packet<'a>,
    /// Where it is in its chunk.
    pub bytes: Range<usize>,
    /// Whether it is just what a subscriber of the same version is sent at QoS 0.
    pub is_verbatim: bool,
}

#[derive(Clone, Copy, Default)]
pub enum Ending {
    #[default]
    Nothing,
    /// There are more whole packets than one turn takes.
    More,
    Unfinished(Unfinished),
    Violation(Violation),
}

#[derive(Clone, Copy)]
pub struct Unfinished {
    pub arrived: usize,
    /// The size of the whole packet, or 0 until its header has arrived.
    pub size: usize,
}

impl Unfinished {
    fn at_start_of(bytes: &[u8]) -> Self {
        Self {
            arrived: bytes.len(),
            size: mqtt::announced_len(bytes).unwrap_or(0),
        }
    }
}

impl Input {
    pub(super) fn new(memory: Arc<Memory>, version: Version, max_packet_size: usize) -> Self {
        Self {
            memory,
            version,
            max_packet_size: u32::try_from(max_packet_size).unwrap_or(u32::MAX),
            filters_left: 0,
            left: None,
        }
    }

    /// How many bytes the driver may read next, given that it has a buffer of `most`.
    #[inline]
    pub fn read_limit(&self, most: usize) -> usize {
        let reserved = self.left.as_deref().map_or(0, |left| match left {
            Leftover {
                bytes: LeftBytes::Unfinished(bytes),
                reservation: Some(reservation),
                ..
            } => reservation.bytes() - bytes.len(),
            _ => 0,
        });
        let is_huge = || (self.left.as_ref()).is_some_and(|it| it.reserved() > most);
        match self.memory.is_input_tight() {
            // Reading past its end would move the whole packet to a larger buffer.
            _ if reserved > 0 && is_huge() => reserved.min(most),
            true => (reserved + SMALL_BYTES).min(most),
            false => most,
        }
    }

    /// Adds `fresh`, decodes what is whole, and has `receive` hand that to the core.
    #[inline]
    pub fn offer<T>(&mut self, fresh: &[u8], receive: impl FnOnce(&mut Packets<'_>) -> T) -> T {
        let mut left = self.left.take();
        let mut packets = Packets {
            reservation: left.as_mut().and_then(|it| it.reservation.take()),
            ..Packets::default()
        };
        let (chunk, start) = match left.as_mut().map(|it| &mut it.bytes) {
            None if fresh.is_empty() => return receive(&mut packets),
            None => (InputChunk::new(fresh.to_vec()), 0),
            Some(LeftBytes::Whole(chunk, start)) if fresh.is_empty() => (chunk.clone(), *start),
            Some(LeftBytes::Whole(chunk, start)) => {
                (InputChunk::new([&chunk.bytes[*start..], fresh].concat()), 0)
            }
            Some(LeftBytes::Unfinished(bytes)) => {
                let reserved = packets.reservation.as_ref().map_or(0, Charge::bytes);
                bytes.reserve_exact(reserved.saturating_sub(bytes.len()).max(fresh.len()));
                bytes.extend_from_slice(fresh);
                if matches!(self.frame(bytes), Ok(None)) {
                    packets.ending = Ending::Unfinished(Unfinished::at_start_of(bytes));
                    let outcome = receive(&mut packets);
                    self.keep(left, &mut packets);
                    return outcome;
                }
                (InputChunk::new(std::mem::take(bytes)), 0)
            }
        };
        // Otherwise its hold on the chunk would be taken for a subscriber's.
        drop(left);
        self.offer_chunk(&chunk, start, packets.reservation, receive)
    }

    #[inline]
    fn offer_chunk<T>(
        &mut self,
        chunk: &Arc<InputChunk>,
        start: usize,
        reservation: Option<Charge>,
        receive: impl FnOnce(&mut Packets<'_>) -> T,
    ) -> T {
        let mut packets = self.decode(chunk, start);
        let outcome = receive(&mut packets);
        packets.chunk = None;
        if Arc::strong_count(chunk) > 1 {
            let charge = || (self.memory).charge(Purpose::Output, chunk.bytes.capacity());
            chunk.charge.get_or_init(charge);
        }
        let last_taken = packets.decoded[..packets.taken].last();
        let part = packets
            .part
            .filter(|_| packets.taken == packets.decoded.len());
        let (rest, filters_left) = match last_taken {
            Some(last) => part.unwrap_or((last.bytes.end, 0)),
            None => (start, self.filters_left as usize),
        };
        self.filters_left = filters_left as u32;
        let bytes = match packets.ending {
            _ if rest == chunk.bytes.len() => return outcome,
            Ending::Unfinished(_) if packets.taken == packets.decoded.len() => {
                LeftBytes::Unfinished(chunk.bytes[rest..].to_vec())
            }
            _ => {
                packets.reservation = reservation;
                LeftBytes::Whole(chunk.clone(), rest)
            }
        };
        let left = Leftover {
            bytes,
            charge: self.memory.charge(Purpose::Arrived, 0),
            reservation: None,
        };
        self.keep(Some(left.into()), &mut packets);
        outcome
    }

    fn keep(&mut self, left: Option<Box<Leftover>>, packets: &mut Packets<'_>) {
        self.left = left.filter(|_| !packets.is_discarded);
        if let Some(left) = &mut self.left {
            left.reservation = packets.reservation.take();
            let held = match &left.bytes {
                LeftBytes::Unfinished(bytes) => bytes.capacity(),
                LeftBytes::Whole(chunk, _) => chunk.bytes.capacity(),
            };
            left.charge.set(held.saturating_sub(left.reserved()));
        }
    }

    #[inline]
    fn frame<'a>(&self, bytes: &'a [u8]) -> Result<Option<mqtt::Frame<'a>>, Violation> {
        mqtt::frame(bytes, self.max_packet_size as usize)
    }

    fn decode<'a>(&self, chunk: &'a Arc<InputChunk>, mut at: usize) -> Packets<'a> {
        // The packets of one read tend to be alike.
        let first_len = mqtt::announced_len(&chunk.bytes[at..]).unwrap_or(usize::MAX);
        let expected = (chunk.bytes.len() - at) / first_len;
        let mut decoded = Vec::with_capacity(expected.min(PACKETS_PER_TURN));
        let mut window = FilterWindow {
            left: self.filters_left as usize,
            most: FILTER_BYTES_PER_TURN,
        };
        let mut part = None;
        let ending = loop {
            let rest = &chunk.bytes[at..];
            let frame = match self.frame(rest) {
                Ok(Some(_)) if decoded.len() == PACKETS_PER_TURN => break Ending::More,
                Ok(Some(frame)) => frame,
                Ok(None) if rest.is_empty() => break Ending::Nothing,
                Ok(None) => break Ending::Unfinished(Unfinished::at_start_of(rest)),
                Err(violation) => break Ending::Violation(violation),
            };
            let end = at + frame.len();
            let start = if window.left == 0 {
                at
            } else {
                end - window.left
            };
            match Packet::decode_part(frame, self.version, &mut window) {
                Ok(packet) => decoded.push(Decoded {
                    is_verbatim: is_verbatim(&packet, self.version, frame.len()),
                    packet,
                    bytes: start..end - window.left,
                }),
                Err(violation) => break Ending::Violation(violation),
            }
            if window.left > 0 {
                part = Some((at, window.left));
                break Ending::More;
            }
            at = end;
        };
        Packets {
            chunk: Some(chunk.clone()),
            decoded,
            ending,
            part,
            ..Packets::default()
        }
    }
}

#[inline]
fn is_verbatim(packet: &Packet<'_>, version: Version, len: usize) -> bool {
    let Packet::Publish(publish) = packet else {
        return false;
    };
    let forwarded = OutgoingPublish {
        topic: publish.topic,
        properties: &publish.properties,
        payload: publish.payload,
        ..OutgoingPublish::default()
    };
    // An alias, an expiry or a padded length would each have made it longer.
    publish.qos == QoS::AtMostOnce && !publish.retain && forwarded.len(version) == len
}

impl Leftover {
    fn reserved(&self) -> usize {
        self.reservation.as_ref().map_or(0, Charge::bytes)
    }
}

impl InputChunk {
    #[inline]
    fn new(bytes: Vec<u8>) -> Arc<Self> {
        let charge = OnceLock::new();
        Arc::new(Self { bytes, charge })
    }
}
