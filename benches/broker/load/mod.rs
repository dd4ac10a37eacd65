//! MQTT load: publishers and subscribers on one thread, with every delivery accounted for.

mod ledger;
mod shape;

use std::iter::repeat_n;
use std::num::NonZero;
use std::ops::Range;
use std::time::{Duration, Instant};

use rustix::thread::set_current_timer_slack;

use self::ledger::Ledger;
pub use self::shape::Shape;
use crate::figures::{Figures, MESSAGE_RATE, Meter, P50, P99};
use crate::histogram::Histogram;
use crate::mqtt::QoS;
use crate::net::{HANDSHAKES, Sockets, TICK, Watchdog};
use crate::packets::{self, Session};
use crate::process::Process;
use crate::server::{Server, user_name};
use crate::{Result, WARM_UP};

/// Clients are numbered publishers first, then subscribers.
pub struct Load {
    shape: Shape,
    server: Process,
    sockets: Sockets,
    ledger: Ledger,
}

impl Load {
    pub fn new(shape: Shape, server: &Server) -> Result<Self> {
        let clients = shape.publishers + shape.subscribers;
        let other_nodes = server.other_nodes.iter().map(|node| node.endpoint.port);
        Ok(Self {
            shape,
            server: server.process(),
            sockets: Sockets::new(server.endpoint.clone(), clients)?.spread_over(other_nodes),
            ledger: Ledger::new(shape),
        })
    }

    /// A load whose clients are all connected and subscribed.
    pub fn connected(shape: Shape, server: &Server) -> Result<Self> {
        let mut load = Self::new(shape, server)?;
        load.connect(0..load.subscribers().end)?;
        Ok(load)
    }

    /// Likewise, with the publishers on one server and the subscribers on another.
    pub fn across(shape: Shape, source: &Server, destination: &Server) -> Result<Self> {
        let mut load = Self::new(shape, source)?;
        let ports = repeat_n(source.endpoint.port, shape.publishers - 1)
            .chain(repeat_n(destination.endpoint.port, shape.subscribers));
        load.sockets = load.sockets.spread_over(ports);
        load.connect(0..load.subscribers().end)?;
        Ok(load)
    }

    pub fn publishers(&self) -> Range<usize> {
        0..self.shape.publishers
    }

    pub fn subscribers(&self) -> Range<usize> {
        self.shape.publishers..self.shape.publishers + self.shape.subscribers
    }

    /// Connects these clients, and subscribes those that are subscribers.
    pub fn connect(&mut self, clients: Range<usize>) -> Result<()> {
        self.ledger.subscribes = true;
        self.shake_hands(clients)
    }

    /// Connects durable subscribers again. Fails unless the broker has kept their sessions.
    pub fn resume(&mut self, clients: Range<usize>) -> Result<()> {
        self.ledger.subscribes = false;
        self.shake_hands(clients)
    }

    fn shake_hands(&mut self, mut clients: Range<usize>) -> Result<()> {
        let mut watchdog = Watchdog::new("connecting");
        while !clients.is_empty() || self.ledger.handshakes > 0 {
            for index in clients.by_ref().take(HANDSHAKES - self.ledger.handshakes) {
                let subscriber = index.checked_sub(self.shape.publishers);
                let user = (self.shape.logs_in).then(|| user_name(subscriber.unwrap_or(index)));
                let session = match subscriber {
                    Some(_) if self.shape.durable => Session::Durable,
                    _ => Session::Clean,
                };
                let id = format!("{}{index}", self.shape.name);
                self.sockets.open(index)?;
                let out = self.sockets.output(index);
                packets::connect(out, self.shape.version, &id, session, user.as_deref());
                self.sockets.flush()?;
                self.ledger.handshakes += 1;
            }
            self.poll(TICK)?;
            watchdog.check((clients.len() + self.ledger.handshakes) as u64)?;
        }
        Ok(())
    }

    /// Disconnects these clients, and waits until the broker has let them go.
    pub fn leave(&mut self, clients: Range<usize>) -> Result<()> {
        let staying = self.sockets.open_count() - clients.len();
        for index in clients {
            packets::disconnect(self.sockets.output(index), self.shape.version);
            self.sockets.expect_close(index);
        }
        let mut watchdog = Watchdog::new("disconnecting");
        while self.sockets.open_count() > staying {
            self.poll(TICK)?;
            watchdog.check(self.sockets.open_count() as u64)?;
        }
        Ok(())
    }

    /// Closes every connection, so that the load can go on against a restarted broker.
    pub fn abandon_connections(&mut self) {
        (0..self.subscribers().end).for_each(|index| self.sockets.close(index));
    }

    pub fn set_reading(&mut self, is_reading: bool) {
        for index in self.subscribers() {
            self.sockets.set_reading(index, is_reading);
        }
    }

    /// Expects every message again, from the first.
    pub fn rewind(&mut self) {
        self.ledger.rewind();
    }

    pub fn delivered(&self) -> u64 {
        self.ledger.delivered
    }

