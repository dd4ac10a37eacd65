//! Requests that are answered when something changes.

use std::io::Write;
use std::net::TcpStream;

use serde_json::json;

use crate::support::{Broker, V5, durable};
use crate::{await_waits, code, column, expect_no_reply, ok, set};

#[test]
fn a_waiter_on_version_4_is_silent_through_version_4_and_answers_on_5() {
    let broker = Broker::start();
    let (mut waiter, mut writer) = (broker.client("waiter"), broker.client("writer"));
    waiter.send_request(
        "kv/get",
        json!({"key": "k", "waitVersion": "4", "requestId": "wait"}),
    );
    for value in 1..=4 {
        set(&mut writer, "k", value);
        set(&mut writer, "k/other", value);
        expect_no_reply(&mut waiter);
    }
    set(&mut writer, "k", 124);
    let entry = json!({"ok": true, "key": "k", "exists": true, "version": 5, "value": 124, "requestId": "wait"});
    assert_eq!(waiter.response(), entry);
    assert_eq!(
        waiter.request(
            "kv/get",
            json!({"key": "k", "waitVersion": 4, "requestId": "wait"})
        ),
        entry
    );
    set(&mut writer, "k", 0);
    expect_no_reply(&mut waiter);
}

#[test]
fn a_wait_that_times_out_gives_the_current_state() {
    let broker = Broker::start();
    let mut client = broker.client("waiter");
    set(&mut client, "k", 1);
    for timeout in [0.0, 0.05] {
        let reply = client.request(
            "kv/get",
            json!({"key": "k", "waitVersion": 1, "waitTimeout": timeout}),
        );
        assert_eq!(
            reply,
            json!({"ok": true, "key": "k", "exists": true, "version": 1, "value": 1, "timedOut": true})
        );
    }
    let reply = broker
        .http()
        .request("kv/list", json!({"waitRevision": 1, "waitTimeout": 0.05}));
    assert_eq!(
        (&reply["timedOut"], column(&reply["entries"], "key")),
        (&json!(true), json!(["k"]))
    );
}

#[test]
fn a_change_wakes_the_waiters_on_each_of_its_prefixes_and_no_others() {
    let broker = Broker::start();
    let (mut waiter, mut writer) = (broker.client("waiter"), broker.client("writer"));
    for prefix in ["", "a", "a/", "a/a", "a/b", "a/b/a", "a/b/c/d", "b"] {
        waiter.send_request(
            "kv/list",
            json!({"prefix": prefix, "waitRevision": 0, "requestId": prefix}),
        );
    }
    waiter.send_request(
        "service/list",
        json!({"waitRevision": 0, "requestId": "services"}),
    );
    set(&mut writer, "a/b/c", 1);
    for prefix in ["", "a", "a/", "a/b"] {
        let reply = waiter.response();
        assert_eq!(
            (&reply["requestId"], column(&reply["entries"], "key")),
            (&json!(prefix), json!(["a/b/c"]))
        );
    }
    expect_no_reply(&mut waiter);
    ok(writer.request("service/register", json!({"service": "db"})));
    assert_eq!(
        column(&waiter.response()["instances"], "instance"),
        json!(["writer"])
    );
}

#[test]
fn a_waiter_sees_a_transaction_whole() {
    let broker = Broker::start();
    let mut waiter = broker.client("waiter");
    waiter.send_request("kv/list", json!({"waitRevision": 0}));
    let steps = ["a", "b", "a"].map(|key| json!({"op": "kv/add", "key": key, "by": 1}));
    ok(broker.http().request("txn", json!({"then": steps})));
    assert_eq!(
        column(&waiter.response()["entries"], "value"),
        json!([2, 1])
    );
    expect_no_reply(&mut waiter);
}

#[test]
fn a_wait_for_a_room_ends_when_it_is_activated_or_goes() {
    let broker = Broker::start();
    let (mut waiter, mut server) = (broker.client("waiter"), broker.client("server"));
    for (id, op) in [(1, "room/activate"), (2, "room/delete")] {
        let create = json!({"id": id, "serial": "s", "server": "x"});
        ok(server.request("room/create", create.clone()));
        waiter.send_request("room/get", json!({"id": id, "waitActive": true}));
        ok(server.request("room/create", create));
        expect_no_reply(&mut waiter);
        ok(server.request(op, json!({"id": id, "serial": "s"})));
        match (op, waiter.response()) {
            ("room/activate", reply) => assert_eq!(reply["room"]["state"], "active"),
            (_, reply) => assert_eq!(code(&reply), "not-found"),
        }
    }
    assert_eq!(
        code(&waiter.request("room/get", json!({"id": 3, "waitActive": true}))),
        "not-found"
    );
}

#[test]
fn one_connection_holds_a_bounded_number_of_waits_and_all_are_answered() {
    const MAX_WAITS: usize = 16_384;
    let broker = Broker::start();
    let mut waiter = broker.client("waiter");
    waiter.subscribe("me", 0);
    let wait = r#"{"key":"k","waitVersion":0,"replyTo":"me"}"#;
    waiter.publish_all("$request/kv/get", vec![wait; MAX_WAITS + 1], 0);
    assert_eq!(code(&waiter.receive().json()), "limit");
    set(&mut broker.client("writer"), "k", 1);
    waiter.expect(vec![
        r#"{"ok":true,"key":"k","exists":true,"version":1,"value":1}"#;
        MAX_WAITS
    ]);
    await_waits(&broker.http(), 0);
}

#[test]
fn a_wait_ends_with_its_mqtt_connection() {
    let broker = Broker::start();
    let mut first = broker.connect(&durable(V5, "waiter"));
    first.send_request("kv/get", json!({"key": "k", "waitVersion": 0}));
    await_waits(&broker.http(), 1);
    let mut second = broker.connect(&durable(V5, "waiter"));
    await_waits(&broker.http(), 0);
    set(&mut broker.client("writer"), "k", 1);
    expect_no_reply(&mut second);
}

#[test]
fn a_wait_is_freed_when_its_http_client_goes() {
    let broker = Broker::start();
    let body = r#"{"key":"k","waitVersion":0,"waitTimeout":3600}"#;
    for (line, body) in [
        ("GET /v1/kv/keys/k?waitVersion=0&waitTimeout=3600", ""),
        ("POST /v1/kv/get", body),
    ] {
        let mut socket = TcpStream::connect(broker.address("http")).unwrap();
        let head = format!("Host: localhost\r\nContent-Length: {}", body.len());
        write!(socket, "{line} HTTP/1.1\r\n{head}\r\n\r\n{body}").unwrap();
        await_waits(&broker.http(), 1);
        drop(socket);
        await_waits(&broker.http(), 0);
    }
}

#[test]
fn stopping_the_broker_tells_http_waiters() {
    let mut broker = Broker::start();
    let http = broker.http();
    let waiter = std::thread::spawn(move || http.get("/v1/kv/keys/k?waitVersion=0"));
    await_waits(&broker.http(), 1);
    broker.stop();
    let response = waiter.join().unwrap();
    assert_eq!(
        (response.status, code(&response.json())),
        (503, "unavailable")
    );
}
