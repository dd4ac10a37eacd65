//! The binary is killed under load, again and again, and keeps its word each time.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::sync::mpsc::{self, Sender};

use crate::*;

const ROUNDS: usize = 15;
const WINDOW: usize = 64;
const SEED: u64 = 9;

/// Publishes 0, 1, 2, ... on a topic of its own, and resumes as a correct client does.
struct Publisher {
    topic: &'static str,
    level: u8,
    payload_len: usize,
    sent: usize,
    acknowledged: usize,
    to_release: VecDeque<u16>,
}

impl Publisher {
    fn new(topic: &'static str, level: u8, payload_len: usize) -> Self {
        Self {
            topic,
            level,
            payload_len,
            sent: 0,
            acknowledged: 0,
            to_release: VecDeque::new(),
        }
    }

    fn packet_id(number: usize) -> u16 {
        // Few identifiers, so that one which the broker failed to release is soon used again.
        (number % (4 * WINDOW)) as u16 + 1
    }

    fn send(&self, client: &mut Client, number: usize, dup: bool) {
        let payload = bulky(number, self.payload_len + number % 7 * 10);
        let publish = message(self.topic, &payload, self.level);
        send_publish(client, Self::packet_id(number), dup, publish);
    }

    /// Runs until the connection breaks, or until everything below `limit` is complete.
    fn run(&mut self, address: SocketAddr, limit: usize, progress: &Sender<&'static str>) {
        let mut client = Client::dial(address);
        client.connect(&durable(V5, self.topic));
        for &packet_id in &self.to_release {
            client.send_ack(AckKind::PubRel, packet_id);
        }
        for number in self.acknowledged..self.sent {
            self.send(&mut client, number, true);
        }
        while self.acknowledged < limit || !self.to_release.is_empty() {
            while self.sent < limit
                && self.sent - self.acknowledged + self.to_release.len() < WINDOW
            {
                self.send(&mut client, self.sent, false);
                self.sent += 1;
            }
            match client.try_reply() {
                None => return,
                Some(Reply::Ack(AckKind::PubComp, id, _)) => {
                    assert_eq!(self.to_release.pop_front(), Some(id));
                }
                Some(Reply::Ack(kind, id, answer)) if !answer.reason.is_failure() => {
                    assert_eq!(id, Self::packet_id(self.acknowledged));
                    self.acknowledged += 1;
                    progress.send(self.topic).unwrap();
                    if kind == AckKind::PubRec {
                        self.to_release.push_back(id);
                        client.send_ack(AckKind::PubRel, id);
                    }
                }
                Some(other) => panic!("{other:?}"),
            }
        }
    }
}

/// Reads at QoS 2 through every crash, and keeps what an application would be handed.
struct Reader {
    /// Also its filter.
    client_id: String,
    unreleased: BTreeSet<u16>,
    handed: Vec<Message>,
}

impl Reader {
    fn new(broker: &Broker, filter: &str) -> Self {
        subscribe_and_leave(broker, filter, filter, 2);
        Self {
            client_id: filter.into(),
            unreleased: BTreeSet::new(),
            handed: Vec::new(),
        }
    }

    /// Runs until the connection breaks or `load/end` arrives.
    fn run(&mut self, mut client: Client) {
        while let Some(reply) = client.read() {
            match reply {
                Reply::Message(message) if message.topic == "load/end" => return,
                Reply::Message(message) => {
                    let id = message.packet_id;
                    let kind = [AckKind::PubAck, AckKind::PubRec][usize::from(message.qos) - 1];
                    if kind == AckKind::PubAck || self.unreleased.insert(id) {
                        self.handed.push(message);
                    }
                    client.send_ack(kind, id);
                }
                Reply::Ack(AckKind::PubRel, id, _) => {
                    self.unreleased.remove(&id);
                    client.send_ack(AckKind::PubComp, id);
                }
                other => panic!("{other:?}"),
            }
        }
    }

