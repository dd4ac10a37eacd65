//! A session as `session/get` and `session/list` show it.

use std::sync::Arc;

use crate::api::Reply;
use crate::broker::Core;
use crate::broker::cursor::Oldest;
use crate::broker::filter::inner_of;
use crate::broker::keys::{FeedKey, SessionKey};
use crate::broker::unread::{Budget, Queued, Tally, Unread};
use crate::broker::view::HistoryView;
use crate::log::{self, Offset, Reader};
use crate::mqtt::QoS;
use crate::store::json::{self, Object};

/// One request reads at most this many pages for the backlog, and as many for cursors and groups.
const MAX_PAGES: usize = 1024;

pub struct Description {
    client_id: Arc<str>,
    is_online: bool,
    /// In order of name.
    subscriptions: Vec<Item>,
    backlog: u64,
    dropped: u64,
}

struct Item {
    name: Arc<str>,
    qos: QoS,
    feed: Option<FeedKey>,
    cursor: Option<Offset>,
}

/// A session, with what it takes the disk to count its pending messages.
pub struct SessionRead {
    description: Description,
    view: HistoryView,
    backlog: Queued,
    /// The subscriptions that the backlog is for, by index.
    plain: Vec<usize>,
    feeds: Vec<(usize, Queued, Option<Unread>)>,
}

impl Core {
    pub(super) fn describe(&self, key: SessionKey) -> Description {
        let (session, head) = (&self.sessions[key], self.journal.next_offset());
        let mut subscriptions = Vec::from_iter(session.subscriptions.iter().map(|(name, it)| {
            let cursor = it.feed.and_then(|feed| self.feeds[feed].cursor.as_ref());
            let cursor = cursor.map(|cursor| cursor.position(head));
            Item {
                name: name.clone(),
                qos: it.wishes.options.qos,
                feed: it.feed,
                cursor,
            }
        }));
        subscriptions.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        Description {
            client_id: session.client_id.clone(),
            is_online: session.link.is_some(),
            subscriptions,
            backlog: session.backlog_len(),
            dropped: session.dropped,
        }
    }

    pub(super) fn session_read(&self, key: SessionKey) -> SessionRead {
        let (session, description) = (&self.sessions[key], self.describe(key));
        let outbox = session.outbox.as_deref();
        let in_flight = |feed| {
            outbox
                .into_iter()
                .flat_map(move |it| it.window.offsets_of(feed))
        };
        let (view, mut plain, mut feeds) = (self.view(), Vec::new(), Vec::new());
        for (index, item) in description.subscriptions.iter().enumerate() {
            let feed = item.feed.map(|key| (key, &self.feeds[key]));
            if item.qos > QoS::AtMostOnce
                && feed.is_none_or(|(_, it)| it.is_plain() && !it.is_shared())
            {
                plain.push(index);
            }
            let Some((key, feed)) = feed else { continue };
            let unread = match feed.cursor.as_ref().map(|cursor| cursor.oldest(view.head)) {
                Some(Oldest::At(from) | Oldest::From(from)) => {
                    Some(self.unread_by_cursor(key, from))
                }
                Some(Oldest::None) | None => None,
            };
            let others = Vec::from_iter(feed.unacknowledged().chain(self.sent_for_good(key)));
            if unread.is_some() || !others.is_empty() || !feed.backlog.is_empty() {
                let (backlog, readers) = (feed.backlog.clone(), self.readers_of(key));
                feeds.push((
                    index,
                    Queued {
                        backlog,
                        others,
                        readers,
                    },
                    unread,
                ));
            }
        }
        let backlog = Queued {
            backlog: outbox.map(|it| it.backlog.clone()).unwrap_or_default(),
            others: in_flight(0).collect(),
            readers: vec![session.rights.clone()],
        };
        SessionRead {
            description,
            view,
            backlog,
            plain,
            feeds,
        }
    }

    /// A feed's unacknowledged messages that only the member who was sent them can finish.
    fn sent_for_good(&self, key: FeedKey) -> impl Iterator<Item = Offset> {
        let feed = &self.feeds[key];
        let outboxes = feed
            .members
            .iter()
            .filter_map(|&(member, _)| self.sessions[member].outbox.as_ref());
        let entries = outboxes.flat_map(|outbox| outbox.window.iter());
        entries
            .filter(|it| it.feed == feed.number && it.lender.is_none())
            .filter_map(|it| it.offset())
    }
}

impl Description {
    /// `add` may put more members into the subscription with each index.
    pub fn to_json(&self, add: impl Fn(usize, &mut Object<'_>)) -> Vec<u8> {
        json::object(|object| {
            object
                .put("clientId", &*self.client_id)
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
    /// The reply, if nothing is pending and so nothing has to be read.
    pub fn reply_at_once(&self) -> Option<Reply> {
        let tallies = || vec![Tally::default(); self.description.subscriptions.len()];
        (self.backlog.len() == 0 && self.feeds.is_empty()).then(|| self.reply(&tallies()))
    }

    /// Blocks on the disk.
    pub fn run(&self, reader: &Reader) -> Result<Reply, log::Error> {
        let filter = |index: usize| inner_of(&self.description.subscriptions[index].name);
        let mut tallies = vec![Tally::default(); self.description.subscriptions.len()];
        let filters = Vec::from_iter(self.plain.iter().map(|&index| filter(index)));
        let plain = self
            .backlog
            .tally(reader, &self.view, &filters, &mut Budget(MAX_PAGES))?;
        for (&index, tally) in self.plain.iter().zip(plain) {
            tallies[index] = tally;
        }
        for (index, queued, unread) in &self.feeds {
            let budget = &mut Budget((MAX_PAGES / self.feeds.len()).max(4));
            if let Some(unread) = unread {
                tallies[*index].add(unread.tally(reader, &self.view, budget)?);
                budget.0 += 2;
            }
            tallies[*index].add(queued.tally(reader, &self.view, &[filter(*index)], budget)?[0]);
        }
        Ok(self.reply(&tallies))
    }

    fn reply(&self, tallies: &[Tally]) -> Reply {
        let session = self.description.to_json(|index, item| {
            let lag_ms = tallies[index]
                .oldest_time
                .map_or(0, |time| self.view.age(time).max(1));
            item.put("pending", tallies[index].messages)
                .put("lag", lag_ms.div_ceil(1000));
        });
        Reply::success(|reply| _ = reply.raw("session", &session))
    }
}
