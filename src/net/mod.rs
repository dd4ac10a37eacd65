//! Everything that touches a socket.
//!
//! A connection is taken by its listener's [`acceptor`] and counted by the [`limiter`]. After any
//! [`proxy`]'s header and [`tls`], it is either served as [`http`] or taken through the MQTT
//! [`handshake`] to the runtime.

pub(crate) mod acceptor;
mod client_socket;
mod handshake;
mod http;
mod limiter;
mod order;
pub(crate) mod proxy;
pub(crate) mod reload;
pub(crate) mod socket;
mod stream;

mod throttle;
mod timeout;
pub(crate) mod tls;
mod unix_socket;
