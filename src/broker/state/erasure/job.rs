//! What one `history/erase` names, and how far it has come.

use std::fmt;
use std::ops::{Bound, Range};
use std::sync::Arc;

use crate::api::{AsOf, EraseOp, ErasedCounts, Reply};
use crate::auth::is_reserved;
use crate::broker::state::history::reaches_store;
use crate::broker::state::{OwnedMessage, Stamp, State, Timeline, View};
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::log::{Erasure, Offset};
use crate::mqtt::position::{Position, format_time};
use crate::mqtt::topic;

/// How many retained messages one step looks at, since it runs under the lock.
const RETAINED_PER_STEP: usize = 1024;

/// A position, fixed at the time of the request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edge {
    Offset(Offset),
    /// It is a Unix time.
    Wall(u64),
    /// It is one moment on both clocks, since a retained message knows only the wall's.
    Age {
        time: u64,
        wall: u64,
    },
    /// The first step turns this count into an offset.
    Last(u64),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ErasureJob {
    pub filter: Arc<str>,
    pub from: Edge,
    pub to: Edge,
    pub user: Arc<str>,
    /// It names no message from this offset on, and no retained one above this serial.
    pub head: Offset,
    serial: u64,
    /// The messages from this offset on came after its dry run. Of them it names only the dead
    /// letters of earlier ones.
    pub counted_below: Offset,
    /// What a dry run tells its caller. A job that is stored has none.
    as_of: Option<AsOf>,
    /// How many steps it has taken.
    pub steps: u64,
    /// The messages below this offset are done.
    pub next: Offset,
    /// The retained messages are done up to this topic, or with `None`, all of them.
    after: Option<Arc<str>>,
    /// How many of each it has erased.
    pub messages: u64,
    pub retained: u64,
}

/// What a node has found in its files. Once the messages are done, a step only names its job.
#[derive(Clone, Debug, Default)]
pub struct ErasureStep {
    pub job: u64,
    /// How many steps the job had taken.
    pub steps: u64,
    /// Where `from` and `to` lie, if they are counts.
    pub edges: [Offset; 2],
    pub next: Offset,
    pub messages: u64,
    /// The messages that carry the present values of keys, in order.
    pub spared: Vec<Offset>,
}

impl ErasureStep {
    pub fn put_spared(&self, out: &mut Vec<u8>) {
        let mut last = 0;
        out.put_list(&self.spared, |out, &offset| {
            out.put_varint(offset - std::mem::replace(&mut last, offset))
        });
    }

    pub fn decode_spared(input: &mut Decoder<'_>) -> Result<Vec<Offset>, Malformed> {
        let mut last: Offset = 0;
        input.list(|input| {
            last = last.checked_add(input.varint()?).ok_or(Malformed)?;
            Ok(last)
        })
    }
}

impl Edge {
    fn new(view: &View<'_>, position: Position, now: AsOf) -> Self {
        match position {
            Position::Earliest => Self::Offset(0),
            Position::Latest | Position::Last(0) => Self::Offset(Offset::MAX),
            Position::Offset(offset) => Self::Offset(offset),
            Position::Time(wall) => Self::Wall(wall),
            Position::Ago(ms) => Self::Age {
                time: view.timeline.ago_as_of(now.time, ms, now.downtimes),
                wall: now.wall.saturating_sub(ms),
            },
            Position::Last(count) => Self::Last(count),
        }
    }

    fn offset(self) -> Option<Offset> {
        match self {
            Self::Offset(offset) => Some(offset),
            _ => None,
        }
    }

    /// The log's time of it, among messages that show their time with this lead.
    fn time(self, lead: i64) -> Option<u64> {
        match self {
            Self::Wall(wall) => Some(wall.saturating_add_signed(lead.saturating_neg())),
            Self::Age { time, .. } => Some(time),
            Self::Offset(_) | Self::Last(_) => None,
        }
    }

