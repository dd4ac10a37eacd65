//! The `publish` op, and messages as replies show them.

use base64::display::Base64Display;
use base64::prelude::{BASE64_STANDARD, Engine};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, Serializer};

use super::fields::{excerpt, invalid};
use super::values::{LooseText, QosLevel, qos};
use super::{Action, OpRequest, REQUEST_PREFIX};
use crate::auth;
use crate::log::{Message, Offset};
use crate::mqtt::bridge::origin_time;
use crate::mqtt::topic;
use crate::store::{Code, Encoded, Object, Op, PublishOp, Result, WallTime, to_json, write_json};

/// Publishes a message.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct PublishMessage {
    #[schemars(example = &"sensor/1/temp")]
    topic: LooseText,
    /// Give this or `payloadBase64`.
    #[schemars(example = &"21.5")]
    payload: Option<String>,
    payload_base64: Option<String>,
    qos: Option<QosLevel>,
    retain: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct PublishedAt {
    /// It is left out if the topic is not in history.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<Offset>,
}

impl OpRequest for PublishMessage {
    type Reply = PublishedAt;

    fn action(self) -> Result<Action> {
        let topic = self.topic.0;
        topic::validate_name(&topic)
            .map_err(|why| invalid("topic", format_args!("is not valid: {why}")))?;
        if auth::is_reserved(&topic) || topic.starts_with(REQUEST_PREFIX) {
            return Err(Code::Forbidden.because(format!(
                "topic {:?} is reserved for the broker",
                excerpt(&topic)
            )));
        }
        let payload = match (self.payload, self.payload_base64) {
            (Some(text), None) => text.into_bytes(),
            (None, Some(encoded)) => BASE64_STANDARD
                .decode(encoded)
                .map_err(|why| invalid("payloadBase64", format_args!("is not base64: {why}")))?,
            _ => {
                let why = "needs exactly one of payload and payloadBase64";
                return Err(invalid("publish", why));
            }
        };
        Ok(Action::Store(Op::Publish(PublishOp {
            topic: topic.into(),
            payload: payload.into(),
            qos: qos(self.qos),
            retain: self.retain.unwrap_or(false),
        })))
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Message")]
pub struct MessageJson<'a> {
    offset: Offset,
    time: Encoded<'a, WallTime>,
    topic: &'a str,
    qos: u8,
    #[serde(flatten)]
    payload: PayloadJson<'a>,
    /// When it was first published, if a bridge has brought it.
    #[serde(rename = "originTime", skip_serializing_if = "Option::is_none")]
    origin_time: Option<&'a str>,
}

#[derive(Serialize, JsonSchema)]
pub struct PayloadJson<'a> {
    #[serde(flatten)]
    content: PayloadContent<'a>,
    /// The length of the whole payload, if `maxPayload` has cut it.
    #[serde(skip_serializing_if = "Option::is_none")]
    size: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
enum PayloadContent<'a> {
    Payload(&'a str),
    /// A payload that is not UTF-8.
    #[serde(serialize_with = "base64")]
    #[schemars(with = "String")]
    PayloadBase64(&'a [u8]),
}

/// As much of a payload as a request has asked for.
#[derive(Clone, Copy)]
pub struct PayloadStart<'a> {
    pub bytes: &'a [u8],
    /// The length of the whole payload.
    pub size: usize,
}

impl<'a> PayloadStart<'a> {
    /// Text is cut between characters, so that it is still text.
    #[inline]
    pub fn of(payload: &'a [u8], max_len: Option<usize>) -> Self {
        let size = payload.len();
        let bytes = match max_len.filter(|&len| len < size).map(|len| &payload[..len]) {
            None => payload,
            Some(cut) => match str::from_utf8(cut) {
                Err(error) if error.error_len().is_none() => &cut[..error.valid_up_to()],
                _ => cut,
            },
        };
        Self { bytes, size }
    }

    pub fn to_json(self) -> PayloadJson<'a> {
        let binary = PayloadContent::PayloadBase64(self.bytes);
        PayloadJson {
            content: str::from_utf8(self.bytes).map_or(binary, PayloadContent::Payload),
            size: (self.bytes.len() < self.size).then_some(self.size),
        }
    }
}

/// Adds `payload`, or `payloadBase64` for one that is not UTF-8.
pub fn put_payload(object: &mut Object, payload: &[u8]) {
    match str::from_utf8(payload) {
        Ok(text) => object.put("payload", text),
        Err(_) => object.put("payloadBase64", BASE64_STANDARD.encode(payload)),
    };
}

fn base64<S: Serializer>(bytes: &[u8], serializer: S) -> std::result::Result<S::Ok, S::Error> {
    serializer.collect_str(&Base64Display::new(bytes, &BASE64_STANDARD))
}

/// Writes messages as `history/read` shows them.
#[derive(Default)]
pub struct MessageWriter {
    json: Vec<u8>,
    /// The last time that was written, and its JSON. Neighbours in the log often share one.
    time: Option<(u64, Vec<u8>)>,
}

impl MessageWriter {
    /// `wall` is the Unix time that the message shows.
    pub fn write(&mut self, message: &Message<'_>, wall: u64) -> &[u8] {
        self.write_start(message, wall, PayloadStart::of(message.payload, None))
    }

    /// Shows `start` in place of the message's own payload.
    pub fn write_start(
        &mut self,
        message: &Message<'_>,
        wall: u64,
        start: PayloadStart<'_>,
    ) -> &[u8] {
        self.time.take_if(|(last, _)| *last != wall);
        let (_, time) = (self.time).get_or_insert_with(|| (wall, to_json(&WallTime(wall))));
        self.json.clear();
        let shown = MessageJson {
            offset: message.offset,
            time: Encoded::new(time),
            topic: message.topic,
            qos: message.qos,
            payload: start.to_json(),
            origin_time: origin_time(message.properties),
        };
        write_json(&mut self.json, &shown);
        &self.json
    }
}
