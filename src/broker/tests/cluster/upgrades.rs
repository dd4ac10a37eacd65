//! Nodes of different versions and builds.

use std::time::Duration;

use serde_json::{Value, json};

use super::started;
use crate::broker::order::ReplicaError;
use crate::broker::state::Features;
use crate::broker::tests::client::{clean, message};
use crate::broker::tests::rig::Rig;
use crate::broker::tests::stream::{advance_all, settle_all};
use crate::store::script::{Sandbox, ScriptBudget};

const FUTURE: Features = Features(Features::OF_THIS_BUILD.0 | 1 << 40);

/// Restarts a node as another build. It has yet to send its join.
fn restart_as(rig: &mut Rig, version: &str, features: Features) {
    rig.kill();
    rig.start().unwrap();
    let core = rig.core();
    let (clock, node) = (core.now().clock, core.order.node());
    (node.build.version, node.build.features) = (version.into(), features);
    node.join(clock);
}

/// Gives a request's reply, whether or not it succeeds.
fn ask(rig: &mut Rig, op: &str, mut request: Value) -> Value {
    let link = rig.subscriber(&clean("asker"), "reply", 0);
    request["replyTo"] = "reply".into();
    let (topic, request) = (format!("$request/{op}"), request.to_string());
    rig.put_publish(link, message(&topic, &request, 0));
    rig.settle();
    while let Some(task) = rig.core().next_script() {
        let finished = task.run(&mut Sandbox::new(ScriptBudget {
            time: Duration::from_secs(60),
            ..ScriptBudget::default()
        }));
        rig.core().finish_script(finished);
    }
    let reply = serde_json::from_str(&rig.payloads(link).concat()).unwrap();
    rig.lose(link);
    reply
}

fn column(rig: &mut Rig, field: &str) -> Value {
    let status = ask(rig, "cluster/status", json!({}));
    let nodes = status["nodes"].as_array().unwrap().iter();
    nodes.map(|node| node[field].clone()).collect()
}

#[test]
fn the_status_shows_what_each_node_is_and_outlasts_a_restart() {
    let mut rigs = started::<3>();
    (
        rigs[2].config.apply_settings,
        rigs[2].config.limits.max_keys,
    ) = (false, 1);
    restart_as(&mut rigs[2], "9.9.9", FUTURE);
    settle_all(&mut rigs);
    rigs[0].checkpoint();
    rigs[0].crash_for(0);
    advance_all(&mut rigs, 6_000);
    let own = env!("CARGO_PKG_VERSION");
    for (field, expected) in [
        ("node", json!(["node-0", "node-1", "node-2"])),
        ("self", json!([true, false, false])),
        ("version", json!([own, own, "9.9.9"])),
        ("settingsAgree", json!([true, true, false])),
        ("stateAgrees", json!([true, true, true])),
    ] {
        assert_eq!(column(&mut rigs[0], field), expected, "{field}");
    }
}

#[test]
fn an_older_node_serves_beside_newer_ones_and_stops_once_they_have_gone_on_without_it() {
    let mut rigs = started::<3>();
    for newer in 0..2 {
        restart_as(&mut rigs[newer], "9.9.9", FUTURE);
        advance_all(&mut rigs, 3_000);
        rigs[2].publish(message("t", "x", 1));
        assert_eq!(rigs[0].core().state.features(), Features::OF_THIS_BUILD);
    }
    rigs[2].kill();
    advance_all(&mut rigs, 20_000);
    assert_eq!(rigs[0].core().state.features(), FUTURE);
    rigs[2].start().unwrap();
    let end = rigs[2].read_to_the_end();
    assert!(matches!(end, Err(ReplicaError::Outdated(_))), "{end:?}");
}

#[test]
fn only_the_last_older_node_stops_short_of_its_own_leave() {
    for upgraded in 1..3 {
        let mut rigs = started::<3>();
        for newer in 0..upgraded {
            restart_as(&mut rigs[newer], "9.9.9", FUTURE);
            advance_all(&mut rigs, 3_000);
        }
        settle_all(&mut rigs);
        let core = rigs[2].core();
        core.stop();
        let leave = core.next_entry().unwrap();
        assert_eq!(core.is_outdating_leave(&leave), upgraded == 2);
        let sequence = core.binding().unwrap().sequence + 1;
        assert_eq!(core.apply_entry(sequence, &leave).is_err(), upgraded == 2);
    }
}

#[test]
#[cfg(feature = "scripts")]
fn scripts_are_refused_while_a_node_lacks_them_and_once_they_are_loaded_it_cannot_join() {
    let mut rigs = started::<2>();
    restart_as(&mut rigs[1], "lean", Features::default());
    settle_all(&mut rigs);
    let script = || json!({"source": "return 1"});
    for rig in &mut rigs {
        let refusal = ask(rig, "script/load", script());
        assert!(refusal.to_string().contains("built without"), "{refusal}");
    }
    rigs[1].stop();
    advance_all(&mut rigs, 20_000);
    let sha = ask(&mut rigs[0], "script/load", script())["sha"].take();

    // Its join is ordered before it has read that there is a script.
    restart_as(&mut rigs[1], "lean", Features::default());
    assert!(rigs[1].send_entry() && rigs[1].append_entry());
    let end = rigs[1].read_to_the_end();
    assert!(
        matches!(end, Err(ReplicaError::LacksFeature("scripts"))),
        "{end:?}"
    );
    assert_eq!(
        ask(&mut rigs[0], "script/run", json!({"sha": sha}))["result"],
        1
    );
}
