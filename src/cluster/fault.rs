//! What can go wrong with NATS, and how long to retry.

use std::collections::HashSet;
use std::fmt::Display;
use std::time::{Duration, Instant};

use async_nats::jetstream::{self, ErrorCode};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::sleep;

use crate::log;

/// Tries stay close for as long as an election may take, and then spread out.
const RETRIES: Backoff = Backoff {
    shortest: Duration::from_millis(250),
    longest: Duration::from_secs(2),
    divisor: 32,
};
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
    let mut pause = std::pin::pin!(sleep(RETRIES.shortest));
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

/// Pauses that grow with how long a fault has lasted.
pub(super) struct Backoff {
    pub shortest: Duration,
    pub longest: Duration,
    /// Between those bounds, a pause is the fault's age divided by this. With 1, pauses double.
    pub divisor: u32,
}

impl Backoff {
    pub fn pause(&self, lasted: Duration) -> Duration {
        (lasted / self.divisor).clamp(self.shortest, self.longest)
    }
}

/// An unbroken run of failures. A success replaces it with the default.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Streak(Option<Instant>);

impl Streak {
    /// Notes a failure, and returns how long ago the first one was.
    pub fn extend(&mut self, now: Instant) -> Duration {
        now - *self.0.get_or_insert(now)
    }

    /// The same time, or `None` if nothing has failed.
    pub fn lasted(&self, now: Instant) -> Option<Duration> {
        self.0.map(|since| now - since)
    }
}

/// The state of one series of retries.
#[derive(Default)]
pub(super) struct Retry {
    failures: Streak,
    mismatches: Streak,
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

    fn pause(&self) -> Duration {
        RETRIES.pause(self.failures.lasted(Instant::now()).unwrap_or_default())
    }

    pub fn note(&mut self, fault: Fault) -> Result<(), Fault> {
        self.failures.extend(Instant::now());
        match fault {
            Fault::Final(_) => return Err(fault),
            Fault::Mismatch(cause) => {
                if self.mismatches.extend(Instant::now()) >= BELIEVE_AFTER {
                    return Err(Fault::Final(cause));
                }
            }
            Fault::Transient(_) | Fault::Incomparable => {
                let cause = fault.to_string();
                self.mismatches = Streak::default();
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
