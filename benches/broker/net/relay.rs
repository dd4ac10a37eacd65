//! A link between two servers, which delays what it carries.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use crate::Result;

/// It refuses connections until it is opened, and then carries one.
pub struct Relay {
    pub port: u16,
    socket: socket2::Socket,
}

impl Relay {
    pub fn closed() -> Result<Self> {
        let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None)?;
        socket.bind(&std::net::SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
        let address = socket.local_addr()?.as_socket();
        let port = address.ok_or("the relay has no port")?.port();
        Ok(Self { port, socket })
    }

    /// Waits for a connection, and leads it to `port`, with this delay in each direction.
    pub fn open(self, port: u16, delay: Duration) -> Result<()> {
        self.socket.listen(1)?;
        // This bounds the wait for a connection, which inherits it.
        self.socket
            .set_read_timeout(Some(Duration::from_secs(60)))?;
        let (near, _) = TcpListener::from(self.socket).accept()?;
        let far = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
        carry(near.try_clone()?, far.try_clone()?, delay)?;
        carry(far, near, delay)
    }
}

fn carry(mut from: TcpStream, mut to: TcpStream, delay: Duration) -> Result<()> {
    to.set_nodelay(true)?;
    // The servers' windows bound what is on its way.
    let (sender, on_its_way) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(len @ 1..) = from.read(&mut buffer)
            && (sender.send((Instant::now() + delay, buffer[..len].to_vec()))).is_ok()
        {}
    });
    thread::spawn(move || {
        for (due, bytes) in on_its_way {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&bytes)?;
        }
        to.shutdown(Shutdown::Both)
    });
    Ok(())
}
