//! A node's folder becomes a lone broker's.

use serde_json::json;

use super::{started, with_will};
use crate::broker::tests::client::{clean, durable, message, retained};
use crate::broker::tests::rig::Rig;
use crate::broker::tests::stream::advance_all;
use crate::cluster::detach;

const HOUR_MS: u64 = 3_600_000;

/// A stopped node's folder, an hour after clients of both nodes left state in it.
fn abandoned_node(end: fn(&mut Rig)) -> Rig {
    let mut rigs = started::<2>();
    rigs[1].subscriber(&durable("reader"), "t", 1);
    rigs[1].subscriber(&clean("borrower"), "$share/g/t", 1);
    let owner = rigs[0].connect(&with_will("owner"));
    let lock = json!({"key": "lock", "value": 1, "ephemeral": true}).to_string();
    rigs[0].put_publish(owner, message("$request/kv/set", &lock, 0));
    let idle = rigs[0].subscriber(&durable("member"), "$share/g/t", 1);
    rigs[0].disconnect(idle);
    rigs[0].publish(retained("t", "owed", 1));
    rigs[0].request("kv/set", json!({"key": "ttl", "value": 1, "expire": 7200}));
    advance_all(&mut rigs, 1000);
    let [mut rig, _] = rigs;
    rig.flush();
    end(&mut rig);
    rig.seat = None;
    rig.wall += HOUR_MS;
    rig
}

fn expect_a_lone_broker_after_a_crash(rig: &mut Rig) {
    let newest = *rig.history.keys().last().unwrap();
    rig.wall += HOUR_MS / 2;
    rig.start().unwrap();
    assert_eq!(rig.core().binding(), None);
    assert!(rig.core().journal.next_offset() > newest + 1_000_000);
    assert!(!rig.core().state.clients().contains_key("borrower"));
    let watcher = rig.subscriber(&clean("watcher"), "wills", 0);
    for client_id in ["reader", "member"] {
        let link = rig.resume(&durable(client_id));
        assert_eq!(rig.payloads(link), ["owed"], "{client_id}");
    }
    let has_key = |rig: &mut Rig, key: &str| !rig.look(&format!("$kv/{key}")).is_empty();
    rig.advance(29_000);
    assert!(rig.packets(watcher).is_empty() && has_key(rig, "lock"));
    rig.advance(2_000);
    assert_eq!(rig.payloads(watcher), ["gone"]);
    assert!(!has_key(rig, "lock") && has_key(rig, "ttl"));
    rig.advance(HOUR_MS / 2);
    assert!(!has_key(rig, "ttl"));
}

#[test]
fn a_detached_folder_is_a_lone_brokers_after_a_crash_however_its_node_ended() {
    for end in [Rig::kill, Rig::stop] {
        let mut rig = abandoned_node(end);
        assert!(detach(rig.disk.disk(), rig.wall).unwrap().is_some());
        let files = rig.disk.files();
        assert_eq!(detach(rig.disk.disk(), rig.wall).unwrap(), None);
        assert!(rig.disk.files() == files);
        expect_a_lone_broker_after_a_crash(&mut rig);
    }
}

#[test]
fn detaching_can_be_repeated_after_a_power_cut_at_any_point() {
    for changes in 0.. {
        let mut rig = abandoned_node(Rig::kill);
        rig.disk.crash_after(changes);
        let outcome = detach(rig.disk.disk(), rig.wall);
        let was_cut = rig.disk.has_crashed();
        assert!(outcome.is_ok() || was_cut);
        rig.cut_power();
        let again = detach(rig.disk.disk(), rig.wall).unwrap();
        expect_a_lone_broker_after_a_crash(&mut rig);
        if !was_cut {
            assert!(again.is_none() && changes > 5);
            return;
        }
    }
}
