//! Retained messages, and the scan that brings them to a new subscription at its own pace.

use std::collections::BTreeSet;
use std::ops::Bound;
use std::sync::Arc;

use super::Core;
use super::history::{is_store_topic, reaches_store};
use super::keys::SessionKey;
use super::message::OwnedMessage;
use super::publish::Refusal;
use super::rows;
use super::terms::Wishes;
use super::window::Source;
use crate::auth::is_reserved;
use crate::config::Limits;
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::log::{Message, Offset};
use crate::mqtt::topic;
use crate::store::{KeyEntry, Store};

/// How many messages one step looks at or expires, since it runs under the core's lock.
const EFFORT: usize = 256;

#[derive(Default)]
pub struct Retained {
    messages: BTreeSet<OwnedMessage>,
    expiries: BTreeSet<(u64, OwnedMessage)>,
    /// What clients put here, which is what the limits apply to.
    pub count: usize,
    pub bytes: usize,
    /// That of the newest message.
    pub serial: u64,
}

impl Retained {
    pub fn get(&self, topic: &[u8]) -> Option<&OwnedMessage> {
        self.messages.get(topic)
    }

    /// A message that was in flight, unless it has been replaced. In recovery the store comes back
    /// last, so its messages are empty until `Core::refill_store_messages`.
    pub fn find_again(&mut self, topic: &[u8], serial: u64) -> Option<OwnedMessage> {
        if let Some(topic) = rows::text(topic).ok().filter(|it| is_store_topic(it)) {
            return Some(OwnedMessage::new(&store_message(topic, &[]), serial));
        }
        // No later message may pass for it.
        self.serial = self.serial.max(serial);
        self.get(topic).filter(|it| it.serial() == serial).cloned()
    }

    pub fn insert(&mut self, message: OwnedMessage) {
        if let Some(replaced) = self.messages.replace(message.clone()) {
            self.forget(replaced);
        }
        self.serial = self.serial.max(message.serial());
        let Message {
            topic, expires_at, ..
        } = message.get();
        if !is_reserved(topic) {
            self.count += 1;
            self.bytes += message.size();
        }
        if let Some(at) = expires_at {
            self.expiries.insert((at, message));
        }
    }

    pub fn remove(&mut self, topic: &[u8]) -> bool {
        let removed = self.messages.take(topic);
        removed.map(|message| self.forget(message)).is_some()
    }

    fn forget(&mut self, message: OwnedMessage) {
        let Message {
            topic, expires_at, ..
        } = message.get();
        if !is_reserved(topic) {
            self.count -= 1;
            self.bytes -= message.size();
        }
        if let Some(at) = expires_at {
            self.expiries.remove(&(at, message));
        }
    }

    pub fn next_expiry(&self) -> Option<u64> {
        self.expiries.first().map(|(at, _)| *at)
    }

    /// Whether these messages, each for a topic of its own, fit together. An empty one makes room.
    /// Only growth is refused, so a broker that is over a lowered limit can still be put right.
    pub fn has_room_for<'a>(
        &self,
        messages: impl IntoIterator<Item = &'a Message<'a>>,
        limits: &Limits,
    ) -> Result<(), Refusal> {
        let (mut count, mut bytes) = (self.count, self.bytes);
        for message in messages {
            if let Some(replaced) = self.get(message.topic.as_bytes()) {
                count -= 1;
                bytes -= replaced.size();
            }
            if !message.payload.is_empty() {
                count += 1;
                bytes += message.size();
            }
        }
        if count > self.count.max(limits.max_retained) {
            Err(Refusal::quota("limits.max_retained is reached"))
        } else if bytes > self.bytes.max(limits.max_retained_bytes) {
            Err(Refusal::quota("limits.max_retained_bytes is reached"))
        } else {
            Ok(())
        }
    }
}

/// How far a new subscription has come through the retained messages, in topic order.
#[derive(Clone)]
pub struct Scan {
    pub filter: Arc<str>,
    pub wishes: Wishes,
    /// Messages below this offset were owed before the subscription, and go first.
    pub offset: Offset,
    /// Anything newer than these two reached the subscription live.
    pub serial: u64,
    revision: u64,
    after: Option<String>,
}

pub enum Step {
    Found(OwnedMessage),
    /// There may be more.
    Pause,
    End,
}

impl Scan {
    pub fn pass(&mut self, topic: &str) {
        topic.clone_into(self.after.get_or_insert_default());
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        out.put_str(&self.filter);
        self.wishes.encode(out);
        for number in [self.offset, self.serial, self.revision] {
            out.put_varint(number);
        }
        out.put_str(self.after.as_deref().unwrap_or_default());
    }

    pub fn decode(input: &mut Decoder<'_>) -> Result<Self, Malformed> {
        Ok(Self {
            filter: input.str()?.into(),
            wishes: Wishes::decode(input)?,
            offset: input.varint()?,
            serial: input.varint()?,
            revision: input.varint()?,
            after: Some(input.str()?.to_owned()).filter(|after| !after.is_empty()),
        })
    }

