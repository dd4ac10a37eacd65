//! Replay: a place in history, which follows the log until it reaches the head and then goes live.
//!
//! Both ways of moving happen under the core's lock, so the seam has no gap and no repeat.

use super::Core;
use super::drops::DropCause;
use super::fetch::{Fetch, Page, Requester, query_history};
use super::keys::FeedKey;
use super::outbox::{Progress, SEARCH_EFFORT, TURN_EFFORT};
use super::rows;
use super::terms::Terms;
use super::timers::Timer;
use super::view::{Lookup, Start};
use super::window::{InFlight, Source, Via};
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::log::{Message, Offset};
use crate::mqtt::QoS;

/// How long a subscription that `session/seek` has made waits for a SUBSCRIBE to follow.
const HOLD_MS: u64 = 1000;

// The flags of a stored cursor.
const AFTER_GAP: u8 = 1;
const IS_OWED: u8 = 2;
const IS_PLAIN: u8 = 4;
const HAS_RELEASE: u8 = 8;

#[derive(Default)]
pub struct Cursor {
    /// The `<from>` that it was subscribed with.
    pub from: Box<str>,
    /// The first offset not yet looked at. Means nothing while it is live.
    pub next: Offset,
    /// It is at the head of the log, and messages are routed to it as they are published.
    pub is_live: bool,
    /// It waits for its client's SUBSCRIBE.
    pub is_held: bool,
    /// Messages may have been removed since the last delivery.
    pub after_gap: bool,
    /// Whether checkpoints keep what it has yet to read, so that it may be below history's floor.
    pub is_owed: bool,
    /// Whether its subscription was a plain one, and so also gets topics outside history.
    pub is_plain: bool,
    /// Unix milliseconds. Messages that show an earlier time are passed over.
    pub not_before: u64,
    /// What the disk must be asked before `next` is known.
    pub lookup: Option<Lookup>,
    pub release: Option<Release>,
    pub fetch: Fetch,
    /// What this node has learned of the first message that it has yet to read.
    pub oldest: Oldest,
    /// The last message that was routed to it while it was behind.
    pub last_match: Offset,
}

/// A seek that has yet to let go of what its subscription was owed before.
#[derive(Clone, Copy)]
pub struct Release {
    /// The head of the log at the seek. Later messages came by the new position.
    pub below: Offset,
    /// The new position, once it has been looked up.
    pub position: Offset,
    /// The backlog has been gone through up to this offset.
    pub swept: Offset,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Oldest {
    /// There is none below this offset, and the rest has not been searched.
    From(Offset),
    At(Offset),
    None,
}

impl Default for Oldest {
    fn default() -> Self {
        Self::From(0)
    }
}

impl Cursor {
    pub fn position(&self, next_offset: Offset) -> Offset {
        if self.is_live { next_offset } else { self.next }
    }

    /// Whether it knows where it is, and what it was owed before has been let go.
    pub fn is_placed(&self) -> bool {
        self.lookup.is_none() && self.release.is_none()
    }

    pub fn oldest(&self, next_offset: Offset) -> Oldest {
        match self.oldest {
            _ if self.position(next_offset) >= next_offset => Oldest::None,
            Oldest::None => Oldest::None,
            Oldest::At(offset) if offset >= self.next => Oldest::At(offset),
            Oldest::At(offset) | Oldest::From(offset) => Oldest::From(offset.max(self.next)),
        }
    }

    pub fn move_to(&mut self, next: Offset, after_gap: bool) {
        (self.next, self.after_gap, self.oldest) = (next, after_gap, Oldest::default());
        (self.is_live, self.lookup, self.fetch) = (false, None, Fetch::default());
    }

    /// Takes the position that was asked for, or else the earliest that the cursor can read.
    pub fn start_at(&mut self, start: Start) {
        self.move_to(
            self.next.max(start.offset),
            self.after_gap || start.after_gap,
        );
        if let Some(release) = &mut self.release {
            release.position = start.offset;
        }
    }

    /// A copy that stays where this one is now.
    pub fn copy_at(&self, next_offset: Offset) -> Self {
        Self {
            from: self.from.clone(),
            next: self.position(next_offset),
            is_live: false,
            is_held: false,
            fetch: Fetch::default(),
            oldest: Oldest::default(),
            ..*self
        }
    }

    pub fn encode(&self, next_offset: Offset, out: &mut Vec<u8>) {
        let flag = |is_set: bool, flag: u8| if is_set { flag } else { 0 };
        out.put_str(&self.from);
        out.put_varint(self.position(next_offset));
        out.put_u8(
            flag(self.after_gap, AFTER_GAP)
                | flag(self.is_owed, IS_OWED)
                | flag(self.is_plain, IS_PLAIN)
                | flag(self.release.is_some(), HAS_RELEASE),
        );
        out.put_varint(self.not_before);
        match self.lookup {
            None => out.put_u8(0),
            Some(Lookup::Wall(_)) => out.put_u8(1),
            Some(Lookup::Last { count, below }) => {
                out.put_u8(2);
                out.put_varint(count);
                out.put_varint(below);
            }
            Some(Lookup::Since(time)) => {
                out.put_u8(3);
                out.put_varint(time);
            }
        }
        if let Some(Release {
            below,
            position,
            swept,
        }) = self.release
        {
            for offset in [below, position, swept] {
                out.put_varint(offset);
            }
        }
    }

