//! Putting a cursor somewhere: finding its position, and letting go of what it was owed before.
//!
//! Both may take the disk, which a command cannot wait for. So the command that asks for a position
//! only notes it, and one node then reads and proposes `SeekStep`s until the cursor is placed.
//! Nothing is delivered from it meanwhile.

use std::ops::Range;

use super::Core;
use super::command::Command;
use super::cursor::{Cursor, Release};
use super::fetch::{Question, Requester, query_offsets};
use super::filter::invalid;
use super::keys::{FeedKey, SessionKey};
use super::publish::Refusal;
use super::router::Target;
use super::rows::{self, decode_ranges, put_ranges};
use super::view::{Lookup, Start};
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::log::{Message, Offset};
use crate::mqtt::position::{BadPosition, Position};
use crate::mqtt::{QoS, topic};

/// The most ranges in one step, which keeps it a small command.
const MAX_RANGES: usize = 256;

pub struct SeekStep {
    feed: u64,
    /// `Feed::version`. A step that was planned for an earlier one is ignored.
    version: u64,
    kind: StepKind,
}

enum StepKind {
    /// The position has been looked up.
    Start(Start),
    /// The backlog has been gone through up to `swept`, and these offsets leave it.
    Sweep {
        swept: Offset,
        released: Vec<Range<Offset>>,
    },
}

impl SeekStep {
    pub fn encode(&self, out: &mut Vec<u8>) {
        out.put_varint(self.feed);
        out.put_varint(self.version);
        match &self.kind {
            StepKind::Start(start) => {
                out.put_u8(start.after_gap.into());
                out.put_varint(start.offset);
            }
            StepKind::Sweep { swept, released } => {
                out.put_u8(2);
                out.put_varint(*swept);
                put_ranges(out, released);
            }
        }
    }

    pub fn decode(input: &mut Decoder<'_>) -> Result<Self, Malformed> {
        let (feed, version) = (input.varint()?, input.varint()?);
        let kind = match (input.u8()?, input.varint()?) {
            (gap @ (0 | 1), offset) => StepKind::Start(Start {
                offset,
                after_gap: gap == 1,
            }),
            (2, swept) => StepKind::Sweep {
                swept,
                released: decode_ranges(input)?,
            },
            _ => return Err(Malformed),
        };
        Ok(Self {
            feed,
            version,
            kind,
        })
    }
}

impl Core {
    /// A cursor at `from`. `old` is the feed of the subscription that it moves, and `was_plain`
    /// says whether that was a plain one.
    pub(super) fn new_cursor(
        &self,
        filter: &str,
        from: &str,
        old: Option<FeedKey>,
        was_plain: bool,
    ) -> Result<Cursor, Refusal> {
        let position = from
            .parse()
            .map_err(|BadPosition| invalid(BadPosition::TEXT))?;
        let view = self.view();
        let old = old.and_then(|feed| self.feeds[feed].stored_cursor());
        let is_plain = old.map_or(was_plain, |old| old.is_plain);
        if !is_plain && !self.router.history.may_match(filter) {
            return Err(invalid("the filter matches no topic that history keeps"));
        } else if matches!(position, Position::Offset(offset) if offset > view.head) {
            return Err(invalid("the offset is beyond the next one"));
        }

        // What the old cursor was owed is still there, though history may have moved past it.
        let owed = old
            .filter(|old| old.is_owed)
            .map(|old| old.position(view.head));
        let mut cursor = Cursor {
            from: from.into(),
            next: owed.map_or(view.floor, |owed| owed.min(view.floor)),
            is_owed: owed.is_some(),
            is_plain,
            release: (was_plain || old.is_some()).then_some(Release {
                below: view.head,
                position: 0,
                swept: 0,
            }),
            ..Cursor::default()
        };
        match view.resolve(position, cursor.next) {
            Ok(start) => cursor.start_at(start),
            Err(lookup) => cursor.lookup = Some(lookup),
        }
        if let Some(Lookup::Wall(unix_ms)) = cursor.lookup {
            cursor.not_before = unix_ms;
        }
        cursor.is_live = cursor.is_placed() && cursor.next == view.head;
        Ok(cursor)
    }

