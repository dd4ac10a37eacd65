//! Planning a standing group's dead letters.

use super::Delivery;
use super::fetch::ReadFor;
use crate::broker::state::{Assignee, Assignment, ConsumerKey, DeadLetter, Failure, View};

/// One assignment has this many dead letters at most.
const MAX_LETTERS: usize = 256;
/// It ends before the letter that takes it past this size.
const MAX_BYTES: usize = 32 << 10;
/// What a letter takes beside its message.
const LETTER_BYTES: usize = 128;

fn reason_for(failure: Failure) -> String {
    match failure {
        Failure::Unacknowledged(count) => format!("not acknowledged in {count} deliveries"),
        Failure::Refused(reason) => format!("refused: {reason}"),
    }
}

impl Delivery {
    /// Returns `None` while it waits for the disk, or for an erasure. The next census tries again.
    pub(super) fn plan_dead_letters(
        &mut self,
        view: &View<'_>,
        key: ConsumerKey,
    ) -> Option<Assignment> {
        let group = &view.consumers()[key];
        let (offsets, failures): (Vec<_>, Vec<_>) = group.given_up().take(MAX_LETTERS).unzip();
        let mut page = self.page_for(view, ReadFor::Group(key), &offsets)?;
        // In a cluster, what fits a packet fits an entry.
        let max_bytes = MAX_BYTES.min(self.limits.max_packet_size);
        let (mut assignment, mut bytes) = (Assignment::of(group), 0);
        for (offset, failure) in offsets.into_iter().zip(failures) {
            if !page.seek(offset) {
                break;
            }
            let Some(message) = self.still_owed(view, key, offset, page.message(offset)) else {
                assignment.picks.push((offset, Assignee::Nobody));
                continue;
            };
            bytes += message.size() + LETTER_BYTES;
            if view.is_erasing(message.topic) || bytes > max_bytes && !assignment.is_empty() {
                break;
            }
            let letter = DeadLetter::new(&message, &reason_for(failure), view.erasures().count());
            assignment.dead_letters.push(letter);
        }
        // The index of keys does not expect a parked message to go out of turn.
        if group
            .given_up()
            .any(|(offset, _)| group.parked.contains(&offset))
        {
            self.readers[key].key_order = None;
        }
        (!assignment.is_empty()).then_some(assignment)
    }
}