    pub fn decode(input: &mut Decoder<'_>) -> Result<Self, Malformed> {
        let (from, next, flags) = (input.str()?.into(), input.varint()?, input.u8()?);
        let not_before = input.varint()?;
        Ok(Self {
            from,
            next,
            after_gap: flags & AFTER_GAP != 0,
            is_owed: flags & IS_OWED != 0,
            is_plain: flags & IS_PLAIN != 0,
            not_before,
            lookup: match input.u8()? {
                0 => None,
                1 => Some(Lookup::Wall(not_before)),
                2 => Some(Lookup::Last {
                    count: input.varint()?,
                    below: input.varint()?,
                }),
                3 => Some(Lookup::Since(input.varint()?)),
                _ => return Err(Malformed),
            },
            release: match flags & HAS_RELEASE {
                0 => None,
                _ => Some(Release {
                    below: input.varint()?,
                    position: input.varint()?,
                    swept: input.varint()?,
                }),
            },
            ..Self::default()
        })
    }
}

impl Core {
    pub(super) fn cursor(&mut self, key: FeedKey) -> &mut Cursor {
        self.feeds[key].cursor.as_mut().expect("the feed has one")
    }

    /// Libraries that route messages by filter learn the filter at SUBSCRIBE, and would discard what
    /// came before it.
    pub(super) fn hold_cursor(&mut self, key: FeedKey) {
        let cursor = self.cursor(key);
        (cursor.is_held, cursor.is_live) = (true, false);
        self.move_timer(Timer::Cursor(key), None, Some(self.now.clock + HOLD_MS));
    }

    pub(super) fn release_cursor(&mut self, key: FeedKey) {
        let cursor = self
            .feeds
            .get_mut(key)
            .and_then(|feed| feed.cursor.as_mut());
        if cursor.is_some_and(|cursor| std::mem::take(&mut cursor.is_held)) {
            self.wake_members(key);
        }
    }

    /// Makes a cursor owed its messages for as long as a member takes them at QoS 1 or 2, and either
    /// that member is durable or the subscription was a plain one.
    pub(super) fn review_cursor(&mut self, key: FeedKey) {
        let (floor, head) = (self.journal.history_start(), self.journal.next_offset());
        let feed = &mut self.feeds[key];
        let is_owed = (feed.members.iter()).any(|&(member, wishes)| {
            (self.sessions[member].is_durable || feed.is_plain())
                && wishes.options.qos > QoS::AtMostOnce
        });
        if feed
            .cursor
            .as_ref()
            .is_none_or(|cursor| cursor.is_owed == is_owed)
        {
            return;
        }
        for cursor in feed.cursors_mut() {
            cursor.is_owed = is_owed;
            // What retention passed while it was not owed is gone.
            if is_owed && cursor.position(head) < floor {
                (cursor.next, cursor.after_gap, cursor.fetch) = (floor, true, Fetch::default());
            }
        }
        feed.version += u64::from(is_owed);
        self.store_changed_feed(key);
        self.wake_members(key);
    }

    /// Below history's floor, checkpoints keep only what a group's readers could read at the time.
    /// New readers may be lent other messages from there, which a checkpoint is about to remove.
    pub(super) fn note_unkept(&mut self, key: FeedKey) {
        let (floor, head) = (self.journal.history_start(), self.journal.next_offset());
        let feed = &self.feeds[key];
        let is_behind =
            (feed.stored_cursor()).is_some_and(|it| it.is_owed && it.position(head) < floor);
        if is_behind
            && feed.is_shared()
            && self.unkept_below < floor
            && !self.durability.is_recovering
        {
            self.unkept_below = floor;
            (self.journal).put(rows::BROKER, rows::UNKEPT_BELOW, &floor.to_be_bytes());
        }
    }

    /// Why the log no longer has a message that a group has set out to deliver.
    pub(super) fn cause_of_absence(&self, offset: Offset, via: Via) -> DropCause {
        match via {
            Via::Replay { .. } if offset < self.unkept_below => DropCause::Retention,
            _ => DropCause::Damaged,
        }
    }

    /// Counts a gap if history is about to start at `floor`, past a cursor that is not owed.
    pub(super) fn count_passed_cursor(&mut self, key: FeedKey, floor: Offset) {
        let (feed, head) = (&self.feeds[key], self.journal.next_offset());
        let passed = self.journal.history_start()..floor;
        let is_passed = feed.cursor.as_ref().is_some_and(|cursor| {
            !cursor.is_owed
                && matches!(cursor.oldest(head), Oldest::At(at) | Oldest::From(at) if passed.contains(&at))
        });
        match feed.members.first() {
            _ if !is_passed => {}
            Some(&(session, _)) if !feed.is_shared() => {
                if !self.sessions[session].is_on_another_node() {
                    self.drop_for_session(session, DropCause::Retention);
                }
            }
            _ => self.count_drop(feed.name.clone(), DropCause::Retention),
        }
    }

