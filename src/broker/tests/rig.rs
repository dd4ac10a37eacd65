//! Drives the core as the hub does, but one step at a time, so that a test chooses the order.
//!
//! A connection runs only when the core has woken it or its socket is ready, and the writer only
//! when the core asks for it or time has passed. So a wake-up that is missing stalls the test.

use std::collections::BTreeMap;

use std::sync::Arc;

use super::stream::{self, Seat};
pub use super::task::Link;
use super::task::{Socket, Task};
use crate::auth::{Identity, Policy};
use crate::broker::delivery::PendingCheckpoint;
use crate::broker::delivery::{Answer, Read};
use crate::broker::{CheckpointDraft, Commit, ConnectionKey, Core, Recovery};
use crate::config::Config;
use crate::log::sim::SimDisk;
use crate::log::{self, Compactor, Message, Offset, Reader, Recovered, Ticket, Writer};

use crate::store::Now;

/// 2027-01-01, in Unix milliseconds.
const START: u64 = 1_798_761_600_000;
const LAZY_COMMIT_MS: u64 = 200;

pub struct Rig {
    pub config: Config,
    pub policy: Arc<Policy>,
    /// Who the clients are that a test does not name.
    pub identity: Identity,
    pub disk: SimDisk,
    pub wall: u64,
    /// A sync that starts does not return.
    pub holds_syncs: bool,
    pub holds_reads: bool,
    /// The effort of one turn of a read.
    pub turn_effort: u64,
    /// A fault, to show that a test notices it.
    pub skips_commit_syncs: bool,
    /// Every message in history that a sync has covered, whatever retention has done since.
    pub history: BTreeMap<Offset, Logged>,
    /// For a node of a cluster.
    pub seat: Option<Seat>,
    /// Its process does nothing, and time goes on.
    pub is_paused: bool,
    /// How often it has been started, which seeds the next start.
    pub starts: u64,
    /// What stopped the writer or the keeper, until the next start.
    pub failure: Option<log::Error>,
    pub process: Option<Process>,
    pub sockets: Vec<Socket>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Logged {
    pub topic: String,
    pub payload: Vec<u8>,
    pub time: u64,
}

fn in_history(entry: Recovered<'_>) -> Option<(Offset, Logged)> {
    let Recovered::Message(
        message @ Message {
            in_history: true, ..
        },
    ) = entry
    else {
        return None;
    };
    let logged = Logged {
        topic: message.topic.into(),
        payload: message.payload.into(),
        time: message.time,
    };
    Some((message.offset, logged))
}

/// All that a crash loses.
pub struct Process {
    pub core: Core,
    writer: Writer,
    reader: Reader,
    compactor: Compactor,
    pub tasks: BTreeMap<ConnectionKey, Task>,
    commit: Option<(Commit, Stage)>,
    last_commit: u64,
    unsynced_history: Vec<(Offset, Logged)>,
    on_disk: Ticket,
    read: Option<(Read, Option<Answer>)>,
    checkpoint: Option<PendingCheckpoint>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Sealed,
    Written,
    Synced,
}

impl Rig {
    pub fn new() -> Self {
        Self::with(|_| {})
    }

    pub fn with(configure: impl FnOnce(&mut Config)) -> Self {
        let mut rig = Self::stopped(0);
        configure(&mut rig.config);
        rig.start().unwrap();
        rig
    }

    pub fn stopped(seed: u64) -> Self {
        Self {
            config: Config::default(),
            policy: Arc::new(Policy::open()),
            identity: Identity::Open,
            disk: SimDisk::new(seed),
            wall: START,
            holds_syncs: false,
            holds_reads: false,
            turn_effort: log::Effort::TURN,
            skips_commit_syncs: false,
            history: BTreeMap::new(),
            seat: None,
            is_paused: false,
            starts: 0,
            failure: None,
            process: None,
            sockets: Vec::new(),
        }
    }

    pub fn log_options(&self) -> log::Options {
        log::Options {
            history_max_size: self.config.history.max_size,
            history_max_age: self.config.history.max_age,
            max_size: self.config.storage.max_size,
            is_refilled: self.seat.is_some(),
        }
    }

    pub fn start(&mut self) -> Result<(), log::Error> {
        self.starts += 1;
        let mut recovery = Recovery::new(&self.config, self.policy.clone(), self.starts);
        let mut log = log::open(self.disk.disk(), self.log_options(), self.wall, |entry| {
            self.history.extend(in_history(entry));
            recovery.visit(entry)
        })?;
        let mut core = match &self.seat {
            None => recovery.finish(log.journal, self.wall),
            Some(seat) => {
                let mut core = recovery.finish_as_replica(log.journal, self.wall, &seat.name);
                stream::join(&mut core);
                core
            }
        };
        core.set_space(log.writer.space());
        log.writer.bypass_cache();
        self.failure = None;
        self.process = Some(Process {
            last_commit: core.now().clock,
            core,
            writer: log.writer,
            reader: log.reader,
            compactor: log.compactor,
            tasks: BTreeMap::new(),
            commit: None,
            unsynced_history: Vec::new(),
            on_disk: Ticket::default(),
            read: None,
            checkpoint: None,
        });
        Ok(())
    }

