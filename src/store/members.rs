//! The members of sets, which live beside their key's value so that one can change without
//! the rest being written again.
//!
//! Members belong to a [`SetId`], which a key points to. So dropping a set of any size takes one
//! step and one row, and its members are swept away afterwards, a batch at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::key::Key;
use super::{Store, rows};
use crate::log::Journal;

pub type MemberSet = BTreeSet<Box<[u8]>>;

/// The memory that a member takes beyond its bytes, counted so that tiny members are bounded too.
const OVERHEAD: usize = 48;

/// How many bytes of members one sweep deletes.
const SWEEP_BYTES: usize = 256 << 10;

/// A set's unique id, which is the revision and step that created it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SetId {
    pub revision: u64,
    /// A number that tells apart the sets of one transaction.
    pub step: u64,
}

#[derive(Default)]
struct SizedSet {
    /// The members, which are shared with the snapshots of running scripts.
    members: Arc<MemberSet>,
    bytes: usize,
}

/// Sets, and the bytes that they take.
#[derive(Default)]
struct Sets {
    sets: BTreeMap<SetId, SizedSet>,
    bytes: usize,
}

impl Sets {
    fn take(&mut self, id: SetId) -> SizedSet {
        let set = self.sets.remove(&id).unwrap_or_default();
        self.bytes -= set.bytes;
        set
    }

    fn put(&mut self, id: SetId, set: SizedSet) {
        self.bytes += set.bytes;
        self.bytes -= self.sets.insert(id, set).map_or(0, |old| old.bytes);
    }
}

#[derive(Default)]
pub(super) struct Members {
    ids: BTreeMap<Key, SetId>,
    live: Sets,
    /// Sets that no key points to, none of them empty. While they take more than
    /// `limits.max_key_bytes`, no set may grow.
    dropped: Sets,
}

impl Members {
    pub fn id_of(&self, key: &Key) -> Option<SetId> {
        self.ids.get(key).copied()
    }

    pub fn of(&self, key: &Key) -> Option<&Arc<MemberSet>> {
        Some(&self.live.sets.get(self.ids.get(key)?)?.members)
    }

    pub fn bytes(&self) -> usize {
        self.live.bytes
    }

    pub fn dropped_bytes(&self) -> usize {
        self.dropped.bytes
    }

    /// Points a key to a set or to none, and drops the set that it had.
    pub fn assign(&mut self, key: &Key, new: Option<SetId>) {
        if let Some(old) = self.ids.remove(key) {
            let set = self.live.take(old);
            self.leave_for_sweep(old, set);
        }
        if let Some(new) = new {
            self.ids.insert(key.clone(), new);
            self.live.put(new, self.dropped.take(new));
        }
    }

    /// Adds or removes a member, and says whether that changed anything.
    pub fn set(&mut self, id: SetId, member: &[u8], is_member: bool) -> bool {
        let is_live = self.live.sets.contains_key(&id);
        let mut set = match is_live {
            true => self.live.take(id),
            false => self.dropped.take(id),
        };
        let is_change = set.members.contains(member) != is_member;
        if is_change && is_member {
            Arc::make_mut(&mut set.members).insert(member.into());
            set.bytes += weight(member);
        } else if is_change {
            Arc::make_mut(&mut set.members).remove(member);
            set.bytes -= weight(member);
        }
        match is_live {
            true => self.live.put(id, set),
            false => self.leave_for_sweep(id, set),
        }
        is_change
    }

    fn leave_for_sweep(&mut self, id: SetId, set: SizedSet) {
        if !set.members.is_empty() {
            self.dropped.put(id, set);
        }
    }
}

impl Store {
    /// Deletes some of the members of dropped sets.
    pub(super) fn sweep(&mut self, journal: &mut Journal) {
        let mut swept = 0;
        while swept < SWEEP_BYTES
            && let Some(&id) = self.members.dropped.sets.keys().next()
        {
            let mut set = self.members.dropped.take(id);
            let members = Arc::make_mut(&mut set.members);
            while swept < SWEEP_BYTES
                && let Some(member) = members.pop_first()
            {
                rows::write_member(journal, id, &member, false);
                set.bytes -= weight(&member);
                swept += weight(&member);
            }
            self.members.leave_for_sweep(id, set);
        }
        self.count_effort(swept);
    }
}

fn weight(member: &[u8]) -> usize {
    member.len() + OVERHEAD
}
