//! Moving a bridge: on by what its peer has taken, and anywhere by a seek or a peer's restore.
//!
//! Going back takes a *refill*: one node searches history, and proposes what it finds for the
//! backlog. The bridge sends nothing meanwhile.

use std::ops::Range;

use super::Bridge;
use crate::broker::state::rows::{self, put_ranges};
use crate::broker::state::{Consumer, ConsumerKey, Context, Event, Lookup, Start, State, View};
use crate::log::Offset;
use crate::mqtt::bridge::BridgePosition;
use crate::mqtt::position::Position;
use crate::store::{Code, Result};

/// A peer's epoch counts for at most this, so that ours stay within a signed 64-bit number.
const MAX_EPOCH: u64 = 1 << 62;

#[derive(Clone)]
pub struct Refill {
    /// What the disk must be asked before `offsets.start` is known.
    pub lookup: Option<Lookup>,
    /// Where history is searched.
    pub offsets: Range<Offset>,
    /// Messages that show an earlier Unix time than this are passed over.
    pub not_before: u64,
    /// The index of the filter that is being searched for, and how far that has come.
    pub filter: usize,
    pub next: Offset,
}

#[derive(Clone)]
pub struct RefillStep {
    /// The step is ignored if `Consumer::version` or `View::history_version` has changed since.
    pub version: u64,
    pub history_version: u64,
    /// It answers the look-up if there is one. Otherwise the search has come to `Start::offset`.
    pub reached: Start,
    pub found: Vec<Range<Offset>>,
    /// The size of the messages in `found`.
    pub bytes: u64,
}

impl Refill {
    fn new(offsets: Range<Offset>) -> Self {
        Self {
            lookup: None,
            not_before: 0,
            filter: 0,
            next: offsets.start,
            offsets,
        }
    }

    pub(super) fn start_again(&mut self) {
        (self.filter, self.next) = (0, self.offsets.start);
    }
}

impl Bridge {
    /// Whether a position is of the present epoch, or of its retained messages.
    #[inline]
    pub fn is_current(&self, position: BridgePosition) -> bool {
        position.epoch | 1 == self.epoch
    }

    /// Goes by the clock, so that a bridge that is made anew or restored repeats no epoch.
    fn start_epoch(&mut self, clock: u64, above: u64) {
        self.epoch = (self.epoch.max(above.min(MAX_EPOCH)) + 2).max(clock * 2) | 1;
        self.delivered = None;
    }
}

impl Consumer {
    /// Lets go of all up to and including a position. Returns how many messages left the backlog.
    pub(super) fn pass(&mut self, through: BridgePosition, head: Offset) -> u64 {
        let (before, next) = (self.backlog.len(), through.index.saturating_add(1));
        let bridge = self.bridge_mut();
        if !bridge.is_current(through) {
            return 0;
        } else if through.is_retained() {
            bridge.retained.start = next.clamp(bridge.retained.start, bridge.retained.end);
        } else {
            bridge.retained.start = bridge.retained.end;
            self.backlog.discard_below(next.min(head));
        }
        before - self.backlog.len()
    }

    /// Whether the message at a position has yet to be sent.
    pub(super) fn is_owed(&self, position: BridgePosition) -> bool {
        self.as_bridge().is_current(position)
            && match position.is_retained() {
                true => self.as_bridge().retained.contains(&position.index),
                false => self.backlog.contains(position.index),
            }
    }

    /// Notes that the peer has taken the message at a position.
    pub(super) fn note_delivered(&mut self, position: BridgePosition) {
        let bridge = self.bridge_mut();
        if bridge.is_current(position) {
            bridge.delivered = bridge.delivered.max(Some(position));
        }
    }
}

impl View<'_> {
    /// It changes whenever messages may have left history.
    pub fn history_version(&self) -> u64 {
        self.history_start() + self.trimmed().count() + self.erasures().count()
    }
}

impl State {
    /// Places a new bridge, which first sends the messages that are retained now.
    pub(super) fn start_bridge(&mut self, cx: &mut Context<'_>, key: ConsumerKey, from: Position) {
        self.consumers[key].bridge_mut().retained = 1..self.retained.serial + 1;
        self.place_bridge(cx, key, from);
    }

