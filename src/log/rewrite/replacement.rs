//! Writing a finished segment anew, and putting the new file in the old one's place.

use crate::log::catalog::SharedLog;
use crate::log::entry::{Entry, Record};
use crate::log::error::Result;
use crate::log::files::{Files, TempFile};
use crate::log::format::{FileName, HEADER_LEN};
use crate::log::frame::compression::{BlockCompressor, Level, RecordBlock};
use crate::log::frame::{FRAME_HEADER_LEN, Footprint, FrameKey};
use crate::log::segment::{SegmentContents, SegmentHeader, SegmentOrigin, Summary};

const WRITE_BYTES: usize = 256 * 1024;

/// A look-up decompresses a whole block for one message, and larger ones shrink only a little more.
/// A block ends at either limit, or before a record that would take it well past the first.
const BLOCK_BYTES: usize = 16 * 1024;
const BLOCK_MESSAGES: usize = 256;

/// A segment's replacement, as it is written.
pub struct Replacement {
    temp_file: TempFile,
    key: FrameKey,
    contents: SegmentContents,
    unwritten: Vec<u8>,
    compressor: BlockCompressor,
    /// The records that wait to be compressed, and how many messages they hold.
    block: RecordBlock,
    block_messages: usize,
}

impl Replacement {
    /// Starts a file under the name of `first`, with a summary and an index of its own.
    pub fn new(shared: &SharedLog, first: Summary, level: Level) -> Result<Self> {
        let name = FileName::Segment(first.number);
        Ok(Self {
            key: FrameKey::new(shared.salt, &name),
            temp_file: shared.files.temp_file(name)?,
            contents: SegmentContents::counted(shared, first),
            unwritten: vec![0; HEADER_LEN as usize],
            compressor: BlockCompressor::new(level),
            block: RecordBlock::default(),
            block_messages: 0,
        })
    }

    /// Adds a record in a frame of its own.
    pub fn add(&mut self, record: Record<&[u8]>, in_lz4: bool) -> Result<()> {
        self.end_block()?;
        let (position, out) = (self.temp_file.size(), &mut self.unwritten);
        let footprint = match in_lz4 {
            true => self.key.frame_lz4(record, 0, position, out),
            false => self.key.frame(record, 0, position, out),
        };
        self.index(footprint, [record])
    }

    /// Adds a record to the block that is being gathered.
    pub fn add_to_block(&mut self, record: Record<&[u8]>) -> Result<()> {
        let (len, added) = (self.block.len(), record.body.len());
        if len + added > BLOCK_BYTES + BLOCK_BYTES / 4
            && (len >= BLOCK_BYTES / 4 || added > 2 * BLOCK_BYTES)
        {
            self.end_block()?;
        }
        self.block.push(record);
        let mut entries = record.entries();
        while let Ok(Some(entry)) = entries.read() {
            self.block_messages += usize::from(matches!(entry, Entry::Message(_)));
        }
        if self.block.len() >= BLOCK_BYTES || self.block_messages >= BLOCK_MESSAGES {
            self.end_block()?;
        }
        Ok(())
    }

    /// Adds a block that is already compressed as `stored`. A small one is gathered with others.
    pub fn add_block(&mut self, block: &RecordBlock, stored: Record<&[u8]>) -> Result<()> {
        if block.len() < BLOCK_BYTES / 4 {
            return block.records().try_for_each(|it| self.add_to_block(it));
        }
        self.end_block()?;
        let framed = (self.key).frame(stored, 0, self.temp_file.size(), &mut self.unwritten);
        self.index(Footprint::block(framed.len, block.len()), block.records())
    }

    /// Adds zeros where there were damaged bytes, so that a replay still finds the hole.
    pub fn add_hole(&mut self) -> Result<()> {
        self.end_block()?;
        self.unwritten.extend([0; FRAME_HEADER_LEN]);
        let start = self.contents.summary.len;
        (self.contents).add_damage(&(start..start + FRAME_HEADER_LEN as u64));
        Ok(())
    }

