//! Taking what has been erased out of the files.
//!
//! A wipe begins with a checkpoint that ends the active segment and merges all state files into one,
//! which leaves no old value of any row in them. Then each earlier segment is rewritten if it has an
//! erased message, damage or any row, since the log cannot tell which rows copy a message.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::catalog::SharedLog;
use super::changes::Changes;
use super::codec::Malformed;
use super::entry::{Entry, Note, Record, Row};
use super::erasure::{self, Erasures};
use super::error::Result;
use super::format::{FileName, HEADER_LEN};
use super::reader::{Blocks, Piece};
use super::rewrite::{Keep, OnDamage, rewrite};
use super::segment::Summary;
use super::{DiskPosition, Offset};

/// Erasure asks for a checkpoint at most this often, so a run of requests shares its passes.
const CHECKPOINT_INTERVAL_MS: u64 = 5_000;

#[derive(Default)]
pub(super) struct Wiper {
    wipe: Option<Wipe>,
    /// Whether the state files may hold what must go, so that a checkpoint has to merge them all.
    needs_merge: bool,
    /// The time of the last checkpoint that erasure had a use for.
    last_checkpoint: Option<u64>,
}

struct Wipe {
    erasures: Arc<Erasures>,
    /// The segments with lower numbers are still to do. It goes from the newest, because a join of
    /// segments keeps their lowest number.
    below: u64,
    rewritten: u64,
    has_reported_no_room: bool,
}

impl Wiper {
    pub fn wants_checkpoint(&self, shared: &SharedLog) -> bool {
        let now = shared.now.load(Ordering::Relaxed);
        (self.needs_merge || shared.erasures.awaits_roll())
            && (self.last_checkpoint).is_none_or(|at| now.abs_diff(at) >= CHECKPOINT_INTERVAL_MS)
    }

    /// Whether the checkpoint that was marked with these erasures has to merge all state files.
    pub fn wants_merge(&self, erasures: &Erasures) -> bool {
        self.needs_merge || self.wipe.is_none() && erasures.pending() > 0
    }

    /// Notes a checkpoint's commit, and begins a wipe if it has ended the active segment.
    pub fn committed(
        &mut self,
        shared: &SharedLog,
        erasures: Arc<Erasures>,
        position: DiskPosition,
        has_merged_all: bool,
    ) {
        if !self.wants_merge(&erasures) {
            return;
        }
        self.last_checkpoint = Some(shared.now.load(Ordering::Relaxed));
        if !has_merged_all && !self.needs_merge {
            tracing::error!("an erasure waits for room to rewrite the state files");
        }
        self.needs_merge = !has_merged_all;
        // A checkpoint may have been marked before the last wipe ended.
        let is_fresh = erasures.wiped() == shared.erasures.current().wiped();
        if self.wipe.is_none() && erasures.pending() > 0 && is_fresh && position.byte == HEADER_LEN
        {
            shared.erasures.begin_wipe();
            self.wipe = Some(Wipe {
                erasures,
                below: position.segment,
                rewritten: 0,
                has_reported_no_room: false,
            });
        }
    }

    /// Wipes one segment, or ends the wipe. Returns false if there is nothing to do for now.
    pub fn step(&mut self, shared: &SharedLog, changes: &mut Changes) -> Result<bool> {
        let Some(wipe) = &mut self.wipe else {
            return Ok(false);
        };
        let catalog = shared.catalog.lock();
        let next = (catalog.finished().iter().copied()).rfind(|it| it.number < wipe.below);
        drop(catalog);
        if let Some(segment) = next {
            return wipe.take(shared, segment);
        } else if self.needs_merge {
            return Ok(false);
        }
        shared.files.remove_set_aside()?;
        shared.files.sync()?;
        for serial in wipe.erasures.serials() {
            changes.add(Row {
                table: erasure::TABLE,
                key: &serial.to_be_bytes(),
                value: None,
            });
        }
        shared.erasures.end_wipe(&wipe.erasures);
        shared.disk_space.measure();
        tracing::info!(
            segments = wipe.rewritten,
            "what was erased is gone from the data folder"
        );
        // A filter can itself name what was to be forgotten, so the erasures' rows go the same way.
        (self.wipe, self.needs_merge) = (None, true);
        Ok(true)
    }
}

impl Wipe {
    /// Returns false if there is no room to rewrite the segment.
    fn take(&mut self, shared: &SharedLog, segment: Summary) -> Result<bool> {
        if segment.row_bytes > 0 || self.finds_work_in(shared, &segment)? {
            // A rewrite that filled the disk on its way to failing would stall the writer too.
            let outcome = (shared.disk_space.fits(segment.len))
                .then(|| rewrite(shared, &[segment], &*self.erasures));
            match outcome {
                Some(Ok(_)) => self.rewritten += 1,
                Some(Err(error)) if !error.is_full() => return Err(error),
                _ => {
                    if !std::mem::replace(&mut self.has_reported_no_room, true) {
                        let name = FileName::Segment(segment.number);
                        tracing::error!("an erasure waits for room to rewrite {name}");
                    }
                    return Ok(false);
                }
            }
        }
        self.below = segment.number;
        Ok(true)
    }

    /// Whether a segment has an erased message, or damage that may hide one. Its index cannot say,
    /// since that knows only the topics in history.
    fn finds_work_in(&self, shared: &SharedLog, segment: &Summary) -> Result<bool> {
        let file = shared.files.open(FileName::Segment(segment.number))?;
        let (unreadable, mut has_work) = (|_| file.unreadable(), false);
        Blocks::new(shared, &file).read(&segment.span(), |piece| {
            let Piece::Record(record, _) = piece else {
                has_work = true;
                return Ok(());
            };
            let mut entries = record.entries();
            while !has_work && let Some(entry) = entries.read().map_err(unreadable)? {
                if let Entry::Message(message) = entry {
                    let message = message.checked().map_err(unreadable)?;
                    has_work = !message.is_erased() && self.erasures.hide(&message);
                }
            }
            Ok(())
        })?;
        Ok(has_work)
    }
}

/// Keeps every message, or its stub, and no row.
impl Keep for Erasures {
    fn on_damage(&self, _: &Summary) -> OnDamage {
        OnDamage::Blank
    }

    fn copy(&self, record: Record<&[u8]>, out: &mut Vec<u8>) -> Result<Option<Offset>, Malformed> {
        let (mut entries, mut first, mut next) = (record.entries(), None, 0);
        while let Some(entry) = entries.read()? {
            let Entry::Message(message) = entry else {
                continue;
            };
            let message = message.checked()?;
            if *first.get_or_insert(message.offset) < message.offset && next < message.offset {
                Note::Skip(message.offset - next).encode(out);
            }
            match self.hide(&message) {
                true => message.stub().encode(out),
                false => message.encode(out),
            }
            next = message.offset + 1;
        }
        Ok(first)
    }
}
