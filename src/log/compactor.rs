//! The compactor, which applies retention, writes checkpoints and reclaims space.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::budget::{self, Retention, Trim, Trims};
use super::catalog::SharedLog;
use super::changes::Changes;
use super::entry::Entry;
use super::error::Result;
use super::journal::Checkpoint;
use super::live_set::{HeldCounts, LiveSet};
use super::reader::{Blocks, Piece, Reader};
use super::rewrite::{Compression, CompressionSchedule, SegmentRewriter, Shrunk};
use super::segment::Summary;
use super::state::{self, Manifest, RowReader, StateFile, StateWriter};
use super::wipe::Wiper;
use super::{DiskPosition, Offset};

/// The least time between checkpoints that might free space: when the disk is full, when anything
/// was written, and otherwise.
const WHEN_FULL_MS: u64 = 500;
const WHEN_CHANGED_MS: u64 = 5_000;
const WHEN_QUIET_MS: u64 = 10 * 60 * 1000;

/// While the disk is full, state files are rewritten eagerly, but no faster than this.
const STATE_BYTES_PER_MS: u64 = 8 * 1024;

/// State files under this size are always merged.
const SMALL_STATE: u64 = 16 * 1024;
/// Fewer deletions than this never force a merge.
const FEW_DELETIONS: u64 = 1024;

/// What a checkpoint did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CheckpointStats {
    pub state_bytes_written: u64,
    pub segments_removed: u64,
    pub segments_rewritten: u64,
}

pub struct Compactor {
    shared: Arc<SharedLog>,
    /// The state files, oldest first.
    state: Vec<StateFile>,
    /// Whether a state file is damaged, so that the next checkpoint must merge them all.
    is_state_damaged: bool,
    /// The rows before this position are in `state` or `changes`.
    folded: DiskPosition,
    changes: Changes,
    rewriter: SegmentRewriter,
    wiper: Wiper,
    compression: CompressionSchedule,
    /// The segments before this one are behind a checkpoint that is on disk, and so may be replaced.
    replaceable_below: u64,
    counts: HeldCounts,
    last: LastCheckpoint,
}

/// How things stood at the last checkpoint.
struct LastCheckpoint {
    written: u64,
    yielded: Offset,
    trims: u64,
    time: u64,
    segment: u64,
    state_bytes: u64,
    /// Whether another checkpoint could free space even if the start offset does not move.
    left_work: bool,
    /// Whether a rewrite was put off, or a start would have to read a segment that was compressed since.
    is_outdated: bool,
    has_failed: bool,
}

impl Compactor {
    pub(super) fn new(
        shared: Arc<SharedLog>,
        manifest: &Manifest,
        state: Vec<StateFile>,
        is_state_damaged: bool,
    ) -> Self {
        for (&number, shares) in &manifest.shares {
            shared
                .catalog
                .lock()
                .set_shares(number, Some(shares.clone()));
        }
        Self {
            last: LastCheckpoint {
                written: 0,
                yielded: manifest.start_offset,
                trims: manifest.trims,
                time: shared.now.load(Ordering::Relaxed),
                segment: manifest.position.segment,
                state_bytes: 0,
                left_work: !manifest.segments.is_empty(),
                is_outdated: false,
                has_failed: false,
            },
            shared,
            state,
            is_state_damaged,
            folded: manifest.position,
            changes: Changes::default(),
            wiper: Wiper::default(),
            counts: HeldCounts::new(),
            compression: CompressionSchedule::default(),
            replaceable_below: manifest.position.segment,
            rewriter: SegmentRewriter::new(manifest.position.segment),
        }
    }

    pub fn reader(&self) -> Reader {
        Reader::new(self.shared.clone())
    }

    /// What the budgets must give up to keep their sizes and ages, unless that is nothing.
    pub fn next_trims(&mut self, now: u64, retention: &Retention) -> Result<Option<Trims>> {
        self.shared.now.store(now, Ordering::Relaxed);
        self.compression.measure(&self.shared);
        budget::next_trims(&self.shared, retention)
    }

