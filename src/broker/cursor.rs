//! Replay: a place in history, which follows the log until it reaches the head and then goes live.
//!
//! Both ways of moving happen under the core's lock, so the seam has no gap and no repeat.

use super::Core;
use super::feed::{Feed, Offer};
use super::fetch::{Fetch, Page, Question, Requester, query_history};
use super::filter::invalid;
use super::keys::FeedKey;
use super::outbox::{Progress, SEARCH_EFFORT, TURN_EFFORT};
use super::publish::Refusal;
use super::timers::Timer;
use super::window::Via;
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::log::{Message, Offset, Ticket};
use crate::mqtt::position::{BadPosition, Position};

/// How long a subscription that `session/seek` has made waits for a SUBSCRIBE to follow.
const HOLD_MS: u64 = 1000;

pub struct Cursor {
    /// The `<from>` that it was subscribed with.
    pub from: Box<str>,
    /// The first offset not yet looked at. Means nothing while it is live.
    next: Offset,
    /// It is at the head of the log, and messages are routed to it as they are published.
    pub is_live: bool,
    /// It waits for its client's SUBSCRIBE.
    is_held: bool,
    /// Messages may have been removed since the last delivery.
    pub after_gap: bool,
    /// Unix milliseconds. Earlier messages are passed over, since the time may be yet to come.
    pub not_before: u64,
    /// What the disk must be asked before `next` is known.
    lookup: Option<Lookup>,
    pub fetch: Fetch,
}

#[derive(Clone, Copy)]
enum Lookup {
    Time,
    Last { count: u64, below: Offset },
}

impl Cursor {
    pub fn position(&self, next_offset: Offset) -> Offset {
        if self.is_live { next_offset } else { self.next }
    }

    pub fn is_placed(&self) -> bool {
        self.lookup.is_none()
    }

    pub fn move_to(&mut self, next: Offset, after_gap: bool) {
        (self.next, self.after_gap) = (next, after_gap);
        (self.is_live, self.lookup, self.fetch) = (false, None, Fetch::default());
    }

    /// A copy that stays where this one is now.
    pub fn copy_at(&self, next_offset: Offset) -> Self {
        Self {
            from: self.from.clone(),
            next: self.position(next_offset),
            is_live: false,
            is_held: false,
            fetch: Fetch::default(),
            ..*self
        }
    }

    pub fn encode(&self, next_offset: Offset, out: &mut Vec<u8>) {
        out.put_str(&self.from);
        out.put_varint(self.position(next_offset));
        out.put_u8(self.after_gap.into());
        out.put_varint(self.not_before);
        match self.lookup {
            None => out.put_u8(0),
            Some(Lookup::Time) => out.put_u8(1),
            Some(Lookup::Last { count, below }) => {
                out.put_u8(2);
                out.put_varint(count);
                out.put_varint(below);
            }
        }
    }

    pub fn decode(input: &mut Decoder<'_>) -> Result<Self, Malformed> {
        Ok(Self {
            from: input.str()?.into(),
            next: input.varint()?,
            is_live: false,
            is_held: false,
            after_gap: input.u8()? != 0,
            not_before: input.varint()?,
            lookup: match input.u8()? {
                0 => None,
                1 => Some(Lookup::Time),
                2 => Some(Lookup::Last {
                    count: input.varint()?,
                    below: input.varint()?,
                }),
                _ => return Err(Malformed),
            },
            fetch: Fetch::default(),
        })
    }
}

impl Core {
    pub(super) fn new_cursor(&self, filter: &str, from: &str) -> Result<Cursor, Refusal> {
        let position = from
            .parse()
            .map_err(|BadPosition| invalid(BadPosition::TEXT))?;
        if !self.router.history.may_match(filter) {
            return Err(invalid("the filter matches no topic that history keeps"));
        }
        let (floor, head) = (self.journal.history_floor(), self.journal.next_offset());
        let (next, not_before, lookup) = match position {
            Position::Earliest => (floor, 0, None),
            Position::Latest | Position::Last(0) => (head, 0, None),
            Position::Offset(offset) if offset > head => {
                return Err(invalid("the offset is beyond the next one"));
            }
            Position::Offset(offset) => (offset.max(1), 0, None),
            Position::Time(unix_ms) => (floor, unix_ms, Some(Lookup::Time)),
            Position::Ago(ms) => (
                floor,
                self.journal.time().saturating_sub(ms),
                Some(Lookup::Time),
            ),
            Position::Last(count) => (floor, 0, Some(Lookup::Last { count, below: head })),
        };
        Ok(Cursor {
            from: from.into(),
            next,
            is_live: next == head && lookup.is_none(),
            is_held: false,
            after_gap: false,
            not_before,
            lookup,
            fetch: Fetch::default(),
        })
    }