    /// One that was stored without a stamp counts as older than all others.
    fn is_reached_by(self, retained: &OwnedMessage) -> bool {
        let stamp = retained.stamp();
        match self {
            Self::Offset(offset) => stamp.map_or(0, Stamp::last_offset) >= offset,
            Self::Wall(wall) | Self::Age { wall, .. } => stamp.map_or(0, |it| it.wall) >= wall,
            Self::Last(_) => unreachable!("the first step has found its offset"),
        }
    }

    fn encode(self) -> [u64; 3] {
        match self {
            Self::Offset(offset) => [0, offset, 0],
            Self::Wall(wall) => [1, wall, 0],
            Self::Age { time, wall } => [2, wall, time],
            Self::Last(count) => [3, count, 0],
        }
    }

    fn decode(input: &mut Decoder<'_>) -> Result<Self, Malformed> {
        Ok(match [input.varint()?, input.varint()?, input.varint()?] {
            [0, offset, _] => Self::Offset(offset),
            [1, wall, _] => Self::Wall(wall),
            [2, wall, time] => Self::Age { time, wall },
            [3, count, _] => Self::Last(count),
            _ => return Err(Malformed),
        })
    }
}

impl fmt::Display for Edge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Offset(0) => f.write_str("earliest"),
            Self::Offset(Offset::MAX) => f.write_str("latest"),
            Self::Offset(offset) => write!(f, "{offset}"),
            Self::Wall(wall) | Self::Age { wall, .. } => write!(f, "{}", format_time(wall)),
            Self::Last(count) => write!(f, "last-{count}"),
        }
    }
}

impl ErasureJob {
    pub(super) fn new(view: &View<'_>, op: &EraseOp, user: &str) -> Self {
        let now = op.as_of.unwrap_or_else(|| AsOf {
            head: view.head(),
            serial: view.retained.serial,
            time: view.history().ago(0),
            wall: view.now.wall,
            downtimes: view.timeline.count_downtimes(),
        });
        let from = match op.from {
            // The first offset takes in the retained messages from before it too.
            Position::Offset(1) => Edge::Offset(0),
            from => Edge::new(view, from, now),
        };
        let to = Edge::new(view, op.to, now);
        // Only a dead letter can be named from beyond `to`. A count is taken back from the real head.
        let can_end_early = view.first_dead_letter.is_none() && !matches!(from, Edge::Last(_));
        let end = to.offset().filter(|_| can_end_early);
        Self {
            filter: op.filter.clone(),
            from,
            to,
            user: user.into(),
            head: view.head().min(end.unwrap_or(Offset::MAX)),
            serial: view.retained.serial.min(now.serial),
            counted_below: op.as_of.map_or(Offset::MAX, |it| it.head),
            as_of: op.is_dry_run.then_some(now),
            steps: 0,
            next: 0,
            after: Some("".into()),
            messages: 0,
            retained: 0,
        }
    }

    pub fn has_messages_left(&self) -> bool {
        self.next < self.head
    }

    pub fn is_done(&self) -> bool {
        self.after.is_none()
    }

    /// Whether it is about keys, services or rooms, whose present values stay.
    pub fn is_for_store(&self) -> bool {
        reaches_store(&self.filter)
    }

    pub fn reply(&self) -> Reply {
        Reply::success(&ErasedCounts {
            messages: self.messages,
            retained: self.retained,
            as_of: self.as_of,
        })
    }

    /// Puts offsets in place of the edges that are counts.
    fn place(&mut self, offsets: [Offset; 2]) {
        for (edge, offset) in [&mut self.from, &mut self.to].into_iter().zip(offsets) {
            if let Edge::Last(_) = edge {
                *edge = Edge::Offset(offset);
            }
        }
    }

    /// The offsets that are left to do. They may go past `to`, for the dead letters of earlier messages.
    pub fn offsets(&self) -> Range<Offset> {
        let start = self.next.max(self.from.offset().unwrap_or(0));
        start.min(self.head)..self.head
    }

