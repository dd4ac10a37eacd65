//! Works out, without changing anything, which files make up the log and how long each should be.
//! Recovery and verification both start here, so they judge alike.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::damage::{Damage, Loss};
use super::error::{Error, Result};
use super::files::Files;
use super::format::{HEADER_LEN, Name, Start};
use super::frame::Tail;
use super::segment::{Making, SegmentHeader, Summary};
use super::state::{Manifest, StateFile};

pub struct Survey {
    pub salt: u64,
    pub has_format_file: bool,
    pub manifest: Manifest,
    /// Oldest first.
    pub state: Vec<StateFile>,
    /// In order, the missing ones included.
    pub segments: Vec<Expected>,
    /// Of the last segment, if its header is sound.
    pub tail: Option<Tail>,
    /// What an interrupted step left behind.
    pub leftovers: Vec<Name>,
    /// What is plain without reading any records.
    pub damage: Vec<Damage>,
}

pub struct Expected {
    /// Past the checkpoint, only its number, first offset and length are known.
    pub summary: Summary,
    /// Whether the summary can be taken as it is.
    pub is_as_recorded: bool,
    /// How many segments from this one on are missing or have no sound header.
    pub headers_lost: u64,
}

impl Survey {
    pub fn take(files: &Files) -> Result<Self> {
        let names = files.list()?;
        let mut first_sound: Option<(&Name, u64)> = None;
        let mut damage = Vec::new();
        for name in names.iter().filter(|name| name.is_essential()) {
            let file = files.open(name.clone())?;
            match Start::read(&file)? {
                Start::Header(header) => {
                    let (first, salt) = *first_sound.get_or_insert((name, header.salt));
                    if salt != header.salt {
                        return Err(Error::Mixed(files.path(first), files.path(name)));
                    }
                }
                Start::Newer(found) => {
                    let path = files.path(name);
                    return Err(Error::NewerFormat { path, found });
                }
                Start::Damaged => damage.push(Damage::new(&file, 0..HEADER_LEN, Loss::Header)),
            }
        }
        if names.contains(&Name::UnfinishedBackup) {
            return Err(Error::UnfinishedBackup(files.folder()));
        }
        let mut survey = Self {
            has_format_file: matches!(first_sound, Some((Name::Format, _))),
            salt: first_sound.map_or_else(|| files.random(), |(_, salt)| salt),
            manifest: Manifest::initial(),
            state: Vec::new(),
            segments: Vec::new(),
            tail: None,
            leftovers: Vec::new(),
            damage,
        };
        survey.choose_state(files, &names)?;
        survey.list_checkpointed(files)?;
        survey.list_later(files, &names)?;
        for Expected { summary, .. } in &mut survey.segments {
            summary.index_len = files.open(Name::Index(summary.number))?.size()?;
        }
        let is_needed = |number| {
            let place = (survey.segments).binary_search_by_key(number, |it| it.summary.number);
            place.is_ok()
        };
        let leftovers = names.iter().filter(|name| match name {
            Name::Segment(number) | Name::Index(number) => !is_needed(number),
            other => matches!(other, Name::Draft(_) | Name::Reserve),
        });
        let leftovers: Vec<_> = leftovers.cloned().collect();
        survey.leftovers.extend(leftovers);
        Ok(survey)
    }

    /// Takes the newest usable checkpoint, and the files before it that it did not merge.
    fn choose_state(&mut self, files: &Files, names: &[Name]) -> Result<()> {
        let mut ranges: Vec<_> = (names.iter())
            .filter_map(|name| match *name {
                Name::State(first, last) => Some((first, last)),
                _ => None,
            })
            .collect();
        ranges.sort_by_key(|&(first, last)| (Reverse(last), first));
        let mut uncovered = None;
        for (first, last) in ranges {
            let file = files.open(Name::State(first, last))?;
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
            if uncovered.is_none() {
                self.manifest = manifest;
            }
            uncovered = Some(first.saturating_sub(1));
            let (rows, deletions) = (0, 0);
            self.state.push(StateFile {
                first,
                last,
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
                file: Name::State(first, last),
                bytes: 0..0,
                loss: Loss::Checkpoint,
            });
        }
    }

    fn list_checkpointed(&mut self, files: &Files) -> Result<()> {
        let mut recorded = self.manifest.segments.iter().copied().peekable();
        while let Some(mut summary) = recorded.next() {
            let file = files.open(Name::Segment(summary.number))?;
            let making = SegmentHeader::read(&file)?.map(|header| header.making);
            let mut is_as_recorded = making.is_some() && file.size()? == summary.len;
            if let Some(Making::Rewritten { len, last }) = making {
                summary.len = len;
                while let Some(joined) = recorded.next_if(|it| it.number <= last) {
                    (summary.end, summary.time) = (joined.end, joined.time);
                    is_as_recorded = false;
                }
            }
            self.segments.push(Expected {
                summary,
                is_as_recorded,
                headers_lost: 0,
            });
        }
        Ok(())
    }

    /// Lists the segments from the checkpoint's on, whose numbers should have no gaps.
    fn list_later(&mut self, files: &Files, names: &[Name]) -> Result<()> {
        let start = self.manifest.position;
        let (mut headers, mut rewritten_until) = (BTreeMap::new(), 0);
        // An index shows that its segment once existed.
        let numbers = names.iter().filter_map(|name| match *name {
            Name::Segment(number) | Name::Index(number) => Some(number),
            _ => None,
        });
        for number in numbers.collect::<BTreeSet<_>>() {
            if number >= start.segment.max(rewritten_until + 1) {
                let file = files.open(Name::Segment(number))?;
                let header = SegmentHeader::read(&file)?;
                if let Some(Making::Rewritten { last, .. }) = header.map(|it| it.making) {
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
            let file = files.open(Name::Segment(number))?;
            let next = headers.range(number + 1..).next();
            let next_header = next.and_then(|(_, header)| *header);
            let synced = if number == start.segment {
                start.byte
            } else {
                HEADER_LEN
            };
            let next_making =
                (next_header.filter(|next| next.number == number + 1)).map(|next| next.making);
            let len = match (header.map(|header| header.making), next_making) {
                (Some(Making::Rewritten { len, .. }), _) => len,
                (_, Some(Making::Appended { previous_len })) => previous_len,
                (Some(_), _) if next.is_none() => {
                    let tail = Tail::find(&file, self.salt, HEADER_LEN, synced)?;
                    self.tail.insert(tail).end
                }
                (Some(_), _) => file.size()?.max(synced),
                (None, _) => file.size()?.max(synced).max(HEADER_LEN + 1),
            };
            let first = header.map_or(0, |header| header.first);
            let run = next.map_or(1, |(next, _)| next - number);
            self.segments.push(Expected {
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
