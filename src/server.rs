//! Starting and stopping a broker.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{sleep, timeout};

use crate::auth::{Authenticator, ExternalSources, Policy};
use crate::bridge::Supervisor;
use crate::client::tls::TlsPaths;
use crate::net::acceptor::{Acceptor, ServerContext};
use crate::net::reload::Reloader;
use crate::net::socket::{self, Reserved};
use crate::net::tls::ListenerTls;
use crate::runtime::Runtime;
use crate::{Config, Error, cluster};

/// How long HTTP clients have, at shutdown, to take the answers that they are owed.
const HTTP_DRAIN: Duration = Duration::from_secs(2);
const JOIN_POLL: Duration = Duration::from_millis(100);

/// A running broker. End it with [`Server::shutdown`]: dropping it only closes its listeners.
pub struct Server {
    context: Arc<ServerContext>,
    listeners: Vec<(&'static str, SocketAddr)>,
    accept_tasks: JoinSet<()>,
    reload: SyncSender<()>,
    bridges: Supervisor,
}

impl Server {
    /// Recovers the data folder and then starts to accept connections, on the current runtime.
    ///
    /// A node of a cluster listens at once, and turns clients away until it has joined.
    pub async fn start(config: Config) -> Result<Self, Error> {
        let prepared = spawn_blocking(|| Prepared::new(config));
        let prepared = prepared.await.map_err(Error::new)??;
        let runtime = prepared.context.runtime.clone();
        let started = prepared.listen();
        if started.is_err() {
            // Frees the data folder for another try. The first error is the one to report.
            let _ = runtime.shutdown().await;
        }
        started
    }

    /// Each listening TCP socket's scheme (`mqtt`, `mqtts`, `http` or `https`) and bound address.
    pub fn listeners(&self) -> impl Iterator<Item = (&'static str, SocketAddr)> {
        self.listeners.iter().copied()
    }

    /// The first address with this scheme.
    pub fn address(&self, scheme: &str) -> Option<SocketAddr> {
        let found = self.listeners().find(|listener| listener.0 == scheme);
        found.map(|(_, address)| address)
    }

    /// Reads `[history]`, bridges, certificates, passwords and the ACL again, without waiting to see them change.
    pub(crate) fn reload(&self) {
        let _one_is_already_due = self.reload.try_send(());
    }

    /// Resolves once clients are served: at once alone, and in a cluster when this node has joined.
    pub(crate) async fn serving(&self) {
        while !self.context.runtime.is_healthy() {
            sleep(JOIN_POLL).await;
        }
    }

    /// Resolves if the broker can no longer keep its promises, as after a failed write to disk.
    pub async fn failed(&self) -> Error {
        Error::new(self.context.runtime.failed().await)
    }

    /// Closes every connection, without publishing wills, and flushes everything to disk.
    pub async fn shutdown(mut self) -> Result<(), Error> {
        self.accept_tasks.shutdown().await;
        self.bridges.stop().await;
        self.context.stopping.send_replace(true);
        let flushed = self.context.runtime.shutdown().await;
        let _stragglers = timeout(HTTP_DRAIN, self.context.stopping.closed()).await;
        flushed.map_err(Error::new)
    }
}

/// The contents of the files that a configuration names.
pub(crate) struct ConfigFiles {
    policy: Arc<Policy>,
    external: ExternalSources,
    /// The TLS settings of each listener.
    tls: Vec<Option<ListenerTls>>,
}

impl ConfigFiles {
    /// Finds every fault that can be found without a port or the data folder.
    pub(crate) fn check_and_load(config: &Config) -> Result<Self, Error> {
        config.validate().map_err(Error::new)?;
        config.history.warn_of_idle_rules();
        config.warn_of_open_proxies();
        let policy = Policy::load(config).map_err(Error::new)?;
        if let Some(settings) = &config.cluster {
            cluster::connect_options(settings).map_err(Error::new)?;
        }
        for bridge in &config.bridges {
            bridge.read_password().map_err(Error::new)?;
            TlsPaths::from(&bridge.tls).load().map_err(Error::new)?;
        }
        let listeners = config.listeners.iter();
        let tls =
            listeners.map(|listener| listener.tls.as_ref().map(ListenerTls::load).transpose());
        Ok(Self {
            policy: Arc::new(policy),
            external: ExternalSources::load(config.auth.as_ref()).map_err(Error::new)?,
            tls: tls.collect::<Result<_, _>>().map_err(Error::new)?,
        })
    }
}

/// A broker that has finished the blocking part of its start.
struct Prepared {
    config: Config,
    files: ConfigFiles,
    reloader: Reloader,
    /// The sockets of each listener.
    sockets: Vec<Vec<Reserved>>,
    context: Arc<ServerContext>,
}

impl Prepared {
    /// Recovery comes last, so that a mistake is reported at once and leaves no data folder behind.
    fn new(config: Config) -> Result<Self, Error> {
        let reloader = Reloader::new(&config);
        let mut files = ConfigFiles::check_and_load(&config)?;
        let external = std::mem::take(&mut files.external);
        let authenticator = Authenticator::new(Arc::clone(&files.policy), external);
        let listeners = &config.listeners;
        let sockets = listeners
            .iter()
            .map(|l| socket::reserve(&l.bind, listeners));
        let sockets = sockets.collect::<Result<_, _>>().map_err(Error::new)?;
        let runtime = Runtime::open(&config, Arc::clone(&files.policy)).map_err(Error::new)?;
        let context = ServerContext::new(runtime, authenticator, config.limits.clone());
        Ok(Self {
            context: Arc::new(context),
            config,
            files,
            reloader,
            sockets,
        })
    }

    fn listen(self) -> Result<Server, Error> {
        let context = self.context;
        let acceptors = self.config.listeners.into_iter().zip(self.files.tls);
        let acceptors: Vec<_> = acceptors
            .map(|(listener, tls)| Arc::new(Acceptor::new(Arc::clone(&context), listener, tls)))
            .collect();

        context.runtime.start_tasks();
        let (mut listeners, mut accept_tasks) = (Vec::new(), JoinSet::new());
        for (acceptor, sockets) in acceptors.iter().zip(self.sockets) {
            for reserved in sockets {
                let scheme = acceptor.listener.scheme();
                listeners.extend(reserved.address().map(|address| (scheme, address)));
                let socket = reserved.listen().map_err(Error::new)?;
                accept_tasks.spawn(Arc::clone(acceptor).accept_all(socket));
            }
        }

        accept_tasks.spawn(Arc::clone(&context).refresh_token_keys());

        let (reload, requests) = mpsc::sync_channel(1);
        let (mut reloader, shared) = (self.reloader, Arc::clone(&context));
        let bridges = Supervisor::start(context.runtime.clone(), self.config.bridges);
        reloader.bridges = Some(bridges.settings());
        std::thread::Builder::new()
            .name("caddis-reload".to_owned())
            .spawn(move || reloader.run(&shared, &acceptors, &requests))
            .map_err(Error::new)?;
        Ok(Server {
            context,
            listeners,
            accept_tasks,
            reload,
            bridges,
        })
    }
}
