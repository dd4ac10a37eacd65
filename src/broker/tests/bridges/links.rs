//! Caddis to Caddis: both directions of a link, and what its receiver does not let a client do.

use std::sync::Arc;

use serde_json::json;

use super::courier::Courier;
use super::{bridge_with, broker_with, history, listed, publish, reload};
use crate::auth::{Identity, Policy};
use crate::broker::tests::client::{Got, clean, durable, message, retained};
use crate::broker::tests::rig::{Link, Rig};
use crate::config::BridgeConfig;
use crate::mqtt::bridge::{Bookmark, BridgePosition, Fingerprint, OPEN_TOPIC, Sequence, VIA};
use crate::mqtt::properties::put_user_property;
use crate::mqtt::{Publish, Reason};

/// Brokers in which each has a bridge to another.
struct Network {
    rigs: Vec<Rig>,
    couriers: Vec<(usize, usize, Courier)>,
}

fn both_ways() -> BridgeConfig {
    bridge_with(json!({
        "out": [{"filter": "up/#", "remote_prefix": "site/"}],
        "in": [{"filter": "down/#", "remote_prefix": "site/"}],
    }))
}

impl Network {
    fn new(size: usize, bridges: &[(usize, usize)], config: &BridgeConfig) -> Self {
        let rigs = (0..size).map(|index| {
            let mut rig = broker_with(config);
            (rig.config.bridges).retain(|_| bridges.iter().any(|it| it.0 == index));
            rig.starts = 1000 * index as u64;
            rig.crash_for(0);
            rig
        });
        let couriers = bridges
            .iter()
            .map(|&(from, to)| (from, to, Courier::new(config)));
        Self {
            rigs: rigs.collect(),
            couriers: couriers.collect(),
        }
    }

    /// An edge, and then a cloud.
    fn pair() -> Self {
        let mut network = Self::new(2, &[(0, 1)], &both_ways());
        network.advance(100);
        network
    }

    fn advance(&mut self, ms: u64) {
        for _ in 0..ms / 50 {
            for round in 0.. {
                assert!(round < 10_000, "the bridges never come to rest");
                let mut is_busy = false;
                for (from, to, courier) in &mut self.couriers {
                    let [from, to] = self.rigs.get_disjoint_mut([*from, *to]).unwrap();
                    is_busy |= courier.step(0, from, std::slice::from_mut(to));
                }
                if !self
                    .rigs
                    .iter_mut()
                    .fold(is_busy, |is_busy, it| it.settle() | is_busy)
                {
                    break;
                }
            }
            self.rigs.iter_mut().for_each(|it| it.skip(50));
        }
    }

    fn restore(&mut self, index: usize, backup: &Rig) {
        let rig = &mut self.rigs[index];
        rig.kill();
        rig.restore_from(backup, 1);
        rig.start().unwrap();
    }
}

fn backup_of(rig: &mut Rig) -> Rig {
    rig.flush();
    let mut backup = Rig::stopped(2);
    backup.restore_from(rig, 2);
    backup
}

#[test]
fn both_directions_carry_retained_messages_once_and_qos_0_through_an_outage() {
    let mut network = Network::new(2, &[(0, 1)], &both_ways());
    network.rigs[1].publish(retained("site/down/config", "config", 1));
    network.advance(100);
    for rig in &mut network.rigs {
        rig.crash_for(0);
    }
    network.rigs[0].publish(retained("up/1", "reading", 0));
    network.rigs[1].publish(message("site/down/1", "command", 0));
    network.rigs[0].advance(3000);
    network.advance(500);
    let [edge, cloud] = &mut network.rigs[..] else {
        unreachable!()
    };
    assert_eq!(history(edge, "down/#"), ["config", "command"]);
    assert_eq!(edge.look("down/#")[0].payload, "config");
    assert_eq!(cloud.look("site/up/#")[0].payload, "reading");
    let sent = edge.request("history/read", json!({"filter": "up/#"}))["messages"].take();
    let taken = cloud.request("history/read", json!({"filter": "site/up/#"}))["messages"].take();
    assert_eq!(
        (&taken[0]["originTime"], &taken[1]),
        (&sent[0]["time"], &json!(null))
    );
    let listed = listed(edge);
    assert_eq!([&listed["sent"], &listed["received"]], [1, 2]);
}

