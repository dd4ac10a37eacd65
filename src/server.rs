//! Starting and stopping a broker.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::timeout;
use tokio_rustls::rustls::ServerConfig;

use crate::auth::{Authenticator, Policy};
use crate::net::door::{Door, Lobby};
use crate::net::hub::Hub;
use crate::net::reload::Reloader;
use crate::net::socket::{self, Reserved};
use crate::net::tls;
use crate::{Config, Error, cluster};

/// How long HTTP clients have, at shutdown, to take the answers that they are owed.
const HTTP_DRAIN: Duration = Duration::from_secs(2);

/// A running broker. End it with [`Server::shutdown`]: dropping it only closes its listeners.
pub struct Server {
    lobby: Arc<Lobby>,
    listeners: Vec<(&'static str, SocketAddr)>,
    acceptors: JoinSet<()>,
    reload: SyncSender<()>,
}

impl Server {
    /// Recovers the data folder and then starts to accept connections, on the current runtime.
    ///
    /// A node of a cluster listens at once, and turns clients away until it has joined.
    pub async fn start(config: Config) -> Result<Self, Error> {
        let prepared = spawn_blocking(|| Prepared::new(config));
        let prepared = prepared.await.map_err(Error::new)??;
        let hub = prepared.lobby.hub.clone();
        let started = prepared.open_doors();
        if started.is_err() {
            // Frees the data folder for another try. The first error is the one to report.
            let _ = hub.shutdown().await;
        }
        started
    }

    /// Each listening socket's scheme (`mqtt`, `mqtts`, `http` or `https`) and bound address.
    pub fn listeners(&self) -> impl Iterator<Item = (&'static str, SocketAddr)> {
        self.listeners.iter().copied()
    }

    /// The first address with this scheme.
    pub fn address(&self, scheme: &str) -> Option<SocketAddr> {
        let found = self.listeners().find(|listener| listener.0 == scheme);
        found.map(|(_, address)| address)
    }

    /// Reads certificates, passwords and the ACL again without waiting to see them change.
    pub(crate) fn reload(&self) {
        let _one_is_already_due = self.reload.try_send(());
    }

    /// Resolves if the broker can no longer keep its promises, as after a failed write to disk.
    pub async fn failed(&self) -> Error {
        Error::new(self.lobby.hub.failed().await)
    }

    /// Closes every connection, without publishing wills, and flushes everything to disk.
    pub async fn shutdown(mut self) -> Result<(), Error> {
        self.acceptors.shutdown().await;
        self.lobby.stopping.send_replace(true);
        let flushed = self.lobby.hub.shutdown().await;
        let _stragglers = timeout(HTTP_DRAIN, self.lobby.stopping.closed()).await;
        flushed.map_err(Error::new)
    }
}

/// The contents of the files that a configuration names.
pub(crate) struct Files {
    policy: Arc<Policy>,
    /// For each listener.
    tls: Vec<Option<Arc<ServerConfig>>>,
}

impl Files {
    /// Finds every fault that can be found without a port or the data folder.
    pub(crate) fn check_and_load(config: &Config) -> Result<Self, Error> {
        config.validate().map_err(Error::new)?;
        let policy = Policy::load(config.auth.as_ref()).map_err(Error::new)?;
        if let Some(settings) = &config.cluster {
            cluster::connect_options(settings).map_err(Error::new)?;
        }
        let listeners = config.listeners.iter();
        let tls = listeners.map(|listener| listener.tls.as_ref().map(tls::load).transpose());
        Ok(Self {
            policy: Arc::new(policy),
            tls: tls.collect::<Result<_, _>>().map_err(Error::new)?,
        })
    }
}

/// A broker that has done all of its start that blocks.
struct Prepared {
    config: Config,
    files: Files,
    reloader: Reloader,
    /// For each listener.
    sockets: Vec<Vec<Reserved>>,
    lobby: Arc<Lobby>,
}

impl Prepared {
    /// Recovery comes last, so that a mistake is reported at once and leaves no data folder behind.
    fn new(config: Config) -> Result<Self, Error> {
        let reloader = Reloader::new(&config);
        let files = Files::check_and_load(&config)?;
        let authenticator = Authenticator::new(Arc::clone(&files.policy))
            .map_err(|_| Error::new("the system has no source of randomness"))?;
        let listeners = &config.listeners;
        let sockets = listeners.iter().map(|l| socket::reserve(l.bind, listeners));
        let sockets = sockets.collect::<Result<_, _>>().map_err(Error::new)?;
        let hub = Hub::open(&config, Arc::clone(&files.policy)).map_err(Error::new)?;
        Ok(Self {
            lobby: Arc::new(Lobby::new(hub, authenticator, config.limits.clone())),
            config,
            files,
            reloader,
            sockets,
        })
    }

    fn open_doors(self) -> Result<Server, Error> {
        let lobby = self.lobby;
        let doors = self.config.listeners.into_iter().zip(self.files.tls);
        let doors: Vec<_> = doors
            .map(|(listener, tls)| Arc::new(Door::new(Arc::clone(&lobby), listener, tls)))
            .collect();

        lobby.hub.start_timers();
        let (mut listeners, mut acceptors) = (Vec::new(), JoinSet::new());
        for (door, sockets) in doors.iter().zip(self.sockets) {
            for reserved in sockets {
                listeners.push((door.listener.scheme(), reserved.address));
                let socket = reserved.listen().map_err(Error::new)?;
                acceptors.spawn(Arc::clone(door).accept_all(socket));
            }
        }

        let (reload, requests) = mpsc::sync_channel(1);
        let (reloader, shared) = (self.reloader, Arc::clone(&lobby));
        std::thread::Builder::new()
            .name("caddis-reload".to_owned())
            .spawn(move || reloader.run(&shared, &doors, &requests))
            .map_err(Error::new)?;
        Ok(Server {
            lobby,
            listeners,
            acceptors,
            reload,
        })
    }
}
