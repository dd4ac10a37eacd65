//! `[[listener]]`: where the broker accepts connections.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

use ipnet::IpNet;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use super::value;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Listener {
    pub protocol: Protocol,
    pub bind: Bind,
    pub tls: Option<Tls>,
    /// The origins as browsers spell them: in lower case, with no default port. `*` is any origin.
    #[serde(default, deserialize_with = "origins")]
    pub allowed_origins: Vec<String>,
    /// The peers that are believed when they say whose connection or request they carry.
    #[serde(default)]
    pub trusted_proxies: TrustedProxies,
    /// Whether they say so in a PROXY header, which is then required.
    #[serde(default, deserialize_with = "value::boolean")]
    pub proxy_protocol: bool,
}

impl Listener {
    pub(super) fn plain(protocol: Protocol, bind: Bind) -> Self {
        Self {
            protocol,
            bind,
            tls: None,
            allowed_origins: Vec::new(),
            trusted_proxies: TrustedProxies::default(),
            proxy_protocol: false,
        }
    }

    /// Finds a key that the listener's others rule out, and gives it with the cause.
    pub(super) fn check(&self) -> Result<(), (&'static str, String)> {
        let (bind, is_mqtt) = (&self.bind, self.protocol == Protocol::Mqtt);
        let has_crl = self.tls.as_ref().is_some_and(|tls| tls.crl.is_some());
        if is_mqtt && !self.allowed_origins.is_empty() {
            let cause = format!("applies to http listeners only, and {bind} is mqtt");
            Err(("listener.allowed_origins", cause))
        } else if self.proxy_protocol && self.trusted_proxies.is_empty() {
            let cause = format!("is missing, so {bind} would believe nobody's PROXY header");
            Err(("listener.trusted_proxies", cause))
        } else if is_mqtt && !self.proxy_protocol && !self.trusted_proxies.is_empty() {
            let cause =
                format!("does nothing on {bind}, which is mqtt, without proxy_protocol = true");
            Err(("listener.trusted_proxies", cause))
        } else if has_crl && !self.wants_client_certificate() {
            let cause = format!("does nothing on {bind}, which has no tls.client_ca");
            Err(("listener.tls.crl", cause))
        } else {
            Ok(())
        }
    }

    pub(super) fn paths(&mut self) -> Vec<&mut PathBuf> {
        let mut paths = Vec::new();
        if let Bind::Unix(path) = &mut self.bind {
            paths.push(path);
        }
        if let Some(tls) = &mut self.tls {
            paths.extend([&mut tls.cert, &mut tls.key]);
            paths.extend(
                [&mut tls.chain, &mut tls.client_ca, &mut tls.crl]
                    .into_iter()
                    .flatten(),
            );
        }
        paths
    }

    pub(crate) fn wants_client_certificate(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.client_ca.is_some())
    }

    pub(crate) fn scheme(&self) -> &'static str {
        match (self.protocol, &self.tls) {
            (Protocol::Mqtt, None) => "mqtt",
            (Protocol::Mqtt, Some(_)) => "mqtts",
            (Protocol::Http, None) => "http",
            (Protocol::Http, Some(_)) => "https",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Protocol {
    Mqtt,
    /// The API, the dashboard, and MQTT over WebSocket.
    Http,
}

impl<'de> Deserialize<'de> for Protocol {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        value::one_of(input, &[("mqtt", Self::Mqtt), ("http", Self::Http)])
    }
}

/// An address to listen on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Bind {
    /// This port on each loopback address that the machine has.
    Localhost(u16),
    Address(SocketAddr),
    Unix(PathBuf),
}

impl Bind {
    pub(crate) fn is_loopback(&self) -> bool {
        match self {
            Self::Localhost(_) | Self::Unix(_) => true,
            Self::Address(address) => address.ip().to_canonical().is_loopback(),
        }
    }

    /// Whether both would bind the same file, or the same port of some address.
    pub(super) fn clashes_with(&self, other: &Self) -> bool {
        if matches!(self, Self::Unix(_)) {
            return self == other;
        }
        let takes = |wide: IpAddr, narrow: IpAddr| {
            wide == narrow || (wide.is_unspecified() && wide.is_ipv4() == narrow.is_ipv4())
        };
        let ((port, ours), (other_port, theirs)) = (self.sockets(), other.sockets());
        let is_shared = |&ip: &IpAddr| theirs.iter().any(|&it| takes(ip, it) || takes(it, ip));
        port != 0 && port == other_port && ours.iter().any(is_shared)
    }

