//! A session as `session/get` and `session/list` show it.

use std::sync::Arc;

use foldhash::HashSet;

use crate::api::Reply;
use crate::broker::delivery::Delivery;
use crate::broker::delivery::client_events::{EventKind, EventRecord};
use crate::broker::delivery::unread::{
    Budget, CursorCount, OffsetsCount, OwedOffsets, Tally, Unread,
};
use crate::broker::state::{ConsumerKey, HistoryView, InFlight, SessionKey, View, inner_of};
use crate::log::{self, Offset, Reader};
use crate::mqtt::{self, QoS};
use crate::store::json::{self, Object};

/// One request reads at most this many pages for the backlog, and as many for cursors and groups.
const MAX_PAGES: usize = 4096;

pub struct Description {
    client_id: Arc<str>,
    user: Option<Box<str>>,
    is_online: bool,
    /// They are in order of name.
    subscriptions: Vec<SubscriptionItem>,
    backlog: u64,
    dropped: u64,
}

struct SubscriptionItem {
    name: Arc<str>,
    qos: QoS,
    consumer: Option<ConsumerKey>,
    cursor: Option<Offset>,
}

/// One part of what a session has pending, and how far it has been counted.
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

/// A session, with what it takes the disk to count its pending messages.
pub struct SessionRead {
    description: Description,
    /// Its open connection, or else its last one, if a node remembers it.
    connection: Option<EventRecord>,
    /// The Unix time since which the state has taken it to be away.
    left_at: Option<u64>,
    history: HistoryView,
    uncounted: Vec<PendingPart>,
    /// There is one for each subscription.
    tallies: Vec<Tally>,
}

impl Delivery {
    pub(super) fn describe(&self, view: &View<'_>, key: SessionKey) -> Description {
        let (session, outbox) = (&view.sessions()[key], self.outbox_of(view, key));
        let mut subscriptions = Vec::from_iter(session.subscriptions.iter().map(|(name, it)| {
            let position = it.consumer.and_then(|it| self.position_of(view, it));
            SubscriptionItem {
                name: name.clone(),
                qos: it.options.qos(),
                consumer: it.consumer,
                cursor: position.map(|it| it.offset(view.head())),
            }
        }));
        subscriptions.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        let gaps: u64 = session
            .consumers
            .iter()
            .map(|&it| self.readers[it].gaps)
            .sum();
        Description {
            client_id: session.client_id.clone(),
            user: session.identity.user().map(Box::from),
            is_online: session.link.is_some(),
            subscriptions,
            backlog: outbox.map_or(0, |it| it.owed()) + view.served_backlog(session),
            dropped: outbox.map_or(0, |it| it.dropped) + gaps,
        }
    }

    pub(super) fn session_read(&self, view: &View<'_>, key: SessionKey) -> SessionRead {
        let (description, outbox) = (self.describe(view, key), self.outbox_of(view, key));
        let (mut plain, mut consumers) = (Vec::new(), Vec::new());
        for (index, item) in description.subscriptions.iter().enumerate() {
            let consumer = item.consumer.map(|key| (key, &view.consumers()[key]));
            if item.qos > QoS::AtMostOnce
                && consumer.is_none_or(|(_, it)| it.is_plain() && !it.is_shared())
            {
                plain.push(index);
            }
            let Some((key, consumer)) = consumer else {
                continue;
            };
            let unread =
                (self.oldest_unread(view, key).offset()).map(|from| Unread::new(view, key, from));
            // Only the member who was sent these can finish them.
            let outboxes =
                (consumer.members.iter()).filter_map(|&(it, _)| self.outbox_of(view, it));
            let sent = (outboxes.flat_map(|it| it.window.iter()))
                .filter(|it| it.consumer == consumer.number && !it.is_assigned);
            // The state hears of these acknowledgements only with the members' next reports.
            let finished: HashSet<_> = (consumer.members.iter())
                .filter_map(|&(it, _)| self.connections[*self.attached.get(it)?].outgoing.as_ref())
                .flat_map(|it| &it.acknowledged)
                .filter_map(|&(group, offset)| (group == consumer.number).then_some(offset))
                .collect();
            let others = Vec::from_iter(
                consumer
                    .unacknowledged()
                    .filter(|it| !finished.contains(it))
                    .chain(sent.filter_map(InFlight::offset)),
            );
            if unread.is_some() || !others.is_empty() || !consumer.backlog.is_empty() {
                let (backlog, readers) = (consumer.backlog.clone(), view.readers_of(key));
                consumers.push((
                    index,
                    OwedOffsets {
                        backlog,
                        others,
                        readers,
                    },
                    unread,
                ));
            }
        }
        let backlog = OwedOffsets {
            backlog: outbox.map(|it| it.backlog.clone()).unwrap_or_default(),
            others: outbox
                .iter()
                .flat_map(|it| it.window.offsets_of(0))
                .collect(),
            readers: vec![view.sessions()[key].rights().clone()],
        };
        let (history, pages) = (view.history(), (MAX_PAGES / consumers.len().max(1)).max(4));
        let (mut uncounted, tallies) = (
            Vec::new(),
            vec![Tally::default(); description.subscriptions.len()],
        );
        let mut add = |subscriptions, source, pages| {
            if !matches!(&source, PendingSource::Offsets(offsets, _) if offsets.len() == 0) {
                let budget = Budget(pages);
                uncounted.push(PendingPart {
                    subscriptions,
                    source,
                    budget,
                });
            }
        };
        add(
            plain,
            PendingSource::Offsets(backlog.into(), None),
            MAX_PAGES,
        );
        for (index, queued, unread) in consumers {
            add(
                vec![index],
                PendingSource::Offsets(queued.into(), None),
                pages,
            );
            if let Some(unread) = unread {
                let count = unread.begin_count(&history);
                add(vec![index], PendingSource::Cursor(unread, count), pages);
            }
        }
        let away_ms = (view.sessions()[key].left_at).map(|at| view.now.clock.saturating_sub(at));
        SessionRead {
            description,
            connection: None,
            left_at: away_ms.map(|ms| view.now.wall.saturating_sub(ms)),
            history,
            uncounted,
            tallies,
        }
    }
}

