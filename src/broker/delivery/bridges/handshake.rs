//! Checking a peer's bookmark, before the bridge lets go of all that lies before it.
//!
//! A folder that goes back to a plain copy, or a machine to a snapshot, gives new messages offsets that
//! the peer has seen, and nothing in it shows that. Only the message at the bookmark can tell.

use crate::broker::delivery::Delivery;
use crate::broker::delivery::fetch::ReadFor;
use crate::broker::state::{BridgeStep, ConsumerKey, View};
use crate::mqtt::bridge::{Bookmark, Fingerprint};

/// How far the check has come on one connection.
#[derive(Clone, Copy)]
pub enum Handshake {
    /// The peer has not said what it has stored. One that stores no position never does.
    Untold,
    /// It has said so, and that has yet to be checked.
    Told(Option<Bookmark>),
    /// The step with this serial tells the state.
    Proposed(u64),
}

impl Delivery {
    /// The step that tells the state what a peer has stored. If that takes a read, there is none for
    /// now, and the bridge is woken.
    pub fn handshake_for(
        &mut self,
        view: &View<'_>,
        key: ConsumerKey,
        stored: Option<Bookmark>,
    ) -> Option<BridgeStep> {
        let has_diverged = stored.map_or(Some(false), |it| self.has_diverged(view, key, it));
        self.feed(key).is_waiting |= has_diverged.is_none();
        Some(BridgeStep::Handshake {
            stored: stored.map(|it| it.position),
            has_diverged: has_diverged?,
        })
    }

    /// Whether the peer may lack messages that it is owed, though they lie before its bookmark.
    fn has_diverged(
        &mut self,
        view: &View<'_>,
        key: ConsumerKey,
        stored: Bookmark,
    ) -> Option<bool> {
        let (consumer, timeline) = (&view.consumers()[key], view.timeline());
        let (bridge, position) = (consumer.as_bridge(), stored.position);
        if position.is_retained() || position.epoch < bridge.epoch {
            return Some(false);
        } else if position.index >= view.head() {
            // In a cluster, the head may have passed it by the time that the step is applied.
            return Some(true);
        } else if bridge.refill.is_some() {
            return None;
        }
        let Some(last) = consumer.backlog.last_through(position.index) else {
            return Some(false);
        };
        let mut page = self.page_for(view, ReadFor::Group(key), &[last])?;
        let Some(message) = page.seek(last).then(|| page.message(last)).flatten() else {
            return Some(true);
        };
        let (time, fingerprint) = (timeline.wall_of(&message), stored.fingerprint);
        let has_been_sent = if last < position.index {
            // A backup jumps over what its original went on to send, which came after all that it holds.
            timeline.is_forgotten(position.index) && time <= fingerprint.time()
        } else if message.is_erased() {
            time == fingerprint.time()
        } else {
            Fingerprint::of(time, message.topic, message.payload) == fingerprint
        };
        Some(!has_been_sent)
    }
}
