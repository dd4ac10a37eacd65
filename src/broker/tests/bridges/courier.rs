//! A bridge from one Caddis to another: the real sender and receiver, and the protocol between them.

use std::collections::VecDeque;

use super::driver::{Driver, Running};
use crate::bridge::receiver::Receiver;
use crate::bridge::{LinkFault, PeerMemory, Verdict};
use crate::broker::tests::client::{durable, message};
use crate::broker::tests::rig::{Link, Rig};
use crate::config::BridgeConfig;
use crate::mqtt::bridge::{OPEN_TOPIC, OPENED_TOPIC, Opened, STORED_TOPIC, Stored};
use crate::mqtt::client::Incoming;
use crate::mqtt::{self, Publish, QoS, Reason, Version};
use crate::runtime::Attempt;

pub struct Courier {
    pub driver: Driver<Option<CourierConnection>>,
    pub window: usize,
    /// The node of the peer to connect to next.
    next_peer: usize,
}

pub struct CourierConnection {
    node: usize,
    link: Link,
    receiver: Receiver,
    is_open: bool,
    in_flight: VecDeque<u16>,
}

fn tell_stored(peer: &mut Rig, link: Link, stored: Stored) {
    let payload = serde_json::to_string(&stored).unwrap();
    peer.put_publish(link, message(STORED_TOPIC, &payload, 0));
}

impl Courier {
    pub fn new(config: &BridgeConfig) -> Self {
        Self {
            driver: Driver::new(config),
            window: 20,
            next_peer: 0,
        }
    }

    /// Ends a node's connection. Unless `is_noticed`, the peer is left with a half-open one.
    pub fn cut(&mut self, node: usize, rig: &mut Rig, peers: &mut [Rig], is_noticed: bool) {
        if let Some(running) = self.driver.on(node, rig)
            && let Some(it) = &running.link
        {
            peers[it.node].socket(it.link).is_shut_by_client = is_noticed;
            running.fail(rig, &LinkFault::new("cut"));
        }
    }

    /// Does one thing for the bridge on a node, and returns false if there is none to do.
    pub fn step(&mut self, node: usize, rig: &mut Rig, peers: &mut [Rig]) -> bool {
        let config = self.driver.config.clone();
        let Some(running) = self.driver.on(node, rig) else {
            return false;
        };
        let Some(connection) = &running.link else {
            if !running.may_connect(rig) {
                return false;
            }
            self.next_peer = (self.next_peer + 1) % peers.len();
            let peer = &mut peers[self.next_peer];
            if !peer.is_active() {
                running.fail(rig, &LinkFault::new("nobody listens"));
                return true;
            }
            let client_id = format!("{}-{}", config.name, running.run.broker);
            let connect = mqtt::Connect {
                maximum_packet_size: rig.config.limits.max_packet_size as u32,
                ..durable(&client_id)
            };
            running.link = Some(CourierConnection {
                node: self.next_peer,
                link: peer.dial(&connect, peer.identity.clone()),
                receiver: Receiver::new(running.run, rig.core().memory()),
                is_open: false,
                in_flight: VecDeque::new(),
            });
            return true;
        };
        let peer = &mut peers[connection.node];
        match read(running, &config, rig, peer) {
            Ok(has_read) => has_read | write(running, self.window, rig, peer),
            Err(why) => {
                let link = running.link.as_ref().unwrap().link;
                peer.socket(link).is_shut_by_client = true;
                running.fail(rig, &LinkFault::new(why));
                true
            }
        }
    }
}

/// Takes one packet from the peer, if there is one.
fn read(
    running: &mut Running<Option<CourierConnection>>,
    config: &BridgeConfig,
    rig: &mut Rig,
    peer: &mut Rig,
) -> Result<bool, String> {
    let connection = running.link.as_mut().unwrap();
    if connection.receiver.must_reconnect() && connection.in_flight.is_empty() {
        return Err("messages were skipped".into());
    } else if !(connection.receiver).may_read(!connection.in_flight.is_empty()) {
        return Ok(false);
    }
    let socket = peer.socket(connection.link);
    let Some(len) = (mqtt::frame(&socket.to_client, usize::MAX).unwrap()).map(|it| it.len()) else {
        return (!socket.is_shut_by_broker)
            .then_some(false)
            .ok_or("closed".into());
    };
    let bytes = Vec::from_iter(socket.to_client.drain(..len));
    let frame = mqtt::frame(&bytes, usize::MAX).unwrap().unwrap();
    match Incoming::decode(frame, Version::V5).unwrap() {
        Incoming::Accepted(ack) => {
            assert!(ack.bridge_versions.is_some_and(mqtt::bridge::is_spoken));
            let open = serde_json::to_string(&connection.receiver.open(config)).unwrap();
            peer.put_publish(connection.link, message(OPEN_TOPIC, &open, 1));
        }
        Incoming::Publish { publish, .. } if publish.topic == OPENED_TOPIC => {
            let opened: Opened = serde_json::from_slice(publish.payload).unwrap();
            connection.receiver.peer = Some(opened.broker);
            let bookmark = rig.core().received_from(running.run, opened.broker);
            tell_stored(peer, connection.link, Stored { bookmark });
            (running.sender).connected(rig.core(), PeerMemory::Bookmark(opened.bookmark));
        }
        Incoming::Publish { publish, .. } => {
            _ = connection.receiver.push(config.inward(), &publish)
        }
        Incoming::Ack { ack, .. } if !connection.is_open && !ack.reason.is_failure() => {
            connection.is_open = true
        }
        Incoming::Ack { ack, why, .. } if connection.is_open => {
            assert_eq!(connection.in_flight.pop_front(), Some(ack.packet_id));
            let why = why.unwrap_or_default().to_owned();
            let verdict = match ack.reason {
                Reason::SUCCESS => Verdict::Accepted,
                Reason::NOT_AUTHORIZED => Verdict::Forbidden(why),
                Reason::TOPIC_NAME_INVALID | Reason::PAYLOAD_FORMAT_INVALID => {
                    Verdict::Refused(why)
                }
                _ => Verdict::Busy(why),
            };
            running.sender.settle(1, verdict);
        }
        other => return Err(format!("{other:?}")),
    }
    Ok(true)
}

fn write(
    running: &mut Running<Option<CourierConnection>>,
    window: usize,
    rig: &mut Rig,
    peer: &mut Rig,
) -> bool {
    let Some(connection) = running.link.as_mut().filter(|it| it.is_open) else {
        return false;
    };
    let has_moved = |attempt| matches!(attempt, Attempt::Done(()) | Attempt::Retry(0));
    let has_stored = has_moved(connection.receiver.poll(rig.core()));
    if let bookmark @ Some(_) = std::mem::take(&mut connection.receiver.stored).bookmark {
        tell_stored(peer, connection.link, Stored { bookmark });
    }
    let room = match connection.receiver.must_reconnect() {
        true => 0,
        false => window - connection.in_flight.len(),
    };
    let parcel = match (room > 0).then(|| running.sender.poll(rig.core(), room)) {
        Some(Attempt::Done(parcel)) => parcel,
        other => return has_stored || matches!(other, Some(Attempt::Retry(0))),
    };
    for it in parcel.iter() {
        let mut properties = Vec::new();
        it.put_properties(Some(running.run.broker), &mut properties);
        let publish = Publish {
            topic: &it.topic,
            qos: QoS::AtLeastOnce,
            retain: it.retain,
            expiry: it.expiry,
            properties: properties.into(),
            payload: it.payload,
            ..Publish::default()
        };
        (connection.in_flight).push_back(peer.put_publish(connection.link, publish));
    }
    true
}
