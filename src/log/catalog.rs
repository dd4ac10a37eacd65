//! What the writer, the readers and the keeper share: which segments there are.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::{Mutex, RwLock};

use super::damage::Reporter;
use super::error::Result;
use super::files::{Files, Handle};
use super::format::Name;
use super::index::{Candidates, Index, Loaded};
use super::segment::{Contents, Seen, Summary};
use super::space::Room;
use super::{Offset, Options};

/// How many finished segments stay open, each with two files and up to 128 KiB of its index.
const OPEN_SEGMENTS: usize = 48;

/// What the data folder takes on disk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// What counts towards `history.max_size`.
    pub history_bytes: u64,
    /// What counts towards `storage.max_size`.
    pub total_bytes: u64,
}

/// An open segment. It stays readable after it is removed or rewritten.
pub(super) struct Segment {
    pub file: Handle,
    pub contents: RwLock<Contents>,
}

impl Segment {
    pub fn new(file: Handle, contents: Contents) -> Arc<Self> {
        let contents = RwLock::new(contents);
        Arc::new(Self { file, contents })
    }

    pub fn summary(&self) -> Summary {
        self.contents.read().summary
    }
}

pub(super) struct Catalog {
    /// In order.
    finished: Vec<Summary>,
    finished_bytes: u64,
    active: Arc<Segment>,
    /// The most recently used first.
    open: VecDeque<(u64, Arc<Segment>)>,
    pub state_bytes: u64,
}

impl Catalog {
    pub fn new(finished: Vec<Summary>, active: Arc<Segment>, state_bytes: u64) -> Self {
        Self {
            finished_bytes: finished.iter().map(Summary::disk_bytes).sum(),
            finished,
            active,
            open: VecDeque::new(),
            state_bytes,
        }
    }

    pub fn finished(&self) -> &[Summary] {
        &self.finished
    }

    pub fn active(&self) -> Summary {
        self.active.summary()
    }

    pub fn total_bytes(&self) -> u64 {
        self.finished_bytes + self.active().len + self.state_bytes
    }

    pub fn roll(&mut self, finished: Summary, active: Arc<Segment>) {
        self.finished.push(finished);
        self.finished_bytes += finished.disk_bytes();
        self.active = active;
    }

    /// Changes or removes a finished segment. Returns it if it was open, since closing a file
    /// whose name is gone is slow, and better done without the lock.
    pub fn replace(&mut self, number: u64, summary: Option<Summary>) -> Option<Arc<Segment>> {
        let at = self.place(number)?;
        self.finished_bytes += summary.map_or(0, |summary| summary.disk_bytes());
        self.finished_bytes -= self.finished[at].disk_bytes();
        self.finished.splice(at..=at, summary);
        self.close(number)
    }

    fn close(&mut self, number: u64) -> Option<Arc<Segment>> {
        let at = self.open.iter().position(|(open, _)| *open == number)?;
        self.open.remove(at).map(|(_, segment)| segment)
    }

    fn place(&self, number: u64) -> Option<usize> {
        let place = self.finished.binary_search_by_key(&number, |it| it.number);
        place.ok()
    }

    /// A segment if it is open, or else its summary. Past the finished ones is the active one.
    fn get(&mut self, at: usize) -> Result<Arc<Segment>, Summary> {
        let Some(&summary) = self.finished.get(at) else {
            return Ok(self.active.clone());
        };
        let segment = self.close(summary.number).ok_or(summary)?;
        self.open.push_front((summary.number, segment.clone()));
        Ok(segment)
    }
}

pub(super) struct Shared {
    pub files: Files,
    pub options: Options,
    pub salt: u64,
    pub damage: Reporter,
    pub room: Room,
    pub floor: Arc<AtomicU64>,
    /// The floor of the last checkpoint, below which history has given back what it can.
    pub reclaimed_floor: AtomicU64,
    /// The log's time, as last told.
    pub now: AtomicU64,
    /// Bytes of commands in the log since the checkpoint that this run started from.
    pub written: AtomicU64,
    pub catalog: Mutex<Catalog>,
    /// Held while a segment is opened, replaced or dropped, so that a file and its summary agree.
    pub naming: Mutex<()>,
}

