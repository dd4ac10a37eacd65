//! Packets as the members of a trace's line. Only what is named here is shown, and no credential is.

use crate::api::{OPS, PayloadStart, REQUEST_PREFIX, put_payload};
use crate::broker::delivery::client_events::shorten;
use crate::mqtt::client::{Incoming, Verdicts};
use crate::mqtt::{self, Ack, AckKind, Connect, Packet, Publish, QoS, Reason, properties};
use crate::store::Object;

/// A packet that the broker sends is decoded from at most this many bytes.
const HEAD_BYTES: usize = 4096;
const SHOWN_PAYLOAD_BYTES: usize = 256;
const SHOWN_FILTERS: usize = 16;

/// Calls `visit` with the start of each packet in `pieces`, and with how many bytes follow that.
pub fn for_each_head<'a>(
    pieces: impl Iterator<Item = &'a [u8]>,
    mut visit: impl FnMut(&[u8], usize),
) {
    let (mut head, mut passed) = (Vec::new(), 0);
    for mut piece in pieces {
        while !piece.is_empty() {
            // The header is taken a byte at a time, until it says how long the packet is.
            let wanted = mqtt::announced_len(&head).map_or(1, |len| len - passed);
            let (part, rest) = piece.split_at(wanted.min(piece.len()));
            head.extend_from_slice(&part[..part.len().min(HEAD_BYTES - head.len())]);
            (piece, passed) = (rest, passed + part.len());
            if mqtt::announced_len(&head) == Some(passed) {
                visit(&head, passed - head.len());
                head.clear();
                passed = 0;
            }
        }
    }
}

fn begin<'l>(line: &'l mut Object, direction: &str, name: &str) -> &'l mut Object {
    line.put("direction", direction).put("packet", name)
}

pub fn put_connect(line: &mut Object, connect: &Connect<'_>) {
    begin(line, "in", "CONNECT")
        .put("protocol", mqtt::version_name(connect.version as u8))
        .put("keepalive", connect.keep_alive)
        .put("cleanStart", connect.clean_start)
        .put("sessionExpiry", connect.session_expiry);
    if let Some(user) = connect.user_name {
        line.put("user", shorten(user));
    }
    if let Some(will) = &connect.will {
        line.put("willTopic", shorten(will.topic));
    }
}

/// `topic` is that of a PUBLISH, with its alias resolved.
pub fn put_received(line: &mut Object, packet: &Packet<'_>, topic: Option<&str>) {
    match packet {
        Packet::Publish(publish) => put_publish(begin(line, "in", "PUBLISH"), publish, topic, 0),
        Packet::PubAck(ack) => put_ack(line, "in", AckKind::PubAck, ack, None),
        Packet::PubRec(ack) => put_ack(line, "in", AckKind::PubRec, ack, None),
        Packet::PubRel(ack) => put_ack(line, "in", AckKind::PubRel, ack, None),
        Packet::PubComp(ack) => put_ack(line, "in", AckKind::PubComp, ack, None),
        Packet::Subscribe(request) => {
            let shown = || request.filters.iter().take(SHOWN_FILTERS);
            begin(line, "in", "SUBSCRIBE")
                .put("packetId", request.packet_id)
                .put("filters", Vec::from_iter(shown().map(|it| shorten(it.0))))
                .put("qos", Vec::from_iter(shown().map(|it| it.1.qos as u8)));
        }
        Packet::Unsubscribe(request) => {
            let shown = request.filters.iter().take(SHOWN_FILTERS);
            begin(line, "in", "UNSUBSCRIBE")
                .put("packetId", request.packet_id)
                .put("filters", Vec::from_iter(shown.map(|it| shorten(it))));
        }
        Packet::PingReq => _ = begin(line, "in", "PINGREQ"),
        Packet::Disconnect(it) => put_reason(begin(line, "in", "DISCONNECT"), it.reason, None),
    }
}

/// `cut` is how many bytes at the end of the packet were not decoded.
pub fn put_sent(line: &mut Object, packet: &Incoming<'_>, cut: usize) {
    match packet {
        Incoming::Accepted(ack) => {
            begin(line, "out", "CONNACK").put("sessionPresent", ack.session_present);
        }
        Incoming::Refused { reason, why } => {
            put_reason(begin(line, "out", "CONNACK"), *reason, *why)
        }
        Incoming::Publish { publish, .. } => put_publish(
            begin(line, "out", "PUBLISH"),
            publish,
            Some(publish.topic),
            cut,
        ),
        Incoming::Ack { kind, ack, why } => put_ack(line, "out", *kind, ack, *why),
        Incoming::SubAck(verdicts) => put_verdicts(begin(line, "out", "SUBACK"), verdicts),
        Incoming::UnsubAck(verdicts) => put_verdicts(begin(line, "out", "UNSUBACK"), verdicts),
        Incoming::PingResp => _ = begin(line, "out", "PINGRESP"),
        Incoming::Disconnect { reason, why } => {
            put_reason(begin(line, "out", "DISCONNECT"), *reason, *why)
        }
    }
}

