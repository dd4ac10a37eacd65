//! Opening the log: the checkpoint's rows, then every command after it.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;

use super::budget::Trimmed;
use super::catalog::{Catalog, SharedLog};
use super::changes::Changes;
use super::codec::Malformed;
use super::damage::{Damage, Loss, Reporter, is_blank};
use super::disk::Disk;
use super::entry::{Entry, Note, Record, Recovered, Row};
use super::erasure::ErasureRows;
use super::error::{Error, Result};
use super::files::Files;
use super::format::{FileHeader, FileName, FileStart};
use super::index::{Index, Loaded};
use super::inventory::Inventory;
use super::restore::Jump;
use super::segment::{ScanItem, SegmentContents, Summary};
use super::space::DiskSpace;
use super::state::{self, RowReader};
use super::writer::Active;
use super::{Compactor, DiskPosition, Journal, Offset, Options, Reader, Writer};

/// Clients see offsets before they are synced, so each segment reserves this many past what it has,
/// and after a crash they are skipped. At most one segment and the journal are unsynced, and even
/// 256 MiB of the smallest messages use fewer offsets.
pub const RESERVED_OFFSETS: u64 = 100_000_000;

/// The parts of an open log.
pub struct OpenLog {
    pub journal: Journal,
    pub writer: Writer,
    pub reader: Reader,
    pub compactor: Compactor,
}

/// Opens the log in a folder, or starts one, and shows `visit` what it holds. Damage is logged, set
/// aside and passed over, so any row may turn out to be missing.
pub fn open(
    disk: Arc<dyn Disk>,
    options: Options,
    wall_ms: u64,
    mut visit: impl FnMut(Recovered<'_>) -> Result<(), Malformed>,
) -> Result<OpenLog> {
    let mut erasures = ErasureRows::default();
    let visit = |entry: Recovered<'_>| match erasures.visit(&entry)? {
        true => Ok(()),
        false => visit(entry),
    };
    let files = Files::new(disk);
    let inventory = Inventory::take(&files)?;
    let mut recovery = LogRecovery {
        damage: Reporter::new(files.clone()),
        files,
        visit,
        start_offset: inventory.manifest.start_offset,
        inventory,
        finished: Vec::new(),
        replayed_bytes: 0,
        is_state_damaged: false,
        is_closed: false,
        ends_in_damage: false,
    };
    recovery.tidy()?;
    recovery.restore_rows()?;
    recovery.replay()?;
    let opened = recovery.resume(options, wall_ms)?;
    opened.journal.erasures.restore(erasures.finish());
    Ok(opened)
}

struct LogRecovery<Visit> {
    files: Files,
    damage: Reporter,
    inventory: Inventory,
    visit: Visit,
    finished: Vec<Summary>,
    start_offset: Offset,
    replayed_bytes: u64,
    is_state_damaged: bool,
    /// Whether the last record so far notes a clean stop.
    is_closed: bool,
    /// Whether the last segment so far ends in damage, so that only the next can say where it ends.
    ends_in_damage: bool,
}

