//! Erasures: which messages are hidden from every reader until `wipe` has taken them out of the files.
//!
//! An erasure is a row of the log's own table for as long as that takes, so a start resumes it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::Offset;
use super::codec::{Decoder, Encode, Malformed};
use super::entry::{Message, Recovered};
use crate::mqtt::properties::{DEAD_OFFSET, user_property};
use crate::mqtt::topic;

/// The log's own table. It has the last serial under the empty key, and each erasure under its serial.
pub(super) const TABLE: u8 = 0;

/// The messages that match a filter, and their dead letters, at some offsets and times.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Erasure {
    pub filter: Arc<str>,
    /// The ranges ascend, and do not overlap.
    pub offsets: Vec<Range<Offset>>,
    /// The offsets that were asked for. The ranges may go further, since a dead letter comes after its original.
    pub asked: Range<Offset>,
    /// Each range of times holds from its offset up to the next one's, since the wall clock steps.
    /// With none, any time matches.
    pub times: Vec<(Offset, Range<u64>)>,
    /// Whether messages with no payload stay.
    pub spares_empty: bool,
}

impl Erasure {
    fn end(&self) -> Offset {
        self.offsets.last().map_or(0, |range| range.end)
    }

    /// The levels that every topic which it matches starts with.
    fn prefix(&self) -> &str {
        let literal = topic::literal_prefix(&self.filter);
        literal.strip_suffix('/').unwrap_or(literal)
    }

    pub fn covers(&self, message: &Message<'_>) -> bool {
        let &Message { offset, time, .. } = message;
        let at = self.offsets.partition_point(|range| range.end <= offset);
        let is_asked = |(offset, time): (Offset, u64)| {
            let times = self.times[..self.times.partition_point(|it| it.0 <= offset)].last();
            self.asked.contains(&offset) && times.is_none_or(|(_, times)| times.contains(&time))
        };
        self.offsets.get(at).is_some_and(|it| it.start <= offset)
            && topic::matches_either(&self.filter, message.topic)
            && (is_asked((offset, time)) || message.original().is_some_and(is_asked))
            && !(self.spares_empty && message.payload.is_empty())
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let (mut row, mut end) = (Vec::new(), 0);
        row.put_str(&self.filter);
        row.put_u8(self.spares_empty.into());
        row.put_list(&self.offsets, |row, range| {
            row.put_varints([range.start - end, range.end - range.start]);
            end = range.end;
        });
        row.put_list(&self.times, |row, (from, times)| {
            row.put_varints([*from, times.start, times.end]);
        });
        if self.asked != (0..Offset::MAX) {
            row.put_varints([self.asked.start, self.asked.end]);
        }
        row
    }

    fn decode(row: &[u8]) -> Result<Self, Malformed> {
        let (input, mut end) = (&mut Decoder::new(row), 0_u64);
        Ok(Self {
            filter: input.str()?.into(),
            spares_empty: input.u8()? != 0,
            offsets: input.list(|input| {
                let start = end.checked_add(input.varint()?).ok_or(Malformed)?;
                end = start.checked_add(input.varint()?).ok_or(Malformed)?;
                Ok(start..end)
            })?,
            times: input.list(|it| Ok((it.varint()?, it.varint()?..it.varint()?)))?,
            asked: match input.is_empty() {
                true => 0..Offset::MAX,
                false => input.varint()?..input.varint()?,
            },
        })
    }
}

impl Message<'_> {
    /// Whether this is the stub of an erased message, which keeps its offset from passing for lost.
    /// Only a query by offsets gives one.
    #[inline]
    pub fn is_erased(&self) -> bool {
        self.topic.is_empty()
    }

    /// The offset and the log's time of a dead letter's original, if that was in the log.
    fn original(&self) -> Option<(Offset, u64)> {
        topic::dead_letter_origin(self.topic)?;
        let offset = user_property(self.properties, DEAD_OFFSET)?.parse().ok()?;
        (offset > 0 && self.origin > 0).then_some((offset, self.origin))
    }

    pub(super) fn stub(&self) -> Message<'static> {
        Message {
            offset: self.offset,
            time: self.time,
            ..Message::default()
        }
    }
}

