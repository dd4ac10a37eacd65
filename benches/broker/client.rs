//! One blocking MQTT 5 client, for work that is done a step at a time.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::Value;

use crate::mqtt::client::Incoming;
use crate::mqtt::encode::OutgoingPublish;
use crate::mqtt::{QoS, Reason, Version};
use crate::packets::{self, Session};
use crate::{Result, net};

struct Message {
    topic: String,
    payload: Vec<u8>,
}

pub struct Client {
    socket: TcpStream,
    reply_topic: String,
    input: Vec<u8>,
    messages: VecDeque<Message>,
    /// What the broker said to the last packet that needs an answer.
    answer: Option<Reason>,
}

impl Client {
    pub fn connect(port: u16, id: &str, session: Session) -> Result<Self> {
        Self::open(port, id, session, None)
    }

    /// A clean session whose client id is its user's name.
    pub fn log_in(port: u16, user: &str) -> Result<Self> {
        Self::open(port, user, Session::Clean, Some(user))
    }

    fn open(port: u16, id: &str, session: Session, user: Option<&str>) -> Result<Self> {
        let mut client = Self {
            socket: net::connect(port)?,
            reply_topic: format!("reply/{id}"),
            input: Vec::new(),
            messages: VecDeque::new(),
            answer: None,
        };
        client.exchange(|out| packets::connect(out, Version::V5, id, session, user))?;
        Ok(client)
    }

    pub fn set_patience(&self, patience: Duration) -> Result<()> {
        Ok(self.socket.set_read_timeout(Some(patience))?)
    }

    /// At QoS 0.
    pub fn subscribe(&mut self, filter: &str) -> Result<()> {
        self.exchange(|out| packets::subscribe(out, Version::V5, &[filter], QoS::AtMostOnce))
    }

    /// At QoS 1.
    pub fn publish(&mut self, topic: &str, payload: &[u8]) -> Result<()> {
        self.publish_at(QoS::AtLeastOnce, topic, payload)
    }

    /// At QoS 0 or 1.
    pub fn publish_at(&mut self, qos: QoS, topic: &str, payload: &[u8]) -> Result<()> {
        let message = OutgoingPublish {
            topic,
            qos,
            packet_id: 1,
            payload,
            ..OutgoingPublish::default()
        };
        match qos {
            QoS::AtMostOnce => self.send(|out| message.encode(Version::V5, out)),
            _ => self.exchange(|out| message.encode(Version::V5, out)),
        }
    }

    /// Returns whether the broker accepts a message on this topic.
    pub fn try_publish(&mut self, topic: &str) -> Result<bool> {
        match self.publish(topic, b"") {
            Err(_) if self.answer.is_some() => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// Returns the payload of the next message, which must be on this topic.
    pub fn receive(&mut self, topic: &str) -> Result<Vec<u8>> {
        loop {
            match self.messages.pop_front() {
                Some(message) if message.topic == topic => return Ok(message.payload),
                Some(other) => return Err(format!("a stray message on {:?}", other.topic).into()),
                None => self.read()?,
            }
        }
    }

    pub fn subscribe_to_replies(&mut self) -> Result<()> {
        self.subscribe(&self.reply_topic.clone())
    }

    pub fn request(&mut self, op: &str, fields: &Value) -> Result<Value> {
        self.send_request(op, fields)?;
        self.next_reply()
    }

    pub fn send_request(&mut self, op: &str, fields: &Value) -> Result<()> {
        let topic = self.reply_topic.clone();
        self.send(|out| packets::request(out, op, &fields.to_string(), &topic))
    }

    pub fn next_reply(&mut self) -> Result<Value> {
        let reply = self.receive(&self.reply_topic.clone())?;
        packets::check_reply(&reply)?;
        Ok(serde_json::from_slice(&reply)?)
    }

    pub fn leave(mut self) -> Result<()> {
        self.send(|out| packets::disconnect(out, Version::V5))?;
        self.socket.read_to_end(&mut self.input)?;
        Ok(())
    }

    fn send(&mut self, packet: impl FnOnce(&mut Vec<u8>)) -> Result<()> {
        let mut out = Vec::new();
        packet(&mut out);
        Ok(self.socket.write_all(&out)?)
    }

    /// Sends a packet and waits for its acknowledgement.
    fn exchange(&mut self, packet: impl FnOnce(&mut Vec<u8>)) -> Result<()> {
        self.send(packet)?;
        self.answer = None;
        loop {
            match self.answer {
                None => self.read()?,
                Some(reason) if reason.is_failure() => {
                    return Err(format!("refused: {reason:?}").into());
                }
                Some(_) => return Ok(()),
            }
        }
    }

    fn read(&mut self) -> Result<()> {
        let mut buffer = [0; 16 << 10];
        match self.socket.read(&mut buffer) {
            Ok(0) => return Err("the server closed the connection".into()),
            Ok(count) => self.input.extend_from_slice(&buffer[..count]),
            Err(error) => return Err(format!("no answer from the server: {error}").into()),
        }
        let mut rest = &self.input[..];
        while let Some(packet) = packets::take(&mut rest)? {
            match packet {
                Incoming::Publish { publish, .. } => self.messages.push_back(Message {
                    topic: publish.topic.to_owned(),
                    payload: publish.payload.to_vec(),
                }),
                Incoming::Accepted(_) => self.answer = Some(Reason::SUCCESS),
                Incoming::Ack { ack, .. } => self.answer = Some(ack.reason),
                Incoming::SubAck(ack) => self.answer = ack.reasons.first().copied(),
                other => return Err(packets::unexpected(&other)),
            }
        }
        self.input.drain(..self.input.len() - rest.len());
        Ok(())
    }
}
