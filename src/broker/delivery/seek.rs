//! Reading what a seek needs from the disk, and proposing its steps until the cursor is placed.

use std::ops::Range;

use super::Delivery;
use super::fetch::ReadFor;
use super::reads::Question;
use crate::broker::state::{
    Command, ConsumerKey, Locator, RouteTarget, SeekStep, SeekStepKind, SessionKey, Sweep, View,
};
use crate::log::{Message, Offset};
use crate::mqtt::{QoS, topic};

/// The most ranges in one step, which keeps it a small command.
const MAX_RANGES: usize = 256;
/// The most offsets that one step looks at.
const MAX_OFFSETS: usize = 1024;

impl Delivery {
    /// Takes the next step for a cursor that is not placed.
    pub(super) fn plan_seek(&mut self, view: &View<'_>, key: ConsumerKey) {
        let consumer = &view.consumers()[key];
        if consumer.bridge.is_some() {
            return self.plan_refill(view, key);
        }
        let Some(cursor) = consumer
            .cursor
            .as_ref()
            .filter(|_| !self.readers[key].cursor_fetch.is_pending())
        else {
            return;
        };
        if let Some(lookup) = cursor.lookup {
            let question = Question::Start {
                locator: Locator::start(lookup, cursor.position.next),
                filter: consumer.filter.clone(),
                readers: view.readers_of(key),
                history: view.history_for(cursor),
            };
            self.ask_disk(view, ReadFor::Cursor(key), question, view.ticket());
        } else if let Some(step) =
            (cursor.sweep).and_then(|it| self.plan_sweep(view, key, it, cursor.position.next))
        {
            self.propose_step(view, key, step);
        }
    }

    pub(super) fn propose_step(&mut self, view: &View<'_>, key: ConsumerKey, kind: SeekStepKind) {
        if self.may_propose() {
            let consumer = &view.consumers()[key];
            self.readers[key].is_planning = true;
            self.propose(Command::Seek(SeekStep {
                consumer: consumer.number,
                version: consumer.version,
                kind,
            }));
        }
    }

    /// Goes through a page of what a plain subscription was owed, for a cursor that goes on from
    /// `next`. Returns `None` while it waits for the disk.
    fn plan_sweep(
        &mut self,
        view: &View<'_>,
        key: ConsumerKey,
        sweep: Sweep,
        next: Offset,
    ) -> Option<SeekStepKind> {
        let Sweep {
            below,
            position,
            mut swept,
        } = sweep;
        let mut released = Vec::new();
        if swept < position && owns_backlog(view, key) {
            released.push(0..position);
            swept = position;
        }
        let offsets = self.queued_plainly(view, key, swept..below);
        if offsets.is_empty() || !released.is_empty() {
            let swept = if offsets.is_empty() { below } else { swept };
            return Some(SeekStepKind::Sweep { swept, released });
        }
        let mut page = self.page_for(view, ReadFor::Cursor(key), &offsets)?;
        let history = view.history_for(view.consumers()[key].cursor.as_ref()?);
        let mut follows_released = false;
        for offset in offsets {
            if released.len() == MAX_RANGES || !page.seek(offset) {
                break;
            }
            let is_released = page.message(offset).is_some_and(|message| {
                (offset < position || offset >= next && history.is_replayable(&message))
                    && is_queued_only_for(view, key, &message)
            });
            match released.last_mut().filter(|_| follows_released) {
                Some(last) if is_released => last.end = offset + 1,
                _ => released.extend(is_released.then_some(offset..offset + 1)),
            }
            (swept, follows_released) = (offset + 1, is_released);
        }
        Some(SeekStepKind::Sweep { swept, released })
    }

    /// The first offsets in a range that the consumer's subscription may have been owed as a plain one.
    fn queued_plainly(
        &self,
        view: &View<'_>,
        key: ConsumerKey,
        range: Range<Offset>,
    ) -> Vec<Offset> {
        let consumer = &view.consumers()[key];
        let (backlog, mut offsets) = match consumer.owner().map(|it| self.outbox_of(view, it)) {
            _ if !consumer.is_plain() => return Vec::new(),
            None => {
                let parked = consumer.parked.range(range.start..).take(MAX_OFFSETS);
                let sent = consumer.assigned.keys().chain(consumer.requeued.keys());
                (
                    &consumer.backlog,
                    Vec::from_iter(sent.chain(parked).copied()),
                )
            }
            Some(Some(outbox)) => (&outbox.backlog, outbox.window.offsets_of(0).collect()),
            Some(None) => return Vec::new(),
        };
        offsets.extend(backlog.offsets_from(range.start).take(MAX_OFFSETS));
        offsets.retain(|offset| range.contains(offset));
        offsets.sort_unstable();
        offsets.dedup();
        offsets.truncate(MAX_OFFSETS);
        offsets
    }

    /// Does to a connection's copy of its outbox what a step has done to the state's.
    pub(super) fn sweep(
        &mut self,
        view: &View<'_>,
        consumer: ConsumerKey,
        member: SessionKey,
        by_consumer: &[Range<Offset>],
        by_backlog: &[Range<Offset>],
    ) {
        if let Some(&key) = self.attached.get(member) {
            let (number, outgoing) = (
                view.consumers()[consumer].number,
                self.connections[key].outgoing(),
            );
            outgoing.outbox.sweep(number, by_consumer, by_backlog);
            let is_swept = |offset| by_consumer.iter().any(|it| it.contains(&offset));
            for queue in outgoing
                .held_back
                .iter_mut()
                .chain([&mut outgoing.assigned])
            {
                queue.retain(|it| it.group != number || !is_swept(it.offset));
            }
            self.release_held_back(key);
            self.touch(key);
            self.wake(key);
        }
    }
}

/// Whether all of the backlog is for the consumer's subscription, so that it need not be read.
fn owns_backlog(view: &View<'_>, key: ConsumerKey) -> bool {
    let is_other_plain = |other: Option<ConsumerKey>| {
        other.is_none_or(|it| {
            it != key && view.consumers()[it].is_plain() && !view.consumers()[it].is_shared()
        })
    };
    let has_other_plain = |it| {
        view.sessions()[it]
            .subscriptions
            .values()
            .any(|it| is_other_plain(it.consumer))
    };
    let consumer = &view.consumers()[key];
    consumer.is_plain() && !consumer.owner().is_some_and(has_other_plain)
}

/// Whether a message is owed by the consumer's subscription, and by no other that shares its backlog.
fn is_queued_only_for(view: &View<'_>, key: ConsumerKey, message: &Message<'_>) -> bool {
    let consumer = &view.consumers()[key];
    let Some(session) = consumer.owner() else {
        return true;
    };
    let route = view.route_of(message.topic);
    let own = route
        .targets
        .iter()
        .filter(|(target, _)| *target == RouteTarget::Session(session));
    let entries =
        Vec::from_iter(own.filter_map(|(_, it)| it.filter(|it| it.qos() > QoS::AtMostOnce)));
    // The subscription's own entry is among those that skip history.
    entries.iter().all(|it| it.skips_history)
        && (message.in_history || entries.len() < 2)
        && topic::matches(&consumer.filter, message.topic)
}
