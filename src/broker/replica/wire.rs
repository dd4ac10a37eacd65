//! Commands as bytes in an entry: a kind, then its fields.
//!
//! A session is named by its number and its connection's epoch. A command whose session no longer
//! has that connection is stale, and is read and ignored.

use super::groups::Assignment;
use super::nodes::Link;
use super::progress::Report;
use crate::auth::Identity;
use crate::broker::Core;
use crate::broker::access::Inheritance;
use crate::broker::arrivals::Extension;
use crate::broker::command::Command;
use crate::broker::connect::Hello;
use crate::broker::keys::SessionKey;
use crate::broker::lapses::Lapse;
use crate::broker::presence::Departure;
use crate::broker::publish::Refusal;
use crate::broker::requests::{CallId, Forwarded};
use crate::broker::rows::{
    decode_identity, decode_number, decode_optional, put_identity, put_optional,
};
use crate::broker::seek::SeekStep;
use crate::broker::shortage::Shortage;
use crate::broker::view::UNKNOWN_TIME;
use crate::broker::will::Will;
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::log::{Message, Ticket, Trim};
use crate::mqtt::{Reason, Subscribe, SubscribeOptions, Unsubscribe};

/// What the nodes of a cluster also tell each other.
pub enum Notice<'a> {
    Join {
        settings: &'a [u8],
    },
    /// A Join by a process that has been a member. It never takes the name from another.
    Rejoin,
    Configure {
        settings: &'a [u8],
    },
    Leave,
    /// Asks the node with this id for a sign of life.
    Ask(u64),
    Report {
        session: SessionKey,
        report: &'a Report,
    },
    /// Follows a round of reports, and releases the output that waited for them.
    Reported(Ticket),

    Forward(&'a Forwarded),
}

mod kind {
    pub const JOIN: u8 = 1;
    pub const CONFIGURE: u8 = 2;
    pub const LEAVE: u8 = 3;
    pub const CONNECT: u8 = 4;
    pub const DEPART: u8 = 5;
    pub const SET_EXPIRY: u8 = 6;
    pub const PUBLISH: u8 = 7;
    pub const RELEASE: u8 = 8;
    pub const SUBSCRIBE: u8 = 9;
    pub const UNSUBSCRIBE: u8 = 10;
    pub const CALL: u8 = 11;
    pub const FORWARD: u8 = 12;
    pub const REPORT: u8 = 13;
    pub const REPORTED: u8 = 14;
    pub const ASSIGN: u8 = 15;
    pub const END_OVERFLOWED: u8 = 16;
    pub const EXPIRE: u8 = 17;
    /// Only format 1 wrote this, which does not say until when it trims.
    pub const TRIM_TO_OFFSET: u8 = 18;
    pub const REJOIN: u8 = 19;
    pub const EXTEND: u8 = 20;
    pub const TRIM_HISTORY: u8 = 21;
    pub const SEEK: u8 = 22;
    pub const SHORTAGE: u8 = 23;
    pub const ASK: u8 = 24;
    pub const LAPSE: u8 = 25;
    pub const FINISH_SCRIPT: u8 = 32;
}

const DEPARTURES: [Departure; 8] = [
    Departure::Disconnect { keeps_will: false },
    Departure::Disconnect { keeps_will: true },
    Departure::ConnectionLost,
    Departure::Keepalive,
    Departure::Takeover,
    Departure::ProtocolError,
    Departure::Kicked,
    Departure::Removed,
];

pub fn starts_with_join(commands: &[u8]) -> bool {
    commands.first() == Some(&kind::JOIN)
}

pub fn starts_with_rejoin(commands: &[u8]) -> bool {
    commands.first() == Some(&kind::REJOIN)
}

