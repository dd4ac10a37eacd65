//! Finding out, outside the lock, what the next step of an erasure is.

use std::ops::{ControlFlow, Range};

use crate::auth::Rights;
use crate::broker::state::{
    Audience, Edge, ErasureJob, ErasureStep, HistoryView, Locator, Lookup, View,
};
use crate::log::{self, Effort, Erasure, Offset, Reader};
use crate::mqtt::topic::DEAD_LETTERS;

/// About this many of keys' messages, or bytes of them, are compared with the store under the lock
/// at a time.
const CANDIDATES: usize = 512;
const CANDIDATE_BYTES: usize = 256 << 10;
/// A step ends once it spares this many messages, which keeps it a small command.
const MAX_SPARED: usize = 512;

pub struct Survey {
    /// It is a copy, which a dry run moves on by itself.
    pub job: ErasureJob,
    step: ErasureStep,
    history: HistoryView,
    /// The look-up of `from` or `to`, while one of them is still a count.
    locator: Option<Locator>,
    /// What is to be erased, and the offsets that have yet to be searched for it.
    search: Option<(Erasure, Range<Offset>)>,
    /// Keys' messages, each with its topic and payload. Only the store can say which of them stay.
    candidates: Vec<(Offset, String, Vec<u8>)>,
}

impl Survey {
    pub fn new(view: &View<'_>, number: u64, job: ErasureJob) -> Box<Self> {
        Box::new(Self {
            step: ErasureStep {
                job: number,
                steps: job.steps,
                ..ErasureStep::default()
            },
            job,
            history: view.history(),
            locator: None,
            search: None,
            candidates: Vec::new(),
        })
    }

    /// It blocks on the disk. Returns true if it needs the state before it can go on.
    pub fn take_turn(&mut self, reader: &Reader) -> Result<bool, log::Error> {
        let effort = &mut reader.turn();
        if !self.job.has_messages_left() {
            return Ok(true);
        } else if !self.place_edges(reader, effort)? {
            return Ok(false);
        }
        let (erasure, unseen) = match &mut self.search {
            Some(search) => search,
            None => {
                let erasure = (self.job).erasure(&self.history.timeline, Offset::MAX, &[]);
                let earliest = erasure.times.iter().map(|(_, times)| times.start).min();
                let offsets = self.job.offsets();
                let start = reader.offset_at(earliest.unwrap_or(0), offsets.start)?;
                self.search.insert((erasure, start..offsets.end))
            }
        };
        // The index knows only what is in history.
        let hints = Some([&*self.job.filter, DEAD_LETTERS])
            .filter(|all| all.iter().all(|it| self.history.keeps_all_of(it)));
        let (is_for_store, mut bytes) = (self.job.is_for_store(), 0);
        reader.visit_stored(hints, unseen, effort, |message| {
            match erasure.covers(message) {
                true if is_for_store => {
                    bytes += message.size();
                    let (topic, payload) = (message.topic.into(), message.payload.into());
                    self.candidates.push((message.offset, topic, payload));
                }
                is_covered => self.step.messages += u64::from(is_covered),
            }
            match self.candidates.len() < CANDIDATES && bytes < CANDIDATE_BYTES {
                true => ControlFlow::Continue(()),
                false => ControlFlow::Break(()),
            }
        })?;
        Ok(unseen.is_empty() || !self.candidates.is_empty())
    }

    /// Turns `last-N` into offsets. Returns false if that needs another turn.
    fn place_edges(&mut self, reader: &Reader, effort: &mut Effort) -> Result<bool, log::Error> {
        let audience = Audience {
            history: &self.history,
            filter: &self.job.filter,
            readers: &[Rights::unrestricted()],
        };
        // A count is only of what history shows. If that falls short, the range takes in nothing older.
        let edges = [(&mut self.job.from, true), (&mut self.job.to, false)];
        for ((edge, is_from), found) in edges.into_iter().zip(&mut self.step.edges) {
            let Edge::Last(count) = *edge else { continue };
            let lookup = Lookup::Last {
                count,
                below: self.job.head.min(self.job.counted_below),
            };
            let locator =
                (self.locator).get_or_insert_with(|| Locator::start(lookup, self.history.start));
            let Some(start) = locator.advance(reader, audience, effort)? else {
                return Ok(false);
            };
            *found = match is_from {
                true => locator.oldest_counted().unwrap_or(Offset::MAX),
                false if start.offset <= 1 => 0,
                false => start.offset,
            };
            (*edge, self.locator) = (Edge::Offset(*found), None);
        }
        Ok(true)
    }

    /// Spares the messages that carry present values. Returns the step, unless the disk has more for it.
    pub fn conclude(&mut self, view: &View<'_>) -> Option<ErasureStep> {
        let store = view.store();
        for (offset, topic, payload) in self.candidates.drain(..) {
            match store.entries_under(&topic, None).next() {
                Some(it) if it.topic == topic && it.payload() == payload => {
                    self.step.spared.push(offset)
                }
                _ => self.step.messages += 1,
            }
        }
        self.step.next = match &self.search {
            Some((_, unseen)) if !unseen.is_empty() => {
                Some(unseen.start).filter(|_| self.step.spared.len() >= MAX_SPARED)?
            }
            _ => self.job.head,
        };
        Some(std::mem::take(&mut self.step))
    }
}
