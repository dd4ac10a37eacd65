//! Many non-blocking loopback connections on one thread.

pub mod http;
mod layer;
pub mod relay;
mod websocket;

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, Event, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec};
use socket2::{Domain, Socket, Type};

use self::layer::Layer;
pub use self::layer::Transport;
use crate::Result;

/// How long a poll waits when nothing is scheduled.
pub const TICK: Duration = Duration::from_millis(10);
/// A server that is silent for this long has failed. Some pause for seconds under load.
const PATIENCE: Duration = Duration::from_secs(15);
/// Handshakes in progress at once; below the smallest common listen backlog.
pub const HANDSHAKES: usize = 64;

const READ_SIZE: usize = 256 << 10;
const ETHERNET_SEGMENT: u32 = 1460;
const NARROW_BUFFER: usize = 32 << 10;

#[derive(Clone)]
pub struct Endpoint {
    pub port: u16,
    pub transport: Transport,
    /// Whether connections hold about as little as a small device's do. Loopback's usual buffers
    /// take megabytes each, which would hide what the server holds and run the kernel out of room.
    pub is_narrow: bool,
}

impl Endpoint {
    pub fn tcp(port: u16) -> Self {
        Self {
            port,
            transport: Transport::Tcp,
            is_narrow: false,
        }
    }
}

/// Connects to a port of this machine.
pub fn connect(port: u16) -> Result<TcpStream> {
    open_socket(port, false)
}

fn open_socket(port: u16, is_narrow: bool) -> Result<TcpStream> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    if is_narrow {
        socket.set_tcp_mss(ETHERNET_SEGMENT)?;
        socket.set_recv_buffer_size(NARROW_BUFFER)?;
        socket.set_send_buffer_size(NARROW_BUFFER)?;
    }
    socket.connect(&SocketAddr::from((Ipv4Addr::LOCALHOST, port)).into())?;
    socket.set_tcp_nodelay(true)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    // Close by reset, so that no sockets in TIME_WAIT slow down the next run.
    socket.set_linger(Some(Duration::ZERO))?;
    Ok(socket.into())
}

/// Ends a wait in which a count has stopped moving.
pub struct Watchdog {
    activity: &'static str,
    patience: Duration,
    count: u64,
    moved: Instant,
}

impl Watchdog {
    pub fn new(activity: &'static str) -> Self {
        Self::with_patience(activity, PATIENCE)
    }

    pub fn with_patience(activity: &'static str, patience: Duration) -> Self {
        Self {
            activity,
            patience,
            count: 0,
            moved: Instant::now(),
        }
    }

    pub fn check(&mut self, count: u64) -> Result<()> {
        if count != self.count {
            (self.count, self.moved) = (count, Instant::now());
        } else if self.moved.elapsed() > self.patience {
            let Self {
                activity, patience, ..
            } = self;
            return Err(format!("{activity}: stuck at {count} for {patience:?}").into());
        }
        Ok(())
    }
}

struct Link {
    socket: TcpStream,
    layer: Option<Layer>,
    /// The start of a packet whose end has not arrived.
    input: Vec<u8>,
    output: Vec<u8>,
    /// Bytes as they go on the socket, of which `written` have gone.
    wire: Vec<u8>,
    written: usize,
    interest: EventFlags,
    is_reading: bool,
    is_leaving: bool,
    is_dirty: bool,
}

/// Numbered connections. Output gathers until the next poll, so many packets share one write.
pub struct Sockets {
    endpoint: Endpoint,
    /// Connections go to these in turn.
    ports: Vec<u16>,
    epoll: OwnedFd,
    links: Vec<Option<Link>>,
    open: usize,
    dirty: Vec<usize>,
    events: Vec<Event>,
    scratch: Box<[u8]>,
}

impl Sockets {
    pub fn new(endpoint: Endpoint, count: usize) -> Result<Self> {
        Ok(Self {
            ports: vec![endpoint.port],
            endpoint,
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            links: (0..count).map(|_| None).collect(),
            open: 0,
            dirty: Vec::new(),
            events: Vec::with_capacity(1024),
            scratch: vec![0; READ_SIZE].into(),
        })
    }

    pub fn spread_over(mut self, more_ports: impl Iterator<Item = u16>) -> Self {
        self.ports.extend(more_ports);
        self
    }

    pub fn open_count(&self) -> usize {
        self.open
    }

    pub fn open(&mut self, index: usize) -> Result<()> {
        let port = self.ports[index % self.ports.len()];
        let socket = open_socket(port, self.endpoint.is_narrow)?;
        socket.set_nonblocking(true)?;
        epoll::add(&self.epoll, &socket, token(index), EventFlags::IN)?;
        self.links[index] = Some(Link {
            socket,
            layer: Layer::new(&self.endpoint)?,
            input: Vec::new(),
            output: Vec::new(),
            wire: Vec::new(),
            written: 0,
            interest: EventFlags::IN,
            is_reading: true,
            is_leaving: false,
            is_dirty: false,
        });
        self.open += 1;
        Ok(())
    }

    pub fn close(&mut self, index: usize) {
        self.open -= usize::from(self.links[index].take().is_some());
    }

    /// What is added to this buffer leaves with the next flush.
    pub fn output(&mut self, index: usize) -> &mut Vec<u8> {
        &mut self.touch(index).output
    }

