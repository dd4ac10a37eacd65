//! Writing what an entry holds. `decode.rs` reads the same fields under the same tags.

use super::*;
use crate::broker::notice::Successor;
use crate::broker::order::fields::FieldWriter;
use crate::broker::state::rows::{put_identity, put_ranges};
use crate::broker::state::{
    Assignee, ClientAction, ConnectRequest, CursorMove, Publication, ScriptEnd, ScriptOutcome,
    SeekStepKind, Will,
};
use crate::log::codec::Encode;
use crate::mqtt::bridge::Sequence;

/// It writes nothing for a command whose session has ended.
pub fn put_command(out: &mut Vec<u8>, state: &State, command: &Command<'_>) {
    let number_of = |key| state.sessions().get(key).map(|it| it.number);
    match command {
        Command::Client {
            session,
            epoch,
            command,
        } => {
            if let Some(number) = number_of(*session) {
                put_for_client(out, number, *epoch, command);
            }
        }
        Command::EndOverflowed(session) => {
            if let Some(number) = number_of(*session) {
                FieldWriter::new(out, END_OVERFLOWED)
                    .number(1, number)
                    .end();
            }
        }
        Command::Connect(request) => put_connect(out, request),
        Command::Call {
            call,
            identity,
            op,
            payload,
        } => {
            FieldWriter::new(out, CALL)
                .bytes(1, payload)
                .number(2, call.0)
                .nested(3, |out| put_identity(out, identity))
                .bytes(4, op)
                .end();
        }
        Command::Barrier(call) => FieldWriter::new(out, BARRIER).number(1, call.0).end(),
        Command::EndScript(end) => put_script_end(out, end),
        Command::Expire => FieldWriter::new(out, EXPIRE).end(),
        Command::Postpone(it) => {
            let user = it.user.as_deref().unwrap_or_default();
            FieldWriter::new(out, POSTPONE)
                .bytes(1, &*it.client_id)
                .bytes(2, user)
                .number(3, it.until)
                .number(4, it.limit)
                .end();
        }
        Command::Purge(it) => {
            let version = it.version.map_or(0, |it| it + 1);
            FieldWriter::new(out, PURGE)
                .number(1, it.holder)
                .number(2, it.below)
                .number(3, version)
                .number(4, it.erased)
                .end();
        }
        // The time is one more than it is, so that the 0 of version 1 stands for an unknown time.
        Command::TrimHistory(trim) => FieldWriter::new(out, TRIM_HISTORY)
            .number(1, trim.start_offset)
            .number(2, trim.time.wrapping_add(1))
            .end(),
        Command::TrimBudgets(trims) => FieldWriter::new(out, TRIM_BUDGETS)
            .number(1, trims.start_offset)
            .nested(2, |out| {
                out.put_list(&trims.by_budget, |out, (id, trim)| {
                    out.put_varints([*id, trim.start_offset, trim.time])
                })
            })
            .end(),
        Command::Assign(it) => {
            let put_pick = |out: &mut Vec<u8>, &(offset, assignee): &(u64, Assignee)| {
                out.put_varints([
                    offset,
                    match assignee {
                        Assignee::Nobody => 0,
                        Assignee::Member(number) => number,
                        Assignee::Parked => u64::MAX,
                    },
                ]);
            };
            FieldWriter::new(out, ASSIGN)
                .number(1, it.group)
                .nested(2, |out| out.put_list(&it.picks, put_pick))
                .number(
                    3,
                    u8::from(it.after_gap) << 1 | u8::from(it.cursor.is_some()),
                )
                .nested(4, |out| it.cursor.iter().for_each(|it| put_move(out, it)))
                .number(5, it.version)
                .nested(6, |out| {
                    it.dead_letters.iter().for_each(|it| it.encode(out))
                })
                .end();
        }
        Command::Seek(step) => {
            let mut fields = FieldWriter::new(out, SEEK);
            fields.number(1, step.consumer).number(2, step.version);
            match &step.kind {
                SeekStepKind::Start(start) => {
                    fields.number(3, start.after_gap).number(4, start.offset)
                }
                SeekStepKind::Sweep { swept, released } => fields
                    .number(3, 2_u8)
                    .number(4, *swept)
                    .nested(5, |out| put_ranges(out, released)),
            }
            .end();
        }
        Command::Erase(step) => FieldWriter::new(out, ERASE)
            .number(1, step.job)
            .number(2, step.steps)
            .number(3, step.edges[0])
            .number(4, step.edges[1])
            .number(5, step.next)
            .number(6, step.messages)
            .nested(7, |out| step.put_spared(out))
            .end(),
        Command::Bridge(it) => FieldWriter::new(out, BRIDGE)
            .number(1, it.bridge)
            .number(2, it.serial)
            .nested(3, |out| it.step.encode(out))
            .end(),
        Command::Shortage(it) => {
            let holders =
                |out: &mut Vec<u8>| out.put_list(it.holders.iter().copied(), Vec::put_varint);
            FieldWriter::new(out, SHORTAGE)
                .number(1, it.trim.start_offset)
                .number(2, it.trim.time)
                .nested(3, holders)
                .end();
        }
    }
}

