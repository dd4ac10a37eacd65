//! Wills that are scripts.
//!
//! A script cannot run inside the command that publishes the will, so the will is stored as owed
//! until a script's outcome settles it. That makes it take effect once, whatever crashes. In a
//! cluster every node runs it, and the first outcome is the one that counts.

use super::jobs::asks_for_lua;
use crate::api::{Action, ScriptOp};
use crate::auth::Rights;
use crate::broker::Core;
use crate::broker::connect::NOT_LET_IN;
use crate::broker::requests::asker::{Asker, Origin};
use crate::broker::rows::{decode_identity, put_identity};
use crate::log::Message;
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::store::Code;

impl Core {
    /// Takes the will if it needs Lua, and says whether it did.
    pub(in crate::broker) fn owe_will(
        &mut self,
        client_id: &str,
        rights: &Rights,
        will: &Message<'_>,
    ) -> bool {
        if !asks_for_lua(will.topic) {
            return false;
        }
        let mut row = Vec::new();
        put_identity(&mut row, rights.identity());
        row.put_str(client_id);
        row.put_str(will.topic);
        row.put_u8(will.qos);
        row.put_bytes(will.properties);
        row.put_bytes(will.payload);
        let number = self.next_number();
        if self.store.owe_will(number, &row, &mut self.journal) {
            self.queue_owed_wills();
        } else if self.may_log() {
            tracing::warn!(client = ?client_id, "dropped a will: too many scripts are owed already");
        }
        true
    }

    pub(in crate::broker) fn queue_owed_wills(&mut self) {
        while self.is_member()
            && !self.is_stopping
            && let Some((number, row)) = self.store.next_owed_will(self.requests.scripts.last_will)
        {
            self.requests.scripts.last_will = number;
            if self.queue_will(number, &row).is_err() {
                tracing::error!("a stored will cannot be read, and is not run");
                self.give_up_will(number);
            }
        }
    }

    fn queue_will(&mut self, number: u64, row: &[u8]) -> Result<(), Malformed> {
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
        let Some(rights) = self.policy.rights(&identity, Some(id)) else {
            self.log_refusal("a will", id, &identity, will.topic, NOT_LET_IN);
            self.give_up_will(number);
            return Ok(());
        };
        let (asker, action) = self.read_request(Origin::Will { id: id.into() }, rights, &will);
        let action = asker.check_op().and(action);
        let op = action.and_then(|action| match action {
            Action::Script(ScriptOp::Lua(op)) => Ok(op),
            _ => Err(Code::BadRequest.because("the will is no script")),
        });
        self.queue_job(asker, op, Some(number));
        Ok(())
    }

    /// Only a command may settle a will, so it gets a job that fails and that nobody hears of.
    fn give_up_will(&mut self, number: u64) {
        let nobody = Origin::Remote { id: None };
        let asker = Asker::new(nobody, Rights::unrestricted(), None, None);
        let error = Code::Forbidden.because("the will cannot run");
        self.queue_job(asker, Err(error), Some(number));
    }
}
