//! Sharing a group's messages among its members, who may be on several nodes.
//!
//! Assigning a message takes reading it, which `apply` cannot wait for. So the node of a group's
//! first connected member reads ahead and proposes an `Assignment`. Applying that lends the
//! messages, each member's node delivers its loans, and its reports settle them.

use foldhash::HashMap;

use super::progress::Place;
use crate::broker::Core;
use crate::broker::command::Command;
use crate::broker::drops::DropCause;
use crate::broker::feed::Lent;
use crate::broker::fetch::{Page, Requester, query_history, query_offsets};
use crate::broker::keys::{ConnectionKey, FeedKey, SessionKey};
use crate::broker::outbox::Progress;
use crate::broker::output::Lane;
use crate::broker::terms::{Terms, Wishes};
use crate::broker::window::{InFlight, Source, Via};
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::log::{Message, Offset};
use crate::mqtt::QoS;

/// The most messages in one assignment.
const MAX_PICKS: usize = 2048;
/// In place of a session's number: no member may have the message.
const NOBODY: u64 = 0;
/// In place of a session's number: the message waits aside for a member who is away or busy.
const PARKED: u64 = u64::MAX;
/// One assignment may park this many messages, however little room there is.
const MIN_PICKS: usize = 256;

pub struct Assignment {
    group: u64,
    /// Messages in order, each with the number of the session that gets it.
    picks: Vec<(Offset, u64)>,
    /// If they come from the cursor: where that is afterwards.
    cursor: Option<Place>,
    /// The first that goes to a member follows a gap.
    after_gap: bool,
}

/// A group's message that a member here is yet to be sent.
#[derive(Clone, Copy)]
pub struct Loan {
    pub group: FeedKey,
    pub offset: Offset,
    pub wishes: Wishes,
    pub via: Via,
}

impl Assignment {
    pub fn encode(&self, out: &mut Vec<u8>) {
        out.put_varint(self.group);
        out.put_varint(self.picks.len() as u64);
        for &(offset, session) in &self.picks {
            out.put_varint(offset);
            out.put_varint(session);
        }
        out.put_u8(u8::from(self.after_gap) << 1 | u8::from(self.cursor.is_some()));
        self.cursor.iter().for_each(|place| place.encode(out));
    }

    pub fn decode(input: &mut Decoder<'_>) -> Result<Self, Malformed> {
        let group = input.varint()?;
        let picks = (0..input.varint()?)
            .map(|_| Ok((input.varint()?, input.varint()?)))
            .collect::<Result<_, _>>()?;
        let flags = input.u8()?;
        Ok(Self {
            group,
            picks,
            cursor: (flags & 1 == 1).then(|| Place::decode(input)).transpose()?,
            after_gap: flags & 2 != 0,
        })
    }
}

/// How many more messages each member can be lent, and whose turn it is.
struct Room {
    by_member: Vec<usize>,
    total: usize,
    turn: usize,
}

impl Room {
    /// The members that have room, by index.
    fn members(&self) -> impl Iterator<Item = usize> {
        (0..self.by_member.len()).filter(|&index| self.by_member[index] > 0)
    }
}

impl Core {
    /// Notes that a group's row is out of date, and that it may have messages to assign.
    pub(in crate::broker) fn group_changed(&mut self, key: FeedKey) {
        self.touch_feed(key);
        self.serve_later(key);
    }

    pub(in crate::broker) fn serve_later(&mut self, key: FeedKey) {
        self.feeds_to_serve.insert(key);
    }

    #[inline]
    pub(in crate::broker) fn has_feeds_to_serve(&self) -> bool {
        !self.feeds_to_serve.is_empty() && self.is_member()
    }

    /// A session has connected or left, on whichever node.
    pub(in crate::broker) fn offer_groups_room(&mut self, key: SessionKey) {
        let is_served =
            |&&feed: &&FeedKey| self.feeds[feed].is_shared() || self.feeds[feed].is_seeking();
        self.feeds_to_serve
            .extend(self.sessions[key].feeds.iter().filter(is_served));
    }

    pub(in crate::broker) fn serve_feeds(&mut self) {
        if !self.is_member() {
            return;
        }
        for key in std::mem::take(&mut self.feeds_to_serve) {
            match self.feeds.get(key).filter(|feed| !feed.is_assigning) {
                Some(_) if !self.plans_for(key) => {}
                Some(feed) if feed.is_seeking() => self.plan_seek(key),
                Some(feed) if feed.is_shared() => {
                    if let Some(assignment) = self.plan_assignment(key) {
                        self.feeds[key].is_assigning = true;
                        self.propose(Command::Assign(&assignment));
                    }
                }
                _ => {}
            }
        }
    }

