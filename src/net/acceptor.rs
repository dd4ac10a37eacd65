//! Accepting connections on a listener, and taking them through TLS.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use rustix::process::{Resource, getrlimit};
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::{debug, error, warn};

use super::client_socket::ClientSocket;
use super::limiter::{self, ConnectionLimiter, OverLimit, Permit};
use super::order::{AcceptOrder, AcceptPosition};
use super::socket::Listening;
use super::stream::ClientStream;
use super::throttle::Throttle;
use super::timeout::TimeLimit;
use super::tls::ListenerTls;
use super::{handshake, http, proxy};
use crate::auth::{Authenticator, Credentials, Identity, LoginError, LoginOrigin};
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

    /// Keeps the keys from `auth.jwt.jwks_url` fresh, until it is cancelled.
    pub(crate) async fn refresh_token_keys(self: Arc<Self>) {
        self.authenticator.refresh_token_keys().await;
    }
}

/// Accepts the connections of one configured listener.
pub(crate) struct Acceptor {
    pub(super) context: Arc<ServerContext>,
    pub listener: Listener,
    pub(super) tls: Option<ListenerTls>,
}

impl Acceptor {
    pub(crate) fn new(
        context: Arc<ServerContext>,
        listener: Listener,
        tls: Option<ListenerTls>,
    ) -> Self {
        Self {
            context,
            listener,
            tls,
        }
    }

    /// Accepts connections until it is cancelled.
    pub(crate) async fn accept_all(self: Arc<Self>, socket: Listening) {
        let mut is_starved = false;
        loop {
            match socket.accept().await {
                Ok((stream, address)) => {
                    is_starved = false;
                    self.admit(stream, address);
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

    fn admit(self: &Arc<Self>, stream: ClientSocket, address: SocketAddr) {
        let mut accepted = Accepted {
            acceptor: Arc::clone(self),
            address,
            certified: None,
            over_limit: None,
        };
        let is_proxy = self.listener.trusted_proxies.contains(address.ip());
        if self.listener.proxy_protocol && !is_proxy {
            return accepted.log_refusal(None, None, proxy::UNTRUSTED);
        }
        let Some(permit) = accepted.take_permit((!is_proxy).then(|| address.ip())) else {
            return accepted.log_limit();
        };
        let position =
            (self.listener.protocol == Protocol::Mqtt).then(|| self.context.order.join());
        match position {
            // Plain MQTT has its own kind of task, which is smaller than that for TLS and HTTP.
            Some(position) if self.tls.is_none() && !is_proxy => {
                let (stream, time) = (ClientStream::Plain(stream), accepted.time_limit());
                tokio::spawn(handshake::run(accepted, stream, permit, time, position));
            }
            _ => drop(tokio::spawn(accepted.enter(stream, permit, position))),
        }
    }
}

/// A connection that has been accepted, and has not proved who it is.
#[derive(Clone)]
pub(super) struct Accepted {
    pub acceptor: Arc<Acceptor>,
    /// The client's own address, once any trusted proxy has given it.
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

    /// Counts the connection against the limits. If it is over one, it gets a permit only to be told
    /// so, or none if too many are being told already.
    pub(super) fn take_permit(&mut self, address: Option<IpAddr>) -> Option<Permit> {
        match self.context().limiter.admit(address) {
            Ok(permit) => Some(permit),
            Err(OverLimit { cause, permit }) => {
                self.over_limit = Some(cause);
                permit
            }
        }
    }

    fn log_limit(&self) {
        self.log_refusal(None, None, self.over_limit.unwrap_or_default());
    }

    /// Reads any PROXY header, and runs TLS and then MQTT or HTTP. Only a connection to an MQTT
    /// listener has a `position`.
    async fn enter(
        mut self,
        mut socket: ClientSocket,
        mut permit: Permit,
        position: Option<AcceptPosition>,
    ) {
        let (acceptor, mut time) = (Arc::clone(&self.acceptor), self.time_limit());
        if acceptor.listener.proxy_protocol {
            socket.is_at_start = false;
            let reading = proxy::read_header(&mut socket);
            let waited = self.wait_for("PROXY header", reading, &mut time, position.as_ref());
            let Some(client) = waited.await else { return };
            socket.is_at_start = true;
            self.address = client.unwrap_or(self.address);
            drop(permit);
            permit = match self.take_permit(Some(self.address.ip())) {
                Some(permit) => permit,
                None => return self.log_limit(),
            };
            if self.over_limit.is_some() {
                time = self.time_limit();
            }
        }
        let stream = match &acceptor.tls {
            None => ClientStream::Plain(socket),
            Some(tls) => {
                // The handshake is boxed, so that the task does not keep its size afterwards.
                let accepting = Box::pin(tls.accept(socket));
                let waited =
                    self.wait_for("TLS handshake", accepting, &mut time, position.as_ref());
                let Some((secured, user)) = waited.await else {
                    return;
                };
                self.certified = user.map(Identity::Certificate);
                ClientStream::Tls(secured)
            }
        };
        match position {
            Some(position) => handshake::run(self, stream, permit, time, position).await,
            None => http::serve(self, stream, permit).await,
        }
    }

    /// Runs a step that waits for the client, and logs why if it fails.
    async fn wait_for<T>(
        &self,
        what: &str,
        step: impl Future<Output = io::Result<T>>,
        time: &mut TimeLimit,
        position: Option<&AcceptPosition>,
    ) -> Option<T> {
        let step = pin!(step);
        let outcome = match position {
            Some(position) => time.run(pin!(position.read(step))).await,
            None => time.run(step).await,
        };
        match outcome {
            Some(Ok(done)) => return Some(done),
            Some(Err(error)) if is_disconnect(&error) => self.log_disconnect(&error),
            Some(Err(error)) => self.log_refusal(None, None, &error.to_string()),
            None => {
                let cause = format!("no {what} in time (limits.connect_timeout)");
                self.log_refusal(None, None, &cause);
            }
        }
        None
    }

    /// Authenticates the client. A certificate settles who it is, whatever else it presents.
    pub(super) async fn identify(
        &self,
        presented: Credentials<'_>,
    ) -> Result<Identity, AuthFailure> {
        if let Some(identity) = &self.certified {
            return Ok(identity.clone());
        }
        let (context, address) = (self.context(), self.address.ip());
        let from = LoginOrigin {
            address,
            network: limiter::source(address),
        };
        let login = context
            .authenticator
            .log_in(presented, from, &context.runtime);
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
