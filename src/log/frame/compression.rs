//! The two compressed forms of a frame's body: one record in LZ4, or a block of records in zstd.
//!
//! Either is a tag that no entry has, the plain length as a varint, and the compressed bytes.

use std::cell::RefCell;
use std::ops::Range;

use zstd::zstd_safe::{CCtx, DCtx};

use crate::log::codec::{Decoder, Encode, Malformed};
use crate::log::entry::Record;

const LZ4_RECORD: u8 = 0x17;
const ZSTD_BLOCK: u8 = 0x1b;

/// No body decompresses to more than this. A larger record is stored as it is.
pub const MAX_PLAIN_LEN: usize = 4 * 1024 * 1024;

/// How hard zstd tries.
#[derive(Clone, Copy)]
pub enum Level {
    /// For a rewrite, which others wait for. It leaves about a tenth more of telemetry.
    Fast = 1,
    /// Higher levels gain little on telemetry, and take several times as long.
    Strong = 7,
}

thread_local! {
    /// Making a context costs more than decompressing a block.
    static ZSTD: RefCell<DCtx<'static>> = RefCell::new(DCtx::create());
}

/// Whether compression saves enough to be worth its cost to every reader.
pub fn pays(plain_len: u64, stored_len: u64) -> bool {
    stored_len <= plain_len - plain_len / 8
}

/// Appends a record's body in LZ4, if that pays. Returns whether it did.
pub fn put_lz4(body: &[u8], out: &mut Vec<u8>) -> bool {
    if body.len() > MAX_PLAIN_LEN {
        return false;
    }
    let start = out.len();
    out.put_u8(LZ4_RECORD);
    out.put_varint(body.len() as u64);
    let at = out.len();
    out.resize(at + lz4_flex::block::get_maximum_output_size(body.len()), 0);
    let end = lz4_flex::block::compress_into(body, &mut out[at..]).map(|len| at + len);
    let end = (end.ok()).filter(|end| pays(body.len() as u64, (end - start) as u64));
    out.truncate(end.unwrap_or(start));
    end.is_some()
}

/// Consecutive records that are gathered to be compressed together. Each is its first offset and its
/// time, both less those of the record before, and then its body as bytes.
#[derive(Default)]
pub struct RecordBlock {
    /// The first record's offset and time, and all the records.
    plain: Record<Vec<u8>>,
    last: Record<()>,
}

impl RecordBlock {
    pub fn len(&self) -> usize {
        self.plain.body.len()
    }

    pub fn push(&mut self, record: Record<&[u8]>) {
        let Record { first, time, body } = record;
        if self.plain.body.is_empty() {
            (self.plain.first, self.plain.time) = (first, time);
            (self.last.first, self.last.time) = (first, time);
        }
        let out = &mut self.plain.body;
        out.put_varint(first.wrapping_sub(std::mem::replace(&mut self.last.first, first)));
        out.put_varint(time.wrapping_sub(std::mem::replace(&mut self.last.time, time)));
        out.put_bytes(body);
    }

    pub fn records(&self) -> impl Iterator<Item = Record<&[u8]>> {
        let mut cursor = BlockCursor::new(self.plain.first, self.plain.time);
        std::iter::from_fn(move || {
            let body = cursor.advance(&self.plain.body).ok()?;
            Some(cursor.record(&self.plain.body[body]))
        })
    }

    pub fn clear(&mut self) {
        self.plain.body.clear();
    }
}

/// A place among the records of a block.
#[derive(Clone, Copy, Default)]
struct BlockCursor {
    last: Record<()>,
    position: usize,
}

impl BlockCursor {
    fn new(first: u64, time: u64) -> Self {
        let (body, position) = ((), 0);
        let last = Record { first, time, body };
        Self { last, position }
    }

