//! The broker's configuration: its tables, their defaults, and where they are read from.

mod auth;
mod bridge;
mod client_tls;
mod cluster;
mod file;
mod history;
mod listener;
mod load;
mod pem;
mod secret;
mod tables;
mod value;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use serde::Deserialize;

pub(crate) use auth::{Auth, HttpLogin, Jwt};
pub(crate) use bridge::{BridgeConfig, BridgeRule, MqttConfig, TargetConfig, postgres_settings};
pub(crate) use client_tls::ClientTls;
pub(crate) use cluster::{Cluster, Monitor};
pub(crate) use file::{FileError, LineError, read_text, significant_lines};
pub(crate) use history::{History, HistoryRule, STORE_TREES};
pub(crate) use listener::{Bind, Listener, Protocol, Tls, TrustedProxies};
pub(crate) use pem::{certificates, private_key, read_pem};
pub(crate) use secret::{Secret, SecretUrl};
pub(crate) use tables::{Limits, Log, LogFormat, Sessions, SlowConsumer, Storage, SyncMode};

/// Everything that a broker is started with.
///
/// The default serves MQTT on port 1883 and HTTP on port 8083, on loopback only, and keeps its
/// data in `./caddis-data`.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(deserialize_with = "value::path")]
    pub(crate) data_dir: PathBuf,
    #[serde(rename = "listener")]
    pub(crate) listeners: Vec<Listener>,
    /// The `[auth]` table. Without it, every listener that asks for no certificate is open.
    pub(crate) auth: Option<Auth>,
    pub(crate) storage: Storage,
    pub(crate) history: History,
    pub(crate) sessions: Sessions,
    pub(crate) limits: Limits,
    pub(crate) log: Log,
    #[serde(rename = "bridge")]
    pub(crate) bridges: Vec<BridgeConfig>,
    /// The `[cluster]` table, or `None` for a lone broker.
    pub(crate) cluster: Option<Cluster>,
    /// Whether this node's shared settings replace the cluster's when it joins. No file can say so,
    /// since a file is copied and read again at every start.
    #[serde(skip)]
    pub(crate) apply_settings: bool,
    /// The file that this was read from, for error messages.
    #[serde(skip)]
    source: Option<PathBuf>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            data_dir: PathBuf::from("caddis-data"),
            listeners: vec![
                Listener::plain(Protocol::Mqtt, Bind::Localhost(1883)),
                Listener::plain(Protocol::Http, Bind::Localhost(8083)),
            ],
            auth: None,
            storage: Storage::default(),
            history: History::default(),
            sessions: Sessions::default(),
            limits: Limits::default(),
            log: Log::default(),
            bridges: Vec::new(),
            cluster: None,
            apply_settings: false,
            source: None,
        }
    }
}

