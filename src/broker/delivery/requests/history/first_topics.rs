//! A value for each of the first topics in order, of topics that come in any order.

use std::collections::BTreeSet;
use std::ops::Bound;
use std::sync::Arc;

use foldhash::HashMap;

pub struct FirstTopics<V> {
    values: HashMap<Arc<str>, V>,
    /// The same topics, in order.
    order: BTreeSet<Arc<str>>,
    /// The first topic that there was no room for. It only ever moves towards the front, so a topic
    /// that is here at the end has been here since it first came.
    cutoff: Option<Arc<str>>,
}

impl<V> Default for FirstTopics<V> {
    fn default() -> Self {
        Self {
            values: HashMap::default(),
            order: BTreeSet::new(),
            cutoff: None,
        }
    }
}

impl<V> FirstTopics<V> {
    pub fn len(&self) -> usize {
        self.values.len()
    }

    /// Whether a topic has been left out.
    pub fn has_more(&self) -> bool {
        self.cutoff.is_some()
    }

    #[inline]
    pub fn admits(&self, topic: &str) -> bool {
        self.cutoff.as_deref().is_none_or(|cutoff| topic < cutoff)
    }

    #[inline]
    pub fn get(&self, topic: &str) -> Option<&V> {
        self.values.get(topic)
    }

    #[inline]
    pub fn get_mut(&mut self, topic: &str) -> Option<&mut V> {
        self.values.get_mut(topic)
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.values.values_mut()
    }

    /// Adds a topic that is admitted, and not yet here.
    pub fn insert(&mut self, topic: &str, value: V) {
        let topic = Arc::<str>::from(topic);
        self.order.insert(topic.clone());
        self.values.insert(topic, value);
    }

    /// Leaves out the last topic, and from now on all that would follow it.
    pub fn evict_last(&mut self) -> Option<(Arc<str>, V)> {
        let topic = self.order.pop_last()?;
        self.cutoff = Some(topic.clone());
        self.values.remove_entry(&topic)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &V)> {
        (self.order.iter()).map(|topic| (&**topic, &self.values[topic]))
    }

    pub fn topics_from<'a>(&'a self, from: &str) -> impl Iterator<Item = &'a str> + use<'a, V> {
        let topics = self
            .order
            .range::<str, _>((Bound::Included(from), Bound::Unbounded));
        topics.map(|topic| &**topic)
    }
}
