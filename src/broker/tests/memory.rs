//! `limits.max_buffered`, payloads that are held once, and senders that must not hold others up.

mod session_limits;

use super::client::{Got, clean, durable, message, retained};
use super::for_each_seed;
use super::rig::{Link, Rig};
use crate::broker::Flow;
use crate::mqtt::{AckKind, Connect, Packet, Publish, Reason, Version};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Text that shows a piece which is missing, repeated or out of place.
fn payload(len: usize, seed: usize) -> String {
    let line = |number: usize| format!("{seed:07}:{number:07} {:1008}", "");
    String::from_iter((0..len.div_ceil(KIB)).map(line))[..len].into()
}

impl Rig {
    fn buffering(bytes: usize) -> Self {
        Self::with(|config| config.limits.max_buffered = Some(bytes as u64))
    }

    fn buffered(&mut self) -> usize {
        self.settle();
        self.core().memory().used()
    }

    /// A subscriber whose socket takes next to nothing until `read_on`.
    fn stalled(&mut self, connect: &Connect<'_>, filter: &str, level: u8) -> Link {
        let link = self.subscriber(connect, filter, level);
        self.socket(link).capacity = 100;
        link
    }

    fn read_on(&mut self, link: Link) -> Vec<String> {
        self.socket(link).capacity = usize::MAX;
        self.advance(10);
        let mut payloads = Vec::new();
        while let more = self.payloads(link)
            && !more.is_empty()
        {
            payloads.extend(more);
            self.advance(10);
        }
        payloads
    }

    /// Sends a QoS 1 message but for its last bytes, and returns those.
    fn begin_upload(&mut self, id: &str, len: usize, withheld: usize) -> (Link, Vec<u8>) {
        let link = self.connect(&clean(id));
        self.put_publish(link, message("upload", &payload(len, 0), 1));
        let sent = &mut self.socket(link).to_broker;
        (link, sent.split_off(sent.len() - withheld))
    }

    fn assert_small_messages_pass(&mut self) {
        let link = self.subscriber(&clean("bystander"), "small", 1);
        self.publish_all([message("small", "0", 0), message("small", "1", 1)]);
        assert_eq!(self.payloads(link), ["0", "1"]);
        self.put(link, &Packet::PingReq);
        assert_eq!(self.packets(link), [Got::PingResp]);
        self.disconnect(link);
    }
}

#[test]
fn a_payload_is_held_once_however_it_reaches_its_subscribers() {
    let image = payload(MIB, 0);
    for (filter, level) in [("t", 0), ("t", 1), ("t", 2), ("$replay/latest/t", 1)] {
        let mut rig = Rig::new();
        let links = Vec::from_iter((0..30).map(|id| {
            let (id, version) = (id.to_string(), [Version::V311, Version::V5][id % 2]);
            rig.stalled(
                &Connect {
                    version,
                    ..clean(&id)
                },
                filter,
                level,
            )
        }));
        rig.publish(message("t", &image, level));
        assert!(
            rig.buffered() < 2 * MIB + 100 * KIB,
            "{filter} at QoS {level}"
        );
        for link in links {
            assert!(rig.read_on(link) == [&*image]);
        }
        assert!(rig.buffered() < 100 * KIB);
    }
}

#[test]
fn a_retained_payload_is_held_once() {
    let (mut rig, image) = (Rig::new(), payload(MIB, 0));
    rig.publish(retained("t", &image, 1));
    let links = Vec::from_iter((0..30).map(|id| {
        let link = rig.connect(&clean(&id.to_string()));
        rig.socket(link).capacity = 100;
        rig.subscribe(link, "t", 1);
        link
    }));
    assert!(rig.buffered() < MIB + 100 * KIB);
    assert!(links.into_iter().all(|link| rig.read_on(link) == [&*image]));
}

