//! Consumers: subscriptions that keep their own place and have members.
//!
//! A shared subscription is a consumer with a backlog, a consumer group is one with a cursor, and a
//! replay is one whose only member is its session.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Range, RangeBounds};
use std::sync::Arc;

use super::bridges::Bridge;
use super::standing::StandingGroup;
use super::{
    Backlog, Context, Cursor, CursorMove, Event, RouteTarget, SessionKey, State,
    SubscriptionOptions, Via, inner_of, is_shared, rows,
};
use crate::auth::Rights;
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::log::{Journal, Offset};

/// What a parked offset takes in memory.
const PARKED_BYTES: usize = 16;
/// A row has this in place of a member's number for a message that is assigned to none.
const NOBODY: u64 = 0;

slotmap::new_key_type! {
    /// A consumer's handle in this process. Its number names it everywhere else.
    pub struct ConsumerKey;
}

#[derive(Default)]
pub struct Consumer {
    pub number: u64,
    /// Its members' name for the subscription.
    pub name: Arc<str>,
    pub filter: Arc<str>,
    /// Whether it has a row in the log, which it does once it has had a member that is stored.
    pub is_stored: bool,
    /// Whether it is in `State::dirty_consumers`.
    pub(super) is_dirty: bool,
    /// Whether a message has matched its cursor since its row was written.
    pub(super) has_new_match: bool,
    /// The members are in the order of their sessions' numbers.
    pub members: Vec<(SessionKey, SubscriptionOptions)>,
    /// The index of the member that is asked first.
    pub turn: usize,
    /// While a replay's session has a link, this is the cursor as of its last report.
    pub cursor: Option<Cursor>,
    pub bridge: Option<Box<Bridge>>,
    /// It counts the times that a command has put the cursor somewhere.
    pub version: u64,
    pub backlog: Backlog,
    /// Messages that a member has yet to acknowledge.
    pub assigned: BTreeMap<Offset, Assigned>,
    /// Messages whose member left, each with its `after_gap`. These go out first.
    pub requeued: BTreeMap<Offset, bool>,
    /// Messages that only absent or busy members may read, set aside so that the others can go on.
    pub parked: BTreeSet<Offset>,
    /// The offsets whose row says otherwise than `parked`.
    unstored: BTreeSet<Offset>,
    /// It is there if `group/set` has made the group, or has been applied to it.
    pub standing: Option<Box<StandingGroup>>,
}

#[derive(Clone, Copy)]
pub struct Assigned {
    /// The number of the member's session.
    pub member: u64,
    /// Whether it follows a gap in history, which whoever gets it must be told.
    pub after_gap: bool,
}

impl Consumer {
    /// Whether it gets topics outside history, by its backlog or by its session's.
    pub fn is_plain(&self) -> bool {
        self.cursor.as_ref().is_none_or(|cursor| cursor.is_plain)
    }

    pub fn is_shared(&self) -> bool {
        is_shared(&self.name)
    }

    pub fn is_seeking(&self) -> bool {
        self.cursor.as_ref().is_some_and(|it| !it.is_placed())
            || self.bridge.as_ref().is_some_and(|it| it.refill.is_some())
    }

    /// The session whose own replay this is.
    pub fn owner(&self) -> Option<SessionKey> {
        (self.members.first())
            .filter(|_| !self.is_shared())
            .map(|&(key, _)| key)
    }

    pub fn backlog_len(&self) -> u64 {
        self.backlog.len() + (self.assigned.len() + self.requeued.len() + self.parked.len()) as u64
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
        (self
            .assigned
            .keys()
            .chain(self.requeued.keys())
            .chain(&self.parked))
        .copied()
    }

    /// Whether a message is among those.
    pub fn holds(&self, offset: Offset) -> bool {
        self.assigned.contains_key(&offset) || self.holds_back(offset)
    }

    /// Whether a message is requeued or parked.
    #[inline]
    pub fn holds_back(&self, offset: Offset) -> bool {
        self.requeued.contains_key(&offset) || self.parked.contains(&offset)
    }

    /// Notes that the group is done with some messages.
    #[inline]
    pub(super) fn forget_failures(&mut self, offsets: impl RangeBounds<Offset>) {
        if let Some(standing) = &mut self.standing {
            standing.forget(offsets);
        }
    }

    /// The lowest offset that is owed apart from the cursor.
    pub fn oldest(&self) -> Option<Offset> {
        let firsts = [
            self.assigned.keys().next(),
            self.requeued.keys().next(),
            self.parked.first(),
        ];
        let queued = self.backlog.front().map(|(offset, _)| offset);
        firsts.into_iter().flatten().copied().chain(queued).min()
    }

    /// What waits for a member, in the order in which it goes out.
    pub fn waiting(&self) -> impl Iterator<Item = Offset> {
        (self.requeued.keys().copied()).chain(self.backlog.ranges().flatten())
    }

    pub fn has_waiting(&self) -> bool {
        !self.requeued.is_empty() || !self.backlog.is_empty()
    }

