//! Finding the best version of MQTT that a peer speaks.

use crate::client::mqtt::{Dialer, LinkError, MqttConnection};
use crate::mqtt::{Connect, Reason, Version};

/// What a bridge remembers of the broker at one URL.
#[derive(Clone, Default)]
pub(super) struct Negotiation {
    /// The place, among [`dialects`], of the one that it last accepted.
    accepted: Option<usize>,
    /// Whether its session surely has our subscriptions. Its CONNACK cannot tell: the session may
    /// have been made by a CONNECT whose answer never came.
    pub is_subscribed: bool,
}

/// A connection, and whether a peer hung up on a better dialect on the way to it.
struct DialectTry {
    connection: MqttConnection,
    dialect: usize,
    follows_hang_up: bool,
}

impl Negotiation {
    /// Caddis speaks MQTT 5, so a hang-up is no refusal of it. Falling back would repeat messages: a
    /// hub goes on keeping for the link all that the bridge then fetches by a subscription.
    pub(super) fn expect_caddis(&mut self) {
        self.accepted = Some(0);
    }

    pub(super) async fn connect(
        &mut self,
        dialer: &Dialer,
        connect: &Connect<'_>,
    ) -> Result<MqttConnection, LinkError> {
        let mut attempt = self.try_each(dialer, connect).await?;
        // Some brokers refuse a version by hanging up, but so does a link that is only just coming
        // back. Falling back loses properties and exactly-once, so it takes the same outcome twice.
        // The best dialect gets two tries in a row, since a load balancer may have one dead server.
        if attempt.follows_hang_up && self.accepted != Some(attempt.dialect) {
            attempt.connection.disconnect().await;
            self.is_subscribed = false;
            attempt = match MqttConnection::open(dialer, &dialects(connect)[0]).await {
                Ok(connection) => DialectTry {
                    connection,
                    dialect: 0,
                    follows_hang_up: false,
                },
                Err(_) => self.try_each(dialer, connect).await?,
            };
        }
        self.accepted = Some(attempt.dialect);
        self.is_subscribed &= attempt.connection.terms.session_present;
        Ok(attempt.connection)
    }

    async fn try_each(
        &mut self,
        dialer: &Dialer,
        connect: &Connect<'_>,
    ) -> Result<DialectTry, LinkError> {
        let (mut hang_up, mut refusal) = (None, None);
        for (dialect, connect) in dialects(connect).iter().enumerate() {
            let error = match MqttConnection::open(dialer, connect).await {
                Ok(connection) => {
                    return Ok(DialectTry {
                        connection,
                        dialect,
                        follows_hang_up: hang_up.is_some(),
                    });
                }
                Err(error) => error,
            };
            match error {
                LinkError::Refused(Reason::UNSUPPORTED_PROTOCOL_VERSION, _) => {
                    refusal = Some(error)
                }
                LinkError::Refused(..) | LinkError::Unreachable(_) => return Err(error),
                LinkError::Lost(_) | LinkError::Garbled(_) if self.accepted != Some(dialect) => {
                    hang_up.get_or_insert(error);
                }
                _ => {
                    self.is_subscribed = false;
                    return Err(error);
                }
            }
        }
        Err(hang_up.or(refusal).expect("there is a dialect"))
    }
}

/// The forms of a CONNECT to try, best first.
///
/// Before MQTT 5, the top bit of the protocol level asks for no echo and for RETAIN as published.
/// Mosquitto and a few others know it, and the rest take it for an unknown version.
fn dialects<'a>(connect: &Connect<'a>) -> Vec<Connect<'a>> {
    let mut dialects = Vec::new();
    if connect.version == Version::V5 {
        dialects.push(connect.clone());
    }
    // Only MQTT 5 allows a password with no user name.
    if connect.user_name.is_some() || connect.password.is_none() {
        dialects.extend([true, false].map(|is_bridge| Connect {
            version: connect.version.min(Version::V311),
            is_bridge,
            ..connect.clone()
        }));
    }
    dialects
}
