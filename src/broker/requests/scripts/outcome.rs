//! The command that ends a script. It holds all that a node needs to apply it, so every node of a
//! cluster does the same, though only one has run the script.

use std::sync::Arc;

use super::claims::Claimant;
use crate::api::Reply;
use crate::auth::{Identity, Rights};
use crate::broker::Core;
use crate::broker::replica::Link;
use crate::broker::requests::asker::{Ack, Origin};
use crate::broker::requests::{Asker, no_longer_let_in};
use crate::broker::rows::{
    decode_identity, decode_number, decode_optional, put_identity, put_optional,
};
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::mqtt::QoS;
use crate::store::script::{Plan, Script};
use crate::store::{Code, Error, Result};

/// The codes that a job can fail with, in the order that numbers them in the stream.
const CODES: [Code; 6] = [
    Code::ScriptError,
    Code::BadRequest,
    Code::Forbidden,
    Code::NotFound,
    Code::TooLarge,
    Code::Limit,
];

pub struct Finish {
    pub(super) claimant: Claimant,
    pub(super) identity: Identity,
    pub(super) client_id: Option<Arc<str>>,
    pub(super) receipt: Option<Receipt>,
    /// The owed will that it settles.
    pub(super) will: Option<u64>,
    pub(super) outcome: Outcome,
}

/// The acknowledgement that a request at QoS 1 or 2 is still owed.
pub(super) struct Receipt {
    /// `None` if the connection has ended.
    pub link: Option<Link>,
    pub qos: QoS,
    pub packet_id: u16,
    pub has_reply_topic: bool,
}

pub(super) enum Outcome {
    Compiled(Script),
    Ran(Plan),
    Failed(Error),
}

impl Core {
    pub(in crate::broker) fn apply_finish(&mut self, finish: &Finish) {
        let ack = self.ack_for(finish);
        // A packet id that cannot be bound would let the client's next connection run it again.
        let is_orphan =
            ack.is_none() && (finish.receipt.as_ref()).is_some_and(|it| it.qos == QoS::ExactlyOnce);
        let is_void = is_orphan || finish.will.is_some_and(|will| !self.store.owes_will(will));
        let is_own = self.is_own_command();
        let jobs = &mut self.requests.scripts;
        let own = is_own
            .then(|| jobs.proposed.remove(&finish.claimant.job))
            .flatten();

        if let Outcome::Ran(plan) = &finish.outcome
            && !is_void
            && plan.is_stale(&self.store)
        {
            jobs.claims.stake(finish.claimant, plan.keys());
            return own
                .into_iter()
                .for_each(|(id, _)| jobs.turns.start_again(id));
        }
        self.release_claim(finish.claimant);
        let own = own.map(|(id, result)| (self.end_job(id), result));
        if is_void {
            return;
        }
        if let Some(will) = finish.will {
            self.store.settle_will(will, &mut self.journal);
        }
        let (mut asker, result) = own.unwrap_or_else(|| {
            let origin = Origin::Remote {
                id: finish.client_id.clone(),
            };
            (
                Asker::new(origin, Rights::unrestricted(), None, None),
                String::new(),
            )
        });
        asker.ack = ack;
        let reply = match self
            .policy
            .rights(&finish.identity, finish.client_id.as_deref())
        {
            Some(rights) => {
                asker.rights = rights;
                self.carry_out(&asker, &finish.outcome, &result)
            }
            None => Err(no_longer_let_in()),
        };
        if finish.receipt.as_ref().is_some_and(|it| it.has_reply_topic) {
            self.accept(&mut asker);
        }
        self.reply(
            asker,
            reply.unwrap_or_else(Reply::from),
            self.requests.store_ticket,
        );
    }

    /// `None` if the connection has ended, or has been taken over since.
    fn ack_for(&self, finish: &Finish) -> Option<Ack> {
        let receipt = finish.receipt.as_ref()?;
        let &session = self.clients.get(finish.client_id.as_ref()?)?;
        (self.sessions[session].link? == receipt.link?).then_some(Ack {
            session,
            qos: receipt.qos,
            packet_id: receipt.packet_id,
        })
    }

    fn carry_out(&mut self, asker: &Asker, outcome: &Outcome, result: &str) -> Result<Reply> {
        match outcome {
            Outcome::Compiled(script) => {
                asker.check_admin("script/load")?;
                if self.store.script(script.sha()).is_none() {
                    self.check_space()?;
                    self.store.load_script(script, &mut self.journal)?;
                    self.requests.store_ticket = self.journal.ticket();
                }
                let sha = script.sha().to_string();
                Ok(Reply::success(|reply| _ = reply.put("sha", sha)).after_writing(true))
            }
            Outcome::Ran(plan) => {
                let committed = self.transact(asker, |txn| txn.apply_plan(plan))?;
                let reply = Reply::success(|reply| _ = reply.raw("result", result.as_bytes()));
                Ok(reply.after_writing(committed.has_written))
            }
            Outcome::Failed(error) => Err(error.clone()),
        }
    }
}

impl Finish {
    pub fn encode(&self, out: &mut Vec<u8>) {
        out.put_varint(self.claimant.job);
        put_identity(out, &self.identity);
        out.put_str(self.client_id.as_deref().unwrap_or_default());
        put_optional(out, self.will);
        match &self.receipt {
            Some(receipt) => receipt.encode(out),
            None => out.put_u8(0),
        }
        match &self.outcome {
            Outcome::Compiled(script) => {
                out.put_u8(0);
                out.put_str(script.source());
            }
            Outcome::Ran(plan) => {
                out.put_u8(1);
                plan.encode(out);
            }
            Outcome::Failed(error) => {
                let code = CODES.iter().position(|&code| code == error.code);
                out.put_u8(2 + code.unwrap_or_default() as u8);
                out.put_str(&error.message);
            }
        }
    }

    pub fn decode(input: &mut Decoder<'_>, node: u64) -> std::result::Result<Self, Malformed> {
        let job = input.varint()?;
        Ok(Self {
            claimant: Claimant { node, job },
            identity: decode_identity(input)?,
            client_id: Some(input.str()?)
                .filter(|id| !id.is_empty())
                .map(Arc::from),
            will: decode_optional(input)?,
            receipt: Receipt::decode(input)?,
            outcome: match input.u8()? {
                0 => Outcome::Compiled(Script::new(input.str()?).map_err(|_| Malformed)?),
                1 => Outcome::Ran(Plan::decode(input)?),
                code => {
                    let code = CODES.get(usize::from(code - 2)).ok_or(Malformed)?;
                    Outcome::Failed(code.because(input.str()?))
                }
            },
        })
    }
}

impl Receipt {
    /// Its first byte is never 0, which stands for no receipt.
    fn encode(&self, out: &mut Vec<u8>) {
        let flags = u8::from(self.link.is_some()) << 3 | u8::from(self.has_reply_topic) << 2;
        out.put_u8(flags | self.qos as u8);
        out.put_varint(self.packet_id.into());
        if let Some(link) = self.link {
            link.encode(out);
        }
    }

    fn decode(input: &mut Decoder<'_>) -> std::result::Result<Option<Self>, Malformed> {
        let flags @ 1.. = input.u8()? else {
            return Ok(None);
        };
        Ok(Some(Self {
            qos: QoS::from_level(flags & 3).ok_or(Malformed)?,
            has_reply_topic: flags & 4 != 0,
            packet_id: decode_number(input)?,
            link: (flags & 8 != 0).then(|| Link::decode(input)).transpose()?,
        }))
    }
}
