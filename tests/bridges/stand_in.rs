//! A strict broker on loopback, which keeps the rules that it is given and notes each breach.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use rustls_pki_types::pem::PemObject;
use rustls_pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig, ServerConnection, StreamOwned};

use crate::support::mqtt::encode::{self, OutgoingPublish};
use crate::support::mqtt::{QoS, client};
use crate::support::*;

/// It acknowledges once the client has been quiet this long, so that a window fills up first.
const QUIET: Duration = Duration::from_millis(30);

#[derive(PartialEq)]
pub enum Reaction {
    Answer(Reason),
    HangUp,
    Ignore,
}

pub const ACCEPT: Reaction = Reaction::Answer(Reason::SUCCESS);

pub struct Rules {
    /// The folder of `caddis cert`. With it, a client needs TLS, SNI and a certificate.
    pub certificates: Option<Box<Path>>,
    pub alpn: Option<&'static str>,
    pub receive_maximum: u8,
    /// Further properties of its CONNACK.
    pub terms: &'static [u8],
    /// Each gets what has happened so far.
    pub on_connect: fn(&Connect, &Seen) -> Reaction,
    pub on_publish: fn(&Publish, &Seen) -> Reaction,
}

impl Rules {
    pub const LENIENT: Self = Self {
        certificates: None,
        alpn: None,
        receive_maximum: 100,
        terms: &[],
        on_connect: |_, _| ACCEPT,
        on_publish: |_, _| ACCEPT,
    };
}

#[derive(Default)]
pub struct Seen {
    /// The version of each CONNECT, and whether it had the bridge bit.
    pub connects: Vec<(Version, bool)>,
    pub filters: Vec<String>,
    /// The topic and payload of each message that was accepted.
    pub messages: Vec<(String, String)>,
    pub publishes: usize,
    pub retained: usize,
    pub pings: usize,
    pub breaches: Vec<&'static str>,
}

/// Dropping it checks that no rule was broken.
pub struct StandIn {
    pub address: SocketAddr,
    seen: Arc<Mutex<Seen>>,
}

impl StandIn {
    /// It sends each new subscription without a wildcard the message `hello`.
    pub fn start(rules: Rules) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let seen = Arc::new(Mutex::default());
        let shared = Arc::downgrade(&seen);
        thread::spawn(move || {
            // A bridge has one connection at a time.
            for (socket, seen) in
                (listener.incoming()).map_while(|it| it.ok().zip(shared.upgrade()))
            {
                let _closed_either_way = secure(socket, &rules, &seen);
            }
        });
        Self { address, seen }
    }

    pub fn url(&self) -> String {
        format!("mqtt://{}", self.address)
    }

    pub fn seen(&self) -> MutexGuard<'_, Seen> {
        self.seen.lock().unwrap()
    }

    /// Waits for a message with this payload, and returns every payload so far.
    #[track_caller]
    pub fn await_payload(&self, last: &str) -> Vec<String> {
        eventually(&format!("the stand-in has {last:?}"), || {
            let payloads = Vec::from_iter(self.seen().messages.iter().map(|it| it.1.clone()));
            payloads.iter().any(|it| it == last).then_some(payloads)
        })
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        if !thread::panicking() {
            assert_eq!(self.seen().breaches, [""; 0]);
        }
    }
}

fn secure(mut socket: TcpStream, rules: &Rules, seen: &Mutex<Seen>) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let Some(folder) = &rules.certificates else {
        socket.set_read_timeout(Some(QUIET))?;
        return serve(socket, rules, seen);
    };
    let certificate = |name| CertificateDer::from_pem_file(folder.join(name)).unwrap();
    let key = PrivateKeyDer::from_pem_file(folder.join("server.key")).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(certificate("ca.crt")).unwrap();
    let provider = Arc::new(aws_lc_rs::default_provider());
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
    let builder = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(verifier.build().unwrap());
    let mut config = (builder.with_single_cert(vec![certificate("server.crt")], key)).unwrap();
    config.alpn_protocols = Vec::from_iter(rules.alpn.map(Vec::from));

    let mut tls = ServerConnection::new(config.into()).unwrap();
    tls.complete_io(&mut socket)?;
    if tls.server_name().is_none() || tls.alpn_protocol() != rules.alpn.map(str::as_bytes) {
        seen.lock().unwrap().breaches.push("SNI or ALPN is missing");
    }
    socket.set_read_timeout(Some(QUIET))?;
    serve(StreamOwned::new(tls, socket), rules, seen)
}

