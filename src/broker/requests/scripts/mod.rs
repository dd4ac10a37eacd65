//! The `script/*` requests. Those that need Lua become jobs, which run outside the core.

#[cfg(feature = "scripts")]
mod claims;
#[cfg(feature = "scripts")]
mod jobs;
#[cfg(feature = "scripts")]
mod outcome;
#[cfg(feature = "scripts")]
mod turns;
#[cfg(feature = "scripts")]
mod wills;

#[cfg(feature = "scripts")]
pub use {jobs::Jobs, outcome::Finish};

use super::Asker;
use crate::api::{Reply, ScriptOp};
use crate::broker::Core;

impl Core {
    pub(super) fn ask_scripts(&mut self, asker: Asker, op: ScriptOp) {
        let reply = match op {
            #[cfg(feature = "scripts")]
            ScriptOp::Lua(work) => return self.request_script(asker, work),
            ScriptOp::List => Reply::success(|reply| {
                let shas = self.store.script_shas().map(|sha| sha.to_string());
                reply.put("scripts", shas.collect::<Vec<_>>());
            }),
            ScriptOp::Delete(sha) => {
                let mut is_deleted = false;
                self.change_store(|store, _, journal| {
                    is_deleted = sha.is_some_and(|sha| store.delete_script(sha, journal));
                    Vec::new()
                });
                Reply::success(|reply| _ = reply.put("deleted", is_deleted))
                    .after_writing(is_deleted)
            }
        };
        self.store.count_effort(reply.size());
        self.reply(asker, reply, self.requests.store_ticket);
    }
}

#[cfg(not(feature = "scripts"))]
impl Core {
    pub fn is_fenced_off(&self, _op: &str, _payload: &[u8]) -> bool {
        false
    }

    pub(in crate::broker) fn waits_for_script(
        &mut self,
        _: crate::broker::ConnectionKey,
        _: &crate::mqtt::Publish<'_>,
    ) -> bool {
        false
    }
}
