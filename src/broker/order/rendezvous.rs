//! Waiting until every living node has applied what this one has.

use super::Replica;
use crate::broker::notice::Signal;

impl Replica {
    pub(super) fn rendezvous(&mut self, request: Option<u64>) {
        // Any entry says how far its node had read.
        if self.incarnation.id.is_some() {
            self.proposals.open_entry();
        }
        let sequence = self.applied();
        self.awaiting_nodes.extend(request.map(|it| (sequence, it)));
    }

    /// It follows each entry, which may also have declared the last of them dead.
    pub(super) fn end_rendezvous(&mut self) {
        while let Some(&(sequence, request)) = self.awaiting_nodes.front()
            && sequence <= self.applied_by_all()
        {
            self.awaiting_nodes.pop_front();
            self.signals.push_back(Signal::AllInStep(request));
        }
    }
}
