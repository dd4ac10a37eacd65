//! A connection's end.
//!
//! To *disconnect* is to end a session's connection, which takes a command. To *close* is only the
//! network's side of that: the last packets go out, and the socket is shut.

use super::connection::{LINGER_MS, Phase};
use super::output::Lane;
use super::{ConnectionKey, Delivery};
use crate::broker::notice::Durability;
use crate::broker::state::{DisconnectCause, DisconnectReason, Refusal, SessionKey, View};
use crate::log::Ticket;
use crate::mqtt::{Reason, encode};

const LOST: &str = "the client or the network closed the connection, without a DISCONNECT";

impl Delivery {
    /// Does nothing to a connection that has no session.
    pub(super) fn disconnect(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        cause: DisconnectCause,
        reason: DisconnectReason<'_>,
    ) {
        if let Some(session) = self.connections[key].session {
            let why = reason.map_or(LOST, |(_, why)| why);
            self.note_disconnected(view, key, cause.as_str(), why);
            self.report(view, key, true);
            if self.depart(view, key, session, cause) {
                self.close(view, key, reason);
            } else {
                self.detach(view, key, reason);
                self.connections[key].phase = Phase::Departing;
            }
        }
    }

    /// Disconnects a client, and tells it and the broker's log why.
    #[cold]
    pub fn disconnect_for(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        cause: DisconnectCause,
        reason: Reason,
        why: &str,
    ) {
        self.log_disconnect(view, key, why);
        self.disconnect(view, key, cause, Some((reason, why)));
    }

    fn log_disconnect(&mut self, view: &View<'_>, key: ConnectionKey, why: &str) {
        if let Some(session) = self.connections[key].session
            && self.has_log_room(view.now.clock)
        {
            let (client, address) = (
                &view.sessions()[session].client_id,
                self.connections[key].address,
            );
            tracing::warn!(?client, %address, "closing a connection: {why}");
        }
    }

    /// Closes the connection, if there is one here, of a session that a command has disconnected.
    pub(super) fn disconnected(
        &mut self,
        view: &View<'_>,
        session: SessionKey,
        cause: DisconnectCause,
        reason: DisconnectReason<'_>,
    ) {
        if let Some(&key) = self.attached.get(session) {
            if let (DisconnectCause::Takeover, Some((_, why))) = (cause, reason) {
                self.log_disconnect(view, key, why);
            }
            let why = reason.map_or(LOST, |(_, why)| why);
            self.note_disconnected(view, key, cause.as_str(), why);
            self.close(view, key, reason);
        } else if cause == DisconnectCause::ConnectionLost && reason.is_some() {
            // The state gives this cause a reason only when it is the node that has gone.
            self.note_node_lost(view, &view.sessions()[session]);
        }
    }

    pub(super) fn close(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        reason: DisconnectReason<'_>,
    ) {
        self.detach(view, key, reason);
        self.wake(key);
    }

    /// Takes a connection's session, and throws away its copies of the outbox and cursors.
    fn detach(&mut self, view: &View<'_>, key: ConnectionKey, reason: DisconnectReason<'_>) {
        if self.durability == Durability::Order {
            // What is held waits for a report that may now be stale, and so never count.
            self.connections[key].output.discard_held();
        }
        if let Some((reason, why)) = reason {
            self.write(key, Lane::Answer, Ticket::default(), |out, peer| {
                encode::disconnect(out, peer, reason, why);
            });
        }
        if let Some(link) = self.served_link(key).map(|it| it.bridge) {
            self.free_feed(link);
        }
        let connection = &mut self.connections[key];
        (connection.phase, connection.outgoing) = (Phase::Closing, None);
        self.opening.remove(&connection.epoch);
        if let Some(session) = connection.session.take() {
            if connection.is_durable {
                self.hurry();
            }
            self.attached.remove(session);
            self.stop_login_timer(key);
            self.forget_requests(key);

            for &consumer in &view.sessions()[session].consumers {
                self.detach_consumer(view, consumer);
            }
        }
        self.end_upload(key);
        self.set_connection_timer(key, Some(view.now.clock + LINGER_MS));
        self.cut_probe_short(key, view.now.clock);
    }

