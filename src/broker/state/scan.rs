//! The scan that brings retained messages to a new subscription, at the subscriber's own pace.

use std::ops::Bound;
use std::sync::Arc;

use super::history::reaches_store;
use super::{Outbox, OwnedMessage, Retained, Session, Source, State, SubscriptionOptions, View};
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::log::{Message, Offset};
use crate::mqtt::topic;
use crate::store::{KeyEntry, Store};

/// How many messages one step looks at, since it runs under the lock.
const EFFORT: usize = 256;

/// How far a new subscription has come through the retained messages, in topic order.
#[derive(Clone)]
pub struct Scan {
    pub filter: Arc<str>,
    pub options: SubscriptionOptions,
    /// Messages below this offset were owed before the subscription, and go first.
    pub offset: Offset,
    /// Anything newer than these two reached the subscription live.
    pub serial: u64,
    revision: u64,
    after: Option<String>,
}

pub enum ScanStep {
    Found(OwnedMessage),
    /// The step has done enough for one turn, and there may be more.
    Pause,
    End,
}

impl Scan {
    pub fn new(view: &View<'_>, filter: Arc<str>, options: SubscriptionOptions) -> Self {
        Self {
            filter,
            options,
            offset: view.head(),
            serial: view.retained.serial,
            revision: view.store().revision(),
            after: None,
        }
    }

    pub fn pass(&mut self, topic: &str) {
        topic.clone_into(self.after.get_or_insert_default());
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        out.put_str(&self.filter);
        self.options.encode(out);
        out.put_varints([self.offset, self.serial, self.revision]);
        out.put_str(self.after.as_deref().unwrap_or_default());
    }

    pub fn decode(input: &mut Decoder<'_>) -> Result<Self, Malformed> {
        Ok(Self {
            filter: input.str()?.into(),
            options: SubscriptionOptions::decode(input)?,
            offset: input.varint()?,
            serial: input.varint()?,
            revision: input.varint()?,
            after: Some(input.str()?.to_owned()).filter(|after| !after.is_empty()),
        })
    }

    /// Finds the next message, among the state's and `others`. It stays the next until it is passed.
    pub fn peek(&mut self, state: &State, others: &Retained) -> ScanStep {
        if reaches_store(&self.filter) {
            return self.peek_in_store(&state.store());
        }
        let prefix = topic::literal_prefix(&self.filter);
        let is_literal = prefix == &*self.filter;
        let start = match &self.after {
            Some(_) if is_literal => return ScanStep::End,
            Some(after) => Bound::Excluded(after.as_bytes()),
            None => Bound::Included(prefix.as_bytes()),
        };
        let [mut own, mut others] = [&state.retained, others].map(|it| it.from(start).peekable());
        let merged = std::iter::from_fn(|| {
            let is_first = |other: &&OwnedMessage| own.peek().is_none_or(|own| other < own);
            others.next_if(is_first).or_else(|| own.next())
        });
        let candidates = merged
            .take(if is_literal { 1 } else { usize::MAX })
            .take_while(|message| message.topic().starts_with(prefix.as_bytes()));
        for (seen, message) in candidates.enumerate() {
            let name = message.get().topic;
            if message.serial() <= self.serial && topic::matches(&self.filter, name) {
                return ScanStep::Found(message.clone());
            } else if seen == EFFORT {
                self.pass(name);
                return ScanStep::Pause;
            }
        }
        ScanStep::End
    }

    fn peek_in_store(&mut self, store: &Store) -> ScanStep {
        let (filter, after) = (self.filter.clone(), self.after.clone());
        let prefix = topic::literal_prefix(&filter);
        // Without a wildcard only the first can match, however many keys start the same way.
        let most = if prefix == &*filter { 1 } else { usize::MAX };
        for (seen, entry) in store
            .entries_under(prefix, after.as_deref())
            .take(most)
            .enumerate()
        {
            if entry.revision <= self.revision && topic::matches(&filter, entry.topic) {
                return ScanStep::Found(message_for(&entry, self.revision));
            } else if seen == EFFORT {
                self.pass(entry.topic);
                return ScanStep::Pause;
            }
        }
        ScanStep::End
    }
}

/// The message that shows a key, a service's instance or a room.
pub fn store_message<'a>(topic: &'a str, payload: &'a [u8]) -> Message<'a> {
    Message {
        topic,
        payload,
        qos: 1,
        retain: true,
        ..Message::default()
    }
}

/// Its serial is `revision`, by which it can be found again for as long as it is unchanged.
fn message_for(entry: &KeyEntry<'_>, revision: u64) -> OwnedMessage {
    OwnedMessage::new(&store_message(entry.topic, &entry.payload()), revision)
}

impl State {
    /// Copies a session's outbox for a new connection to work on.
    pub fn resume_outbox(&self, session: &Session) -> Option<Outbox> {
        let mut outbox = session.outbox.as_deref()?.clone();
        // A report can be ordered after the UNSUBSCRIBE that ended one of its scans.
        outbox.scans.retain(|scan| {
            let subscription = session.subscriptions.get(&scan.filter);
            subscription
                .is_some_and(|it| it.consumer.is_none_or(|it| self.consumers[it].is_plain()))
        });
        for source in outbox.window.sources_mut() {
            if let Source::Retained(message) = source
                && let Message {
                    topic, payload: [], ..
                } = message.get()
            {
                let found = self.find_in_store(topic, message.serial());
                *source = found.map_or(Source::Gone, Source::Retained);
            }
        }
        Some(outbox)
    }

    /// It finds nothing if the key has changed, and the new value is then owed as any other message.
    fn find_in_store(&self, topic: &str, revision: u64) -> Option<OwnedMessage> {
        let store = self.store();
        let entry = store.entries_under(topic, None).next()?;
        (entry.topic == topic && entry.revision <= revision).then(|| message_for(&entry, revision))
    }
}
