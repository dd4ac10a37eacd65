//! Accepting connections on a listener, and taking them through TLS.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use parking_lot::RwLock;
use rustix::process::{Resource, getrlimit};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tracing::{debug, error, warn};

use super::gate::{self, Gate, OverLimit, Permit};
use super::hub::Hub;
use super::order::{AcceptOrder, Position};
use super::stream::Stream;
use super::tcp::Tcp;
use super::throttle::Throttle;
use super::timeout::TimeLimit;
use super::{handshake, http, tls};
use crate::auth::{Authenticator, Credentials, Identity, LoginError};
use crate::config::{Limits, Listener, Protocol};

/// How long a connection that is over a limit is kept, to be told so.
const REFUSAL_TIME: Duration = Duration::from_secs(2);

/// The pause after `accept` fails for want of descriptors or memory. Clients wait in the backlog.
const ACCEPT_RETRY: Duration = Duration::from_millis(250);

/// What all listeners share.
pub(crate) struct Lobby {
    pub hub: Hub,
    pub(super) authenticator: Authenticator,
    pub(super) limits: Limits,
    pub(super) router: Router,
    /// Turns true at shutdown. Each HTTP connection holds a receiver until it ends.
    pub stopping: watch::Sender<bool>,
    pub(super) order: Arc<AcceptOrder>,
    gate: Arc<Gate>,
    refusals: Throttle,
}

impl Lobby {
    pub(crate) fn new(hub: Hub, authenticator: Authenticator, limits: Limits) -> Self {
        let max_open_files = getrlimit(Resource::Nofile).current;
        let max_open_files = max_open_files.and_then(|limit| usize::try_from(limit).ok());
        Self {
            router: http::router(&hub),
            gate: Arc::new(Gate::new(&limits, max_open_files.unwrap_or(usize::MAX))),
            order: Arc::default(),
            refusals: Throttle::new(),
            stopping: watch::Sender::new(false),
            hub,
            authenticator,
            limits,
        }
    }
}

/// One listener.
pub(crate) struct Door {
    pub(super) lobby: Arc<Lobby>,
    pub listener: Listener,
    /// Replaced when the listener's files change.
    pub(super) tls: Option<RwLock<Arc<ServerConfig>>>,
}

impl Door {
    pub(crate) fn new(
        lobby: Arc<Lobby>,
        listener: Listener,
        tls: Option<Arc<ServerConfig>>,
    ) -> Self {
        Self {
            lobby,
            listener,
            tls: tls.map(RwLock::new),
        }
    }

    /// Runs until it is cancelled.
    pub(crate) async fn accept_all(self: Arc<Self>, socket: TcpListener) {
        let mut is_starved = false;
        loop {
            match socket.accept().await {
                Ok((stream, address)) => {
                    is_starved = false;
                    self.admit(Tcp::new(stream), address);
                }
                Err(error) if has_left(&error) => {}
                Err(cause) => {
                    if !std::mem::replace(&mut is_starved, true) {
                        error!(listener = %self.listener.bind, %cause, "cannot accept connections");
                    }
                    sleep(ACCEPT_RETRY).await;
                }
            }
        }
    }

    fn admit(self: &Arc<Self>, stream: Tcp, address: SocketAddr) {
        let mut visitor = Visitor {
            door: Arc::clone(self),
            address: SocketAddr::new(address.ip().to_canonical(), address.port()),
            certified: None,
            over_limit: None,
        };
        let permit = match self.lobby.gate.admit(address.ip()) {
            Ok(permit) => permit,
            Err(OverLimit { cause, permit }) => {
                let Some(permit) = permit else {
                    return visitor.log_refusal(None, None, cause);
                };
                visitor.over_limit = Some(cause);
                permit
            }
        };
        let position = (self.listener.protocol == Protocol::Mqtt).then(|| self.lobby.order.join());
        match position {
            // A task of its own kind, which does not carry the size of TLS and HTTP.
            Some(position) if self.tls.is_none() => {
                let (stream, time) = (Stream::Plain(stream), visitor.time_limit());
                tokio::spawn(handshake::run(visitor, stream, permit, time, position));
            }
            _ => drop(tokio::spawn(visitor.enter(stream, permit, position))),
        }
    }
}

