//! Waiting requests, indexed so that a write finds its own and never looks at the others.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use crate::store::{Key, Store, Watch};

/// It is never used again, and ascends in order of arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WaitId(u64);

impl WaitId {
    const FIRST: Self = Self(0);
    const LAST: Self = Self(u64::MAX);
}

struct Wait<T> {
    watch: Watch,
    deadline: u64,
    waiter: T,
}

pub struct Waitlist<T> {
    waits: BTreeMap<WaitId, Box<Wait<T>>>,
    next_id: u64,
    /// Each is with the version that it waits to see passed.
    by_version: BTreeSet<(Key, u64, WaitId)>,
    by_room: BTreeSet<(Key, WaitId)>,
    /// No set is empty.
    by_prefix: BTreeMap<Box<[u8]>, BTreeSet<WaitId>>,
    by_deadline: BTreeSet<(u64, WaitId)>,
    /// Those of `waits` that are over but not yet answered. They are in no other index.
    woken: BTreeSet<WaitId>,
}

impl<T> Default for Waitlist<T> {
    fn default() -> Self {
        Self {
            waits: BTreeMap::new(),
            next_id: 0,
            by_version: BTreeSet::new(),
            by_room: BTreeSet::new(),
            by_prefix: BTreeMap::new(),
            by_deadline: BTreeSet::new(),
            woken: BTreeSet::new(),
        }
    }
}

impl<T> Waitlist<T> {
    pub fn len(&self) -> usize {
        self.waits.len()
    }

    pub fn insert(&mut self, watch: Watch, deadline: u64, waiter: T) -> WaitId {
        let id = WaitId(self.next_id);
        self.next_id += 1;
        match &watch {
            Watch::Version { key, above } => self.by_version.insert((key.clone(), *above, id)),
            Watch::Activation { room } => self.by_room.insert((room.clone(), id)),
            Watch::Change { prefix, .. } => self
                .by_prefix
                .entry(prefix.as_bytes().into())
                .or_default()
                .insert(id),
        };
        self.by_deadline.insert((deadline, id));
        self.waits.insert(
            id,
            Box::new(Wait {
                watch,
                deadline,
                waiter,
            }),
        );
        id
    }

    pub fn get(&self, id: WaitId) -> Option<&T> {
        self.waits.get(&id).map(|wait| &wait.waiter)
    }

    pub fn remove(&mut self, id: WaitId) -> Option<T> {
        let wait = self.waits.remove(&id)?;
        if !self.woken.remove(&id) {
            self.unindex(id, wait.watch, wait.deadline);
        }
        Some(wait.waiter)
    }

    /// Keeps a wait for its answer, and lets neither a change nor its deadline end it again.
    pub fn wake(&mut self, id: WaitId) {
        if let Some(wait) = self.waits.get(&id)
            && self.woken.insert(id)
        {
            self.unindex(id, wait.watch.clone(), wait.deadline);
        }
    }

    #[inline]
    pub fn has_woken(&self) -> bool {
        !self.woken.is_empty()
    }

    /// The woken waits, in order of arrival.
    pub fn woken(&self) -> impl Iterator<Item = WaitId> {
        self.woken.iter().copied()
    }

    fn unindex(&mut self, id: WaitId, watch: Watch, deadline: u64) {
        self.by_deadline.remove(&(deadline, id));
        match watch {
            Watch::Version { key, above } => drop(self.by_version.remove(&(key, above, id))),
            Watch::Activation { room } => drop(self.by_room.remove(&(room, id))),
            Watch::Change { prefix, .. } => {
                let ids = self
                    .by_prefix
                    .get_mut(prefix.as_bytes())
                    .expect("every wait is indexed");
                ids.remove(&id);
                if ids.is_empty() {
                    self.by_prefix.remove(prefix.as_bytes());
                }
            }
        }
    }

