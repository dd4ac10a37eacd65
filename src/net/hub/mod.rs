//! The core behind its lock, with the tasks and threads that drive it.
//!
//! Each connection has a task (`pump`), and one more task keeps time (`dispatcher`). Threads do
//! what blocks on the disk (`writer`, `keeper`, `readers`) and run `scripts`. None does either
//! while it holds the lock.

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
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{Notify, watch};

use crate::Error;
use crate::auth::{Identity, Policy};
use crate::broker::Recovery;
use crate::config::Config;
use crate::log::{self, Folder, Reader};
use crate::mqtt::Connect;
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
    // Each of these goes with `state`.
    wake_writer: Condvar,
    wake_keeper: Condvar,
    wake_reader: Condvar,
    wake_scripts: Condvar,
    /// Taken at shutdown, since it keeps the data folder locked.
    reader: Mutex<Option<Reader>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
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
    /// Recovers the data folder, which blocks, and starts the disk's threads.
    pub fn open(config: &Config, policy: Arc<Policy>) -> Result<Self, Error> {
        let folder = Folder::open(&config.data_dir).map_err(Error::new)?;
        let options = log::Options {
            history_max_size: config.history.max_size,
            history_max_age: config.history.max_age,
            max_size: config.storage.max_size,
            is_refilled: false,
        };
        let mut recovery = Recovery::new(config, policy, RandomState::new().hash_one(()));
        let opened = log::open(Arc::new(folder), options, wall_ms(), |it| {
            recovery.visit(it)
        });
        let mut log = opened.map_err(Error::new)?;
        let mut core = recovery.finish(log.journal, wall_ms());
        core.set_full(log.writer.space() == log::Space::Full);

        let hub = Self(Arc::new(Shared {
            clock: Clock::starting_at(core.now().clock),
            state: Mutex::new(State::new(core)),
            syncs: super::monitor::sync_histogram(),
            wake_dispatcher: Notify::new(),
            wake_writer: Condvar::new(),
            wake_keeper: Condvar::new(),
            wake_reader: Condvar::new(),
            wake_scripts: Condvar::new(),
            reader: Mutex::new(Some(log.reader.clone())),
            threads: Mutex::default(),
            all_closed: Notify::new(),
            failure: watch::Sender::new(None),
        }));
        let sync_mode = config.storage.sync;
        hub.spawn("writer", move |hub| hub.run_writer(log.writer, sync_mode))?;
        hub.spawn("keeper", move |hub| hub.run_keeper(log.keeper))?;
        for _ in 0..READER_THREADS {
            let reader = log.reader.clone();
            hub.spawn("reader", move |hub| hub.run_reader(&reader))?;
        }
        #[cfg(feature = "scripts")]
        hub.spawn_script_threads()?;
        Ok(hub)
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
    }

    /// Spawns the connection's task, which holds `permit` for as long as it runs.
    pub fn serve<S>(&self, stream: S, arrival: Arrival<'_>, permit: impl Send + Unpin + 'static)
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let key = self
            .lock()
            .core
            .connect(arrival.connect, arrival.identity, arrival.peer);

        tokio::spawn(Pump::new(self.clone(), key, stream, arrival.rest, permit));
    }

    pub fn set_policy(&self, policy: Arc<Policy>) {
        self.lock().core.set_policy(policy);
    }

    /// For reads of the log, which block. `None` after shutdown.
    pub fn reader(&self) -> Option<Reader> {
        self.0.reader.lock().clone()
    }

    pub fn is_healthy(&self) -> bool {
        !self.has_failed() && !self.0.state.lock().is_stopping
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

        if self.lock().core.has_connections() {
            let _stragglers = tokio::time::timeout(FAREWELL, self.0.all_closed.notified()).await;
        }
        self.lock().core.drop_connections();
        self.0.wake_dispatcher.notify_one();
        self.0.failure.borrow().clone().map_or(Ok(()), Err)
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
