//! Reading the next messages of a bridge. Only those that are durable are given out.

use std::sync::Arc;

use crate::broker::delivery::Delivery;
use crate::broker::delivery::fetch::{Page, ReadFor, query_offsets};
use crate::broker::memory::Shared;
use crate::broker::notice::Durability;
use crate::broker::state::{ConsumerKey, DeadLetter, DropCause, OwnedMessage, View};
use crate::log::{Message, Messages, Offset};
use crate::mqtt::bridge::{Bookmark, BridgePosition, Fingerprint};

/// Messages that follow each other in what a bridge sends, all of one epoch. It shares their bytes.
pub struct Excerpt {
    /// It may be empty, if all that it has passed has expired or been erased.
    pub entries: Vec<ExcerptEntry>,
    /// The last position that it has passed, from which the next excerpt goes on.
    pub passed: BridgePosition,
    page: Option<(Arc<Messages>, Shared)>,
    erasure_count: u64,
}

pub struct ExcerptEntry {
    pub position: BridgePosition,
    /// A retained message of format 1 has none.
    pub offset: Option<Offset>,
    /// When it was published, in Unix milliseconds.
    pub time: u64,
    /// The seconds that it has left.
    pub expiry: Option<u32>,
    pub(super) retained: Option<OwnedMessage>,
}

pub(super) fn seconds_left(message: &Message<'_>, clock: u64) -> Option<u32> {
    let seconds = message.expires_at?.saturating_sub(clock).div_ceil(1000);
    Some(seconds.try_into().unwrap_or(u32::MAX))
}

impl ExcerptEntry {
    /// What a peer stores with the entry's message.
    #[inline]
    pub fn bookmark(&self, message: &Message<'_>) -> Bookmark {
        Bookmark {
            position: self.position,
            // An epoch's retained messages are fixed when it begins, so every copy has the same.
            fingerprint: match self.position.is_retained() {
                true => Fingerprint::default(),
                false => Fingerprint::of(self.time, message.topic, message.payload),
            },
        }
    }
}

impl Excerpt {
    pub(super) fn new(view: &View<'_>, passed: BridgePosition) -> Self {
        Self {
            entries: Vec::new(),
            passed,
            page: None,
            erasure_count: view.erasures().count(),
        }
    }

    /// The message of one of its entries.
    #[inline]
    pub fn message<'a>(&'a self, entry: &'a ExcerptEntry) -> Message<'a> {
        match (&entry.retained, &self.page) {
            (Some(retained), _) => retained.get(),
            (None, page) => (page.as_ref().and_then(|it| it.0.at(entry.position.index)))
                .expect("the entry is from this page"),
        }
    }

    pub(super) fn bytes(&self) -> Option<&Shared> {
        self.page.as_ref().map(|it| &it.1)
    }

    pub fn dead_letter(&self, entry: &ExcerptEntry, reason: &str) -> DeadLetter {
        let mut message = self.message(entry);
        message.offset = entry.offset.unwrap_or(0);

        DeadLetter::new(&message, reason, self.erasure_count)
    }
}

impl Delivery {
    /// Up to `most` of the messages that follow `after`, or else the first that are owed. If there
    /// are none for now, the bridge is woken when there may be.
    pub fn take_excerpt(
        &mut self,
        view: &View<'_>,
        key: ConsumerKey,
        after: Option<BridgePosition>,
        most: usize,
    ) -> Option<Excerpt> {
        let bridge = view.consumers()[key].as_bridge();
        self.feed(key).is_waiting = true;
        if bridge.refill.is_some() || !self.is_change_durable(key) {
            return None;
        }
        let after = after.filter(|&it| bridge.is_current(it));
        let (serial, offset) = match after {
            None => (0, 0),
            Some(after) if after.is_retained() => (after.index + 1, 0),
            Some(after) => (u64::MAX, after.index + 1),
        };
        let serials = serial.max(bridge.retained.start)..bridge.retained.end;
        if !serials.is_empty() {
            return self.take_retained(view, key, serials, most);
        }
        self.feed(key).retained = None;
        self.take_logged(view, key, offset, most)
    }

    fn take_logged(
        &mut self,
        view: &View<'_>,
        key: ConsumerKey,
        from: Offset,
        most: usize,
    ) -> Option<Excerpt> {
        let consumer = &view.consumers()[key];
        let durable_below = match self.durability {
            Durability::Sync => self.storage.synced.next_offset,
            Durability::Order => view.head(),
        };
        let owed = || consumer.backlog.offsets_from(from);
        let Some(first) = owed().next() else {
            self.readers[key].backlog_fetch.page = None;
            return None;
        };
        if first >= durable_below {
            self.is_durable_for(key, view.ticket());
            return None;
        }
        let fetch = &mut self.readers[key].backlog_fetch;
        let kept = (fetch.page.take()).and_then(|mut page| page.seek(first).then_some(page));
        let mut page = match kept {
            Some(page) => page,
            None if fetch.is_pending() => return None,
            None => {
                let query = query_offsets(owed().take_while(|&it| it < durable_below));
                self.fetch(view, ReadFor::Group(key), query)?
            }
        };
        let excerpt = self.pack(view, key, &mut page, owed(), most);
        self.readers[key].backlog_fetch.page = Some(page);
        Some(excerpt)
    }

    fn pack(
        &mut self,
        view: &View<'_>,
        key: ConsumerKey,
        page: &mut Page,
        offsets: impl Iterator<Item = Offset>,
        most: usize,
    ) -> Excerpt {
        let (consumer, timeline) = (&view.consumers()[key], view.timeline());
        let (epoch, session) = (
            consumer.as_bridge().epoch,
            view.session_served(consumer.as_bridge()),
        );
        let mut excerpt = Excerpt::new(view, BridgePosition { epoch, index: 0 });
        excerpt.page = Some((page.found.messages().clone(), page.bytes.clone()));
        for offset in offsets {
            if excerpt.entries.len() == most || !page.seek(offset) {
                break;
            }
            excerpt.passed.index = offset;
            let cause = match page.message(offset) {
                None => DropCause::Damaged,
                Some(message) if message.is_erased() => continue,
                Some(message) if view.has_expired(&message) => DropCause::Expired,
                Some(it) if session.is_some_and(|session| !session.may_read(it.topic)) => {
                    DropCause::Forbidden
                }
                Some(message) => {
                    excerpt.entries.push(ExcerptEntry {
                        position: excerpt.passed,
                        offset: Some(offset),
                        time: timeline.wall_of(&message),
                        expiry: seconds_left(&message, timeline.clock_for(offset, view.now.clock)),
                        retained: None,
                    });
                    continue;
                }
            };
            // A bridge may read the same messages again after a refusal.
            let counted = &mut self.feed(key).counted;
            if excerpt.passed > *counted {
                *counted = excerpt.passed;
                self.count_drops(view, &consumer.name, cause, 1);
            }
        }
        excerpt
    }
}
