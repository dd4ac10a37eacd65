//! A consumer's place in history, which follows the log until it reaches the head and then goes live.

use std::sync::Arc;

use super::{ConsumerKey, Context, DropCause, Event, Lookup, Start, State, Via, rows};
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::log::{Message, Offset, Trimmed};
use crate::mqtt::QoS;

// These are the flags of a stored cursor.
const AFTER_GAP: u8 = 1;
const IS_OWED: u8 = 2;
const IS_PLAIN: u8 = 4;
const HAS_SWEEP: u8 = 8;
const IS_LIVE: u8 = 16;
const HAS_LAST_MATCH: u8 = 32;
const HAS_TRIMS: u8 = 64;
const HAS_HIDDEN: u8 = 128;

#[derive(Default)]
pub struct Cursor {
    /// The `<from>` that it was subscribed with.
    pub from: Box<str>,
    pub position: CursorPosition,
    /// Whether checkpoints keep what it has yet to read, so that it may be before the start of history.
    pub is_owed: bool,
    /// What had been trimmed ahead of it when it came to be owed. Some nodes may have removed that.
    pub hidden: Option<Arc<Trimmed>>,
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
    /// A count of trims. Those up to it have taken nothing that the cursor has yet to be told of.
    pub trims: u64,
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

    /// Notes a gap if a budget has been trimmed past a cursor that is not owed. Other budgets'
    /// messages may lie among those that are gone, so each follows a gap until it has passed them.
    #[inline]
    fn note_trims(&mut self, trimmed: &Trimmed, filter: &str) {
        if !self.is_live && trimmed.overtakes(filter, self.next, self.trims) {
            self.after_gap = true;
        } else {
            self.trims = trimmed.count();
        }
    }

    /// Skips what retention has removed.
    pub fn skip_trimmed(&mut self, trimmed: &Trimmed, filter: &str) {
        self.note_trims(trimmed, filter);
        if !self.is_live {
            self.after_gap |= self.next < trimmed.lost_below(filter);
            self.next = self.next.max(trimmed.start_of(filter));
        }
    }
}

impl Cursor {
    /// Whether it knows where it is, and what it was owed before has been let go.
    pub fn is_placed(&self) -> bool {
        self.lookup.is_none() && self.sweep.is_none()
    }

    /// What retention has taken from it.
    #[inline]
    pub fn lost<'a>(&'a self, trimmed: &'a Trimmed) -> Option<&'a Trimmed> {
        if self.is_owed {
            self.hidden.as_deref()
        } else {
            Some(trimmed)
        }
    }

    #[inline]
    pub fn has_lost(&self, message: &Message<'_>, trimmed: &Trimmed) -> bool {
        (self.lost(trimmed)).is_some_and(|it| it.hides(message.offset, message.topic))
    }

    /// Has a position of this cursor tell of what retention has taken just ahead of it.
    #[inline]
    pub fn note_trims(&self, position: &mut CursorPosition, trimmed: &Trimmed, filter: &str) {
        if !self.is_owed {
            position.note_trims(trimmed, filter);
        } else if let Some(hidden) = &self.hidden {
            position.after_gap |= hidden.overtakes(filter, position.next, position.trims);
        }
    }

    /// All that is hidden from it, or `None` if that is whatever has been trimmed.
    pub fn hidden_if_owed(&self) -> Option<Arc<Trimmed>> {
        self.is_owed
            .then(|| self.hidden.clone().unwrap_or_default())
    }

    pub(super) fn go_live_at(&mut self, head: Offset) {
        self.position.is_live |= self.is_placed() && self.position.next >= head;
    }

    /// Takes the position that was asked for, or else the earliest that the cursor can read.
    pub(super) fn start_at(&mut self, start: Start) {
        self.position.next = self.position.next.max(start.offset);
        self.position.after_gap |= start.after_gap;
        // Earlier trims have left it holes only if it asked for what they removed.
        if start.after_gap {
            self.position.trims = 0;
        } else if let Some(hidden) = &mut self.hidden {
            Arc::make_mut(hidden).mark_known();
        }
        self.lookup = None;
        if let Some(sweep) = &mut self.sweep {
            sweep.position = start.offset;
        }
    }

