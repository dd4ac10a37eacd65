//! Replies, encoded once and shared by everyone who gets the same one.

use std::slice;

use bytes::Bytes;
use schemars::JsonSchema;
use serde::Serialize;

use super::keys::KeyList;
use super::messages::PublishedAt;
use super::rooms::{RoomList, RoomReply};
use super::services::{InstanceList, RegisteredAs};
use super::txn::TxnResults;
use super::users::GeneratedPassword;
use crate::log::Offset;
use crate::mqtt::Reason;
use crate::store::{Code, Encoded, EntryJson, Error, Json, OpOutcome, to_json, write_json};

#[derive(Serialize, JsonSchema)]
pub(super) struct SuccessReply {
    #[schemars(extend("const" = true))]
    ok: bool,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct FailureReply<'a> {
    #[schemars(extend("const" = false))]
    ok: bool,
    error: ErrorJson<'a>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Error")]
struct ErrorJson<'a> {
    code: Code,
    message: &'a str,
    /// It is true if a script returned this error, and its changes hold.
    #[serde(skip_serializing_if = "Option::is_none")]
    committed: Option<bool>,
}

/// What any reply may end with.
#[derive(Default, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct ReplyEnding<'a> {
    /// It is true if a wait ended at its `waitTimeout`.
    #[serde(skip_serializing_if = "Option::is_none")]
    timed_out: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    request_id: Option<Encoded<'a>>,
}

/// The reply of an op that has nothing more to say.
#[derive(Serialize, JsonSchema)]
pub struct Done {}

#[derive(Serialize, JsonSchema)]
pub struct Deleted {
    /// It is false if there was nothing to delete.
    pub deleted: bool,
}

/// A reply without its `requestId`. Cloning it copies no JSON.
#[derive(Clone, Debug)]
pub struct Reply {
    body: Bytes,
    verdict: ReplyKind,
}

#[derive(Clone, Debug)]
enum ReplyKind {
    Done,
    /// The request changed something.
    Written,
    /// It made a password, which the reply holds.
    Generated,
    AbsentKey,
    Failed(Error),
    /// A script returned this error, and its changes hold.
    Committed(Error),
}

impl Reply {
    /// A success. `fields` is the type that its op names as its reply.
    pub fn success(fields: &impl Serialize) -> Self {
        Self {
            body: success_json(fields).into(),
            verdict: ReplyKind::Done,
        }
    }

    pub fn done() -> Self {
        Self::success(&Done {})
    }

    /// Encodes an outcome. `offsets` has an item for each message that the op published, which is
    /// `None` if the message is not in history.
    pub fn of(outcome: &OpOutcome, offsets: &[Option<Offset>], has_timed_out: bool) -> Self {
        let ending = ReplyEnding {
            timed_out: has_timed_out.then_some(true),
            ..ReplyEnding::default()
        };
        Self {
            body: join_objects(outcome_json(outcome, &mut offsets.iter()), &ending).into(),
            verdict: match outcome {
                OpOutcome::Absent(_) => ReplyKind::AbsentKey,
                _ => ReplyKind::Done,
            },
        }
    }

    /// Wraps a reply from another node, assuming that its request changed something.
    pub fn relayed(body: &[u8]) -> Self {
        Self {
            body: Bytes::copy_from_slice(body),
            verdict: ReplyKind::Written,
        }
    }

    /// The reply to a script that ran to its end, and returned an error.
    pub fn committed(error: Error) -> Self {
        Self {
            body: failure_json(&error, Some(true)),
            verdict: ReplyKind::Committed(error),
        }
    }

    /// Notes whether the request changed anything.
    #[must_use]
    pub fn after_writing(mut self, has_written: bool) -> Self {
        if has_written {
            self.verdict = ReplyKind::Written;
        }
        self
    }

    /// Adds a generated password to the reply of a `user/set`, if that succeeded.
    #[must_use]
    pub fn with_password(self, password: Option<String>) -> Self {
        let Some(password) = password.filter(|_| self.error().is_none()) else {
            return self;
        };
        Self {
            body: join_objects(self.body.into(), &GeneratedPassword { password }).into(),
            verdict: ReplyKind::Generated,
        }
    }

    pub fn holds_password(&self) -> bool {
        matches!(self.verdict, ReplyKind::Generated)
    }

    /// The error to send in place of this reply. Only `unavailable` admits that a write happened.
    #[must_use]
    pub fn withheld(&self, code: Code, why: &str) -> Self {
        match self.verdict {
            ReplyKind::Written | ReplyKind::Generated | ReplyKind::Committed(_) => {
                Code::Unavailable.because(format!(
                    "the request succeeded, but its reply is withheld: {why}"
                ))
            }
            _ => code.because(format!("the reply is withheld: {why}")),
        }
        .into()
    }

    pub fn size(&self) -> usize {
        self.body.len()
    }

