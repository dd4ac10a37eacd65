//! The core against a model that keeps plain queues of copies, under random use and crashes.
//!
//! The broker comes to rest after each step, so the model can say exactly what every client gets.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use fastrand::Rng;

use super::client::{Got, clean, qos, success};
use super::for_each_seed;
use super::rig::{Link, Rig};
use crate::auth::Identity;
use crate::mqtt::AckKind::{PubAck, PubComp, PubRec, PubRel};
use crate::mqtt::{
    Connect, Disconnect, Packet, Publish, QoS, Reason, Subscribe, SubscribeOptions, Unsubscribe,
    Will, topic,
};

const CLIENTS: [&str; 4] = ["w", "x", "y", "z"];
const TOPICS: [&str; 5] = ["a", "a/b", "a/b/c", "b/b", "$x/b"];
const FILTERS: [&str; 7] = ["#", "a/#", "a/+", "+/b", "a", "a/b/c", "$x/#"];
const MAX_BACKLOG: usize = 6;

/// Every payload is different.
#[derive(Clone, Debug, PartialEq)]
struct Message {
    topic: String,
    payload: String,
    qos: QoS,
    retain: bool,
    subscription_ids: Vec<u32>,
}

#[derive(Default)]
struct Session {
    number: u32,
    link: Option<Link>,
    outlasts_connection: bool,
    receive_maximum: usize,
    will: Option<Message>,
    subscriptions: BTreeMap<&'static str, (SubscribeOptions, u32)>,
    /// A retained message comes with the filter that asked for it.
    queue: VecDeque<(Message, Option<&'static str>)>,
    in_flight: Vec<InFlight>,
    /// QoS 0 messages, which may wait while others are in flight.
    live: VecDeque<Message>,
    unreleased: BTreeSet<u16>,
    answers: Vec<Got>,
    /// In this step. Until it does, a client whose window is full is sent nothing from its queue.
    has_spoken: bool,
}

struct InFlight {
    message: Message,
    /// The broker chooses it, and must then keep to it.
    packet_id: Option<u16>,
    is_sent: bool,
    is_released: bool,
}

struct Test {
    rig: Rig,
    rng: Rng,
    sessions: BTreeMap<&'static str, Session>,
    /// With the number of the publisher's session.
    retained: BTreeMap<String, (Message, u32)>,
    last_number: u32,
}

impl Test {
    fn number(&mut self) -> u32 {
        self.last_number += 1;
        self.last_number
    }

    fn session(&mut self, id: &str) -> &mut Session {
        self.sessions.get_mut(id).unwrap()
    }

    fn random_message(&mut self) -> Message {
        let is_deletion = self.rng.u8(..20) == 0;
        let number = self.number().to_string();
        Message {
            topic: self.rng.choice(TOPICS).unwrap().into(),
            payload: if is_deletion { String::new() } else { number },
            qos: qos(self.rng.u8(..3)),
            retain: is_deletion || self.rng.u8(..4) == 0,
            subscription_ids: Vec::new(),
        }
    }

    fn route(&mut self, message: &Message, origin: u32) {
        if message.payload.is_empty() {
            self.retained.remove(&message.topic);
        } else if message.retain {
            (self.retained).insert(message.topic.clone(), (message.clone(), origin));
        }
        for session in self.sessions.values_mut() {
            let matching: Vec<_> = (session.subscriptions.iter())
                .filter(|(filter, _)| topic::matches(filter, &message.topic))
                .filter(|(_, (options, _))| !(options.no_local && origin == session.number))
                .map(|(_, subscription)| *subscription)
                .collect();
            let Some(highest) = matching.iter().map(|(options, _)| options.qos).max() else {
                continue;
            };
            let mut copy = Message {
                qos: message.qos.min(highest),
                retain: false,
                subscription_ids: matching.iter().map(|(_, id)| *id).collect(),
                ..message.clone()
            };
            copy.subscription_ids.sort_unstable();
            if copy.qos == QoS::AtMostOnce {
                session.live.extend(session.link.map(|_| copy));
                continue;
            }
            session.queue.push_back((copy, None));
            let queued = session.queue.iter().map(|(it, _)| it);
            let owed = queued.chain(session.in_flight.iter().map(|it| &it.message));
            if owed.filter(|it| !it.retain).count() > MAX_BACKLOG {
                let oldest = session.queue.iter().position(|(it, _)| !it.retain);
                session.queue.remove(oldest.unwrap());
            }
        }
    }

    fn depart(&mut self, id: &str, publishes_will: bool) {
        let session = self.session(id);
        session.link = None;
        session.live.clear();
        (session.in_flight.iter_mut()).for_each(|it| it.is_sent = false);
        let number = session.number;
        if let Some(will) = session.will.take().filter(|_| publishes_will) {
            self.route(&will, number);
        }
        if !self.session(id).outlasts_connection {
            self.sessions.remove(id);
        }
    }

