//! A server's files, and the disk under them.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::fs::{Advice, fadvise, major, minor, syncfs};

use super::{DATA, Server};
use crate::Result;

/// How long `slow_disk.c` makes a sync take.
pub const SLOW_SYNC: Duration = Duration::from_secs(2);

impl Server<'_> {
    /// The bytes that its data takes on disk.
    pub fn disk_usage(&self) -> Result<f64> {
        let mut blocks = 0;
        for (_, file) in self.data_files()? {
            blocks += file.metadata()?.blocks();
        }
        Ok(blocks as f64 * 512.0)
    }

    /// Makes the next reads of its data come from the disk.
    pub fn evict_page_cache(&self) -> Result<()> {
        for (_, file) in self.data_files()? {
            file.sync_data()?;
            fadvise(file, 0, None, Advice::DontNeed)?;
        }
        Ok(())
    }

    /// Waits until it has done what it does to its files in the background.
    pub fn settle(&self) -> Result<()> {
        // Caddis starts to compress up to two seconds after a flood has ended.
        self.process().wait_until_idle(Duration::from_millis(2300))
    }

    /// Caddis's files with this extension, oldest first.
    pub fn files(&self, extension: &str) -> Result<Vec<File>> {
        let files = self.data_files()?.into_iter();
        let matching = files.filter(|(path, _)| path.extension() == Some(extension.as_ref()));
        Ok(matching.map(|(_, file)| file).collect())
    }

    fn data_files(&self) -> Result<Vec<(PathBuf, File)>> {
        let mut files = Vec::new();
        open_all(&self.folder.path().join(DATA), &mut files)?;
        files.sort_by(|(one, _), (other, _)| one.cmp(other));
        Ok(files)
    }

    /// Needs [`super::Setup::has_slow_disk`].
    pub fn set_disk_slow(&self, is_slow: bool) -> Result<()> {
        let switch = self.folder.path().join("slow-disk");
        match is_slow {
            true => Ok(fs::write(switch, "")?),
            false => Ok(fs::remove_file(switch)?),
        }
    }

    /// Writes out what other programs have left in the page cache.
    pub fn flush_file_system(&self) -> Result<()> {
        Ok(syncfs(File::open(self.folder.path())?)?)
    }

    /// The bytes that its disk has been given by anyone, if its folder is on a block device.
    pub fn disk_bytes_written(&self) -> Option<f64> {
        let device = self.folder.path().metadata().ok()?.dev();
        let path = format!("/sys/dev/block/{}:{}/stat", major(device), minor(device));
        let counters = fs::read_to_string(path).ok()?;
        let sectors: f64 = counters.split_whitespace().nth(6)?.parse().ok()?;
        Some(sectors * 512.0)
    }

    /// The bytes a second that `dd` writes to its disk, past the page cache.
    pub fn raw_disk_speed(&self) -> Result<f64> {
        const MEBIBYTES: u32 = 384;
        let mut dd = Command::new("dd");
        dd.args("if=/dev/zero of=raw bs=1M oflag=direct conv=fdatasync status=none".split(' '));
        dd.arg(format!("count={MEBIBYTES}"));
        let started = Instant::now();
        run(&mut dd, self.folder.path())?;
        Ok(f64::from(MEBIBYTES << 20) / started.elapsed().as_secs_f64())
    }
}

/// Builds the library that slows the syncs of a process that preloads it, and returns its path.
pub fn build_slow_disk(folder: &Path) -> Result<PathBuf> {
    fs::write(folder.join("slow_disk.c"), include_str!("slow_disk.c"))?;
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-o", "slow_disk.so", "slow_disk.c"]);
    run(&mut cc, folder)?;
    Ok(folder.join("slow_disk.so"))
}

fn run(command: &mut Command, folder: &Path) -> Result<()> {
    match command.current_dir(folder).status() {
        Ok(status) if status.success() => Ok(()),
        Ok(status) => Err(format!("{command:?} failed ({status})").into()),
        Err(error) => Err(format!("cannot run {command:?}: {error}").into()),
    }
}

fn open_all(folder: &Path, files: &mut Vec<(PathBuf, File)>) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        match File::open(&path) {
            Ok(_) if path.is_dir() => open_all(&path, files)?,
            Ok(file) => files.push((path, file)),
            // Retention removes files as we go.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
