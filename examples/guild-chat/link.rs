//! Requests and messages over an ordinary MQTT 3.1.1 client library.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use rumqttc::{Client, Event, MqttOptions, NetworkOptions, Packet, QoS};
use serde_json::Value;

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Nothing in this example is ever idle for long, so silence means that something went wrong.
const PATIENCE: Duration = Duration::from_secs(30);

pub struct Message {
    pub topic: String,
    pub payload: String,
}

impl Message {
    pub fn json(&self) -> Result<Value> {
        Ok(serde_json::from_str(&self.payload)?)
    }
}

pub struct Link {
    client: Client,
    reply_topic: String,
    incoming: Receiver<Message>,
    /// Messages that came while a reply was awaited.
    set_aside: VecDeque<Message>,
}

impl Link {
    pub fn connect(client_id: &str, port: u16) -> Result<Self> {
        let (client, mut connection) =
            Client::new(MqttOptions::new(client_id, "127.0.0.1", port), 16);
        let mut network = NetworkOptions::new();
        network.set_tcp_nodelay(true);
        connection.eventloop.set_network_options(network);

        let (sender, incoming) = mpsc::channel();
        thread::spawn(move || {
            for event in connection.iter().map_while(std::result::Result::ok) {
                if let Event::Incoming(Packet::Publish(publish)) = event {
                    let payload = String::from_utf8_lossy(&publish.payload).into_owned();
                    let _link_was_dropped = sender.send(Message {
                        topic: publish.topic,
                        payload,
                    });
                }
            }
        });
        let link = Self {
            client,
            reply_topic: format!("replies/{client_id}"),
            incoming,
            set_aside: VecDeque::new(),
        };
        link.subscribe(&link.reply_topic)?;
        Ok(link)
    }

    pub fn subscribe(&self, filter: &str) -> Result<()> {
        Ok(self.client.subscribe(filter, QoS::AtLeastOnce)?)
    }

    pub fn publish(&self, topic: &str, payload: &Value) -> Result<()> {
        Ok(self
            .client
            .publish(topic, QoS::AtLeastOnce, false, payload.to_string())?)
    }

    pub fn receive(&mut self) -> Result<Message> {
        match self.set_aside.pop_front() {
            Some(message) => Ok(message),
            None => Ok(self.incoming.recv_timeout(PATIENCE)?),
        }
    }

    /// Sends a request and waits for its reply. A refusal is an error.
    pub fn request(&mut self, op: &str, mut fields: Value) -> Result<Value> {
        fields["replyTo"] = self.reply_topic.as_str().into();
        self.publish(&format!("$request/{op}"), &fields)?;
        loop {
            let message = self.incoming.recv_timeout(PATIENCE)?;
            if message.topic == self.reply_topic {
                let reply = message.json()?;
                return if reply["ok"] == true {
                    Ok(reply)
                } else {
                    Err(format!("{op}: {}", reply["error"]).into())
                };
            }
            self.set_aside.push_back(message);
        }
    }
}
