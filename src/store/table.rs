//! The records in topic order, and the indexes that follow from them.
//!
//! Writing, rolling back and recovering all go through [`KeyTable::replace`], so an index cannot
//! disagree with the records.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use super::key::Key;
use super::record::{KeyEntry, KeyRecord, Lease, Owner};

/// Records, and the bytes that they take.
#[derive(Default)]
pub(super) struct Records {
    records: BTreeSet<KeyRecord>,
    bytes: usize,
}

impl Records {
    pub fn len(&self) -> usize {
        self.records.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The records whose topics start with `prefix` and sort above `after`.
    pub fn under<'a, 'p>(
        &'a self,
        prefix: &'p str,
        after: Option<&str>,
    ) -> impl Iterator<Item = &'a KeyRecord> + use<'a, 'p> {
        let start = match after {
            Some(after) if after >= prefix => Bound::Excluded(after.as_bytes()),
            _ => Bound::Included(prefix.as_bytes()),
        };
        let records = self.records.range::<[u8], _>((start, Bound::Unbounded));
        records.take_while(move |record| record.topic().starts_with(prefix))
    }

    fn get(&self, key: &Key) -> Option<&KeyRecord> {
        self.records.get(key.topic().as_bytes())
    }

    fn put(&mut self, record: KeyRecord) -> Option<KeyRecord> {
        self.bytes += record.size();
        self.records
            .replace(record)
            .inspect(|old| self.bytes -= old.size())
    }

    fn take(&mut self, key: &Key) -> Option<KeyRecord> {
        self.records
            .take(key.topic().as_bytes())
            .inspect(|old| self.bytes -= old.size())
    }
}

/// An owner of ephemeral keys who is not connected.
#[derive(Clone, Copy)]
pub(super) struct Absence {
    pub since: u64,
    /// No key of this owner is deleted before this time, however short its grace.
    pub extended_until: u64,
}

#[derive(Default)]
pub(super) struct KeyTable {
    pub live: Records,
    /// Deleted keys that are still remembered. They are kept apart so that lists never walk them.
    pub dead: Records,
    /// When live keys are due to be deleted.
    pub deadlines: BTreeSet<(u64, Key)>,
    /// When deleted keys are due to be forgotten.
    pub tombstones: BTreeSet<(u64, Key)>,
    pub owned: Groups<Owner>,
    pub children: Groups<Key>,
    absent: BTreeMap<Owner, Absence>,
}

impl KeyTable {
    pub fn record(&self, key: &Key) -> Option<&KeyRecord> {
        self.live.get(key).or_else(|| self.dead.get(key))
    }

    pub fn entry<'a>(&'a self, key: &'a Key) -> KeyEntry<'a> {
        self.record(key).map_or_else(
            || KeyEntry {
                topic: key.topic(),
                ..KeyEntry::default()
            },
            KeyRecord::entry,
        )
    }

    /// Makes `new` all that is known of `key`, and returns what was known before.
    pub fn replace(&mut self, key: &Key, new: Option<KeyRecord>) -> Option<KeyRecord> {
        let indexed = new
            .as_ref()
            .map(KeyRecord::entry)
            .map(|entry| (entry.value.is_some(), entry.lease));
        let old = match (new, &indexed) {
            (Some(new), Some((true, _))) => self.live.put(new).or_else(|| self.dead.take(key)),
            (Some(new), _) => self.dead.put(new).or_else(|| self.live.take(key)),
            (None, _) => self.live.take(key).or_else(|| self.dead.take(key)),
        };
        if let Some(old) = old.as_ref().map(KeyRecord::entry) {
            self.index(key, old.value.is_some(), &old.lease, false);
        }
        if let Some((is_live, lease)) = indexed {
            self.index(key, is_live, &lease, true);
        }
        old
    }

    /// When a live key with this lease will be deleted, unless something changes.
    pub fn deadline(&self, lease: &Lease) -> Option<u64> {
        let abandoned = lease.ownership.as_ref().and_then(|ownership| {
            let absence = self.absent.get(&ownership.owner)?;
            Some(
                absence
                    .since
                    .saturating_add(ownership.grace_ms)
                    .max(absence.extended_until),
            )
        });
        lease
            .expiry
            .map(|expiry| expiry.clock)
            .into_iter()
            .chain(abandoned)
            .min()
    }

    /// The owners who are absent only because their node died.
    pub fn owners_with_extension(&self) -> Vec<Owner> {
        let extended = self.absent.iter().filter(|(_, it)| it.extended_until > 0);
        extended.map(|(owner, _)| owner.clone()).collect()
    }

    pub fn is_absent(&self, owner: &Owner) -> bool {
        self.absent.contains_key(owner)
    }

    pub fn absences_before(&self, clock: u64) -> Vec<(Owner, Absence)> {
        let earlier = self
            .absent
            .iter()
            .filter(|(_, absence)| absence.since < clock);
        earlier
            .map(|(owner, absence)| (owner.clone(), *absence))
            .collect()
    }

    /// Starts or stops the grace of all of an owner's keys.
    pub fn set_absence(&mut self, owner: &Owner, absence: Option<Absence>) {
        let leases: Vec<_> = self
            .owned
            .of(owner)
            .map(|key| (key.clone(), self.entry(key).lease))
            .collect();
        for (key, lease) in &leases {
            self.index(key, true, lease, false);
        }
        match absence {
            Some(absence) => self.absent.insert(owner.clone(), absence),
            None => self.absent.remove(owner),
        };
        for (key, lease) in &leases {
            self.index(key, true, lease, true);
        }
    }

    fn index(&mut self, key: &Key, is_live: bool, lease: &Lease, is_listed: bool) {
        if let Some(deadline) = self.deadline(lease) {
            let timers = if is_live {
                &mut self.deadlines
            } else {
                &mut self.tombstones
            };
            let timer = (deadline, key.clone());
            if is_listed {
                timers.insert(timer);
            } else {
                timers.remove(&timer);
            }
        }
        if let Some(ownership) = &lease.ownership {
            self.owned.set(&ownership.owner, key, is_listed);
        }
        if let Some(parent) = &lease.parent {
            self.children.set(parent, key, is_listed);
        }
    }
}

/// Keys grouped by something they share. No group is empty.
pub(super) struct Groups<G>(BTreeMap<G, BTreeSet<Key>>);

impl<G> Default for Groups<G> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<G: Ord + Clone> Groups<G> {
    pub fn of(&self, group: &G) -> impl Iterator<Item = &Key> + use<'_, G> {
        self.0.get(group).into_iter().flatten()
    }

    pub fn count(&self, group: &G) -> usize {
        self.0.get(group).map_or(0, BTreeSet::len)
    }

    pub fn names(&self) -> impl Iterator<Item = &G> {
        self.0.keys()
    }

    fn set(&mut self, group: &G, key: &Key, is_listed: bool) {
        if is_listed {
            self.0.entry(group.clone()).or_default().insert(key.clone());
        } else if let Some(keys) = self.0.get_mut(group) {
            keys.remove(key);
            if keys.is_empty() {
                self.0.remove(group);
            }
        }
    }
}
