//! The connection to NATS, and calls to JetStream's API.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use async_nats::connection::State;
use async_nats::jetstream::context::RequestErrorKind;
use async_nats::jetstream::response::Response;
use async_nats::jetstream::stream::Info;
use async_nats::jetstream::{self, ErrorCode};
use async_nats::{Client, ConnectErrorKind, ConnectOptions, Event, ReconnectToServer, Statistics};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::choice::{Failure, ServerChoice, has_quorum};
use super::fault::{Fault, Retry};
use super::health::{Health, Service};
use crate::config::{Cluster, FileError, read_pem, read_text};

/// A request that reaches a server with no leader may never be answered.
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
/// The client drops a server after three missed pings, which is well within a node's lease.
const PING_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Nats {
    pub(super) client: Client,
    statistics: Arc<Statistics>,
    pub(super) jetstream: jetstream::Context,
    pub(super) settings: Cluster,
    pub(super) health: Arc<Health>,
    choice: Arc<Mutex<ServerChoice>>,
}

/// Reads the files that `settings` names.
pub fn connect_options(settings: &Cluster) -> Result<ConnectOptions, FileError> {
    let mut options = ConnectOptions::new()
        .name(format!("caddis {}", settings.node))
        .ping_interval(PING_INTERVAL)
        .connection_timeout(REQUEST_TIMEOUT)
        .reconnect_delay_callback(|tries| Duration::from_millis(20 * tries.min(25) as u64))
        .client_capacity(64)
        .event_callback(async |event| report(event));

    // The NATS client itself ignores a login in a URL.
    let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let mut addresses = settings.servers.iter().map(|server| &server.0);
    options = match addresses.find_map(|it| Some((it.username()?, it.password()))) {
        Some((user, Some(password))) => options.user_and_password(decode(user), decode(password)),
        Some((token, None)) => options.token(decode(token)),
        None => options,
    };
    if let Some(path) = &settings.credentials {
        options = options.credentials(&read_pem(path)?).map_err(|_| {
            FileError::new(
                path,
                "this is not a NATS credentials file with a JWT and a seed",
            )
        })?;
    }
    if let Some(tls) = &settings.tls {
        // The client reads these files at each handshake, and so picks up renewed ones.
        for path in [&tls.ca, &tls.cert, &tls.key].into_iter().flatten() {
            read_text(path)?;
        }
        options = options.require_tls(true);
        if let Some(ca) = &tls.ca {
            options = options.add_root_certificates(ca.clone());
        }
        if let (Some(cert), Some(key)) = (&tls.cert, &tls.key) {
            options = options.add_client_certificate(cert.clone(), key.clone());
        }
    }
    Ok(options)
}

/// By itself, the client may go back to the server that it has just left.
fn choosing(options: ConnectOptions, choice: Arc<Mutex<ServerChoice>>) -> ConnectOptions {
    options.reconnect_to_server_callback(move |servers, _| {
        let addresses = servers.iter().map(|it| &it.addr);
        let addresses = Vec::from_iter(addresses.map(|it| format!("{}:{}", it.host(), it.port())));
        let index = choice.lock().pick(&addresses, Instant::now());
        let addr = index.map(|index| servers[index].addr.clone());
        std::future::ready(addr.map(|addr| ReconnectToServer { addr, delay: None }))
    })
}

fn report(event: Event) {
    match event {
        Event::Connected => tracing::info!("connected to NATS"),
        Event::Disconnected => tracing::warn!("the connection to NATS is lost"),
        Event::ServerError(error) => tracing::warn!(cause = ?error.to_string(), "NATS objects"),
        other => tracing::debug!(event = ?other.to_string(), "NATS"),
    }
}

impl Nats {
    /// Connects, waiting as long as no server can be reached. The client then reconnects by itself.
    pub async fn connect(settings: &Cluster, health: &Arc<Health>) -> Result<Self, Fault> {
        let count = settings.servers.len();
        let choice = Arc::new(Mutex::new(ServerChoice::starting_at(fastrand::usize(
            ..count,
        ))));
        let (mut retry, mut untried) = (Retry::default(), count);
        loop {
            untried -= 1;
            match Self::try_connect(settings, health, &choice).await {
                Ok(nats) => return Ok(nats),
                Err(Fault::Transient(_)) if untried > 0 => {}
                Err(fault) => {
                    health.note_failure(Service::Calls, &fault.to_string(), Instant::now());
                    retry.back_off(fault).await?;
                    untried = count;
                }
            }
        }
    }

