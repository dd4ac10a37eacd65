//! The core behind its lock, with the tasks and threads that drive it.
//!
//! Each connection has a task (`pump`), and one more task keeps time (`dispatcher`). Threads do
//! what blocks on the disk (`writer`, `compactor`, `readers`) and run `scripts`. None does either
//! while it holds the lock. In a `cluster`, a further task talks to NATS.

mod bridges;
mod cadence;
mod cluster;
mod compactor;
mod compressor;
mod dispatcher;
mod gossip;
mod lock;
mod monitoring;
mod pacer;
mod pump;
mod readers;
mod requests;
mod scheduling;
mod scripts;
mod stream_erasure;
#[cfg(test)]
mod tests;
mod upkeep;
mod users;
mod writer;

use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::{self, Builder, JoinHandle};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use prometheus_client::metrics::histogram::Histogram;
use tokio::sync::{Notify, watch};

use crate::Error;
use crate::auth::{Identity, Policy};
use crate::broker::{Binding, Charge, Core, Memory, Recovery, SharedPart};
use crate::cluster::Health;
use crate::config::{Config, History, SyncMode};
use crate::log::{self, Compactor, Disk, Folder, Reader, Writer};
use crate::mqtt::Connect;
pub use bridges::Attempt;
use cluster::NodeTask;
use lock::{Clock, LockedState, wall_ms};
use pacer::Pacer;
use pump::Pump;
pub use pump::Transport;

const RESERVE_RETRY: Duration = Duration::from_millis(50);
const RELOAD_POLL: Duration = Duration::from_millis(20);
/// Together they outlast an election in NATS.
const RELOAD_POLLS: usize = 500;
const READER_THREADS: usize = 2;
/// How long clients have, at shutdown, to take their last acknowledgements.
const DISCONNECT_GRACE: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct Runtime(Arc<Inner>);

struct Inner {
    state: Mutex<LockedState>,
    clock: Clock,
    syncs: Histogram,
    /// One paces short turns and the other long writes, so that neither waits behind the other.
    turn_pacer: Pacer,
    write_pacer: Pacer,
    wake_dispatcher: Notify,
    wake_appender: Notify,
    wake_bridges: Notify,
    wake_gossip: Notify,
    // Each of these condition variables is used with the lock of `state`.
    wake_writer: Condvar,
    wake_compactor: Condvar,
    wake_reader: Condvar,
    wake_scripts: Condvar,
    /// The log's reader. It is dropped at shutdown, since it keeps the data folder locked.
    reader: Mutex<Option<Reader>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
    node_task: Mutex<NodeTask>,
    health: Arc<Health>,
    /// This is notified during shutdown, when the last connection's task has ended.
    all_closed: Notify,
    failure: watch::Sender<Option<String>>,
    user_tasks: users::UserTasks,
}

/// A client whose CONNECT has been read, and whose login has been checked.
pub struct NewConnection<'a> {
    pub connect: &'a Connect<'a>,
    pub identity: Identity,
    pub peer: SocketAddr,
    /// The bytes that the client sent after CONNECT.
    pub rest: &'a [u8],
}

impl Runtime {
    /// A lone broker recovers its data folder here, which blocks, and starts the disk's threads.
    pub fn open(config: &Config, policy: Arc<Policy>) -> Result<Self, Error> {
        if let Some(settings) = &config.cluster {
            return Self::open_node(config, settings, policy);
        }
        let folder = Arc::new(Folder::open(&config.data_dir).map_err(Error::new)?);
        Self::open_on(folder, config, policy)
    }