    fn end_process(&mut self) -> Option<Writer> {
        let process = self.process.take()?;
        for task in process.tasks.values() {
            self.sockets[task.link.0].is_shut_by_broker = true;
        }
        Some(process.writer)
    }

    pub fn kill(&mut self) {
        self.end_process();
        self.disk.restart_process();
    }

    pub fn cut_power(&mut self) {
        self.end_process();
        self.disk.power_cycle();
    }

    /// As SIGTERM does.
    pub fn stop(&mut self) {
        self.core().stop();
        self.process().checkpoint = None;
        self.settle();
        let writer = self.end_process().expect("it was running");
        if self.failure.is_none() {
            self.failure = writer.close().err();
        }
    }

    /// Cuts the power, and starts again after `downtime_ms`.
    pub fn crash_for(&mut self, downtime_ms: u64) {
        self.cut_power();
        self.wall += downtime_ms;
        self.start().unwrap();
        self.settle();
    }

    pub fn is_running(&self) -> bool {
        self.process.is_some()
    }

    pub fn is_active(&self) -> bool {
        self.is_running() && !self.is_paused
    }

    pub fn process(&mut self) -> &mut Process {
        self.process.as_mut().expect("the broker is running")
    }

    pub fn core(&mut self) -> &mut Core {
        &mut self.process().core
    }

    pub fn socket(&mut self, link: Link) -> &mut Socket {
        &mut self.sockets[link.0]
    }

    /// Seals, writes, syncs or reports, whichever is next.
    pub fn step_writer(&mut self) -> bool {
        if self.failure.is_some() {
            return false;
        }
        self.try_step_writer().unwrap_or_else(|error| {
            self.failure = Some(error);
            false
        })
    }

    fn try_step_writer(&mut self) -> Result<bool, log::Error> {
        let process = self.process.as_mut().expect("the broker is running");
        let Process { core, writer, .. } = process;
        process.commit = match process.commit.take() {
            None => {
                let is_due = core.now().clock >= process.last_commit + LAZY_COMMIT_MS;
                if !is_due && !core.wants_commit() {
                    return Ok(false);
                }
                let mut commit = core.seal();
                if is_due {
                    process.last_commit = core.now().clock;
                    commit.is_awaited = true;
                    writer.tick(core.log_time())?;
                    if commit.batch.is_none() {
                        writer.record_sync()?;
                    }
                }
                Some((commit, Stage::Sealed))
            }
            Some((mut commit, Stage::Sealed)) => {
                if let Some(batch) = &mut commit.batch {
                    writer.spool(batch)?;
                    let messages = batch.entries().into_iter().filter_map(in_history);
                    process.unsynced_history.extend(messages);
                }
                Some((commit, Stage::Written))
            }
            Some((commit, Stage::Written)) if commit.is_awaited => {
                if self.holds_syncs {
                    process.commit = Some((commit, Stage::Written));
                    return Ok(false);
                }
                if !self.skips_commit_syncs {
                    writer.sync()?;
                }
                self.history.extend(process.unsynced_history.drain(..));
                Some((commit, Stage::Synced))
            }
            Some((commit, stage)) => {
                core.set_space(writer.space());
                writer.yield_history()?;
                commit.batch.into_iter().for_each(|it| core.written(it));
                if stage == Stage::Synced {
                    core.synced(commit.point);
                    process.on_disk = commit.point.ticket;
                }
                None
            }
        };
        Ok(true)
    }

    /// Takes a read, runs it or answers it, whichever is next.
    pub fn step_reader(&mut self) -> bool {
        if self.holds_reads || self.failure.is_some() {
            return false;
        }
        let process = self.process.as_mut().expect("the broker is running");
        process.reader.set_turn(self.turn_effort);
        match process.read.take() {
            None => {
                process.read = process.core.next_read().map(|read| (read, None));
                return process.read.is_some();
            }
            Some((mut read, None)) => match read.take_turn(&process.reader) {
                Ok(Some(answer)) => process.read = Some((read, Some(answer))),
                Ok(None) => process.core.queue_read(read),
                Err(error) => self.failure = Some(error),
            },
            Some((read, Some(answer))) => process.core.finish_read(read, answer),
        }
        true
    }

    /// Gives a read one whole turn, though reads are held. Returns false if none wants one.
    pub fn give_turn(&mut self) -> bool {
        let holds_reads = std::mem::take(&mut self.holds_reads);
        let has_read = self.step_reader();
        while self.process().read.is_some() && self.step_reader() {}
        self.holds_reads = holds_reads;
        self.settle();
        has_read
    }

