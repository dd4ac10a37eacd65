//! Counting, outside the lock, the messages that a subscriber has yet to acknowledge.

use std::sync::Arc;

use foldhash::HashMap;

use super::Delivery;
use super::consumers::Oldest;
use super::fetch::{query_history, query_offsets};
use crate::api::PendingJson;
use crate::auth::Rights;
use crate::broker::state::{Backlog, ConsumerKey, HistoryView, Trie, View};
use crate::log::{self, Cursors, Message, Offset, Reader, Trimmed};

/// Beyond this many, a count is an estimate.
const EXACT_UP_TO: u64 = 100_000;
/// How many offsets one page of a count asks for.
const COUNTED_AT_ONCE: usize = 1024;

/// How many more pages may be read.
pub struct Budget(pub usize);

impl Budget {
    pub fn spend(&mut self) -> bool {
        self.0.checked_sub(1).map(|left| self.0 = left).is_some()
    }
}

#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub messages: u64,
    pub bytes: u64,
    /// The log's time of the oldest message.
    pub oldest_time: Option<u64>,
}

impl Tally {
    fn count(&mut self, message: &Message<'_>) {
        self.add(Self {
            messages: 1,
            bytes: message.size() as u64,
            oldest_time: Some(message.time),
        });
    }

    pub fn to_json(self, history: &HistoryView) -> PendingJson {
        let lag_ms = self.oldest_time.map_or(0, |time| history.age(time).max(1));
        PendingJson {
            pending: self.messages,
            lag: lag_ms.div_ceil(1000),
        }
    }

    pub fn add(&mut self, other: Self) {
        self.messages += other.messages;
        self.bytes += other.bytes;
        self.oldest_time = self.oldest_time.into_iter().chain(other.oldest_time).min();
    }

    /// Takes the `seen` messages that were looked at for a sample of `all`.
    fn extrapolate(&mut self, seen: u64, all: u64) {
        let scale = |part: u64| {
            (u128::from(part) * u128::from(all.max(seen)) / u128::from(seen.max(1))) as u64
        };
        (self.messages, self.bytes) = (scale(self.messages), scale(self.bytes));
    }
}

/// What a cursor has yet to read.
pub struct Unread {
    filter: Arc<str>,
    from: Offset,
    /// What is hidden from it, if it is owed its messages.
    hidden: Option<Arc<Trimmed>>,
    not_before: u64,
    readers: Vec<Rights>,
}

impl Delivery {
    /// The cursors whose messages a checkpoint has to pin, unless there are none.
    pub fn owed_cursors(&self, view: &View<'_>) -> Option<OwedCursors> {
        let owed = Vec::from_iter(view.consumers().iter().filter_map(|(key, consumer)| {
            let cursor = consumer.cursor.as_ref().filter(|cursor| cursor.is_owed)?;
            let from = cursor.position.offset(view.head());
            // What is known of a replay that is connected here is about a later position.
            let may_have_unread = self.readers[key].position.is_some()
                || self.oldest_unread(view, key) != Oldest::None;
            let (trimmed, filter) = (view.trimmed(), &consumer.filter);
            let is_passed = from < trimmed.end()
                && (from < trimmed.start() || from < trimmed.reach(filter).start_offset);
            (is_passed && may_have_unread).then(|| (consumer.number, Unread::new(view, key, from)))
        }));
        (!owed.is_empty()).then_some(OwedCursors {
            owed,
            rights: self.rights_changes,
        })
    }
}

impl Unread {
    pub fn new(view: &View<'_>, key: ConsumerKey, from: Offset) -> Self {
        let consumer = &view.consumers()[key];
        let cursor = consumer.cursor.as_ref().expect("the consumer has a cursor");
        Self {
            filter: consumer.filter.clone(),
            from,
            hidden: cursor.hidden_if_owed(),
            not_before: cursor.not_before,
            readers: view.readers_of(key),
        }
    }

    pub fn start(&self) -> Offset {
        self.from
    }

    fn wants(&self, history: &HistoryView, message: &Message<'_>) -> bool {
        message.offset < history.head
            && history.timeline.wall_of(message) >= self.not_before
            && history.was_kept(message)
            && history.is_deliverable(message, &self.readers)
    }

