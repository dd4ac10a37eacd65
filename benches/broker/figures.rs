//! What a run measures.

use std::time::{Duration, Instant};

use crate::Result;
use crate::process::Process;

/// A measured quantity, named by its column heading.
pub type Metric = &'static str;

/// The figures of one run, the headline first.
pub type Figures = Vec<(Metric, f64)>;

pub const MESSAGE_RATE: Metric = "messages/s";
pub const CPU_EACH: Metric = "CPU µs each";
pub const SERVER_CPU: Metric = "server cores";
pub const GENERATOR_CPU: Metric = "generator cores";
pub const P50: Metric = "p50 µs";
pub const P99: Metric = "p99 µs";
pub const MEMORY: Metric = "memory MiB";
pub const PEAK_MEMORY: Metric = "peak memory MiB";
pub const MEMORY_GROWTH: Metric = "memory growth MiB";
pub const DISK: Metric = "disk MiB";

pub const MIB: f64 = (1 << 20) as f64;

pub fn is_rate(metric: &str) -> bool {
    metric.ends_with("/s")
}

pub fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

pub fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    let upper = values.get(values.len() / 2)?;
    Some(upper.midpoint(values[(values.len() - 1) / 2]))
}

/// Measures the time and CPU that a server and the generator use from now on.
pub struct Meter {
    server: Process,
    started: Instant,
    server_cpu: f64,
    generator_cpu: f64,
}

impl Meter {
    pub fn start(server: Process) -> Result<Self> {
        Ok(Self {
            server,
            server_cpu: server.cpu_seconds()?,
            generator_cpu: Process::current().cpu_seconds()?,
            started: Instant::now(),
        })
    }

    pub fn seconds(&self) -> f64 {
        self.started.elapsed().as_secs_f64()
    }

    pub fn server_cpu_seconds(&self) -> Result<f64> {
        Ok(self.server.cpu_seconds()? - self.server_cpu)
    }

    /// The rate and the cost of the `count` things that were done meanwhile.
    pub fn rate(&self, metric: Metric, count: u64) -> Result<Figures> {
        let seconds = self.seconds();
        if count == 0 {
            return Err(format!("nothing got done in {seconds:.1} s").into());
        }
        let server_cpu = self.server_cpu_seconds()?;
        let generator_cpu = Process::current().cpu_seconds()? - self.generator_cpu;
        Ok(vec![
            (metric, count as f64 / seconds),
            (CPU_EACH, server_cpu * 1e6 / count as f64),
            (SERVER_CPU, server_cpu / seconds),
            (GENERATOR_CPU, generator_cpu / seconds),
        ])
    }
}
