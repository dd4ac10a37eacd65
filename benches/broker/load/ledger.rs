//! Writes messages and checks their deliveries. This is the generator's hot path: a message is a
//! copy of prepared bytes, and a delivery is known by the stamp at its end.

use std::time::Instant;

use super::Shape;
use crate::Result;
use crate::histogram::Histogram;
use crate::mqtt::client::Incoming;
use crate::mqtt::encode::{self, OutgoingPublish, Peer};
use crate::mqtt::{self, AckKind, MAX_PACKET_SIZE, Publish, QoS, Reason, Version, properties};
use crate::packets;
use crate::payloads::Content;

/// A payload ends with its topic's number (4 bytes), its sequence number (4) and its time (8).
const STAMP: usize = 16;
/// A fresh topic ends with the sequence number in this many hexadecimal digits.
const DIGITS: usize = 8;
/// The first byte of a PUBLISH with no flags.
const PLAIN_PUBLISH: u8 = 0x30;
/// One in this many QoS 0 deliveries is decoded and compared in full. A prime, to reach all topics.
const INSPECT_EVERY: u64 = 257;

struct Topic {
    /// A PUBLISH, up to its payload.
    head: Box<[u8]>,
    /// Where the name ends in the head, and the packet id starts.
    name_end: usize,
    sequence: u32,
}

#[derive(Clone, Default)]
struct Publisher {
    published: u64,
    acknowledged: u64,
    delivered: u64,
}

/// What one subscriber should get next from one topic.
#[derive(Clone, Copy)]
struct Due {
    sequence: u32,
    publisher: u32,
}

pub struct Ledger {
    /// Whether a subscriber that connects subscribes, or counts on its stored session.
    pub subscribes: bool,
    pub handshakes: usize,
    pub published: u64,
    pub acknowledged: u64,
    pub delivered: u64,
    pub latency: Histogram,
    shape: Shape,
    /// What payloads are cut from.
    source: &'static [u8],
    epoch: Instant,
    properties: Vec<u8>,
    topics: Vec<Topic>,
    publishers: Vec<Publisher>,
    /// By copy, then by topic.
    due: Vec<Due>,
}

impl Ledger {
    pub fn new(shape: Shape) -> Self {
        let mut properties = Vec::new();
        if shape.version == Version::V5 {
            properties::put_correlation_data(&mut properties, b"0123456789abcdef");
            properties::put_user_property(&mut properties, "unit", "celsius");
            properties::put_user_property(&mut properties, "firmware", "4.2.0");
        }
        let topic = |number| Topic::new(&shape, number, &properties);
        let due = |at| Due {
            sequence: 0,
            publisher: (at % shape.topics % shape.publishers) as u32,
        };
        Self {
            subscribes: true,
            handshakes: 0,
            published: 0,
            acknowledged: 0,
            delivered: 0,
            latency: Histogram::default(),
            shape,
            source: shape.content.source(),
            epoch: Instant::now(),
            topics: (0..shape.topics).map(topic).collect(),
            properties,
            publishers: vec![Publisher::default(); shape.publishers],
            due: (0..shape.copies * shape.topics).map(due).collect(),
        }
    }

    pub fn now(&self) -> u64 {
        self.epoch.elapsed().as_nanos() as u64
    }

    pub fn rewind(&mut self) {
        self.delivered = 0;
        self.due.iter_mut().for_each(|due| due.sequence = 0);
    }

    /// How many more messages a publisher may send, with at most `window` undelivered.
    pub fn room(&self, index: usize, window: u64) -> u64 {
        let publisher = &self.publishers[index];
        let delivered = publisher.delivered / self.shape.copies as u64;
        let mut limit = window.saturating_add(delivered);
        if self.shape.qos != QoS::AtMostOnce {
            limit = limit.min(self.shape.unacknowledged + publisher.acknowledged);
        }
        limit.saturating_sub(publisher.published)
    }

