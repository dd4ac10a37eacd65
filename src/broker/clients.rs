//! The core's interface for what clients bring: connections, calls over HTTP, and scripts.

use std::net::SocketAddr;

use std::sync::Arc;

use super::delivery::{Decoded, Ending, Finished, LinkPacket, Task, Turn};
use super::state::{ClientAction, Command, DisconnectCause};
use super::{BufferSlot, CallId, ConnectionKey, Core, Flow, Input, Memory, Packets, PasswordJob};
use crate::api::{REQUEST_PREFIX, Reply};
use crate::auth::{Identity, NewPassword, StoredUser};
use crate::mqtt::{Connect, Packet, Publish, Reason, Version, Violation};
use crate::store::{Code, Json};

impl Core {
    /// Takes on a connection whose CONNECT has been read and whose login has been checked. The key
    /// is valid until `release`.
    pub fn connect(
        &mut self,
        connect: &Connect<'_>,
        identity: Identity,
        address: SocketAddr,
    ) -> ConnectionKey {
        self.deliver(|it, view| it.connect(view, connect, identity, address))
    }

    /// Notes a CONNECT that did not get as far as `connect`, for `client/events` and traces. The
    /// refusal has the reason code of its CONNACK, if it got one, and the cause.
    pub fn login_refused(
        &mut self,
        connect: &Connect<'_>,
        user: Option<&str>,
        address: SocketAddr,
        refusal: (Option<Reason>, &str),
    ) {
        self.deliver(|it, view| it.login_refused(view, connect, user, address, refusal));
    }

    /// Makes what the driver holds a connection's input in.
    pub fn input(&self, version: Version) -> Input {
        self.delivery.input(version)
    }

    /// Handles as many of the packets that `Input::offer` has decoded as the connection may send now.
    pub fn receive(&mut self, key: ConnectionKey, packets: &mut Packets<'_>) {
        let Some(mut turn) = self
            .delivery
            .begin_turn(key, packets, self.journal.unsealed_bytes())
        else {
            return;
        };
        if let Err(Violation { reason, cause }) = self.take_packets(&mut turn, packets) {
            self.deliver(|it, view| {
                it.disconnect_for(view, key, DisconnectCause::ProtocolError, reason, cause)
            });
        }
        let (delivery, view) = self.delivering();
        delivery.end_turn(&view, turn, packets);
    }

    fn take_packets(
        &mut self,
        turn: &mut Turn,
        packets: &mut Packets<'_>,
    ) -> Result<(), Violation> {
        let is_blocked = self.awaits_room() || self.order.is_backed_up();
        let is_traced = self.delivery.is_traced(&self.view(), turn.key);
        // Packets are used by reference, as moving one costs as much as decoding it.
        for Decoded {
            packet,
            bytes,
            is_verbatim,
        } in &mut packets.decoded
        {
            let is_blocked = is_blocked || self.holds_back(turn.key, packet);
            let (delivery, view) = self.delivering();
            if delivery.stops_at(&view, turn, packet, bytes.len(), is_blocked) {
                return Ok(());
            }
            packets.taken += 1;
            if is_traced {
                delivery.trace_received(&view, turn.key, packet);
            }
            if let Packet::Publish(publish) = packet {
                delivery.note_verbatim(turn, publish, is_verbatim.then_some(bytes));
                self.take_publish(turn, publish)?;
            } else if let Some(command) = delivery.take_packet(&view, turn.key, packet)? {
                self.propose(&command);
            } else if delivery.has_proposals() {
                self.exchange();
            }
        }
        match packets.ending {
            Ending::Violation(violation) => Err(violation),
            _ => Ok(()),
        }
    }

    #[inline]
    fn take_publish(&mut self, turn: &mut Turn, publish: &Publish<'_>) -> Result<(), Violation> {
        let delivery = &mut self.delivery;
        let aliased;
        let topic = match publish.alias {
            Some(alias) => {
                aliased = delivery.resolve_alias(turn.key, alias, publish.topic)?;
                &aliased
            }
            None => publish.topic,
        };

        if delivery.is_for_link(turn.key, topic) {
            return self.take_link_publish(turn, publish, topic);
        }
        self.take_ordinary_publish(turn, publish, topic)
    }

    #[inline(always)]
    fn take_ordinary_publish(
        &mut self,
        turn: &mut Turn,
        publish: &Publish<'_>,
        topic: &str,
    ) -> Result<(), Violation> {
        let (delivery, view) = self.delivering();
        let scrubbed;
        let mut publication = delivery.take_publish(&view, turn, publish, topic);
        if topic.starts_with(REQUEST_PREFIX)
            && let Some(payload) = delivery.scrub_publication(&view, turn.key, &publication)
        {
            scrubbed = payload;
            publication.message.payload = &scrubbed;
        }
        self.propose_publish(turn, ClientAction::Publish(&publication))
    }

