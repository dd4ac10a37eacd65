//! Requests and replies over many connections, in each store's own protocol.

mod caddis;
mod etcd;
mod redis;

use std::time::Duration;

pub use self::caddis::{CaddisHttp, CaddisMqtt, Requests};
pub use self::etcd::Etcd;
pub use self::redis::Redis;
use crate::figures::{Figures, Meter, Metric};
use crate::net::{Endpoint, HANDSHAKES, Sockets, TICK, Watchdog};
use crate::process::Process;
use crate::server::{Ports, Server};
use crate::{Result, WARM_UP};

/// The client's side of one connection.
pub trait Protocol: Sized {
    fn port(ports: Ports) -> u16 {
        ports.plain
    }

    /// Starts a connection with a greeting that gets one reply.
    fn greet(name: &str, out: &mut Vec<u8>) -> Self;

    /// Takes one whole unit off `input`, if there is one. A reply that reports failure is an error.
    fn receive(&mut self, input: &mut &[u8], out: &mut Vec<u8>) -> Result<Received>;
}

pub enum Received {
    Nothing,
    Reply,
    Other,
}

pub trait SetsKeys: Protocol {
    fn set(&mut self, key: &str, value: &str, out: &mut Vec<u8>);
}

pub trait RunsScripts: Protocol {
    fn load(&mut self, source: &str, out: &mut Vec<u8>);
    fn run(&mut self, sha: &str, keys: &[&str], args: &[&str], out: &mut Vec<u8>);
}

struct Caller<P> {
    protocol: P,
    unanswered: u64,
}

pub struct Callers<P> {
    server: Process,
    sockets: Sockets,
    callers: Vec<Caller<P>>,
    sent: u64,
    answered: u64,
}

impl<P: Protocol> Callers<P> {
    /// `name` keeps these connections apart from those of other callers.
    pub fn connect(server: &Server, name: &str, count: usize) -> Result<Self> {
        let endpoint = Endpoint::tcp(P::port(server.ports));
        let mut this = Self {
            server: server.process(),
            sockets: Sockets::new(endpoint, count)?,
            callers: Vec::new(),
            sent: 0,
            answered: 0,
        };
        for index in 0..count {
            this.sockets.open(index)?;
            this.callers.push(Caller {
                protocol: P::greet(&format!("{name}{index}"), this.sockets.output(index)),
                unanswered: 1,
            });
            this.sent += 1;
            this.wait(HANDSHAKES as u64)?;
        }
        this.wait(0)?;
        Ok(this)
    }

    /// Sends one request, which `request` writes.
    pub fn send(&mut self, index: usize, request: impl FnOnce(&mut P, &mut Vec<u8>)) {
        let caller = &mut self.callers[index];
        request(&mut caller.protocol, self.sockets.output(index));
        caller.unanswered += 1;
        self.sent += 1;
    }

    pub fn unanswered(&self) -> u64 {
        self.sent - self.answered
    }

    /// Waits until at most this many requests are unanswered.
    pub fn wait(&mut self, unanswered: u64) -> Result<()> {
        let mut watchdog = Watchdog::new("waiting for replies");
        while self.unanswered() > unanswered {
            self.poll()?;
            watchdog.check(self.unanswered())?;
        }
        Ok(())
    }

    /// Makes `count` requests, numbered from 0, with `depth` in flight on each connection.
    pub fn pipeline(
        &mut self,
        count: u64,
        depth: u64,
        mut request: impl FnMut(&mut P, u64, &mut Vec<u8>),
    ) -> Result<()> {
        let mut numbers = 0..count;
        while !numbers.is_empty() {
            self.refill(depth, &mut numbers, &mut request);
            self.wait(self.unanswered() - 1)?;
        }
        self.wait(0)
    }

    /// Keeps one numbered request in flight on each connection, and reports their rate.
    pub fn saturate(
        &mut self,
        time: Duration,
        metric: Metric,
        mut request: impl FnMut(&mut P, u64, &mut Vec<u8>),
    ) -> Result<Figures> {
        let mut numbers = 0..;
        let mut run = |time: Duration| -> Result<_> {
            let (meter, before) = (Meter::start(self.server)?, self.answered);
            while meter.seconds() < time.as_secs_f64() {
                self.refill(1, &mut numbers, &mut request);
                self.poll()?;
            }
            Ok((meter, self.answered - before))
        };
        run(WARM_UP)?;
        let (meter, count) = run(time)?;
        let figures = meter.rate(metric, count)?;
        self.wait(0)?;
        Ok(figures)
    }

    fn refill(
        &mut self,
        depth: u64,
        numbers: &mut impl Iterator<Item = u64>,
        request: &mut impl FnMut(&mut P, u64, &mut Vec<u8>),
    ) {
        for index in 0..self.callers.len() {
            for (_, number) in (self.callers[index].unanswered..depth).zip(&mut *numbers) {
                self.send(index, |protocol, out| request(protocol, number, out));
            }
        }
    }

    fn poll(&mut self) -> Result<()> {
        self.sockets.poll(TICK, |index, input, out| {
            let caller = &mut self.callers[index];
            let mut rest = input;
            loop {
                match caller.protocol.receive(&mut rest, out)? {
                    Received::Nothing => return Ok(input.len() - rest.len()),
                    Received::Other => {}
                    Received::Reply if caller.unanswered == 0 => {
                        return Err("a reply came without a request".into());
                    }
                    Received::Reply => {
                        caller.unanswered -= 1;
                        self.answered += 1;
                    }
                }
            }
        })
    }
}
