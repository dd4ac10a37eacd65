//! Decoding CONNECT.

use std::fmt;

use super::encode::{self, Peer};
use super::framing::first_byte;
use super::properties::{self as property, PropertyContext, Value};
use super::wire::PacketReader;
use super::{Frame, QoS, Reason, Version, Violation, topic};

/// The bits of the Connect Flags byte.
pub(super) mod flag {
    pub const RESERVED: u8 = 0x01;
    pub const CLEAN_START: u8 = 0x02;
    pub const WILL: u8 = 0x04;
    pub const WILL_QOS: u8 = 0x18;
    pub const WILL_QOS_SHIFT: u8 = 3;
    pub const WILL_RETAIN: u8 = 0x20;
    pub const PASSWORD: u8 = 0x40;
    pub const USER_NAME: u8 = 0x80;
}

/// Mosquitto sets this bit of the protocol level when it connects as a bridge.
pub(super) const BRIDGE: u8 = 0x80;

#[derive(Clone, PartialEq, Eq)]
pub struct Connect<'a> {
    pub version: Version,
    /// Whether this is a bridge, which wants no echo, and RETAIN as published.
    pub is_bridge: bool,
    /// The client id, which is empty if the broker is to assign one.
    pub client_id: &'a str,
    pub clean_start: bool,
    pub keep_alive: u16,
    pub user_name: Option<&'a str>,
    pub password: Option<&'a [u8]>,
    pub will: Option<Will<'a>>,
    /// The session's lifetime in seconds, where `u32::MAX` is for ever. Before MQTT 5, a clean
    /// session has 0 and any other never ends.
    pub session_expiry: u32,
    pub receive_maximum: u16,
    pub maximum_packet_size: u32,
    pub wants_problem_information: bool,
    pub wants_response_information: bool,
    pub authentication_method: Option<&'a str>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Will<'a> {
    pub topic: &'a str,
    pub payload: &'a [u8],
    pub qos: QoS,
    pub retain: bool,
    /// How many seconds the will is delayed.
    pub delay: u32,
    pub expiry: Option<u32>,
    /// The properties that reach subscribers unchanged, without their length.
    pub properties: Vec<u8>,
}

/// Why the first packet of a connection is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{violation}")]
pub struct ConnectError {
    pub violation: Violation,
    /// The version in which to send a refusing CONNACK, if one is due.
    pub answer_in: Option<Version>,
}

impl ConnectError {
    /// Appends the refusing CONNACK, if one is due.
    pub fn encode(&self, out: &mut Vec<u8>) {
        if let Some(version) = self.answer_in {
            let Violation { reason, cause } = self.violation;
            encode::refuse_connect(out, Peer::new(version), reason, cause);
        }
    }
}

impl From<Violation> for ConnectError {
    fn from(violation: Violation) -> Self {
        Self {
            violation,
            answer_in: None,
        }
    }
}

impl<'a> Connect<'a> {
    /// A clean start with no keepalive, and every property at its default.
    pub fn new(version: Version, client_id: &'a str) -> Self {
        Self {
            version,
            is_bridge: false,
            client_id,
            clean_start: true,
            keep_alive: 0,
            user_name: None,
            password: None,
            will: None,
            session_expiry: 0,
            receive_maximum: u16::MAX,
            maximum_packet_size: u32::MAX,
            wants_problem_information: true,
            wants_response_information: false,
            authentication_method: None,
        }
    }

    /// What encoders need to know of this client.
    pub fn peer(&self) -> Peer {
        Peer {
            version: self.version,
            maximum_packet_size: self.maximum_packet_size,
            wants_problem_information: self.wants_problem_information,
        }
    }

    /// What can be read of a CONNECT that `decode` refuses, to say whose it was.
    pub fn decode_start(frame: Frame<'a>) -> Option<Self> {
        let mut body = frame.unchecked_body();
        let (name, level) = (body.binary().ok()?, body.u8().ok()?);
        let mut connect = Self::new(identify(name, level & !BRIDGE).ok()?, "");
        let _violation = connect.read_fields(body);
        Some(connect)
    }

    pub fn decode(frame: Frame<'a>) -> Result<Self, ConnectError> {
        if frame.first_byte & first_byte::TYPE != first_byte::CONNECT {
            return Err(Violation::protocol("the first packet is not CONNECT").into());
        }
        let mut body = frame.unchecked_body();
        let (name, level) = (body.binary()?, body.u8()?);
        let version = identify(name, level & !BRIDGE)?;
        if frame.kind(version) != first_byte::CONNECT {
            return Err(Violation::malformed("the CONNECT's header has reserved flags").into());
        }
        let mut connect = Self::new(version, "");
        connect.is_bridge = level & BRIDGE != 0;
        match frame.body(version).and_then(|_| connect.read_fields(body)) {
            Ok(()) => Ok(connect),
            Err(violation) => {
                // Older versions have no return code for a packet that is merely wrong.
                let has_code = version == Version::V5
                    || violation.reason == Reason::CLIENT_IDENTIFIER_NOT_VALID;
                Err(ConnectError {
                    violation,
                    answer_in: has_code.then_some(version),
                })
            }
        }
    }

