//! A blocking MQTT client that does nothing unless told to.
//!
//! Messages and other packets queue separately, as a broker may interleave them in any way.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use super::mqtt::client::{self, Incoming};
use super::mqtt::encode::{self, Peer};
use super::mqtt::{self, Disconnect, QoS};
use super::{
    Accepted, AckKind, Answer, Connect, Message, PATIENCE, Packet, Publish, Reason, Reply, V5,
    Version,
};

#[track_caller]
pub fn qos(level: u8) -> QoS {
    QoS::from_level(level).unwrap()
}

/// A CONNECT that resumes a session, or starts one that never expires.
pub fn durable(version: Version, client_id: &str) -> Connect<'_> {
    Connect {
        clean_start: false,
        session_expiry: u32::MAX,
        ..Connect::new(version, client_id)
    }
}

/// A PUBLISH to adjust, as in `Publish { retain: true, ..message("a", "on", 1) }`.
pub fn message<'a>(
    topic: &'a str,
    payload: &'a (impl AsRef<[u8]> + ?Sized),
    level: u8,
) -> Publish<'a> {
    Publish {
        topic,
        payload: payload.as_ref(),
        qos: qos(level),
        ..Publish::default()
    }
}

pub trait Stream: Read + Write + Send {}
impl<S: Read + Write + Send> Stream for S {}

/// Dropping a client closes its socket with no DISCONNECT.
pub struct Client {
    pub version: Version,
    pub client_id: String,
    pub accepted: Accepted,
    socket: TcpStream,
    stream: Box<dyn Stream>,
    input: Vec<u8>,
    consumed: usize,
    messages: VecDeque<Message>,
    replies: VecDeque<Reply>,
    last_packet_id: u16,
    pub(super) has_reply_topic: bool,
}

impl Client {
    #[track_caller]
    pub fn dial(address: SocketAddr) -> Self {
        Self::over(address, |socket| socket)
    }