    /// The deliveries that have yet to arrive.
    pub fn owed(&self) -> u64 {
        let published = self.ledger.published * self.shape.copies as u64;
        published.saturating_sub(self.ledger.delivered)
    }

    /// The latencies since the last call.
    pub fn take_latency(&mut self) -> Histogram {
        std::mem::take(&mut self.ledger.latency)
    }

    pub fn poll(&mut self, timeout: Duration) -> Result<()> {
        let ledger = &mut self.ledger;
        self.sockets.poll(timeout, |index, input, out| {
            ledger.receive(index, input, out)
        })
    }

    pub fn rest(&mut self, time: Duration) -> Result<()> {
        let started = Instant::now();
        while started.elapsed() < time {
            self.poll(TICK)?;
        }
        Ok(())
    }

    /// Publishes this many more messages, and waits for their acknowledgements but no deliveries.
    pub fn publish(&mut self, count: u64) -> Result<()> {
        let goal = self.ledger.published + count;
        let mut watchdog = Watchdog::new("publishing");
        while self.ledger.acknowledged < goal {
            self.refill(u64::MAX, goal - self.ledger.published);
            self.poll(TICK)?;
            watchdog.check(self.ledger.acknowledged)?;
        }
        Ok(())
    }

    /// Tops up each publisher that has at least half of its windows free.
    fn refill(&mut self, window: u64, mut budget: u64) {
        let now = self.ledger.now();
        let half = match self.shape.qos {
            QoS::AtMostOnce => window.div_ceil(2),
            _ => window.min(self.shape.unacknowledged).div_ceil(2),
        };
        for index in self.publishers() {
            let room = self.ledger.room(index, window);
            if room >= half && budget > 0 {
                let (count, out) = (room.min(budget), self.sockets.output(index));
                self.ledger.publish(index, count, now, out);
                budget -= count;
            }
        }
    }

    /// Sends the schedule's next batch if it is due, from the publishers in turn. One that has too
    /// much unacknowledged misses its turn.
    ///
    /// Latency runs from the actual send, so a stall of the generator is not charged to the server.
    pub fn keep_pace(&mut self, pace: &mut Pace) -> Result<()> {
        if pace.until_next().is_zero() {
            let (index, now) = (pace.turn % self.shape.publishers, self.ledger.now());
            let count = pace.batch.min(self.ledger.room(index, u64::MAX));
            let out = self.sockets.output(index);
            self.ledger.publish(index, count, now, out);
            self.sockets.flush()?;
            pace.turn += 1;
            pace.next += pace.interval;
        }
        Ok(())
    }

    /// Waits for every delivery that is owed. Fails if any is lost.
    pub fn drain(&mut self) -> Result<()> {
        let mut watchdog = Watchdog::new("waiting for deliveries");
        while self.owed() > 0 {
            self.poll(TICK)?;
            let outcome = watchdog.check(self.owed());
            outcome.map_err(|_| format!("{} deliveries were lost", self.owed()))?;
        }
        self.sockets.flush()
    }

    /// Publishes as fast as the windows allow.
    pub fn saturate(&mut self, time: Duration) -> Result<Figures> {
        self.measure(time, |load| {
            load.refill(load.shape.window, u64::MAX);
            load.poll(TICK)
        })
    }

    /// Publishes at a fixed rate, one message to a write, whatever the server does.
    pub fn trickle(&mut self, time: Duration, per_second: u64) -> Result<Figures> {
        set_current_timer_slack(NonZero::new(1))?;
        let mut pace = Pace::new(per_second, 1);
        let figures = self.measure(time, |load| {
            load.keep_pace(&mut pace)?;
            load.poll(pace.until_next())
        });
        // The next server would inherit it.
        set_current_timer_slack(None)?;
        figures
    }

    /// Repeats `step` through a warm-up and the measured time.
    fn measure(
        &mut self,
        time: Duration,
        mut step: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<Figures> {
        let mut figures = Figures::new();
        for (time, is_measured) in [(WARM_UP, false), (time, true)] {
            let (meter, before) = (Meter::start(self.server)?, self.delivered());
            while meter.seconds() < time.as_secs_f64() {
                step(self)?;
            }
            let latency = self.take_latency();
            if is_measured {
                figures = meter.rate(MESSAGE_RATE, self.delivered() - before)?;
                figures.extend([(P50, latency.quantile(0.5)), (P99, latency.quantile(0.99))]);
            }
        }
        self.drain()?;
        Ok(figures)
    }
}

/// A schedule of writes of `batch` messages each.
pub struct Pace {
    batch: u64,
    interval: Duration,
    next: Instant,
    turn: usize,
}

impl Pace {
    pub fn new(per_second: u64, batch: u64) -> Self {
        Self {
            batch,
            interval: Duration::from_secs_f64(batch as f64 / per_second as f64),
            next: Instant::now(),
            turn: 0,
        }
    }

    pub fn until_next(&self) -> Duration {
        self.next.saturating_duration_since(Instant::now())
    }
}