    /// What the log is to erase of the messages that are left, up to `end` and but for `spared`.
    pub fn erasure(&self, timeline: &Timeline, end: Offset, spared: &[Offset]) -> Erasure {
        let left = self.offsets();
        let starts = std::iter::once(0).chain(spared.iter().map(|it| it.saturating_add(1)));
        let ends = spared.iter().copied().chain([end]);
        let offsets =
            (starts.zip(ends)).map(|(start, end)| start.max(left.start)..end.min(left.end));
        let times = (0..timeline.periods()).map(|index| {
            let (period, lead) = timeline.period(index);
            let (start, end) = (self.from.time(lead), self.to.time(lead));
            (period.start, start.unwrap_or(0)..end.unwrap_or(u64::MAX))
        });
        let mut times = Vec::from_iter(times);
        times.dedup_by(|later, earlier| later.1 == earlier.1);
        let to = (self.to.offset().unwrap_or(Offset::MAX)).min(self.counted_below);
        Erasure {
            filter: self.filter.clone(),
            offsets: offsets.filter(|it| !it.is_empty()).collect(),
            asked: self.from.offset().unwrap_or(0)..to,
            times,
            // A subscriber who missed a key's deletion would keep its value.
            spares_empty: self.is_for_store(),
        }
    }

    /// Takes a step, and returns what that erases from the log and from the retained messages.
    pub fn advance(&mut self, state: &State, step: &ErasureStep) -> (Erasure, Vec<OwnedMessage>) {
        self.place(step.edges);
        let erasure = self.erasure(&state.timeline, step.next, &step.spared);
        self.steps += 1;
        self.next = self.next.max(step.next);
        self.messages = self.messages.saturating_add(step.messages);
        let retained = match self.has_messages_left() {
            true => Vec::new(),
            false => self.next_retained(state),
        };
        self.retained += retained.len() as u64;
        (erasure, retained)
    }

    fn next_retained(&mut self, state: &State) -> Vec<OwnedMessage> {
        let (after, prefix) = (self.after.take(), topic::literal_prefix(&self.filter));
        let start = match after.as_deref() {
            Some("") | None => Bound::Included(prefix.as_bytes()),
            Some(after) => Bound::Excluded(after.as_bytes()),
        };
        let candidates = state.retained.from(start);
        let candidates = candidates.take_while(|it| it.topic().starts_with(prefix.as_bytes()));
        let seen = Vec::from_iter(candidates.take(RETAINED_PER_STEP));
        self.after = (seen.get(RETAINED_PER_STEP - 1)).map(|last| last.get().topic.into());
        let is_named = |message: &&OwnedMessage| {
            let name = message.get().topic;
            message.serial() <= self.serial
                && topic::matches(&self.filter, name)
                && !is_reserved(name)
                && self.from.is_reached_by(message)
                && !self.to.is_reached_by(message)
        };
        seen.into_iter().filter(is_named).cloned().collect()
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut row = Vec::new();
        for text in [
            &self.filter,
            &self.user,
            self.after.as_deref().unwrap_or_default(),
        ] {
            row.put_str(text);
        }
        row.put_varints([self.from, self.to].into_iter().flat_map(Edge::encode));
        row.put_varints([self.head, self.serial, self.steps, self.next]);
        row.put_varints([self.messages, self.retained, self.counted_below]);
        row
    }

    pub(super) fn decode(row: &[u8]) -> Result<Self, Malformed> {
        let input = &mut Decoder::new(row);
        Ok(Self {
            filter: input.str()?.into(),
            user: input.str()?.into(),
            after: Some(input.str()?.into()),
            from: Edge::decode(input)?,
            to: Edge::decode(input)?,
            head: input.varint()?,
            serial: input.varint()?,
            steps: input.varint()?,
            next: input.varint()?,
            messages: input.varint()?,
            retained: input.varint()?,
            counted_below: input.varint()?,
            as_of: None,
        })
    }
}