    fn open_on(disk: Arc<dyn Disk>, config: &Config, policy: Arc<Policy>) -> Result<Self, Error> {
        let mut recovery = Recovery::new(config, policy, RandomState::new().hash_one(()));
        let mut is_node_folder = false;
        let opened = log::open(disk, log::Options::new(config), wall_ms(), |it| {
            // Stopping here keeps the log from starting a segment that the stream knows nothing of.
            is_node_folder = Binding::of(&it).is_some();
            match is_node_folder {
                true => Err(log::codec::Malformed),
                false => recovery.visit(it),
            }
        });
        if is_node_folder {
            return Err(Error::new(format_args!(
                "the data folder {:?} belongs to a cluster: put the [cluster] table back, or \
                 choose another folder",
                config.data_dir
            )));
        }
        let mut log = opened.map_err(Error::new)?;
        let mut core = recovery.finish(log.journal, wall_ms());
        core.set_space(log.writer.space());
        let clock = core.now().clock;
        let runtime = Self::new(core, clock);
        runtime.start_threads(log.writer, log.reader, log.compactor, config.storage.sync)?;
        Ok(runtime)
    }

    fn new(core: Core, clock: u64) -> Self {
        Self(Arc::new(Inner {
            clock: Clock::starting_at(clock),
            state: Mutex::new(LockedState::new(core)),
            syncs: crate::monitor::sync_histogram(),
            turn_pacer: Pacer::default(),
            write_pacer: Pacer::default(),
            wake_dispatcher: Notify::new(),
            wake_appender: Notify::new(),
            wake_bridges: Notify::new(),
            wake_gossip: Notify::new(),
            wake_writer: Condvar::new(),
            wake_compactor: Condvar::new(),
            wake_reader: Condvar::new(),
            wake_scripts: Condvar::new(),
            reader: Mutex::default(),
            threads: Mutex::default(),
            node_task: Mutex::new(NodeTask::Lone),
            health: Arc::default(),
            all_closed: Notify::new(),
            failure: watch::Sender::new(None),
            user_tasks: users::UserTasks::default(),
        }))
    }

    fn start_threads(
        &self,
        mut writer: Writer,
        reader: Reader,
        compactor: Compactor,
        sync_mode: SyncMode,
    ) -> Result<(), Error> {
        let flusher = writer.flusher();
        self.spawn(Builder::new(), "flusher", |it| {
            scheduling::prefer_short_turns();
            flusher.run(|error| it.fail(error.to_string()));
            Ok(())
        })?;
        let write = move |it: &Self| it.run_writer(writer, sync_mode);
        self.spawn(Builder::new(), "writer", write)?;
        self.spawn(Builder::new(), "keeper", |it| it.run_compactor(compactor))?;
        for _ in 0..READER_THREADS {
            let reader = reader.clone();
            self.spawn(Builder::new(), "reader", move |it| it.run_reader(&reader))?;
        }
        *self.0.reader.lock() = Some(reader);
        self.spawn_script_threads()
    }

    fn spawn(
        &self,
        builder: Builder,
        name: &str,
        work: impl FnOnce(&Self) -> Result<(), log::Error> + Send + 'static,
    ) -> Result<(), Error> {
        let runtime = self.clone();
        let thread = builder.name(format!("caddis-{name}")).spawn(move || {
            let _fails_on_panic = FailOnPanic(&runtime);
            if let Err(error) = work(&runtime) {
                runtime.fail(error.to_string());
            }
        });
        self.0.threads.lock().push(thread.map_err(Error::new)?);
        Ok(())
    }

    /// Starts the dispatcher and the other tasks. It must be called inside a tokio runtime.
    pub fn start_tasks(&self) {
        let runtime = self.clone();
        tokio::spawn(async move {
            let Inner {
                turn_pacer,
                write_pacer,
                ..
            } = &*runtime.0;
            tokio::select! {
                () = runtime.clone().run_dispatcher() => {}
                never = turn_pacer.run() => match never {},
                never = write_pacer.run() => match never {},
            }
            turn_pacer.release_all();
            write_pacer.release_all();
        });
        self.start_sys_topics();
        self.start_node();
    }

    /// Connects a client to the core and spawns its task, which holds `permit` while it runs.
    pub fn connect<S>(&self, stream: S, new: NewConnection<'_>, permit: impl Send + Unpin + 'static)
    where
        S: Transport + Send + 'static,
    {
        let mut state = self.lock();
        if state.is_replacing_core {
            return;
        }
        state.core.pulse();
        let key = (state.core).connect(new.connect, new.identity, new.peer);
        let mut input = state.core.input(new.connect.version);
        drop(state);
        input.offer(new.rest, |_| {});
        tokio::spawn(Pump::new(self.clone(), key, stream, input, permit));
    }

