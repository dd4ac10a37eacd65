//! Reading what an entry holds, in either version.

use std::sync::Arc;

use super::*;
use crate::auth::Identity;
use crate::broker::notice::{ForwardedReply, Successor};
use crate::broker::state::rows::{decode_identity, decode_ranges};
use crate::broker::state::{
    Assignee, Assignment, BridgeCommand, BridgeStep, CallId, ClientAction, ConnectRequest,
    CursorMove, CursorPosition, DeadLetter, DeliveryOptions, ErasureStep, Features, Inheritance,
    Link, LinkRequest, OutboxProgress, Postponement, Publication, Purge, Receipt, Refusal, Report,
    ScriptEnd, ScriptOutcome, SeekStep, SeekStepKind, Setback, Shortage, Start, Will,
};
use crate::log::codec::Malformed;
use crate::log::{Message, Ticket, Trim, Trims};
use crate::mqtt::bridge::{Bookmark, BridgePosition, BrokerId, Fingerprint, Sequence};
use crate::mqtt::{QoS, Reason, Subscribe, SubscribeOptions, Unsubscribe};
use crate::store::script::{Plan, Script};

/// Holds what a decoded command borrows.
#[derive(Default)]
pub struct Parts<'a> {
    publication: Option<Publication<'a>>,
    subscribe: Option<Subscribe<'a>>,
    unsubscribe: Option<Unsubscribe<'a>>,
    identity: Option<Identity>,
}

#[inline]
pub fn decode<'p, 'a>(
    fields: &mut FieldReader<'a>,
    state: &State,
    parts: &'p mut Parts<'a>,
) -> Result<Item<'p>, Malformed> {
    let item = match fields.input.u8()? {
        kind @ (PUBLISH | RELEASE | SUBSCRIBE | UNSUBSCRIBE | REPORT | SET_EXPIRY | DISCONNECT
        | OPEN_LINK | END_OVERFLOWED) => {
            let (number, epoch) = (fields.number(1)?, fields.number(2)?);
            let command =
                (kind != END_OVERFLOWED).then(|| decode_for_client(kind, number, fields, parts));
            match (state.session_numbered(number), command.transpose()?) {
                (None, _) => Item::Stale,
                (Some(session), None) => Item::Command(Command::EndOverflowed(session)),
                (Some(session), Some(command)) => Item::Command(Command::Client {
                    session,
                    epoch,
                    command,
                }),
            }
        }
        CONNECT => Item::Command(Command::Connect(decode_connect(fields)?.into())),
        CALL => Item::Command(Command::Call {
            payload: fields.bytes(1)?,
            call: CallId(fields.number(2)?),
            identity: parts.identity.insert(fields.nested(3, decode_identity)?),
            op: fields.str(4)?,
        }),
        BARRIER => Item::Command(Command::Barrier(CallId(fields.number(1)?))),
        END_SCRIPT => Item::Command(Command::EndScript(decode_script_end(fields)?.into())),
        EXPIRE => Item::Command(Command::Expire),
        POSTPONE => Item::Command(Command::Postpone(Postponement {
            client_id: fields.str(1)?.into(),
            user: optional_text(fields.str(2)?),
            until: fields.number(3)?,
            limit: fields.number(4)?,
        })),
        PURGE => Item::Command(Command::Purge(Purge {
            holder: fields.number(1)?,
            below: fields.number(2)?,
            version: fields.number::<u64>(3)?.checked_sub(1),
            erased: fields.added(4)?,
        })),
        TRIM_HISTORY => Item::Command(Command::TrimHistory(Trim {
            start_offset: fields.number(1)?,
            time: fields.added(2)?.wrapping_sub(1),
        })),
        TRIM_BUDGETS => Item::Command(Command::TrimBudgets(Box::new(Trims {
            start_offset: fields.number(1)?,
            by_budget: fields.nested(2, |input| {
                input.list(|it| {
                    let (id, start_offset, time) = (it.varint()?, it.varint()?, it.varint()?);
                    Ok((id, Trim { start_offset, time }))
                })
            })?,
        }))),
        ASSIGN => Item::Command(Command::Assign(decode_assignment(fields)?.into())),
        SEEK => Item::Command(Command::Seek(SeekStep {
            consumer: fields.number(1)?,
            version: fields.number(2)?,
            kind: match (fields.byte(3)?, fields.number(4)?) {
                (gap @ (0 | 1), offset) => SeekStepKind::Start(Start {
                    offset,
                    after_gap: gap == 1,
                }),
                (_, swept) => SeekStepKind::Sweep {
                    swept,
                    released: fields.nested(5, decode_ranges)?,
                },
            },
        })),
        ERASE => Item::Command(Command::Erase(Box::new(ErasureStep {
            job: fields.number(1)?,
            steps: fields.number(2)?,
            edges: [fields.number(3)?, fields.number(4)?],
            next: fields.number(5)?,
            messages: fields.number(6)?,
            spared: fields.nested(7, ErasureStep::decode_spared)?,
        }))),
        BRIDGE => Item::Command(Command::Bridge(Box::new(BridgeCommand {
            bridge: fields.number(1)?,
            serial: fields.number(2)?,
            step: fields.nested(3, BridgeStep::decode)?,
        }))),
        SHORTAGE => Item::Command(Command::Shortage(Shortage {
            trim: Trim {
                start_offset: fields.number(1)?,
                time: fields.number(2)?,
            },
            holders: fields.nested(3, |input| input.list(Decoder::varint))?,
        })),

        REPORTED => Item::Notice(Notice::Reported(Ticket(fields.number(1)?))),
        PROBE => Item::Notice(Notice::Probe {
            holder: fields.number(1)?,
            client_id: fields.str(2)?.into(),
            successor: Successor {
                node: fields.number(3)?,
                epoch: fields.number(4)?,
            },
        }),
        PROBED => Item::Notice(Notice::Probed(Successor {
            node: fields.number(1)?,
            epoch: fields.number(2)?,
        })),
        FORWARD => Item::Notice(Notice::Forward(Box::new(ForwardedReply {
            payload: fields.bytes(1)?.to_vec().into(),
            topic: fields.str(2)?.into(),
            properties: fields.bytes(3)?.into(),
            recipients: fields.nested(4, |input| {
                input.list(|it| Ok((it.varint()?, DeliveryOptions::decode(it)?)))
            })?,
            fallback: None,
        }))),

        JOIN => Item::Control(Control::Join(fields.bytes(1)?, decode_build(fields)?)),
        REJOIN => Item::Control(Control::Rejoin(decode_build(fields)?)),
        CONFIGURE => Item::Control(Control::Configure(fields.bytes(1)?)),
        LEAVE => Item::Control(Control::Leave),
        PADDING => Item::Control(Control::Padding(fields.bytes(1)?)),
        PIECE => Item::Control(Control::Piece {
            bytes: fields.bytes(1)?,
            is_last: fields.byte(2)? != 0,
        }),
        ASK => Item::Control(Control::Ask(fields.number(1)?)),
        DIGEST => Item::Control(Control::Digest {
            sequence: fields.number(1)?,
            digest: fields.number(2)?,
        }),
        _ => return Ok(Item::Unknown),
    };
    fields.end()?;
    Ok(item)
}

