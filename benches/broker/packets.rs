//! The MQTT packets that every client here sends.

use serde_json::Value;

use crate::mqtt::client::{self, Incoming};
use crate::mqtt::encode::OutgoingPublish;
use crate::mqtt::{self, Connect, Disconnect, Packet, QoS, Subscribe, Version, properties};
use crate::server::PASSWORD;
use crate::{Error, Result};

#[derive(Clone, Copy, PartialEq)]
pub enum Session {
    Clean,
    Durable,
    /// Needs MQTT 5.
    Expiring {
        seconds: u32,
    },
}

pub fn connect(
    out: &mut Vec<u8>,
    version: Version,
    client_id: &str,
    session: Session,
    user_name: Option<&str>,
) {
    let connect = Connect {
        clean_start: session == Session::Clean,
        session_expiry: match session {
            Session::Clean => 0,
            Session::Durable => u32::MAX,
            Session::Expiring { seconds } => seconds,
        },
        keep_alive: 600,
        user_name,
        password: user_name.map(|_| PASSWORD.as_bytes()),
        ..Connect::new(version, client_id)
    };
    client::connect(out, &connect);
}

pub fn subscribe(out: &mut Vec<u8>, version: Version, filters: &[impl AsRef<str>], qos: QoS) {
    let subscribe = Subscribe {
        packet_id: 1,
        filters: filters.iter().map(|it| (it.as_ref(), qos.into())).collect(),
        ..Subscribe::default()
    };
    client::encode(out, version, &Packet::Subscribe(subscribe));
}

pub fn disconnect(out: &mut Vec<u8>, version: Version) {
    client::encode(out, version, &Packet::Disconnect(Disconnect::default()));
}

/// A request to Caddis in MQTT 5. At QoS 0 its reply is its only acknowledgement, as in Redis.
pub fn request(out: &mut Vec<u8>, op: &str, fields: &str, reply_topic: &str) {
    let mut properties = Vec::new();
    properties::put_response_topic(&mut properties, reply_topic);
    let request = OutgoingPublish {
        topic: &["$request/", op].concat(),
        properties: &properties,
        payload: fields.as_bytes(),
        ..OutgoingPublish::default()
    };
    request.encode(Version::V5, out);
}

/// Fails unless Caddis's reply says that the request succeeded.
pub fn check_reply(reply: &[u8]) -> Result<()> {
    // Parsing every reply would make the generator the limit.
    if reply.starts_with(br#"{"ok":true"#) || serde_json::from_slice::<Value>(reply)?["ok"] == true
    {
        return Ok(());
    }
    Err(format!("Caddis replied {:?}", String::from_utf8_lossy(reply)).into())
}

/// Takes the first MQTT 5 packet off `input`, if it is whole.
pub fn take<'a>(input: &mut &'a [u8]) -> Result<Option<Incoming<'a>>> {
    let Some(frame) = mqtt::frame(input, mqtt::MAX_PACKET_SIZE)? else {
        return Ok(None);
    };
    *input = &input[frame.len()..];
    Ok(Some(Incoming::decode(frame, Version::V5)?))
}

pub fn unexpected(packet: &Incoming) -> Error {
    let packet = format!("{packet:?}");
    format!("a refusal or an unexpected packet: {packet:.300}").into()
}
