//! Feeds: streams of messages that keep their own place and have members.
//!
//! A shared subscription is a feed with a backlog, a consumer group is one with a cursor, and a
//! replay subscription is a feed whose only member is its session.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;

use super::Core;
use super::backlog::Backlog;
use super::cursor::{Cursor, Oldest};
use super::deliver::PACED_BYTES;
use super::drops::DropCause;
use super::fetch::Fetch;
use super::filter::{inner_of, is_shared};
use super::keys::{FeedKey, SessionKey};
use super::replica::Place;
use super::router::Target;
use super::rows;
use super::session::Session;
use super::terms::{Terms, Wishes};
use super::window::Via;
use crate::auth::Rights;
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::log::{Message, Offset};
use crate::mqtt::QoS;

/// What a parked offset takes in memory.
const PARKED_BYTES: usize = 16;

#[derive(Default)]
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
    /// Set aside so that other members could go on, since only absent or busy ones may read them.
    pub parked: BTreeSet<Offset>,
    /// The offsets whose row says otherwise than `parked`.
    unstored: BTreeSet<Offset>,
    /// By session number: that member may read none of the parked messages below this offset.
    pub parked_seen: HashMap<u64, Offset>,
    pub fetch: Fetch,
    pub parked_fetch: Fetch,
    /// Counts the times that the cursor was put somewhere by a command.
    pub version: u64,
    /// While its session is connected to this node of a cluster: the cursor as all know it.
    pub agreed: Option<Box<Cursor>>,
    /// This node's assignment, or its step of a seek, is on its way.
    pub is_assigning: bool,
    /// The `session/seek` requests that are answered once the cursor is placed.
    pub seeks: Vec<u64>,
}

#[derive(Clone, Copy)]
pub struct Lent {
    /// The number of the member's session.
    pub borrower: u64,
    /// It follows a gap in history, which whoever gets it must be told.
    pub after_gap: bool,
}

/// Stored in place of a borrower whose loan a restart ends.
const NOBODY: u64 = 0;

impl Feed {
    /// Whether it gets topics outside history, by its backlog or by its session's.
    pub fn is_plain(&self) -> bool {
        self.cursor.as_ref().is_none_or(|cursor| cursor.is_plain)
    }

    pub fn is_shared(&self) -> bool {
        is_shared(&self.name)
    }

    pub fn is_seeking(&self) -> bool {
        self.cursor
            .as_ref()
            .is_some_and(|cursor| !cursor.is_placed())
    }

    /// The cursor that the log holds.
    pub fn stored_cursor(&self) -> Option<&Cursor> {
        self.agreed.as_deref().or(self.cursor.as_ref())
    }

    pub fn cursors_mut(&mut self) -> impl Iterator<Item = &mut Cursor> {
        self.cursor.iter_mut().chain(self.agreed.as_deref_mut())
    }

    pub fn backlog_len(&self) -> u64 {
        self.backlog.len() + (self.lent.len() + self.returned.len() + self.parked.len()) as u64
    }

    /// About how many bytes it holds on disk, apart from its cursor.
    pub fn bytes(&self) -> u64 {
        self.backlog.mean_size() * self.backlog_len()
    }

    pub fn memory(&self) -> usize {
        self.backlog.memory() + self.parked.len() * PARKED_BYTES
    }

    /// What is owed apart from the backlog and the cursor.
    pub fn unacknowledged(&self) -> impl Iterator<Item = Offset> {
        self.lent
            .keys()
            .chain(self.returned.keys())
            .chain(&self.parked)
            .copied()
    }

    /// The lowest offset that is owed apart from the cursor.
    pub fn oldest(&self) -> Option<Offset> {
        let firsts = [
            self.lent.keys().next(),
            self.returned.keys().next(),
            self.parked.first(),
        ];
        let queued = self.backlog.front().map(|(offset, _)| offset);
        firsts.into_iter().flatten().copied().chain(queued).min()
    }

    /// What waits for a member, in the order in which it goes out.
    pub fn owed(&self) -> impl Iterator<Item = Offset> {
        (self.returned.keys().copied()).chain(self.backlog.ranges().flatten())
    }

    pub fn next_owed(&self) -> Option<Offset> {
        (self.returned.keys().next().copied()).or(self.backlog.front().map(|(offset, _)| offset))
    }

