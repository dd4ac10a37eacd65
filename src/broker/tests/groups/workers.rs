//! Workers of an ordered group that crash, while the broker loses power or a cluster loses nodes.
//!
//! A device's messages must be handled in order, the first time and the last. All that were
//! acknowledged must be handled or be dead letters, and only those that deserve it may be.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;

use super::super::client::durable;
use super::super::for_each_seed;
use super::super::stream::{advance_all, settle_all};
use super::*;

const WORKERS: [&str; 3] = ["w0", "w1", "w2"];
const DEVICES: usize = 4;

/// What a worker does with a message.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Handled,
    Refused,
    Crashes,
}

struct Workshop {
    rigs: Vec<Rig>,
    rng: Rng,
    /// Whether workers crash at any time. Otherwise only poison makes them, and deliveries are limited.
    is_flaky: bool,
    workers: [Option<(usize, Link)>; WORKERS.len()],
    publisher: Option<(usize, Link)>,
    /// Each message's device and fate. Its payload is its index here.
    published: Vec<(usize, Fate)>,
    by_packet_id: BTreeMap<u16, usize>,
    acknowledged: BTreeSet<usize>,
    handled: Vec<usize>,
}

impl Workshop {
    fn is_open(&mut self, place: Option<(usize, Link)>) -> Option<(usize, Link)> {
        place.filter(|&(node, link)| !self.rigs[node].socket(link).is_shut_by_broker)
    }

    fn dial(&mut self, connect: &Connect<'_>) -> (usize, Link) {
        let node = self.rng.usize(..self.rigs.len());
        (node, self.rigs[node].dial(connect, Identity::Open))
    }

    fn step_publisher(&mut self) {
        let Some((node, link)) = self.is_open(self.publisher) else {
            self.by_packet_id.clear();
            return self.publisher = Some(self.dial(&clean("devices")));
        };
        let device = self.rng.usize(..DEVICES);
        let fate = match self.rng.u8(..40) {
            0 => Fate::Refused,
            1 if !self.is_flaky => Fate::Crashes,
            _ => Fate::Handled,
        };
        let topic = format!("t/{device}/{}", self.rng.choice(["a", "b", "raw"]).unwrap());
        let payload = format!("{:100}", self.published.len());
        let packet_id = self.rigs[node].put_publish(link, message(&topic, &payload, 1));
        self.by_packet_id.insert(packet_id, self.published.len());
        self.published.push((device, fate));
        while let Some(packet) = self.rigs[node].take(link) {
            if let Got::Ack(_, packet_id, Reason::SUCCESS) = packet {
                self.acknowledged.insert(self.by_packet_id[&packet_id]);
            }
        }
    }

    /// Returns false if it had nothing to do.
    fn step_worker(&mut self, index: usize, may_crash: bool) -> bool {
        let Some((node, link)) = self.is_open(self.workers[index]) else {
            let session = self.rng.choice([clean, durable]).unwrap()(WORKERS[index]);
            let receive_maximum = self.rng.choice([1, 3, 20]).unwrap();
            let (node, link) = self.dial(&Connect {
                receive_maximum,
                ..session
            });
            self.rigs[node].put(link, &Packet::Subscribe(subscription(SHARED, 1)));
            self.workers[index] = Some((node, link));
            return true;
        };
        let rig = &mut self.rigs[node];
        let message = match rig.take(link) {
            Some(Got::Message(message)) => message,
            other => return other.is_some(),
        };
        let number: usize = message.payload.trim().parse().unwrap();
        let fate = self.published[number].1;
        self.handled
            .extend((fate == Fate::Handled).then_some(number));
        if fate == Fate::Crashes || may_crash && self.rng.u8(..15) == 0 {
            rig.socket(link).is_shut_by_client = true;
            self.workers[index] = None;
        } else if fate == Fate::Refused {
            rig.refuse(link, &message);
        } else {
            rig.put_ack(link, AckKind::PubAck, message.packet_id);
        }
        true
    }

