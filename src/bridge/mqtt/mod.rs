//! The target that is another MQTT broker, and the only one that also brings messages in.

mod dialect;
mod handshake;
mod session;
mod window;

use std::convert::Infallible;
use std::mem::take;
use std::sync::Arc;

use tokio::task::spawn_blocking;
use tracing::warn;

use self::dialect::Negotiation;
use self::session::MqttSession;
use super::{BridgeLink, LinkFault, Target};
use crate::client::mqtt::Dialer;
use crate::client::tls::TlsPaths;
use crate::config::{BridgeConfig, FileError, MqttConfig, Secret};
use crate::mqtt::{Connect, Version};

/// How many messages a peer may send ahead of our disk. It is ample for a link with a long delay.
const RECEIVE_MAXIMUM: u16 = 4096;

pub(super) struct MqttTarget {
    bridge: Arc<BridgeConfig>,
    config: MqttConfig,
    /// What has been learnt of the broker at each URL.
    peers: Vec<Negotiation>,
    /// How many URLs the next run passes over.
    skipped: usize,
}

impl MqttTarget {
    pub(super) fn new(bridge: &BridgeConfig, config: &MqttConfig) -> Self {
        Self {
            peers: vec![Negotiation::default(); bridge.urls.len()],
            bridge: Arc::new(bridge.clone()),
            config: config.clone(),
            skipped: 0,
        }
    }
}

impl Target for MqttTarget {
    async fn run(&mut self, link: &mut BridgeLink) -> Result<Infallible, LinkFault> {
        let bridge = Arc::clone(&self.bridge);
        let files = spawn_blocking(move || read_files(&bridge)).await;
        let (dialers, password) = files.map_err(LinkFault::new)?.map_err(LinkFault::new)?;
        let client_id = (self.config.client_id.clone())
            .unwrap_or_else(|| format!("caddis-{}-{}", link.broker(), link.name()));
        // Azure Event Grid refuses a CONNECT with user properties, so it is an ordinary one.
        let connect = Connect {
            clean_start: false,
            session_expiry: u32::MAX,
            keep_alive: self.config.keepalive,
            receive_maximum: RECEIVE_MAXIMUM,
            user_name: self.bridge.user.as_deref(),
            password: password.as_ref().map(|it| it.expose().as_bytes()),
            ..Connect::new(self.config.version, &client_id)
        };

        if connect.version == Version::V5 && link.has_shaken_hands() {
            self.peers.iter_mut().for_each(Negotiation::expect_caddis);
        }
        let mut faults = Vec::new();
        for (index, dialer) in dialers.iter().enumerate().skip(take(&mut self.skipped)) {
            let peer = &mut self.peers[index];
            let mut session = match peer.connect(dialer, &connect).await {
                Ok(connection) => MqttSession::new(connection, &self.config, link),
                Err(error) => {
                    faults.push(format!("{dialer}: {error}"));
                    continue;
                }
            };
            match session.shake_hands(&self.config, peer).await {
                Ok(memory) => {
                    if session.connection.version() != self.config.version {
                        let bridge = link.name();
                        warn!(bridge, peer = %dialer, "a bridge's peer lacks MQTT 5, so it uses 3.1.1");
                    }
                    link.connected(memory).await?;
                    return Err(session.carry(link, dialer).await);
                }
                // The inbox may hold this peer's messages, so the next URL needs a run of its own.
                Err(error) => {
                    self.skipped = (index + 1) % dialers.len();
                    return Err(LinkFault::new(format!("{dialer}: {error}")));
                }
            }
        }
        Err(LinkFault::new(faults.join("; ")))
    }
}

/// Reads the certificates and the password anew, so that a connection takes up any that were renewed.
fn read_files(bridge: &BridgeConfig) -> Result<(Vec<Dialer>, Option<Secret>), FileError> {
    let tls = || {
        let mut tls = TlsPaths::from(&bridge.tls).load()?;
        tls.alpn_protocols = Vec::from_iter(bridge.tls.alpn.clone().map(String::into_bytes));
        Ok(tls)
    };
    let dialers = bridge.urls.iter().map(|url| Dialer::new(url.clone(), tls));
    let dialers: Result<_, FileError> = dialers.collect();
    Ok((dialers?, bridge.read_password()?))
}
