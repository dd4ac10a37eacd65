//! What the files are called, and the header that each starts with.

use std::fmt;

use super::error::Result;
use super::files::Handle;

pub const VERSION: u32 = 2;

const MAGIC: &[u8; 8] = b"caddis\0\x1a";
/// The magic, the version and their checksum: the same in every format, so that a newer one is
/// never taken for damage.
const PREAMBLE_LEN: usize = 16;
pub const HEADER_LEN: u64 = 64;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum FileName {
    /// A file with only a header, under a name that no format will change.
    Format,
    /// A state file, with the rows that changed from the first of these checkpoints to the last.
    State(u64, u64),
    Segment(u64),
    Index(u64),
    /// A file that holds space in reserve, to be freed when the disk is full.
    Reserve,
    /// A file whose header says when this copy was made. The first start removes it.
    Backup,
    UnfinishedBackup,
    Draft(Box<FileName>),
    /// Bytes set aside from this position of a file.
    Damaged(Box<FileName>, u64),
}

impl FileName {
    /// Returns `None` for files that the log never reads or removes: foreign or damaged ones.
    pub fn parse(text: &str) -> Option<Self> {
        let name = match text.rsplit_once('.') {
            None if text == "format" => Self::Format,
            None if text == "reserve" => Self::Reserve,
            None if text == "backup" => Self::Backup,
            None if text == "unfinished-backup" => Self::UnfinishedBackup,
            Some((number, "log")) => Self::Segment(number.parse().ok()?),
            Some((number, "index")) => Self::Index(number.parse().ok()?),
            Some((numbers, "state")) => {
                let (first, last) = numbers.split_once('-')?;
                Self::State(first.parse().ok()?, last.parse().ok()?)
            }
            Some((name, "tmp")) => Self::Draft(Box::new(Self::parse(name)?)),
            _ => return None,
        };
        (name.to_string() == text).then_some(name)
    }

    /// Whether the name is that of a [`Self::Damaged`], or of its draft.
    pub fn is_set_aside(text: &str) -> bool {
        let name = text.strip_suffix(".tmp").unwrap_or(text);
        let parts = (name.strip_suffix(".damaged")).and_then(|it| it.rsplit_once('.'));
        parts.is_some_and(|(file, at)| Self::parse(file).is_some() && at.parse::<u64>().is_ok())
    }

    /// Whether the file holds data, as opposed to something that can be made again.
    pub fn is_essential(&self) -> bool {
        matches!(self, Self::Format | Self::State(..) | Self::Segment(_))
    }
}

impl fmt::Display for FileName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Format => f.write_str("format"),
            Self::State(first, last) => write!(f, "{first:010}-{last:010}.state"),
            Self::Segment(number) => write!(f, "{number:010}.log"),
            Self::Index(number) => write!(f, "{number:010}.index"),
            Self::Reserve => f.write_str("reserve"),
            Self::Backup => f.write_str("backup"),
            Self::UnfinishedBackup => f.write_str("unfinished-backup"),
            Self::Draft(name) => write!(f, "{name}.tmp"),
            Self::Damaged(name, position) => write!(f, "{name}.{position}.damaged"),
        }
    }
}

/// The start of every file. What `fields` mean depends on its kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileHeader {
    /// The folder's secret, which keeps a payload from passing for a record.
    pub salt: u64,
    pub fields: [u64; 4],
}

/// What was found where a header should be.
#[derive(Clone, Copy, Debug)]
pub enum FileStart {
    Header(FileHeader),
    Newer(u32),
    Damaged,
}

impl FileHeader {
    /// The header of the format file.
    pub fn bare(salt: u64) -> Self {
        let fields = [0; 4];
        Self { salt, fields }
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = preamble(VERSION);
        let words = [self.salt].into_iter().chain(self.fields);
        out.extend(words.flat_map(u64::to_le_bytes));
        out.extend([0; 4]);
        append_checksum(&mut out, 0, 0);
        out
    }
}

impl FileStart {
    pub fn read(file: &Handle) -> Result<Self> {
        let mut bytes = Vec::new();
        file.read(0, HEADER_LEN as usize, &mut bytes)?;
        let version = match bytes.get(..PREAMBLE_LEN) {
            Some(start) if start == preamble(u32_at(start, 8)) => u32_at(start, 8),
            _ => return Ok(Self::Damaged),
        };
        Ok(if version > VERSION {
            Self::Newer(version)
        } else if bytes.len() as u64 == HEADER_LEN && checked(&bytes, 0).is_some() {
            Self::Header(FileHeader {
                salt: u64_at(&bytes, PREAMBLE_LEN),
                fields: std::array::from_fn(|i| u64_at(&bytes, PREAMBLE_LEN + 8 + 8 * i)),
            })
        } else {
            Self::Damaged
        })
    }

    /// Whether the file starts with a sound header of this very format.
    pub fn is_current(file: &Handle) -> Result<bool> {
        let mut bytes = Vec::new();
        file.read(0, PREAMBLE_LEN, &mut bytes)?;
        Ok(bytes == preamble(VERSION))
    }

    pub fn header(self) -> Option<FileHeader> {
        match self {
            Self::Header(header) => Some(header),
            Self::Newer(_) | Self::Damaged => None,
        }
    }
}

pub fn preamble(version: u32) -> Vec<u8> {
    let mut out = MAGIC.to_vec();
    out.extend(version.to_le_bytes());
    append_checksum(&mut out, 0, 0);
    out
}

pub fn checksum(seed: u32, bytes: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(seed);
    hasher.update(bytes);
    hasher.finalize()
}

/// Appends the checksum of `out[start..]`.
pub fn append_checksum(out: &mut Vec<u8>, start: usize, seed: u32) {
    out.extend(checksum(seed, &out[start..]).to_le_bytes());
}

/// The bytes before a final checksum, if it is right.
pub fn checked(bytes: &[u8], seed: u32) -> Option<&[u8]> {
    let (contents, sum) = bytes.split_last_chunk()?;
    (checksum(seed, contents).to_le_bytes() == *sum).then_some(contents)
}

pub fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(std::array::from_fn(|i| bytes[at + i]))
}

pub fn u64_at(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(std::array::from_fn(|i| bytes[at + i]))
}

/// Scrambles two numbers into one. Stored files depend on it, so it can never change.
#[inline]
pub fn mix(a: u64, b: u64) -> u64 {
    let product = u128::from(a ^ b) * 0x9e37_79b9_7f4a_7c15;
    (product >> 64) as u64 ^ product as u64
}
