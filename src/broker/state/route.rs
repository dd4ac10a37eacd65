//! A message's way into the log, and into the backlog of everyone who is owed it.

use super::{
    ConsumerKey, Context, DeliveryOptions, DropCause, Event, Matches, Refusal, Route, RouteTarget,
    Session, SessionKey, State, is_store_topic,
};
use crate::config::SlowConsumer;
use crate::log::{Message, Offset};
use crate::mqtt::QoS;

impl Session {
    /// How the session gets a message by these subscriptions, if it wants it. Its rights are not checked.
    #[inline(always)]
    pub fn options_for(&self, matches: &Matches, message: &Message<'_>) -> Option<DeliveryOptions> {
        if let [(_, Some(only))] = *matches {
            return (!only.declines(message, self.number))
                .then(|| DeliveryOptions::of(message, only));
        }
        DeliveryOptions::of_all(message, || {
            let all = matches.iter().filter_map(|(_, options)| options.as_ref());
            all.filter(|options| !options.declines(message, self.number))
        })
    }
}

impl State {
    /// Logs, retains and routes a message. Returns its offset if it is in history.
    #[inline]
    pub(super) fn publish(
        &mut self,
        cx: &mut Context<'_>,
        message: &Message<'_>,
    ) -> Option<Offset> {
        self.route(
            cx,
            message,
            message.retain && !is_store_topic(message.topic),
        )
    }

    /// Publishes a message without retaining it, whatever its flag says.
    pub fn announce(&mut self, cx: &mut Context<'_>, message: &Message<'_>) {
        self.route(cx, message, false);
    }

    #[inline]
    fn route(
        &mut self,
        cx: &mut Context<'_>,
        message: &Message<'_>,
        mut retains: bool,
    ) -> Option<Offset> {
        let route = self.take_route(message.topic);
        let mut message = *message;
        if message.topic.starts_with("$SYS/") {
            message.qos = 0;
        }
        if self.review.is_some() && (message.qos > 0 || route.has_consumers) {
            self.update_rights_for(cx, &route, message.topic);
        }
        message.in_history = route.in_history;
        message.owed = match message.qos {
            0 => self.any_bridge_wants(&route, &message),
            _ => route.may_queue,
        };
        if message.qos == 0 && cx.fullness.check().is_err() {
            self.skip_storing(cx, &mut message, &mut retains);
        } else if message.qos == 0 && self.reaches_throttled(&route, &message) {
            self.skip_storing(cx, &mut message, &mut false);
        }
        if message.in_history || message.owed {
            message.offset = cx.journal.append(&message);
            message.time = cx.journal.time();
        }
        if retains {
            self.retain(cx, &message);
        }
        cx.with_events(self, |events, view| {
            events.published(view, &route, &message)
        });
        if message.owed || route.has_consumers {
            self.queue(cx, &route, &message);
        }
        self.router.put_back(route);
        message.in_history.then_some(message.offset)
    }

    /// Takes a route out of the cache, with what it says about rights up to date. A topic that
    /// repeats so costs its subscribers no check of the ACL.
    #[inline(always)]
    pub(super) fn take_route(&mut self, topic: &str) -> Box<Route> {
        let mut route = self.router.take(topic);
        if route.all_may_read.is_none() {
            route.all_may_read = Some(self.all_may_read(&route, topic));
        }
        route
    }

    fn all_may_read(&self, route: &Route, topic: &str) -> bool {
        route.targets.iter().all(|&(target, _)| match target {
            RouteTarget::Session(key) => self.sessions[key].may_read(topic),
            RouteTarget::Consumer(_) => true,
        })
    }

    /// Finds a route without the cache.
    pub fn route_of(&self, topic: &str) -> Route {
        self.router.find(topic)
    }

    /// QoS 0 promises nothing, so on a full disk it still goes to those who are listening.
    #[cold]
    fn skip_storing(
        &mut self,
        cx: &mut Context<'_>,
        message: &mut Message<'_>,
        retains: &mut bool,
    ) {
        let needs_room =
            *retains && !message.payload.is_empty() && !message.topic.starts_with("$SYS/");
        if message.in_history || message.owed || needs_room {
            cx.emit(
                self,
                Event::Dropped {
                    whose: &message.topic.into(),
                    cause: DropCause::StorageFull,
                    count: 1,
                },
            );
        }
        (message.in_history, message.owed) = (false, false);
        if needs_room {
            self.remove_outdated(cx, message.topic);
            *retains = false;
        }
    }

    /// Notes a message with every durable session and consumer that is to get it.
    ///
    /// Backlogs are stored only at checkpoints, so recovery calls this too, for each later message.
    /// The subscriptions and rights that it goes by were stored before the message, and later rows
    /// take out what was sent.
    pub(super) fn queue(&mut self, cx: &mut Context<'_>, route: &Route, message: &Message<'_>) {
        for (target, matches) in route.by_target() {
            match target {
                RouteTarget::Session(key) => {
                    let session = &mut self.sessions[key];
                    if message.owed
                        && session.is_durable
                        && (route.all_may_read == Some(true) || session.may_read(message.topic))
                        && let Some(options) = &session.options_for(matches, message)
                        && options.qos > QoS::AtMostOnce
                    {
                        (session.outbox_mut().backlog).push(
                            message.offset,
                            message.size(),
                            options,
                        );
                        if self.rules.sessions.max_backlog.is_some() {
                            self.limit_backlog(cx, key);
                        }
                    }
                }
                RouteTarget::Consumer(key) => self.queue_for_consumer(cx, key, message),
            }
        }
    }

