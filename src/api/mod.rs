//! Requests and replies as JSON, the same over MQTT and HTTP.
//!
//! [`OPS`] lists every op with its fields. Parsing yields an [`Action`] that is valid in itself;
//! whether it is allowed, and what comes of it, is for the broker and the store to say.

mod fields;
mod keys;
mod messages;
mod reply;
mod rooms;
mod services;
mod sessions;
mod table;
#[cfg(test)]
mod tests;

use serde_json::value::RawValue;

pub use messages::HistoryOp;
pub use reply::Reply;
pub use sessions::SessionOp;
pub use table::{OPS, OpSpec};

use crate::store::{Code, Json, Op, Result, Watch};
use fields::{Fields, excerpt};

/// What the topic of a request starts with.
pub const REQUEST_PREFIX: &str = "$request/";

/// The largest `requestId`, in bytes.
const MAX_REQUEST_ID_LEN: usize = 4096;

#[derive(Debug)]
pub enum Action {
    Store(Op),
    /// Runs `op` once `watch` has happened, or else after `timeout` milliseconds.
    Wait {
        op: Op,
        watch: Watch,
        timeout: u64,
    },
    History(HistoryOp),
    Session(SessionOp),
}

/// A request, or as much of one as it takes to say what is wrong with it.
#[derive(Debug)]
pub struct Request {
    /// `None` for an unknown op.
    pub spec: Option<&'static OpSpec>,
    pub id: Option<Json>,
    pub reply_to: Option<Result<String>>,
    pub action: Result<Action>,
}

impl Request {
    /// Reads the JSON object that was sent to `op`.
    pub fn parse(op: &str, payload: &[u8]) -> Self {
        Self::new(op, Fields::parse(payload))
    }

    /// Reads a request that came in pieces: text from a URL, and perhaps a body that is the `value`.
    pub fn from_parts(op: &str, texts: &[(String, String)], value: Option<&[u8]>) -> Self {
        let as_json = |(name, text): &(String, String)| {
            let json = match (name.as_str(), text.parse::<bool>()) {
                ("ephemeral", Ok(flag)) => serde_json::value::to_raw_value(&flag),
                _ => serde_json::value::to_raw_value(text),
            };
            json.expect("plain data always serializes")
        };
        let values: Vec<Box<RawValue>> = texts.iter().map(as_json).collect();
        let members = texts
            .iter()
            .zip(&values)
            .map(|((name, _), value)| (name.as_str(), &**value));
        let value = value.map(fields::parse_value).transpose();
        Self::new(
            op,
            value.map(|value| {
                Fields::from_members(members.chain(value.map(|value| ("value", value))))
            }),
        )
    }

    fn new(op: &str, fields: Result<Fields<'_>>) -> Self {
        let spec = table::find(op);
        let known = || {
            spec.ok_or_else(|| Code::NotFound.because(format!("there is no op {:?}", excerpt(op))))
        };
        let mut fields = match fields {
            Ok(fields) => fields,
            Err(error) => {
                return Self {
                    spec,
                    id: None,
                    reply_to: None,
                    action: known().and(Err(error)),
                };
            }
        };
        let reply_to = fields.text("replyTo").transpose();
        let id = fields.json("requestId").and_then(|id| match id {
            Some(id) if id.as_bytes().len() > MAX_REQUEST_ID_LEN => Err(Code::TooLarge.because(
                format!("requestId is longer than {MAX_REQUEST_ID_LEN} bytes"),
            )),
            id => Ok(id),
        });
        let action = match (&reply_to, &id) {
            (Some(Err(error)), _) | (_, Err(error)) => Err(error.clone()),
            _ => known().and_then(|spec| spec.parse(&mut fields)),
        };
        Self {
            spec,
            id: id.ok().flatten(),
            reply_to,
            action,
        }
    }
}
