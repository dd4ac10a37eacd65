//! Caddis is an MQTT broker on a durable log.

mod api;
mod auth;
mod broker;
mod cli;
mod config;
mod error;
mod log;
mod mqtt;
mod net;
mod store;

#[doc(hidden)]
pub use cli::run as run_command_line;
pub use config::Config;
pub use error::Error;