    /// Takes the next step for a cursor that is not placed.
    pub(super) fn plan_seek(&mut self, key: FeedKey) {
        let cursor = self.cursor(key);
        match (cursor.lookup, cursor.release) {
            _ if cursor.fetch.is_pending() => {}
            (Some(lookup), _) => {
                let question = Question::Start {
                    bound: cursor.next,
                    lookup,
                    filter: self.feeds[key].filter.clone(),
                    readers: self.readers_of(key),
                    view: self.view(),
                };
                self.ask_disk(Requester::Cursor(key), question, self.journal.ticket());
            }
            (None, Some(release)) => {
                if let Some(sweep) = self.plan_sweep(key, release) {
                    self.propose_step(key, sweep);
                }
            }
            (None, None) => {}
        }
    }

    /// The disk has answered the cursor's lookup.
    pub(super) fn found_start(&mut self, key: FeedKey, start: Start) {
        if self.is_member() && !self.is_stopping {
            self.propose_step(key, StepKind::Start(start));
        }
    }

    fn propose_step(&mut self, key: FeedKey, kind: StepKind) {
        let feed = &mut self.feeds[key];
        feed.is_assigning = true;
        let (feed, version) = (feed.number, feed.version);
        self.propose(Command::Seek(&SeekStep {
            feed,
            version,
            kind,
        }));
    }

    /// Goes through a page of what a plain subscription was owed. `None` while it waits for the disk.
    fn plan_sweep(&mut self, key: FeedKey, release: Release) -> Option<StepKind> {
        let Release {
            below,
            position,
            mut swept,
        } = release;
        let mut released = Vec::new();
        if swept < position && self.owns_backlog(key) {
            released.push(0..position);
            swept = position;
        }
        let offsets = self.queued_plainly(key, swept..below);
        if offsets.is_empty() || !released.is_empty() {
            let swept = if offsets.is_empty() { below } else { swept };
            return Some(StepKind::Sweep { swept, released });
        }
        let mut page = match self.cursor(key).fetch.take_at(offsets[0]) {
            Some(page) => page,
            None => self.fetch(
                Requester::Cursor(key),
                query_offsets(offsets.iter().copied()),
            )?,
        };
        let (next, view, mut follows_released) = (self.cursor(key).next, self.view(), false);
        for offset in offsets {
            if released.len() == MAX_RANGES || !page.seek(offset) {
                break;
            }
            let is_released = page.message(offset).is_some_and(|message| {
                (offset < position || offset >= next && view.is_replayable(&message))
                    && self.is_queued_only_for(key, &message)
            });
            match released.last_mut().filter(|_| follows_released) {
                Some(last) if is_released => last.end = offset + 1,
                _ => released.extend(is_released.then_some(offset..offset + 1)),
            }
            (swept, follows_released) = (offset + 1, is_released);
        }
        Some(StepKind::Sweep { swept, released })
    }

    /// The first offsets in a range that the feed's subscription may have been owed as a plain one.
    fn queued_plainly(&self, key: FeedKey, range: Range<Offset>) -> Vec<Offset> {
        const MOST: usize = 1024;
        let feed = &self.feeds[key];
        let outbox = self.sessions[feed.members[0].0].outbox.as_ref();
        let (backlog, mut offsets): (_, Vec<_>) = match outbox {
            _ if !feed.is_plain() => return Vec::new(),
            _ if feed.is_shared() => {
                let parked = feed.parked.range(range.start..).take(MOST);
                (
                    &feed.backlog,
                    feed.lent
                        .keys()
                        .chain(feed.returned.keys())
                        .chain(parked)
                        .copied()
                        .collect(),
                )
            }
            Some(outbox) => (&outbox.backlog, outbox.window.offsets_of(0).collect()),
            None => return Vec::new(),
        };
        offsets.extend(backlog.offsets_from(range.start).take(MOST));
        offsets.retain(|offset| range.contains(offset));
        offsets.sort_unstable();
        offsets.dedup();
        offsets.truncate(MOST);
        offsets
    }

    /// Whether all of the backlog is for the feed's subscription, so that it need not be read.
    fn owns_backlog(&self, key: FeedKey) -> bool {
        let feed = &self.feeds[key];
        let mut subscriptions = self.sessions[feed.members[0].0].subscriptions.values();
        let is_other_plain = |feed: Option<FeedKey>| {
            feed.is_none_or(|other| {
                other != key && self.feeds[other].is_plain() && !self.feeds[other].is_shared()
            })
        };
        feed.is_plain() && (feed.is_shared() || !subscriptions.any(|it| is_other_plain(it.feed)))
    }