    pub fn connection_lost(&mut self, view: &View<'_>, key: ConnectionKey) {
        let connection = &mut self.connections[key];
        match connection.has_script && connection.session.is_some() {
            true => connection.phase = Phase::WaitingForScript,
            false => self.disconnect(view, key, DisconnectCause::ConnectionLost, None),
        }
    }

    pub fn transport_violated(&mut self, view: &View<'_>, key: ConnectionKey, cause: &str) {
        self.log_disconnect(view, key, cause);
        self.note_disconnected(view, key, DisconnectCause::ProtocolError.as_str(), cause);
        self.disconnect(view, key, DisconnectCause::ProtocolError, None);
    }

    pub fn release(&mut self, view: &View<'_>, key: ConnectionKey) {
        self.disconnect(view, key, DisconnectCause::ConnectionLost, None);
        self.set_connection_timer(key, None);
        self.cut_probe_short(key, view.now.clock);
        self.storage.paused.remove(&key);
        self.opening.remove(&self.connections[key].epoch);
        self.forget_aliases(key);
        self.connections.remove(key);
    }

    /// Disconnects whoever is no longer let in, and judges waiting requests again.
    pub fn review_rights(&mut self, view: &View<'_>) {
        let policies = [view.rules().policy.clone(), self.login_policy.clone()];
        let may_shut_out =
            (self.arrivals.judged_by.replace(policies.clone())).is_none_or(|earlier| {
                !policies
                    .iter()
                    .zip(earlier)
                    .all(|(it, earlier)| it.lets_in_all_of(&earlier))
            });
        let attached = may_shut_out
            .then(|| self.attached.iter())
            .into_iter()
            .flatten();
        let shut_out = attached.filter_map(|(session, &key)| {
            let identity = &view.sessions()[session].identity;
            match view.rules().policy.lets_in(identity) {
                false => Some((key, DisconnectCause::Kicked)),
                true => (!self.login_policy.lets_in(identity))
                    .then_some((key, DisconnectCause::Removed)),
            }
        });
        for (key, cause) in Vec::from_iter(shut_out) {
            self.disconnect_for(
                view,
                key,
                cause,
                Reason::NOT_AUTHORIZED,
                Refusal::NOT_LET_IN.why,
            );
        }
        self.review_scripts(view);
        self.review_waits(view);
    }

    /// Closes every connection as a crash would: its will and its keys wait for it to return.
    pub fn stop(&mut self, view: &View<'_>) {
        self.is_stopping = true;
        self.close_all(
            view,
            Reason::SERVER_SHUTTING_DOWN,
            "the broker is shutting down",
        );
        // This ends the round of reports, so that nothing is proposed after this broker has left.
        self.report_all(view);
        self.end_log_interval();
        self.hurry();
        self.storage.sync_soon();
    }

    /// Gives up every connection, and all that has been proposed or is about to be.
    pub fn fence(&mut self, view: &View<'_>) {
        self.close_all(
            view,
            Reason::SERVER_BUSY,
            "the node has lost touch with the cluster",
        );
        self.proposals.clear();
        self.fence_bridges();
        self.is_expiring = false;
        self.readers
            .values_mut()
            .for_each(|it| it.is_planning = false);
        self.to_plan.extend(view.consumers().keys());
    }

    fn close_all(&mut self, view: &View<'_>, reason: Reason, why: &str) {
        self.release_departures(view, usize::MAX);
        for key in Vec::from_iter(self.connections.keys()) {
            if self.connections[key].session.is_some() {
                self.report(view, key, true);
                self.note_disconnected(view, key, DisconnectCause::Kicked.as_str(), why);
                self.close(view, key, Some((reason, why)));
            } else if self.is_opening(key) {
                self.refuse_connect(view, key, Reason::SERVER_UNAVAILABLE, why);
            }
        }
        self.fail_requests(view, why);
    }

    pub fn drop_connections(&mut self) {
        for key in Vec::from_iter(self.connections.keys()) {
            self.connections[key].phase = Phase::Dead;
            self.wake(key);
        }
    }
}
