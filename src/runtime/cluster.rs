//! The task that makes the broker a node of a cluster: it carries entries between core and stream.
//!
//! The listeners are open from the start, and stay so while a snapshot replaces the data folder.
//! Whenever the folder is closed, a core that turns everyone away stands in for the real one.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::task::JoinHandle;
use tokio::time::{MissedTickBehavior, interval, sleep, sleep_until};

use super::cadence::MAX_UNCONFIRMED;
use super::lock::{LockedState, wall_ms};
use super::{FailOnPanic, Runtime};
use crate::Error;
use crate::auth::Policy;
use crate::broker::{Core, Lineage};
use crate::cluster::{
    self, Appender, Continuity, DataFolder, EntryStream, Fault, JoinProgress, Nats, Tail,
};
use crate::config::{Cluster, Config, SyncMode};

const REVIEW_INTERVAL: Duration = Duration::from_millis(250);
/// How long a node that stops waits for the stream to confirm its last entries.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(2);
/// A check reads several entries at once, and NATS drops a client that has 64 MiB waiting for it.
const MAX_ENTRY_BYTES: usize = 1 << 20;

fn max_entry_bytes(nats: &Nats) -> usize {
    nats.max_entry_bytes().min(MAX_ENTRY_BYTES)
}

pub(super) enum NodeTask {
    Lone,
    Starting(Box<NodeSetup>),
    Running(JoinHandle<()>),
}

pub(super) struct NodeSetup {
    settings: Cluster,
    folder: Arc<DataFolder>,
    sync_mode: SyncMode,
}

impl LockedState {
    /// Whether to append now.
    #[inline]
    pub(super) fn wants_append(&self) -> bool {
        let core = &self.core;
        self.is_appender_idle
            && core.wants_entry()
            && core.unconfirmed_count() < MAX_UNCONFIRMED
            && (core.has_full_entry() || !self.cadence.holds_back(core.waiting_commands()))
    }

    /// The entry that is to be appended now, if there is one.
    fn take_entry(&mut self) -> Option<Bytes> {
        let (now, commands) = (Instant::now(), self.core.waiting_commands());
        self.is_appender_idle = true;
        self.cadence.tick(now);
        let entry = self.wants_append().then(|| self.core.next_entry())??;
        self.cadence.note_sent(commands, now);
        Some(entry)
    }

    /// Returns whether any of this node's entries has been read back since the last call.
    fn note_arrivals(&mut self) -> bool {
        let (unconfirmed, waiting) = (self.core.unconfirmed_count(), self.core.waiting_commands());
        self.cadence
            .note_arrivals(unconfirmed, waiting, Instant::now())
    }
}

impl Runtime {
    /// Locks a node's data folder. What it holds is read only once NATS has been reached.
    pub(super) fn open_node(
        config: &Config,
        settings: &Cluster,
        policy: Arc<Policy>,
    ) -> Result<Self, Error> {
        let folder = DataFolder::lock(config, &settings.node, policy, wall_ms);
        let folder = Arc::new(folder.map_err(Error::new)?);
        // The runtime's clock starts at 0, so that it is behind that of any later core.
        let mut core = folder.placeholder_core();
        core.lead_clock(0);
        let runtime = Self::new(core, 0);
        *runtime.0.node_task.lock() = NodeTask::Starting(Box::new(NodeSetup {
            settings: settings.clone(),
            sync_mode: config.storage.sync,
            folder,
        }));
        Ok(runtime)
    }

    pub(super) fn start_node(&self) {
        let mut node_task = self.0.node_task.lock();
        if let NodeTask::Starting(node) = std::mem::replace(&mut *node_task, NodeTask::Lone) {
            let runtime = self.clone();
            *node_task = NodeTask::Running(tokio::spawn(async move {
                let _fails_on_panic = FailOnPanic(&runtime);
                tokio::select! {
                    biased;
                    // After a failure the core cannot be trusted to speak for this node.
                    _ = runtime.failed() => {}
                    Err(fault) = runtime.run_node(&node) => {
                        // The folder may now be the only source of what this node has acknowledged,
                        // and nothing is flushed after a failure.
                        let _fault_comes_first = runtime.stop_threads().await;
                        runtime.fail(fault.to_string());
                    }
                }
            }));
        }
    }

    /// Tells the other nodes that this one is leaving, if they can be told soon.
    pub(super) async fn stop_node(&self) {
        let NodeTask::Running(task) =
            std::mem::replace(&mut *self.0.node_task.lock(), NodeTask::Lone)
        else {
            return;
        };
        let is_member = self.is_healthy();
        self.lock().core.stop();
        let has_unconfirmed = || {
            let core = &self.lock().core;
            core.wants_entry() || core.unconfirmed_count() > 0
        };
        let deadline = Instant::now() + LEAVE_TIMEOUT;
        while is_member && has_unconfirmed() && Instant::now() < deadline {
            sleep(POLL).await;
        }
        task.abort();
        let _cancelled = task.await;
    }

    async fn run_node(&self, node: &NodeSetup) -> Result<Infallible, Fault> {
        let nats = Nats::connect(&node.settings, &self.0.health).await?;
        loop {
            let (stream, head) = cluster::join(&nats, &node.folder).await?;
            let (mut core, mut writer, reader, compactor) =
                node.folder.with(DataFolder::open).await?;
            core.set_space(writer.space());
            let applied = core.binding().map_or(0, |binding| binding.sequence);
            self.replace_core(core).await;
            (self.start_threads(writer, reader, compactor, node.sync_mode))
                .map_err(Fault::fatal)?;

            let tail = Tail::after(&stream, applied);
            let appender = Appender::new(&stream).await?;
            let catching_up = head.saturating_sub(applied);
            tokio::select! {
                ended = self.apply_entries(&stream, tail, catching_up, &nats) => ended?,
                ended = self.append_entries(&stream, appender, &nats) => ended?,
                Err(fault) = self.carry_gossip(&nats) => return Err(fault),
                never = self.keep_up(&stream, &node.folder) => match never {},
            }
            tracing::warn!("the stream lacks the next entry, so this node needs a snapshot");
            self.stop_threads().await.map_err(Fault::Final)?;
            self.replace_core(node.folder.placeholder_core()).await;
        }
    }

