//! Bridges on virtual time: the core with the real retry loop, and peers in memory.

mod copies;
mod courier;
mod driver;
mod fetching;
mod links;
mod owed;
mod refusals;
mod simulation;
mod sink;

use serde_json::{Value, json};

pub use links::{open, relay};
pub use sink::Sink;

use super::client::message;
use super::rig::Rig;
use crate::config::BridgeConfig;

/// A bridge called `b`, with these keys.
pub fn bridge_with(mut keys: Value) -> BridgeConfig {
    let fields = keys.as_object_mut().unwrap();
    fields.entry("name").or_insert("b".into());
    fields.entry("url").or_insert("mqtt://peer".into());
    serde_json::from_value(keys).unwrap()
}

/// A bridge that sends what these filters match.
pub fn bridge_for(filters: &[&str]) -> BridgeConfig {
    let out = Vec::from_iter(filters.iter().map(|it| json!({"filter": it})));
    bridge_with(json!({"out": out}))
}

/// A running broker with this bridge, and with topics outside history.
fn broker_with(bridge: &BridgeConfig) -> Rig {
    Rig::with(|config| {
        config.history.exclude = vec!["+/unkept".into()];
        config.bridges = vec![bridge.clone()];
    })
}

/// Reloads the bridges, as SIGHUP does.
fn reload(rig: &mut Rig, bridges: &[BridgeConfig]) {
    rig.config.bridges = bridges.to_vec();
    let rules = bridges.iter().map(crate::broker::BridgeRules::of);
    rig.core().set_bridges(rules.collect());
    rig.settle();
}

fn publish(rig: &mut Rig, topic: &str, payloads: &[&str]) {
    rig.publish_all(payloads.iter().map(|it| message(topic, it, 1)));
}

/// The first bridge in `bridge/list`.
fn listed(rig: &mut Rig) -> Value {
    rig.request("bridge/list", json!({}))["bridges"][0].clone()
}

/// The payloads in history.
fn history(rig: &mut Rig, filter: &str) -> Vec<String> {
    let replayed = rig.look(&format!("$replay/earliest/{filter}")).into_iter();
    replayed.map(|it| it.payload).collect()
}