    fn cursor(&mut self, key: FeedKey) -> &mut Cursor {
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

    /// The disk has answered the cursor's lookup.
    pub(super) fn place_cursor(&mut self, key: FeedKey, offset: Offset) {
        let floor = self.journal.history_floor();
        let cursor = self.cursor(key);
        cursor.move_to(offset.max(floor), false);
        self.touch_feed(key);
    }

    pub(super) fn route_to_cursor(&mut self, key: FeedKey, message: &Message<'_>, is_behind: bool) {
        if !message.in_history {
            return;
        }
        let is_assigned = self.is_assigned(key);
        if is_assigned {
            self.serve_later(key);
        }
        if !self.cursor(key).is_live {
            return;
        }
        if is_behind || is_assigned || self.offer_at_cursor(key, message) == Offer::Later {
            let cursor = self.cursor(key);
            (cursor.next, cursor.is_live) = (message.offset, false);
            self.wake_members(key);
        }
        self.touch_feed(key);
    }

    #[inline]
    fn offer_at_cursor(&mut self, key: FeedKey, message: &Message<'_>) -> Offer {
        let Cursor {
            after_gap,
            not_before,
            ..
        } = *self.cursor(key);
        if message.time < not_before {
            return Offer::Skipped;
        }
        let offer = self.offer(key, message, Via::Replay { after_gap });
        if after_gap && offer == Offer::Taken {
            self.cursor(key).after_gap = false;
        }
        offer
    }

    /// Asks the disk where the cursor starts, if need be. True while the cursor waits for the disk.
    pub(super) fn look_up_cursor(&mut self, key: FeedKey) -> bool {
        let Feed {
            cursor,
            filter,
            members,
            ..
        } = &self.feeds[key];
        let Some(cursor) = cursor else { return false };
        let (question, after) = match cursor.lookup {
            _ if cursor.fetch.is_pending() => return true,
            None => return false,
            Some(Lookup::Time) => {
                let unix_ms = cursor.not_before;
                (Question::OffsetAt { unix_ms }, Ticket::default())
            }
            Some(Lookup::Last { count, below }) => {
                let filter = filter.clone();
                let readers = (members.iter())
                    .filter_map(|&(member, _)| self.sessions[member].rights.clone())
                    .collect();
                (
                    Question::OffsetOfLast {
                        filter,
                        count,
                        below,
                        readers,
                        clock: self.now.clock,
                    },
                    self.journal.ticket(),
                )
            }
        };
        self.ask_disk(Requester::Cursor(key), question, after);
        true
    }

    /// Returns the effort that it took.
    pub(super) fn drain_cursor(&mut self, key: FeedKey) -> usize {
        let is_behind = (self.feeds[key].cursor.as_ref())
            .is_some_and(|cursor| !cursor.is_live && !cursor.is_held);
        if !is_behind || self.look_up_cursor(key) {
            return 0;
        }
        let mut page = self.cursor(key).fetch.page.take();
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
                let query = query_history(filter, cursor.next, usize::MAX);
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
        if message.offset < self.journal.history_floor() {
            // Retention has overtaken the page, so this could not be sent again. The next read
            // reports the gap.
            *page = None;
            return Progress::Made(1);
        }
        if !self.has_expired(&message) && self.offer_at_cursor(key, &message) == Offer::Later {
            return Progress::Blocked;
        }
        self.cursor(key).next = message.offset + 1;
        found.advance();
        Progress::Made(1)
    }
}
