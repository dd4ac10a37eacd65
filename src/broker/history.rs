//! Which topics are kept for replay.

use super::Core;
use crate::config;
use crate::mqtt::topic;

/// The topics of keys, services and rooms. They are always in history, and the store holds their
/// retained messages.
const STORE_TREES: [&str; 3] = ["$kv/#", "$services/#", "$rooms/#"];

pub struct HistoryTopics {
    topics: Vec<String>,
    exclude: Vec<String>,
}

impl HistoryTopics {
    pub fn new(config: &config::History) -> Self {
        Self {
            topics: config.topics.clone(),
            exclude: config.exclude.clone(),
        }
    }

    pub fn includes(&self, name: &str) -> bool {
        let any_matches = |filters: &[String]| filters.iter().any(|f| topic::matches(f, name));
        is_store_topic(name) || (any_matches(&self.topics) && !any_matches(&self.exclude))
    }

    /// False if no topic that matches `filter` is in history.
    pub fn may_match(&self, filter: &str) -> bool {
        let is_excluded = |part: &str| self.exclude.iter().any(|outer| topic::covers(outer, part));
        let reaches = |kept: &String| topic::overlaps(kept, filter) && !is_excluded(kept);
        reaches_store(filter) || (self.topics.iter().any(reaches) && !is_excluded(filter))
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
    pub(super) fn set_history(&mut self, history: config::History) {
        self.router.set_history(HistoryTopics::new(&history));
        self.history = history;
    }
}
