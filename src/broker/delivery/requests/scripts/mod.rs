//! Scripts that are waiting or running on this broker.
//!
//! Scripts that share a key take turns, so they never make one another run again. The driver takes
//! a [`Task`] from [`Delivery::next_script`], runs it without the lock, and hands what came of it to
//! [`Delivery::finish_script`], which proposes it. Nothing here may decide what a command does.
//!
//! A connection has one job at a time: while it has, its input stops at the next PUBLISH or
//! DISCONNECT. That keeps its requests and their acknowledgements in order, with no queue.

mod claims;
mod turns;

use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::{Channel, Requester};
use crate::api::{LoadedScript, LuaOp, Reply, ScriptResult, unknown_script};
use crate::auth::Rights;
use crate::broker::delivery::connection::Phase;
use crate::broker::delivery::{ConnectionKey, Delivery};
use crate::broker::state::{
    Caller, Command, JobNumber, Origin, Receipt, Reveals, ScriptEnd, ScriptOutcome, SessionKey,
    View, asks_for_lua,
};
use crate::mqtt::QoS;
use crate::store::script::{KeySnapshot, Sandbox, Script, ScriptCall, Success, may_use};
use crate::store::{Code, Encoded, Result, to_json};
use claims::Claims;
use turns::{JobId, Turns};

/// This bounds all unfinished jobs together, since callers who disconnect could pile up any number.
const MAX_QUEUED_BYTES: usize = 256 << 20;
/// What a job, and each of its keys and arguments, takes beyond its text.
const JOB_OVERHEAD: usize = 512;
const WORD_OVERHEAD: usize = 64;

#[derive(Default)]
pub struct Jobs {
    turns: Turns<Job>,
    claims: Claims,
    /// These were started, and then found to need a key that another job has claimed.
    parked: Vec<JobId>,
    /// Each is with the time at which it started. There is one for each of the driver's threads at most.
    running: SmallVec<[(u64, JobId, u64); 4]>,
    /// These are by number, each with the result to reply with if its proposal holds.
    proposed: HashMap<u64, (JobId, Vec<u8>)>,
    /// The wills up to this one have been given a job.
    last_will: u64,
    last_number: u64,
    bytes: usize,
}

struct Job {
    /// Unlike a `JobId`, it is never used again.
    number: u64,
    requester: Requester,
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
    outcome: ScriptOutcome,
    /// The members that the reply has beside `ok`, or else the error reply that the script returned.
    result: std::result::Result<Vec<u8>, String>,
}

impl Task {
    pub fn run(self, sandbox: &mut Sandbox) -> Finished {
        let done = self.work.and_then(|work| match work {
            Work::Check(script) => {
                Sandbox::check(&script)?;
                let members = describe_loaded(&script);
                Ok((ScriptOutcome::Compiled(script), Ok(members)))
            }
            Work::Run(script, call, snapshot, rights) => {
                let Success { result, plan } = sandbox.run(&script, &call, snapshot, rights)?;
                let members = |json: String| {
                    to_json(&ScriptResult {
                        result: Encoded::new(json.as_bytes()),
                    })
                };
                Ok((ScriptOutcome::Ran(plan), result.map(members)))
            }
        });
        let (outcome, result) =
            done.unwrap_or_else(|error| (ScriptOutcome::Failed(error), Ok(Vec::new())));
        Finished {
            number: self.number,
            outcome,
            result,
        }
    }
}

/// A script is loaded though it names a command that we lack, since its runs may never reach that.
fn describe_loaded(script: &Script) -> Vec<u8> {
    let (sha, unsupported) = (script.sha(), script.unsupported_commands());
    if !unsupported.is_empty() {
        tracing::warn!(script = %sha, ?unsupported, "a script names commands that are not supported");
    }
    let sha = sha.to_string();
    to_json(&LoadedScript { sha, unsupported })
}

impl Delivery {
    /// Every node applies the request, and only the caller's runs it.
    pub(in crate::broker::delivery) fn request_script(
        &mut self,
        view: &View<'_>,
        caller: Caller,
        op: LuaOp,
    ) {
        let Some(requester) = self
            .requester(view, caller)
            .filter(|it| it.channel.is_some())
        else {
            return;
        };
        let error = Code::Limit.because("the scripts that are waiting to run take 256 MiB already");
        match requester.caller.publish {
            _ if self.requests.scripts.bytes < MAX_QUEUED_BYTES => {
                self.queue_job(requester, Ok(op), None)
            }
            Some(_) => self.queue_job(requester, Err(error), None),
            None => self.reply(view, requester, error.into(), Reveals::Nothing),
        }
    }

