//! Everything that touches a socket.
//!
//! A connection is counted by the [`gate`], goes through TLS at its listener's [`door`], and then
//! is either served as [`http`] or taken through the MQTT [`handshake`] to the [`hub`].

pub(crate) mod door;
mod gate;
mod handshake;
mod http;
pub(crate) mod hub;
mod monitor;
mod order;
pub(crate) mod reload;
pub(crate) mod socket;
mod stream;
mod tcp;
mod throttle;
mod timeout;
pub(crate) mod tls;
mod websocket;
