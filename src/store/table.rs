//! The records in topic order, and the indexes that follow from them.
//!
//! Writing, rolling back and recovering all go through [`KeyTable::replace`], so an index cannot
//! disagree with the records.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use super::dependents::{Dependents, Lapse};
use super::key::Key;
use super::record::{KeyEntry, KeyRecord, Lease, Owner, Ownership};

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

impl Absence {
    /// When a key with this grace is deleted.
    pub fn end_of(self, grace_ms: u64) -> u64 {
        self.since.saturating_add(grace_ms).max(self.extended_until)
    }
}

#[derive(Default)]
pub(super) struct KeyTable {
    pub live: Records,
    /// Deleted keys that are still remembered. They are kept apart so that lists never walk them.
    pub dead: Records,
    /// When live keys expire.
    pub deadlines: BTreeSet<(u64, Key)>,
    /// When deleted keys are due to be forgotten.
    pub tombstones: BTreeSet<(u64, Key)>,
    /// When the next key of each absent owner is due to be deleted.
    pub grace_ends: BTreeSet<(u64, Owner)>,
    pub owned: Dependents<Owner>,
    pub children: Dependents<Key>,
    absent: BTreeMap<Owner, Absence>,
}

impl KeyTable {
    pub fn record(&self, key: &Key) -> Option<&KeyRecord> {
        self.live.get(key).or_else(|| self.dead.get(key))
    }

    /// What the records say of a key, even if it has lapsed.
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
            .map(|entry| (entry.value.is_some(), entry.revision, entry.lease));
        let old = match (new, &indexed) {
            (Some(new), Some((true, ..))) => self.live.put(new).or_else(|| self.dead.take(key)),
            (Some(new), _) => self.dead.put(new).or_else(|| self.live.take(key)),
            (None, _) => self.live.take(key).or_else(|| self.dead.take(key)),
        };
        if let Some(old) = old.as_ref().map(KeyRecord::entry) {
            self.index(key, old.value.is_some(), old.revision, &old.lease, false);
        }
        if let Some((is_live, revision, lease)) = indexed {
            self.index(key, is_live, revision, &lease, true);
        }
        old
    }

    /// Whether any key has lapsed and is yet to be swept.
    #[inline]
    pub fn has_lapses(&self) -> bool {
        self.owned.has_lapses() || self.children.has_lapses()
    }

    /// Whether a key is deleted, though its record does not say so yet.
    #[inline]
    pub fn has_lapsed(&self, entry: &KeyEntry<'_>) -> bool {
        self.has_lapses() && self.is_under_lapse(entry)
    }

    fn is_under_lapse(&self, entry: &KeyEntry<'_>) -> bool {
        let Lease {
            ownership, parent, ..
        } = &entry.lease;
        (ownership.as_ref()).is_some_and(|it| {
            self.owned
                .has_lapsed(&it.owner, it.grace_ms, entry.revision)
        }) || parent.as_ref().is_some_and(|parent| {
            self.children.has_lapsed(parent, 0, entry.revision)
                || self.is_under_lapse(&self.entry(parent))
        })
    }

    pub fn absence(&self, owner: &Owner) -> Option<Absence> {
        self.absent.get(owner).copied()
    }

    /// When an owner's absence deletes its next key.
    pub fn grace_end(&self, owner: &Owner) -> Option<u64> {
        Some(
            self.absence(owner)?
                .end_of(self.owned.living(owner).next()?.0),
        )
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
        self.change_owner(owner, |table| match absence {
            Some(absence) => _ = table.absent.insert(owner.clone(), absence),
            None => _ = table.absent.remove(owner),
        });
    }

    pub fn set_owner_lapses(&mut self, owner: &Owner, lapses: Vec<Lapse>) {
        self.change_owner(owner, |table| _ = table.owned.set_lapses(owner, lapses));
    }

    /// Keeps `grace_ends` in step with a change that concerns an owner.
    fn change_owner(&mut self, owner: &Owner, change: impl FnOnce(&mut Self)) {
        let before = self.grace_end(owner);
        change(self);
        let after = self.grace_end(owner);
        if before != after {
            before.inspect(|&at| _ = self.grace_ends.remove(&(at, owner.clone())));
            self.grace_ends.extend(after.map(|at| (at, owner.clone())));
        }
    }

    fn index(&mut self, key: &Key, is_live: bool, revision: u64, lease: &Lease, is_listed: bool) {
        if let Some(expiry) = lease.expiry {
            let timers = if is_live {
                &mut self.deadlines
            } else {
                &mut self.tombstones
            };
            let timer = (expiry.clock, key.clone());
            if is_listed {
                timers.insert(timer);
            } else {
                timers.remove(&timer);
            }
        }
        if let Some(Ownership { owner, grace_ms }) = &lease.ownership {
            let dependent = (*grace_ms, revision, key.clone());
            self.change_owner(owner, |table| table.owned.set(owner, dependent, is_listed));
        }
        if let Some(parent) = &lease.parent {
            self.children
                .set(parent, (0, revision, key.clone()), is_listed);
        }
    }
}
