//! Making, changing and ending subscriptions.

use std::sync::Arc;

use super::Core;
use super::command::Command;
use super::cursor::Cursor;
use super::filter::{Filter, is_shared};
use super::keys::{ConnectionKey, FeedKey, SessionKey};
use super::output::Lane;
use super::publish::Refusal;
use super::router::Target;
use super::rows::{self, put_optional};
use super::session::{Session, Subscription};
use super::terms::Wishes;
use crate::api::REQUEST_PREFIX;
use crate::mqtt::{Reason, RetainHandling, Subscribe, Unsubscribe, encode};

/// The MQTT 5 user property that stands for `$replay/<from>/`.
const REPLAY_FROM: &str = "replay-from";

impl Core {
    pub(super) fn on_subscribe(
        &mut self,
        key: ConnectionKey,
        session: SessionKey,
        request: &mut Subscribe<'_>,
    ) {
        if self.connections[key].is_bridge {
            for (filter, options) in &mut request.filters {
                options.no_local = !is_shared(filter);
                options.retain_as_published = true;
            }
        }
        self.propose(Command::Subscribe { session, request });
    }

    pub(super) fn apply_subscribe(&mut self, key: SessionKey, request: &Subscribe<'_>) {
        let from = request.user_property(REPLAY_FROM);
        let mut reasons = Vec::with_capacity(request.filters.len());
        let mut why = None;
        for &(text, options) in &request.filters {
            let id = request.identifier;
            let outcome = Filter::parse(text).and_then(|mut filter| {
                filter.from = filter.from.or(from);
                self.subscribe(key, &filter, Wishes::new(options, id))
            });
            reasons.push(outcome.map_or_else(|refusal| refusal.reason, |()| options.qos.into()));
            if let Err(refusal) = outcome {
                why.get_or_insert(refusal.why);
                self.log_session_refusal("a subscription", key, text, refusal);
            }
        }
        self.answer(key, Lane::Barrier, |out, peer| {
            encode::suback(out, peer, request.packet_id, &reasons, why);
        });
    }

    /// Returns the subscription's name, and the subscription if the session has it already.
    fn vet_subscription(
        &self,
        key: SessionKey,
        filter: &Filter<'_>,
    ) -> Result<(Arc<str>, Option<Subscription>), Refusal> {
        let session = &self.sessions[key];
        self.check_levels(filter.inner, Reason::TOPIC_FILTER_INVALID)?;
        if filter.inner.starts_with(REQUEST_PREFIX) {
            return Err(Refusal::forbidden("no one can subscribe to requests"));
        }
        if !session.rights.may_subscribe(filter.inner) {
            return Err(Refusal::forbidden("the ACL denies the whole filter"));
        }
        let name = filter.name();
        if let Some((name, existing)) = session.subscriptions.get_key_value(&name) {
            return Ok((name.clone(), Some(*existing)));
        }
        if session.subscriptions.len() >= self.limits.max_subscriptions {
            return Err(Refusal::quota("limits.max_subscriptions is reached"));
        }
        // Joining a group is how its backlog is drained, so it needs no room.
        if session.is_durable && !self.groups.contains_key(&name) {
            self.check_space()?;
        }
        Ok((name, None))
    }

    fn subscribe(
        &mut self,
        key: SessionKey,
        filter: &Filter<'_>,
        wishes: Wishes,
    ) -> Result<(), Refusal> {
        let (name, existing) = self.vet_subscription(key, filter)?;
        let feed = self.feed_of(&name, existing);
        let may_read = |key: SessionKey| self.sessions[key].rights.may_read_some_of(filter.inner);
        // A group is placed by the first member who may read some of it, whoever joined earlier.
        let founds_group = filter.group.is_some()
            && existing.is_none()
            && may_read(key)
            && feed
                .is_none_or(|feed| !self.feeds[feed].members.iter().any(|&(it, _)| may_read(it)));
        let was_plain = filter.group.is_none() && self.is_plain(feed, existing);
        let cursor = (filter
            .from
            .map(|from| self.new_cursor(filter.inner, from, feed, was_plain)))
        .transpose()?;
        if feed.is_none() && cursor.is_none() && filter.group.is_none() {
            self.subscribe_plainly(key, name, wishes, existing.is_none());
            return Ok(());
        }
        let cursor =
            cursor.filter(
                |new| match (filter.group, feed.map(|feed| &self.feeds[feed])) {
                    // What it was owed before its members lost their rights is still owed.
                    (Some(_), feed) => {
                        founds_group
                            && feed.is_none_or(|it| it.cursor.is_none() && it.oldest().is_none())
                    }
                    // A session's own cursor moves when `<from>` changes.
                    (None, feed) => feed
                        .and_then(|it| it.cursor.as_ref())
                        .is_none_or(|old| old.from != new.from),
                },
            );
        // A client that sends a plain SUBSCRIBE after a seek expects every topic that matches.
        if let Some(feed) = feed.filter(|_| filter.from.is_none() && filter.group.is_none()) {
            self.feeds[feed]
                .cursors_mut()
                .for_each(|cursor| cursor.is_plain = true);
        }
        let feed = self.subscribe_to_feed(key, name.clone(), wishes, feed, cursor);
        self.release_cursor(feed);
        if filter.from.is_none() && filter.group.is_none() {
            self.send_retained(key, name, wishes, false);
        }
        Ok(())
    }