    /// Handles `bridge/seek`.
    pub(in crate::broker::state) fn seek_bridge(
        &mut self,
        cx: &mut Context<'_>,
        name: &str,
        from: Position,
    ) -> Result<ConsumerKey> {
        let why = || format!("there is no bridge {:?}", crate::api::excerpt(name));
        let key = *(self.bridges.named.get(name)).ok_or_else(|| Code::NotFound.because(why()))?;
        let head = cx.journal.next_offset();
        if matches!(from, Position::Offset(offset) if offset > head) {
            return Err(Code::BadRequest.because(format!("from is beyond the next offset, {head}")));
        }
        self.consumers[key].bridge_mut().retained = 0..0;
        self.place_bridge(cx, key, from);
        Ok(key)
    }

    /// Handles `bridge/delete`, and returns whether there was such a bridge.
    pub(in crate::broker::state) fn delete_bridge(
        &mut self,
        cx: &mut Context<'_>,
        name: &str,
    ) -> Result<bool> {
        let Some(&key) = self.bridges.named.get(name) else {
            return Ok(false);
        };
        if self.consumers[key].as_bridge().is_active {
            let why = "the bridge is in the configuration: take it out, and reload";
            return Err(Code::Conflict.because(why));
        }
        self.remove_consumer(cx, key);
        Ok(true)
    }

    fn place_bridge(&mut self, cx: &mut Context<'_>, key: ConsumerKey, from: Position) {
        let history = cx.view(self).history();
        let consumer = &mut self.consumers[key];
        consumer.version += 1;
        let bridge = consumer.bridge_mut();
        bridge.start_epoch(cx.now.clock, 0);
        let refill = bridge.refill.insert(Refill::new(0..history.head));
        if let Position::Time(unix_ms) = from {
            refill.not_before = unix_ms;
        }
        match history.resolve("#", from) {
            Ok(start) => {
                let offset = start.offset.clamp(1, history.head);
                let lacks = |it: &String| offset < history.trimmed.reach(it).start_offset;
                let after_gap = from != Position::Earliest && bridge.filters.iter().any(lacks);
                self.start_refill(key, Start { offset, after_gap });
            }
            Err(lookup) => refill.lookup = Some(lookup),
        }
        self.bridge_changed(cx, key);
    }

    /// Lets go of what lies before a seek's position, now that it is known.
    fn start_refill(&mut self, key: ConsumerKey, start: Start) {
        let consumer = &mut self.consumers[key];
        if start.after_gap {
            log_gap(consumer, start.offset);
        }
        let bridge = consumer.bridge_mut();
        let refill = bridge.refill.as_mut().expect("a seek is under way");
        let offset = start.offset.min(refill.offsets.end);
        (refill.lookup, refill.offsets.start, bridge.floor) = (None, offset, offset);
        refill.start_again();
        let has_no_filter = bridge.filters.is_empty();
        (bridge.refill).take_if(|it| it.offsets.is_empty() || has_no_filter);
        consumer.backlog.discard_below(offset);
    }

    pub(super) fn take_refill_step(
        &mut self,
        cx: &mut Context<'_>,
        key: ConsumerKey,
        step: &RefillStep,
    ) {
        let is_fresh = self.consumers[key].version == step.version
            && cx.view(self).history_version() == step.history_version;
        let refill = self.consumers[key].as_bridge().refill.as_ref();
        if let Some(refill) = refill.filter(|_| is_fresh) {
            match refill.lookup {
                Some(_) => self.start_refill(key, step.reached),
                None => self.add_found(cx, key, step),
            }
            self.consumers[key].version += 1;
            self.bridge_changed(cx, key);
        }
        cx.emit(self, Event::PlanApplied(key));
    }

    fn add_found(&mut self, cx: &mut Context<'_>, key: ConsumerKey, step: &RefillStep) {
        let consumer = &mut self.consumers[key];
        if step.reached.after_gap {
            log_gap(consumer, step.reached.offset);
        }
        if !step.found.is_empty() {
            consumer.backlog.insert(&step.found, step.bytes);
            // Backlogs are stored only at checkpoints, so recovery needs this row until the next.
            let (row_key, mut row) = (rows::key(consumer.number, &[]), Vec::new());
            put_ranges(&mut row, &step.found);
            row.extend(step.bytes.to_be_bytes());
            cx.journal.put(rows::ADDITIONS, &row_key, &row);
            cx.journal.delete(rows::ADDITIONS, &row_key);
        }
        if let Some(delivered) = consumer.as_bridge().delivered {
            consumer.pass(delivered, cx.journal.next_offset());
        }
        let bridge = consumer.bridge_mut();
        let refill = bridge.refill.as_mut().expect("the caller has checked");
        refill.next = step.reached.offset;
        if refill.next >= refill.offsets.end {
            (refill.filter, refill.next) = (refill.filter + 1, refill.offsets.start);
        }
        let filters = bridge.filters.len();
        bridge.refill.take_if(|it| it.filter >= filters);
    }