    pub fn via(&self, after_gap: bool) -> Via {
        match self.cursor {
            Some(_) => Via::Replay { after_gap },
            None => Via::Plain,
        }
    }

    pub(super) fn cursor_mut(&mut self) -> &mut Cursor {
        self.cursor.as_mut().expect("the consumer has a cursor")
    }

    /// Whether retention may have taken messages from its cursor at this offset.
    pub(super) fn is_gap_at(&self, offset: Offset, trimmed: &crate::log::Trimmed) -> bool {
        self.cursor.as_ref().is_some_and(|cursor| {
            let overtakes = |lost: &crate::log::Trimmed| {
                lost.overtakes(&self.filter, offset, cursor.position.trims)
            };
            cursor.lost(trimmed).is_some_and(overtakes)
        })
    }

    /// Returns false, and does nothing, if the move is stale.
    pub(super) fn move_cursor(&mut self, moved: &CursorMove, head: Offset) -> bool {
        let Some(cursor) = self
            .cursor
            .as_mut()
            .filter(|_| self.version == moved.version)
        else {
            return false;
        };
        (cursor.position, cursor.lookup) = (moved.to, None);
        // A message may have come for it since it was seen at the head.
        cursor.position.is_live &= cursor.last_match < moved.to.next;
        cursor.go_live_at(head);
        true
    }

    /// Takes a message that is requeued, parked or the first of the backlog, and returns its `after_gap`.
    /// A parked one has left that with the cursor, for whichever message goes out first.
    pub(super) fn take_owed(&mut self, offset: Offset) -> Option<bool> {
        if self.take_queued(offset) {
            return Some(false);
        }
        let has_untold_gap = (self.cursor.as_ref()).is_some_and(|it| it.position.after_gap);
        (self.requeued.remove(&offset))
            .or_else(|| self.set_parked(offset, false).then_some(has_untold_gap))
    }

    /// Returns false, and does nothing, unless the message is the first of the backlog.
    pub(super) fn take_queued(&mut self, offset: Offset) -> bool {
        let is_first = (self.backlog.front()).is_some_and(|(first, _)| first == offset);
        if is_first {
            self.backlog.pop();
        }
        is_first
    }

    /// Drops the oldest message that has not been sent. Returns false if there is none.
    pub(super) fn drop_oldest(&mut self) -> bool {
        let queued = self.backlog.front().map(|(offset, _)| offset);
        let oldest = self.parked.first().copied().or(queued);
        oldest.inspect(|&it| self.forget_failures(it..=it));
        oldest.and_then(|offset| self.take_owed(offset)).is_some()
    }

    /// Returns whether that changed anything.
    pub(super) fn set_parked(&mut self, offset: Offset, is_parked: bool) -> bool {
        let has_changed = match is_parked {
            true => self.parked.insert(offset),
            false => self.parked.remove(&offset),
        };
        if has_changed && !self.unstored.remove(&offset) {
            self.unstored.insert(offset);
        }
        has_changed
    }

    pub(super) fn has_assigned_to(&self, member: u64) -> bool {
        self.assigned.values().any(|it| it.member == member)
    }

    /// It does nothing if a seek has let the message go since, and perhaps assigned it to another.
    pub(super) fn acknowledge(&mut self, offset: Offset, member: u64) {
        if let Entry::Occupied(assigned) = self.assigned.entry(offset)
            && assigned.get().member == member
        {
            assigned.remove();
            self.forget_failures(offset..=offset);
        }
    }

    /// Requeues what is assigned to a member, and returns whether there was any.
    pub(super) fn requeue(&mut self, member: u64) -> bool {
        let before = self.requeued.len();
        let its = self.assigned.extract_if(.., |_, it| it.member == member);
        self.requeued
            .extend(its.map(|(offset, it)| (offset, it.after_gap)));
        self.requeued.len() > before
    }

    /// Forgets the messages in `ranges` that are assigned, requeued or parked.
    pub(super) fn release(&mut self, ranges: &[Range<Offset>]) {
        for range in ranges.iter().filter(|range| !range.is_empty()) {
            (self.assigned.extract_if(range.clone(), |_, _| true)).for_each(drop);
            (self.requeued.extract_if(range.clone(), |_, _| true)).for_each(drop);
            self.forget_failures(range.clone());
            for offset in Vec::from_iter(self.parked.range(range.clone()).copied()) {
                self.set_parked(offset, false);
            }
        }
    }