    /// Whether nothing else keeps its body in memory.
    pub fn is_unique(&self) -> bool {
        self.body.is_unique()
    }

    pub fn shares_memory_with(&self, other: &Self) -> bool {
        self.body.as_ptr() == other.body.as_ptr()
    }

    pub fn error(&self) -> Option<&Error> {
        match &self.verdict {
            ReplyKind::Failed(error) | ReplyKind::Committed(error) => Some(error),
            _ => None,
        }
    }

    /// Whether this reply answers a `kv/get` that found no key.
    pub fn is_absent_key(&self) -> bool {
        matches!(self.verdict, ReplyKind::AbsentKey)
    }

    /// The JSON to send, which is a copy only if there is an id to echo.
    pub fn encode(&self, request_id: Option<&Json>) -> Bytes {
        let Some(id) = request_id else {
            return self.body.clone();
        };
        let ending = ReplyEnding {
            request_id: Some(Encoded::new(id.as_bytes())),
            ..ReplyEnding::default()
        };
        // Growing by doubling would take twice the memory that a large reply is counted for.
        let mut body = Vec::with_capacity(self.size() + id.as_bytes().len() + 16);
        body.extend_from_slice(&self.body);
        join_objects(body, &ending).into()
    }

    pub fn http_status(&self) -> u16 {
        self.error().map_or(200, |error| http_status(error.code))
    }

    /// The reason code that acknowledges a request with no reply topic.
    pub fn mqtt_reason(&self) -> Reason {
        match self.error().map(|error| error.code) {
            None => Reason::SUCCESS,
            Some(Code::Forbidden) => Reason::NOT_AUTHORIZED,
            Some(Code::BadRequest) => Reason::PAYLOAD_FORMAT_INVALID,
            Some(Code::TooLarge | Code::Limit) => Reason::QUOTA_EXCEEDED,
            Some(_) => Reason::IMPLEMENTATION_SPECIFIC_ERROR,
        }
    }
}

impl From<Error> for Reply {
    fn from(error: Error) -> Self {
        Self {
            body: failure_json(&error, None),
            verdict: ReplyKind::Failed(error),
        }
    }
}

fn failure_json(error: &Error, committed: Option<bool>) -> Bytes {
    let error = ErrorJson {
        code: error.code,
        message: &error.message,
        committed,
    };
    to_json(&FailureReply { ok: false, error }).into()
}

pub(super) fn http_status(code: Code) -> u16 {
    match code {
        Code::BadRequest => 400,
        Code::Unauthenticated => 401,
        Code::Forbidden => 403,
        Code::NotFound => 404,
        Code::Conflict => 409,
        Code::TooLarge => 413,
        Code::ScriptError => 422,
        Code::Limit => 429,
        Code::Unavailable => 503,
    }
}

/// An object with the members of two others. Serde's `flatten` cannot see into an [`Encoded`].
fn join_objects(mut first: Vec<u8>, second: &impl Serialize) -> Vec<u8> {
    first.pop();
    let seam = first.len();
    write_json(&mut first, second);
    match &first[seam..] {
        b"{}" => _ = first.remove(seam),
        _ => first[seam] = b',',
    }
    first
}

fn success_json(fields: &impl Serialize) -> Vec<u8> {
    join_objects(to_json(&SuccessReply { ok: true }), fields)
}

fn outcome_json(outcome: &OpOutcome, offsets: &mut slice::Iter<'_, Option<Offset>>) -> Vec<u8> {
    match *outcome {
        OpOutcome::Entry(ref entry) | OpOutcome::Absent(ref entry) => {
            success_json(&Encoded::<EntryJson>::new(entry))
        }
        OpOutcome::Entries { ref page, revision } => success_json(&KeyList {
            entries: page.items(),
            more: page.has_more(),
            revision,
        }),
        OpOutcome::Branch {
            succeeded,
            ref results,
        } => {
            let steps = Vec::from_iter(results.iter().map(|it| outcome_json(it, offsets)));
            let results = steps.iter().map(|it| Encoded::new(it)).collect();
            success_json(&TxnResults { succeeded, results })
        }
        OpOutcome::Published => success_json(&PublishedAt {
            offset: offsets.next().copied().flatten(),
        }),
        OpOutcome::Registered {
            ref service,
            ref instance,
        } => success_json(&RegisteredAs {
            service: service.as_str(),
            instance: instance.as_str(),
        }),
        OpOutcome::Instances { ref page, revision } => success_json(&InstanceList {
            instances: page.items(),
            more: page.has_more(),
            revision,
        }),
        OpOutcome::Deleted(deleted) => success_json(&Deleted { deleted }),
        OpOutcome::Room { ref room, created } => success_json(&RoomReply {
            created,
            room: Encoded::new(room),
        }),
        OpOutcome::Rooms(ref page) => success_json(&RoomList {
            rooms: page.items(),
            more: page.has_more(),
        }),
    }
}