    /// Whether there is a subscription or a group that has had no cursor so far.
    fn is_plain(&self, feed: Option<FeedKey>, existing: Option<Subscription>) -> bool {
        feed.map_or(existing.is_some(), |feed| self.feeds[feed].cursor.is_none())
    }

    /// Puts a subscription's cursor at `filter.from`, and makes the subscription if need be.
    pub(super) fn seek(
        &mut self,
        key: SessionKey,
        filter: &Filter<'_>,
        wishes: Wishes,
    ) -> Result<FeedKey, Refusal> {
        let (name, existing) = self.vet_subscription(key, filter)?;
        let (feed, from) = (
            self.feed_of(&name, existing),
            filter.from.unwrap_or("earliest"),
        );
        let mut cursor =
            self.new_cursor(filter.inner, from, feed, self.is_plain(feed, existing))?;
        // The client's next SUBSCRIBE, with the `<from>` that it always sends, must not undo this.
        if let Some(old) = feed.and_then(|feed| self.feeds[feed].cursor.as_ref()) {
            cursor.from = old.from.clone();
        }
        let wishes = existing.map_or(wishes, |existing| existing.wishes);
        let is_new = feed.is_none() && filter.group.is_none();
        let feed = self.subscribe_to_feed(key, name, wishes, feed, Some(cursor));
        if is_new && self.sessions[key].connection.is_some() {
            self.hold_cursor(feed);
        }
        Ok(feed)
    }

    fn feed_of(&self, name: &str, existing: Option<Subscription>) -> Option<FeedKey> {
        (existing.and_then(|existing| existing.feed)).or_else(|| self.groups.get(name).copied())
    }

    fn subscribe_plainly(&mut self, key: SessionKey, name: Arc<str>, wishes: Wishes, is_new: bool) {
        let subscription = Subscription { wishes, feed: None };
        self.put_subscription(key, name.clone(), subscription);
        self.send_retained(key, name, wishes, is_new);
    }

    fn send_retained(&mut self, key: SessionKey, name: Arc<str>, wishes: Wishes, is_new: bool) {
        let wants_retained = match wishes.options.retain_handling {
            RetainHandling::Always => true,
            RetainHandling::IfNew => is_new,
            RetainHandling::Never => false,
        };
        if !wants_retained || self.sessions[key].connection.is_none() {
            return;
        }
        if !is_new {
            self.cancel_scan(key, &name);
        }
        if let Some(scan) = self.start_scan(name, wishes) {
            self.sessions[key].outbox().scans.push_back(scan);
            self.touch_session(key);
            if let Session {
                is_durable: true,
                connection: Some(connection),
                ..
            } = self.sessions[key]
            {
                // SUBACK promises the retained messages too.
                let ticket = self.progress_ticket(key);
                self.write(connection, Lane::Barrier, ticket, |_, _| {});
            }
        }
    }

    fn cancel_scan(&mut self, key: SessionKey, filter: &str) {
        if let Some(outbox) = &mut self.sessions[key].outbox
            && !outbox.scans.is_empty()
        {
            outbox.scans.retain(|scan| &*scan.filter != filter);
            self.touch_session(key);
        }
    }

