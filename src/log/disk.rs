//! The trait through which the log uses a disk, and its implementation for a real folder.

use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::error::{Error, Result};

/// The empty file that a folder's writer locks. [`Disk::list`] leaves it out.
const LOCK_FILE: &str = "lock";

/// Direct I/O is used only where this many bytes are enough alignment, in memory and in a file.
pub const PAGE: u64 = 4096;

/// One flat folder. A change to its names may be forgotten until [`Disk::sync`].
pub trait Disk: Send + Sync {
    /// The folder's path, for error messages.
    fn path(&self) -> &Path;
    fn list(&self) -> io::Result<Vec<String>>;
    fn open(&self, name: &str) -> io::Result<Arc<dyn File>>;
    /// Opens a file for writing past the system's cache, if that can be done. Also returns the size
    /// of a sector: each write must be of whole ones, from memory that is aligned likewise.
    fn open_direct(&self, _name: &str) -> Option<(Arc<dyn File>, u64)> {
        None
    }
    /// Makes an empty file, in place of any other of that name.
    fn create(&self, name: &str) -> io::Result<Arc<dyn File>>;
    /// Replaces `to` atomically.
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    fn remove(&self, name: &str) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
    fn capacity(&self) -> io::Result<Capacity>;

    /// A number that clients cannot guess. It is here so that a simulation can repeat it.
    fn random(&self) -> u64 {
        RandomState::new().hash_one(())
    }
}

/// An open file, which outlives its name. A change to it may be lost until [`File::sync`].
pub trait File: Send + Sync {
    fn size(&self) -> io::Result<u64>;
    /// Reads into `buffer`, and returns how much it read. That is 0 only at the end of the file.
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<usize>;
    /// Writes everything, or on failure any part.
    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<()>;
    fn set_len(&self, len: u64) -> io::Result<()>;
    /// Reserves this much space on the disk, where the file system can promise that.
    fn allocate(&self, len: u64) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
    /// Advises the system that it need not cache these bytes, which are synced.
    fn uncache(&self, _bytes: Range<u64>) {}
    fn version(&self) -> Option<FileVersion> {
        None
    }
}

/// It stays the same only for as long as a file is the same one, with the same bytes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct FileVersion {
    inode: u64,
    len: u64,
    changed_at: (i64, i64),
}

/// A disk's size in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub free: u64,
    pub total: u64,
}

impl Capacity {
    pub fn has(self, bytes: u64) -> bool {
        // Some network file systems give no size at all.
        self.free >= bytes || self.total == 0
    }
}

/// A folder of the operating system.
#[derive(Debug)]
pub struct Folder {
    path: PathBuf,
    /// The writer's lock file. It is dropped first, so that the folder's next holder finds it free.
    lock_file: Option<LockFile>,
    handle: fs::File,
}

impl Folder {
    /// Opens a folder for writing, and locks it until this is dropped or the process ends.
    /// A new or empty folder becomes its owner's only.
    pub fn open(path: &Path) -> Result<Self> {
        create_durably(path).map_err(|cause| Error::io("create", path.into(), cause))?;
        let mut folder = Self::inspect(path)?;
        let refusal = |error, locked: PathBuf| match error {
            fs::TryLockError::WouldBlock => Error::Locked(path.into()),
            fs::TryLockError::Error(cause) => Error::io("lock", locked, cause),
        };
        // Earlier releases lock only the folder itself, which NFS does not tell other hosts of.
        (folder.handle.try_lock()).map_err(|error| refusal(error, path.into()))?;
        let lock_file = LockFile::acquire(path.join(LOCK_FILE));
        folder.lock_file = Some(lock_file.map_err(|error| refusal(error, path.join(LOCK_FILE)))?);
        // On another user's folder this fails, and the files' own modes have to do.
        let _ = folder.make_private_if_empty();
        Ok(folder)
    }

    fn make_private_if_empty(&self) -> io::Result<()> {
        const STICKY: u32 = 0o1000;
        let is_shared = self.handle.metadata()?.permissions().mode() & STICKY != 0;
        if is_shared || !self.list()?.is_empty() {
            return Ok(());
        }
        self.handle
            .set_permissions(fs::Permissions::from_mode(0o700))
    }

    /// Opens a folder for reading, whether or not a broker has it.
    pub fn inspect(path: &Path) -> Result<Self> {
        Ok(Self {
            handle: fs::File::open(path).map_err(|cause| Error::io("open", path.into(), cause))?,
            path: path.into(),
            lock_file: None,
        })
    }
}

/// A lock on a regular file that is open for writing, which NFS holds on its server.
#[derive(Debug)]
struct LockFile {
    path: PathBuf,
    _locked: fs::File,
    /// Whether it is the only thing that this process has added to the folder. It is then removed,
    /// so that a folder that is refused stays as it was.
    is_temporary: AtomicBool,
}

