//! Planning which member of a group gets which message, and sending members what they are assigned.

use std::ops::Bound::{Excluded, Unbounded};

use foldhash::HashMap;

use super::catch_up::Progress;
use super::fetch::{Page, ReadFor, backing_of, query_history};
use super::output::Lane;
use super::{ConnectionKey, Delivery};
use crate::broker::state::{
    Assignee, Assignment, Command, ConsumerKey, CursorMove, CursorPosition, DeliveryOptions,
    DropCause, InFlight, SessionKey, Source, SubscriptionOptions, Via, View, turn_work,
};
use crate::log::{Message, Offset};
use crate::mqtt::QoS;

/// The most messages in one assignment.
const MAX_PICKS: usize = 2048;
/// One assignment may park this many messages, however little room there is.
const MIN_PICKS: usize = 256;
const PLANS_PER_TURN: usize = 512;
const PICK_WORK: usize = 2;

/// A group's message that a member here is yet to be sent.
#[derive(Clone, Copy)]
pub struct AssignedMessage {
    /// The number of the group's consumer.
    pub group: u64,
    pub offset: Offset,

    options: SubscriptionOptions,
    via: Via,
}

/// An assignment that is being planned.
struct AssignmentPlan {
    group: ConsumerKey,
    /// How many more messages each member can be assigned, by index.
    room: Vec<usize>,
    total_room: usize,
    turn: usize,
    /// How many messages to look at.
    most: usize,
    picks: Vec<(Offset, Assignee)>,
}

impl AssignmentPlan {
    fn members_with_room(&self) -> impl Iterator<Item = usize> {
        (0..self.room.len()).filter(|&index| self.room[index] > 0)
    }
}

impl Delivery {
    /// Proposes the next assignment or step of a seek for a turn of the consumers that may need one.
    pub fn plan(&mut self, view: &View<'_>) {
        if !self.role.is_member {
            return;
        }
        let (earlier, later) = (
            ..=self.last_planned,
            (Excluded(self.last_planned), Unbounded),
        );
        let round = self.to_plan.range(later).chain(self.to_plan.range(earlier));
        let mut work = 0;
        for key in Vec::from_iter(round.copied().take(PLANS_PER_TURN)) {
            if work >= turn_work() {
                break;
            }
            self.to_plan.remove(&key);
            self.last_planned = key;
            work += view
                .consumers()
                .get(key)
                .map_or(0, |it| it.members.len() + it.assigned.len() / 8);
            match view.consumers().get(key) {
                Some(_) if self.readers[key].is_planning || !self.plans_for(view, key) => {}
                Some(consumer) if consumer.is_seeking() => self.plan_seek(view, key),
                Some(consumer) if consumer.is_shared() => {
                    if let Some(assignment) = self.plan_assignment(view, key) {
                        work += assignment.picks.len() * PICK_WORK;
                        self.readers[key].is_planning = true;
                        self.propose(Command::Assign(assignment.into()));
                    }
                }
                _ => {}
            }
        }
    }

    pub(super) fn plan_applied(&mut self, view: &View<'_>, key: ConsumerKey) {
        self.readers[key].is_planning &= !self.is_own(view);
        if !view.consumers()[key].is_seeking() {
            self.answer_seeks(view, key);
        }
        self.wake_consumer(view, key);
    }

    /// Reading for a consumer falls to the node of its first connected member.
    fn plans_for(&self, view: &View<'_>, key: ConsumerKey) -> bool {
        let members = &view.consumers()[key].members;
        match members.iter().find_map(|&(it, _)| view.sessions()[it].link) {
            Some(link) => link.node == self.role.node,
            None => {
                (!members.is_empty() || view.consumers()[key].bridge.is_some())
                    && (self.role.is_first || !self.readers[key].seeks.is_empty())
            }
        }
    }

