//! Replies that say how much subscriptions have pending, which takes the disk.

use std::sync::Arc;

use foldhash::HashSet;

use crate::api::{PendingJson, Reply};
use crate::broker::delivery::Delivery;
use crate::broker::delivery::unread::{
    Budget, CursorCount, OffsetsCount, OwedOffsets, Tally, Unread,
};
use crate::broker::state::{ConsumerKey, HistoryView, InFlight, View, inner_of};
use crate::log::{self, Reader};

/// One request reads at most this many pages for a backlog, and as many for cursors and groups.
const MAX_PAGES: usize = 4096;

/// One part of what is pending, and how far it has been counted.
struct PendingPart {
    /// The subscriptions that it is for, by index.
    subscriptions: Vec<usize>,
    source: PendingSource,
    budget: Budget,
}

enum PendingSource {
    Offsets(Box<OwedOffsets>, Option<Box<OffsetsCount>>),
    Cursor(Unread, CursorCount),
}

/// Makes a reply from each subscription's count.
type MakeReply = dyn Fn(&[PendingJson]) -> Reply + Send;

/// A reply that waits for its counts.
pub struct CountingRead {
    counter: PendingCounter,
    make_reply: Box<MakeReply>,
}

pub struct PendingCounter {
    /// The subscriptions' names.
    names: Vec<Arc<str>>,
    history: HistoryView,
    uncounted: Vec<PendingPart>,
    /// There is one for each subscription.
    tallies: Vec<Tally>,
}

impl Delivery {
    /// Has `counter` count what consumers are owed. Each comes with the index of its subscription.
    pub(super) fn add_consumers(
        &self,
        view: &View<'_>,
        counter: &mut PendingCounter,
        consumers: &[(usize, ConsumerKey)],
    ) {
        let owed = consumers.iter().map(|&(index, key)| {
            let unread = self.oldest_unread(view, key).offset();
            (
                index,
                self.owed_offsets(view, key),
                unread.map(|from| Unread::new(view, key, from)),
            )
        });
        let owed =
            Vec::from_iter(owed.filter(|(_, queued, unread)| queued.len() > 0 || unread.is_some()));
        let pages = (MAX_PAGES / owed.len().max(1)).max(4);
        for (index, queued, unread) in owed {
            counter.add_offsets(vec![index], queued, pages);
            if let Some(unread) = unread {
                let count = unread.begin_count(&counter.history);
                counter.add(vec![index], PendingSource::Cursor(unread, count), pages);
            }
        }
    }

    /// What a consumer is owed apart from its cursor.
    fn owed_offsets(&self, view: &View<'_>, key: ConsumerKey) -> OwedOffsets {
        let consumer = &view.consumers()[key];
        // Only the member who was sent these can finish them.
        let outboxes = (consumer.members.iter()).filter_map(|&(it, _)| self.outbox_of(view, it));
        let sent = (outboxes.flat_map(|it| it.window.iter()))
            .filter(|it| it.consumer == consumer.number && !it.is_assigned);
        // The state hears of these acknowledgements only with the members' next reports.
        let finished: HashSet<_> = (consumer.members.iter())
            .filter_map(|&(it, _)| self.connections[*self.attached.get(it)?].outgoing.as_ref())
            .flat_map(|it| &it.acknowledged)
            .filter_map(|&(group, offset)| (group == consumer.number).then_some(offset))
            .collect();
        let unacknowledged = consumer
            .unacknowledged()
            .filter(|it| !finished.contains(it));
        OwedOffsets {
            backlog: consumer.backlog.clone(),
            others: unacknowledged
                .chain(sent.filter_map(InFlight::offset))
                .collect(),
            readers: view.readers_of(key),
        }
    }
}

impl PendingCounter {
    pub fn new(view: &View<'_>, names: Vec<Arc<str>>) -> Self {
        Self {
            tallies: vec![Tally::default(); names.len()],
            names,
            history: view.history(),
            uncounted: Vec::new(),
        }
    }

    pub fn for_reply(
        self,
        make_reply: impl Fn(&[PendingJson]) -> Reply + Send + 'static,
    ) -> CountingRead {
        CountingRead {
            counter: self,
            make_reply: Box::new(make_reply),
        }
    }

    /// Counts a session's backlog for the subscriptions with these indexes.
    pub fn add_backlog(&mut self, subscriptions: Vec<usize>, offsets: OwedOffsets) {
        self.add_offsets(subscriptions, offsets, MAX_PAGES);
    }

    fn add_offsets(&mut self, subscriptions: Vec<usize>, offsets: OwedOffsets, pages: usize) {
        if offsets.len() > 0 {
            self.add(
                subscriptions,
                PendingSource::Offsets(offsets.into(), None),
                pages,
            );
        }
    }

    fn add(&mut self, subscriptions: Vec<usize>, source: PendingSource, pages: usize) {
        self.uncounted.push(PendingPart {
            subscriptions,
            source,
            budget: Budget(pages),
        });
    }

    /// Reads one page. It blocks on the disk.
    fn take_turn(&mut self, reader: &Reader) -> Result<(), log::Error> {
        let Some(PendingPart {
            subscriptions,
            source,
            budget,
        }) = self.uncounted.last_mut()
        else {
            return Ok(());
        };
        let filter = |&index: &usize| inner_of(&self.names[index]);
        let (is_counted, tallies) = match source {
            PendingSource::Offsets(offsets, count) => {
                let begin = || {
                    offsets
                        .begin_count(&Vec::from_iter(subscriptions.iter().map(filter)))
                        .into()
                };
                let count = count.get_or_insert_with(begin);
                (
                    offsets.count_page(reader, &self.history, count, budget)?,
                    &count.tallies[..],
                )
            }
            PendingSource::Cursor(unread, count) => (
                unread.count_page(reader, &self.history, count, budget)?,
                std::slice::from_ref(&count.tally),
            ),
        };
        if is_counted {
            for (&index, &tally) in subscriptions.iter().zip(tallies) {
                self.tallies[index].add(tally);
            }
            self.uncounted.pop();
        }
        Ok(())
    }
}

impl CountingRead {
    /// The reply, once nothing remains to be read.
    pub fn finished(&self) -> Option<Reply> {
        let PendingCounter {
            tallies,
            history,
            uncounted,
            ..
        } = &self.counter;
        let counts = tallies.iter().map(|tally| tally.to_json(history));
        (uncounted.is_empty()).then(|| (self.make_reply)(&Vec::from_iter(counts)))
    }

    /// Reads one page. It blocks on the disk.
    pub fn take_turn(&mut self, reader: &Reader) -> Result<Option<Reply>, log::Error> {
        self.counter.take_turn(reader)?;
        Ok(self.finished())
    }
}
