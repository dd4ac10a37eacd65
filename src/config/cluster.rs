//! `[cluster]`: this node's name, and the NATS servers that order its commands.

use std::fmt;
use std::path::PathBuf;

use async_nats::ServerAddr;
use bytesize::MIB;
use hyper::Uri;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use super::{ClientTls, value};

/// The `[cluster]` table. Every key has a default, so that variables can set them one by one.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Cluster {
    #[serde(deserialize_with = "node")]
    pub node: String,
    pub servers: Vec<NatsServer>,
    pub monitor: Vec<Monitor>,
    /// Whether the operator vouches that NATS syncs every write, in place of `monitor`.
    #[serde(deserialize_with = "value::boolean")]
    pub trust_sync: bool,
    #[serde(deserialize_with = "stream")]
    pub stream: String,
    #[serde(deserialize_with = "replicas")]
    pub replicas: usize,
    #[serde(deserialize_with = "value::size::<_, _, MIB, { u64::MAX }>")]
    pub stream_size: u64,
    #[serde(deserialize_with = "value::some_path")]
    pub credentials: Option<PathBuf>,
    pub tls: Option<ClientTls>,
}

impl Default for Cluster {
    fn default() -> Self {
        Self {
            node: String::new(),
            servers: Vec::new(),
            monitor: Vec::new(),
            trust_sync: false,
            stream: "caddis".to_owned(),
            replicas: 3,
            stream_size: 256 * MIB,
            credentials: None,
            tls: None,
        }
    }
}

impl Cluster {
    /// Checks the table. An error gives the key at fault, and the cause.
    pub(super) fn check(&self) -> Result<(), (&'static str, &'static str)> {
        if self.node.is_empty() {
            return Err(("cluster.node", "is missing: give each node its own name"));
        }
        if self.servers.is_empty() {
            let cause = "is missing: list NATS servers, such as \"nats://127.0.0.1:4222\"";
            return Err(("cluster.servers", cause));
        }
        if self.monitor.is_empty() && !self.trust_sync {
            let cause = "is missing: list each NATS server's monitoring URL, such as \
                \"http://127.0.0.1:8222\", so that the node can check that it syncs every write. \
                Or set cluster.trust_sync = true, if you know that each has sync_interval: always";
            return Err(("cluster.monitor", cause));
        }
        match &self.tls {
            Some(tls) if tls.alpn.is_some() => Err(("cluster.tls.alpn", "is for bridges only")),
            Some(tls) => tls.check().map_err(|cause| ("cluster.tls", cause)),
            None => Ok(()),
        }
    }
}

/// A NATS server's URL. It may hold a password, so it shows only its host and port.
#[derive(Clone)]
pub(crate) struct NatsServer(pub ServerAddr);

impl fmt::Debug for NatsServer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", self.0.host(), self.0.port())
    }
}

impl<'de> Deserialize<'de> for NatsServer {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        value::parsed(input, |text| {
            let address = text.parse::<ServerAddr>().ok().filter(|address| {
                let url = address.clone().into_inner();
                url.has_host() && matches!(url.scheme(), "nats" | "tls")
            });
            let expected = "expected a URL such as \"nats://HOST:4222\" or \"tls://HOST:4222\"";
            address.map(Self).ok_or_else(|| expected.to_owned())
        })
    }
}

/// The URL of a NATS server's `/varz`, given as that of its monitoring port.
#[derive(Clone, Debug)]
pub(crate) struct Monitor(pub Uri);

impl Monitor {
    fn parse(text: &str) -> Option<Self> {
        let base = text.trim_end_matches('/').trim_end_matches("/varz");
        let url: Uri = format!("{base}/varz").parse().ok()?;
        let authority = url.authority()?;
        let is_usable = matches!(url.scheme_str()?, "http" | "https")
            && !authority.host().is_empty()
            && (authority.port().is_some() || authority.as_str() == authority.host())
            && !text.contains(['@', '?', '#']);
        is_usable.then_some(Self(url))
    }
}

impl<'de> Deserialize<'de> for Monitor {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let expected = "expected a URL such as \"http://HOST:8222\", with no login or query";
        value::parsed(input, |text| {
            Self::parse(text).ok_or_else(|| expected.to_owned())
        })
    }
}

fn node<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    value::name(input, "-_.")
}

fn stream<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    value::name(input, "-_")
}

fn replicas<'de, D: Deserializer<'de>>(input: D) -> Result<usize, D::Error> {
    match value::count(input)? {
        replicas @ ..=5 => Ok(replicas),
        _ => Err(D::Error::custom("JetStream keeps at most 5")),
    }
}
