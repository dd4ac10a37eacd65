//! What happens without a request: keys expire, owners come and go, deleted keys are forgotten.

use std::collections::BTreeSet;

use super::dependents::Lapse;
use super::key::Key;
use super::record::{Lease, Owner, Ownership};
use super::rows;
use super::table::Absence;
use super::txn::{Effect, Principal, Txn};
use super::{Now, Store};
use crate::auth::Rights;
use crate::log::Journal;

/// How many keys one call forgets, and in format 1 how many it expires.
const BATCH: usize = 1024;

/// A deadline that has always passed. It is not 0, which the runtime keeps for its own use.
const OVERDUE: u64 = 1;

/// How much deleting one call may do, so that a million keys falling due do not stall every client.
pub struct Pace<'a> {
    /// The work that is left. A key is deleted while there is any.
    pub work: usize,
    /// The work of deleting the key with this topic, and of telling its subscribers.
    pub work_of: &'a dyn Fn(&str) -> usize,
}

impl Pace<'_> {
    /// Takes as many of `keys` as there is work for, and says whether that was all.
    fn take<'k>(&mut self, keys: impl Iterator<Item = &'k Key>) -> (Vec<Key>, bool) {
        let mut taken = Vec::new();
        for key in keys {
            if self.work == 0 {
                return (taken, false);
            }
            self.work = self.work.saturating_sub((self.work_of)(key.topic()));
            taken.push(key.clone());
        }
        (taken, true)
    }
}

impl Store {
    /// When [`Self::delete_due`] next has something to do, apart from sweeping keys.
    pub fn next_deadline(&self) -> Option<u64> {
        if self.members.dropped_bytes() > 0 {
            return Some(OVERDUE);
        }
        let grace_end = self.table.grace_ends.first().map(|(at, _)| *at);
        [&self.table.deadlines, &self.table.tombstones]
            .into_iter()
            .filter_map(|timers| Some(timers.first()?.0))
            .chain(grace_end)
            .min()
    }

    /// Whether keys have lapsed that [`Self::delete_due`] has yet to sweep.
    #[inline]
    pub fn is_sweeping(&self) -> bool {
        self.table.has_lapses()
    }

    pub fn count_owned(&self, owner: &Owner) -> usize {
        self.table.owned.count(owner)
    }

    /// Deletes keys that are due, forgets those that were deleted a day ago, and sweeps.
    pub fn delete_due(
        &mut self,
        now: Now,
        pace: &mut Pace<'_>,
        journal: &mut Journal,
    ) -> Vec<Effect> {
        self.sweep(journal);
        let mut budget = 0..BATCH;
        self.forget_while(journal, |_, due| {
            due <= now.clock && budget.next().is_some()
        });
        if self.is_format_1 {
            return self.remove_all(self.due_in_format_1(now), now, journal);
        }
        self.forget_empty_lapses(journal);
        let mut effects = Vec::new();
        while pace.work > 0
            && let Some((_, owner)) = self.table.grace_ends.first().filter(|it| it.0 <= now.clock)
        {
            effects.extend(self.remove_overdue(&owner.clone(), now, pace, journal));
        }
        let table = &self.table;
        let expired = table
            .deadlines
            .iter()
            .take_while(|(due, _)| *due <= now.clock);
        let lapsed = table.owned.all_lapsed().chain(table.children.all_lapsed());
        let (keys, _) = pace.take(expired.map(|(_, key)| key).chain(lapsed));
        effects.extend(self.remove_all(keys, now, journal));
        effects
    }

    /// Deletes what is due as if no key had a subscriber.
    #[cfg(any(test, fuzzing))]
    pub fn expire(&mut self, now: Now, journal: &mut Journal) -> Vec<Effect> {
        self.delete_due(
            now,
            &mut Pace {
                work: BATCH,
                work_of: &|_| 1,
            },
            journal,
        )
    }

    /// The first keys by deadline and name, whatever makes each of them due.
    fn due_in_format_1(&self, now: Now) -> Vec<Key> {
        let table = &self.table;
        let expired = table.deadlines.iter().take_while(|it| it.0 <= now.clock);
        let mut due = Vec::from_iter(expired.take(BATCH).map(|(at, key)| (*at, key)));
        for (_, owner) in table.grace_ends.iter().take_while(|it| it.0 <= now.clock) {
            due.extend(self.overdue(owner, now));
        }
        due.sort_unstable();
        let mut seen = BTreeSet::new();
        let keys = due.into_iter().filter(|(_, key)| seen.insert(*key));
        keys.take(BATCH).map(|(_, key)| key.clone()).collect()
    }