    /// Waits for a turn, if a crowd of clients is connecting at once.
    pub async fn await_turn(&self) {
        self.0.turn_pacer.turn().await;
    }

    /// What counts buffers against `limits.max_buffered`.
    pub fn memory(&self) -> Arc<Memory> {
        self.lock().core.memory().clone()
    }

    /// Waits until `reserve` finds room for input that the core does not see.
    pub async fn reserve(&self, reserve: impl Fn(&Arc<Memory>) -> Option<Charge>) -> Charge {
        let memory = self.memory();
        loop {
            match reserve(&memory) {
                Some(charge) => return charge,
                None => tokio::time::sleep(RESERVE_RETRY).await,
            }
        }
    }

    pub fn set_policy(&self, policy: Arc<Policy>) {
        self.lock().core.set_policy(policy);
    }

    pub fn set_history(&self, history: History) {
        self.lock().core.set_history(history);
    }

    /// Waits a few seconds for a cluster's answer to a reload. Returns whether that is in force, or
    /// `None` if there is no answer yet. It blocks.
    pub fn await_reload(&self, part: SharedPart) -> Option<bool> {
        for _ in 0..RELOAD_POLLS {
            if let Some(is_in_force) = self.lock_from_thread().core.is_in_force(part) {
                return Some(is_in_force);
            }
            thread::sleep(RELOAD_POLL);
        }
        None
    }

    /// A reader of the log, whose calls block. It is `None` while the data folder is closed.
    pub fn reader(&self) -> Option<Reader> {
        self.0.reader.lock().clone()
    }

    pub fn is_healthy(&self) -> bool {
        let state = self.lock();
        !self.has_failed() && !state.is_stopping && state.core.is_member()
    }

    fn has_failed(&self) -> bool {
        self.0.failure.borrow().is_some()
    }

    /// Fails the broker, so that nothing more is written or acknowledged. The first cause is kept.
    fn fail(&self, cause: String) {
        (self.0.failure).send_modify(|failure| _ = failure.get_or_insert(cause));
    }

    /// Resolves with the cause once the broker can no longer keep its promises.
    pub async fn failed(&self) -> String {
        let mut failure = self.0.failure.subscribe();
        let cause = failure.wait_for(Option::is_some).await;
        (cause.ok().and_then(|cause| cause.clone())).expect("we hold the sender")
    }

    /// Closes every connection without publishing its will, flushes the log and frees its folder.
    pub async fn shutdown(&self) -> Result<(), String> {
        self.stop_node().await;
        self.stop_threads().await?;
        self.lock().has_ended = true;
        if self.lock().core.has_connections() {
            let _stragglers =
                tokio::time::timeout(DISCONNECT_GRACE, self.0.all_closed.notified()).await;
        }
        self.lock().core.drop_connections();
        self.0.wake_dispatcher.notify_one();
        self.0.failure.borrow().clone().map_or(Ok(()), Err)
    }

    async fn stop_threads(&self) -> Result<(), String> {
        {
            let mut state = self.lock();
            state.is_stopping = true;
            state.core.stop();
        }
        for thread in [
            &self.0.wake_writer,
            &self.0.wake_compactor,
            &self.0.wake_reader,
            &self.0.wake_scripts,
        ] {
            thread.notify_all();
        }
        let threads = std::mem::take(&mut *self.0.threads.lock());
        // A panic in one of the threads has already been reported as the failure.
        let join = move || threads.into_iter().for_each(|thread| drop(thread.join()));
        (tokio::task::spawn_blocking(join).await).map_err(|error| error.to_string())?;
        self.0.reader.lock().take();
        Ok(())
    }
}

/// Fails the broker on a panic, since a half-applied command must never reach the disk.
struct FailOnPanic<'a>(&'a Runtime);

impl Drop for FailOnPanic<'_> {
    #[inline]
    fn drop(&mut self) {
        if thread::panicking() {
            self.0
                .fail("an internal error stopped the broker: please report the panic above".into());
        }
    }
}
