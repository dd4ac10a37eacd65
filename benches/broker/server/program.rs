//! The programs that are compared, and where to find them.

use std::env;
use std::path::{self, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

/// The build of Caddis that `--baseline` names.
pub static BASELINE: OnceLock<PathBuf> = OnceLock::new();

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "lower")]
pub enum Program {
    Caddis,
    Baseline,
    FlashMq,
    Mosquitto,
    Redis,
    Etcd,
    Nats,
}

impl Program {
    pub fn name(self) -> &'static str {
        match self {
            Self::Caddis => "Caddis",
            Self::Baseline => "Baseline",
            Self::FlashMq => "FlashMQ",
            Self::Mosquitto => "Mosquitto",
            Self::Redis => "Redis",
            Self::Etcd => "etcd",
            Self::Nats => "NATS",
        }
    }

    /// Peers are looked for on PATH. `BENCH_CADDIS` names another build of Caddis than Cargo's.
    pub fn executable(self) -> Option<PathBuf> {
        let file = match self {
            Self::Caddis => {
                let built = env!("CARGO_BIN_EXE_caddis").into();
                return path::absolute(env::var_os("BENCH_CADDIS").unwrap_or(built)).ok();
            }
            Self::Baseline => return path::absolute(BASELINE.get()?).ok(),
            Self::FlashMq => "flashmq",
            Self::Mosquitto => "mosquitto",
            Self::Redis => "redis-server",
            Self::Etcd => "etcd",
            Self::Nats => "nats-server",
        };
        let mut paths: Vec<_> = env::split_paths(&env::var_os("PATH")?).collect();
        // Debian puts Mosquitto here, off an ordinary user's PATH.
        paths.push("/usr/sbin".into());
        let mut candidates = paths.iter().map(|folder| folder.join(file));
        path::absolute(candidates.find(|path| path.is_file())?).ok()
    }

    /// `None` if it is not installed.
    pub fn version(self) -> Option<String> {
        let flag = match self {
            Self::Mosquitto => "-h",
            _ => "--version",
        };
        let output = Command::new(self.executable()?).arg(flag).output().ok()?;
        let text = String::from_utf8_lossy(&output.stdout);
        let mut numbers = text.split(|c: char| !c.is_ascii_digit() && c != '.');
        let version = numbers.find(|number| number.matches('.').count() == 2);
        Some(version.unwrap_or("of unknown version").to_owned())
    }
}