#[test]
fn sessions_that_catch_up_share_a_large_message_whatever_else_each_is_owed() {
    let (mut rig, image) = (Rig::new(), payload(MIB, 0));
    let ids = Vec::from_iter((0..30).map(|id| id.to_string()));
    for id in &ids {
        let link = rig.subscriber(&durable(id), "firmware", 1);
        rig.subscribe(link, id, 1);
        rig.disconnect(link);
        rig.publish(message(id, id, 1));
    }
    rig.publish(message("firmware", &image, 1));
    rig.crash_for(0);
    let links = Vec::from_iter(ids.iter().map(|id| {
        let link = rig.dial(&durable(id), rig.identity.clone());
        rig.socket(link).capacity = 100;
        link
    }));
    assert!(rig.buffered() < MIB + 100 * KIB);
    for (link, id) in links.into_iter().zip(&ids) {
        assert!(matches!(rig.take(link), Some(Got::ConnAck { .. })));
        assert!(rig.read_on(link) == [id.as_str(), &image]);
    }
}

#[test]
fn at_the_bound_large_messages_wait_in_the_log_and_small_ones_pass() {
    let mut rig = Rig::buffering(4 * MIB);
    let ids = Vec::from_iter((0..20).map(|id| id.to_string()));
    let links = Vec::from_iter(ids.iter().map(|id| rig.stalled(&clean(id), id, 1)));
    for (seed, id) in ids.iter().enumerate() {
        rig.publish(message(id, &payload(500 * KIB, seed), 1));
        assert!(rig.buffered() <= 4 * MIB);
    }
    rig.assert_small_messages_pass();
    for &link in &links {
        rig.socket(link).capacity = usize::MAX;
    }
    rig.advance(100);
    for (seed, link) in links.into_iter().enumerate() {
        assert!(rig.payloads(link) == [payload(500 * KIB, seed)]);
    }
}

#[test]
fn clients_that_read_nothing_give_way_to_one_that_waits_and_lose_nothing() {
    let mut rig = Rig::buffering(4 * MIB);
    let ids = Vec::from_iter((0..6).map(|id| id.to_string()));
    for (seed, id) in ids.iter().enumerate() {
        rig.stalled(&durable(id), id, 1);
        rig.publish(message(id, &payload(500 * KIB, seed), 1));
    }
    rig.advance(60_000);
    assert_eq!(
        rig.core().stats().connected,
        6,
        "nobody has needed the room"
    );
    let (reader, image) = (
        rig.subscriber(&clean("reader"), "t", 1),
        payload(900 * KIB, 9),
    );
    rig.publish(message("t", &image, 1));
    assert_eq!(rig.packets(reader), []);
    rig.advance(2000);
    assert!(rig.payloads(reader) == [image]);
    assert!((4..7).contains(&rig.core().stats().connected));
    for (seed, id) in ids.iter().enumerate() {
        let link = rig.resume(&durable(id));
        assert!(rig.read_on(link) == [payload(500 * KIB, seed)]);
    }
}

#[test]
fn qos_0_is_dropped_first_for_those_who_are_furthest_behind() {
    let mut rig = Rig::buffering(MIB);
    let ids = Vec::from_iter((0..10).map(|id| id.to_string()));
    for id in &ids {
        rig.stalled(&clean(id), id, 0);
    }
    let (reader, text) = (
        rig.subscriber(&clean("reader"), "+", 0),
        payload(8 * KIB, 0),
    );
    for _ in 0..30 {
        rig.publish_all(ids.iter().map(|id| message(id, &text, 0)));
        assert_eq!(rig.payloads(reader).len(), ids.len());
        assert!(rig.buffered() <= MIB);
    }
    assert!(rig.core().stats().dropped.iter().sum::<u64>() > 0);
}

#[test]
fn qos_0_that_waits_behind_a_large_message_gives_way_to_it() {
    // Much may wait for each of a few clients, or a little for each of many.
    for (clients, readings) in [(3, 150), (50, 7)] {
        let mut rig = Rig::buffering(256 * KIB);
        let image = payload(128 * KIB, 0);
        let ids = Vec::from_iter((0..clients).map(|it| it.to_string()));
        for id in &ids {
            let link = rig.subscriber(&durable(id), "#", 1);
            rig.disconnect(link);
        }
        rig.publish_all([message("first", "1", 1), message("firmware", &image, 1)]);
        let links = Vec::from_iter(ids.iter().map(|id| {
            rig.resume(&Connect {
                receive_maximum: 1,
                ..durable(id)
            })
        }));
        let reading = payload(400, 0);
        (0..readings).for_each(|_| rig.publish(message("telemetry", &reading, 0)));
        for &link in &links {
            rig.put_ack(link, AckKind::PubAck, 1);
        }
        rig.advance(5000);
        for link in links {
            let payloads = rig.payloads(link);
            assert!(
                payloads.starts_with(&["1".into(), image.clone()]),
                "{clients}"
            );
        }
    }
}

