//! Which topics are kept for replay, and for how long.

use std::sync::Arc;

use super::{Context, Event, State, View, rows};
use crate::config;
use crate::log::{Retention, Trim};
use crate::mqtt::topic;

/// The topics of keys, services and rooms. They are in history unless they are excluded, and the
/// store holds their retained messages.
const STORE_TREES: [&str; 3] = ["$kv/#", "$services/#", "$rooms/#"];

#[derive(Clone, PartialEq, Eq)]
pub struct HistoryTopics {
    topics: Arc<[String]>,
    exclude: Arc<[String]>,
}

impl HistoryTopics {
    pub fn new(config: &config::History) -> Self {
        Self {
            topics: config.topics.as_slice().into(),
            exclude: config.exclude.as_slice().into(),
        }
    }

    /// Whether messages on this topic are stored in history, and may be read from it.
    pub fn includes(&self, name: &str) -> bool {
        let any_matches = |filters: &[String]| filters.iter().any(|f| topic::matches(f, name));
        (is_store_topic(name) || any_matches(&self.topics)) && !any_matches(&self.exclude)
    }

    /// Returns false if some topic that matches `filter` may be outside history.
    pub fn covers(&self, filter: &str) -> bool {
        let mut kept = self.topics.iter().map(String::as_str).chain(STORE_TREES);
        kept.any(|kept| topic::covers(kept, filter))
            && !self.exclude.iter().any(|it| topic::overlaps(it, filter))
    }

    /// Returns false if no topic that matches `filter` is in history.
    pub fn may_match(&self, filter: &str) -> bool {
        let is_excluded = |part: &str| self.exclude.iter().any(|outer| topic::covers(outer, part));
        let kept = self.topics.iter().map(String::as_str).chain(STORE_TREES);
        kept.filter_map(|kept| topic::intersection(kept, filter))
            .any(|part| !is_excluded(&part))
    }
}

#[inline]
pub fn is_store_topic(name: &str) -> bool {
    name.starts_with('$') && STORE_TREES.iter().any(|tree| topic::matches(tree, name))
}

pub fn reaches_store(filter: &str) -> bool {
    STORE_TREES.iter().any(|tree| topic::overlaps(tree, filter))
}

impl State {
    /// Whether messages on this topic are stored in history, and may be read from it.
    #[inline]
    pub fn is_in_history(&self, topic: &str) -> bool {
        self.router.history.includes(topic)
    }

    pub(super) fn trim_history(&mut self, cx: &mut Context<'_>, trim: Trim) {
        if trim.start_offset > cx.journal.history_start() {
            for key in self.consumer_keys() {
                self.review_cursor(cx, key);
            }
            cx.emit(self, Event::Trimming(trim.start_offset));
            cx.journal.set_history_start(trim.start_offset);
            self.trimmed_until = trim.time;
            (cx.journal).put(rows::BROKER, rows::TRIMMED_UNTIL, &trim.time.to_be_bytes());
        }
    }
}

impl View<'_> {
    pub fn retention(&self) -> Retention {
        let config::History {
            max_size, max_age, ..
        } = self.rules.history;
        let (now, max_age) = (self.log_time(self.now), max_age.as_millis() as u64);
        Retention {
            max_size,
            oldest_time: self.timeline.certainly_ago(now, max_age),
        }
    }
}