fn decode_build(fields: &mut FieldReader<'_>) -> Result<Build, Malformed> {
    Ok(match fields.has_tags {
        true => Build {
            version: fields.str(2)?.into(),
            features: Features(fields.number(3)?),
        },
        false => Build::default(),
    })
}

fn optional_text(text: &str) -> Option<Arc<str>> {
    (!text.is_empty()).then(|| text.into())
}

fn optional(number: u64) -> Option<u64> {
    (number != 0).then_some(number)
}

#[inline]
fn decode_for_client<'p, 'a>(
    kind: u8,
    origin: u64,
    fields: &mut FieldReader<'a>,
    parts: &'p mut Parts<'a>,
) -> Result<ClientAction<'p>, Malformed> {
    Ok(match kind {
        PUBLISH => {
            let flags = fields.byte(3)?;
            let publication = parts.publication.insert(Publication {
                packet_id: fields.number(4)?,
                message: Message {
                    qos: flags & 3,
                    retain: flags & 4 != 0,
                    origin,
                    expires_at: optional(fields.number(5)?),
                    topic: fields.str(6)?,
                    properties: fields.bytes(7)?,
                    payload: fields.bytes(8)?,
                    ..Message::default()
                },
                refusal: match flags & 8 {
                    0 => None,
                    _ => Some(Refusal {
                        reason: Reason(fields.byte(9)?),
                        why: fields.str(10)?,
                    }),
                },
            });
            match fields.added(20)? {
                0 => ClientAction::Publish(publication),
                1 => ClientAction::Relay(publication, Sequence::Probe),
                form => {
                    let (epoch, index) = (fields.number(21)?, fields.number(22)?);
                    let after = Some(fields.number(23)?).filter(|_| form == 3);
                    let bookmark = Bookmark {
                        position: BridgePosition { epoch, index },
                        fingerprint: Fingerprint(fields.added(24)?),
                    };
                    ClientAction::Relay(publication, Sequence::At { bookmark, after })
                }
            }
        }
        OPEN_LINK => ClientAction::OpenLink(Box::new(LinkRequest {
            packet_id: fields.number(3)?,
            source: fields.number(4)?,
            user: fields.number(5)?,
            broker: BrokerId(fields.number(6)?),
            filters: fields.nested(7, |input| input.list(|it| it.str().map(String::from)))?,
        })),
        RELEASE => ClientAction::Release(fields.number(3)?),
        SUBSCRIBE => ClientAction::Subscribe(parts.subscribe.insert(Subscribe {
            packet_id: fields.number(3)?,
            identifier: Some(fields.number(4)?).filter(|&id| id != 0),
            filters: fields.nested(5, |input| {
                input.list(|it| {
                    Ok((
                        it.str()?,
                        SubscribeOptions::from_byte(it.u8()?).ok_or(Malformed)?,
                    ))
                })
            })?,
            user_properties:
                fields.nested(6, |input| input.list(|it| Ok((it.str()?, it.str()?))))?,
        })),
        UNSUBSCRIBE => ClientAction::Unsubscribe(parts.unsubscribe.insert(Unsubscribe {
            packet_id: fields.number(3)?,
            filters: fields.nested(4, |input| input.list(Decoder::str))?,
        })),
        REPORT => ClientAction::Report(Box::new(Report {
            outbox: match fields.bytes(3)? {
                [] => None,
                row => Some(OutboxProgress::decode(&mut Decoder::new(row))?),
            },
            cursors: fields.nested(4, |input| input.list(decode_move))?,
            acknowledged: fields
                .nested(5, |input| input.list(|it| Ok((it.varint()?, it.varint()?))))?,
            setbacks: fields.added_items(6, Setback::decode)?,
        })),
        SET_EXPIRY => ClientAction::SetExpiry(fields.number(3)?),
        _ => ClientAction::Disconnect(
            *DISCONNECT_CAUSES
                .get(fields.number::<usize>(3)?)
                .ok_or(Malformed)?,
        ),
    })
}