    fn read_fields(&mut self, mut body: PacketReader<'a>) -> Result<(), Violation> {
        let flags = body.u8()?;
        check_flags(flags, self.version)?;
        self.clean_start = flags & flag::CLEAN_START != 0;
        if self.version != Version::V5 && !self.clean_start {
            self.session_expiry = u32::MAX;
        }
        self.keep_alive = body.u16()?;
        self.read_properties(&mut body)?;
        self.client_id = body.utf8()?;
        if flags & flag::WILL != 0 {
            self.will = Some(Will::decode(&mut body, flags, self.version)?);
        }
        // In MQTT 3.1 the packet's length overrules these two flags.
        let is_sent = |flag: u8, body: &PacketReader| {
            flags & flag != 0 && !(self.version == Version::V31 && body.is_empty())
        };
        if is_sent(flag::USER_NAME, &body) {
            self.user_name = Some(body.text()?);
        }
        if is_sent(flag::PASSWORD, &body) {
            self.password = Some(body.binary()?);
        }
        body.finish()?;
        self.check_client_id()
    }

    fn read_properties(&mut self, body: &mut PacketReader<'a>) -> Result<(), Violation> {
        let mut has_authentication_data = false;
        property::read(
            body,
            self.version,
            PropertyContext::Connect,
            |found| match (found.id, found.value) {
                (property::SESSION_EXPIRY, Value::Number(n)) => self.session_expiry = n,
                (property::RECEIVE_MAXIMUM, Value::Number(n)) => self.receive_maximum = n as u16,
                (property::MAXIMUM_PACKET_SIZE, Value::Number(n)) => self.maximum_packet_size = n,
                (property::REQUEST_PROBLEM_INFORMATION, Value::Number(n)) => {
                    self.wants_problem_information = n == 1;
                }
                (property::REQUEST_RESPONSE_INFORMATION, Value::Number(n)) => {
                    self.wants_response_information = n == 1;
                }
                (property::AUTHENTICATION_METHOD, Value::Text(method)) => {
                    self.authentication_method = Some(method);
                }
                (property::AUTHENTICATION_DATA, _) => has_authentication_data = true,
                _ => {}
            },
        )?;
        if has_authentication_data && self.authentication_method.is_none() {
            return Err(Violation::protocol("authentication data has no method"));
        }
        Ok(())
    }

    fn check_client_id(&self) -> Result<(), Violation> {
        let cause = match (self.client_id, self.version) {
            ("", Version::V31) => "MQTT 3.1 needs a client id",
            ("", Version::V311) if !self.clean_start => "a durable session needs a client id",
            (id, _) if !topic::is_clean_text(id) => {
                "the client id holds a control character or a non-character"
            }
            _ => return Ok(()),
        };
        // MQTT calls a NUL malformed wherever it stands.
        if self.client_id.contains('\0') {
            return Err(Violation::malformed(cause));
        }
        Err(Violation::new(Reason::CLIENT_IDENTIFIER_NOT_VALID, cause))
    }
}

/// The debug form leaves out the password.
impl fmt::Debug for Connect<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connect")
            .field("version", &self.version)
            .field("client_id", &self.client_id)
            .field("clean_start", &self.clean_start)
            .field("user_name", &self.user_name)
            .finish_non_exhaustive()
    }
}

fn identify(name: &[u8], level: u8) -> Result<Version, ConnectError> {
    match (name, level) {
        (b"MQIsdp", 3) => Ok(Version::V31),
        (b"MQTT", 4) => Ok(Version::V311),
        (b"MQTT", 5) => Ok(Version::V5),
        (b"MQIsdp" | b"MQTT", _) => Err(ConnectError {
            violation: Violation::new(
                Reason::UNSUPPORTED_PROTOCOL_VERSION,
                "the protocol is not MQTT 3.1, 3.1.1 or 5",
            ),
            answer_in: Some(match level {
                ..5 => Version::V311,
                5.. => Version::V5,
            }),
        }),
        _ => Err(Violation::malformed("the protocol name is not MQTT").into()),
    }
}

fn check_flags(flags: u8, version: Version) -> Result<(), Violation> {
    let has = |flag: u8| flags & flag != 0;
    // MQTT 3.1 makes none of these demands.
    let cause = if version == Version::V31 {
        return Ok(());
    } else if has(flag::RESERVED) {
        "the reserved connect flag is set"
    } else if has(flag::WILL_QOS | flag::WILL_RETAIN) && !has(flag::WILL) {
        "a will's QoS or RETAIN is set with no will"
    } else if version == Version::V311 && has(flag::PASSWORD) && !has(flag::USER_NAME) {
        "a password has no user name"
    } else {
        return Ok(());
    };
    Err(Violation::malformed(cause))
}

impl<'a> Will<'a> {
    fn decode(body: &mut PacketReader<'a>, flags: u8, version: Version) -> Result<Self, Violation> {
        let mut will = Self {
            qos: QoS::from_level((flags & flag::WILL_QOS) >> flag::WILL_QOS_SHIFT)
                .ok_or(Violation::malformed("the will's QoS is 3"))?,
            retain: flags & flag::WILL_RETAIN != 0,
            ..Self::default()
        };
        property::read(body, version, PropertyContext::Will, |found| {
            match (found.id, found.value) {
                (property::WILL_DELAY, Value::Number(seconds)) => will.delay = seconds,
                (property::MESSAGE_EXPIRY, Value::Number(seconds)) => will.expiry = Some(seconds),
                _ => will.properties.extend_from_slice(found.raw),
            }
        })?;
        will.topic = body.utf8()?;
        topic::validate_name(will.topic)
            .map_err(|error| Violation::topic(Reason::TOPIC_NAME_INVALID, error))?;
        will.payload = body.binary()?;
        Ok(will)
    }
}
