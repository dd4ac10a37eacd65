//! A consumer's place in history, which follows the log until it reaches the head and then goes live.

use super::{ConsumerKey, Context, DropCause, Event, Lookup, Start, State, Via, rows};
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::log::{Message, Offset};
use crate::mqtt::QoS;

// These are the flags of a stored cursor.
const AFTER_GAP: u8 = 1;
const IS_OWED: u8 = 2;
const IS_PLAIN: u8 = 4;
const HAS_SWEEP: u8 = 8;
const IS_LIVE: u8 = 16;
const HAS_LAST_MATCH: u8 = 32;

#[derive(Default)]
pub struct Cursor {
    /// The `<from>` that it was subscribed with.
    pub from: Box<str>,
    pub position: CursorPosition,
    /// Whether checkpoints keep what it has yet to read, so that it may be before the start of history.
    pub is_owed: bool,
    /// Whether its subscription was a plain one, and so also gets topics outside history.
    pub is_plain: bool,
    /// Messages that show an earlier time than this, in Unix milliseconds, are passed over.
    pub not_before: u64,
    /// What the disk must be asked before the position is known.
    pub lookup: Option<Lookup>,
    pub sweep: Option<Sweep>,
    /// The last message that was published for it.
    pub last_match: Offset,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct CursorPosition {
    /// The first offset not yet looked at. It lags while the cursor is live.
    pub next: Offset,
    /// Whether the cursor is at the head of the log, and moves with it.
    pub is_live: bool,
    /// Whether messages may have been removed since the last delivery.
    pub after_gap: bool,
}

/// Says how far a cursor has been read. It is live if it was at the head where it was read.
#[derive(Clone, Copy)]
pub struct CursorMove {
    pub consumer: u64,
    /// A move that was made from an earlier `Consumer::version` is ignored.
    pub version: u64,
    pub to: CursorPosition,
}

/// A seek that has yet to let go of what its subscription was owed before.
#[derive(Clone, Copy)]
pub struct Sweep {
    /// The head of the log at the seek. Later messages came by the new position.
    pub below: Offset,
    /// The new position, once it has been looked up.
    pub position: Offset,
    /// The backlog has been gone through up to this offset.
    pub swept: Offset,
}

impl CursorPosition {
    #[inline]
    pub fn offset(self, head: Offset) -> Offset {
        if self.is_live { head } else { self.next }
    }

    /// The same position, with `next` up to date, and live exactly if that is the head.
    pub fn at(self, head: Offset) -> Self {
        let next = self.offset(head);
        Self {
            next,
            is_live: next >= head,
            ..self
        }
    }

    /// Skips what retention has removed. Returns whether there was any.
    pub fn skip_to(&mut self, history_start: Offset) -> bool {
        let is_passed = !self.is_live && self.next < history_start;
        if is_passed {
            (self.next, self.after_gap) = (history_start, true);
        }
        is_passed
    }
}

impl Cursor {
    /// Whether it knows where it is, and what it was owed before has been let go.
    pub fn is_placed(&self) -> bool {
        self.lookup.is_none() && self.sweep.is_none()
    }

    pub(super) fn go_live_at(&mut self, head: Offset) {
        self.position.is_live |= self.is_placed() && self.position.next >= head;
    }

    /// Takes the position that was asked for, or else the earliest that the cursor can read.
    pub(super) fn start_at(&mut self, start: Start) {
        self.position.next = self.position.next.max(start.offset);
        self.position.after_gap |= start.after_gap;
        self.lookup = None;
        if let Some(sweep) = &mut self.sweep {
            sweep.position = start.offset;
        }
    }

    /// Unless `stays_live`, a restart has the cursor read the log from here, and so notice damage.
    pub(super) fn encode(&self, head: Offset, stays_live: bool, out: &mut Vec<u8>) {
        let flag = |is_set: bool, flag: u8| if is_set { flag } else { 0 };
        out.put_str(&self.from);
        out.put_varint(self.position.offset(head));
        out.put_u8(
            flag(self.position.after_gap, AFTER_GAP)
                | flag(self.is_owed, IS_OWED)
                | flag(self.is_plain, IS_PLAIN)
                | flag(self.sweep.is_some(), HAS_SWEEP)
                | flag(self.position.is_live && stays_live, IS_LIVE)
                | HAS_LAST_MATCH,
        );
        out.put_varint(self.not_before);
        match self.lookup {
            None => out.put_u8(0),
            Some(Lookup::Wall(_)) => out.put_u8(1),
            Some(Lookup::Last { count, below }) => out.put_varints([2, count, below]),
            Some(Lookup::Since(time)) => out.put_varints([3, time]),
        }
        if let Some(sweep) = self.sweep {
            out.put_varints([sweep.below, sweep.position, sweep.swept]);
        }
        out.put_varint(self.last_match);
    }

