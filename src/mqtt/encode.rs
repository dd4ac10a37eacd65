//! What a broker sends. Each function appends one packet to `out`.

use mqttbytes_core::ping::PINGRESP_FRAME;
use mqttbytes_core::primitives::len_len;

use super::framing::{first_byte, packet_len, put_packet};
use super::wire::Put;
use super::{MAX_PACKET_SIZE, QoS, Reason, Version, properties, topic};

pub use super::AckKind;

/// What a client said in CONNECT about the packets that it takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    pub version: Version,
    pub maximum_packet_size: u32,
    pub wants_problem_information: bool,
}

impl Peer {
    /// A client that set no limits.
    pub const fn new(version: Version) -> Self {
        Self {
            version,
            maximum_packet_size: u32::MAX,
            wants_problem_information: true,
        }
    }

    /// Whether a PUBLISH with this much topic, properties and payload, and this many subscription
    /// identifiers, fits without being measured.
    #[inline]
    pub fn surely_accepts(&self, content_len: usize, ids: usize) -> bool {
        // Its lengths, packet id and expiry take 18 bytes at most, and each identifier five.
        self.accepts(content_len + 18 + 5 * ids)
    }

    /// Whether a packet of `len` bytes may be sent.
    #[inline]
    pub fn accepts(&self, len: usize) -> bool {
        len <= MAX_PACKET_SIZE.min(self.maximum_packet_size as usize)
    }
}

/// A PUBLISH. Clients older than MQTT 5 get it without its properties.
#[derive(Clone, Copy, Debug, Default)]
pub struct OutgoingPublish<'a> {
    pub topic: &'a str,
    pub qos: QoS,
    pub retain: bool,
    pub dup: bool,
    /// The packet id, which is ignored at QoS 0.
    pub packet_id: u16,
    /// The seconds that the message has left.
    pub expiry: Option<u32>,
    pub subscription_ids: &'a [u32],
    /// The publisher's properties.
    pub properties: &'a [u8],
    /// The broker's own properties, which follow the publisher's.
    pub trailing_properties: &'a [u8],
    pub payload: &'a [u8],
}

/// Where a PUBLISH is encoded to.
pub trait Sink {
    fn own(&mut self) -> &mut Vec<u8>;

    /// Appends a part of the message itself, which need not be copied.
    fn put_part(&mut self, part: &[u8]);
}

impl Sink for Vec<u8> {
    #[inline]
    fn own(&mut self) -> &mut Vec<u8> {
        self
    }

    #[inline]
    fn put_part(&mut self, part: &[u8]) {
        self.extend_from_slice(part);
    }
}

impl OutgoingPublish<'_> {
    /// The size of the whole packet.
    #[inline]
    pub fn len(&self, version: Version) -> usize {
        packet_len(self.body_len(self.properties_len(version)))
    }

    #[inline]
    pub fn encode(&self, version: Version, out: &mut Vec<u8>) {
        self.encode_into(version, out);
    }

    #[inline]
    pub fn encode_into(&self, version: Version, sink: &mut impl Sink) {
        let properties_len = self.properties_len(version);
        let body_len = self.body_len(properties_len);
        let first = first_byte::PUBLISH
            | (u8::from(self.dup) * first_byte::DUP)
            | ((self.qos as u8) << 1)
            | u8::from(self.retain);
        let out = sink.own();
        if body_len < 0x80 {
            out.extend_from_slice(&[first, body_len as u8, 0, self.topic.len() as u8]);
        } else {
            out.push(first);
            out.put_varint(body_len);
            out.put_u16(self.topic.len() as u16);
        }
        sink.put_part(self.topic.as_bytes());
        if self.qos != QoS::AtMostOnce {
            sink.own().put_u16(self.packet_id);
        }
        match properties_len {
            None => {}
            Some(0) => sink.own().push(0),
            Some(len) => {
                self.put_first_properties(len, sink.own());
                sink.put_part(self.properties);
                sink.own().extend_from_slice(self.trailing_properties);
            }
        }
        sink.put_part(self.payload);
    }

    #[inline]
    fn properties_len(&self, version: Version) -> Option<usize> {
        (version == Version::V5).then(|| {
            let ids = self.subscription_ids.iter();
            ids.map(|&id| 1 + len_len(id as usize)).sum::<usize>()
                + self.expiry.map_or(0, |_| 1 + size_of::<u32>())
                + self.properties.len()
                + self.trailing_properties.len()
        })
    }

    #[inline]
    fn body_len(&self, properties_len: Option<usize>) -> usize {
        let packet_id_len = if self.qos == QoS::AtMostOnce { 0 } else { 2 };
        (2 + self.topic.len())
            + packet_id_len
            + properties_len.map_or(0, |len| len_len(len) + len)
            + self.payload.len()
    }

    fn put_first_properties(&self, len: usize, out: &mut Vec<u8>) {
        out.put_varint(len);
        if let Some(seconds) = self.expiry {
            properties::put_u32(out, properties::MESSAGE_EXPIRY, seconds);
        }
        for &id in self.subscription_ids {
            properties::put_subscription_id(out, id);
        }
    }
}

