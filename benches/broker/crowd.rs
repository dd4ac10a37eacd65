//! Many MQTT 3.1.1 clients that send what they are told to, and all expect one payload.
//!
//! A payload is compared as it arrives, so thousands of large ones take no memory here.

use std::ops::Range;
use std::time::Duration;

use mqttbytes_core::primitives::parse_fixed_header;

use crate::Result;
use crate::mqtt::client::Incoming;
use crate::mqtt::encode::{self, OutgoingPublish, Peer};
use crate::mqtt::{self, AckKind, MAX_PACKET_SIZE, QoS, Reason, Version};
use crate::net::{Endpoint, HANDSHAKES, Sockets, TICK, Watchdog};
use crate::packets::{self, Session};

pub const VERSION: Version = Version::V311;
/// The first byte of a PUBLISH at QoS 1, without DUP and RETAIN.
const PUBLISH: u8 = 0x32;
const DUP_AND_RETAIN: u8 = 0x09;
/// The most messages that [`Crowd::publish`] leaves unacknowledged.
const WINDOW: u64 = 4000;

pub struct Crowd {
    pub sockets: Sockets,
    tally: Tally,
}

struct Tally {
    payload: &'static [u8],
    members: Vec<Member>,
    /// CONNECT, SUBSCRIBE and PUBLISH packets that the broker has yet to answer.
    unanswered: u64,
    granted: u64,
    /// Every byte that came, which shows progress within a large message.
    bytes: u64,
}

#[derive(Clone, Default)]
struct Member {
    received: u64,
    /// The packet id of the message that is arriving, and what has yet to come of its payload.
    arriving: Option<([u8; 2], &'static [u8])>,
}

impl Crowd {
    /// Every message must come at QoS 1, with this payload.
    pub fn new(endpoint: &Endpoint, size: usize, payload: &'static [u8]) -> Result<Self> {
        Ok(Self {
            sockets: Sockets::new(endpoint.clone(), size)?,
            tally: Tally {
                payload,
                members: vec![Member::default(); size],
                unanswered: 0,
                granted: 0,
                bytes: 0,
            },
        })
    }

    /// A crowd of one, who is connected.
    pub fn lone(endpoint: &Endpoint, id: &str, payload: &'static [u8]) -> Result<Self> {
        let mut crowd = Self::new(endpoint, 1, payload)?;
        crowd.join([0], None, |_, out| {
            packets::connect(out, VERSION, id, Session::Clean, None);
        })?;
        Ok(crowd)
    }

    /// How many filters the broker has accepted.
    pub fn granted(&self) -> u64 {
        self.tally.granted
    }

    /// Sends one packet that the broker should answer.
    pub fn send(&mut self, index: usize, packet: impl FnOnce(&mut Vec<u8>)) {
        packet(self.sockets.output(index));
        self.tally.unanswered += 1;
    }

    pub fn subscribe(&mut self, index: usize, filters: &[impl AsRef<str>]) {
        self.send(index, |out| {
            packets::subscribe(out, VERSION, filters, QoS::AtLeastOnce);
        });
    }

    /// Connects these members with the CONNECT that `connect` writes, and subscribes them.
    pub fn join(
        &mut self,
        members: impl IntoIterator<Item = usize>,
        filter: Option<&str>,
        connect: impl Fn(usize, &mut Vec<u8>),
    ) -> Result<()> {
        for index in members {
            self.sockets.open(index)?;
            self.send(index, |out| connect(index, out));
            if let Some(filter) = filter {
                self.subscribe(index, &[filter]);
            }
            self.wait_for_answers(HANDSHAKES as u64)?;
        }
        self.wait_for_answers(0)
    }

    /// Leaves a subscribed session behind for each of these members. `connect` makes it durable.
    pub fn leave_sessions(
        &mut self,
        members: Range<usize>,
        filter: &str,
        connect: impl Fn(usize, &mut Vec<u8>),
    ) -> Result<()> {
        const WAVE: usize = 1000;
        for first in members.clone().step_by(WAVE) {
            let wave = first..members.end.min(first + WAVE);
            self.join(wave.clone(), Some(filter), &connect)?;
            self.leave(wave)?;
        }
        Ok(())
    }

    /// Disconnects these members, and waits until the broker has let them go.
    pub fn leave(&mut self, members: impl IntoIterator<Item = usize>) -> Result<()> {
        let mut staying = self.sockets.open_count();
        for index in members {
            packets::disconnect(self.sockets.output(index), VERSION);
            self.sockets.expect_close(index);
            staying -= 1;
        }
        self.wait("disconnecting", |it| it.sockets.open_count() <= staying)
    }

