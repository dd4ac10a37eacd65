//! The `tls` table of a connection that Caddis opens itself: a bridge's, or a node's to NATS.

use std::path::PathBuf;

use serde::Deserialize;

use super::value;

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ClientTls {
    /// The authorities to trust, or `None` for those of the system.
    #[serde(deserialize_with = "value::some_path")]
    pub ca: Option<PathBuf>,
    #[serde(deserialize_with = "value::some_path")]
    pub cert: Option<PathBuf>,
    #[serde(deserialize_with = "value::some_path")]
    pub key: Option<PathBuf>,
    /// Only a bridge to an MQTT broker may have it.
    pub alpn: Option<String>,
}

impl ClientTls {
    pub(super) fn check(&self) -> Result<(), &'static str> {
        if self.cert.is_some() != self.key.is_some() {
            return Err("cert and key go together");
        }
        match &self.alpn {
            Some(name) if !(1..=255).contains(&name.len()) => Err("alpn must be 1 to 255 bytes"),
            _ => Ok(()),
        }
    }
}