impl Shared {
    pub fn floor(&self) -> Offset {
        self.floor.load(Ordering::Relaxed)
    }

    /// How much more may be written before all writes are refused.
    pub fn headroom(&self) -> u64 {
        let left = |max_size: u64| max_size.saturating_sub(self.catalog.lock().total_bytes());
        (self.room.headroom()).min(self.options.max_size.map_or(u64::MAX, left))
    }

    /// Whether room is so short that whatever can be freed should be, at once.
    pub fn is_tight(&self) -> bool {
        self.headroom() < self.room.tight()
    }

    /// The size of the history from `floor` on.
    pub fn history_size(&self, floor: Offset) -> u64 {
        let catalog = self.catalog.lock();
        let segments = catalog.finished.iter().copied().chain([catalog.active()]);
        segments.map(|it| it.history_size(floor)).sum()
    }

    pub fn usage(&self) -> Usage {
        let history_bytes = self.history_size(self.floor());
        Usage {
            history_bytes,
            total_bytes: self.catalog.lock().total_bytes(),
        }
    }

    /// The first segment that `is_before` is false for, or else the active one.
    pub fn segment(&self, is_before: impl Fn(&Summary) -> bool) -> Result<Arc<Segment>> {
        self.choose(|catalog| catalog.finished.partition_point(&is_before))
    }

    /// The last segment that starts below an offset, or else the first.
    pub fn segment_below(&self, offset: Offset) -> Result<Arc<Segment>> {
        self.choose(|catalog| {
            let finished = catalog.finished.partition_point(|it| it.first < offset);
            (finished + usize::from(catalog.active().first < offset)).saturating_sub(1)
        })
    }

    fn choose(&self, choose: impl Fn(&Catalog) -> usize) -> Result<Arc<Segment>> {
        let find = || {
            let mut catalog = self.catalog.lock();
            let at = choose(&catalog);
            catalog.get(at)
        };
        find().or_else(|_| {
            let _naming = self.naming.lock();
            find().or_else(|summary| self.open(summary))
        })
    }

    fn open(&self, mut summary: Summary) -> Result<Arc<Segment>> {
        let Summary { number, len, .. } = summary;
        let file = self.files.open(Name::Segment(number))?;
        let load = || {
            Index::load(
                self.files.open(Name::Index(number))?,
                self.salt,
                number,
                len,
            )
        };
        let index = match load()? {
            Loaded::Sound(index) => index,
            Loaded::Absent | Loaded::Damaged => {
                tracing::info!("rebuilding {}", Name::Index(number));
                let rebuilt = Contents::scan(&file, self.salt, summary, |seen| {
                    if let Seen::Damage(damage) = seen {
                        self.damage.report(&file, &damage);
                    }
                    Ok(())
                })?;
                summary.index_len = rebuilt.store_index(&self.files)?;
                match load()? {
                    Loaded::Sound(stored) => stored,
                    Loaded::Absent | Loaded::Damaged => rebuilt.index,
                }
            }
        };
        let segment = Segment::new(file, Contents { summary, index });
        let mut catalog = self.catalog.lock();
        catalog.replace(number, Some(summary));
        catalog.open.truncate(OPEN_SEGMENTS - 1);
        catalog.open.push_front((number, segment.clone()));
        Ok(segment)
    }

    /// The blocks of a segment that may hold a topic matching the filter.
    pub fn candidates(&self, segment: &Segment, filter: &str) -> Result<Candidates> {
        let candidates = segment.contents.read().index.candidates(filter)?;
        if let Some(candidates) = candidates {
            return Ok(candidates);
        }
        let number = segment.summary().number;
        tracing::warn!("{} is damaged, and will be rebuilt", Name::Index(number));
        let _naming = self.naming.lock();
        self.files.remove(&Name::Index(number))?;
        self.catalog.lock().close(number);
        Ok(Candidates::all())
    }
}
