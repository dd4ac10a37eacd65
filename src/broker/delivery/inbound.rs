//! The packets that a connection sends: whether each may be taken now, and the command that it makes.

use std::ops::Range;

use super::connection::Phase;
use super::input::{Ending, Input, Packets};
use super::sharing::Verbatim;
use super::{ConnectionKey, Delivery};
use crate::api::REQUEST_PREFIX;
use crate::broker::memory::SMALL_BYTES;
use crate::broker::state::{
    ClientAction, Command, DisconnectCause, Publication, Refusal, Session, SessionKey, View,
    asks_for_lua, check_publish_right, is_shared, seconds_after,
};
use crate::config::SlowConsumer;
use crate::log::Message;
use crate::mqtt::encode::OutgoingPublish;
use crate::mqtt::{Disconnect, Packet, Publish, QoS, Reason, Version, Violation};

/// A client is not read from once its unsent bytes exceed `limits.max_output_buffer` by this much.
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
    /// How many bytes the connection has sent for the batch that the writer takes next.
    unsealed: usize,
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
    pub fn input(&self, version: Version) -> Input {
        Input::new(self.memory.clone(), version, self.limits.max_packet_size)
    }

    /// A connection that has no session gets no turn. Its input waits while it is opening, and is
    /// otherwise discarded.
    #[inline]
    pub fn begin_turn(&mut self, key: ConnectionKey, packets: &mut Packets<'_>) -> Option<Turn> {
        let connection = &mut self.connections[key];
        packets.is_discarded = connection.session.is_none() && connection.phase != Phase::Opening;
        let session = connection.session?;
        connection.is_woken = true;
        self.sharing.input = packets.chunk.take();
        let (seals, unsealed) = connection.unsealed;
        Some(Turn {
            key,
            session,
            epoch: connection.epoch,
            phase_before: std::mem::replace(&mut connection.phase, Phase::Open),
            effort_before: None,
            routed_before: self.routed,
            version: connection.peer.version,
            unsealed: if seals == self.storage.seals {
                unsealed as usize
            } else {
                0
            },
        })
    }

    #[inline]
    pub fn end_turn(&mut self, turn: Turn, packets: &mut Packets<'_>, clock: u64) {
        (self.sharing.input, self.sharing.verbatim) = (None, None);
        let (key, taken) = (turn.key, &packets.decoded[..packets.taken]);
        if let Some((first, last)) = taken.first().zip(taken.last()) {
            self.stats.bytes_received += (last.bytes.end - first.bytes.start) as u64;
            self.end_upload(key);
        }
        let connection = &mut self.connections[key];
        connection.unsealed = (
            self.storage.seals,
            turn.unsealed.try_into().unwrap_or(u32::MAX),
        );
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

    /// The unsent bytes past which a client is not read from.
    #[inline]
    pub(super) fn output_limit(&self) -> usize {
        let own = (self.limits.max_output_buffer).saturating_add(ANSWER_ALLOWANCE);
        // Messages stop at the share and go past it by one, which leaves the rest for answers.
        own.min(self.output_share().saturating_add(2 * SMALL_BYTES))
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
        let (own_len, has_script) = (connection.output.own_len(), connection.has_script);
        let writes = matches!(
            packet,
            Packet::Publish(_) | Packet::Subscribe(_) | Packet::Unsubscribe(_) | Packet::PubRel(_)
        );
        self.connections[key].phase = match packet {
            _ if connection.session.is_none() => return true,
            _ if own_len > SMALL_BYTES && own_len > self.output_limit() => Phase::WaitingForClient,
            Packet::Publish(_) if self.has_had_its_turn(view, turn) => Phase::Yielding,
            Packet::Publish(publish) if self.waits_for_script(key, publish) => {
                Phase::WaitingForScript
            }
            Packet::Disconnect(_) if has_script => Phase::WaitingForScript,
            _ if writes && (is_blocked || !self.disk_takes(view, turn, len)) => {
                self.storage.paused.insert(key);
                Phase::WaitingForDisk
            }
            _ => {
                turn.unsealed += if writes { len } else { 0 };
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
        (view.full_batch_size())
            .is_none_or(|size| self.storage.may_overdraw(turn.unsealed, len, size))
    }

    /// Notes whether a PUBLISH, which is at `bytes` of the input, is just what a subscriber of the
    /// same version is sent at QoS 0.
    #[inline]
    pub fn note_verbatim(&mut self, turn: &Turn, publish: &Publish<'_>, bytes: &Range<usize>) {
        let forwarded = OutgoingPublish {
            topic: publish.topic,
            properties: &publish.properties,
            payload: publish.payload,
            ..OutgoingPublish::default()
        };
        // An alias, an expiry or a padded length would each make it longer.
        let is_verbatim = publish.qos == QoS::AtMostOnce
            && !publish.retain
            && forwarded.len(turn.version) == bytes.len();
        self.sharing.verbatim = is_verbatim.then(|| Verbatim {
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
        check_publish_right(session.rights(), message.topic)?;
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