    /// Has member 0 publish at QoS 1, and waits for the acknowledgements. `message` is given each
    /// serial number, and fills in a topic and a payload.
    pub fn publish(
        &mut self,
        serials: Range<u64>,
        retain: bool,
        mut message: impl FnMut(u64, &mut String, &mut Vec<u8>),
    ) -> Result<()> {
        let (mut topic, mut payload) = (String::new(), Vec::new());
        for serial in serials {
            topic.clear();
            payload.clear();
            message(serial, &mut topic, &mut payload);
            let publish = OutgoingPublish {
                topic: &topic,
                qos: QoS::AtLeastOnce,
                retain,
                packet_id: (serial % 65_535 + 1) as u16,
                payload: &payload,
                ..OutgoingPublish::default()
            };
            self.send(0, |out| publish.encode(VERSION, out));
            if self.tally.unanswered >= WINDOW {
                self.wait_for_answers(WINDOW / 2)?;
            }
        }
        self.wait_for_answers(0)
    }

    /// Has member 0 publish the payload that is expected, `count` times.
    pub fn announce(&mut self, topic: &str, count: u64) -> Result<()> {
        let expected = self.tally.payload;
        self.publish(0..count, false, |_, name, payload| {
            name.push_str(topic);
            payload.extend_from_slice(expected);
        })
    }

    /// Waits until at most this many packets are unanswered.
    pub fn wait_for_answers(&mut self, unanswered: u64) -> Result<()> {
        self.wait("waiting for answers", |it| {
            it.tally.unanswered <= unanswered
        })
    }

    /// Waits until each of these members has had `count` messages. Fails if any has had more.
    pub fn receive(&mut self, members: impl IntoIterator<Item = usize>, count: u64) -> Result<()> {
        for index in members {
            let received = |crowd: &Self| crowd.tally.members[index].received;
            self.wait("waiting for messages", |it| received(it) >= count)?;
            if received(self) > count {
                return Err(format!("client {index} got more than {count} messages").into());
            }
        }
        self.sockets.flush()
    }

    pub fn poll(&mut self, timeout: Duration) -> Result<()> {
        let tally = &mut self.tally;
        self.sockets.poll(timeout, |index, input, out| {
            let mut rest = input;
            while tally.take(index, &mut rest, out)? {}
            tally.bytes += (input.len() - rest.len()) as u64;
            Ok(input.len() - rest.len())
        })
    }

    fn wait(&mut self, activity: &'static str, is_done: impl Fn(&Self) -> bool) -> Result<()> {
        let mut watchdog = Watchdog::new(activity);
        while !is_done(self) {
            self.poll(TICK)?;
            watchdog.check(self.tally.bytes + self.sockets.open_count() as u64)?;
        }
        Ok(())
    }
}

impl Tally {
    /// Takes a packet, or a part of a message, off `input`. Returns whether there was one.
    fn take(&mut self, index: usize, input: &mut &[u8], out: &mut Vec<u8>) -> Result<bool> {
        let member = &mut self.members[index];
        match (&mut member.arriving, input.first()) {
            (_, None) => return Ok(false),
            (Some((packet_id, due)), _) => {
                let part = input.split_off(..due.len().min(input.len()));
                if part != due.split_off(..part.map_or(0, <[u8]>::len)) {
                    return Err(format!("a message to client {index} arrived changed").into());
                } else if due.is_empty() {
                    let (peer, id) = (Peer::new(VERSION), u16::from_be_bytes(*packet_id));
                    encode::ack(out, peer, AckKind::PubAck, id, Reason::SUCCESS, None);
                    member.arriving = None;
                    member.received += 1;
                }
            }
            (None, Some(first)) if first & !DUP_AND_RETAIN == PUBLISH => {
                let Some((packet_id, length)) = take_head(input) else {
                    return Ok(false);
                };
                if length != self.payload.len() {
                    return Err(format!("client {index} got a payload of {length} bytes").into());
                }
                member.arriving = Some((packet_id, self.payload));
            }
            (None, _) => {
                let Some(frame) = mqtt::frame(input, MAX_PACKET_SIZE)? else {
                    return Ok(false);
                };
                *input = &input[frame.len()..];
                self.count_answer(&Incoming::decode(frame, VERSION)?)?;
            }
        }
        Ok(true)
    }

    fn count_answer(&mut self, packet: &Incoming) -> Result<()> {
        match packet {
            Incoming::Accepted(_) | Incoming::Ack { .. } => {}
            Incoming::SubAck(ack) => {
                self.granted += ack.reasons.iter().filter(|it| !it.is_failure()).count() as u64;
            }
            other => return Err(packets::unexpected(other)),
        }
        self.unanswered = (self.unanswered.checked_sub(1)).ok_or("an answer came unasked")?;
        Ok(())
    }
}

/// Takes what precedes the payload off a PUBLISH. Returns its packet id and its payload's length.
fn take_head(input: &mut &[u8]) -> Option<([u8; 2], usize)> {
    let header = parse_fixed_header(input.iter()).ok()?;
    let body = &input[1 + header.remaining_len_len..];
    let (topic_length, rest) = body.split_first_chunk()?;
    let rest = rest.get(usize::from(u16::from_be_bytes(*topic_length))..)?;
    let (packet_id, rest) = rest.split_first_chunk()?;
    *input = rest;
    let head_length = body.len() - rest.len();
    Some((*packet_id, header.remaining_len.saturating_sub(head_length)))
}
