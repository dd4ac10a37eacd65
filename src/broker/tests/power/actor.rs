//! A client that keeps its half of a session through every crash of the broker, as MQTT asks.

use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::json;

use super::erasures;
use super::ledger::{Ledger, Number, number_of};
use super::users::{self, ADMIN};
use crate::broker::tests::client::{Got, Received, clean, durable, message, subscription};
use crate::broker::tests::rig::{Link, Rig};
use crate::log::Offset;
use crate::mqtt::AckKind::{PubAck, PubComp, PubRec, PubRel};
use crate::mqtt::{Connect, Disconnect, Packet, Publish, QoS, Reason, Will};

/// Few, so that they are soon used again.
const PACKET_IDS: u16 = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Publishes at this QoS, and now and then at QoS 0.
    Publisher(u8),
    /// Sends transactions at this QoS, and reads the replies.
    Clerk(u8),
    Subscriber {
        filter: &'static str,
        qos: u8,
        is_durable: bool,
        /// Only members of groups may read less, so that messages are parked for the others.
        reads_all: bool,
    },
    /// Each of its connections has a new client id, a will and an ephemeral key.
    Testator,
    /// Is owed nothing. Its sessions, subscriptions and wills come and go.
    Drifter,
    /// Asks for erasures, and never asks again for one that a crash may have lost.
    Eraser,
    /// Changes stored users and roles.
    Registrar,
}

pub struct Actor {
    pub index: usize,
    pub role: Role,
    /// What its application was given.
    pub seen: Vec<Received>,
    /// It is owed every message from this one on.
    pub owed_from: Option<Number>,
    /// Where history started when it first subscribed.
    pub first_floor: Offset,
    /// How many replayed messages it got that history no longer had.
    pub below_floor: u64,
    /// Publishes whose last acknowledgement has not come, oldest first.
    pub sending: Vec<Sending>,
    /// QoS 2 deliveries that await their PUBREL, with their payloads.
    pub unreleased: BTreeMap<u16, String>,
    /// The node that `link` is to.
    node: usize,
    link: Option<Link>,
    /// A testator's.
    estate: usize,
    /// The latest erasure that had been answered when it dialled.
    erased_before: usize,
    /// An eraser's or a registrar's request that awaits its PUBACK.
    asking: Option<usize>,
    is_accepted: bool,
    has_session: bool,
    /// Its chance in 100 of using a turn.
    diligence: u8,
}

#[derive(Debug)]
pub struct Sending {
    packet_id: u16,
    number: Number,
    is_released: bool,
}

impl Actor {
    pub fn new(index: usize, role: Role, rng: &mut Rng) -> Self {
        Self {
            index,
            role,
            seen: Vec::new(),
            owed_from: None,
            first_floor: 0,
            below_floor: 0,
            sending: Vec::new(),
            unreleased: BTreeMap::new(),
            node: 0,
            link: None,
            estate: 0,
            erased_before: 0,
            asking: None,
            is_accepted: false,
            has_session: false,
            diligence: match role {
                Role::Subscriber { .. } => rng.choice([5, 30, 100]).unwrap(),
                Role::Eraser => 30,
                _ => 100,
            },
        }
    }

    pub fn user(&self) -> String {
        match self.role {
            Role::Subscriber { .. } => format!("user-{}", self.index),
            _ => ADMIN.into(),
        }
    }

    pub fn step(&mut self, rigs: &mut [Rig], rng: &mut Rng, ledger: &mut Ledger) {
        if rng.u8(..100) >= self.diligence {
            return;
        }
        let Some(link) = self.link else {
            return self.dial(rigs, rng, ledger);
        };
        let rig = &mut rigs[self.node];
        for _ in 0..rng.u8(1..12) {
            self.read(rig, rng, ledger);
        }
        if self.is_accepted {
            (0..rng.u8(..3)).for_each(|_| self.publish(link, rig, rng, ledger));
        }
    }

    /// Does all that it can, and says whether there was anything. A testator only falls silent.
    pub fn catch_up(&mut self, rigs: &mut [Rig], rng: &mut Rng, ledger: &mut Ledger) -> bool {
        let is_unknown = ledger.registry.lacks(&self.user());
        let comes_back = self.link.is_none() && self.role != Role::Testator && !is_unknown;
        if comes_back {
            self.dial(rigs, rng, ledger);
        }
        let rig = &mut rigs[self.node];
        let reads = std::iter::from_fn(|| self.read(rig, rng, ledger).then_some(()));
        reads.count() > 0 || comes_back
    }

