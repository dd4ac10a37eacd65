//! How the log's time relates to the wall clock, and to the time that has really passed.
//!
//! The log's time follows the broker's own clock, so it never steps. What a message shows is that
//! time plus the *lead* that the wall clock had when it was published. A downtime that is too long
//! to be believed at once is not added to the clock. It is a *doubt* until the wall clock has held,
//! and then makes all that came before it older.

use std::ops::Range;

use super::rows::{decode_ranges, decode_signed, put_ranges, put_signed};
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::log::{Message, Offset};

/// Past this many steps or downtimes, the oldest two become one.
const MAX_ENTRIES: usize = 1024;

#[derive(Clone, Default)]
pub struct Timeline {
    /// Each step of the wall clock, oldest first. Before the first, the lead is 0.
    steps: Vec<Step>,
    /// The downtimes that were counted after a doubt, oldest first.
    downtimes: Vec<Downtime>,
    /// The offsets that restores jumped over, which the original may have used.
    forgotten: Vec<Range<Offset>>,
    pub doubt: Option<Doubt>,
    /// The lead when the wall clock was last set and believed.
    pub anchor: i64,
    /// In a cluster, the id of the node whose wall clock is followed.
    pub timekeeper: u64,
}

#[derive(Clone, Copy)]
struct Step {
    from: Offset,
    lead: i64,
}

#[derive(Clone, Copy)]
pub struct Downtime {
    pub ms: u64,
    /// All that came before it is below this time of the log, and below this offset.
    pub time: u64,
    pub offset: Offset,
}

#[derive(Clone, Copy)]
pub struct Doubt {
    /// How long the downtime was if the wall clock is right.
    pub downtime: Downtime,
    /// The serial of the last retained message before it.
    pub serial: u64,
    /// The log's time since which the wall clock has held.
    pub held_since: u64,
}

impl Timeline {
    #[inline]
    pub fn lead(&self) -> i64 {
        self.steps.last().map_or(0, |step| step.lead)
    }

    /// Gives messages from this offset on another lead.
    pub fn step(&mut self, from: Offset, lead: i64) {
        self.steps.pop_if(|last| last.from >= from);
        if lead != self.lead() {
            self.steps.push(Step { from, lead });
        }
        if self.steps.len() > MAX_ENTRIES {
            self.steps.remove(1);
        }
    }

    pub fn add_downtime(&mut self, downtime: Downtime) {
        self.downtimes.push(downtime);
        if self.downtimes.len() > MAX_ENTRIES {
            // Only what is older than both then counts the second, so nothing goes early.
            self.downtimes[0].ms += self.downtimes.remove(1).ms;
        }
    }

    pub fn forget(&mut self, offsets: Range<Offset>) {
        self.forgotten.push(offsets);
        self.forgotten
            .drain(..self.forgotten.len().saturating_sub(MAX_ENTRIES));
    }

    pub fn is_forgotten(&self, offset: Offset) -> bool {
        self.forgotten.iter().any(|it| it.contains(&offset))
    }

    /// The Unix time at which the message at `offset` was published, given the log's time of it.
    #[inline]
    pub fn wall(&self, offset: Offset, time: u64) -> u64 {
        let later = self.steps.partition_point(|step| step.from <= offset);
        time.saturating_add_signed(self.steps[..later].last().map_or(0, |step| step.lead))
    }

    #[inline]
    pub fn wall_of(&self, message: &Message<'_>) -> u64 {
        self.wall(message.offset, message.time)
    }

    fn doubted(&self) -> Option<&Downtime> {
        self.doubt.as_ref().map(|doubt| &doubt.downtime)
    }

    /// The clock that a message's expiry is to be compared with. Offset 0 is outside the log.
    #[inline]
    pub fn clock_for(&self, offset: Offset, clock: u64) -> u64 {
        let latest_first = self.downtimes.iter().chain(self.doubted()).rev();
        let since = latest_first.take_while(|downtime| (1..downtime.offset).contains(&offset));
        since.fold(clock, |clock, downtime| clock.saturating_add(downtime.ms))
    }

