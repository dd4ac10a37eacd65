//! Reading the stream, entry after entry, by short pulls from this node's own position.
//!
//! The consumer is disposable: it lives in one server's memory, and is told of no progress. If it
//! may have failed, another is made. That can take as long as an election, so the old one is kept
//! meanwhile. Either may read a stream that has lost its tail, so both request a `continuity`
//! check.

use std::future::pending;
use std::pin::Pin;
use std::time::Duration;

use async_nats::{Message, StatusCode, Subscriber};
use bytes::Bytes;
use futures_util::StreamExt;
use serde_json::json;
use tokio::time::{Instant, sleep_until};

use super::damage::Detour;
use super::fault::retry_until_done;
use super::joining::random;
use super::{EntryStream, Fault};

const PULL_EXPIRY: Duration = Duration::from_millis(500);
/// A live consumer ends each pull with a status, so one that says nothing for this long has gone.
const PULL_TIMEOUT: Duration = Duration::from_millis(1500);
/// Nodes write heartbeats, so a consumer with no entry for this long may be on a cut-off server.
const SUSPICIOUS_SILENCE: Duration = Duration::from_secs(4);
/// NATS drops a client that has 64 MiB waiting for it.
const PULL_BYTES: usize = 32 << 20;
/// How long the server keeps a consumer that is not pulled from.
const CONSUMER_EXPIRY: Duration = Duration::from_secs(10);

/// A consumer being created. It gives `None` if the stream has been trimmed past the position.
type PendingConsumer = Pin<Box<dyn Future<Output = Result<Option<Consumer>, Fault>> + Send>>;

pub struct Tail {
    stream: EntryStream,
    applied: u64,
    consumer: Option<Consumer>,
    opening: Option<PendingConsumer>,
    /// The last entry that a consumer has passed over. Up to it, entries are asked for one by one.
    last_missing: u64,
}

struct Consumer {
    subject: String,
    inbox: String,
    messages: Subscriber,
    /// How many messages the current pull may still bring.
    expected: usize,
    pull_ends: Instant,
    last_entry: Instant,
}

impl Tail {
    pub fn after(stream: &EntryStream, applied: u64) -> Self {
        Self {
            stream: stream.clone(),
            applied,
            consumer: None,
            opening: None,
            last_missing: 0,
        }
    }

    /// The next entry and its sequence, or `None` if the stream no longer has it.
    pub async fn next(&mut self) -> Result<Option<(u64, Bytes)>, Fault> {
        loop {
            if self.applied < self.last_missing {
                match self
                    .stream
                    .find_passage(self.applied, self.last_missing)
                    .await?
                {
                    Detour::Entry(entry) => return Ok(Some(self.advance(entry.into()))),
                    Detour::Snapshot => return Ok(None),
                    Detour::None => self.last_missing = 0,
                }
            }
            let Some(consumer) = &mut self.consumer else {
                self.replace_consumer();
                self.consumer = finish(&mut self.opening).await?;
                if self.consumer.is_none() {
                    return Ok(None);
                }
                continue;
            };
            if consumer.expected == 0 {
                consumer.pull(&self.stream).await;
            }
            tokio::select! {
                biased;
                message = consumer.messages.next() => {
                    let message = message.ok_or_else(|| Fault::fatal("the NATS client has stopped"))?;
                    if let Some(entry) = self.receive(message) {
                        return Ok(Some(self.advance(entry)));
                    }
                }
                opened = finish(&mut self.opening) => match opened? {
                    Some(fresh) => *consumer = fresh,
                    None => return Ok(None),
                },
                () = sleep_until(consumer.pull_ends) => {
                    consumer.expected = 0;
                    self.replace_consumer();
                }
            }
        }
    }

    fn advance(&mut self, entry: Bytes) -> (u64, Bytes) {
        self.stream.nats.health.set_damaged(false);
        (self.applied, self.opening) = (self.applied + 1, None);
        (self.applied, entry)
    }

