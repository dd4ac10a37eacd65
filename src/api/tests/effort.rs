//! Tests that the store counts the work of small requests, so that their senders yield.

use serde_json::json;

use super::Rig;

fn effort_of<T>(rig: &mut Rig, work: impl FnOnce(&mut Rig) -> T) -> usize {
    let before = rig.store.effort();
    work(rig);
    rig.store.effort() - before
}

#[test]
fn a_wait_counts_the_keys_that_it_looks_at_and_looks_at_few_if_it_is_recent() {
    let mut rig = Rig::new();
    for key in 0..100 {
        rig.set(&format!("a/{key}"), json!(0));
    }
    rig.set("b", json!(0));
    rig.restart(0);
    rig.set("b", json!(1));
    let [old, recent] = [100, 101].map(|revision| {
        let wait = json!({"prefix": "a/", "waitRevision": revision});
        effort_of(&mut rig, |rig| assert!(!rig.is_ready("kv/list", wait)))
    });
    assert!(recent > 0 && old == 100 * recent, "{old} and {recent}");
}

#[test]
fn services_and_rooms_count_what_they_go_through() {
    let mut rig = Rig::new();
    for name in 0..100 {
        rig.ok("service/register", json!({"service": name}));
        rig.ok(
            "service/register",
            json!({"service": "s", "instance": name}),
        );
    }
    let big = json!({"id": "big", "serial": 1});
    let create = json!({"id": "big", "serial": 1, "server": 1, "meta": "x".repeat(3000)});
    rig.ok("room/create", create);
    rig.ok("room/activate", big.clone());
    for (op, request) in [
        ("service/list", json!({"limit": 1})),
        ("room/create", json!({"id": 1, "serial": 1, "service": "s"})),
        ("room/get", json!({"id": "big"})),
        ("room/activate", big),
        ("room/delete", json!({"id": "big", "serial": 2})),
    ] {
        let effort = effort_of(&mut rig, |rig| rig.ask(op, request));
        assert!(effort > 3000, "{op}");
    }
    let wait = json!({"id": "big", "waitActive": true});
    assert!(effort_of(&mut rig, |rig| rig.is_ready("room/get", wait)) > 3000);
}