    /// Unless `stays_live`, a restart has the cursor read the log from here, and so notice damage.
    pub(super) fn encode(&self, head: Offset, stays_live: bool, out: &mut Vec<u8>) {
        let flag = |is_set: bool, flag: u8| if is_set { flag } else { 0 };
        let is_ahead = |it: &&Trimmed| !self.is_placed() || self.position.offset(head) < it.end();
        let hidden = self.hidden.as_deref().filter(is_ahead);
        out.put_str(&self.from);
        out.put_varint(self.position.offset(head));
        out.put_u8(
            flag(self.position.after_gap, AFTER_GAP)
                | flag(self.is_owed, IS_OWED)
                | flag(self.is_plain, IS_PLAIN)
                | flag(self.sweep.is_some(), HAS_SWEEP)
                | flag(self.position.is_live && stays_live, IS_LIVE)
                | flag(self.position.trims > 0, HAS_TRIMS)
                | flag(hidden.is_some(), HAS_HIDDEN)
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
        out.put_varints(Some(self.position.trims).filter(|&it| it > 0));
        hidden.inspect(|it| it.encode(out));
    }

    pub(super) fn decode(input: &mut Decoder<'_>) -> Result<Self, Malformed> {
        let (from, next, flags) = (input.str()?.into(), input.varint()?, input.u8()?);
        let (not_before, has) = (input.varint()?, |flag| flags & flag != 0);
        let mut cursor = Self {
            from,
            hidden: None,
            position: CursorPosition {
                next,
                is_live: has(IS_LIVE),
                after_gap: has(AFTER_GAP),
                trims: 0,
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
        };
        if has(HAS_TRIMS) {
            cursor.position.trims = input.varint()?;
        }
        if has(HAS_HIDDEN) {
            cursor.hidden = Some(Arc::new(Trimmed::decode(input)?));
        }
        Ok(cursor)
    }
}

impl State {
    /// Makes a cursor owed its messages for as long as a member takes them at QoS 1 or 2, and either
    /// that member is durable or the subscription was a plain one. A standing group's always is.
    pub(super) fn review_cursor(&mut self, cx: &mut Context<'_>, key: ConsumerKey) {
        let consumer = &mut self.consumers[key];
        let is_owed = consumer.members.iter().any(|&(member, options)| {
            (self.sessions[member].is_durable || consumer.is_plain())
                && options.qos() > QoS::AtMostOnce
        });
        let is_owed = consumer.standing.is_some() || is_owed && !self.rules.is_format_1;
        let Some(cursor) = consumer.cursor.as_mut().filter(|it| it.is_owed != is_owed) else {
            return;
        };
        (cursor.is_owed, cursor.hidden) = (is_owed, None);
        if is_owed {
            // What retention passed while the cursor was not owed is gone.
            let (trimmed, filter) = (cx.journal.trimmed(), &consumer.filter);
            cursor.position.skip_trimmed(trimmed, filter);
            cursor.hidden = (!cursor.position.is_live)
                .then(|| Arc::new(trimmed.hidden_from(filter, Offset::MAX, None)));
            consumer.version += 1;
            cx.emit(self, Event::CursorBecameOwed(key));
        }
        self.store_consumer_now(cx, key);
        cx.emit(self, Event::ConsumerChanged(key));
    }

    /// Of what has been trimmed, checkpoints pin only what a group's readers could read at the time.
    /// New readers may be assigned other messages from there, which a checkpoint is about to remove.
    pub(super) fn readers_changed(
        &mut self,
        cx: &mut Context<'_>,
        key: ConsumerKey,
        is_by_rights: bool,
    ) {
        let (start, head) = (cx.journal.trimmed().end(), cx.journal.next_offset());
        let consumer = &self.consumers[key];
        let is_behind = (consumer.cursor.as_ref())
            .is_some_and(|it| it.is_owed && it.position.offset(head) < start);
        let pins_by_rights = consumer.is_shared() && consumer.standing.is_none();
        if is_behind && pins_by_rights && self.unpinned_below < start && !self.is_recovering {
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
        let is_wanted = self.wants(key, message);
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
