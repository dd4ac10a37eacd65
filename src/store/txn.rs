//! The one way in which the store changes.
//!
//! A transaction writes in place and keeps an undo log, so each step sees the steps before it with
//! no overlay to consult. What it leaves is a [`Draft`], which the broker commits, or rolls back if
//! it cannot take the messages. Both happen before anything else looks at the store.

use std::collections::BTreeSet;

use bytes::Bytes;

use super::dependents::Lapse;
use super::json::MAX_VALUE_LEN;
use super::key::Key;
use super::members::SetId;
use super::ops::PublishOp;
use super::record::{KeyEntry, KeyRecord, Lease, Owner, Ownership};
use super::rows;
use super::{Code, Now, Result, SKIP_EFFORT, Store};
use crate::auth::Rights;
use crate::log::Journal;

/// How many bytes of values one transaction may read and write, which bounds its time under the
/// lock, its record in the log and its reply.
pub const MAX_TXN_BYTES: usize = 16 << 20;

/// How long a deleted key keeps its version.
pub(super) const REMEMBER_MS: u64 = 24 * 60 * 60 * 1000;

/// How many rooms one transaction deletes with their instances. Any more lapse.
const MAX_CASCADE: usize = 64;

/// On whose behalf a transaction runs.
#[derive(Clone, Copy)]
pub struct Principal<'a> {
    pub rights: &'a Rights,
    /// The caller's client id, or `None` over HTTP.
    pub client_id: Option<&'a str>,
    /// Whether the caller can own a key. It cannot over HTTP or in a will.
    pub is_connected: bool,
}

/// A message that a transaction sends if it commits.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Effect {
    /// The retained QoS 1 topic of a key, an instance or a room has a new payload.
    Changed {
        key: Key,
        payload: Bytes,
    },
    Publish(PublishOp),
}

enum Undo {
    Record {
        key: Key,
        old: Option<KeyRecord>,
    },
    Set {
        key: Key,
        old: Option<SetId>,
        new: Option<SetId>,
    },
    Member {
        set: SetId,
        member: Box<[u8]>,
        is_member: bool,
    },
    Lapses {
        parent: Key,
        old: Vec<Lapse>,
    },
}

/// Changes that are in the store's memory, but not yet in the log.
#[derive(Default)]
#[must_use = "commit it or roll it back"]
pub struct Draft {
    undo: Vec<Undo>,
    effects: Vec<Effect>,
    adds_data: bool,
}

impl Draft {
    pub fn effects(&self) -> &[Effect] {
        &self.effects
    }

    /// Whether the draft does more than read and delete, which is all that a full disk allows.
    pub fn adds_data(&self) -> bool {
        self.adds_data
    }

    /// Whether the transaction only read.
    pub fn is_empty(&self) -> bool {
        self.undo.is_empty() && self.effects.is_empty()
    }

    fn changes_keys(&self) -> bool {
        self.changed_keys().next().is_some()
    }

    fn changed_keys(&self) -> impl Iterator<Item = &Key> {
        self.effects.iter().filter_map(|effect| match effect {
            Effect::Changed { key, .. } => Some(key),
            Effect::Publish(_) => None,
        })
    }
}

pub struct Txn<'a> {
    pub(super) store: &'a mut Store,
    pub(super) now: Now,
    pub(super) caller: Principal<'a>,
    /// How many unreadable keys the transaction's lists have skipped.
    pub(super) skipped: usize,
    spent_bytes: usize,
    /// How many rooms it has deleted with their instances.
    cascaded: usize,
    draft: Draft,
}

