//! Why the log cannot go on, and what to do about it.

use std::io;
use std::path::PathBuf;

use super::format::VERSION;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure of the log. Damage is not one: the log reports it and serves the rest.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "the data folder {0:?} is locked by another broker: stop that one, or choose another \
         folder with --data-dir"
    )]
    Locked(PathBuf),

    #[error(
        "{path:?} is in data format {found}, and this version of Caddis reads format {VERSION}. \
         Nothing was changed: run the newer version, or restore a backup made by this one"
    )]
    NewerFormat { path: PathBuf, found: u32 },

    #[error(
        "{0:?} and {1:?} come from different data folders. Nothing was changed: restore a backup \
         into an empty folder, never over another broker's files"
    )]
    Mixed(PathBuf, PathBuf),

    #[error("{0:?} is not a Caddis data folder: name the broker's with --data-dir")]
    NotADataFolder(PathBuf),

    #[error("{0:?} holds a backup that did not finish: delete it and use a complete one")]
    UnfinishedBackup(PathBuf),

    #[error("{0:?} is not empty: name a new or empty folder for the backup")]
    NotEmpty(PathBuf),

    #[error("the files in {0:?} keep changing too fast to be opened together: try again")]
    Unsettled(PathBuf),

    #[error(
        "{0:?} passes its checksums but holds data that this version cannot read: run the \
         version of Caddis that wrote it, or restore a backup"
    )]
    Unreadable(PathBuf),

    #[error("there is no room to write {path:?} ({cause}): free some space on its disk")]
    Full { path: PathBuf, cause: io::Error },

    #[error(
        "syncing {path:?} failed ({cause}), so nothing more is acknowledged: check the disk, \
         then start the broker again"
    )]
    SyncFailed { path: PathBuf, cause: io::Error },

    #[error(
        "an earlier write or sync in {0:?} failed, so nothing more is written: check the disk, \
         then start the broker again"
    )]
    Stopped(PathBuf),

    #[error("cannot {action} {path:?} ({cause}): {}", remedy(cause))]
    Io {
        action: &'static str,
        path: PathBuf,
        cause: io::Error,
    },
}

impl Error {
    pub(super) fn io(action: &'static str, path: PathBuf, cause: io::Error) -> Self {
        match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self::Full { path, cause },
            _ => Self::Io {
                action,
                path,
                cause,
            },
        }
    }

    /// Whether the same call may succeed once there is room.
    pub fn is_full(&self) -> bool {
        matches!(self, Self::Full { .. })
    }
}

fn remedy(cause: &io::Error) -> &'static str {
    use io::ErrorKind::*;
    match cause.kind() {
        PermissionDenied => "run as the user who owns the folder, or choose another one",
        ReadOnlyFilesystem => "mount the disk for writing, or choose another folder",
        NotFound | NotADirectory | AlreadyExists => "check that the path names a folder",
        _ if cause.raw_os_error() == Some(rustix::io::Errno::MFILE.raw_os_error()) => {
            "raise the limit on open files (ulimit -n)"
        }
        _ => {
            "check the disk; if it is failing, restore a backup, or copy the files to another \
              with a tool that goes on past bad sectors, such as ddrescue"
        }
    }
}
