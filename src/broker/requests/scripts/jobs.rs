//! Scripts that are waiting or running on this broker.
//!
//! Scripts that share a key take turns, so they never make one another run again. The driver takes
//! a [`Task`] from [`Core::next_script`], runs it without the lock, and hands what came of it to
//! [`Core::finish_script`], which proposes it. Nothing here may decide what a command does.
//!
//! A connection has one job at a time: while it has, its input stops at the next PUBLISH or
//! DISCONNECT. That keeps its requests and their acknowledgements in order, with no queue.

use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::claims::{Claimant, Claims};
use super::outcome::{Finish, Outcome, Receipt};
use super::turns::{JobId, Turns};
use crate::api::{LuaOp, REQUEST_PREFIX, needs_lua, unknown_script};
use crate::auth::Rights;
use crate::broker::Core;
use crate::broker::command::Command;
use crate::broker::keys::{ConnectionKey, SessionKey};
use crate::broker::requests::Asker;
use crate::mqtt::QoS;
use crate::store::script::{KeySnapshot, Sandbox, Script, ScriptCall, Success, may_use};
use crate::store::{Code, Result};

/// For all unfinished jobs together. Callers who hang up could pile up any number.
const MAX_QUEUED_BYTES: usize = 256 << 20;
/// What a job, and each of its keys and arguments, takes beyond its text.
const JOB_OVERHEAD: usize = 512;
const WORD_OVERHEAD: usize = 64;

#[derive(Default)]
pub struct Jobs {
    pub(super) turns: Turns<Job>,
    pub(super) claims: Claims,
    /// Started, and then found to need a key that another job has claimed.
    pub(super) parked: Vec<JobId>,
    /// With the time at which each started. There is one for each of the driver's threads at most.
    running: SmallVec<[(u64, JobId, u64); 4]>,
    /// By number, with the result to reply with if the proposal holds.
    pub(super) proposed: HashMap<u64, (JobId, String)>,
    /// The wills up to this one have been given a job.
    pub(super) last_will: u64,
    last_number: u64,
    bytes: usize,
}

pub(super) struct Job {
    /// Unlike a `JobId`, it is never used again.
    number: u64,
    pub asker: Asker,
    /// Even a refusal is proposed, since acknowledging it changes the session on every node.
    op: Result<LuaOp>,
    /// The owed will that it runs.
    will: Option<u64>,
    bytes: usize,
}

/// Work for a thread that may be kept for as long as a script's budget.
pub struct Task {
    number: u64,
    work: Result<Work>,
}

enum Work {
    Check(Script),
    Run(Script, Arc<ScriptCall>, KeySnapshot, Rights),
}

pub struct Finished {
    number: u64,
    outcome: Outcome,
    result: String,
}

impl Task {
    pub fn run(self, sandbox: &mut Sandbox) -> Finished {
        let done = self.work.and_then(|work| match work {
            Work::Check(script) => {
                Sandbox::check(&script)?;
                Ok((Outcome::Compiled(script), String::new()))
            }
            Work::Run(script, call, snapshot, rights) => {
                let Success { result, plan } = sandbox.run(&script, &call, snapshot, rights)?;
                Ok((Outcome::Ran(plan), result))
            }
        });
        let (outcome, result) =
            done.unwrap_or_else(|error| (Outcome::Failed(error), String::new()));
        Finished {
            number: self.number,
            outcome,
            result,
        }
    }
}

impl Core {
    /// In a cluster every node applies the request, and only the asker's runs it.
    pub(super) fn request_script(&mut self, asker: Asker, op: LuaOp) {
        if asker.is_remote() {
            return;
        }
        if self.requests.scripts.bytes < MAX_QUEUED_BYTES {
            return self.queue_job(asker, Ok(op), None);
        }
        let error = Code::Limit.because("the scripts that are waiting to run take 256 MiB already");
        match asker.ack {
            Some(_) => self.queue_job(asker, Err(error), None),
            None => self.refuse(asker, error),
        }
    }

    pub(super) fn queue_job(&mut self, asker: Asker, op: Result<LuaOp>, will: Option<u64>) {
        let (keys, text) = match &op {
            Ok(LuaOp::Run(call)) => {
                let keys = call.keys.iter().map(|key| key.topic().len());
                let words = keys.chain(call.args.iter().map(String::len));
                let usable = call.keys.iter().filter(|key| may_use(&asker.rights, key));
                (
                    usable.cloned().collect(),
                    words.map(|len| len + WORD_OVERHEAD).sum(),
                )
            }
            Ok(LuaOp::Load(script)) => (Vec::new(), script.source().len()),
            Err(_) => (Vec::new(), 0),
        };
        if let Some(connection) = asker.connection() {
            self.connections[connection].has_script = true;
        }
        let jobs = &mut self.requests.scripts;
        jobs.last_number += 1;
        let job = Job {
            number: jobs.last_number,
            bytes: JOB_OVERHEAD + asker.size() + text,
            asker,
            op,
            will,
        };
        jobs.bytes += job.bytes;
        jobs.turns.join(job, keys);
    }

    /// In a cluster a request becomes a job only once it is ordered, and the connection must not
    /// send more meanwhile.
    pub(in crate::broker) fn request_proposed(&mut self, key: ConnectionKey, topic: &str) {
        self.connections[key].has_script |= asks_for_lua(topic);
    }