/// Only a PUBLISH can have a topic and properties that are longer than `HEAD_BYTES`.
pub fn put_unread(line: &mut Object) {
    begin(line, "out", "PUBLISH");
}

fn put_publish(line: &mut Object, publish: &Publish<'_>, topic: Option<&str>, cut: usize) {
    line.put("topic", topic.map(shorten))
        .put("qos", publish.qos as u8);
    if publish.qos > QoS::AtMostOnce {
        line.put("packetId", publish.packet_id);
    }
    for (name, _) in [("retain", publish.retain), ("dup", publish.dup)]
        .iter()
        .filter(|it| it.1)
    {
        line.put(name, true);
    }
    if let Some(topic) = properties::response_topic(&publish.properties) {
        line.put("responseTopic", shorten(topic));
    }
    line.put("size", publish.payload.len() + cut);
    let shown = PayloadStart::of(publish.payload, Some(SHOWN_PAYLOAD_BYTES)).bytes;
    match topic.is_none_or(may_take_secret) || mentions_secret(shown) {
        true => _ = line.put("withheld", true),
        false => put_payload(line, shown),
    }
}

/// A request can spell its fields in many ways, so it is judged by its op. An unknown op may be a
/// misspelt one.
fn may_take_secret(topic: &str) -> bool {
    topic.strip_prefix(REQUEST_PREFIX).is_some_and(|op| {
        let spec = OPS.iter().find(|spec| spec.name == op);
        op.starts_with("user/") || spec.is_none_or(|spec| spec.fields().contains(&"password"))
    })
}

/// A reply can go to any topic, but the broker writes a member's name before its value.
fn mentions_secret(text: &[u8]) -> bool {
    ["password", "secret", "token"].iter().any(|word| {
        (text.windows(word.len())).any(|part| part.eq_ignore_ascii_case(word.as_bytes()))
    })
}

fn put_ack(line: &mut Object, direction: &str, kind: AckKind, ack: &Ack, why: Option<&str>) {
    let name = match kind {
        AckKind::PubAck => "PUBACK",
        AckKind::PubRec => "PUBREC",
        AckKind::PubRel => "PUBREL",
        AckKind::PubComp => "PUBCOMP",
    };
    begin(line, direction, name).put("packetId", ack.packet_id);
    put_reason(line, ack.reason, why);
}

fn put_verdicts(line: &mut Object, verdicts: &Verdicts<'_>) {
    let codes = verdicts.reasons.iter().take(SHOWN_FILTERS).map(|it| it.0);
    line.put("packetId", verdicts.packet_id)
        .put("codes", Vec::from_iter(codes));
    if let Some(why) = verdicts.why {
        line.put("reason", shorten(why));
    }
}

fn put_reason(line: &mut Object, reason: Reason, why: Option<&str>) {
    if reason != Reason::SUCCESS {
        line.put("code", reason.0);
        match why {
            Some(why) => line.put("reason", shorten(why)),
            None => line.put("reason", format_args!("{reason}")),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mqtt::Version;

    #[test]
    fn packets_are_found_however_their_bytes_are_split() {
        let payload = [7; 20_000];
        let sizes = [0, 100, 200, HEAD_BYTES, payload.len(), 1];
        let mut bytes = Vec::new();
        for size in sizes {
            let publish = Publish {
                topic: "t",
                payload: &payload[..size],
                ..Publish::default()
            };
            mqtt::client::encode(&mut bytes, Version::V5, &Packet::Publish(publish));
        }
        for piece_len in [1, 2, 3, 1000, bytes.len()] {
            let mut found = Vec::new();
            for_each_head(bytes.chunks(piece_len), |head, cut| match Incoming::decode(
                mqtt::truncated_frame(head).unwrap(),
                Version::V5,
            ) {
                Ok(Incoming::Publish { publish, .. }) => found.push(publish.payload.len() + cut),
                other => panic!("{other:?}"),
            });
            assert_eq!(found, sizes);
        }
    }
}
