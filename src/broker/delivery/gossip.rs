//! What nodes tell each other outside the stream. Gossip is neither stored nor ordered, and may be lost.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::Delivery;
use super::client_events::EventRecord;
use crate::broker::state::View;

/// Gossip is dropped while this many bytes wait for the driver. Lines of traces get half.
const MAX_UNSENT_BYTES: usize = 2 << 20;

#[derive(Serialize, Deserialize)]
pub enum Gossip {
    /// Asks every node for what it knows of a client.
    Ask {
        query: u64,
        client_id: String,
    },
    Answer {
        asker: u64,
        query: u64,
        events: Vec<EventRecord>,
    },
    TraceLine {
        client_id: String,
        line: String,
    },
}

#[derive(Default)]
pub struct UnsentGossip {
    messages: VecDeque<Vec<u8>>,
    bytes: usize,
}

impl Delivery {
    /// Tells all other nodes.
    pub(super) fn gossip(&mut self, gossip: &Gossip) {
        let room = match gossip {
            Gossip::TraceLine { .. } => MAX_UNSENT_BYTES / 2,
            _ => MAX_UNSENT_BYTES,
        };
        let unsent = &mut self.unsent_gossip;
        if unsent.bytes < room {
            let message = serde_json::to_vec(&(self.role.node, gossip));
            let message = message.expect("plain data always serializes");
            unsent.bytes += message.len();
            unsent.messages.push_back(message);
        }
    }

    #[inline]
    pub fn has_gossip(&self) -> bool {
        !self.unsent_gossip.messages.is_empty()
    }

    pub fn next_gossip(&mut self) -> Option<Vec<u8>> {
        let message = self.unsent_gossip.messages.pop_front()?;
        self.unsent_gossip.bytes -= message.len();
        Some(message)
    }

    /// Passes over this node's own gossip, and any that it cannot read, as a later version's.
    pub fn hear_gossip(&mut self, view: &View<'_>, message: &[u8]) {
        let Ok((from, gossip)) = serde_json::from_slice::<(u64, Gossip)>(message) else {
            return;
        };
        match gossip {
            _ if from == self.role.node || !self.role.is_member => {}
            Gossip::Ask { query, client_id } => self.gossip(&Gossip::Answer {
                asker: from,
                query,
                events: self.events_of(view, &client_id),
            }),
            Gossip::Answer {
                asker,
                query,
                events,
            } if asker == self.role.node => self.take_events(view, query, events),
            Gossip::Answer { .. } => {}
            Gossip::TraceLine { client_id, line } => {
                self.send_trace_line(view, &client_id, line.as_bytes())
            }
        }
    }
}