/// A session is named by its number and its link's epoch.
fn put_for_client(out: &mut Vec<u8>, number: u64, epoch: u64, command: &ClientAction<'_>) {
    let mut fields = FieldWriter::new(
        out,
        match command {
            ClientAction::Publish(_) | ClientAction::Relay(..) => PUBLISH,
            ClientAction::OpenLink(_) => OPEN_LINK,
            ClientAction::Release(_) => RELEASE,
            ClientAction::Subscribe(_) => SUBSCRIBE,
            ClientAction::Unsubscribe(_) => UNSUBSCRIBE,
            ClientAction::Report(_) => REPORT,
            ClientAction::SetExpiry(_) => SET_EXPIRY,
            ClientAction::Disconnect(_) => DISCONNECT,
        },
    );
    fields.number(1, number).number(2, epoch);
    match command {
        ClientAction::Publish(publication) => put_publication(&mut fields, publication),
        ClientAction::Relay(publication, sequence) => {
            let fields = put_publication(&mut fields, publication);
            match *sequence {
                Sequence::Probe | Sequence::TooLarge(_) => fields.number(20, 1_u8),
                Sequence::At { bookmark, after } => fields
                    .number(20, 2 + u8::from(after.is_some()))
                    .number(21, bookmark.position.epoch)
                    .number(22, bookmark.position.index)
                    .number(23, after.unwrap_or(0))
                    .number(24, bookmark.fingerprint.0),
            }
        }
        ClientAction::OpenLink(request) => fields
            .number(3, request.packet_id)
            .number(4, request.source)
            .number(5, request.user)
            .number(6, request.broker.0)
            .nested(7, |out| {
                out.put_list(&request.filters, |out, it| out.put_str(it))
            }),
        ClientAction::Release(packet_id) => fields.number(3, *packet_id),
        ClientAction::Subscribe(request) => fields
            .number(3, request.packet_id)
            .number(4, request.identifier.unwrap_or(0))
            .nested(5, |out| {
                out.put_list(&request.filters, |out, (filter, flags)| {
                    out.put_str(filter);
                    out.put_u8(flags.to_byte());
                });
            })
            .nested(6, |out| {
                out.put_list(&request.user_properties, |out, (name, value)| {
                    out.put_str(name);
                    out.put_str(value);
                });
            }),
        ClientAction::Unsubscribe(request) => {
            fields.number(3, request.packet_id).nested(4, |out| {
                out.put_list(request.filters.iter().copied(), Vec::put_str)
            })
        }
        ClientAction::Report(report) => fields
            .nested(3, |out| report.outbox.iter().for_each(|it| it.encode(out)))
            .nested(4, |out| out.put_list(&report.cursors, put_move))
            .nested(5, |out| {
                out.put_list(&report.acknowledged, |out, &(group, offset)| {
                    out.put_varints([group, offset])
                })
            })
            .nested(6, |out| {
                report.setbacks.iter().for_each(|it| it.encode(out))
            }),
        ClientAction::SetExpiry(seconds) => fields.number(3, *seconds),
        ClientAction::Disconnect(cause) => {
            let index = DISCONNECT_CAUSES.iter().position(|it| it == cause);
            fields.number(3, index.expect("all are listed") as u64)
        }
    }
    .end();
}

#[inline]
fn put_publication<'f, 'o>(
    fields: &'f mut FieldWriter<'o>,
    publication: &Publication<'_>,
) -> &'f mut FieldWriter<'o> {
    let Publication {
        message,
        packet_id,
        refusal,
    } = publication;
    fields
        .number(
            3,
            u8::from(refusal.is_some()) << 3 | u8::from(message.retain) << 2 | message.qos,
        )
        .number(4, *packet_id)
        .number(5, message.expires_at.unwrap_or(0))
        .bytes(6, message.topic)
        .bytes(7, message.properties)
        .bytes(8, message.payload)
        .number(9, refusal.map_or(0, |it| it.reason.0))
        .bytes(10, refusal.map_or("", |it| it.why))
}