    fn plan_assignment(&mut self, view: &View<'_>, key: ConsumerKey) -> Option<Assignment> {
        let group = &view.consumers()[key];
        if !self.is_lagging(view, key) && group.parked.is_empty() {
            return None;
        }
        let mut assigned = HashMap::<u64, usize>::default();
        (group.assigned.values()).for_each(|it| *assigned.entry(it.member).or_default() += 1);
        let room = Vec::from_iter(group.members.iter().map(|&(member, _)| {
            let session = &view.sessions()[member];
            // A member who may read none of the filter must not move the group on.
            let link = (session.link).filter(|_| session.rights().may_read_some_of(&group.filter));
            let most = link.map_or(0, |link| usize::from(link.receive_maximum));
            most.saturating_sub(assigned.get(&session.number).copied().unwrap_or(0))
        }));
        let total_room: usize = room.iter().sum();
        let most = total_room.clamp(MIN_PICKS, MAX_PICKS);
        let mut plan = AssignmentPlan {
            group: key,
            room,
            total_room,
            turn: group.turn,
            most,
            picks: Vec::new(),
        };
        let unseen = plan
            .members_with_room()
            .map(|it| *self.parked_seen(view, key, it))
            .min()?;
        if group.parked.range(unseen..).next().is_some() {
            self.plan_from_parked(view, &mut plan, unseen)?;
        } else if group.has_waiting() {
            self.plan_from_backlog(view, &mut plan)?;
        } else {
            return self.plan_from_cursor(view, plan);
        }
        (!plan.picks.is_empty()).then_some(Assignment {
            group: group.number,
            picks: plan.picks,
            cursor: None,
            after_gap: false,
        })
    }

    fn parked_seen(&mut self, view: &View<'_>, key: ConsumerKey, member: usize) -> &mut Offset {
        let number = view.sessions()[view.consumers()[key].members[member].0].number;
        self.readers[key].parked_seen.entry(number).or_default()
    }

    /// Members with room go through what is parked before they get anything newer.
    fn plan_from_parked(
        &mut self,
        view: &View<'_>,
        plan: &mut AssignmentPlan,
        from: Offset,
    ) -> Option<()> {
        let key = plan.group;
        let parked = Vec::from_iter(
            view.consumers()[key]
                .parked
                .range(from..)
                .copied()
                .take(plan.most),
        );
        let mut page = self.page_for(view, ReadFor::Parked(key), &parked)?;
        let mut passing = Vec::from_iter(plan.members_with_room());
        for offset in parked {
            if !page.seek(offset) {
                break;
            }
            let message = page.message(offset);
            let readers = message.iter().flat_map(|it| view.candidates(key, 0, it));
            let readers = Vec::from_iter(readers.map(|(index, _)| index));
            passing.retain(|index| !readers.contains(index));
            for &index in &passing {
                let seen = self.parked_seen(view, key, index);
                *seen = (offset + 1).max(*seen);
            }
            match self.pick_owed(view, plan, offset, message) {
                Some(Assignee::Parked) => {}
                Some(assignee) => plan.picks.push((offset, assignee)),
                None => break,
            }
        }
        if plan.picks.is_empty() {
            self.to_plan.insert(key);
        }
        Some(())
    }

    fn plan_from_backlog(&mut self, view: &View<'_>, plan: &mut AssignmentPlan) -> Option<()> {
        let waiting = Vec::from_iter(view.consumers()[plan.group].waiting().take(plan.most));
        let mut page = self.page_for(view, ReadFor::Group(plan.group), &waiting)?;
        for offset in waiting {
            let picked = (page.seek(offset))
                .then(|| self.pick_owed(view, plan, offset, page.message(offset)));
            let Some(Some(assignee)) = picked else { break };
            plan.picks.push((offset, assignee));
        }
        self.readers[plan.group].backlog_fetch.page =
            Some(page).filter(|it| it.found.peek().is_some());
        Some(())
    }

    fn plan_from_cursor(
        &mut self,
        view: &View<'_>,
        mut plan: AssignmentPlan,
    ) -> Option<Assignment> {
        let (key, head) = (plan.group, view.head());
        let (group, fetch) = (&view.consumers()[key], &mut self.readers[key].cursor_fetch);
        let cursor = group
            .cursor
            .as_ref()
            .filter(|it| it.position.offset(head) < head && !fetch.is_pending())?;
        let mut start = cursor.position;
        cursor.note_trims(&mut start, view.trimmed(), &group.filter);
        let query = || query_history(group.filter.clone(), start.next, cursor.is_owed, plan.most);
        let Page { mut found, .. } =
            *(fetch.page.take()).or_else(|| self.fetch(view, ReadFor::Cursor(key), query()))?;
        let after_gap = start.after_gap || found.lost();
        while let Some(message) = found.peek() {
            if view.timeline().wall_of(&message) >= cursor.not_before
                && !view.has_expired(&message)
                && !cursor.has_lost(&message, view.trimmed())
                && !self.is_excluded(view, key, &message)
            {
                match self.pick(view, &mut plan, &message) {
                    Some(Assignee::Nobody) => {}
                    Some(assignee) => plan.picks.push((message.offset, assignee)),
                    None => break,
                }
            }
            found.advance();
        }
        let next = found.peek().map_or(found.next(), |message| message.offset);
        let to = CursorPosition {
            next,
            is_live: next >= head,
            after_gap: after_gap && plan.picks.is_empty(),
            trims: start.trims,
        };
        (next > start.next).then_some(Assignment {
            group: group.number,
            picks: plan.picks,
            cursor: Some(CursorMove {
                consumer: group.number,
                version: group.version,
                to,
            }),
            after_gap,
        })
    }