impl<Visit: FnMut(Recovered<'_>) -> Result<(), Malformed>> LogRecovery<Visit> {
    /// Syncs the files that recovery relies on, which a killed process may not have done, and
    /// removes the others.
    fn tidy(&mut self) -> Result<()> {
        let (files, inventory) = (&self.files, &self.inventory);
        files.sync()?;
        files.remove(&FileName::Reserve)?;
        for damage in &inventory.damage {
            self.is_state_damaged |= matches!(damage.file, FileName::State(..));
            (self.damage).report(&files.open(damage.file.clone())?, damage);
        }
        for name in &inventory.leftovers {
            files.remove(name)?;
        }
        if let (Some(tail), Some(last)) = (&inventory.tail, inventory.segments.last()) {
            let file = files.open(FileName::Segment(last.summary.number))?;
            let torn = tail.end..file.size()?;
            if !is_blank(&file, torn.clone())? {
                (self.damage).report(&file, &Damage::new(&file, torn, Loss::TornTail));
            }
            file.set_len(tail.end)?;
            // After a failed sync the system may show pages that it will never write by itself.
            let unsynced = tail.synced..tail.end;
            file.read_pieces(unsynced, |position, piece| file.write(position, piece))?;
            file.sync()?;
        }
        // An older version must refuse the folder before it holds anything that it cannot read.
        if !inventory.has_format_file || !FileStart::is_current(&files.open(FileName::Format)?)? {
            files.publish(FileName::Format, &FileHeader::bare(inventory.salt).encode())?;
            files.sync()?;
        }
        Ok(())
    }

    fn restore_rows(&mut self) -> Result<()> {
        let Inventory { salt, state, .. } = &mut self.inventory;
        let mut cursors = (state.iter())
            .map(|&file| RowReader::open(&self.files, *salt, file))
            .collect::<Result<Vec<_>>>()?;
        state::merge(
            &mut cursors,
            &Changes::default(),
            |file, damage| {
                self.is_state_damaged = true;
                self.damage.report(file, &damage);
            },
            |Row { table, key, value }| match value {
                Some(_) => (self.visit)(Recovered::Row { table, key, value })
                    .map_err(|_| Error::Unreadable(self.files.folder())),
                None => Ok(()),
            },
        )?;
        *state = cursors.iter().map(|cursor| cursor.file).collect();
        Ok(())
    }

    /// Reads the segments that the checkpoint does not describe.
    fn replay(&mut self) -> Result<()> {
        for at in 0..self.inventory.segments.len() {
            let mut summary = self.inventory.segments[at].summary;
            if let Some(previous) = self.finished.last_mut() {
                if std::mem::take(&mut self.ends_in_damage) {
                    previous.end = previous.end.max(summary.first);
                }
                summary.first = summary.first.max(previous.end);
                summary.time = summary.time.max(previous.time);
            }
            if !self.inventory.segments[at].is_as_recorded {
                summary = self.scan(summary)?;
            }
            self.finished.push(summary);
        }
        Ok(())
    }

    fn scan(&mut self, mut expected: Summary) -> Result<Summary> {
        let (segment, start) = (expected.number, self.inventory.manifest.position);
        let file = self.files.open(FileName::Segment(segment))?;
        expected.first = expected.first.max(1);
        if segment == start.segment {
            expected.end = expected.end.max(self.inventory.manifest.next_offset);
        }
        self.is_closed = false;
        let contents = SegmentContents::scan(&file, self.inventory.salt, expected, |seen| {
            self.is_closed = false;
            self.ends_in_damage = matches!(seen, ScanItem::Damage(_)) && segment >= start.segment;
            match seen {
                ScanItem::Damage(damage) => self.damage.report(&file, &damage),
                ScanItem::Record(record, bytes) => {
                    let byte = bytes.start;
                    if (DiskPosition { segment, byte }) >= start {
                        self.replayed_bytes += bytes.end - bytes.start;
                        self.apply(record).map_err(|_| file.unreadable())?;
                    }
                }
            }
            Ok(())
        })?;
        let index = self.files.open(FileName::Index(segment))?;
        let is_damaged = contents.index.blocks().iter().any(|block| block.is_damaged);
        let index_len = match Index::load(index, self.inventory.salt, segment, expected.len)? {
            Loaded::Sound(_) if !is_damaged => expected.index_len,
            _ => contents.store_index(&self.files)?,
        };
        Ok(Summary {
            index_len,
            time: contents.summary.time.max(expected.time),
            ..contents.summary
        })
    }

    fn apply(&mut self, record: Record<&[u8]>) -> Result<(), Malformed> {
        let mut entries = record.entries();
        while let Some(entry) = entries.read()? {
            match entry {
                Entry::Note(Note::StartOffset(at)) => self.start_offset = self.start_offset.max(at),
                Entry::Note(Note::Closed) => self.is_closed = true,
                entry => entry.recovered()?.map_or(Ok(()), &mut self.visit)?,
            }
        }
        Ok(())
    }

    /// Where the new segment starts. Every run has its own, so that the note of a clean stop is
    /// durably out of date before any offset is handed out.
    fn next_segment(&mut self, is_refilled: bool) -> Summary {
        let Some(last) = self.finished.last_mut() else {
            return Summary::empty(1, 1, 0);
        };
        // A segment that left no trace may have started with a jump, and used its reserved offsets.
        let trailing = self.inventory.segments.iter().rev();
        let lost = trailing.map(|it| it.headers_lost).take_while(|&it| it > 0);
        let reserves = if self.is_closed || is_refilled {
            0
        } else {
            1 + 2 * lost.sum::<u64>()
        };
        let first = last.end + reserves * RESERVED_OFFSETS;
        if self.ends_in_damage {
            last.end = first;
        }
        let time = last.time.max(self.inventory.manifest.time);
        Summary::empty(last.number + 1, first, time)
    }

    fn resume(mut self, options: Options, wall_ms: u64) -> Result<OpenLog> {
        let used = self.finished.iter().rev().find(|it| it.end > it.first);
        let end = used.map_or(1, |it| it.end);
        let mut next = self.next_segment(options.is_refilled);
        // A node's numbers come from its stream. The mark stays, for when it is detached.
        let jump = Jump::due(&self.files, wall_ms)?.filter(|_| !options.is_refilled);
        if let Some(jump) = jump {
            next = Summary::empty(next.number, jump.from(next.first), next.time);
            tracing::info!(
                offset = next.first,
                "the data folder is a restored copy, so its offsets and versions jump ahead"
            );
        }
        let (files, inventory) = (self.files, self.inventory);
        let previous_len = self.finished.last().map_or(0, |last| last.len);
        let disk_space = DiskSpace::new(files.clone(), &options);
        let active = Active::start(&files, inventory.salt, next, previous_len, &disk_space)?;
        let state_bytes = inventory.state.iter().map(|file| file.len).sum();
        let shared = Arc::new(SharedLog {
            disk_space,
            files,
            options,
            salt: inventory.salt,
            damage: self.damage,
            trimmed: Arc::new(Mutex::new(Arc::new(
                Trimmed::default().starting_at(self.start_offset),
            ))),
            erasures: Arc::default(),
            reclaimed_until: AtomicU64::new(inventory.manifest.start_offset),
            now: AtomicU64::new(next.time),
            written: AtomicU64::new(self.replayed_bytes),
            catalog: Mutex::new(Catalog::new(
                self.finished,
                active.segment.clone(),
                state_bytes,
                options.budgets(),
            )),
            naming: Mutex::default(),
        });
        shared.disk_space.measure();
        let mut journal = Journal::resume(next.first, next.time, shared.trimmed.clone());
        (journal.jump, journal.max_unsealed) =
            (jump.zip(Some(end)), shared.disk_space.max_unsealed());
        journal.erasures = shared.erasures.clone();
        Ok(OpenLog {
            journal,
            writer: Writer::new(shared.clone(), active, jump.is_some()),
            reader: Reader::new(shared.clone()),
            compactor: Compactor::new(
                shared,
                &inventory.manifest,
                inventory.state,
                self.is_state_damaged,
            ),
        })
    }
}