fn decode_move(input: &mut Decoder<'_>) -> Result<CursorMove, Malformed> {
    let (consumer, version, next, flags) = (
        input.varint()?,
        input.varint()?,
        input.varint()?,
        input.u8()?,
    );
    let to = CursorPosition {
        next,
        is_live: flags & 2 != 0,
        after_gap: flags & 1 != 0,
        trims: if flags & 4 != 0 { input.varint()? } else { 0 },
    };
    Ok(CursorMove {
        consumer,
        version,
        to,
    })
}

fn decode_assignment(fields: &mut FieldReader<'_>) -> Result<Assignment, Malformed> {
    let pick = |input: &mut Decoder<'_>| {
        Ok(match (input.varint()?, input.varint()?) {
            (offset, 0) => (offset, Assignee::Nobody),
            (offset, u64::MAX) => (offset, Assignee::Parked),
            (offset, number) => (offset, Assignee::Member(number)),
        })
    };
    let (group, picks) = (fields.number(1)?, fields.nested(2, |it| it.list(pick))?);
    let flags = fields.byte(3)?;
    let cursor = (flags & 1 != 0)
        .then(|| fields.nested(4, decode_move))
        .transpose()?;
    Ok(Assignment {
        group,
        picks,
        cursor,
        after_gap: flags & 2 != 0,
        version: fields.added(5)?,
        dead_letters: fields.added_items(6, DeadLetter::decode)?,
    })
}

fn decode_connect(fields: &mut FieldReader<'_>) -> Result<ConnectRequest, Malformed> {
    let (link, client_id) = (fields.nested(1, Link::decode)?, fields.str(2)?.into());
    let (identity, flags) = (fields.nested(3, decode_identity)?, fields.byte(4)?);
    Ok(ConnectRequest {
        link,
        client_id,
        identity,
        clean_start: flags & 1 != 0,
        is_id_assigned: flags & 2 != 0,
        session_expiry: fields.number(5)?,
        silent_node: optional(fields.number(6)?),
        will: match fields.bytes(7)? {
            [] => None,
            row => Some(Will::decode(row)?),
        },
        inheritance: optional(fields.added(8)?).map(|session| Inheritance {
            session,
            keeps_session: flags & 4 != 0,
        }),
    })
}

fn decode_script_end(fields: &mut FieldReader<'_>) -> Result<ScriptEnd, Malformed> {
    Ok(ScriptEnd {
        serial: fields.number(1)?,
        identity: fields.nested(2, decode_identity)?,
        client_id: optional_text(fields.str(3)?),
        will: optional(fields.number(4)?),
        receipt: match fields.byte(5)? {
            0 => None,
            flags => Some(Receipt {
                qos: QoS::from_level(flags & 3).ok_or(Malformed)?,
                has_reply_topic: flags & 4 != 0,
                packet_id: fields.number(6)?,
                link: (flags & 8 != 0)
                    .then(|| fields.nested(7, Link::decode))
                    .transpose()?,
            }),
        },
        outcome: match fields.number::<usize>(8)? {
            0 => ScriptOutcome::Compiled(Script::new(fields.str(9)?).map_err(|_| Malformed)?),
            1 => ScriptOutcome::Ran(fields.nested(9, Plan::decode)?),
            code => ScriptOutcome::Failed(
                SCRIPT_CODES
                    .get(code - 2)
                    .ok_or(Malformed)?
                    .because(fields.str(9)?),
            ),
        },
        error_reply: match fields.added(10)? {
            0 => None,
            _ => Some(Code::ScriptError.because(fields.str(11)?)),
        },
    })
}
