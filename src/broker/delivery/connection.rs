//! One network connection: what it waits for, its bytes out, and its keepalive.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;

use super::Delivery;
use super::aliases::Aliases;
use super::arrivals::ProbeStage;
use super::buffer::{BufferSlot, Pool, SendBuffer};
use super::catch_up::Outgoing;
use super::client_events::ConnectionFacts;
use super::inbound::RateMeter;
use super::output::{Lane, Output};
use super::pressure::{Unsent, Upload};
use super::requests::ReplyQueue;
use super::sharing::Sharing;
use super::storage::{BatchShare, LocalStorage};
use super::timers::Timer;
use crate::broker::state::{ClientAction, Command, DisconnectCause, SessionKey, View};
use crate::log::Ticket;
use crate::mqtt::encode::Peer;
use crate::mqtt::{Connect, Reason};

/// How long a closing connection has to take its last bytes.
pub const LINGER_MS: u64 = 2000;

slotmap::new_key_type! {
    /// A connection's handle. One that outlives its connection finds nothing.
    pub struct ConnectionKey;
}

/// What a connection's driver is to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Open,
    /// Read nothing more for now. When woken, offer again what `receive` did not take.
    Paused,
    /// Let other connections have a turn, and then do as when woken from `Paused`.
    Yielding,
    /// Input is ignored, and there is output still to come.
    Closing,
    /// Write what has been taken, and close.
    Finished,
    /// Close at once.
    Dead,
}

impl Flow {
    #[inline]
    pub fn is_paused(self) -> bool {
        matches!(self, Self::Paused | Self::Yielding)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    /// Its CONNECT has not been answered yet.
    Opening,
    Open,
    WaitingForDisk,
    WaitingForScript,
    /// It has come to a `user/set` whose password is being hashed.
    WaitingForHash,
    /// It has begun a large packet, for which there is no room in `limits.max_buffered`.
    WaitingForMemory,
    /// Its packets were costly, and it goes on when others have had a turn.
    Yielding,
    /// The client does not read what it asks for.
    WaitingForClient,
    /// It has no session any more, and closes once its disconnect has had its turn.
    Departing,
    Closing,
    Dead,
}

pub struct Connection {
    /// It has a session from when its connect is applied until it is closing.
    pub session: Option<SessionKey>,
    /// It names the connection in commands.
    pub epoch: u64,
    /// Whether its session is durable.
    pub is_durable: bool,
    pub peer: Peer,
    pub client_id: Arc<str>,
    pub address: SocketAddr,
    pub facts: ConnectionFacts,
    /// Whether the client's events say why it has ended.
    pub has_noted_end: bool,
    pub output: Output,
    pub unsent: Unsent,
    pub upload: Option<Box<Upload>>,
    pub batch_share: BatchShare,
    /// How many bytes of answers it has been given since its driver last took output.
    pub answer_bytes: u32,
    /// It is made on first use, since many connections never need it.
    pub outgoing: Option<Box<Outgoing>>,
    /// How many deliveries may be in flight.
    pub receive_maximum: u16,
    pub is_bridge: bool,
    /// Whether another Caddis has made it a link of its bridge.
    pub is_link: bool,
    /// Whether one of its requests is a script that has not finished.
    pub has_script: bool,
    pub aliases: Aliases,
    pub rate: RateMeter,
    pub replies: Option<Box<ReplyQueue>>,
    pub probe: ProbeStage,
    pub phase: Phase,
    /// Whether its driver has taken the CONNACK. Until then the client has no reason to send anything.
    is_answered: bool,
    /// Whether its driver will call again without being told.
    pub is_woken: bool,
    pub last_heard: u64,
    timer_at: Option<u64>,
}

impl Connection {
    pub fn new(
        connect: &Connect<'_>,
        client_id: Arc<str>,
        address: SocketAddr,
        epoch: u64,
        view: &View<'_>,
    ) -> Self {
        Self {
            session: None,
            epoch,
            is_durable: false,
            peer: connect.peer(),
            client_id,
            address,
            facts: ConnectionFacts {
                version: connect.version as u8,
                keep_alive: connect.keep_alive,
                ..ConnectionFacts::default()
            },
            has_noted_end: false,
            output: Output::new(),
            unsent: Unsent::default(),
            upload: None,
            batch_share: BatchShare::default(),
            answer_bytes: 0,
            outgoing: None,
            receive_maximum: connect
                .receive_maximum
                .min(view.rules().sessions.max_inflight),
            is_bridge: connect.is_bridge,
            is_link: false,
            has_script: false,
            aliases: Aliases::default(),
            rate: RateMeter::default(),
            replies: None,
            probe: ProbeStage::Off,
            phase: Phase::Opening,
            is_answered: false,
            is_woken: true,
            last_heard: view.now.clock,
            timer_at: None,
        }
    }

    #[inline]
    pub fn outgoing(&mut self) -> &mut Outgoing {
        self.outgoing.get_or_insert_default()
    }

    /// All the bytes that it is yet to be sent, with those that its driver has taken.
    #[inline]
    pub fn queued(&self) -> usize {
        self.output.len() + self.output.deferred_len() + self.unsent.bytes
    }