impl Core {
    pub(in crate::broker) fn encode_command(&self, command: &Command<'_>, out: &mut Vec<u8>) {
        let start = |kind, key, out: &mut _| self.put_session(kind, key, out);
        match *command {
            Command::Depart { session, departure } => {
                start(kind::DEPART, session, out);
                let index = DEPARTURES.iter().position(|&it| it == departure);
                out.put_u8(index.expect("all are listed") as u8);
            }
            Command::SetExpiry { session, seconds } => {
                start(kind::SET_EXPIRY, session, out);
                out.put_varint(seconds.into());
            }
            Command::Publish {
                session,
                message,
                packet_id,
                refusal,
            } => {
                start(kind::PUBLISH, session, out);
                put_publish(out, message, packet_id, refusal);
            }
            Command::Release { session, packet_id } => {
                start(kind::RELEASE, session, out);
                out.put_varint(packet_id.into());
            }
            Command::Subscribe { session, request } => {
                start(kind::SUBSCRIBE, session, out);
                put_subscribe(out, request);
            }
            Command::Unsubscribe { session, request } => {
                start(kind::UNSUBSCRIBE, session, out);
                out.put_varint(request.packet_id.into());
                out.put_varint(request.filters.len() as u64);
                request
                    .filters
                    .iter()
                    .for_each(|filter| out.put_str(filter));
            }
            Command::EndOverflowed(session) => start(kind::END_OVERFLOWED, session, out),
            Command::Connect(ref hello) => put_hello(out, hello),
            Command::Call {
                call,
                identity,
                op,
                payload,
            } => {
                put_with_bytes(out, kind::CALL, payload);
                out.put_varint(call.0);
                put_identity(out, identity);
                out.put_str(op);
            }
            Command::FinishScript(finish) => {
                out.put_u8(kind::FINISH_SCRIPT);
                finish.encode(out);
            }
            Command::Expire => out.put_u8(kind::EXPIRE),
            Command::Extend(extension) => {
                out.put_u8(kind::EXTEND);
                extension.encode(out);
            }
            Command::TrimHistory(trim) => {
                out.put_u8(kind::TRIM_HISTORY);
                out.put_varint(trim.start_offset);
                out.put_varint(trim.time);
            }
            Command::Assign(assignment) => {
                out.put_u8(kind::ASSIGN);
                assignment.encode(out);
            }
            Command::Lapse(lapse) => {
                out.put_u8(kind::LAPSE);
                lapse.encode(out);
            }
            Command::Seek(step) => {
                out.put_u8(kind::SEEK);
                step.encode(out);
            }
            Command::Shortage { node, ref shortage } => {
                out.put_u8(kind::SHORTAGE);
                shortage.encode(node, out);
            }
        }
    }

    /// Queues a notice for the stream. False if it does not fit an entry.
    pub(in crate::broker) fn notify(&mut self, notice: Notice<'_>) -> bool {
        self.send_for_ordering(|core, out| match notice {
            Notice::Join { settings } => put_with_bytes(out, kind::JOIN, settings),
            Notice::Rejoin => out.put_u8(kind::REJOIN),
            Notice::Configure { settings } => put_with_bytes(out, kind::CONFIGURE, settings),
            Notice::Leave => out.put_u8(kind::LEAVE),
            Notice::Ask(node) => {
                out.put_u8(kind::ASK);
                out.put_varint(node);
            }
            Notice::Report { session, report } => {
                core.put_session(kind::REPORT, session, out);
                report.encode(out);
            }
            Notice::Reported(ticket) => {
                out.put_u8(kind::REPORTED);
                out.put_varint(ticket.0);
            }

            Notice::Forward(reply) => {
                out.put_u8(kind::FORWARD);
                reply.encode(out);
            }
        })
    }

    #[inline]
    fn put_session(&self, kind: u8, key: SessionKey, out: &mut Vec<u8>) {
        let session = &self.sessions[key];
        out.put_u8(kind);
        out.put_varint(session.number);
        out.put_varint(session.link.map_or(0, |link| link.epoch));
    }