    /// Moves past the next record, and returns where its body is.
    fn advance(&mut self, plain: &[u8]) -> Result<Range<usize>, Malformed> {
        let mut input = Decoder::new(&plain[self.position..]);
        self.last.first = self.last.first.wrapping_add(input.varint()?);
        self.last.time = self.last.time.wrapping_add(input.varint()?);
        let len = input.bytes()?.len();
        self.position = plain.len() - input.rest().len();
        Ok(self.position - len..self.position)
    }

    fn record<'a>(&self, body: &'a [u8]) -> Record<&'a [u8]> {
        let Record { first, time, .. } = self.last;
        Record { first, time, body }
    }
}

/// Compresses blocks, with buffers that it keeps from one to the next.
pub struct BlockCompressor {
    context: CCtx<'static>,
    level: Level,
    compressed: Vec<u8>,
    body: Vec<u8>,
    check: Decompressor,
}

impl BlockCompressor {
    pub fn new(level: Level) -> Self {
        Self {
            context: CCtx::create(),
            level,
            compressed: Vec::new(),
            body: Vec::new(),
            check: Decompressor::default(),
        }
    }

    /// What to frame in place of the block's records, if that pays.
    pub fn compress(&mut self, block: &RecordBlock) -> Option<Record<&[u8]>> {
        let Record { first, time, body } = block.plain.borrowed();
        if body.len() > MAX_PLAIN_LEN {
            return None;
        }
        self.compressed.clear();
        (self.compressed).reserve(zstd::zstd_safe::compress_bound(body.len()));
        let compressed = (self.context).compress(&mut self.compressed, body, self.level as i32);
        compressed.ok()?;
        self.body.clear();
        self.body.put_u8(ZSTD_BLOCK);
        self.body.put_varint(body.len() as u64);
        self.body.extend_from_slice(&self.compressed);
        let stored = Record {
            first,
            time,
            body: &self.body[..],
        };
        // The original is about to be deleted, and reading back costs little beside compressing.
        let reads_back =
            |check: &mut Decompressor| check.load(stored).is_ok() && check.plain == body;
        let is_good = pays(body.len() as u64, stored.body.len() as u64);
        (is_good && reads_back(&mut self.check)).then_some(stored)
    }
}

/// Holds one compressed body in its plain form, and hands out its records.
#[derive(Default)]
pub struct Decompressor {
    plain: Vec<u8>,
    is_block: bool,
    cursor: BlockCursor,
}

impl Decompressor {
    /// Whether the body of a segment's frame is compressed.
    #[inline]
    pub fn takes(body: &[u8]) -> bool {
        matches!(body.first(), Some(&(LZ4_RECORD | ZSTD_BLOCK)))
    }

    pub fn load(&mut self, stored: Record<&[u8]>) -> Result<(), Malformed> {
        let loaded = self.decompress(stored.body);
        self.cursor = BlockCursor::new(stored.first, stored.time);
        loaded.inspect_err(|_| self.skip_rest())
    }

    fn decompress(&mut self, body: &[u8]) -> Result<(), Malformed> {
        let mut input = Decoder::new(body);
        let (tag, len) = (input.u8()?, input.varint()?);
        if !(1..=MAX_PLAIN_LEN as u64).contains(&len) {
            return Err(Malformed);
        }
        self.plain.resize(len as usize, 0);
        self.is_block = tag == ZSTD_BLOCK;
        let (compressed, plain) = (input.rest(), &mut self.plain[..]);
        let written = match tag {
            LZ4_RECORD => lz4_flex::block::decompress_into(compressed, plain).ok(),
            ZSTD_BLOCK => ZSTD.with_borrow_mut(|zstd| zstd.decompress(plain, compressed).ok()),
            _ => None,
        };
        (written == Some(plain.len()))
            .then_some(())
            .ok_or(Malformed)
    }

    pub fn plain_len(&self) -> usize {
        self.plain.len()
    }

    pub fn is_block(&self) -> bool {
        self.is_block
    }

    #[inline]
    pub fn has_next(&self) -> bool {
        self.cursor.position < self.plain.len()
    }