    /// The buffer to append a packet to, which leaves once `ticket` is released and its lane is clear.
    #[inline(always)]
    pub(super) fn buffer(
        &mut self,
        key: ConnectionKey,
        lane: Lane,
        ticket: Ticket,
        storage: &mut LocalStorage,
        pool: &mut Pool,
        woken: &mut VecDeque<ConnectionKey>,
    ) -> &mut SendBuffer {
        let needs = storage.needs(ticket);
        if needs.is_some() && !self.output.is_holding() {
            storage.holding.push(key);
        }
        let (buffer, is_ready) = self.output.buffer(lane, needs, pool);
        if is_ready && !std::mem::replace(&mut self.is_woken, true) {
            woken.push_back(key);
        }
        buffer
    }

    /// Makes a command of its session.
    #[inline]
    pub fn command<'a>(&self, command: ClientAction<'a>) -> Command<'a> {
        let session = self.session.expect("only an open connection has commands");
        Command::Client {
            session,
            epoch: self.epoch,
            command,
        }
    }

    /// Whether it is the broker that keeps the connection from going on.
    pub fn waits_for_broker(&self) -> bool {
        match self.phase {
            Phase::Opening
            | Phase::WaitingForDisk
            | Phase::WaitingForScript
            | Phase::WaitingForHash
            | Phase::WaitingForMemory
            | Phase::Departing => true,
            Phase::WaitingForClient | Phase::Closing => self.output.is_holding(),
            Phase::Open | Phase::Yielding | Phase::Dead => false,
        }
    }

    /// Whether nothing is left that the broker could do for it, given what its driver has found.
    pub fn is_caught_up(&self, is_drained: bool, is_blocked: bool) -> bool {
        match self.phase {
            Phase::Open => is_drained,
            Phase::WaitingForClient => is_blocked,
            Phase::Closing => is_drained || is_blocked,
            Phase::Dead => true,
            Phase::Opening
            | Phase::WaitingForDisk
            | Phase::WaitingForScript
            | Phase::WaitingForHash
            | Phase::WaitingForMemory
            | Phase::Yielding
            | Phase::Departing => false,
        }
    }

    /// One and a half times the keepalive after the client was last heard, rounded up.
    pub fn silent_at(&self) -> Option<u64> {
        let keep_alive = u64::from(self.facts.keep_alive);
        (keep_alive > 0).then(|| self.last_heard + keep_alive * 1500 + 1)
    }
}

impl Delivery {
    pub(super) fn is_opening(&self, key: ConnectionKey) -> bool {
        (self.connections.get(key)).is_some_and(|it| it.phase == Phase::Opening)
    }

    pub fn has_connections(&self) -> bool {
        !self.connections.is_empty()
    }

    pub(super) fn set_connection_timer(&mut self, key: ConnectionKey, at: Option<u64>) {
        let before = std::mem::replace(&mut self.connections[key].timer_at, at);
        self.move_timer(Timer::Connection(key), before, at);
    }

    /// Has the connection's timer fire no later than `at`.
    #[inline]
    pub(super) fn check_connection_by(&mut self, key: ConnectionKey, at: u64) {
        if self.connections[key].timer_at.is_none_or(|it| it > at) {
            self.set_connection_timer(key, Some(at));
        }
    }

    pub(super) fn is_out_of_time(&mut self, key: ConnectionKey, clock: u64) -> bool {
        self.check_time(key, clock).is_err()
    }

    /// Packets do not move the connection's timer, so this finds out whether there were any. If it
    /// still has time, the timer is set again.
    fn check_time(&mut self, key: ConnectionKey, clock: u64) -> Result<(), (Reason, &'static str)> {
        self.set_connection_timer(key, None);
        let upload_at =
            (self.check_upload(key, clock)).map_err(|why| (Reason::QUOTA_EXCEEDED, why))?;
        let connection = &mut self.connections[key];
        let silent_at = if connection.session.is_none() {
            Some(clock + LINGER_MS * u64::from(connection.waits_for_broker()))
        } else {
            if connection.waits_for_broker() || !connection.is_answered {
                connection.last_heard = clock;
            }
            connection.silent_at()
        };
        if silent_at.is_some_and(|at| at <= clock) {
            let why = "nothing was heard for one and a half times the keepalive";
            return Err((Reason::KEEP_ALIVE_TIMEOUT, why));
        }
        self.set_connection_timer(key, silent_at.into_iter().chain(upload_at).min());
        Ok(())
    }

    /// Ends a connection whose timer ran out, unless the probe since then has heard from it.
    pub(super) fn time_out(&mut self, view: &View<'_>, key: ConnectionKey) {
        match self.check_time(key, view.now.clock) {
            Ok(()) => {}
            Err(_) if self.connections[key].session.is_none() => {
                self.connections[key].phase = Phase::Dead;
                self.wake(key);
            }
            Err((reason, why)) => {
                self.disconnect_for(view, key, DisconnectCause::Keepalive, reason, why)
            }
        }
    }

