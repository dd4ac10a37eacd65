//! Keeping a restored copy from handing out numbers that its original has handed out since.

use super::error::Result;
use super::files::Files;
use super::format::{FileHeader, FileName, FileStart};
use super::recover::RESERVED_OFFSETS;

/// Numbers stay below this, so that JavaScript reads them exactly.
const EXACT_INTEGERS: u64 = 1 << 53;
/// No broker hands out offsets, revisions or versions at a quarter of this rate.
const NUMBERS_PER_MS: u64 = 32_000;
/// The original may also have crashed this often, and skipped its reserved offsets each time.
const CRASHES: u64 = 100;
/// A copy is taken to be this old if the clock cannot say.
const UNKNOWN_AGE_MS: u64 = 365 * 24 * 60 * 60 * 1000;

/// How far a restored copy's counters must move on.
#[derive(Clone, Copy, Debug)]
pub struct Jump(u64);

impl Jump {
    /// Applies the jump, using at most half of the numbers left in case the clock is wrong.
    pub fn from(self, number: u64) -> u64 {
        number + self.0.min(EXACT_INTEGERS.saturating_sub(number) / 2)
    }

    /// Returns `None` unless the folder is a copy that has never been started.
    pub(super) fn due(files: &Files, wall_ms: u64) -> Result<Option<Self>> {
        Ok(copied_at(files)?.map(|copied_at| {
            let age = wall_ms.checked_sub(copied_at).unwrap_or(UNKNOWN_AGE_MS);
            let crashes = CRASHES * RESERVED_OFFSETS;
            Self(age.saturating_mul(NUMBERS_PER_MS).saturating_add(crashes))
        }))
    }
}

/// When a copy was made, in Unix milliseconds. If damage hides that, the result is in the future.
pub(super) fn copied_at(files: &Files) -> Result<Option<u64>> {
    let file = files.open(FileName::Backup)?;
    let time = FileStart::read(&file)?
        .header()
        .map_or(u64::MAX, |it| it.fields[0]);
    Ok(file.exists().then_some(time))
}

pub(super) fn mark_as_copy(files: &Files, salt: u64, wall_ms: u64) -> Result<()> {
    let fields = [wall_ms, 0, 0, 0];
    files.publish(FileName::Backup, &FileHeader { salt, fields }.encode())?;
    files.sync()
}
