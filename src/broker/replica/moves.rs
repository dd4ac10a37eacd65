//! Telling a client that flees a dead node from one that takes over a live connection.
//!
//! A takeover publishes the will and deletes ephemeral keys, and a node's death must not, if the
//! client reaches another node in time. Most do so long before the node is declared dead. So the new
//! node first asks the old one for a sign of life, and the Connect says whether there was one.
//!
//! If there was, the old node is also given time to read the old connection, which may have ended
//! with a DISCONNECT. A node that knows of no old connection first catches up with the stream.

use std::collections::{BTreeMap, VecDeque};

use super::Notice;
use crate::broker::Core;
use crate::broker::arrivals::{Extension, LONGEST_PROBE_MS, Successor};
use crate::broker::command::Command;
use crate::broker::connect::Hello;
use crate::broker::connection::Connection;
use crate::broker::presence::Departure;
use crate::mqtt::Reason;

/// How long a node has to answer, from when the question is in the stream.
const PATIENCE_MS: u64 = 1_000;
/// No node has this id. A question to it only shows, once it is read back, that this node has
/// applied all that was in the stream when the client arrived.
const NOBODY: u64 = 0;

/// The clients that wait, by the node that is asked. There is at most one for each connection.
pub type Inquiries = BTreeMap<u64, Inquiry>;

#[derive(Default)]
pub struct Inquiry {
    /// Their questions are on the way to the stream.
    asking: VecDeque<Hello>,
    asked: VecDeque<Asked>,
    /// The node lives, and reads their old connections. They are by epoch, and wait until the time.
    probing: BTreeMap<u64, (Hello, u64)>,
    /// When to check next that the node still lives, while any are `probing`.
    review_at: u64,
}

impl Inquiry {
    fn is_empty(&self) -> bool {
        self.asking.is_empty() && self.asked.is_empty() && self.probing.is_empty()
    }

    fn deadline(&self) -> Option<u64> {
        let review = (!self.probing.is_empty()).then_some(self.review_at);
        self.asked
            .front()
            .map(|it| it.until)
            .into_iter()
            .chain(review)
            .min()
    }
}

struct Asked {
    hello: Hello,
    /// Of the entry with the question.
    sequence: u64,
    until: u64,
}

impl Core {
    /// Proposes the Connect, once any other node that has the client has had its say.
    pub(in crate::broker) fn connect_in_cluster(&mut self, hello: Hello) {
        match self.other_node_of(&hello) {
            None if hello.is_id_assigned => self.propose_connect(hello),
            None => self.ask(NOBODY, hello),
            Some(node) => self.ask_unless_overdue(node, hello),
        }
    }

    fn other_node_of(&self, hello: &Hello) -> Option<u64> {
        let link = self.sessions[*self.clients.get(&hello.client_id)?].link?;
        Some(link.node).filter(|&node| Some(node) != self.own_node())
    }

    fn ask_unless_overdue(&mut self, node: u64, hello: Hello) {
        match self.is_overdue(node) && !self.replica().inquiries.contains_key(&node) {
            true => self.conclude(hello, Some(node)),
            false => self.ask(node, hello),
        }
    }

    fn ask(&mut self, node: u64, hello: Hello) {
        let inquiry = self.replica().inquiries.entry(node).or_default();
        inquiry.asking.push_back(hello);
        self.notify(Notice::Ask(node));
    }

    pub(super) fn apply_question(&mut self, node: u64) {
        if self.own_node() == Some(node) {
            // Any entry is an answer, since it says how far its node had read.
            self.replica().proposals.open_entry();
        } else if self.is_own_command() {
            let sequence = self.binding().map_or(0, |binding| binding.sequence);
            let inquiry = self.replica().inquiries.get_mut(&node);
            if let Some(inquiry) = inquiry
                && let Some(hello) = inquiry.asking.pop_front()
            {
                inquiry.asked.push_back(Asked {
                    hello,
                    sequence,
                    until: 0,
                });
            }
        }
    }

    /// After an entry has been applied, and `now` is this node's own again.
    pub(super) fn start_awaiting_answers(&mut self) {
        while let Some(hello) = self.take_asked(NOBODY, |_| true) {
            match self.other_node_of(&hello) {
                Some(node) => self.ask_unless_overdue(node, hello),
                None => self.conclude(hello, None),
            }
        }
        let until = self.now.clock + PATIENCE_MS;
        for inquiry in self.replica().inquiries.values_mut() {
            let fresh = inquiry.asked.iter_mut().rev();
            (fresh.take_while(|it| it.until == 0)).for_each(|it| it.until = until);
        }
    }

    /// `node` has written an entry after applying the stream up to `applied`.
    pub(super) fn note_sign_of_life(&mut self, node: u64, applied: u64) {
        while let Some(hello) = self.take_asked(node, |it| it.sequence <= applied) {
            // The client may have moved since the question, if this node was behind the stream.
            match self.other_node_of(&hello) {
                Some(holder) => self.have_probed(holder, hello),
                None => self.conclude(hello, None),
            }
        }
    }