    /// Writes a publisher's next messages, to its topics in turn.
    pub fn publish(&mut self, index: usize, count: u64, now: u64, out: &mut Vec<u8>) {
        let (shape, first) = (&self.shape, self.publishers[index].published);
        let own_topics = shape.topics / shape.publishers;
        let mut number = index + shape.publishers * (first as usize % own_topics);
        for serial in first..first + count {
            let (topic, start) = (&mut self.topics[number], out.len());
            out.extend_from_slice(&topic.head);
            out.extend_from_slice(filling(shape, self.source, number, topic.sequence));
            let (head, tail) = out[start..].split_at_mut(topic.name_end);
            if shape.fresh_topics {
                head[topic.name_end - DIGITS..].copy_from_slice(&hexadecimal(topic.sequence));
            }
            if shape.qos != QoS::AtMostOnce {
                tail[..2].copy_from_slice(&((serial % 65_535 + 1) as u16).to_be_bytes());
            }
            let stamp = number as u128 | u128::from(topic.sequence) << 32 | u128::from(now) << 64;
            out.extend_from_slice(&stamp.to_le_bytes());
            topic.sequence += 1;
            number += shape.publishers;
            if number >= shape.topics {
                number = index;
            }
        }
        self.publishers[index].published += count;
        self.published += count;
    }

    /// Handles the whole packets in a client's input, and returns their length.
    pub fn receive(&mut self, index: usize, input: &[u8], out: &mut Vec<u8>) -> Result<usize> {
        let (now, copy) = (self.now(), index % self.shape.copies);
        let is_qos0 = self.shape.subscriber_qos == QoS::AtMostOnce;
        let mut rest = input;
        while let Some(frame) = mqtt::frame(rest, MAX_PACKET_SIZE)? {
            let packet;
            (packet, rest) = rest.split_at(frame.len());
            let is_inspected = self.delivered.is_multiple_of(INSPECT_EVERY);
            if is_qos0 && packet[0] == PLAIN_PUBLISH && !is_inspected {
                self.deliver(copy, packet, now)?;
                continue;
            }
            match Incoming::decode(frame, self.shape.version)? {
                Incoming::Publish { publish, .. } => {
                    self.deliver(copy, publish.payload, now)?;
                    if is_inspected {
                        self.inspect(&publish)?;
                    }
                    match publish.qos {
                        QoS::AtMostOnce => {}
                        QoS::AtLeastOnce => self.ack(AckKind::PubAck, publish.packet_id, out),
                        QoS::ExactlyOnce => self.ack(AckKind::PubRec, publish.packet_id, out),
                    }
                }
                Incoming::Ack { kind, ack, .. } if !ack.reason.is_failure() => match kind {
                    AckKind::PubRec => self.ack(AckKind::PubRel, ack.packet_id, out),
                    AckKind::PubRel => self.ack(AckKind::PubComp, ack.packet_id, out),
                    AckKind::PubAck | AckKind::PubComp => {
                        let publisher = self.publishers.get_mut(index);
                        publisher.ok_or("a subscriber got PUBACK")?.acknowledged += 1;
                        self.acknowledged += 1;
                    }
                },
                other => self.continue_handshake(index, other, out)?,
            }
        }
        Ok(input.len() - rest.len())
    }

    fn ack(&self, kind: AckKind, packet_id: u16, out: &mut Vec<u8>) {
        let peer = Peer::new(self.shape.version);
        encode::ack(out, peer, kind, packet_id, Reason::SUCCESS, None);
    }

    #[inline]
    fn deliver(&mut self, copy: usize, bytes: &[u8], now: u64) -> Result<()> {
        let (topic, sequence, sent_at) = read_stamp(bytes).ok_or("a payload is cut short")?;
        if topic >= self.shape.topics {
            return Err("a payload is corrupt".into());
        }
        let due = &mut self.due[copy * self.shape.topics + topic];
        if sequence != due.sequence {
            return Err(out_of_order(topic, sequence, due.sequence));
        }
        due.sequence += 1;
        self.publishers[due.publisher as usize].delivered += 1;
        self.delivered += 1;
        self.latency.record(now.saturating_sub(sent_at));
        Ok(())
    }

