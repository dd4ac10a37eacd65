//! Telling a client that flees a dead node from one that takes over a live connection.
//!
//! A takeover publishes the will and deletes ephemeral keys, and a node's death must not, if the
//! client reaches another node in time. Most do so long before the node is declared dead. So the new
//! node first asks the old one for a sign of life, and the Connect says whether there was one.

use std::collections::{BTreeMap, VecDeque};

use super::Notice;
use crate::broker::Core;
use crate::broker::connect::Hello;
use crate::broker::connection::Connection;
use crate::broker::presence::Departure;
use crate::mqtt::Reason;

/// How long a node has to answer, from when the question is in the stream.
const PATIENCE_MS: u64 = 1_000;

/// The clients that wait, by the node that is asked. There is at most one for each connection.
pub type Inquiries = BTreeMap<u64, Inquiry>;

#[derive(Default)]
pub struct Inquiry {
    /// Their questions are on the way to the stream.
    asking: VecDeque<Hello>,
    asked: VecDeque<Asked>,
}

struct Asked {
    hello: Hello,
    /// Of the entry with the question.
    sequence: u64,
    until: u64,
}

impl Core {
    /// Proposes the Connect, at once unless its client is connected to another node.
    pub(in crate::broker) fn connect_in_cluster(&mut self, hello: Hello) {
        let old = self.clients.get(&hello.client_id).copied();
        if let Some(old) = old.filter(|&old| self.sessions[old].connection.is_some()) {
            // Or what the connection that is taken over has acknowledged would be sent again.
            self.report_session(old, true);
        }
        let node = old.and_then(|old| Some(self.sessions[old].link?.node));
        match node.filter(|&node| Some(node) != self.own_node()) {
            None => self.propose_connect(hello),
            Some(node)
                if self.is_overdue(node) && !self.replica().inquiries.contains_key(&node) =>
            {
                self.conclude(hello, Some(node));
            }
            Some(node) => {
                let inquiry = self.replica().inquiries.entry(node).or_default();
                inquiry.asking.push_back(hello);
                self.notify(Notice::Ask(node));
            }
        }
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
        let until = self.now.clock + PATIENCE_MS;
        for inquiry in self.replica().inquiries.values_mut() {
            let fresh = inquiry.asked.iter_mut().rev();
            (fresh.take_while(|it| it.until == 0)).for_each(|it| it.until = until);
        }
    }

    /// `node` has written an entry after applying the stream up to `applied`.
    pub(super) fn note_sign_of_life(&mut self, node: u64, applied: u64) {
        while let Some(hello) = self.take_asked(node, |it| it.sequence <= applied) {
            self.conclude(hello, None);
        }
    }

    pub(super) fn inquiry_deadline(&self) -> Option<u64> {
        let inquiries = self.replica.as_ref()?.inquiries.values();
        inquiries
            .filter_map(|it| Some(it.asked.front()?.until))
            .min()
    }

    pub(super) fn end_overdue_inquiries(&mut self) {
        let clock = self.now.clock;
        for node in Vec::from_iter(self.replica().inquiries.keys().copied()) {
            while let Some(hello) = self.take_asked(node, |it| it.until <= clock) {
                self.conclude(hello, Some(node));
            }
        }
    }

    fn take_asked(&mut self, node: u64, is_due: impl Fn(&Asked) -> bool) -> Option<Hello> {
        let inquiries = &mut self.replica().inquiries;
        let inquiry = inquiries.get_mut(&node)?;
        let asked = inquiry.asked.pop_front_if(|it| is_due(it))?;
        if inquiry.asking.is_empty() && inquiry.asked.is_empty() {
            inquiries.remove(&node);
        }
        Some(asked.hello)
    }

    fn conclude(&mut self, hello: Hello, silent_node: Option<u64>) {
        let connection = hello.connection.and_then(|key| self.connections.get(key));
        if connection.is_some_and(Connection::is_opening) {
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