    /// Brings a bridge in line with the last position that its peer says it has stored.
    pub(super) fn take_handshake(
        &mut self,
        cx: &mut Context<'_>,
        key: ConsumerKey,
        stored: Option<BridgePosition>,
        has_diverged: bool,
    ) {
        let (head, consumer) = (cx.journal.next_offset(), &mut self.consumers[key]);
        let bridge = consumer.bridge_mut();
        let is_same_peer = std::mem::replace(&mut bridge.last_peer, bridge.peer) == bridge.peer;
        let unused = BridgePosition {
            epoch: bridge.epoch,
            index: head,
        };
        match stored {
            Some(stored) if stored >= unused || has_diverged && bridge.is_current(stored) => {
                self.overtake_peer(cx, key, stored, has_diverged)
            }
            _ if stored < bridge.delivered && (stored.is_some() || is_same_peer) => {
                self.rewind(cx, key, stored)
            }
            None if bridge.delivered.take().is_some() => {
                // A new peer was never owed what the last one has taken.
                let unsent = consumer.backlog.start(head);
                consumer.bridge_mut().floor = unsent;
            }
            _ => bridge.delivered = None,
        }
        let consumer = &mut self.consumers[key];
        if let Some(stored) = stored {
            consumer.bridge_mut().counts.sent += consumer.pass(stored, head);
            consumer.note_delivered(stored);
        }
        // The peer takes a new epoch's messages as new, so it begins only now that what it has is let go.
        let (unsent, bridge) = (consumer.backlog.start(head), consumer.bridge_mut());
        if let Some(end) = bridge.added_below.take() {
            bridge.start_epoch(cx.now.clock, 0);
            (bridge.retained, bridge.floor) = (1..end, unsent);
        }
        consumer.version += 1;
        self.bridge_changed(cx, key);
    }

    /// The peer has a position that this broker has yet to use, or has used for another message. So this
    /// one has been restored.
    fn overtake_peer(
        &mut self,
        cx: &Context<'_>,
        key: ConsumerKey,
        stored: BridgePosition,
        has_diverged: bool,
    ) {
        let consumer = &mut self.consumers[key];
        tracing::warn!(
            bridge = ?consumer.name,
            "this broker must have been restored, since it does not know the last message that the peer has from it: what is pending goes as new"
        );
        // Only the original can have handed out such an offset, and it had sent all before it.
        if !has_diverged && !stored.is_retained() && self.timeline.is_forgotten(stored.index) {
            let epoch = consumer.as_bridge().epoch;
            consumer.pass(BridgePosition { epoch, ..stored }, cx.journal.next_offset());
        }
        let floor = consumer.backlog.start(cx.journal.next_offset());
        let bridge = consumer.bridge_mut();
        bridge.start_epoch(cx.now.clock, stored.epoch);
        bridge.floor = floor;
    }

    /// The peer has lost what it once took, so it has been restored.
    fn rewind(&mut self, cx: &Context<'_>, key: ConsumerKey, stored: Option<BridgePosition>) {
        let (history, consumer) = (cx.view(self).history(), &mut self.consumers[key]);
        let unsent = consumer.backlog.start(history.head);
        let bridge = consumer.bridge_mut();
        let after = stored.filter(|it| !it.is_retained());
        let from = match after.map(|it| (bridge.is_current(it), it.index.saturating_add(1))) {
            Some((true, next)) => next,
            Some((false, next)) => next.min(bridge.floor),
            None => bridge.floor,
        };
        bridge.retained.start = bridge.retained.end.min(1);
        if stored.is_none() {
            bridge.new_filters.clear();
        }
        bridge.delivered = None;
        let end = (bridge.refill.as_ref()).map_or(unsent, |it| it.offsets.end.max(unsent));
        bridge.refill = (from < end && !bridge.filters.is_empty()).then(|| Refill::new(from..end));
        let has_gap = bridge.filters.iter().any(|filter| {
            !history.keeps_all_of(filter) || from < history.trimmed.reach(filter).start_offset
        });
        tracing::warn!(
            bridge = ?consumer.name,
            from,
            "the peer has lost messages that it had taken, and is sent again what history holds"
        );
        if has_gap {
            log_gap(consumer, from);
        }
    }
}

fn log_gap(consumer: &Consumer, near: Offset) {
    tracing::warn!(
        bridge = ?consumer.name,
        near,
        "there is a gap in what a bridge sends: history does not hold all that it was asked for"
    );
}
