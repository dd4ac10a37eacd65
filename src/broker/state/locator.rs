//! Turning a position into an offset with the disk's help, a bounded turn at a time.

use super::history_view::{HistoryView, Start};
use crate::auth::Rights;
use crate::log::{self, BackwardVisitor, Effort, Offset, Reader, Visited};

/// A position that only the disk can turn into an offset.
#[derive(Clone, Copy)]
pub enum Lookup {
    /// The first message that shows this Unix time or a later one.
    Wall(u64),
    /// The first message from this time of the log on.
    Since(u64),
    Last {
        count: u64,
        below: Offset,
    },
}

/// A look-up that is under way.
pub struct Locator {
    /// For `Lookup::Last`, this is what remains to be found.
    lookup: Lookup,
    /// The log can be read from this offset on.
    bound: Offset,
    /// Whether the position ends a range. After the wall clock has stepped back, a time ends one at
    /// a later offset than that at which it starts one.
    is_end: bool,
    /// How many periods between steps of the wall clock have been searched.
    periods_passed: usize,
    /// The oldest message that a count has passed so far.
    oldest_counted: Option<Offset>,
}

/// The messages that a count is of: those that match `filter` and that one of `readers` may have.
#[derive(Clone, Copy)]
pub struct Audience<'a> {
    pub history: &'a HistoryView,
    pub filter: &'a str,
    pub readers: &'a [Rights],
}

impl Locator {
    /// Looks for the offset below which no message is at or after the position.
    pub fn start(lookup: Lookup, bound: Offset) -> Self {
        Self {
            lookup,
            bound,
            is_end: false,
            periods_passed: 0,
            oldest_counted: None,
        }
    }

    /// Looks for the offset from which on no message is before the position.
    pub fn end(lookup: Lookup, bound: Offset) -> Self {
        Self {
            is_end: true,
            ..Self::start(lookup, bound)
        }
    }

    /// It blocks on the disk, and returns `None` if it needs another turn.
    pub fn advance(
        &mut self,
        reader: &Reader,
        audience: Audience<'_>,
        effort: &mut Effort,
    ) -> Result<Option<Start>, log::Error> {
        let Audience {
            history, filter, ..
        } = audience;
        let offset = match self.lookup {
            Lookup::Wall(unix_ms) => self.find_time(reader, history, unix_ms, effort)?,
            Lookup::Since(time) => Some(reader.offset_at(time, 1)?),
            Lookup::Last { count, below } => {
                let mut counter = Countdown {
                    audience,
                    count,
                    in_block: Vec::new(),
                    found: None,
                    oldest: &mut self.oldest_counted,
                };
                let mut unseen = self.bound..below;
                reader.visit_back(filter, &mut unseen, effort, &mut counter)?;
                self.lookup = Lookup::Last {
                    count: counter.count,
                    below: unseen.end,
                };
                counter.found.or(unseen.is_empty().then_some(1))
            }
        };
        Ok(offset.map(|offset| Start {
            offset: offset.min(history.head),
            after_gap: history.is_trimmed_at(filter, self.lookup, offset),
        }))
    }

    /// The oldest message that a count has taken in. If there were too few, the position lies before it.
    pub fn oldest_counted(&self) -> Option<Offset> {
        self.oldest_counted
    }

    /// Times grow with offsets only within a period, so the periods are searched one by one.
    fn find_time(
        &mut self,
        reader: &Reader,
        history: &HistoryView,
        unix_ms: u64,
        effort: &mut Effort,
    ) -> Result<Option<Offset>, log::Error> {
        let timeline = &history.timeline;
        while !effort.is_spent() {
            let is_last = self.periods_passed + 1 == timeline.periods();
            let (offsets, lead) = timeline.period(match self.is_end {
                true => timeline.periods() - 1 - self.periods_passed,
                false => self.periods_passed,
            });
            effort.spend(Effort::LOOKUP);
            let time = unix_ms.saturating_add_signed(lead.saturating_neg());
            let offset = reader.offset_at(time, 1)?.clamp(offsets.start, offsets.end);
            if is_last
                || offset
                    != if self.is_end {
                        offsets.start
                    } else {
                        offsets.end
                    }
            {
                return Ok(Some(offset));
            }
            self.periods_passed += 1;
        }
        Ok(None)
    }
}

/// Counts messages back from the newest.
struct Countdown<'a> {
    audience: Audience<'a>,
    count: u64,
    /// The offsets that count in the block being shown.
    in_block: Vec<Offset>,
    found: Option<Offset>,
    oldest: &'a mut Option<Offset>,
}

impl BackwardVisitor for Countdown<'_> {
    /// A hole is reported by the read that crosses it later.
    fn visit(&mut self, visited: Visited<'_>) {
        if let Visited::Message(message) = visited
            && self.audience.history.shows(message, self.audience.readers)
        {
            self.in_block.push(message.offset);
        }
    }

    fn go_on_below(&mut self, reached: Offset) -> Offset {
        let seen = self.in_block.len() as u64;
        if let Some(older) = seen.checked_sub(self.count) {
            self.found = self.in_block.get(older as usize).copied();
            *self.oldest = self.found.or(*self.oldest);
            return 0;
        }
        self.count -= seen;
        *self.oldest = self.in_block.first().copied().or(*self.oldest);
        self.in_block.clear();
        reached
    }
}
