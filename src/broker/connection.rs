//! One network connection: its packets in, its bytes out, its keepalive and its end.

use std::net::SocketAddr;
use std::sync::Arc;

use super::Core;
use super::arrivals::ProbeStage;
use super::command::Command;
use super::depart::Farewell;
use super::keys::{ConnectionKey, SessionKey};
use super::output::{Lane, Output};
use super::presence::Departure;
use super::publish::RateMeter;
use super::requests::ReplyQueue;
use super::timers::Timer;
use crate::log::Ticket;
use crate::mqtt::encode::{self, Peer};
use crate::mqtt::{self, Connect, Disconnect, Packet, Reason, Violation};
use crate::store::Now;

pub const TOPIC_ALIAS_MAXIMUM: u16 = 128;
/// How long a closing connection has to take its last bytes.
const LINGER_MS: u64 = 2000;
/// A client is not read from once its unsent bytes exceed `limits.max_output_buffer` by this much.
const ANSWER_ALLOWANCE: usize = 1 << 20;

/// How many bytes of the store a client's requests go through before others have a turn.
pub(super) const TURN_BYTES: usize = 1 << 20;

/// What a connection's driver is to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Open,
    /// Read nothing more for now. When woken, offer again what `receive` did not take.
    Paused,
    /// Input is ignored, and there is output still to come.
    Closing,
    /// Write what has been taken, and close.
    Finished,
    /// Close at once.
    Dead,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// Its CONNECT has not been answered yet.
    Opening,
    Open,
    WaitingForDisk,
    WaitingForScript,
    /// Its requests were costly, and it goes on when others have had a turn.
    Yielding,
    /// The client does not read what it asks for.
    WaitingForClient,
    Closing,
    Dead,
}

pub struct Connection {
    /// `None` once it is closing.
    pub session: Option<SessionKey>,
    pub peer: Peer,
    pub address: SocketAddr,
    pub output: Output,
    /// How many deliveries may be in flight.
    pub receive_maximum: u16,
    pub is_bridge: bool,
    /// One of its requests is a script that has not finished.
    pub has_script: bool,
    pub aliases: Vec<Option<Arc<str>>>,
    pub rate: RateMeter,
    pub replies: Option<Box<ReplyQueue>>,
    pub probe: ProbeStage,
    state: State,
    /// Its driver has taken the CONNACK. Until then the client has no reason to send anything.
    is_answered: bool,
    /// Its driver will call again without being told.
    is_woken: bool,
    keep_alive: u16,
    pub last_heard: u64,
    timer_at: Option<u64>,
}

impl Connection {
    pub fn new(connect: &Connect<'_>, address: SocketAddr, max_inflight: u16, now: Now) -> Self {
        Self {
            session: None,
            peer: connect.peer(),
            address,
            output: Output::new(),
            receive_maximum: connect.receive_maximum.min(max_inflight),
            is_bridge: connect.is_bridge,
            has_script: false,
            aliases: Vec::new(),
            rate: RateMeter::default(),
            replies: None,
            probe: ProbeStage::Off,
            state: State::Opening,
            is_answered: false,
            is_woken: true,
            keep_alive: connect.keep_alive,
            last_heard: now.clock,
            timer_at: None,
        }
    }

    #[cfg(feature = "scripts")]
    pub fn is_waiting_for_script(&self) -> bool {
        self.state == State::WaitingForScript
    }

    pub fn is_opening(&self) -> bool {
        self.state == State::Opening
    }

    pub fn open(&mut self, session: SessionKey) {
        (self.session, self.state) = (Some(session), State::Open);
    }

    /// Whether it is the broker that keeps the connection from going on.
    pub fn waits_for_broker(&self) -> bool {
        match self.state {
            State::Opening | State::WaitingForDisk | State::WaitingForScript => true,
            State::WaitingForClient | State::Closing => self.output.is_holding(),
            State::Open | State::Yielding | State::Dead => false,
        }
    }

    /// Whether nothing is left that the broker could do for it, given what its driver has found.
    pub fn is_caught_up(&self, is_drained: bool, is_blocked: bool) -> bool {
        match self.state {
            State::Open => is_drained,
            State::WaitingForClient => is_blocked,
            State::Closing => is_drained || is_blocked,
            State::Dead => true,
            State::Opening | State::WaitingForDisk | State::WaitingForScript | State::Yielding => {
                false
            }
        }
    }