    /// Where history should start so that there is room again, if room is short.
    pub fn next_yield(&self) -> Option<Trim> {
        let shared = &self.shared;
        // History that is trimmed but awaits its checkpoint may free all the space needed.
        if shared.yielded() > shared.reclaimed_until.load(Ordering::Relaxed) {
            return None;
        }
        let mut wanted = shared.disk_space.low().saturating_sub(shared.headroom());
        let (start_offset, catalog) = (shared.yielded(), shared.catalog.lock());
        let history = (catalog.finished().iter()).filter(|it| it.history_size(start_offset) > 0);
        let given_up = history.take_while(|it| {
            let is_wanted = wanted > 0;
            wanted = wanted.saturating_sub(it.history_size(start_offset));
            is_wanted
        });
        given_up.last().map(|last| Trim {
            start_offset: last.end,
            time: last.time,
        })
    }

    /// A segment to compress, if one is due. It must come back before the next is asked for.
    pub fn next_compression(&mut self) -> Result<Option<Compression>> {
        // A start that falls back to an earlier state file goes on from a byte of that file's segment.
        let is_ready = |it: &Summary| {
            it.number < self.replaceable_below
                && self.state.iter().all(|file| file.segment != it.number)
        };
        self.compression.next(&self.shared, is_ready)
    }

    /// Returns whether the segment was replaced.
    pub fn finish_compression(&mut self, compression: Compression) -> Result<bool> {
        let is_replaced = self.compression.finish(compression)?;
        self.last.is_outdated |= is_replaced;
        Ok(is_replaced)
    }

    /// Has a compression that is under way end soon, with no result.
    pub fn cancel_compression(&self) -> Result<()> {
        let number = self.shared.catalog.lock().compressing();
        number.map_or(Ok(()), |it| self.shared.cancel_compression(it))
    }

    /// Whether a checkpoint would free room, or spare the next start much reading.
    pub fn checkpoint_due(&self) -> bool {
        let (shared, last) = (&self.shared, &self.last);
        let waited = shared.now.load(Ordering::Relaxed).abs_diff(last.time);
        let written = shared.written.load(Ordering::Relaxed) - last.written;
        if last.has_failed {
            return waited >= WHEN_CHANGED_MS;
        }
        let trimmed = shared.trimmed();
        if self.wiper.wants_checkpoint(shared)
            || trimmed.yielded() > last.yielded
            || trimmed.count() > last.trims
            || written >= 2 * shared.disk_space.segment_size
        {
            return true;
        }
        if shared.is_tight() && written > 0 {
            return waited >= WHEN_FULL_MS + last.state_bytes / STATE_BYTES_PER_MS;
        }
        let has_rolled = shared.catalog.lock().active().number > last.segment;
        if has_rolled || last.is_outdated || self.is_state_damaged || last.left_work && written > 0
        {
            return waited >= WHEN_CHANGED_MS;
        }
        last.left_work && waited >= WHEN_QUIET_MS
    }