    #[inline(never)]
    fn take_link_publish(
        &mut self,
        turn: &mut Turn,
        publish: &Publish<'_>,
        topic: &str,
    ) -> Result<(), Violation> {
        let (delivery, view) = self.delivering();
        match delivery.take_link_packet(&view, turn, publish, topic)? {
            LinkPacket::Ordinary => self.take_ordinary_publish(turn, publish, topic),
            LinkPacket::Relayed(publication, sequence) => {
                // A request that a bridge relays is refused, but it is still ordered.
                let scrubbed = delivery.scrub_publication(&view, turn.key, &publication);
                let mut publication = publication;
                publication.message.payload =
                    scrubbed.as_deref().unwrap_or(publication.message.payload);
                self.propose_publish(turn, ClientAction::Relay(&publication, sequence))
            }
            LinkPacket::Taken => {
                self.exchange();
                Ok(())
            }
        }
    }

    #[inline(always)]
    fn propose_publish(&mut self, turn: &Turn, action: ClientAction<'_>) -> Result<(), Violation> {
        let command = turn.command(action);
        let cause = "with its alias spelled out, the packet is too large";
        (self.propose(&command).then_some(()))
            .ok_or(Violation::new(Reason::PACKET_TOO_LARGE, cause))
    }

    /// A connection whose driver is to call `take_output` or `flow`. It may have been released.
    #[inline]
    pub fn next_woken(&mut self) -> Option<ConnectionKey> {
        self.delivery.next_woken()
    }

    #[inline]
    pub fn has_woken(&self) -> bool {
        self.delivery.has_woken()
    }

    /// Replaces `written`, a buffer that the driver has finished with, by what is to be sent next.
    pub fn take_output(&mut self, key: ConnectionKey, written: &mut BufferSlot) -> Flow {
        self.deliver(|it, view| it.take_output(view, key, written))
    }

    /// Takes back a buffer from `take_output`.
    #[inline]
    pub fn recycle(&mut self, written: BufferSlot) {
        self.delivery.recycle(written);
    }

    /// The socket takes no more, and this much of what `take_output` gave is left. The driver must
    /// call `take_output` again once that has gone.
    pub fn note_unsent(&mut self, key: ConnectionKey, bytes: usize) {
        self.delivery.note_unsent(key, bytes, self.now.clock);
    }

    /// What counts buffers against `limits.max_buffered`, for those that the core does not see.
    pub fn memory(&self) -> &Arc<Memory> {
        self.delivery.memory()
    }

    /// Whether the driver should call `take_output` again once it has written what it took. If not,
    /// it is woken when there is more.
    #[inline]
    pub fn may_have_more(&self, key: ConnectionKey) -> bool {
        self.delivery.may_have_more(key)
    }

    /// Says what to do to a driver that cannot take output yet.
    pub fn flow(&mut self, key: ConnectionKey) -> Flow {
        self.delivery.flow(key)
    }

    /// The driver calls this last in each turn. While it returns true, the driver must ask the
    /// kernel itself before it calls a socket empty or full.
    ///
    /// `is_drained` says that this turn read until there was no more, and `is_blocked` that the
    /// socket takes no more output.
    #[inline]
    pub fn continue_probe(
        &mut self,
        key: ConnectionKey,
        is_drained: bool,
        is_blocked: bool,
    ) -> bool {
        self.deliver(|it, view| it.continue_probe(view, key, is_drained, is_blocked))
    }

    /// The client has closed its side, or the network has failed. If that pauses the connection,
    /// because its will must come after its script, the driver says so again when it is woken.
    pub fn connection_lost(&mut self, key: ConnectionKey) {
        self.deliver(|it, view| it.connection_lost(view, key));
    }

    /// The client broke the rules of TLS or WebSocket.
    pub fn transport_violated(&mut self, key: ConnectionKey, cause: &str) {
        self.deliver(|it, view| it.transport_violated(view, key, cause));
    }

    /// The driver has finished with the connection.
    pub fn release(&mut self, key: ConnectionKey) {
        self.deliver(|it, view| it.release(view, key));
    }

    pub fn has_connections(&self) -> bool {
        self.delivery.has_connections()
    }

