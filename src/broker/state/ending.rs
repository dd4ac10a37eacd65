//! Ending a session that has more subscriptions than one turn can remove.
//!
//! It gives up its client id, its messages and its consumers at once. What is left is a session
//! that collects nothing, under an id that no client can have. That expires again and again, and
//! loses a turn's worth of subscriptions each time.

use std::sync::Arc;

use super::work::SUBSCRIPTION_WORK;
use super::{Context, Event, SessionKey, State, turn_work};

/// MQTT forbids this in a client id.
const ENDED: char = '\0';

/// Whether this is the id of what is left of a session that has ended.
pub fn is_ended(client_id: &str) -> bool {
    client_id.starts_with(ENDED)
}

fn subscriptions_per_turn() -> usize {
    turn_work().div_ceil(SUBSCRIPTION_WORK)
}

impl State {
    pub(super) fn ends_in_turns(&self, key: SessionKey) -> bool {
        self.sessions[key].subscriptions.len() > subscriptions_per_turn() && !self.rules.is_format_1
    }

    pub(super) fn take_turn_at_ending(&mut self, cx: &mut Context<'_>, key: SessionKey) {
        let number = self.sessions[key].number;
        if !is_ended(&self.sessions[key].client_id) {
            // The list is emptied first, or leaving each consumer would search it.
            let consumers = std::mem::take(&mut self.sessions[key].consumers);
            let mut names =
                Vec::from_iter(consumers.iter().map(|&it| self.consumers[it].name.clone()));
            names.sort_unstable();
            names
                .iter()
                .for_each(|name| _ = self.remove_subscription(cx, key, name));
            self.delete_messages(cx, key);
            self.rename_ended(key, format!("{ENDED}{number}").into());
            cx.emit(self, Event::Urgent);
        }
        let mut names = self.ending.remove(&number).unwrap_or_else(|| {
            // Every node needs the same order, and a checksum sorts faster than the text.
            let names = self.sessions[key].subscriptions.keys();
            let mut names =
                Vec::from_iter(names.map(|it| (crc32fast::hash(it.as_bytes()), it.clone())));
            names.sort_unstable();
            names
        });
        for (_, name) in names.drain(names.len().saturating_sub(subscriptions_per_turn())..) {
            self.remove_subscription(cx, key, &name);
        }
        self.ending.insert(number, names);
        let session = &mut self.sessions[key];
        (session.expiry, session.left_at) = (0, Some(cx.now.clock));
        // The pause lets other deadlines be met in between.
        self.set_session_end(cx, key, Some(cx.now.clock + 1));
    }

    /// Frees a session's client id, and makes it collect nothing.
    pub(super) fn rename_ended(&mut self, key: SessionKey, id: Arc<str>) {
        let session = &mut self.sessions[key];
        self.session_memory -= session.size();
        self.clients
            .remove(&std::mem::replace(&mut session.client_id, id.clone()));
        self.clients.insert(id, key);
        self.durable_sessions -= usize::from(std::mem::take(&mut session.is_durable));
        session.outbox = None;
        self.session_memory += session.size();
    }
}