impl Description {
    /// `add` may put more members into the subscription with each index.
    pub fn to_json(&self, add: impl Fn(usize, &mut Object<'_>)) -> Vec<u8> {
        json::object(|object| {
            object
                .put("clientId", &*self.client_id)
                .put("user", &self.user)
                .put("online", self.is_online);
            object.array(
                "subscriptions",
                self.subscriptions.iter().enumerate(),
                |out, (index, it)| {
                    Object::write(out, |item| {
                        item.put("filter", &*it.name)
                            .put("qos", it.qos as u8)
                            .put("cursor", it.cursor);
                        add(index, item);
                    });
                },
            );
            object
                .put("backlog", self.backlog)
                .put("dropped", self.dropped);
        })
    }
}

impl SessionRead {
    /// Finds the session's connection among all nodes' events of its client id.
    pub fn add_connection(&mut self, events: Vec<EventRecord>) {
        let is_online = self.description.is_online;
        let connections = events.into_iter().filter(|it| match it.kind {
            EventKind::Open(_) => is_online,
            EventKind::Ended(_) => !is_online,
            EventKind::Refused(_) => false,
        });
        self.connection = connections.max_by_key(|it| it.time);
    }

    fn put_connection(&self, object: &mut Object<'_>) {
        let connection = self.connection.as_ref();
        let facts = connection.and_then(|it| match it.kind {
            EventKind::Open(facts) => Some(facts),
            EventKind::Ended(facts) => facts,
            EventKind::Refused(_) => None,
        });
        let time = connection.map(|it| it.time.wall());
        let (name, time) = match self.description.is_online {
            true => ("connectedAt", time),
            false => ("disconnectedAt", time.or(self.left_at)),
        };
        match time {
            Some(time) => object.time(name, time),
            None => object.put(name, ()),
        }
        .put("address", connection.and_then(|it| it.address))
        .put("protocol", facts.map(|it| mqtt::version_name(it.version)))
        .put("keepalive", facts.map(|it| it.keep_alive))
        .put("received", facts.map(|it| it.received))
        .put("sent", facts.map(|it| it.sent));
    }

    /// The reply, once nothing remains to be read.
    pub fn finished(&self) -> Option<Reply> {
        self.uncounted.is_empty().then(|| self.reply(&self.tallies))
    }

    /// Reads one page. It blocks on the disk.
    pub fn take_turn(&mut self, reader: &Reader) -> Result<Option<Reply>, log::Error> {
        let Some(PendingPart {
            subscriptions,
            source,
            budget,
        }) = self.uncounted.last_mut()
        else {
            return Ok(self.finished());
        };
        let filter = |&index: &usize| inner_of(&self.description.subscriptions[index].name);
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
        Ok(self.finished())
    }

    fn reply(&self, tallies: &[Tally]) -> Reply {
        let session = self.description.to_json(|index, item| {
            let lag_ms = tallies[index]
                .oldest_time
                .map_or(0, |time| self.history.age(time).max(1));
            item.put("pending", tallies[index].messages)
                .put("lag", lag_ms.div_ceil(1000));
        });
        Reply::success(|reply| {
            Object::write(reply.name("session"), |it| {
                self.put_connection(it.splice(&session))
            });
        })
    }
}
