//! The disk as the log uses it: known names, errors that name the file, files that appear whole,
//! and no second try after a failed write or sync.

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::disk::{Capacity, Disk, File, FileVersion};
use super::error::{Error, Result};
use super::format::FileName;

#[derive(Clone)]
pub(super) struct Files {
    disk: Arc<dyn Disk>,
    has_failed: Arc<AtomicBool>,
}

impl Files {
    pub fn new(disk: Arc<dyn Disk>) -> Self {
        Self {
            disk,
            has_failed: Arc::default(),
        }
    }

    pub fn folder(&self) -> PathBuf {
        self.disk.path().into()
    }

    pub fn path(&self, name: &FileName) -> PathBuf {
        self.disk.path().join(name.to_string())
    }

    /// Lists the log's own files in order, and ignores all others.
    pub fn list(&self) -> Result<Vec<FileName>> {
        let names = self.disk.list();
        let names = names.map_err(|cause| Error::io("list", self.folder(), cause))?;
        let mut names: Vec<_> = names
            .iter()
            .filter_map(|name| FileName::parse(name))
            .collect();
        names.sort();
        Ok(names)
    }

    /// Removes the bytes that were set aside, and any copy of them that a crash cut short.
    pub fn remove_set_aside(&self) -> Result<()> {
        let names = self.disk.list();
        let names = names.map_err(|cause| Error::io("list", self.folder(), cause))?;
        for name in names.iter().filter(|name| FileName::is_set_aside(name)) {
            let path = self.folder().join(name);
            tracing::warn!(
                ?path,
                "removing damaged bytes, which may hold what was erased"
            );
            match self.disk.remove(name) {
                Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                    return Err(Error::io("remove", path, cause));
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Opens a file. A missing one reads as empty, so that it is damage like any other.
    pub fn open(&self, name: FileName) -> Result<Handle> {
        let file = match self.disk.open(&name.to_string()) {
            Ok(file) => Some(file),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => None,
            Err(cause) => return Err(Error::io("open", self.path(&name), cause)),
        };
        Ok(self.handle(name, file))
    }

    pub fn create(&self, name: FileName) -> Result<Handle> {
        self.check()?;
        let file = self.disk.create(&name.to_string());
        let file = Some(file.map_err(|cause| Error::io("create", self.path(&name), cause))?);
        Ok(self.handle(name, file))
    }

    fn handle(&self, name: FileName, file: Option<Arc<dyn File>>) -> Handle {
        Handle {
            files: self.clone(),
            name,
            file,
            unwritten: None,
        }
    }

    /// Starts a file that takes `name` only once it is whole.
    pub fn temp_file(&self, name: FileName) -> Result<TempFile> {
        Ok(TempFile {
            file: self.create(FileName::Draft(Box::new(name.clone())))?,
            name,
            len: 0,
            is_published: false,
        })
    }

    /// Writes a whole file. Its name is durable only after [`Files::sync`].
    pub fn publish(&self, name: FileName, bytes: &[u8]) -> Result<Handle> {
        let mut temp_file = self.temp_file(name)?;
        temp_file.append(bytes)?;
        temp_file.publish()
    }

    pub fn rename(&self, from: &FileName, to: &FileName) -> Result<()> {
        self.check()?;
        let renamed = self.disk.rename(&from.to_string(), &to.to_string());
        renamed.map_err(|cause| Error::io("rename", self.path(from), cause))
    }

    pub fn remove(&self, name: &FileName) -> Result<()> {
        match self.disk.remove(&name.to_string()) {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                Err(Error::io("remove", self.path(name), cause))
            }
            _ => Ok(()),
        }
    }

    pub fn sync(&self) -> Result<()> {
        self.check()?;
        let synced = self.disk.sync();
        synced.map_err(|cause| self.sync_failed(self.folder(), cause))
    }

    pub fn capacity(&self) -> Result<Capacity> {
        let capacity = self.disk.capacity();
        capacity.map_err(|cause| Error::io("measure", self.folder(), cause))
    }

    pub fn random(&self) -> u64 {
        self.disk.random()
    }

    /// Fails if any write or sync has failed. The system may have dropped the pages that it could
    /// not write, and a later sync would then succeed without them.
    pub fn check(&self) -> Result<()> {
        if self.has_failed.load(Ordering::Relaxed) {
            return Err(Error::Stopped(self.folder()));
        }
        Ok(())
    }

    fn sync_failed(&self, path: PathBuf, cause: io::Error) -> Error {
        self.has_failed.store(true, Ordering::Relaxed);
        Error::SyncFailed { path, cause }
    }
}

/// The end of a file, while it is still in memory.
pub(super) trait Unwritten: Send + Sync {
    /// Fills in what the file lacks of a read, and returns which part of the buffer that is.
    fn copy(&self, position: u64, buffer: &mut [u8]) -> Option<Range<usize>>;
}

/// An open file.
#[derive(Clone)]
pub(super) struct Handle {
    files: Files,
    name: FileName,
    file: Option<Arc<dyn File>>,
    unwritten: Option<Arc<dyn Unwritten>>,
}

impl Handle {
    /// The same file, whose reads also find the bytes that are on their way to it.
    pub fn with_unwritten(self, unwritten: Arc<dyn Unwritten>) -> Self {
        let unwritten = Some(unwritten);
        Self { unwritten, ..self }
    }

    /// The same file for direct I/O, with the size of a sector: see [`Disk::open_direct`].
    pub fn open_direct(&self) -> Option<(Self, u64)> {
        let (file, sector) = self.files.disk.open_direct(&self.name.to_string())?;
        Some((self.files.handle(self.name.clone(), Some(file)), sector))
    }

    pub fn name(&self) -> &FileName {
        &self.name
    }

    pub fn exists(&self) -> bool {
        self.file.is_some()
    }

    pub fn version(&self) -> Option<FileVersion> {
        self.file.as_ref()?.version()
    }

    /// The error for contents that pass their checksum and still make no sense.
    pub fn unreadable(&self) -> Error {
        Error::Unreadable(self.files.path(&self.name))
    }

    pub fn size(&self) -> Result<u64> {
        let size = self.file.as_ref().map_or(Ok(0), |file| file.size());
        size.map_err(|cause| self.error("read", cause))
    }

    /// Replaces the buffer's contents with `len` bytes, or fewer at the end of the file.
    pub fn read(&self, position: u64, len: usize, buffer: &mut Vec<u8>) -> Result<()> {
        buffer.resize(len, 0);
        let unwritten = (self.unwritten.as_ref()).and_then(|it| it.copy(position, buffer));
        let in_memory = unwritten.unwrap_or(len..len);
        let mut filled = 0;
        while let Some(file) = &self.file
            && filled < in_memory.start
        {
            match file.read_at(
                &mut buffer[filled..in_memory.start],
                position + filled as u64,
            ) {
                Ok(0) => break,
                Ok(read) => filled += read,
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => return Err(self.error("read", cause)),
            }
        }
        if filled == in_memory.start {
            filled = in_memory.end;
        }
        buffer.truncate(filled);
        Ok(())
    }

    /// Shows `visit` as much of a range as the file has, piece by piece.
    pub fn read_pieces(
        &self,
        range: Range<u64>,
        mut visit: impl FnMut(u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        const PIECE: usize = 1024 * 1024;
        let mut piece = Vec::new();
        for position in range.clone().step_by(PIECE) {
            let len = (range.end - position).min(PIECE as u64) as usize;
            self.read(position, len, &mut piece)?;
            if piece.is_empty() {
                break;
            }
            visit(position, &piece)?;
        }
        Ok(())
    }

    pub fn write(&self, position: u64, bytes: &[u8]) -> Result<()> {
        self.change(|file| file.write_at(bytes, position))
    }

    pub fn set_len(&self, len: u64) -> Result<()> {
        self.change(|file| file.set_len(len))
    }

    pub fn allocate(&self, len: u64) -> Result<()> {
        self.change(|file| file.allocate(len))
    }

    pub fn sync(&self) -> Result<()> {
        self.files.check()?;
        let synced = self.file.as_ref().map_or(Ok(()), |file| file.sync());
        synced.map_err(|cause| self.files.sync_failed(self.files.path(&self.name), cause))
    }

    pub fn uncache(&self, bytes: Range<u64>) {
        if let Some(file) = &self.file {
            file.uncache(bytes);
        }
    }

    /// Makes the next reads of the active segment come from the disk, and returns whether this is
    /// that segment. Not every kernel drops all pages that were read during a direct write to them.
    pub fn distrust_cache(&self) -> Result<bool> {
        if self.unwritten.is_some() {
            self.uncache(0..self.size()?);
        }
        Ok(self.unwritten.is_some())
    }

    fn change(&self, change: impl FnOnce(&dyn File) -> io::Result<()>) -> Result<()> {
        self.files.check()?;
        let file = self.file.as_deref().ok_or(io::ErrorKind::NotFound.into());
        file.and_then(change).map_err(|cause| {
            let error = self.error("write", cause);
            if !error.is_full() {
                self.files.has_failed.store(true, Ordering::Relaxed);
            }
            error
        })
    }

    fn error(&self, action: &'static str, cause: io::Error) -> Error {
        Error::io(action, self.files.path(&self.name), cause)
    }
}

/// A file being written under a temporary name. Dropping it removes it.
pub(super) struct TempFile {
    file: Handle,
    name: FileName,
    len: u64,
    is_published: bool,
}

impl TempFile {
    pub fn file(&self) -> &Handle {
        &self.file
    }

    pub fn size(&self) -> u64 {
        self.len
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write(self.len, bytes)?;
        self.len += bytes.len() as u64;
        Ok(())
    }

    /// Syncs the file and gives it its name, which is durable only after [`Files::sync`].
    pub fn publish(mut self) -> Result<Handle> {
        self.file.sync()?;
        self.file.files.rename(&self.file.name, &self.name)?;
        self.is_published = true;
        self.file.name = self.name.clone();
        Ok(self.file.clone())
    }
}

impl Drop for TempFile {
    fn drop(&mut self) {
        if !self.is_published {
            // If this fails too, the next start removes it.
            let _ = self.file.files.remove(&self.file.name);
        }
    }
}
