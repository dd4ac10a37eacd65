//! Opening listening sockets.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};

use socket2::{Domain, Socket, Type};

use crate::config::{Bind, Listener};

/// The kernel would otherwise keep megabytes for each client that does not read, as a copy of its own.
#[cfg(target_os = "linux")]
const KERNEL_UNSENT_BYTES: u32 = 128 << 10;
/// The listen backlog has room for a whole fleet reconnecting. The kernel caps it at `somaxconn`.
const BACKLOG: i32 = 65_535;

/// How many times to look for a port that is free on both loopback addresses.
const FREE_PORT_ATTEMPTS: usize = 16;

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {address}: {source}{}", self.advice())]
pub(crate) struct BindError {
    address: SocketAddr,
    source: io::Error,
}

impl BindError {
    fn advice(&self) -> &'static str {
        match self.source.kind() {
            ErrorKind::AddrInUse => {
                ". Stop the program that has the port, or choose another with --mqtt, --http or \
                 the listener's bind"
            }
            ErrorKind::AddrNotAvailable => ". This machine has no such address",
            ErrorKind::PermissionDenied => ". A port below 1024 needs CAP_NET_BIND_SERVICE",
            _ => "",
        }
    }
}

/// A socket that owns its port but refuses connections until [`Reserved::listen`].
pub(crate) struct Reserved {
    socket: Socket,
    pub address: SocketAddr,
}

impl Reserved {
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
        reserve().map_err(|source| BindError { address, source })
    }

    pub(crate) fn listen(self) -> Result<tokio::net::TcpListener, BindError> {
        let Self { socket, address } = self;
        let listening = socket.listen(BACKLOG);
        listening
            .and_then(|()| tokio::net::TcpListener::from_std(TcpListener::from(socket)))
            .map_err(|source| BindError { address, source })
    }
}

/// Binds one listener's sockets. `all` the listeners decide whether `[::]` takes IPv4.
pub(crate) fn reserve(bind: Bind, all: &[Listener]) -> Result<Vec<Reserved>, BindError> {
    match bind {
        Bind::Address(address) => {
            // `[::]` takes IPv4 too, unless another listener is there for that.
            let only_v6 = all.iter().any(|other| {
                matches!(other.bind, Bind::Address(SocketAddr::V4(v4)) if v4.port() == address.port())
            });
            Ok(vec![Reserved::new(address, only_v6)?])
        }
        Bind::Localhost(0) => {
            let mut attempts = (1..FREE_PORT_ATTEMPTS).map(|_| reserve_loopbacks(0));
            let reserved = attempts.find(Result::is_ok);
            reserved.unwrap_or_else(|| reserve_loopbacks(0))
        }
        Bind::Localhost(port) => reserve_loopbacks(port),
    }
}

fn reserve_loopbacks(port: u16) -> Result<Vec<Reserved>, BindError> {
    let v4 = Reserved::new((Ipv4Addr::LOCALHOST, port).into(), false)?;
    match Reserved::new((Ipv6Addr::LOCALHOST, v4.address.port()).into(), true) {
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
        for reserved in reserve(Bind::Localhost(0), &[]).unwrap() {
            let address = reserved.address;
            assert!(TcpStream::connect(address).await.is_err());
            let listener = reserved.listen().unwrap();
            let _client = TcpStream::connect(address).await.unwrap();
            assert!(listener.accept().await.unwrap().0.nodelay().unwrap());
        }
    }
}
