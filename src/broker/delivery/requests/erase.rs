//! The caller's side of `history/erase`.

use super::Requester;
use crate::api::{EraseOp, Reply};
use crate::broker::delivery::Delivery;
use crate::broker::delivery::erasure::Survey;
use crate::broker::delivery::reads::Question;
use crate::broker::state::{Caller, Reveals, View};
use crate::store::Code;

impl Delivery {
    pub(super) fn dry_run(&mut self, view: &View<'_>, requester: Requester, op: &EraseOp) {
        let job = view.erasure_job(op, &requester.caller.rights);
        let question = job.map(|job| Question::Erasure(Survey::new(view, 0, job)));
        self.ask_disk_for(view, requester, question);
    }

    /// The job goes on whether or not its caller can wait for it.
    pub(in crate::broker::delivery) fn erasure_begun(
        &mut self,
        view: &View<'_>,
        caller: Caller,
        job: u64,
    ) {
        self.erasing.due = 0;
        let Some(requester) = self.requester(view, caller) else {
            return;
        };
        if !requester.caller.is_listening() {
            return self.reply(view, requester, Reply::done(), Reveals::Nothing);
        }
        match self.requests.pending.check_room_for_read(&requester) {
            Ok(()) => {
                let request = self.requests.pending.add_read(requester);
                self.erasing.requests.insert(job, request);
            }
            Err(error) => {
                let why = format!("the erasure goes on without a reply: {}", error.message);
                self.reply(
                    view,
                    requester,
                    Code::Limit.because(why).into(),
                    Reveals::Everything,
                );
            }
        }
    }

    pub(in crate::broker::delivery) fn answer_erase(
        &mut self,
        view: &View<'_>,
        request: u64,
        reply: Reply,
    ) {
        if let Some(requester) = self.requests.pending.take_read(request) {
            self.reply(view, requester, reply, Reveals::Everything);
        }
    }
}