    /// Returns its `after_gap`, or `None` unless it is returned, parked or the first of the backlog.
    pub fn take_owed(&mut self, offset: Offset) -> Option<bool> {
        if self
            .backlog
            .front()
            .is_some_and(|(first, _)| first == offset)
        {
            self.backlog.pop();
            return Some(false);
        }
        (self.returned.remove(&offset)).or_else(|| self.set_parked(offset, false).then_some(false))
    }

    /// Drops the oldest message that has not been sent. False if there is none.
    pub fn drop_oldest(&mut self) -> bool {
        let oldest = self
            .parked
            .first()
            .copied()
            .or(self.backlog.front().map(|(offset, _)| offset));
        oldest.and_then(|offset| self.take_owed(offset)).is_some()
    }

    /// Returns whether that changed anything.
    pub fn set_parked(&mut self, offset: Offset, is_parked: bool) -> bool {
        let has_changed = match is_parked {
            true => self.parked.insert(offset),
            false => self.parked.remove(&offset),
        };
        if has_changed && !self.unstored.remove(&offset) {
            self.unstored.insert(offset);
        }
        if is_parked {
            self.parked_seen
                .values_mut()
                .for_each(|seen| *seen = offset.min(*seen));
        }
        has_changed
    }

    /// Forgets the messages in `ranges` that are lent, returned or parked.
    pub fn release(&mut self, ranges: &[Range<Offset>]) {
        for range in ranges.iter().filter(|range| !range.is_empty()) {
            self.lent
                .extract_if(range.clone(), |_, _| true)
                .for_each(drop);
            self.returned
                .extract_if(range.clone(), |_, _| true)
                .for_each(drop);
            for offset in Vec::from_iter(self.parked.range(range.clone()).copied()) {
                self.set_parked(offset, false);
            }
        }
    }

    /// Its members, or what they may read, have changed.
    pub fn forget_readers(&mut self) {
        self.parked_seen.clear();
        self.cursors_mut()
            .for_each(|cursor| cursor.oldest = Oldest::default());
    }

    /// Whether it holds a page, or waits for one.
    pub fn is_reading(&self) -> bool {
        let cursor = self.cursor.as_ref().map(|cursor| &cursor.fetch);
        [&self.fetch, &self.parked_fetch]
            .into_iter()
            .chain(cursor)
            .any(Fetch::is_in_use)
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

    /// `keeps_loans` is false where a restart ends every connection.
    fn encode(&self, next_offset: Offset, keeps_loans: bool) -> Vec<u8> {
        let mut out = Vec::new();
        out.put_str(&self.name);
        out.put_varint(self.backlog.start(next_offset));
        out.put_varint(self.version);
        out.put_varint(self.turn as u64);
        let borrower = |lent: &Lent| if keeps_loans { lent.borrower } else { NOBODY };
        let lent = (self.lent.iter()).map(|(&offset, it)| (offset, (borrower(it), it.after_gap)));
        let returned = (self.returned.iter()).map(|(&offset, &gap)| (offset, (NOBODY, gap)));
        let unacknowledged = BTreeMap::from_iter(lent.chain(returned));
        out.put_varint(unacknowledged.len() as u64);
        let mut last = 0;
        for (offset, (borrower, after_gap)) in unacknowledged {
            out.put_varint(offset - std::mem::replace(&mut last, offset));
            out.put_varint(borrower << 1 | u64::from(after_gap));
        }
        if let Some(cursor) = self.stored_cursor() {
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
                (NOBODY, after_gap) => _ = self.returned.insert(offset, after_gap),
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
            ..Feed::default()
        });
        self.feed_numbers.insert(number, key);
        self.router.add(&filter, Target::Feed(key), None);
        if is_shared(&name) {
            self.groups.insert(name, key);
        }
        key
    }

    pub(super) fn remove_feed(&mut self, key: FeedKey) {
        self.answer_seeks(key);
        let feed = self.feeds.remove(key);
        self.feed_numbers.remove(&feed.number);
        self.router.remove(&feed.filter, Target::Feed(key));
        if self.groups.get(&feed.name) == Some(&key) {
            self.groups.remove(&feed.name);
        }
        if feed.is_stored {
            rows::delete_backlog(&mut self.journal, feed.number, &feed.backlog);
            for offset in feed.parked.symmetric_difference(&feed.unstored) {
                (self.journal).delete(rows::PARKED, &rows::key(feed.number, &offset.to_be_bytes()));
            }
            self.journal
                .delete(rows::FEEDS, &rows::key(feed.number, &[]));
        }
    }

