//! Standing groups, which `group/set` makes. One lasts without members, is owed all that its filter
//! matches, and remembers which of its messages have failed.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::rows::{self, decode_number};
use super::{Consumer, ConsumerKey, Context, Event, State, inner_of};
use crate::api::{GroupSettings, OrderBy};
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::log::{Journal, Offset};
use crate::mqtt::{QoS, Reason};
use crate::store::{Code, Result};

const MAX_STANDING_GROUPS: usize = 10_000;
/// A row has this in place of a number of levels.
const WHOLE_TOPIC: u64 = 1 << 16;

#[derive(Default)]
pub struct StandingGroup {
    pub settings: GroupSettings,
    /// Each of these is assigned, requeued or parked, and has been in a member's window.
    failures: BTreeMap<Offset, Failure>,
    /// Whether its row is up to date.
    is_stored: bool,
}

/// What has gone wrong with a message so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// It has been sent this many times.
    Unacknowledged(u32),
    Refused(Reason),
}

/// A member's report of a standing group's message that it has not acknowledged.
#[derive(Clone, Copy)]
pub struct Setback {
    /// The number of the group's consumer.
    pub group: u64,
    pub offset: Offset,
    pub kind: SetbackKind,
}

#[derive(Clone, Copy)]
pub enum SetbackKind {
    /// It is in flight for this time in all, and the connection may be about to end. Only this counts
    /// a delivery, so a restart or the death of a node counts none.
    InFlight(u32),
    Refused(Reason),
    /// A PUBREC has refused it, after it was acknowledged to its group.
    RefusedAtQos2(Reason),
    /// It was not sent, since the member has lost the right to read it.
    Withheld,
}

impl Setback {
    pub fn encode(&self, out: &mut Vec<u8>) {
        let (kind, value) = match self.kind {
            SetbackKind::InFlight(deliveries) => (0, deliveries.into()),
            SetbackKind::Refused(reason) => (1, reason.0.into()),
            SetbackKind::RefusedAtQos2(reason) => (2, reason.0.into()),
            SetbackKind::Withheld => (3, 0),
        };
        out.put_varints([self.group, self.offset, kind, value]);
    }

    pub fn decode(input: &mut Decoder<'_>) -> std::result::Result<Self, Malformed> {
        Ok(Self {
            group: input.varint()?,
            offset: input.varint()?,
            kind: match input.varint()? {
                0 => SetbackKind::InFlight(decode_number(input)?),
                1 => SetbackKind::Refused(Reason(decode_number(input)?)),
                2 => SetbackKind::RefusedAtQos2(Reason(decode_number(input)?)),
                3 => input.varint().map(|_| SetbackKind::Withheld)?,
                _ => return Err(Malformed),
            },
        })
    }
}

impl StandingGroup {
    /// Which delivery of a message the next one is.
    #[inline]
    pub fn next_delivery(&self, offset: Offset) -> u32 {
        match self.failures.get(&offset) {
            Some(Failure::Unacknowledged(count)) => count.saturating_add(1),
            _ => 1,
        }
    }

    pub fn failures(&self) -> &BTreeMap<Offset, Failure> {
        &self.failures
    }

    pub(super) fn forget(&mut self, offsets: impl std::ops::RangeBounds<Offset>) {
        if !self.failures.is_empty() {
            self.is_stored &= self.failures.extract_if(offsets, |_, _| true).count() == 0;
        }
    }

    pub(super) fn store(&mut self, journal: &mut Journal, number: u64) {
        if std::mem::replace(&mut self.is_stored, true) {
            return;
        }
        let order_by = self.settings.order_by.map(|it| match it {
            OrderBy::Topic => WHOLE_TOPIC,
            OrderBy::Levels(levels) => levels.into(),
        });
        let mut row = Vec::new();
        rows::put_optional(&mut row, order_by);
        rows::put_optional(&mut row, self.settings.max_deliveries.map(u64::from));
        row.put_list(&self.failures, |row, (&offset, failure)| {
            let failure = match *failure {
                Failure::Unacknowledged(count) => u64::from(count) << 1,
                Failure::Refused(reason) => u64::from(reason.0) << 1 | 1,
            };
            row.put_varints([offset, failure]);
        });
        journal.put(rows::GROUPS, &rows::key(number, &[]), &row);
    }