    /// Whether it falls to this node to read for a feed.
    fn plans_for(&self, key: FeedKey) -> bool {
        let feed = &self.feeds[key];
        let mut links = feed
            .members
            .iter()
            .filter_map(|&(member, _)| self.sessions[member].link);
        match links.next() {
            _ if feed.members.is_empty() => false,
            Some(link) => link.node == self.own_node().unwrap_or_default(),
            None => !feed.seeks.is_empty() || self.rank().unwrap_or_default() == 0,
        }
    }

    fn plan_assignment(&mut self, key: FeedKey) -> Option<Assignment> {
        let feed = &self.feeds[key];
        if !feed.is_lagging() && feed.parked.is_empty() {
            return None;
        }
        let mut loans = HashMap::<u64, usize>::default();
        feed.lent
            .values()
            .for_each(|lent| *loans.entry(lent.borrower).or_default() += 1);
        let room_of = |&(member, _): &(SessionKey, Wishes)| {
            let session = &self.sessions[member];
            // A member who may read none of the filter must not move the group on.
            let link = session
                .link
                .filter(|_| session.rights.may_read_some_of(&feed.filter));
            let most = link.map_or(0, |link| usize::from(link.receive_maximum));
            most.saturating_sub(loans.get(&session.number).copied().unwrap_or(0))
        };
        let by_member = Vec::from_iter(feed.members.iter().map(room_of));
        let mut room = Room {
            total: by_member.iter().sum(),
            by_member,
            turn: feed.turn,
        };
        let most = room.total.clamp(MIN_PICKS, MAX_PICKS);
        let seen_by = |index| self.parked_seen_by(key, index);
        let unseen = room.members().map(seen_by).min()?;
        if feed.parked.range(unseen..).next().is_some() {
            self.plan_from_parked(key, &mut room, unseen, most)
        } else if feed.next_owed().is_some() {
            self.plan_from_owed(key, &mut room, most)
        } else {
            self.plan_from_cursor(key, &mut room, most)
        }
    }

    fn parked_seen_by(&self, key: FeedKey, member: usize) -> Offset {
        let feed = &self.feeds[key];
        let number = self.sessions[feed.members[member].0].number;
        feed.parked_seen.get(&number).copied().unwrap_or(0)
    }

    /// Members with room go through what is parked before they get anything newer.
    fn plan_from_parked(
        &mut self,
        key: FeedKey,
        room: &mut Room,
        from: Offset,
        most: usize,
    ) -> Option<Assignment> {
        let feed = &mut self.feeds[key];
        let parked = Vec::from_iter(feed.parked.range(from..).copied().take(most));
        let mut page = match feed.parked_fetch.take_at(parked[0]) {
            Some(page) => page,
            None if feed.parked_fetch.is_pending() => return None,
            None => self.fetch(
                Requester::Parked(key),
                query_offsets(parked.iter().copied()),
            )?,
        };
        let (mut passing, mut picks) = (Vec::from_iter(room.members()), Vec::new());
        for offset in parked {
            if !page.seek(offset) {
                break;
            }
            let message = page.message(offset);
            let readers = message.iter().flat_map(|it| self.candidates(key, 0, it));
            let readers = Vec::from_iter(readers.map(|(index, _)| index));
            passing.retain(|index| !readers.contains(index));
            for &index in &passing {
                let seen = self.parked_seen_by(key, index).max(offset + 1);
                let number = self.sessions[self.feeds[key].members[index].0].number;
                self.feeds[key].parked_seen.insert(number, seen);
            }
            match self.pick_owed(key, offset, message, room) {
                Some(PARKED) => {}
                Some(borrower) => picks.push((offset, borrower)),
                None => break,
            }
        }
        if picks.is_empty() {
            self.serve_later(key);
        }
        self.assignment_of(key, picks)
    }

    fn assignment_of(&self, key: FeedKey, picks: Vec<(Offset, u64)>) -> Option<Assignment> {
        let group = self.feeds[key].number;
        (!picks.is_empty()).then_some(Assignment {
            group,
            picks,
            cursor: None,
            after_gap: false,
        })
    }

    /// As `pick`, for a message that the log may have lost.
    fn pick_owed(
        &mut self,
        key: FeedKey,
        offset: Offset,
        message: Option<Message<'_>>,
        room: &mut Room,
    ) -> Option<u64> {
        let cause = match &message {
            None => self.cause_of_absence(offset, self.feeds[key].via(false)),
            Some(message) if self.has_expired(message) => DropCause::Expired,
            Some(message) => return self.pick(key, message, room),
        };
        self.count_drop(self.feeds[key].name.clone(), cause);
        Some(NOBODY)
    }

