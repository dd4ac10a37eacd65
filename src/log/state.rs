//! State files: each is a checkpoint, with the rows that changed since the file before it, sorted.
//!
//! A new checkpoint merges the newest files into its own while they are no more than about twice
//! its size. So there are few files, and a row is rewritten only a logarithmic number of times.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::budget::Shares;
use super::changes::Changes;
use super::codec::{Decoder, Encode, Malformed};
use super::damage::{Damage, Loss};
use super::entry::{Record, Row};
use super::error::Result;
use super::files::{Files, Handle, TempFile};
use super::format::{FileHeader, FileName, HEADER_LEN};
use super::frame::{FrameKey, Walk, WalkStep};
use super::segment::Summary;
use super::{DiskPosition, Offset};

// A state file's records carry one of these where a segment's carry an offset.
const MANIFEST: u64 = 0;
const ROWS: u64 = 1;
/// A second copy of the manifest, which survives damage to the first and shows the file is whole.
const CLOSING_MANIFEST: u64 = 2;

/// No summary starts with this byte, since segments are numbered from 1.
const END_OF_SUMMARIES: u8 = 0;

const RECORD_BYTES: usize = 16 * 1024;
const WRITE_BYTES: usize = 256 * 1024;

/// The log as of a checkpoint.
#[derive(Clone, Debug)]
pub struct Manifest {
    pub position: DiskPosition,
    pub start_offset: Offset,
    pub next_offset: Offset,
    pub time: u64,
    /// The segments before the checkpoint's position that are still needed.
    pub segments: Vec<Summary>,
    /// The shares of those that have been counted, by number.
    pub shares: BTreeMap<u64, Arc<Shares>>,
    /// How many trims there have been.
    pub trims: u64,
}

impl Manifest {
    /// The manifest of a log in which nothing has been written.
    pub fn initial() -> Self {
        Self {
            position: DiskPosition {
                segment: 1,
                byte: HEADER_LEN,
            },
            start_offset: 1,
            next_offset: 1,
            time: 0,
            segments: Vec::new(),
            shares: BTreeMap::new(),
            trims: 0,
        }
    }

    /// The bytes that the manifest's two copies take in a state file.
    pub fn stored_len(&self) -> u64 {
        2 * self.encode().len() as u64
    }

    fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        let DiskPosition { segment, byte } = self.position;
        let (start, next) = (self.start_offset, self.next_offset);
        for field in [segment, byte, start, next, self.time] {
            out.put_varint(field);
        }
        self.segments.iter().for_each(|it| it.encode(&mut out));
        out.put_u8(END_OF_SUMMARIES);
        out.put_varint(self.trims);
        for segment in &self.segments {
            let shares = self.shares.get(&segment.number);
            out.put_u8(u8::from(segment.is_compressed) | u8::from(shares.is_some()) << 1);
            shares.inspect(|it| it.encode(&mut out));
        }
        out
    }

    fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let mut input = Decoder::new(bytes);
        let mut manifest = Self {
            position: DiskPosition {
                segment: input.varint()?,
                byte: input.varint()?,
            },
            start_offset: input.varint()?,
            next_offset: input.varint()?,
            time: input.varint()?,
            segments: Vec::new(),
            shares: BTreeMap::new(),
            trims: 0,
        };
        while { input }.u8().is_ok_and(|next| next != END_OF_SUMMARIES) {
            manifest.segments.push(Summary::decode(&mut input)?);
        }
        // A manifest of format 1 ends here.
        if input.u8().is_ok() {
            manifest.trims = input.varint()?;
            for segment in &mut manifest.segments {
                let flags = input.u8()?;
                segment.is_compressed = flags & 1 != 0;
                if flags & 2 != 0 {
                    let shares = Shares::decode(&mut input, segment)?;
                    manifest.shares.insert(segment.number, Arc::new(shares));
                }
            }
        }
        Ok(manifest)
    }

    /// Reads a state file's manifest. Returns `None` if both copies are damaged.
    pub fn read(file: &Handle, salt: u64) -> Result<Option<Self>> {
        let mut walk = Walk::new(file, salt, HEADER_LEN..file.size()?);
        while let Some(step) = walk.step()? {
            if let WalkStep::Record { record, .. } = step
                && record.first != ROWS
            {
                let manifest = Self::decode(record.body).map_err(|_| file.unreadable())?;
                return Ok(Some(manifest));
            }
        }
        Ok(None)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct StateFile {
    /// The first and the last of the checkpoints that the file covers.
    pub first: u64,
    pub last: u64,
    /// The segment that its position is in.
    pub segment: u64,
    pub len: u64,
    pub rows: u64,
    /// How many of the file's rows are deletions.
    pub deletions: u64,
}

impl StateFile {
    pub fn name(&self) -> FileName {
        FileName::State(self.first, self.last)
    }

    pub fn count(&mut self, row: &Row) {
        self.rows += 1;
        self.deletions += u64::from(row.value.is_none());
    }
}

/// Reads one state file's rows in order.
pub struct RowReader {
    walk: Walk,
    /// The file being read, whose counts cover the rows read so far.
    pub file: StateFile,
    body: Vec<u8>,
    /// Where the current row is in `body`. The range is empty at the end of the file.
    row: Range<usize>,
    is_closed: bool,
}

impl RowReader {
    pub fn open(files: &Files, salt: u64, file: StateFile) -> Result<Self> {
        let handle = files.open(file.name())?;
        Ok(Self {
            walk: Walk::new(&handle, salt, HEADER_LEN..file.len),
            file: StateFile {
                rows: 0,
                deletions: 0,
                ..file
            },
            body: Vec::new(),
            row: 0..0,
            is_closed: false,
        })
    }

    fn row(&self) -> Option<Row<'_>> {
        Some(Row::first_of(&self.body[self.row.clone()]).ok()??.0)
    }

    fn advance(&mut self, report: &mut impl FnMut(&Handle, Damage)) -> Result<()> {
        loop {
            let start = self.row.end;
            let next = Row::first_of(&self.body[start..]);
            if let Some((row, len)) = next.map_err(|_| self.walk.file().unreadable())? {
                self.file.count(&row);
                self.row = start..start + len;
                return Ok(());
            }
            self.body.clear();
            self.row = 0..0;
            let (bytes, loss) = match self.walk.step()? {
                Some(WalkStep::Record { record, .. }) => {
                    self.is_closed = record.first == CLOSING_MANIFEST;
                    if record.first == ROWS {
                        self.body.extend_from_slice(record.body);
                    }
                    continue;
                }
                Some(WalkStep::Damage { bytes, .. }) => (bytes, Loss::Rows),
                None if self.is_closed => return Ok(()),
                None => (self.file.len..self.file.len + 1, Loss::Rows),
            };
            self.is_closed = true;
            report(self.walk.file(), Damage::new(self.walk.file(), bytes, loss));
        }
    }
}

