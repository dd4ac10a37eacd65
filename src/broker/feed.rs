//! Feeds: streams of messages that keep their own place and have members.
//!
//! A shared subscription is a feed with a backlog, a consumer group is one with a cursor, and a
//! replay subscription is a consumer group whose only member is its session.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Core;
use super::backlog::Backlog;
use super::cursor::Cursor;
use super::deliver::PACED_BYTES;
use super::drops::DropCause;
use super::fetch::{Fetch, Page, Requester, query_offsets};
use super::filter::{inner_of, is_shared};
use super::keys::{ConnectionKey, FeedKey, SessionKey};
use super::outbox::{Progress, SEARCH_EFFORT, TURN_EFFORT};
use super::router::Target;
use super::rows;
use super::terms::{Terms, Wishes};
use super::window::{InFlight, Source, Via};
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::log::{Message, Offset};
use crate::mqtt::QoS;

pub struct Feed {
    pub number: u64,
    /// Its members' name for the subscription.
    pub name: Arc<str>,
    pub filter: Arc<str>,
    /// It has a row in the log, having had a durable member.
    pub is_durable: bool,
    pub is_dirty: bool,
    pub members: Vec<(SessionKey, Wishes)>,
    /// The member that is asked first.
    turn: usize,
    pub cursor: Option<Cursor>,
    pub backlog: Backlog,
    /// In flight to a member at QoS 1, each with whether it follows a gap in history.
    lent: BTreeMap<Offset, bool>,
    /// Lent to a member that left. These go out first.
    returned: BTreeMap<Offset, bool>,
    pub fetch: Fetch,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Offer {
    Taken,
    /// No member may have it.
    Skipped,
    /// Those who may have it are away or have no room.
    Later,
}

impl Feed {
    /// Whether a new message that no member can take goes into the backlog.
    pub fn queues(&self) -> bool {
        self.cursor.is_none()
            && self
                .members
                .iter()
                .any(|(_, w)| w.options.qos > QoS::AtMostOnce)
    }

    pub fn backlog_len(&self) -> u64 {
        self.backlog.len() + (self.lent.len() + self.returned.len()) as u64
    }

    /// What is owed apart from the backlog.
    pub fn unacknowledged(&self) -> impl Iterator<Item = Offset> {
        self.lent.keys().chain(self.returned.keys()).copied()
    }

    fn next_owed(&self) -> Option<Offset> {
        (self.returned.keys().next().copied()).or(self.backlog.front().map(|(offset, _)| offset))
    }

    /// Whether it holds a page, or waits for one.
    pub fn is_reading(&self) -> bool {
        let cursor = self.cursor.as_ref();
        self.fetch.is_in_use() || cursor.is_some_and(|cursor| cursor.fetch.is_in_use())
    }

    pub fn is_lagging(&self) -> bool {
        self.next_owed().is_some() || self.cursor.as_ref().is_some_and(|cursor| !cursor.is_live)
    }

    pub fn encode(&self, next_offset: Offset) -> Vec<u8> {
        let mut out = Vec::new();
        out.put_str(&self.name);
        out.put_varint(
            self.backlog
                .front()
                .map_or(next_offset, |(offset, _)| offset),
        );
        let unacknowledged: BTreeMap<_, _> = self.lent.iter().chain(&self.returned).collect();
        out.put_varint(unacknowledged.len() as u64);
        let mut last = 0;
        for (&offset, &after_gap) in unacknowledged {
            let step = offset - std::mem::replace(&mut last, offset);
            out.put_varint(step << 1 | u64::from(after_gap));
        }
        if let Some(cursor) = &self.cursor {
            cursor.encode(next_offset, &mut out);
        }
        out
    }

