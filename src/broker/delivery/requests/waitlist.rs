//! Waiting requests, indexed so that a write finds its own and never looks at the others.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Bound, Range};

use crate::store::{Key, Store, Watch};

/// It is never used again, and ascends in order of arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WaitId(u64);

impl WaitId {
    pub const FIRST: Self = Self(0);
    const LAST: Self = Self(u64::MAX);
}

struct Wait<T> {
    watch: Watch,
    /// When it times out, or once it is woken, when it is to be answered.
    deadline: u64,
    waiter: T,
}

/// A change of a key, and the waits on lists that have yet to be asked about it.
pub struct Change {
    pub key: Key,
    waits: Range<WaitId>,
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
    /// Those of `waits` that are over but not yet answered, by deadline. They are in no other index.
    woken: BTreeSet<(u64, WaitId)>,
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
        if !self.woken.remove(&(wait.deadline, id)) {
            self.unindex(id, wait.watch, wait.deadline);
        }
        Some(wait.waiter)
    }

    /// Keeps a wait for its answer `at` that time, and lets no change or timeout end it again.
    pub fn wake(&mut self, id: WaitId, at: u64) {
        let Some(wait) = self.waits.get_mut(&id) else {
            return;
        };
        let (watch, before) = (
            wait.watch.clone(),
            std::mem::replace(&mut wait.deadline, at),
        );
        if !self.woken.remove(&(before, id)) {
            self.unindex(id, watch, before);
        }
        self.woken.insert((at, id));
    }

    /// The woken waits that are to be answered by now, oldest first.
    pub fn woken(&self, clock: u64) -> impl Iterator<Item = WaitId> {
        self.woken
            .range(..=(clock, WaitId::LAST))
            .map(|&(_, id)| id)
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

    /// The waits from this one on, in order of arrival.
    pub fn iter_mut(&mut self, from: WaitId) -> impl Iterator<Item = (WaitId, &Watch, &mut T)> {
        (self.waits.range_mut(from..)).map(|(&id, wait)| (id, &wait.watch, &mut wait.waiter))
    }

    pub fn next_deadline(&self) -> Option<u64> {
        let firsts = self
            .by_deadline
            .first()
            .into_iter()
            .chain(self.woken.first());
        firsts.map(|&(deadline, _)| deadline).min()
    }

    pub fn timed_out(&self, clock: u64) -> impl Iterator<Item = WaitId> {
        self.by_deadline
            .range(..=(clock, WaitId::LAST))
            .map(|&(_, id)| id)
    }

    /// A change that has just been made.
    pub fn change_of(&self, key: &Key) -> Change {
        Change {
            key: key.clone(),
            waits: WaitId::FIRST..WaitId(self.next_id),
        }
    }

    /// At most `most` waits that a change may end, and fewer only if there are no more. Those on its
    /// key come again until they are taken. Those on lists come once, whoever may see the key.
    pub fn concerned_by(&self, change: &mut Change, store: &Store, most: usize) -> Vec<WaitId> {
        let (key, mut found) = (&change.key, Vec::new());
        let mut on_key = self
            .by_version
            .range((key.clone(), 0, WaitId::FIRST)..=(key.clone(), u64::MAX, WaitId::LAST))
            .peekable();
        if on_key.peek().is_some() {
            let version = store.entry(key).version;
            let passed = on_key.take_while(|(_, above, _)| *above < version);
            found.extend(passed.map(|&(.., id)| id).take(most));
        }
        let mut on_room = self
            .by_room
            .range((key.clone(), WaitId::FIRST)..=(key.clone(), WaitId::LAST))
            .peekable();
        if on_room.peek().is_some() && store.is_settled(key) {
            found.extend(on_room.map(|&(_, id)| id).take(most - found.len()));
        }
        let room = most - found.len();
        let lists = self.prefixes_of(key.topic().as_bytes());
        let mut on_lists = Vec::from_iter(
            lists.flat_map(|ids| ids.range(change.waits.clone()).take(room).copied()),
        );
        on_lists.sort_unstable();
        on_lists.truncate(room);
        if let Some(last) = on_lists.last() {
            change.waits.start = WaitId(last.0 + 1);
        }
        found.extend(on_lists);
        found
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
            let change = &mut list.change_of(&Key::plain(&key).unwrap());
            let turns = std::iter::repeat_with(|| list.concerned_by(change, &store, 3));
            let ended = Vec::from_iter(turns.take_while(|it| !it.is_empty()).flatten());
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