    async fn try_connect(
        settings: &Cluster,
        health: &Arc<Health>,
        choice: &Arc<Mutex<ServerChoice>>,
    ) -> Result<Self, Fault> {
        let servers = &settings.servers;
        let addresses: Vec<_> = servers.iter().map(|server| server.0.clone()).collect();
        let options = choosing(
            connect_options(settings).map_err(Fault::fatal)?,
            choice.clone(),
        );
        let client = (options.connect(addresses).await).map_err(|error| match error.kind() {
            ConnectErrorKind::Authentication | ConnectErrorKind::AuthorizationViolation => {
                Fault::Final(format!(
                    "NATS at {servers:?} refuses this node's credentials ({error}): check \
                     cluster.credentials, or the login in cluster.servers"
                ))
            }
            ConnectErrorKind::Tls => Fault::Transient(format!(
                "TLS with NATS at {servers:?} fails ({error}): check cluster.tls"
            )),
            _ => Fault::Transient(format!("NATS at {servers:?} cannot be reached ({error})")),
        })?;
        if !client.is_server_compatible(2, 10, 27) {
            return Err(Fault::Final(format!(
                "NATS {:?} is too old: a cluster needs 2.10.27 or later",
                client.server_info().version
            )));
        }
        let mut jetstream = jetstream::new(client.clone());
        jetstream.set_timeout(REQUEST_TIMEOUT);
        Ok(Self {
            statistics: client.statistics(),
            client,
            jetstream,
            settings: settings.clone(),
            health: health.clone(),
            choice: choice.clone(),
        })
    }

    pub fn max_entry_bytes(&self) -> usize {
        self.client.max_payload()
    }

    pub(super) fn is_connected(&self) -> bool {
        self.client.connection_state() == State::Connected
    }

    /// How many connections the client has made.
    pub(super) fn connects(&self) -> u64 {
        self.statistics.connects.load(Ordering::SeqCst)
    }

    pub(super) fn note_success(&self, service: Service) {
        self.health.note_success(service);
        self.choice.lock().note_success(service);
    }

    /// Counts a failure against the server, and leaves that if it has failed for long enough.
    pub(super) fn blame(&self, service: Service, cause: &str) -> Fault {
        self.health.note_failure(service, cause, Instant::now());
        self.leave_server_if(cause, |choice, server, now| {
            choice.note_failure(server, Failure::Of(service), now)
        });
        Fault::transient(cause)
    }

    /// A server that has just started, or just been cut off from its peers, may answer from an old
    /// state. So a finding of lost entries has to come from a second server too.
    pub(super) fn doubt_server(&self, finding: &str) {
        self.leave_server_if(finding, ServerChoice::note_doubt);
    }

    fn leave_server_if(
        &self,
        cause: &str,
        leaves: impl FnOnce(&mut ServerChoice, &str, Instant) -> bool,
    ) {
        if !self.is_connected() {
            return;
        }
        let server = self.client.server_info().server_name;
        if leaves(&mut self.choice.lock(), &server, Instant::now()) {
            tracing::warn!(
                ?server,
                ?cause,
                "leaving a NATS server that does not serve the stream"
            );
            let client = self.client.clone();
            tokio::spawn(async move { client.force_reconnect().await });
        }
    }

    pub(super) fn entries_subject(&self) -> String {
        format!("{}.entries", self.settings.stream)
    }

    /// Calls JetStream's API. Returns `None` if it answers with the error `expected`.
    pub(super) async fn try_call<T: DeserializeOwned>(
        &self,
        subject: String,
        body: &impl Serialize,
        expected: Option<ErrorCode>,
    ) -> Result<Option<T>, Fault> {
        if !self.is_connected() {
            return Err(self.blame(Service::Calls, "NATS cannot be reached"));
        }
        match self.jetstream.request(subject, body).await {
            Ok(Response::Ok(answer)) => Ok(Some(answer)),
            Ok(Response::Err { error }) if Some(error.error_code()) == expected => Ok(None),
            Ok(Response::Err { error })
                if error.error_code() == ErrorCode::CLUSTER_NOT_AVAILABLE =>
            {
                Err(self.blame(Service::Calls, &format!("JetStream answers: {error}")))
            }
            Ok(Response::Err { error }) => Err(error.into()),
            // A server without JetStream may still pass requests on to one that has it.
            Err(error)
                if error.kind() == RequestErrorKind::NoResponders
                    && !self.client.server_info().jetstream =>
            {
                Err(Fault::Mismatch(
                    "NATS has no JetStream: start nats-server with a jetstream block".to_owned(),
                ))
            }
            Err(error) => Err(self.blame(
                Service::Calls,
                &format!("JetStream does not answer ({error})"),
            )),
        }
    }