impl Store {
    /// Runs `body` as a transaction. If it fails, nothing has changed.
    pub fn transact<T>(
        &mut self,
        now: Now,
        caller: Principal<'_>,
        body: impl FnOnce(&mut Txn<'_>) -> Result<T>,
    ) -> Result<(T, Draft)> {
        let mut txn = Txn::new(self, now, caller);
        let result = body(&mut txn);
        let effort = txn.spent_bytes + txn.skipped * SKIP_EFFORT;
        let draft = txn.into_draft();
        self.count_effort(effort);
        match result {
            Ok(outcome) => Ok((outcome, draft)),
            Err(error) => {
                self.roll_back(draft);
                Err(error)
            }
        }
    }

    pub fn roll_back(&mut self, draft: Draft) {
        for undo in draft.undo.into_iter().rev() {
            match undo {
                Undo::Record { key, old } => drop(self.table.replace(&key, old)),
                Undo::Set { key, old, .. } => self.members.assign(&key, old),
                Undo::Member {
                    set,
                    member,
                    is_member,
                } => drop(self.members.set(set, &member, !is_member)),
                Undo::Lapses { parent, old } => drop(self.table.children.set_lapses(&parent, old)),
            }
        }
    }

    /// Writes the draft's rows. The caller must publish the messages within the same command.
    pub fn commit(&mut self, draft: Draft, journal: &mut Journal) -> Vec<Effect> {
        let revision = self.revision + 1;
        let mut has_dropped_set = false;
        for undo in &draft.undo {
            match undo {
                Undo::Record { key, old } => {
                    let old = old.as_ref().map(KeyRecord::entry);
                    // A key that was written twice needs only one row.
                    if old.as_ref().is_none_or(|old| old.revision != revision) {
                        rows::write_record(journal, key, self.table.record(key));
                    }
                    if let Some(old) = old {
                        self.release_holders(&old.lease, journal);
                    }
                }
                Undo::Set { key, old, new } => {
                    rows::write_set(journal, key, *new);
                    has_dropped_set |= old.is_some();
                }
                Undo::Member {
                    set,
                    member,
                    is_member,
                } => rows::write_member(journal, *set, member, *is_member),
                Undo::Lapses { parent, .. } => rows::write_parent_lapses(
                    journal,
                    parent,
                    self.table.children.lapses_of(parent),
                ),
            }
        }
        // Sweeping now means that a small set needs no later command.
        if has_dropped_set {
            self.sweep(journal);
        }
        for key in draft.changed_keys() {
            self.recent.push(revision, key.clone());
        }
        if draft.changes_keys() {
            self.revision = revision;
            self.forget_excess(journal);
        }
        draft.effects
    }
}

impl<'a> Txn<'a> {
    pub(super) fn new(store: &'a mut Store, now: Now, caller: Principal<'a>) -> Self {
        Self {
            store,
            now,
            caller,
            skipped: 0,
            spent_bytes: 0,
            cascaded: 0,
            draft: Draft::default(),
        }
    }

    pub(super) fn into_draft(self) -> Draft {
        self.draft
    }

    /// The store's revision if the transaction committed now.
    pub(super) fn revision(&self) -> u64 {
        self.store.revision + u64::from(self.draft.changes_keys())
    }

    /// How many versions of keys the transaction has made so far.
    pub(super) fn count_changes(&self) -> usize {
        self.draft.changed_keys().count()
    }

    pub(super) fn check_read(&self, key: &Key) -> Result<()> {
        permit(
            self.caller.rights.may_read(key.topic()),
            "read",
            key.topic(),
        )
    }

    pub(super) fn check_write(&self, topic: &str) -> Result<()> {
        permit(self.caller.rights.may_write(topic), "write", topic)
    }

    /// Counts values read or written against [`MAX_TXN_BYTES`].
    pub(super) fn spend(&mut self, bytes: usize) -> Result<()> {
        self.spent_bytes += bytes;
        if self.spent_bytes > MAX_TXN_BYTES {
            return Err(Code::TooLarge
                .because("the transaction reads and writes more than 16 MiB of values"));
        }
        Ok(())
    }

