//! Sharing a group's messages among its members.
//!
//! Choosing a member takes reading the message, which a command cannot wait for. So one node reads
//! ahead and proposes an [`Assignment`]. A message then stays assigned until its member's report
//! acknowledges it, and is requeued if that member disconnects first.

use super::consumer::Assigned;
use super::{
    Consumer, ConsumerKey, Context, CursorMove, DeadLetter, DeadSource, DeliveryOptions, DropCause,
    Event, Session, SessionKey, State, group_of,
};
use crate::log::{Message, Offset};
use crate::mqtt::QoS;

pub struct Assignment {
    /// The number of the group's consumer.
    pub group: u64,
    pub picks: Vec<(Offset, Assignee)>,
    /// If the messages come from the cursor, this is where it is afterwards.
    pub cursor: Option<CursorMove>,
    /// Whether the first message that goes to a member follows a gap.
    pub after_gap: bool,
    /// A standing group ignores a plan that was made for another `Consumer::version`.
    pub version: u64,
    /// The messages that the group gives up on.
    pub dead_letters: Vec<DeadLetter>,
}

impl Assignment {
    /// One that does nothing yet.
    pub fn of(group: &Consumer) -> Self {
        Self {
            group: group.number,
            picks: Vec::new(),
            cursor: None,
            after_gap: false,
            version: group.version,
            dead_letters: Vec::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.picks.is_empty() && self.cursor.is_none() && self.dead_letters.is_empty()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Assignee {
    /// The session with this number gets the message.
    Member(u64),
    /// No member may have the message.
    Nobody,
    /// The message waits aside for a member who is away or busy, or for an earlier one of its key.
    Parked,
}

impl State {
    /// The members that may have `message`, by index and starting at `turn`.
    pub fn candidates(
        &self,
        key: ConsumerKey,
        turn: usize,
        message: &Message<'_>,
    ) -> impl Iterator<Item = (usize, &Session)> {
        let members = &self.consumers[key].members;
        let turn = turn.min(members.len());
        (turn..members.len())
            .chain(0..turn)
            .filter_map(move |index| {
                let (session, options) = members[index];
                let session = &self.sessions[session];
                (session.may_read(message.topic) && !options.declines(message, session.number))
                    .then_some((index, session))
            })
    }

    /// Finds a member by the number of its session.
    #[inline]
    pub fn member_index(&self, key: ConsumerKey, number: u64) -> Option<usize> {
        let members = &self.consumers[key].members;
        (members.binary_search_by_key(&number, |&(it, _)| self.sessions[it].number)).ok()
    }

    /// Whether a consumer has to keep a message that its filter matches.
    pub fn wants(&self, key: ConsumerKey, message: &Message<'_>) -> bool {
        self.consumers[key].standing.is_some() || self.candidates(key, 0, message).next().is_some()
    }

    /// Whether a message goes into the group's backlog, rather than by its cursor or at QoS 0.
    pub(super) fn group_queues(&self, key: ConsumerKey, message: &Message<'_>) -> bool {
        let group = &self.consumers[key];
        let can_wait = |index: usize| group.members[index].1.qos() > QoS::AtMostOnce;
        message.qos > 0
            && group.is_shared()
            && group.is_plain()
            && !(group.cursor.is_some() && message.in_history)
            && match self.rules.is_format_1 {
                _ if group.standing.is_some() => true,
                true => (0..group.members.len()).any(can_wait),
                false => self
                    .candidates(key, 0, message)
                    .any(|(index, _)| can_wait(index)),
            }
    }

    pub(super) fn queue_for_group(
        &mut self,
        cx: &mut Context<'_>,
        key: ConsumerKey,
        message: &Message<'_>,
    ) {
        let limit = self.backlog_limit();
        let group = &mut self.consumers[key];
        (group.backlog).push(message.offset, message.size(), &DeliveryOptions::default());
        // One full backlog is no reason to end every member's session, so a group always drops.
        if group.backlog_len() > limit && !self.is_recovering {
            self.drop_oldest_of_group(cx, key);
        }
        cx.emit(self, Event::ConsumerChanged(key));
    }

    /// Returns false if the group has no message that has yet to be sent.
    pub(super) fn drop_oldest_of_group(&mut self, cx: &mut Context<'_>, key: ConsumerKey) -> bool {
        let has_dropped = self.consumers[key].drop_oldest();
        self.touch_consumer(key);
        let (whose, count) = (&self.consumers[key].name, has_dropped.into());
        cx.emit(
            self,
            Event::Dropped {
                whose,
                cause: DropCause::BacklogFull,
                count,
            },
        );
        has_dropped
    }

    /// A message that is not queued goes to the next member that is connected, or by its key.
    pub(super) fn choose_live_member(
        &mut self,
        cx: &mut Context<'_>,
        key: ConsumerKey,
        message: &Message<'_>,
    ) {
        let group = &self.consumers[key];
        let turn = group.settings().order_by.map_or(group.turn, |order_by| {
            crc32fast::hash(order_by.key(message.topic).as_bytes()) as usize
                % group.members.len().max(1)
        });
        let candidates = || self.candidates(key, turn, message);
        let next = candidates().find(|(_, it)| it.link.is_some());
        if let Some(member) = next.map(|(index, _)| index) {
            self.consumers[key].turn = member + 1;
            if self.mode.logs_links {
                self.touch_consumer(key);
            }
            cx.emit(
                self,
                Event::SharedLive {
                    consumer: key,
                    member,
                    message,
                },
            );
        } else if message.qos > 0 && candidates().next().is_none() {
            let whose = &self.consumers[key].name;
            cx.emit(
                self,
                Event::Dropped {
                    whose,
                    cause: DropCause::Forbidden,
                    count: 1,
                },
            );
        }
    }

    /// The group may have changed since the assignment was planned, so each part of it is checked.
    pub(super) fn assign(&mut self, cx: &mut Context<'_>, assignment: &Assignment) {
        let Some(&key) = self.consumer_numbers.get(&assignment.group) else {
            return;
        };
        self.touch_consumer(key);
        cx.emit(self, Event::PlanApplied(key));
        let group = &mut self.consumers[key];
        if group.standing.is_some() && group.version != assignment.version {
            return;
        }
        let is_owed = group.cursor.as_ref().is_some_and(|cursor| cursor.is_owed);
        if let Some(moved) = &assignment.cursor {
            if !group.move_cursor(moved, cx.journal.next_offset()) {
                return;
            }
            group.version += 1;
            cx.emit(self, Event::CursorMoved(key));
        } else if group.standing.is_some() {
            group.version += 1;
        }

        let mut after_gap = assignment.after_gap;
        for &(offset, assignee) in &assignment.picks {
            let follows_gap = match assignment.cursor {
                // Retention came first, and some nodes may have removed the message.
                Some(_) if !is_owed && offset < cx.journal.history_start() => {
                    after_gap = true;
                    continue;
                }
                Some(_) => {
                    // An ordered group takes its backlog along with its cursor.
                    self.consumers[key].take_queued(offset);
                    let next_gap = self.consumers[key].is_gap_at(offset + 1, cx.journal.trimmed());
                    Some(std::mem::replace(&mut after_gap, next_gap))
                }
                None => self.consumers[key].take_owed(offset),
            };
            match (follows_gap, assignee) {
                (None, _) => {}
                (Some(gap), Assignee::Member(number)) => {
                    self.assign_one(cx, key, offset, number, gap)
                }
                (Some(gap), Assignee::Nobody) => {
                    after_gap |= gap;
                    self.consumers[key].forget_failures(offset..=offset);
                }
                (Some(gap), Assignee::Parked) => {
                    after_gap |= gap;
                    self.consumers[key].set_parked(offset, true);
                    cx.emit(self, Event::Parked(key, offset));
                }
            }
        }
        if let Some(cursor) = &mut self.consumers[key].cursor {
            cursor.position.after_gap |= after_gap;
            self.publish_dead_letters(cx, key, &assignment.dead_letters);
        }
    }

    fn publish_dead_letters(
        &mut self,
        cx: &mut Context<'_>,
        key: ConsumerKey,
        letters: &[DeadLetter],
    ) {
        let name = self.consumers[key].name.clone();
        for letter in letters {
            if self.consumers[key].holds_back(letter.offset)
                && self.publish_dead_letter(cx, DeadSource::Group, group_of(&name), letter)
            {
                let group = &mut self.consumers[key];
                let after_gap = group.take_owed(letter.offset) == Some(true);
                group.forget_failures(letter.offset..=letter.offset);
                group.cursor_mut().position.after_gap |= after_gap;
            }
        }
        if !letters.is_empty() {
            self.store_consumer_now(cx, key);
        }
    }

    fn assign_one(
        &mut self,
        cx: &mut Context<'_>,
        key: ConsumerKey,
        offset: Offset,
        number: u64,
        after_gap: bool,
    ) {
        let index = self.member_index(key, number);
        let group = &mut self.consumers[key];
        let is_connected = |&index: &usize| self.sessions[group.members[index].0].link.is_some();
        let Some(index) = index.filter(is_connected) else {
            group.requeued.insert(offset, after_gap);
            return;
        };
        let assigned = Assigned {
            member: number,
            after_gap,
        };
        group.assigned.insert(offset, assigned);
        group.turn = index + 1;
        let member = group.members[index];
        cx.emit(
            self,
            Event::Assigned {
                consumer: key,
                member,
                offset,
                after_gap,
            },
        );
    }

    /// Takes back what is assigned to a session that has lost its link. A QoS 2 message is sent only
    /// once it is acknowledged to its group, so all of this can go to another member.
    pub(super) fn requeue_assigned(&mut self, cx: &mut Context<'_>, key: SessionKey) {
        let session = &mut self.sessions[key];
        let (number, mut groups) = (session.number, std::mem::take(&mut session.left_groups));
        groups.extend(&session.consumers);
        for key in groups {
            let Some(consumer) = self.consumers.get_mut(key) else {
                continue;
            };
            if consumer.requeue(number) {
                // A plan on its way may give the member, once it is back, what follows these.
                consumer.version += u64::from(consumer.standing.is_some());
                self.touch_consumer(key);
            }
            cx.emit(self, Event::ConsumerChanged(key));
        }
    }
}
