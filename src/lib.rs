//! Caddis is an MQTT broker on a durable log.

mod api;
mod auth;
mod broker;
mod cli;
mod config;
mod log;
mod mqtt;
mod net;
mod store;
