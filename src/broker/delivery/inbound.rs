//! The packets that a connection sends: whether each may be taken now, and the command that it makes.

use std::ops::Range;

use super::connection::{Connection, Phase};
use super::input::{Ending, Input, Packets};
use super::sharing::Verbatim;
use super::{ConnectionKey, Delivery};
use crate::api::REQUEST_PREFIX;
use crate::auth::LastGrant;
use crate::broker::memory::SMALL_BYTES;
use crate::broker::state::{
    ClientAction, Command, DisconnectCause, Publication, Refusal, Session, SessionKey, View,
    asks_for_lua, check_publish_right, is_shared, seconds_after,
};
use crate::config::SlowConsumer;
use crate::log::Message;
use crate::mqtt::{Disconnect, Packet, Publish, Reason, Version, Violation};

/// A client is not read from once it has left this many bytes of answers unread, or fewer while
/// memory is short.
const ANSWER_ALLOWANCE: usize = 1 << 20;
/// How many bytes of the store a client's requests go through before others have a turn.
pub const TURN_BYTES: usize = 1 << 20;
/// How many subscriptions its messages are routed to before they do.
const TURN_TARGETS: usize = 1 << 16;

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
    routed_before: usize,
    version: Version,
    /// What the connection had in the open batch before this turn, and what the journal had.
    own_before: usize,
    journal_before: usize,
    /// The size of this turn's packets that may write.
    written: usize,
    last_grant: LastGrant,
}

impl Turn {
    /// How much of the open batch is the connection's. An alias or a request can add far more than
    /// its packet, and in a cluster a packet adds nothing until later.
    #[inline]
    fn own_unsealed(&self, view: &View<'_>) -> usize {
        self.own_before
            + self
                .written
                .max(view.unsealed_bytes() - self.journal_before)
    }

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
    pub fn input(&self, version: Version) -> Input {
        Input::new(self.memory.clone(), version, self.limits.max_packet_size)
    }

    /// A connection that has no session gets no turn. Its input waits while it is opening, and is
    /// otherwise discarded.
    #[inline]
    pub fn begin_turn(
        &mut self,
        key: ConnectionKey,
        packets: &mut Packets<'_>,
        journal_before: usize,
    ) -> Option<Turn> {
        let connection = &mut self.connections[key];
        packets.is_discarded = connection.session.is_none() && connection.phase != Phase::Opening;
        let session = connection.session?;
        connection.is_woken = true;
        self.sharing.input = packets.chunk.take();

        Some(Turn {
            key,
            session,
            epoch: connection.epoch,
            phase_before: std::mem::replace(&mut connection.phase, Phase::Open),
            effort_before: None,
            routed_before: self.routed,
            version: connection.peer.version,
            own_before: self.storage.own_unsealed(connection.batch_share),
            journal_before,
            written: 0,
            last_grant: LastGrant::default(),
        })
    }

    #[inline]
    pub fn end_turn(&mut self, view: &View<'_>, turn: Turn, packets: &mut Packets<'_>) {
        let clock = view.now.clock;
        (self.sharing.input, self.sharing.verbatim) = (None, None);
        let (key, taken) = (turn.key, &packets.decoded[..packets.taken]);
        if let Some((first, last)) = taken.first().zip(taken.last()) {
            self.stats.bytes_received += (last.bytes.end - first.bytes.start) as u64;
            self.end_upload(key);
        }
        let connection = &mut self.connections[key];
        connection.batch_share = self.storage.batch_share(turn.own_unsealed(view));
        if packets.taken > 0 || turn.phase_before != Phase::WaitingForClient {
            connection.last_heard = clock;
        }
        packets.is_discarded = connection.session.is_none();
        match packets.ending {
            _ if connection.phase != Phase::Open => self.end_upload(key),
            Ending::More => connection.phase = Phase::Yielding,
            Ending::Unfinished(packet) => self.follow_upload(key, packet, packets, clock),
            Ending::Nothing | Ending::Violation(_) => {}
        }
    }

    /// Whether a client has left so many answers unread that it must not ask for more.
    #[inline]
    fn has_too_many_answers(&self, connection: &Connection) -> bool {
        let unread = connection.answer_bytes as usize;
        unread > 2 * SMALL_BYTES && unread > ANSWER_ALLOWANCE.min(self.memory.output_room())
    }