    /// Applies `sessions.slow_consumer` to a backlog that has just grown by one.
    fn limit_backlog(&mut self, cx: &mut Context<'_>, key: SessionKey) {
        let limit = self.backlog_limit();
        let session = &mut self.sessions[key];
        // Only its connection knows how far behind a session with a link really is.
        let may_have_link = session.link.is_some() || self.is_recovering && !self.mode.logs_links;
        let outbox = session.outbox_mut();
        match self.rules.sessions.overflow() {
            _ if outbox.owed() <= limit => {}
            SlowConsumer::Drop if may_have_link && self.rules.is_format_1 => outbox.backlog.pop(),
            _ if may_have_link => {}
            SlowConsumer::Disconnect => cx.emit(self, Event::Overflowed(key)),
            // Under backpressure this is reached only by what cannot be refused, such as a will.
            SlowConsumer::Drop | SlowConsumer::Backpressure => self.drop_oldest(cx, key),
        }
    }

    /// Drops what a session gained past its limit since its last report, now that no other will come.
    pub(super) fn trim_backlog(&mut self, cx: &mut Context<'_>, key: SessionKey) {
        let (drops, limit) = (
            self.rules.sessions.overflow() == SlowConsumer::Drop,
            self.backlog_limit(),
        );
        let is_over = |state: &Self| {
            state.sessions[key]
                .outbox
                .as_ref()
                .is_some_and(|it| it.owed() > limit && !it.backlog.is_empty())
        };
        if drops && is_over(self) {
            while is_over(self) {
                self.drop_oldest(cx, key);
            }
            self.outbox_changed(cx, key);
        }
    }

    #[cold]
    pub(super) fn drop_oldest(&mut self, cx: &mut Context<'_>, key: SessionKey) {
        let outbox = self.sessions[key].outbox_mut();
        outbox.backlog.pop();
        outbox.dropped += 1;
        self.touch_session(key);
        let whose = &self.sessions[key].client_id;
        cx.emit(
            self,
            Event::Dropped {
                whose,
                cause: DropCause::BacklogFull,
                count: 1,
            },
        );
    }

    fn queue_for_consumer(
        &mut self,
        cx: &mut Context<'_>,
        key: ConsumerKey,
        message: &Message<'_>,
    ) {
        let consumer = &self.consumers[key];
        if consumer.bridge.is_some() {
            self.queue_for_bridge(cx, key, message);
        } else if consumer.cursor.is_some() && message.in_history {
            self.match_cursor(cx, key, message);
        } else if self.group_queues(key, message) {
            self.queue_for_group(cx, key, message);
        } else if consumer.is_shared() && consumer.is_plain() {
            self.choose_live_member(cx, key, message);
        }
    }

    /// How long a backlog may be before its oldest message goes.
    #[inline]
    pub fn backlog_limit(&self) -> u64 {
        let rules = &self.rules.sessions;
        match rules.overflow() {
            SlowConsumer::Backpressure => rules
                .backlog_limit()
                .saturating_add(self.mode.backlog_slack),
            SlowConsumer::Drop | SlowConsumer::Disconnect => rules.backlog_limit(),
        }
    }

    /// Whether a message would be owed to a session by its plain subscriptions, or to a group by its
    /// backlog.
    pub fn would_queue(
        &self,
        target: RouteTarget,
        matches: &Matches,
        message: &Message<'_>,
    ) -> bool {
        match target {
            RouteTarget::Session(key) => {
                let session = &self.sessions[key];
                let options = session.options_for(matches, message);
                options.is_some_and(|it| it.qos > QoS::AtMostOnce)
                    && session.may_read(message.topic)
            }
            RouteTarget::Consumer(key) => {
                let is_served = !self.consumers[key].is_named_bridge() && message.qos > 0;
                self.group_queues(key, message) || is_served && self.bridge_wants(key, message)
            }
        }
    }

    /// Refuses a message that would be owed to a holder who is to get no more.
    #[inline]
    pub(super) fn check_throttle(&self, message: &Message<'_>) -> Result<(), Refusal> {
        if !self.throttled().is_empty() {
            let route = self.route_of(message.topic);
            if self.reaches_throttled(
                &route,
                &Message {
                    in_history: route.in_history,
                    ..*message
                },
            ) {
                return Err(Refusal::quota(
                    "storage is nearly full, and the subscriber that holds the most would be owed this message",
                ));
            }
        }
        Ok(())
    }

    #[inline]
    fn reaches_throttled(&self, route: &Route, message: &Message<'_>) -> bool {
        let throttled = self.throttled();
        let is_owed = |(target, matches): (RouteTarget, &Matches)| match target {
            RouteTarget::Session(key) => {
                throttled.contains(&self.sessions[key].number)
                    && self.would_queue(target, matches, message)
            }
            RouteTarget::Consumer(key) if throttled.contains(&self.consumers[key].number) => {
                let by_cursor = (self.consumers[key].cursor.as_ref()).is_some_and(|it| it.is_owed);
                by_cursor && message.in_history && self.wants(key, message)
                    || self.group_queues(key, message)
                    || self.bridge_wants(key, message)
            }
            RouteTarget::Consumer(_) => false,
        };
        !throttled.is_empty() && route.by_target().any(is_owed)
    }
}