    pub(super) fn store_feed(&mut self, key: FeedKey) {
        let row = self.feeds[key].encode(self.journal.next_offset(), self.is_replica());
        let feed = &mut self.feeds[key];
        self.journal
            .put(rows::FEEDS, &rows::key(feed.number, &[]), &row);
        for offset in std::mem::take(&mut feed.unstored) {
            let row_key = rows::key(feed.number, &offset.to_be_bytes());
            match feed.parked.contains(&offset) {
                true => self.journal.put(rows::PARKED, &row_key, &[]),
                false => self.journal.delete(rows::PARKED, &row_key),
            }
        }
    }

    /// Stores a feed as part of the command that has changed it.
    pub(super) fn store_changed_feed(&mut self, key: FeedKey) {
        if self.is_replica() {
            self.store_feed(key);
        } else if self.feeds[key].is_stored {
            self.touch_feed(key);
            self.store_progress();
        }
    }

    pub(super) fn readers_of(&self, key: FeedKey) -> Vec<Rights> {
        let members = self.feeds[key].members.iter();
        members
            .map(|&(member, _)| self.sessions[member].rights.clone())
            .collect()
    }

    pub(super) fn wake_members(&mut self, key: FeedKey) {
        let feed = &self.feeds[key];
        if feed.is_shared() || feed.is_seeking() {
            self.serve_later(key);
        }
        let feed = &self.feeds[key];
        if let Some(&(session, _)) = feed.members.first().filter(|_| !feed.is_shared()) {
            self.sessions[session].has_lagging_feed = true;
            self.wake_session(session);
        }
    }

    /// Whether a message goes into the group's backlog, rather than by its cursor or at QoS 0.
    pub(super) fn group_queues(&self, key: FeedKey, message: &Message<'_>) -> bool {
        let feed = &self.feeds[key];
        let can_wait = |(index, _): (usize, _)| feed.members[index].1.options.qos > QoS::AtMostOnce;
        message.qos > 0
            && feed.is_shared()
            && feed.is_plain()
            && !(feed.cursor.is_some() && message.in_history)
            && self.candidates(key, 0, message).any(can_wait)
    }

    pub(super) fn route_to_feed(&mut self, key: FeedKey, message: &Message<'_>) {
        let feed = &self.feeds[key];
        if feed.cursor.is_some() && message.in_history {
            return self.route_to_cursor(key, message);
        } else if !feed.is_shared() || !feed.is_plain() {
            return;
        } else if !self.group_queues(key, message) {
            return self.send_live_to_group(key, message);
        }
        let limit = self.backlog_limit();
        let feed = &mut self.feeds[key];
        feed.backlog
            .push(message.offset, message.size(), &Terms::default());
        self.holders.queued += 1;
        // Whatever the policy: one full backlog is no reason to end every member's session.
        if feed.backlog_len() > limit && feed.drop_oldest() {
            let name = feed.name.clone();
            self.count_drop(name, DropCause::BacklogFull);
            self.touch_feed(key);
        }
        self.serve_later(key);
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
        let candidates = || self.candidates(key, self.feeds[key].turn, message);
        if message.qos > 0 && candidates().next().is_none() {
            return self.count_drop(self.feeds[key].name.clone(), DropCause::Forbidden);
        }
        let online = || candidates().filter(|(_, it)| it.link.is_some());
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

    pub(super) fn settle_loan(&mut self, member: SessionKey, key: FeedKey, offset: Offset) {
        if self.is_replica() {
            self.report_settled(member, key, offset);
        } else {
            self.end_loan(key, offset, self.sessions[member].number);
        }
    }

    /// Does nothing if a seek has let the message go since, and perhaps lent it to another.
    pub(super) fn end_loan(&mut self, key: FeedKey, offset: Offset, borrower: u64) {
        if let Some(feed) = self.feeds.get_mut(key) {
            feed.lent
                .extract_if(offset..=offset, |_, lent| lent.borrower == borrower)
                .for_each(drop);
            self.group_changed(key);
        }
    }

    pub(super) fn give_back(&mut self, key: FeedKey, offset: Offset) {
        if let Some(feed) = self.feeds.get_mut(key)
            && let Some(lent) = feed.lent.remove(&offset)
        {
            feed.returned.insert(offset, lent.after_gap);
            self.serve_later(key);
        }
    }
}