    /// Whether the turn ends before this packet of `len` bytes. If the connection is still open, it
    /// then goes on when it is woken, or has yielded.
    ///
    /// `is_blocked` says that nothing can be written, however little.
    #[inline(always)]
    pub fn stops_at(
        &mut self,
        view: &View<'_>,
        turn: &mut Turn,
        packet: &Packet<'_>,
        len: usize,
        is_blocked: bool,
    ) -> bool {
        let (key, connection) = (turn.key, &self.connections[turn.key]);
        let has_script = connection.has_script;
        let writes = matches!(
            packet,
            Packet::Publish(_) | Packet::Subscribe(_) | Packet::Unsubscribe(_) | Packet::PubRel(_)
        );
        self.connections[key].phase = match packet {
            _ if connection.session.is_none() => return true,
            _ if self.has_too_many_answers(connection) => Phase::WaitingForClient,
            Packet::Publish(_) if self.has_had_its_turn(view, turn) => Phase::Yielding,
            Packet::Publish(publish) if self.waits_for_script(key, publish) => {
                Phase::WaitingForScript
            }
            Packet::Publish(publish) if self.waits_for_hash(view, key, publish) => {
                Phase::WaitingForHash
            }
            Packet::Disconnect(_) if has_script => Phase::WaitingForScript,
            _ if writes && (is_blocked || !self.disk_takes(view, turn, len)) => {
                self.storage.paused.insert(key);
                Phase::WaitingForDisk
            }
            _ => {
                turn.written += if writes { len } else { 0 };
                return false;
            }
        };
        true
    }

    #[inline]
    fn has_had_its_turn(&self, view: &View<'_>, turn: &Turn) -> bool {
        self.routed.wrapping_sub(turn.routed_before) > TURN_TARGETS
            || (turn.effort_before)
                .is_some_and(|it| self.effort(view).wrapping_sub(it) > TURN_BYTES)
    }

    #[inline]
    fn disk_takes(&mut self, view: &View<'_>, turn: &Turn, len: usize) -> bool {
        view.unsealed_bytes() < view.max_unsealed()
            || self
                .storage
                .may_overdraw(view, turn.own_unsealed(view) + len)
    }

    /// Notes where the next PUBLISH is in the input, if it can be forwarded as it came.
    #[inline]
    pub fn note_verbatim(
        &mut self,
        turn: &Turn,
        publish: &Publish<'_>,
        bytes: Option<&Range<usize>>,
    ) {
        self.sharing.verbatim = bytes.map(|bytes| Verbatim {
            bytes: bytes.clone(),
            is_v5: turn.version == Version::V5,
            topic: publish.topic.as_ptr().addr(),
        });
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
            Packet::PubAck(ack) => self.take_puback(view, key, *ack)?,
            Packet::PubRec(ack) => self.take_pubrec(view, key, *ack)?,
            Packet::PubComp(ack) => self.take_pubcomp(key, *ack)?,
            Packet::PubRel(ack) => {
                return Ok(Some(
                    connection.command(ClientAction::Release(ack.packet_id)),
                ));
            }
            Packet::Subscribe(request) => {
                // The state reads no other, and each part of a long packet would take them into the stream.
                request.user_properties.retain(|it| it.0 == "replay-from");
                request.user_properties.truncate(1);
                for (filter, options) in request.filters.iter_mut().filter(|_| connection.is_bridge)
                {
                    (options.no_local, options.retain_as_published) = (!is_shared(filter), true);
                }
                return Ok(Some(connection.command(ClientAction::Subscribe(request))));
            }
            Packet::Unsubscribe(request) => {
                return Ok(Some(connection.command(ClientAction::Unsubscribe(request))));
            }
            Packet::PingReq => {
                connection.answer_bytes += 2;
                connection.output.answer_ping(&mut self.pool);
            }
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
        let cause = DisconnectCause::Client { keeps_will };
        let why = match keeps_will {
            true => &format!("the client sent DISCONNECT with {}", disconnect.reason),
            false => "the client sent DISCONNECT",
        };
        self.note_disconnected(view, key, cause.as_str(), why);
        self.disconnect(view, key, cause, None);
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
        let session = &view.sessions()[turn.session];
        let message = self.message_of(view, turn, session, publish, topic);
        Publication {
            refusal: self.authorize_publish(view, turn, session, &message).err(),
            message,
            packet_id: publish.packet_id,
        }
    }

    /// Takes a PUBLISH that another broker's bridge has sent. `properties` are without its position.
    pub(super) fn take_relayed<'p>(
        &mut self,
        view: &View<'_>,
        turn: &mut Turn,
        publish: &'p Publish<'_>,
        topic: &'p str,
        properties: &'p [u8],
    ) -> Publication<'p> {
        let session = &view.sessions()[turn.session];
        let message = Message {
            properties,
            ..self.message_of(view, turn, session, publish, topic)
        };
        self.sharing.verbatim = None;
        let checked = view.check_relayed(session.rights(), &message);
        Publication {
            refusal: (checked.and_then(|()| self.authorize_publish(view, turn, session, &message)))
                .err(),
            message,
            packet_id: publish.packet_id,
        }
    }

    #[inline]
    fn message_of<'p>(
        &mut self,
        view: &View<'_>,
        turn: &Turn,
        session: &Session,
        publish: &'p Publish<'_>,
        topic: &'p str,
    ) -> Message<'p> {
        self.stats.messages_received += 1;
        self.connections[turn.key].facts.received += 1;
        Message {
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
        check_publish_right(message.topic, |it| {
            turn.last_grant.may_write(session.rights(), it)
        })?;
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