    /// One and a half times the keepalive after the client was last heard, rounded up.
    fn silent_at(&self) -> Option<u64> {
        (self.keep_alive > 0).then(|| self.last_heard + u64::from(self.keep_alive) * 1500 + 1)
    }
}

impl Core {
    /// Handles the whole packets at the start of `input`, and returns how many bytes they took.
    pub fn receive(&mut self, key: ConnectionKey, input: &[u8]) -> usize {
        let connection = &mut self.connections[key];
        if connection.session.is_none() {
            return if connection.is_opening() {
                0
            } else {
                input.len()
            };
        }
        connection.is_woken = true;
        let before = std::mem::replace(&mut connection.state, State::Open);
        let mut rest = input;
        if let Err(violation) = self.handle_packets(key, &mut rest) {
            self.expel(key, violation);
        }
        let taken = input.len() - rest.len();
        self.stats.bytes_received += taken as u64;
        let connection = &mut self.connections[key];
        if taken > 0 || before != State::WaitingForClient {
            connection.last_heard = self.now.clock;
        }
        if connection.session.is_some() {
            taken
        } else {
            input.len()
        }
    }

    /// The unsent bytes past which a client is not read from.
    pub(super) fn output_limit(&self) -> usize {
        (self.limits.max_output_buffer).saturating_add(ANSWER_ALLOWANCE)
    }

    fn handle_packets(&mut self, key: ConnectionKey, input: &mut &[u8]) -> Result<(), Violation> {
        let (output_limit, effort_before) = (self.output_limit(), self.store.effort());
        while let Some(session) = self.connections[key].session
            && let Some(frame) = mqtt::frame(input, self.limits.max_packet_size)?
        {
            let connection = &mut self.connections[key];
            if connection.output.len() > output_limit {
                connection.state = State::WaitingForClient;
                break;
            }
            let len = frame.len();
            let mut decoded = Packet::decode(frame, connection.peer.version);
            // By reference, as moving a packet costs as much as decoding it.
            match decoded.as_mut().map_err(|violation| *violation)? {
                Packet::Publish(_)
                | Packet::Subscribe(_)
                | Packet::Unsubscribe(_)
                | Packet::PubRel(_)
                    if self.is_backed_up() =>
                {
                    self.connections[key].state = State::WaitingForDisk;
                    self.durability.paused.insert(key);
                    break;
                }
                Packet::Publish(_)
                    if self.store.effort().wrapping_sub(effort_before) > TURN_BYTES =>
                {
                    self.connections[key].state = State::Yielding;
                    break;
                }
                Packet::Publish(publish) if self.waits_for_script(key, publish) => {
                    self.connections[key].state = State::WaitingForScript;
                    break;
                }
                Packet::Disconnect(_) if self.connections[key].has_script => {
                    self.connections[key].state = State::WaitingForScript;
                    break;
                }
                Packet::Publish(publish) => self.on_publish(key, session, publish)?,
                Packet::PubAck(ack) => self.on_puback(session, *ack)?,
                Packet::PubRec(ack) => self.on_pubrec(key, session, *ack)?,
                Packet::PubComp(ack) => self.on_pubcomp(session, *ack)?,
                Packet::PubRel(ack) => {
                    let packet_id = ack.packet_id;
                    self.propose(Command::Release { session, packet_id });
                }
                Packet::Subscribe(request) => self.on_subscribe(key, session, request),
                Packet::Unsubscribe(request) => {
                    self.propose(Command::Unsubscribe { session, request });
                }
                Packet::PingReq => self.connections[key].output.answer_ping(&mut self.pool),
                Packet::Disconnect(disconnect) => self.on_disconnect(key, session, *disconnect)?,
            }
            *input = &input[len..];
        }
        Ok(())
    }

