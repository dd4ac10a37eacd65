//! Which topics are kept for replay, and for how long.

use std::sync::Arc;

use super::{Context, Event, State, View, rows};
use crate::config::{self, STORE_TREES};
use crate::log::{Budgets, Retention, Trim, Trimmed, Trims};
use crate::mqtt::topic;

#[derive(Clone)]
pub struct HistoryTopics {
    config: Arc<config::History>,
    budgets: Arc<Budgets>,
}

/// Two are equal if they keep the same topics, whatever their budgets.
impl PartialEq for HistoryTopics {
    fn eq(&self, other: &Self) -> bool {
        self.config.topics == other.config.topics && self.config.exclude == other.config.exclude
    }
}

impl HistoryTopics {
    pub fn new(config: &config::History) -> Self {
        Self {
            config: Arc::new(config.clone()),
            budgets: Arc::new(Budgets::new(config)),
        }
    }

    /// Whether messages on this topic are stored in history, and may be read from it.
    pub fn includes(&self, name: &str) -> bool {
        let any_matches = |filters: &[String]| filters.iter().any(|f| topic::matches(f, name));
        let is_brokers = is_store_topic(name) || topic::dead_letter_origin(name).is_some();
        (is_brokers || any_matches(&self.config.topics)) && !any_matches(&self.config.exclude)
    }

    /// Returns false if some topic that matches `filter` may be outside history.
    pub fn covers(&self, filter: &str) -> bool {
        self.config.kept().any(|kept| topic::covers(kept, filter))
            && !self
                .config
                .exclude
                .iter()
                .any(|it| topic::overlaps(it, filter))
    }

    /// Returns false if no topic that matches `filter` is in history.
    pub fn may_match(&self, filter: &str) -> bool {
        self.config.may_match(filter)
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

    /// Trims every topic alike, but for dead letters.
    pub(super) fn trim_history(&mut self, cx: &mut Context<'_>, mut trim: Trim) {
        trim.start_offset = trim.start_offset.min(cx.journal.next_offset());
        let (old, budgets) = (cx.journal.trimmed(), &self.router.history.budgets);
        let trimmed = match self.first_dead_letter {
            Some(first) if first < trim.start_offset => {
                old.with_all_but_dead_letters(budgets, trim)
            }
            _ => old.with_all(trim, !self.rules.is_format_1),
        };
        self.set_trimmed(cx, trimmed);
    }

    pub(super) fn trim_budgets(&mut self, cx: &mut Context<'_>, trims: &Trims) {
        let trimmed = (cx.journal.trimmed()).with(&self.router.history.budgets, trims);
        let head = cx.journal.next_offset();
        self.set_trimmed(cx, trimmed.filter(|it| it.end() <= head));
    }

    fn set_trimmed(&mut self, cx: &mut Context<'_>, trimmed: Option<Trimmed>) {
        let Some(trimmed) = trimmed else { return };
        for key in self.consumer_keys() {
            self.review_cursor(cx, key);
            let (group, known) = (&mut self.consumers[key], cx.journal.trimmed().count());
            let is_overtaken = group.cursor.as_ref().is_some_and(|it| {
                let from = it.position.offset(cx.journal.next_offset());
                !it.is_owed && it.is_placed() && trimmed.overtakes(&group.filter, from, known)
            });
            // An assignment on its way may name messages that some nodes are about to remove.
            if group.is_shared() && is_overtaken {
                group.version += 1;
                self.store_consumer_now(cx, key);
            }
        }
        cx.emit(self, Event::Trimming(&trimmed));
        let mut row = Vec::new();
        trimmed.encode(&mut row);
        cx.journal.put(rows::BROKER, rows::TRIMMED, &row);
        cx.journal.set_trimmed(trimmed);
    }
}

impl View<'_> {
    pub fn retention(&self) -> Retention {
        let (budgets, now) = (&self.router.history.budgets, self.log_time(self.now));
        Retention::new(budgets, |ms| self.timeline.certainly_ago(now, ms))
    }
}
