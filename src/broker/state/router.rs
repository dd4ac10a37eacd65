//! Where a message on a topic goes, with a cache for topics that repeat.

use std::hash::BuildHasher;

use smallvec::SmallVec;

use super::history::HistoryTopics;
use super::{ConsumerKey, SessionKey, SubscriptionOptions, Trie};
use crate::mqtt::QoS;

/// The cache uses as many slots as suit the trie. A small trie is in the processor's cache, and is
/// walked sooner than a large table is looked up.
const MIN_SLOTS: usize = 1 << 10;
const MAX_SLOTS: usize = 1 << 16;
const SLOTS_PER_NODE: usize = 4;
/// A route that is larger than this is not cached, so that a few cannot take the whole cache.
const MAX_CACHED_BYTES: usize = 8 << 20;
const CACHE_BYTES: usize = 32 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RouteTarget {
    Session(SessionKey),
    Consumer(ConsumerKey),
}

#[derive(Default)]
pub struct Route {
    topic: SmallVec<[u8; 48]>,
    /// The `Router::generation` that this was found in.
    generation: u64,
    /// The cache slot that it goes back to.
    slot: Option<usize>,
    /// What it counts for in `Router::cached_bytes`.
    charge: usize,
    pub in_history: bool,
    /// Whether a target may have to queue a message of QoS 1 or 2.
    pub may_queue: bool,
    pub has_consumers: bool,
    /// Whether every session among the targets may read the topic, once that has been asked.
    pub all_may_read: Option<bool>,
    /// They are sorted, so that a session's overlapping subscriptions are neighbours. A consumer has no
    /// options of its own: its members do.
    pub targets: SmallVec<[(RouteTarget, Option<SubscriptionOptions>); 1]>,
}

/// One session's or one consumer's entries in a route.
pub type Matches = [(RouteTarget, Option<SubscriptionOptions>)];

impl Route {
    #[inline]
    pub fn by_target(&self) -> impl Iterator<Item = (RouteTarget, &Matches)> {
        (self.targets.chunk_by(|a, b| a.0 == b.0)).map(|matches| (matches[0].0, matches))
    }
}

#[derive(Default)]
struct CacheSlot {
    /// The hash of the last topic that missed. Only a topic that misses twice running is cached,
    /// so topics that never repeat allocate nothing and evict nothing.
    candidate: u64,
    route: Option<Box<Route>>,
}

pub struct Router {
    trie: Trie<RouteTarget, Option<SubscriptionOptions>>,
    pub history: HistoryTopics,
    /// It counts the changes that outdate routes.
    generation: u64,
    hasher: foldhash::fast::RandomState,
    /// Its length is a power of two, and grows with the subscriptions.
    cache: Vec<CacheSlot>,
    cached_bytes: usize,
    spare: Option<Box<Route>>,
}

impl Router {
    pub fn new(history: HistoryTopics) -> Self {
        Self {
            trie: Trie::new(),
            history,
            generation: 0,
            hasher: Default::default(),
            cache: (0..MIN_SLOTS).map(|_| CacheSlot::default()).collect(),
            cached_bytes: 0,
            spare: None,
        }
    }

    pub fn set_history(&mut self, history: HistoryTopics) {
        self.history = history;
        self.generation += 1;
    }

    /// It must be called whenever a session with subscriptions may have lost a right.
    pub fn forget_rights(&mut self) {
        self.generation += 1;
    }

    pub fn add(&mut self, filter: &str, target: RouteTarget, options: Option<SubscriptionOptions>) {
        self.trie.insert(filter, target, options);
        self.generation += 1;
        let slots = (self.trie.node_count() * SLOTS_PER_NODE).next_power_of_two();
        let slots = slots.clamp(self.cache.len(), MAX_SLOTS);
        self.cache.resize_with(slots, CacheSlot::default);
    }

    pub fn remove(&mut self, filter: &str, target: RouteTarget) {
        self.trie.remove(filter, target);
        self.generation += 1;
    }

    /// Takes the route out, so that the state can be changed while it is followed. Return it with
    /// `put_back`.
    #[inline]
    pub fn take(&mut self, topic: &str) -> Box<Route> {
        let hash = self.hasher.hash_one(topic);
        let index = hash as usize & (self.cache.len() - 1);
        let slot = &mut self.cache[index];
        match slot
            .route
            .take_if(|route| *route.topic == *topic.as_bytes())
        {
            Some(route) if route.generation == self.generation => route,
            Some(route) => self.refill(topic, route, Some(index)),
            None => {
                let repeats = std::mem::replace(&mut slot.candidate, hash) == hash;
                let evicted = slot.route.take_if(|_| repeats);
                let route = evicted.or_else(|| self.spare.take()).unwrap_or_default();
                self.refill(topic, route, repeats.then_some(index))
            }
        }
    }

    #[inline]
    pub fn put_back(&mut self, route: Box<Route>) {
        match route.slot {
            Some(index) => self.cache[index].route = Some(route),
            None => self.spare = Some(route),
        }
    }

    /// Finds a route without the cache.
    pub fn find(&self, topic: &str) -> Route {
        let mut route = Route::default();
        self.walk(topic, &mut route);
        route
    }

    /// Appends the subscriptions and consumers that match a topic, in no order.
    pub fn collect(
        &self,
        topic: &str,
        found: &mut impl Extend<(RouteTarget, Option<SubscriptionOptions>)>,
    ) {
        self.trie.collect(topic, found);
    }

    fn walk(&self, topic: &str, route: &mut Route) {
        route.generation = self.generation;
        route.in_history = self.history.includes(topic);
        route.all_may_read = None;
        route.targets.clear();
        self.trie.collect(topic, &mut route.targets);
        route.targets.sort_by_key(|(target, _)| *target);
        route.has_consumers =
            (route.targets.iter()).any(|(it, _)| matches!(it, RouteTarget::Consumer(_)));
        route.may_queue = (route.targets.iter())
            .any(|(_, options)| options.is_none_or(|options| options.qos() > QoS::AtMostOnce));
    }

    fn refill(&mut self, topic: &str, mut route: Box<Route>, slot: Option<usize>) -> Box<Route> {
        self.walk(topic, &mut route);
        self.cached_bytes -= std::mem::take(&mut route.charge);
        let bytes = size_of::<Route>() + topic.len() + size_of_val(route.targets.as_slice());
        route.slot =
            slot.filter(|_| bytes <= MAX_CACHED_BYTES && self.cached_bytes + bytes <= CACHE_BYTES);
        if route.slot.is_some() {
            route.topic = topic.as_bytes().into();
            route.targets.shrink_to_fit();
            route.charge = bytes;
            self.cached_bytes += bytes;
        }
        route
    }
}