fn serve(mut stream: impl Read + Write, rules: &Rules, seen: &Mutex<Seen>) -> io::Result<()> {
    let mut conversation = Conversation {
        rules,
        peer: None,
        out: Vec::new(),
        unacknowledged: Vec::new(),
    };
    let (mut input, mut chunk) = (Vec::new(), [0; 32 << 10]);
    loop {
        match stream.read(&mut chunk) {
            Ok(0) => return Ok(()),
            Ok(len) => input.extend_from_slice(&chunk[..len]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => conversation.acknowledge(),
            Err(error) => return Err(error),
        }
        let mut stays = true;
        while stays && let Some(frame) = mqtt::frame(&input, usize::MAX).unwrap() {
            let (len, mut seen) = (frame.len(), seen.lock().unwrap());
            stays = match conversation.peer {
                None => {
                    conversation.connect(&Connect::decode(frame).unwrap(), &input[..len], &mut seen)
                }
                Some(peer) => {
                    conversation.take(Packet::decode(frame, peer.version).unwrap(), &mut seen)
                }
            };
            input.drain(..len);
        }
        stream.write_all(&std::mem::take(&mut conversation.out))?;
        stream.flush()?;
        if !stays {
            return Ok(());
        }
    }
}

/// Its methods return whether the connection stays.
struct Conversation<'a> {
    rules: &'a Rules,
    peer: Option<encode::Peer>,
    out: Vec<u8>,
    unacknowledged: Vec<(u16, Reason)>,
}

impl Conversation<'_> {
    fn connect(&mut self, connect: &Connect, bytes: &[u8], seen: &mut Seen) -> bool {
        // Decoding drops user properties, so a CONNECT that has any encodes differently.
        let mut again = Vec::new();
        client::connect(&mut again, connect);
        if again != bytes {
            seen.breaches.push("the CONNECT has user properties");
        }
        let reaction = (self.rules.on_connect)(connect, seen);
        seen.connects.push((connect.version, connect.is_bridge));
        match reaction {
            ACCEPT if connect.version == V5 => {
                let list = [&[0x21, 0, self.rules.receive_maximum], self.rules.terms].concat();
                let len = list.len() as u8;
                self.out = [&[0x20, 3 + len, 0, 0, len], &list[..]].concat();
            }
            ACCEPT => self.out = vec![0x20, 2, 0, 0],
            Reaction::Answer(reason) => {
                encode::refuse_connect(&mut self.out, encode::Peer::new(V311), reason, "");
                return false;
            }
            Reaction::HangUp | Reaction::Ignore => return false,
        }
        self.peer = Some(connect.peer());
        true
    }

    fn take(&mut self, packet: Packet, seen: &mut Seen) -> bool {
        let peer = self.peer.unwrap();
        match packet {
            Packet::Publish(publish) => return self.publish(&publish, seen),
            Packet::Subscribe(subscribe) => {
                if subscribe.filters.len() > 8 || !subscribe.user_properties.is_empty() {
                    let breach = "a SUBSCRIBE has over 8 filters, or user properties";
                    seen.breaches.push(breach);
                }
                let granted = vec![Reason::GRANTED_QOS_1; subscribe.filters.len()];
                encode::suback(&mut self.out, peer, subscribe.packet_id, &granted, None);
                for (topic, _) in subscribe.filters {
                    seen.filters.push(topic.into());
                    let hello = OutgoingPublish {
                        topic,
                        payload: b"hello",
                        ..OutgoingPublish::default()
                    };
                    if !topic.contains(['+', '#']) {
                        hello.encode(peer.version, &mut self.out);
                    }
                }
            }
            Packet::PingReq => {
                seen.pings += 1;
                encode::pingresp(&mut self.out);
            }
            Packet::Disconnect(_) => return false,
            _ => seen.breaches.push("an unexpected packet"),
        }
        true
    }

    fn publish(&mut self, publish: &Publish, seen: &mut Seen) -> bool {
        if publish.qos != QoS::AtLeastOnce {
            seen.breaches.push("a message is not at QoS 1");
        }
        if self.unacknowledged.len() == usize::from(self.rules.receive_maximum) {
            seen.breaches.push("too many messages are in flight");
        }
        let reaction = (self.rules.on_publish)(publish, seen);
        seen.publishes += 1;
        seen.retained += usize::from(publish.retain);
        match reaction {
            Reaction::Answer(reason) => {
                self.unacknowledged.push((publish.packet_id, reason));
                let payload = String::from_utf8_lossy(publish.payload).into_owned();
                let accepted = (!reason.is_failure()).then(|| (publish.topic.into(), payload));
                seen.messages.extend(accepted);
                true
            }
            Reaction::HangUp => false,
            Reaction::Ignore => true,
        }
    }

    /// The clouds do not promise to acknowledge in order, so this does it in reverse.
    fn acknowledge(&mut self) {
        while let Some(((id, reason), peer)) = self.unacknowledged.pop().zip(self.peer) {
            encode::ack(&mut self.out, peer, AckKind::PubAck, id, reason, None);
        }
    }
}