    /// Commits a checkpoint whose ticket is synced, then removes or rewrites the segments that it
    /// no longer needs. If the disk is full, a later checkpoint makes up for it.
    pub fn checkpoint(&mut self, checkpoint: Checkpoint) -> Result<CheckpointStats> {
        let mark = checkpoint.mark.get();
        let &(position, written) = mark.expect("a checkpoint is run only once it is synced");
        let (start_offset, trims) = (checkpoint.trimmed.start(), checkpoint.trimmed.count());
        let yielded = checkpoint.trimmed.yielded();
        self.last = LastCheckpoint {
            written,
            yielded,
            trims,
            time: self.shared.now.load(Ordering::Relaxed),
            segment: position.segment,
            state_bytes: 0,
            left_work: false,
            is_outdated: false,
            has_failed: true,
        };
        self.fold_until(position)?;

        let counts = std::mem::take(&mut self.counts);
        let mut live = LiveSet::new(
            self.shared.clone(),
            checkpoint.trimmed,
            checkpoint.pinned,
            checkpoint.cursors,
            counts,
        );
        let mut segments = self.shared.catalog.lock().finished().to_vec();
        segments.retain(|segment| segment.number < position.segment);
        self.last.left_work = live.count(&segments)?;
        let (segments, unneeded): (Vec<_>, _) = segments.iter().partition(|it| live.needs(it));
        let manifest = Manifest {
            position,
            start_offset,
            trims,
            shares: (segments.iter())
                .filter_map(|it: &Summary| Some((it.number, live.shares(it)?)))
                .collect(),
            next_offset: checkpoint.next_offset,
            time: checkpoint.time,
            segments,
        };
        let merges_all = self.wiper.wants_merge(&checkpoint.erasures);
        let state_bytes_written = self.commit(&manifest, merges_all)?;
        self.wiper.committed(
            &self.shared,
            checkpoint.erasures,
            position,
            self.state.len() == 1,
        );
        self.last.has_failed = false;
        self.replaceable_below = position.segment;
        self.last.state_bytes = state_bytes_written;
        let stats = self.reclaim(unneeded, manifest.segments, &live)?;
        self.counts = live.counts;
        self.shared.disk_space.measure();
        (self.shared.reclaimed_until).store(yielded, Ordering::Relaxed);
        Ok(CheckpointStats {
            state_bytes_written,
            ..stats
        })
    }

    /// Takes what has been erased out of one more segment. Returns false if there is nothing to do for now.
    pub fn wipe(&mut self) -> Result<bool> {
        self.wiper.step(&self.shared, &mut self.changes)
    }

    /// Gathers the rows that were logged since the last checkpoint. The indexes say where they are.
    fn fold_until(&mut self, end: DiskPosition) -> Result<()> {
        while self.folded < end {
            let start = self.folded;
            let segment = self.shared.segment(|it| it.number < start.segment)?;
            let contents = segment.contents.read();
            let number = contents.summary.number;
            let at = |byte| DiskPosition {
                segment: number,
                byte,
            };
            let spans: Vec<_> = (contents.index.blocks().iter().enumerate())
                .filter(|(_, block)| block.has_rows)
                .filter_map(|(block, _)| contents.span(block))
                .filter(|span| at(span.bytes.end) > start && at(span.bytes.start) < end)
                .collect();
            drop(contents);
            let mut blocks = Blocks::new(&self.shared, &segment.file);
            let unreadable = |_| segment.file.unreadable();
            for span in &spans {
                blocks.read(span, |piece| {
                    if let Piece::Record(record, byte) = piece
                        && (start..end).contains(&at(byte))
                    {
                        let mut entries = record.entries();
                        while let Some(entry) = entries.read().map_err(unreadable)? {
                            if let Entry::Row(row) = entry {
                                self.changes.add(row);
                            }
                        }
                    }
                    Ok(())
                })?;
            }
            self.folded = end.min(DiskPosition {
                segment: number + 1,
                byte: 0,
            });
        }
        Ok(())
    }

    /// Writes the changes as a new state file, and returns its length.
    fn commit(&mut self, manifest: &Manifest, merges_all: bool) -> Result<u64> {
        let changes = self.changes.sort();
        let mut unmerged = match merges_all {
            true => 0,
            false => self.files_to_leave(changes, manifest),
        };
        // A merge that filled the disk on its way to failing would stall the writer too.
        let merged_len: u64 = self.state[unmerged..].iter().map(|it| it.len).sum();
        if !self.shared.disk_space.fits(changes.len + merged_len) {
            unmerged = self.state.len();
        }
        let file = match self.write_state(unmerged, manifest) {
            Err(error) if error.is_full() => {
                unmerged = self.state.len();
                (self.shared.disk_space).with_reserve(|| self.write_state(unmerged, manifest))?
            }
            other => other?,
        };
        self.shared.files.sync()?;
        self.changes = Changes::default();
        self.is_state_damaged &= unmerged > 0;
        let merged = self.state.split_off(unmerged);
        self.state.push(file);
        self.shared.catalog.lock().state_bytes = self.state.iter().map(|it| it.len).sum();
        for file in merged {
            self.shared.files.remove(&file.name())?;
        }
        Ok(file.len)
    }

