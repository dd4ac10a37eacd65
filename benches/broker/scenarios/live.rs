//! The latency of live traffic while the broker does its heavy work.

use std::time::{Duration, Instant};

use super::Scenario;
use super::history::{FILLER, fill_and_restart};
use crate::Result;
use crate::figures::{Figures, Metric, P50, P99};
use crate::histogram::Histogram;
use crate::load::{Load, Pace, Shape};
use crate::mqtt::QoS;
use crate::net::Watchdog;
use crate::server::Server;

const LIVE: Shape = Shape {
    name: "live",
    publishers: 10,
    topics: 10,
    topic: |n| format!("live/{n}"),
    // So many that a stall does not thin out the samples that would show it.
    unacknowledged: 60_000,
    subscribers: 10,
    filters: |n| vec![format!("live/{n}")],
    ..Shape::PAIRS.at(QoS::AtLeastOnce)
};
const LIVE_PER_SECOND: u64 = 5000;

/// Latency is gathered in slices this long, so that those with the work in them can be picked.
const SLICE: Duration = Duration::from_millis(100);
/// Work that has not happened by then is not going to.
const TIME_LIMIT: Duration = Duration::from_secs(60);

const WORST: Metric = "worst µs";
const QUIET_P99: Metric = "p99 µs before";
const OCCURRENCES: Metric = "times it ran";

pub fn scenarios() -> Vec<Scenario> {
    let compaction = Scenario::at_two_sizes(
        "live-compaction",
        "During compaction",
        "Live traffic while retention rewrites segments that hold messages still owed",
        (100_000, "owed"),
        during_compaction,
    )
    .with_each(|setup| setup.history_size = Some(64));
    vec![
        Scenario::at_two_sizes(
            "live-replay",
            "During a replay",
            "Live traffic while a subscriber replays all of history as fast as it can",
            (2_000_000, "messages"),
            during_replay,
        ),
        Scenario::at_two_sizes(
            "live-checkpoint",
            "During checkpoints",
            "Live traffic while checkpoints save retained messages that keep changing",
            (100_000, "retained"),
            during_checkpoints,
        ),
        compaction,
    ]
}

/// QoS 1 messages at a steady rate. The generator spins, so that it adds no wake-up of its own.
struct Live {
    load: Load,
    quiet_p99: f64,
    /// Of all slices, so that a stall outside those that are picked still shows.
    worst: f64,
}

impl Live {
    fn start(server: &Server) -> Result<Self> {
        let mut live = Self {
            load: Load::connected(LIVE, server)?,
            quiet_p99: 0.0,
            worst: 0.0,
        };
        live.quiet_p99 = live.run(3 * SLICE, || Ok(()))?.quantile(0.99);
        live.worst = 0.0;
        Ok(live)
    }

    /// Runs with a step of `other`, which must not block, between its own steps.
    fn run(&mut self, time: Duration, mut other: impl FnMut() -> Result<()>) -> Result<Histogram> {
        let (started, mut pace) = (Instant::now(), Pace::new(LIVE_PER_SECOND, 1));
        while started.elapsed() < time {
            self.load.keep_pace(&mut pace)?;
            self.load.poll(Duration::ZERO)?;
            other()?;
        }
        self.load.drain()?;
        let latency = self.load.take_latency();
        self.worst = self.worst.max(latency.quantile(1.0));
        Ok(latency)
    }

    fn figures(&self, latency: &Histogram, occurrences: f64) -> Figures {
        vec![
            (P99, latency.quantile(0.99)),
            (P50, latency.quantile(0.5)),
            (WORST, self.worst),
            (QUIET_P99, self.quiet_p99),
            (OCCURRENCES, occurrences),
        ]
    }

    /// Runs beside a steady `flood` until `counter` has risen twice, and reports on the slices in
    /// which it rose and those just before them.
    fn during(
        &mut self,
        server: &Server,
        counter: &str,
        mut flood: impl FnMut() -> Result<()>,
    ) -> Result<Figures> {
        let (started, first) = (Instant::now(), server.metric(counter)?);
        let (mut picked, mut previous) = (Histogram::default(), Histogram::default());
        let mut count = first;
        while count < first + 2.0 {
            if started.elapsed() > TIME_LIMIT {
                return Err(format!("{counter} did not rise twice in {TIME_LIMIT:?}").into());
            }
            let slice = self.run(SLICE, &mut flood)?;
            if std::mem::replace(&mut count, server.metric(counter)?) < count {
                picked.merge(&std::mem::take(&mut previous));
                picked.merge(&slice);
            } else {
                previous = slice;
            }
        }
        Ok(self.figures(&picked, count - first))
    }
}

fn during_replay(server: &mut Server, messages: u64, time: Duration) -> Result<Figures> {
    let mut reader = fill_and_restart(server, FILLER, messages)?;
    let mut live = Live::start(server)?;
    let (mut latency, mut replays, started) = (Histogram::default(), 0.0, Instant::now());
    while started.elapsed() < time {
        let mut watchdog = Watchdog::new("replaying");
        reader.connect(reader.subscribers())?;
        while reader.owed() > 0 {
            latency.merge(&live.run(SLICE / 10, || reader.poll(Duration::ZERO))?);
            watchdog.check(reader.owed())?;
        }
        reader.leave(reader.subscribers())?;
        reader.rewind();
        replays += 1.0;
    }
    Ok(live.figures(&latency, replays))
}

/// About 50 MiB a second that cannot be compressed, which fills the log quickly and leaves the
/// broker time to spare.
const FLOOD: Shape = Shape {
    name: "flood",
    subscribers: 0,
    ..FILLER.random(512)
};

fn flood_pace() -> Pace {
    Pace::new(100_000, 50)
}

fn during_checkpoints(server: &mut Server, retained: u64, _: Duration) -> Result<Figures> {
    let shape = Shape {
        topics: retained as usize,
        retain: true,
        ..FLOOD
    };
    let mut flood = Load::connected(shape, server)?;
    flood.publish(retained)?;
    let mut live = Live::start(server)?;
    let mut pace = flood_pace();
    live.during(server, "caddis_checkpoints_total", || {
        flood.keep_pace(&mut pace)?;
        flood.poll(Duration::ZERO)
    })
}

fn during_compaction(server: &mut Server, owed: u64, _: Duration) -> Result<Figures> {
    let shape = Shape {
        name: "owed",
        unacknowledged: 1000,
        ..Shape::fan_out(1).durable()
    };
    let mut absent = Load::connected(shape, server)?;
    absent.leave(absent.subscribers())?;
    // The owed messages are spread through 50 MiB, which the flood then pushes out of history.
    let mut flood = Load::connected(FLOOD, server)?;
    for _ in 0..100 {
        absent.publish(owed / 100)?;
        flood.publish(1000)?;
    }
    let mut live = Live::start(server)?;
    let mut pace = flood_pace();
    let figures = live.during(server, "caddis_compactions_total", || {
        flood.keep_pace(&mut pace)?;
        flood.poll(Duration::ZERO)
    })?;
    absent.resume(absent.subscribers())?;
    absent.drain()?;
    Ok(figures)
}
