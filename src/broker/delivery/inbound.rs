//! The packets that a connection sends: whether each may be taken now, and the command that it makes.

use super::connection::Phase;
use super::{ConnectionKey, Delivery};
use crate::api::REQUEST_PREFIX;
use crate::broker::state::{
    ClientAction, Command, DisconnectCause, Publication, Refusal, Session, SessionKey, View,
    asks_for_lua, check_publish_right, is_shared, seconds_after,
};
use crate::config::SlowConsumer;
use crate::log::Message;
use crate::mqtt::{self, Disconnect, Packet, Publish, Reason, Version, Violation};

/// A client is not read from once its unsent bytes exceed `limits.max_output_buffer` by this much.
const ANSWER_ALLOWANCE: usize = 1 << 20;
/// How many bytes of the store a client's requests go through before others have a turn.
pub const TURN_BYTES: usize = 1 << 20;

/// A leaky bucket that holds one second of publishes.
#[derive(Default)]
pub struct RateMeter {
    /// The level is in thousandths of a publish.
    level: u64,
    at: u64,
}

impl RateMeter {
    fn allows(&mut self, per_second: u32, clock: u64) -> bool {
        let leaked = (clock - self.at).saturating_mul(per_second.into());
        (self.level, self.at) = (self.level.saturating_sub(leaked), clock);
        let fits = self.level + 1000 <= u64::from(per_second) * 1000;
        self.level += if fits { 1000 } else { 0 };
        fits
    }
}

/// One go at an open connection's input.
pub struct Turn {
    pub key: ConnectionKey,
    session: SessionKey,
    epoch: u64,
    phase_before: Phase,
    /// This is `Delivery::effort` before the turn's first request, once there has been one.
    effort_before: Option<usize>,
}

impl Turn {
    #[inline]
    pub fn command<'a>(&self, command: ClientAction<'a>) -> Command<'a> {
        Command::Client {
            session: self.session,
            epoch: self.epoch,
            command,
        }
    }
}

impl Delivery {
    /// Starts a turn. A connection that has no session gets none, and the error says how many bytes to
    /// discard: 0 while it is opening, and otherwise all `len`.
    #[inline]
    pub fn begin_turn(&mut self, key: ConnectionKey, len: usize) -> Result<Turn, usize> {
        let connection = &mut self.connections[key];
        let Some(session) = connection.session else {
            return Err(if connection.phase == Phase::Opening {
                0
            } else {
                len
            });
        };
        connection.is_woken = true;
        let phase_before = std::mem::replace(&mut connection.phase, Phase::Open);
        Ok(Turn {
            key,
            session,
            epoch: connection.epoch,
            phase_before,
            effort_before: None,
        })
    }

    /// Returns how many of the `len` bytes are taken, given that the packets took `taken`.
    #[inline]
    pub fn end_turn(&mut self, turn: Turn, clock: u64, taken: usize, len: usize) -> usize {
        self.stats.bytes_received += taken as u64;
        let connection = &mut self.connections[turn.key];
        if taken > 0 || turn.phase_before != Phase::WaitingForClient {
            connection.last_heard = clock;
        }
        if connection.session.is_some() {
            taken
        } else {
            len
        }
    }

    /// The unsent bytes past which a client is not read from.
    #[inline]
    pub(super) fn output_limit(&self) -> usize {
        (self.limits.max_output_buffer).saturating_add(ANSWER_ALLOWANCE)
    }

