//! `[[bridge]]`: where messages are sent on to, and fetched from.

mod postgres;
mod rule;
#[cfg(test)]
mod tests;
mod written;

use std::path::PathBuf;

use hyper::HeaderMap;
use serde::Deserialize;

use super::{ClientTls, FileError, Secret, SecretUrl};
use crate::mqtt::position::Position;
use crate::mqtt::{QoS, Version, topic};

pub(crate) use postgres::postgres_settings;
pub(crate) use rule::BridgeRule;

/// One `[[bridge]]`, checked. Printing it shows no secret.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "written::BridgeTable")]
pub(crate) struct BridgeConfig {
    pub name: String,
    /// At least one, to be tried in order. A login that was written in them is in `user` and `password`.
    pub urls: Vec<SecretUrl>,
    pub user: Option<String>,
    password: Option<Secret>,
    password_file: Option<PathBuf>,
    pub tls: ClientTls,
    pub out: Vec<BridgeRule>,
    /// Where the bridge starts, if it is new.
    pub from: Position,
    pub target: TargetConfig,
}

/// The kind of peer, which its URL's scheme gives, and the keys that only that kind has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum TargetConfig {
    Mqtt(MqttConfig),
    Postgres { table: String },
    Http { headers: HeaderMap },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct MqttConfig {
    /// The `in` rules.
    pub inward: Vec<BridgeRule>,
    /// By default it is made of this broker's id and the bridge's name.
    pub client_id: Option<String>,
    /// The version to try first.
    pub version: Version,
    /// In seconds, and at least 1.
    pub keepalive: u16,
    pub max_qos: QoS,
    /// Whether RETAIN is passed on to the peer.
    pub retain: bool,
    /// By default it is as many as the peer takes.
    pub max_inflight: Option<u16>,
    /// In messages a second.
    pub max_rate: Option<u32>,
}

impl BridgeConfig {
    /// The password. Its file is read at each call, so that a new one is used at the next connection.
    pub(crate) fn read_password(&self) -> Result<Option<Secret>, FileError> {
        let Some(path) = &self.password_file else {
            return Ok(self.password.clone());
        };
        let password = Secret::read(path)?;
        if password.expose().len() > topic::MAX_LEN {
            return Err(FileError::new(path, "the password is over 65,535 bytes"));
        }
        Ok(Some(password))
    }

    /// The `in` rules, which only an MQTT bridge has.
    pub(crate) fn inward(&self) -> &[BridgeRule] {
        match &self.target {
            TargetConfig::Mqtt(mqtt) => &mqtt.inward,
            TargetConfig::Postgres { .. } | TargetConfig::Http { .. } => &[],
        }
    }

    pub(super) fn paths(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        let ClientTls { ca, cert, key, .. } = &mut self.tls;
        [&mut self.password_file, ca, cert, key]
            .into_iter()
            .flatten()
    }
}

/// Checks the rules that span several bridges.
pub(super) fn check_together(bridges: &[BridgeConfig]) -> Result<(), String> {
    fn client_id(bridge: &BridgeConfig) -> Option<&str> {
        match &bridge.target {
            TargetConfig::Mqtt(mqtt) => mqtt.client_id.as_deref(),
            TargetConfig::Postgres { .. } | TargetConfig::Http { .. } => None,
        }
    }
    for (index, bridge) in bridges.iter().enumerate() {
        let name = &bridge.name;
        for earlier in &bridges[..index] {
            if earlier.name == *name {
                return Err(format!("two are named {name:?}"));
            }
            if client_id(bridge).is_some_and(|id| client_id(earlier) == Some(id))
                && bridge.urls.iter().any(|url| earlier.urls.contains(url))
            {
                return Err(format!(
                    "{:?} and {name:?} have the same url and client_id, so each would disconnect \
                     the other",
                    earlier.name
                ));
            }
        }
    }
    Ok(())
}
