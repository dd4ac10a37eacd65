//! Bringing every session up to date after the rules have changed or a node has died.
//!
//! Either holds from the command that says so. The *review* then goes through the sessions in turns,
//! and a session that is needed sooner is brought up to date on the spot.

use std::ops::Bound::{Excluded, Unbounded};

use super::{Context, SessionKey, State, rows, turn_work};
use crate::log::codec::{Decoder, Encode, Malformed};

/// The work of giving a session its rights.
pub(super) const RIGHTS_WORK: usize = 8;

#[derive(Clone, Debug, Default)]
pub struct Review {
    /// The client id of the last session that has been reviewed.
    after: String,
    pub(super) has_new_rules: bool,
    /// The ids of dead nodes that sessions may still have links to.
    pub(super) dead_nodes: Vec<u64>,
}

impl Review {
    fn encode(&self) -> Vec<u8> {
        let mut row = Vec::new();
        row.put_str(&self.after);
        row.put_u8(self.has_new_rules.into());
        row.put_list(self.dead_nodes.iter().copied(), Vec::put_varint);
        row
    }

    pub(super) fn decode(row: &[u8]) -> Result<Self, Malformed> {
        let input = &mut Decoder::new(row);
        Ok(Self {
            after: input.str()?.into(),
            has_new_rules: input.u8()? != 0,
            dead_nodes: input.list(Decoder::varint)?,
        })
    }
}

impl State {
    #[cfg(test)]
    pub fn review(&self) -> Option<&Review> {
        self.review.as_ref()
    }

    /// Whether the node with this id has died, and the review has yet to end all its links.
    pub fn is_dead(&self, node: u64) -> bool {
        (self.review.as_ref()).is_some_and(|it| it.dead_nodes.contains(&node))
    }

    /// Starts the review from the first session, with what `add` adds to it, and takes its first turn.
    pub(super) fn start_review(&mut self, cx: &mut Context<'_>, add: impl FnOnce(&mut Review)) {
        let was_stored = self.review.is_some();
        let review = self.review.get_or_insert_default();
        review.after.clear();
        add(review);
        self.review_sessions(cx, turn_work());
        if was_stored || self.review.is_some() {
            self.store_review(cx);
        }
    }

    /// Reviews sessions for at most `work`.
    pub(super) fn continue_review(&mut self, cx: &mut Context<'_>, work: usize) {
        if self.review.is_some() && work > 0 {
            self.review_sessions(cx, work);
            self.store_review(cx);
        }
    }

    fn review_sessions(&mut self, cx: &mut Context<'_>, mut work: usize) {
        while work > 0
            && let Some(review) = &mut self.review
        {
            let mut later = (self.clients).range::<str, _>((Excluded(&*review.after), Unbounded));
            let Some((client_id, &key)) = later.next() else {
                self.review = None;
                break;
            };
            (**client_id).clone_into(&mut review.after);
            // The count must not depend on whether there is anything to do, which a restart forgets.
            let mut spent = 2;
            if review.has_new_rules {
                spent += RIGHTS_WORK * (1 + self.sessions[key].consumers.len());
                self.update_rights(cx, key);
            }
            if self.has_dead_link(key) {
                spent += self.work_of_leaving(key);
                self.abandon(cx, key);
            }
            work = work.saturating_sub(spent);
        }
    }

    pub(super) fn has_dead_link(&self, key: SessionKey) -> bool {
        (self.sessions[key].link).is_some_and(|link| self.is_dead(link.node))
    }

    /// Where links are not logged, a restart brings every session up to date anyway.
    fn store_review(&self, cx: &mut Context<'_>) {
        match &self.review {
            _ if !self.mode.logs_links => {}
            Some(review) => cx.journal.put(rows::BROKER, rows::REVIEW, &review.encode()),
            None => cx.journal.delete(rows::BROKER, rows::REVIEW),
        }
    }
}
