//! Which topics are kept for replay, and for how long.

use std::sync::Arc;

use super::Core;
use super::command::Command;
use super::rows;
use crate::config;
use crate::log::{Retention, Trim};
use crate::mqtt::topic;

/// The topics of keys, services and rooms. They are in history unless they are excluded, and the
/// store holds their retained messages.
const STORE_TREES: [&str; 3] = ["$kv/#", "$services/#", "$rooms/#"];

#[derive(Clone)]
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

    /// False if no topic that matches `filter` is in history.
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

impl Core {
    pub fn retention(&self) -> Retention {
        let max_age = self.history.max_age.as_millis() as u64;
        Retention {
            max_size: self.history.max_size,
            oldest_time: self.timeline.certainly_ago(self.log_time(), max_age),
        }
    }

    pub fn trim_history(&mut self, trim: Trim) {
        if self.is_member() && !self.is_stopping {
            self.propose(Command::TrimHistory(trim));
        }
    }

    pub(super) fn apply_trim(&mut self, trim: Trim) {
        if trim.start_offset > self.journal.history_start() {
            for key in self.feeds.keys() {
                self.review_cursor(key);
                self.count_passed_cursor(key, trim.start_offset);
            }
            self.journal.set_history_start(trim.start_offset);
            self.trimmed_until = trim.time;
            self.journal
                .put(rows::BROKER, rows::TRIMMED_UNTIL, &trim.time.to_be_bytes());
        }
    }

    pub(super) fn set_history(&mut self, history: config::History) {
        self.router.set_history(HistoryTopics::new(&history));
        self.history = history;
    }
}
