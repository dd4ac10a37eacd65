//! What retention has taken out of history, whether or not its bytes have left the disk.
//!
//! It is the one source of what a reader may see and of every gap, and is the same on every node.

use std::sync::Arc;

use super::{Budgets, TopicSet};
use crate::log::Offset;
use crate::log::codec::{Decoder, Encode, Malformed};

/// The time of a trim that was made in format 1.
pub const UNKNOWN_TIME: u64 = u64::MAX;

/// The cuts of rules that have changed stay until history starts past them, and this many at most.
const MAX_CUTS: usize = 1024;

/// A new start offset for some topics.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Trim {
    pub start_offset: Offset,
    /// None of their messages below the start offset is later than this time.
    pub time: u64,
}

/// What the budgets ask for at one time.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Trims {
    /// The trims, by the ids of their budgets.
    pub by_budget: Vec<(u64, Trim)>,
    /// No budget then has a message below this offset.
    pub start_offset: Offset,
}

/// How far some topics have been trimmed.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Cut {
    topics: Arc<TopicSet>,
    trim: Trim,
    /// The count of trims when it last moved.
    serial: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Trimmed {
    start: Offset,
    count: u64,
    /// The cuts, with the highest first.
    cuts: Vec<Cut>,
}

impl Trimmed {
    /// No history is below this offset. That is no gap in itself: some topics never had any there.
    #[inline]
    pub fn start(&self) -> Offset {
        self.start.max(1)
    }

    /// Below this offset, history has nothing left that it would give up for want of room.
    pub fn yielded(&self) -> Offset {
        let cut = (self.cuts.iter()).find(|it| it.topics.is_all_but_dead_letters());
        cut.map_or(0, |it| it.trim.start_offset).max(self.start())
    }

    /// No message from this offset on has been trimmed.
    #[inline]
    pub fn end(&self) -> Offset {
        (self.cuts.first())
            .map_or(0, |it| it.trim.start_offset)
            .max(self.start())
    }

    /// How many trims there have been. A reader notes it to learn later what it has lost since.
    #[inline]
    pub fn count(&self) -> u64 {
        self.count
    }

    #[inline]
    fn cuts_above(&self, offset: Offset) -> impl Iterator<Item = &Cut> {
        (self.cuts.iter()).take_while(move |it| it.trim.start_offset > offset)
    }

    /// Whether a message has been trimmed.
    #[inline]
    pub fn hides(&self, offset: Offset, topic: &str) -> bool {
        offset < self.start || self.cuts_above(offset).any(|it| it.topics.contains(topic))
    }

    /// Whether all messages of a budget below `end` have been trimmed.
    pub(super) fn has_trimmed(&self, budget: u64, end: Offset) -> bool {
        let mut cuts = self.cuts_above(end.saturating_sub(1));
        end <= self.start || cuts.any(|it| it.topics.id == budget)
    }

    /// Below this offset, all that matches a filter has been trimmed, and there may have been some.
    pub fn lost_below(&self, filter: &str) -> Offset {
        let cut = self.cuts.iter().find(|it| it.topics.covers(filter));
        cut.map_or(1, |it| it.trim.start_offset)
    }

    /// Where to start reading for a filter.
    pub fn start_of(&self, filter: &str) -> Offset {
        self.lost_below(filter).max(self.start)
    }

    /// From where history has every message that matches a filter.
    pub fn reach(&self, filter: &str) -> Trim {
        let cuts = self.cuts.iter().filter(|it| it.topics.overlaps(filter));
        let (start_offset, time) = (1, 0);
        cuts.fold(Trim { start_offset, time }, |all, it| all.max(it.trim))
    }

    /// Whether a reader at `offset` may have lost messages since the count of trims was `known`.
    pub fn overtakes(&self, filter: &str, offset: Offset, known: u64) -> bool {
        (self.cuts_above(offset)).any(|it| it.serial > known && it.topics.overlaps(filter))
    }

    /// What is hidden from a reader of `filter` who is owed all from `owed_from` on, but for what was
    /// hidden from it `before`.
    pub fn hidden_from(&self, filter: &str, owed_from: Offset, before: Option<&Self>) -> Self {
        let mut hidden = Self {
            start: self.start.min(owed_from),
            ..Self::default()
        };
        for mut cut in self
            .cuts
            .iter()
            .filter(|it| it.topics.overlaps(filter))
            .cloned()
        {
            cut.trim.start_offset = cut.trim.start_offset.min(owed_from);
            hidden.raise(cut);
        }
        let earlier = before.iter().flat_map(|it| it.cuts_above(owed_from));
        earlier.for_each(|cut| hidden.raise(cut.clone()));
        hidden
    }

    /// Has no cut overtake any reader from now on.
    pub fn mark_known(&mut self) {
        self.cuts.iter_mut().for_each(|it| it.serial = 0);
    }

