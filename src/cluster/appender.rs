//! Appending entries, and knowing when to send them again.
//!
//! An entry counts only once it has been read back. JetStream's acknowledgements serve only to tell
//! an entry that may be lost from one that this node has yet to reach.

use std::time::{Duration, Instant};

use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::response::Response;
use async_nats::{Subject, Subscriber};
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt};
use serde::de::IgnoredAny;

use super::fault::Backoff;
use super::health::Service;
use super::{EntryStream, Fault};

const RESEND_ACKNOWLEDGED: Duration = Duration::from_secs(5);
/// The wait grows while NATS is full.
const RESEND_UNACKNOWLEDGED: Backoff = Backoff {
    shortest: Duration::from_millis(750),
    longest: RESEND_ACKNOWLEDGED,
    divisor: 4,
};
const REPORT_INTERVAL: Duration = Duration::from_secs(10);

/// How JetStream says that a server, the account or the stream is at its limit.
const NO_ROOM: [ErrorCode; 4] = [
    ErrorCode::INSUFFICIENT_RESOURCES,
    ErrorCode::STORAGE_RESOURCES_EXCEEDED,
    ErrorCode::ACCOUNT_RESOURCES_EXCEEDED,
    ErrorCode::STREAM_STORE_FAILED,
];

pub struct Appender {
    stream: EntryStream,
    subject: Subject,
    inbox: Subject,
    answers: Subscriber,
    unacknowledged: usize,
    /// The oldest entry that was unconfirmed at the last look, and since when it has been.
    oldest: Option<((u64, u64), Instant)>,
    reported_at: Option<Instant>,
}

impl Appender {
    pub async fn new(stream: &EntryStream) -> Result<Self, Fault> {
        // What an earlier appender was left waiting for is no longer owed.
        stream.nats.note_success(Service::Appends);
        let client = &stream.nats.client;
        let inbox = Subject::from(client.new_inbox());
        Ok(Self {
            answers: (client.subscribe(inbox.clone()).await).map_err(Fault::fatal)?,
            subject: stream.nats.entries_subject().into(),
            stream: stream.clone(),
            inbox,
            unacknowledged: 0,
            oldest: None,
            reported_at: None,
        })
    }

    /// Sends an entry, which may be lost or arrive twice.
    pub async fn send(&mut self, entry: Bytes) {
        self.unacknowledged += 1;
        let nats = &self.stream.nats;
        // What the client queued while it was away would be stale when it arrived.
        if nats.is_connected() {
            let (subject, inbox) = (self.subject.clone(), self.inbox.clone());
            let sent = nats.client.publish_with_reply(subject, inbox, entry);
            if let Err(error) = sent.await {
                self.report(&error.to_string());
            }
        }
    }

    /// Sends entries again. Their wait starts now, since the check before may have taken as long as
    /// an election, which is not the server's fault.
    pub async fn resend(&mut self, entries: Vec<Bytes>) {
        for entry in entries {
            self.send(entry).await;
        }
        if let Some((_, since)) = &mut self.oldest {
            *since = Instant::now();
        }
    }

    /// Whether the entries that have not been read back must be sent again. Call it a few times a
    /// second, with the incarnation and number of the oldest.
    pub fn is_resend_due(&mut self, oldest: Option<(u64, u64)>) -> bool {
        self.count_answers();
        let full_for = self.stream.nats.health.full_for(Instant::now());
        let max_wait = match self.unacknowledged {
            0 => RESEND_ACKNOWLEDGED,
            _ => RESEND_UNACKNOWLEDGED.pause(full_for.unwrap_or_default()),
        };
        let is_due = match self.oldest.filter(|&(entry, _)| Some(entry) == oldest) {
            Some((_, since)) if since.elapsed() < max_wait => return false,
            unchanged => unchanged.is_some(),
        };
        if is_due && self.unacknowledged > 0 && full_for.is_none() {
            (self.stream.nats).blame(Service::Appends, "entries are not acknowledged");
        }
        if is_due || oldest.is_none() {
            self.unacknowledged = 0;
        }
        self.oldest = oldest.map(|entry| (entry, Instant::now()));
        is_due
    }

    fn count_answers(&mut self) {
        while let Some(Some(answer)) =
            tokio::task::coop::unconstrained(self.answers.next()).now_or_never()
        {
            let nats = &self.stream.nats;
            match serde_json::from_slice::<Response<IgnoredAny>>(&answer.payload) {
                Ok(Response::Ok(_)) => {
                    nats.note_success(Service::Appends);
                    self.unacknowledged = self.unacknowledged.saturating_sub(1);
                }
                Ok(Response::Err { error }) if NO_ROOM.contains(&error.error_code()) => {
                    nats.note_success(Service::Appends);
                    nats.health.note_full(&error.to_string(), Instant::now());
                }
                Ok(Response::Err { error }) => self.report(&error.to_string()),
                Err(_) => self.report("the stream has no leader"),
            }
        }
    }

    fn report(&mut self, cause: &str) {
        if (self.reported_at).is_none_or(|at| at.elapsed() >= REPORT_INTERVAL) {
            self.reported_at = Some(Instant::now());
            tracing::warn!(
                ?cause,
                "NATS did not take an entry, which will be sent again"
            );
        }
    }
}
