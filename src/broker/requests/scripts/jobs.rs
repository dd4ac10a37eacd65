//! Scripts that are waiting or running.
//!
//! Scripts that share a key take turns, so they never make one another run again. The driver takes
//! a [`Task`] from [`Core::next_script`], runs it without the lock, and hands what came of it to
//! [`Core::finish_script`]. Only that last step is a command.
//!
//! A connection has one job at a time: while it has, its input stops at the next PUBLISH or
//! DISCONNECT. That keeps its requests and their acknowledgements in order, with no queue.

use std::sync::Arc;

use smallvec::SmallVec;

use super::fence::Fence;
use super::turns::{JobId, Turns};
use crate::api::{LuaOp, Reply, unknown_script};
use crate::auth::Rights;
use crate::broker::Core;
use crate::broker::command::Command;
use crate::broker::requests::{Asker, no_longer_let_in};
use crate::mqtt::QoS;
use crate::store::script::{Call, Sandbox, Script, Snapshot, Success};
use crate::store::{Code, Result};

/// For all unfinished jobs together. Wills, and callers who hang up, could pile up any number.
const MAX_QUEUED_BYTES: usize = 256 << 20;
/// What a job, and each of its keys and arguments, takes beyond its text.
const JOB_OVERHEAD: usize = 512;
const WORD_OVERHEAD: usize = 64;

#[derive(Default)]
pub struct Jobs {
    pub(super) turns: Turns<Job>,
    pub(super) fence: Fence,
    bytes: usize,
    /// With the time at which each started. There is one for each of the driver's threads at most.
    running: SmallVec<[(JobId, u64); 4]>,
}

pub(super) struct Job {
    asker: Asker,
    op: LuaOp,
    bytes: usize,
    /// Whether other requests must wait to write to its keys.
    pub is_fenced: bool,
    /// Its user was removed while it waited.
    is_locked_out: bool,
}

/// Work for a thread that may be kept for as long as a script's budget.
pub struct Task {
    job: JobId,
    work: Result<Work>,
}

enum Work {
    Check(Script),
    Run(Script, Arc<Call>, Snapshot, Rights),
}

pub struct Finished {
    job: JobId,
    outcome: Result<Outcome>,
}

enum Outcome {
    Compiles(Script),
    Ran(Success),
}

impl Task {
    pub fn run(self, sandbox: &mut Sandbox) -> Finished {
        let outcome = self.work.and_then(|work| match work {
            Work::Check(script) => Sandbox::check(&script).map(|()| Outcome::Compiles(script)),
            Work::Run(script, call, snapshot, rights) => {
                (sandbox.run(&script, &call, snapshot, rights)).map(Outcome::Ran)
            }
        });
        let job = self.job;
        Finished { job, outcome }
    }
}

impl Core {
    pub(super) fn queue_script(&mut self, asker: Asker, op: LuaOp) {
        if self.is_replica() {
            return self.refuse(
                asker,
                Code::BadRequest.because("scripts do not run in a cluster"),
            );
        }
        let (keys, text) = match &op {
            LuaOp::Load(script) => (Vec::new(), script.source().len()),
            LuaOp::Run(call) => {
                let keys = call.keys.iter().map(|key| key.topic().len());
                let words = keys.chain(call.args.iter().map(String::len));
                (
                    call.keys.clone(),
                    words.map(|len| len + WORD_OVERHEAD).sum(),
                )
            }
        };
        let bytes = JOB_OVERHEAD + asker.size() + text;
        if self.requests.scripts.bytes + bytes > MAX_QUEUED_BYTES {
            let why = "the scripts that are waiting to run take 256 MiB already";
            return self.refuse(asker, Code::Limit.because(why));
        }
        if let Some(connection) = asker.connection() {
            self.connections[connection].has_script = true;
        }
        let job = Job {
            asker,
            op,
            bytes,
            is_fenced: false,
            is_locked_out: false,
        };
        self.requests.scripts.bytes += bytes;
        self.requests.scripts.turns.join(job, keys);
    }

    /// Whether any job is waiting or running.
    #[inline]
    pub fn has_scripts(&self) -> bool {
        !self.requests.scripts.turns.is_empty()
    }

    /// Whether a job could start, and every one that is running has done so for `patience_ms`.
    #[inline]
    pub fn is_script_kept_waiting(&self, patience_ms: u64) -> bool {
        let jobs = &self.requests.scripts;
        let is_slow = |&(_, since): &(JobId, u64)| self.now.clock - since >= patience_ms;
        jobs.turns.has_ready() && jobs.running.iter().all(is_slow)
    }

