//! Opening listening sockets.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};

use socket2::{Domain, Socket, Type};
use tokio::net::UnixListener;

use super::client_socket::{ClientSocket, SocketStream};
use super::proxy::canonical;
use super::unix_socket::{self, SocketFile};
use crate::config::{Bind, Listener};

/// The kernel would otherwise keep megabytes for each client that does not read, as a copy of its own.
#[cfg(target_os = "linux")]
const KERNEL_UNSENT_BYTES: u32 = 128 << 10;
/// The listen backlog has room for a whole fleet reconnecting. The kernel caps it at `somaxconn`.
const BACKLOG: i32 = 65_535;

/// How many times to look for a port that is free on both loopback addresses.
const FREE_PORT_ATTEMPTS: usize = 16;

/// The address that a Unix socket's clients are taken to have.
const UNIX_PEER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {bind}: {source}{}", self.advice())]
pub(crate) struct BindError {
    bind: Bind,
    source: io::Error,
}

impl BindError {
    fn on(address: SocketAddr, source: io::Error) -> Self {
        let bind = Bind::Address(address);
        Self { bind, source }
    }

    fn advice(&self) -> &'static str {
        match (&self.bind, self.source.kind()) {
            (Bind::Unix(_), ErrorKind::AddrInUse) => {
                ". Another program listens there, or the file is not a socket"
            }
            (Bind::Unix(_), ErrorKind::NotFound) => ". Its folder must exist",
            (Bind::Unix(_), _) => "",
            (_, ErrorKind::AddrInUse) => {
                ". Stop the program that has the port, or choose another with --mqtt, --http or \
                 the listener's bind"
            }
            (_, ErrorKind::AddrNotAvailable) => ". This machine has no such address",
            (_, ErrorKind::PermissionDenied) => ". A port below 1024 needs CAP_NET_BIND_SERVICE",
            _ => "",
        }
    }
}

/// A socket that the broker owns, and on which it serves nobody until [`Reserved::listen`].
pub(crate) enum Reserved {
    Tcp(ReservedPort),
    Unix(UnixListener, SocketFile),
}

pub(crate) enum Listening {
    Tcp(tokio::net::TcpListener),
    Unix {
        listener: UnixListener,
        _file: SocketFile,
    },
}

impl Reserved {
    /// The address, unless it is a Unix socket.
    pub(crate) fn address(&self) -> Option<SocketAddr> {
        match self {
            Self::Tcp(port) => Some(port.address),
            Self::Unix(..) => None,
        }
    }

    pub(crate) fn listen(self) -> Result<Listening, BindError> {
        match self {
            Self::Tcp(port) => port.listen().map(Listening::Tcp),
            Self::Unix(listener, _file) => Ok(Listening::Unix { listener, _file }),
        }
    }
}

impl Listening {
    pub(super) async fn accept(&self) -> io::Result<(ClientSocket, SocketAddr)> {
        let (stream, address) = match self {
            Self::Tcp(listener) => {
                let (stream, address) = listener.accept().await?;
                (SocketStream::Tcp(stream), canonical(address))
            }
            Self::Unix { listener, .. } => {
                (SocketStream::Unix(listener.accept().await?.0), UNIX_PEER)
            }
        };
        Ok((ClientSocket::new(stream), address))
    }
}

/// A socket that owns its port but refuses connections.
pub(crate) struct ReservedPort {
    socket: Socket,
    address: SocketAddr,
}

impl ReservedPort {
    fn new(address: SocketAddr, only_v6: bool) -> Result<Self, BindError> {
        let reserve = || {
            let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
            if address.is_ipv6() {
                socket.set_only_v6(only_v6)?;
            }
            socket.set_reuse_address(true)?;
            // Accepted sockets inherit this, which saves a system call for each.
            socket.set_tcp_nodelay(true)?;
            #[cfg(target_os = "linux")]
            socket.set_tcp_notsent_lowat(KERNEL_UNSENT_BYTES)?;
            socket.set_nonblocking(true)?;
            socket.bind(&address.into())?;
            let address = socket.local_addr()?.as_socket().unwrap_or(address);
            Ok(Self { socket, address })
        };
        reserve().map_err(|source| BindError::on(address, source))
    }

    fn listen(self) -> Result<tokio::net::TcpListener, BindError> {
        let Self { socket, address } = self;
        let listening = socket.listen(BACKLOG);
        listening
            .and_then(|()| tokio::net::TcpListener::from_std(TcpListener::from(socket)))
            .map_err(|source| BindError::on(address, source))
    }
}

/// Binds one listener's sockets. `all` the listeners decide whether `[::]` takes IPv4.
pub(crate) fn reserve(bind: &Bind, all: &[Listener]) -> Result<Vec<Reserved>, BindError> {
    let ports = match *bind {
        Bind::Unix(ref path) => {
            let listening = unix_socket::listen(path, BACKLOG);
            let bind = bind.clone();
            let (listener, file) = listening.map_err(|source| BindError { bind, source })?;
            return Ok(vec![Reserved::Unix(listener, file)]);
        }
        Bind::Address(address) => {
            // `[::]` takes IPv4 too, unless another listener is there for that.
            let only_v6 = all.iter().any(|other| {
                matches!(other.bind, Bind::Address(SocketAddr::V4(v4)) if v4.port() == address.port())
            });
            vec![ReservedPort::new(address, only_v6)?]
        }
        Bind::Localhost(0) => {
            let mut attempts = (1..FREE_PORT_ATTEMPTS).map(|_| reserve_loopbacks(0));
            let reserved = attempts.find(Result::is_ok);
            reserved.unwrap_or_else(|| reserve_loopbacks(0))?
        }
        Bind::Localhost(port) => reserve_loopbacks(port)?,
    };
    Ok(ports.into_iter().map(Reserved::Tcp).collect())
}

fn reserve_loopbacks(port: u16) -> Result<Vec<ReservedPort>, BindError> {
    let v4 = ReservedPort::new((Ipv4Addr::LOCALHOST, port).into(), false)?;
    match ReservedPort::new((Ipv6Addr::LOCALHOST, v4.address.port()).into(), true) {
        Ok(v6) => Ok(vec![v4, v6]),
        // Clients of `localhost` would reach the other program.
        Err(error) if error.source.kind() == ErrorKind::AddrInUse => Err(error),
        Err(_no_ipv6) => Ok(vec![v4]),
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpStream;

    use super::*;

    #[tokio::test]
    async fn a_port_refuses_until_it_listens_and_then_sends_without_delay() {
        for reserved in reserve_loopbacks(0).unwrap() {
            let address = reserved.address;
            assert!(TcpStream::connect(address).await.is_err());
            let listener = reserved.listen().unwrap();
            let _client = TcpStream::connect(address).await.unwrap();
            assert!(listener.accept().await.unwrap().0.nodelay().unwrap());
        }
    }
}
