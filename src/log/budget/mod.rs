//! Budgets: each has some of the topics, and keeps their history to a size and an age of its own.
//!
//! A message is not marked with its budget, so a change of rules applies to what is already stored.

mod retention;
mod shares;
mod trimmed;

use std::sync::Arc;

pub use self::retention::Retention;
pub(super) use self::retention::next_trims;
pub(super) use self::shares::{ShareCounter, Shares};
pub use self::trimmed::{Trim, Trimmed, Trims, UNKNOWN_TIME};
use super::codec::{Decoder, Encode, Malformed};
use super::format::mix;
use crate::config;
use crate::mqtt::topic;

/// Topics, as filters and the earlier rules' filters that take some of them away.
#[derive(Debug, PartialEq, Eq)]
struct TopicSet {
    /// A hash of the filters. It names the set in commands and files, and so outlasts its rule.
    id: u64,
    /// With none, the set starts from every topic.
    filters: Vec<String>,
    except: Vec<String>,
}

impl TopicSet {
    fn new(filters: Vec<String>, except: Vec<String>) -> Self {
        let (id, mut encoded) = (0, Vec::new());
        let set = Self {
            id,
            filters,
            except,
        };
        set.encode(&mut encoded);
        let id = (encoded.iter()).fold(1, |id, &byte| mix(id, u64::from(byte) << 8 | 1));
        Self { id, ..set }
    }

    fn is_everything(&self) -> bool {
        self.filters.is_empty() && self.except.is_empty()
    }

    fn all_but_dead_letters() -> Self {
        Self::new(Vec::new(), vec![topic::DEAD_LETTERS.to_owned()])
    }

    fn is_all_but_dead_letters(&self) -> bool {
        self.filters.is_empty() && self.except == [topic::DEAD_LETTERS]
    }

    fn contains(&self, name: &str) -> bool {
        let any_matches = |filters: &[String]| filters.iter().any(|it| topic::matches(it, name));
        (self.filters.is_empty() || any_matches(&self.filters)) && !any_matches(&self.except)
    }

    /// Returns false if no topic that matches `filter` is in the set.
    fn overlaps(&self, filter: &str) -> bool {
        let is_left = |part: &str| !self.except.iter().any(|it| topic::covers(it, part));
        let mut parts = (self.filters.iter()).filter_map(|it| topic::intersection(it, filter));
        match self.filters.is_empty() {
            true => is_left(filter),
            false => parts.any(|part| is_left(&part)),
        }
    }

    /// Returns true only if every topic that matches `filter` is in the set.
    fn covers(&self, filter: &str) -> bool {
        (self.filters.is_empty() || self.filters.iter().any(|it| topic::covers(it, filter)))
            && !self.except.iter().any(|it| topic::overlaps(it, filter))
    }

    fn encode(&self, out: &mut Vec<u8>) {
        for filters in [&self.filters, &self.except] {
            out.put_list(filters, |out, filter| out.put_str(filter));
        }
    }

    fn decode(input: &mut Decoder<'_>) -> Result<Self, Malformed> {
        let mut filters = || input.list(|it| it.str().map(str::to_owned));
        Ok(Self::new(filters()?, filters()?))
    }
}

#[derive(Debug)]
struct TopicBudget {
    topics: Arc<TopicSet>,
    max_size: u64,
    max_age_ms: u64,
}

impl TopicBudget {
    /// History is trimmed a segment at a time, so a segment holds about this part of a budget at most.
    const STEPS: u64 = 8;

    /// Only the budget of the dead letters that no rule covers is.
    fn is_unlimited(&self) -> bool {
        self.max_age_ms == u64::MAX && self.topics.filters == [topic::DEAD_LETTERS]
    }
}

/// One of the budgets' filters, prepared for matching every message that is written.
#[derive(Debug)]
struct RuleMatcher {
    prefix: Box<[u8]>,
    filter: String,
    budget: usize,
}

/// The budgets in force. Every topic is in exactly one.
#[derive(Debug)]
pub struct Budgets {
    /// The last has the topics that no other has.
    list: Vec<TopicBudget>,
    /// A hash of which topics go with which, whatever the limits.
    layout: u64,
    matchers: Vec<RuleMatcher>,
    /// Whether any filter can match a topic that starts with each byte.
    may_match: [bool; 256],
}

impl Budgets {
    pub fn new(history: &config::History) -> Self {
        let (mut list, mut matchers) = (Vec::new(), Vec::<RuleMatcher>::new());
        let last = (Vec::new(), history.max_size, history.max_age);
        for (filters, max_size, max_age) in history.budgets().chain([last]) {
            let takes_some = |earlier: &&String| {
                filters.is_empty() || filters.iter().any(|it| topic::overlaps(it, earlier))
            };
            let earlier = matchers.iter().map(|it| &it.filter);
            let mut except = Vec::from_iter(earlier.filter(takes_some).cloned());
            except.sort_unstable();
            matchers.extend(filters.iter().map(|filter| RuleMatcher {
                prefix: topic::literal_prefix(filter).as_bytes().into(),
                filter: filter.clone(),
                budget: list.len(),
            }));
            list.push(TopicBudget {
                topics: Arc::new(TopicSet::new(filters, except)),
                max_size,
                max_age_ms: max_age.as_millis().try_into().unwrap_or(u64::MAX),
            });
        }
        let starts = |byte: usize, it: &RuleMatcher| {
            it.prefix.first().is_none_or(|&it| byte == usize::from(it))
        };
        Self {
            layout: list.iter().fold(1, |layout, it| mix(layout, it.topics.id)),
            may_match: std::array::from_fn(|byte| matchers.iter().any(|it| starts(byte, it))),
            list,
            matchers,
        }
    }

    /// The index of a topic's budget.
    #[inline]
    fn index_of(&self, name: &[u8]) -> usize {
        let matches = |it: &&RuleMatcher| {
            name.starts_with(&it.prefix)
                && str::from_utf8(name).is_ok_and(|name| topic::matches(&it.filter, name))
        };
        let may_match = name
            .first()
            .is_some_and(|&it| self.may_match[usize::from(it)]);
        let matched = may_match.then(|| self.matchers.iter().find(matches));
        (matched.flatten()).map_or(self.list.len() - 1, |it| it.budget)
    }

    fn get(&self, id: u64) -> Option<&TopicBudget> {
        self.list.iter().find(|it| it.topics.id == id)
    }
}
