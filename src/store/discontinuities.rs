//! What a restore and a long downtime do to the store.

use super::record::{KeyEntry, KeyRecord};
use super::table::Absence;
use super::{Store, rows};
use crate::log::{Journal, Jump};

/// The wall clock may have been corrected by this much between a lease and the downtime.
const DRIFT_MS: u64 = 12 * 60 * 60 * 1000;

impl Store {
    /// Moves revisions and all keys' next versions past any that a copy's original may have used.
    pub fn jump(&mut self, jump: Jump, journal: &mut Journal) {
        let records = (self.table.live.under("", None)).chain(self.table.dead.under("", None));
        let versions = records.map(|record| record.entry().version);
        self.version_floor = jump.from(versions.fold(self.forgotten_version, u64::max));
        self.forgotten_version = self.version_floor;
        self.revision = jump.from(self.revision);
        // A client that has seen a revision of the original must read again.
        self.forgotten_revision = self.revision;
        rows::write_forgotten(journal, self.forgotten_version, self.forgotten_revision);
        rows::write_version_floor(journal, self.version_floor);
    }

    /// Brings forward by `ms` the deadlines that were set before the clock read `clock`. A renewal
    /// leaves no other trace, so a lease is known by the wall clock's `lead` over the clock back then.
    pub fn count_downtime(&mut self, clock: u64, lead: i64, ms: u64, journal: &mut Journal) {
        let keys = Vec::from_iter(self.table.deadlines.iter().map(|(_, key)| key.clone()));
        for key in keys {
            let mut entry: KeyEntry<'_> = self.table.entry(&key);
            if let Some(expiry) = &mut entry.lease.expiry
                && expiry
                    .wall
                    .wrapping_sub(expiry.clock)
                    .cast_signed()
                    .abs_diff(lead)
                    < DRIFT_MS
            {
                expiry.clock = expiry.clock.saturating_sub(ms).max(1);
                let record = KeyRecord::new(&entry);
                rows::write_record(journal, &key, Some(&record));
                self.table.replace(&key, Some(record));
            }
        }
        for (owner, absence) in self.table.absences_before(clock) {
            let since = absence.since.saturating_sub(ms).max(1);
            let absence = Some(Absence { since, ..absence });
            self.table.set_absence(&owner, absence);
            rows::write_absence(journal, &owner, absence);
        }
    }
}
