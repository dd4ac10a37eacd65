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
use super::keys::{FeedKey, SessionKey};
use super::outbox::{Progress, SEARCH_EFFORT, TURN_EFFORT};
use super::replica::Place;
use super::router::Target;
use super::rows;
use super::session::Session;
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
    /// It has a row in the log, having had a member that is stored.
    pub is_stored: bool,
    pub is_dirty: bool,
    /// In the order of their sessions' numbers.
    pub members: Vec<(SessionKey, Wishes)>,
    /// The member that is asked first.
    pub turn: usize,
    pub cursor: Option<Cursor>,
    pub backlog: Backlog,
    /// Not yet acknowledged by a member.
    pub lent: BTreeMap<Offset, Lent>,
    /// Lent to a member that left. These go out first. Each is with its `after_gap`.
    pub returned: BTreeMap<Offset, bool>,
    pub fetch: Fetch,

    // These three matter only in a cluster.
    /// Counts the times that the cursor was put somewhere by a command.
    pub version: u64,
    /// While its session is connected to this node: the cursor as all know it.
    pub agreed: Option<Box<Cursor>>,
    /// This node's assignment is on its way.
    pub is_assigning: bool,
}

#[derive(Clone, Copy)]
pub struct Lent {
    /// In a cluster, the number of the member's session.
    pub borrower: u64,
    /// It follows a gap in history, which whoever gets it must be told.
    pub after_gap: bool,
}