    fn plan_from_owed(&mut self, key: FeedKey, room: &mut Room, most: usize) -> Option<Assignment> {
        let feed = &mut self.feeds[key];
        let owed = Vec::from_iter(feed.owed().take(most));
        let mut page = match feed.fetch.take_at(owed[0]) {
            Some(page) => page,
            _ if feed.fetch.is_pending() => return None,
            _ => self.fetch(Requester::Group(key), query_offsets(owed.iter().copied()))?,
        };
        let mut picks = Vec::new();
        for offset in owed {
            if !page.seek(offset) {
                break;
            }
            let Some(borrower) = self.pick_owed(key, offset, page.message(offset), room) else {
                break;
            };
            picks.push((offset, borrower));
        }
        self.feeds[key].fetch.page = Some(page).filter(|page| page.found.peek().is_some());
        self.assignment_of(key, picks)
    }

    fn plan_from_cursor(
        &mut self,
        key: FeedKey,
        room: &mut Room,
        most: usize,
    ) -> Option<Assignment> {
        let head = self.journal.next_offset();
        let feed = &mut self.feeds[key];
        let (start, filter) = (feed.place(head)?, feed.filter.clone());
        let cursor = feed.cursor.as_mut().filter(|it| !it.fetch.is_pending())?;
        let (not_before, is_owed) = (cursor.not_before, cursor.is_owed);
        if start.next >= head {
            cursor.is_live = true;
            return None;
        }
        let page = cursor.fetch.page.take();
        let query = || query_history(filter, start.next, is_owed, most);
        let Page { mut found, .. } =
            *page.or_else(|| self.fetch(Requester::Cursor(key), query()))?;

        let after_gap = start.after_gap || found.lost();
        let mut picks = Vec::new();
        while let Some(message) = found.peek() {
            if self.timeline.wall_of(&message) >= not_before
                && !self.has_expired(&message)
                && !self.is_excluded(key, &message)
            {
                let Some(borrower) = self.pick(key, &message, room) else {
                    break;
                };
                picks.extend((borrower != NOBODY).then_some((message.offset, borrower)));
            }
            found.advance();
        }
        let end = Place {
            next: found.peek().map_or(found.next(), |message| message.offset),
            after_gap: after_gap && picks.is_empty(),
            ..start
        };
        (end.next > start.next).then_some(Assignment {
            group: start.feed,
            picks,
            cursor: Some(end),
            after_gap,
        })
    }

    /// The number of the session that is to get a message, or `None` if the group has to wait.
    fn pick(&mut self, key: FeedKey, message: &Message<'_>, room: &mut Room) -> Option<u64> {
        if room.total == 0 {
            return None;
        } else if self.candidates(key, 0, message).next().is_none() {
            self.count_drop(self.feeds[key].name.clone(), DropCause::Forbidden);
            return Some(NOBODY);
        }
        let mut candidates = self.candidates(key, room.turn, message);
        let Some((index, session)) = candidates.find(|&(index, _)| room.by_member[index] > 0)
        else {
            return Some(PARKED);
        };
        room.by_member[index] -= 1;
        (room.total, room.turn) = (room.total - 1, index + 1);
        Some(session.number)
    }

    /// The group may have changed since the assignment was planned, so each part of it is checked.
    pub(in crate::broker) fn apply_assignment(&mut self, assignment: &Assignment) {
        let Some(&key) = self.feed_numbers.get(&assignment.group) else {
            return;
        };
        let (is_own, head) = (self.is_own_command(), self.journal.next_offset());
        self.group_changed(key);
        let feed = &mut self.feeds[key];
        feed.is_assigning &= !is_own;
        if let Some(place) = &assignment.cursor {
            if place.version != feed.version {
                return;
            }
            feed.version += 1;
            feed.move_agreed_cursor(place);
            feed.cursor
                .iter_mut()
                .for_each(|cursor| cursor.is_live = place.next >= head);
        }
        let is_owed = feed.cursor.as_ref().is_some_and(|cursor| cursor.is_owed);
        let floor = if is_owed {
            0
        } else {
            self.journal.history_start()
        };
        let mut after_gap = assignment.after_gap;
        for &(offset, borrower) in &assignment.picks {
            if assignment.cursor.is_some() && offset < floor {
                // Retention came first, and some nodes may have removed it.
                after_gap = true;
                continue;
            }
            let follows_gap = match assignment.cursor {
                Some(_) => Some(std::mem::take(&mut after_gap)),
                None => self.feeds[key].take_owed(offset),
            };
            match (follows_gap, borrower) {
                (None, _) => {}
                (Some(follows_gap), NOBODY | PARKED) => {
                    after_gap |= follows_gap;
                    self.feeds[key].set_parked(offset, borrower == PARKED);
                }
                (Some(follows_gap), _) => self.lend(key, offset, borrower, follows_gap),
            }
        }
        if let Some(cursor) = &mut self.feeds[key].cursor {
            cursor.after_gap |= after_gap;
        }
    }