    /// Applies the next command of an entry from the node with this id and name.
    pub(super) fn apply_encoded(
        &mut self,
        node: u64,
        name: &str,
        input: &mut Decoder<'_>,
    ) -> Result<(), Malformed> {
        match input.u8()? {
            kind::JOIN => {
                self.apply_settings(name, input.bytes()?)?;
                // At the first: those of the lone broker that the folder came from.
                self.await_absent_clients();
            }
            // That takes up the wills that are owed a script.
            kind::REJOIN => self.policy_changed(),
            kind::CONFIGURE => self.apply_settings(name, input.bytes()?)?,
            kind::LEAVE => self.bury(name),
            kind::ASK => self.apply_question(input.varint()?),
            kind::CONNECT => {
                let mut hello = decode_hello(input)?;
                hello.link.node = node;
                if self.is_own_command() {
                    hello.connection = self.replica().opening.remove(&hello.link.epoch);
                }
                self.apply(Command::Connect(hello));
            }
            kind::CALL => {
                let (payload, call) = (input.bytes()?, CallId(input.varint()?));
                let (identity, op) = (&decode_identity(input)?, input.str()?);
                self.apply(Command::Call {
                    call,
                    identity,
                    op,
                    payload,
                });
            }
            kind::FORWARD => self.deliver_forwarded(Forwarded::decode(input)?),
            kind::REPORTED => {
                let ticket = Ticket(input.varint()?);
                if self.is_own_command() {
                    self.release_output(ticket);
                }
            }
            kind::ASSIGN => self.apply(Command::Assign(&Assignment::decode(input)?)),
            kind::FINISH_SCRIPT => {
                let finish = crate::broker::requests::Finish::decode(input, node)?;
                self.apply(Command::FinishScript(&finish));
            }
            kind::EXPIRE => self.apply(Command::Expire),
            kind::EXTEND => self.apply(Command::Extend(&Extension::decode(input)?)),
            kind @ (kind::TRIM_HISTORY | kind::TRIM_TO_OFFSET) => {
                let floor = input.varint()?;
                let time = if kind == kind::TRIM_HISTORY {
                    input.varint()?
                } else {
                    UNKNOWN_TIME
                };
                self.apply(Command::TrimHistory(Trim {
                    start_offset: floor,
                    time,
                }));
            }
            kind::LAPSE => self.apply(Command::Lapse(&Lapse::decode(input)?)),
            kind::SEEK => self.apply(Command::Seek(&SeekStep::decode(input)?)),
            kind::SHORTAGE => {
                let (node, shortage) = Shortage::decode(input)?;
                self.apply(Command::Shortage { node, shortage });
            }
            kind => return self.apply_for_session(kind, node, input),
        }
        Ok(())
    }

    #[inline]
    fn apply_for_session(
        &mut self,
        kind: u8,
        node: u64,
        input: &mut Decoder<'_>,
    ) -> Result<(), Malformed> {
        let (number, epoch) = (input.varint()?, input.varint()?);
        let named = self.session_numbers.get(&number).copied();
        let is_current = |link: Link| (link.node, link.epoch) == (node, epoch);
        let current = named.filter(|&key| self.sessions[key].link.is_some_and(is_current));
        let (message, subscribe, unsubscribe);
        let command = match kind {
            kind::DEPART => {
                let departure = *DEPARTURES.get(usize::from(input.u8()?)).ok_or(Malformed)?;
                current.map(|session| Command::Depart { session, departure })
            }
            kind::SET_EXPIRY => {
                let seconds = decode_number(input)?;
                current.map(|session| Command::SetExpiry { session, seconds })
            }
            kind::PUBLISH => {
                let (packet_id, refusal);
                (message, packet_id, refusal) = decode_publish(input, number)?;
                let message = &message;
                if let Some(session) = current.filter(|_| refusal.is_none()) {
                    self.request_ordered(session, message.topic);
                }
                current.map(|session| Command::Publish {
                    session,
                    message,
                    packet_id,
                    refusal,
                })
            }
            kind::RELEASE => {
                let packet_id = decode_number(input)?;
                current.map(|session| Command::Release { session, packet_id })
            }
            kind::SUBSCRIBE => {
                subscribe = decode_subscribe(input)?;
                current.map(|session| Command::Subscribe {
                    session,
                    request: &subscribe,
                })
            }
            kind::UNSUBSCRIBE => {
                unsubscribe = Unsubscribe {
                    packet_id: decode_number(input)?,
                    filters: (0..input.varint()?)
                        .map(|_| input.str())
                        .collect::<Result<_, _>>()?,
                };
                current.map(|session| Command::Unsubscribe {
                    session,
                    request: &unsubscribe,
                })
            }
            kind::REPORT => {
                let report = Report::decode(input)?;
                return current.map_or(Ok(()), |session| self.apply_report(session, &report));
            }
            kind::END_OVERFLOWED => named.map(Command::EndOverflowed),
            _ => return Err(Malformed),
        };
        if let Some(command) = command {
            self.apply(command);
        }
        Ok(())
    }
}

fn put_with_bytes(out: &mut Vec<u8>, kind: u8, bytes: &[u8]) {
    out.put_u8(kind);
    out.put_bytes(bytes);
}

