//! Telling a client that flees a dead node from one that takes over a live connection.
//!
//! A takeover publishes the will and deletes ephemeral keys, and a node's death must not, if the
//! client reaches another node in time. Most do so long before the node is declared dead. So the new
//! node first asks the old one for a sign of life, and the connect says whether there was one.
//!
//! If there was, the old node is also given time to read the old connection, which may have ended
//! with a DISCONNECT. A node that knows of no old connection first catches up with the stream.

use std::collections::{BTreeMap, VecDeque};

use super::Replica;
use super::wire::Control;
use crate::broker::notice::{LONGEST_PROBE_MS, Notice, Signal, Successor};
use crate::broker::state::{ConnectRequest, State};

/// How long a node has to answer, from when the question is in the stream.
const ANSWER_MS: u64 = 1_000;
/// No node has this id. A question to it only shows, once it is read back, that this node has
/// applied all that was in the stream when the client arrived.
const NOBODY: u64 = 0;

type Request = Box<ConnectRequest>;

/// The clients that wait, by the node that is asked. There is at most one for each connection.
pub type Inquiries = BTreeMap<u64, Inquiry>;

#[derive(Default)]
pub struct Inquiry {
    /// The questions of these are on the way to the stream.
    asking: VecDeque<Request>,
    asked: VecDeque<Asked>,
    /// The node lives, and reads their old connections. They are by epoch, and wait until the time.
    probing: BTreeMap<u64, (Request, u64)>,
    /// When to check next that the node still lives, while any are `probing`.
    review_at: u64,
}

struct Asked {
    request: Request,
    /// The sequence of the entry with the question.
    sequence: u64,
    until: u64,
}

impl Replica {
    /// Clears a connect once any other node that has the client has had its say.
    pub(super) fn clear(&mut self, state: &State, request: Request) {
        match self.other_node_of(state, &request) {
            None if request.is_id_assigned => self.conclude(request, None),
            None => self.ask(NOBODY, request),
            Some(node) => self.ask_unless_overdue(node, request),
        }
    }

    fn other_node_of(&self, state: &State, request: &ConnectRequest) -> Option<u64> {
        Some(state.session_of(&request.client_id)?.link?.node)
            .filter(|&node| Some(node) != self.incarnation.id && !state.is_dead(node))
    }

    fn ask_unless_overdue(&mut self, node: u64, request: Request) {
        match self.cluster.is_overdue(node) && !self.inquiries.contains_key(&node) {
            true => self.conclude(request, Some(node)),
            false => self.ask(node, request),
        }
    }

    fn ask(&mut self, node: u64, request: Request) {
        self.inquiries
            .entry(node)
            .or_default()
            .asking
            .push_back(request);
        self.control(&Control::Ask(node));
    }

    pub(super) fn apply_question(&mut self, node: u64, is_own: bool) {
        let sequence = self.applied();
        if self.incarnation.id == Some(node) {
            // Any entry is an answer, since it says how far its node had read.
            self.proposals.open_entry();
        } else if let Some(inquiry) = self.inquiries.get_mut(&node).filter(|_| is_own)
            && let Some(request) = inquiry.asking.pop_front()
        {
            inquiry.asked.push_back(Asked {
                request,
                sequence,
                until: 0,
            });
        }
    }

    /// Starts the clock of the questions in the entry that has just been applied.
    pub(super) fn start_awaiting_answers(&mut self, state: &State, clock: u64) {
        while let Some(request) = self.take_asked(NOBODY, |_| true) {
            match self.other_node_of(state, &request) {
                Some(node) => self.ask_unless_overdue(node, request),
                None => self.conclude(request, None),
            }
        }
        for inquiry in self.inquiries.values_mut() {
            let fresh = inquiry
                .asked
                .iter_mut()
                .rev()
                .take_while(|it| it.until == 0);
            fresh.for_each(|it| it.until = clock + ANSWER_MS);
        }
    }

