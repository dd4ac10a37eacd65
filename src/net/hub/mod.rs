//! The core behind its lock, with the tasks and threads that drive it.
//!
//! Each connection has a task (`pump`), and one more task keeps time (`dispatcher`). Threads do
//! what blocks on the disk (`writer`, `keeper`, `readers`) and run `scripts`. None does either
//! while it holds the lock. In a `cluster`, a further task talks to NATS.

mod cluster;
mod dispatcher;
mod keeper;
mod lock;
mod monitoring;
mod pump;
mod readers;
mod requests;
mod scheduling;
#[cfg(feature = "scripts")]
mod scripts;
mod writer;

use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use prometheus_client::metrics::histogram::Histogram;
use tokio::sync::{Notify, watch};

use super::tcp::Transport;
use crate::Error;
use crate::auth::{Identity, Policy};
use crate::broker::{Binding, Core, Recovery};
use crate::config::{Config, SyncMode};
use crate::log::{self, Folder, Keeper, Reader, Writer};
use crate::mqtt::Connect;
use cluster::Role;
use lock::{Clock, State, wall_ms};
use pump::Pump;

const READER_THREADS: usize = 2;
/// How long clients have, at shutdown, to take their last acknowledgements.
const FAREWELL: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct Hub(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    clock: Clock,
    syncs: Histogram,
    wake_dispatcher: Notify,
    wake_appender: Notify,
    // Each of these goes with `state`.
    wake_writer: Condvar,
    wake_keeper: Condvar,
    wake_reader: Condvar,
    wake_scripts: Condvar,
    /// Taken at shutdown, since it keeps the data folder locked.
    reader: Mutex<Option<Reader>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
    role: Mutex<Role>,
    /// During shutdown: the last connection's task has ended.
    all_closed: Notify,
    failure: watch::Sender<Option<String>>,
}

/// A client whose CONNECT has been read, and whose login has been checked.
pub struct Arrival<'a> {
    pub connect: &'a Connect<'a>,
    pub identity: Identity,
    pub peer: SocketAddr,
    /// What it sent after CONNECT.
    pub rest: &'a [u8],
}

impl Hub {
    /// A lone broker recovers its data folder here, which blocks, and starts the disk's threads.
    pub fn open(config: &Config, policy: Arc<Policy>) -> Result<Self, Error> {
        if let Some(settings) = &config.cluster {
            return Self::open_node(config, settings, policy);
        }
        let folder = Arc::new(Folder::open(&config.data_dir).map_err(Error::new)?);
        let mut recovery = Recovery::new(config, policy, RandomState::new().hash_one(()));
        let mut is_a_nodes = false;
        let opened = log::open(folder, log::Options::new(config), wall_ms(), |it| {
            // Stopping here keeps the log from starting a segment that the stream knows nothing of.
            is_a_nodes = Binding::of(&it).is_some();
            match is_a_nodes {
                true => Err(log::codec::Malformed),
                false => recovery.visit(it),
            }
        });
        if is_a_nodes {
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
        let hub = Self::new(core, clock);
        hub.start_threads(log.writer, log.reader, log.keeper, config.storage.sync)?;
        Ok(hub)
    }

    fn new(core: Core, clock: u64) -> Self {
        Self(Arc::new(Shared {
            clock: Clock::starting_at(clock),
            state: Mutex::new(State::new(core)),
            syncs: super::monitor::sync_histogram(),
            wake_dispatcher: Notify::new(),
            wake_appender: Notify::new(),
            wake_writer: Condvar::new(),
            wake_keeper: Condvar::new(),
            wake_reader: Condvar::new(),
            wake_scripts: Condvar::new(),
            reader: Mutex::default(),
            threads: Mutex::default(),
            role: Mutex::new(Role::Lone),
            all_closed: Notify::new(),
            failure: watch::Sender::new(None),
        }))
    }

    fn start_threads(
        &self,
        writer: Writer,
        reader: Reader,
        keeper: Keeper,
        sync_mode: SyncMode,
    ) -> Result<(), Error> {
        self.spawn("writer", move |hub| hub.run_writer(writer, sync_mode))?;
        self.spawn("keeper", move |hub| hub.run_keeper(keeper))?;
        for _ in 0..READER_THREADS {
            let reader = reader.clone();
            self.spawn("reader", move |hub| hub.run_reader(&reader))?;
        }
        *self.0.reader.lock() = Some(reader);
        #[cfg(feature = "scripts")]
        self.spawn_script_threads()?;
        Ok(())
    }

    fn spawn(
        &self,
        name: &str,
        work: impl FnOnce(&Self) -> Result<(), log::Error> + Send + 'static,
    ) -> Result<(), Error> {
        self.spawn_as(thread::Builder::new(), name, work)
    }

    fn spawn_as(
        &self,
        builder: thread::Builder,
        name: &str,
        work: impl FnOnce(&Self) -> Result<(), log::Error> + Send + 'static,
    ) -> Result<(), Error> {
        let hub = self.clone();
        let thread = builder.name(format!("caddis-{name}")).spawn(move || {
            let _fails_on_panic = FailOnPanic(&hub);
            if let Err(error) = work(&hub) {
                hub.fail(error.to_string());
            }
        });
        self.0.threads.lock().push(thread.map_err(Error::new)?);
        Ok(())
    }

    /// Must be called inside the runtime.
    pub fn start_timers(&self) {
        tokio::spawn(self.clone().run_dispatcher());
        self.start_sys_topics();
        self.start_node();
    }

    /// Spawns the connection's task, which holds `permit` for as long as it runs.
    pub fn serve<S>(&self, stream: S, arrival: Arrival<'_>, permit: impl Send + Unpin + 'static)
    where
        S: Transport + Send + 'static,
    {
        let mut state = self.lock();
        if state.is_replacing_core {
            return;
        }
        state.core.pulse();
        let key = (state.core).connect(arrival.connect, arrival.identity, arrival.peer);
        drop(state);
        tokio::spawn(Pump::new(self.clone(), key, stream, arrival.rest, permit));
    }

    pub fn set_policy(&self, policy: Arc<Policy>) {
        self.lock().core.set_policy(policy);
    }

    /// For reads of the log, which block. `None` while the data folder is closed.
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

    /// From now on nothing is written or acknowledged. The first cause is the one reported.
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
            let _stragglers = tokio::time::timeout(FAREWELL, self.0.all_closed.notified()).await;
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
            &self.0.wake_keeper,
            &self.0.wake_reader,
            &self.0.wake_scripts,
        ] {
            thread.notify_all();
        }
        let threads = std::mem::take(&mut *self.0.threads.lock());
        // A panic in one of them has been reported as the failure.
        let join = move || threads.into_iter().for_each(|thread| drop(thread.join()));
        (tokio::task::spawn_blocking(join).await).map_err(|error| error.to_string())?;
        self.0.reader.lock().take();
        Ok(())
    }
}

/// A panic may have left a command half applied, which must never reach the disk.
struct FailOnPanic<'a>(&'a Hub);

impl Drop for FailOnPanic<'_> {
    #[inline]
    fn drop(&mut self) {
        if thread::panicking() {
            self.0
                .fail("an internal error stopped the broker: please report the panic above".into());
        }
    }
}
