//! The retained messages that a new bridge sends first, in the order of their serials.
//!
//! A serial is a position that a peer can store, but the messages are kept by topic. So a search goes
//! through all that match, in turns, and keeps the lowest serials that fit a queue.

use std::collections::BTreeMap;
use std::ops::Range;

use super::excerpt::{Excerpt, ExcerptEntry, seconds_left};
use crate::broker::delivery::Delivery;
use crate::broker::delivery::catch_up::TURN_EFFORT;
use crate::broker::state::{Consumer, ConsumerKey, OwnedMessage, SearchStep, TopicSearch, View};
use crate::mqtt::bridge::BridgePosition;
use crate::mqtt::topic;

/// The size of a queue. There may be a served bridge for every session, so theirs are smaller.
const QUEUE_BYTES: usize = 4 << 20;
const SERVED_QUEUE_BYTES: usize = 256 << 10;
/// What a topic in a queue takes beside its name.
const ENTRY_BYTES: usize = 48;
const EXCERPT_BYTES: usize = 256 << 10;
/// A count of what is pending looks at no more topics than this.
const COUNT_EFFORT: usize = 20_000;

pub struct RetainedQueue {
    /// It is about the messages with these serials. The end comes down as the queue fills.
    serials: Range<u64>,
    topics: BTreeMap<u64, Box<str>>,
    bytes: usize,
    walk: FilterWalk,
}

/// How far a search through the matches of a bridge's filters has come.
#[derive(Default)]
struct FilterWalk {
    filter: usize,
    after: String,
}

impl FilterWalk {
    /// Shows `visit` the messages that the bridge is owed. Returns false if it ran out of effort.
    fn advance(
        &mut self,
        view: &View<'_>,
        consumer: &Consumer,
        mut effort: usize,
        mut visit: impl FnMut(&OwnedMessage),
    ) -> bool {
        while let Some(filter) = consumer.as_bridge().filters.get(self.filter) {
            let search = &mut TopicSearch {
                filter,
                after: &mut self.after,
                effort: &mut effort,
            };
            match view.retained().search(search, |_| true) {
                SearchStep::Found(message) if effort > 0 => {
                    effort -= 1;
                    message.name().clone_into(&mut self.after);
                    if is_owed(view, consumer, message) {
                        visit(message);
                    }
                }
                SearchStep::Found(_) | SearchStep::Pause => return false,
                SearchStep::End => (self.filter, self.after) = (self.filter + 1, String::new()),
            }
        }
        true
    }
}

fn is_owed(view: &View<'_>, consumer: &Consumer, retained: &OwnedMessage) -> bool {
    let (bridge, message) = (consumer.as_bridge(), retained.get());
    // A bridge that starts in the past sends such a message in its turn.
    let is_in_backlog = || {
        (retained.stamp()).is_some_and(|it| consumer.backlog.contains(it.offset))
            && view.is_in_history(message.topic)
    };
    let mut filters = bridge.filters.iter().enumerate();
    bridge.retained.contains(&retained.serial())
        && !filters
            .any(|(index, it)| !bridge.is_new_filter(index) && topic::matches(it, message.topic))
        && message.origin != consumer.echo_origin()
        && (view.session_served(bridge)).is_none_or(|it| it.may_read(message.topic))
        && !view.has_retained_expired(retained)
        && !is_in_backlog()
}

/// How many retained messages a bridge has yet to send, or of very many, at least how many.
pub(super) fn count_owed(view: &View<'_>, consumer: &Consumer) -> u64 {
    let mut serials = Vec::new();
    if !consumer.as_bridge().retained.is_empty() {
        FilterWalk::default().advance(view, consumer, COUNT_EFFORT, |it| serials.push(it.serial()));
    }
    serials.sort_unstable();
    serials.dedup();
    serials.len() as u64
}

impl RetainedQueue {
    /// Takes a turn at the search, and returns whether it is done.
    fn fill(&mut self, view: &View<'_>, consumer: &Consumer) -> bool {
        let most = match consumer.is_named_bridge() {
            true => QUEUE_BYTES,
            false => SERVED_QUEUE_BYTES,
        };
        self.walk.advance(view, consumer, TURN_EFFORT, |message| {
            let (serial, topic) = (message.serial(), message.name());
            if self.serials.contains(&serial) && self.topics.insert(serial, topic.into()).is_none()
            {
                self.bytes += ENTRY_BYTES + topic.len();
            }
            while self.bytes > most
                && let Some((serial, topic)) = self.topics.pop_last()
            {
                (self.serials.end, self.bytes) = (serial, self.bytes - ENTRY_BYTES - topic.len());
            }
        })
    }
}

impl Delivery {
    /// Returns an empty excerpt that has passed nothing new while the search goes on.
    pub(super) fn take_retained(
        &mut self,
        view: &View<'_>,
        key: ConsumerKey,
        serials: Range<u64>,
        most: usize,
    ) -> Option<Excerpt> {
        let consumer = &view.consumers()[key];
        let position = |index| BridgePosition {
            epoch: consumer.as_bridge().epoch - 1,
            index,
        };
        let slot = &mut self.feed(key).retained;
        slot.take_if(|it| !it.serials.contains(&serials.start));
        let queue = slot.get_or_insert_with(|| RetainedQueue {
            serials: serials.clone(),
            topics: BTreeMap::new(),
            bytes: 0,
            walk: FilterWalk::default(),
        });
        let (mut excerpt, mut bytes) = (Excerpt::new(view, position(serials.start - 1)), 0);
        if !queue.fill(view, consumer) {
            return Some(excerpt);
        }
        for (looked_at, (&serial, topic)) in queue.topics.range(serials.start..).enumerate() {
            if excerpt.entries.len() == most || bytes >= EXCERPT_BYTES || looked_at == TURN_EFFORT {
                return Some(excerpt);
            }
            excerpt.passed = position(serial);
            // One that has been replaced since is in the backlog.
            let retained = view.retained().get(topic.as_bytes());
            if let Some(it) =
                retained.filter(|it| it.serial() == serial && is_owed(view, consumer, it))
            {
                bytes += it.size();
                excerpt.entries.push(ExcerptEntry {
                    position: excerpt.passed,
                    offset: it.stamp().map(|it| it.offset),
                    time: it.stamp().map_or(view.now.wall, |it| it.wall),
                    expiry: seconds_left(&it.get(), view.now.clock),
                    retained: Some(it.clone()),
                });
            }
        }
        excerpt.passed = position(queue.serials.end - 1);
        Some(excerpt)
    }
}
