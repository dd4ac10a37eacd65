//! The client's side of a WebSocket, as a byte stream. Each write is one binary frame.

use std::collections::VecDeque;
use std::io::{self, Read, Write};

use super::{Http, Response};

pub struct WebSocket<S> {
    /// The server's answer to the upgrade.
    pub response: Response,
    stream: S,
    received: VecDeque<u8>,
}

impl<S: Read + Write> WebSocket<S> {
    pub const CONTINUATION: u8 = 0x00;
    pub const TEXT: u8 = 0x01;
    pub const BINARY: u8 = 0x02;
    pub const CLOSE: u8 = 0x08;
    pub const PING: u8 = 0x09;
    pub const PONG: u8 = 0x0A;
    pub const FINAL: u8 = 0x80;

    /// Asks for an upgrade with the headers of `http`. A refusal is the server's response.
    #[track_caller]
    pub fn open(mut stream: S, http: Http, path: &str, protocols: &str) -> Result<Self, Response> {
        let response = http
            .header("Connection", "Upgrade")
            .header("Upgrade", "websocket")
            .header("Sec-WebSocket-Version", "13")
            .header("Sec-WebSocket-Key", "Y2FkZGlzLXRlc3Qta2V5IQ==")
            .header("Sec-WebSocket-Protocol", protocols)
            .send_over(&mut stream, "GET", path, "");
        if response.status != 101 {
            return Err(response);
        }
        Ok(Self {
            response,
            stream,
            received: VecDeque::new(),
        })
    }

    /// `first_byte` is an opcode, with or without [`Self::FINAL`].
    pub fn send_frame(&mut self, first_byte: u8, payload: &[u8]) -> io::Result<()> {
        const MASKED: u8 = 0x80;
        const MASK: [u8; 4] = [0x5A, 0x01, 0xC3, 0x7E];
        let mut frame = vec![first_byte];
        match payload.len() {
            len @ ..126 => frame.push(MASKED | len as u8),
            len @ ..0x1_0000 => {
                frame.push(MASKED | 126);
                frame.extend((len as u16).to_be_bytes());
            }
            len => {
                frame.push(MASKED | 127);
                frame.extend((len as u64).to_be_bytes());
            }
        }
        frame.extend(MASK);
        frame.extend(payload.iter().zip(MASK.iter().cycle()).map(|(a, b)| a ^ b));
        self.stream.write_all(&frame)
    }

    /// The next frame's opcode and payload.
    pub fn read_frame(&mut self) -> io::Result<(u8, Vec<u8>)> {
        let [first_byte, len] = self.read_array()?;
        let len = match len {
            126 => u16::from_be_bytes(self.read_array()?).into(),
            127 => u64::from_be_bytes(self.read_array()?) as usize,
            len => len.into(),
        };
        let mut payload = vec![0; len];
        self.stream.read_exact(&mut payload)?;
        Ok((first_byte & !Self::FINAL, payload))
    }

    fn read_array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut array = [0; N];
        self.stream.read_exact(&mut array).map(|()| array)
    }
}

impl<S: Read + Write> Read for WebSocket<S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.received.is_empty() {
            match self.read_frame()? {
                (Self::BINARY | Self::CONTINUATION, payload) => self.received = payload.into(),
                (Self::CLOSE, _) => return Ok(0),
                (Self::PING | Self::PONG, _) => {}
                (opcode, _) => panic!("MQTT travels in binary frames, not in type {opcode}"),
            }
        }
        self.received.read(buffer)
    }
}

impl<S: Read + Write> Write for WebSocket<S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let sent = self.send_frame(Self::FINAL | Self::BINARY, bytes);
        sent.map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stream.flush()
    }
}
