//! MQTT 5 properties: one table says what each holds and where it may stand.
//!
//! Properties that travel with a message are checked once and then kept as raw bytes. The public
//! functions here read and extend such bytes.

use super::wire::{PacketReader, Put};
use super::{Reason, Version, Violation, topic};

pub(super) const PAYLOAD_FORMAT: u8 = 0x01;
pub(super) const MESSAGE_EXPIRY: u8 = 0x02;
pub(super) const CONTENT_TYPE: u8 = 0x03;
pub(super) const RESPONSE_TOPIC: u8 = 0x08;
pub(super) const CORRELATION_DATA: u8 = 0x09;
pub(super) const SUBSCRIPTION_ID: u8 = 0x0B;
pub(super) const SESSION_EXPIRY: u8 = 0x11;
pub(super) const ASSIGNED_CLIENT_ID: u8 = 0x12;
pub(super) const SERVER_KEEP_ALIVE: u8 = 0x13;
pub(super) const AUTHENTICATION_METHOD: u8 = 0x15;
pub(super) const AUTHENTICATION_DATA: u8 = 0x16;
pub(super) const REQUEST_PROBLEM_INFORMATION: u8 = 0x17;
pub(super) const WILL_DELAY: u8 = 0x18;
pub(super) const REQUEST_RESPONSE_INFORMATION: u8 = 0x19;
pub(super) const RESPONSE_INFORMATION: u8 = 0x1A;
pub(super) const SERVER_REFERENCE: u8 = 0x1C;
pub(super) const REASON_STRING: u8 = 0x1F;
pub(super) const RECEIVE_MAXIMUM: u8 = 0x21;
pub(super) const TOPIC_ALIAS_MAXIMUM: u8 = 0x22;
pub(super) const TOPIC_ALIAS: u8 = 0x23;
pub(super) const MAXIMUM_QOS: u8 = 0x24;
pub(super) const RETAIN_AVAILABLE: u8 = 0x25;
pub(super) const USER_PROPERTY: u8 = 0x26;
pub(super) const MAXIMUM_PACKET_SIZE: u8 = 0x27;
pub(super) const WILDCARDS_AVAILABLE: u8 = 0x28;
pub(super) const SUBSCRIPTION_IDS_AVAILABLE: u8 = 0x29;
pub(super) const SHARED_SUBSCRIPTIONS_AVAILABLE: u8 = 0x2A;

/// The user property in which a dead letter has the offset of its original.
pub const DEAD_OFFSET: &str = "dead-offset";

/// The kind of packet that a list of properties is in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PropertyContext {
    Connect,
    Will,
    ConnAck,
    /// A PUBLISH from a client.
    Publish,
    /// A PUBLISH from a broker.
    Delivery,
    Subscribe,
    Unsubscribe,
    /// Any acknowledgement but CONNACK.
    Ack,
    Disconnect,
}

#[derive(Clone, Copy)]
enum Type {
    Flag,
    U16,
    U32,
    Varint,
    Text,
    Topic,
    Binary,
    Pair,
}

