//! What can go wrong with NATS, and how long to retry.

use std::collections::HashSet;
use std::fmt::Display;
use std::time::{Duration, Instant};

use async_nats::jetstream::{self, ErrorCode};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::sleep;

use crate::log;

const RETRY_AFTER: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const REMIND_AFTER: Duration = Duration::from_secs(30);
/// A server that has just started, or just become the leader, may answer from an older state.
const BELIEVE_AFTER: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    /// The fault may pass, so the call is retried for as long as it takes.
    #[error("{0}")]
    Transient(String),
    /// The folder and the stream do not belong together. This fault is final if it lasts.
    #[error("{0}")]
    Mismatch(String),
    /// A prefix cannot be compared with the stream. It is retried like a transient fault.
    #[error(
        "the stream is damaged, and lacks the entries that this node applied last, so they cannot \
         be compared. If this lasts and other nodes run, start this one on an empty folder"
    )]
    Incomparable,
    #[error("{0}")]
    Final(String),
}

impl Fault {
    pub(super) fn transient(cause: impl Display) -> Self {
        Self::Transient(cause.to_string())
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
            _ => Self::Transient(format!("JetStream answers: {error}")),
        }
    }
}

/// Tries until one try succeeds, or a fault is final.
///
/// Tries overlap, since one that falls to a dead server, or into an election, is never answered.
/// Requests time out, which bounds how many are under way.
pub(super) async fn retry_until_done<T, Try: Future<Output = Result<T, Fault>>>(
    start: impl Fn() -> Try,
) -> Result<T, Fault> {
    let (mut tries, mut retry) = (FuturesUnordered::new(), Retry::default());
    let mut pause = std::pin::pin!(sleep(RETRY_AFTER));
    tries.push(start());
    loop {
        tokio::select! {
            () = &mut pause => {
                tries.push(start());
                pause.set(sleep(retry.pause()));
            }
            Some(tried) = tries.next() => match tried {
                Ok(outcome) => return Ok(outcome),
                Err(fault) => retry.note(fault)?,
            },
        }
    }
}

/// The state of one series of retries.
#[derive(Default)]
pub(super) struct Retry {
    failing_since: Option<Instant>,
    mismatched_since: Option<Instant>,
    /// The causes logged since `reminded_at`.
    reported: HashSet<String>,
    reminded_at: Option<Instant>,
}

impl Retry {
    /// Waits until the next try is due, or returns the fault if there is to be none.
    pub async fn back_off(&mut self, fault: Fault) -> Result<(), Fault> {
        self.note(fault)?;
        sleep(self.pause()).await;
        Ok(())
    }

    /// Tries stay close for as long as an election may take, and then spread out.
    fn pause(&self) -> Duration {
        let lasted = self
            .failing_since
            .map(|it| it.elapsed())
            .unwrap_or_default();
        (lasted / 32).clamp(RETRY_AFTER, LONGEST_PAUSE)
    }

    pub fn note(&mut self, fault: Fault) -> Result<(), Fault> {
        self.failing_since.get_or_insert_with(Instant::now);
        match fault {
            Fault::Final(_) => return Err(fault),
            Fault::Mismatch(cause) => {
                let since = self.mismatched_since.get_or_insert_with(Instant::now);
                if since.elapsed() >= BELIEVE_AFTER {
                    return Err(Fault::Final(cause));
                }
            }
            Fault::Transient(_) | Fault::Incomparable => {
                let cause = fault.to_string();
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