#[test]
fn an_added_rule_fetches_its_retained_messages_and_nothing_else_again() {
    let rules = |filters: &[&str]| {
        bridge_with(json!({"in": Vec::from_iter(filters.iter().map(|it| json!({"filter": it})))}))
    };
    let mut network = Network::new(2, &[(0, 1)], &rules(&["t/old"]));
    network.rigs[1].publish_all(["t/old", "t/new"].map(|it| retained(it, it, 1)));
    network.advance(100);
    // The edge stores this one, and the hub does not hear of that.
    publish(&mut network.rigs[1], "t/old", &["live"]);
    let [edge, hub] = &mut network.rigs[..] else {
        unreachable!()
    };
    while history(edge, "t/#").len() < 2 {
        network.couriers[0]
            .2
            .step(0, edge, std::slice::from_mut(hub));
    }
    hub.crash_for(0);
    for filters in [&["t/+", "t/old"][..], &["t/+"]] {
        reload(&mut network.rigs[0], &[rules(filters)]);
        network.rigs[0].crash_for(0);
        network.couriers[0].2 = Courier::new(&rules(filters));
        network.advance(100);
        assert_eq!(
            history(&mut network.rigs[0], "t/#"),
            ["t/old", "live", "t/new"]
        );
    }
}

#[test]
fn a_message_goes_round_a_triangle_once_and_does_not_echo() {
    let everything = json!([{"filter": "t"}]);
    let ring = bridge_with(json!({"out": everything}));
    let mirror = bridge_with(json!({"out": everything, "in": everything}));
    for (config, bridges) in [
        (&ring, &[(0, 1), (1, 2), (2, 0)][..]),
        (&ring, &[(0, 1), (1, 0), (2, 0)]),
        (&mirror, &[(0, 1), (2, 1)]),
    ] {
        let mut network = Network::new(3, bridges, config);
        network.advance(100);
        publish(&mut network.rigs[2], "t", &["x"]);
        network.advance(500);
        for rig in &mut network.rigs {
            assert_eq!(history(rig, "t"), ["x"], "{bridges:?}");
        }
    }
}

#[test]
fn a_client_that_copies_the_list_of_brokers_is_still_forwarded() {
    let mut network = Network::pair();
    let cloud = network.rigs[1].core().state.broker_id().unwrap();
    let mut properties = Vec::new();
    put_user_property(&mut properties, VIA, &cloud.to_string());
    network.rigs[0].publish(Publish {
        properties: properties.into(),
        ..message("up/1", "reply", 1)
    });
    network.advance(100);
    assert_eq!(history(&mut network.rigs[1], "#"), ["reply"]);
}

#[test]
fn a_restore_of_either_end_loses_and_repeats_nothing_in_either_direction() {
    for restored in [0, 1] {
        let mut network = Network::pair();
        let send = |network: &mut Network, payload| {
            publish(&mut network.rigs[0], "up/1", &[payload]);
            publish(&mut network.rigs[1], "site/down/1", &[payload]);
        };
        send(&mut network, "1");
        network.advance(100);
        send(&mut network, "2");
        let backup = backup_of(&mut network.rigs[restored]);
        network.advance(100);
        send(&mut network, "3");
        network.advance(100);
        network.restore(restored, &backup);
        send(&mut network, "4");
        network.advance(1000);
        assert_eq!(
            history(&mut network.rigs[0], "down/#"),
            ["1", "2", "3", "4"],
            "{restored}"
        );
        assert_eq!(
            history(&mut network.rigs[1], "site/up/#"),
            ["1", "2", "3", "4"],
            "{restored}"
        );
    }
}

#[test]
fn the_receivers_acl_and_limits_apply_and_cost_only_the_messages_that_break_them() {
    let mut network = Network::new(2, &[(0, 1)], &both_ways());
    let acl = "user edge\ntopic write site/up/ok/#\ntopic read site/down/ok\nuser admin\ntopic #";
    let cloud = &mut network.rigs[1];
    cloud.policy = Arc::new(Policy::with_acl(acl, &["admin"]));
    cloud.config.limits.max_payload_size = Some(100);
    cloud.identity = Identity::Certificate("edge".into());
    cloud.crash_for(0);
    let large = "x".repeat(101);
    let sent = [
        ("up/ok/1", "1"),
        ("up/no", "no"),
        ("up/ok/1", &large),
        ("up/ok/1", "2"),
        ("up/ok/2", "3"),
    ];
    network.rigs[0].publish_all(sent.map(|(topic, payload)| message(topic, payload, 1)));
    network.advance(3000);
    network.rigs[1].identity = Identity::Certificate("admin".into());
    network.rigs[1].publish_all(["site/down/no", "site/down/ok"].map(|it| message(it, it, 1)));
    assert_eq!(network.rigs[1].core().gauges().backlog, 1);
    network.advance(100);
    assert_eq!(history(&mut network.rigs[1], "site/up/#"), ["1", "2", "3"]);
    assert_eq!(history(&mut network.rigs[0], "$dead/#"), ["no", &large]);
    assert_eq!(history(&mut network.rigs[0], "down/#"), ["site/down/ok"]);
}