/// The erasures whose messages may still be in the files, as of one moment. A reader must take this
/// before it opens a segment, since an erasure is forgotten once the segments have been replaced.
#[derive(Clone, Debug, Default)]
pub struct Erasures {
    /// Each has its serial. They are in the order of their prefixes, so that many cost little.
    pending: Vec<(u64, Arc<Erasure>)>,
    /// None of them reaches this offset.
    end: Offset,
    /// Those that have been forgotten ended below this offset.
    pub(super) wiped_below: Offset,
    /// How many erasures the log has ever had.
    pub(super) last_serial: u64,
}

impl Erasures {
    /// Whether a message is erased, and so must be shown to nobody.
    #[inline]
    pub fn hide(&self, message: &Message<'_>) -> bool {
        message.offset < self.end && self.any_covers(message)
    }

    fn any_covers(&self, message: &Message<'_>) -> bool {
        let origin = topic::dead_letter_origin(message.topic);
        (std::iter::once(message.topic).chain(origin)).any(|it| self.any_covers_as(message, it))
    }

    /// It looks only at the erasures whose filters may match `topic`.
    fn any_covers_as(&self, message: &Message<'_>, topic: &str) -> bool {
        let covers = |(_, erasure): &(u64, Arc<Erasure>)| erasure.covers(message);
        if self.pending.len() <= 4 {
            return self.pending.iter().any(covers);
        }
        let cuts = topic.match_indices('/').map(|(at, _)| at);
        cuts.chain([0, topic.len()]).any(|cut| {
            let prefix = &topic[..cut];
            let first = self.pending.partition_point(|(_, it)| it.prefix() < prefix);
            let later = self.pending[first..].iter();
            later
                .take_while(|(_, it)| it.prefix() == prefix)
                .any(covers)
        })
    }

    /// Whether messages that match a filter may have been erased since `earlier`.
    pub fn add_to(&self, earlier: &Self, filter: &str) -> bool {
        let mut added = (self.pending.iter()).filter(|&&(serial, _)| serial > earlier.last_serial);
        self.last_serial > earlier.last_serial
            && (self.wiped() > earlier.last_serial
                || topic::overlaps(topic::DEAD_LETTERS, filter)
                || added.any(|(_, it)| topic::overlaps(&it.filter, filter)))
    }

    /// How many the log has ever had. It is the same on every node.
    pub fn count(&self) -> u64 {
        self.last_serial
    }

    /// How many have yet to be wiped.
    pub fn pending(&self) -> usize {
        self.pending.len()
    }

    pub(super) fn serials(&self) -> impl Iterator<Item = u64> {
        self.pending.iter().map(|&(serial, _)| serial)
    }

    /// How many erasures, from the log's first on, have left nothing in the files.
    pub fn wiped(&self) -> u64 {
        (self.serials().min()).map_or(self.last_serial, |first| first.saturating_sub(1))
    }

    fn insert(&mut self, serial: u64, erasure: Erasure) {
        let at = (self.pending).partition_point(|(_, it)| it.prefix() <= erasure.prefix());
        self.end = self.end.max(erasure.end());
        self.last_serial = self.last_serial.max(serial);
        self.pending.insert(at, (serial, erasure.into()));
    }
}

/// Gathers the erasures from what recovery reads.
#[derive(Default)]
pub struct ErasureRows {
    pending: BTreeMap<u64, Erasure>,
    last_serial: u64,
}

impl ErasureRows {
    /// Returns false if the entry is not a row of the log's own table.
    pub fn visit(&mut self, entry: &Recovered<'_>) -> Result<bool, Malformed> {
        let &Recovered::Row {
            table: TABLE,
            key,
            value,
        } = entry
        else {
            return Ok(false);
        };
        let serial = |bytes: &[u8]| bytes.try_into().map(u64::from_be_bytes).or(Err(Malformed));
        match (key, value) {
            ([], Some(last)) => self.last_serial = serial(last)?,
            (_, Some(row)) => _ = self.pending.insert(serial(key)?, Erasure::decode(row)?),
            (_, None) => _ = self.pending.remove(&serial(key)?),
        }
        Ok(true)
    }

