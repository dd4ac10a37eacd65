//! What this node does about each thing that a command has done.

use super::output::Lane;
use super::{ConsumerReader, Delivery};
use crate::broker::state::{Event, Events, Report, Route, SessionKey, View};
use crate::log::Message;
use crate::mqtt::encode::{self, Peer};
use crate::mqtt::{AckKind, Reason};

impl Events for Delivery {
    fn published(&mut self, view: &View<'_>, route: &Route, message: &Message<'_>) {
        self.route(view, route, message);
    }

    fn handle(&mut self, view: &View<'_>, event: Event<'_>) {
        match event {
            Event::Ack {
                session,
                kind,
                packet_id,
                reason,
                why,
            } => {
                // PUBACK and PUBREC promise the message, whatever kind of session sent it.
                let is_promise = kind != AckKind::PubComp;
                self.answer(view, session, Lane::Answer, is_promise, |out, peer| {
                    encode::ack(out, peer, kind, packet_id, reason, why);
                });
            }
            event => self.handle_rare(view, event),
        }
    }

    fn may_log(&mut self, clock: u64) -> bool {
        self.has_log_room(clock)
    }

    fn would_overflow(&self, view: &View<'_>, messages: &[Message<'_>]) -> bool {
        self.overflows_backlog(view, messages)
    }

    fn last_report(&mut self, view: &View<'_>, session: SessionKey) -> Option<Report> {
        self.make_report(view, *self.attached.get(session)?, true)
    }
}

impl Delivery {
    /// Sends SUBACK or UNSUBACK. The earlier parts of a long packet have no id, and wait for its last.
    fn answer_filters(
        &mut self,
        view: &View<'_>,
        session: SessionKey,
        packet_id: u16,
        reasons: &[Reason],
        why: Option<&str>,
        encode: fn(&mut Vec<u8>, Peer, u16, &[Reason], Option<&str>),
    ) {
        let Some(&key) = self.attached.get(session) else {
            return;
        };
        let connection = &mut self.connections[key];
        let earlier = connection
            .outgoing
            .as_mut()
            .and_then(|it| it.partial_ack.take());
        let mut ack = earlier.unwrap_or_default();
        ack.reasons.extend_from_slice(reasons);
        ack.why = ack.why.or_else(|| why.map(String::from));
        if packet_id == 0 {
            return connection.outgoing().partial_ack = Some(ack);
        }
        self.answer(view, session, Lane::Barrier, false, |out, peer| {
            encode(out, peer, packet_id, &ack.reasons, ack.why.as_deref())
        });
    }