    /// Swaps in another core. It disconnects every client, since each has a key into the old one.
    async fn replace_core(&self, mut core: Core) {
        {
            let mut state = self.lock();
            state.is_replacing_core = true;
            state.core.drop_connections();
        }
        while self.lock().core.has_connections() {
            sleep(POLL).await;
        }
        let mut state = self.lock();
        core.take_over_from(&state.core);
        let mut fresh = LockedState::new(core);
        fresh.activity = state.activity.clone();
        fresh.callers = std::mem::take(&mut state.callers);
        fresh.generation = state.generation + 1;
        let old = std::mem::replace(&mut *state, fresh);
        drop(state);
        self.0.wake_dispatcher.notify_one();
        tokio::task::spawn_blocking(|| drop(old));
    }

    /// Waits until the entries applied here are known to be the stream's, and fails if they are
    /// not. Returns false if the stream has been trimmed too far to tell.
    async fn is_in_step(&self, stream: &EntryStream) -> Result<bool, Fault> {
        let prefix = || self.lock().core.fingerprint(u64::MAX);
        Ok(stream.check_continuity(prefix).await? == Continuity::Continued)
    }

    /// Handles a node whose entries differ from ours by `fork`. Fails if the stream has theirs.
    async fn resolve_fork(&self, stream: &EntryStream, fork: u64) -> Result<(), Fault> {
        stream.request_check();
        let prefix = self.lock().core.fingerprint(fork);
        stream.confirm(&prefix).await?;
        tracing::error!(
            sequence = fork,
            "discarded an entry from a node whose past is not the stream's: NATS has lost \
             acknowledged writes, which that node's data folder still has"
        );
        Ok(())
    }

    /// Applies entries until the stream no longer has the next one. The node asks to join only
    /// after the first `catching_up` entries, as a Join that waited behind them would be stale.
    async fn apply_entries(
        &self,
        stream: &EntryStream,
        mut tail: Tail,
        catching_up: u64,
        nats: &Nats,
    ) -> Result<(), Fault> {
        let mut progress = JoinProgress::new("catching up with the stream's entries", catching_up);
        for count in 0.. {
            if let Some(left) = catching_up.checked_sub(count) {
                self.0.health.set_entries_to_catch_up(left);
                progress.note(left);
            }
            if count == catching_up {
                let started = self.lock().core.start_proposing(max_entry_bytes(nats));
                started.map_err(Fault::fatal)?;
            }
            let Some((sequence, entry)) = tail.next().await? else {
                break;
            };
            if !self.is_in_step(stream).await? {
                break;
            }
            if self.lock().core.is_outdating_leave(&entry) {
                // `stop_node` ends this task, and the next version applies the entry.
                return std::future::pending().await;
            }
            let (lineage, mut is_disk_far_behind) = {
                let mut state = self.lock();
                let before = state.core.binding().map(|it| it.sequence);
                let applied = state.core.apply_entry(sequence, &entry);
                // The writer must not get the lock first, or it would store half of an entry. One
                // that was refused as unreadable has changed nothing, so those before it can be flushed.
                if let Err(error) = &applied
                    && state.core.binding().map(|it| it.sequence) != before
                {
                    self.fail(error.to_string());
                }
                let lineage = applied.map_err(Fault::fatal)?;
                if state.note_arrivals() {
                    self.0.wake_appender.notify_one();
                }
                (lineage, state.core.is_disk_far_behind())
            };
            if let Lineage::Forked(fork) = lineage {
                self.resolve_fork(stream, fork).await?;
            }
            // Connections get a turn between entries.
            tokio::task::yield_now().await;
            while is_disk_far_behind {
                sleep(POLL).await;
                is_disk_far_behind = self.lock().core.is_disk_far_behind();
            }
        }
        Ok(())
    }

    /// Appends the core's entries. Returns if the stream no longer has this node's last entry.
    async fn append_entries(
        &self,
        stream: &EntryStream,
        mut appender: Appender,
        nats: &Nats,
    ) -> Result<(), Fault> {
        let mut reviews = interval(REVIEW_INTERVAL);
        reviews.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut held_until = None;
        loop {
            let hold = sleep_until(held_until.unwrap_or_else(Instant::now).into());
            tokio::select! {
                biased;
                _ = reviews.tick() => {
                    let oldest = self.lock().core.oldest_unconfirmed();
                    if appender.is_resend_due(oldest) {
                        // Whatever lost these entries may have lost earlier ones too.
                        stream.request_check();
                        if !self.is_in_step(stream).await? {
                            return Ok(());
                        }
                        let entries = self.lock().core.entries_to_resend();
                        appender.resend(entries).await;
                    }
                }
                () = self.0.wake_appender.notified() => {}
                () = hold, if held_until.is_some() => {}
            }
            if !self.is_in_step(stream).await? {
                return Ok(());
            }
            let entry = {
                let mut state = self.lock();
                // Each server has a `max_payload` of its own, and may come back with another.
                state.core.follow_entry_limit(max_entry_bytes(nats));
                let entry = state.take_entry();
                held_until = state.cadence.deadline();
                entry
            };
            if let Some(entry) = entry {
                appender.send(entry).await;
            }
        }
    }
}
