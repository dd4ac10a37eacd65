//! Reason codes, and the one error type for a peer's fault.

use std::fmt;

use super::topic::TopicError;

/// An MQTT 5 reason code. Encoders turn it into the nearest older code where there is one.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Reason(pub u8);

macro_rules! reasons {
    ($($code:literal $name:ident $text:literal,)*) => {
        impl Reason {
            $(pub const $name: Self = Self($code);)*

            fn text(self) -> &'static str {
                match self {
                    $(Self::$name => $text,)*
                    _ => "unknown reason",
                }
            }
        }
    };
}

reasons! {
    0x00 SUCCESS "success",
    0x01 GRANTED_QOS_1 "granted QoS 1",
    0x02 GRANTED_QOS_2 "granted QoS 2",
    0x04 DISCONNECT_WITH_WILL_MESSAGE "disconnect with will message",
    0x10 NO_MATCHING_SUBSCRIBERS "no matching subscribers",
    0x11 NO_SUBSCRIPTION_EXISTED "no subscription existed",
    0x80 UNSPECIFIED_ERROR "unspecified error",
    0x81 MALFORMED_PACKET "malformed packet",
    0x82 PROTOCOL_ERROR "protocol error",
    0x83 IMPLEMENTATION_SPECIFIC_ERROR "implementation specific error",
    0x84 UNSUPPORTED_PROTOCOL_VERSION "unsupported protocol version",
    0x85 CLIENT_IDENTIFIER_NOT_VALID "client identifier not valid",
    0x86 BAD_USER_NAME_OR_PASSWORD "bad user name or password",
    0x87 NOT_AUTHORIZED "not authorized",
    0x88 SERVER_UNAVAILABLE "server unavailable",
    0x89 SERVER_BUSY "server busy",
    0x8A BANNED "banned",
    0x8B SERVER_SHUTTING_DOWN "server shutting down",
    0x8C BAD_AUTHENTICATION_METHOD "bad authentication method",
    0x8D KEEP_ALIVE_TIMEOUT "keep alive timeout",
    0x8E SESSION_TAKEN_OVER "session taken over",
    0x8F TOPIC_FILTER_INVALID "topic filter invalid",
    0x90 TOPIC_NAME_INVALID "topic name invalid",
    0x91 PACKET_IDENTIFIER_IN_USE "packet identifier in use",
    0x92 PACKET_IDENTIFIER_NOT_FOUND "packet identifier not found",
    0x93 RECEIVE_MAXIMUM_EXCEEDED "receive maximum exceeded",
    0x94 TOPIC_ALIAS_INVALID "topic alias invalid",
    0x95 PACKET_TOO_LARGE "packet too large",
    0x96 MESSAGE_RATE_TOO_HIGH "message rate too high",
    0x97 QUOTA_EXCEEDED "quota exceeded",
    0x98 ADMINISTRATIVE_ACTION "administrative action",
    0x99 PAYLOAD_FORMAT_INVALID "payload format invalid",
    0x9A RETAIN_NOT_SUPPORTED "retain not supported",
    0x9B QOS_NOT_SUPPORTED "QoS not supported",
    0x9C USE_ANOTHER_SERVER "use another server",
    0x9D SERVER_MOVED "server moved",
    0x9E SHARED_SUBSCRIPTIONS_NOT_SUPPORTED "shared subscriptions not supported",
    0x9F CONNECTION_RATE_EXCEEDED "connection rate exceeded",
    0xA0 MAXIMUM_CONNECT_TIME "maximum connect time",
    0xA1 SUBSCRIPTION_IDENTIFIERS_NOT_SUPPORTED "subscription identifiers not supported",
    0xA2 WILDCARD_SUBSCRIPTIONS_NOT_SUPPORTED "wildcard subscriptions not supported",
}

impl Reason {
    #[inline]
    pub const fn is_failure(self) -> bool {
        self.0 >= 0x80
    }
}

impl From<super::QoS> for Reason {
    /// The code with which SUBACK grants that QoS.
    fn from(qos: super::QoS) -> Self {
        Self(qos as u8)
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({:#04X})", self.text(), self.0)
    }
}

impl fmt::Debug for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A peer broke the protocol, and its connection must close.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason}: {cause}")]
pub struct Violation {
    pub reason: Reason,
    pub cause: &'static str,
}

impl Violation {
    pub const fn new(reason: Reason, cause: &'static str) -> Self {
        Self { reason, cause }
    }

    /// The bytes are not a packet.
    pub const fn malformed(cause: &'static str) -> Self {
        Self::new(Reason::MALFORMED_PACKET, cause)
    }

    /// The packet can be read, but says something that is not allowed.
    pub const fn protocol(cause: &'static str) -> Self {
        Self::new(Reason::PROTOCOL_ERROR, cause)
    }

    /// The violation for a bad topic or filter. It has `reason`, unless the text itself is invalid.
    pub(super) const fn topic(reason: Reason, error: TopicError) -> Self {
        match error {
            TopicError::UncleanText => Self::malformed(error.as_str()),
            _ => Self::new(reason, error.as_str()),
        }
    }
}