    fn dial(&mut self, rigs: &mut [Rig], rng: &mut Rng, ledger: &mut Ledger) {
        self.node = rng.usize(..rigs.len());
        let rig = &mut rigs[self.node];
        let must_wait = match self.role {
            // Until a member who reads all has joined, a group rightly skips what the others may not read.
            Role::Subscriber {
                filter, reads_all, ..
            } => {
                ledger.lacks_users
                    || ledger.registry.lacks(&self.user())
                    || !reads_all && !ledger.fully_read.contains(filter)
            }
            _ => false,
        };
        if !rig.is_active() || must_wait {
            return;
        }
        let mut client_id = format!("client-{}", self.index);
        if self.role == Role::Testator {
            self.estate = ledger.estates.open();
            client_id = self.estate.to_string();
        }
        (self.erased_before, self.asking) = (ledger.erasures.answered, None);
        let mut connect = match self.role {
            Role::Eraser | Role::Registrar => clean(&client_id),
            Role::Subscriber { is_durable, .. } if !is_durable => clean(&client_id),
            Role::Drifter => Connect {
                clean_start: rng.bool(),
                session_expiry: rng.u32(..3),
                will: Some(Will {
                    topic: "will",
                    qos: QoS::AtLeastOnce,
                    delay: rng.u32(..2),
                    ..Will::default()
                }),
                ..clean(&client_id)
            },
            Role::Testator => Connect {
                keep_alive: 5,
                will: Some(Will {
                    topic: "estates",
                    payload: client_id.as_bytes(),
                    ..Will::default()
                }),
                ..clean(&client_id)
            },
            // A downtime that was wrongly believed would end it.
            _ => Connect {
                session_expiry: 2 * 24 * 60 * 60,
                ..durable(&client_id)
            },
        };
        connect.receive_maximum = rng.choice([1, 3, 20, u16::MAX]).unwrap();
        if connect.clean_start {
            self.unreleased.clear();
        }
        let link = rig.dial(&connect, users::identity(self));
        rig.socket(link).capacity = rng.choice([4096, usize::MAX]).unwrap();
        self.link = Some(link);
    }

    pub fn hang_up(&mut self, rigs: &mut [Rig], rng: &mut Rng, ledger: &mut Ledger) {
        let rig = &mut rigs[self.node];
        let Some(link) = self.link.take() else { return };
        self.is_accepted = false;
        let socket = rig.socket(link);
        match rng.u8(..3) {
            0 => {
                rig.put(link, &Packet::Disconnect(Disconnect::default()));
                if self.role == Role::Testator {
                    ledger.estates.withdraw_will(self.estate);
                }
            }
            1 => {
                let arrives = rng.usize(..=socket.to_broker.len());
                socket.to_broker.truncate(arrives);
                socket.is_shut_by_client = true;
            }
            // The broker finds out when the next connection takes over.
            _ => socket.capacity = 0,
        }
    }

    /// False if there was nothing to read.
    fn read(&mut self, rig: &mut Rig, rng: &mut Rng, ledger: &mut Ledger) -> bool {
        let Some(link) = self.link else { return false };
        let Some(packet) = rig.take(link) else {
            let is_over = rig.socket(link).is_shut_by_broker;
            if is_over {
                (self.link, self.is_accepted) = (None, false);
            }
            return is_over;
        };
        match packet {
            Got::Refused(reason) => assert_eq!(reason, Reason::SERVER_UNAVAILABLE),
            Got::ConnAck { .. } if self.role == Role::Testator => {
                self.is_accepted = true;
                ledger.estates.accept(self.estate);
                let fields = format!(
                    r#"{{"key":"e/{}","value":1,"ephemeral":true}}"#,
                    self.estate
                );
                rig.put_publish(link, message("$request/kv/set", &fields, 0));
            }
            Got::ConnAck { session_present } => {
                self.accept(session_present);
                self.subscribe(link, rig, rng);
                for sending in &self.sending {
                    sending.send(link, rig, ledger, true);
                }
            }
            _ if !self.is_accepted => panic!("{packet:?} came before CONNACK"),
            Got::SubAck(reasons) => {
                assert!(!reasons[0].is_failure());
                if self.owed_from.is_none() {
                    self.owed_from = Some(ledger.next_number());
                    self.first_floor = ledger.floor;
                }
                if let Role::Subscriber {
                    filter,
                    is_durable: true,
                    reads_all: true,
                    ..
                } = self.role
                {
                    ledger.fully_read.insert(filter);
                }
            }
            Got::Message(message) => self.receive(link, rig, ledger, message),
            Got::Ack(PubRel, packet_id, _) => {
                self.unreleased.remove(&packet_id);
                rig.put_ack(link, PubComp, packet_id);
            }
            Got::Ack(PubAck, _, Reason::SUCCESS) if self.role == Role::Eraser => {
                (ledger.erasures).note_promise(self.asking.take().expect("it has asked"));
            }
            Got::Ack(PubAck, _, Reason::SUCCESS) if self.role == Role::Registrar => {
                (ledger.registry).acknowledge(self.asking.take().expect("it has asked"));
            }
            Got::Ack(kind, packet_id, reason) => {
                let index = (self.sending.iter().position(|it| it.packet_id == packet_id))
                    .expect("an acknowledgement answers something");
                assert!(kind == PubComp || !reason.is_failure(), "{reason}");
                ledger.acknowledge(self.sending[index].number);
                if kind == PubRec {
                    self.sending[index].is_released = true;
                    rig.put_ack(link, PubRel, packet_id);
                } else {
                    self.sending.remove(index);
                }
            }
            // A takeover can be by an attempt of its own that was held up on another node.
            Got::Disconnect(
                Reason::SERVER_SHUTTING_DOWN
                | Reason::SERVER_BUSY
                | Reason::SESSION_TAKEN_OVER
                | Reason::KEEP_ALIVE_TIMEOUT,
            ) => self.is_accepted = false,
            other => panic!("unexpected {other:?}"),
        }
        true
    }

