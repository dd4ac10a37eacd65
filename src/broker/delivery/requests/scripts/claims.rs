//! Lets every script finish, on keys that other requests or other nodes keep changing.
//!
//! A script's first run holds up nothing. If it turns out stale, it has a claim on its keys until
//! it ends: other scripts wait to start, and writes wait to be proposed. All nodes see claims in the
//! same order, so the oldest never waits. Claims only delay, and never change what a command does,
//! so they are not stored.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, VecDeque};

use foldhash::HashSet;

use crate::api::{Action, REQUEST_PREFIX, Request};
use crate::broker::delivery::{ConnectionKey, Delivery};
use crate::broker::state::JobNumber;
use crate::mqtt::Publish;
use crate::store::{Key, Op};

#[derive(Default)]
pub(super) struct Claims {
    keys: BTreeMap<JobNumber, Vec<Key>>,
    /// The oldest is first. No line is empty.
    lines: HashMap<Key, VecDeque<JobNumber>>,
    /// Connections that have stopped at a write to a claimed key.
    waiting: HashSet<ConnectionKey>,
}

impl Claims {
    /// A claimant that has a claim keeps its place.
    pub fn stake<'a>(&mut self, claimant: JobNumber, keys: impl Iterator<Item = &'a Key>) {
        if self.keys.contains_key(&claimant) {
            return;
        }
        let keys: Vec<Key> = keys.cloned().collect();
        for key in &keys {
            self.lines
                .entry(key.clone())
                .or_default()
                .push_back(claimant);
        }
        self.keys.insert(claimant, keys);
    }

    /// One that has a claim waits only in its own lines. A change of rights can make `keys` differ
    /// from those, and two claimants could then wait for each other.
    pub fn let_run(&self, claimant: JobNumber, keys: &[Key]) -> bool {
        let keys = self.keys.get(&claimant).map_or(keys, Vec::as_slice);
        let is_first = |key| self.lines.get(key).is_none_or(|line| line[0] == claimant);
        self.lines.is_empty() || keys.iter().all(is_first)
    }

    fn forbid(&self, op: &Op) -> bool {
        let key = match op {
            Op::Set(set) => &set.key,
            Op::Merge { key, .. } | Op::Add { key, .. } | Op::Delete { key, .. } => key,
            Op::Branch {
                then, otherwise, ..
            } => {
                return then.iter().chain(otherwise).any(|step| self.forbid(step));
            }
            _ => return false,
        };
        self.lines.contains_key(key)
    }
}

impl Delivery {
    /// Whether a request writes a key that is claimed, and so must be offered again later.
    pub fn is_claimed(&self, op: &str, payload: &[u8]) -> bool {
        let claims = &self.requests.scripts.claims;
        !claims.lines.is_empty()
            && matches!(Request::parse(op, payload).action, Ok(Action::Store(op)) if claims.forbid(&op))
    }

    /// Whether a connection's input must stop at this packet. If so, it will be woken.
    #[inline]
    pub(in crate::broker::delivery) fn waits_for_script(
        &mut self,
        key: ConnectionKey,
        publish: &Publish<'_>,
    ) -> bool {
        self.connections[key].has_script
            || (!self.requests.scripts.claims.lines.is_empty()
                && self.waits_for_claim(key, publish))
    }

    fn waits_for_claim(&mut self, key: ConnectionKey, publish: &Publish<'_>) -> bool {
        let topic = self.topic_of(key, publish);
        let op = topic.and_then(|topic| topic.strip_prefix(REQUEST_PREFIX));
        let waits = op.is_some_and(|op| self.is_claimed(op, publish.payload));
        if waits {
            self.requests.scripts.claims.waiting.insert(key);
        }
        waits
    }

    pub(super) fn release_claim(&mut self, claimant: JobNumber) {
        let jobs = &mut self.requests.scripts;
        let Some(keys) = jobs.claims.keys.remove(&claimant) else {
            return;
        };
        for key in keys {
            if let Entry::Occupied(mut line) = jobs.claims.lines.entry(key) {
                line.get_mut().retain(|other| *other != claimant);
                if line.get().is_empty() {
                    line.remove();
                }
            }
        }
        while let Some(id) = jobs.parked.pop() {
            jobs.turns.start_again(id);
        }
        for key in std::mem::take(&mut jobs.claims.waiting) {
            self.wake(key);
        }
    }

    /// A node has died, and its jobs with it.
    pub(in crate::broker::delivery) fn release_claims_of(&mut self, node: u64) {
        let claimants = self.requests.scripts.claims.keys.keys().copied();
        let dead: Vec<_> = claimants.filter(|it| it.node == node).collect();
        dead.into_iter().for_each(|it| self.release_claim(it));
    }
}