    fn connect(&mut self, id: &'static str) {
        let will = self.rng.bool().then(|| self.random_message());
        let connect = Connect {
            clean_start: self.rng.u8(..6) == 0,
            session_expiry: if self.rng.u8(..6) == 0 { 0 } else { u32::MAX },
            receive_maximum: self.rng.u16(1..5),
            will: will.as_ref().map(|will| Will {
                topic: &will.topic,
                payload: will.payload.as_bytes(),
                qos: will.qos,
                retain: will.retain,
                ..Will::default()
            }),
            ..clean(id)
        };
        let (link, is_present) = self.rig.connect_as(Identity::Open, &connect);
        if let Some(old) = self.sessions.get(id).and_then(|session| session.link) {
            let farewell = Got::Disconnect(Reason::SESSION_TAKEN_OVER);
            assert_eq!(self.rig.packets(old), [farewell]);
            self.depart(id, true);
        }
        if connect.clean_start {
            self.sessions.remove(id);
        }
        assert_eq!(is_present, self.sessions.contains_key(id));
        let number = self.number();
        let session = self.sessions.entry(id).or_insert_with(|| Session {
            number,
            ..Session::default()
        });
        session.link = Some(link);
        session.has_spoken = true;
        session.outlasts_connection = connect.session_expiry > 0;
        session.receive_maximum = connect.receive_maximum.into();
        session.will = will;
    }

    fn subscribe(&mut self, id: &str, link: Link) {
        let (filter, identifier) = (self.rng.choice(FILTERS).unwrap(), self.number());
        let options = SubscribeOptions {
            no_local: self.rng.u8(..4) == 0,
            ..qos(self.rng.u8(..3)).into()
        };
        let subscribe = Subscribe {
            packet_id: 1,
            identifier: Some(identifier),
            filters: vec![(filter, options)],
            ..Subscribe::default()
        };
        self.rig.put(link, &Packet::Subscribe(subscribe));
        let session = self.sessions.get_mut(id).unwrap();
        session.answers.push(Got::SubAck(vec![options.qos.into()]));
        session.subscriptions.insert(filter, (options, identifier));
        session.queue.retain(|(_, asker)| *asker != Some(filter));
        for (name, (message, origin)) in &self.retained {
            if topic::matches(filter, name) && !(options.no_local && *origin == session.number) {
                let copy = Message {
                    qos: message.qos.min(options.qos),
                    subscription_ids: vec![identifier],
                    ..message.clone()
                };
                session.queue.push_back((copy, Some(filter)));
            }
        }
    }

    fn unsubscribe(&mut self, id: &str, link: Link) {
        let filter = self.rng.choice(FILTERS).unwrap();
        let (packet_id, filters) = (1, vec![filter]);
        (self.rig).put(
            link,
            &Packet::Unsubscribe(Unsubscribe { packet_id, filters }),
        );
        let session = self.session(id);
        session.answers.push(Got::UnsubAck);
        session.subscriptions.remove(filter);
        session.queue.retain(|(_, asker)| *asker != Some(filter));
    }

    fn publish(&mut self, id: &str, link: Link) {
        self.session(id).has_spoken = true;
        let (message, packet_id) = (self.random_message(), self.rng.u16(1..4));
        let publish = Publish {
            topic: &message.topic,
            payload: message.payload.as_bytes(),
            qos: message.qos,
            retain: message.retain,
            packet_id,
            ..Publish::default()
        };
        self.rig.put(link, &Packet::Publish(publish));
        let session = self.session(id);
        let (kind, is_new) = match message.qos {
            QoS::AtMostOnce => (None, true),
            QoS::AtLeastOnce => (Some(PubAck), true),
            QoS::ExactlyOnce => (Some(PubRec), session.unreleased.insert(packet_id)),
        };
        (session.answers).extend(kind.map(|kind| success(kind, packet_id)));
        if is_new {
            let origin = session.number;
            self.route(&message, origin);
        }
    }

    fn release(&mut self, id: &str, link: Link) {
        let packet_id = self.rng.u16(1..4);
        self.rig.put_ack(link, PubRel, packet_id);
        let session = self.session(id);
        let reason = match session.unreleased.remove(&packet_id) {
            true => Reason::SUCCESS,
            false => Reason::PACKET_IDENTIFIER_NOT_FOUND,
        };
        session.answers.push(Got::Ack(PubComp, packet_id, reason));
    }

    /// Any message in flight, not only the oldest.
    fn acknowledge(&mut self, id: &str, link: Link) {
        let session = self.sessions.get_mut(id).unwrap();
        let sent = session.in_flight.iter().filter(|it| it.is_sent).count();
        let Some(index) = self.rng.choice(0..sent) else {
            return;
        };
        let entry = &mut session.in_flight[index];
        let packet_id = entry.packet_id.unwrap();
        if entry.message.qos == QoS::ExactlyOnce && !entry.is_released {
            entry.is_released = true;
            session.answers.push(success(PubRel, packet_id));
            return self.rig.put_ack(link, PubRec, packet_id);
        }
        let kind = if entry.is_released { PubComp } else { PubAck };
        session.in_flight.remove(index);
        session.has_spoken = true;
        self.rig.put_ack(link, kind, packet_id);
    }