    /// How many of the oldest state files the next one does not replace.
    fn files_to_leave(&self, changes: StateFile, manifest: &Manifest) -> usize {
        let all = || self.state.iter().chain([&changes]);
        let deletions: u64 = all().map(|file| file.deletions).sum();
        let rows: u64 = all().map(|file| file.rows).sum();
        // A deletion is small, and frees nothing until it meets the row that it deletes.
        let frees_much = deletions >= FEW_DELETIONS.max(rows / 4);
        if self.is_state_damaged || frees_much || deletions > 0 && self.shared.is_tight() {
            return 0;
        }
        let mut len = (changes.len + manifest.stored_len()).max(SMALL_STATE / 2);
        let too_large = self.state.iter().rposition(|file| {
            let is_too_large = file.len > 2 * len;
            len += file.len;
            is_too_large
        });
        too_large.map_or(0, |at| at + 1)
    }

    fn write_state(&self, unmerged: usize, manifest: &Manifest) -> Result<StateFile> {
        let SharedLog { files, salt, .. } = &*self.shared;
        let after = |files: &[StateFile]| files.last().map_or(1, |file| file.last + 1);
        let (first, last) = (after(&self.state[..unmerged]), after(&self.state));
        let mut cursors = (self.state[unmerged..].iter())
            .map(|&file| RowReader::open(files, *salt, file))
            .collect::<Result<Vec<_>>>()?;
        let mut writer = StateWriter::new(files, *salt, first, last, manifest)?;
        state::merge(
            &mut cursors,
            &self.changes,
            |file, damage| self.shared.damage.report(file, &damage),
            |row| writer.add(row),
        )?;
        writer.publish()
    }

    fn reclaim(
        &mut self,
        unneeded: Vec<Summary>,
        mut rest: Vec<Summary>,
        live: &LiveSet,
    ) -> Result<CheckpointStats> {
        let mut stats = CheckpointStats::default();
        for segment in unneeded {
            self.rewriter.remove(&self.shared, segment.number)?;
            stats.segments_removed += 1;
        }
        self.last.left_work |= rest.iter().any(|it| live.is_held_by_subscribers(it));
        let last = rest.last().map_or(0, |segment| segment.number);
        // On a full disk, each small rewrite makes room for a larger one.
        rest.sort_by_key(|segment| segment.len);
        for segment in rest {
            let is_lasting = self.compression.is_lasting(&segment, self.last.time);
            let shrunk = self
                .rewriter
                .shrink(&self.shared, segment, live, is_lasting);
            self.last.is_outdated |= matches!(shrunk, Ok(Shrunk::Later));
            stats.segments_rewritten +=
                self.unless_full(shrunk.map(|it| u64::from(it == Shrunk::Yes)))?;
        }
        let mut rest = self.shared.catalog.lock().finished().to_vec();
        rest.retain(|segment| segment.number <= last);
        let joined = self.rewriter.join(&self.shared, &rest, live);
        stats.segments_rewritten += self.unless_full(joined)?;
        Ok(stats)
    }

    /// Turns a rewrite that failed for lack of space into work for a later checkpoint.
    fn unless_full(&mut self, rewritten: Result<u64>) -> Result<u64> {
        match rewritten {
            Err(error) if error.is_full() => {
                self.last.left_work = true;
                Ok(0)
            }
            other => other,
        }
    }
}
