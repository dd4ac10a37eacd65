//! The queue of what a bridge has fetched: its memory, and that each message leaves it once.

use serde_json::json;

use super::courier::Courier;
use super::driver::Driver;
use super::{bridge_with, broker_with, history, publish};
use crate::bridge::receiver::Receiver;
use crate::bridge::{PeerMemory, Verdict};
use crate::broker::tests::client::{message, retained};
use crate::broker::tests::rig::Rig;
use crate::broker::tests::stream::{cluster, settle_all};
use crate::config::BridgeConfig;
use crate::runtime::Attempt;

const MAX_BUFFERED: usize = 1 << 20;
const PAYLOAD_BYTES: usize = 4000;

fn both_ways(name: &str) -> BridgeConfig {
    let [up, down] = ["up", "down"].map(|it| json!([{"filter": format!("{name}/{it}")}]));
    bridge_with(json!({"name": name, "out": up, "in": down}))
}

/// An edge with three bridges to one hub.
struct SmallEdge {
    nodes: Vec<Rig>,
    hub: [Rig; 1],
    couriers: [Courier; 3],
    most_used: usize,
}

impl SmallEdge {
    fn new(mut nodes: Vec<Rig>) -> Self {
        let bridges = ["a", "b", "c"].map(both_ways);
        for rig in &mut nodes {
            rig.starts += 1000;
            rig.config.bridges = bridges.to_vec();
            rig.config.limits.max_buffered = Some(MAX_BUFFERED as u64);
            rig.config.limits.max_retained = 1;
            rig.start().unwrap();
        }
        Self {
            nodes,
            hub: [Rig::new()],
            couriers: bridges.each_ref().map(Courier::new),
            most_used: 0,
        }
    }

    /// The first node runs the bridges.
    fn run(&mut self, ms: u64) {
        for _ in 0..ms / 250 {
            let mut is_busy = true;
            while std::mem::take(&mut is_busy) {
                settle_all(&mut self.nodes);
                self.hub[0].settle();
                for courier in &mut self.couriers {
                    while courier.step(0, &mut self.nodes[0], &mut self.hub) {
                        self.most_used = self.most_used.max(self.nodes[0].core().memory().used());
                        is_busy = true;
                    }
                }
            }
            (self.nodes.iter_mut().chain(&mut self.hub)).for_each(|it| it.skip(250));
        }
    }
}

#[test]
fn bridges_that_cannot_store_keep_the_limit_go_on_sending_and_lose_nothing() {
    let payloads = Vec::from_iter((0..60).map(|it| format!("{it:PAYLOAD_BYTES$}")));
    for nodes in [vec![Rig::stopped(0)], cluster(2, 0)] {
        let mut edge = SmallEdge::new(nodes);
        edge.run(1000);
        edge.nodes[0].publish(retained("taken", "x", 1));
        // The first two bridges start with a retained message, for which the edge has no room.
        for topic in ["a/down", "b/down"] {
            edge.hub[0].publish(retained(topic, "first", 1));
        }
        for topic in ["a/down", "b/down", "c/down"] {
            edge.hub[0].publish_all(payloads.iter().map(|it| message(topic, it, 1)));
            edge.run(500);
        }
        assert!(history(&mut edge.nodes[0], "c/down") == payloads);
        let held = edge.nodes[0].core().memory().used();
        assert!(held > MAX_BUFFERED / 16, "{held}");

        for payload in ["1", "2"] {
            publish(&mut edge.nodes[0], "a/up", &[payload]);
            edge.run(500);
        }
        assert_eq!(super::listed(&mut edge.nodes[0])["pending"], 0);
        assert_eq!(history(&mut edge.hub[0], "a/up"), ["1", "2"]);

        let mut taken = "taken";
        for topic in ["a/down", "b/down"] {
            edge.hub[0].publish(message(topic, "last", 1));
        }
        for _ in 0..2 {
            edge.nodes[0].publish(retained(taken, "", 1));
            edge.run(2000);
            taken = match edge.nodes[0].look("a/down").is_empty() {
                true => "b/down",
                false => "a/down",
            };
        }
        for topic in ["a/down", "b/down"] {
            let mut stored = history(&mut edge.nodes[0], topic);
            stored.retain(|it| !it.is_empty());
            assert!(stored == history(&mut edge.hub[0], topic), "{topic}");
        }
        let most = MAX_BUFFERED / 8 + 4 * PAYLOAD_BYTES;
        assert!(edge.most_used <= most, "{}", edge.most_used);
    }
}

#[test]
fn a_dead_letter_on_the_way_out_does_not_have_fetched_messages_stored_again() {
    let config = both_ways("b");
    let (mut rig, mut driver) = (broker_with(&config), Driver::<()>::new(&config));
    publish(&mut rig, "b/up", &["poison"]);
    rig.advance(300);
    let running = driver.on(0, &mut rig).unwrap();
    let (sender, mut receiver) = (
        &mut running.sender,
        Receiver::new(running.run, rig.core().memory()),
    );
    sender.connected(rig.core(), PeerMemory::Nothing);
    let is_sent = (0..10).any(|_| {
        rig.settle();
        matches!(sender.poll(rig.core(), 1), Attempt::Done(_))
    });
    assert!(is_sent);
    sender.settle(1, Verdict::Refused("it is poison".into()));

    receiver.push(config.inward(), &message("b/down", "once", 1));
    receiver.poll(rig.core());
    for _ in 0..10 {
        sender.poll(rig.core(), 1);
        rig.advance(100);
        receiver.poll(rig.core());
    }
    assert_eq!(history(&mut rig, "$dead/#"), ["poison"]);
    assert_eq!(history(&mut rig, "b/down"), ["once"]);
    assert_eq!(receiver.stored.count, 1);
}
