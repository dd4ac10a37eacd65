//! Replies, encoded once and shared by everyone who gets the same one.

use bytes::Bytes;

use crate::log::Offset;
use crate::mqtt::Reason;
use crate::store::json::{self, Object};
use crate::store::{Code, Error, Json, ListPage, OpOutcome};

/// A reply without its `requestId`. Cloning it copies no JSON.
#[derive(Clone, Debug)]
pub struct Reply {
    body: Bytes,
    verdict: Verdict,
}

#[derive(Clone, Debug)]
enum Verdict {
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
    /// A success, with the fields that `fill` adds.
    pub fn success(fill: impl FnOnce(&mut Object<'_>)) -> Self {
        let body = json::object(|reply| fill(reply.put("ok", true)));
        Self {
            body: body.into(),
            verdict: Verdict::Done,
        }
    }

    /// Encodes an outcome. `offsets` has an item for each message that the op published, which is
    /// `None` if the message is not in history.
    pub fn of(outcome: &OpOutcome, offsets: &[Option<Offset>], has_timed_out: bool) -> Self {
        let mut reply = Self::success(|reply| {
            fill(reply, outcome, &mut offsets.iter());
            if has_timed_out {
                reply.put("timedOut", true);
            }
        });
        if let OpOutcome::Absent(_) = outcome {
            reply.verdict = Verdict::AbsentKey;
        }
        reply
    }

    /// Wraps a reply from another node, assuming that its request changed something.
    pub fn relayed(body: &[u8]) -> Self {
        Self {
            body: Bytes::copy_from_slice(body),
            verdict: Verdict::Written,
        }
    }

    /// The reply to a script that ran to its end, and returned an error.
    pub fn committed(error: Error) -> Self {
        let mut reply = Self::from(error.clone());
        reply.body = failure(&error, |details| _ = details.put("committed", true));
        reply.verdict = Verdict::Committed(error);
        reply
    }

    /// Notes whether the request changed anything.
    #[must_use]
    pub fn after_writing(mut self, has_written: bool) -> Self {
        if has_written {
            self.verdict = Verdict::Written;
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
            body: json::object(|it| _ = it.splice(&self.body).put("password", password)).into(),
            verdict: Verdict::Generated,
        }
    }

    pub fn holds_password(&self) -> bool {
        matches!(self.verdict, Verdict::Generated)
    }

    /// The error to send in place of this reply. Only `unavailable` admits that a write happened.
    #[must_use]
    pub fn withheld(&self, code: Code, why: &str) -> Self {
        match self.verdict {
            Verdict::Written | Verdict::Generated | Verdict::Committed(_) => Code::Unavailable
                .because(format!(
                    "the request succeeded, but its reply is withheld: {why}"
                )),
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
            Verdict::Failed(error) | Verdict::Committed(error) => Some(error),
            _ => None,
        }
    }

    /// Whether this reply answers a `kv/get` that found no key.
    pub fn is_absent_key(&self) -> bool {
        matches!(self.verdict, Verdict::AbsentKey)
    }

    /// The JSON to send, which is a copy only if there is an id to echo.
    pub fn encode(&self, request_id: Option<&Json>) -> Bytes {
        let Some(id) = request_id else {
            return self.body.clone();
        };
        let open = &self.body[..self.body.len() - 1];
        [open, b",\"requestId\":", id.as_bytes(), b"}"]
            .concat()
            .into()
    }

    pub fn http_status(&self) -> u16 {
        match self.error().map(|error| error.code) {
            None => 200,
            Some(Code::BadRequest) => 400,
            Some(Code::Unauthenticated) => 401,
            Some(Code::Forbidden) => 403,
            Some(Code::NotFound) => 404,
            Some(Code::Conflict) => 409,
            Some(Code::TooLarge) => 413,
            Some(Code::ScriptError) => 422,
            Some(Code::Limit) => 429,
            Some(Code::Unavailable) => 503,
        }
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
            body: failure(&error, |_| {}),
            verdict: Verdict::Failed(error),
        }
    }
}

/// The body of a failure. `add` may put more members into its `error`.
fn failure(error: &Error, add: impl FnOnce(&mut Object<'_>)) -> Bytes {
    let body = json::object(|reply| {
        Object::write(reply.put("ok", false).name("error"), |details| {
            add(details
                .put("code", error.code.as_str())
                .put("message", &error.message));
        });
    });
    body.into()
}

fn fill(
    reply: &mut Object<'_>,
    outcome: &OpOutcome,
    offsets: &mut std::slice::Iter<'_, Option<Offset>>,
) {
    match outcome {
        OpOutcome::Entry(entry) | OpOutcome::Absent(entry) => reply.splice(entry),
        OpOutcome::Entries { page, revision } => {
            list(reply, "entries", page).put("revision", revision)
        }
        OpOutcome::Branch { succeeded, results } => {
            reply
                .put("succeeded", succeeded)
                .array("results", results, |out, result| {
                    Object::write(out, |step| fill(step.put("ok", true), result, offsets));
                })
        }
        OpOutcome::Published => match offsets.next() {
            Some(Some(offset)) => reply.put("offset", offset),
            _ => reply,
        },
        OpOutcome::Registered { service, instance } => reply
            .put("service", service.as_str())
            .put("instance", instance.as_str()),
        OpOutcome::Instances { page, revision } => {
            list(reply, "instances", page).put("revision", revision)
        }
        OpOutcome::Deleted(deleted) => reply.put("deleted", deleted),
        OpOutcome::Room {
            room,
            created: Some(created),
        } => reply.put("created", created).raw("room", room),
        OpOutcome::Room {
            room,
            created: None,
        } => reply.raw("room", room),
        OpOutcome::Rooms(page) => list(reply, "rooms", page),
    };
}

fn list<'r, 'o>(
    reply: &'r mut Object<'o>,
    name: &'static str,
    page: &ListPage,
) -> &'r mut Object<'o> {
    reply.raw(name, page.as_json()).put("more", page.has_more())
}