    /// The next message, which stays the next until it is `pass`ed.
    pub fn peek(&mut self, retained: &Retained, store: &Store) -> Step {
        if reaches_store(&self.filter) {
            return self.peek_in_store(store);
        }
        let prefix = topic::literal_prefix(&self.filter);
        let is_literal = prefix == &*self.filter;
        let start = match &self.after {
            Some(_) if is_literal => return Step::End,
            Some(after) => Bound::Excluded(after.as_bytes()),
            None => Bound::Included(prefix.as_bytes()),
        };
        let candidates = (retained
            .messages
            .range::<[u8], _>((start, Bound::Unbounded)))
        .take(if is_literal { 1 } else { usize::MAX })
        .take_while(|message| message.topic().starts_with(prefix.as_bytes()));
        for (seen, message) in candidates.enumerate() {
            let name = message.get().topic;
            if message.serial() <= self.serial && topic::matches(&self.filter, name) {
                return Step::Found(message.clone());
            } else if seen == EFFORT {
                self.pass(name);
                return Step::Pause;
            }
        }
        Step::End
    }

    fn peek_in_store(&mut self, store: &Store) -> Step {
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
                return Step::Found(message_for(&entry, self.revision));
            } else if seen == EFFORT {
                self.pass(entry.topic);
                return Step::Pause;
            }
        }
        Step::End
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

impl Core {
    /// `$SYS` describes this run of the broker, so it is not stored. In a cluster what bridges put
    /// there is, since it counts towards the limits on every node.
    fn is_stored(&self, topic: &str) -> bool {
        !topic.starts_with("$SYS/") || (self.is_replica() && !is_reserved(topic))
    }

    pub(super) fn retain(&mut self, message: &Message<'_>) {
        if message.payload.is_empty() {
            return self.remove_retained(message.topic);
        }
        let is_stored = self.is_stored(message.topic);
        // Serials must be the same after a restart and on every node.
        let serial = if is_stored {
            self.retained.serial + 1
        } else {
            0
        };
        let owned = OwnedMessage::new(message, serial);
        if is_stored {
            self.journal
                .put(rows::RETAINED, owned.topic(), owned.stored());
        }
        self.retained.insert(owned);
    }

    pub(super) fn remove_retained(&mut self, topic: &str) {
        if self.retained.remove(topic.as_bytes()) && self.is_stored(topic) {
            self.journal.delete(rows::RETAINED, topic.as_bytes());
        }
    }

    /// A downtime that is in doubt withholds a message, and does not remove it.
    pub(super) fn has_retained_expired(&self, message: &OwnedMessage) -> bool {
        let doubt = self
            .timeline
            .doubt
            .filter(|it| message.serial() <= it.serial);
        let doubted = doubt.map_or(0, |doubt| doubt.downtime.ms);
        message
            .get()
            .has_expired(self.now.clock.saturating_add(doubted))
    }

    /// Brings forward by `ms` the expiry of the messages up to this serial.
    pub(super) fn age_retained(&mut self, serial: u64, ms: u64) {
        let older = self
            .retained
            .expiries
            .iter()
            .filter(|(_, it)| it.serial() <= serial);
        for (at, old) in Vec::from_iter(older.cloned()) {
            let expires_at = Some(at.saturating_sub(ms));
            let aged = Message {
                expires_at,
                ..old.get()
            };
            if aged.has_expired(self.now.clock) {
                self.remove_retained(aged.topic);
            } else if self.is_stored(aged.topic) {
                let aged = OwnedMessage::new(&aged, old.serial());
                self.journal
                    .put(rows::RETAINED, aged.topic(), aged.stored());
                self.retained.insert(aged);
            }
        }
    }

    pub(super) fn expire_retained(&mut self) {
        for _ in 0..EFFORT {
            match self.retained.expiries.first() {
                Some((at, message)) if *at <= self.now.clock => {
                    self.remove_retained(message.clone().get().topic);
                }
                _ => return,
            }
        }
    }

    /// Before a restored window is sent again. An entry that has changed since is owed as an ordinary
    /// message.
    pub(super) fn refill_store_messages(&mut self, key: SessionKey) {
        let outbox = self.sessions[key].outbox.iter_mut();
        for source in outbox.flat_map(|outbox| outbox.window.sources_mut()) {
            if let Source::Retained(message) = source
                && let Message {
                    topic, payload: [], ..
                } = message.get()
            {
                let revision = message.serial();
                let found = (self.store.entries_under(topic, None).next())
                    .filter(|entry| entry.topic == topic && entry.revision <= revision)
                    .map(|entry| message_for(&entry, revision));
                *source = found.map_or(Source::Gone, Source::Retained);
            }
        }
    }

    /// `None` if nothing matches.
    pub(super) fn start_scan(&self, filter: Arc<str>, wishes: Wishes) -> Option<Scan> {
        let mut scan = Scan {
            filter,
            wishes,
            offset: self.journal.next_offset(),
            serial: self.retained.serial,
            revision: self.store.revision(),
            after: None,
        };
        (!matches!(scan.peek(&self.retained, &self.store), Step::End)).then_some(scan)
    }
}