/// A CONNACK that accepts the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConnAck<'a> {
    pub session_present: bool,
    pub assigned_client_id: Option<&'a str>,
    pub receive_maximum: u16,
    pub maximum_packet_size: u32,
    pub topic_alias_maximum: u16,
    /// The versions of the bridge protocol that the broker speaks.
    pub bridge_versions: Option<&'a str>,
}

/// Appends a CONNACK that accepts the connection. It leaves out the limits if the client takes no
/// packet that large, since a client does without them.
pub fn connack(out: &mut Vec<u8>, peer: Peer, ack: &ConnAck) {
    let start = out.len();
    put_connack(out, peer.version, ack, true);
    if !peer.accepts(out.len() - start) {
        out.truncate(start);
        put_connack(out, peer.version, ack, false);
    }
}

/// Whether the client takes the shortest CONNACK that would accept it.
pub fn connack_fits(peer: Peer, assigned_client_id: Option<&str>) -> bool {
    let properties_len = assigned_client_id.map_or(0, |id| 3 + id.len());
    peer.accepts(packet_len(2 + len_len(properties_len) + properties_len))
}

fn put_connack(out: &mut Vec<u8>, version: Version, ack: &ConnAck, has_limits: bool) {
    put_packet(out, first_byte::CONNACK, |out| {
        // MQTT 3.1 reserves the byte that later says whether the session was there.
        let session_present = ack.session_present && version != Version::V31;
        out.extend_from_slice(&[session_present.into(), Reason::SUCCESS.0]);
        properties::put_list(out, version, |out| {
            if let Some(id) = ack.assigned_client_id {
                properties::put_bytes(out, properties::ASSIGNED_CLIENT_ID, id.as_bytes());
            }
            if !has_limits {
                return;
            }
            if ack.receive_maximum != u16::MAX {
                properties::put_u16(out, properties::RECEIVE_MAXIMUM, ack.receive_maximum);
            }
            let (size, aliases) = (ack.maximum_packet_size, ack.topic_alias_maximum);
            if (size as usize) < MAX_PACKET_SIZE {
                properties::put_u32(out, properties::MAXIMUM_PACKET_SIZE, size);
            }
            if aliases != 0 {
                properties::put_u16(out, properties::TOPIC_ALIAS_MAXIMUM, aliases);
            }
            if let Some(versions) = ack.bridge_versions {
                properties::put_user_property(out, super::bridge::VERSIONS, versions);
            }
        });
    });
}

/// The CONNACK return codes from before MQTT 5, each with the reason that it stands for.
pub(super) const RETURN_CODES: [(u8, Reason); 6] = [
    (0, Reason::SUCCESS),
    (1, Reason::UNSUPPORTED_PROTOCOL_VERSION),
    (2, Reason::CLIENT_IDENTIFIER_NOT_VALID),
    (SERVER_UNAVAILABLE, Reason::SERVER_UNAVAILABLE),
    (4, Reason::BAD_USER_NAME_OR_PASSWORD),
    (5, Reason::NOT_AUTHORIZED),
];
const SERVER_UNAVAILABLE: u8 = 3;