    pub(super) fn decode(row: &[u8]) -> std::result::Result<Self, Malformed> {
        let input = &mut Decoder::new(row);
        let order_by = match input.varint()? {
            0 => None,
            WHOLE_TOPIC => Some(OrderBy::Topic),
            levels => Some(OrderBy::Levels(levels.try_into().or(Err(Malformed))?)),
        };
        let max_deliveries = Some(decode_number(input)?).filter(|&it| it != 0);
        let failures = input.list(|input| {
            let (offset, coded) = (input.varint()?, input.varint()?);
            let failure = match coded & 1 {
                0 => (coded >> 1).try_into().map(Failure::Unacknowledged),
                _ => ((coded >> 1).try_into()).map(|it| Failure::Refused(Reason(it))),
            };
            Ok((offset, failure.or(Err(Malformed))?))
        })?;
        Ok(Self {
            settings: GroupSettings {
                order_by,
                max_deliveries,
            },
            failures: failures.into_iter().collect(),
            is_stored: true,
        })
    }
}

impl Consumer {
    #[inline]
    pub fn settings(&self) -> GroupSettings {
        (self.standing.as_ref()).map_or_else(GroupSettings::default, |it| it.settings)
    }

    /// A QoS 2 message belongs to its member once it is sent, so it could neither hold back its key nor
    /// be sent to another.
    pub fn max_qos(&self) -> QoS {
        match self.settings() == GroupSettings::default() {
            true => QoS::ExactlyOnce,
            false => QoS::AtLeastOnce,
        }
    }

    /// The messages that have yet to become dead letters, each with the reason.
    pub fn given_up(&self) -> impl Iterator<Item = (Offset, Failure)> {
        let most = self.settings().max_deliveries;
        let failures = self.standing.iter().flat_map(|it| &it.failures);
        (failures.map(|(&offset, &failure)| (offset, failure))).filter(move |(offset, failure)| {
            let is_final = match *failure {
                Failure::Unacknowledged(count) => most.is_some_and(|most| count >= most),
                Failure::Refused(_) => true,
            };
            is_final && !self.assigned.contains_key(offset)
        })
    }
}

impl State {
    /// Returns the group, and whether it is new.
    pub(super) fn set_group(
        &mut self,
        cx: &mut Context<'_>,
        name: &Arc<str>,
        from: &str,
        settings: GroupSettings,
    ) -> Result<(ConsumerKey, bool)> {
        let (filter, found) = (inner_of(name), self.groups.get(name).copied());
        self.check_levels(filter, Reason::TOPIC_FILTER_INVALID)?;
        if found.is_none_or(|it| self.consumers[it].standing.is_none()) {
            self.check_room_for_group(cx)?;
        }
        let is_new = found.is_none_or(|it| !self.is_founded(it));
        // A group that has had only a backlog keeps that, and has its cursor start behind it.
        let cursor = (found.is_none_or(|it| self.consumers[it].cursor.is_none()))
            .then(|| self.new_cursor(cx, filter, if is_new { from } else { "latest" }, None, true))
            .transpose()?;
        let key = found.unwrap_or_else(|| {
            let number = self.next_number(cx);
            self.add_consumer(cx, number, name.clone())
        });

        let group = &mut self.consumers[key];
        let standing = group.standing.get_or_insert_default();
        (standing.settings, standing.is_stored) = (settings, false);
        let was_stored = std::mem::replace(&mut group.is_stored, true);
        group.version += 1;
        if let Some(mut cursor) = cursor {
            cursor.sweep = None;
            cursor.go_live_at(cx.journal.next_offset());
            group.cursor = Some(cursor);
        }
        group.cursor_mut().is_plain = true;
        cx.emit(self, Event::CursorMoved(key));
        self.review_cursor(cx, key);
        self.store_consumer_now(cx, key);
        if !was_stored {
            self.consumers[key].store_backlog(cx.journal);
        }
        self.readers_changed(cx, key, false);
        Ok((key, is_new))
    }