    #[cold]
    fn inspect(&self, publish: &Publish) -> Result<()> {
        let (number, sequence, _) = read_stamp(publish.payload).ok_or("a payload is cut short")?;
        let sent = filling(&self.shape, self.source, number, sequence);
        // Brokers may change the order of properties of different kinds.
        let is_intact = publish.topic == name(&self.shape, number, sequence)
            && publish.qos == self.shape.subscriber_qos
            && publish.properties.len() == self.properties.len()
            && publish.payload[..publish.payload.len() - STAMP] == *sent;
        if is_intact {
            return Ok(());
        }
        Err(format!("a message to {:?} arrived changed", publish.topic).into())
    }

    fn continue_handshake(&mut self, index: usize, got: Incoming, out: &mut Vec<u8>) -> Result<()> {
        let shape = &self.shape;
        let granted = Reason::from(shape.subscriber_qos);
        match (got, index.checked_sub(shape.publishers)) {
            (Incoming::Accepted(_), Some(subscriber)) if self.subscribes => {
                let filters = (shape.filters)(subscriber);
                packets::subscribe(out, shape.version, &filters, shape.subscriber_qos);
                return Ok(());
            }
            (Incoming::Accepted(ack), Some(_)) if !ack.session_present => {
                return Err("a durable session is gone".into());
            }
            (Incoming::Accepted(_), _) => {}
            (Incoming::SubAck(ack), _) if ack.reasons.iter().all(|&it| it == granted) => {}
            (other, _) => return Err(packets::unexpected(&other)),
        }
        self.handshakes -= 1;
        Ok(())
    }
}

impl Topic {
    fn new(shape: &Shape, number: usize, properties: &[u8]) -> Self {
        let name = name(shape, number, 0);

        let message = OutgoingPublish {
            topic: &name,
            qos: shape.qos,
            retain: shape.retain,
            properties,
            payload: &shape.content.source()[..shape.payload],
            ..OutgoingPublish::default()
        };
        let mut packet = Vec::new();
        message.encode(shape.version, &mut packet);
        packet.truncate(packet.len() - shape.payload);
        let mut candidates = packet.windows(name.len());
        let start = candidates.position(|bytes| bytes == name.as_bytes());
        Self {
            name_end: start.expect("a PUBLISH holds its topic") + name.len(),
            head: packet.into(),
            sequence: 0,
        }
    }
}

fn name(shape: &Shape, number: usize, sequence: u32) -> String {
    let name = (shape.topic)(number);
    if shape.fresh_topics {
        return format!("{name}/{sequence:0DIGITS$x}");
    }
    name
}

/// What precedes the stamp in a payload. Messages take their parts of `source` in turn.
#[inline]
fn filling<'a>(shape: &Shape, source: &'a [u8], number: usize, sequence: u32) -> &'a [u8] {
    let size = shape.payload - STAMP;
    let start = match shape.content {
        Content::Letters => 0,
        _ => (sequence as usize * shape.topics + number) * size % (source.len() - size),
    };
    &source[start..start + size]
}

fn hexadecimal(number: u32) -> [u8; DIGITS] {
    std::array::from_fn(|at| b"0123456789abcdef"[(number >> (4 * (DIGITS - 1 - at))) as usize & 15])
}

#[inline]
fn read_stamp(bytes: &[u8]) -> Option<(usize, u32, u64)> {
    let stamp = u128::from_le_bytes(*bytes.last_chunk()?);
    let (topic, sequence) = (stamp as u32, (stamp >> 32) as u32);
    Some((topic as usize, sequence, (stamp >> 64) as u64))
}

#[cold]
fn out_of_order(topic: usize, got: u32, due: u32) -> crate::Error {
    let fault = if got > due {
        "messages were lost or overtaken"
    } else {
        "a message was repeated"
    };
    format!("{fault}: topic {topic} gave number {got} when {due} was due").into()
}
