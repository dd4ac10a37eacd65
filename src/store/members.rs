//! The members of sets, which live beside their key's value so that one can change without
//! the rest being written again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::key::Key;

pub type Set = BTreeSet<Box<[u8]>>;

/// What a member takes beyond its bytes, counted so that tiny members are bounded too.
const OVERHEAD: usize = 48;

#[derive(Default)]
pub(super) struct Members {
    /// Shared with the snapshots of running scripts.
    sets: BTreeMap<Key, Arc<Set>>,
    bytes: usize,
}

impl Members {
    pub fn of(&self, key: &Key) -> Option<&Set> {
        self.sets.get(key).map(Arc::as_ref)
    }

    #[cfg(feature = "scripts")]
    pub fn share(&self, key: &Key) -> Arc<Set> {
        self.sets.get(key).cloned().unwrap_or_default()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Adds or removes a member, and says whether that changed anything.
    pub fn set(&mut self, key: &Key, member: &[u8], is_member: bool) -> bool {
        if self.of(key).is_some_and(|set| set.contains(member)) == is_member {
            return false;
        }
        let set = Arc::make_mut(self.sets.entry(key.clone()).or_default());
        if is_member {
            set.insert(member.into());
            self.bytes += member.len() + OVERHEAD;
        } else {
            set.remove(member);
            self.bytes -= member.len() + OVERHEAD;
            if set.is_empty() {
                self.sets.remove(key);
            }
        }
        true
    }

    pub fn take(&mut self, key: &Key) -> Set {
        let set = Arc::unwrap_or_clone(self.sets.remove(key).unwrap_or_default());
        self.bytes -= set
            .iter()
            .map(|member| member.len() + OVERHEAD)
            .sum::<usize>();
        set
    }
}