fn put_move(
    out: &mut Vec<u8>,
    CursorMove {
        consumer,
        version,
        to,
    }: &CursorMove,
) {
    let trims = Some(to.trims).filter(|&it| it > 0);
    let flags =
        u64::from(trims.is_some()) << 2 | u64::from(to.is_live) << 1 | u64::from(to.after_gap);
    out.put_varints(
        [*consumer, *version, to.next, flags]
            .into_iter()
            .chain(trims),
    );
}

fn put_connect(out: &mut Vec<u8>, request: &ConnectRequest) {
    let keeps_session = request.inheritance.is_some_and(|it| it.keeps_session);
    FieldWriter::new(out, CONNECT)
        .nested(1, |out| request.link.encode(out))
        .bytes(2, &*request.client_id)
        .nested(3, |out| put_identity(out, &request.identity))
        .number(
            4,
            u8::from(keeps_session) << 2
                | u8::from(request.is_id_assigned) << 1
                | u8::from(request.clean_start),
        )
        .number(5, request.session_expiry)
        .number(6, request.silent_node.unwrap_or(0))
        .bytes(
            7,
            request.will.as_ref().map(Will::encode).unwrap_or_default(),
        )
        .number(8, request.inheritance.map_or(0, |it| it.session))
        .end();
}

fn put_script_end(out: &mut Vec<u8>, end: &ScriptEnd) {
    let mut fields = FieldWriter::new(out, END_SCRIPT);
    fields
        .number(1, end.serial)
        .nested(2, |out| put_identity(out, &end.identity));
    fields
        .bytes(3, end.client_id.as_deref().unwrap_or_default())
        .number(4, end.will.unwrap_or(0));
    // The flags of a receipt are never 0, since its QoS is not.
    if let Some(it) = &end.receipt {
        fields
            .number(
                5,
                u8::from(it.link.is_some()) << 3 | u8::from(it.has_reply_topic) << 2 | it.qos as u8,
            )
            .number(6, it.packet_id)
            .nested(7, |out| it.link.iter().for_each(|link| link.encode(out)));
    }
    match &end.outcome {
        ScriptOutcome::Compiled(script) => fields.bytes(9, script.source()),
        ScriptOutcome::Ran(plan) => fields.number(8, 1_u8).nested(9, |out| plan.encode(out)),
        ScriptOutcome::Failed(error) => {
            let code = SCRIPT_CODES.iter().position(|&code| code == error.code);
            fields
                .number(8, 2 + code.unwrap_or_default() as u64)
                .bytes(9, &*error.message)
        }
    };
    if let Some(error) = &end.error_reply {
        fields.number(10, true).bytes(11, &error.message);
    }
    fields.end();
}

pub fn put_notice(out: &mut Vec<u8>, notice: &Notice) {
    match notice {
        Notice::Reported(ticket) => FieldWriter::new(out, REPORTED).number(1, ticket.0).end(),
        Notice::Probe {
            holder,
            client_id,
            successor: Successor { node, epoch },
        } => {
            FieldWriter::new(out, PROBE)
                .number(1, *holder)
                .bytes(2, client_id)
                .number(3, *node)
                .number(4, *epoch)
                .end();
        }
        Notice::Probed(it) => FieldWriter::new(out, PROBED)
            .number(1, it.node)
            .number(2, it.epoch)
            .end(),
        Notice::Forward(it) => FieldWriter::new(out, FORWARD)
            .bytes(1, &it.payload)
            .bytes(2, &it.topic)
            .bytes(3, &it.properties)
            .nested(4, |out| {
                out.put_list(&it.recipients, |out, (number, options)| {
                    out.put_varint(*number);
                    options.encode(out);
                });
            })
            .end(),
    }
}

pub fn put_control(out: &mut Vec<u8>, control: &Control<'_>) {
    match *control {
        Control::Join(offer, ref build) => {
            put_build(FieldWriter::new(out, JOIN).bytes(1, offer), build)
        }
        Control::Rejoin(ref build) => put_build(&mut FieldWriter::new(out, REJOIN), build),
        Control::Piece { bytes, is_last } => FieldWriter::new(out, PIECE)
            .bytes(1, bytes)
            .number(2, is_last)
            .end(),
        Control::Configure(offer) => FieldWriter::new(out, CONFIGURE).bytes(1, offer).end(),
        Control::Leave => FieldWriter::new(out, LEAVE).end(),
        Control::Padding(bytes) => FieldWriter::new(out, PADDING).bytes(1, bytes).end(),
        Control::Ask(node) => FieldWriter::new(out, ASK).number(1, node).end(),
        Control::Digest { sequence, digest } => FieldWriter::new(out, DIGEST)
            .number(1, sequence)
            .number(2, digest)
            .end(),
    }
}

fn put_build(fields: &mut FieldWriter<'_>, build: &Build) {
    fields
        .bytes(2, &*build.version)
        .number(3, build.features.0)
        .end();
}
