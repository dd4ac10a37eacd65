//! Caddis's requests, over MQTT 5 and over HTTP.

use serde_json::json;

use super::{Protocol, Received, RunsScripts, SetsKeys};
use crate::Result;
use crate::mqtt::client::Incoming;
use crate::mqtt::{QoS, Reason, Version};
use crate::net::http::Response;
use crate::packets::{self, Session};
use crate::server::Ports;

pub trait Requests: Protocol {
    /// `fields` is a JSON object.
    fn request(&mut self, op: &str, fields: &str, out: &mut Vec<u8>);
}

impl<P: Requests> SetsKeys for P {
    fn set(&mut self, key: &str, value: &str, out: &mut Vec<u8>) {
        let fields = [r#"{"key":""#, key, r#"","value":""#, value, r#""}"#];
        self.request("kv/set", &fields.concat(), out);
    }
}

impl<P: Requests> RunsScripts for P {
    fn load(&mut self, source: &str, out: &mut Vec<u8>) {
        self.request("script/load", &json!({ "source": source }).to_string(), out);
    }

    fn run(&mut self, sha: &str, keys: &[&str], args: &[&str], out: &mut Vec<u8>) {
        // These need no escapes, so Rust's notation is JSON's.
        let fields = format!(r#"{{"sha":{sha:?},"keys":{keys:?},"args":{args:?}}}"#);
        self.request("script/run", &fields, out);
    }
}

pub struct CaddisMqtt {
    reply_topic: String,
}

impl Protocol for CaddisMqtt {
    fn greet(name: &str, out: &mut Vec<u8>) -> Self {
        let reply_topic = format!("reply/{name}");
        packets::connect(out, Version::V5, name, Session::Clean, None);
        packets::subscribe(out, Version::V5, &[&reply_topic], QoS::AtMostOnce);
        Self { reply_topic }
    }

    fn receive(&mut self, input: &mut &[u8], _: &mut Vec<u8>) -> Result<Received> {
        match packets::take(input)? {
            None => return Ok(Received::Nothing),
            Some(Incoming::Accepted(_)) => return Ok(Received::Other),
            Some(Incoming::SubAck(ack)) if ack.reasons == [Reason::SUCCESS] => {}
            Some(Incoming::Publish { publish, .. }) => packets::check_reply(publish.payload)?,
            Some(other) => return Err(packets::unexpected(&other)),
        }
        Ok(Received::Reply)
    }
}

impl Requests for CaddisMqtt {
    fn request(&mut self, op: &str, fields: &str, out: &mut Vec<u8>) {
        packets::request(out, op, fields, &self.reply_topic);
    }
}

pub struct CaddisHttp;

impl Protocol for CaddisHttp {
    fn port(ports: Ports) -> u16 {
        ports.http
    }

    fn greet(_: &str, out: &mut Vec<u8>) -> Self {
        Self.request("history/info", "{}", out);
        Self
    }

    fn receive(&mut self, input: &mut &[u8], _: &mut Vec<u8>) -> Result<Received> {
        let Some(response) = Response::parse(input)? else {
            return Ok(Received::Nothing);
        };
        response.expect_status(200)?;
        *input = &input[response.length..];
        Ok(Received::Reply)
    }
}

impl Requests for CaddisHttp {
    fn request(&mut self, op: &str, fields: &str, out: &mut Vec<u8>) {
        let length = fields.len();
        let head = format!("POST /v1/{op} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}");
        out.extend([&head, "\r\n\r\n", fields].concat().bytes());
    }
}