    fn subscribe_to_feed(
        &mut self,
        key: SessionKey,
        name: Arc<str>,
        wishes: Wishes,
        feed: Option<FeedKey>,
        cursor: Option<Cursor>,
    ) -> FeedKey {
        let feed = feed.unwrap_or_else(|| {
            let number = self.next_number();
            self.add_feed(number, name.clone())
        });
        if cursor.is_some() {
            self.feeds[feed].cursor = cursor;
            self.feeds[feed].version += 1;
            if self.is_replica() {
                self.agree_on_cursor(key, feed);
            }
        }
        self.feeds[feed].is_stored |= self.sessions[key].is_stored;
        // The feed's row must come before the subscription's, which refers to it.
        self.store_changed_feed(feed);
        self.cancel_scan(key, &name);
        let subscription = Subscription {
            wishes,
            feed: Some(feed),
        };
        self.put_subscription(key, name, subscription);
        self.review_cursor(feed);
        self.wake_members(feed);
        feed
    }

    pub(super) fn put_subscription(&mut self, key: SessionKey, name: Arc<str>, new: Subscription) {
        let session = &mut self.sessions[key];
        if session.is_stored {
            let mut row = Vec::new();
            new.wishes.encode(&mut row);
            put_optional(&mut row, new.feed.map(|feed| self.feeds[feed].number));
            let row_key = rows::key(session.number, name.as_bytes());
            self.journal.put(rows::SUBSCRIPTIONS, &row_key, &row);
        }
        match session.subscriptions.insert(name.clone(), new) {
            Some(old) if old.feed != new.feed => self.detach(key, &name, old),
            Some(_) => {}
            None => self.stats.subscriptions += 1,
        }
        let Some(feed) = new.feed else {
            return (self.router).add(&name, Target::Session(key), Some(new.wishes));
        };
        if self.feeds[feed].is_plain() && !self.feeds[feed].is_shared() {
            let wishes = Wishes {
                skips_history: true,
                ..new.wishes
            };
            self.router.add(&name, Target::Session(key), Some(wishes));
        }
        let members = &mut self.feeds[feed].members;
        let number_of = |key| self.sessions[key].number;
        match members.binary_search_by_key(&number_of(key), |&(member, _)| number_of(member)) {
            Ok(index) => members[index].1 = new.wishes,
            Err(index) => {
                members.insert(index, (key, new.wishes));
                self.sessions[key].feeds.push(feed);
                self.readers_changed(feed);
            }
        }
    }

    pub(super) fn apply_unsubscribe(&mut self, key: SessionKey, request: &Unsubscribe<'_>) {
        let unsubscribe = |text: &&str| match Filter::parse(text) {
            Ok(filter) if self.remove_subscription(key, &filter.name()) => Reason::SUCCESS,
            _ => Reason::NO_SUBSCRIPTION_EXISTED,
        };
        let reasons: Vec<_> = request.filters.iter().map(unsubscribe).collect();
        self.answer(key, Lane::Barrier, |out, peer| {
            encode::unsuback(out, peer, request.packet_id, &reasons, None);
        });
    }

    /// False if there was none. What is queued or in flight still arrives.
    pub(super) fn remove_subscription(&mut self, key: SessionKey, name: &str) -> bool {
        let session = &mut self.sessions[key];
        let Some(old) = session.subscriptions.remove(name) else {
            return false;
        };
        if session.is_stored {
            (self.journal).delete(
                rows::SUBSCRIPTIONS,
                &rows::key(session.number, name.as_bytes()),
            );
        }
        self.stats.subscriptions -= 1;
        self.cancel_scan(key, name);
        self.detach(key, name, old);
        true
    }

    fn detach(&mut self, key: SessionKey, name: &str, old: Subscription) {
        if !is_shared(name) {
            self.router.remove(name, Target::Session(key));
        }
        let Some(feed) = old.feed else { return };
        self.sessions[key].feeds.retain(|&other| other != feed);
        let members = &mut self.feeds[feed].members;
        members.retain(|(member, _)| *member != key);
        let is_empty = members.is_empty();
        self.readers_changed(feed);
        if self.durability.is_recovering {
            // The rows that follow say what became of the feed.
        } else if is_empty {
            self.remove_feed(feed);
        } else {
            self.review_cursor(feed);
            // What was parked for this member may now be for nobody.
            self.wake_members(feed);
            self.rest_if_unattended(feed);
            self.note_other_lender(feed);
        }
    }

    pub(super) fn readers_changed(&mut self, feed: FeedKey) {
        self.feeds[feed].forget_readers();
        self.rights_changes += u64::from(self.feeds[feed].is_shared());
        self.note_unkept(feed);
    }
}