    /// Gives a job to each owed will that has none yet.
    pub fn queue_will_scripts(&mut self, view: &View<'_>) {
        while self.may_propose()
            && let Some((number, row)) =
                view.store().next_owed_will(self.requests.scripts.last_will)
        {
            self.requests.scripts.last_will = number;
            // Only a command may settle a will, so one that cannot be read gets a job that fails.
            let (caller, op) = view.read_will_script(&row).unwrap_or_else(|_| {
                let caller =
                    Caller::new(Origin::Will("".into()), Rights::unrestricted(), None, None);
                (
                    caller,
                    Err(Code::BadRequest.because("a stored will cannot be read, and is not run")),
                )
            });
            if matches!(op, Ok(LuaOp::Load(_))) && self.role.is_first {
                self.log_admin_op(view, &caller, false);
            }
            self.queue_job(
                Requester {
                    caller,
                    channel: None,
                },
                op,
                Some(number),
            );
        }
    }

    fn queue_job(&mut self, requester: Requester, op: Result<LuaOp>, will: Option<u64>) {
        let (keys, text) = match &op {
            Ok(LuaOp::Run(call)) => {
                let keys = call.declared_keys().map(|key| key.topic().len());
                let words = keys.chain(call.args.iter().map(String::len));
                let usable =
                    (call.declared_keys()).filter(|key| may_use(&requester.caller.rights, key));
                (
                    usable.cloned().collect(),
                    words.map(|len| len + WORD_OVERHEAD).sum(),
                )
            }
            Ok(LuaOp::Load(script)) => (Vec::new(), script.source().len()),
            Err(_) => (Vec::new(), 0),
        };
        if let Some(Channel::Connection(key)) = requester.channel {
            self.connections[key].has_script = true;
        }
        let jobs = &mut self.requests.scripts;
        jobs.last_number += 1;
        let bytes = JOB_OVERHEAD + requester.caller.size() + text;
        jobs.bytes += bytes;
        jobs.turns.join(
            Job {
                number: jobs.last_number,
                bytes,
                requester,
                op,
                will,
            },
            keys,
        );
    }

    /// Ends the pause that proposing a script began. If the script becomes a job, that starts another.
    pub(in crate::broker::delivery) fn request_ordered(
        &mut self,
        session: SessionKey,
        topic: &str,
    ) {
        if let Some(&key) = self.attached.get(session).filter(|_| asks_for_lua(topic)) {
            self.resume_after_script(key);
        }
    }

    fn resume_after_script(&mut self, key: ConnectionKey) {
        if let Some(connection) = self.connections.get_mut(key) {
            connection.has_script = false;
            if connection.phase == Phase::WaitingForScript {
                self.wake(key);
            }
        }
    }

    #[inline]
    pub fn has_scripts(&self) -> bool {
        !self.requests.scripts.turns.is_empty()
    }

    #[inline]
    pub fn is_script_kept_waiting(&self, clock: u64, patience_ms: u64) -> bool {
        let jobs = &self.requests.scripts;
        let is_slow = |&(.., since): &(_, _, u64)| clock.saturating_sub(since) >= patience_ms;
        jobs.turns.has_ready() && jobs.running.iter().all(is_slow)
    }

    pub fn next_script(&mut self, view: &View<'_>) -> Option<Task> {
        let (jobs, store) = (&mut self.requests.scripts, view.store());
        loop {
            let id = jobs.turns.start()?;
            let number = jobs.turns.job(id).number;
            let claimant = JobNumber {
                node: self.role.node,
                serial: number,
            };
            if !jobs.claims.let_run(claimant, jobs.turns.keys(id)) {
                jobs.parked.push(id);
                continue;
            }
            let Job { requester, op, .. } = &*jobs.turns.job(id);
            let rights = &requester.caller.rights;
            let work = match op {
                Ok(LuaOp::Run(call)) => match store.script(call.sha) {
                    Some(script) => {
                        (store.snapshot(call.declared_keys(), rights, view.shared_now()))
                            .map(|keys| Work::Run(script, call.clone(), keys, rights.clone()))
                    }
                    None => Err(unknown_script(&call.sha.to_string())),
                },
                Ok(LuaOp::Load(script)) => Ok(Work::Check(script.clone())),
                Err(error) => Err(error.clone()),
            };
            jobs.running.push((number, id, view.now.clock));
            return Some(Task { number, work });
        }
    }