    /// Whether a message is owed by the feed's subscription, and by no other that shares its backlog.
    fn is_queued_only_for(&mut self, key: FeedKey, message: &Message<'_>) -> bool {
        let feed = &self.feeds[key];
        if feed.is_shared() {
            return true;
        }
        let (session, filter) = (feed.members[0].0, feed.filter.clone());
        let route = self.router.lend(message.topic);
        // The subscription's own entry is among those that skip history.
        let entries = || {
            route
                .targets
                .iter()
                .filter(|(target, _)| *target == Target::Session(session))
                .filter_map(|(_, wishes)| *wishes)
                .filter(|wishes| wishes.options.qos > QoS::AtMostOnce)
        };
        let is_alone =
            entries().all(|it| it.skips_history) && (message.in_history || entries().count() < 2);
        self.router.give_back(route);
        is_alone && topic::matches(&filter, message.topic)
    }

    pub(super) fn apply_seek_step(&mut self, step: &SeekStep) {
        let Some(&key) = self.feed_numbers.get(&step.feed) else {
            return;
        };
        let is_own = self.is_own_command();
        let feed = &mut self.feeds[key];
        feed.is_assigning &= !is_own;
        if feed.version == step.version && feed.is_seeking() {
            feed.version += 1;
            match &step.kind {
                StepKind::Start(start) => feed.cursors_mut().for_each(|it| it.start_at(*start)),
                StepKind::Sweep { swept, released } => self.apply_sweep(key, *swept, released),
            }
            self.store_changed_feed(key);
        }
        if !self.feeds[key].is_seeking() {
            self.answer_seeks(key);
        }
        self.wake_members(key);
    }

    fn apply_sweep(&mut self, key: FeedKey, swept: Offset, released: &[Range<Offset>]) {
        let feed = &mut self.feeds[key];
        let Some((next, release)) = feed
            .stored_cursor()
            .and_then(|it| Some((it.next, it.release?)))
        else {
            return;
        };
        let is_done = swept >= release.below;
        for cursor in feed.cursors_mut() {
            cursor.release = (!is_done).then_some(Release { swept, ..release });
            cursor.fetch = Default::default();
        }
        // All that came by the old cursor is in history, so it need not be read.
        let superseded = [0..release.position, next..release.below];
        let is_plain_group = feed.is_shared() && feed.is_plain();
        let of_feed = match (is_plain_group, is_done) {
            (true, _) => released,
            (false, true) => &superseded,
            (false, false) => &[],
        };
        feed.release(of_feed);
        let (number, is_shared) = (feed.number, feed.is_shared());
        if is_plain_group {
            feed.backlog.remove(released);
            self.store_release(number, released);
        }
        for (member, _) in self.feeds[key].members.clone() {
            for outbox in self.sessions[member].outboxes_mut() {
                outbox.window.release(number, of_feed);
                outbox.loans.retain(|loan| {
                    loan.group != key || !of_feed.iter().any(|it| it.contains(&loan.offset))
                });
                if !is_shared {
                    outbox.window.release(0, released);
                    outbox.backlog.remove(released);
                }
            }
            if !is_shared && self.sessions[member].is_durable {
                self.store_release(self.sessions[member].number, released);
            }
            self.store_changed_outbox(member);
            self.wake_session(member);
        }
    }

    fn store_release(&mut self, owner: u64, released: &[Range<Offset>]) {
        if !released.is_empty() {
            let (key, mut row) = (rows::key(owner, &[]), Vec::new());
            put_ranges(&mut row, released);
            self.journal.put(rows::RELEASES, &key, &row);
            self.journal.delete(rows::RELEASES, &key);
        }
    }

    /// Whether the session's backlog may hold messages that a seek is about to let go.
    #[inline]
    pub(super) fn awaits_release(&self, key: SessionKey) -> bool {
        let session = &self.sessions[key];
        let mut own = session
            .feeds
            .iter()
            .map(|&feed| &self.feeds[feed])
            .filter(|it| !it.is_shared());
        session.has_lagging_feed
            && own.any(|feed| feed.cursor.as_ref().is_some_and(|it| it.release.is_some()))
    }
}
