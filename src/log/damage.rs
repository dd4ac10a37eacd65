//! Reporting damage, and keeping the damaged bytes for inspection.

use std::collections::HashSet;
use std::fmt;
use std::ops::Range;

use parking_lot::Mutex;

use super::Offset;
use super::error::Result;
use super::files::{Files, Handle};
use super::format::FileName;

/// How many places are remembered so as to be reported only once.
const REMEMBERED: usize = 4096;

/// A part of a file that is missing or fails its checksum.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Damage {
    pub(super) file: FileName,
    /// The damaged range, which is empty if the whole file is missing.
    pub(super) bytes: Range<u64>,
    pub(super) loss: Loss,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Loss {
    Header,
    Index,
    /// Commands from this offset, up to another where that is known.
    Commands(Offset, Option<Offset>),
    Rows,
    /// A checkpoint, whose work the log repeats as far as it still reaches back.
    Checkpoint,
    TornTail,
}

impl Damage {
    pub(super) fn new(file: &Handle, bytes: Range<u64>, loss: Loss) -> Self {
        Self {
            file: file.name().clone(),
            bytes: if file.exists() { bytes } else { 0..0 },
            loss,
        }
    }
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { file, bytes, loss } = self;
        let Range { start, end } = bytes;
        match loss {
            Loss::TornTail => write!(f, "{file} ends in an unfinished write from byte {start}")?,
            _ if bytes.is_empty() => write!(f, "{file} is missing")?,
            _ => write!(f, "{file} is damaged from byte {start} to {end}")?,
        }
        let state = "sessions, retained messages and keys";
        match loss {
            Loss::Header => write!(f, "; that is its header, which the other files make up for"),
            Loss::Index => write!(f, "; nothing is lost: delete it, and it is built again"),
            Loss::Commands(from, until) => {
                match until {
                    Some(until) if until <= from => write!(f, "; no message is lost, only")?,
                    Some(until) if until - from == 1 => write!(f, "; offset {from} is lost, with")?,
                    Some(until) => write!(f, "; offsets {from} to {} are lost, with", until - 1)?,
                    None => write!(f, "; its offsets from {from} on are lost, with")?,
                }
                write!(f, " any changes there to {state} that no checkpoint has")
            }
            Loss::Rows => write!(f, "; some {state} are lost or have older values"),
            Loss::Checkpoint => write!(f, "; {state} that only this checkpoint had are lost"),
            Loss::TornTail => write!(f, ", as a crash leaves; a start cuts it off"),
        }
    }
}

/// Logs each damaged place once, and copies its bytes to a file that only erasure removes.
pub(super) struct Reporter {
    files: Files,
    reported: Mutex<HashSet<(FileName, u64)>>,
}

impl Reporter {
    pub fn new(files: Files) -> Self {
        Self {
            files,
            reported: Mutex::default(),
        }
    }

    pub fn report(&self, file: &Handle, damage: &Damage) {
        let mut reported = self.reported.lock();
        if reported.len() == REMEMBERED {
            reported.clear();
        }
        if !reported.insert((damage.file.clone(), damage.bytes.start)) {
            return;
        }
        let copy = match self.set_aside(file, damage) {
            Ok(Some(copy)) => format!("those bytes are kept in {copy}"),
            Ok(None) => "there were no bytes to keep".into(),
            Err(error) => format!("those bytes could not be set aside: {error}"),
        };
        let folder = self.files.folder();
        match damage.loss {
            Loss::TornTail | Loss::Header => tracing::warn!(?folder, "{damage}; {copy}"),
            _ => tracing::error!(?folder, "{damage}; {copy}"),
        }
    }

    fn set_aside(&self, file: &Handle, damage: &Damage) -> Result<Option<FileName>> {
        let bytes = damage.bytes.clone();
        let name = FileName::Damaged(Box::new(file.name().clone()), bytes.start);
        if damage.loss == Loss::Checkpoint && file.exists() {
            self.files.rename(file.name(), &name)?;
            self.files.sync()?;
        } else if is_blank(file, bytes.clone())? {
            return Ok(None);
        } else if !self.files.open(name.clone())?.exists() {
            let mut copy = self.files.temp_file(name.clone())?;
            file.read_pieces(bytes, |_, piece| copy.append(piece))?;
            copy.publish()?;
            self.files.sync()?;
        }
        Ok(Some(name))
    }
}

/// Whether a range holds nothing but zeros.
pub(super) fn is_blank(file: &Handle, bytes: Range<u64>) -> Result<bool> {
    let mut any_bits = 0;
    file.read_pieces(bytes, |_, piece| {
        any_bits |= piece.iter().fold(0, |bits, byte| bits | byte);
        Ok(())
    })?;
    Ok(any_bits == 0)
}
