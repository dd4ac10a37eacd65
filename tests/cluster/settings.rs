//! A stray node changes nothing for the others.

use serde_json::json;

use crate::nats::JETSTREAM;
use crate::support::{Broker, Reason, Setup, bulky, message};
use crate::{Nats, await_health, config, eventually, history, joined, metric};

const DIFFERS: &str = "caddis_cluster_settings_differ";
const AUTH: &str = "[auth]\nallow_anonymous = true\nacl_file = 'acl'";

fn may_publish(node: &Broker, topic: &str) -> bool {
    let answer = node.client("prober").try_publish(message(topic, b"", 1));
    answer.reason != Reason::NOT_AUTHORIZED
}

#[test]
#[ignore = "needs nats-server"]
fn a_node_that_differs_says_how_and_serves_by_the_clusters_settings() {
    const STRAY: &str = "[history]\nmax_size = '8MiB'\n[limits]\nmax_keys = 1";
    let nats = Nats::single().claimed();
    let set = |node: &Broker, key: &str| {
        node.http()
            .request("kv/set", json!({"key": key, "value": 1}))["ok"]
            == true
    };
    let first = joined(Setup::new(&config("a", &nats, "")));
    let mut stray = joined(Setup::new(&config("b", &nats, STRAY)));
    assert!(set(&stray, "1") && set(&stray, "2") && set(&first, "3"));
    stray.wait_for_log(&["history.max_size is 8.0 MiB", "limits.max_keys is 1 here"]);
    assert_eq!([&first, &stray].map(|it| metric(it, DIFFERS)), [0.0, 1.0]);
    stray.stop();

    let told = joined(Setup::new(&config("b", &nats, STRAY)).args(&["--apply-settings"]));
    assert!(!set(&first, "4"));
    assert_eq!([&first, &told].map(|it| metric(it, DIFFERS)), [1.0, 0.0]);
}

#[test]
#[ignore = "needs nats-server"]
fn a_node_with_a_small_history_cuts_nobodys() {
    let nats = Nats::single().claimed();
    let first = joined(Setup::new(&config("a", &nats, "")));
    let stray = joined(Setup::new(&config(
        "b",
        &nats,
        "[history]\nmax_size = '8MiB'",
    )));
    let mut client = first.client("publisher");
    client.publish("oldest", "", 1);
    // Retention comes with a checkpoint, which even the largest segments take by then.
    (0..70).for_each(|it| client.publish("bulk", bulky(it, 1_000_000), 1));
    eventually("the stray node has taken a checkpoint", || {
        (metric(&stray, "caddis_checkpoints_total") > 0.0).then_some(())
    });
    for node in [&stray, &first] {
        assert_eq!(history(node, "oldest").len(), 1);
    }
}

#[test]
#[ignore = "needs nats-server"]
fn a_node_without_auth_cannot_join_a_cluster_that_has_it() {
    let nats = Nats::single().claimed();
    let guarded = joined(Setup::new(&config("a", &nats, AUTH)).file("acl", "topic public"));
    for args in [&[][..], &["--apply-settings"]] {
        let said = Setup::new(&config("a", &nats, "")).args(args).refusal();
        assert!(said.contains("the cluster has [auth]"), "{said}");
    }
    assert!(may_publish(&guarded, "public") && !may_publish(&guarded, "private"));

    std::fs::write(guarded.path("acl"), "topic private").unwrap();
    eventually("the reload holds", || {
        may_publish(&guarded, "private").then_some(())
    });
}

#[test]
#[ignore = "needs nats-server"]
fn a_node_with_auth_must_be_told_to_close_an_open_cluster() {
    let nats = Nats::single().claimed();
    let mut open = joined(Setup::new(&config("a", &nats, "")));
    let setup = Setup::new(&config("b", &nats, AUTH)).file("acl", "topic public");
    let said = setup.refusal();
    assert!(said.contains("the cluster has none"), "{said}");
    let guarded = joined(setup.args(&["--apply-settings"]));
    assert!(!open.wait().success());
    assert!(!may_publish(&guarded, "private"));
}

#[test]
#[ignore = "needs nats-server"]
fn an_acl_of_any_size_is_shared_and_a_reload_says_whether_it_took_effect() {
    let fleet = |anonymous: &str| {
        let device = |it| {
            format!(
                "user device-{it:06}\ntopic fleet/{it:06}/telemetry/#\ntopic read fleet/{it:06}/commands/#\n"
            )
        };
        format!(
            "topic {anonymous}\n{}",
            String::from_iter((0..2_000).map(device))
        )
    };
    let nats = Nats::configured(&format!("{JETSTREAM}max_payload: 64KB"));
    let nats = nats.started().claimed();
    assert!(fleet("").len() > 2 * (64 << 10));
    let start = |name, acl| joined(Setup::new(&config(name, &nats, AUTH)).file("acl", acl));
    let (mut first, stray) = (start("a", fleet("old")), start("b", "topic stray".into()));

    std::fs::write(first.path("acl"), fleet("new")).unwrap();
    first.wait_for_log(&["reloaded"]);
    assert!(may_publish(&stray, "new") && !may_publish(&stray, "old"));
    first.restart();
    await_health(&first);

    std::fs::write(stray.path("acl"), "topic still-stray").unwrap();
    stray.wait_for_log(&["ERROR", "cannot reload", "--apply-settings"]);
    assert!(!stray.log().contains("reloaded") && !may_publish(&stray, "still-stray"));
}

#[test]
fn a_lone_broker_refuses_to_apply_settings() {
    let said = Setup::new("").args(&["--apply-settings"]).refusal();
    assert!(said.contains("only for a node of a cluster"), "{said}");
}