impl LockFile {
    fn acquire(path: PathBuf) -> std::result::Result<Self, fs::TryLockError> {
        let is_temporary = AtomicBool::new(!path.exists());
        let mut options = fs::File::options();
        options.write(true).create(true).truncate(false).mode(0o600);
        let file = options.open(&path).map_err(fs::TryLockError::Error)?;
        file.try_lock()?;
        // The last holder may have removed the file since it was opened, which voids the lock.
        let inode = file.metadata().map_err(fs::TryLockError::Error)?.ino();
        if !fs::metadata(&path).is_ok_and(|named| named.ino() == inode) {
            return Err(fs::TryLockError::WouldBlock);
        }
        Ok(Self {
            path,
            _locked: file,
            is_temporary,
        })
    }
}

impl Drop for LockFile {
    fn drop(&mut self) {
        if *self.is_temporary.get_mut() {
            // A lock file that cannot be removed does no harm.
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// Creates a folder and syncs its parent, so that a power cut cannot forget it.
fn create_durably(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let missing = path.ancestors().take_while(|path| !path.exists()).count();
    let mut builder = fs::DirBuilder::new();
    builder.recursive(true).mode(0o700).create(&path)?;
    let mut parents = path.ancestors().skip(1).take(missing);
    parents.try_for_each(|parent| fs::File::open(parent)?.sync_all())
}

impl Disk for Folder {
    fn path(&self) -> &Path {
        &self.path
    }

    fn list(&self) -> io::Result<Vec<String>> {
        fs::read_dir(&self.path)?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .filter(|name| !matches!(name, Ok(name) if name == LOCK_FILE))
            .collect()
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        let mut options = fs::File::options();
        options.read(true).write(self.lock_file.is_some());
        Ok(Arc::new(options.open(self.path.join(name))?))
    }

    #[cfg(target_os = "linux")]
    fn open_direct(&self, name: &str) -> Option<(Arc<dyn File>, u64)> {
        use rustix::fs::{AtFlags, StatxFlags, statx};
        let mut options = fs::File::options();
        options.write(true).custom_flags(libc::O_DIRECT);
        let file = options.open(self.path.join(name)).ok()?;
        // Some file systems take the flag and ignore it, so only one that states its needs counts.
        let status = statx(&file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN).ok()?;
        let sector = u64::from(status.stx_dio_offset_align.max(status.stx_dio_mem_align));
        let is_stated = status.stx_mask & StatxFlags::DIOALIGN.bits() != 0;
        (is_stated && PAGE.is_multiple_of(sector)).then(|| (Arc::new(file) as _, sector))
    }

    fn create(&self, name: &str) -> io::Result<Arc<dyn File>> {
        if let Some(lock_file) = &self.lock_file {
            lock_file.is_temporary.store(false, Ordering::Relaxed);
        }
        let mut options = fs::File::options();
        options.read(true).write(true).create(true).truncate(true);
        Ok(Arc::new(options.mode(0o600).open(self.path.join(name))?))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.path.join(from), self.path.join(to))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.path.join(name))
    }

    fn sync(&self) -> io::Result<()> {
        self.handle.sync_all()
    }

    fn capacity(&self) -> io::Result<Capacity> {
        let disk = rustix::fs::fstatvfs(&self.handle)?;
        Ok(Capacity {
            free: disk.f_bavail.saturating_mul(disk.f_frsize),
            total: disk.f_blocks.saturating_mul(disk.f_frsize),
        })
    }
}

impl File for fs::File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<usize> {
        FileExt::read_at(self, buffer, position)
    }

    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<()> {
        self.write_all_at(bytes, position)
    }

    fn set_len(&self, len: u64) -> io::Result<()> {
        fs::File::set_len(self, len)
    }

    fn allocate(&self, len: u64) -> io::Result<()> {
        use rustix::fs::{FallocateFlags, fallocate};
        use rustix::io::{Errno, retry_on_intr};
        match retry_on_intr(|| fallocate(self, FallocateFlags::empty(), 0, len)) {
            // These are the ways in which a file system, or a sandbox, says that it has no such call.
            Ok(()) | Err(Errno::OPNOTSUPP | Errno::NOSYS | Errno::INVAL) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }

    fn version(&self) -> Option<FileVersion> {
        self.metadata().ok().map(|file| FileVersion {
            inode: file.ino(),
            len: file.len(),
            changed_at: (file.ctime(), file.ctime_nsec()),
        })
    }

    #[cfg(target_os = "linux")]
    fn uncache(&self, bytes: Range<u64>) {
        use rustix::fs::{Advice, fadvise};
        if let Some(len) = std::num::NonZero::new(bytes.end.saturating_sub(bytes.start)) {
            let _only_advice = fadvise(self, bytes.start, Some(len), Advice::DontNeed);
        }
    }
}