    /// Every message came, first copies in order, and none twice at QoS 2.
    fn check(&self, publisher: &Publisher) {
        let context = (&self.client_id, publisher.topic);
        let mut next = 0;
        for message in self.handed.iter().filter(|it| it.topic == publisher.topic) {
            let number = number_in(message);
            assert!(
                number <= next,
                "{context:?}: {next} is missing before {number}"
            );
            assert!(
                number == next || publisher.level == 1,
                "{context:?}: {number} came twice"
            );
            next = next.max(number + 1);
        }
        assert_eq!(next, publisher.acknowledged, "{context:?}");
    }
}

/// Kills the broker `ROUNDS` times under publishers and readers of `filters`. Then checks those
/// readers, one that was away all the time, and new ones of `late_filters`.
fn survive_crashes(config: &str, payload_len: usize, filters: &[&str], late_filters: &[&str]) {
    let mut random = fastrand::Rng::with_seed(SEED);
    let mut broker = Broker::with_config(config);
    let mut publishers = [("load/a", 1), ("load/b", 1), ("load/c", 2)]
        .map(|(topic, level)| Publisher::new(topic, level, payload_len));
    let mut readers: Vec<_> = filters.iter().map(|it| Reader::new(&broker, it)).collect();
    let absent = Reader::new(&broker, "load/+");

    for _ in 0..ROUNDS {
        let address = broker.address("mqtt");
        let (progress, acknowledgements) = mpsc::channel();
        let count = publishers.len();
        thread::scope(|scope| {
            for reader in &mut readers {
                let client = resume(&broker, &reader.client_id);
                scope.spawn(|| reader.run(client));
            }
            for publisher in &mut publishers {
                // A bound on the load, should this thread be slow to kill the broker.
                let (limit, progress) = (publisher.sent + 1_000, &progress);
                scope.spawn(move || publisher.run(address, limit, progress));
            }
            let next = || acknowledgements.recv_timeout(PATIENCE).unwrap();
            let mut under_way = BTreeSet::new();
            while under_way.len() < count {
                under_way.insert(next());
            }
            for _ in 0..random.usize(..500) {
                next();
            }
            broker.kill();
        });
        broker.restart();
    }

    let (progress, _unheard) = mpsc::channel();
    for publisher in &mut publishers {
        publisher.run(broker.address("mqtt"), publisher.sent, &progress);
    }
    broker.client("closer").publish("load/end", "", 1);
    readers.push(absent);
    readers.extend(late_filters.iter().map(|it| Reader::new(&broker, it)));
    let mut named_by_offset = BTreeMap::new();
    for reader in &mut readers {
        reader.run(resume(&broker, &reader.client_id));
        for publisher in &publishers {
            reader.check(publisher);
        }
        for message in reader.handed.iter().filter(|it| !it.properties.is_empty()) {
            let name = (message.topic.clone(), number_in(message));
            let earlier = named_by_offset.insert(message.offset(), name.clone());
            assert!(
                earlier.is_none_or(|earlier| earlier == name),
                "an offset was reused"
            );
        }
    }
}

#[test]
fn every_acknowledged_message_survives_in_order() {
    let filters = [
        "load/#",
        "$replay/earliest/load/#",
        "$share/g/$replay/earliest/load/#",
    ];
    survive_crashes("", 20, &filters, &["$replay/earliest/load/+"]);
}

/// Small segments and no history, so checkpoints and compaction are often under way.
#[test]
fn every_owed_message_survives_checkpoints_and_compaction() {
    let config = "[history]\ntopics = []\nmax_size = \"8MiB\"";
    survive_crashes(config, 3_000, &["load/#", "$share/g/load/#"], &[]);
}

#[test]
fn an_offset_seen_before_a_crash_is_never_reused() {
    let mut broker = Broker::start();
    let mut highest = 0;
    for _ in 0..5 {
        let mut client = subscriber(&broker, "c", "$replay/latest/t", 0);
        client.publish_all("t", numbers(0..50), 0);
        let received = client.expect(numbers(0..50));
        broker.restart();
        assert!(received[0].offset() > highest);
        highest = received[49].offset();
    }
}
