//! What the broker tells its operators: Prometheus metrics, and Mosquitto's `$SYS/broker/` topics.
//!
//! Both are views of one [`Reading`], which the hub takes on demand.

pub(super) mod prometheus;
pub(super) mod sys;

use std::time::Duration;

use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

use crate::broker::ClusterStatus;
use crate::broker::stats::{Gauges, Stats};
use crate::log;

/// The broker's figures at one moment.
pub(super) struct Reading {
    pub stats: Stats,
    pub gauges: Gauges,
    pub activity: Activity,
    pub uptime: Duration,
    pub syncs: Histogram,
    pub disk: log::Usage,
    pub cluster: Option<ClusterStatus>,
    /// Changes when another core takes over, which has none of the `$SYS` topics.
    pub generation: u64,
}

/// Totals since the start, of work that the core does not see.
#[derive(Clone, Default)]
pub struct Activity {
    /// Time spent under the lock.
    pub busy: Duration,
    pub checkpoints: u64,
    pub compactions: u64,
}

/// In seconds, from 125 µs to 8 s: a fast SSD to a worn SD card.
pub(super) fn sync_histogram() -> Histogram {
    Histogram::new(exponential_buckets(0.000_125, 2.0, 17))
}

/// The process's resident memory in bytes.
struct Memory {
    current: u64,
    peak: u64,
}

impl Memory {
    /// `None` on a system without Linux's `/proc`.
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
