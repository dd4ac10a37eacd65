//! The `script/*` requests, and the command that ends a script.
//!
//! A script cannot run inside a command. The caller's node runs it, and proposes a [`ScriptEnd`] that
//! holds all that any node needs to apply it. A will that is a script is stored as owed until such an
//! end comes, so it takes effect once, whatever crashes. Every node runs it, and the first end counts.

use std::sync::Arc;

use super::caller::check_admin;
use super::{Caller, Origin};
use crate::api::{Action, Deleted, LuaOp, REQUEST_PREFIX, Reply, ScriptList, ScriptOp, needs_lua};
use crate::auth::{Identity, Rights};
use crate::broker::state::publish::Unacknowledged;
use crate::broker::state::rows::{decode_identity, put_identity};
use crate::broker::state::{Context, Event, Link, Refusal, Reveals, State};
use crate::log::Message;
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::mqtt::{QoS, Reason};
use crate::store::script::{Plan, Script};
use crate::store::{self, Code, Error, Result};

/// Names a run of a script on every node.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct JobNumber {
    pub node: u64,
    pub serial: u64,
}

pub struct ScriptEnd {
    /// With the proposer, this is the `JobNumber`.
    pub serial: u64,
    pub identity: Identity,
    pub client_id: Option<Arc<str>>,
    pub receipt: Option<Receipt>,
    /// The number of the owed will that the script is.
    pub will: Option<u64>,
    pub outcome: ScriptOutcome,
    /// The error that the script returned as its result, which undoes none of its changes.
    pub error_reply: Option<Error>,
}

/// The acknowledgement that a request at QoS 1 or 2 is still owed.
pub struct Receipt {
    /// It is `None` if the connection has ended.
    pub link: Option<Link>,
    pub qos: QoS,
    pub packet_id: u16,
    pub has_reply_topic: bool,
}

pub enum ScriptOutcome {
    Compiled(Script),
    Ran(Plan),
    Failed(Error),
}

#[inline]
pub fn asks_for_lua(topic: &str) -> bool {
    topic.strip_prefix(REQUEST_PREFIX).is_some_and(needs_lua)
}

impl State {
    pub(super) fn handle_script_op(&mut self, cx: &mut Context<'_>, caller: Caller, op: ScriptOp) {
        let reply = match op {
            ScriptOp::Lua(op) => match self.require_scripts() {
                Ok(()) => return cx.emit(self, Event::ScriptRequested(caller, op)),
                Err(error) => error.into(),
            },
            ScriptOp::List => Reply::success(&ScriptList {
                scripts: self
                    .store()
                    .script_shas()
                    .map(|it| it.to_string())
                    .collect(),
            }),
            ScriptOp::Delete(sha) => {
                let mut is_deleted = false;
                self.change_store(cx, |store, _, journal| {
                    is_deleted = sha.is_some_and(|sha| store.delete_script(sha, journal));
                    Vec::new()
                });
                Reply::success(&Deleted {
                    deleted: is_deleted,
                })
                .after_writing(is_deleted)
            }
        };
        self.store.get_mut().count_effort(reply.size());
        self.reply(cx, caller, reply, Reveals::Store);
    }

    pub(in crate::broker::state) fn end_script(&mut self, cx: &mut Context<'_>, end: &ScriptEnd) {
        let publish = self.publish_of(end);
        // A packet id that cannot be bound would let the client's next connection run it again.
        let is_orphan = publish.is_none()
            && (end.receipt.as_ref()).is_some_and(|it| it.qos == QoS::ExactlyOnce);
        if is_orphan || end.will.is_some_and(|will| !self.store().owes_will(will)) {
            return cx.emit(self, Event::ScriptEnded(end, None));
        } else if matches!(&end.outcome, ScriptOutcome::Ran(plan) if plan.is_stale(&self.store())) {
            return cx.emit(self, Event::ScriptStale(end));
        }
        if let Some(will) = end.will {
            self.store.get_mut().settle_will(will, cx.journal);
        }
        let outcome = self.carry_out(cx, end);
        if let Some((publish, receipt)) = publish.zip(end.receipt.as_ref()) {
            match outcome.as_ref().err().or(end.error_reply.as_ref()) {
                None => self.acknowledge(cx, publish, Reason::SUCCESS, None),
                Some(error) => self.acknowledge_request(
                    cx,
                    publish,
                    receipt.has_reply_topic,
                    &error.clone().into(),
                ),
            }
        }
        cx.emit(self, Event::ScriptEnded(end, Some(outcome)));
    }