    /// Marks a checkpoint, and trims history as retention asks, unless one is under way.
    pub fn begin_checkpoint(&mut self) {
        let Process {
            core,
            compactor,
            checkpoint,
            ..
        } = self.process();
        if checkpoint.is_none() {
            if let Ok(Some(trims)) = compactor.next_trims(core.log_time(), &core.retention()) {
                core.trim_budgets(trims);
            }
            if let Some(trim) = compactor.next_yield() {
                core.yield_history(trim);
            }
            *checkpoint = Some(core.checkpoint());
        }
    }

    /// Takes the rest of a checkpoint's turns, and runs it.
    pub fn finish_checkpoint(&mut self, draft: &mut CheckpointDraft) {
        let process = self.process();
        while process.checkpoint.is_none() {
            process.checkpoint = process.core.continue_checkpoint(draft);
        }
        self.settle();
    }

    /// Runs the checkpoint that is under way, once it is synced.
    pub fn step_keeper(&mut self) -> Option<log::CheckpointStats> {
        let process = self.process.as_mut().filter(|_| self.failure.is_none())?;
        let pending = (process.checkpoint).take_if(|it| it.ticket() <= process.on_disk)?;
        let outcome = process.compactor.checkpoint(pending.finish());
        outcome.map_err(|error| self.failure = Some(error)).ok()
    }

    /// Compresses a segment if one is due, and returns whether it was replaced.
    pub fn step_compressor(&mut self) -> bool {
        let Some(process) = self.process.as_mut().filter(|_| self.failure.is_none()) else {
            return false;
        };
        let compactor = &mut process.compactor;
        let outcome = compactor.next_compression().and_then(|compression| {
            compression.map_or(Ok(false), |mut it| {
                it.run();
                compactor.finish_compression(it)
            })
        });
        outcome.map_err(|error| self.failure = Some(error)) == Ok(true)
    }

    /// Wipes one segment of what has been erased.
    pub fn step_wipe(&mut self) -> bool {
        let Some(process) = self.process.as_mut().filter(|_| self.failure.is_none()) else {
            return false;
        };
        let outcome = process.compactor.wipe();
        outcome.map_err(|error| self.failure = Some(error)) == Ok(true)
    }

    /// Runs all the reads that are waiting, and leaves it to the test to answer them.
    pub fn run_reads_without_answering(&mut self) -> Vec<(Read, Answer)> {
        let Process { core, reader, .. } = self.process();
        let run = |mut read: Read| loop {
            if let Some(answer) = read.take_turn(reader).unwrap() {
                return (read, answer);
            }
        };
        std::iter::from_fn(|| core.next_read()).map(run).collect()
    }

    /// Finds out what subscribers hold, as the keeper does every second.
    pub fn take_census(&mut self) {
        let Process { core, reader, .. } = self.process();
        let mut census = core.census();
        while !core.continue_census(&mut census) {}
        match census.run(reader) {
            Ok(()) => core.finish_census(census),
            Err(error) => self.failure = Some(error),
        }
    }

    pub fn checkpoint(&mut self) {
        self.begin_checkpoint();
        self.settle();
    }

    /// Runs everything that can run without time passing, and says whether there was anything.
    pub fn settle(&mut self) -> bool {
        for steps in 0..1_000_000 {
            if !(self.step_timers()
                || self.step_connection(|_| 0)
                || self.step_engine()
                || self.step_writer()
                || self.step_reader()
                || self.step_keeper().is_some()
                || self.step_wipe())
            {
                return steps > 0;
            }
        }
        panic!("the broker never comes to rest");
    }

    pub fn step_timers(&mut self) -> bool {
        let core = self.core();
        let is_due = (core.next_deadline()).is_some_and(|at| at <= core.now().clock);
        if is_due {
            core.tick();
        }
        is_due
    }

    /// Moves both clocks, and runs nothing.
    pub fn skip(&mut self, ms: u64) {
        self.wall += ms;
        if let Some(Process { core, .. }) = &mut self.process {
            let (clock, wall) = (core.now().clock - core.clock_lead() + ms, self.wall);
            core.set_time(Now { clock, wall });
        }
    }

    /// Lets time pass, from one deadline to the next.
    pub fn advance(&mut self, ms: u64) {
        self.settle();
        let end = self.core().now().clock + ms;
        while self.core().now().clock < end {
            let core = self.core();
            let gap = core.next_deadline().unwrap_or(end).min(end) - core.now().clock;
            self.skip(gap);
            self.settle();
        }
    }

    /// Lets the writer store what nobody waits for.
    pub fn flush(&mut self) {
        self.advance(LAZY_COMMIT_MS);
    }

    pub fn jump_wall(&mut self, ms: i64) {
        self.wall = self.wall.saturating_add_signed(ms);
        self.skip(0);
    }
}