    /// The whole packet at the start of `input`, unless the turn has ended.
    #[inline]
    pub fn next_frame<'i>(
        &mut self,
        turn: &Turn,
        input: &'i [u8],
    ) -> Result<Option<(mqtt::Frame<'i>, Version)>, Violation> {
        let output_limit = self.output_limit();
        let connection = &mut self.connections[turn.key];
        if connection.session.is_none() {
            return Ok(None);
        }
        let frame = mqtt::frame(input, self.limits.max_packet_size)?;
        if frame.is_some() && connection.output.len() > output_limit {
            connection.phase = Phase::WaitingForClient;
            return Ok(None);
        }
        Ok(frame.map(|frame| (frame, connection.peer.version)))
    }

    /// Whether the connection's input stops before this packet. If so, it will be woken.
    #[inline]
    pub fn pauses_at(
        &mut self,
        view: &View<'_>,
        turn: &Turn,
        packet: &Packet<'_>,
        is_backed_up: bool,
    ) -> bool {
        let key = turn.key;
        self.connections[key].phase = match packet {
            Packet::Publish(_)
            | Packet::Subscribe(_)
            | Packet::Unsubscribe(_)
            | Packet::PubRel(_)
                if is_backed_up =>
            {
                self.storage.paused.insert(key);
                Phase::WaitingForDisk
            }
            Packet::Publish(_)
                if turn
                    .effort_before
                    .is_some_and(|it| self.effort(view).wrapping_sub(it) > TURN_BYTES) =>
            {
                Phase::Yielding
            }
            Packet::Publish(publish) if self.waits_for_script(key, publish) => {
                Phase::WaitingForScript
            }
            Packet::Disconnect(_) if self.connections[key].has_script => Phase::WaitingForScript,
            _ => return false,
        };
        true
    }

    /// Takes any packet but a PUBLISH. Returns its command, if that borrows from the packet.
    #[inline]
    pub fn take_packet<'p>(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        packet: &'p mut Packet<'_>,
    ) -> Result<Option<Command<'p>>, Violation> {
        let connection = &mut self.connections[key];
        match packet {
            Packet::Publish(_) => unreachable!("a PUBLISH goes to `take_publish`"),
            Packet::PubAck(ack) => self.take_puback(key, *ack)?,
            Packet::PubRec(ack) => self.take_pubrec(key, *ack)?,
            Packet::PubComp(ack) => self.take_pubcomp(key, *ack)?,
            Packet::PubRel(ack) => {
                return Ok(Some(
                    connection.command(ClientAction::Release(ack.packet_id)),
                ));
            }
            Packet::Subscribe(request) => {
                for (filter, options) in request.filters.iter_mut().filter(|_| connection.is_bridge)
                {
                    (options.no_local, options.retain_as_published) = (!is_shared(filter), true);
                }
                return Ok(Some(connection.command(ClientAction::Subscribe(request))));
            }
            Packet::Unsubscribe(request) => {
                return Ok(Some(connection.command(ClientAction::Unsubscribe(request))));
            }
            Packet::PingReq => connection.output.answer_ping(&mut self.pool),
            Packet::Disconnect(disconnect) => self.take_disconnect(view, key, *disconnect)?,
        }
        Ok(None)
    }

    fn take_disconnect(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        disconnect: Disconnect,
    ) -> Result<(), Violation> {
        if let Some(seconds) = disconnect.session_expiry {
            if self.session_of(view, key).expiry == 0 && seconds > 0 {
                return Err(Violation::protocol(
                    "DISCONNECT sets a session expiry where CONNECT had none",
                ));
            }
            self.propose(self.connections[key].command(ClientAction::SetExpiry(seconds)));
        }
        let keeps_will = disconnect.reason != Reason::SUCCESS;
        self.disconnect(view, key, DisconnectCause::Client { keeps_will }, None);
        Ok(())
    }

    /// The session of an open connection.
    #[inline]
    pub(super) fn session_of<'v>(&self, view: &'v View<'_>, key: ConnectionKey) -> &'v Session {
        &view.sessions()[self.connections[key]
            .session
            .expect("the connection is open")]
    }

    /// Takes a PUBLISH to `topic`. One that is refused is still ordered, so that its answer is.
    #[inline]
    pub fn take_publish<'p>(
        &mut self,
        view: &View<'_>,
        turn: &mut Turn,
        publish: &'p Publish<'_>,
        topic: &'p str,
    ) -> Publication<'p> {
        self.stats.messages_received += 1;
        let session = &view.sessions()[turn.session];
        let message = Message {
            topic,
            qos: publish.qos as u8,
            retain: publish.retain,
            expires_at: publish
                .expiry
                .map(|seconds| seconds_after(view.now, seconds)),
            origin: session.number,
            properties: &publish.properties,
            payload: publish.payload,
            ..Message::default()
        };
        let refusal = self.authorize_publish(view, turn, session, &message).err();
        Publication {
            message,
            packet_id: publish.packet_id,
            refusal,
        }
    }

    /// Checks what only this node knows. The state checks the rest, in the order of commands.
    #[inline]
    fn authorize_publish(
        &mut self,
        view: &View<'_>,
        turn: &mut Turn,
        session: &Session,
        message: &Message<'_>,
    ) -> Result<(), Refusal> {
        let key = turn.key;
        if let Some(rate) = self.limits.max_publish_rate
            && !self.connections[key].rate.allows(rate, view.now.clock)
        {
            return Err(Refusal::quota("limits.max_publish_rate is reached"));
        }
        view.check_levels(message.topic, Reason::TOPIC_NAME_INVALID)?;
        check_publish_right(&session.rights, message.topic)?;
        if message.topic.starts_with(REQUEST_PREFIX) {
            turn.effort_before.get_or_insert_with(|| self.effort(view));
            self.check_reply_room(key)?;
            // It becomes a job only once it is ordered, and the connection must not send more meanwhile.
            self.connections[key].has_script |= asks_for_lua(message.topic);
            return Ok(());
        }
        view.check_payload_size(message)?;
        let has_backpressure = view.rules().sessions.overflow() == SlowConsumer::Backpressure;
        match has_backpressure && self.overflows_backlog(view, &[*message]) {
            true => Err(Refusal::BACKLOG_IS_FULL),
            false => Ok(()),
        }
    }
}