    /// Whether all of this connection's output has been written.
    pub fn is_flushed(&self, index: usize) -> bool {
        let link = self.links[index].as_ref();
        link.is_some_and(|link| link.output.is_empty() && link.wire.is_empty())
    }

    /// From now on it is no fault if the server closes this connection.
    pub fn expect_close(&mut self, index: usize) {
        self.touch(index).is_leaving = true;
    }

    pub fn set_reading(&mut self, index: usize, is_reading: bool) {
        self.touch(index).is_reading = is_reading;
    }

    fn touch(&mut self, index: usize) -> &mut Link {
        let link = self.links[index].as_mut().expect("the link is open");
        if !link.is_dirty {
            link.is_dirty = true;
            self.dirty.push(index);
        }
        link
    }

    pub fn flush(&mut self) -> Result<()> {
        for index in self.dirty.drain(..) {
            let Some(link) = &mut self.links[index] else {
                continue;
            };
            link.is_dirty = false;
            link.write()?;
            let mut interest = EventFlags::empty();
            interest.set(EventFlags::IN, link.is_reading);
            interest.set(EventFlags::OUT, !link.wire.is_empty());
            if interest != link.interest {
                link.interest = interest;
                epoll::modify(&self.epoll, &link.socket, token(index), interest)?;
            }
        }
        Ok(())
    }

    /// Flushes, waits at most `timeout`, and reads each ready connection once.
    ///
    /// `receive` gets a connection's number, input and output, and returns how much input it used.
    pub fn poll(
        &mut self,
        timeout: Duration,
        mut receive: impl FnMut(usize, &[u8], &mut Vec<u8>) -> Result<usize>,
    ) -> Result<()> {
        self.flush()?;
        self.wait(timeout)?;
        for at in 0..self.events.len() {
            let Event { flags, data, .. } = self.events[at];
            let index = data.u64() as usize;
            let Some(link) = &mut self.links[index] else {
                continue;
            };
            let is_open = flags == EventFlags::OUT
                || link.read(&mut self.scratch, |input, out| receive(index, input, out))?;
            if !is_open && !link.is_leaving {
                return Err(format!("the server closed connection {index}").into());
            } else if !is_open {
                self.close(index);
            } else if link.layer.is_some() || !link.output.is_empty() || !link.wire.is_empty() {
                self.touch(index);
            }
        }
        Ok(())
    }

    fn wait(&mut self, mut timeout: Duration) -> Result<()> {
        self.events.clear();
        // epoll rounds its timeout up to a millisecond, which is too coarse to pace traffic.
        if !timeout.is_zero() && timeout < TICK {
            let mut epoll = [PollFd::new(&self.epoll, PollFlags::IN)];
            let limit = Timespec::try_from(timeout)?;
            if rustix::io::retry_on_intr(|| rustix::event::poll(&mut epoll, Some(&limit)))? == 0 {
                return Ok(());
            }
            timeout = Duration::ZERO;
        }
        let limit = Timespec::try_from(timeout)?;
        rustix::io::retry_on_intr(|| {
            epoll::wait(&self.epoll, spare_capacity(&mut self.events), Some(&limit))
        })?;
        Ok(())
    }
}

fn token(index: usize) -> EventData {
    EventData::new_u64(index as u64)
}

impl Link {
    fn write(&mut self) -> Result<()> {
        match &mut self.layer {
            Some(layer) => layer.wrap(&mut self.output, &mut self.wire)?,
            None if self.wire.is_empty() => std::mem::swap(&mut self.output, &mut self.wire),
            None => self.wire.append(&mut self.output),
        }
        if self.wire.is_empty() {
            return Ok(());
        }
        match self.socket.write(&self.wire[self.written..]) {
            Ok(count) => self.written += count,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(format!("cannot write to the server: {error}").into()),
        }
        // Moving the rest only once it is the smaller half keeps large writes linear.
        if self.written * 2 >= self.wire.len() {
            self.wire.drain(..self.written);
            self.written = 0;
        }
        Ok(())
    }

    /// Returns whether the connection is still open.
    fn read(
        &mut self,
        scratch: &mut [u8],
        mut receive: impl FnMut(&[u8], &mut Vec<u8>) -> Result<usize>,
    ) -> Result<bool> {
        // Input is parsed where the kernel put it: in the shared buffer, or after a partial packet.
        let continues = self.layer.is_none() && !self.input.is_empty();
        let outcome = if continues {
            self.input.reserve(READ_SIZE);
            rustix::io::read(&self.socket, spare_capacity(&mut self.input)).map_err(Into::into)
        } else {
            self.socket.read(scratch)
        };
        let count = match outcome {
            Ok(0) => return Ok(false),
            Ok(count) => count,
            Err(error) => return Ok(error.kind() == ErrorKind::WouldBlock),
        };
        if let Some(layer) = &mut self.layer {
            layer.unwrap(&scratch[..count], &mut self.input)?;
        } else if !continues {
            let used = receive(&scratch[..count], &mut self.output)?;
            self.input.extend_from_slice(&scratch[used..count]);
            return Ok(true);
        }
        let used = receive(&self.input, &mut self.output)?;
        self.input.drain(..used);
        Ok(true)
    }
}