    pub fn next(&mut self) -> Result<Record<&[u8]>, Malformed> {
        let body = if self.is_block {
            let body = self.cursor.advance(&self.plain);
            body.inspect_err(|_| self.skip_rest())?
        } else {
            self.skip_rest();
            0..self.plain.len()
        };
        Ok(self.cursor.record(&self.plain[body]))
    }

    pub fn skip_rest(&mut self) {
        self.cursor.position = self.plain.len();
    }
}

/// Reads any bytes as a compressed body, and then checks that they survive both forms.
#[cfg(any(test, fuzzing))]
pub fn fuzz_compression(body: &[u8]) {
    let (first, time, mut decompressor) = (1, 0, Decompressor::default());
    let record = Record { first, time, body };
    let _ = decompressor.load(record);
    assert!(decompressor.plain_len() <= MAX_PLAIN_LEN);
    while decompressor.has_next() {
        if let Ok(record) = decompressor.next() {
            crate::log::sound_entries(record.body).for_each(drop);
        }
    }

    let mut lz4 = Vec::new();
    if put_lz4(body, &mut lz4) {
        let stored = Record {
            body: &lz4[..],
            ..record
        };
        assert_eq!(decompressor.load(stored), Ok(()));
        assert_eq!(decompressor.next().map(|it| it.body), Ok(body));
    }
    let mut block = RecordBlock::default();
    for (piece, number) in body.chunks(40).zip(0..) {
        let (first, time, body) = (number * 3, piece[0].into(), piece);
        block.push(Record { first, time, body });
    }
    if let Some(stored) = BlockCompressor::new(Level::Strong).compress(&block) {
        assert_eq!(decompressor.load(stored), Ok(()));
        for (piece, number) in body.chunks(40).zip(0..) {
            let found = decompressor.next().map(|it| (it.first, it.time, it.body));
            assert_eq!(found, Ok((number * 3, piece[0].into(), piece)));
        }
        assert!(!decompressor.has_next());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(body: &[u8]) -> Result<(), Malformed> {
        let (first, time) = (1, 0);
        Decompressor::default().load(Record { first, time, body })
    }

    #[test]
    fn a_body_decompresses_to_its_stated_length_and_never_past_the_bound() {
        for (plain_len, stated, is_sound) in [
            (MAX_PLAIN_LEN, MAX_PLAIN_LEN, true),
            (MAX_PLAIN_LEN + 1, MAX_PLAIN_LEN + 1, false),
            (MAX_PLAIN_LEN, 100, false),
            (100, 101, false),
            (100, usize::MAX, false),
            (0, 0, false),
        ] {
            let plain = vec![0; plain_len];
            let zstd = zstd::bulk::compress(&plain, 1).unwrap();
            for (tag, bytes) in [
                (LZ4_RECORD, lz4_flex::block::compress(&plain)),
                (ZSTD_BLOCK, zstd),
            ] {
                let mut body = vec![tag];
                body.put_varint(stated as u64);
                body.extend(bytes);
                assert_eq!(load(&body).is_ok(), is_sound, "{tag} {plain_len} {stated}");
            }
        }
    }

    #[test]
    fn what_would_not_shrink_or_could_not_be_read_back_is_left_plain() {
        let mut noise = vec![0; 4096];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        for body in [&[][..], &noise, &vec![0; MAX_PLAIN_LEN + 1]] {
            let (mut out, mut block) = (vec![7], RecordBlock::default());
            assert!(!put_lz4(body, &mut out) && out == [7]);
            let (first, time) = (1, 0);
            block.push(Record { first, time, body });
            assert!(
                BlockCompressor::new(Level::Strong)
                    .compress(&block)
                    .is_none()
            );
        }
    }

    #[test]
    fn both_forms_give_back_what_they_were_given() {
        fuzz_compression(&br#"{"temperature":21.5,"state":"ON"}"#.repeat(50));
    }
}
