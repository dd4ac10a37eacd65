//! The catalog of segments, which the writer, the readers and the compactor share.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::{Mutex, RwLock};

use super::budget::{Budgets, ShareCounter, Shares, Trimmed};
use super::damage::Reporter;
use super::erasure::SharedErasures;
use super::error::Result;
use super::files::{Files, Handle};
use super::format::FileName;
use super::index::{Candidates, Index, Loaded};
use super::segment::{ScanItem, SegmentContents, Summary};
use super::space::DiskSpace;
use super::{Offset, Options};

/// How many finished segments stay open, each with two files and up to 128 KiB of its index.
const OPEN_SEGMENTS: usize = 48;

/// What the data folder takes on disk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DiskUsage {
    /// The bytes that count towards the budgets of history.
    pub history_bytes: u64,
    /// The bytes that count towards `storage.max_size`.
    pub total_bytes: u64,
}

/// What has been trimmed, as the journal last set it.
pub(super) type SharedTrimmed = Arc<Mutex<Arc<Trimmed>>>;

/// An open segment. It stays readable after it is removed or rewritten.
pub(super) struct Segment {
    pub file: Handle,
    pub contents: RwLock<SegmentContents>,
}

impl Segment {
    pub fn new(file: Handle, contents: SegmentContents) -> Arc<Self> {
        let contents = RwLock::new(contents);
        Arc::new(Self { file, contents })
    }

    pub fn summary(&self) -> Summary {
        self.contents.read().summary
    }

    /// Has a new active segment count its shares. Nothing that is written to it has been trimmed.
    fn count_shares(&self, budgets: &Arc<Budgets>) {
        self.contents.write().counter = Some(ShareCounter::new(budgets.clone(), Arc::default()));
    }
}

pub(super) struct Catalog {
    /// The finished segments, oldest first.
    finished: Vec<Summary>,
    finished_bytes: u64,
    active: Arc<Segment>,
    /// The open segments, with the most recently used first.
    open: VecDeque<(u64, Arc<Segment>)>,
    pub state_bytes: u64,
    budgets: Arc<Budgets>,
    /// The shares of the finished segments that have been counted, by number.
    shares: HashMap<u64, Arc<Shares>>,
    /// The segment that was last given to be compressed, and the flag that cancels that.
    compressing: Option<(u64, Arc<AtomicBool>)>,
}

impl Catalog {
    pub fn new(
        finished: Vec<Summary>,
        active: Arc<Segment>,
        state_bytes: u64,
        budgets: Budgets,
    ) -> Self {
        let budgets = Arc::new(budgets);
        active.count_shares(&budgets);
        Self {
            finished_bytes: finished.iter().map(Summary::disk_bytes).sum(),
            finished,
            active,
            open: VecDeque::new(),
            state_bytes,
            budgets,
            shares: HashMap::new(),
            compressing: None,
        }
    }

    pub fn finished(&self) -> &[Summary] {
        &self.finished
    }

    pub fn active(&self) -> Summary {
        self.active.summary()
    }

    pub fn summary(&self, number: u64) -> Option<Summary> {
        self.place(number).map(|at| self.finished[at])
    }

    pub fn budgets(&self) -> &Arc<Budgets> {
        &self.budgets
    }

    pub fn set_budgets(&mut self, budgets: &Arc<Budgets>) {
        if !Arc::ptr_eq(&self.budgets, budgets) {
            self.budgets = budgets.clone();
            if let Some(counter) = &mut self.active.contents.write().counter {
                counter.set_budgets(budgets.clone());
            }
        }
    }

    /// A finished segment's shares, unless its file has yet to be counted.
    pub fn shares(&self, segment: &Summary) -> Option<Arc<Shares>> {
        let shares = self.shares.get(&segment.number);
        shares.filter(|it| it.describe(segment)).cloned()
    }

    pub fn set_shares(&mut self, number: u64, shares: Option<Arc<Shares>>) {
        match shares {
            Some(shares) => self.shares.insert(number, shares),
            None => self.shares.remove(&number),
        };
    }

    pub fn active_shares(&self) -> (Summary, Option<Arc<Shares>>) {
        let contents = self.active.contents.read();
        (contents.summary, contents.shares(&contents.summary))
    }

    pub fn compressing(&self) -> Option<u64> {
        self.compressing.as_ref().map(|it| it.0)
    }

    pub fn total_bytes(&self) -> u64 {
        self.finished_bytes + self.active().len + self.state_bytes
    }

    pub fn roll(&mut self, finished: Summary, active: Arc<Segment>) {
        self.finished.push(finished);
        self.finished_bytes += finished.disk_bytes();
        let shares = self.active.contents.read().shares(&finished);
        self.set_shares(finished.number, shares);
        active.count_shares(&self.budgets);
        self.active = active;
    }