    /// Undoes [`Self::request_proposed`], just before the request is applied.
    #[inline]
    pub(in crate::broker) fn request_ordered(&mut self, session: SessionKey, topic: &str) {
        if asks_for_lua(topic)
            && let Some(key) = self.sessions[session].connection
        {
            self.resume_after_script(key);
        }
    }

    fn resume_after_script(&mut self, key: ConnectionKey) {
        if let Some(connection) = self.connections.get_mut(key) {
            connection.has_script = false;
            if connection.is_waiting_for_script() {
                self.wake(key);
            }
        }
    }

    /// Whether any job is unfinished.
    #[inline]
    pub fn has_scripts(&self) -> bool {
        !self.requests.scripts.turns.is_empty()
    }

    /// Whether a job could start, and every one that is running has done so for `patience_ms`.
    #[inline]
    pub fn is_script_kept_waiting(&self, patience_ms: u64) -> bool {
        let jobs = &self.requests.scripts;
        let is_slow =
            |&(.., since): &(_, _, u64)| self.now.clock.saturating_sub(since) >= patience_ms;
        jobs.turns.has_ready() && jobs.running.iter().all(is_slow)
    }

    pub fn next_script(&mut self) -> Option<Task> {
        let node = self.own_node().unwrap_or_default();
        let jobs = &mut self.requests.scripts;
        loop {
            let id = jobs.turns.start()?;
            let number = jobs.turns.job(id).number;
            let claimant = Claimant { node, job: number };
            if !jobs.claims.let_run(claimant, jobs.turns.keys(id)) {
                jobs.parked.push(id);
                continue;
            }
            let Job { asker, op, .. } = &*jobs.turns.job(id);
            let work = match op {
                Ok(LuaOp::Run(call)) => match self.store.script(call.sha) {
                    Some(script) => (self.store.snapshot(&call.keys, &asker.rights, self.now))
                        .map(|keys| Work::Run(script, call.clone(), keys, asker.rights.clone())),
                    None => Err(unknown_script(&call.sha.to_string())),
                },
                Ok(LuaOp::Load(script)) => Ok(Work::Check(script.clone())),
                Err(error) => Err(error.clone()),
            };
            jobs.running.push((number, id, self.now.clock));
            return Some(Task { number, work });
        }
    }

    pub fn finish_script(&mut self, finished: Finished) {
        let Finished {
            number,
            outcome,
            result,
        } = finished;
        let node = self.own_node().unwrap_or_default();
        let jobs = &mut self.requests.scripts;
        let Some(index) = jobs.running.iter().position(|it| it.0 == number) else {
            return; // It was given up while it ran.
        };
        let (_, id, _) = jobs.running.swap_remove(index);
        jobs.proposed.insert(number, (id, result));

        let Job { asker, will, .. } = jobs.turns.job(id);
        let connection = asker.connection().and_then(|key| self.connections.get(key));
        let session = connection
            .and_then(|it| it.session)
            .map(|key| &self.sessions[key]);
        let ack = asker.ack.as_ref().filter(|ack| ack.qos > QoS::AtMostOnce);
        let mut finish = Finish {
            claimant: Claimant { node, job: number },
            identity: asker.rights.identity().clone(),
            client_id: asker.client_id().map(Arc::from),
            receipt: ack.map(|ack| Receipt {
                link: session.and_then(|it| it.link),
                qos: ack.qos,
                packet_id: ack.packet_id,
                has_reply_topic: asker.reply_to.is_some(),
            }),
            will: *will,
            outcome,
        };
        if !self.propose(Command::FinishScript(&finish)) {
            let why = "what the script writes is larger than NATS's max_payload";
            finish.outcome = Outcome::Failed(Code::TooLarge.because(why));
            self.propose(Command::FinishScript(&finish));
        }
    }

    pub(super) fn end_job(&mut self, id: JobId) -> Asker {
        let job = self.requests.scripts.turns.leave(id);
        self.requests.scripts.bytes -= job.bytes;
        if let Some(key) = job.asker.connection() {
            self.resume_after_script(key);
        }
        job.asker
    }

    /// After a change of policy, which a node's joining is too.
    pub(in crate::broker) fn judge_scripts_again(&mut self) {
        for Job { asker, .. } in self.requests.scripts.turns.jobs_mut() {
            // One whose user has been removed is refused when it finishes.
            if let Some(rights) = self
                .policy
                .rights(asker.rights.identity(), asker.client_id())
            {
                asker.rights = rights;
            }
        }
        self.queue_owed_wills();
    }

    /// Gives up all jobs. Wills are still owed, and get new ones.
    pub(in crate::broker) fn fail_scripts(&mut self, why: &str) {
        let jobs = &mut self.requests.scripts;
        let kept = Jobs {
            claims: std::mem::take(&mut jobs.claims),
            last_number: jobs.last_number,
            ..Jobs::default()
        };
        let jobs = std::mem::replace(jobs, kept).turns.into_jobs();
        for mut job in jobs.filter(|job| job.will.is_none()) {
            job.asker.ack = None;
            self.refuse(job.asker, Code::Unavailable.because(why));
        }
    }
}

#[inline]
pub(super) fn asks_for_lua(topic: &str) -> bool {
    topic.strip_prefix(REQUEST_PREFIX).is_some_and(needs_lua)
}
