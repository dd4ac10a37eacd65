//! An MQTT client, for the commands and for bridges. It moves packets and keeps the connection
//! alive. What to send, and when to acknowledge, is up to its caller.

mod connection;
mod dialer;
mod input;
mod upgrade;

pub(crate) use connection::{LinkError, MqttConnection, PacketOutput, explain};
pub(crate) use dialer::Dialer;
