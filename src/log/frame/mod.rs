//! Records on disk: framing them, and finding the sound ones again.
//!
//! A frame has one checksum. It holds one record, or in a compressed segment a block of them.

pub mod compression;

use std::ops::Range;

use self::compression::Decompressor;
use super::Offset;
use super::entry::Record;
use super::error::Result;
use super::files::Handle;
use super::format::{FileName, checksum, mix, u32_at, u64_at};

pub const FRAME_HEADER_LEN: usize = 32;
const READ_AHEAD: usize = 256 * 1024;

/// The frame that a record is stored in.
#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    /// The frame's length on disk, and what that would be without compression.
    pub len: u64,
    pub plain_len: u64,
    /// Whether the frame is a compressed block, and whether an earlier record shares it.
    pub is_block: bool,
    pub is_shared: bool,
}

impl Footprint {
    /// That of a record which is stored as it is.
    pub fn plain(body_len: usize) -> Self {
        let len = (FRAME_HEADER_LEN + body_len) as u64;
        Self {
            len,
            plain_len: len,
            ..Self::default()
        }
    }

    /// That of the first record of a compressed block.
    pub fn block(len: u64, block_len: usize) -> Self {
        Self {
            len,
            is_block: true,
            ..Self::plain(block_len)
        }
    }

    /// The part of the frame's length that is due to this many of its plain bytes.
    #[inline]
    pub fn share(&self, plain_bytes: u64) -> u64 {
        match self.len == self.plain_len {
            true => plain_bytes,
            false => (plain_bytes * self.len).div_ceil(self.plain_len),
        }
    }
}

/// Ties a record to one position of one file in one folder, so that neither stale bytes nor a
/// payload that imitates a record can pass for one.
#[derive(Clone, Copy, Debug)]
pub struct FrameKey(u64);

impl FrameKey {
    pub fn new(salt: u64, name: &FileName) -> Self {
        let name = name.to_string();
        Self(name.bytes().fold(salt, |key, byte| mix(key, byte.into())))
    }

    /// The bytes that start each record, which are never all zeros.
    fn marker(self) -> [u8; 4] {
        (self.0 as u32 | 1).to_le_bytes()
    }

    fn seed(self, position: u64) -> u32 {
        mix(self.0, position) as u32
    }

    /// Appends a record to `out`, which will be written at `out_position`. `synced` is how much of
    /// the file is known to be on disk.
    pub fn frame(
        self,
        record: Record<&[u8]>,
        synced: u64,
        out_position: u64,
        out: &mut Vec<u8>,
    ) -> Footprint {
        self.frame_with(record, synced, out_position, out, |body, out| {
            out.extend_from_slice(body)
        })
    }

    /// Does as [`FrameKey::frame`] does, but compresses a segment's record quickly where that pays.
    pub fn frame_lz4(
        self,
        record: Record<&[u8]>,
        synced: u64,
        out_position: u64,
        out: &mut Vec<u8>,
    ) -> Footprint {
        self.frame_with(record, synced, out_position, out, |body, out| {
            if !compression::put_lz4(body, out) {
                out.extend_from_slice(body);
            }
        })
    }

    fn frame_with(
        self,
        record: Record<&[u8]>,
        synced: u64,
        out_position: u64,
        out: &mut Vec<u8>,
        put_body: impl FnOnce(&[u8], &mut Vec<u8>),
    ) -> Footprint {
        let start = out.len();
        out.extend(self.marker());
        out.extend([0; 8]);
        out.extend(u32::try_from(synced).unwrap_or(u32::MAX).to_le_bytes());
        out.extend(record.first.to_le_bytes());
        out.extend(record.time.to_le_bytes());
        put_body(record.body, out);
        let frame = &mut out[start..];
        let len = u32::try_from(frame.len() - FRAME_HEADER_LEN).expect("a command is under 4 GiB");
        frame[8..12].copy_from_slice(&len.to_le_bytes());
        let sum = checksum(self.seed(out_position + start as u64), &frame[8..]);
        frame[4..8].copy_from_slice(&sum.to_le_bytes());
        Footprint {
            len: frame.len() as u64,
            ..Footprint::plain(record.body.len())
        }
    }
}

pub enum WalkStep<'a> {
    Record {
        record: Record<&'a [u8]>,
        /// Where its frame is.
        bytes: Range<u64>,
        footprint: Footprint,
        synced: u64,
    },
    /// Bytes that are missing or are no sound record.
    Damage {
        bytes: Range<u64>,
        /// Where the next sound record starts, if there is one.
        resumes_at: Option<Offset>,
    },
}

/// Reads a range of a file that should be all records.
pub struct Walk {
    file: Handle,
    key: FrameKey,
    unread: Range<u64>,
    window: Vec<u8>,
    window_start: u64,
    /// The last compressed frame, which ends where `unread` starts while it has records left.
    decompressor: Decompressor,
    footprint: Footprint,
    synced: u64,
}

impl Walk {
    pub fn new(file: &Handle, salt: u64, bytes: Range<u64>) -> Self {
        Self {
            key: FrameKey::new(salt, file.name()),
            file: file.clone(),
            unread: bytes,
            window: Vec::new(),
            window_start: 0,
            decompressor: Decompressor::default(),
            footprint: Footprint::default(),
            synced: 0,
        }
    }

    pub fn file(&self) -> &Handle {
        &self.file
    }

    /// Moves to another range of the same file.
    pub fn seek(&mut self, bytes: Range<u64>) {
        self.unread = bytes;
        self.decompressor.skip_rest();
    }

