//! A message's way into the log and out to everyone who subscribes to it.

use super::Core;
use super::drops::DropCause;
use super::history::is_store_topic;
use super::keys::SessionKey;
use super::live::SharedPacket;
use super::publish::Refusal;
use super::router::{Route, Target};
use super::session::Session;
use super::terms::{Terms, Wishes};
use super::window::{InFlight, Source, Via};
use crate::config::SlowConsumer;
use crate::log::{Message, Offset};
use crate::mqtt::{QoS, Reason};

/// In a cluster a publish is refused before it is ordered, and those that are on their way when a
/// backlog fills must not push others out.
const BACKPRESSURE_SLACK: u64 = 1 << 20;

/// One session's or one feed's entries in a route.
type Matches = [(Target, Option<Wishes>)];

impl Route {
    #[inline]
    pub fn by_target(&self) -> impl Iterator<Item = (Target, &Matches)> {
        (self.targets.chunk_by(|a, b| a.0 == b.0)).map(|matches| (matches[0].0, matches))
    }
}

/// `None` if the session does not get the message.
#[inline(always)]
pub fn terms_for(session: &Session, matches: &Matches, message: &Message<'_>) -> Option<Terms> {
    wished_terms(session, matches, message).filter(|_| session.may_read(message.topic))
}

/// As `terms_for`, whatever the session's rights.
#[inline(always)]
fn wished_terms(session: &Session, matches: &Matches, message: &Message<'_>) -> Option<Terms> {
    let wanted = || {
        (matches.iter().filter_map(|(_, wishes)| wishes.as_ref()))
            .filter(|wishes| !wishes.declines(message, session.number))
    };
    Terms::of_all(message, wanted)
}

impl Core {
    /// Logs, retains and delivers a message as part of the current command. Returns its offset if
    /// it is in history.
    #[inline]
    pub(super) fn publish(&mut self, message: &Message<'_>) -> Option<Offset> {
        let mut route = self.router.lend(message.topic);
        let all_may_read = self.all_may_read(&mut route, message.topic);
        let mut message = *message;
        if message.topic.starts_with("$SYS/") {
            message.qos = 0;
        }
        message.in_history = route.in_history;
        message.owed = message.qos > 0 && route.may_queue;
        let mut retains = message.retain && !is_store_topic(message.topic);
        if self.durability.is_full && message.qos == 0 {
            self.skip_storing(&mut message, &mut retains);
        } else if message.qos == 0 && self.reaches_throttled(&route, &message) {
            self.skip_storing(&mut message, &mut false);
        }
        if message.in_history || message.owed {
            message.offset = self.journal.append(&message);
            message.time = self.journal.time();
        }
        if retains {
            self.retain(&message);
        }
        if all_may_read && SharedPacket::pays_off(&message, route.targets.len()) {
            self.fan_out(&route, &message);
        } else {
            for (target, matches) in route.by_target() {
                self.route_to(target, matches, &message, all_may_read);
            }
        }
        self.router.give_back(route);
        message.in_history.then_some(message.offset)
    }

    /// `may_read` is true if that is known already. Otherwise a session's rights are checked.
    #[inline(always)]
    fn route_to(&mut self, to: Target, matches: &Matches, message: &Message<'_>, may_read: bool) {
        match to {
            Target::Session(key) if may_read || self.sessions[key].may_read(message.topic) => {
                self.route_to_session(key, matches, message);
            }
            Target::Session(_) => {}
            Target::Feed(key) => self.route_to_feed(key, message),
        }
    }

    /// Routes a message that all may read, copying one packet to those who get it plainly at QoS 0.
    #[inline(never)]
    fn fan_out(&mut self, route: &Route, message: &Message<'_>) {
        let mut packet = std::mem::take(&mut self.shared_packet);
        packet.fill(message, self.now.clock);
        for (target, matches) in route.by_target() {
            if let (Target::Session(key), [(_, Some(wishes))]) = (target, matches)
                && wishes.has_default_terms_for(message)
                && let Some(connection) = self.sessions[key].connection
            {
                self.send_live_packet(connection, key, message.topic, &packet);
            } else {
                self.route_to(target, matches, message, true);
            }
        }
        self.shared_packet = packet;
    }

