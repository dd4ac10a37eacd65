//! Processes as Linux sees them: their CPU time, their memory and their cores.

use std::fs;
use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, prlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::Result;

/// The unit of the times in `/proc`, which Linux fixes whatever its own tick.
const TICKS_PER_SECOND: f64 = 100.0;

#[derive(Clone, Copy)]
pub struct Process(pub u32);

impl Process {
    pub fn current() -> Self {
        Self(std::process::id())
    }

    /// User and system time of all its threads, those that have ended included.
    pub fn cpu_seconds(self) -> Result<f64> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.0))?;
        let (_, after_name) = stat.rsplit_once(") ").ok_or("malformed process status")?;
        let mut ticks = 0.0;
        for field in after_name.split(' ').skip(11).take(2) {
            ticks += field.parse::<f64>()?;
        }
        Ok(ticks / TICKS_PER_SECOND)
    }

    /// Resident bytes.
    pub fn memory(self) -> Result<f64> {
        kibibytes_field(&format!("/proc/{}/status", self.0), "VmRSS")
    }

    /// The most resident bytes that it has had.
    pub fn peak_memory(self) -> Result<f64> {
        kibibytes_field(&format!("/proc/{}/status", self.0), "VmHWM")
    }

    /// The bytes that it has sent to the disk, without the file system's own journal.
    pub fn bytes_written(self) -> Result<f64> {
        Ok(field(format!("/proc/{}/io", self.0), "write_bytes")?.parse()?)
    }

    /// Makes its allocations fail beyond this many bytes. That is stricter than a container's
    /// limit: heap and stacks count in full, whether or not they have been touched.
    pub fn cap_memory(self, bytes: u64) -> Result<()> {
        let limit = Rlimit {
            current: Some(bytes),
            maximum: Some(bytes),
        };
        prlimit(Some(self.pid()?), Resource::Data, limit)?;
        Ok(())
    }

    pub fn hang_up(self) -> Result<()> {
        Ok(kill_process(self.pid()?, Signal::HUP)?)
    }

    /// Waits until it has used next to no CPU for this long, and wants none.
    pub fn wait_until_idle(self, quiet: Duration) -> Result<()> {
        const IDLE_CORES: f64 = 0.15;
        const LIMIT: Duration = Duration::from_secs(300);
        let started = Instant::now();
        while started.elapsed() < LIMIT {
            let before = self.cpu_seconds()?;
            std::thread::sleep(quiet);
            let used = self.cpu_seconds()? - before;
            if used < IDLE_CORES * quiet.as_secs_f64() && !self.has_work()? {
                return Ok(());
            }
        }
        Err(format!("the server is still busy after {LIMIT:?}").into())
    }

    /// Whether a thread waits for a core or the disk, as one of low priority may do for long.
    fn has_work(self) -> Result<bool> {
        for thread in fs::read_dir(format!("/proc/{}/task", self.0))? {
            // A thread that has just ended has no status.
            let state = field(thread?.path().join("status"), "State").unwrap_or_default();
            if state.starts_with(['R', 'D']) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn pid(self) -> Result<Pid> {
        Ok(Pid::from_raw(self.0.try_into()?).ok_or("no process has id 0")?)
    }
}

/// The value of a `name: value` line.
pub fn field(path: impl AsRef<Path>, name: &str) -> Result<String> {
    fs::read_to_string(&path)?
        .lines()
        .filter_map(|line| line.split_once(':'))
        .find(|(key, _)| key.trim() == name)
        .map(|(_, value)| value.trim().to_owned())
        .ok_or_else(|| format!("{} has no {name}", path.as_ref().display()).into())
}

/// The value of a `name: 12 kB` line, in bytes.
pub fn kibibytes_field(path: &str, name: &str) -> Result<f64> {
    Ok(field(path, name)?.trim_end_matches(" kB").parse::<f64>()? * 1024.0)
}

/// Raises the limit on open files as far as it goes, for the servers too, and returns it.
pub fn raise_file_limit() -> Result<u64> {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit)?;
    Ok(limit.current.unwrap_or(u64::MAX))
}

/// The cores that we may use. Servers get the first ones and the generator the last.
pub struct Cores(Vec<usize>);

impl Cores {
    /// Moves this thread, and those that it starts, to the generator's core.
    pub fn claim() -> Result<Self> {
        let allowed = sched_getaffinity(None)?;
        let cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
        let cores = Self(cores.collect());
        if cores.count() < 2 {
            return Err("the benchmark needs two cores".into());
        }
        pin(cores.of_generator())?;
        Ok(cores)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Starts a server on `count` cores, which it inherits from this thread.
    pub fn spawn(&self, command: &mut Command, count: usize) -> Result<Child> {
        pin(&self.0[..count])?;
        let child = command.spawn();
        pin(self.of_generator())?;
        Ok(child?)
    }

    fn of_generator(&self) -> &[usize] {
        &self.0[self.0.len() - 1..]
    }
}

fn pin(cores: &[usize]) -> Result<()> {
    let mut set = CpuSet::new();
    cores.iter().for_each(|&core| set.set(core));
    Ok(sched_setaffinity(None, &set)?)
}