    /// Picks as `pick` does, for a message that the log may have lost.
    fn pick_owed(
        &mut self,
        view: &View<'_>,
        plan: &mut AssignmentPlan,
        offset: Offset,
        message: Option<Message<'_>>,
    ) -> Option<Assignee> {
        let group = &view.consumers()[plan.group];
        let cause = match &message {
            None => view.cause_of_absence(offset, group.via(false)),
            Some(message) if message.is_erased() => return Some(Assignee::Nobody),
            Some(message) if view.has_expired(message) => DropCause::Expired,
            Some(message) => return self.pick(view, plan, message),
        };
        self.count_drops(view, &group.name, cause, 1);
        Some(Assignee::Nobody)
    }

    /// Chooses who gets a message, or returns `None` if the group has to wait.
    fn pick(
        &mut self,
        view: &View<'_>,
        plan: &mut AssignmentPlan,
        message: &Message<'_>,
    ) -> Option<Assignee> {
        if plan.total_room == 0 {
            return None;
        }
        let mut candidates = view.candidates(plan.group, plan.turn, message).peekable();
        if candidates.peek().is_none() {
            self.count_drops(
                view,
                &view.consumers()[plan.group].name,
                DropCause::Forbidden,
                1,
            );
            return Some(Assignee::Nobody);
        }
        let Some((index, session)) = candidates.find(|&(index, _)| plan.room[index] > 0) else {
            return Some(Assignee::Parked);
        };
        plan.room[index] -= 1;
        (plan.total_room, plan.turn) = (plan.total_room - 1, index + 1);
        Some(Assignee::Member(session.number))
    }

    pub(super) fn queue_assigned(
        &mut self,
        view: &View<'_>,
        group: ConsumerKey,
        (member, options): (SessionKey, SubscriptionOptions),
        offset: Offset,
        after_gap: bool,
    ) {
        if let Some(&key) = self.attached.get(member) {
            let group = &view.consumers()[group];
            let assigned = AssignedMessage {
                group: group.number,
                offset,

                options,
                via: group.via(after_gap),
            };
            self.connections[key]
                .outgoing()
                .assigned
                .push_back(assigned);
            self.wake(key);
        }
    }

    pub(super) fn send_next_assigned(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        page: &mut Option<Box<Page>>,
    ) -> Progress {
        let AssignedMessage {
            group,
            offset,
            options,
            via,
        } = self.connections[key].outgoing().assigned[0];
        if !page.as_mut().is_some_and(|page| page.seek(offset)) {
            return self.turn_page(view, key, page);
        }
        let untold = &self.connections[key].outgoing().untold_gaps;
        let via = match untold.contains(&group) {
            true => Via::Replay { after_gap: true },
            false => via,
        };
        let (mut is_sent, mut awaits_ack) = (false, false);
        if let Some(message) = self.deliverable(view, key, page, offset, via) {
            let options = DeliveryOptions::of(&message, options);
            if !self.has_room(key, options.qos) {
                return Progress::Blocked;
            }
            // Until the group has heard of this, a crash would give the message to another member too.
            if options.qos == QoS::ExactlyOnce
                && view.consumer_numbered(group).is_some_and(|it| it.is_stored)
            {
                let ticket = self.report_ticket(key);
                self.write(key, Lane::Delivery, ticket, |_, _| {});
            }
            let is_assigned = options.qos == QoS::AtLeastOnce;
            let mut entry = InFlight::new(Source::Log(offset), options, via);
            (entry.consumer, entry.is_assigned) = (group, is_assigned);
            is_sent = self.send(view, key, &message, backing_of(page), entry);
            awaits_ack = is_sent && is_assigned;
        }
        if via == (Via::Replay { after_gap: true }) {
            match is_sent {
                true => self.connections[key]
                    .outgoing()
                    .untold_gaps
                    .retain(|&it| it != group),
                false => self.pass_gap_on(view, key, group),
            }
        }
        self.connections[key].outgoing().assigned.pop_front();
        if !awaits_ack {
            self.acknowledge_assigned(key, group, offset);
        }
        Progress::Made(1)
    }

    /// The group waits for this, so it is reported at once.
    pub(super) fn acknowledge_assigned(&mut self, key: ConnectionKey, group: u64, offset: Offset) {
        self.connections[key]
            .outgoing()
            .acknowledged
            .push((group, offset));
        self.report_soon(key);
    }
}
