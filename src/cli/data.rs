//! `caddis data`: checks or copies a data folder, even one in use, or detaches it from its cluster.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::{CliError, CliResult, serve};
use crate::cluster;
use crate::config::Config;
use crate::log::{Folder, Snapshot, Verification};

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(subcommand)]
    command: DataCommand,
    /// The broker's data folder
    #[arg(long, global = true, value_name = "DIR", env = "CADDIS_DATA_DIR")]
    #[arg(default_value_os_t = Config::default().data_dir)]
    data_dir: PathBuf,
}

#[derive(clap::Subcommand)]
enum DataCommand {
    /// Check every checksum, say how far a node's folder got, and change nothing
    Verify,
    /// Copy a consistent state, even from under a running broker
    Backup {
        /// A new or empty folder. To restore, start the broker on it or on a copy of it
        #[arg(value_name = "DEST")]
        destination: PathBuf,
    },
    /// Make a stopped node's folder, or its backup, a lone broker's
    Detach,
}

pub(super) fn run(Args { command, data_dir }: Args) -> CliResult {
    // A snapshot holds every file open.
    serve::raise_open_file_limit();
    let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH);
    let wall_ms = since_epoch.unwrap_or_default().as_millis() as u64;
    let snapshot = Snapshot::take(Arc::new(Folder::inspect(&data_dir)?))?;
    match command {
        DataCommand::Verify => verify(&snapshot),
        DataCommand::Backup { destination } => back_up(&snapshot, &destination, wall_ms),
        DataCommand::Detach => {
            // The snapshot has shown that this is a data folder. Opening alone would create one.
            drop(snapshot);
            detach(&data_dir, wall_ms)
        }
    }
}

fn detach(data_dir: &Path, wall_ms: u64) -> CliResult {
    let mut out = io::stdout();
    let Some(detached) = cluster::detach(Arc::new(Folder::open(data_dir)?), wall_ms)? else {
        return Ok(writeln!(out, "{data_dir:?} is a lone broker's already")?);
    };
    let sequence = detached.sequence;
    writeln!(
        out,
        "{data_dir:?} is now a lone broker's, with the cluster's state as of entry {sequence}"
    )?;
    if detached.is_damaged {
        return Err(CliError::new(
            "the folder was damaged, and the damaged parts were set aside: detach another node's, \
             if there is one",
        ));
    }
    Ok(())
}

fn verify(snapshot: &Snapshot) -> CliResult {
    let report = check(snapshot)?;
    let mut out = io::stdout().lock();
    if let Some(write) = &report.unfinished_write {
        writeln!(out, "{write}")?;
    }
    if let Some(binding) = cluster::node_progress(snapshot)? {
        let (sequence, id) = (binding.sequence, binding.stream);
        writeln!(
            out,
            "a node's folder, as of entry {sequence} of the cluster {id:032x}"
        )?;
    }
    if !report.damage.is_empty() {
        return Err(CliError::new(
            "the data folder is damaged: restore a backup, or start the broker, which sets the \
             damaged parts aside and serves the rest",
        ));
    }
    Ok(writeln!(out, "no damage in {}", extent(snapshot, &report))?)
}

fn back_up(snapshot: &Snapshot, destination: &Path, wall_ms: u64) -> CliResult {
    let folder = Arc::new(Folder::open(destination)?);
    let bar = progress_bar("copying", snapshot)?;
    snapshot.copy(folder, wall_ms, |bytes| bar.inc(bytes))?;
    drop(bar);
    let report = check(snapshot)?;
    let extent = extent(snapshot, &report);
    writeln!(io::stdout(), "copied {extent} to {destination:?}")?;
    if !report.damage.is_empty() {
        return Err(CliError::new(
            "the backup opens, but has the data folder's damage: keep your earlier ones",
        ));
    }
    Ok(())
}

/// Verifies, and prints each damaged place.
fn check(snapshot: &Snapshot) -> Result<Verification, CliError> {
    let bar = progress_bar("verifying", snapshot)?;
    let report = snapshot.verify(|bytes| bar.inc(bytes))?;
    drop(bar);
    let mut out = io::stdout().lock();
    for damage in &report.damage {
        writeln!(out, "{damage}")?;
    }
    Ok(report)
}

fn extent(snapshot: &Snapshot, report: &Verification) -> String {
    let plural = if report.messages == 1 { "" } else { "s" };
    let size = ByteSize(snapshot.size());
    format!("{} message{plural} ({size})", report.messages)
}

/// Makes a bar that is drawn on standard error, if that is a terminal, until it is dropped.
fn progress_bar(activity: &'static str, snapshot: &Snapshot) -> Result<ProgressBar, CliError> {
    let style = ProgressStyle::with_template("{msg:9} {wide_bar} {bytes}/{total_bytes} {eta}")?;
    let bar = ProgressBar::new(snapshot.size()).with_style(style);
    Ok(bar
        .with_message(activity)
        .with_finish(ProgressFinish::AndClear))
}
