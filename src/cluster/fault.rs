//! What can go wrong with the engine, and how long to put up with it.

use std::collections::HashSet;
use std::fmt::Display;
use std::time::{Duration, Instant};

use async_nats::jetstream::{self, ErrorCode};

use crate::log;

pub(super) const RETRY_AFTER: Duration = Duration::from_millis(250);
const REMIND_AFTER: Duration = Duration::from_secs(30);
/// A server that has just started, or just become the leader, may answer from an older state.
const BELIEVE_AFTER: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    /// Worth another try, for as long as it takes.
    #[error("{0}")]
    Passing(String),
    /// The folder and the stream do not go together. It is final if it lasts.
    #[error("{0}")]
    Mismatch(String),
    #[error("{0}")]
    Final(String),
}

impl Fault {
    pub(super) fn passing(cause: impl Display) -> Self {
        Self::Passing(cause.to_string())
    }

    pub fn fatal(cause: impl Display) -> Self {
        Self::Final(cause.to_string())
    }
}

impl From<log::Error> for Fault {
    fn from(error: log::Error) -> Self {
        Self::fatal(error)
    }
}

impl From<jetstream::Error> for Fault {
    fn from(error: jetstream::Error) -> Self {
        match error.error_code() {
            ErrorCode::JETSTREAM_NOT_ENABLED | ErrorCode::JETSTREAM_NOT_ENABLED_FOR_ACCOUNT => {
                Self::Final(format!(
                    "NATS has no JetStream for this account: enable it there ({error})"
                ))
            }
            ErrorCode::STREAM_REPLICAS_NOT_SUPPORTED => Self::fatal(
                "NATS is a single server: cluster three of them, or set cluster.replicas = 1",
            ),
            _ => Self::Passing(format!("JetStream answers: {error}")),
        }
    }
}

/// Follows one series of tries.
#[derive(Default)]
pub(super) struct Patience {
    mismatched_since: Option<Instant>,
    /// The causes logged since `reminded_at`.
    reported: HashSet<String>,
    reminded_at: Option<Instant>,
}

impl Patience {
    /// Returns when it is time for the next try, or with the fault if there is to be none.
    pub async fn bear(&mut self, fault: Fault) -> Result<(), Fault> {
        self.note(fault)?;
        tokio::time::sleep(RETRY_AFTER).await;
        Ok(())
    }

    pub fn note(&mut self, fault: Fault) -> Result<(), Fault> {
        match fault {
            Fault::Final(_) => return Err(fault),
            Fault::Mismatch(cause) => {
                let since = self.mismatched_since.get_or_insert_with(Instant::now);
                if since.elapsed() >= BELIEVE_AFTER {
                    return Err(Fault::Final(cause));
                }
            }
            Fault::Passing(cause) => {
                self.mismatched_since = None;
                if (self.reminded_at).is_none_or(|at| at.elapsed() >= REMIND_AFTER) {
                    self.reminded_at = Some(Instant::now());
                    self.reported.clear();
                }
                if self.reported.insert(cause.clone()) {
                    tracing::warn!(?cause, "waiting for the cluster");
                }
            }
        }
        Ok(())
    }
}
