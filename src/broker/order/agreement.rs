//! Finding out that a node's state differs from the others'.
//!
//! Once in each second of the cluster's clock, every node takes a digest of its state after the same
//! entry, and sends it with its next one. A node that is outvoted stops.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::{Replica, ReplicaError};

/// How many of its own digests a node keeps. Any member is less than this many seconds behind.
const KEPT_DIGESTS: usize = 32;

#[derive(Default)]
pub struct Agreement {
    /// The oldest is first.
    rounds: VecDeque<Round>,
}

struct Round {
    /// The sequence of the entry that the digests were taken after.
    sequence: u64,
    own: u32,
    is_sent: bool,
    /// The other nodes' digests, by name.
    others: BTreeMap<Arc<str>, u32>,
}

impl Agreement {
    pub fn note_own(&mut self, sequence: u64, own: u32) {
        if self.rounds.len() == KEPT_DIGESTS {
            self.rounds.pop_front();
        }
        self.rounds.push_back(Round {
            sequence,
            own,
            is_sent: false,
            others: BTreeMap::new(),
        });
    }

    /// Whether the last digest that a node has sent is the same as this node's.
    pub fn agrees(&self, node: &str) -> Option<bool> {
        let mut rounds = self.rounds.iter().rev();
        rounds.find_map(|round| Some(*round.others.get(node)? == round.own))
    }

    pub fn take_unsent(&mut self) -> Vec<(u64, u32)> {
        let unsent = self.rounds.iter_mut().rev().map_while(|round| {
            (!std::mem::replace(&mut round.is_sent, true)).then_some((round.sequence, round.own))
        });
        unsent.collect()
    }
}

impl Replica {
    /// Fails if more than half of the nodes agree on another digest. If all have spoken and there is a
    /// tie, the side with the node that has served longest goes on.
    pub(super) fn compare_digest(
        &mut self,
        node: &str,
        sequence: u64,
        digest: u32,
    ) -> Result<(), ReplicaError> {
        let round = self
            .agreement
            .rounds
            .iter_mut()
            .find(|it| it.sequence == sequence);
        let Some(round) = round.filter(|_| node != &*self.name) else {
            return Ok(());
        };
        round.others.insert(node.into(), digest);
        let others = self
            .cluster
            .living()
            .filter(|(name, _)| **name != self.name);
        let own_id = self
            .cluster
            .living()
            .find(|(name, _)| **name == self.name)
            .map_or(u64::MAX, |(_, it)| it.id);
        let mut votes =
            Vec::from_iter(others.map(|(name, it)| (it.id, round.others.get(name).copied())));
        votes.push((own_id, Some(round.own)));
        votes.sort_unstable();
        // A side ranks by its size, and then by its longest-serving node.
        let rank = |digest| {
            let side = || votes.iter().filter(move |(_, it)| *it == Some(digest));
            (
                side().count(),
                side().next().map(|&(id, _)| std::cmp::Reverse(id)),
            )
        };
        let has_all = votes.iter().all(|(_, digest)| digest.is_some());
        let wins = |other| {
            other != round.own
                && (rank(other).0 > votes.len() / 2 || has_all && rank(other) > rank(round.own))
        };
        match round.others.values().copied().any(wins) {
            true => Err(ReplicaError::Diverged(sequence)),
            false => Ok(()),
        }
    }
}
