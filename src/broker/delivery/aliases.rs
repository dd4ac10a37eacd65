//! The topic aliases that a connection has set, and the bound on their memory.

use std::sync::Arc;

use super::{ConnectionKey, Delivery};
use crate::broker::state::SMALL_SESSION_BYTES;
use crate::mqtt::{Publish, Reason, Violation};

pub const TOPIC_ALIAS_MAXIMUM: u16 = 128;
/// The most that the topics of one connection's aliases may take.
const MAX_ALIAS_BYTES: usize = 256 << 10;

#[derive(Default)]
pub struct Aliases {
    topics: Vec<Option<Arc<str>>>,
    bytes: usize,
}

impl Aliases {
    pub fn get(&self, alias: u16) -> Option<&Arc<str>> {
        self.topics.get(usize::from(alias))?.as_ref()
    }
}

/// What counts towards the bound on all connections together. Small aliases always fit.
fn excess(bytes: usize) -> usize {
    bytes.saturating_sub(SMALL_SESSION_BYTES)
}

impl Delivery {
    /// The topic of a PUBLISH that has not been taken yet, unless its alias is unknown.
    pub fn topic_of<'a>(&'a self, key: ConnectionKey, publish: &Publish<'a>) -> Option<&'a str> {
        match publish.alias.filter(|_| publish.topic.is_empty()) {
            Some(alias) => self.connections[key]
                .aliases
                .get(alias)
                .map(|topic| &**topic),
            None => Some(publish.topic),
        }
    }

    /// Sets or looks up a topic alias.
    pub fn resolve_alias(
        &mut self,
        key: ConnectionKey,
        alias: u16,
        topic: &str,
    ) -> Result<Arc<str>, Violation> {
        if alias > TOPIC_ALIAS_MAXIMUM {
            let cause = "the topic alias is above the maximum in CONNACK";
            return Err(Violation::new(Reason::TOPIC_ALIAS_INVALID, cause));
        }
        let (aliases, index) = (&mut self.connections[key].aliases, usize::from(alias));
        let old = aliases.get(alias).cloned();
        if topic.is_empty() {
            return old.ok_or(Violation::protocol("the topic alias has not been set"));
        }
        let bytes = aliases.bytes + topic.len() - old.map_or(0, |it| it.len());
        let total = self.alias_bytes + excess(bytes) - excess(aliases.bytes);
        if bytes > MAX_ALIAS_BYTES {
            let cause = "the connection's topic aliases take more than 256 KiB";
            return Err(Violation::new(Reason::QUOTA_EXCEEDED, cause));
        } else if total > self.limits.max_session_memory / 4 {
            let cause = "topic aliases take a quarter of limits.max_session_memory";
            return Err(Violation::new(Reason::QUOTA_EXCEEDED, cause));
        }
        (aliases.bytes, self.alias_bytes) = (bytes, total);
        let topics = &mut aliases.topics;
        topics.resize(topics.len().max(index + 1), None);
        Ok(topics[index].insert(topic.into()).clone())
    }

    pub(super) fn forget_aliases(&mut self, key: ConnectionKey) {
        self.alias_bytes -= excess(std::mem::take(&mut self.connections[key].aliases).bytes);
    }
}
