//! Keys, registrations and rooms that go by themselves.

use serde_json::{Value, json};

use crate::support::{Broker, Client, Connect, V5, V311, Will};
use crate::{code, exists, ok};

fn own(client: &mut Client, key: &str, grace: f64) {
    ok(client.request(
        "kv/set",
        json!({"key": key, "value": 1, "ephemeral": true, "grace": grace}),
    ));
}

/// Waits for the deletion of a key that was written once.
#[track_caller]
fn await_deletion(broker: &Broker, key: &str) {
    let entry = broker
        .http()
        .request("kv/get", json!({"key": key, "waitVersion": 1}));
    assert_eq!(
        entry,
        json!({"ok": true, "key": key, "exists": false, "version": 2})
    );
}

fn with_will<'a>(client_id: &'a str, topic: &'a str, payload: &'a str) -> Connect<'a> {
    let will = Will {
        topic,
        payload: payload.as_bytes(),
        ..Will::default()
    };
    Connect {
        will: Some(will),
        ..Connect::new(V5, client_id)
    }
}

#[test]
fn a_key_expires_with_nobody_asking_and_across_a_crash() {
    let mut broker = Broker::start();
    let mut watcher = broker.client("watcher");
    watcher.subscribe("$kv/soon", 1);
    ok(broker
        .http()
        .request("kv/set", json!({"key": "soon", "value": 1, "expire": 0.05})));
    assert!(watcher.receive().json()["expiresAt"].is_string());
    watcher.expect([""]);

    ok(broker
        .http()
        .request("kv/set", json!({"key": "later", "value": 1, "expire": 0.3})));
    let kept = ok(broker
        .http()
        .request("kv/set", json!({"key": "kept", "value": 1, "expire": 3600})));
    broker.restart();
    await_deletion(&broker, "later");
    assert_eq!(
        broker.http().request("kv/get", json!({"key": "kept"})),
        kept
    );
}

#[test]
fn an_ephemeral_key_goes_however_its_connection_ends() {
    let broker = Broker::start();
    let silent = &mut broker.connect(&Connect {
        keep_alive: 2,
        ..Connect::new(V311, "silent")
    });
    own(silent, "silent", 0.0);
    for (key, grace, end) in [
        ("clean", 0.0, Client::disconnect as fn(Client)),
        ("reset", 0.0, Client::reset),
        ("grace", 0.05, drop),
    ] {
        let mut client = broker.client(key);
        own(&mut client, key, grace);
        end(client);
        await_deletion(&broker, key);
    }
    await_deletion(&broker, "silent");
}

#[test]
fn a_takeover_deletes_keys_without_grace_and_keeps_the_others() {
    let broker = Broker::start();
    let mut old = broker.client("device");
    own(&mut old, "strict", 0.0);
    own(&mut old, "patient", 3600.0);
    let mut new = broker.client("device");
    assert!(!exists(&mut new, "strict"));
    assert_eq!(
        new.request("kv/get", json!({"key": "patient"}))["owner"],
        "device"
    );
    own(&mut new, "fresh", 0.0);
    old.expect_close();
    assert!(exists(&mut new, "fresh"));
}

#[test]
fn after_a_crash_the_will_and_then_the_keys_of_an_absent_client_go_once() {
    let mut broker = Broker::start();
    let mut gone = broker.connect(&with_will(
        "gone",
        "$request/kv/add",
        r#"{"key":"wills","by":1}"#,
    ));
    own(&mut gone, "gone", 0.0);
    broker.set_config("[sessions]\nrestart_grace = \"100ms\"");
    for _ in 0..2 {
        broker.restart();
        await_deletion(&broker, "gone");
    }
    let history = broker
        .http()
        .request("history/read", json!({"filter": "$kv/#"}));
    assert_eq!(
        crate::column(&history["messages"], "topic"),
        json!(["$kv/gone", "$kv/wills", "$kv/gone"])
    );
}

#[test]
fn a_client_that_returns_after_a_restart_keeps_its_registration_until_it_leaves() {
    let mut broker = Broker::start();
    let mut client = broker.client("1");
    ok(client.request("service/register", json!({"service": "chat"})));
    for stop in [Broker::stop, Broker::kill] {
        stop(&mut broker);
        broker.restart();
        client = broker.client("1");
        assert!(exists(&mut client, "$services/chat/1"));
    }
    client.disconnect();
    await_deletion(&broker, "$services/chat/1");
}

#[test]
fn a_will_runs_as_its_clients_request() {
    let broker = Broker::start();
    let mut watcher = broker.client("watcher");
    watcher.subscribe("last/words", 0);
    let deregister = r#"{"service":"db","replyTo":"last/words"}"#;
    let mut client = broker.connect(&with_will(
        "db-1",
        "$request/service/deregister",
        deregister,
    ));
    ok(client.request("service/register", json!({"service": "db", "expire": 3600})));
    client.reset();
    assert_eq!(
        watcher.receive().json(),
        json!({"ok": true, "deleted": true})
    );

    let ephemeral = r#"{"key":"k","value":1,"ephemeral":true,"replyTo":"last/words"}"#;
    broker
        .connect(&with_will("late", "$request/kv/set", ephemeral))
        .reset();
    assert_eq!(code(&watcher.receive().json()), "bad-request");
}

#[test]
fn a_dead_servers_rooms_go_with_it_and_are_placed_again() {
    let broker = Broker::start();
    let servers = ["1", "2"].map(|name| {
        let mut server = broker.client(name);
        ok(server.request("service/register", json!({"service": "chat"})));
        server
    });
    let mut gate = broker.client("gate");
    let create = json!({"id": 1004, "serial": "a", "service": "chat"});
    let server_of = |reply: Value| (reply["created"].clone(), reply["room"]["server"].clone());
    assert_eq!(
        server_of(gate.request("room/create", create.clone())),
        (json!(true), json!("1"))
    );
    gate.subscribe("$rooms/+", 1);
    assert_eq!(gate.receive().json()["state"], "creating");

    let [first, _second] = servers;
    first.reset();
    gate.expect([""]);
    assert!(!exists(&mut gate, "$services/chat/1"));
    assert_eq!(
        server_of(gate.request("room/create", create)),
        (json!(true), json!("2"))
    );
}