    fn end_block(&mut self) -> Result<()> {
        if self.block.len() == 0 {
            return Ok(());
        }
        let mut block = std::mem::take(&mut self.block);
        if let Some(stored) = self.compressor.compress(&block) {
            let framed = (self.key).frame(stored, 0, self.temp_file.size(), &mut self.unwritten);
            self.index(Footprint::block(framed.len, block.len()), block.records())?;
        } else {
            block.records().try_for_each(|it| self.add(it, false))?;
        }
        block.clear();
        (self.block, self.block_messages) = (block, 0);
        Ok(())
    }

    /// Takes note of the records in the frame that was just made.
    fn index<'a>(
        &mut self,
        mut footprint: Footprint,
        records: impl IntoIterator<Item = Record<&'a [u8]>>,
    ) -> Result<()> {
        for record in records {
            let added = self.contents.add(record, footprint);
            added.map_err(|_| self.temp_file.file().unreadable())?;
            footprint.is_shared = true;
        }
        if self.unwritten.len() >= WRITE_BYTES {
            self.temp_file.append(&self.unwritten)?;
            self.unwritten.clear();
        }
        Ok(())
    }

    /// The file's length with all that has been added.
    pub fn finish_len(&mut self) -> Result<u64> {
        self.end_block()?;
        Ok(self.contents.summary.len)
    }

    /// Completes the file and syncs it, as the replacement of these neighbours.
    pub fn seal(&mut self, shared: &SharedLog, old: &[Summary]) -> Result<()> {
        let (first, last) = (old[0], old[old.len() - 1]);
        // The length is what tells a start that the checkpoint describes the old file.
        if self.finish_len()? == first.len {
            let Summary { end, time, .. } = self.contents.summary;
            let (first, body) = (end, &[][..]);
            self.add(Record { first, time, body }, false)?;
        }
        // The last checkpoint may still name the segments that an earlier rewrite took in.
        let header = SegmentHeader::read(&shared.files.open(FileName::Segment(last.number))?)?;
        let last = match header.map(|header| header.origin) {
            Some(SegmentOrigin::Rewritten { last, .. }) => last,
            _ => last.number,
        };
        let len = self.contents.summary.len;
        let header = SegmentHeader {
            number: first.number,
            first: first.first,
            origin: SegmentOrigin::Rewritten { len, last },
        };
        self.temp_file
            .append(&std::mem::take(&mut self.unwritten))?;
        self.temp_file
            .file()
            .write(0, &header.encode(shared.salt))?;
        // Publishing syncs too, but readers should not wait for that.
        self.temp_file.file().sync()
    }

    /// Puts the sealed file in place of the neighbours, and removes theirs.
    pub fn publish(self, shared: &SharedLog, old: &[Summary], is_compressed: bool) -> Result<()> {
        let (files, first, last) = (&shared.files, old[0], old[old.len() - 1]);
        let naming = shared.naming.lock();
        files.remove(&FileName::Index(first.number))?;
        self.temp_file.publish()?;
        let index_len = self.contents.store_index(files);
        let new = Summary {
            end: last.end,
            time: last.time,
            index_len: *index_len.as_ref().unwrap_or(&0),
            is_compressed,
            ..self.contents.summary
        };
        let mut catalog = shared.catalog.lock();
        let mut closed = vec![catalog.replace(first.number, Some(new))];
        catalog.set_shares(first.number, self.contents.shares(&new));
        closed.extend(old[1..].iter().map(|it| catalog.replace(it.number, None)));
        drop((catalog, naming));
        // Neither the removals nor the next checkpoint's record of the length may outlive the new file.
        files.sync()?;
        (old[1..].iter()).try_for_each(|it| remove_files(files, it.number))?;
        index_len.map(drop)
    }
}

pub fn remove_files(files: &Files, segment: u64) -> Result<()> {
    files.remove(&FileName::Index(segment))?;
    files.remove(&FileName::Segment(segment))
}