    fn have_probed(&mut self, holder: u64, hello: Hello) {
        let (epoch, clock) = (hello.link.epoch, self.now.clock);
        let probe = self.own_node().map(|node| Extension::Probe {
            holder,
            client_id: hello.client_id.clone(),
            successor: Successor { node, epoch },
        });
        if !probe.is_some_and(|probe| self.propose(Command::Extend(&probe))) {
            return self.conclude(hello, None);
        }
        let inquiry = self.replica().inquiries.entry(holder).or_default();
        if inquiry.probing.is_empty() {
            inquiry.review_at = clock + PATIENCE_MS;
        }
        let until = clock + LONGEST_PROBE_MS + PATIENCE_MS;
        inquiry.probing.insert(epoch, (hello, until));
    }

    /// `holder` has read the old connection that the new one of this epoch waits for.
    pub(in crate::broker) fn note_probed(&mut self, holder: u64, epoch: u64) {
        let probed = self.change_inquiry(holder, |inquiry| inquiry.probing.remove(&epoch));
        if let Some((hello, _)) = probed {
            self.conclude(hello, None);
        }
    }

    pub(super) fn inquiry_deadline(&self) -> Option<u64> {
        let inquiries = self.replica.as_ref()?.inquiries.values();
        let deadline = inquiries.filter_map(Inquiry::deadline).min()?;
        // After a stall of this node's own, the answer may be waiting unread.
        Some(deadline.max(self.arrivals.held_until))
    }

    pub(super) fn end_overdue_inquiries(&mut self) {
        let clock = self.now.clock;
        if clock < self.arrivals.held_until {
            return;
        }
        for node in Vec::from_iter(self.replica().inquiries.keys().copied()) {
            while let Some(hello) = self.take_asked(node, |it| it.until <= clock) {
                self.conclude(hello, Some(node));
            }
            self.review_probing(node);
        }
    }

    /// Gives up on answers that will not come.
    fn review_probing(&mut self, node: u64) {
        let clock = self.now.clock;
        let probing = self.change_inquiry(node, |inquiry| {
            (inquiry.review_at <= clock).then(|| std::mem::take(&mut inquiry.probing))
        });
        let silent_node = self.is_overdue(node).then_some(node);
        for (epoch, (hello, until)) in probing.into_iter().flatten() {
            // A node that has restarted is not overdue, but has lost its clients and the question.
            let is_held = self.other_node_of(&hello) == Some(node);
            if is_held && silent_node.is_none() && clock < until {
                let inquiry = self.replica().inquiries.entry(node).or_default();
                inquiry.review_at = clock + PATIENCE_MS;
                inquiry.probing.insert(epoch, (hello, until));
            } else {
                self.conclude(hello, silent_node);
            }
        }
    }

    fn take_asked(&mut self, node: u64, is_due: impl Fn(&Asked) -> bool) -> Option<Hello> {
        let asked =
            self.change_inquiry(node, |inquiry| inquiry.asked.pop_front_if(|it| is_due(it)));
        Some(asked?.hello)
    }

    /// Removes the inquiry if `change` leaves it empty.
    fn change_inquiry<T>(
        &mut self,
        node: u64,
        change: impl FnOnce(&mut Inquiry) -> Option<T>,
    ) -> Option<T> {
        let inquiries = &mut self.replica().inquiries;
        let inquiry = inquiries.get_mut(&node)?;
        let outcome = change(inquiry);
        if inquiry.is_empty() {
            inquiries.remove(&node);
        }
        outcome
    }

    fn conclude(&mut self, hello: Hello, silent_node: Option<u64>) {
        let connection = hello.connection.and_then(|key| self.connections.get(key));
        if connection.is_some_and(Connection::is_opening) {
            let old = self.clients.get(&hello.client_id).copied();
            if let Some(old) = old.filter(|&old| self.sessions[old].connection.is_some()) {
                // Otherwise what the old connection has acknowledged would be sent again.
                self.report_session(old, true);
            }
            self.propose_connect(Hello {
                silent_node,
                ..hello
            });
        } else {
            self.replica().opening.remove(&hello.link.epoch);
        }
    }

    /// Does for this one client what the death of its node would do.
    pub(in crate::broker) fn leave_silent_node(&mut self, client_id: &str, node: u64) {
        let Some(&key) = self.clients.get(client_id) else {
            return;
        };
        if self.sessions[key].link.is_none_or(|link| link.node != node) {
            return;
        }
        if let Some(connection) = self.sessions[key].connection {
            let why = "another connection took this client id";
            self.hang_up(connection, Some((Reason::SESSION_TAKEN_OVER, why)));
        }
        self.unlink(key, Departure::ConnectionLost);
        self.take_will(client_id);
        self.start_session_expiry(key);
    }
}
