//! Requests over MQTT and HTTP, as a client of the real binary sees them.

#[path = "../support/mod.rs"]
mod support;

mod access;
mod docs;
mod export;
mod gaps;
mod history;
mod http;
mod keys;
mod lifetimes;
mod linearizability;
mod model;
mod no_scripts;
mod one_client;
mod pending;
mod replies;
mod seeks;
mod sessions;
mod waits;

use serde_json::{Value, json};
use support::{Client, Http};

/// Expects a success.
#[track_caller]
fn ok(reply: Value) -> Value {
    assert_eq!(reply["ok"], true, "{reply}");
    reply
}

/// The code of a failure.
#[track_caller]
fn code(reply: &Value) -> &str {
    reply["error"]["code"]
        .as_str()
        .unwrap_or_else(|| panic!("no failure: {reply}"))
}

/// One member of each object in a list.
#[track_caller]
fn column(list: &Value, name: &str) -> Value {
    list.as_array()
        .unwrap()
        .iter()
        .map(|item| item[name].clone())
        .collect()
}

#[track_caller]
fn set(client: &mut Client, key: &str, value: impl Into<Value>) -> Value {
    ok(client.request("kv/set", json!({"key": key, "value": value.into()})))
}

#[track_caller]
fn exists(client: &mut Client, key: &str) -> bool {
    ok(client.request("kv/get", json!({"key": key})))["exists"] == true
}

/// Checks that no reply is on its way, as replies keep their order.
#[track_caller]
fn expect_no_reply(client: &mut Client) {
    let reply = client.request("history/info", json!({"requestId": "marker"}));
    assert_eq!(reply["requestId"], "marker", "{reply}");
}

/// Returns once the broker holds this many waits.
#[track_caller]
fn await_waits(http: &Http, count: usize) {
    let line = format!("\ncaddis_waits {count}\n");
    support::eventually(&line, || {
        http.get("/metrics").body.contains(&line).then_some(())
    });
}