impl Config {
    /// Reads a TOML file. Paths in it are relative to the file. The environment is not consulted.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, crate::Error> {
        load::load(Some(path.as_ref()), []).map_err(crate::Error::new)
    }

    /// Reads the file, if any, and lays the process's `CADDIS_*` variables over it.
    pub(crate) fn from_file_and_environment(path: Option<&Path>) -> Result<Self, Error> {
        load::load(path, std::env::vars_os())
    }

    /// Keeps the broker's data in `folder`, which is created if need be.
    #[must_use]
    pub fn with_data_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.data_dir = folder.into();
        self
    }

    /// Replaces the MQTT listeners with plain ones on these addresses. Port 0 picks a free port.
    #[must_use]
    pub fn with_mqtt(self, addresses: impl IntoIterator<Item = SocketAddr>) -> Self {
        self.with_listeners(Protocol::Mqtt, addresses.into_iter().map(Bind::Address))
    }

    /// Replaces the HTTP listeners with plain ones on these addresses. Port 0 picks a free port.
    #[must_use]
    pub fn with_http(self, addresses: impl IntoIterator<Item = SocketAddr>) -> Self {
        self.with_listeners(Protocol::Http, addresses.into_iter().map(Bind::Address))
    }

    pub(crate) fn with_listeners(
        mut self,
        protocol: Protocol,
        binds: impl IntoIterator<Item = Bind>,
    ) -> Self {
        self.listeners.retain(|old| old.protocol != protocol);
        let added = binds.into_iter().map(|to| Listener::plain(protocol, to));
        self.listeners.extend(added);
        self.listeners.sort_by_key(|listener| listener.protocol);
        self
    }

    /// Whether clients of `listener` are all let in, as one admin.
    pub(crate) fn is_open(&self, listener: &Listener) -> bool {
        self.auth.is_none() && !listener.wants_client_certificate()
    }

    pub(crate) fn warn_of_open_proxies(&self) {
        let proxied = self
            .listeners
            .iter()
            .filter(|it| !it.trusted_proxies.is_empty());
        for listener in proxied.filter(|it| self.is_open(it)) {
            tracing::warn!(
                listener = %listener.bind,
                "there is no [auth], so whoever a proxy lets through is an admin"
            );
        }
    }

    /// The file that this was read from.
    pub(crate) fn source(&self) -> Option<&Path> {
        self.source.as_deref()
    }

    pub(crate) fn check_history(&self) -> Result<(), Error> {
        self.history.check().map_err(|(key, cause)| Error::Key {
            source_name: self.source.as_ref().map(|path| path.display().to_string()),
            key,
            cause,
        })
    }

    pub(crate) fn check_bridges(&self) -> Result<(), Error> {
        bridge::check_together(&self.bridges).map_err(|cause| Error::Key {
            source_name: self.source.as_ref().map(|path| path.display().to_string()),
            key: "bridge".to_owned(),
            cause,
        })
    }

    /// Checks the rules that span several keys, once flags have been applied.
    pub(crate) fn validate(&self) -> Result<(), Error> {
        let fault = |key: &str, cause: String| {
            Err(Error::Key {
                source_name: self.source.as_ref().map(|path| path.display().to_string()),
                key: key.to_owned(),
                cause,
            })
        };
        if self.listeners.is_empty() {
            return fault("listener", "there must be at least one".to_owned());
        }
        if self.sessions.slow_consumer.is_some() && self.sessions.max_backlog.is_none() {
            let cause = "says what happens at sessions.max_backlog, which is not set: set that \
                too, or remove this key to keep every message";
            return fault("sessions.slow_consumer", cause.to_owned());
        }
        self.check_history()?;
        self.check_bridges()?;
        if self.apply_settings && self.cluster.is_none() {
            let cause = "is missing, and --apply-settings is only for a node of a cluster";
            return fault("cluster", cause.to_owned());
        }
        if let Some(Err((key, cause))) = self.cluster.as_ref().map(Cluster::check) {
            return fault(key, cause.to_owned());
        }
        for (index, listener) in self.listeners.iter().enumerate() {
            let bind = &listener.bind;
            let mut earlier = self.listeners[..index].iter().map(|other| &other.bind);
            if let Some(other) = earlier.find(|other| other.clashes_with(bind)) {
                let cause = format!("{other} and {bind} overlap: give each its own port");
                return fault("listener.bind", cause);
            }
            if self.is_open(listener) && !bind.is_loopback() {
                return fault("listener", open_to_the_network(bind));
            }
            if let Err((key, cause)) = listener.check() {
                return fault(key, cause);
            }
        }
        if let Some(Err((key, cause))) = self.auth.as_ref().map(Auth::check) {
            return fault(key, cause.to_owned());
        }
        // An admin with a certificate can make stored users.
        let has_certificates = self
            .listeners
            .iter()
            .any(Listener::wants_client_certificate);
        if let Some(auth) = &self.auth
            && !auth.checks_passwords()
            && (auth.admins.is_empty() || !has_certificates)
            && !auth.allow_anonymous
            && let Some(shut) = self
                .listeners
                .iter()
                .find(|l| !l.wants_client_certificate())
        {
            let cause = format!(
                "nobody could connect to {}: add password_file, or allow_anonymous = true",
                shut.bind
            );
            return fault("auth", cause);
        }
        Ok(())
    }
}

fn open_to_the_network(bind: &Bind) -> String {
    format!(
        "{bind} is not a loopback address, and anyone who reached it would be an admin. \
         Add users to the configuration file:\n\n    \
         [auth]\n    password_file = \"passwd\"    # caddis passwd passwd USER\n\n\
         or let everyone in, though not as an admin, with allow_anonymous = true under [auth] \
         (CADDIS_AUTH__ALLOW_ANONYMOUS=true)"
    )
}

/// Why a configuration cannot be used.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    File(#[from] FileError),
    #[error("{}{}{cause}", heading(source_name.as_deref()), heading(Some(key)))]
    Key {
        /// The file or variable that is at fault.
        source_name: Option<String>,
        key: String,
        cause: String,
    },
}

fn heading(text: Option<&str>) -> String {
    match text {
        None | Some("") => String::new(),
        Some(text) => format!("{text}: "),
    }
}
