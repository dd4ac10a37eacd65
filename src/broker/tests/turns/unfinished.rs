//! Work that is stored between its turns, for the fixtures.

use super::*;
use crate::broker::state::rows;
use crate::log::{self, Recovered};

/// The store's tables of lapses, by the numbers that the format gives them.
const LAPSES: [u8; 2] = [38, 39];

/// Leaves an owner's keys, an instance's rooms and a review unfinished on the first node's disk.
pub fn leave_unfinished_work(rigs: &mut [Rig]) {
    let rig = &mut rigs[0];
    let (owner, server) = (rig.owner_of_keys(3), rig.caller("server"));
    let instance = json!({"service": "chat", "instance": "1"});
    rig.ask_in_sweep(server, "service/register", instance.clone());
    for n in 0..MANY {
        let room = json!({"id": n.to_string(), "serial": "s", "service": "chat"});
        rig.ask_in_sweep(server, "room/create", room);
    }
    settle_all(rigs);
    // Every node applies these entries here, so a reader of the fixture needs no short turns.
    with_turn_work(1, || {
        let rig = &mut rigs[0];
        rig.ask_in_sweep(server, "service/deregister", instance);
        rig.begin_losing(owner);
        for policy in [acl("pattern read other"), rig.policy.clone()] {
            rig.core().set_policy(policy);
            rig.settle_without_timers();
        }
        rig.core().delivery.sync_soon();
        for _ in 0..4 {
            rigs.iter_mut().for_each(Rig::settle_without_timers);
        }
    });
}

/// Checks that a stopped node has that work on its disk, and that it finishes it.
pub fn check_unfinished_work(mut rig: Rig) {
    let mut is_stored = [false; 3];
    let opened = log::open(rig.disk.disk(), rig.log_options(), rig.wall, |entry| {
        if let Recovered::Row { table, key, value } = entry {
            let is_review = table == rows::BROKER && key == rows::REVIEW;
            let index = LAPSES.iter().position(|&it| it == table);
            if let Some(index) = index.or(is_review.then_some(2)) {
                is_stored[index] = value.is_some();
            }
        }
        Ok(())
    });
    drop(opened.unwrap());
    assert_eq!(is_stored, [true; 3]);

    rig.kill();
    rig.start().unwrap();
    rig.advance(1000);
    assert!(!rig.is_sweeping());
    assert_eq!(rig.request("room/list", json!({}))["rooms"], json!([]));
    let keys = rig.request("kv/list", json!({"prefix": "e/"}));
    assert_eq!(keys["entries"], json!([]));
}
