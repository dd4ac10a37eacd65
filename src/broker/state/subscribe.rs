//! Making, changing and ending subscriptions.

use std::sync::Arc;

use super::rows::{self, put_optional};
use super::session::Subscription;
use super::session_memory::subscription_size;
use super::traces::traced_by;
use super::{
    ConsumerKey, Context, Cursor, Event, Filter, Refusal, RouteTarget, SessionKey, State,
    SubscriptionOptions, is_shared,
};
use crate::api::REQUEST_PREFIX;
use crate::mqtt::{QoS, Reason, RetainHandling, Subscribe, Unsubscribe};

/// The MQTT 5 user property that stands for `$replay/<from>/`.
const REPLAY_FROM: &str = "replay-from";
/// A cursor keeps the text of its position, which leading zeros could make any length.
const MAX_POSITION_LEN: usize = 128;
const FEW_SCANS: usize = 16;

/// A subscription that a session may have, and what it has of it so far.
pub(super) struct Authorized {
    pub name: Arc<str>,
    pub existing: Option<Subscription>,
    /// The existing subscription's consumer, or the group that a new one would join.
    pub consumer: Option<ConsumerKey>,
    /// Whether there is a subscription or a group that has had no cursor so far.
    pub is_plain: bool,
}

impl State {
    pub(super) fn subscribe(
        &mut self,
        cx: &mut Context<'_>,
        key: SessionKey,
        request: &Subscribe<'_>,
    ) {
        let from = request.user_property(REPLAY_FROM);
        let (mut reasons, mut why) = (Vec::with_capacity(request.filters.len()), None);
        for &(text, flags) in &request.filters {
            let outcome = Filter::parse(text).and_then(|mut filter| {
                filter.from = filter.from.or(from);
                self.subscribe_to(
                    cx,
                    key,
                    &filter,
                    SubscriptionOptions::new(flags, request.identifier),
                )
            });
            reasons.push(
                outcome.map_or_else(|refusal| refusal.reason, |most| flags.qos.min(most).into()),
            );
            if let Err(refusal) = outcome {
                why.get_or_insert(refusal.why);
                cx.emit(
                    self,
                    Event::Refused("a subscription", key, text, refusal.why),
                );
            }
        }
        cx.emit(
            self,
            Event::SubAck {
                session: key,
                packet_id: request.packet_id,
                reasons: &reasons,
                why,
            },
        );
    }

    pub(super) fn authorize_subscription(
        &self,
        cx: &Context<'_>,
        key: SessionKey,
        filter: &Filter<'_>,
    ) -> Result<Authorized, Refusal> {
        let session = &self.sessions[key];
        self.check_levels(filter.inner, Reason::TOPIC_FILTER_INVALID)?;
        if filter.inner.starts_with(REQUEST_PREFIX) {
            return Err(Refusal::forbidden("no one can subscribe to requests"));
        } else if !session.rights().may_subscribe(filter.inner) {
            return Err(Refusal::forbidden("the ACL denies the whole filter"));
        } else if traced_by(filter.inner).is_some()
            && !session.rights().is_admin()
            && !self.rules.is_format_1
        {
            return Err(Refusal::forbidden("a trace is for admins"));
        } else if filter.from.is_some_and(|it| it.len() > MAX_POSITION_LEN)
            && !self.rules.is_format_1
        {
            return Err(Refusal::invalid_filter(
                "the replay position is longer than 128 bytes",
            ));
        }
        let name = filter.name();
        let (name, existing) = match session.subscriptions.get_key_value(&name) {
            Some((name, existing)) => (name.clone(), Some(*existing)),
            None => (name, None),
        };
        let consumer =
            (existing.and_then(|it| it.consumer)).or_else(|| self.groups.get(&name).copied());
        if existing.is_none() {
            if session.subscriptions.len() >= self.rules.limits.max_subscriptions {
                return Err(Refusal::quota("limits.max_subscriptions is reached"));
            }
            // Joining a group is how its backlog is drained, so it needs no room.
            if session.is_durable && (consumer.is_none() || self.rules.is_format_1) {
                cx.fullness.check()?;
            }
        }
        let has_consumer = consumer.is_some() || filter.from.or(filter.group).is_some();
        let old_size = existing.map_or(0, |it| subscription_size(&name, it.consumer.is_some()));
        self.check_room_in(session, subscription_size(&name, has_consumer) - old_size)?;
        let is_plain =
            consumer.map_or(existing.is_some(), |it| self.consumers[it].cursor.is_none());
        Ok(Authorized {
            name,
            existing,
            consumer,
            is_plain,
        })
    }

