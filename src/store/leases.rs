//! What happens without a request: keys expire, owners come and go, deleted keys are forgotten.

use super::key::Key;
use super::record::Owner;
use super::rows;
use super::table::Absence;
use super::txn::{Effect, Principal, Txn};
use super::{Now, Store};
use crate::auth::Rights;
use crate::log::Journal;

/// How many keys one call expires, and how many it forgets, so that a million falling due at once
/// do not stall every client.
const BATCH: usize = 1024;

/// A deadline that has always passed. It is not 0, which the runtime keeps for its own use.
const OVERDUE: u64 = 1;

impl Store {
    /// When [`Self::expire`] next has something to do.
    pub fn next_deadline(&self) -> Option<u64> {
        if self.members.dropped_bytes() > 0 {
            return Some(OVERDUE);
        }
        [&self.table.deadlines, &self.table.tombstones]
            .into_iter()
            .filter_map(|timers| Some(timers.first()?.0))
            .min()
    }

    /// Deletes keys that are due, forgets those that were deleted a day ago, and sweeps.
    pub fn expire(&mut self, now: Now, journal: &mut Journal) -> Vec<Effect> {
        self.sweep(journal);
        let mut budget = 0..BATCH;
        self.forget_while(journal, |_, due| {
            due <= now.clock && budget.next().is_some()
        });
        let due = self
            .table
            .deadlines
            .iter()
            .take_while(|(due, _)| *due <= now.clock);
        let due = due.take(BATCH).map(|(_, key)| key.clone()).collect();
        self.remove_all(due, now, journal)
    }

    /// Starts the grace of an owner's keys. Keys with no grace are deleted at once.
    pub fn owner_disconnected(
        &mut self,
        owner: &Owner,
        now: Now,
        journal: &mut Journal,
    ) -> Vec<Effect> {
        if self.table.owned.count(owner) > 0 && !self.table.is_absent(owner) {
            let absence = Some(Absence {
                since: now.clock,
                extended_until: 0,
            });
            self.table.set_absence(owner, absence);
            rows::write_absence(journal, owner, absence);
        }
        self.remove_overdue(owner, now, journal)
    }

    /// Keeps those of an owner's keys whose grace has not run out.
    pub fn owner_reconnected(
        &mut self,
        owner: &Owner,
        now: Now,
        journal: &mut Journal,
    ) -> Vec<Effect> {
        let effects = self.remove_overdue(owner, now, journal);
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
        let absence = Absence {
            since: now.clock,
            extended_until: now.after(grace_ms).clock,
        };
        let connected = self
            .table
            .owned
            .names()
            .filter(|owner| !self.table.is_absent(owner) && !is_online(owner));
        for owner in connected.cloned().collect::<Vec<_>>() {
            self.table.set_absence(&owner, Some(absence));
            if let Some(journal) = &mut journal {
                rows::write_absence(journal, &owner, Some(absence));
            }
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
        self.graces(owner).map(|(end, _)| end).min()
    }

    /// The end and the length of the grace of each key, if its owner is absent.
    fn graces(&self, owner: &Owner) -> impl Iterator<Item = (u64, u64)> {
        self.table.owned.of(owner).map_while(|key| {
            let mut lease = self.table.entry(key).lease;
            lease.expiry = None;
            Some((self.table.deadline(&lease)?, lease.ownership?.grace_ms))
        })
    }

    /// Keeps an absent owner's keys at least `until` then. It is logged only if there is a `journal`.
    pub fn extend_grace(&mut self, owner: &Owner, until: u64, journal: Option<&mut Journal>) {
        if self.owner_deadline(owner).is_none_or(|due| due >= until) {
            return;
        }
        // This start leaves the graces that end later as they are.
        let starts = self.graces(owner).map(|(end, ms)| end.saturating_sub(ms));
        let absence = starts.min().map(|since| Absence {
            since,
            extended_until: until,
        });
        self.table.set_absence(owner, absence);
        if let Some(journal) = journal {
            rows::write_absence(journal, owner, absence);
        }
    }

    pub(super) fn end_absence(&mut self, owner: &Owner, journal: &mut Journal) {
        if self.table.is_absent(owner) {
            self.table.set_absence(owner, None);
            rows::write_absence(journal, owner, None);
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

    fn remove_overdue(&mut self, owner: &Owner, now: Now, journal: &mut Journal) -> Vec<Effect> {
        let is_due = |key: &&Key| {
            self.table
                .deadline(&self.table.entry(key).lease)
                .is_some_and(|due| due <= now.clock)
        };
        let due = self.table.owned.of(owner).filter(is_due).cloned().collect();
        self.remove_all(due, now, journal)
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