    pub(super) fn route_to_cursor(&mut self, key: FeedKey, message: &Message<'_>) {
        let is_shared = self.feeds[key].is_shared();
        let was_live = self.cursor(key).is_live;
        if was_live && !is_shared && self.offer_at_cursor(key, message) {
            return self.touch_feed(key);
        }
        let is_wanted = self.candidates(key, 0, message).next().is_some();
        let cursor = self.cursor(key);
        if was_live {
            (cursor.next, cursor.is_live, cursor.oldest) = (message.offset, false, Oldest::None);
        }
        if is_wanted {
            cursor.last_match = message.offset;
            if cursor.oldest == Oldest::None {
                cursor.oldest = Oldest::At(message.offset);
            }
        }
        if was_live {
            self.touch_feed(key);
        }
        if was_live || is_shared {
            self.wake_members(key);
        }
    }

    /// Sends a message of a session's own replay, or passes over it. False if it has to wait.
    #[inline]
    fn offer_at_cursor(&mut self, key: FeedKey, message: &Message<'_>) -> bool {
        let feed = &self.feeds[key];
        let (Some(cursor), Some(&(member, wishes))) = (&feed.cursor, feed.members.first()) else {
            return false;
        };
        let session = &self.sessions[member];
        if cursor.not_before > 0 && self.timeline.wall_of(message) < cursor.not_before
            || !session.may_read(message.topic)
            || wishes.declines(message, session.number)
        {
            return true;
        }
        let terms = Terms::of(message, wishes);
        let has_room = |&connection: &_| self.has_room(connection, member, terms.qos);
        let Some(connection) = session.connection.filter(has_room) else {
            return false;
        };
        let via = Via::Replay {
            after_gap: cursor.after_gap,
        };
        let mut entry = InFlight::new(Source::Log(message.offset), terms, via, None);
        entry.feed = feed.number;
        if self.send(connection, member, message, entry) {
            self.cursor(key).after_gap = false;
        }
        true
    }

    /// Whether history no longer has the message's topic. That is a drop if it was plainly owed.
    #[inline]
    pub(super) fn is_excluded(&mut self, key: FeedKey, message: &Message<'_>) -> bool {
        let is_excluded = !self.router.history.includes(message.topic);
        if is_excluded && self.feeds[key].is_plain() {
            self.count_drop(self.feeds[key].name.clone(), DropCause::Forbidden);
        }
        is_excluded
    }

    /// Moves a session's own replay on, and returns the effort that it took.
    pub(super) fn drain_cursor(&mut self, key: FeedKey) -> usize {
        let cursor = self.cursor(key);
        if cursor.is_live || cursor.is_held || !cursor.is_placed() || cursor.fetch.is_pending() {
            return 0;
        }
        let mut page = cursor.fetch.page.take();
        let mut effort = 0;
        while effort < TURN_EFFORT
            && let Progress::Made(cost) = self.advance_cursor(key, &mut page)
        {
            effort += cost;
        }
        self.cursor(key).fetch.page = page;
        if effort > 0 {
            self.touch_feed(key);
        }
        effort
    }

    #[inline]
    fn advance_cursor(&mut self, key: FeedKey, page: &mut Option<Box<Page>>) -> Progress {
        let Some(Page { found, is_new, .. }) = page.as_deref_mut() else {
            let (filter, head) = (self.feeds[key].filter.clone(), self.journal.next_offset());
            let cursor = self.cursor(key);
            cursor.is_live = cursor.next >= head;
            if !cursor.is_live {
                let query = query_history(filter, cursor.next, cursor.is_owed, usize::MAX);
                *page = self.fetch(Requester::Cursor(key), query);
            }
            return page
                .as_ref()
                .map_or(Progress::Blocked, |_| Progress::Made(SEARCH_EFFORT));
        };
        if std::mem::take(is_new) && found.lost() {
            self.cursor(key).after_gap = true;
        }
        let Some(message) = found.peek() else {
            self.cursor(key).next = found.next();
            *page = None;
            return Progress::Made(1);
        };
        if message.offset < self.journal.history_start() && !self.cursor(key).is_owed {
            // Retention has overtaken the page, so this could not be sent again. The next read
            // reports the gap.
            *page = None;
            return Progress::Made(1);
        }
        let is_gone = self.has_expired(&message) || self.is_excluded(key, &message);
        if !is_gone && !self.offer_at_cursor(key, &message) {
            self.cursor(key).oldest = Oldest::At(message.offset);
            return Progress::Blocked;
        }
        self.cursor(key).next = message.offset + 1;
        found.advance();
        Progress::Made(1)
    }
}
