//! Why a request failed.

use schemars::JsonSchema;
use serde::Serialize;

/// The longest line of an error, which leaves room for a message that quotes the longest key.
const MAX_LINE_LEN: usize = 2048;

/// The kinds of failure. Their names are part of the wire format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Code {
    BadRequest,
    Unauthenticated,
    Forbidden,
    NotFound,
    Conflict,
    TooLarge,
    ScriptError,
    Limit,
    Unavailable,
}

impl Code {
    pub const ALL: [Self; 9] = [
        Self::BadRequest,
        Self::Unauthenticated,
        Self::Forbidden,
        Self::NotFound,
        Self::Conflict,
        Self::TooLarge,
        Self::ScriptError,
        Self::Limit,
        Self::Unavailable,
    ];

    pub const fn as_str(self) -> &'static str {
        match self {
            Self::BadRequest => "bad-request",
            Self::Unauthenticated => "unauthenticated",
            Self::Forbidden => "forbidden",
            Self::NotFound => "not-found",
            Self::Conflict => "conflict",
            Self::TooLarge => "too-large",
            Self::ScriptError => "script-error",
            Self::Limit => "limit",
            Self::Unavailable => "unavailable",
        }
    }

    /// Makes an error of this kind.
    pub fn because(self, message: impl Into<String>) -> Error {
        Error {
            code: self,
            message: message.into(),
        }
    }
}

/// A failed request. Unless the code is `Unavailable` or a script returned it, nothing has changed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}: {message}", code.as_str())]
pub struct Error {
    pub code: Code,
    pub message: String,
}

impl Error {
    /// The message as one short line, for a log or a reason string. A script's can hold anything.
    pub fn one_line(&self) -> String {
        let text = self.to_string();
        let mut line = String::new();
        for c in text[..text.floor_char_boundary(MAX_LINE_LEN)].chars() {
            match c {
                '"' | '\'' | '\\' => line.push(c),
                _ => line.extend(c.escape_debug()),
            }
        }
        line
    }

    /// Says which item of a transaction's list the error is about.
    pub fn within(self, list: &str, index: usize) -> Self {
        self.code
            .because(format!("{list}[{index}]: {}", self.message))
    }
}

pub type Result<T> = std::result::Result<T, Error>;
