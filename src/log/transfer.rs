//! Carrying a snapshot's files to another machine.

use std::io::{self, Read};
use std::sync::Arc;

use super::disk::{Disk, FileVersion};
use super::error::Error;
use super::files::{Files, Handle};
use super::format::{FileHeader, FileName};
use super::snapshot::Snapshot;

const PIECE: u64 = 1024 * 1024;

#[derive(Debug, thiserror::Error)]
pub enum TransferError {
    #[error(transparent)]
    Disk(#[from] Error),
    #[error("the snapshot broke off ({0})")]
    Interrupted(#[from] io::Error),
    #[error("the snapshot is not in a format that this version of Caddis reads")]
    Unreadable,
}

/// As much of a file as belongs to a snapshot.
pub struct SnapshotFile {
    pub name: String,
    pub len: u64,
    /// Whether it is a segment that takes no more records, or the index of one.
    pub is_finished: bool,
    /// It is `None` unless the file is finished and its disk can tell.
    pub version: Option<FileVersion>,
    bytes: FileBytes,
}

enum FileBytes {
    OnDisk(Handle),
    InMemory(Vec<u8>),
}

impl SnapshotFile {
    fn new(file: Handle, len: u64, is_finished: bool) -> Result<Self, Error> {
        let size = file.size()?;
        Ok(Self {
            name: file.name().to_string(),
            len: len.min(size),
            is_finished,
            version: file.version().filter(|_| is_finished && len == size),
            bytes: FileBytes::OnDisk(file),
        })
    }

    /// Reads `most` bytes, or fewer at the end.
    pub fn read(&self, position: u64, most: usize) -> Result<Vec<u8>, Error> {
        let len = (self.len - position).min(most as u64) as usize;
        match &self.bytes {
            FileBytes::InMemory(bytes) => Ok(bytes[position as usize..][..len].to_vec()),
            FileBytes::OnDisk(file) => {
                let mut piece = Vec::new();
                file.read(position, len, &mut piece)?;
                (piece.len() == len)
                    .then_some(piece)
                    .ok_or_else(|| file.unreadable())
            }
        }
    }
}

impl Snapshot {
    /// The files that a folder needs to hold this snapshot.
    pub fn files(&self) -> Result<Vec<SnapshotFile>, Error> {
        let format = FileHeader::bare(self.folder_id()).encode().to_vec();
        let mut files = vec![SnapshotFile {
            name: FileName::Format.to_string(),
            len: format.len() as u64,
            is_finished: false,
            version: None,
            bytes: FileBytes::InMemory(format),
        }];
        let number_of = |name: &FileName| match *name {
            FileName::Segment(number) | FileName::Index(number) => Some(number),
            _ => None,
        };
        let last = self.parts().filter_map(|(name, _)| number_of(&name)).max();
        for (name, len) in self.parts() {
            let is_finished = number_of(&name).is_some_and(|number| Some(number) < last);
            let file = self.files.open(name)?;
            if file.exists() {
                files.push(SnapshotFile::new(file, len, is_finished)?);
            }
        }
        Ok(files)
    }
}

/// Replaces the log in a folder. Until it has finished, the folder counts as an unfinished backup.
#[derive(Clone)]
pub struct Import(Files);

pub struct ImportedFile {
    file: Handle,
    len: u64,
}

impl Import {
    /// Removes the log's files, but for those that `keeps` finds to be part of the new one.
    pub fn begin(
        disk: Arc<dyn Disk>,
        mut keeps: impl FnMut(&SnapshotFile) -> bool,
    ) -> Result<Self, Error> {
        let files = Files::new(disk);
        files.create(FileName::UnfinishedBackup)?;
        files.sync()?;
        for name in files.list()? {
            if name == FileName::UnfinishedBackup {
                continue;
            }
            let file = files.open(name.clone())?;
            match keeps(&SnapshotFile::new(file.clone(), u64::MAX, false)?) {
                // An earlier import may have ended before it synced the file.
                true => file.sync()?,
                false => files.remove(&name)?,
            }
        }
        // The folder may have missed an erasure, which the snapshot no longer knows of.
        files.remove_set_aside()?;
        files.sync()?;
        Ok(Self(files))
    }

    pub fn create(&self, name: &str) -> Result<ImportedFile, TransferError> {
        let name = FileName::parse(name).ok_or(TransferError::Unreadable)?;
        let file = self.0.create(name)?;
        Ok(ImportedFile { file, len: 0 })
    }

    pub fn finish(self) -> Result<(), Error> {
        self.0.sync()?;
        self.0.remove(&FileName::UnfinishedBackup)?;
        self.0.sync()
    }
}

impl ImportedFile {
    pub fn append(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.file.write(self.len, bytes)?;
        self.len += bytes.len() as u64;
        Ok(())
    }

    pub fn finish(self) -> Result<(), Error> {
        self.file.sync()
    }
}

/// Imports a snapshot that a node of format 1 made into one run of bytes.
///
/// After a byte 1, each file is the length of its name in a byte, the name, its length in 8 bytes and
/// its contents. An empty name ends it.
pub fn import(disk: Arc<dyn Disk>, input: &mut impl Read) -> Result<(), TransferError> {
    if read_array(input)? != [1] {
        return Err(TransferError::Unreadable);
    }
    let import = Import::begin(disk, |_| false)?;
    let mut piece = Vec::new();
    while let [name_len @ (1..)] = read_array(input)? {
        piece.resize(name_len.into(), 0);
        input.read_exact(&mut piece)?;
        let mut file = import.create(&String::from_utf8_lossy(&piece))?;
        let len = u64::from_le_bytes(read_array(input)?);
        while file.len < len {
            piece.resize(PIECE.min(len - file.len) as usize, 0);
            input.read_exact(&mut piece)?;
            file.append(&piece)?;
        }
        file.finish()?;
    }
    Ok(import.finish()?)
}

fn read_array<const N: usize>(input: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes)?;
    Ok(bytes)
}
