//! A `[[bridge]]` as it is written, and the checks that make a [`BridgeConfig`] of it.

use std::path::PathBuf;

use hyper::HeaderMap;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use super::rule::{self, RuleTable};
use super::{BridgeConfig, BridgeRule, MqttConfig, TargetConfig, postgres_settings};
use crate::config::{ClientTls, Secret, SecretUrl, secret, value};
use crate::mqtt::position::Position;
use crate::mqtt::{QoS, Version, topic};

const DEFAULT_KEEPALIVE: u16 = 30;
const DEFAULT_TABLE: &str = "messages";

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [[bridge]] table")]
pub(super) struct BridgeTable {
    #[serde(deserialize_with = "name")]
    name: String,
    #[serde(deserialize_with = "urls")]
    url: Vec<SecretUrl>,
    user: Option<String>,
    password: Option<Secret>,
    #[serde(deserialize_with = "value::some_path")]
    password_file: Option<PathBuf>,
    tls: ClientTls,
    out: Vec<RuleTable>,
    #[serde(deserialize_with = "position")]
    from: Option<Position>,

    #[serde(rename = "in")]
    inward: Vec<RuleTable>,
    client_id: Option<String>,
    #[serde(deserialize_with = "version")]
    version: Option<Version>,
    #[serde(deserialize_with = "keepalive")]
    keepalive: Option<u16>,
    #[serde(deserialize_with = "rule::qos")]
    max_qos: Option<QoS>,
    #[serde(deserialize_with = "retain")]
    retain: Option<bool>,
    #[serde(deserialize_with = "value::some_count")]
    max_inflight: Option<u16>,
    #[serde(deserialize_with = "value::some_count")]
    max_rate: Option<u32>,

    table: Option<String>,
    #[serde(deserialize_with = "secret::headers")]
    headers: HeaderMap,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum PeerKind {
    Mqtt,
    Postgres,
    Http,
}

impl PeerKind {
    fn of(url: &SecretUrl) -> Result<Self, &'static str> {
        match url.expose().scheme() {
            "mqtt" | "mqtts" | "ws" | "wss" => url.check_as_broker().map(|()| Self::Mqtt),
            "postgres" | "postgresql" => Ok(Self::Postgres),
            "http" | "https" => Ok(Self::Http),
            _ => Err("must start with mqtt, mqtts, ws, wss, postgres, http or https"),
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Mqtt => "MQTT",
            Self::Postgres => "PostgreSQL",
            Self::Http => "HTTP",
        }
    }
}