    pub fn next_script(&mut self) -> Option<Task> {
        let jobs = &mut self.requests.scripts;
        let id = jobs.turns.start()?;
        jobs.running.push((id, self.now.clock));
        let Job { asker, op, .. } = jobs.turns.job(id);
        let work = match op {
            LuaOp::Load(script) => Ok(Work::Check(script.clone())),
            LuaOp::Run(call) => match self.store.script(call.sha) {
                Some(script) => (self.store.snapshot(&call.keys, self.now))
                    .map(|keys| Work::Run(script, Arc::clone(call), keys, asker.rights.clone())),
                None => Err(unknown_script(&call.sha.to_string())),
            },
        };
        Some(Task { job: id, work })
    }

    pub fn finish_script(&mut self, finished: Finished) {
        if !self.is_stopping {
            let running = &mut self.requests.scripts.running;
            running.retain(|(id, _)| *id != finished.job);
            self.propose(Command::FinishScript(finished));
        }
    }

    pub(in crate::broker) fn apply_finished_script(&mut self, Finished { job, outcome }: Finished) {
        if matches!(&outcome, Ok(Outcome::Ran(success)) if success.plan.is_stale(&self.store)) {
            let jobs = &mut self.requests.scripts;
            if !std::mem::replace(&mut jobs.turns.job(job).is_fenced, true) {
                jobs.fence.raise();
            }
            return jobs.turns.start_again(job);
        }
        let outcome = match self.requests.scripts.turns.job(job).is_locked_out {
            true => Err(no_longer_let_in()),
            false => outcome,
        };
        if let Some(asker) = self.end_job(job) {
            let reply = outcome.and_then(|outcome| self.carry_out(&asker, outcome));
            let reply = reply.unwrap_or_else(Reply::from);
            self.reply(asker, reply, self.requests.store_ticket);
        }
    }

    /// `None` if the request is to have no effect after all.
    fn end_job(&mut self, id: JobId) -> Option<Asker> {
        let job = self.requests.scripts.turns.leave(id);
        self.requests.scripts.bytes -= job.bytes;
        if job.is_fenced {
            self.lower_fence();
        }
        let mut asker = job.asker;
        let Some(key) = asker.connection() else {
            return Some(asker);
        };
        match self.connections.get_mut(key) {
            Some(connection) if connection.session.is_some() => {
                connection.has_script = false;
                if connection.is_waiting_for_script() {
                    self.wake(key);
                }
            }
            // Its packet id was never bound, so the client's next connection would run it again.
            _ if asker.ack.take()?.qos == QoS::ExactlyOnce => return None,
            _ => {}
        }
        Some(asker)
    }

    fn carry_out(&mut self, asker: &Asker, outcome: Outcome) -> Result<Reply> {
        match outcome {
            Outcome::Compiles(script) => {
                if self.store.script(script.sha()).is_none() {
                    self.check_space()?;
                    self.store.load_script(&script, &mut self.journal)?;
                    self.requests.store_ticket = self.journal.ticket();
                }
                let sha = script.sha().to_string();
                Ok(Reply::success(|reply| _ = reply.put("sha", sha)).after_writing(true))
            }
            Outcome::Ran(Success { result, plan }) => {
                let committed = self.transact(asker, |txn| txn.carry_out(&plan))?;
                let reply = Reply::success(|reply| _ = reply.raw("result", result.as_bytes()));
                Ok(reply.after_writing(committed.has_written))
            }
        }
    }

    /// After a change of policy. A script that has started reads with the old rights, but commits
    /// with the new.
    pub(in crate::broker) fn judge_scripts_again(&mut self) {
        for job in self.requests.scripts.turns.jobs_mut() {
            let asker = &mut job.asker;
            match self
                .policy
                .rights(asker.rights.identity(), asker.client_id())
            {
                Some(rights) => asker.rights = rights,
                None => job.is_locked_out = true,
            }
        }
    }

    /// A script that is still running will have no effect.
    pub(in crate::broker) fn fail_scripts(&mut self, why: &str) {
        for mut job in std::mem::take(&mut self.requests.scripts).turns.into_jobs() {
            job.asker.ack = None;
            self.refuse(job.asker, Code::Unavailable.because(why));
        }
    }
}
