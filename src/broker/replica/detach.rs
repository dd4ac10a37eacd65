//! Turning a node's state into that of a lone broker that has crashed.

use super::{Binding, Membership};
use crate::broker::Core;
use crate::broker::presence::Departure;
use crate::broker::rows;
use crate::log::Recovered;

impl Binding {
    /// Whether the entry deletes the binding's row.
    pub fn is_deleted_by(entry: &Recovered<'_>) -> bool {
        matches!(
            *entry,
            Recovered::Row {
                table: rows::BROKER,
                key: rows::BINDING,
                value: None,
            }
        )
    }

    /// Whether the entry deletes one of the rows that only a node has. Only `Core::unbind` does so.
    pub fn is_undone_by(entry: &Recovered<'_>) -> bool {
        matches!(
            *entry,
            Recovered::Row {
                table: rows::NODES,
                value: None,
                ..
            } | Recovered::Row {
                table: rows::BROKER,
                key: rows::BINDING | rows::SETTINGS | rows::SHORTAGES,
                value: None,
            }
        )
    }
}

impl Core {
    /// The wall clock's time of the last record.
    pub fn last_wall(&self) -> u64 {
        self.journal
            .time()
            .saturating_add_signed(self.timeline.anchor)
    }

    /// Leaves this core fit only for a checkpoint. No grace starts here: the lone broker's first
    /// start gives clients all of theirs.
    pub fn unbind(&mut self) {
        self.tie_log_to_clock();
        self.add_downtime();
        self.journal.begin(self.log_time());
        self.follow_wall_from_start(self.now);
        // If this is done again after a crash, the clock goes on from here.
        self.membership.clock = self.now.clock;
        self.store_binding();
        // This comes first, so that no folder with any of the changes below passes for a node's.
        self.journal.delete(rows::BROKER, rows::BINDING);
        self.journal.delete(rows::BROKER, rows::SETTINGS);
        self.journal.delete(rows::BROKER, rows::SHORTAGES);
        let Membership { nodes, chain, .. } = std::mem::take(&mut self.membership);
        for name in nodes.keys() {
            self.journal.delete(rows::NODES, name.as_bytes());
        }
        chain.delete_rows(&mut self.journal);

        for key in Vec::from_iter(self.clients.values().copied()) {
            if self.sessions[key].link.is_some() {
                self.unlink(key, Departure::ConnectionLost);
            }
        }
        // A node stores the grace of a dead node's clients, and a lone broker does not.
        for (client_id, will) in self.wills.iter_mut().filter(|(_, it)| it.awaits_return) {
            (will.due, will.awaits_return) = (None, false);
            (self.journal).put(rows::WILLS, client_id.as_bytes(), &will.encode());
        }
        self.store.forget_extensions(&mut self.journal);
        // The binding held the last number.
        let last_number = self.durability.last_number.to_be_bytes();
        (self.journal).put(rows::BROKER, rows::RESERVED_NUMBERS, &last_number);
        // From here on, progress and the clock are stored in a lone broker's way.
        self.replica = None;
    }
}
