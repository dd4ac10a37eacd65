//! Caddis is an MQTT broker on a durable log.
//!
//! The `caddis` command is the usual way to run it. This library runs one inside another program:
//!
//! ```no_run
//! # async fn example() -> Result<(), caddis::Error> {
//! let config = caddis::Config::default()
//!     .with_data_dir("broker-data")
//!     .with_mqtt([([127, 0, 0, 1], 0).into()])
//!     .with_http([]);
//! let server = caddis::Server::start(config).await?;
//! println!("MQTT is on {:?}", server.address("mqtt"));
//! server.shutdown().await
//! # }
//! ```
//!
//! It logs through `tracing`, and leaves signals and the open-file limit to its host.

mod api;
mod auth;
mod bridge;
mod broker;
mod cli;
mod client;
mod cluster;
mod config;
mod error;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzzing;
mod log;
mod logging;
mod monitor;
mod mqtt;
mod net;
mod random;
mod runtime;
mod server;
mod store;
mod websocket;

#[doc(hidden)]
pub use cli::run as run_command_line;
pub use config::Config;
pub use error::Error;
pub use server::Server;