    /// `node` has written an entry after applying the stream up to `applied`.
    pub(super) fn note_sign_of_life(&mut self, state: &State, node: u64, applied: u64, clock: u64) {
        while let Some(request) = self.take_asked(node, |it| it.sequence <= applied) {
            // The client may have moved since the question, if this node was behind the stream.
            match self.other_node_of(state, &request) {
                Some(holder) => self.have_probed(holder, request, clock),
                None => self.conclude(request, None),
            }
        }
    }

    fn have_probed(&mut self, holder: u64, request: Request, clock: u64) {
        let successor = Successor {
            node: request.link.node,
            epoch: request.link.epoch,
        };
        if !self.notify(&Notice::Probe {
            holder,
            client_id: request.client_id.to_string(),
            successor,
        }) {
            return self.conclude(request, None);
        }
        let inquiry = self.inquiries.entry(holder).or_default();
        if inquiry.probing.is_empty() {
            inquiry.review_at = clock + ANSWER_MS;
        }
        let until = clock + LONGEST_PROBE_MS + ANSWER_MS;
        inquiry.probing.insert(successor.epoch, (request, until));
    }

    /// `holder` has read the old connection that the new one of this epoch waits for.
    pub(super) fn note_probed(&mut self, holder: u64, epoch: u64) {
        if let Some((request, _)) = self.change_inquiry(holder, |it| it.probing.remove(&epoch)) {
            self.conclude(request, None);
        }
    }

    pub(super) fn inquiry_deadline(&self) -> Option<u64> {
        let deadlines = self.inquiries.values().flat_map(|inquiry| {
            let review = (!inquiry.probing.is_empty()).then_some(inquiry.review_at);
            [inquiry.asked.front().map(|it| it.until), review]
        });
        deadlines.flatten().min()
    }

    pub(super) fn end_overdue_inquiries(&mut self, state: &State, clock: u64) {
        for node in Vec::from_iter(self.inquiries.keys().copied()) {
            while let Some(request) = self.take_asked(node, |it| it.until <= clock) {
                self.conclude(request, Some(node));
            }
            self.review_probing(state, node, clock);
        }
    }

    /// Gives up on answers that will not come.
    fn review_probing(&mut self, state: &State, node: u64, clock: u64) {
        let probing = self.change_inquiry(node, |it| {
            (it.review_at <= clock).then(|| std::mem::take(&mut it.probing))
        });
        let silent_node = self.cluster.is_overdue(node).then_some(node);
        for (epoch, (request, until)) in probing.into_iter().flatten() {
            // A node that has restarted is not overdue, but has lost its clients and the question.
            let is_held = self.other_node_of(state, &request) == Some(node);
            if is_held && silent_node.is_none() && clock < until {
                let inquiry = self.inquiries.entry(node).or_default();
                inquiry.review_at = clock + ANSWER_MS;
                inquiry.probing.insert(epoch, (request, until));
            } else {
                self.conclude(request, silent_node);
            }
        }
    }

    fn take_asked(&mut self, node: u64, is_due: impl Fn(&Asked) -> bool) -> Option<Request> {
        let asked = self.change_inquiry(node, |it| it.asked.pop_front_if(|it| is_due(it)));
        Some(asked?.request)
    }

    /// Removes the inquiry if `change` leaves it empty.
    fn change_inquiry<T>(
        &mut self,
        node: u64,
        change: impl FnOnce(&mut Inquiry) -> Option<T>,
    ) -> Option<T> {
        let inquiry = self.inquiries.get_mut(&node)?;
        let outcome = change(inquiry);
        if inquiry.asking.is_empty() && inquiry.asked.is_empty() && inquiry.probing.is_empty() {
            self.inquiries.remove(&node);
        }
        outcome
    }

    fn conclude(&mut self, mut request: Request, silent_node: Option<u64>) {
        request.silent_node = silent_node;
        self.signals.push_back(Signal::Cleared(request));
    }
}
