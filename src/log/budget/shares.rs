//! How much of a segment each budget has.

use std::ops::Range;
use std::sync::Arc;

use super::{Budgets, TopicBudget, Trimmed};
use crate::log::Offset;
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::log::frame::Footprint;
use crate::log::segment::Summary;

/// A share knows which pieces of this size its frames start in.
const PIECE: u64 = 16 * 1024;

/// One budget's messages in one segment.
#[derive(Clone, Debug, Default)]
pub(super) struct Share {
    pub budget: u64,
    /// Their bytes on disk.
    bytes: u64,
    /// The offset after the last.
    pub end: Offset,
    /// The times of the first and the last.
    pub since: u64,
    pub time: u64,
    /// One bit for each piece of the file. It is not stored, so after a start it is empty.
    pieces: Vec<u64>,
}

#[derive(Clone, Debug, Default)]
pub struct Shares {
    /// The layout of the budgets, and the count of trims, that they were counted under.
    layout: u64,
    trims: u64,
    /// The length of the file that they were counted in.
    len: u64,
    list: Vec<Share>,
    /// The bytes of messages that had already been trimmed.
    trimmed_bytes: u64,
}

impl Shares {
    pub fn describe(&self, segment: &Summary) -> bool {
        self.len == segment.len
    }

    /// Whether they assume no trim that `trimmed` lacks.
    pub fn hold_under(&self, trimmed: &Trimmed) -> bool {
        self.trims <= trimmed.count()
    }

    pub fn are_by(&self, budgets: &Budgets) -> bool {
        self.layout == budgets.layout
    }

    pub(super) fn kept<'a>(&'a self, trimmed: &'a Trimmed) -> impl Iterator<Item = &'a Share> {
        (self.list.iter()).filter(|it| !trimmed.has_trimmed(it.budget, it.end))
    }

    pub fn has_history(&self, trimmed: &Trimmed) -> bool {
        self.kept(trimmed).next().is_some()
    }

    fn part_of(&self, whole: u64, bytes: u64) -> u64 {
        let all = self.trimmed_bytes + self.list.iter().map(|it| it.bytes).sum::<u64>();
        (u128::from(whole) * u128::from(bytes)).div_ceil(all.max(1).into()) as u64
    }

    /// What a share counts towards its budget: its part of the file, and of the index.
    pub(super) fn size_of(&self, share: &Share, segment: &Summary) -> u64 {
        self.part_of(segment.history_size(0), share.bytes)
    }

    /// The part of `whole`, a size of the segment's history, that has not been trimmed.
    pub fn kept_part(&self, whole: u64, trimmed: &Trimmed) -> u64 {
        self.part_of(whole, self.kept(trimmed).map(|it| it.bytes).sum())
    }

    /// Returns false if no frame that starts in these bytes has history.
    pub fn may_keep(&self, bytes: &Range<u64>, trimmed: &Trimmed) -> bool {
        self.kept(trimmed).any(|Share { pieces, .. }| {
            let word = |piece: u64| pieces.get(piece as usize / 64).copied().unwrap_or(0);
            let mut range = bytes.start / PIECE..bytes.end.div_ceil(PIECE);
            pieces.is_empty() || range.any(|piece| word(piece) >> (piece % 64) & 1 == 1)
        })
    }

    /// Whether one file of these neighbours would still let each budget be trimmed in small steps.
    pub fn fit_together(group: &[Arc<Self>], budgets: &Budgets, trimmed: &Trimmed) -> bool {
        budgets.list.iter().all(|budget| {
            let kept = group.iter().flat_map(|it| it.kept(trimmed));
            let (mut bytes, mut since, mut time) = (0, u64::MAX, 0);
            for share in kept.filter(|it| it.budget == budget.topics.id) {
                (bytes, since, time) = (bytes + share.bytes, since.min(share.since), share.time);
            }
            bytes <= budget.max_size / TopicBudget::STEPS
                && time.saturating_sub(since) <= budget.max_age_ms / TopicBudget::STEPS
        })
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        out.put_varints([self.layout, self.trims, self.trimmed_bytes]);
        out.put_list(&self.list, |out, it| {
            out.put_varints([it.budget, it.bytes, it.end, it.since, it.time]);
        });
    }

    pub fn decode(input: &mut Decoder<'_>, segment: &Summary) -> Result<Self, Malformed> {
        Ok(Self {
            layout: input.varint()?,
            trims: input.varint()?,
            len: segment.len,
            trimmed_bytes: input.varint()?,
            list: input.list(|it| {
                Ok(Share {
                    budget: it.varint()?,
                    bytes: it.varint()?,
                    end: it.varint()?,
                    since: it.varint()?,
                    time: it.varint()?,
                    pieces: Vec::new(),
                })
            })?,
        })
    }
}