    /// Returns the highest QoS that the subscription can have.
    fn subscribe_to(
        &mut self,
        cx: &mut Context<'_>,
        key: SessionKey,
        filter: &Filter<'_>,
        options: SubscriptionOptions,
    ) -> Result<QoS, Refusal> {
        let found = self.authorize_subscription(cx, key, filter)?;
        let was_plain = filter.group.is_none() && found.is_plain;
        let new_cursor = |from| self.new_cursor(cx, filter.inner, from, found.consumer, was_plain);
        let cursor = filter.from.map(new_cursor).transpose()?;
        let cursor = cursor.filter(|new| self.takes_cursor(key, filter, &found, new));
        let Authorized {
            name,
            existing,
            consumer,
            ..
        } = found;
        let asks_plainly = filter.from.is_none() && filter.group.is_none();
        if asks_plainly && consumer.is_none() {
            self.put_subscription(cx, key, name.clone(), Subscription { options, consumer });
        } else {
            // A client that sends a plain SUBSCRIBE after a seek expects every topic that matches.
            if let Some(old) = consumer.and_then(|it| self.consumers[it].cursor.as_mut()) {
                old.is_plain |= asks_plainly && !self.rules.is_format_1;
            }
            self.join_consumer(cx, key, name.clone(), options, consumer, cursor);
        }
        let sends_retained = asks_plainly
            && match options.flags.retain_handling {
                RetainHandling::Always => true,
                RetainHandling::IfNew => existing.is_none(),
                RetainHandling::Never => false,
            };
        if sends_retained && existing.is_some() {
            // The new scan takes the place of any earlier one.
            cx.emit(self, Event::ScanCancelled(key, &name));
        }
        cx.emit(
            self,
            Event::Subscribed {
                session: key,
                name: &name,
                sends_retained,
            },
        );
        Ok(consumer.map_or(QoS::ExactlyOnce, |it| self.consumers[it].max_qos()))
    }

    /// Whether the `<from>` of a SUBSCRIBE takes effect.
    fn takes_cursor(
        &self,
        key: SessionKey,
        filter: &Filter<'_>,
        found: &Authorized,
        new: &Cursor,
    ) -> bool {
        let consumer = found.consumer.map(|it| &self.consumers[it]);
        if filter.group.is_some() && self.rules.is_format_1 {
            return consumer.is_none();
        } else if filter.group.is_none() {
            // A session's own cursor moves when `<from>` changes.
            return (consumer.and_then(|it| it.cursor.as_ref()))
                .is_none_or(|old| old.from != new.from);
        }
        // A group is placed by the first member who may read some of it, whoever joined earlier. What
        // it was owed before its members lost their rights is still owed.
        let may_read = |key: SessionKey| self.sessions[key].rights().may_read_some_of(filter.inner);
        found.existing.is_none()
            && may_read(key)
            && consumer.is_none_or(|group| {
                group.cursor.is_none()
                    && group.oldest().is_none()
                    && !group.members.iter().any(|&(it, _)| may_read(it))
            })
    }

    /// Makes the session a member of a consumer, which is made if need be, and given `cursor` if any.
    pub(super) fn join_consumer(
        &mut self,
        cx: &mut Context<'_>,
        session: SessionKey,
        name: Arc<str>,
        options: SubscriptionOptions,
        consumer: Option<ConsumerKey>,
        cursor: Option<Cursor>,
    ) -> ConsumerKey {
        let key = consumer.unwrap_or_else(|| {
            let number = self.next_number(cx);
            self.add_consumer(cx, number, name.clone())
        });
        let (consumer, is_moved) = (&mut self.consumers[key], cursor.is_some());
        if is_moved {
            consumer.cursor = cursor;
            consumer.version += 1;
        }
        consumer.is_stored |= self.sessions[session].is_stored;
        // The consumer's row must come before the subscription's, which refers to it.
        self.store_consumer_now(cx, key);
        if self.sessions[session].subscriptions.contains_key(&name) {
            self.cancel_scan(cx, session, &name);
        }
        self.put_subscription(
            cx,
            session,
            name,
            Subscription {
                options,
                consumer: Some(key),
            },
        );
        if is_moved {
            cx.emit(self, Event::CursorMoved(key));
        }
        self.review_cursor(cx, key);
        cx.emit(self, Event::ConsumerChanged(key));
        key
    }

    fn cancel_scan(&mut self, cx: &mut Context<'_>, key: SessionKey, name: &str) {
        // Each cancellation may store all the others again. So of many, those that have ended are left
        // for the connection's next report to take out, or for `resume_outbox`.
        let outbox = self.sessions[key].outbox.as_mut();
        let outbox = outbox.filter(|it| it.scans.len() <= FEW_SCANS || self.rules.is_format_1);
        if outbox.is_some_and(|it| it.cancel_scan(name)) {
            self.outbox_changed(cx, key);
        }
        cx.emit(self, Event::ScanCancelled(key, name));
    }