    /// Starts the grace of an owner's keys. Keys with no grace are deleted at once.
    pub fn owner_disconnected(
        &mut self,
        owner: &Owner,
        now: Now,
        pace: &mut Pace<'_>,
        journal: &mut Journal,
    ) -> Vec<Effect> {
        self.start_absence(owner, now.clock, 0, Some(journal));
        self.remove_overdue(owner, now, pace, journal)
    }

    /// Keeps those of an owner's keys whose grace has not run out.
    pub fn owner_reconnected(
        &mut self,
        owner: &Owner,
        now: Now,
        pace: &mut Pace<'_>,
        journal: &mut Journal,
    ) -> Vec<Effect> {
        let effects = self.remove_overdue(owner, now, pace, journal);
        self.end_absence(owner, journal);
        effects
    }

    /// Gives the owners who have neither left nor are online `grace_ms` to return. It is logged only
    /// if there is a `journal`.
    pub fn start_grace_of_owners(
        &mut self,
        now: Now,
        grace_ms: u64,
        is_online: impl Fn(&Owner) -> bool,
        mut journal: Option<&mut Journal>,
    ) {
        let offline = self.table.owned.holders().filter(|owner| !is_online(owner));
        for owner in Vec::from_iter(offline.cloned()) {
            self.start_absence(
                &owner,
                now.clock,
                now.after(grace_ms).clock,
                journal.as_deref_mut(),
            );
        }
    }

    /// It does nothing to an owner who is absent already, or has no keys. None of them is deleted
    /// before `extended_until`. It is logged only if there is a `journal`.
    pub fn start_absence(
        &mut self,
        owner: &Owner,
        since: u64,
        extended_until: u64,
        journal: Option<&mut Journal>,
    ) {
        if self.table.owned.count(owner) > 0 && !self.table.is_absent(owner) {
            self.set_absence(
                owner,
                Absence {
                    since,
                    extended_until,
                },
                journal,
            );
        }
    }

    fn set_absence(&mut self, owner: &Owner, absence: Absence, journal: Option<&mut Journal>) {
        self.table.set_absence(owner, Some(absence));
        if let Some(journal) = journal {
            rows::write_absence(journal, owner, Some(absence));
        }
    }

    /// Undoes `start_grace_of_owners`, so that its next call gives the whole time again.
    pub fn forget_extensions(&mut self, journal: &mut Journal) {
        for owner in self.table.owners_with_extension() {
            self.end_absence(&owner, journal);
        }
    }

    /// When the first key of an absent owner will be deleted because of that absence.
    pub fn owner_deadline(&self, owner: &Owner) -> Option<u64> {
        self.table.grace_end(owner)
    }

