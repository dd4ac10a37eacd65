//! MQTT 3.1, 3.1.1 and 5: packets, topics and filters.
//!
//! [`frame`] finds where a packet ends, and [`Connect::decode`] and [`Packet::decode_part`] check all
//! of it and borrow its fields from the input. [`encode`] writes what a broker sends, and
//! [`client`] is the other direction.
//!
//! Nothing here refers to the rest of the crate, so tests and benchmarks include it by path.

pub mod bridge;
pub mod client;
pub mod encode;
pub mod position;
pub mod properties;
pub mod topic;

mod connect;
mod framing;
mod packet;
mod publish;
mod reason;
mod subscribe;
mod wire;

pub use connect::{Connect, Will};
pub use framing::{
    Frame, MAX_PACKET_SIZE, announced_len, frame, starts_with_publish, starts_with_subscribe,
    truncated_frame,
};
pub use packet::{Ack, AckKind, Disconnect, Packet};
pub use publish::Publish;
pub use reason::{Reason, Violation};
pub use subscribe::{FilterWindow, RetainHandling, Subscribe, SubscribeOptions, Unsubscribe};

/// A version of the protocol. Its discriminant is the protocol level.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Version {
    V31 = 3,
    V311 = 4,
    V5 = 5,
}

/// What people call the version with this protocol level.
pub fn version_name(level: u8) -> &'static str {
    match level {
        3 => "3.1",
        4 => "3.1.1",
        _ => "5",
    }
}

/// A delivery guarantee. Its discriminant is its level.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[expect(clippy::enum_variant_names, reason = "the specification's names")]
pub enum QoS {
    #[default]
    AtMostOnce = 0,
    AtLeastOnce = 1,
    ExactlyOnce = 2,
}

impl QoS {
    #[inline]
    pub const fn from_level(level: u8) -> Option<Self> {
        match level {
            0 => Some(Self::AtMostOnce),
            1 => Some(Self::AtLeastOnce),
            2 => Some(Self::ExactlyOnce),
            _ => None,
        }
    }
}