#[test]
fn a_full_edge_goes_on_sending_and_takes_the_rest_when_there_is_room() {
    let mut network = Network::pair();
    network.rigs[0].config.limits.max_retained = 1;
    network.rigs[0].crash_for(0);
    network.rigs[0].publish(retained("taken", "x", 1));
    network.rigs[1].publish_all([
        retained("site/down/1", "1", 1),
        message("site/down/2", "2", 1),
    ]);
    network.advance(500);
    publish(&mut network.rigs[0], "up/1", &["up"]);
    network.advance(100);
    assert_eq!(history(&mut network.rigs[1], "site/up/#"), ["up"]);
    assert_eq!(history(&mut network.rigs[0], "down/#"), [""; 0]);
    network.rigs[0].publish(retained("taken", "", 1));
    network.advance(500);
    assert_eq!(history(&mut network.rigs[0], "down/#"), ["1", "2"]);
}

#[test]
fn a_message_that_is_too_large_for_the_edge_is_a_dead_letter_there() {
    let mut network = Network::pair();
    network.rigs[0].config.limits.max_packet_size = 2000;
    network.rigs[0].crash_for(0);
    network.rigs[1].publish(retained("site/down/1", &"x".repeat(2000), 1));
    publish(&mut network.rigs[1], "site/down/1", &["next"]);
    network.advance(100);
    assert_eq!(history(&mut network.rigs[0], "down/#"), ["next"]);
    assert_eq!(history(&mut network.rigs[0], "$dead/bridge/b/down/1"), [""]);
}

pub fn open(rig: &mut Rig, client_id: &str, token: &str) -> Link {
    let link = rig.connect(&durable(client_id));
    let open =
        json!({"version": 1, "broker": "1", "bridge": "b", "token": token, "filters": ["f"]});
    rig.put_publish(link, message(OPEN_TOPIC, &open.to_string(), 1));
    assert!(matches!(
        rig.packets(link)[..],
        [Got::Message(_), Got::Ack(_, _, Reason::SUCCESS)]
    ));
    link
}

pub fn relay(rig: &mut Rig, link: Link, topic: &str, index: u64) -> Reason {
    let mut properties = Vec::new();
    Sequence::At {
        bookmark: Bookmark {
            position: BridgePosition { epoch: 1, index },
            fingerprint: Fingerprint(index),
        },
        after: None,
    }
    .put(&mut properties);
    let publish = Publish {
        properties: properties.into(),
        ..message(topic, "x", 1)
    };
    rig.put_publish(link, publish);
    match rig.packets(link)[..] {
        [Got::Ack(_, _, reason)] => reason,
        ref other => panic!("{other:?}"),
    }
}

#[test]
fn no_other_client_moves_a_senders_position_and_positions_are_bounded() {
    let mut rig = Rig::new();
    let edge = open(&mut rig, "edge", "secret");
    let (ordinary, guesser) = (
        rig.connect(&clean("ordinary")),
        open(&mut rig, "guesser", "guess"),
    );
    for link in [ordinary, ordinary, guesser, guesser] {
        assert_eq!(relay(&mut rig, link, "other", 1000), Reason::SUCCESS);
    }
    assert_eq!(history(&mut rig, "other").len(), 3);
    assert_eq!(relay(&mut rig, edge, "t", 5), Reason::SUCCESS);
    assert_eq!(
        relay(&mut rig, edge, "$request/kv/get", 6),
        Reason::TOPIC_NAME_INVALID
    );
    assert_eq!(relay(&mut rig, edge, "$kv/a", 6), Reason::NOT_AUTHORIZED);

    (0..300).for_each(|n| _ = open(&mut rig, "guesser", &n.to_string()));
    rig.request("session/delete", json!({"clientId": "guesser"}));
    rig.checkpoint();
    rig.crash_for(0);
    let state = &rig.core().state;
    assert_eq!(
        (state.count_bridge_sources(), state.consumers().len()),
        (257, 1)
    );
    let edge = open(&mut rig, "edge", "secret");
    assert_eq!(relay(&mut rig, edge, "t", 5), Reason::SUCCESS);
    assert_eq!(history(&mut rig, "t").len(), 1);
}

#[test]
fn a_bad_opening_ends_the_connection() {
    let mut rig = Rig::new();
    let open = |version, filter| {
        json!({"version": version, "broker": "1", "bridge": "b", "token": "", "filters": [filter]})
            .to_string()
    };
    for payload in ["{}".into(), open(2, "a"), open(1, "a/#/b")] {
        let link = rig.connect(&durable("edge"));
        rig.put_publish(link, message(OPEN_TOPIC, &payload, 1));
        assert_eq!(
            rig.packets(link),
            [Got::Disconnect(Reason::PROTOCOL_ERROR)],
            "{payload}"
        );
    }
}