/// Counts the shares of a segment as its records are written or read.
pub struct ShareCounter {
    budgets: Arc<Budgets>,
    trimmed: Arc<Trimmed>,
    /// Every budget's share, and the plain bytes that it has in the current record.
    shares: Vec<(Share, u64)>,
    trimmed_bytes: u64,
    /// The budgets that have messages in the current record.
    in_record: Vec<usize>,
    /// Whether the rules have changed since the first message.
    is_outdated: bool,
}

impl ShareCounter {
    pub fn new(budgets: Arc<Budgets>, trimmed: Arc<Trimmed>) -> Self {
        let share = |it: &TopicBudget| Share {
            budget: it.topics.id,
            ..Share::default()
        };
        Self {
            shares: budgets.list.iter().map(|it| (share(it), 0)).collect(),
            budgets,
            trimmed,
            trimmed_bytes: 0,
            in_record: Vec::new(),
            is_outdated: false,
        }
    }

    pub fn set_budgets(&mut self, budgets: Arc<Budgets>) {
        if budgets.layout == self.budgets.layout {
            self.budgets = budgets;
        } else if self.shares.iter().all(|(it, _)| it.bytes == 0) {
            *self = Self::new(budgets, self.trimmed.clone());
        } else {
            self.is_outdated = true;
        }
    }

    /// Adds a message in history, whose entry takes `len` bytes of the record in this frame.
    #[inline]
    pub fn add(&mut self, topic: &[u8], offset: Offset, len: u64, footprint: &Footprint) {
        if offset < self.trimmed.end()
            && str::from_utf8(topic).is_ok_and(|topic| self.trimmed.hides(offset, topic))
        {
            self.trimmed_bytes += footprint.share(len);
            return;
        }
        self.add_to(self.budgets.index_of(topic), offset + 1, len);
    }

    /// Damaged bytes may have held any topic, and count as the last budget's.
    pub fn add_damage(&mut self, len: u64) {
        self.add_to(self.shares.len() - 1, Offset::MAX, len);
    }

    #[inline]
    fn add_to(&mut self, index: usize, end: Offset, len: u64) {
        let (share, plain) = &mut self.shares[index];
        if *plain == 0 {
            self.in_record.push(index);
        }
        (share.end, *plain) = (end, *plain + len);
    }

    /// Ends a record whose frame starts at `position`.
    pub fn end_record(&mut self, position: u64, time: u64, footprint: &Footprint) {
        let piece = (position / PIECE) as usize;
        for index in self.in_record.drain(..) {
            let (share, plain) = &mut self.shares[index];
            if share.bytes == 0 {
                share.since = time;
            }
            share.bytes += footprint.share(std::mem::take(plain));
            share.time = time;
            share.pieces.resize(piece / 64 + 1, 0);
            share.pieces[piece / 64] |= 1 << (piece % 64);
        }
    }

    fn by_budget(&self) -> impl Iterator<Item = (&TopicBudget, &Share)> {
        let shares = self.shares.iter().map(|(share, _)| share);
        (self.budgets.list.iter().zip(shares)).filter(|(_, it)| it.bytes > 0)
    }

    /// Whether the segment should end, for a budget's size. A share under `least` never ends one.
    pub fn is_full(&self, least: u64) -> bool {
        let step = |budget: &TopicBudget| (budget.max_size / TopicBudget::STEPS).max(least);
        self.is_outdated
            || self
                .by_budget()
                .any(|(budget, it)| it.bytes >= step(budget))
    }

    /// Whether the segment should end, for a budget's age. Its first message of any kind came at `since`.
    pub fn is_old(&self, since: u64, now: u64) -> bool {
        let is_old = |budget: &TopicBudget, since| {
            now.saturating_sub(since) > budget.max_age_ms / TopicBudget::STEPS
        };
        self.is_outdated
            || self.budgets.list.last().is_some_and(|it| is_old(it, since))
            || self
                .by_budget()
                .any(|(budget, it)| is_old(budget, it.since))
    }

    /// The shares so far, of a segment with this summary.
    pub fn shares(&self, segment: &Summary) -> Shares {
        let share = |(_, it): (_, &Share)| Share {
            end: it.end.min(segment.end),
            ..it.clone()
        };
        Shares {
            layout: self.budgets.layout,
            trims: self.trimmed.count(),
            len: segment.len,
            list: self.by_budget().map(share).collect(),
            trimmed_bytes: self.trimmed_bytes,
        }
    }
}
