//! Requests and replies as JSON, the same over MQTT and HTTP.
//!
//! [`OPS`] lists every op with the types of its request and reply. Parsing yields an [`Action`] that
//! is valid in itself. Whether it is allowed, and what comes of it, is for the broker to say.

mod bridges;
mod cluster;
mod erasure;
mod export;
mod fields;
mod groups;
mod history;
mod keys;
mod messages;
pub mod openapi;
mod payload;
mod reply;
mod retained;
mod rooms;
mod scripts;
mod scrub;
mod services;
mod sessions;
mod status;
mod summary;
mod table;
#[cfg(test)]
mod tests;
mod txn;
mod users;
mod values;

pub use bridges::*;
pub use cluster::*;
pub use erasure::*;
pub use export::{Export, ExportFormat, ExportOptions, ExportedRows, RowLayout, RowWriter};
pub use fields::excerpt;
pub use groups::*;
pub use history::*;
pub use messages::*;
pub use payload::number_in;
pub use reply::{Deleted, Done, Reply};
pub use retained::*;
pub use scripts::*;
pub use scrub::{ProposerNote, SET_USER, SensitiveRequest};
pub use sessions::*;
pub use status::*;
pub use table::{OPS, OpSpec};
pub use users::*;

use crate::store::{Code, Json, Op, Result, Watch};
use fields::Fields;
use table::OpRequest;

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
    Erase(EraseOp),
    Retained(RetainedOp),
    Session(SessionOp),
    Group(GroupOp),
    Script(ScriptOp),
    Status,
    ClusterStatus,
    Bridge(BridgeOp),
    User(UserOp),
}

impl Action {
    /// Whether this kind of action never changes anything.
    pub fn only_reads(&self) -> bool {
        if let Self::User(op) = self {
            return op.only_reads();
        }

        matches!(
            self,
            Self::Wait { .. }
                | Self::Bridge(BridgeOp::List)
                | Self::ClusterStatus
                | Self::History(_)
                | Self::Status
                | Self::Erase(EraseOp {
                    is_dry_run: true,
                    ..
                })
                | Self::Retained(RetainedOp::List { .. })
                | Self::Group(GroupOp::List(_))
                | Self::Session(
                    SessionOp::Get { .. } | SessionOp::List(_) | SessionOp::Events { .. }
                )
                | Self::Store(
                    Op::Get { .. }
                        | Op::List { .. }
                        | Op::ListInstances { .. }
                        | Op::ListRooms { .. }
                )
        )
    }
}

/// A request, or as much of one as it takes to say what is wrong with it.
#[derive(Debug)]
pub struct Request {
    /// The op's entry in the table, or `None` for an unknown op.
    pub spec: Option<&'static OpSpec>,
    pub id: Option<Json>,
    pub reply_to: Option<Result<String>>,
    /// Its fields as the broker's log may show them, if the op can take an admin.
    pub summary: Option<Box<str>>,
    pub action: Result<Action>,
}

impl Request {
    /// Reads the JSON object that was sent to `op`.
    pub fn parse(op: &str, payload: &[u8]) -> Self {
        let spec = table::find(op);
        let known = || {
            spec.ok_or_else(|| Code::NotFound.because(format!("there is no op {:?}", excerpt(op))))
        };
        let mut fields = match Fields::parse(payload) {
            Ok(fields) => fields,
            Err(error) => {
                return Self {
                    spec,
                    id: None,
                    reply_to: None,
                    summary: None,
                    action: known().and(Err(error)),
                };
            }
        };
        let reply_to = fields.take_text("replyTo").transpose();
        let id = fields
            .take("requestId")
            .map(|raw| Json::new(raw, "requestId"));
        let id = id.transpose().and_then(|id| match id {
            Some(id) if id.as_bytes().len() > MAX_REQUEST_ID_LEN => Err(Code::TooLarge.because(
                format!("requestId is longer than {MAX_REQUEST_ID_LEN} bytes"),
            )),
            id => Ok(id),
        });
        let note = ProposerNote::take(op, &mut fields);
        let may_take_admin = |it: &&OpSpec| it.is_for_admins || it.name.starts_with("session/");
        let summary = spec
            .filter(may_take_admin)
            .map(|_| summary::summary(&fields));
        let action = match (&reply_to, &id) {
            (Some(Err(error)), _) | (_, Err(error)) => Err(error.clone()),
            _ => known()
                .and_then(|spec| spec.parse(&mut fields))
                .map(|it| note.attach_to(it)),
        };
        Self {
            spec,
            id: id.ok().flatten(),
            summary,
            reply_to,
            action,
        }
    }
}

/// Builds a request's JSON from the parts of a URL, and from a body that is the `value`.
pub fn compose(texts: &[(String, String)], value: Option<&[u8]>) -> Result<Vec<u8>> {
    let value = value.map(fields::parse_value).transpose()?;
    let quote = |text: &str| serde_json::Value::from(text).to_string();
    let members = texts
        .iter()
        .map(|(name, text)| match (name.as_str(), text.parse::<bool>()) {
            // This is the only field of a key's ops that does not take a string.
            ("ephemeral", Ok(flag)) => format!("{}:{flag}", quote(name)),
            _ => format!("{}:{}", quote(name), quote(text)),
        });
    let members: Vec<_> = members
        .chain(value.map(|value| format!("\"value\":{value}")))
        .collect();
    Ok(format!("{{{}}}", members.join(",")).into_bytes())
}
