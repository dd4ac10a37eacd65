//! `kv`, `service`, `room`, `session` and `request`.

use serde_json::json;

use super::*;

const KEY_TITLES: &str = "KEY VERSION LIFETIME VALUE";

#[test]
fn a_key_is_set_read_and_deleted() {
    let broker = Broker::start();
    let value = r#"{"2":18446744073709551615,"1":1.10}"#;
    run(&broker, &["kv", "set", "k", value]).ok();
    assert_eq!(
        run(&broker, &["kv", "get", "k"]).table(),
        [KEY_TITLES, &format!("k 1 permanent {value}")]
    );
    run(&broker, &["kv", "set", "k", "2", "--if-version", "7"]).fails(1, "conflict");
    assert_eq!(
        run(&broker, &["kv", "set", "k", "null", "--if-version", "1"]).table()[1],
        "k 2 permanent null"
    );
    run(&broker, &["kv", "get", "k"]).ok();
    run(&broker, &["kv", "delete", "k", "--if-version", "1"]).fails(1, "conflict");
    assert_eq!(
        run(&broker, &["kv", "delete", "k"]).table()[1],
        "k 3 absent"
    );
    let absent = run(&broker, &["kv", "get", "k", "--json"]).fails(1, "no key");
    assert!(absent.lines[0].contains(r#""exists":false"#));
}

#[test]
fn a_value_is_json_unless_it_is_declared_text() {
    let broker = Broker::start();
    run(&broker, &["kv", "set", "k", "eco"]).fails(2, "--text");
    let entry = run(
        &broker,
        &["kv", "--json", "set", "k", "--text", "12", "--expire", "60"],
    )
    .json();
    assert!(
        entry["value"] == "12" && entry["expiresAt"].is_string(),
        "{entry}"
    );
    let from_file = Running::start(&mut command(&broker, &["kv", "set", "k", "-", "--json"]))
        .input("\u{FEFF}[1,\r\n 2]\r\n");
    assert_eq!(from_file.finish().json()["value"], json!([1, 2]));
}

#[test]
fn a_list_goes_through_every_page() {
    let broker = Broker::start();
    let mut client = broker.client("c");
    let keys: Vec<_> = (0..1100).map(|number| format!("a/{number:04}")).collect();
    for batch in keys.chunks(100).chain([&["b".to_owned()][..]]) {
        let steps: Vec<_> = batch
            .iter()
            .map(|key| json!({"op": "kv/set", "key": key, "value": 0}))
            .collect();
        client.request("txn", json!({"then": steps}));
    }
    let rows = run(&broker, &["kv", "list", "a/"]).table();
    assert_eq!(rows[0], KEY_TITLES);
    assert!(
        rows[1..]
            .iter()
            .map(|row| row.split(' ').next().unwrap())
            .eq(&keys)
    );
    assert_eq!(run(&broker, &["kv", "list", "--json"]).ok().len(), 2);
}

#[test]
fn kv_wait_ends_with_a_newer_version_or_its_timeout() {
    let broker = Broker::start();
    let mut client = broker.client("c");
    client.request("kv/set", json!({"key": "k", "value": "old"}));
    let timed_out = run(&broker, &["kv", "wait", "k", "--timeout", "0.05", "--json"])
        .fails(1, "still at version 1");
    assert_eq!(timed_out.lines.len(), 1);
    let waiter = Running::start(&mut command(
        &broker,
        &["kv", "wait", "k", "--version", "1"],
    ));
    client.request("kv/set", json!({"key": "k", "value": "new"}));
    assert_eq!(waiter.finish().table()[1], r#"k 2 permanent "new""#);
}

#[test]
fn a_registration_lasts_through_a_restart_until_it_is_stopped() {
    let mut broker = Broker::start();
    let register = [
        "service",
        "register",
        "chat",
        "one",
        "--meta",
        r#"{"port":7}"#,
    ];
    let holder = Running::start(&mut command(&broker, &register));
    assert!(holder.line().starts_with("registered chat/one"));
    broker.restart_on_same_ports();
    assert!(holder.line().starts_with("registered chat/one"));
    assert_eq!(
        run(&broker, &["service", "list", "chat"]).table(),
        ["SERVICE INSTANCE META", r#"chat one {"port":7}"#]
    );
    holder.interrupt().ok();
    assert_eq!(
        run(&broker, &["service", "list", "--json"]).json()["instances"],
        json!([])
    );
}

#[test]
fn rooms_that_a_request_made_are_listed() {
    let broker = Broker::start();
    let create = [
        "request",
        "room/create",
        r#"{"id":1004,"serial":"s1","server":"2"}"#,
    ];
    let indented = run(&broker, &create).ok();
    assert_eq!(indented[..2], ["{", r#"  "ok": true,"#]);
    assert!(run(&broker, &["room", "list"]).table()[1].starts_with("1004 creating - 2 s1 20"));
}

#[test]
fn a_failed_request_exits_1_with_the_broker_s_words() {
    let broker = Broker::start();
    run(&broker, &["request", "no/such"]).fails(1, "not-found");
    let failed = run(&broker, &["request", "kv/get", r#"{"kye":"k"}"#, "--json"]).fails(1, "kye");
    assert!(failed.lines[0].starts_with(r#"{"ok":false"#));
}

#[test]
fn sessions_are_shown_rewound_and_deleted() {
    let broker = Broker::start();
    let mut billing = broker.connect(&durable(V5, "billing"));
    billing.subscribe("orders/#", 1);
    billing.subscribe("refunds/#", 1);
    billing.disconnect();
    broker.client("shop").publish("orders/1", "paid", 1);
    assert!(
        run(&broker, &["session", "list"])
            .table()
            .contains(&"billing offline 2 1 0".to_owned())
    );
    let mut table = run(&broker, &["session", "get", "billing"]).table();
    assert!(
        table[4].starts_with("- 127.0.0.1:") && table[4].ends_with("Z 0 0"),
        "{table:?}"
    );
    table.drain(3..6);
    assert_eq!(table[3], "FILTER QOS CURSOR PENDING LAG");
    table[4..].sort();
    let lag = table[4].strip_prefix("orders/# 1 - 1 ").expect(&table[4]);
    assert!(lag.strip_suffix('s').unwrap().parse::<u64>().unwrap() >= 1);
    assert_eq!(table[5..], ["refunds/# 1 - 0 0s"]);

    let mut audit = broker.client("audit");
    run(&broker, &["session", "seek", "audit", "orders/#", "1h"]).ok();
    audit.expect(["paid"]);
    run(&broker, &["session", "delete", "audit"]).ok();
    audit.expect_close();
    run(&broker, &["session", "delete", "audit"]).fails(1, "no session");
    run(&broker, &["session", "get", "audit"]).fails(1, "not-found");
}

#[test]
#[cfg(feature = "scripts")]
fn a_script_is_loaded_run_listed_and_deleted() {
    let broker = Broker::start();
    let load = |source: &str| {
        Running::start(&mut command(&broker, &["script", "load", "-"]))
            .input(source)
            .finish()
    };
    let source = "\u{FEFF}if ARGV[9] then redis.call('ZADD', 'z') end\r\nreturn ARGV[1] and {KEYS, ARGV}\r\n";
    let loaded = load(source);
    assert!(loaded.stderr.contains("ZADD"), "{loaded:?}");
    let sha = &loaded.ok()[0];
    let result = run(&broker, &["script", "run", sha, "a", "", ",", "-5", ","]).json();
    assert_eq!(result, json!([["a", ""], ["-5", ","]]));
    assert_eq!(run(&broker, &["script", "run", sha]).ok(), ["null"]);
    assert_eq!(run(&broker, &["script", "list"]).ok(), [sha.as_str()]);
    run(&broker, &["script", "delete", sha]).ok();
    run(&broker, &["script", "delete", sha]).fails(1, "no script");
    run(&broker, &["script", "load", "absent.lua"]).fails(1, "absent.lua");
    load("return +").fails(1, "syntax error");
}

#[test]
fn a_client_is_traced_disconnected_and_explained() {
    let broker = Broker::start();
    let mut device = broker.connect(&durable(V5, "hall/1"));
    let trace = Running::start(&mut command(&broker, &["trace", "hall/1", "-n", "3"]));
    eventually("the trace runs", || {
        (broker.metric("caddis_subscriptions") > 0.0).then_some(())
    });
    device.publish("t", "\x1B[2J", 1);
    assert!(
        trace
            .line()
            .ends_with(r#"in  PUBLISH topic="t" qos=1 packetId=1 size=4 payload="\u001b[2J""#)
    );
    assert!(trace.line().ends_with("out PUBACK packetId=1"));
    assert_eq!(
        run(&broker, &["session", "disconnect", "hall/1"]).ok(),
        ["disconnected hall/1"]
    );
    assert!(trace.finish().ok()[0].contains("an admin disconnected"));

    let events = run(&broker, &["client", "events", "hall/1"]).table();
    assert!(
        events[1].ends_with("- - kicked: an admin disconnected the client"),
        "{events:?}"
    );
    let listed = run(
        &broker,
        &["session", "list", "--search", "HALL", "--offline"],
    )
    .table();
    assert_eq!(listed[1..], ["hall/1 offline 0 0 0"]);
}

#[test]
fn tables_and_json_escape_what_a_terminal_would_obey() {
    let broker = Broker::start();
    broker
        .client("c")
        .request("kv/set", json!({"key": "k", "value": "\u{9B}2J\u{202E}"}));
    for args in [
        &["kv", "get", "k"][..],
        &["kv", "list", "--json"],
        &["request", "kv/list"],
    ] {
        let text = run(&broker, args).ok().concat();
        assert!(text.contains(r#""\u009b2J\u202e""#), "{text}");
    }
}