    /// Writes its rows. Unless `logs_links`, what is assigned is stored as requeued.
    pub(super) fn store(&mut self, journal: &mut Journal, logs_links: bool) {
        (self.is_dirty, self.has_new_match) = (false, false);
        let (head, mut row) = (journal.next_offset(), Vec::new());
        row.put_str(&self.name);
        row.put_varints([self.backlog.start(head), self.version, self.turn as u64]);
        let member = |it: &Assigned| if logs_links { it.member } else { NOBODY };
        let assigned =
            (self.assigned.iter()).map(|(&offset, it)| (offset, (member(it), it.after_gap)));
        let requeued = (self.requeued.iter()).map(|(&offset, &gap)| (offset, (NOBODY, gap)));
        let mut last = 0;
        row.put_list(
            BTreeMap::from_iter(assigned.chain(requeued)),
            |row, (offset, (member, after_gap))| {
                row.put_varint(offset - std::mem::replace(&mut last, offset));
                row.put_varint(member << 1 | u64::from(after_gap));
            },
        );
        if let Some(cursor) = &self.cursor {
            cursor.encode(head, logs_links, &mut row);
        }
        journal.put(rows::CONSUMERS, &rows::key(self.number, &[]), &row);
        if let Some(standing) = &mut self.standing {
            standing.store(journal, self.number);
        }
        for offset in std::mem::take(&mut self.unstored) {
            let row_key = rows::key(self.number, &offset.to_be_bytes());
            match self.parked.contains(&offset) {
                true => journal.put(rows::PARKED, &row_key, &[]),
                false => journal.delete(rows::PARKED, &row_key),
            }
        }
    }

    pub(super) fn store_backlog(&mut self, journal: &mut Journal) {
        if self.is_stored {
            rows::store_backlog(journal, self.number, &mut self.backlog);
        }
    }

    /// Reads what follows the name in its row.
    pub(super) fn restore(&mut self, input: &mut Decoder<'_>) -> Result<(), Malformed> {
        self.is_stored = true;
        self.backlog.discard_below(input.varint()?);
        (self.version, self.turn) = (input.varint()?, rows::decode_number(input)?);
        self.assigned.clear();
        self.requeued.clear();
        let mut offset: Offset = 0;
        for _ in 0..input.varint()? {
            offset = offset.saturating_add(input.varint()?);
            let holder = input.varint()?;
            match (holder >> 1, holder & 1 == 1) {
                (NOBODY, after_gap) => _ = self.requeued.insert(offset, after_gap),
                (member, after_gap) => {
                    _ = self.assigned.insert(offset, Assigned { member, after_gap })
                }
            }
        }
        self.cursor = (!input.is_empty())
            .then(|| Cursor::decode(input))
            .transpose()?;
        Ok(())
    }
}

impl State {
    /// The consumers in an order that is the same on every node, for changing them one by one.
    pub(super) fn consumer_keys(&self) -> Vec<ConsumerKey> {
        self.consumer_numbers.values().copied().collect()
    }

    pub(super) fn add_consumer(
        &mut self,
        cx: &mut Context<'_>,
        number: u64,
        name: Arc<str>,
    ) -> ConsumerKey {
        let filter: Arc<str> = inner_of(&name).into();
        let key = self.consumers.insert(Consumer {
            number,
            name: name.clone(),
            filter: filter.clone(),
            ..Consumer::default()
        });
        self.consumer_numbers.insert(number, key);
        self.router.add(&filter, RouteTarget::Consumer(key), None);
        if is_shared(&name) {
            self.groups.insert(name, key);
        }
        cx.emit(self, Event::ConsumerAdded(key));
        key
    }

    pub(super) fn remove_consumer(&mut self, cx: &mut Context<'_>, key: ConsumerKey) {
        self.detach_bridge(cx, key);
        let consumer = self.consumers.remove(key).expect("it has not been removed");
        let number = consumer.number;
        self.consumer_numbers.remove(&number);
        self.router
            .remove(&consumer.filter, RouteTarget::Consumer(key));
        if self.groups.get(&consumer.name) == Some(&key) {
            self.groups.remove(&consumer.name);
        }
        if consumer.is_stored {
            rows::delete_backlog(cx.journal, number, &consumer.backlog);
            for offset in consumer.parked.symmetric_difference(&consumer.unstored) {
                (cx.journal).delete(rows::PARKED, &rows::key(number, &offset.to_be_bytes()));
            }
            if consumer.standing.is_some() {
                cx.journal.delete(rows::GROUPS, &rows::key(number, &[]));
            }
            cx.journal.delete(rows::CONSUMERS, &rows::key(number, &[]));
        }
        cx.emit(self, Event::ConsumerRemoved(key));
    }

    /// Removes a consumer, and first its members' subscriptions.
    pub(super) fn dissolve(&mut self, cx: &mut Context<'_>, key: ConsumerKey) {
        let name = self.consumers[key].name.clone();
        for (session, _) in self.consumers[key].members.clone() {
            self.remove_subscription(cx, session, &name);
        }
        if self.consumers.contains_key(key) {
            self.remove_consumer(cx, key);
        }
    }

    /// The rights of a consumer's members. A standing group is also owed what none of them may read.
    pub fn readers_of(&self, key: ConsumerKey) -> Vec<Rights> {
        if self.consumers[key].standing.is_some() {
            return vec![Rights::unrestricted()];
        }
        let members = self.consumers[key].members.iter();
        members
            .map(|&(it, _)| self.sessions[it].rights().clone())
            .collect()
    }

    /// Whether none of a consumer's members has a link.
    pub fn is_unattended(&self, key: ConsumerKey) -> bool {
        (self.consumers[key].members.iter()).all(|&(it, _)| self.sessions[it].link.is_none())
    }
}
