//! MQTT, durability and replay, as a client of the real binary sees them.

#[path = "../support/mod.rs"]
mod support;

mod bad_input;
mod claims;
#[cfg(target_os = "linux")]
mod clocks;
mod crashes;
mod delivery;
mod durability;
mod groups;
mod habits;
mod owed;
mod real_clients;
mod replay;
mod retained;
mod retention;
mod rights;
mod sessions;
mod slow_consumers;
#[cfg(target_os = "linux")]
mod syncs;
mod websocket;
mod wills;

use std::ops::Range;
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

use support::mqtt::Disconnect;
use support::*;

/// Payloads that count.
fn numbers(range: Range<usize>) -> impl Iterator<Item = String> {
    range.map(|number| number.to_string())
}

#[track_caller]
fn number_in(message: &Message) -> usize {
    let digits = message.text().split(' ').next().unwrap();
    digits.parse().unwrap()
}

fn texts(messages: &[Message]) -> Vec<&str> {
    messages.iter().map(Message::text).collect()
}

/// Lets a lifetime of that many seconds, which has begun already, run out.
fn outlive(seconds: u32) {
    thread::sleep(Duration::from_secs(seconds.into()) + Duration::from_millis(100));
}

/// A clean MQTT 5 session with one subscription.
#[track_caller]
fn subscriber(broker: &Broker, client_id: &str, filter: &str, level: u8) -> Client {
    let mut client = broker.client(client_id);
    client.subscribe(filter, level);
    client
}

/// Leaves behind a durable MQTT 5 session with one subscription.
#[track_caller]
fn subscribe_and_leave(broker: &Broker, client_id: &str, filter: &str, level: u8) {
    let mut client = broker.connect(&durable(V5, client_id));
    client.subscribe(filter, level);
    client.disconnect();
}

/// Returns to a durable MQTT 5 session, which must be there.
#[track_caller]
fn resume(broker: &Broker, client_id: &str) -> Client {
    let client = broker.connect(&durable(V5, client_id));
    assert!(client.accepted.session_present, "{client_id} was forgotten");
    client
}

/// A durable session that takes only `window` unacknowledged messages.
fn narrow(client_id: &str, window: u16) -> Connect<'_> {
    Connect {
        receive_maximum: window,
        ..durable(V5, client_id)
    }
}

/// A QoS 1 will on `gone` whose payload is the client id, in a session that lasts.
fn with_will(version: Version, client_id: &str, delay: u32) -> Connect<'_> {
    Connect {
        will: Some(Will {
            topic: "gone",
            payload: client_id.as_bytes(),
            qos: qos(1),
            delay,
            ..Will::default()
        }),
        ..durable(version, client_id)
    }
}

/// Closes the connection in a way that leaves the will in force, and waits until that is seen.
fn leave_with_will(client: Client) {
    client.disconnect_with(Disconnect {
        reason: Reason::DISCONNECT_WITH_WILL_MESSAGE,
        session_expiry: None,
    });
}

/// Sends one PUBLISH under a chosen packet identifier, and waits for nothing.
fn send_publish(client: &mut Client, packet_id: u16, dup: bool, publish: Publish) {
    client.send(&Packet::Publish(Publish {
        packet_id,
        dup,
        ..publish
    }));
}

/// What the broker says of a session, or null if there is none.
#[track_caller]
fn session(broker: &Broker, client_id: &str) -> Value {
    let fields = json!({ "clientId": client_id });
    let mut reply = broker.http().request("session/get", fields);
    assert!(
        reply["ok"] == true || reply["error"]["code"] == "not-found",
        "{reply}"
    );
    reply["session"].take()
}

/// A number from `history/info`.
#[track_caller]
fn history(broker: &Broker, field: &str) -> u64 {
    let info = broker.http().request("history/info", json!({}));
    info[field]
        .as_u64()
        .unwrap_or_else(|| panic!("no {field} in {info}"))
}