    fn on_disconnect(
        &mut self,
        key: ConnectionKey,
        session: SessionKey,
        disconnect: Disconnect,
    ) -> Result<(), Violation> {
        if let Some(seconds) = disconnect.session_expiry {
            if self.sessions[session].expiry == 0 && seconds > 0 {
                return Err(Violation::protocol(
                    "DISCONNECT sets a session expiry where CONNECT had none",
                ));
            }
            self.propose(Command::SetExpiry { session, seconds });
        }
        let keeps_will = disconnect.reason != Reason::SUCCESS;
        self.close(key, Departure::Disconnect { keeps_will }, None);
        Ok(())
    }

    #[cold]
    fn expel(&mut self, key: ConnectionKey, violation: Violation) {
        self.log_departure(key, violation.cause);
        let farewell = (violation.reason, violation.cause);
        self.close(key, Departure::ProtocolError, Some(farewell));
    }

    pub(super) fn log_departure(&mut self, key: ConnectionKey, why: &str) {
        if let Some(session) = self.connections[key].session
            && self.may_log()
        {
            let client = &self.sessions[session].client_id;
            let address = self.connections[key].address;
            tracing::warn!(?client, %address, "closing a connection: {why}");
        }
    }

    /// The client has closed its side, or the network has failed. If that pauses the connection,
    /// because its will must come after its script, the driver says so again when it is woken.
    pub fn connection_lost(&mut self, key: ConnectionKey) {
        let connection = &mut self.connections[key];
        if connection.has_script && connection.session.is_some() {
            connection.state = State::WaitingForScript;
            return;
        }
        self.close(key, Departure::ConnectionLost, None);
    }

    /// The client broke the rules of TLS or WebSocket.
    pub fn transport_violated(&mut self, key: ConnectionKey, cause: &str) {
        self.log_departure(key, cause);
        self.close(key, Departure::ProtocolError, None);
    }

    pub fn has_connections(&self) -> bool {
        self.connections.len() > 0
    }

    /// After `stop`: gives up on clients that have not taken their last bytes.
    pub fn drop_connections(&mut self) {
        for key in self.connections.keys() {
            self.connections[key].state = State::Dead;
            self.wake(key);
        }
    }

    /// The driver has let go of the connection.
    pub fn release(&mut self, key: ConnectionKey) {
        self.close(key, Departure::ConnectionLost, None);
        self.set_connection_timer(key, None);
        self.cut_probe_short(key);
        self.durability.paused.remove(&key);
        self.connections.remove(key);
    }

    /// The network's side of an ending. The session's side is `depart`.
    pub(super) fn hang_up(&mut self, key: ConnectionKey, farewell: Farewell<'_>) {
        if self.is_replica() {
            // It waits for a report that may now be stale, and so never count.
            self.connections[key].output.discard_held();
        }
        if let Some((reason, why)) = farewell {
            self.write(key, Lane::Answer, Ticket::default(), |out, peer| {
                encode::disconnect(out, peer, reason, why);
            });
        }
        let connection = &mut self.connections[key];
        connection.session = None;
        connection.state = State::Closing;
        self.set_connection_timer(key, Some(self.now.clock + LINGER_MS));
        self.cut_probe_short(key);
        self.wake(key);
    }

    pub(super) fn arm_keepalive(&mut self, key: ConnectionKey) {
        self.set_connection_timer(key, self.connections[key].silent_at());
    }

    fn set_connection_timer(&mut self, key: ConnectionKey, at: Option<u64>) {
        let before = std::mem::replace(&mut self.connections[key].timer_at, at);
        self.move_timer(Timer::Connection(key), before, at);
    }

    /// Packets do not move the keepalive timer. It finds out here whether there were any.
    pub(super) fn connection_timer(&mut self, key: ConnectionKey) {
        if self.is_out_of_time(key) {
            self.probe_before_timeout(key);
        }
    }

    /// If it is not, its timer is set again.
    fn is_out_of_time(&mut self, key: ConnectionKey) -> bool {
        let (connection, clock) = (&mut self.connections[key], self.now.clock);
        let next = if connection.session.is_none() {
            connection.waits_for_broker().then_some(clock + LINGER_MS)
        } else {
            if connection.waits_for_broker() || !connection.is_answered {
                connection.last_heard = clock;
            }
            connection.silent_at().filter(|&at| at > clock)
        };
        self.set_connection_timer(key, next);
        next.is_none()
    }

