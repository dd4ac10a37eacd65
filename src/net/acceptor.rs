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

use super::limiter::{self, ConnectionLimiter, OverLimit, Permit};
use super::order::{AcceptOrder, AcceptPosition};
use super::stream::ClientStream;
use super::tcp::Tcp;
use super::throttle::Throttle;
use super::timeout::TimeLimit;
use super::{handshake, http, tls};
use crate::auth::{Authenticator, Credentials, Identity, LoginError};
use crate::config::{Limits, Listener, Protocol};
use crate::mqtt::{Connect, Reason};
use crate::runtime::Runtime;

/// How long a connection that is over a limit is kept, to be told so.
const REFUSAL_TIME: Duration = Duration::from_secs(2);

/// The pause after `accept` fails for want of descriptors or memory. Clients wait in the backlog.
const ACCEPT_RETRY: Duration = Duration::from_millis(250);

/// What all listeners share.
pub(crate) struct ServerContext {
    pub runtime: Runtime,
    pub(super) authenticator: Authenticator,
    pub(super) limits: Limits,
    pub(super) router: Router,
    /// Whether the broker is shutting down. Each HTTP connection holds a receiver until it ends.
    pub stopping: watch::Sender<bool>,
    pub(super) order: Arc<AcceptOrder>,
    limiter: Arc<ConnectionLimiter>,
    refusals: Throttle,
}

impl ServerContext {
    pub(crate) fn new(runtime: Runtime, authenticator: Authenticator, limits: Limits) -> Self {
        let max_open_files = getrlimit(Resource::Nofile).current;
        let max_open_files = max_open_files.and_then(|limit| usize::try_from(limit).ok());
        let max_open_files = max_open_files.unwrap_or(usize::MAX);
        Self {
            router: http::router(&runtime),
            limiter: Arc::new(ConnectionLimiter::new(&limits, max_open_files)),
            order: Arc::default(),
            refusals: Throttle::new(),
            stopping: watch::Sender::new(false),
            runtime,
            authenticator,
            limits,
        }
    }
}

/// Accepts the connections of one configured listener.
pub(crate) struct Acceptor {
    pub(super) context: Arc<ServerContext>,
    pub listener: Listener,
    /// The TLS settings, which are replaced when the listener's files change.
    pub(super) tls: Option<RwLock<Arc<ServerConfig>>>,
}

impl Acceptor {
    pub(crate) fn new(
        context: Arc<ServerContext>,
        listener: Listener,
        tls: Option<Arc<ServerConfig>>,
    ) -> Self {
        Self {
            context,
            listener,
            tls: tls.map(RwLock::new),
        }
    }

    /// Accepts connections until it is cancelled.
    pub(crate) async fn accept_all(self: Arc<Self>, socket: TcpListener) {
        let mut is_starved = false;
        loop {
            match socket.accept().await {
                Ok((stream, address)) => {
                    is_starved = false;
                    self.admit(Tcp::new(stream), address);
                }
                Err(error) if is_disconnect(&error) => {}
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
        let mut accepted = Accepted {
            acceptor: Arc::clone(self),
            address: SocketAddr::new(address.ip().to_canonical(), address.port()),
            certified: None,
            over_limit: None,
        };
        let permit = match self.context.limiter.admit(address.ip()) {
            Ok(permit) => permit,
            Err(OverLimit { cause, permit }) => {
                let Some(permit) = permit else {
                    return accepted.log_refusal(None, None, cause);
                };
                accepted.over_limit = Some(cause);
                permit
            }
        };
        let position =
            (self.listener.protocol == Protocol::Mqtt).then(|| self.context.order.join());
        match position {
            // Plain MQTT has its own kind of task, which is smaller than that for TLS and HTTP.
            Some(position) if self.tls.is_none() => {
                let (stream, time) = (ClientStream::Plain(stream), accepted.time_limit());
                tokio::spawn(handshake::run(accepted, stream, permit, time, position));
            }
            _ => drop(tokio::spawn(accepted.enter(stream, permit, position))),
        }
    }
}

/// A connection that has been accepted, and has not proved who it is.
pub(super) struct Accepted {
    pub acceptor: Arc<Acceptor>,
    pub address: SocketAddr,
    /// The user that the client's certificate names.
    certified: Option<Identity>,
    /// The limit that this connection exceeds, which its refusal will name.
    pub over_limit: Option<&'static str>,
}

/// Why a client could not be authenticated.
pub(super) enum AuthFailure {
    Login(LoginError),
    /// Too many logins are waiting. This must not be reported as a wrong password.
    Busy,
}

impl AuthFailure {
    pub(super) fn as_str(&self) -> &'static str {
        match self {
            Self::Login(error) => error.as_str(),
            Self::Busy => "too many logins are waiting (limits.connect_timeout)",
        }
    }
}

impl Accepted {
    pub(super) fn context(&self) -> &ServerContext {
        &self.acceptor.context
    }

