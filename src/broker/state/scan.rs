//! The scan that brings retained messages to a new subscription, at the subscriber's own pace.

use std::sync::Arc;

use super::history::{is_store_topic, reaches_store};
use super::retained::{SearchStep, TopicSearch};
use super::{Outbox, OwnedMessage, Retained, Session, State, SubscriptionOptions, View};
use crate::auth::Rights;
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::log::{Message, Offset};
use crate::mqtt::{QoS, topic};
use crate::store::{KeyEntry, Store};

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
    /// This is `TopicSearch::after`.
    after: String,
}

pub type ScanStep = SearchStep<OwnedMessage>;

impl Scan {
    pub fn new(view: &View<'_>, filter: Arc<str>, options: SubscriptionOptions) -> Self {
        Self {
            filter,
            options,
            offset: view.head(),
            serial: view.retained.serial,
            revision: view.store().revision(),
            after: String::new(),
        }
    }

    /// A scan for a list, which also shows what is retained while it goes on.
    pub fn of_all(filter: Arc<str>, after: String) -> Self {
        Self {
            filter,
            options: SubscriptionOptions::new(QoS::AtMostOnce.into(), None),
            offset: 0,
            serial: u64::MAX,
            revision: u64::MAX,
            after,
        }
    }

    pub fn pass(&mut self, topic: &str) {
        topic.clone_into(&mut self.after);
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        out.put_str(&self.filter);
        self.options.encode(out);
        out.put_varints([self.offset, self.serial, self.revision]);
        out.put_str(&self.after);
    }

    pub fn decode(input: &mut Decoder<'_>) -> Result<Self, Malformed> {
        Ok(Self {
            filter: input.str()?.into(),
            options: SubscriptionOptions::decode(input)?,
            offset: input.varint()?,
            serial: input.varint()?,
            revision: input.varint()?,
            after: input.str()?.to_owned(),
        })
    }

    /// Finds the next message that a client with these rights may have, among the state's and
    /// `others`, which are few. It stays the next until it is passed.
    pub fn peek(
        &mut self,
        view: &View<'_>,
        others: &Retained,
        rights: &Rights,
        effort: &mut usize,
    ) -> ScanStep {
        if self.filter.starts_with('$') && reaches_store(&self.filter) {
            return self.peek_in_store(&view.store(), rights, effort);
        }
        let is_wanted = |it: &OwnedMessage| {
            it.serial() <= self.serial
                && rights.may_read(it.name())
                && !view.has_retained_expired(it)
        };
        let (filter, after) = (&*self.filter, &mut self.after);
        let mut other = None;
        if filter.starts_with("$SYS/") {
            let search = &mut TopicSearch {
                filter,
                after: &mut after.clone(),
                effort: &mut { usize::MAX },
            };
            if let SearchStep::Found(message) = others.search(search, is_wanted) {
                other = Some((message, after.clone()));
            }
        }
        let own = (view.retained).search(
            &mut TopicSearch {
                filter,
                after,
                effort,
            },
            is_wanted,
        );
        let comes_first = |(other, _): &(&OwnedMessage, _)| match own {
            SearchStep::Found(own) => *other < own,
            SearchStep::Pause => other.name() <= after.as_str(),
            SearchStep::End => true,
        };
        match other.filter(comes_first) {
            Some((message, before)) => {
                *after = before;
                SearchStep::Found(message.clone())
            }
            None => own.map(OwnedMessage::clone),
        }
    }

    fn peek_in_store(&mut self, store: &Store, rights: &Rights, effort: &mut usize) -> ScanStep {
        let (filter, after) = (&*self.filter, &mut self.after);
        let mut search = TopicSearch {
            filter,
            after,
            effort,
        };
        loop {
            let Some(entry) =
                (store.entries_under(topic::literal_prefix(filter), Some(search.after))).next()
            else {
                return SearchStep::End;
            };
            let is_wanted = || {
                entry.value.is_some()
                    && entry.revision <= self.revision
                    && rights.may_read(entry.topic)
            };
            if let Some(step) = search.visit(entry.topic, is_wanted) {
                return step.map(|()| message_for(&entry, self.revision));
            }
        }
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
        Some(outbox)
    }

    /// The retained message that a window holds or refers to. It finds nothing if that has been
    /// replaced, and the new one is then owed as any other message.
    pub fn retained_in_flight(&self, held: &OwnedMessage) -> Option<OwnedMessage> {
        let (topic, serial) = (held.name(), held.serial());
        if !held.get().payload.is_empty() {
            Some(held.clone())
        } else if is_store_topic(topic) {
            let store = self.store();
            let entry = store.entries_under(topic, None).next()?;
            (entry.topic == topic && entry.revision <= serial).then(|| message_for(&entry, serial))
        } else {
            (self
                .retained
                .get(held.topic())
                .filter(|it| it.serial() == serial))
            .cloned()
        }
    }
}