    pub(super) fn decode(input: &mut Decoder<'_>) -> Result<Self, Malformed> {
        let (from, next, flags) = (input.str()?.into(), input.varint()?, input.u8()?);
        let (not_before, has) = (input.varint()?, |flag| flags & flag != 0);
        Ok(Self {
            from,
            position: CursorPosition {
                next,
                is_live: has(IS_LIVE),
                after_gap: has(AFTER_GAP),
            },
            is_owed: has(IS_OWED),
            is_plain: has(IS_PLAIN),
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
            sweep: match has(HAS_SWEEP) {
                false => None,
                true => Some(Sweep {
                    below: input.varint()?,
                    position: input.varint()?,
                    swept: input.varint()?,
                }),
            },
            last_match: if has(HAS_LAST_MATCH) {
                input.varint()?
            } else {
                0
            },
        })
    }
}

impl State {
    /// Makes a cursor owed its messages for as long as a member takes them at QoS 1 or 2, and either
    /// that member is durable or the subscription was a plain one.
    pub(super) fn review_cursor(&mut self, cx: &mut Context<'_>, key: ConsumerKey) {
        let consumer = &mut self.consumers[key];
        let is_owed = consumer.members.iter().any(|&(member, options)| {
            (self.sessions[member].is_durable || consumer.is_plain())
                && options.qos() > QoS::AtMostOnce
        });
        let is_owed = is_owed && !self.rules.is_format_1;
        let Some(cursor) = consumer.cursor.as_mut().filter(|it| it.is_owed != is_owed) else {
            return;
        };
        cursor.is_owed = is_owed;
        if is_owed {
            // What retention passed while the cursor was not owed is gone.
            cursor.position.skip_to(cx.journal.history_start());
            consumer.version += 1;
            cx.emit(self, Event::CursorBecameOwed(key));
        }
        self.store_consumer_now(cx, key);
        cx.emit(self, Event::ConsumerChanged(key));
    }

    /// Before the start of history, checkpoints pin only what a group's readers could read at the time.
    /// New readers may be assigned other messages from there, which a checkpoint is about to remove.
    pub(super) fn readers_changed(
        &mut self,
        cx: &mut Context<'_>,
        key: ConsumerKey,
        is_by_rights: bool,
    ) {
        let (start, head) = (cx.journal.history_start(), cx.journal.next_offset());
        let consumer = &self.consumers[key];
        let is_behind = (consumer.cursor.as_ref())
            .is_some_and(|it| it.is_owed && it.position.offset(head) < start);
        if is_behind && consumer.is_shared() && self.unpinned_below < start && !self.is_recovering {
            self.unpinned_below = start;
            (cx.journal).put(rows::BROKER, rows::UNPINNED_BELOW, &start.to_be_bytes());
        }
        cx.emit(
            self,
            Event::ReadersChanged {
                consumer: key,
                is_by_rights,
            },
        );
    }

    /// Why the log no longer has a message that was about to be delivered.
    pub fn cause_of_absence(&self, offset: Offset, via: Via) -> DropCause {
        match via {
            Via::Replay { .. } if offset < self.unpinned_below => DropCause::Retention,
            _ => DropCause::Damaged,
        }
    }

    /// Has a live cursor stop at a message that it must read.
    pub(super) fn match_cursor(
        &mut self,
        cx: &mut Context<'_>,
        key: ConsumerKey,
        message: &Message<'_>,
    ) {
        let is_wanted = self.candidates(key, 0, message).next().is_some();
        let consumer = &mut self.consumers[key];
        // A group also reads what no member may have, in order to count it.
        if !is_wanted && !consumer.is_shared() {
            return;
        }
        consumer.has_new_match = true;
        let cursor = consumer.cursor_mut();
        cursor.last_match = message.offset;
        let was_live = std::mem::take(&mut cursor.position.is_live);
        if was_live {
            cursor.position.next = message.offset;
        }
        cx.emit(
            self,
            Event::CursorMatched {
                consumer: key,
                message,
                was_live,
                is_wanted,
            },
        );
    }
}