#[test]
fn replies_that_wait_behind_a_large_message_do_not_keep_it_out() {
    let mut rig = Rig::buffering(256 * KIB);
    let image = payload(170 * KIB, 0);
    let link = rig.subscriber(&durable("device"), "device/#", 1);
    rig.publish(message("device/firmware", &image, 1));
    rig.lose(link);
    let hog = rig.stalled(&clean("hog"), "other", 1);
    rig.publish(message("other", &payload(80 * KIB, 1), 1));

    let link = rig.resume(&durable("device"));
    let request = r#"{"key":"k","replyTo":"device/replies"}"#;
    for _ in 0..500 {
        rig.put_publish(link, message("$request/kv/get", request, 1));
    }
    rig.advance(10);
    rig.lose(hog);
    rig.advance(5000);
    let first = rig.packets(link).into_iter().find_map(|it| match it {
        Got::Message(message) => Some(message.payload),
        _ => None,
    });
    assert!(first == Some(image));
}

#[test]
fn a_slow_subscriber_is_heard_while_others_fill_the_memory() {
    let mut rig = Rig::buffering(MIB);
    let slow = rig.stalled(
        &Connect {
            keep_alive: 2,
            ..clean("slow")
        },
        "t",
        0,
    );
    let reading = payload(400, 0);
    rig.publish_all((0..300).map(|_| message("t", &reading, 0)));
    let _others = rig.core().memory().charged((), MIB);
    for _ in 0..10 {
        rig.put(slow, &Packet::PingReq);
        rig.advance(1000);
    }
    assert_eq!(rig.core().stats().connected, 1);
}

#[test]
fn short_packets_that_write_a_lot_count_for_what_they_write() {
    let (mut rig, topic) = (Rig::new(), "t".repeat(60 * KIB));
    let link = rig.connect(&clean("heavy"));
    rig.holds_syncs = true;
    for topic in [&*topic].into_iter().chain([""; 1000]) {
        rig.put_publish(
            link,
            Publish {
                alias: Some(1),
                ..message(topic, "", 1)
            },
        );
        rig.settle();
    }
    assert!(rig.core().journal.unsealed_bytes() < 9 * MIB);
}

#[test]
fn large_packets_are_read_only_once_there_is_room_and_all_get_their_turn() {
    let mut rig = Rig::buffering(8 * MIB);
    let uploads = Vec::from_iter((0..12).map(|id| rig.begin_upload(&id.to_string(), MIB, 1)));
    assert!(rig.buffered() <= 4 * MIB);
    rig.assert_small_messages_pass();
    for (link, rest) in &uploads {
        rig.socket(*link).to_broker.extend(rest);
    }
    rig.advance(100);
    for (link, _) in uploads {
        assert_eq!(
            rig.packets(link),
            [Got::Ack(AckKind::PubAck, 1, Reason::SUCCESS)]
        );
    }
    assert!(rig.buffered() < 100 * KIB);
}

#[test]
fn an_unfinished_packet_has_a_deadline_only_while_it_gets_no_further() {
    for len in [100, MIB] {
        let mut rig = Rig::new();
        let (link, rest) = rig.begin_upload("a", len, 10);
        for &byte in &rest[..3] {
            rig.advance(29_000);
            rig.socket(link).to_broker.push(byte);
        }
        rig.advance(29_000);
        assert_eq!(rig.packets(link), []);
        rig.advance(2000);
        assert_eq!(rig.packets(link), [Got::Disconnect(Reason::QUOTA_EXCEEDED)]);
        assert!(rig.buffered() < 100 * KIB);
    }
}

#[test]
fn a_packet_that_trickles_in_gives_way_to_one_that_waits() {
    let mut rig = Rig::buffering(4 * MIB);
    let (trickler, rest) = rig.begin_upload("a", MIB, 100);
    rig.settle();
    let (waiter, _) = rig.begin_upload("b", MIB, 0);
    for &byte in &rest[..11] {
        rig.advance(1000);
        rig.socket(trickler).to_broker.push(byte);
    }
    assert_eq!(
        rig.packets(trickler),
        [Got::Disconnect(Reason::QUOTA_EXCEEDED)]
    );
    assert_eq!(
        rig.packets(waiter),
        [Got::Ack(AckKind::PubAck, 1, Reason::SUCCESS)]
    );
}