    #[inline]
    pub fn has_expired(&self, message: &Message<'_>, clock: u64) -> bool {
        message.expires_at.is_some() && message.has_expired(self.clock_for(message.offset, clock))
    }

    /// How many milliseconds before `now` the log had this time.
    pub fn age(&self, now: u64, time: u64) -> u64 {
        let since = self
            .downtimes
            .iter()
            .chain(self.doubted())
            .filter(|it| it.time > time);
        since.fold(now.saturating_sub(time), |age, it| {
            age.saturating_add(it.ms)
        })
    }

    /// The log's time `ms` before `now`.
    pub fn ago(&self, now: u64, ms: u64) -> u64 {
        self.ago_as_of(now, ms, u64::MAX)
    }

    /// How many downtimes there have been, with one that is in doubt.
    pub fn count_downtimes(&self) -> u64 {
        self.downtimes.len() as u64 + u64::from(self.doubt.is_some())
    }

    /// As [`Self::ago`], at a moment when there had been only `count` downtimes.
    pub fn ago_as_of(&self, now: u64, ms: u64, count: u64) -> u64 {
        let later = self.count_downtimes().saturating_sub(count) as usize;
        let all = self.downtimes.iter().chain(self.doubted());
        go_back(now, ms, all.rev().skip(later))
    }

    /// As [`Self::ago`], but without a downtime that is in doubt.
    pub fn certainly_ago(&self, now: u64, ms: u64) -> u64 {
        go_back(now, ms, self.downtimes.iter().rev())
    }

    /// How many periods the steps of the wall clock divide the log into.
    pub fn periods(&self) -> usize {
        self.steps.len() + 1
    }

    /// The offsets of a period, and the lead that its messages have.
    pub fn period(&self, index: usize) -> (Range<Offset>, i64) {
        let step = self.steps[..index]
            .last()
            .unwrap_or(&Step { from: 0, lead: 0 });
        let end = self.steps.get(index).map_or(Offset::MAX, |next| next.from);
        (step.from..end, step.lead)
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        put_signed(&mut out, self.anchor);
        out.put_varint(self.timekeeper);
        put_ranges(&mut out, &self.forgotten);
        out.put_varint(self.steps.len() as u64);
        for step in &self.steps {
            out.put_varint(step.from);
            put_signed(&mut out, step.lead);
        }
        out.put_varint(self.downtimes.len() as u64);
        for it in self.downtimes.iter().chain(self.doubted()) {
            for number in [it.ms, it.time, it.offset] {
                out.put_varint(number);
            }
        }
        if let Some(doubt) = &self.doubt {
            out.put_varint(doubt.serial);
            out.put_varint(doubt.held_since);
        }
        out
    }

    pub fn decode(row: &[u8]) -> Result<Self, Malformed> {
        let input = &mut Decoder::new(row);
        let downtime = |input: &mut Decoder<'_>| {
            Ok(Downtime {
                ms: input.varint()?,
                time: input.varint()?,
                offset: input.varint()?,
            })
        };
        Ok(Self {
            anchor: decode_signed(input)?,
            timekeeper: input.varint()?,
            forgotten: decode_ranges(input)?,
            steps: (0..input.varint()?)
                .map(|_| {
                    Ok(Step {
                        from: input.varint()?,
                        lead: decode_signed(input)?,
                    })
                })
                .collect::<Result<_, _>>()?,
            downtimes: (0..input.varint()?)
                .map(|_| downtime(input))
                .collect::<Result<_, _>>()?,
            doubt: match input.is_empty() {
                true => None,
                false => Some(Doubt {
                    downtime: downtime(input)?,
                    serial: input.varint()?,
                    held_since: input.varint()?,
                }),
            },
        })
    }
}

fn go_back<'a>(
    mut time: u64,
    mut ms: u64,
    latest_first: impl Iterator<Item = &'a Downtime>,
) -> u64 {
    for downtime in latest_first {
        let Some(rest) = ms.checked_sub(time.saturating_sub(downtime.time)) else {
            break;
        };
        (time, ms) = (downtime.time, rest.saturating_sub(downtime.ms));
    }
    time.saturating_sub(ms)
}