    /// Returns the message's entry if it is the next one.
    fn receive(&mut self, message: Message) -> Option<Bytes> {
        let consumer = self.consumer.as_mut()?;
        match message.status {
            None | Some(StatusCode::OK) => {}
            Some(StatusCode::TIMEOUT) if consumer.last_entry.elapsed() < SUSPICIOUS_SILENCE => {
                consumer.expected = 0;
                return None;
            }
            Some(status) => {
                if status == StatusCode::TIMEOUT {
                    consumer.expected = 0;
                }
                self.replace_consumer();
                return None;
            }
        }
        consumer.expected = consumer.expected.saturating_sub(1);
        consumer.last_entry = Instant::now();
        consumer.pull_ends = consumer.last_entry + PULL_TIMEOUT;
        match message.reply.as_deref().and_then(sequence_in) {
            Some(sequence) if sequence <= self.applied => None,
            Some(sequence) if sequence == self.applied + 1 => Some(message.payload),
            // The consumer lacks something, or has sent what never arrived. It will not go back.
            later => {
                self.stream.request_check();
                self.last_missing = later.map_or(0, |sequence| sequence - 1);
                (self.consumer, self.opening) = (None, None);
                None
            }
        }
    }

    fn replace_consumer(&mut self) {
        self.stream.request_check();
        let (stream, applied) = (self.stream.clone(), self.applied);
        (self.opening).get_or_insert_with(|| Box::pin(Consumer::open(stream, applied)));
    }
}

/// Waits for the consumer that is being created. It never resolves if there is none.
async fn finish(opening: &mut Option<PendingConsumer>) -> Result<Option<Consumer>, Fault> {
    let Some(future) = opening else {
        return pending().await;
    };
    let opened = future.await;
    *opening = None;
    opened
}

impl Consumer {
    async fn open(stream: EntryStream, applied: u64) -> Result<Option<Self>, Fault> {
        let opened = retry_until_done(|| Self::create(&stream, applied)).await;
        stream.request_check();
        opened
    }

    async fn create(stream: &EntryStream, applied: u64) -> Result<Option<Self>, Fault> {
        if !stream.continues(&stream.extent().await?, applied)? {
            return Ok(None);
        }
        let name = format!("{:016x}", random());
        let request = json!({
            "stream_name": stream.name(),
            "config": {
                "name": name,
                "description": stream.nats.settings.node,
                "deliver_policy": "by_start_sequence",
                "opt_start_seq": applied + 1,
                "ack_policy": "none",
                "num_replicas": 1,
                "mem_storage": true,
                "inactive_threshold": CONSUMER_EXPIRY.as_nanos() as u64,
            },
        });
        let path = format!("{}.{name}", stream.name());
        let nats = &stream.nats;
        (nats.call(format!("CONSUMER.CREATE.{path}"), &request)).await?;
        let inbox = nats.client.new_inbox();
        Ok(Some(Self {
            subject: format!("$JS.API.CONSUMER.MSG.NEXT.{path}"),
            messages: (nats.client.subscribe(inbox.clone()).await).map_err(Fault::transient)?,
            inbox,
            expected: 0,
            pull_ends: Instant::now(),
            last_entry: Instant::now(),
        }))
    }

    async fn pull(&mut self, EntryStream { nats, .. }: &EntryStream) {
        self.expected = (PULL_BYTES / nats.max_entry_bytes()).clamp(1, 64);
        let request = json!({ "batch": self.expected, "expires": PULL_EXPIRY.as_nanos() as u64 });
        if nats.is_connected() {
            let (subject, inbox) = (self.subject.clone(), self.inbox.clone());
            let sent = (nats.client).publish_with_reply(subject, inbox, request.to_string().into());
            let _times_out_below = sent.await;
        }
        self.pull_ends = Instant::now() + PULL_TIMEOUT;
    }
}

/// The stream's sequence in a delivery's reply subject, which has an older and a newer form.
fn sequence_in(reply: &str) -> Option<u64> {
    let tokens: Vec<_> = reply.strip_prefix("$JS.ACK.")?.split('.').collect();
    match tokens[..] {
        [_stream, _consumer, _deliveries, sequence, _, _, _]
        | [_, _, _stream, _consumer, _deliveries, sequence, _, _, _, ..] => sequence.parse().ok(),
        _ => None,
    }
}