    /// The answer stays with the route, so a topic that repeats costs its subscribers no ACL check.
    #[inline]
    fn all_may_read(&self, route: &mut Route, topic: &str) -> bool {
        *route.all_may_read.get_or_insert_with(|| {
            route.targets.iter().all(|&(target, _)| match target {
                Target::Session(key) => self.sessions[key].may_read(topic),
                Target::Feed(_) => true,
            })
        })
    }

    /// A QoS 0 message that is for this node's plain subscriptions alone.
    pub(super) fn publish_locally(&mut self, message: &Message<'_>) {
        self.retain(message);
        let route = self.router.lend(message.topic);
        for (target, matches) in route.by_target() {
            if let Target::Session(_) = target {
                self.route_to(target, matches, message, false);
            }
        }
        self.router.give_back(route);
    }

    /// QoS 0 promises nothing, so on a full disk it still goes to those who are listening.
    #[cold]
    fn skip_storing(&mut self, message: &mut Message<'_>, retains: &mut bool) {
        let needs_room =
            *retains && !message.payload.is_empty() && !message.topic.starts_with("$SYS/");
        if message.in_history || needs_room {
            self.count_drop(message.topic.into(), DropCause::StorageFull);
        }
        message.in_history = false;
        if needs_room {
            // The one that it replaces must not pass for the newest.
            self.remove_retained(message.topic);
            *retains = false;
        }
    }

    /// The caller has checked that the session may read the message.
    #[inline]
    fn route_to_session(&mut self, key: SessionKey, matches: &Matches, message: &Message<'_>) {
        let session = &mut self.sessions[key];
        let connection = session.connection;
        if connection.is_none() && !session.is_durable {
            // It is on another node, and ends with its connection there.
            return;
        }
        let Some(terms) = wished_terms(session, matches, message) else {
            return;
        };
        if terms.qos == QoS::AtMostOnce {
            if let Some(connection) = connection {
                self.send_live(connection, key, message, &terms);
            }
            return;
        }
        if let Some(agreed) = &mut session.agreed {
            agreed.backlog.push(message.offset, message.size(), &terms);
            if self.session_rules.overflow() == SlowConsumer::Drop {
                agreed.trim(self.session_rules.backlog_limit());
            }
        }
        let outbox = session.outbox();
        let is_next = outbox.is_idle() && outbox.owed() < self.session_rules.backlog_limit();
        match connection {
            Some(connection) if is_next && self.has_room(connection, key, terms.qos) => {
                let entry = InFlight::new(Source::Log(message.offset), terms, Via::Plain, None);
                self.send(connection, key, message, entry);
            }
            _ => self.enqueue(key, message, &terms),
        }
    }

    #[inline]
    fn enqueue(&mut self, key: SessionKey, message: &Message<'_>, terms: &Terms) {
        let limit = self.backlog_limit();
        let session = &mut self.sessions[key];
        // Its own node knows how far it really is behind.
        let is_elsewhere = session.is_on_another_node();
        let outbox = session.outbox();
        outbox.backlog.push(message.offset, message.size(), terms);
        self.holders.queued += 1;
        if outbox.owed() <= limit {
            return;
        }
        if self.session_rules.overflow() == SlowConsumer::Disconnect {
            return self.overflowed.extend((!is_elsewhere).then_some(key));
        }
        // Under backpressure this is reached only by what cannot be refused, such as a will.
        outbox.backlog.pop();
        if !is_elsewhere {
            self.drop_for_session(key, DropCause::BacklogFull);
            self.touch_session(key);
        }
    }

    /// How long a backlog may be before its oldest message goes.
    #[inline]
    pub(super) fn backlog_limit(&self) -> u64 {
        let rules = &self.session_rules;
        let has_slack = self.is_replica() && rules.overflow() == SlowConsumer::Backpressure;
        rules
            .backlog_limit()
            .saturating_add(if has_slack { BACKPRESSURE_SLACK } else { 0 })
    }