    /// Reads what follows the name. No member is connected, so all that was lent has come back.
    pub fn restore(&mut self, input: &mut Decoder<'_>) -> Result<(), Malformed> {
        self.backlog.discard_below(input.varint()?);
        self.returned.clear();
        let mut offset: Offset = 0;
        for _ in 0..input.varint()? {
            let entry = input.varint()?;
            offset = offset.saturating_add(entry >> 1);
            self.returned.insert(offset, entry & 1 == 1);
        }
        self.cursor = (!input.is_empty())
            .then(|| Cursor::decode(input))
            .transpose()?;
        Ok(())
    }
}

impl Core {
    pub(super) fn add_feed(&mut self, number: u64, name: Arc<str>) -> FeedKey {
        let filter: Arc<str> = inner_of(&name).into();
        let key = self.feeds.insert(Feed {
            number,
            name: name.clone(),
            filter: filter.clone(),
            is_durable: false,
            is_dirty: false,
            members: Vec::new(),
            turn: 0,
            cursor: None,
            backlog: Backlog::default(),
            lent: BTreeMap::new(),
            returned: BTreeMap::new(),
            fetch: Fetch::default(),
        });
        self.router.add(&filter, Target::Feed(key), None);
        if is_shared(&name) {
            self.groups.insert(name, key);
        }
        key
    }

    pub(super) fn remove_feed(&mut self, key: FeedKey) {
        let feed = self.feeds.remove(key);
        self.router.remove(&feed.filter, Target::Feed(key));
        if self.groups.get(&feed.name) == Some(&key) {
            self.groups.remove(&feed.name);
        }
        if feed.is_durable {
            rows::delete_backlog(&mut self.journal, feed.number, &feed.backlog);
            self.journal
                .delete(rows::FEEDS, &rows::key(feed.number, &[]));
        }
    }

    pub(super) fn wake_members(&mut self, key: FeedKey) {
        for index in 0..self.feeds[key].members.len() {
            let (session, _) = self.feeds[key].members[index];
            self.sessions[session].has_lagging_feed = true;
            self.wake_session(session);
        }
    }

    pub(super) fn route_to_feed(&mut self, key: FeedKey, message: &Message<'_>) {
        let feed = &self.feeds[key];
        let is_behind = feed.next_owed().is_some();
        if feed.cursor.is_some() {
            return self.route_to_cursor(key, message, is_behind);
        }
        let can_wait = message.qos > 0 && feed.queues();
        if !can_wait {
            return self.send_live_to_group(key, message);
        }
        let limit = self.session_rules.max_backlog;
        if !is_behind
            && feed.backlog_len() < limit
            && self.offer(key, message, Via::Plain) != Offer::Later
        {
            return self.touch_feed(key);
        }
        let feed = &mut self.feeds[key];
        feed.backlog.push(message.offset, &Terms::default());
        if feed.backlog_len() > limit {
            // Whatever the policy: one full backlog is no reason to end every member's session.
            feed.backlog.pop();
            let name = feed.name.clone();
            self.count_drop(name, DropCause::BacklogFull);
            self.touch_feed(key);
        }
        if !is_behind {
            self.wake_members(key);
        }
    }

    /// The members that may have `message`, starting with the one whose turn it is.
    fn candidates(
        &self,
        key: FeedKey,
        message: &Message<'_>,
    ) -> impl Iterator<Item = (usize, Option<ConnectionKey>)> {
        let Feed { members, turn, .. } = &self.feeds[key];
        let turn = (*turn).min(members.len());
        (turn..members.len())
            .chain(0..turn)
            .filter_map(move |index| {
                let (session, wishes) = members[index];
                let session = &self.sessions[session];
                (session.may_read(message.topic) && !wishes.declines(message, session.number))
                    .then_some((index, session.connection))
            })
    }

    /// QoS 0 goes to a member with room, or else to any that is connected.
    fn send_live_to_group(&mut self, key: FeedKey, message: &Message<'_>) {
        let connected = || {
            self.candidates(key, message)
                .filter_map(|(i, c)| Some((i, c?)))
        };
        let chosen = connected()
            .find(|&(_, connection)| self.connections[connection].output.len() < PACED_BYTES)
            .or_else(|| connected().next());
        if let Some((index, connection)) = chosen {
            let feed = &mut self.feeds[key];
            feed.turn = index + 1;
            let (session, wishes) = feed.members[index];
            self.send_live(connection, session, message, &Terms::of(message, wishes));
        }
    }