/// The key at fault, and the cause.
type KeyFault = (&'static str, String);

impl TryFrom<BridgeTable> for BridgeConfig {
    type Error = String;

    fn try_from(table: BridgeTable) -> Result<Self, String> {
        if table.name.is_empty() {
            return Err("name is missing".into());
        }
        let name = table.name.clone();
        (table.check()).map_err(|(key, cause)| format!("{key} of {name:?}: {cause}"))
    }
}

impl BridgeTable {
    fn check(mut self) -> Result<BridgeConfig, KeyFault> {
        let kind = self.kind().map_err(|cause| ("url", cause))?;
        self.refuse_keys_of_other_kinds(kind)?;
        self.gather_login()?;
        self.check_tls().map_err(|cause| ("tls", cause.into()))?;
        if self.out.is_empty() && self.inward.is_empty() {
            let cause = "is missing: add a rule such as out = [{ filter = \"sensor/#\" }]";
            return Err(("out", cause.into()));
        }
        let target = match kind {
            PeerKind::Mqtt => TargetConfig::Mqtt(self.mqtt()?),
            PeerKind::Postgres => {
                check_text("table", self.table.as_deref())?;
                for url in &self.url {
                    postgres_settings(url, &self.tls).map_err(|cause| ("url", cause))?;
                }
                let table = self.table.unwrap_or_else(|| DEFAULT_TABLE.into());
                TargetConfig::Postgres { table }
            }
            PeerKind::Http => TargetConfig::Http {
                headers: self.headers,
            },
        };
        Ok(BridgeConfig {
            out: rules("out", &self.out, RuleTable::outward)?,
            name: self.name,
            urls: self.url,
            user: self.user,
            password: self.password,
            password_file: self.password_file,
            tls: self.tls,
            from: self.from.unwrap_or(Position::Latest),
            target,
        })
    }

    fn kind(&self) -> Result<PeerKind, String> {
        let (first, others) = self.url.split_first().ok_or("is missing")?;
        let kind = PeerKind::of(first)?;
        for other in others {
            if PeerKind::of(other)? != kind {
                return Err(format!("{first} and {other} are different kinds of peer"));
            }
        }
        Ok(kind)
    }

    fn refuse_keys_of_other_kinds(&self, kind: PeerKind) -> Result<(), KeyFault> {
        use PeerKind::{Http, Mqtt, Postgres};
        let keys = [
            ("in", Mqtt, !self.inward.is_empty()),
            ("client_id", Mqtt, self.client_id.is_some()),
            ("version", Mqtt, self.version.is_some()),
            ("keepalive", Mqtt, self.keepalive.is_some()),
            ("max_qos", Mqtt, self.max_qos.is_some()),
            ("retain", Mqtt, self.retain.is_some()),
            ("max_inflight", Mqtt, self.max_inflight.is_some()),
            ("max_rate", Mqtt, self.max_rate.is_some()),
            ("tls.alpn", Mqtt, self.tls.alpn.is_some()),
            ("table", Postgres, self.table.is_some()),
            ("headers", Http, !self.headers.is_empty()),
        ];
        match keys.iter().find(|(_, of, is_set)| *is_set && *of != kind) {
            Some((key, of, _)) => Err((
                *key,
                format!("is for {} only, and the url is {}", of.name(), kind.name()),
            )),
            None => Ok(()),
        }
    }

    /// Moves a login out of the URLs, so that each part of it is in one place.
    fn gather_login(&mut self) -> Result<(), KeyFault> {
        fn merge<T: PartialEq>(known: &mut Option<T>, found: Option<T>) -> bool {
            let agree = known.is_none() || found.is_none() || *known == found;
            *known = known.take().or(found);
            agree
        }
        for url in &mut self.url {
            let (user, password) = url.take_login();
            if !(merge(&mut self.user, user) && merge(&mut self.password, password)) {
                let cause = "has a login that differs from another of this bridge";
                return Err(("url", cause.into()));
            }
        }
        check_text("user", self.user.as_deref())?;
        match &self.password {
            Some(_) if self.password_file.is_some() => {
                Err(("password_file", "there is a password too: keep one".into()))
            }
            Some(password) if password.expose().len() > topic::MAX_LEN => {
                Err(("password", "is over 65,535 bytes".into()))
            }
            _ => Ok(()),
        }
    }

    fn check_tls(&self) -> Result<(), &'static str> {
        let is_plain = |url: &SecretUrl| matches!(url.expose().scheme(), "mqtt" | "ws" | "http");
        if self.tls != ClientTls::default() && self.url.iter().all(is_plain) {
            return Err("needs a url that starts with mqtts, wss or https");
        }
        self.tls.check()
    }

    fn mqtt(&self) -> Result<MqttConfig, KeyFault> {
        check_text("client_id", self.client_id.as_deref())?;
        let version = self.version.unwrap_or(Version::V5);
        let has_password = self.password.is_some() || self.password_file.is_some();
        if version != Version::V5 && has_password && self.user.is_none() {
            let cause = "is missing, and before MQTT 5 a password needs one";
            return Err(("user", cause.into()));
        }
        Ok(MqttConfig {
            inward: rules("in", &self.inward, RuleTable::inward)?,
            client_id: self.client_id.clone(),
            version,
            keepalive: self.keepalive.unwrap_or(DEFAULT_KEEPALIVE),
            max_qos: self.max_qos.unwrap_or(QoS::AtLeastOnce),
            retain: self.retain.unwrap_or(true),
            max_inflight: self.max_inflight,
            max_rate: self.max_rate,
        })
    }
}

fn rules(
    key: &'static str,
    written: &[RuleTable],
    check: fn(&RuleTable) -> Result<BridgeRule, String>,
) -> Result<Vec<BridgeRule>, KeyFault> {
    let checked: Result<_, _> = written.iter().map(check).collect();
    checked.map_err(|cause| (key, cause))
}

fn check_text(key: &'static str, text: Option<&str>) -> Result<(), KeyFault> {
    let is_valid = |it: &str| (1..=topic::MAX_LEN).contains(&it.len()) && topic::is_clean_text(it);
    if text.is_none_or(is_valid) {
        return Ok(());
    }
    let cause = "expected 1 to 65,535 bytes without control characters";
    Err((key, cause.into()))
}

fn name<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    value::name(input, "-_.")
}

fn urls<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<SecretUrl>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a URL, or a list of them")]
    enum OneOrMore {
        One(Secret),
        More(Vec<Secret>),
    }
    let texts = match OneOrMore::deserialize(input)? {
        OneOrMore::One(text) => vec![text],
        OneOrMore::More(texts) => texts,
    };
    let parse = |text: &Secret| SecretUrl::parse(text.expose()).map_err(D::Error::custom);
    texts.iter().map(parse).collect()
}

fn position<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Position>, D::Error> {
    value::parsed(input, |text| {
        (text.parse().map(Some)).map_err(|why| format!("{text:?}: {why}"))
    })
}

fn version<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Version>, D::Error> {
    use Version::{V5, V31, V311};
    value::one_of(input, &[("5", V5), ("3.1.1", V311), ("3.1", V31)]).map(Some)
}

/// Reads a duration, or a number of seconds as MQTT clients take it.
fn keepalive<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u16>, D::Error> {
    value::parsed(input, |text| {
        let seconds = match text.parse::<u64>() {
            Ok(seconds) => seconds,
            Err(_) => value::parse_duration(text)?.as_secs(),
        };
        match u16::try_from(seconds) {
            Ok(seconds @ 1..) => Ok(Some(seconds)),
            _ => Err(format!("{text:?} is not from 1 to 65,535 seconds")),
        }
    })
}

fn retain<'de, D: Deserializer<'de>>(input: D) -> Result<Option<bool>, D::Error> {
    value::boolean(input).map(Some)
}
