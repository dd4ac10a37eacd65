//! One assignment while it is being planned: who has room, and so who gets the next message.

use foldhash::HashMap;

use super::key_order::KeyOrder;
use crate::broker::state::{Assignee, ConsumerKey, View};
use crate::log::{Message, Offset};

/// The most messages in one assignment.
pub const MAX_PICKS: usize = 2048;
/// One assignment may park this many messages, however little room there is.
const MIN_PICKS: usize = 256;
/// A member who has a key is assigned its next messages beyond its window, which is cheaper than
/// parking them: as many again, and at least this many.
const MIN_OVERDRAFT: usize = 64;
/// An ordered group waits once this many messages are parked.
const MAX_PARKED_IN_ORDER: usize = 250_000;

/// An assignment that is being planned.
pub struct AssignmentPlan {
    pub group: ConsumerKey,
    /// How many more messages each member can be assigned, by index.
    room: Vec<usize>,
    pub total_room: usize,
    /// How many more each can be assigned beyond that, if it has their keys.
    overdraft: Vec<usize>,
    pub key_order: Option<Box<KeyOrder>>,
    turn: usize,
    /// How many messages to look at.
    pub most: usize,
    pub picks: Vec<(Offset, Assignee)>,
}

impl AssignmentPlan {
    /// Returns `None` if no member has room.
    pub fn new(view: &View<'_>, key: ConsumerKey) -> Option<Self> {
        let group = &view.consumers()[key];
        let mut assigned = HashMap::<u64, usize>::default();
        (group.assigned.values()).for_each(|it| *assigned.entry(it.member).or_default() += 1);
        let room_of = |&(member, _): &_| {
            let session = &view.sessions()[member];
            // A member who may read none of the filter must not move the group on.
            let link = (session.link).filter(|_| session.rights().may_read_some_of(&group.filter));
            let window = link.map_or(0, |link| usize::from(link.receive_maximum));
            let overdraft = link.map_or(0, |_| window.max(MIN_OVERDRAFT));
            let has = assigned.get(&session.number).copied().unwrap_or(0);
            (
                window.saturating_sub(has),
                overdraft.saturating_sub(has.saturating_sub(window)),
            )
        };
        let (room, overdraft): (Vec<_>, _) = group.members.iter().map(room_of).unzip();
        let total_room: usize = room.iter().sum();
        (total_room > 0).then(|| Self {
            group: key,
            room,
            total_room,
            overdraft,
            key_order: None,
            turn: group.turn,
            most: total_room.clamp(MIN_PICKS, MAX_PICKS),
            picks: Vec::new(),
        })
    }

    /// The messages that go before those of the cursor. An ordered group takes all by their offsets.
    pub fn waiting(&self, view: &View<'_>) -> Vec<Offset> {
        let group = &view.consumers()[self.group];
        let cursor = group.cursor.as_ref().filter(|_| self.key_order.is_some());
        let below = cursor.map_or(Offset::MAX, |it| it.position.offset(view.head()));
        let is_before = |offset: &Offset| *offset < below || group.requeued.contains_key(offset);
        group
            .waiting()
            .take(self.most)
            .take_while(is_before)
            .collect()
    }

    pub fn members_with_room(&self) -> impl Iterator<Item = usize> {
        (0..self.room.len()).filter(|&index| self.room[index] > 0)
    }

    /// Gives a message to the next member that has room and may read it.
    #[inline]
    pub fn choose_any(&mut self, view: &View<'_>, message: &Message<'_>) -> Option<Assignee> {
        let mut candidates = view.candidates(self.group, self.turn, message);
        let (index, session) = candidates.find(|&(index, _)| self.room[index] > 0)?;
        self.room[index] -= 1;
        (self.total_room, self.turn) = (self.total_room - 1, index + 1);
        Some(Assignee::Member(session.number))
    }

    /// Gives a message to the member with this number, if that has room and may read it.
    #[inline]
    fn choose(&mut self, view: &View<'_>, number: u64, message: &Message<'_>) -> Option<Assignee> {
        let index = view.member_index(self.group, number)?;
        let first = view.candidates(self.group, index, message).next();
        first.filter(|&(it, _)| it == index)?;
        match self.room[index].checked_sub(1) {
            Some(left) => (self.room[index], self.total_room) = (left, self.total_room - 1),
            None => self.overdraft[index] = self.overdraft[index].checked_sub(1)?,
        }
        Some(Assignee::Member(number))
    }

    /// Picks for an ordered group, in which a message goes only where those before it are.
    #[inline]
    pub fn pick_in_order(
        &mut self,
        view: &View<'_>,
        key_order: &mut KeyOrder,
        message: &Message<'_>,
    ) -> Option<Assignee> {
        let (group, lane) = (
            &view.consumers()[self.group],
            key_order.lane_of(message.topic),
        );
        let chosen = match key_order.predecessor(group, lane, message.offset) {
            None => self.choose_any(view, message),
            Some(Assignee::Member(number)) => self.choose(view, number, message),
            Some(_) => None,
        };
        let may_park =
            || group.parked.len() < MAX_PARKED_IN_ORDER || group.holds_back(message.offset);
        let assignee = chosen.or_else(|| may_park().then_some(Assignee::Parked))?;
        key_order.note_pick(lane, message.offset, assignee);
        Some(assignee)
    }
}