    pub fn finish_script(&mut self, view: &View<'_>, finished: Finished) {
        let Finished {
            number,
            outcome,
            result,
        } = finished;
        let jobs = &mut self.requests.scripts;
        let Some(index) = jobs.running.iter().position(|it| it.0 == number) else {
            return; // It was given up while it ran.
        };
        let (_, id, _) = jobs.running.swap_remove(index);
        let error_reply = result
            .as_ref()
            .err()
            .map(|text| Code::ScriptError.because(text));
        jobs.proposed
            .insert(number, (id, result.unwrap_or_default()));
        let Job {
            requester: Requester { caller, channel },
            will,
            ..
        } = jobs.turns.job(id);
        let session = match *channel {
            Some(Channel::Connection(key)) => self.connections.get(key).and_then(|it| it.session),
            _ => None,
        };
        let end = ScriptEnd {
            serial: number,
            identity: caller.rights.identity().clone(),
            client_id: caller.client_id().map(Arc::from),
            receipt: (caller.publish.filter(|it| it.qos > QoS::AtMostOnce)).map(|publish| {
                Receipt {
                    link: session.and_then(|it| view.sessions()[it].link),
                    qos: publish.qos,
                    packet_id: publish.packet_id,
                    has_reply_topic: caller.reply_to.is_some(),
                }
            }),
            will: *will,
            outcome,
            error_reply,
        };
        self.propose(Command::EndScript(end.into()));
    }

    pub(in crate::broker::delivery) fn refuse_large_script(&mut self, mut end: Box<ScriptEnd>) {
        let error = Code::TooLarge
            .because("what the script writes is larger than the cluster's stream allows");
        let outcome = std::mem::replace(&mut end.outcome, ScriptOutcome::Failed(error.clone()));
        if !matches!(outcome, ScriptOutcome::Failed(earlier) if earlier.message == error.message) {
            self.propose(Command::EndScript(end));
        }
    }

    /// If the end is this node's, takes its job and the script's result.
    fn take_proposed(&mut self, view: &View<'_>, end: &ScriptEnd) -> Option<(JobId, Vec<u8>)> {
        self.is_own(view)
            .then(|| self.requests.scripts.proposed.remove(&end.serial))?
    }

    pub(in crate::broker::delivery) fn run_again(&mut self, view: &View<'_>, end: &ScriptEnd) {
        if let ScriptOutcome::Ran(plan) = &end.outcome {
            let claimant = JobNumber {
                node: view.proposer,
                serial: end.serial,
            };
            self.requests.scripts.claims.stake(claimant, plan.keys());
        }
        if let Some((id, _)) = self.take_proposed(view, end) {
            self.requests.scripts.turns.start_again(id);
        }
    }

    pub(in crate::broker::delivery) fn script_ended(
        &mut self,
        view: &View<'_>,
        end: &ScriptEnd,
        outcome: Option<Result<bool>>,
    ) {
        self.release_claim(JobNumber {
            node: view.proposer,
            serial: end.serial,
        });
        let Some((id, result)) = self.take_proposed(view, end) else {
            return;
        };
        let Job {
            requester, bytes, ..
        } = self.requests.scripts.turns.leave(id);
        self.requests.scripts.bytes -= bytes;
        if let Some(Channel::Connection(key)) = requester.channel {
            self.resume_after_script(key);
        }
        let reply = match (outcome, &end.error_reply) {
            (None, _) => return,
            (Some(Err(error)), _) => error.into(),
            (Some(Ok(_)), Some(error)) => Reply::committed(error.clone()),
            (Some(Ok(has_written)), None) => {
                Reply::success(&Encoded::<()>::new(&result)).after_writing(has_written)
            }
        };
        self.reply(view, requester, reply, Reveals::Store);
    }

    /// Gives jobs the rights that are now in force.
    pub(in crate::broker::delivery) fn review_scripts(&mut self, view: &View<'_>) {
        for job in self.requests.scripts.turns.jobs_mut() {
            let caller = &mut job.requester.caller;
            // One whose user has been removed is refused when it ends.
            if let Some(rights) = view.rights_of(caller.rights.identity(), caller.client_id()) {
                caller.rights = rights;
            }
        }
        self.queue_will_scripts(view);
    }

    /// Gives up all jobs, and returns who waited for them. Wills are still owed, and get new ones.
    pub(super) fn abandon_scripts(&mut self) -> Vec<Requester> {
        let jobs = &mut self.requests.scripts;
        let kept = Jobs {
            claims: std::mem::take(&mut jobs.claims),
            last_number: jobs.last_number,
            ..Jobs::default()
        };
        let jobs = std::mem::replace(jobs, kept).turns.into_jobs();
        jobs.filter(|job| job.will.is_none())
            .map(|job| job.requester)
            .collect()
    }
}