    /// It is out of line, so that an acknowledgement does not pay for its stack frame.
    #[inline(never)]
    fn handle_rare(&mut self, view: &View<'_>, event: Event<'_>) {
        match event {
            Event::Connected {
                session,
                request,
                is_resumed,
                has_logged,
            } => self.connected(view, session, request, is_resumed, has_logged),
            Event::ConnectRefused(request, refusal) => self.connect_refused(view, request, refusal),
            Event::Disconnecting(session, cause, reason) => {
                self.disconnected(view, session, cause, reason)
            }
            Event::Postponed(postponement) => self.note_allowance(postponement),
            Event::ProposerGone(node) => self.release_claims_of(node),
            Event::RulesChanged => self.review_rights(view),
            Event::UserChanged(name) => self.user_changed(view, name, false),
            Event::UserDeleted(name) => self.user_changed(view, name, true),
            Event::RoleChanged => self.review_requests_soon(view),
            Event::BarrierPassed(call) => self.barrier_passed(view, call),
            Event::Expiring => self.is_expiring &= !self.is_own(view),
            Event::Urgent => self.hurry(),

            Event::Ack { .. } => unreachable!("`handle` has taken it"),
            Event::SubAck {
                session,
                packet_id,
                reasons,
                why,
            } => self.answer_filters(view, session, packet_id, reasons, why, encode::suback),
            Event::UnsubAck {
                session,
                packet_id,
                reasons,
            } => self.answer_filters(view, session, packet_id, reasons, None, encode::unsuback),
            Event::Subscribed {
                session,
                name,
                sends_retained,
            } => self.subscribed(view, session, name, sends_retained),
            Event::ScanCancelled(session, name) => self.cancel_scan(session, name),

            Event::PublishRefused => self.stats.refused += u64::from(self.is_own(view)),
            Event::Refused(what, session, topic, why) if self.is_own(view) => {
                let session = &view.sessions()[session];
                self.log_refusal(
                    view,
                    what,
                    &session.client_id,
                    &session.identity,
                    topic,
                    why,
                );
            }
            Event::Refused(..) => {}
            Event::WillRefused {
                client_id,
                identity,
                topic,
                why,
            } => self.log_refusal(view, "a will", client_id, identity, topic, why),
            Event::Dropped {
                whose,
                cause,
                count,
            } => self.count_drops(view, whose, cause, count),
            Event::DeadLetter {
                source,
                name,
                offset,
                topic,
                reason,
                is_published,
            } if self.is_own(view) => {
                self.stats.dead_letters[source as usize] += 1;
                if self.has_log_room(view.now.clock) {
                    let (source, is_repeated) = (source.label(), !is_published);
                    tracing::warn!(
                        source,
                        ?name,
                        offset,
                        ?topic,
                        ?reason,
                        is_repeated,
                        "a message has become a dead letter"
                    );
                }
            }
            Event::DeadLetter { .. } => {}
            Event::Overflowed(session) => self.propose_end_of_overflowed(session),
            Event::EndingOverflowed(session) => self.count_overflowed(view, session),

            Event::ConsumerAdded(consumer) => {
                _ = self.readers.insert(consumer, ConsumerReader::default())
            }
            Event::ConsumerRemoved(consumer) => {
                self.answer_seeks(view, consumer);
                self.readers.remove(consumer);
            }
            Event::ConsumerChanged(consumer) => self.wake_consumer(view, consumer),
            Event::ReadersChanged {
                consumer,
                is_by_rights,
            } => self.readers_changed(view, consumer, is_by_rights),
            Event::CursorMoved(consumer) => self.restart_cursor(view, consumer),
            Event::CursorBecameOwed(consumer) => self.skip_to_history(view, consumer),
            Event::CursorMatched {
                consumer,
                message,
                was_live,
                is_wanted,
            } => self.cursor_matched(view, consumer, message, was_live, is_wanted),
            Event::Trimming(new) => self.count_passed_cursors(view, new),
            Event::SharedLive {
                consumer,
                member,
                message,
            } => self.send_live_to_group(view, consumer, member, message),
            Event::Assigned {
                consumer,
                member,
                offset,
                after_gap,
            } => self.queue_assigned(view, consumer, member, offset, after_gap),
            Event::Parked(consumer, offset) => self.readers[consumer].note_parked(offset),
            Event::PlanApplied(consumer) => self.plan_applied(view, consumer),
            Event::Swept {
                consumer,
                member,
                by_consumer,
                by_backlog,
            } => self.sweep(view, consumer, member, by_consumer, by_backlog),

            Event::BridgeChanged(bridge) => self.bridge_changed(view, bridge),
            Event::BridgeStepped {
                bridge,
                serial,
                taken,
            } => self.bridge_stepped(view, bridge, serial, taken),
            Event::LinkOpened(session, opened) => self.link_opened(view, session, opened),
            Event::RequestOrdered(session, topic) => {
                self.request_ordered(session, topic);
                self.ready_password(session, topic);
            }
            Event::AdminOp(caller, only_reads) => {
                self.admin_op_authorized(view, caller, only_reads)
            }
            Event::Replied(caller, reply, reveals) => self.replied(view, caller, reply, reveals),
            Event::Read(caller, action) => self.read_for(view, caller, action),
            Event::Sought {
                caller,
                reply,
                consumer,
                is_new,
            } => self.sought(view, caller, reply, consumer, is_new),
            Event::Clearing(caller, number) => self.await_clearing(view, caller, number),
            Event::Cleared { number, deleted } => self.cleared(view, number, deleted),
            Event::ErasureBegun(caller, job) => self.erasure_begun(view, caller, job),
            Event::ErasureStepped { is_stale } => self.erasure_stepped(view, is_stale),
            Event::Erased => self.erased(view),
            Event::ErasureEnded(number, job) => self.erasure_ended(number, job),
            Event::StoreChanged {
                effects,
                has_logged,
            } => self.store_changed(view, effects, has_logged),
            Event::ScriptRequested(caller, op) => self.request_script(view, caller, op),
            Event::WillScriptOwed => self.queue_will_scripts(view),
            Event::ScriptStale(end) => self.run_again(view, end),
            Event::ScriptEnded(end, outcome) => self.script_ended(view, end, outcome),
        }
    }
}
