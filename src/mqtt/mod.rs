//! MQTT packets, topics and filters.

pub mod topic;