/// Shows `visit` the newest row for each key, in order. The cursors go from oldest to newest, and
/// `changes`, which are sorted, are newer still.
pub fn merge(
    cursors: &mut [RowReader],
    changes: &Changes,
    mut report: impl FnMut(&Handle, Damage),
    mut visit: impl FnMut(Row) -> Result<()>,
) -> Result<()> {
    for cursor in &mut *cursors {
        cursor.advance(&mut report)?;
    }
    let mut changes = changes.rows().peekable();
    let mut at_least_key = Vec::new();
    loop {
        let mut least = changes.peek().copied();
        let mut is_change = true;
        at_least_key.clear();
        for (i, cursor) in cursors.iter().enumerate().rev() {
            let Some(row) = cursor.row() else { continue };
            match least.map(|least| (row.table, row.key).cmp(&(least.table, least.key))) {
                Some(std::cmp::Ordering::Greater) => continue,
                Some(std::cmp::Ordering::Equal) => {}
                Some(std::cmp::Ordering::Less) | None => {
                    (least, is_change) = (Some(row), false);
                    at_least_key.clear();
                }
            }
            at_least_key.push(i);
        }
        let Some(least) = least else { return Ok(()) };
        visit(least)?;
        if is_change {
            changes.next();
        }
        for &i in &at_least_key {
            cursors[i].advance(&mut report)?;
        }
    }
}

/// Writes a state file from rows in order.
pub struct StateWriter {
    temp_file: TempFile,
    key: FrameKey,
    file: StateFile,
    manifest: Vec<u8>,
    rows: Vec<u8>,
    unwritten: Vec<u8>,
}

impl StateWriter {
    pub fn new(files: &Files, salt: u64, first: u64, last: u64, of: &Manifest) -> Result<Self> {
        let name = FileName::State(first, last);
        let fields = [first, last, 0, 0];
        let mut writer = Self {
            key: FrameKey::new(salt, &name),
            temp_file: files.temp_file(name)?,
            file: StateFile {
                first,
                last,
                segment: of.position.segment,
                ..StateFile::default()
            },
            manifest: of.encode(),
            rows: Vec::new(),
            unwritten: FileHeader { salt, fields }.encode(),
        };
        writer.frame(MANIFEST);
        Ok(writer)
    }

    pub fn add(&mut self, row: Row) -> Result<()> {
        // In the oldest file, a deletion has nothing left to hide.
        if row.value.is_some() || self.file.first > 1 {
            row.encode(&mut self.rows);
            self.file.count(&row);
        }
        if self.rows.len() >= RECORD_BYTES {
            self.frame(ROWS);
        }
        if self.unwritten.len() >= WRITE_BYTES {
            self.temp_file.append(&self.unwritten)?;
            self.unwritten.clear();
        }
        Ok(())
    }

    /// Gives the file its name, which commits the checkpoint once the folder is synced.
    pub fn publish(mut self) -> Result<StateFile> {
        self.frame(ROWS);
        self.frame(CLOSING_MANIFEST);
        self.temp_file.append(&self.unwritten)?;
        self.file.len = self.temp_file.size();
        self.temp_file.publish()?;
        Ok(self.file)
    }

    fn frame(&mut self, kind: u64) {
        let record = Record {
            first: kind,
            time: 0,
            body: match kind {
                ROWS => &self.rows[..],
                _ => &self.manifest[..],
            },
        };
        (self.key).frame(record, 0, self.temp_file.size(), &mut self.unwritten);
        self.rows.clear();
    }
}