    /// An owner's keys whose grace has run out, each with the time at which it did.
    fn overdue<'a>(&'a self, owner: &'a Owner, now: Now) -> impl Iterator<Item = (u64, &'a Key)> {
        let absence = self.table.absence(owner);
        self.table
            .owned
            .living(owner)
            .map_while(move |(grace_ms, _, key)| {
                Some((absence?.end_of(*grace_ms), key)).filter(|(end, _)| *end <= now.clock)
            })
    }

    /// Keeps an absent owner's keys at least `until` then. It is logged only if there is a `journal`.
    pub fn extend_grace(&mut self, owner: &Owner, until: u64, journal: Option<&mut Journal>) {
        if self.owner_deadline(owner).is_some_and(|due| due < until)
            && let Some(absence) = self.table.absence(owner)
            && let Some(longest) = self.table.owned.longest_grace(owner)
        {
            // This start leaves the graces that end later as they are.
            let since = absence.end_of(longest).saturating_sub(longest);
            self.set_absence(
                owner,
                Absence {
                    since,
                    extended_until: until,
                },
                journal,
            );
        }
    }

    /// Forgets what was kept of a key's owner and parent for the sake of that key alone.
    pub(super) fn release_holders(&mut self, lease: &Lease, journal: &mut Journal) {
        if let Some(Ownership { owner, .. }) = &lease.ownership {
            self.forget_owner_if_swept(owner, journal);
            if self.table.owned.count(owner) == 0 {
                self.end_absence(owner, journal);
            }
        }
        if let Some(parent) = &lease.parent {
            self.forget_parent_if_swept(parent, journal);
        }
    }

    fn end_absence(&mut self, owner: &Owner, journal: &mut Journal) {
        if self.table.is_absent(owner) {
            self.table.set_absence(owner, None);
            rows::write_absence(journal, owner, None);
        }
    }

    /// A lapse ends with its last key, unless damage to the disk has taken that.
    fn forget_empty_lapses(&mut self, journal: &mut Journal) {
        if let Some(owner) = self.table.owned.first_lapsed().cloned() {
            self.forget_owner_if_swept(&owner, journal);
        }
        if let Some(parent) = self.table.children.first_lapsed().cloned() {
            self.forget_parent_if_swept(&parent, journal);
        }
    }

    fn forget_owner_if_swept(&mut self, owner: &Owner, journal: &mut Journal) {
        if self.table.owned.is_swept(owner) {
            self.table.set_owner_lapses(owner, Vec::new());
            rows::write_owner_lapses(journal, owner, &[]);
        }
    }

    fn forget_parent_if_swept(&mut self, parent: &Key, journal: &mut Journal) {
        if self.table.children.is_swept(parent) {
            self.table.children.set_lapses(parent, Vec::new());
            rows::write_parent_lapses(journal, parent, &[]);
        }
    }

    /// Forgets the oldest tombstones once they take more space than live keys may. That is better
    /// than refusing writes for a day, and still never reuses a version.
    pub(super) fn forget_excess(&mut self, journal: &mut Journal) {
        self.forget_while(journal, |store, _| {
            store.table.dead.len() > store.limit.keys
                || store.table.dead.bytes() > store.limit.bytes
        });
    }

    fn forget_while(
        &mut self,
        journal: &mut Journal,
        mut should_forget: impl FnMut(&Self, u64) -> bool,
    ) {
        let before = (self.forgotten_version, self.forgotten_revision);
        while let Some((due, key)) = self.table.tombstones.first()
            && should_forget(self, *due)
        {
            let key = key.clone();
            let entry = self.table.entry(&key);
            self.forgotten_version = self.forgotten_version.max(entry.version);
            self.forgotten_revision = self.forgotten_revision.max(entry.revision);
            self.table.replace(&key, None);
            rows::write_record(journal, &key, None);
        }
        if before != (self.forgotten_version, self.forgotten_revision) {
            rows::write_forgotten(journal, self.forgotten_version, self.forgotten_revision);
        }
    }

    /// Deletes an owner's keys whose grace has run out. Those that there is no work left for lapse.
    fn remove_overdue(
        &mut self,
        owner: &Owner,
        now: Now,
        pace: &mut Pace<'_>,
        journal: &mut Journal,
    ) -> Vec<Effect> {
        let overdue = self.overdue(owner, now).map(|(_, key)| key);
        let (mut keys, is_all) = match self.is_format_1 {
            false => pace.take(overdue),
            true => {
                let has_expired = |key: &&Key| {
                    (self.table.entry(key).lease.expiry).is_some_and(|it| it.clock <= now.clock)
                };
                let expired = self
                    .table
                    .owned
                    .living(owner)
                    .map(|it| &it.2)
                    .filter(has_expired);
                (overdue.chain(expired).cloned().collect(), true)
            }
        };
        if let Some(absence) = self.table.absence(owner).filter(|_| !is_all) {
            let lapse = Lapse {
                grace_ms: now.clock - absence.since,
                revision: self.revision,
            };
            let lapses = self.table.owned.lapses_with(owner, lapse);
            rows::write_owner_lapses(journal, owner, &lapses);
            self.table.set_owner_lapses(owner, lapses);
        }
        keys.sort_unstable();
        self.remove_all(keys, now, journal)
    }

    fn remove_all(&mut self, keys: Vec<Key>, now: Now, journal: &mut Journal) -> Vec<Effect> {
        if keys.is_empty() {
            return Vec::new();
        }
        let rights = Rights::unrestricted();
        let mut txn = Txn::new(
            self,
            now,
            Principal {
                rights: &rights,
                client_id: None,
                is_connected: false,
            },
        );
        for key in &keys {
            txn.remove(key);
        }
        let draft = txn.into_draft();
        self.commit(draft, journal)
    }
}