    /// The PUBLISH that asked for a script, unless its connection has ended or been taken over.
    fn publish_of(&self, end: &ScriptEnd) -> Option<Unacknowledged> {
        let Receipt {
            link,
            qos,
            packet_id,
            ..
        } = *end.receipt.as_ref()?;
        let &session = self.clients.get(end.client_id.as_ref()?)?;
        (self.sessions[session].link? == link?).then_some(Unacknowledged {
            session,
            qos,
            packet_id,
        })
    }

    /// Returns whether the script wrote anything.
    fn carry_out(&mut self, cx: &mut Context<'_>, end: &ScriptEnd) -> Result<bool> {
        let client_id = end.client_id.as_deref();
        let rights = &(self.rights_of(&end.identity, client_id)).ok_or(Refusal::NOT_LET_IN)?;
        match &end.outcome {
            ScriptOutcome::Compiled(script) => {
                check_admin(rights, "script/load")?;
                // A node without scripts may have joined since the request.
                self.require_scripts()?;
                if self.store().script(script.sha()).is_none() {
                    cx.fullness.check()?;
                    self.store.get_mut().load_script(script, cx.journal)?;
                    cx.emit(
                        self,
                        Event::StoreChanged {
                            effects: &[],
                            has_logged: true,
                        },
                    );
                }
                Ok(true)
            }
            ScriptOutcome::Ran(plan) => {
                let is_connected = client_id.is_some() && end.will.is_none();
                let caller = store::Principal {
                    rights,
                    client_id,
                    is_connected,
                };
                Ok(self
                    .transact(cx, caller, |txn| txn.apply_plan(plan))?
                    .has_written)
            }
            ScriptOutcome::Failed(error) => Err(error.clone()),
        }
    }

    pub(super) fn owe_will_script(
        &mut self,
        cx: &mut Context<'_>,
        client_id: &str,
        rights: &Rights,
        will: &Message<'_>,
    ) {
        let mut row = Vec::new();
        put_identity(&mut row, rights.identity());
        row.put_str(client_id);
        row.put_str(will.topic);
        row.put_u8(will.qos);
        row.put_bytes(will.properties);
        row.put_bytes(will.payload);
        let number = self.next_number(cx);
        if self.store.get_mut().owe_will(number, &row, cx.journal) {
            cx.emit(self, Event::WillScriptOwed);
        } else if cx.may_log() {
            tracing::warn!(client = ?client_id, "dropped a will: too many scripts are owed already");
        }
    }

    /// Reads the row of an owed will as a request. If it cannot run, the op is the error.
    pub fn read_will_script(
        &self,
        row: &[u8],
    ) -> std::result::Result<(Caller, Result<LuaOp>), Malformed> {
        let input = &mut Decoder::new(row);
        let (identity, id) = (decode_identity(input)?, input.str()?);
        let will = Message {
            topic: Some(input.str()?)
                .filter(|it| asks_for_lua(it))
                .ok_or(Malformed)?,
            qos: input.u8()?,
            properties: input.bytes()?,
            payload: input.bytes()?,
            ..Message::default()
        };
        let origin = Origin::Will(id.into());
        let Some(rights) = self.rights_of(&identity, Some(id)) else {
            let caller = Caller::new(origin, Rights::unrestricted(), None, None);
            return Ok((caller, Err(Refusal::NOT_LET_IN.into())));
        };
        let (caller, action) = self.read_request(origin, rights, &will);
        let op = caller
            .check_op()
            .and(action)
            .and_then(|action| match action {
                Action::Script(ScriptOp::Lua(op)) => Ok(op),
                _ => Err(Code::BadRequest.because("the will is no script")),
            });
        Ok((caller, op))
    }
}