    /// How long the broker waits for the client at each step.
    pub(super) fn max_wait(&self) -> Duration {
        match (self.over_limit, self.context().limits.connect_timeout) {
            (Some(_), timeout) => timeout.min(REFUSAL_TIME),
            (None, timeout) => timeout,
        }
    }

    pub(super) fn time_limit(&self) -> TimeLimit {
        TimeLimit::new(self.max_wait())
    }

    /// Runs TLS, and then MQTT or HTTP. Only a connection to an MQTT listener has a `position`.
    async fn enter(mut self, stream: Tcp, permit: Permit, position: Option<AcceptPosition>) {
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
            Some(Err(error)) if is_disconnect(&error) => return self.log_disconnect(&error),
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

    async fn secure(&mut self, stream: Tcp) -> io::Result<ClientStream> {
        let Some(tls) = &self.acceptor.tls else {
            return Ok(ClientStream::Plain(stream));
        };
        let config = Arc::clone(&tls.read());
        let mut stream = Box::new(TlsAcceptor::from(config).accept(stream).await?);
        stream.get_mut().1.set_buffer_limit(Some(tls::UNSENT_BYTES));
        self.certified = tls::certified_user(stream.get_ref().1)?;
        Ok(ClientStream::Tls(stream))
    }

    /// Authenticates the client. A certificate settles who it is, whatever else it presents.
    pub(super) async fn identify(
        &self,
        presented: Credentials<'_>,
    ) -> Result<Identity, AuthFailure> {
        if let Some(identity) = &self.certified {
            return Ok(identity.clone());
        }
        let from = limiter::source(self.address.ip());
        let login = self.context().authenticator.log_in(presented, from);
        match self.time_limit().run(pin!(login)).await {
            Some(outcome) => outcome.map_err(AuthFailure::Login),
            None => Err(AuthFailure::Busy),
        }
    }

    /// Tells the core of a CONNECT that goes no further, for the client's events and its trace.
    pub(super) fn note_refusal(&self, connect: &Connect<'_>, reason: Option<Reason>, cause: &str) {
        let certified = self.certified.as_ref().and_then(Identity::user);
        let user = certified.or(connect.user_name);
        let core = &mut self.context().runtime.lock().core;
        core.login_refused(connect, user, self.address, (reason, cause));
    }

    pub(super) fn log_refusal(&self, client: Option<&str>, user: Option<&str>, cause: &str) {
        if self.context().refusals.allows_line() {
            let user = self.certified.as_ref().and_then(Identity::user).or(user);
            let [client, user] = [client, user].map(|name| name.map(shorten));
            warn!(peer = %self.address, client, user, cause, "refused a client");
        }
    }

    /// Logs a client that left before its login. Health checks do so all day, so it is no warning.
    pub(super) fn log_disconnect(&self, cause: &dyn std::error::Error) {
        debug!(peer = %self.address, %cause, "a client left before it had logged in");
    }
}

/// Shortens a name for the log, since a client can send one of 64 KiB.
fn shorten(name: &str) -> &str {
    &name[..name.floor_char_boundary(256)]
}

pub(super) fn is_disconnect(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::UnexpectedEof
            | ErrorKind::ConnectionReset
            | ErrorKind::ConnectionAborted
            | ErrorKind::BrokenPipe
    )
}
