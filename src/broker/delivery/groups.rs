//! Planning which member of a group gets which message.

use std::collections::VecDeque;
use std::ops::Bound::{Excluded, Unbounded};

use super::Delivery;
use super::fetch::{Page, ReadFor, query_history};
use super::key_order::KeyOrder;
use super::plan::{AssignmentPlan, MAX_PICKS};
use crate::broker::state::{
    Assignee, Assignment, Command, ConsumerKey, CursorMove, CursorPosition, DropCause, View,
    turn_work,
};
use crate::log::{Message, Offset};

const PLANS_PER_TURN: usize = 512;
const PICK_WORK: usize = 2;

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
                Some(consumer) if consumer.is_seeking() => {
                    self.readers[key].key_order = None;
                    self.plan_seek(view, key);
                }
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
        match self.is_own(view) {
            true => self.readers[key].is_planning = false,
            // Only the node that has picked the messages has seen their keys.
            false => self.readers[key].key_order = None,
        }
        if !view.consumers()[key].is_seeking() {
            self.answer_seeks(view, key);
        }
        self.wake_consumer(view, key);
    }

    /// Reading for a consumer falls to the node of its first connected member.
    fn plans_for(&self, view: &View<'_>, key: ConsumerKey) -> bool {
        let consumer = &view.consumers()[key];
        match consumer
            .members
            .iter()
            .find_map(|&(it, _)| view.sessions()[it].link)
        {
            Some(link) => link.node == self.role.node,
            None => {
                (!consumer.members.is_empty()
                    || consumer.standing.is_some()
                    || consumer.bridge.is_some())
                    && (self.role.is_first || !self.readers[key].seeks.is_empty())
            }
        }
    }

    fn plan_assignment(&mut self, view: &View<'_>, key: ConsumerKey) -> Option<Assignment> {
        let group = &view.consumers()[key];
        if group.given_up().next().is_some() {
            return self.plan_dead_letters(view, key);
        } else if !self.is_lagging(view, key) && group.parked.is_empty() {
            return None;
        }
        let mut plan = AssignmentPlan::new(view, key)?;
        plan.key_order = group.settings().order_by.map(|order_by| {
            let known = self.readers[key].key_order.take();
            (known.filter(|it| it.order_by == order_by))
                .unwrap_or_else(|| KeyOrder::new(order_by).into())
        });
        let assignment = self.fill_plan(view, &mut plan);
        self.readers[key].key_order = plan.key_order;
        assignment.filter(|it| !it.is_empty())
    }

    fn fill_plan(&mut self, view: &View<'_>, plan: &mut AssignmentPlan) -> Option<Assignment> {
        let (key, group) = (plan.group, &view.consumers()[plan.group]);
        if let Some(key_order) = &mut plan.key_order {
            self.index_keys(view, key, key_order)?;
            if let Some(offset) = key_order.begin_plan(group) {
                self.readers[key].note_parked(offset);
            }
        }
        let unseen = plan
            .members_with_room()
            .map(|it| *self.parked_seen(view, key, it))
            .min()?;
        let parked = match &mut plan.key_order {
            Some(key_order) => key_order.take_ready(group, unseen, plan.most),
            None => group
                .parked
                .range(unseen..)
                .copied()
                .take(plan.most)
                .collect(),
        };
        if !parked.is_empty() {
            self.plan_from_parked(view, plan, parked)?;
        } else if let waiting = plan.waiting(view)
            && !waiting.is_empty()
        {
            self.plan_from_backlog(view, plan, waiting)?;
        } else {
            return self.plan_from_cursor(view, plan);
        }
        Some(Assignment {
            picks: std::mem::take(&mut plan.picks),
            ..Assignment::of(group)
        })
    }

    /// Reads the keys of a page of the group's messages. Returns `None` until all are known.
    fn index_keys(
        &mut self,
        view: &View<'_>,
        key: ConsumerKey,
        key_order: &mut KeyOrder,
    ) -> Option<()> {
        let (Some(from), group) = (key_order.unindexed, &view.consumers()[key]) else {
            return Some(());
        };
        let sent = (group.assigned.range(from..).map(|(it, _)| it))
            .chain(group.requeued.range(from..).map(|(it, _)| it));
        let mut offsets = Vec::from_iter(
            sent.chain(group.parked.range(from..).take(MAX_PICKS))
                .copied(),
        );
        if offsets.is_empty() {
            key_order.unindexed = None;
            return Some(());
        }
        offsets.sort_unstable();
        offsets.truncate(MAX_PICKS);
        let mut page = self.page_for(view, ReadFor::Parked(key), &offsets)?;
        for offset in offsets {
            if !page.seek(offset) {
                break;
            }
            key_order.index(offset, page.message(offset).map_or("", |it| it.topic));
            key_order.unindexed = Some(offset + 1);
        }
        self.to_plan.insert(key);
        None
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
        parked: Vec<Offset>,
    ) -> Option<()> {
        let key = plan.group;
        let mut page = self.page_for(view, ReadFor::Parked(key), &parked)?;
        let mut passing = Vec::from_iter(plan.members_with_room());
        for offset in parked {
            if !page.seek(offset) {
                break;
            }
            let message = page.message(offset);
            if !passing.is_empty() && plan.key_order.as_ref().is_none_or(|it| it.is_head(offset)) {
                let readers = message.iter().flat_map(|it| view.candidates(key, 0, it));
                let readers = Vec::from_iter(readers.map(|(index, _)| index));
                passing.retain(|index| !readers.contains(index));
                for &index in &passing {
                    let seen = self.parked_seen(view, key, index);
                    *seen = (offset + 1).max(*seen);
                }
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

    fn plan_from_backlog(
        &mut self,
        view: &View<'_>,
        plan: &mut AssignmentPlan,
        waiting: Vec<Offset>,
    ) -> Option<()> {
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
        plan: &mut AssignmentPlan,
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
        let mut queued = VecDeque::from_iter(
            (group.backlog.ranges().flatten())
                .take(plan.key_order.as_ref().map_or(0, |_| plan.most + 1)),
        );
        while let Some(message) = found.peek() {
            if self
                .pick_queued_below(view, plan, &mut queued, message.offset)
                .is_none()
            {
                break;
            }
            if view.timeline().wall_of(&message) >= cursor.not_before
                && !view.has_expired(&message)
                && !cursor.has_lost(&message, view.trimmed())
                && !self.is_excluded(view, key, &message)
            {
                match self.pick(view, plan, &message) {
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
        (next > start.next).then(|| Assignment {
            picks: std::mem::take(&mut plan.picks),
            cursor: Some(CursorMove {
                consumer: group.number,
                version: group.version,
                to,
            }),
            after_gap,
            ..Assignment::of(group)
        })
    }

    /// Picks the messages of the backlog that lie before the cursor's next. `queued` has more of them than
    /// one plan takes. Returns `None` if the cursor has to wait.
    #[inline]
    fn pick_queued_below(
        &mut self,
        view: &View<'_>,
        plan: &mut AssignmentPlan,
        queued: &mut VecDeque<Offset>,
        below: Offset,
    ) -> Option<()> {
        while let Some(&offset) = queued.front().filter(|&&it| it < below) {
            if plan.picks.len() >= plan.most {
                return None;
            }
            let mut page =
                self.page_for(view, ReadFor::Group(plan.group), queued.make_contiguous())?;
            let picked = (page.seek(offset))
                .then(|| self.pick_owed(view, plan, offset, page.message(offset)));
            self.readers[plan.group].backlog_fetch.page = Some(page);
            plan.picks.push((offset, picked??));
            queued.pop_front();
        }
        Some(())
    }

    /// Picks as `pick` does, for a message that the log may have lost.
    fn pick_owed(
        &mut self,
        view: &View<'_>,
        plan: &mut AssignmentPlan,
        offset: Offset,
        message: Option<Message<'_>>,
    ) -> Option<Assignee> {
        match self.still_owed(view, plan.group, offset, message) {
            Some(message) => self.pick(view, plan, &message),
            None => Some(Assignee::Nobody),
        }
    }

    /// Withholds a message that has been erased, and counts one that has expired or been lost.
    pub(super) fn still_owed<'m>(
        &mut self,
        view: &View<'_>,
        key: ConsumerKey,
        offset: Offset,
        message: Option<Message<'m>>,
    ) -> Option<Message<'m>> {
        let group = &view.consumers()[key];
        let cause = match &message {
            None => view.cause_of_absence(offset, group.via(false)),
            Some(message) if message.is_erased() => return None,
            Some(message) if view.has_expired(message) => DropCause::Expired,
            Some(_) => return message,
        };
        self.count_drops(view, &group.name, cause, 1);
        None
    }

    /// Chooses who gets a message, or returns `None` if the group has to wait.
    fn pick(
        &mut self,
        view: &View<'_>,
        plan: &mut AssignmentPlan,
        message: &Message<'_>,
    ) -> Option<Assignee> {
        let group = &view.consumers()[plan.group];
        if plan.total_room == 0 {
            None
        } else if let Some(mut key_order) = plan.key_order.take() {
            let picked = plan.pick_in_order(view, &mut key_order, message);
            plan.key_order = Some(key_order);
            picked
        } else if let Some(member) = plan.choose_any(view, message) {
            Some(member)
        } else if view.wants(plan.group, message) {
            Some(Assignee::Parked)
        } else {
            self.count_drops(view, &group.name, DropCause::Forbidden, 1);
            Some(Assignee::Nobody)
        }
    }
}