/// A connection that has not proved who it is.
pub(super) struct Visitor {
    pub door: Arc<Door>,
    pub address: SocketAddr,
    /// The user that its certificate names.
    certified: Option<Identity>,
    /// The limit that it must be told it is over.
    pub over_limit: Option<&'static str>,
}

/// Why a visitor has no identity.
pub(super) enum Unproven {
    Login(LoginError),
    /// A passing fault, which must not be reported as a wrong password.
    Busy,
}

impl Unproven {
    pub(super) fn as_str(&self) -> &'static str {
        match self {
            Self::Login(error) => error.as_str(),
            Self::Busy => "too many logins are waiting (limits.connect_timeout)",
        }
    }
}

impl Visitor {
    pub(super) fn lobby(&self) -> &Lobby {
        &self.door.lobby
    }

    /// How long the visitor has to say what it wants.
    pub(super) fn patience(&self) -> Duration {
        match (self.over_limit, self.lobby().limits.connect_timeout) {
            (Some(_), timeout) => timeout.min(REFUSAL_TIME),
            (None, timeout) => timeout,
        }
    }

    pub(super) fn time_limit(&self) -> TimeLimit {
        TimeLimit::new(self.patience())
    }

    /// Only a connection to an MQTT listener has a `position`.
    async fn enter(mut self, stream: Tcp, permit: Permit, position: Option<Position>) {
        let mut time = self.time_limit();
        let secured = {
            let securing = pin!(self.secure(stream));
            match &position {
                Some(position) => time.run(pin!(position.read(securing))).await,
                None => time.run(securing).await,
            }
        };
        let stream = match secured {
            Some(Ok(stream)) => stream,
            Some(Err(error)) if has_left(&error) => return self.log_departure(&error),
            Some(Err(error)) => {
                let cause = format!("TLS failed: {}", tls::explain(&error));
                return self.log_refusal(None, None, &cause);
            }
            None => {
                let cause = "no TLS handshake in time (limits.connect_timeout)";
                return self.log_refusal(None, None, cause);
            }
        };
        match position {
            Some(position) => handshake::run(self, stream, permit, time, position).await,
            None => http::serve(self, stream, permit).await,
        }
    }

    async fn secure(&mut self, stream: Tcp) -> io::Result<Stream> {
        let Some(config) = self.door.tls.as_ref().map(|tls| Arc::clone(&tls.read())) else {
            return Ok(Stream::Plain(stream));
        };
        let stream = Box::new(TlsAcceptor::from(config).accept(stream).await?);
        self.certified = tls::certified_user(stream.get_ref().1)?;
        Ok(Stream::Tls(stream))
    }

    /// A certificate settles who a client is, whatever else it presents.
    pub(super) async fn identify(&self, presented: Credentials<'_>) -> Result<Identity, Unproven> {
        if let Some(identity) = &self.certified {
            return Ok(identity.clone());
        }
        let from = gate::source(self.address.ip());
        let login = self.lobby().authenticator.log_in(presented, from);
        match self.time_limit().run(pin!(login)).await {
            Some(outcome) => outcome.map_err(Unproven::Login),
            None => Err(Unproven::Busy),
        }
    }

    pub(super) fn log_refusal(&self, client: Option<&str>, user: Option<&str>, cause: &str) {
        if self.lobby().refusals.allows_line() {
            let user = self.certified.as_ref().and_then(Identity::user).or(user);
            let [client, user] = [client, user].map(|name| name.map(shorten));
            warn!(peer = %self.address, client, user, cause, "refused a client");
        }
    }

    /// Health checks and port scans connect and leave all day, which is not worth a warning.
    pub(super) fn log_departure(&self, cause: &dyn std::error::Error) {
        debug!(peer = %self.address, %cause, "a client left before it had logged in");
    }
}

/// A stranger's names can be 64 KiB long.
fn shorten(name: &str) -> &str {
    &name[..name.floor_char_boundary(256)]
}

pub(super) fn has_left(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::UnexpectedEof
            | ErrorKind::ConnectionReset
            | ErrorKind::ConnectionAborted
            | ErrorKind::BrokenPipe
    )
}