fn put_hello(out: &mut Vec<u8>, hello: &Hello) {
    out.put_u8(kind::CONNECT);
    hello.link.encode(out);
    out.put_str(&hello.client_id);
    put_identity(out, &hello.identity);
    let inheritance = hello
        .inheritance
        .map_or(0, |it| 1 | u8::from(it.keeps_session) << 1);
    out.put_u8(
        inheritance << 2 | u8::from(hello.is_id_assigned) << 1 | u8::from(hello.clean_start),
    );
    hello
        .inheritance
        .iter()
        .for_each(|it| out.put_varint(it.session));
    out.put_varint(hello.session_expiry.into());
    put_optional(out, hello.silent_node);
    out.put_bytes(&hello.will.as_ref().map(Will::encode).unwrap_or_default());
}

fn decode_hello(input: &mut Decoder<'_>) -> Result<Hello, Malformed> {
    let (link, client_id) = (Link::decode(input)?, input.str()?.into());
    let identity: Identity = decode_identity(input)?;
    let flags = input.u8()?;
    Ok(Hello {
        connection: None,
        link,
        client_id,
        identity,
        is_id_assigned: flags & 2 != 0,
        clean_start: flags & 1 != 0,
        inheritance: match flags & 4 {
            0 => None,
            _ => Some(Inheritance {
                session: input.varint()?,
                keeps_session: flags & 8 != 0,
            }),
        },
        session_expiry: decode_number(input)?,
        silent_node: decode_optional(input)?,
        will: (Some(input.bytes()?).filter(|will| !will.is_empty()))
            .map(Will::decode)
            .transpose()?,
    })
}

#[inline]
fn put_publish(
    out: &mut Vec<u8>,
    message: &Message<'_>,
    packet_id: u16,
    refusal: Option<Refusal<&str>>,
) {
    out.put_u8(u8::from(refusal.is_some()) << 3 | u8::from(message.retain) << 2 | message.qos);
    out.put_varint(packet_id.into());
    put_optional(out, message.expires_at);
    out.put_str(message.topic);
    out.put_bytes(message.properties);
    out.put_bytes(message.payload);
    if let Some(refusal) = refusal {
        out.put_u8(refusal.reason.0);
        out.put_str(refusal.why);
    }
}

#[inline]
fn decode_publish<'a>(
    input: &mut Decoder<'a>,
    origin: u64,
) -> Result<(Message<'a>, u16, Option<Refusal<&'a str>>), Malformed> {
    let (flags, packet_id) = (input.u8()?, decode_number(input)?);
    let message = Message {
        qos: flags & 3,
        retain: flags & 4 != 0,
        origin,
        expires_at: decode_optional(input)?,
        topic: input.str()?,
        properties: input.bytes()?,
        payload: input.bytes()?,
        ..Message::default()
    };
    let refusal = match flags & 8 {
        0 => None,
        _ => Some(Refusal {
            reason: Reason(input.u8()?),
            why: input.str()?,
        }),
    };
    Ok((message, packet_id, refusal))
}

fn put_subscribe(out: &mut Vec<u8>, request: &Subscribe<'_>) {
    out.put_varint(request.packet_id.into());
    put_optional(out, request.identifier.map(u64::from));
    out.put_varint(request.filters.len() as u64);
    for (filter, options) in &request.filters {
        out.put_str(filter);
        out.put_u8(options.to_byte());
    }
    out.put_varint(request.user_properties.len() as u64);
    for (name, value) in &request.user_properties {
        out.put_str(name);
        out.put_str(value);
    }
}

fn decode_subscribe<'a>(input: &mut Decoder<'a>) -> Result<Subscribe<'a>, Malformed> {
    Ok(Subscribe {
        packet_id: decode_number(input)?,
        identifier: Some(decode_number(input)?).filter(|&id| id != 0),
        filters: (0..input.varint()?)
            .map(|_| {
                Ok((
                    input.str()?,
                    SubscribeOptions::from_byte(input.u8()?).ok_or(Malformed)?,
                ))
            })
            .collect::<Result<_, _>>()?,
        user_properties: (0..input.varint()?)
            .map(|_| Ok((input.str()?, input.str()?)))
            .collect::<Result<_, _>>()?,
    })
}
