//! A snapshot as one run of bytes, to be carried to another machine.
//!
//! After a version byte, each file is the length of its name in a byte, the name, its length in 8
//! bytes and its contents. An empty name ends it.

use std::io::{self, Read, Write};
use std::sync::Arc;

use super::disk::Disk;
use super::error::Error;
use super::files::Files;
use super::format::{FileHeader, FileName};
use super::snapshot::Snapshot;

const VERSION: u8 = 1;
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

impl Snapshot {
    pub fn export(&self, out: &mut impl Write) -> Result<(), TransferError> {
        let format = FileHeader::bare(self.folder_id()).encode();
        out.write_all(&[VERSION])?;
        out.write_all(&heading(&FileName::Format, format.len() as u64))?;
        out.write_all(&format)?;
        let mut piece = Vec::new();
        for (name, expected) in self.parts() {
            let file = self.files.open(name)?;
            if !file.exists() {
                continue;
            }
            let len = expected.min(file.size()?);
            out.write_all(&heading(file.name(), len))?;
            for position in (0..len).step_by(PIECE as usize) {
                let wanted = PIECE.min(len - position) as usize;
                file.read(position, wanted, &mut piece)?;
                if piece.len() < wanted {
                    return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
                }
                out.write_all(&piece)?;
            }
        }
        Ok(out.write_all(&[0])?)
    }
}

fn heading(name: &FileName, len: u64) -> Vec<u8> {
    let name = name.to_string();
    [&[name.len() as u8], name.as_bytes(), &len.to_le_bytes()].concat()
}

/// Replaces the log in a folder. Until that is complete, the folder counts as an unfinished backup.
pub fn import(disk: Arc<dyn Disk>, input: &mut impl Read) -> Result<(), TransferError> {
    if read_array(input)? != [VERSION] {
        return Err(TransferError::Unreadable);
    }
    let files = Files::new(disk);
    files.create(FileName::UnfinishedBackup)?;
    files.sync()?;
    for name in files.list()? {
        if name != FileName::UnfinishedBackup {
            files.remove(&name)?;
        }
    }
    // The folder may have missed an erasure, which the snapshot no longer knows of.
    files.remove_set_aside()?;
    files.sync()?;
    let mut piece = Vec::new();
    while let Some(name) = read_name(input)? {
        let len = u64::from_le_bytes(read_array(input)?);
        let file = files.create(name)?;
        for position in (0..len).step_by(PIECE as usize) {
            piece.resize(PIECE.min(len - position) as usize, 0);
            input.read_exact(&mut piece)?;
            file.write(position, &piece)?;
        }
        file.sync()?;
    }
    files.sync()?;
    files.remove(&FileName::UnfinishedBackup)?;
    Ok(files.sync()?)
}

fn read_name(input: &mut impl Read) -> Result<Option<FileName>, TransferError> {
    let [len @ (1..)] = read_array(input)? else {
        return Ok(None);
    };
    let mut name = vec![0; len.into()];
    input.read_exact(&mut name)?;
    let name = str::from_utf8(&name).ok().and_then(FileName::parse);
    name.map(Some).ok_or(TransferError::Unreadable)
}

fn read_array<const N: usize>(input: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes)?;
    Ok(bytes)
}