    fn step(&mut self) {
        let node = self.rng.usize(..self.rigs.len());
        let (rig, rng) = (&mut self.rigs[node], &mut self.rng);
        rig.step_engine_at_random(rng);
        match rng.u16(..1000) {
            0..60 => self.step_publisher(),
            60..300 => {
                // The first worker is slow, so that its keys have to wait.
                let index = rng.choice([0, 1, 1, 1, 1, 2, 2, 2, 2]).unwrap();
                self.step_worker(index, self.is_flaky);
            }
            300..600 => _ = rig.step_connection(|count| rng.usize(..count)),
            600..750 => _ = rig.step_writer(),
            750..900 => _ = rig.step_timers(),
            900..960 => _ = rig.step_reader(),
            960..975 => _ = rig.step_keeper(),
            975..980 => rig.take_census(),
            980..985 => rig.begin_checkpoint(),
            985..999 => {
                let ms = rng.u64(..300);
                self.rigs.iter_mut().for_each(|rig| rig.skip(ms));
            }
            _ => {
                rig.cut_power();
                advance_all(&mut self.rigs, self.rng.choice([0, 20_000]).unwrap());
                self.rigs[node].start().unwrap();
            }
        }
    }

    fn finish_work(&mut self) {
        for _ in 0..3 {
            advance_all(&mut self.rigs, 2000);
            while (0..WORKERS.len()).fold(false, |any, it| self.step_worker(it, false) | any) {
                settle_all(&mut self.rigs);
            }
        }
    }

    fn check(&mut self) {
        for device in 0..DEVICES {
            let all = (self.handled.iter()).filter(|&&it| self.published[it].0 == device);
            let mut seen = BTreeSet::new();
            let first = Vec::from_iter(all.clone().filter(|&it| seen.insert(it)));
            let last = Vec::from_iter(all.clone().rev().filter(|it| seen.remove(it)));
            assert!(
                first.is_sorted() && last.iter().rev().is_sorted(),
                "{:?}",
                Vec::from_iter(all)
            );
        }
        let letters = self.rigs[0].look("$replay/earliest/$dead/#");
        let dead = BTreeSet::from_iter(
            letters
                .iter()
                .map(|it| it.payload.trim().parse::<usize>().unwrap()),
        );
        assert_eq!(dead.len(), letters.len(), "a message dies once");
        assert!(dead.iter().all(|&it| self.published[it].1 != Fate::Handled));
        let done = BTreeSet::from_iter(dead.iter().chain(&self.handled).copied());
        assert_eq!(self.acknowledged.difference(&done).next(), None);
        assert!(self.acknowledged.len() > 20);
        assert_eq!(self.rigs[0].listed_groups()[0]["pending"], 0);
    }
}

fn run(mut rigs: Vec<Rig>, seed: u64) {
    for rig in &mut rigs {
        rig.config.history.max_size = 8 << 10;
        rig.config.history.exclude = vec!["t/+/raw".into()];
        rig.start().unwrap();
    }
    settle_all(&mut rigs);
    let is_flaky = seed % 4 < 2;
    rigs[0].set_group(json!({"orderBy": 2, "maxDeliveries": (!is_flaky).then_some(2)}));
    let mut workshop = Workshop {
        rigs,
        rng: Rng::with_seed(seed),
        is_flaky,
        workers: [None; WORKERS.len()],
        publisher: None,
        published: Vec::new(),
        by_packet_id: BTreeMap::new(),
        acknowledged: BTreeSet::new(),
        handled: Vec::new(),
    };
    (0..5000).for_each(|_| workshop.step());
    workshop.finish_work();
    workshop.check();
}

#[test]
fn workers_that_crash_keep_each_devices_order_through_power_cuts() {
    for_each_seed(16, |seed| run(vec![Rig::stopped(seed)], seed));
}

#[test]
fn workers_that_crash_keep_each_devices_order_in_a_cluster_that_loses_nodes() {
    for_each_seed(8, |seed| run(cluster(3, seed), seed));
}