/// A property's type and where it is allowed, from table 2-4 of the specification.
fn definition(id: u8) -> Option<(Type, &'static [PropertyContext])> {
    use PropertyContext::*;
    const MESSAGE: &[PropertyContext] = &[Publish, Delivery, Will];
    Some(match id {
        PAYLOAD_FORMAT => (Type::Flag, MESSAGE),
        MESSAGE_EXPIRY => (Type::U32, MESSAGE),
        CONTENT_TYPE => (Type::Text, MESSAGE),
        RESPONSE_TOPIC => (Type::Topic, MESSAGE),
        CORRELATION_DATA => (Type::Binary, MESSAGE),
        SUBSCRIPTION_ID => (Type::Varint, &[Delivery, Subscribe]),
        SESSION_EXPIRY => (Type::U32, &[Connect, ConnAck, Disconnect]),
        ASSIGNED_CLIENT_ID | RESPONSE_INFORMATION => (Type::Text, &[ConnAck]),
        SERVER_KEEP_ALIVE => (Type::U16, &[ConnAck]),
        AUTHENTICATION_METHOD => (Type::Text, &[Connect, ConnAck]),
        AUTHENTICATION_DATA => (Type::Binary, &[Connect, ConnAck]),
        REQUEST_PROBLEM_INFORMATION | REQUEST_RESPONSE_INFORMATION => (Type::Flag, &[Connect]),
        WILL_DELAY => (Type::U32, &[Will]),
        SERVER_REFERENCE => (Type::Text, &[ConnAck, Disconnect]),
        REASON_STRING => (Type::Text, &[ConnAck, Ack, Disconnect]),
        RECEIVE_MAXIMUM | TOPIC_ALIAS_MAXIMUM => (Type::U16, &[Connect, ConnAck]),
        TOPIC_ALIAS => (Type::U16, &[Publish, Delivery]),
        MAXIMUM_PACKET_SIZE => (Type::U32, &[Connect, ConnAck]),
        MAXIMUM_QOS
        | RETAIN_AVAILABLE
        | WILDCARDS_AVAILABLE
        | SUBSCRIPTION_IDS_AVAILABLE
        | SHARED_SUBSCRIPTIONS_AVAILABLE => (Type::Flag, &[ConnAck]),
        USER_PROPERTY => (
            Type::Pair,
            &[
                Publish,
                Delivery,
                Will,
                Connect,
                ConnAck,
                Subscribe,
                Unsubscribe,
                Ack,
                Disconnect,
            ],
        ),
        _ => return None,
    })
}

#[derive(Clone, Copy)]
pub(super) enum Value<'a> {
    Number(u32),
    Text(&'a str),
    Binary(&'a [u8]),
    Pair(&'a str, &'a str),
}

pub(super) struct Property<'a> {
    pub id: u8,
    pub value: Value<'a>,
    /// The property's encoding, with its identifier.
    pub raw: &'a [u8],
    places: &'static [PropertyContext],
}

impl<'a> Property<'a> {
    fn read(list: &mut PacketReader<'a>) -> Result<Self, Violation> {
        let start = list.rest();
        // An identifier is a variable byte integer, but every known one fits in a byte.
        let id = list.u8()?;
        let (kind, places) = definition(id).ok_or(Violation::malformed("a property is unknown"))?;
        let value = match kind {
            Type::Flag => match list.u8()? {
                flag @ (0 | 1) => Value::Number(flag.into()),
                _ => return Err(Violation::protocol("a property must be 0 or 1, and is not")),
            },
            Type::U16 => Value::Number(list.u16()?.into()),
            Type::U32 => Value::Number(list.u32()?),
            Type::Varint => Value::Number(list.varint()?),
            Type::Text => Value::Text(list.text()?),
            Type::Topic => {
                let name = list.text()?;
                topic::validate_name(name).map_err(|_| {
                    Violation::protocol("the response topic is empty or holds a wildcard")
                })?;
                Value::Text(name)
            }
            Type::Binary => Value::Binary(list.binary()?),
            Type::Pair => Value::Pair(list.text()?, list.text()?),
        };
        let raw = &start[..start.len() - list.rest().len()];
        Ok(Self {
            id,
            value,
            raw,
            places,
        })
    }

    fn check_not_zero(&self) -> Result<(), Violation> {
        let Value::Number(0) = self.value else {
            return Ok(());
        };
        Err(match self.id {
            TOPIC_ALIAS => Violation::new(Reason::TOPIC_ALIAS_INVALID, "the topic alias is 0"),
            SUBSCRIPTION_ID => Violation::protocol("the subscription identifier is 0"),
            RECEIVE_MAXIMUM => Violation::protocol("the receive maximum is 0"),
            MAXIMUM_PACKET_SIZE => Violation::protocol("the maximum packet size is 0"),
            _ => return Ok(()),
        })
    }
}

