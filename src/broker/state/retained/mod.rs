//! Retained messages.

mod clearing;
mod search;
mod topic_index;

use std::collections::BTreeSet;
use std::ops::Bound;

pub use search::{SearchStep, TopicSearch};

use super::{
    Context, Outbox, OwnedMessage, Refusal, Source, Stamp, State, View, is_store_topic, rows,
};
use crate::auth::is_reserved;
use crate::config::Limits;
use crate::log::Message;
use clearing::Clearings;
use topic_index::TopicIndex;

/// How many messages one command expires, since it runs under the lock.
const EXPIRIES_PER_COMMAND: usize = 256;

#[derive(Default)]
pub struct Retained {
    messages: TopicIndex,
    expiries: BTreeSet<(u64, OwnedMessage)>,
    /// How many messages and bytes clients have put here, which is what the limits apply to.
    pub count: usize,
    pub bytes: usize,
    clearings: Clearings,
    /// The serial of the newest message.
    pub serial: u64,
}

impl Retained {
    pub fn get(&self, topic: &[u8]) -> Option<&OwnedMessage> {
        self.messages.get(topic)
    }

    /// The messages from `start` on, in the order of their topics.
    pub fn from<'a>(
        &'a self,
        start: Bound<&[u8]>,
    ) -> impl Iterator<Item = &'a OwnedMessage> + use<'a> {
        self.messages.from(start)
    }

    /// Finds the next message that matches and is wanted.
    pub fn search(
        &self,
        search: &mut TopicSearch<'_>,
        is_wanted: impl Fn(&OwnedMessage) -> bool,
    ) -> SearchStep<&OwnedMessage> {
        self.messages.search(search, false, is_wanted)
    }

    /// Searches for a command: it may take more effort, but pauses at the same place on every node.
    fn search_repeatably(
        &self,
        search: &mut TopicSearch<'_>,
        is_wanted: impl Fn(&OwnedMessage) -> bool,
    ) -> SearchStep<&OwnedMessage> {
        self.messages.search(search, true, is_wanted)
    }

    /// Looks up the retained messages that an outbox has in flight and only refers to. Those of the
    /// store are left until they are sent again, since recovery reads the store last.
    pub(super) fn resolve_references(&mut self, outbox: &mut Outbox) {
        for source in outbox.window.sources_mut() {
            if let Source::Retained(reference) = source
                && let Message {
                    topic, payload: [], ..
                } = reference.get()
                && !is_store_topic(topic)
            {
                // No later message may pass for this one.
                self.serial = self.serial.max(reference.serial());
                let found = self
                    .get(reference.topic())
                    .filter(|it| it.serial() == reference.serial());
                *source = found.map_or(Source::Gone, |it| Source::Retained(it.for_window()));
            }
        }
        self.serial =
            (outbox.scans.iter()).fold(self.serial, |serial, scan| serial.max(scan.serial));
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

    pub fn is_clearing(&self) -> bool {
        !self.clearings.is_empty()
    }

    pub fn next_expiry(&self) -> Option<u64> {
        self.expiries.first().map(|(at, _)| *at)
    }

    /// Checks that these messages, each for a topic of its own, fit together. An empty one makes room.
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

impl State {
    /// `$SYS` describes this run of the broker, so it is not stored. What a bridge puts there counts
    /// towards the limits, and so is stored where links are.
    fn is_stored(&self, topic: &str) -> bool {
        !topic.starts_with("$SYS/") || (self.mode.logs_links && !is_reserved(topic))
    }

    pub(super) fn retain(&mut self, cx: &mut Context<'_>, message: &Message<'_>) {
        if message.payload.is_empty() {
            return self.remove_retained(cx, message.topic);
        }
        // Serials must be the same after a restart, so only a stored message takes one.
        let is_stored = self.is_stored(message.topic);
        let serial = if is_stored {
            self.retained.serial + 1
        } else {
            0
        };
        let stamp = (is_stored && !self.rules.is_format_1).then(|| {
            let is_logged = message.in_history || message.owed;
            let offset = match is_logged {
                true => message.offset,
                false => cx.journal.next_offset(),
            };
            let wall = self.timeline.wall(offset, cx.journal.time());
            Stamp {
                offset,
                wall,
                is_logged,
            }
        });
        self.put_retained(cx, OwnedMessage::stamped(message, serial, stamp));
    }

    fn put_retained(&mut self, cx: &mut Context<'_>, owned: OwnedMessage) {
        if self.is_stored(owned.get().topic) {
            (cx.journal).put(rows::RETAINED, owned.topic(), owned.stored());
        }
        self.retained.insert(owned);
    }

    pub(super) fn remove_retained(&mut self, cx: &mut Context<'_>, topic: &str) {
        if self.retained.remove(topic.as_bytes()) && self.is_stored(topic) {
            cx.journal.delete(rows::RETAINED, topic.as_bytes());
        }
    }

    /// Removes a message whose successor there was no room for, so that it does not pass for the newest.
    pub(super) fn remove_outdated(&mut self, cx: &mut Context<'_>, topic: &str) {
        if !self.rules.is_format_1 {
            self.remove_retained(cx, topic);
        }
    }

    /// Brings forward by `ms` the expiry of the messages up to this serial.
    pub(super) fn age_retained(&mut self, cx: &mut Context<'_>, serial: u64, ms: u64) {
        let older = self
            .retained
            .expiries
            .iter()
            .filter(|(_, it)| it.serial() <= serial);
        for (at, old) in Vec::from_iter(older.cloned()) {
            let aged = Message {
                expires_at: Some(at.saturating_sub(ms)),
                ..old.get()
            };
            match aged.has_expired(cx.now.clock) {
                true => self.remove_retained(cx, aged.topic),
                false => {
                    self.put_retained(cx, OwnedMessage::stamped(&aged, old.serial(), old.stamp()))
                }
            }
        }
    }

    pub(super) fn expire_retained(&mut self, cx: &mut Context<'_>) {
        for _ in 0..EXPIRIES_PER_COMMAND {
            match self.retained.expiries.first() {
                Some((at, message)) if *at <= cx.now.clock => {
                    self.remove_retained(cx, message.clone().get().topic)
                }
                _ => return,
            }
        }
    }
}

impl View<'_> {
    /// A downtime that is in doubt withholds a message, and does not remove it.
    pub fn has_retained_expired(&self, message: &OwnedMessage) -> bool {
        let doubt = (self.timeline.doubt).filter(|it| message.serial() <= it.serial);
        let doubted = doubt.map_or(0, |doubt| doubt.downtime.ms);
        (message.get()).has_expired(self.now.clock.saturating_add(doubted))
    }
}
