//! The two steps of a run that touch the store: a snapshot before it, and a commit after it.

use std::sync::Arc;

use crate::auth::Rights;
use crate::store::members::MemberSet;
use crate::store::record::{KeyEntry, Lease};
use crate::store::txn::MAX_TXN_BYTES;
use crate::store::{Code, Key, Now, PublishOp, Result, Store, Txn};

/// A script's keys at one moment.
#[derive(Debug, Default)]
pub struct KeySnapshot {
    pub(super) now: Now,
    /// The keys in order, without repeats.
    pub(super) keys: Vec<SnapshotKey>,
}

#[derive(Debug)]
pub(super) struct SnapshotKey {
    pub key: Key,
    pub version: u64,
    pub value: Option<Box<[u8]>>,
    /// A set's members. They are shared with the store, which copies them if it must change them.
    pub members: Option<Arc<MemberSet>>,
    pub deadline: Option<u64>,
}

/// The changes that a script would make, provided that what it read has not changed.
#[derive(Debug, Default)]
pub struct Plan {
    /// The keys that the script may use, with the version of each that it depends on.
    pub(super) declared: Vec<(Key, Option<u64>)>,
    pub(super) writes: Vec<Write>,
    pub(super) messages: Vec<PublishOp>,
}

/// All of a script's changes to one key, which make one new version.
#[derive(Debug)]
pub(super) struct Write {
    pub key: Key,
    pub content: Content,
    pub deadline: Option<u64>,
    /// Whether an ephemeral key stays its owner's.
    pub keeps_owner: bool,
}

#[derive(Debug)]
pub(super) enum Content {
    Absent,
    Json(Vec<u8>),
    Set(SetChange),
}

#[derive(Debug)]
pub(super) struct SetChange {
    pub starts_empty: bool,
    pub added: MemberSet,
    pub removed: MemberSet,
}

/// Whether the caller may read or write a key. If not, its script must not delay others on it.
pub fn may_use(rights: &Rights, key: &Key) -> bool {
    rights.may_read(key.topic()) || rights.may_write(key.topic())
}

impl Store {
    /// Copies what the caller may read. Of another key it notes only whether it exists, for `DEL`.
    pub fn snapshot<'k>(
        &self,
        keys: impl IntoIterator<Item = &'k Key>,
        rights: &Rights,
        now: Now,
    ) -> Result<KeySnapshot> {
        let mut keys: Vec<&Key> = keys.into_iter().collect();
        keys.sort_unstable();
        keys.dedup();
        let mut bytes = 0;
        let copy = |key: &Key| {
            let mut entry = self.entry(key);
            if !rights.may_read(key.topic()) {
                entry.value = entry.value.and(Some(b""));
                entry.is_set = false;
            }
            bytes += entry.value.map_or(0, <[u8]>::len);
            if bytes > MAX_TXN_BYTES {
                return Err(Code::TooLarge.because("the keys hold more than 16 MiB of values"));
            }
            Ok(SnapshotKey {
                key: key.clone(),
                version: entry.version,
                value: entry.value.map(Box::from),
                members: (entry.is_set).then(|| self.members.of(key).cloned().unwrap_or_default()),
                deadline: entry.lease.expiry.map(|expiry| expiry.clock),
            })
        };
        Ok(KeySnapshot {
            now,
            keys: keys.into_iter().map(copy).collect::<Result<_>>()?,
        })
    }
}

impl Plan {
    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        self.declared.iter().map(|(key, _)| key)
    }

    /// Whether the script must run again. One that changes nothing never does: it took effect at
    /// its snapshot.
    pub fn is_stale(&self, store: &Store) -> bool {
        let has_moved = |(key, seen): &(Key, Option<u64>)| {
            seen.is_some_and(|seen| store.entry(key).version != seen)
        };
        !(self.writes.is_empty() && self.messages.is_empty()) && self.declared.iter().any(has_moved)
    }
}

impl Txn<'_> {
    /// Applies a plan that is not stale.
    pub fn apply_plan(&mut self, plan: &Plan) -> Result<()> {
        for write in &plan.writes {
            self.write(write)?;
        }
        plan.messages
            .iter()
            .try_for_each(|message| self.publish(message))
    }

    fn write(&mut self, write: &Write) -> Result<()> {
        let key = &write.key;
        let old = self.store.entry(key).lease;
        let expiry = |deadline: u64| match old.expiry {
            Some(expiry) if expiry.clock == deadline => expiry,
            _ => self.now.after(deadline.saturating_sub(self.now.clock)),
        };
        let lease = Lease {
            expiry: write.deadline.map(expiry),
            ownership: old.ownership.filter(|_| write.keeps_owner),
            parent: None,
        };
        match &write.content {
            Content::Absent => self.delete(key).map(drop),
            Content::Json(json) => self.put(key, json, lease).map(drop),
            Content::Set(change) => self.change_set(key, change, lease),
        }
    }

    fn change_set(&mut self, key: &Key, change: &SetChange, lease: Lease) -> Result<()> {
        let set = self.open_set(key, change.starts_empty)?;
        for (members, is_member) in [(&change.removed, false), (&change.added, true)] {
            for member in members {
                self.set_member(set, member, is_member)?;
            }
        }
        let size = self.store.members.of(key).map_or(0, |set| set.len());
        let value = format!(r#"{{"setSize":{size}}}"#);
        let entry = KeyEntry {
            value: Some(value.as_bytes()),
            is_set: true,
            lease,
            ..KeyEntry::default()
        };
        self.put_entry(key, entry).map(drop)
    }
}