    fn check_room_for_group(&self, cx: &Context<'_>) -> Result<()> {
        let standing = (self.groups.values()).filter(|&&it| self.consumers[it].standing.is_some());
        if self.rules.is_format_1 {
            Err(Code::Unavailable.because("the cluster is still being upgraded"))
        } else if self.groups.len() >= MAX_STANDING_GROUPS
            && standing.count() >= MAX_STANDING_GROUPS
        {
            Err(Code::Limit.because(format!(
                "{MAX_STANDING_GROUPS} groups have been set already"
            )))
        } else {
            Ok(cx.fullness.check()?)
        }
    }

    /// Members who may read none of a group's filter do not bring the group into being.
    pub fn is_founded(&self, key: ConsumerKey) -> bool {
        let group = &self.consumers[key];
        let mut members = group.members.iter().map(|&(it, _)| &self.sessions[it]);
        group.cursor.is_some()
            || group.oldest().is_some()
            || members.any(|it| it.rights().may_read_some_of(&group.filter))
    }

    /// Ends a group with its members' subscriptions, and returns whether there was one.
    pub(super) fn delete_group(&mut self, cx: &mut Context<'_>, name: &str) -> bool {
        let key = self.groups.get(name).copied();
        key.map(|key| self.dissolve(cx, key)).is_some()
    }

    /// Moves the cursor of a group that may have no member to do it by.
    pub(super) fn seek_group(
        &mut self,
        cx: &mut Context<'_>,
        key: ConsumerKey,
        from: &str,
    ) -> Result<()> {
        let cursor = self.new_cursor(cx, &self.consumers[key].filter, from, Some(key), true)?;
        let group = &mut self.consumers[key];
        (group.cursor, group.version) = (Some(cursor), group.version + 1);
        self.store_consumer_now(cx, key);
        cx.emit(self, Event::CursorMoved(key));
        cx.emit(self, Event::ConsumerChanged(key));
        Ok(())
    }

    /// It does nothing if a seek has let the message go since.
    pub(super) fn take_setback(&mut self, cx: &mut Context<'_>, member: u64, setback: &Setback) {
        let Some(&key) = self.consumer_numbers.get(&setback.group) else {
            return;
        };
        let (group, offset) = (&mut self.consumers[key], setback.offset);
        let assigned = group.assigned.get(&offset).filter(|it| it.member == member);
        let (after_gap, is_owed) = (assigned.map(|it| it.after_gap), group.holds(offset));
        let Some(standing) = &mut group.standing else {
            return;
        };
        let (failure, requeued) = match (setback.kind, after_gap) {
            (SetbackKind::RefusedAtQos2(reason), None) if !is_owed => {
                (Some(Failure::Refused(reason)), Some(false))
            }
            (SetbackKind::RefusedAtQos2(_), _) | (_, None) => return,
            (SetbackKind::InFlight(count), _) => (Some(Failure::Unacknowledged(count)), None),
            (SetbackKind::Refused(reason), _) => (Some(Failure::Refused(reason)), after_gap),
            (SetbackKind::Withheld, _) => (None, after_gap),
        };
        if let Some(failure) = failure {
            standing.failures.insert(offset, failure);
            standing.is_stored = false;
        }
        if let Some(after_gap) = requeued {
            group.assigned.remove(&offset);
            group.requeued.insert(offset, after_gap);
            group.version += 1;
        }
        self.touch_consumer(key);
        cx.emit(self, Event::ConsumerChanged(key));
    }
}
