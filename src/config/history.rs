//! `[history]` and its rules.

use std::time::Duration;

use bytesize::{GIB, MIB};
use serde::Deserialize;

use super::value;
use crate::mqtt::topic::{self, DEAD_LETTERS};

/// The topics of keys, services and rooms. They are in history unless they are excluded, and the
/// store holds their retained messages.
pub(crate) const STORE_TREES: [&str; 3] = ["$kv/#", "$services/#", "$rooms/#"];

/// Every message that is written may be matched against each filter of the rules.
const MAX_RULES: usize = 100;
const MAX_FILTERS: usize = 1000;

/// `[history]`: what can be replayed, and for how long.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct History {
    #[serde(deserialize_with = "value::filters")]
    pub topics: Vec<String>,
    #[serde(deserialize_with = "value::filters")]
    pub exclude: Vec<String>,
    #[serde(deserialize_with = "value::size::<_, _, { 8 * MIB }, { u64::MAX }>")]
    pub max_size: u64,
    #[serde(deserialize_with = "value::positive_duration")]
    pub max_age: Duration,
    #[serde(rename = "rule")]
    pub rules: Vec<HistoryRule>,
}

/// `[[history.rule]]`: a budget of their own for some topics. A limit that it lacks is `[history]`'s.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct HistoryRule {
    #[serde(deserialize_with = "value::filters")]
    pub topics: Vec<String>,
    #[serde(deserialize_with = "value::some_size::<_, MIB>")]
    pub max_size: Option<u64>,
    #[serde(deserialize_with = "value::some_positive_duration")]
    pub max_age: Option<Duration>,
}

impl Default for History {
    fn default() -> Self {
        Self {
            topics: vec!["#".to_owned()],
            exclude: Vec::new(),
            max_size: GIB,
            max_age: Duration::from_hours(7 * 24),
            rules: Vec::new(),
        }
    }
}

impl History {
    /// The filters, size and age of each rule, and then of the budgets for keys, services and rooms,
    /// and for dead letters, which has no limit.
    pub fn budgets(&self) -> impl Iterator<Item = (Vec<String>, u64, Duration)> {
        let store = (
            STORE_TREES.map(str::to_owned).into(),
            self.max_size / 8,
            self.max_age,
        );
        let budget = |rule: &HistoryRule| {
            let max_size = rule.max_size.unwrap_or(self.max_size);
            (
                rule.topics.clone(),
                max_size,
                rule.max_age.unwrap_or(self.max_age),
            )
        };
        let dead_letters = (vec![DEAD_LETTERS.to_owned()], u64::MAX, Duration::MAX);
        self.rules.iter().map(budget).chain([store, dead_letters])
    }

    /// The filters of the topics that are in history unless they are excluded.
    pub fn kept(&self) -> impl Iterator<Item = &str> {
        let configured = self.topics.iter().map(String::as_str);
        configured.chain(STORE_TREES).chain([DEAD_LETTERS])
    }

    /// Returns false if no topic that matches `filter` is in history.
    pub fn may_match(&self, filter: &str) -> bool {
        let is_excluded = |part: &str| self.exclude.iter().any(|outer| topic::covers(outer, part));
        self.kept()
            .filter_map(|kept| topic::intersection(kept, filter))
            .any(|part| !is_excluded(&part))
    }

    /// Returns the key that is at fault, and why.
    pub(super) fn check(&self) -> Result<(), (String, String)> {
        let filters: usize = self.rules.iter().map(|it| it.topics.len()).sum();
        if let Some(index) = self.rules.iter().position(|it| it.topics.is_empty()) {
            let cause = "must list at least one filter, such as [\"camera/#\"]";
            Err((format!("history.rule[{index}].topics"), cause.to_owned()))
        } else if self.rules.len() > MAX_RULES || filters > MAX_FILTERS {
            let rules = self.rules.len();
            let cause = format!(
                "there are {rules} rules with {filters} filters, and the most is {MAX_RULES} with \
                 {MAX_FILTERS}"
            );
            Err(("history.rule".to_owned(), cause))
        } else {
            Ok(())
        }
    }

    /// Logs each filter of a rule that no message can come under.
    pub fn warn_of_idle_rules(&self) {
        self.idle_filters().for_each(|it| tracing::warn!("{it}"));
    }

    fn idle_filters(&self) -> impl Iterator<Item = String> {
        let rules = self.rules.iter().enumerate();
        let filters = rules.flat_map(|(index, it)| it.topics.iter().map(move |it| (index, it)));
        filters.filter_map(|(index, filter)| {
            let cause = match shadowing(&self.rules[..index], filter) {
                Some(earlier) => format!(
                    "is shadowed by history.rule[{earlier}], since the first rule that matches \
                     counts: put the narrower rule first"
                ),
                None if self.may_match(filter) => return None,
                None => "matches nothing that history.topics and history.exclude keep".to_owned(),
            };
            Some(format!("history.rule[{index}]: {filter:?} {cause}"))
        })
    }
}

/// If the rules together match all that `filter` does, the index of the last that it takes.
fn shadowing(rules: &[HistoryRule], filter: &str) -> Option<usize> {
    let covering = |filter: &str| {
        let covers = |rule: &HistoryRule| rule.topics.iter().any(|it| topic::covers(it, filter));
        rules.iter().position(covers)
    };
    // `a/#` is `a` and `a/+/#`, which different rules may cover.
    let (mut rest, mut last) = (filter.to_owned(), 0);
    loop {
        if let Some(index) = covering(&rest) {
            return Some(index.max(last));
        }
        let parent = rest.strip_suffix('#')?;
        if let Some(parent) = parent.strip_suffix('/').filter(|it| !it.is_empty()) {
            last = last.max(covering(parent)?);
        }
        rest = format!("{parent}+/#");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_is_reported_exactly_if_no_message_can_come_under_it() {
        for (earlier, filter, expected) in [
            (
                &["camera/#"][..],
                "camera/door/#",
                Some("by history.rule[0]"),
            ),
            (&["x", "#"], "a/b", Some("by history.rule[1]")),
            (&["a/+/#", "a"], "a/#", Some("by history.rule[1]")),
            (&["+", "+/+/#"], "#", Some("by history.rule[1]")),
            (&["a/+/#"], "a/#", None),
            (&["a", "a/+"], "a/#", None),
            (&["camera/door/#"], "camera/#", None),
            (&["#"], "$kv/big/#", None),
            (&[], "raw/1", Some("matches nothing")),
            (&[], "$share/g/a", Some("matches nothing")),
        ] {
            let rule = |filter: &&str| HistoryRule {
                topics: vec![filter.to_string()],
                ..HistoryRule::default()
            };
            let history = History {
                exclude: vec!["raw/#".to_owned()],
                rules: earlier.iter().chain([&filter]).map(rule).collect(),
                ..History::default()
            };
            let found = Vec::from_iter(history.idle_filters());
            assert_eq!(found.len(), usize::from(expected.is_some()), "{filter}");
            assert!(expected.is_none_or(|it| found[0].contains(it)), "{found:?}");
        }
    }
}
