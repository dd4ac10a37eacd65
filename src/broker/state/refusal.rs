//! Saying no to something that is well formed.

use crate::auth::NOT_LET_IN;
use crate::mqtt::Reason;
use crate::store::{Code, Error};

/// Why something is not granted. The connection can go on.
#[derive(Clone, Copy, Debug)]
pub struct Refusal<Why = &'static str> {
    pub reason: Reason,
    pub why: Why,
}

impl Refusal {
    pub const NOT_LET_IN: Self = Self::forbidden(NOT_LET_IN);
    pub const BACKLOG_IS_FULL: Self = Self::quota("a subscriber has reached sessions.max_backlog");

    pub const fn forbidden(why: &'static str) -> Self {
        Self {
            reason: Reason::NOT_AUTHORIZED,
            why,
        }
    }

    pub const fn quota(why: &'static str) -> Self {
        Self {
            reason: Reason::QUOTA_EXCEEDED,
            why,
        }
    }

    pub const fn invalid_filter(why: &'static str) -> Self {
        Self {
            reason: Reason::TOPIC_FILTER_INVALID,
            why,
        }
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        let code = match refusal.reason {
            Reason::NOT_AUTHORIZED => Code::Forbidden,
            Reason::QUOTA_EXCEEDED => Code::Limit,
            _ => Code::BadRequest,
        };
        code.because(refusal.why)
    }
}
