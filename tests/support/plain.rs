//! Searching a file's bytes for secrets, inside the log's compressed frames too.
//!
//! It goes by `docs/maintainers/format.md` alone and checks no checksum, so it also reads what is
//! damaged, set aside, or wrapped in a snapshot.

use std::collections::BTreeSet;

/// A secret is this many hexadecimal digits.
pub const SECRET_LEN: usize = 24;

const FRAME_HEADER_LEN: usize = 32;
const LZ4_RECORD: u8 = 0x17;
const ZSTD_BLOCK: u8 = 0x1b;

/// Those of `secrets` that the bytes hold.
pub fn secrets_in<'a>(bytes: &[u8], secrets: &'a BTreeSet<String>) -> BTreeSet<&'a str> {
    let frames = (FRAME_HEADER_LEN..bytes.len())
        .filter(|&at| matches!(bytes[at], LZ4_RECORD | ZSTD_BLOCK))
        .filter_map(|at| decompress(bytes, at));
    let mut found = BTreeSet::new();
    let mut search = |plain: &[u8]| {
        let runs = plain.split(|byte| !byte.is_ascii_hexdigit());
        let candidates = runs.flat_map(|run| run.windows(SECRET_LEN));
        found.extend(candidates.filter_map(|it| secrets.get(str::from_utf8(it).ok()?)));
    };
    search(bytes);
    frames.for_each(|plain| search(&plain));
    found.into_iter().map(String::as_str).collect()
}

/// The plain form of a frame's body that starts here, if one does.
fn decompress(bytes: &[u8], at: usize) -> Option<Vec<u8>> {
    let header = &bytes[at - FRAME_HEADER_LEN..];
    let len = u32::from_le_bytes(*header[8..].first_chunk()?) as usize;
    let (&tag, body) = bytes.get(at..at + len)?.split_first()?;
    let digits = body.iter().take(4).position(|byte| byte & 0x80 == 0)? + 1;
    let (varint, compressed) = body.split_at(digits);
    let plain_len = (varint.iter().rev()).fold(0, |len, byte| len << 7 | usize::from(byte & 0x7f));
    match tag {
        _ if plain_len > 4 << 20 => None,
        LZ4_RECORD => lz4_flex::block::decompress(compressed, plain_len).ok(),
        _ => zstd::bulk::decompress(compressed, plain_len).ok(),
    }
}