    fn lend(&mut self, group: FeedKey, offset: Offset, borrower: u64, after_gap: bool) {
        let feed = &mut self.feeds[group];
        let index =
            (feed.members).binary_search_by_key(&borrower, |&(it, _)| self.sessions[it].number);
        let Some(index) = index
            .ok()
            .filter(|&i| self.sessions[feed.members[i].0].link.is_some())
        else {
            feed.returned.insert(offset, after_gap);
            return;
        };
        feed.lent.insert(
            offset,
            Lent {
                borrower,
                after_gap,
            },
        );
        feed.turn = index + 1;
        let (key, wishes) = feed.members[index];
        let via = feed.via(after_gap);
        if self.sessions[key].connection.is_some() {
            let loan = Loan {
                group,
                offset,
                wishes,
                via,
            };
            self.sessions[key].outbox().loans.push_back(loan);
            self.wake_session(key);
        }
    }

    pub(in crate::broker) fn send_next_loan(
        &mut self,
        connection: ConnectionKey,
        key: SessionKey,
        page: &mut Option<Box<Page>>,
    ) -> Progress {
        let Loan {
            group,
            offset,
            wishes,
            via,
        } = self.sessions[key].outbox().loans[0];
        if !page.as_mut().is_some_and(|page| page.seek(offset)) {
            return self.turn_page(key, page);
        }
        let mut awaits_ack = false;
        if let Some(message) = self.message_in(page, offset, key, via)
            && self.is_still_due(key, &message, via)
        {
            let terms = Terms::of(&message, wishes);
            if !self.has_room(connection, key, terms.qos) {
                return Progress::Blocked;
            }
            let feed = self
                .feeds
                .get(group)
                .map(|feed| (feed.number, feed.is_stored));
            // Until the loan's end is stored, a crash would give the message to another member too.
            if terms.qos == QoS::ExactlyOnce && feed.is_some_and(|(_, is_stored)| is_stored) {
                let settled = self.progress_ticket(key);
                self.write(connection, Lane::Delivery, settled, |_, _| {});
            }
            let lender = (terms.qos == QoS::AtLeastOnce).then_some(group);
            let mut entry = InFlight::new(Source::Log(offset), terms, via, lender);
            entry.feed = feed.map_or(u64::MAX, |(number, _)| number);
            awaits_ack = self.send(connection, key, &message, entry) && lender.is_some();
        }
        self.sessions[key].outbox().loans.pop_front();
        if !awaits_ack {
            self.settle_loan(key, group, offset);
        }
        Progress::Made(1)
    }

    fn is_still_due(&mut self, key: SessionKey, message: &Message<'_>, via: Via) -> bool {
        let has_expired = self.has_expired(message);
        if has_expired {
            self.drop_for_session(key, DropCause::Expired);
        }
        !has_expired && self.may_deliver(key, message, via)
    }

    /// A member here has finished with a loan. The group waits for that, so it is reported at once.
    pub(in crate::broker) fn report_settled(
        &mut self,
        key: SessionKey,
        group: FeedKey,
        offset: Offset,
    ) {
        self.replica()
            .settled
            .entry(key)
            .or_default()
            .push((group, offset));
        self.report_ticket(key);
    }

    /// A session leaves a group, and may still have to settle what it was lent.
    pub(in crate::broker) fn note_other_lender(&mut self, key: FeedKey) {
        if let Some(replica) = &mut self.replica
            && !self.feeds[key].lent.is_empty()
        {
            replica.other_lenders.insert(key);
        }
    }

    /// The session's connection has ended. A QoS 2 message is sent only once its loan is settled, so
    /// all that is still lent can go to another member.
    pub(in crate::broker) fn recall_loans(&mut self, key: SessionKey) {
        let mut others = std::mem::take(&mut self.replica().other_lenders);
        others.retain(|&group| {
            self.feeds
                .get(group)
                .is_some_and(|feed| !feed.lent.is_empty())
        });
        let session = &self.sessions[key];
        let (number, feeds) = (session.number, session.feeds.clone());
        for &group in feeds.iter().chain(&others) {
            let feed = &mut self.feeds[group];
            if feed.is_shared() {
                let recalled = feed.lent.extract_if(.., |_, lent| lent.borrower == number);
                feed.returned
                    .extend(recalled.map(|(offset, lent)| (offset, lent.after_gap)));
                self.group_changed(group);
            }
        }
        self.replica().other_lenders = others;
        self.offer_groups_room(key);
    }
}
