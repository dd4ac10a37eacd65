//! What lies between a protocol's bytes and the socket.

use std::io::{ErrorKind, Read, Write};
use std::sync::Arc;

use tokio_rustls::rustls::{ClientConfig, ClientConnection};

use super::Endpoint;
use super::websocket::WebSocket;
use crate::Result;

#[derive(Clone)]
pub enum Transport {
    Tcp,
    Tls(Arc<ClientConfig>),
    WebSocket,
}

pub enum Layer {
    Tls(Box<ClientConnection>),
    WebSocket(WebSocket),
}

impl Layer {
    /// Plain TCP has no layer.
    pub fn new(endpoint: &Endpoint) -> Result<Option<Self>> {
        Ok(match &endpoint.transport {
            Transport::Tcp => None,
            Transport::WebSocket => Some(Self::WebSocket(WebSocket::new(endpoint.port))),
            Transport::Tls(config) => {
                let mut tls = ClientConnection::new(config.clone(), "localhost".try_into()?)?;
                // The load's windows bound what is queued.
                tls.set_buffer_limit(None);
                Some(Self::Tls(Box::new(tls)))
            }
        })
    }

    /// Moves what it can of `plain` to `wire`, along with any handshake that is due.
    pub fn wrap(&mut self, plain: &mut Vec<u8>, wire: &mut Vec<u8>) -> Result<()> {
        match self {
            Self::WebSocket(websocket) => websocket.wrap(plain, wire),
            Self::Tls(tls) => {
                tls.writer().write_all(plain)?;
                plain.clear();
                while tls.wants_write() {
                    tls.write_tls(wire)?;
                }
            }
        }
        Ok(())
    }

    /// Appends what `wire` carries to `plain`.
    pub fn unwrap(&mut self, mut wire: &[u8], plain: &mut Vec<u8>) -> Result<()> {
        match self {
            Self::WebSocket(websocket) => websocket.unwrap(wire, plain),
            Self::Tls(tls) => {
                while tls.read_tls(&mut wire)? > 0 {
                    tls.process_new_packets()?;
                    match tls.reader().read_to_end(plain) {
                        Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                        _ => return Err("the server ended the TLS session".into()),
                    }
                    if wire.is_empty() {
                        break;
                    }
                }
                Ok(())
            }
        }
    }
}
