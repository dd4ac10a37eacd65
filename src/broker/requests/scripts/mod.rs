//! The `script/*` requests. Those that need Lua become jobs, which run outside the core.

mod claims;
mod jobs;
mod outcome;
mod turns;
mod wills;

pub use {jobs::Jobs, outcome::Finish};

use super::Asker;
use crate::api::{Reply, ScriptOp};
use crate::broker::Core;

impl Core {
    pub(super) fn ask_scripts(&mut self, asker: Asker, op: ScriptOp) {
        let reply = match op {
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