    pub(super) async fn call(&self, subject: String, body: &impl Serialize) -> Result<(), Fault> {
        let answer = self.try_call::<serde::de::IgnoredAny>(subject, body, None);
        answer.await.map(drop)
    }

    /// Asks a stream's leader to describe it. Returns `None` if there is no such stream.
    ///
    /// A leader that is cut off from its peers goes on answering for 10 to 20 s, while they elect
    /// another. Its answer counts as a failure.
    pub(super) async fn describe(&self, stream: &str) -> Result<Option<Info>, Fault> {
        let (absent, connection) = (Some(ErrorCode::STREAM_NOT_FOUND), self.connects());
        let info: Option<Info> =
            (self.try_call(format!("STREAM.INFO.{stream}"), &(), absent)).await?;
        match info.as_ref().and_then(|info| info.cluster.as_ref()) {
            Some(group) if group.leader.as_ref().is_none_or(String::is_empty) => Err(self.blame(
                Service::Calls,
                &format!("the stream {stream} has no leader"),
            )),
            Some(group) if !has_quorum(group.replicas.iter().map(|it| it.active)) => {
                let cause = format!("the leader of the stream {stream} does not hear its peers");
                (self.health).note_failure(Service::Calls, &cause, Instant::now());
                // The answer may have come through the last server.
                if connection == self.connects() {
                    self.leave_server_if(&cause, |choice, server, now| {
                        choice.note_failure(server, Failure::Minority, now)
                    });
                }
                Err(Fault::Transient(cause))
            }
            _ => {
                self.note_success(Service::Calls);
                Ok(info)
            }
        }
    }

    /// The message with this sequence, as the stream's leader has it.
    pub(super) async fn read_at(
        &self,
        stream: &str,
        sequence: u64,
    ) -> Result<Option<Vec<u8>>, Fault> {
        let found = self.read(stream, json!({ "seq": sequence })).await?;
        Ok(found.map(|(_, data)| data))
    }

    /// A subject's last message, and its sequence.
    pub(super) async fn read_last(
        &self,
        stream: &str,
        subject: &str,
    ) -> Result<Option<(u64, Vec<u8>)>, Fault> {
        (self.read(stream, json!({ "last_by_subj": subject }))).await
    }

    /// A subject's first message from `sequence` on, and its own sequence.
    pub(super) async fn read_next(
        &self,
        stream: &str,
        subject: &str,
        sequence: u64,
    ) -> Result<Option<(u64, Vec<u8>)>, Fault> {
        let request = json!({ "next_by_subj": subject, "seq": sequence });
        self.read(stream, request).await
    }

    async fn read(&self, stream: &str, request: Value) -> Result<Option<(u64, Vec<u8>)>, Fault> {
        #[derive(Deserialize)]
        struct Fetched {
            message: RawMessage,
        }
        #[derive(Deserialize)]
        struct RawMessage {
            seq: u64,
            #[serde(default)]
            data: String,
        }
        let absent = Some(ErrorCode::NO_MESSAGE_FOUND);
        let fetched = self.try_call(format!("STREAM.MSG.GET.{stream}"), &request, absent);
        let Some(Fetched { message }) = fetched.await? else {
            return Ok(None);
        };
        let data = BASE64_STANDARD.decode(message.data);
        let data = data.map_err(|_| Fault::transient("JetStream's answer is not in base64"))?;
        Ok(Some((message.seq, data)))
    }

    /// The time on the server that leads the store of snapshots, in Unix milliseconds.
    pub(super) async fn wall_ms(&self) -> Result<u64, Fault> {
        #[derive(Deserialize)]
        struct Dated {
            ts: String,
        }
        let subject = format!("STREAM.INFO.{}", self.store_stream());
        let answer: Option<Dated> = self.try_call(subject, &(), None).await?;
        let time = answer.and_then(|it| it.ts.parse::<jiff::Timestamp>().ok());
        let millis = time.and_then(|time| time.as_millisecond().try_into().ok());
        millis.ok_or_else(|| Fault::transient("JetStream does not say what time it is"))
    }

    /// Removes the messages before `sequence`, on one subject or on all.
    pub(super) async fn purge(
        &self,
        stream: &str,
        subject: Option<&str>,
        sequence: u64,
    ) -> Result<(), Fault> {
        // To JetStream, 0 means everything.
        if sequence <= 1 {
            return Ok(());
        }
        let request = match subject {
            Some(subject) if sequence == u64::MAX => json!({ "filter": subject }),
            Some(subject) => json!({ "filter": subject, "seq": sequence }),
            None => json!({ "seq": sequence }),
        };
        self.call(format!("STREAM.PURGE.{stream}"), &request).await
    }
}
