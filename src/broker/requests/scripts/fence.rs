//! Lets a slow script finish on a key that other requests keep changing.
//!
//! A script's first run holds up no other request. If one of them made it stale, those that would
//! write to its keys wait, before they are proposed, until its second run has ended.

use foldhash::HashSet;

use crate::api::{Action, REQUEST_PREFIX, Request};
use crate::broker::{ConnectionKey, Core};
use crate::mqtt::Publish;
use crate::store::Op;

#[derive(Default)]
pub(super) struct Fence {
    /// How many jobs are fenced, which is nearly always none.
    jobs: usize,
    waiting: HashSet<ConnectionKey>,
}

impl Fence {
    pub fn raise(&mut self) {
        self.jobs += 1;
    }
}

impl Core {
    /// Whether a request must be offered again later.
    pub fn is_fenced_off(&self, op: &str, payload: &[u8]) -> bool {
        self.requests.scripts.fence.jobs > 0
            && matches!(Request::parse(op, payload).action,
                Ok(Action::Store(op)) if self.writes_fenced_key(&op))
    }

    /// Whether a connection's input must stop at this packet. If so, it will be woken.
    #[inline]
    pub(in crate::broker) fn waits_for_script(
        &mut self,
        key: ConnectionKey,
        publish: &Publish<'_>,
    ) -> bool {
        self.has_scripts()
            && (self.connections[key].has_script || self.waits_at_fence(key, publish))
    }

    fn waits_at_fence(&mut self, key: ConnectionKey, publish: &Publish<'_>) -> bool {
        let aliases = &self.connections[key].aliases;
        let topic = match publish.alias.filter(|_| publish.topic.is_empty()) {
            Some(alias) => aliases.get(usize::from(alias)).and_then(Option::as_deref),
            None => Some(publish.topic),
        };
        let op = topic.and_then(|topic| topic.strip_prefix(REQUEST_PREFIX));
        let waits = op.is_some_and(|op| self.is_fenced_off(op, publish.payload));
        if waits {
            self.requests.scripts.fence.waiting.insert(key);
        }
        waits
    }

    pub(super) fn lower_fence(&mut self) {
        let fence = &mut self.requests.scripts.fence;
        fence.jobs -= 1;
        for key in std::mem::take(&mut fence.waiting) {
            self.wake(key);
        }
    }

    fn writes_fenced_key(&self, op: &Op) -> bool {
        let key = match op {
            Op::Set(set) => &set.key,
            Op::Merge { key, .. } | Op::Add { key, .. } | Op::Delete { key, .. } => key,
            Op::Branch {
                then, otherwise, ..
            } => {
                let mut steps = then.iter().chain(otherwise);
                return steps.any(|step| self.writes_fenced_key(step));
            }
            _ => return false,
        };
        (self.requests.scripts.turns.holder(key)).is_some_and(|job| job.is_fenced)
    }
}
