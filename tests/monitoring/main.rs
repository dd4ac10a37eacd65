//! `/metrics` and the `$SYS/broker/` topics tell the truth, and the manual lists them all.

#[path = "../support/mod.rs"]
mod support;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;
use support::*;

const MANUAL: &str = include_str!("../../docs/monitoring.md");
const CLUSTER_MANUAL: &str = include_str!("../../docs/cluster.md");
const ALERTS: &str = include_str!("../../config/alerts.yml");

/// Each sample by its name with labels.
fn scrape(broker: &Broker) -> BTreeMap<String, f64> {
    let response = broker.http().get("/metrics");
    assert!(
        response
            .header("content-type")
            .unwrap()
            .starts_with("application/openmetrics-text")
    );
    assert!(response.body.ends_with("# EOF\n"));
    let samples = response.body.lines().filter(|line| !line.starts_with('#'));
    let pairs = samples.map(|line| line.rsplit_once(' ').unwrap());
    pairs
        .map(|(name, value)| (name.to_owned(), value.parse().unwrap()))
        .collect()
}

/// The retained statistics, by their topics under `$SYS/broker/`.
fn sys_topics(client: &mut Client) -> BTreeMap<String, String> {
    client.subscribe("$SYS/broker/#", 1);
    let retained = client.drain().into_iter().filter(|message| message.retain);
    retained
        .map(|message| {
            (
                message.topic.replace("$SYS/broker/", ""),
                message.text().to_owned(),
            )
        })
        .collect()
}

/// Of each metric's name, the part that a histogram's samples share.
fn metric_names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let names = words.filter(|word| word.starts_with("caddis_"));
    let suffixes = ["_bucket", "_sum", "_count"];
    names
        .map(|name| {
            suffixes
                .iter()
                .find_map(|suffix| name.strip_suffix(suffix))
                .unwrap_or(name)
        })
        .collect()
}

