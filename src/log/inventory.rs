//! Works out, without changing anything, which files make up the log and how long each should be.
//! Recovery and verification both start here, so they judge alike.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::damage::{Damage, Loss};
use super::error::{Error, Result};
use super::files::Files;
use super::format::{FileName, FileStart, HEADER_LEN};
use super::frame::SegmentEnd;
use super::segment::{SegmentHeader, SegmentOrigin, Summary};
use super::state::{Manifest, StateFile};

pub struct Inventory {
    pub salt: u64,
    pub has_format_file: bool,
    pub manifest: Manifest,
    /// The state files, oldest first.
    pub state: Vec<StateFile>,
    /// The segments in order, including the missing ones.
    pub segments: Vec<ExpectedSegment>,
    /// Where the last segment ends, if its header is sound.
    pub tail: Option<SegmentEnd>,
    /// The files that an interrupted step left behind.
    pub leftovers: Vec<FileName>,
    /// The damage that shows without reading any records.
    pub damage: Vec<Damage>,
}

pub struct ExpectedSegment {
    /// The summary. Past the checkpoint, only the number, first offset and length are known.
    pub summary: Summary,
    /// Whether the summary can be taken as it is.
    pub is_as_recorded: bool,
    /// How many segments from this one on are missing or have no sound header.
    pub headers_lost: u64,
}

impl Inventory {
    pub fn take(files: &Files) -> Result<Self> {
        let names = files.list()?;
        let mut first_sound: Option<(&FileName, u64)> = None;
        let mut damage = Vec::new();
        for name in names.iter().filter(|name| name.is_essential()) {
            let file = files.open(name.clone())?;
            match FileStart::read(&file)? {
                FileStart::Header(header) => {
                    let (first, salt) = *first_sound.get_or_insert((name, header.salt));
                    if salt != header.salt {
                        return Err(Error::Mixed(files.path(first), files.path(name)));
                    }
                }
                FileStart::Newer(found) => {
                    let path = files.path(name);
                    return Err(Error::NewerFormat { path, found });
                }
                FileStart::Damaged => damage.push(Damage::new(&file, 0..HEADER_LEN, Loss::Header)),
            }
        }
        if names.contains(&FileName::UnfinishedBackup) {
            return Err(Error::UnfinishedBackup(files.folder()));
        }
        let mut inventory = Self {
            has_format_file: matches!(first_sound, Some((FileName::Format, _))),
            salt: first_sound.map_or_else(|| files.random(), |(_, salt)| salt),
            manifest: Manifest::initial(),
            state: Vec::new(),
            segments: Vec::new(),
            tail: None,
            leftovers: Vec::new(),
            damage,
        };
        inventory.choose_state(files, &names)?;
        inventory.list_checkpointed(files)?;
        inventory.list_later(files, &names)?;
        for ExpectedSegment { summary, .. } in &mut inventory.segments {
            summary.index_len = files.open(FileName::Index(summary.number))?.size()?;
        }
        let is_needed = |number| {
            let place = (inventory.segments).binary_search_by_key(number, |it| it.summary.number);
            place.is_ok()
        };
        let leftovers = names.iter().filter(|name| match name {
            FileName::Segment(number) | FileName::Index(number) => !is_needed(number),
            other => matches!(other, FileName::Draft(_) | FileName::Reserve),
        });
        let leftovers: Vec<_> = leftovers.cloned().collect();
        inventory.leftovers.extend(leftovers);
        Ok(inventory)
    }

    /// Takes the newest usable checkpoint, and the files before it that it did not merge.
    fn choose_state(&mut self, files: &Files, names: &[FileName]) -> Result<()> {
        let mut ranges: Vec<_> = (names.iter())
            .filter_map(|name| match *name {
                FileName::State(first, last) => Some((first, last)),
                _ => None,
            })
            .collect();
        ranges.sort_by_key(|&(first, last)| (Reverse(last), first));
        let mut uncovered = None;
        for (first, last) in ranges {
            let file = files.open(FileName::State(first, last))?;
            if uncovered.is_some_and(|uncovered| last > uncovered) {
                self.leftovers.push(file.name().clone());
                continue;
            }
            let len = file.size()?;
            self.expect_state(last + 1, uncovered);
            let Some(manifest) = Manifest::read(&file, self.salt)? else {
                self.damage.retain(|damage| damage.file != *file.name());
                let whole = 0..len.max(HEADER_LEN);
                self.damage
                    .push(Damage::new(&file, whole, Loss::Checkpoint));
                uncovered = uncovered.map(|_| first.saturating_sub(1));
                continue;
            };
            let segment = manifest.position.segment;
            if uncovered.is_none() {
                self.manifest = manifest;
            }
            uncovered = Some(first.saturating_sub(1));
            let (rows, deletions) = (0, 0);
            self.state.push(StateFile {
                first,
                last,
                segment,
                len,
                rows,
                deletions,
            });
        }
        self.expect_state(1, uncovered);
        self.state.reverse();
        Ok(())
    }