    /// Speaks through a layer, such as TLS or [`super::WebSocket`].
    #[track_caller]
    pub fn over<S: Stream + 'static>(
        address: SocketAddr,
        layer: impl FnOnce(TcpStream) -> S,
    ) -> Self {
        Self::on(open_socket(address), layer)
    }

    /// An accepted connection, or `None` if the broker is down or turns the client away.
    #[track_caller]
    pub fn reach(address: SocketAddr, connect: &Connect) -> Option<Self> {
        let mut client = Self::on(prepare(TcpStream::connect(address).ok()?), |socket| socket);
        client.send_connect(connect);
        let Reply::Accepted(accepted) = client.read()? else {
            return None;
        };
        client.accepted = accepted;
        Some(client)
    }

    pub fn on<S: Stream + 'static>(socket: TcpStream, layer: impl FnOnce(TcpStream) -> S) -> Self {
        Self {
            version: V5,
            client_id: String::new(),
            accepted: Accepted::default(),
            stream: Box::new(layer(socket.try_clone().unwrap())),
            socket,
            input: Vec::new(),
            consumed: 0,
            messages: VecDeque::new(),
            replies: VecDeque::new(),
            last_packet_id: 0,
            has_reply_topic: false,
        }
    }

    #[track_caller]
    pub fn connect(&mut self, connect: &Connect) {
        if let Err(refusal) = self.try_connect(connect) {
            panic!("{connect:?} was refused: {refusal:?}");
        }
    }

    /// A refusal before MQTT 5 is given as the matching MQTT 5 reason.
    #[track_caller]
    pub fn try_connect(&mut self, connect: &Connect) -> Result<(), Answer> {
        self.send_connect(connect);
        match self.read() {
            Some(Reply::Accepted(accepted)) => self.accepted = accepted,
            Some(Reply::Refused(answer)) => return Err(answer),
            other => panic!("expected CONNACK, got {other:?}"),
        }
        if let Some(assigned) = &self.accepted.assigned_client_id {
            self.client_id = assigned.clone();
        }
        Ok(())
    }

    #[track_caller]
    pub fn send_connect(&mut self, connect: &Connect) {
        (self.version, self.client_id) = (connect.version, connect.client_id.into());
        let mut bytes = Vec::new();
        client::connect(&mut bytes, connect);
        self.send_bytes(&bytes);
    }

    #[track_caller]
    pub fn send(&mut self, packet: &Packet) {
        let mut bytes = Vec::new();
        client::encode(&mut bytes, self.version, packet);
        self.send_bytes(&bytes);
    }

    #[track_caller]
    pub fn send_ack(&mut self, kind: AckKind, packet_id: u16) {
        let (mut bytes, peer) = (Vec::new(), Peer::new(self.version));
        encode::ack(&mut bytes, peer, kind, packet_id, Reason::SUCCESS, None);
        self.send_bytes(&bytes);
    }

    /// Writing to a closed connection is no error: the next read reports the close.
    #[track_caller]
    pub fn send_bytes(&mut self, bytes: &[u8]) {
        let written = self.stream.write_all(bytes);
        if let Err(error) = written.and_then(|()| self.stream.flush()) {
            assert!(!is_timeout(&error), "the broker stopped reading");
        }
    }

    pub fn next_packet_id(&mut self) -> u16 {
        self.last_packet_id = self.last_packet_id % u16::MAX + 1;
        self.last_packet_id
    }

    /// The next packet on the wire, past any that are queued, or `None` once it is closed.
    #[track_caller]
    pub fn read(&mut self) -> Option<Reply> {
        loop {
            if let Some(frame) = mqtt::frame(&self.input[self.consumed..], usize::MAX).unwrap() {
                self.consumed += frame.len();
                return Some(Incoming::decode(frame, self.version).unwrap().into());
            }
            self.input.drain(..self.consumed);
            self.consumed = 0;
            let mut chunk = [0; 32 * 1024];
            match self.stream.read(&mut chunk) {
                Ok(0) => return None,
                Ok(len) => self.input.extend_from_slice(&chunk[..len]),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if is_timeout(&error) => {
                    panic!("{:?} waited in vain for a packet", self.client_id)
                }
                Err(_) => return None,
            }
        }
    }

    /// Queues one more packet, unless the connection is closed.
    #[track_caller]
    fn fill(&mut self) -> Option<()> {
        match self.read()? {
            Reply::Message(message) => self.messages.push_back(message),
            reply => self.replies.push_back(reply),
        }
        Some(())
    }

    #[track_caller]
    fn fill_or_panic(&mut self) {
        if self.fill().is_none() {
            panic!("{:?} was closed after {:?}", self.client_id, self.replies);
        }
    }

    #[track_caller]
    pub(super) fn take_message(&mut self, is_wanted: impl Fn(&Message) -> bool) -> Message {
        let mut index = 0;
        loop {
            match self.messages.get(index) {
                Some(message) if is_wanted(message) => return self.messages.remove(index).unwrap(),
                Some(_) => index += 1,
                None => self.fill_or_panic(),
            }
        }
    }

    /// The next packet that is not a message, or `None` once the connection is closed.
    #[track_caller]
    pub fn try_reply(&mut self) -> Option<Reply> {
        while self.replies.is_empty() {
            self.fill()?;
        }
        self.replies.pop_front()
    }

    #[track_caller]
    pub fn reply(&mut self) -> Reply {
        self.try_reply().expect("the broker closed the connection")
    }

    #[track_caller]
    pub fn expect_ack(&mut self, kind: AckKind, packet_id: u16) -> Answer {
        match self.reply() {
            Reply::Ack(found, id, answer) if (found, id) == (kind, packet_id) => answer,
            other => panic!("expected {kind:?} {packet_id}, got {other:?}"),
        }
    }

    #[track_caller]
    pub fn ping(&mut self) {
        self.send(&Packet::PingReq);
        assert_eq!(self.reply(), Reply::PingResp);
    }

    /// Waits for the broker to close the connection, passing over messages. Returns the refusing
    /// CONNACK or the DISCONNECT, if one came.
    #[track_caller]
    pub fn expect_close(&mut self) -> Option<Answer> {
        let answer = self.try_reply().map(|reply| match reply {
            Reply::Disconnect(answer) | Reply::Refused(answer) => answer,
            other => panic!("expected a close, got {other:?}"),
        });
        assert_eq!(self.try_reply(), None, "a packet followed {answer:?}");
        answer
    }

    /// Waits for a close, which in MQTT 5 must give `reason`.
    #[track_caller]
    pub fn expect_disconnect(&mut self, reason: Reason) {
        let answer = self.expect_close();
        let found = answer.as_ref().map(|answer| answer.reason);
        assert_eq!(found, (self.version == V5).then_some(reason), "{answer:?}");
    }

    /// Leaves cleanly, and waits until the broker has seen it.
    #[track_caller]
    pub fn disconnect(self) {
        self.disconnect_with(Disconnect::default());
    }

    #[track_caller]
    pub fn disconnect_with(mut self, disconnect: Disconnect) {
        self.send(&Packet::Disconnect(disconnect));
        while self.read().is_some() {}
    }

    /// Changes how long it waits for a packet.
    pub fn set_patience(&self, patience: Duration) {
        self.socket.set_read_timeout(Some(patience)).unwrap();
    }

    /// Ends the connection with a TCP reset.
    pub fn reset(self) {
        let socket = socket2::SockRef::from(&self.socket);
        socket.set_linger(Some(Duration::ZERO)).unwrap();
    }
}

#[track_caller]
pub(super) fn open_socket(address: SocketAddr) -> TcpStream {
    prepare(TcpStream::connect(address).unwrap())
}

fn prepare(socket: TcpStream) -> TcpStream {
    socket.set_nodelay(true).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.set_write_timeout(Some(PATIENCE)).unwrap();
    socket
}

fn is_timeout(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut)
}
