//! MQTT, durability and replay, as a client of the real binary sees them.

#[path = "../support/mod.rs"]
mod support;