    pub fn take_all(&mut self) -> impl Iterator<Item = T> + use<T> {
        let emptied = Self {
            next_id: self.next_id,
            ..Self::default()
        };
        std::mem::replace(self, emptied)
            .waits
            .into_values()
            .map(|wait| wait.waiter)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (WaitId, &Watch, &mut T)> {
        self.waits
            .iter_mut()
            .map(|(&id, wait)| (id, &wait.watch, &mut wait.waiter))
    }

    pub fn next_deadline(&self) -> Option<u64> {
        self.by_deadline.first().map(|&(deadline, _)| deadline)
    }

    pub fn timed_out(&self, clock: u64) -> impl Iterator<Item = WaitId> {
        self.by_deadline
            .range(..=(clock, WaitId::LAST))
            .map(|&(_, id)| id)
    }

    /// The waits that a change of `key` ends. One on a list needs a waiter who `may_see` the key.
    pub fn ended_by(&self, key: &Key, store: &Store, may_see: impl Fn(&T) -> bool) -> Vec<WaitId> {
        let mut ended = Vec::new();
        let mut on_key = self
            .by_version
            .range((key.clone(), 0, WaitId::FIRST)..=(key.clone(), u64::MAX, WaitId::LAST))
            .peekable();
        if on_key.peek().is_some() {
            let version = store.entry(key).version;
            ended.extend(
                on_key
                    .take_while(|(_, above, _)| *above < version)
                    .map(|&(.., id)| id),
            );
        }
        let mut on_room = self
            .by_room
            .range((key.clone(), WaitId::FIRST)..=(key.clone(), WaitId::LAST))
            .peekable();
        if on_room.peek().is_some() && store.is_settled(key) {
            ended.extend(on_room.map(|&(_, id)| id));
        }
        let on_lists = self.prefixes_of(key.topic().as_bytes()).flatten();
        ended.extend(on_lists.filter(|id| may_see(&self.waits[id].waiter)));
        ended
    }

    /// The waits on every prefix of `topic`. Each look-up either finds one, or shortens the text
    /// to what it shares with its nearest neighbour, so other prefixes are skipped in bulk.
    fn prefixes_of<'a>(&'a self, topic: &'a [u8]) -> impl Iterator<Item = &'a BTreeSet<WaitId>> {
        let mut bound = Bound::Included(topic);
        std::iter::from_fn(move || {
            loop {
                let (nearest, ids) = self
                    .by_prefix
                    .range::<[u8], _>((Bound::Unbounded, bound))
                    .next_back()?;
                let shared = nearest
                    .iter()
                    .zip(topic)
                    .take_while(|(a, b)| a == b)
                    .count();
                if shared == nearest.len() {
                    bound = Bound::Excluded(&topic[..shared]);
                    return Some(ids);
                }
                bound = Bound::Included(&topic[..shared]);
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Limits;

    #[test]
    fn a_change_ends_exactly_the_waits_on_its_prefixes_and_removal_leaves_nothing() {
        let store = Store::new(&Limits::default());
        let mut rng = fastrand::Rng::with_seed(1);
        let mut text = |min| {
            (0..rng.usize(min..5))
                .map(|_| rng.choice(['a', 'é', 'è']).unwrap())
                .collect::<String>()
        };
        let mut list = Waitlist::default();
        let prefixes: Vec<String> = (0..40).map(|_| text(0)).collect();
        let ids: Vec<_> = prefixes
            .iter()
            .map(|prefix| list.insert(Watch::keys(prefix, 0), 0, ()))
            .collect();
        for key in (0..200).map(|_| text(1)) {
            let mut ended = list.ended_by(&Key::plain(&key).unwrap(), &store, |()| true);
            ended.sort();
            let expected = ids
                .iter()
                .zip(&prefixes)
                .filter(|(_, prefix)| key.starts_with(*prefix));
            assert_eq!(
                ended,
                expected.map(|(&id, _)| id).collect::<Vec<_>>(),
                "{key}"
            );
        }
        for id in ids {
            list.remove(id).unwrap();
        }
        assert!(list.by_prefix.is_empty() && list.next_deadline().is_none());
    }
}