    fn is_current(retained: &BTreeMap<String, (Message, u32)>, copy: &Message) -> bool {
        !copy.retain || (retained.get(&copy.topic)).is_some_and(|it| it.0.payload == copy.payload)
    }

    fn crash(&mut self) {
        // A restart may or may not send again a retained message that has since been replaced.
        let mut in_flight = self.sessions.values().flat_map(|it| &it.in_flight);
        if in_flight.any(|it| !it.is_released && !Self::is_current(&self.retained, &it.message)) {
            return;
        }
        self.rig.flush();
        self.rig.crash_for(0);
        for id in CLIENTS {
            if self.sessions.contains_key(id) {
                self.depart(id, false);
            }
        }
    }

    fn step(&mut self) {
        let id = self.rng.choice(CLIENTS).unwrap();
        let link = self.sessions.get(id).and_then(|session| session.link);
        match (self.rng.u8(..100), link) {
            (0..2, _) => self.crash(),
            (2..5, _) => self.rig.checkpoint(),
            (5..7, _) | (7..40, None) => self.connect(id),
            (_, None) => {}
            (7..10, Some(link)) => {
                self.rig.lose(link);
                self.depart(id, true);
            }
            (10..12, Some(link)) => {
                (self.rig).put(link, &Packet::Disconnect(Disconnect::default()));
                self.depart(id, false);
            }
            (12..22, Some(link)) => self.subscribe(id, link),
            (22..26, Some(link)) => self.unsubscribe(id, link),
            (26..33, Some(link)) => self.release(id, link),
            (33..58, Some(link)) => self.publish(id, link),
            (_, Some(link)) => self.acknowledge(id, link),
        }
        self.rig.settle();
        for session in self.sessions.values_mut() {
            if let Some(link) = session.link {
                let is_current = |copy: &Message| Self::is_current(&self.retained, copy);
                session.queue.retain(|(copy, _)| is_current(copy));
                session.check(self.rig.packets(link));
            }
        }
    }
}

impl Session {
    /// What is due now, in order, and whether each is a repeat.
    fn send(&mut self) -> Vec<(Message, bool)> {
        let has_spoken = std::mem::take(&mut self.has_spoken) || !self.answers.is_empty();
        let mut due = Vec::new();
        for (earlier, entry) in self.in_flight.iter_mut().enumerate() {
            match (entry.is_sent, entry.is_released) {
                (true, _) => {}
                (_, true) => (self.answers).push(success(PubRel, entry.packet_id.unwrap())),
                _ if earlier >= self.receive_maximum => return due,
                _ => due.push((entry.message.clone(), true)),
            }
            entry.is_sent = true;
        }
        let has_room = |in_flight: &[_]| in_flight.len() < self.receive_maximum;
        if !has_spoken && !has_room(&self.in_flight) {
            return due;
        }
        while let Some((message, _)) = (self.queue)
            .pop_front_if(|(it, _)| it.qos == QoS::AtMostOnce || has_room(&self.in_flight))
        {
            due.push((message.clone(), false));
            self.in_flight
                .extend((message.qos > QoS::AtMostOnce).then_some(InFlight {
                    message,
                    packet_id: None,
                    is_sent: true,
                    is_released: false,
                }));
        }
        due
    }

    fn check(&mut self, packets: Vec<Got>) {
        let due = self.send();
        let (mut paced, mut answers, mut new_ids) = (Vec::new(), Vec::new(), Vec::new());
        for packet in packets {
            let Got::Message(mut got) = packet else {
                answers.push(packet);
                continue;
            };
            got.subscription_ids.sort_unstable();
            let message = Message {
                topic: got.topic,
                payload: got.payload,
                qos: got.qos,
                retain: got.retain,
                subscription_ids: got.subscription_ids,
            };
            if message.qos == QoS::AtMostOnce && !message.retain {
                assert_eq!(Some(message), self.live.pop_front());
                continue;
            }
            let mut in_flight = self.in_flight.iter();
            let bound = in_flight.find(|it| it.packet_id == Some(got.packet_id));
            assert_eq!(bound.map(|it| &it.message), got.dup.then_some(&message));
            new_ids.extend((!got.dup && got.packet_id != 0).then_some(got.packet_id));
            paced.push((message, got.dup));
        }
        assert_eq!(paced, due);
        assert_eq!(answers, std::mem::take(&mut self.answers));
        assert!(self.live.is_empty() || !self.in_flight.is_empty());
        let new = self
            .in_flight
            .iter_mut()
            .filter(|it| it.packet_id.is_none());
        new.zip(new_ids)
            .for_each(|(it, id)| it.packet_id = Some(id));
    }
}

#[test]
fn every_client_gets_exactly_what_the_model_says() {
    for_each_seed(30, |seed| {
        let mut test = Test {
            rig: Rig::with(|config| {
                config.sessions.max_backlog = Some(MAX_BACKLOG as u64);
                config.history.max_size = 8 << 10;
                config.history.exclude = vec!["b/#".into()];
            }),
            rng: Rng::with_seed(seed),
            sessions: BTreeMap::new(),
            retained: BTreeMap::new(),
            last_number: 0,
        };
        (0..500).for_each(|_| test.step());
    });
}