    fn sockets(&self) -> (u16, Vec<IpAddr>) {
        let loopbacks = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        match *self {
            Self::Unix(_) => (0, Vec::new()),
            Self::Localhost(port) => (port, loopbacks.into()),
            Self::Address(address) => (address.port(), vec![address.ip()]),
        }
    }
}

impl FromStr for Bind {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bind = match text.split_once(':') {
            Some(("localhost", port)) => port.parse().ok().map(Self::Localhost),
            Some(("unix", path)) if !path.is_empty() => Some(Self::Unix(path.into())),
            _ => text.parse().ok().map(Self::Address),
        };
        bind.ok_or_else(|| {
            format!(
                "{text:?} is not an address and a port, such as \"localhost:1883\", \
                 \"0.0.0.0:1883\" or \"[::]:1883\", nor \"unix:PATH\""
            )
        })
    }
}

impl fmt::Display for Bind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Localhost(port) => write!(out, "localhost:{port}"),
            Self::Address(address) => address.fmt(out),
            Self::Unix(path) => write!(out, "unix:{}", path.display()),
        }
    }
}

impl<'de> Deserialize<'de> for Bind {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        value::parsed(input, str::parse)
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Tls {
    #[serde(deserialize_with = "value::path")]
    pub cert: PathBuf,
    #[serde(deserialize_with = "value::path")]
    pub key: PathBuf,
    /// Certificates among which the intermediates of `cert` are found, to be sent with it.
    #[serde(default, deserialize_with = "value::some_path")]
    pub chain: Option<PathBuf>,
    /// The CAs that must sign clients' certificates, whose common names are the user names.
    #[serde(default, deserialize_with = "value::some_path")]
    pub client_ca: Option<PathBuf>,
    /// Those CAs' revocation lists.
    #[serde(default, deserialize_with = "value::some_path")]
    pub crl: Option<PathBuf>,
    /// The largest record to send, for devices with small buffers.
    #[serde(default, deserialize_with = "fragment_size")]
    pub max_fragment_size: Option<usize>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct TrustedProxies(Vec<IpNet>);

impl TrustedProxies {
    pub(crate) fn parse<'a>(texts: impl IntoIterator<Item = &'a str>) -> Result<Self, String> {
        let network = |text: &str| {
            let single = text.parse::<IpAddr>().map(|ip| ip.to_canonical().into());
            single.or_else(|_| text.parse::<IpNet>()).map_err(|_| {
                format!("{text:?} is neither an IP address nor a network such as \"10.0.0.0/8\"")
            })
        };
        let networks = texts.into_iter().map(str::trim).map(network);
        networks.collect::<Result<_, _>>().map(Self)
    }

    pub(crate) fn contains(&self, address: IpAddr) -> bool {
        self.0.iter().any(|network| network.contains(&address))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<'de> Deserialize<'de> for TrustedProxies {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let texts = Vec::<String>::deserialize(input)?;
        Self::parse(texts.iter().map(String::as_str)).map_err(D::Error::custom)
    }
}

fn fragment_size<'de, D: Deserializer<'de>>(input: D) -> Result<Option<usize>, D::Error> {
    value::size::<D, usize, 64, 16384>(input).map(Some)
}

fn origins<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    let origins = Vec::<String>::deserialize(input)?;
    let canonical = origins.iter().map(|origin| {
        canonical_origin(origin).ok_or_else(|| {
            D::Error::custom(format_args!(
                "{origin:?} is neither \"*\" nor an origin such as \"https://app.example.com\""
            ))
        })
    });
    canonical.collect()
}

fn canonical_origin(text: &str) -> Option<String> {
    if text == "*" {
        return Some(text.to_owned());
    }
    let text = text.trim().trim_end_matches('/').to_ascii_lowercase();
    let (scheme, host) = text.split_once("://")?;
    let host = match scheme {
        "http" => host.strip_suffix(":80").unwrap_or(host),
        "https" => host.strip_suffix(":443").unwrap_or(host),
        _ => host,
    };
    let is_host = |c: char| c.is_ascii_alphanumeric() || "-._:[]".contains(c);
    (!scheme.is_empty() && !host.is_empty() && host.chars().all(is_host))
        .then(|| format!("{scheme}://{host}"))
}
