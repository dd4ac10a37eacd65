//! A seeded simulation of an edge and a cloud, each a lone broker or a cluster, with one link between.
//!
//! Links are cut or left half open, nodes lose power or touch, and checkpoints run meanwhile. In the end
//! each side must have exactly what the other has stored for it, once and in order.

use fastrand::Rng;
use serde_json::json;

use super::bridge_with;
use super::courier::Courier;
use crate::broker::tests::client::{clean, message};
use crate::broker::tests::for_each_seed;
use crate::broker::tests::rig::{Link, Rig};
use crate::broker::tests::stream::{cluster, settle_all};

const STEPS: usize = 5000;
/// The receiver refuses a payload that is longer than this, which makes a dead letter.
const MAX_PAYLOAD: usize = 20;

pub struct Sites {
    rng: Rng,
    /// The edge's nodes, and the cloud's.
    pub rigs: [Vec<Rig>; 2],
    courier: Courier,
    publishers: [Option<(usize, Link)>; 2],
    published: usize,
}

impl Sites {
    /// The seed's bits 2 and 4 make clusters of the edge and of the cloud.
    pub fn new(seed: u64) -> Self {
        let bridge = bridge_with(json!({"out": [{"filter": "0/#"}], "in": [{"filter": "1/#"}]}));
        let mut rigs = [2, 4].map(|bit| match seed & bit {
            0 => vec![Rig::stopped(seed)],
            _ => cluster(2, seed),
        });
        for (site, nodes) in rigs.iter_mut().enumerate() {
            for rig in nodes {
                rig.starts += 1_000_000 * site as u64;
                match site {
                    0 => rig.config.bridges = vec![bridge.clone()],
                    _ => rig.config.limits.max_payload_size = Some(MAX_PAYLOAD as u64),
                }
                rig.start().unwrap();
            }
        }
        Self {
            rng: Rng::with_seed(seed),
            rigs,
            courier: Courier::new(&bridge),
            publishers: [None; 2],
            published: 0,
        }
    }

    fn step(&mut self) {
        let (site, rng) = (self.rng.usize(..2), &mut self.rng);
        let (node, edge_node) = (
            rng.usize(..self.rigs[site].len()),
            rng.usize(..self.rigs[0].len()),
        );
        let rig = &mut self.rigs[site][node];
        match rng.u32(..1000) {
            0..250 => {
                let [edge, cloud] = &mut self.rigs;
                self.courier.step(edge_node, &mut edge[edge_node], cloud);
            }
            250..254 => {
                let [edge, cloud] = &mut self.rigs;
                (self.courier).cut(edge_node, &mut edge[edge_node], cloud, rng.bool());
            }
            254..256 => rig.disk.crash_after(rng.u64(..10)),
            256 => rig
                .seat
                .iter_mut()
                .for_each(|it| it.is_cut_off = !it.is_cut_off),
            257..300 => {
                let ms = if rng.u8(..100) == 0 {
                    10_000
                } else {
                    rng.u64(..150)
                };
                self.rigs.iter_mut().flatten().for_each(|it| it.skip(ms));
            }
            300..305 => rig.begin_checkpoint(),
            305..320 => _ = rig.step_keeper(),
            320..325 => rig.take_census(),
            325..350 => _ = rig.step_reader(),
            350..400 => _ = rig.step_timers(),
            400..440 => self.publish(site, node),
            440..580 => _ = rig.step_connection(|count| rng.usize(..count)),
            580..750 => _ = rig.step_writer(),
            _ => rig.step_engine_at_random(rng),
        }
        let rig = &mut self.rigs[site][node];
        if rig.disk.has_crashed() {
            rig.cut_power();
            rig.start().unwrap();
        }
    }

    fn publish(&mut self, site: usize, node: usize) {
        let rigs = &mut self.rigs[site];
        self.publishers[site].take_if(|(node, link)| rigs[*node].socket(*link).is_shut_by_broker);
        let (node, link) = *self.publishers[site].get_or_insert_with(|| {
            let identity = rigs[node].identity.clone();
            (node, rigs[node].dial(&clean("device"), identity))
        });
        self.published += 1;
        let is_poison = site == 0 && self.rng.u8(..20) == 0;
        let width = if is_poison { MAX_PAYLOAD + 1 } else { 1 };
        let payload = format!("{:0>width$}", self.published);
        let topic = format!("{site}/{}", self.rng.u8(..3));
        rigs[node].put_publish(link, message(&topic, &payload, self.rng.u8(..2)));
    }

    /// Lets everything finish, with no more faults.
    fn drain(&mut self, seconds: u64) {
        for rig in self.rigs.iter_mut().flatten() {
            rig.cut_power();
            rig.seat.iter_mut().for_each(|it| it.is_cut_off = false);
            rig.start().unwrap();
        }
        self.run(seconds);
    }

    pub fn run(&mut self, seconds: u64) {
        for _ in 0..seconds * 2 {
            loop {
                self.rigs.iter_mut().for_each(|it| settle_all(it));
                let [edge, cloud] = &mut self.rigs;
                let nodes = edge.iter_mut().enumerate();
                if !nodes.fold(false, |any, (node, rig)| {
                    self.courier.step(node, rig, cloud) | any
                }) {
                    break;
                }
            }
            self.rigs.iter_mut().flatten().for_each(|it| it.skip(500));
        }
    }

    pub fn stored(&self, site: usize, prefix: &str) -> Vec<&[u8]> {
        let logged = self.rigs[site][0].history.values();
        (logged
            .filter(|it| it.topic.starts_with(prefix))
            .map(|it| &*it.payload))
        .collect()
    }
}

#[test]
fn each_message_crosses_a_link_exactly_once_through_every_fault() {
    let mut totals = [0; 3];
    for_each_seed(8, |seed| {
        let mut sites = Sites::new(seed);
        // The cloud owes the edge nothing from before their first link.
        sites.drain(3);
        (0..STEPS).for_each(|_| sites.step());
        sites.drain(30);
        let (sound, poison): (Vec<_>, Vec<_>) =
            (sites.stored(0, "0/").into_iter()).partition(|it| it.len() <= MAX_PAYLOAD);
        assert_eq!(sites.stored(1, "0/"), sound);
        assert_eq!(sites.stored(0, "$dead/"), poison);
        assert_eq!(sites.stored(0, "1/"), sites.stored(1, "1/"));
        let counts = [sound.len(), poison.len(), sites.stored(0, "1/").len()];
        (totals.iter_mut().zip(counts)).for_each(|(total, count)| *total += count);
        for rig in sites.rigs.iter_mut().flatten() {
            assert_eq!(rig.core().gauges().backlog, 0);
        }
    });
    println!("up, dead and down: {totals:?}");
    assert!(!totals.contains(&0) || std::env::var_os("SEEDS").is_some());
}