    /// Reads one page. Returns where the next starts, which is the head at the end of the files.
    fn read(
        &self,
        reader: &Reader,
        history: &HistoryView,
        from: Offset,
        mut visit: impl FnMut(&Message<'_>),
    ) -> Result<Offset, log::Error> {
        let mut found = reader.read(&query_history(
            self.filter.clone(),
            from,
            self.hidden.is_some(),
            usize::MAX,
        ))?;
        let hidden = self.hidden.as_ref().unwrap_or(&history.trimmed);
        found.for_each(|message| {
            if !hidden.hides(message.offset, message.topic) {
                visit(message);
            }
        });
        Ok(if found.next() > from {
            found.next()
        } else {
            history.head
        })
    }

    /// Reads as `read` does, but shows only the messages that one of the readers may read.
    pub fn read_readable(
        &self,
        reader: &Reader,
        history: &HistoryView,
        from: Offset,
        mut visit: impl FnMut(&Message<'_>),
    ) -> Result<Offset, log::Error> {
        self.read(reader, history, from, |message| {
            if self.readers.iter().any(|it| it.may_read(message.topic)) {
                visit(message);
            }
        })
    }

    /// Searches one page.
    pub fn find_oldest(
        &self,
        reader: &Reader,
        history: &HistoryView,
    ) -> Result<Oldest, log::Error> {
        let mut first = None;
        let next = self.read_readable(reader, history, self.from, |it| {
            first = first.or(Some(it.offset))
        })?;
        Ok(match first {
            Some(offset) => Oldest::At(offset),
            None if next >= history.head => Oldest::None,
            None => Oldest::From(next),
        })
    }

    pub fn tally(
        &self,
        reader: &Reader,
        history: &HistoryView,
        budget: &mut Budget,
    ) -> Result<Tally, log::Error> {
        let mut count = self.begin_count(history);
        while !self.count_page(reader, history, &mut count, budget)? {}
        Ok(count.tally)
    }

    pub fn begin_count(&self, history: &HistoryView) -> CursorCount {
        let hidden = self.hidden.as_ref().unwrap_or(&history.trimmed);
        let start = self.from.max(hidden.start_of(&self.filter));
        CursorCount {
            tally: Tally::default(),
            start,
            next: start,
        }
    }

    /// Reads one page at most. Returns true if the count is finished.
    pub fn count_page(
        &self,
        reader: &Reader,
        history: &HistoryView,
        count: &mut CursorCount,
        budget: &mut Budget,
    ) -> Result<bool, log::Error> {
        let CursorCount { tally, start, next } = count;
        if *next < history.head && tally.messages <= EXACT_UP_TO && budget.spend() {
            *next = self.read(reader, history, *next, |message| {
                if self.wants(history, message) {
                    tally.count(message);
                }
            })?;
            return Ok(*next >= history.head);
        }
        if *next < history.head {
            let all = reader.messages_from(*start);
            tally.extrapolate(all.saturating_sub(reader.messages_from(*next)), all);
        }
        Ok(true)
    }
}

/// A count of what a cursor has yet to read, as far as it has come.
pub struct CursorCount {
    pub tally: Tally,
    start: Offset,
    next: Offset,
}

/// A count of owed offsets by filter, as far as it has come.
pub struct OffsetsCount {
    pub tallies: Vec<Tally>,
    filters: Trie<usize, ()>,
    /// The offsets outside the backlog, in order.
    others: Vec<Offset>,
    /// All offsets below this have been counted, and there were `seen` of them.
    next: Offset,
    seen: u64,
}

/// Messages that are owed by their offsets.
#[derive(Default)]
pub struct OwedOffsets {
    pub backlog: Backlog,
    /// The offsets outside the backlog, in any order.
    pub others: Vec<Offset>,
    pub readers: Vec<Rights>,
}

impl OwedOffsets {
    pub fn len(&self) -> u64 {
        self.backlog.len() + self.others.len() as u64
    }

    /// Begins to count, for each of `filters`, the messages that match it.
    pub fn begin_count(&self, filters: &[&str]) -> OffsetsCount {
        let mut count = OffsetsCount {
            tallies: vec![Tally::default(); filters.len()],
            filters: Trie::new(),
            others: self.others.clone(),
            next: 0,
            seen: 0,
        };
        for (index, filter) in filters.iter().enumerate() {
            count.filters.insert(filter, index, ());
        }
        count.others.sort_unstable();
        count
    }

    /// Reads one page at most. Returns true if the count is finished.
    pub fn count_page(
        &self,
        reader: &Reader,
        history: &HistoryView,
        count: &mut OffsetsCount,
        budget: &mut Budget,
    ) -> Result<bool, log::Error> {
        let OffsetsCount {
            tallies,
            filters,
            others,
            next,
            seen,
        } = count;
        let others = &others[others.partition_point(|it| it < next)..];
        let mut wanted = Vec::from_iter(others.iter().copied().take(COUNTED_AT_ONCE));
        wanted.extend(self.backlog.offsets_from(*next).take(COUNTED_AT_ONCE));
        wanted.sort_unstable();
        wanted.dedup();
        wanted.truncate(COUNTED_AT_ONCE);
        if wanted.is_empty() {
            return Ok(true);
        }
        if tallies.iter().all(|it| it.messages > EXACT_UP_TO) || !budget.spend() {
            (tallies.iter_mut()).for_each(|tally| tally.extrapolate(*seen, self.len()));
            return Ok(true);
        }
        let (mut found, mut matches) = (
            reader.read(&query_offsets(wanted.iter().copied()))?,
            Vec::new(),
        );
        found.for_each(|message| {
            if history.is_deliverable(message, &self.readers) {
                filters.collect(message.topic, &mut matches);
                (matches.drain(..)).for_each(|(index, ())| tallies[index].count(message));
            }
        });
        let passed = wanted.partition_point(|&it| it < found.next()).max(1);
        (*next, *seen) = (wanted[passed - 1] + 1, *seen + passed as u64);
        Ok(passed == wanted.len() && passed < COUNTED_AT_ONCE)
    }
}

/// The cursors that history has moved past, by their consumers' numbers.
pub struct OwedCursors {
    owed: Vec<(u64, Unread)>,
    /// This is `Delivery::rights_changes`.
    rights: u64,
}

impl OwedCursors {
    /// Compiles them for matching, which is better done outside the lock.
    pub fn compile(mut self) -> impl Cursors + use<> {
        self.owed.sort_unstable_by_key(|(_, unread)| unread.from);
        let mut compiled = Compiled {
            filters: Trie::new(),
            by_filter: Vec::new(),
            positions: Vec::new(),
            rights: self.rights,
        };
        let mut indexes = HashMap::default();
        for (number, unread) in self.owed {
            let index = *indexes.entry(unread.filter.clone()).or_insert_with(|| {
                compiled
                    .filters
                    .insert(&unread.filter, compiled.by_filter.len(), ());
                compiled.by_filter.push(Vec::new());
                compiled.by_filter.len() - 1
            });
            compiled.positions.push((unread.from, number));
            compiled.by_filter[index].push(unread);
        }
        compiled
    }
}

struct Compiled {
    filters: Trie<usize, ()>,
    /// Each list is in the order of position, as `positions` is.
    by_filter: Vec<Vec<Unread>>,
    positions: Vec<(Offset, u64)>,
    rights: u64,
}

impl Cursors for Compiled {
    fn hold(&self, offset: Offset, topic: &str) -> bool {
        let mut matches = smallvec::SmallVec::<[_; 8]>::new();
        self.filters.collect(topic, &mut matches);
        matches.into_iter().any(|(index, ())| {
            let mut behind = self.by_filter[index]
                .iter()
                .take_while(|it| it.from <= offset);
            behind.any(|it| {
                it.readers.iter().any(|rights| rights.may_read(topic))
                    && !it.hidden.as_ref().is_some_and(|it| it.hides(offset, topic))
            })
        })
    }

    fn fingerprint(&self, offsets: std::ops::Range<Offset>) -> Option<u64> {
        let behind = &self.positions[..self.positions.partition_point(|it| it.0 < offsets.end)];
        let hasher = foldhash::fast::FixedState::default();
        let hash = |&(from, number): &(Offset, u64)| {
            std::hash::BuildHasher::hash_one(&hasher, (from.max(offsets.start), number))
        };
        (!behind.is_empty()).then(|| behind.iter().map(hash).fold(self.rights, u64::wrapping_add))
    }
}