    /// Looks at a key on the caller's behalf.
    pub(super) fn read<T>(&mut self, key: &Key, look: impl FnOnce(KeyEntry<'_>) -> T) -> Result<T> {
        self.check_read(key)?;
        let entry = self.store.entry(key);
        let size = entry.value.map_or(0, <[u8]>::len);
        let seen = look(entry);
        self.spend(size)?;
        Ok(seen)
    }

    /// Makes the caller the owner of an ephemeral key, if the caller has a connection.
    pub(super) fn ownership(&self, grace_ms: u64) -> Option<Ownership> {
        let client_id = self.caller.client_id.filter(|_| self.caller.is_connected)?;
        Some(Ownership {
            owner: Owner::new(client_id, self.caller.rights.user()),
            grace_ms,
        })
    }

    /// Gives a key its next version, and returns its retained payload. A set loses its members.
    pub(super) fn put(&mut self, key: &Key, value: &[u8], lease: Lease) -> Result<Bytes> {
        self.put_entry(
            key,
            KeyEntry {
                value: Some(value),
                lease,
                ..KeyEntry::default()
            },
        )
    }

    /// Puts an entry that may be a set. Its topic, version and revision are ignored.
    pub(super) fn put_entry(&mut self, key: &Key, entry: KeyEntry<'_>) -> Result<Bytes> {
        self.check_write(key.topic())?;
        let size = entry.value.map_or(0, <[u8]>::len);
        if size > MAX_VALUE_LEN {
            return Err(Code::TooLarge.because(format!(
                "the value of {:?} would be larger than 1 MiB",
                key.text()
            )));
        }
        self.spend(size)?;
        self.sweep_if_lapsed(key);
        if !entry.is_set {
            self.assign_set(key, None);
        }
        self.within_limits(|txn| txn.advance(key, entry))
    }

    /// Gives a live key another lease. That is no new version, and nobody is told.
    pub(super) fn renew(&mut self, key: &Key, lease: Lease) -> Result<()> {
        self.check_write(key.topic())?;
        let entry = self.store.entry(key);
        if entry.lease == lease {
            return Ok(());
        }
        let entry = KeyEntry { lease, ..entry };
        if self.store.table.has_lapsed(&entry) {
            // Only a new revision tells it from the keys that its new owner has lost.
            let (value, lease) = (entry.value.unwrap_or_default().to_vec(), entry.lease);
            return self.put(key, &value, lease).map(drop);
        }
        self.replace(key, KeyRecord::new(&entry));
        self.draft.adds_data = true;
        Ok(())
    }

    /// Deletes a key with its members and children, and says whether it existed.
    pub(super) fn delete(&mut self, key: &Key) -> Result<bool> {
        self.check_write(key.topic())?;
        Ok(self.remove(key))
    }

    /// Does what [`Self::delete`] does, with no check of rights.
    pub(super) fn remove(&mut self, key: &Key) -> bool {
        self.sweep_if_lapsed(key);
        let exists = self.store.table.entry(key).value.is_some();
        if exists {
            self.write_deletion(key);
        }
        exists
    }

    /// This comes before any write to a key, so that its subscribers see the deletion first.
    fn sweep_if_lapsed(&mut self, key: &Key) {
        let table = &self.store.table;
        if table.has_lapses() && table.has_lapsed(&table.entry(key)) {
            self.write_deletion(key);
        }
    }

    fn write_deletion(&mut self, key: &Key) {
        self.assign_set(key, None);
        let lease = Lease {
            expiry: Some(self.now.after(REMEMBER_MS)),
            ..Lease::default()
        };
        self.advance(
            key,
            KeyEntry {
                lease,
                ..KeyEntry::default()
            },
        );

        let children = &mut self.store.table.children;
        let count = children.count(key);
        if self.cascaded + count <= MAX_CASCADE || self.store.is_format_1 {
            self.cascaded += count;
            let living = BTreeSet::from_iter(children.living(key).map(|it| it.2.clone()));
            living.iter().for_each(|child| _ = self.remove(child));
        } else {
            // No transaction both writes a room and deletes an instance.
            let lapse = Lapse {
                grace_ms: 0,
                revision: self.store.revision,
            };
            let (parent, old) = (key.clone(), children.set_lapses(key, vec![lapse]));
            self.draft.undo.push(Undo::Lapses { parent, old });
        }
    }

    /// Opens a key's set for changes. The caller must also put the key with `is_set`, so that its
    /// version moves.
    pub(super) fn open_set(&mut self, key: &Key, starts_empty: bool) -> Result<SetId> {
        self.check_write(key.topic())?;
        self.sweep_if_lapsed(key);
        if let Some(set) = self.store.members.id_of(key).filter(|_| !starts_empty) {
            return Ok(set);
        }
        let set = SetId {
            revision: self.store.revision + 1,
            step: self.draft.undo.len() as u64,
        };
        self.assign_set(key, Some(set));
        Ok(set)
    }

    pub(super) fn set_member(&mut self, set: SetId, member: &[u8], is_member: bool) -> Result<()> {
        self.spend(member.len())?;
        if is_member && self.store.members.dropped_bytes() > self.store.limit.bytes {
            return Err(Code::Limit.because(
                "deleted sets that are still being freed take more than limits.max_key_bytes",
            ));
        }
        self.within_limits(|txn| {
            if txn.store.members.set(set, member, is_member) {
                txn.draft.undo.push(Undo::Member {
                    set,
                    member: member.into(),
                    is_member,
                });
            }
        })
    }

    pub(super) fn publish(&mut self, message: &PublishOp) -> Result<()> {
        self.check_write(&message.topic)?;
        self.draft.adds_data |= !(message.retain && message.payload.is_empty());
        self.draft.effects.push(Effect::Publish(message.clone()));
        Ok(())
    }

    fn advance(&mut self, key: &Key, entry: KeyEntry<'_>) -> Bytes {
        let version = self
            .store
            .version_after(self.store.table.entry(key).version);
        let entry = KeyEntry {
            topic: key.topic(),
            version,
            revision: self.store.revision + 1,
            ..entry
        };
        let payload = Bytes::from(entry.payload());
        self.replace(key, KeyRecord::new(&entry));
        self.draft.adds_data |= entry.value.is_some();
        self.draft.effects.push(Effect::Changed {
            key: key.clone(),
            payload: payload.clone(),
        });
        payload
    }

    fn replace(&mut self, key: &Key, record: KeyRecord) {
        let old = self.store.table.replace(key, Some(record));
        self.draft.undo.push(Undo::Record {
            key: key.clone(),
            old,
        });
    }

    fn assign_set(&mut self, key: &Key, new: Option<SetId>) {
        let old = self.store.members.id_of(key);
        if old != new {
            self.store.members.assign(key, new);
            let key = key.clone();
            self.draft.undo.push(Undo::Set { key, old, new });
        }
    }

    /// Runs `write`, and refuses only growth past a limit, so that an overfull store can shrink.
    fn within_limits<T>(&mut self, write: impl FnOnce(&mut Self) -> T) -> Result<T> {
        let before = self.store.usage();
        let written = write(self);
        let (after, limit) = (self.store.usage(), self.store.limit);
        if after.keys > before.keys.max(limit.keys) {
            Err(Code::Limit.because(format!(
                "the store has reached limits.max_keys ({})",
                limit.keys
            )))
        } else if after.bytes > before.bytes.max(limit.bytes) {
            Err(Code::Limit.because(format!(
                "the store has reached limits.max_key_bytes ({})",
                limit.bytes
            )))
        } else {
            Ok(written)
        }
    }
}

fn permit(is_allowed: bool, right: &str, topic: &str) -> Result<()> {
    if is_allowed {
        Ok(())
    } else {
        Err(Code::Forbidden.because(format!("no right to {right} {topic:?}")))
    }
}