    /// Ending a session publishes messages, so it waits until the command has routed its own.
    #[cold]
    pub(super) fn end_overflowed(&mut self, key: SessionKey) {
        let Some(session) = self.sessions.get(key) else {
            return;
        };
        let why = "the session has reached sessions.max_backlog";
        let dropped = session.backlog_len();
        tracing::warn!(client = ?session.client_id, dropped, "ending a session: {why}");
        self.stats.dropped[DropCause::BacklogFull as usize] += dropped;
        self.evict(key, Reason::QUOTA_EXCEEDED, why);
    }

    /// Whether a message would be owed to a session by its plain subscriptions, or to a group by its
    /// backlog.
    #[inline]
    fn is_queued_for(&self, target: Target, matches: &Matches, message: &Message<'_>) -> bool {
        match target {
            Target::Session(key) => terms_for(&self.sessions[key], matches, message)
                .is_some_and(|terms| terms.qos > QoS::AtMostOnce),
            Target::Feed(key) => self.group_queues(key, message),
        }
    }

    /// Whether a session or a group that `message` is for has no room for it. `count_ahead` says
    /// how many others that one is about to get.
    pub(super) fn would_overflow(
        &mut self,
        message: &Message<'_>,
        mut count_ahead: impl FnMut(Target) -> u64,
    ) -> bool {
        let route = self.router.lend(message.topic);
        let message = &Message {
            in_history: route.in_history,
            ..*message
        };
        let overflows = route.by_target().any(|(target, matches)| {
            let owed = match target {
                Target::Session(key) => self.sessions[key].backlog_len(),
                Target::Feed(key) => self.feeds[key].backlog_len(),
            };
            self.is_queued_for(target, matches, message)
                && owed + count_ahead(target) >= self.session_rules.backlog_limit()
        });
        self.router.give_back(route);
        overflows
    }

    /// Refuses a message that would be owed to a holder who is to get no more.
    #[inline]
    pub(super) fn check_throttle(&mut self, message: &Message<'_>) -> Result<(), Refusal> {
        if self.shortages.throttled.is_empty() {
            return Ok(());
        }
        let route = self.router.lend(message.topic);
        let in_history = route.in_history;
        let is_refused = self.reaches_throttled(
            &route,
            &Message {
                in_history,
                ..*message
            },
        );
        self.router.give_back(route);
        let why = "storage is nearly full, and the subscriber that holds the most would be owed this message";
        if is_refused {
            Err(Refusal::quota(why))
        } else {
            Ok(())
        }
    }

    #[inline]
    fn reaches_throttled(&self, route: &Route, message: &Message<'_>) -> bool {
        let is_owed = |(target, matches): (Target, &Matches)| match target {
            Target::Session(key) => {
                self.shortages
                    .throttled
                    .contains(&self.sessions[key].number)
                    && self.is_queued_for(target, matches, message)
            }
            Target::Feed(key) if self.shortages.throttled.contains(&self.feeds[key].number) => {
                let by_cursor = self.feeds[key].cursor.as_ref().is_some_and(|it| it.is_owed);
                by_cursor && message.in_history && self.candidates(key, 0, message).next().is_some()
                    || self.group_queues(key, message)
            }
            Target::Feed(_) => false,
        };
        !self.shortages.throttled.is_empty() && route.by_target().any(is_owed)
    }

    /// Backlogs are stored only at checkpoints. Recovery matches each later message against the
    /// subscriptions and rights that were stored before it, and later rows take out what was sent.
    pub(super) fn queue_recovered(&mut self, message: &Message<'_>) {
        let route = self.router.lend(message.topic);
        for (target, matches) in route.by_target() {
            match target {
                Target::Session(key) => {
                    let session = &mut self.sessions[key];
                    if let Some(terms) = terms_for(session, matches, message)
                        && terms.qos > QoS::AtMostOnce
                        && session.is_durable
                    {
                        session
                            .outbox()
                            .backlog
                            .push(message.offset, message.size(), &terms);
                    }
                }
                Target::Feed(key) if self.group_queues(key, message) => {
                    (self.feeds[key].backlog).push(
                        message.offset,
                        message.size(),
                        &Terms::default(),
                    );
                }
                Target::Feed(_) => {}
            }
        }
        self.router.give_back(route);
    }
}
