//! Which messages a request is about: its filter, its two positions and its caller's rights.

use std::ops::Range;
use std::slice;
use std::sync::Arc;

use crate::api::HistoryQuery;
use crate::auth::Rights;
use crate::broker::state::{Audience, HistoryView, Locator, Lookup, Start};
use crate::log::{self, Effort, Message, Offset, Reader, Trimmed};
use crate::mqtt::position::Position;

pub struct Selection {
    pub query: HistoryQuery,
    pub rights: Rights,
    pub history: HistoryView,
    /// The offsets that have yet to be gone through, once both positions are located.
    pub unseen: Range<Offset>,
    /// Whether messages that were asked for may have been removed.
    pub gap: bool,
    /// The two positions, until they are located.
    locating: Option<[Result<Start, Locator>; 2]>,
    /// Where `to` lies.
    end: Offset,
    /// The Unix times that messages must show. Offsets alone cannot say, if the wall clock stepped.
    times: Range<u64>,
    /// The lowest offset that was unseen when the last turn began.
    turn_start: Option<Offset>,
    /// Where `from` lies.
    begin: Offset,
    /// What had been trimmed when the last turn ended.
    trimmed: Arc<Trimmed>,
}

impl Selection {
    pub fn new(query: HistoryQuery, rights: Rights, history: HistoryView) -> Self {
        let start = history.start_of(&query.filter);
        let resolve = |position, locator: fn(Lookup, Offset) -> Locator| {
            (history.resolve(&query.filter, position)).map_err(|lookup| locator(lookup, start))
        };
        let time_or = |position, default| match position {
            Position::Time(unix_ms) => unix_ms,
            _ => default,
        };
        Self {
            unseen: 0..0,
            gap: false,
            locating: Some([
                resolve(query.from, Locator::start),
                resolve(query.to, Locator::end),
            ]),
            end: 0,
            times: time_or(query.from, 0)..time_or(query.to, u64::MAX),
            turn_start: None,
            begin: 0,
            trimmed: history.trimmed.clone(),
            query,
            rights,
            history,
        }
    }

    /// The same selection from its beginning, without what history has come to hide.
    pub fn renewed(&self, now: HistoryView) -> Self {
        Self::new(
            self.query.clone(),
            self.rights.clone(),
            now.at_time_of(&self.history),
        )
    }

    /// Begins a turn. Returns true once `unseen` is known.
    pub fn locate(&mut self, reader: &Reader, effort: &mut Effort) -> Result<bool, log::Error> {
        if let Some(positions) = &mut self.locating {
            let audience = Audience {
                history: &self.history,
                filter: &self.query.filter,
                readers: slice::from_ref(&self.rights),
            };
            for position in positions.iter_mut() {
                if let Err(locator) = position
                    && let Some(start) = locator.advance(reader, audience, effort)?
                {
                    *position = Ok(start);
                }
            }
            let [Ok(from), Ok(to)] = *positions else {
                return Ok(false);
            };
            self.end = to.offset.min(self.history.head);
            self.begin = from.offset.max(self.history.start_of(&self.query.filter));
            self.unseen = self.begin..self.end;
            self.gap = self.follows_gap(from) && !self.query.from.is_at_or_after(self.query.to);
            self.locating = None;
        }
        self.turn_start = Some(self.unseen.start);
        Ok(true)
    }

    fn follows_gap(&self, from: Start) -> bool {
        let HistoryView {
            trimmed, timeline, ..
        } = &self.history;
        match (self.query.from, self.query.known_trims) {
            (Position::Offset(offset), Some(known)) => {
                trimmed.overtakes(&self.query.filter, offset, known)
                    || timeline.is_forgotten(offset)
            }
            _ => from.after_gap,
        }
    }

    /// Where a filter spans budgets, one may start after the next page does. Whoever pages then needs
    /// the count of trims, to tell what is lost meanwhile from what was gone before.
    pub fn trims(&self) -> Option<u64> {
        let trimmed = &self.history.trimmed;
        (trimmed.overtakes(&self.query.filter, self.unseen.start, 0)).then(|| trimmed.count())
    }

    /// Whether a message that matches the filter, at an offset that was unseen, is selected.
    #[inline]
    pub fn shows(&self, message: &Message<'_>) -> bool {
        self.times.contains(&self.history.timeline.wall_of(message))
            && self.history.shows(message, slice::from_ref(&self.rights))
    }

    /// Sets `gap` if retention has reached what the last turn needed, and says whether it did.
    pub fn is_newly_overtaken(&mut self, now: &HistoryView) -> bool {
        let Some(needed) = self.turn_start else {
            return false;
        };
        let known = std::mem::replace(&mut self.trimmed, now.trimmed.clone()).count();
        let filter = &self.query.filter;
        let overtakes = |offset| now.trimmed.overtakes(filter, offset, known);
        // A position that was looked up after the trim lies past what that removed.
        let is_misplaced = || {
            let lookup = self.history.resolve(filter, self.query.from).err();
            overtakes(0) && lookup.is_some_and(|it| now.is_trimmed_at(filter, it, needed))
        };
        (overtakes(needed) || needed == self.begin && is_misplaced())
            && needed < self.end
            && !std::mem::replace(&mut self.gap, true)
    }

    /// Whether retention has removed anything that the filter could match.
    pub fn is_trimmed(&self) -> bool {
        self.trimmed.reach(&self.query.filter).start_offset > 1
    }

    /// An age or a count lies elsewhere at each request, so whoever pages needs its offset.
    pub fn moving_end(&self) -> Option<Offset> {
        matches!(self.query.to, Position::Ago(_) | Position::Last(_)).then_some(self.end)
    }
}