    pub fn step(&mut self) -> Result<Option<WalkStep<'_>>> {
        if self.decompressor.has_next() {
            self.footprint.is_shared = true;
            return self.next_decompressed();
        }
        let start = self.unread.start;
        if self.unread.is_empty() {
            return Ok(None);
        }
        let mut sound = self.sound_record_at(start)?;
        if sound.is_none() && self.file.distrust_cache()? {
            self.window.clear();
            sound = self.sound_record_at(start)?;
        }
        let Some(len) = sound else {
            let resumes_at = self.skip_damage()?;
            let bytes = start..self.unread.start;
            return Ok(Some(WalkStep::Damage { bytes, resumes_at }));
        };
        self.unread.start += len as u64;
        let at = (start - self.window_start) as usize;
        let frame = at..at + len;
        self.synced = u32_at(&self.window, at + 12).into();
        let is_segment = matches!(self.file.name(), FileName::Segment(_));
        if is_segment && Decompressor::takes(&self.window[at + FRAME_HEADER_LEN..frame.end]) {
            let loaded = self.decompressor.load(record_in(&self.window[frame]));
            loaded.map_err(|_| self.file.unreadable())?;
            self.footprint = Footprint {
                len: len as u64,
                is_block: self.decompressor.is_block(),
                ..Footprint::plain(self.decompressor.plain_len())
            };
            return self.next_decompressed();
        }
        Ok(Some(WalkStep::Record {
            record: record_in(&self.window[frame]),
            bytes: start..self.unread.start,
            footprint: Footprint::plain(len - FRAME_HEADER_LEN),
            synced: self.synced,
        }))
    }

    /// The compressed frame that the last step's record came from, if that was its last record.
    pub fn finished_frame(&self) -> Option<Record<&[u8]>> {
        let end = (self.unread.start - self.window_start) as usize;
        let frame = &self.window[end - self.footprint.len as usize..end];
        (!self.decompressor.has_next()).then(|| record_in(frame))
    }

    fn next_decompressed(&mut self) -> Result<Option<WalkStep<'_>>> {
        Ok(Some(WalkStep::Record {
            record: (self.decompressor.next()).map_err(|_| self.file.unreadable())?,
            bytes: self.unread.start - self.footprint.len..self.unread.start,
            footprint: self.footprint,
            synced: self.synced,
        }))
    }

    /// The length of the record at a position, if there is a sound one.
    fn sound_record_at(&mut self, position: u64) -> Result<Option<usize>> {
        let (key, disk_space) = (self.key, self.unread.end - position);
        let header = self.load(position, FRAME_HEADER_LEN)?;
        if header.len() < FRAME_HEADER_LEN || header[..4] != key.marker() {
            return Ok(None);
        }
        let len = FRAME_HEADER_LEN as u64 + u64::from(u32_at(header, 8));
        if len > disk_space {
            return Ok(None);
        }
        let frame = self.load(position, len as usize)?.get(..len as usize);
        let sound = frame.filter(|f| checksum(key.seed(position), &f[8..]) == u32_at(f, 4));
        Ok(sound.map(<[u8]>::len))
    }

    /// Moves to the next sound record and returns its first offset, or else to the end.
    fn skip_damage(&mut self) -> Result<Option<Offset>> {
        let marker = self.key.marker();
        let mut position = self.unread.start + 1;
        loop {
            let bytes = self.load(position, FRAME_HEADER_LEN)?;
            if bytes.len() < FRAME_HEADER_LEN {
                self.unread.start = self.unread.end;
                return Ok(None);
            }
            let Some(distance) = bytes.array_windows().position(|found| *found == marker) else {
                position += (bytes.len() - marker.len() + 1) as u64;
                continue;
            };
            position += distance as u64;
            if self.sound_record_at(position)?.is_some() {
                self.unread.start = position;
                return Ok(Some(u64_at(self.load(position, FRAME_HEADER_LEN)?, 16)));
            }
            position += 1;
        }
    }

    /// The bytes from a position on: at least `len` of them, unless the range or the file ends.
    fn load(&mut self, position: u64, len: usize) -> Result<&[u8]> {
        let window_end = self.window_start + self.window.len() as u64;
        let disk_space = usize::try_from(self.unread.end - position).unwrap_or(usize::MAX);
        if position < self.window_start || position + len as u64 > window_end {
            let len = len.max(READ_AHEAD).min(disk_space);
            self.file.read(position, len, &mut self.window)?;
            self.window_start = position;
        }
        let bytes = &self.window[(position - self.window_start) as usize..];
        Ok(&bytes[..bytes.len().min(disk_space)])
    }
}

fn record_in(frame: &[u8]) -> Record<&[u8]> {
    Record {
        first: u64_at(frame, 16),
        time: u64_at(frame, 24),
        body: &frame[FRAME_HEADER_LEN..],
    }
}

/// Where the segment that was being written really ends.
pub struct SegmentEnd {
    /// This many bytes are known to have been synced, so a fault within them is damage.
    pub synced: u64,
    /// The end of the sound records. An unfinished write or preallocated zeros may follow.
    pub end: u64,
}

impl SegmentEnd {
    /// Finds the end of a segment, of which `synced` bytes are already known to be synced.
    pub fn find(file: &Handle, salt: u64, start: u64, mut synced: u64) -> Result<Self> {
        let size = file.size()?;
        // A page that was cached during a direct write would make a synced commit look torn.
        file.uncache(0..size);
        let mut walk = Walk::new(file, salt, start..size);
        let mut faults = Vec::new();
        while let Some(step) = walk.step()? {
            match step {
                WalkStep::Record { synced: known, .. } => synced = synced.max(known),
                WalkStep::Damage { bytes, .. } => faults.push(bytes),
            }
        }
        let torn = faults.iter().find(|fault| fault.end > synced);
        let end = torn.map_or(size, |fault| fault.start).max(synced);
        Ok(Self { synced, end })
    }
}
