//! `history/erase`, from the request to the moment when nobody can be given what it names.
//!
//! Counting messages takes the disk, which a command cannot wait for, and retained messages may be too
//! many for one. So a request is stored as a job, and a node proposes its steps. They hand the
//! messages to the log, which hides them at once and then wipes them, and remove the retained ones.

mod job;

pub use job::{Edge, ErasureJob, ErasureStep};

use super::{Context, Event, State, View, rows};
use crate::api::EraseOp;
use crate::auth::Rights;
use crate::log::codec::Malformed;
use crate::mqtt::Reason;
use crate::mqtt::position::Position;
use crate::store::{Code, Result};

/// This many requests may wait their turn.
const MAX_JOBS: usize = 1024;

impl View<'_> {
    /// Checks a request, and fixes what it names as of now.
    pub fn erasure_job(&self, op: &EraseOp, rights: &Rights) -> Result<ErasureJob> {
        self.check_levels(&op.filter, Reason::TOPIC_FILTER_INVALID)?;
        let head = self.head();
        if matches!(op.from, Position::Offset(offset) if offset > head) {
            return Err(Code::BadRequest.because(format!("from is beyond the next offset, {head}")));
        } else if op.as_of.is_some_and(|it| it.head > head) {
            return Err(Code::BadRequest.because("asOf is not from this broker's history"));
        }
        Ok(ErasureJob::new(self, op, rights.user().unwrap_or_default()))
    }
}

impl State {
    /// The job whose turn it is, with its number.
    #[inline]
    pub fn next_erasure(&self) -> Option<(u64, &ErasureJob)> {
        (self.erasures.first_key_value()).map(|(&number, job)| (number, job))
    }

    /// Returns the number of the request's job. No lack of room refuses it.
    pub(super) fn begin_erasure(
        &mut self,
        cx: &mut Context<'_>,
        op: &EraseOp,
        rights: &Rights,
    ) -> Result<u64> {
        let job = cx.view(self).erasure_job(op, rights)?;
        if self.rules.is_format_1 {
            return Err(Code::Unavailable.because("the cluster is still being upgraded"));
        } else if self.erasures.len() >= MAX_JOBS {
            return Err(Code::Limit.because(format!("{MAX_JOBS} erasures are under way already")));
        }
        let number = self.next_number(cx);
        (cx.journal).put(rows::ERASURES, &rows::key(number, &[]), &job.encode());
        self.erasures.insert(number, job);
        Ok(number)
    }

    pub(super) fn restore_erasure(
        &mut self,
        number: u64,
        row: Option<&[u8]>,
    ) -> std::result::Result<(), Malformed> {
        match row {
            Some(row) => self.erasures.insert(number, ErasureJob::decode(row)?),
            None => self.erasures.remove(&number),
        };
        Ok(())
    }

    /// Two nodes may propose the same step, and only the first counts.
    pub(super) fn take_erasure_step(&mut self, cx: &mut Context<'_>, step: &ErasureStep) {
        let is_next = |job: &&ErasureJob| job.steps == step.steps;
        let job = self.erasures.get(&step.job).filter(is_next).cloned();
        let is_stale = job.is_none();
        cx.emit(self, Event::ErasureStepped { is_stale });
        let Some(mut job) = job else { return };
        let (erasure, retained) = job.advance(self, step);
        for message in &retained {
            self.remove_retained(cx, message.get().topic);
        }
        // The last one is also what has the rows of all the retained messages wiped.
        if job.is_done() || !erasure.offsets.is_empty() {
            cx.journal.erase(erasure);
            cx.emit(self, Event::Erased);
        }
        let key = rows::key(step.job, &[]);
        if job.is_done() {
            self.erasures.remove(&step.job);
            cx.journal.delete(rows::ERASURES, &key);
            cx.emit(self, Event::ErasureEnded(step.job, &job));
        } else {
            cx.journal.put(rows::ERASURES, &key, &job.encode());
            self.erasures.insert(step.job, job);
        }
    }
}