    fn expect_state(&mut self, first: u64, last: Option<u64>) {
        if let Some(last) = last.filter(|&last| last >= first) {
            self.damage.push(Damage {
                file: FileName::State(first, last),
                bytes: 0..0,
                loss: Loss::Checkpoint,
            });
        }
    }

    fn list_checkpointed(&mut self, files: &Files) -> Result<()> {
        let mut recorded = self.manifest.segments.iter().copied().peekable();
        while let Some(mut summary) = recorded.next() {
            let file = files.open(FileName::Segment(summary.number))?;
            let origin = SegmentHeader::read(&file)?.map(|header| header.origin);
            let mut is_as_recorded = origin.is_some() && file.size()? == summary.len;
            if let Some(SegmentOrigin::Rewritten { len, last }) = origin {
                summary.len = len;
                while let Some(joined) = recorded.next_if(|it| it.number <= last) {
                    (summary.end, summary.time) = (joined.end, joined.time);
                    is_as_recorded = false;
                }
            }
            self.segments.push(ExpectedSegment {
                summary,
                is_as_recorded,
                headers_lost: 0,
            });
        }
        Ok(())
    }

    /// Lists the segments from the checkpoint's on, whose numbers should have no gaps.
    fn list_later(&mut self, files: &Files, names: &[FileName]) -> Result<()> {
        let start = self.manifest.position;
        let (mut headers, mut rewritten_until) = (BTreeMap::new(), 0);
        // An index shows that its segment once existed.
        let numbers = names.iter().filter_map(|name| match *name {
            FileName::Segment(number) | FileName::Index(number) => Some(number),
            _ => None,
        });
        for number in numbers.collect::<BTreeSet<_>>() {
            if number >= start.segment.max(rewritten_until + 1) {
                let file = files.open(FileName::Segment(number))?;
                let header = SegmentHeader::read(&file)?;
                if let Some(SegmentOrigin::Rewritten { last, .. }) = header.map(|it| it.origin) {
                    rewritten_until = last;
                }
                headers.insert(number, header);
            }
        }
        if !headers.is_empty() || !self.state.is_empty() {
            // One entry stands for each run of missing segments.
            let numbers = headers.keys().rev().skip(1).map(|number| number + 1);
            for number in numbers.chain([start.segment]).collect::<Vec<_>>() {
                headers.entry(number).or_insert(None);
            }
        }
        // Only a checkpoint past a segment lets it be rewritten, and takes over its rows.
        if rewritten_until > 0 && !self.damage.iter().any(|it| it.loss == Loss::Checkpoint) {
            let next = self.state.last().map_or(1, |file| file.last + 1);
            self.expect_state(next, Some(next));
        }
        for (&number, header) in &headers {
            let file = files.open(FileName::Segment(number))?;
            let next = headers.range(number + 1..).next();
            let next_header = next.and_then(|(_, header)| *header);
            let synced = if number == start.segment {
                start.byte
            } else {
                HEADER_LEN
            };
            let next_making =
                (next_header.filter(|next| next.number == number + 1)).map(|next| next.origin);
            let len = match (header.map(|header| header.origin), next_making) {
                (Some(SegmentOrigin::Rewritten { len, .. }), _) => len,
                (_, Some(SegmentOrigin::Appended { previous_len })) => previous_len,
                (Some(_), _) if next.is_none() => {
                    let tail = SegmentEnd::find(&file, self.salt, HEADER_LEN, synced)?;
                    self.tail.insert(tail).end
                }
                (Some(_), _) => file.size()?.max(synced),
                (None, _) => file.size()?.max(synced).max(HEADER_LEN + 1),
            };
            let first = header.map_or(0, |header| header.first);
            let run = next.map_or(1, |(next, _)| next - number);
            self.segments.push(ExpectedSegment {
                summary: Summary {
                    len,
                    ..Summary::empty(number, first, 0)
                },
                is_as_recorded: false,
                headers_lost: if header.is_some() { 0 } else { run },
            });
        }
        Ok(())
    }
}
