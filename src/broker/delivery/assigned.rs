//! Sending a member the messages that its groups have assigned to it.

use super::catch_up::{Outgoing, Progress};
use super::fetch::{Page, backing_of};
use super::output::Lane;
use super::{ConnectionKey, Delivery};
use crate::broker::state::{
    ConsumerKey, DeliveryOptions, InFlight, SessionKey, Setback, SetbackKind, Source,
    SubscriptionOptions, Via, View,
};
use crate::log::Offset;
use crate::mqtt::{Ack, QoS, Reason};

/// A group's message that a member here is yet to be sent.
#[derive(Clone, Copy)]
pub struct AssignedMessage {
    /// The number of the group's consumer.
    pub group: u64,
    pub offset: Offset,
    options: SubscriptionOptions,
    via: Via,
    /// Which delivery this is, or 0 unless the group is a standing one.
    deliveries: u32,
}

impl AssignedMessage {
    /// One that is sent again may be what ended its last member, and must not take others with it.
    fn goes_alone(&self) -> bool {
        self.deliveries > 1
    }
}

impl Outgoing {
    /// Has the next report count a delivery for each standing group's message that is in flight.
    pub fn note_in_flight(&mut self) {
        let counted = (self.outbox.window.iter()).filter(|it| it.is_assigned && it.deliveries > 0);
        self.setbacks.extend(counted.filter_map(|it| {
            Some(Setback {
                group: it.consumer,
                offset: it.offset()?,
                kind: SetbackKind::InFlight(it.deliveries),
            })
        }));
    }
}

impl Delivery {
    pub(super) fn queue_assigned(
        &mut self,
        view: &View<'_>,
        group: ConsumerKey,
        (member, mut options): (SessionKey, SubscriptionOptions),
        offset: Offset,
        after_gap: bool,
    ) {
        let Some(&key) = self.attached.get(member) else {
            return;
        };
        let (group, outgoing) = (&view.consumers()[group], self.connections[key].outgoing());
        options.flags.qos = options.qos().min(group.max_qos());
        let assigned = AssignedMessage {
            group: group.number,
            offset,
            options,
            via: group.via(after_gap),
            deliveries: (group.standing.as_ref()).map_or(0, |it| it.next_delivery(offset)),
        };
        if assigned.goes_alone() || outgoing.held_back.is_some() {
            outgoing
                .held_back
                .get_or_insert_default()
                .push_back(assigned);
            return self.release_held_back(key);
        }
        outgoing.assigned.push_back(assigned);
        self.wake(key);
    }

    /// Once a member has none of its groups' messages left, it gets the next that has to go alone, or
    /// all up to that one. Its other subscriptions go on meanwhile.
    #[inline]
    pub(super) fn release_held_back(&mut self, key: ConnectionKey) {
        let outgoing = self.connections[key].outgoing();
        if let Some(held) = &mut outgoing.held_back
            && outgoing.assigned.is_empty()
            && !outgoing.outbox.window.iter().any(|it| it.is_assigned)
        {
            match held.iter().position(AssignedMessage::goes_alone) {
                Some(index) => outgoing.assigned.extend(held.drain(..index.max(1))),
                None => outgoing.assigned = outgoing.held_back.take().unwrap_or_default(),
            }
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
            deliveries,
        } = self.connections[key].outgoing().assigned[0];
        if !page.as_mut().is_some_and(|page| page.seek(offset)) {
            return self.turn_page(view, key, page);
        }
        let untold = &self.connections[key].outgoing().untold_gaps;
        let via = match untold.contains(&group) {
            true => Via::Replay { after_gap: true },
            false => via,
        };
        let (mut is_sent, mut awaits_ack, mut setback) = (false, false, None);
        if deliveries > 0
            && let Some(message) = page.as_ref().and_then(|it| it.message(offset))
            && !message.is_erased()
            && !self.session_of(view, key).may_read(message.topic)
        {
            setback = Some(SetbackKind::Withheld);
        } else if let Some(message) = self.deliverable(view, key, page, offset, via) {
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
            (entry.consumer, entry.is_assigned, entry.deliveries) =
                (group, is_assigned, deliveries);
            is_sent = self.send(view, key, &message, backing_of(page), entry);
            awaits_ack = is_sent && is_assigned;
            setback = (!is_sent && deliveries > 0)
                .then_some(SetbackKind::Refused(Reason::PACKET_TOO_LARGE));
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
        match setback {
            Some(kind) => self.report_setback(
                key,
                Setback {
                    group,
                    offset,
                    kind,
                },
            ),
            None if awaits_ack => {}
            None => self.acknowledge_assigned(key, group, offset),
        }
        self.release_held_back(key);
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

    fn report_setback(&mut self, key: ConnectionKey, setback: Setback) {
        self.connections[key].outgoing().setbacks.push(setback);
        self.report_soon(key);
    }

    /// Ends a delivery that its subscriber has refused. Only a standing group hears of that.
    #[cold]
    pub(super) fn take_refusal(&mut self, view: &View<'_>, key: ConnectionKey, ack: Ack) {
        if let Some(entry) = self.in_flight(key, ack.packet_id)
            && let Some(offset) = entry.offset()
            && (view.consumer_numbered(entry.consumer)).is_some_and(|it| it.standing.is_some())
        {
            let kind = match entry.is_assigned {
                true => SetbackKind::Refused(ack.reason),
                false => SetbackKind::RefusedAtQos2(ack.reason),
            };
            let group = entry.consumer;
            self.report_setback(
                key,
                Setback {
                    group,
                    offset,
                    kind,
                },
            );
            self.connections[key]
                .outgoing()
                .outbox
                .window
                .remove(ack.packet_id);
            return self.release_held_back(key);
        }
        self.complete(key, ack.packet_id);
    }
}