/// Reads the list of properties that comes next in `body`, checks each and hands it to `visit`.
/// Returns the list without its length. Before MQTT 5 there is none to read.
#[inline]
pub(super) fn read<'a>(
    body: &mut PacketReader<'a>,
    version: Version,
    place: PropertyContext,
    mut visit: impl FnMut(Property<'a>),
) -> Result<&'a [u8], Violation> {
    if version != Version::V5 {
        return Ok(&[]);
    }
    let len = body.varint()?;
    let raw = body.take(len as usize)?;
    if !raw.is_empty() {
        check_each(raw, place, &mut visit)?;
    }
    Ok(raw)
}

fn check_each<'a>(
    raw: &'a [u8],
    place: PropertyContext,
    visit: &mut impl FnMut(Property<'a>),
) -> Result<(), Violation> {
    let mut list = PacketReader::new(raw);
    let mut seen = 0u64;
    while !list.is_empty() {
        let property = Property::read(&mut list)?;
        if !property.places.contains(&place) {
            return Err(Violation::protocol(
                "a property does not belong in this packet",
            ));
        }
        let may_repeat = matches!(
            (property.id, place),
            (USER_PROPERTY, _) | (SUBSCRIPTION_ID, PropertyContext::Delivery)
        );
        if seen & (1 << property.id) != 0 && !may_repeat {
            return Err(Violation::protocol("a property is repeated"));
        }
        seen |= 1 << property.id;
        property.check_not_zero()?;
        visit(property);
    }
    Ok(())
}

/// The properties in a list that has been checked already.
pub(super) fn iter(raw: &[u8]) -> impl Iterator<Item = Property<'_>> {
    let mut list = PacketReader::new(raw);
    std::iter::from_fn(move || Property::read(&mut list).ok())
}

pub fn response_topic(raw: &[u8]) -> Option<&str> {
    iter(raw).find_map(|property| match (property.id, property.value) {
        (RESPONSE_TOPIC, Value::Text(topic)) => Some(topic),
        _ => None,
    })
}

pub fn correlation_data(raw: &[u8]) -> Option<&[u8]> {
    iter(raw).find_map(|property| match (property.id, property.value) {
        (CORRELATION_DATA, Value::Binary(data)) => Some(data),
        _ => None,
    })
}

/// Every user property's name and value, in order.
pub fn user_properties(raw: &[u8]) -> impl Iterator<Item = (&str, &str)> {
    iter(raw).filter_map(|property| match property.value {
        Value::Pair(name, value) => Some((name, value)),
        _ => None,
    })
}

/// The value of the last user property called `name`. A broker's own come last, so a publisher
/// cannot forge them.
pub fn user_property<'a>(raw: &'a [u8], name: &str) -> Option<&'a str> {
    user_properties(raw)
        .filter_map(|(found, value)| (found == name).then_some(value))
        .last()
}

#[inline]
pub fn put_user_property(out: &mut Vec<u8>, name: &str, value: &str) {
    put_bytes(out, USER_PROPERTY, name.as_bytes());
    out.put_prefixed(value.as_bytes());
}

pub fn put_response_topic(out: &mut Vec<u8>, topic: &str) {
    put_bytes(out, RESPONSE_TOPIC, topic.as_bytes());
}

pub fn put_correlation_data(out: &mut Vec<u8>, data: &[u8]) {
    put_bytes(out, CORRELATION_DATA, data);
}

#[inline]
pub(super) fn put_bytes(out: &mut Vec<u8>, id: u8, bytes: &[u8]) {
    out.push(id);
    out.put_prefixed(bytes);
}

pub(super) fn put_u16(out: &mut Vec<u8>, id: u8, value: u16) {
    out.push(id);
    out.put_u16(value);
}

#[inline]
pub(super) fn put_u32(out: &mut Vec<u8>, id: u8, value: u32) {
    out.push(id);
    out.extend_from_slice(&value.to_be_bytes());
}

#[inline]
pub(super) fn put_subscription_id(out: &mut Vec<u8>, id: u32) {
    out.push(SUBSCRIPTION_ID);
    out.put_varint(id as usize);
}

/// Appends a list of properties after its length, or nothing before MQTT 5.
pub(super) fn put_list(out: &mut Vec<u8>, version: Version, list: impl FnOnce(&mut Vec<u8>)) {
    if version == Version::V5 {
        out.put_sized(list);
    }
}
