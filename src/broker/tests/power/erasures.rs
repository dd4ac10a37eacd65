//! Erasures: a message that was acknowledged before one was asked for is gone once that is answered.

use std::collections::BTreeSet;

use super::ledger::Number;
use crate::broker::tests::plain::{SECRET_LEN, secrets_in};
use crate::broker::tests::rig::Rig;

/// What the eraser asks for. No promise of delivery is judged on these topics.
pub const FILTER: &str = "+/+/secret";

pub fn is_erasable(topic: &str) -> bool {
    topic.ends_with("/secret")
}

pub fn payload_of(number: Number) -> String {
    format!("{number:0>SECRET_LEN$}")
}

/// A request is named by how many erasable messages had been acknowledged when it was sent.
#[derive(Default)]
pub struct Erasures {
    acknowledged: Vec<Number>,
    /// The latest request that has been acknowledged, and the latest that has been answered.
    promised: usize,
    pub answered: usize,
}

impl Erasures {
    pub fn note_message(&mut self, number: Number) {
        self.acknowledged.push(number);
    }

    pub fn next_request(&self) -> usize {
        self.acknowledged.len()
    }

    pub fn note_promise(&mut self, request: usize) {
        self.promised = self.promised.max(request);
    }

    pub fn note_answer(&mut self, request: usize) {
        self.note_promise(request);
        self.answered = self.answered.max(request);
    }

    /// Checks a delivery on a connection that began after `request` had been answered.
    pub fn check_delivery(&self, request: usize, number: Number) {
        let is_erased = self.acknowledged[..request].contains(&number);
        assert!(!is_erased, "{number} was delivered after its erasure");
    }

    /// Once every node has had time to wipe. Returns how many messages had to go.
    pub fn judge(&self, rigs: &[Rig]) -> u64 {
        let erased = self.acknowledged[..self.promised].iter();
        let secrets = BTreeSet::from_iter(erased.copied().map(payload_of));
        for (name, bytes) in rigs.iter().flat_map(|rig| rig.disk.files()) {
            let left = secrets_in(&bytes, &secrets);
            assert!(left.is_empty(), "{name} still has {left:?}");
        }
        secrets.len() as u64
    }
}