    /// Changes or removes a finished segment. Returns it if it was open, since closing a file
    /// whose name is gone is slow, and better done without the lock.
    pub fn replace(&mut self, number: u64, summary: Option<Summary>) -> Option<Arc<Segment>> {
        let at = self.place(number)?;
        self.finished_bytes += summary.map_or(0, |summary| summary.disk_bytes());
        self.finished_bytes -= self.finished[at].disk_bytes();
        self.finished.splice(at..=at, summary);
        if summary.is_none() {
            self.shares.remove(&number);
        }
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

    /// The segment at an index if it is open, or else its summary. The active one comes last.
    fn get(&mut self, at: usize) -> Result<Arc<Segment>, Summary> {
        let Some(&summary) = self.finished.get(at) else {
            return Ok(self.active.clone());
        };
        let segment = self.close(summary.number).ok_or(summary)?;
        self.open.push_front((summary.number, segment.clone()));
        Ok(segment)
    }
}

pub(super) struct SharedLog {
    pub files: Files,
    pub options: Options,
    pub salt: u64,
    pub damage: Reporter,
    pub disk_space: DiskSpace,
    pub trimmed: SharedTrimmed,
    pub erasures: Arc<SharedErasures>,
    /// [`Trimmed::yielded`] at the last checkpoint. The space below it has been reclaimed.
    pub reclaimed_until: AtomicU64,
    /// The latest time that the log has been given.
    pub now: AtomicU64,
    /// Bytes of commands in the log since the checkpoint that this run started from.
    pub written: AtomicU64,
    pub catalog: Mutex<Catalog>,
    /// This is held to open, replace or drop a segment, so that a file and its summary agree.
    pub naming: Mutex<()>,
}

impl SharedLog {
    pub fn yielded(&self) -> Offset {
        self.trimmed.lock().yielded()
    }

    pub fn trimmed(&self) -> Arc<Trimmed> {
        self.trimmed.lock().clone()
    }

    /// How much more may be written before all writes are refused.
    pub fn headroom(&self) -> u64 {
        let left = |max_size: u64| max_size.saturating_sub(self.catalog.lock().total_bytes());
        (self.disk_space.headroom()).min(self.options.max_size.map_or(u64::MAX, left))
    }

    /// Whether space is so short that whatever can be freed should be freed at once.
    pub fn is_tight(&self) -> bool {
        self.headroom() < self.disk_space.tight()
    }

    /// The size of the history from `start_offset` on.
    pub fn history_size(&self, start_offset: Offset) -> u64 {
        let catalog = self.catalog.lock();
        let segments = catalog.finished.iter().copied().chain([catalog.active()]);
        segments.map(|it| it.history_size(start_offset)).sum()
    }

    pub fn usage(&self) -> DiskUsage {
        let (trimmed, catalog) = (self.trimmed(), self.catalog.lock());
        let size_of = |segment: &Summary| {
            let size = segment.history_size(trimmed.start());
            (catalog.shares(segment)).map_or(size, |it| it.kept_part(size, &trimmed))
        };
        DiskUsage {
            history_bytes: catalog
                .finished
                .iter()
                .chain([&catalog.active()])
                .map(size_of)
                .sum(),
            total_bytes: catalog.total_bytes(),
        }
    }

    /// Returns the flag that says when the segment has been rewritten or removed meanwhile.
    pub fn begin_compression(&self, number: u64) -> Arc<AtomicBool> {
        let is_cancelled = Arc::new(AtomicBool::new(false));
        self.catalog.lock().compressing = Some((number, is_cancelled.clone()));
        is_cancelled
    }

    /// Gives up any compression of this segment, and removes what that has written.
    pub fn cancel_compression(&self, number: u64) -> Result<()> {
        let compressing = self.catalog.lock().compressing.take_if(|it| it.0 == number);
        compressing.map_or(Ok(()), |(_, is_cancelled)| {
            is_cancelled.store(true, Ordering::Relaxed);
            (self.files).remove(&FileName::Draft(Box::new(FileName::Segment(number))))
        })
    }

    /// Notes that compressing a segment does not pay, so that it is not tried again.
    pub fn leave_uncompressed(&self, number: u64) {
        let _naming = self.naming.lock();
        let mut catalog = self.catalog.lock();
        if let Some(at) = catalog.place(number) {
            catalog.finished[at].is_compressed = true;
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
        let file = self.files.open(FileName::Segment(number))?;
        let load = || {
            Index::load(
                self.files.open(FileName::Index(number))?,
                self.salt,
                number,
                len,
            )
        };
        let index = match load()? {
            Loaded::Sound(index) => index,
            Loaded::Absent | Loaded::Damaged => {
                tracing::info!("rebuilding {}", FileName::Index(number));
                let rebuilt = SegmentContents::scan(&file, self.salt, summary, |seen| {
                    if let ScanItem::Damage(damage) = seen {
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
        let segment = Segment::new(
            file,
            SegmentContents {
                summary,
                index,
                counter: None,
            },
        );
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
        let index = FileName::Index(segment.summary().number);
        tracing::warn!("{index} is damaged, and will be rebuilt");
        self.discard_index(segment)?;
        Ok(Candidates::all())
    }

    /// Has a finished segment's index built again when the segment is next opened.
    pub fn discard_index(&self, segment: &Segment) -> Result<()> {
        let number = segment.summary().number;
        let _naming = self.naming.lock();
        self.files.remove(&FileName::Index(number))?;
        self.catalog.lock().close(number);
        Ok(())
    }
}
