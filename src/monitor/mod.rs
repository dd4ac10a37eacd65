//! What the broker tells its operators: Prometheus metrics, and Mosquitto's `$SYS/broker/` topics.
//!
//! Both are views of one [`Reading`], which the runtime takes on demand.

pub mod prometheus;
pub mod sys;

use std::time::Duration;

use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

use crate::broker::ClusterStatus;
use crate::broker::stats::{Gauges, Stats};
use crate::cluster::StreamHealth;
use crate::log;

/// The broker's figures at one moment.
pub struct Reading {
    pub stats: Stats,
    pub gauges: Gauges,
    pub activity: Activity,
    pub uptime: Duration,
    pub syncs: Histogram,
    pub disk: log::DiskUsage,
    pub cluster: Option<ClusterStatus>,
    pub stream: StreamHealth,
    /// A number that changes when another core takes over, which has none of the `$SYS` topics.
    pub generation: u64,
}

/// Totals since the start, of work that the core does not see.
#[derive(Clone, Default)]
pub struct Activity {
    /// The time spent holding the lock.
    pub busy: Duration,
    pub checkpoints: u64,
    pub compactions: u64,
}

/// A histogram of sync times in seconds, from a fast SSD's 125 µs to a worn SD card's 8 s.
pub fn sync_histogram() -> Histogram {
    Histogram::new(exponential_buckets(0.000_125, 2.0, 17))
}

/// The process's resident memory in bytes.
struct ProcessMemory {
    current: u64,
    peak: u64,
}

impl ProcessMemory {
    /// Returns `None` on a system without Linux's `/proc`.
    fn read() -> Option<Self> {
        let status = std::fs::read_to_string("/proc/self/status").ok()?;
        let bytes = |name| {
            let field = status.lines().find_map(|line| line.strip_prefix(name))?;
            Some(field.strip_suffix("kB")?.trim().parse::<u64>().ok()? * 1024)
        };
        Some(Self {
            current: bytes("VmRSS:")?,
            peak: bytes("VmHWM:")?,
        })
    }
}
