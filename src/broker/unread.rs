//! Counting, outside the core's lock, the messages that a subscriber has yet to acknowledge.

use std::sync::Arc;

use foldhash::HashMap;

use super::Core;
use super::backlog::Backlog;
use super::cursor::Oldest;
use super::fetch::{query_history, query_offsets};
use super::keys::FeedKey;
use super::trie::Trie;
use super::view::HistoryView;
use crate::auth::Rights;
use crate::log::{self, Cursors, Message, Offset, Reader};

/// Beyond this many, a count is an estimate.
const EXACT_UP_TO: u64 = 100_000;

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
    /// The log's time of the oldest.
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
    is_owed: bool,
    not_before: u64,
    readers: Vec<Rights>,
}

impl Core {
    pub(super) fn unread_by_cursor(&self, key: FeedKey, from: Offset) -> Unread {
        let feed = &self.feeds[key];
        let cursor = feed.cursor.as_ref().expect("the feed has one");
        Unread {
            filter: feed.filter.clone(),
            from,
            is_owed: cursor.is_owed,
            not_before: cursor.not_before,
            readers: self.readers_of(key),
        }
    }

    /// The cursors whose messages a checkpoint has to keep, unless there are none.
    pub(super) fn owed_cursors(&self) -> Option<OwedCursors> {
        let (floor, head) = (self.journal.history_start(), self.journal.next_offset());
        let owed = self.feeds.keys().into_iter().filter_map(|key| {
            let feed = &self.feeds[key];
            let cursor = feed.stored_cursor().filter(|cursor| cursor.is_owed)?;
            let is_behind = cursor.oldest(head) != Oldest::None && cursor.next < floor;
            is_behind.then(|| (feed.number, self.unread_by_cursor(key, cursor.next)))
        });
        let owed = Vec::from_iter(owed);
        (!owed.is_empty()).then_some(OwedCursors {
            owed,
            rights: self.rights_changes,
        })
    }
}

impl Unread {
    pub fn start(&self) -> Offset {
        self.from
    }

    fn wants(&self, view: &HistoryView, message: &Message<'_>) -> bool {
        message.offset < view.head
            && view.timeline.wall_of(message) >= self.not_before
            && view.is_replayable(message)
            && view.is_deliverable(message, &self.readers)
    }

    /// Reads one page. Returns where the next starts, which is the head at the end of the files.
    fn read(
        &self,
        reader: &Reader,
        view: &HistoryView,
        from: Offset,
        visit: impl FnMut(&Message<'_>),
    ) -> Result<Offset, log::Error> {
        let mut found = reader.read(&query_history(
            self.filter.clone(),
            from,
            self.is_owed,
            usize::MAX,
        ))?;
        found.for_each(visit);
        Ok(if found.next() > from {
            found.next()
        } else {
            view.head
        })
    }

    /// As `read`, but shows only the messages that one of the readers may read.
    pub fn read_readable(
        &self,
        reader: &Reader,
        view: &HistoryView,
        from: Offset,
        mut visit: impl FnMut(&Message<'_>),
    ) -> Result<Offset, log::Error> {
        self.read(reader, view, from, |message| {
            if self.readers.iter().any(|it| it.may_read(message.topic)) {
                visit(message);
            }
        })
    }

    /// Searches one page.
    pub fn find_oldest(&self, reader: &Reader, view: &HistoryView) -> Result<Oldest, log::Error> {
        let mut first = None;
        let next = self.read_readable(reader, view, self.from, |it| {
            first = first.or(Some(it.offset))
        })?;
        Ok(match first {
            Some(offset) => Oldest::At(offset),
            None if next >= view.head => Oldest::None,
            None => Oldest::From(next),
        })
    }

    pub fn tally(
        &self,
        reader: &Reader,
        view: &HistoryView,
        budget: &mut Budget,
    ) -> Result<Tally, log::Error> {
        let start = if self.is_owed {
            self.from
        } else {
            self.from.max(view.floor)
        };
        let (mut tally, mut next) = (Tally::default(), start);
        while next < view.head && tally.messages <= EXACT_UP_TO && budget.spend() {
            next = self.read(reader, view, next, |message| {
                if self.wants(view, message) {
                    tally.count(message);
                }
            })?;
        }
        if next < view.head {
            let all = reader.messages_from(start);
            tally.extrapolate(all.saturating_sub(reader.messages_from(next)), all);
        }
        Ok(tally)
    }
}

/// Messages that are owed by their offsets.
#[derive(Default)]
pub struct Queued {
    pub backlog: Backlog,
    /// Those outside the backlog, in any order.
    pub others: Vec<Offset>,
    pub readers: Vec<Rights>,
}

impl Queued {
    pub fn len(&self) -> u64 {
        self.backlog.len() + self.others.len() as u64
    }

    /// Counts, for each of `filters`, the messages that match it.
    pub fn tally(
        &self,
        reader: &Reader,
        view: &HistoryView,
        filters: &[&str],
        budget: &mut Budget,
    ) -> Result<Vec<Tally>, log::Error> {
        let (mut tallies, mut trie) = (vec![Tally::default(); filters.len()], Trie::new());
        for (index, filter) in filters.iter().enumerate() {
            trie.insert(filter, index, ());
        }
        let mut others = self.others.clone();
        others.sort_unstable();
        let mut offsets = others.into_iter().chain(self.backlog.ranges().flatten());
        let (mut wanted, mut matches, mut seen) = (Vec::new(), Vec::new(), 0);
        while tallies.iter().any(|it| it.messages <= EXACT_UP_TO) && budget.spend() {
            wanted.extend(offsets.by_ref().take(1024 - wanted.len()));
            wanted.sort_unstable();
            wanted.dedup();
            if wanted.is_empty() {
                return Ok(tallies);
            }
            let mut found = reader.read(&query_offsets(wanted.iter().copied()))?;
            found.for_each(|message| {
                if view.is_deliverable(message, &self.readers) {
                    trie.collect(message.topic, &mut matches);
                    matches
                        .drain(..)
                        .for_each(|(index, ())| tallies[index].count(message));
                }
            });
            let passed = wanted
                .partition_point(|&offset| offset < found.next())
                .max(1);
            seen += wanted.drain(..passed).len() as u64;
        }
        tallies
            .iter_mut()
            .for_each(|tally| tally.extrapolate(seen, self.len()));
        Ok(tallies)
    }
}

/// The cursors that history has moved past, by their feeds' numbers.
pub struct OwedCursors {
    owed: Vec<(u64, Unread)>,
    /// `Core::rights_changes`.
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
            behind.any(|it| it.readers.iter().any(|rights| rights.may_read(topic)))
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
