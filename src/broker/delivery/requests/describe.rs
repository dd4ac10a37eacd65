//! A session as `session/get` and `session/list` show it.

use std::sync::Arc;

use super::counts::{CountingRead, PendingCounter};
use crate::api::{
    ConnectionTime, PendingJson, Reply, SessionDetails, SessionJson, SessionReply, SubscriptionJson,
};
use crate::broker::delivery::Delivery;
use crate::broker::delivery::client_events::{EventKind, EventRecord};
use crate::broker::delivery::unread::OwedOffsets;
use crate::broker::state::{ConsumerKey, SessionKey, View};
use crate::log::Offset;
use crate::mqtt::{self, QoS};
use crate::store::WallTime;

pub struct Description {
    client_id: Arc<str>,
    user: Option<Box<str>>,
    is_online: bool,
    /// They are in order of name.
    subscriptions: Vec<SubscriptionItem>,
    backlog: u64,
    dropped: u64,
    /// Whether another node has the only copy of the session's outbox.
    is_partial: bool,
}

struct SubscriptionItem {
    name: Arc<str>,
    qos: QoS,
    consumer: Option<ConsumerKey>,
    cursor: Option<Offset>,
}

/// A session, with what it takes the disk to count its pending messages.
pub struct SessionRead {
    description: Description,

    /// The Unix time since which the state has taken it to be away.
    left_at: Option<u64>,
    counter: PendingCounter,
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
            is_partial: !session.is_durable
                && session.link.is_some_and(|it| it.node != self.role.node),
        }
    }

    pub(super) fn session_read(&self, view: &View<'_>, key: SessionKey) -> SessionRead {
        let (description, outbox) = (self.describe(view, key), self.outbox_of(view, key));
        let (mut plain, mut consumers) = (Vec::new(), Vec::new());
        for (index, item) in description.subscriptions.iter().enumerate() {
            let consumer = item.consumer.map(|key| &view.consumers()[key]);
            if item.qos > QoS::AtMostOnce
                && consumer.is_none_or(|it| it.is_plain() && !it.is_shared())
            {
                plain.push(index);
            }
            consumers.extend(item.consumer.map(|key| (index, key)));
        }
        let backlog = OwedOffsets {
            backlog: outbox.map(|it| it.backlog.clone()).unwrap_or_default(),
            others: outbox
                .iter()
                .flat_map(|it| it.window.offsets_of(0))
                .collect(),
            readers: vec![view.sessions()[key].rights().clone()],
        };
        let names = description.subscriptions.iter().map(|it| it.name.clone());
        let mut counter = PendingCounter::new(view, names.collect());
        counter.add_backlog(plain, backlog);
        self.add_consumers(view, &mut counter, &consumers);
        let away_ms = (view.sessions()[key].left_at).map(|at| view.now.clock.saturating_sub(at));
        SessionRead {
            description,
            left_at: away_ms.map(|ms| view.now.wall.saturating_sub(ms)),
            counter,
        }
    }
}

impl Description {
    /// `owed` says what each subscription has pending, or is empty if that is not known.
    pub fn to_json(&self, owed: &[PendingJson]) -> SessionJson<'_> {
        let subscriptions = self.subscriptions.iter().enumerate();
        SessionJson {
            client_id: &self.client_id,
            user: self.user.as_deref(),
            online: self.is_online,
            subscriptions: Vec::from_iter(subscriptions.map(|(index, it)| SubscriptionJson {
                filter: &it.name,
                qos: it.qos as u8,
                cursor: it.cursor,
                owed: owed.get(index).copied(),
            })),
            backlog: self.backlog,
            dropped: self.dropped,
            partial: self.is_partial.then_some(true),
        }
    }

    /// `connection` is the open one or else the last, if a node remembers it.
    fn details(
        &self,
        owed: &[PendingJson],
        connection: Option<&EventRecord>,
        left_at: Option<u64>,
    ) -> SessionDetails<'_> {
        let facts = connection.and_then(|it| match it.kind {
            EventKind::Open(facts) => Some(facts),
            EventKind::Ended(facts) => facts,
            EventKind::Refused(_) => None,
        });
        let time = connection.map(|it| it.time.wall());
        SessionDetails {
            session: self.to_json(owed),
            since: match self.is_online {
                true => ConnectionTime::ConnectedAt(time.map(WallTime)),
                false => ConnectionTime::DisconnectedAt(time.or(left_at).map(WallTime)),
            },
            address: connection.and_then(|it| it.address),
            protocol: facts.map(|it| mqtt::version_name(it.version)),
            keepalive: facts.map(|it| it.keep_alive),
            received: facts.map(|it| it.received),
            sent: facts.map(|it| it.sent),
        }
    }
}

impl SessionRead {
    /// Finds the session's connection among all nodes' events of its client id.
    pub fn with_events(self, events: Vec<EventRecord>) -> CountingRead {
        let is_online = self.description.is_online;
        let connections = events.into_iter().filter(|it| match it.kind {
            EventKind::Open(_) => is_online,
            EventKind::Ended(_) => !is_online,
            EventKind::Refused(_) => false,
        });
        let connection = connections.max_by_key(|it| it.time);
        self.counter.for_reply(move |owed| {
            let session = self
                .description
                .details(owed, connection.as_ref(), self.left_at);
            Reply::success(&SessionReply { session })
        })
    }
}