#[test]
fn metrics_count_what_happened() {
    let broker = Broker::with_config("[sessions]\nmax_backlog = 3");
    let mut away = broker.connect(&durable(V5, "away"));
    away.subscribe("t", 1);
    away.disconnect();
    let mut client = broker.client("c");
    client.subscribe("t", 0);
    for _ in 0..5 {
        client.retain("t", [b'x'; 1000]);
        client.receive();
    }
    assert!(
        client
            .try_publish(message("$SYS/x", "", 1))
            .reason
            .is_failure()
    );

    let metrics = scrape(&broker);
    for (name, value) in [
        ("caddis_messages_received_total", 6),
        ("caddis_messages_sent_total", 5),
        ("caddis_messages_refused_total", 1),
        (r#"caddis_messages_dropped_total{cause="backlog-full"}"#, 2),
        (r#"caddis_messages_dropped_total{cause="buffer-full"}"#, 0),
        ("caddis_backlog_messages", 3),
        ("caddis_connects_total", 2),
        ("caddis_connections", 1),
        ("caddis_sessions", 2),
        ("caddis_subscriptions", 2),
        ("caddis_retained_messages", 1),
        ("caddis_storage_full", 0),
    ] {
        assert_eq!(metrics[name], f64::from(value), "{name}");
    }
    for name in ["caddis_received_bytes_total", "caddis_sent_bytes_total"] {
        assert!((5000.0..6000.0).contains(&metrics[name]), "{name}");
    }
    assert!(metrics["caddis_storage_bytes"] >= metrics["caddis_history_bytes"].max(5000.0));
    assert!(metrics["caddis_sync_duration_seconds_count"] >= 5.0);
    assert!(metrics["caddis_core_busy_seconds_total"] > 0.0);

    (broker.http()).request("publish", json!({"topic": "t", "payload": "by HTTP"}));
    assert_eq!(scrape(&broker)["caddis_messages_received_total"], 7.0);
}

#[test]
fn requests_are_counted_under_labels_that_no_client_chooses() {
    let broker = Broker::start();
    let (mut client, http) = (broker.client("c"), broker.http());
    client.request("kv/set", json!({"key": "a", "value": 1}));
    http.request("kv/set", json!({"key": "b", "value": 1}));
    http.request("kv/set", json!({"key": "b", "value": 1, "ifVersion": 9}));
    http.request(
        "kv/get",
        json!({"key": "b", "waitVersion": 1, "waitTimeout": 0.01}),
    );
    http.request("history/read", json!({"filter": "#"}));
    client.request("made/up", json!({}));
    http.request("made/up/too", json!({}));

    let metrics = scrape(&broker);
    let requests = metrics
        .iter()
        .filter_map(|(name, &count)| Some((name.strip_prefix("caddis_requests_total")?, count)));
    let expected = [
        (r#"{op="history/read",outcome="ok"}"#, 1.0),
        (r#"{op="kv/get",outcome="ok"}"#, 1.0),
        (r#"{op="kv/set",outcome="conflict"}"#, 1.0),
        (r#"{op="kv/set",outcome="ok"}"#, 2.0),
        (r#"{op="unknown",outcome="not-found"}"#, 2.0),
    ];
    assert_eq!(requests.collect::<Vec<_>>(), expected);
    assert_eq!(metrics["caddis_keys"], 2.0);
}

#[test]
fn metrics_need_a_login_and_the_dashboard_s_files_do_not() {
    let broker = Setup::new("[auth]\npassword_file = \"passwd\"")
        .file("passwd", "")
        .start();
    assert_eq!(broker.http().get("/metrics").status, 401);
    assert_eq!(broker.http().get("/").status, 200);
}

#[test]
fn the_manual_and_the_alerts_name_the_metrics_that_exist() {
    let peer = Broker::start();
    let url = peer.url("mqtt");
    let bridge = format!("[[bridge]]\nname = 'b'\nurl = '{url}'\nout = [{{ filter = 't' }}]");
    let broker = Broker::with_config(&bridge);
    (broker.http()).request("group/set", json!({"group": "g", "filter": "t"}));
    let samples = eventually("a census has seen the group", || {
        let samples = scrape(&broker).into_keys().collect::<Vec<_>>().join(" ");
        samples.contains("caddis_group_").then_some(samples)
    });
    assert_eq!(metric_names(MANUAL), metric_names(&samples));
    // Only a node of a cluster has the metrics that its page lists.
    let all = format!("{samples} {CLUSTER_MANUAL}");
    assert!(metric_names(ALERTS).is_subset(&metric_names(&all)));
}

#[test]
#[cfg(target_os = "linux")]
fn the_first_client_finds_every_sys_topic_that_the_manual_lists() {
    let broker = Broker::start();
    let topics = sys_topics(&mut broker.client("explorer"));
    let table = MANUAL
        .lines()
        .skip_while(|line| !line.starts_with("| under"))
        .skip(2)
        .take_while(|line| !line.is_empty());
    let names = table.flat_map(|row| row.split('`').skip(1).step_by(2));
    let listed: BTreeSet<_> = names
        .flat_map(|name| ["1min", "5min", "15min"].map(|window| name.replace('+', window)))
        .collect();
    assert_eq!(topics.keys().cloned().collect::<BTreeSet<_>>(), listed);
    assert!(topics["version"].starts_with("caddis "));
    assert!(topics["heap/current"].parse::<u64>().unwrap() > 1 << 20);
}

#[test]
fn sys_topics_are_refreshed_but_never_stored() {
    let mut broker = Broker::start();
    let mut client = broker.connect(&durable(V311, "watcher"));
    client.subscribe("$SYS/broker/publish/messages/received", 1);
    client.expect(["0"]);
    client.publish("t", "x", 1);
    client.expect(["1"]);

    broker.restart();
    assert_eq!(scrape(&broker)["caddis_backlog_messages"], 0.0);
    assert_eq!(
        sys_topics(&mut broker.client("new"))["publish/messages/received"],
        "0"
    );
}