    /// Sends a message to the next member that may have it and has room.
    pub(super) fn offer(&mut self, key: FeedKey, message: &Message<'_>, via: Via) -> Offer {
        let mut outcome = Offer::Skipped;
        let chosen = self
            .candidates(key, message)
            .find_map(|(index, connection)| {
                outcome = Offer::Later;
                let (session, wishes) = self.feeds[key].members[index];
                let terms = Terms::of(message, wishes);
                let connection = connection.filter(|&c| self.has_room(c, session, terms.qos))?;
                Some((index, connection, session, terms))
            });
        let Some((index, connection, session, terms)) = chosen else {
            return outcome;
        };
        let feed = &mut self.feeds[key];
        feed.turn = index + 1;
        // A QoS 2 delivery must be finished by the session that began it.
        let is_loan = terms.qos == QoS::AtLeastOnce && is_shared(&feed.name);
        let entry = InFlight::new(
            Source::Log(message.offset),
            terms,
            via,
            is_loan.then_some(key),
        );
        if entry.terms.qos == QoS::ExactlyOnce
            && feed.is_durable
            && !self.sessions[session].is_durable
        {
            self.fence_on_feed_progress(connection, key);
        }
        if !self.send(connection, session, message, entry) {
            return Offer::Skipped;
        }
        if is_loan {
            let after_gap = via == Via::Replay { after_gap: true };
            self.feeds[key].lent.insert(message.offset, after_gap);
        }
        Offer::Taken
    }

    pub(super) fn settle_loan(&mut self, key: FeedKey, offset: Offset) {
        if let Some(feed) = self.feeds.get_mut(key) {
            feed.lent.remove(&offset);
            self.touch_feed(key);
        }
    }

    pub(super) fn give_back(&mut self, key: FeedKey, offset: Offset) {
        if let Some(feed) = self.feeds.get_mut(key) {
            let after_gap = feed.lent.remove(&offset) == Some(true);
            feed.returned.insert(offset, after_gap);
            if feed.returned.len() == 1 {
                self.wake_members(key);
            }
        }
    }

    /// Returns the effort that it took.
    pub(super) fn drain_feed(&mut self, key: FeedKey) -> usize {
        let mut effort = 0;
        let mut page = self.feeds[key].fetch.page.take();
        while effort < TURN_EFFORT
            && let Some(offset) = self.feeds[key].next_owed()
        {
            match self.offer_owed(key, offset, &mut page) {
                Progress::Made(cost) => effort += cost,
                Progress::Blocked => break,
            }
        }
        let feed = &mut self.feeds[key];
        if feed.next_owed().is_some() {
            feed.fetch.page = page;
            return effort;
        }
        effort + self.drain_cursor(key)
    }

    fn offer_owed(
        &mut self,
        key: FeedKey,
        offset: Offset,
        page: &mut Option<Box<Page>>,
    ) -> Progress {
        let feed = &self.feeds[key];
        if !page.as_mut().is_some_and(|page| page.seek(offset)) {
            *page = None;
            if !feed.fetch.is_pending() {
                let owed = feed
                    .returned
                    .keys()
                    .copied()
                    .chain(feed.backlog.ranges().flatten());
                *page = self.fetch(Requester::Group(key), query_offsets(owed));
            }
            return page
                .as_ref()
                .map_or(Progress::Blocked, |_| Progress::Made(SEARCH_EFFORT));
        }
        let after_gap = feed.returned.get(&offset) == Some(&true);
        let via = match feed.cursor {
            Some(_) => Via::Replay { after_gap },
            None => Via::Plain,
        };
        let name = &feed.name;
        let leaves_gap = match page.as_ref().and_then(|page| page.message(offset)) {
            None => {
                self.count_drop(name.clone(), DropCause::Damaged);
                true
            }
            Some(message) if self.has_expired(&message) => {
                self.count_drop(name.clone(), DropCause::Expired);
                after_gap
            }
            Some(message) => match self.offer(key, &message, via) {
                Offer::Taken => false,
                Offer::Skipped => after_gap,
                Offer::Later => return Progress::Blocked,
            },
        };
        let feed = &mut self.feeds[key];
        if feed.returned.remove(&offset).is_none() {
            feed.backlog.pop();
        }
        if let Some(cursor) = &mut feed.cursor {
            cursor.after_gap |= leaves_gap;
        }
        self.touch_feed(key);
        Progress::Made(1)
    }
}
