//! Taking passwords out of a request before it is ordered, and so before it can be stored.
//!
//! The node that takes a `user/*` request orders a copy in its place. The copy is refused for the
//! same faults as the original, but has the values only of fields that hold no secret. A note in
//! front of those has the password's hash, and what else only that node knows.

use serde::{Deserialize, Serialize};

use super::fields::{Fields, unquote};
use super::users::{MAX_PASSWORD_LEN, SetUser};
use super::{Action, UserOp, table};
use crate::auth::NewPassword;

/// The op that may need a hash.
pub const SET_USER: &str = "user/set";
const USER_OPS: &str = "user/";
/// The name of the note's member. A client's own comes second, and is refused as an unknown field.
const NOTE: &str = "$note";

#[derive(Debug, Default, Deserialize, Serialize)]
pub struct ProposerNote {
    /// The text of the new password's hash.
    pub hash: Option<String>,
    /// Whether the user's name is in the password file.
    pub is_in_file: bool,
    /// Whether a stored password is the only way to prove that name.
    #[serde(default)]
    pub needs_stored_password: bool,
    /// If the request is about its own caller, the admins who are in the password file.
    pub admins_in_file: Vec<String>,
}

impl ProposerNote {
    /// A request that has not been scrubbed gets an empty one.
    pub(super) fn take(op: &str, fields: &mut Fields<'_>) -> Self {
        let json = op
            .starts_with(USER_OPS)
            .then(|| fields.take(NOTE))
            .flatten();
        (json.and_then(|it| serde_json::from_str(it.get()).ok())).unwrap_or_default()
    }

    pub(super) fn attach_to(self, mut action: Action) -> Action {
        if let Action::User(UserOp::Set(_, _, note) | UserOp::Delete(_, note)) = &mut action {
            *note = self;
        }
        action
    }
}

/// A request that may hold a password.
pub struct SensitiveRequest<'a> {
    op: &'a str,
    /// It is `None` if the payload is no JSON object.
    fields: Option<Fields<'a>>,
}

impl<'a> SensitiveRequest<'a> {
    /// An unknown op counts too, since it may be `user/set` misspelt.
    pub fn of(op: &'a str, payload: &'a [u8]) -> Option<Self> {
        (op.starts_with(USER_OPS) || table::find(op).is_none()).then(|| Self {
            op,
            fields: Fields::parse(payload).ok(),
        })
    }

    /// The name of the user that it is about, if it is valid.
    pub fn user(&self) -> Option<String> {
        let name = self.fields.as_ref()?.peek("name")?;
        Some(unquote(name).as_deref().unwrap_or(name).to_owned())
    }

    /// What has to be hashed for it, if it is valid.
    pub fn into_new_password(self) -> Option<NewPassword> {
        let mut fields = self.fields.filter(|_| self.op == SET_USER)?;
        fields.take("replyTo");
        fields.take("requestId");
        fields.read::<SetUser>(SET_USER).ok()?.into_new_password()
    }

    /// The payload to order.
    pub fn scrub(&self, note: &ProposerNote) -> Vec<u8> {
        let Some(fields) = &self.fields else {
            return b"[]".to_vec();
        };
        let known = table::find(self.op).map_or(&[][..], |spec| spec.fields());
        let note = serde_json::to_string(note).expect("plain data always serializes");
        let mut copy = format!("{{\"{NOTE}\":{note}");
        for (name, json) in fields.members() {
            let json = match name {
                "password" => match unquote(json).map(|password| password.len()) {
                    Some(1..=MAX_PASSWORD_LEN) => "\"*\"",
                    Some(_) => "\"\"",
                    None if json == "null" => json,
                    None => "false",
                },
                // Someone may take this for the place of the password.
                "generatePassword" if !matches!(json, "true" | "false" | "null") => "0",
                "replyTo" | "requestId" => json,
                _ if known.contains(&name) => json,
                _ => "null",
            };
            copy.extend([",", &serde_json::Value::from(name).to_string(), ":", json]);
        }
        copy.push('}');
        copy.into_bytes()
    }
}