/// In place of a borrower: the connection of a lone broker, which a restart ends.
const LOCAL: u64 = 0;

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

    pub fn is_shared(&self) -> bool {
        is_shared(&self.name)
    }

    /// What is owed apart from the backlog.
    pub fn unacknowledged(&self) -> impl Iterator<Item = Offset> {
        self.lent.keys().chain(self.returned.keys()).copied()
    }

    /// What waits for a member, in the order in which it goes out.
    pub fn owed(&self) -> impl Iterator<Item = Offset> {
        (self.returned.keys().copied()).chain(self.backlog.ranges().flatten())
    }

    pub fn next_owed(&self) -> Option<Offset> {
        (self.returned.keys().next().copied()).or(self.backlog.front().map(|(offset, _)| offset))
    }

    /// Returns its `after_gap`, or `None` unless it was returned or is the first of the backlog.
    pub fn take_owed(&mut self, offset: Offset) -> Option<bool> {
        let is_first = self
            .backlog
            .front()
            .is_some_and(|(first, _)| first == offset);
        if is_first {
            self.backlog.pop();
        }
        is_first
            .then_some(false)
            .or_else(|| self.returned.remove(&offset))
    }

    /// Whether it holds a page, or waits for one.
    pub fn is_reading(&self) -> bool {
        let cursor = self.cursor.as_ref();
        self.fetch.is_in_use() || cursor.is_some_and(|cursor| cursor.fetch.is_in_use())
    }

    pub fn is_lagging(&self) -> bool {
        self.next_owed().is_some() || self.cursor.as_ref().is_some_and(|cursor| !cursor.is_live)
    }

    pub fn via(&self, after_gap: bool) -> Via {
        match self.cursor {
            Some(_) => Via::Replay { after_gap },
            None => Via::Plain,
        }
    }

    /// `None` until it has a cursor that knows where it is.
    pub fn place(&self, next_offset: Offset) -> Option<Place> {
        let cursor = self.cursor.as_ref().filter(|cursor| cursor.is_placed())?;
        Some(Place {
            feed: self.number,
            version: self.version,
            next: cursor.position(next_offset),
            after_gap: cursor.after_gap,
        })
    }

    pub fn move_agreed_cursor(&mut self, place: &Place) {
        if let Some(cursor) = self.agreed.as_deref_mut().or(self.cursor.as_mut()) {
            cursor.move_to(place.next, place.after_gap);
        }
    }

    fn encode(&self, next_offset: Offset) -> Vec<u8> {
        let mut out = Vec::new();
        out.put_str(&self.name);
        out.put_varint(
            self.backlog
                .front()
                .map_or(next_offset, |(offset, _)| offset),
        );
        out.put_varint(self.version);
        out.put_varint(self.turn as u64);
        let mut unacknowledged = self.lent.clone();
        unacknowledged.extend(self.returned.iter().map(|(&offset, &after_gap)| {
            (
                offset,
                Lent {
                    borrower: LOCAL,
                    after_gap,
                },
            )
        }));
        out.put_varint(unacknowledged.len() as u64);
        let mut last = 0;
        for (offset, lent) in unacknowledged {
            out.put_varint(offset - std::mem::replace(&mut last, offset));
            out.put_varint(lent.borrower << 1 | u64::from(lent.after_gap));
        }
        if let Some(cursor) = self.agreed.as_deref().or(self.cursor.as_ref()) {
            cursor.encode(next_offset, &mut out);
        }
        out
    }

    /// Reads what follows the name.
    pub fn restore(&mut self, input: &mut Decoder<'_>) -> Result<(), Malformed> {
        self.backlog.discard_below(input.varint()?);
        (self.version, self.turn) = (input.varint()?, rows::decode_number(input)?);
        self.lent.clear();
        self.returned.clear();
        let mut offset: Offset = 0;
        for _ in 0..input.varint()? {
            offset = offset.saturating_add(input.varint()?);
            let holder = input.varint()?;
            match (holder >> 1, holder & 1 == 1) {
                (LOCAL, after_gap) => _ = self.returned.insert(offset, after_gap),
                (borrower, after_gap) => {
                    _ = self.lent.insert(
                        offset,
                        Lent {
                            borrower,
                            after_gap,
                        },
                    )
                }
            }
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
            is_stored: false,
            is_dirty: false,
            members: Vec::new(),
            turn: 0,
            cursor: None,
            backlog: Backlog::default(),
            lent: BTreeMap::new(),
            returned: BTreeMap::new(),
            fetch: Fetch::default(),
            version: 0,
            agreed: None,
            is_assigning: false,
        });
        self.feed_numbers.insert(number, key);
        self.router.add(&filter, Target::Feed(key), None);
        if is_shared(&name) {
            self.groups.insert(name, key);
        }
        key
    }

    pub(super) fn remove_feed(&mut self, key: FeedKey) {
        let feed = self.feeds.remove(key);
        self.feed_numbers.remove(&feed.number);
        self.router.remove(&feed.filter, Target::Feed(key));
        if self.groups.get(&feed.name) == Some(&key) {
            self.groups.remove(&feed.name);
        }
        if feed.is_stored {
            rows::delete_backlog(&mut self.journal, feed.number, &feed.backlog);
            self.journal
                .delete(rows::FEEDS, &rows::key(feed.number, &[]));
        }
    }

    pub(super) fn store_feed(&mut self, key: FeedKey) {
        let feed = &self.feeds[key];
        let row = feed.encode(self.journal.next_offset());
        self.journal
            .put(rows::FEEDS, &rows::key(feed.number, &[]), &row);
    }

    /// Whether its messages reach members by assignment, and not directly.
    #[inline]
    pub(super) fn is_assigned(&self, key: FeedKey) -> bool {
        self.is_replica() && self.feeds[key].is_shared()
    }

    pub(super) fn wake_members(&mut self, key: FeedKey) {
        if self.is_assigned(key) {
            return self.serve_later(key);
        }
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
        let limit = self.backlog_limit();
        if !is_behind
            && feed.backlog_len() < limit
            && !self.is_replica()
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

    /// The members that may have `message`, by index and starting at `turn`.
    pub(super) fn candidates(
        &self,
        key: FeedKey,
        turn: usize,
        message: &Message<'_>,
    ) -> impl Iterator<Item = (usize, &Session)> {
        let members = &self.feeds[key].members;
        let turn = turn.min(members.len());
        (turn..members.len())
            .chain(0..turn)
            .filter_map(move |index| {
                let (session, wishes) = members[index];
                let session = &self.sessions[session];
                (session.may_read(message.topic) && !wishes.declines(message, session.number))
                    .then_some((index, session))
            })
    }

    /// QoS 0 goes to a member with room, or else to any that is connected. In a cluster every node
    /// must choose the same member, and none knows who has room.
    fn send_live_to_group(&mut self, key: FeedKey, message: &Message<'_>) {
        let online = || {
            (self.candidates(key, self.feeds[key].turn, message))
                .filter(|(_, it)| it.link.is_some())
        };
        let has_room = |key| self.connections[key].output.len() < PACED_BYTES;
        let chosen = online()
            .find(|(_, session)| self.is_replica() || session.connection.is_some_and(has_room))
            .or_else(|| online().next());
        let Some((index, connection)) = chosen.map(|(index, it)| (index, it.connection)) else {
            return;
        };
        let feed = &mut self.feeds[key];
        feed.turn = index + 1;
        let (session, wishes) = feed.members[index];
        if self.is_replica() {
            self.touch_feed(key);
        }
        if let Some(connection) = connection {
            self.send_live(connection, session, message, &Terms::of(message, wishes));
        }
    }

    /// Sends a message to the next member that may have it and has room.
    pub(super) fn offer(&mut self, key: FeedKey, message: &Message<'_>, via: Via) -> Offer {
        let mut outcome = Offer::Skipped;
        let chosen = self
            .candidates(key, self.feeds[key].turn, message)
            .find_map(|(index, candidate)| {
                outcome = Offer::Later;
                let (session, wishes) = self.feeds[key].members[index];
                let terms = Terms::of(message, wishes);
                let connection = candidate
                    .connection
                    .filter(|&c| self.has_room(c, session, terms.qos))?;
                Some((index, connection, session, terms))
            });
        let Some((index, connection, session, terms)) = chosen else {
            return outcome;
        };
        let feed = &mut self.feeds[key];
        feed.turn = index + 1;
        // A QoS 2 delivery must be finished by the session that began it.
        let is_loan = terms.qos == QoS::AtLeastOnce && feed.is_shared();
        let entry = InFlight::new(
            Source::Log(message.offset),
            terms,
            via,
            is_loan.then_some(key),
        );
        if entry.terms.qos == QoS::ExactlyOnce
            && feed.is_stored
            && feed.is_shared()
            && !self.sessions[session].is_durable
        {
            self.fence_on_feed_progress(connection, key);
        }
        if !self.send(connection, session, message, entry) {
            return Offer::Skipped;
        }
        if is_loan {
            let after_gap = via == Via::Replay { after_gap: true };
            self.feeds[key].lent.insert(
                message.offset,
                Lent {
                    borrower: LOCAL,
                    after_gap,
                },
            );
        }
        Offer::Taken
    }

    pub(super) fn settle_loan(&mut self, member: SessionKey, key: FeedKey, offset: Offset) {
        if self.is_replica() {
            self.report_settled(member, key, offset);
        } else if let Some(feed) = self.feeds.get_mut(key) {
            feed.lent.remove(&offset);
            self.touch_feed(key);
        }
    }

    pub(super) fn give_back(&mut self, key: FeedKey, offset: Offset) {
        if let Some(feed) = self.feeds.get_mut(key) {
            let after_gap = feed.lent.remove(&offset).is_some_and(|lent| lent.after_gap);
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
                *page = self.fetch(Requester::Group(key), query_offsets(feed.owed()));
            }
            return page
                .as_ref()
                .map_or(Progress::Blocked, |_| Progress::Made(SEARCH_EFFORT));
        }
        let after_gap = feed.returned.get(&offset) == Some(&true);
        let via = feed.via(after_gap);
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
        feed.take_owed(offset);
        if let Some(cursor) = &mut feed.cursor {
            cursor.after_gap |= leaves_gap;
        }
        self.touch_feed(key);
        Progress::Made(1)
    }
}