#[test]
fn a_slow_disk_stops_the_heavy_publisher_and_not_the_others() {
    let (mut rig, text) = (Rig::new(), payload(256 * KIB, 0));
    let reader = rig.subscriber(&clean("reader"), "light", 0);
    let (light, heavy) = (rig.connect(&clean("light")), rig.connect(&clean("heavy")));
    rig.holds_syncs = true;
    rig.put_publish(light, message("first", "", 1));
    rig.settle();
    for _ in 0..50 {
        rig.put_publish(heavy, message("heavy", &text, 0));
    }
    for _ in 0..100 {
        rig.put_publish(light, message("light", "on", 0));
        assert_eq!(rig.payloads(reader), ["on"]);
    }
    assert!(rig.socket(heavy).to_broker.len() > 2 * MIB);
    rig.holds_syncs = false;
    rig.settle();
    assert_eq!(rig.core().stats().messages_received, 151);
}

#[test]
fn a_write_of_many_messages_for_many_sessions_takes_many_turns() {
    let mut rig = Rig::new();
    for id in 0..200 {
        let link = rig.subscriber(&durable(&id.to_string()), "t", 1);
        rig.disconnect(link);
    }
    let link = rig.connect(&clean("publisher"));
    for _ in 0..1000 {
        rig.put_publish(link, message("t", "", 1));
    }
    assert!(rig.step_connection(|_| 0));
    let key = *rig.process().tasks.keys().next().unwrap();
    assert_eq!(rig.core().flow(key), Flow::Yielding);
    assert!(rig.core().stats().messages_received < 400);
    assert_eq!(rig.packets(link).len(), 1000);
}

/// Sizes straddle every threshold of sharing, and sockets take and give odd amounts.
#[test]
fn every_subscriber_gets_every_byte_at_any_size_and_pace() {
    for_each_seed(12, |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut rig = Rig::buffering(rng.choice([MIB, 256 * MIB]).unwrap());
        let level = u8::from(rig.core().memory().limit() == MIB || rng.bool());
        let mut connect = |rig: &mut Rig, id: &str| {
            let version = rng.choice([Version::V311, Version::V5]).unwrap();
            rig.connect(&Connect {
                version,
                ..clean(id)
            })
        };
        let publisher = connect(&mut rig, "publisher");
        let filters = [
            "a",
            "b",
            "#",
            "$share/g/a",
            "$replay/latest/b",
            "a",
            "a",
            "a",
            "a",
            "a",
        ];
        let links = Vec::from_iter((0..filters.len()).map(|id| connect(&mut rig, &id.to_string())));
        for (&link, filter) in links.iter().zip(filters) {
            rig.subscribe(link, filter, level);
            rig.socket(link).capacity = rng.usize(1..100 * KIB);
        }
        let mut sent = Vec::new();
        for number in 0..40 {
            let most = rng.choice([100, 100, KIB, 8 * KIB, 150 * KIB]).unwrap();
            let (topic, text) = (
                ["a", "a", "b"][rng.usize(..3)],
                payload(rng.usize(..most), number),
            );
            let is_v5 = rig.socket(publisher).version == Version::V5;
            let expiry = (is_v5 && rng.u8(..5) == 0).then_some(1000);
            rig.put_publish(
                publisher,
                Publish {
                    expiry,
                    ..message(topic, &text, level)
                },
            );
            sent.push((topic, text));
            let unsent = &mut rig.socket(publisher).to_broker;
            let later = unsent.split_off(rng.usize(..=unsent.len()));
            if rng.u8(..4) == 0 {
                rig.settle();
            }
            rig.socket(publisher).to_broker.extend(later);
        }
        assert!(rig.buffered() <= rig.core().memory().limit());
        links
            .iter()
            .for_each(|&it| rig.socket(it).capacity = usize::MAX);
        for (link, filter) in links.into_iter().zip(filters) {
            let wanted = sent
                .iter()
                .filter(|(topic, _)| filter == "#" || filter.ends_with(topic));
            assert!(
                rig.read_on(link).iter().eq(wanted.map(|(_, text)| text)),
                "{filter}"
            );
        }
    });
}