    pub(super) fn put_subscription(
        &mut self,
        cx: &mut Context<'_>,
        key: SessionKey,
        name: Arc<str>,
        new: Subscription,
    ) {
        let session = &mut self.sessions[key];
        if session.is_stored {
            let mut row = Vec::new();
            new.options.encode(&mut row);
            put_optional(&mut row, new.consumer.map(|it| self.consumers[it].number));
            let row_key = rows::key(session.number, name.as_bytes());
            cx.journal.put(rows::SUBSCRIPTIONS, &row_key, &row);
        }
        let old = session.subscriptions.insert(name.clone(), new);
        let size_of = |it: Subscription| subscription_size(&name, it.consumer.is_some());
        let (added, removed) = (size_of(new), old.map_or(0, size_of));
        session.subscription_bytes = session.subscription_bytes + added - removed;
        self.session_memory = self.session_memory + added - removed;
        match old {
            Some(old) if old.consumer != new.consumer => self.unroute(cx, key, &name, old),
            Some(_) => {}
            None => {
                self.subscriptions += 1;
                self.traces.add(&name, key);
            }
        }
        let Some(consumer) = new.consumer else {
            return self
                .router
                .add(&name, RouteTarget::Session(key), Some(new.options));
        };
        if self.consumers[consumer].is_plain() && !is_shared(&name) {
            let options = SubscriptionOptions {
                skips_history: true,
                ..new.options
            };
            self.router
                .add(&name, RouteTarget::Session(key), Some(options));
        }
        let members = &mut self.consumers[consumer].members;
        let number_of = |key| self.sessions[key].number;
        match members.binary_search_by_key(&number_of(key), |&(member, _)| number_of(member)) {
            Ok(index) => members[index].1 = new.options,
            Err(index) => {
                members.insert(index, (key, new.options));
                self.sessions[key].consumers.push(consumer);
                self.readers_changed(cx, consumer, false);
            }
        }
    }

    pub(super) fn unsubscribe(
        &mut self,
        cx: &mut Context<'_>,
        key: SessionKey,
        request: &Unsubscribe<'_>,
    ) {
        let unsubscribe = |text: &&str| match Filter::parse(text) {
            Ok(filter) if self.remove_subscription(cx, key, &filter.name()) => Reason::SUCCESS,
            _ => Reason::NO_SUBSCRIPTION_EXISTED,
        };
        let reasons: Vec<_> = request.filters.iter().map(unsubscribe).collect();
        cx.emit(
            self,
            Event::UnsubAck {
                session: key,
                packet_id: request.packet_id,
                reasons: &reasons,
            },
        );
    }

    /// Returns false if there was no such subscription. What is queued or in flight still arrives.
    pub(super) fn remove_subscription(
        &mut self,
        cx: &mut Context<'_>,
        key: SessionKey,
        name: &str,
    ) -> bool {
        let session = &mut self.sessions[key];
        let Some(old) = session.subscriptions.remove(name) else {
            return false;
        };
        if session.is_stored {
            (cx.journal).delete(
                rows::SUBSCRIPTIONS,
                &rows::key(session.number, name.as_bytes()),
            );
        }
        let size = subscription_size(name, old.consumer.is_some());
        session.subscription_bytes -= size;
        self.session_memory -= size;
        // A session that once had many subscriptions must not keep their room uncounted.
        if session.subscriptions.len() < session.subscriptions.capacity() / 4 {
            session.subscriptions.shrink_to_fit();
        }
        self.subscriptions -= 1;
        self.traces.remove(name, key);
        self.cancel_scan(cx, key, name);
        self.unroute(cx, key, name, old);
        true
    }

    /// Takes a subscription that has ended out of the router and out of its consumer.
    fn unroute(&mut self, cx: &mut Context<'_>, key: SessionKey, name: &str, old: Subscription) {
        if !is_shared(name) {
            self.router.remove(name, RouteTarget::Session(key));
        }
        let Some(consumer) = old.consumer else { return };
        let (session, left) = (&mut self.sessions[key], &mut self.consumers[consumer]);
        session.consumers.retain(|&other| other != consumer);
        left.members.retain(|(member, _)| *member != key);
        if self.is_recovering {
            // The rows that follow say what became of the consumer.
        } else if left.members.is_empty() && left.standing.is_none() {
            self.remove_consumer(cx, consumer);
        } else {
            if session.link.is_some() {
                let (number, groups) = (session.number, &mut session.left_groups);
                groups.retain(|&it| it != consumer);
                groups.push(consumer);
                groups.retain(|&it| {
                    self.consumers
                        .get(it)
                        .is_some_and(|it| it.has_assigned_to(number))
                });
            }
            self.review_cursor(cx, consumer);
            self.readers_changed(cx, consumer, false);
        }
    }
}
