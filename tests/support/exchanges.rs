//! The test client's whole exchanges: subscribing, publishing, receiving and requests.

use std::sync::atomic::{AtomicU64, Ordering};

use serde_json::Value;

use super::mqtt::{QoS, Subscribe, SubscribeOptions, Unsubscribe, client};
use super::{AckKind, Answer, Client, Message, Packet, Publish, Reply, message, qos};

impl Client {
    #[track_caller]
    pub fn subscribe(&mut self, filter: &str, level: u8) {
        self.subscribe_with(filter, qos(level).into());
    }

    #[track_caller]
    pub fn subscribe_with(&mut self, filter: &str, options: SubscribeOptions) {
        let answers = self.exchange_subscribe(Subscribe {
            filters: vec![(filter, options)],
            ..Subscribe::default()
        });
        assert_eq!(answers[0].reason, options.qos.into(), "{answers:?}");
    }

    #[track_caller]
    pub fn try_subscribe(&mut self, filter: &str, level: u8) -> Answer {
        let subscribe = Subscribe {
            filters: vec![(filter, qos(level).into())],
            ..Subscribe::default()
        };
        self.exchange_subscribe(subscribe).remove(0)
    }

    /// Fills in the packet identifier, and returns an answer for each filter.
    #[track_caller]
    pub fn exchange_subscribe(&mut self, mut subscribe: Subscribe) -> Vec<Answer> {
        let packet_id = self.next_packet_id();
        subscribe.packet_id = packet_id;
        self.send(&Packet::Subscribe(subscribe));
        match self.reply() {
            Reply::SubAck(id, answers) if id == packet_id => answers,
            other => panic!("expected SUBACK {packet_id}, got {other:?}"),
        }
    }

    #[track_caller]
    pub fn unsubscribe(&mut self, filter: &str) -> Answer {
        let (packet_id, filters) = (self.next_packet_id(), vec![filter]);
        self.send(&Packet::Unsubscribe(Unsubscribe { packet_id, filters }));
        match self.reply() {
            Reply::UnsubAck(id, mut answers) if id == packet_id => {
                answers.pop().unwrap_or_default()
            }
            other => panic!("expected UNSUBACK {packet_id}, got {other:?}"),
        }
    }

    /// Returns once the broker has taken the message, at any QoS.
    #[track_caller]
    pub fn publish(&mut self, topic: &str, payload: impl AsRef<[u8]>, level: u8) {
        self.publish_with(message(topic, &payload, level));
    }

    /// Publishes a retained message at QoS 1.
    #[track_caller]
    pub fn retain(&mut self, topic: &str, payload: impl AsRef<[u8]>) {
        self.publish_with(Publish {
            retain: true,
            ..message(topic, &payload, 1)
        });
    }

    #[track_caller]
    pub fn publish_with(&mut self, publish: Publish) {
        let answer = self.try_publish(publish);
        assert!(!answer.reason.is_failure(), "refused: {answer:?}");
    }

    /// Fills in the packet identifier, and returns what PUBACK or PUBREC said.
    #[track_caller]
    pub fn try_publish(&mut self, publish: Publish) -> Answer {
        self.try_publish_all([publish]).remove(0)
    }

    /// Publishes many messages, hundreds to a round trip.
    #[track_caller]
    pub fn publish_all<P: AsRef<[u8]>>(
        &mut self,
        topic: &str,
        payloads: impl IntoIterator<Item = P>,
        level: u8,
    ) {
        let payloads: Vec<P> = payloads.into_iter().collect();
        let messages = payloads.iter().map(|it| message(topic, it, level));
        for answer in self.try_publish_all(messages) {
            assert!(!answer.reason.is_failure(), "refused: {answer:?}");
        }
    }