    /// This with every topic trimmed, unless that changes nothing. In format 1 trims had no count.
    pub fn with_all(&self, trim: Trim, is_counted: bool) -> Option<Self> {
        (trim.start_offset > self.start()).then(|| {
            let mut new = self.clone();
            (new.start, new.count) = (trim.start_offset, self.count + u64::from(is_counted));
            new.raise_all(trim, new.count);
            new
        })
    }

    /// As `with_all`, but history still starts where it did, since the dead letters stay.
    pub fn with_all_but_dead_letters(&self, budgets: &Budgets, trim: Trim) -> Option<Self> {
        (trim.start_offset > self.yielded()).then(|| {
            let (mut new, serial) = (self.clone(), self.count + 1);
            // A segment's shares go by each budget's own cut.
            let limited = budgets.list.iter().filter(|it| !it.is_unlimited());
            let all = Arc::new(TopicSet::all_but_dead_letters());
            for topics in limited.map(|it| it.topics.clone()).chain([all]) {
                new.raise(Cut {
                    topics,
                    trim,
                    serial,
                });
            }
            new.count = serial;
            new
        })
    }

    /// This with budgets trimmed, unless that changes nothing or the rules have changed meanwhile.
    pub fn with(&self, budgets: &Budgets, trims: &Trims) -> Option<Self> {
        let (mut new, serial) = (self.clone(), self.count + 1);
        for &(id, trim) in &trims.by_budget {
            let topics = budgets.get(id)?.topics.clone();
            // A later trim bounds a time that was never stored.
            for cut in new
                .cuts
                .iter_mut()
                .filter(|it| it.trim.time == UNKNOWN_TIME)
            {
                if cut.trim.start_offset < trim.start_offset {
                    cut.trim.time = trim.time;
                }
            }
            new.raise(Cut {
                topics,
                trim,
                serial,
            });
        }
        new.start = new.start.max(trims.start_offset);
        if new == *self {
            return None;
        }
        new.count = serial;
        new.forget_old_rules(budgets);
        Some(new)
    }

    fn raise(&mut self, cut: Cut) {
        match self
            .cuts
            .iter_mut()
            .find(|it| it.topics.id == cut.topics.id)
        {
            Some(old) if old.trim.start_offset >= cut.trim.start_offset => {}
            Some(old) => *old = cut,
            None if cut.trim.start_offset > 1 => self.cuts.push(cut),
            None => {}
        }
        (self.cuts).sort_by_key(|it| std::cmp::Reverse(it.trim.start_offset));
    }

    fn raise_all(&mut self, trim: Trim, serial: u64) {
        let topics = Arc::new(TopicSet::new(Vec::new(), Vec::new()));
        self.raise(Cut {
            topics,
            trim,
            serial,
        });
    }

    /// A cut that no rule has, and that hides nothing, is from then on a gap for every topic.
    fn forget_old_rules(&mut self, budgets: &Budgets) {
        let is_old = |Cut { topics, .. }: &Cut| {
            !topics.is_everything()
                && !topics.is_all_but_dead_letters()
                && budgets.get(topics.id).is_none()
        };
        while let Some(at) = self.cuts.iter().rposition(is_old)
            && (self.cuts[at].trim.start_offset <= self.start || self.cuts.len() > MAX_CUTS)
        {
            let Cut {
                mut trim, serial, ..
            } = self.cuts.remove(at);
            trim.start_offset = trim.start_offset.min(self.start);
            self.raise_all(trim, serial);
        }
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        out.put_varints([self.start, self.count]);
        out.put_list(&self.cuts, |out, cut| {
            out.put_varints([cut.trim.start_offset, cut.trim.time, cut.serial]);
            cut.topics.encode(out);
        });
    }

    pub fn decode(input: &mut Decoder<'_>) -> Result<Self, Malformed> {
        Ok(Self {
            start: input.varint()?,
            count: input.varint()?,
            cuts: input.list(|it| {
                let (start_offset, time) = (it.varint()?, it.varint()?);
                Ok(Cut {
                    trim: Trim { start_offset, time },
                    serial: it.varint()?,
                    topics: Arc::new(TopicSet::decode(it)?),
                })
            })?,
        })
    }

    /// This as recovery found it, beside the log's own start of history. If that is higher, it was
    /// trimmed in format 1 or its row is lost, and any topic may have a gap.
    pub fn starting_at(self, start_offset: Offset) -> Self {
        let time = UNKNOWN_TIME;
        (self.with_all(Trim { start_offset, time }, false)).unwrap_or(self)
    }
}

impl Trim {
    fn max(self, other: Self) -> Self {
        Self {
            start_offset: self.start_offset.max(other.start_offset),
            time: self.time.max(other.time),
        }
    }
}