/// Appends a CONNACK that refuses the connection. A reason that older versions cannot express
/// becomes "server unavailable", after which clients keep trying.
pub fn refuse_connect(out: &mut Vec<u8>, peer: Peer, reason: Reason, why: &str) {
    if peer.version == Version::V5 {
        explained(
            out,
            peer,
            first_byte::CONNACK,
            &[0, reason.0],
            Some(why),
            &[],
        );
    } else {
        let known = RETURN_CODES.iter().find(|&&(_, known)| known == reason);
        let code = known.map_or(SERVER_UNAVAILABLE, |&(code, _)| code);
        out.extend_from_slice(&[first_byte::CONNACK, 2, 0, code]);
    }
}

/// Appends PUBACK, PUBREC, PUBREL or PUBCOMP. Before MQTT 5 it cannot report a failure.
#[inline]
pub fn ack(
    out: &mut Vec<u8>,
    peer: Peer,
    kind: AckKind,
    packet_id: u16,
    reason: Reason,
    why: Option<&str>,
) {
    let [high, low] = packet_id.to_be_bytes();
    let why = wanted(peer, why);
    if peer.version != Version::V5 || (reason == Reason::SUCCESS && why.is_none()) {
        out.extend_from_slice(&[kind as u8, 2, high, low]);
    } else if why.is_none() {
        out.extend_from_slice(&[kind as u8, 3, high, low, reason.0]);
    } else {
        explained(out, peer, kind as u8, &[high, low, reason.0], why, &[]);
    }
}

pub fn suback(
    out: &mut Vec<u8>,
    peer: Peer,
    packet_id: u16,
    reasons: &[Reason],
    why: Option<&str>,
) {
    if peer.version == Version::V5 {
        let (id, why) = (packet_id.to_be_bytes(), wanted(peer, why));
        return explained(out, peer, first_byte::SUBACK, &id, why, reasons);
    }
    put_packet(out, first_byte::SUBACK, |out| {
        out.put_u16(packet_id);
        let codes = reasons.iter().map(|reason| reason.0);
        out.extend(codes.map(|code| code.min(Reason::UNSPECIFIED_ERROR.0)));
    });
}

pub fn unsuback(
    out: &mut Vec<u8>,
    peer: Peer,
    packet_id: u16,
    reasons: &[Reason],
    why: Option<&str>,
) {
    let id @ [high, low] = packet_id.to_be_bytes();
    if peer.version == Version::V5 {
        let why = wanted(peer, why);
        explained(out, peer, first_byte::UNSUBACK, &id, why, reasons);
    } else {
        out.extend_from_slice(&[first_byte::UNSUBACK, 2, high, low]);
    }
}

pub fn pingresp(out: &mut Vec<u8>) {
    out.extend_from_slice(&PINGRESP_FRAME);
}

/// Appends DISCONNECT, or nothing before MQTT 5, where a broker only closes the connection.
pub fn disconnect(out: &mut Vec<u8>, peer: Peer, reason: Reason, why: &str) {
    if peer.version == Version::V5 {
        let first = first_byte::DISCONNECT;
        explained(out, peer, first, &[reason.0], Some(why), &[]);
    }
}

/// A client can decline reason strings everywhere but in CONNACK and DISCONNECT.
fn wanted(peer: Peer, why: Option<&str>) -> Option<&str> {
    why.filter(|_| peer.wants_problem_information)
}

/// Appends an MQTT 5 packet of `head`, a reason string and `reasons`. The string is left out where
/// the client could not take it.
fn explained(
    out: &mut Vec<u8>,
    peer: Peer,
    first_byte: u8,
    head: &[u8],
    why: Option<&str>,
    reasons: &[Reason],
) {
    let why = why.filter(|why| {
        let properties_len = 3 + why.len();
        let body_len = head.len() + len_len(properties_len) + properties_len + reasons.len();
        (1..=usize::from(u16::MAX)).contains(&why.len())
            && peer.accepts(packet_len(body_len))
            && topic::is_clean_text(why)
    });
    // The specification has a packet that the client cannot take discarded.
    if !peer.accepts(packet_len(head.len() + 1 + reasons.len())) {
        return;
    }
    put_packet(out, first_byte, |out| {
        out.extend_from_slice(head);
        out.put_sized(|out| {
            if let Some(why) = why {
                properties::put_bytes(out, properties::REASON_STRING, why.as_bytes());
            }
        });
        out.extend(reasons.iter().map(|reason| reason.0));
    });
}