    /// Keeps connections from timing out because the clock has jumped ahead by `ms`.
    pub fn excuse_jump(&mut self, ms: u64) {
        self.connections
            .values_mut()
            .for_each(|it| it.last_heard += ms);
    }

    /// Appends an answer, which leaves once `ticket` is released and its lane is clear.
    #[inline]
    pub(super) fn write(
        &mut self,
        key: ConnectionKey,
        lane: Lane,
        ticket: Ticket,
        encode: impl FnOnce(&mut Vec<u8>, Peer),
    ) {
        let (peer, mut len) = (self.connections[key].peer, 0);
        self.write_shared(key, lane, ticket, |out, _| {
            let before = out.own().len();
            encode(out.own(), peer);
            len = out.own().len() - before;
        });
        let answer_bytes = &mut self.connections[key].answer_bytes;
        *answer_bytes = answer_bytes.saturating_add(len as u32);
    }

    /// Appends as `write` does, a message that may share its bytes.
    #[inline]
    pub(super) fn write_shared(
        &mut self,
        key: ConnectionKey,
        lane: Lane,
        ticket: Ticket,
        encode: impl FnOnce(&mut SendBuffer, &mut Sharing),
    ) {
        let buffer = self.connections[key].buffer(
            key,
            lane,
            ticket,
            &mut self.storage,
            &mut self.pool,
            &mut self.woken,
        );
        buffer.fill(|out| encode(out, &mut self.sharing));
    }

    /// Answers a session's command, if the session is connected here. A promise, and any answer to a
    /// durable session, waits until all that led to it is on disk.
    #[inline]
    pub(super) fn answer(
        &mut self,
        view: &View<'_>,
        session: SessionKey,
        lane: Lane,
        is_promise: bool,
        encode: impl FnOnce(&mut Vec<u8>, Peer),
    ) {
        if let Some(&key) = self.attached.get(session) {
            let ticket = (is_promise || self.connections[key].is_durable).then(|| view.ticket());
            self.write(key, lane, ticket.unwrap_or_default(), encode);
        }
    }

    pub(super) fn wake(&mut self, key: ConnectionKey) {
        if let Some(connection) = self.connections.get_mut(key)
            && !std::mem::replace(&mut connection.is_woken, true)
        {
            self.woken.push_back(key);
        }
    }

    #[inline]
    pub fn next_woken(&mut self) -> Option<ConnectionKey> {
        self.woken.pop_front()
    }

    #[inline]
    pub fn has_woken(&self) -> bool {
        !self.woken.is_empty()
    }

    /// A subscriber that is behind catches up here, and so at the pace at which it reads.
    pub fn take_output(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        written: &mut BufferSlot,
    ) -> Flow {
        self.pool.recycle(written.take());
        let connection = &mut self.connections[key];
        (
            connection.is_woken,
            connection.unsent,
            connection.answer_bytes,
        ) = (true, Unsent::default(), 0);
        let (is_open, is_probed) = (
            connection.session.is_some(),
            connection.probe != ProbeStage::Off,
        );
        // What a session is behind with is better sent to the connection that is about to have it.
        let has_more =
            is_open && !(is_probed && self.has_successor(key)) && self.catch_up(view, key);
        let connection = &mut self.connections[key];
        *written = connection.output.take_ready(&mut self.pool);
        if !connection.is_answered && written.is_some() {
            (connection.is_answered, connection.last_heard) = (true, view.now.clock);
        }
        self.stats.bytes_sent += written.as_ref().map_or(0, |it| it.len() as u64);
        let flow = self.flow(key);
        if let Some(output) = written
            && self.is_traced(view, key)
        {
            self.trace_sent(view, key, output);
        }
        if has_more && written.is_none() {
            self.wake(key);
        }
        flow
    }

    #[inline]
    pub fn recycle(&mut self, written: BufferSlot) {
        self.pool.recycle(written);
    }

    #[inline]
    pub fn may_have_more(&self, key: ConnectionKey) -> bool {
        let Connection {
            phase,
            replies,
            outgoing,
            ..
        } = &self.connections[key];
        *phase != Phase::Open
            || replies.is_some()
            || (outgoing.as_ref())
                .is_some_and(|it| it.has_lagging_replay || it.link.is_some() || !it.is_idle())
    }

    pub fn flow(&mut self, key: ConnectionKey) -> Flow {
        let connection = &mut self.connections[key];
        // A driver that yields comes back by itself, and waking it sooner would keep others waiting.
        connection.is_woken = connection.phase == Phase::Yielding;
        match connection.phase {
            Phase::Open => Flow::Open,
            Phase::Yielding => Flow::Yielding,
            Phase::Opening
            | Phase::WaitingForDisk
            | Phase::WaitingForScript
            | Phase::WaitingForHash
            | Phase::WaitingForMemory
            | Phase::WaitingForClient
            | Phase::Departing => Flow::Paused,
            Phase::Closing if connection.output.len() > 0 => Flow::Closing,
            Phase::Closing => Flow::Finished,
            Phase::Dead => Flow::Dead,
        }
    }
}