    /// Gives up on clients that have not taken their last bytes.
    pub fn drop_connections(&mut self) {
        self.delivery.drop_connections();
    }

    /// The client's login waits for its hash. The driver says so again every second.
    pub fn await_login(&mut self, client_id: &str, user: Option<&str>) {
        self.deliver(|it, view| it.await_login(view, client_id, user));
    }

    /// The client's login waited in vain, so it has to come again.
    pub fn await_retry(&mut self, client_id: &str, user: Option<&str>) {
        self.deliver(|it, view| it.await_retry(view, client_id, user));
    }

    /// The awaited login was wrong, so this client id's will and expiry are put off no further.
    pub fn forfeit_allowance(&mut self, client_id: &str) {
        self.delivery.forfeit_allowance(client_id);
    }

    /// Takes a request from outside MQTT. Its reply comes from `next_answered_call`. The `hash` is
    /// that of its `password_to_hash`.
    pub fn call(
        &mut self,
        call: CallId,
        identity: &Identity,
        op: &str,
        payload: &[u8],
        hash: Option<String>,
    ) {
        let (delivery, view) = self.delivering();
        let scrubbed = delivery.scrub(identity, op, payload, hash);
        let payload = scrubbed.as_deref().unwrap_or(payload);
        if delivery.begin_call(&view, call, Some(identity))
            && !self.propose(&Command::Call {
                call,
                identity,
                op,
                payload,
            })
        {
            let why = "the request is larger than the cluster's stream allows";
            self.delivery.refuse_call(call, Code::TooLarge.because(why));
        }
    }

    /// Makes a call that succeeds once this node has applied all that has been ordered so far.
    pub fn call_barrier(&mut self, call: CallId) {
        let (delivery, view) = self.delivering();
        if delivery.begin_call(&view, call, None) {
            self.propose(&Command::Barrier(call));
        }
    }

    pub fn is_replicated(&self) -> bool {
        self.order.replica().is_some()
    }

    pub fn stored_user(&self, name: &str) -> Option<Arc<StoredUser>> {
        self.state.users().records().get(name).cloned()
    }

    pub fn has_stored_users(&self) -> bool {
        self.state.users().has_any()
    }

    /// Says why a login is not let in.
    pub fn admit(&self, identity: &Identity) -> Result<(), &'static str> {
        self.delivery.admit_login(&self.view(), identity)?;
        self.state.admit_user(identity)
    }

    /// What the driver must hash, outside the lock, before it makes this call.
    pub fn password_to_hash(
        &self,
        caller: &Identity,
        op: &str,
        payload: &[u8],
    ) -> Option<NewPassword> {
        self.delivery
            .password_to_hash(&self.view(), caller, op, payload)
    }

    /// The hash that a paused connection waits for, unless the driver has taken it already.
    pub fn take_password_job(&mut self, key: ConnectionKey) -> Option<PasswordJob> {
        self.delivery.take_password_job(key)
    }

    /// The job has been run. The connection may have been released since.
    pub fn resume(&mut self, key: ConnectionKey) {
        self.delivery.resume(key);
    }

    /// Whether a request must be offered again later, for a script that has claimed its key or for a sweep.
    pub fn is_claimed(&self, op: &str, payload: &[u8]) -> bool {
        self.delivery.is_claimed(op, payload) || self.view().awaits_sweep(op, payload)
    }

    /// The caller has gone, so its wait is over.
    pub fn abandon_call(&mut self, call: CallId) {
        self.delivery.abandon_call(call);
    }

    #[inline]
    pub fn has_answered_calls(&self) -> bool {
        self.delivery.has_answered_calls()
    }

    /// A call's reply that may leave now, and the `requestId` that goes with it.
    #[inline]
    pub fn next_answered_call(&mut self) -> Option<(CallId, Reply, Option<Json>)> {
        self.delivery.next_answered_call()
    }

    /// Whether any script is unfinished.
    #[inline]
    pub fn has_scripts(&self) -> bool {
        self.delivery.has_scripts()
    }

    /// Whether a script could start, and every one that is running has done so for `patience_ms`.
    #[inline]
    pub fn is_script_kept_waiting(&self, patience_ms: u64) -> bool {
        self.delivery
            .is_script_kept_waiting(self.now.clock, patience_ms)
    }

    /// A script for the driver to run outside the lock, and then to hand to `finish_script`.
    pub fn next_script(&mut self) -> Option<Task> {
        self.deliver(|it, view| it.next_script(view))
    }

    pub fn finish_script(&mut self, finished: Finished) {
        self.deliver(|it, view| it.finish_script(view, finished));
    }
}