    /// Ends a connection whose timer ran out, unless the probe since then has heard from it.
    pub(super) fn time_out(&mut self, key: ConnectionKey) {
        if !self.is_out_of_time(key) {
            return;
        }
        let connection = &mut self.connections[key];
        if connection.session.is_none() {
            connection.state = State::Dead;
            return self.wake(key);
        }
        let why = "nothing was heard for one and a half times the keepalive";
        self.log_departure(key, why);
        let farewell = (Reason::KEEP_ALIVE_TIMEOUT, why);
        self.close(key, Departure::Keepalive, Some(farewell));
    }

    /// Appends a packet, which leaves once `ticket` is synced and its lane is clear.
    #[inline]
    pub(super) fn write(
        &mut self,
        key: ConnectionKey,
        lane: Lane,
        ticket: Ticket,
        encode: impl FnOnce(&mut Vec<u8>, Peer),
    ) {
        let needs = self.durability.needs(ticket);
        let connection = &mut self.connections[key];
        if needs.is_some() && !connection.output.is_holding() {
            self.durability.holding.push(key);
        }
        let (buffer, is_ready) = connection.output.buffer(lane, needs, &mut self.pool);
        encode(buffer, connection.peer);
        if is_ready && !std::mem::replace(&mut connection.is_woken, true) {
            self.woken.push_back(key);
        }
    }

    pub(super) fn wake(&mut self, key: ConnectionKey) {
        if let Some(connection) = self.connections.get_mut(key)
            && !std::mem::replace(&mut connection.is_woken, true)
        {
            self.woken.push_back(key);
        }
    }

    /// A connection whose driver is to call `take_output` or `flow`. It may have been released.
    #[inline]
    pub fn next_woken(&mut self) -> Option<ConnectionKey> {
        self.woken.pop_front()
    }

    pub fn has_woken(&self) -> bool {
        !self.woken.is_empty()
    }

    /// Replaces `written`, a buffer that the driver has finished with, by what is to be sent next.
    /// A subscriber that is behind catches up here, and so at the pace at which it reads.
    pub fn take_output(&mut self, key: ConnectionKey, written: &mut Vec<u8>) -> Flow {
        self.pool.recycle(std::mem::take(written));
        let connection = &mut self.connections[key];
        connection.is_woken = true;
        let (session, is_probed) = (connection.session, connection.probe != ProbeStage::Off);
        // What a session is behind with is better sent to the connection that is about to have it.
        let session = session.filter(|_| !is_probed || !self.has_successor(key));
        let has_more = session.is_some_and(|session| self.catch_up(key, session));
        let connection = &mut self.connections[key];
        *written = connection.output.take_ready(&mut self.pool);
        if !connection.is_answered && !written.is_empty() {
            (connection.is_answered, connection.last_heard) = (true, self.now.clock);
        }
        self.stats.bytes_sent += written.len() as u64;
        let flow = self.flow(key);
        if has_more && written.is_empty() {
            self.wake(key);
        }
        flow
    }

    /// Takes back a buffer from `take_output`.
    #[inline]
    pub fn recycle(&mut self, written: Vec<u8>) {
        self.pool.recycle(written);
    }

    /// Whether the driver should call `take_output` again once it has written what it took. If not,
    /// it is woken when there is more.
    #[inline]
    pub fn may_have_more(&self, key: ConnectionKey) -> bool {
        let connection = &self.connections[key];
        let Some(session) = connection
            .session
            .filter(|_| connection.state == State::Open)
        else {
            return true;
        };
        let session = &self.sessions[session];
        session.has_lagging_feed
            || connection.replies.is_some()
            || session
                .outbox
                .as_ref()
                .is_some_and(|outbox| !outbox.is_idle())
    }

    /// For a driver that cannot take output yet.
    pub fn flow(&mut self, key: ConnectionKey) -> Flow {
        let connection = &mut self.connections[key];
        connection.is_woken = false;
        match connection.state {
            State::Open => Flow::Open,
            State::Yielding => {
                self.wake(key);
                Flow::Paused
            }
            State::Opening
            | State::WaitingForDisk
            | State::WaitingForScript
            | State::WaitingForClient => Flow::Paused,
            State::Closing if connection.output.len() > 0 => Flow::Closing,
            State::Closing => Flow::Finished,
            State::Dead => Flow::Dead,
        }
    }
}