    fn accept(&mut self, session_present: bool) {
        let role = self.role;
        assert!(
            session_present || !self.has_session,
            "{role:?} lost its session"
        );
        self.is_accepted = true;
        self.has_session = match role {
            Role::Subscriber { is_durable, .. } => is_durable,
            _ => !matches!(role, Role::Drifter | Role::Eraser | Role::Registrar),
        };
        if !self.has_session {
            self.unreleased.clear();
        }
    }

    /// Some clients subscribe only once, and others on every connection.
    fn subscribe(&mut self, link: Link, rig: &mut Rig, rng: &mut Rng) {
        let (filter, qos) = match self.role {
            Role::Publisher(_) | Role::Testator | Role::Registrar => return,
            _ if self.has_session && self.owed_from.is_some() && rng.bool() => return,
            Role::Clerk(qos) => ("reply", qos),
            Role::Eraser => ("erased", 0),
            Role::Subscriber { filter, qos, .. } => (filter, qos),
            Role::Drifter => {
                let filters = [
                    "#",
                    "$kv/#",
                    "$replay/latest/#",
                    "$replay/last-3/#",
                    "$share/d/#",
                ];
                (rng.choice(filters).unwrap(), rng.u8(..3))
            }
        };
        rig.put(link, &Packet::Subscribe(subscription(filter, qos)));
    }

    fn receive(&mut self, link: Link, rig: &mut Rig, ledger: &mut Ledger, message: Received) {
        ledger.observe(&message);
        if let Some(number) = number_of(&message) {
            ledger.erasures.check_delivery(self.erased_before, number);
        }
        self.below_floor += u64::from(message.offset.is_some_and(|it| it < ledger.floor));
        let packet_id = message.packet_id;
        match message.qos {
            QoS::AtMostOnce => {}
            QoS::AtLeastOnce => rig.put_ack(link, PubAck, packet_id),
            QoS::ExactlyOnce => rig.put_ack(link, PubRec, packet_id),
        }
        if let Some(payload) = self.unreleased.get(&packet_id) {
            return assert_eq!(*payload, message.payload, "a packet id names two messages");
        }
        if message.qos == QoS::ExactlyOnce {
            self.unreleased.insert(packet_id, message.payload.clone());
        }
        self.seen.push(message);
    }

    fn publish(&mut self, link: Link, rig: &mut Rig, rng: &mut Rng, ledger: &mut Ledger) {
        if self.role == Role::Eraser && self.asking.is_none() && rng.u8(..3) == 0 {
            let request = *self.asking.insert(ledger.erasures.next_request());
            let fields =
                json!({"filter": erasures::FILTER, "replyTo": "erased", "requestId": request});
            rig.put_publish(
                link,
                message("$request/history/erase", &fields.to_string(), 1),
            );
        }
        if self.role == Role::Registrar
            && self.asking.is_none()
            && let Some((number, op, fields)) = ledger.registry.next_change()
        {
            self.asking = Some(number);
            rig.put_publish(
                link,
                message(&format!("$request/{op}"), &fields.to_string(), 1),
            );
        }
        let is_free = |id: &u16| self.sending.iter().all(|it| it.packet_id != *id);
        let Some(packet_id) = (1..=PACKET_IDS).find(is_free) else {
            return;
        };
        let number = match self.role {
            Role::Publisher(qos) => ledger.add_message(self.index, qos, rng),
            Role::Clerk(qos) if rng.u8(..3) == 0 => ledger.add_transaction(self.index, qos),
            _ => return,
        };
        let sending = Sending {
            packet_id,
            number,
            is_released: false,
        };
        sending.send(link, rig, ledger, false);
        if ledger.entry(number).qos > 0 {
            self.sending.push(sending);
        }
    }
}

impl Sending {
    fn send(&self, link: Link, rig: &mut Rig, ledger: &Ledger, dup: bool) {
        if self.is_released {
            return rig.put_ack(link, PubRel, self.packet_id);
        }
        let entry = ledger.entry(self.number);
        let (topic, retain) = match entry.is_transaction() {
            true => ("$request/txn", false),
            false => (entry.topic.as_str(), entry.retain),
        };
        let publish = Publish {
            packet_id: self.packet_id,
            retain,
            dup,
            ..message(topic, &entry.payload, entry.qos)
        };
        rig.put(link, &Packet::Publish(publish));
    }
}