    pub fn finish(self) -> Erasures {
        let mut erasures = Erasures {
            last_serial: self.last_serial,
            ..Erasures::default()
        };
        for (serial, erasure) in self.pending {
            erasures.insert(serial, erasure);
        }
        erasures
    }
}

/// The journal adds erasures here, and the compactor takes them away.
#[derive(Debug, Default)]
pub(super) struct SharedErasures {
    current: Mutex<Arc<Erasures>>,
    is_wiping: AtomicBool,
}

impl SharedErasures {
    pub fn restore(&self, erasures: Erasures) {
        *self.current.lock() = erasures.into();
    }

    pub fn current(&self) -> Arc<Erasures> {
        self.current.lock().clone()
    }

    /// Returns the erasure's serial.
    pub fn add(&self, erasure: Erasure) -> u64 {
        let mut current = self.current.lock();
        let serial = current.last_serial + 1;
        Arc::make_mut(&mut current).insert(serial, erasure);
        serial
    }

    /// Whether the next checkpoint is to end the active segment, so that a wipe can begin.
    pub fn awaits_roll(&self) -> bool {
        !self.is_wiping.load(Ordering::Relaxed) && self.current.lock().pending() > 0
    }

    pub fn begin_wipe(&self) {
        self.is_wiping.store(true, Ordering::Relaxed);
    }

    /// Forgets erasures that have left nothing in the files.
    pub fn end_wipe(&self, wiped: &Erasures) {
        let mut current = self.current.lock();
        let left = Arc::make_mut(&mut current);
        (left.pending).retain(|&(serial, _)| serial > wiped.last_serial);
        left.end = (left.pending.iter().map(|(_, it)| it.end()).max()).unwrap_or(0);
        left.wiped_below = left.wiped_below.max(wiped.end);
        self.is_wiping.store(false, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_erasures_hide_what_each_covers_and_survive_their_rows() {
        let mut rng = fastrand::Rng::with_seed(1);
        let path = |rng: &mut fastrand::Rng, levels: &[&str]| {
            let chosen = (0..rng.usize(1..4)).map(|_| levels[rng.usize(..levels.len())]);
            Vec::from_iter(chosen).join("/")
        };
        let (mut erasures, mut all, mut hidden) = (Erasures::default(), Vec::new(), 0);
        while all.len() < 60 {
            let filter = path(&mut rng, &["a", "ab", "", "$x", "+", "#"]);
            if topic::validate_filter(&filter).is_err() {
                continue;
            }
            let start = rng.u64(1..40);
            let erasure = Erasure {
                filter: filter.into(),
                offsets: vec![start..start + 3, start + 5..start + 9],
                times: vec![(0, 0..rng.u64(5..12)), (20, rng.u64(..5)..12)],
                asked: 0..Offset::MAX,
                spares_empty: rng.bool(),
            };
            erasures.insert(1, Erasure::decode(&erasure.encode()).unwrap());
            all.push(erasure);
            for _ in 0..100 {
                let message = Message {
                    offset: rng.u64(1..50),
                    time: rng.u64(..12),
                    topic: &*path(&mut rng, &["a", "ab", "", "$x"]),
                    payload: &b"x"[..rng.usize(..2)],
                    ..Message::default()
                };
                let is_covered = all.iter().any(|it| {
                    it.offsets.iter().any(|it| it.contains(&message.offset))
                        && topic::matches(&it.filter, message.topic)
                        && it.times[usize::from(message.offset >= 20)]
                            .1
                            .contains(&message.time)
                        && (message.payload.len() == 1 || !it.spares_empty)
                });
                assert_eq!(erasures.hide(&message), is_covered, "{message:?}");
                hidden += usize::from(is_covered);
            }
        }
        assert!((500..5500).contains(&hidden), "{hidden}");
    }
}
