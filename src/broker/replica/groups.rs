//! Groups whose members are on several nodes.
//!
//! Assigning a message takes reading it, which `apply` cannot wait for. So the node of a group's
//! first connected member reads ahead and proposes an `Assignment`. Applying that lends the
//! messages, each member's node delivers its loans, and its reports settle them.

use foldhash::HashMap;

use super::Notice;
use super::progress::Place;
use crate::broker::Core;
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
    turn: usize,
}

impl Core {
    /// Notes that a group's row is out of date, and that it may have messages to assign.
    pub(in crate::broker) fn group_changed(&mut self, key: FeedKey) {
        self.touch_feed(key);
        self.serve_later(key);
    }

    pub(in crate::broker) fn serve_later(&mut self, key: FeedKey) {
        self.replica().groups_to_serve.insert(key);
    }

    /// A session has connected, to whichever node.
    pub(in crate::broker) fn offer_groups_room(&mut self, key: SessionKey) {
        if let Some(replica) = &mut self.replica {
            let feeds = self.sessions[key].feeds.iter();
            replica
                .groups_to_serve
                .extend(feeds.filter(|&&feed| self.feeds[feed].is_shared()));
        }
    }

    pub(super) fn serve_groups(&mut self) {
        for key in std::mem::take(&mut self.replica().groups_to_serve) {
            if let Some(assignment) = self.plan_assignment(key) {
                self.feeds[key].is_assigning = true;
                self.notify(Notice::Assign(&assignment));
            }
        }
    }

    fn plan_assignment(&mut self, key: FeedKey) -> Option<Assignment> {
        let feed = self
            .feeds
            .get(key)
            .filter(|feed| !feed.is_assigning && feed.is_lagging())?;
        let links = || {
            feed.members
                .iter()
                .map(|&(member, _)| self.sessions[member].link)
        };
        if links().flatten().next().map(|link| link.node) != self.own_node() {
            return None;
        }
        let mut loans = HashMap::<u64, usize>::default();
        feed.lent
            .values()
            .for_each(|lent| *loans.entry(lent.borrower).or_default() += 1);
        let room_of = |&(member, _): &(SessionKey, Wishes)| {
            let session = &self.sessions[member];
            let most = session
                .link
                .map_or(0, |link| usize::from(link.receive_maximum));
            most.saturating_sub(loans.get(&session.number).copied().unwrap_or(0))
        };
        let mut room = Room {
            by_member: feed.members.iter().map(room_of).collect(),
            turn: feed.turn,
        };
        match room.by_member.iter().sum::<usize>().min(MAX_PICKS) {
            0 => None,
            most if feed.next_owed().is_some() => self.plan_from_owed(key, &mut room, most),
            most => self.plan_from_cursor(key, &mut room, most),
        }
    }

    fn plan_from_owed(&mut self, key: FeedKey, room: &mut Room, most: usize) -> Option<Assignment> {
        let feed = &mut self.feeds[key];
        let (group, owed): (_, Vec<_>) = (feed.number, feed.owed().take(most).collect());
        let mut page = match feed.fetch.page.take() {
            Some(page) if page.starts_at(owed[0]) => page,
            _ if feed.fetch.is_pending() => return None,
            _ => self.fetch(Requester::Group(key), query_offsets(owed.iter().copied()))?,
        };
        let mut picks = Vec::new();
        for offset in owed {
            if !page.seek(offset) {
                break;
            }
            let borrower = page
                .message(offset)
                .map_or(Some(NOBODY), |it| self.pick(key, &it, room));
            let Some(borrower) = borrower else { break };
            picks.push((offset, borrower));
        }
        (!picks.is_empty()).then_some(Assignment {
            group,
            picks,
            cursor: None,
            after_gap: false,
        })
    }

    fn plan_from_cursor(
        &mut self,
        key: FeedKey,
        room: &mut Room,
        most: usize,
    ) -> Option<Assignment> {
        if self.look_up_cursor(key) {
            return None;
        }
        let head = self.journal.next_offset();
        let feed = &mut self.feeds[key];
        let (start, filter) = (feed.place(head)?, feed.filter.clone());
        let cursor = feed.cursor.as_mut()?;
        let not_before = cursor.not_before;
        if start.next >= head {
            cursor.is_live = true;
            return None;
        }
        let page = cursor.fetch.page.take();
        let query = || query_history(filter, start.next, most);
        let Page { mut found, .. } =
            *page.or_else(|| self.fetch(Requester::Cursor(key), query()))?;

        let after_gap = start.after_gap || found.lost();
        let mut picks = Vec::new();
        while let Some(message) = found.peek() {
            if message.time >= not_before {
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

    /// The number of the session that is to get a message, or `None` if it has to wait.
    fn pick(&self, key: FeedKey, message: &Message<'_>, room: &mut Room) -> Option<u64> {
        let mut candidates = self.candidates(key, room.turn, message).peekable();
        if self.has_expired(message) || candidates.peek().is_none() {
            return Some(NOBODY);
        }
        let (index, session) = candidates.find(|&(index, _)| room.by_member[index] > 0)?;
        room.by_member[index] -= 1;
        room.turn = index + 1;
        Some(session.number)
    }

    /// The group may have changed since the assignment was planned, so each part of it is checked.
    pub(super) fn apply_assignment(&mut self, assignment: &Assignment) {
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
        let (mut after_gap, floor) = (assignment.after_gap, self.journal.history_floor());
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
            match (follows_gap, &mut self.feeds[key].cursor) {
                (Some(follows_gap), _) if borrower != NOBODY => {
                    self.lend(key, offset, borrower, follows_gap)
                }
                (Some(true), Some(cursor)) => cursor.after_gap = true,
                _ => {}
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
        if let Some(message) = self.message_in(page, offset, key)
            && self.sessions[key].may_read(message.topic)
        {
            let terms = Terms::of(&message, wishes);
            if !self.has_room(connection, key, terms.qos) {
                return Progress::Blocked;
            }
            if terms.qos == QoS::ExactlyOnce {
                let settled = self.report_ticket(key);
                self.write(connection, Lane::Delivery, settled, |_, _| {});
            }
            let lender = (terms.qos == QoS::AtLeastOnce).then_some(group);
            let entry = InFlight::new(Source::Log(offset), terms, via, lender);
            awaits_ack = self.send(connection, key, &message, entry) && lender.is_some();
        }
        self.sessions[key].outbox().loans.pop_front();
        if !awaits_ack {
            self.report_settled(key, group, offset);
        }
        Progress::Made(1)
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
    }
}