    #[track_caller]
    pub fn try_publish_all<'a>(
        &mut self,
        messages: impl IntoIterator<Item = Publish<'a>>,
    ) -> Vec<Answer> {
        let window = usize::from(self.accepted.receive_maximum).clamp(1, 500);
        let mut messages = messages.into_iter().peekable();
        let mut answers = Vec::new();
        while messages.peek().is_some() {
            let (mut bytes, mut sent) = (Vec::new(), Vec::new());
            for mut publish in messages.by_ref().take(window) {
                publish.packet_id = self.next_packet_id();
                sent.push((publish.qos, publish.packet_id));
                client::encode(&mut bytes, self.version, &Packet::Publish(publish));
            }
            self.send_bytes(&bytes);
            answers.extend(self.complete(&sent));
        }
        answers
    }

    #[track_caller]
    fn complete(&mut self, sent: &[(QoS, u16)]) -> Vec<Answer> {
        let (mut answers, mut to_release) = (Vec::new(), Vec::new());
        for &(qos, id) in sent {
            let answer = match qos {
                QoS::AtMostOnce => Answer::default(),
                QoS::AtLeastOnce => self.expect_ack(AckKind::PubAck, id),
                QoS::ExactlyOnce => self.expect_ack(AckKind::PubRec, id),
            };
            if qos == QoS::ExactlyOnce && !answer.reason.is_failure() {
                to_release.push(id);
            }
            answers.push(answer);
        }
        for &id in &to_release {
            self.send_ack(AckKind::PubRel, id);
        }
        for &id in &to_release {
            self.expect_ack(AckKind::PubComp, id);
        }
        if let Some((QoS::AtMostOnce, _)) = sent.last() {
            self.ping();
        }
        answers
    }

    /// The next message, acknowledged.
    #[track_caller]
    pub fn receive(&mut self) -> Message {
        let message = self.receive_unacked();
        self.acknowledge(&message);
        message
    }

    #[track_caller]
    pub fn receive_unacked(&mut self) -> Message {
        self.take_message(|_| true)
    }

    /// The next message on `topic`, acknowledged. Others stay queued.
    #[track_caller]
    pub fn receive_on(&mut self, topic: &str) -> Message {
        let message = self.take_message(|message| message.topic == topic);
        self.acknowledge(&message);
        message
    }

    #[track_caller]
    pub fn acknowledge(&mut self, message: &Message) {
        let id = message.packet_id;
        match qos(message.qos) {
            QoS::AtMostOnce => {}
            QoS::AtLeastOnce => self.send_ack(AckKind::PubAck, id),
            QoS::ExactlyOnce => {
                self.send_ack(AckKind::PubRec, id);
                self.expect_ack(AckKind::PubRel, id);
                self.send_ack(AckKind::PubComp, id);
            }
        }
    }

    /// Checks that the next messages have these payloads, and returns them, acknowledged.
    #[track_caller]
    pub fn expect<P: AsRef<str>>(&mut self, payloads: impl IntoIterator<Item = P>) -> Vec<Message> {
        let mut messages = Vec::new();
        for payload in payloads {
            let message = self.receive();
            assert_eq!(message.text(), payload.as_ref(), "{message:?}");
            messages.push(message);
        }
        messages
    }

    /// Everything that arrives ahead of a marker which this client sends itself on `$marker/...`.
    ///
    /// The marker queues behind what plain subscriptions are owed. It may overtake a replay or a
    /// group, so end those with a message that their own filter matches.
    #[track_caller]
    pub fn drain(&mut self) -> Vec<Message> {
        static MARKERS: AtomicU64 = AtomicU64::new(0);
        let marker = format!("$marker/{}", MARKERS.fetch_add(1, Ordering::Relaxed));
        self.subscribe(&marker, 1);
        self.publish(&marker, "", 1);
        let mut messages = Vec::new();
        loop {
            match self.receive() {
                message if message.topic == marker => break,
                message => messages.push(message),
            }
        }
        self.unsubscribe(&marker);
        messages
    }

    /// Checks, without sleeping, that no message is on its way. See [`Self::drain`].
    #[track_caller]
    pub fn expect_silence(&mut self) {
        assert_eq!(self.drain(), [], "{:?} expected silence", self.client_id);
    }

    /// Sends `$request/<op>` and returns the reply, which comes on `reply/<client id>`.
    #[track_caller]
    pub fn request(&mut self, op: &str, fields: Value) -> Value {
        self.send_request(op, fields);
        self.response()
    }

    /// Returns once the request is acknowledged, which for a wait is at once.
    #[track_caller]
    pub fn send_request(&mut self, op: &str, mut fields: Value) {
        let reply_topic = self.reply_topic();
        if !std::mem::replace(&mut self.has_reply_topic, true) {
            self.subscribe(&reply_topic, 1);
        }
        fields["replyTo"] = reply_topic.into();
        self.publish(&format!("$request/{op}"), fields.to_string(), 1);
    }

    /// The next reply to a request.
    #[track_caller]
    pub fn response(&mut self) -> Value {
        self.receive_on(&self.reply_topic()).json()
    }

    fn reply_topic(&self) -> String {
        format!("reply/{}", self.client_id)
    }
}
