//! The messages owed to a session or a group and not yet sent, as a compact queue of offsets.
//!
//! Consecutive offsets on the same terms make a *run*. Runs are delta coded into chunks, which are
//! also what a checkpoint stores. A run is a varint `gap << 2 | has_count << 1 | has_terms`, then
//! those two where present. The gap counts from the end of the run before it, and absent terms are
//! that run's; both start afresh in each chunk.

use std::collections::VecDeque;
use std::ops::Range;

use super::terms::Terms;
use crate::log::Offset;
use crate::log::codec::{Decoder, Encode, Malformed};

/// A chunk takes no more runs once it has this many bytes.
const CHUNK_BYTES: usize = 1000;

#[derive(Clone, Default)]
pub struct Backlog {
    /// What is left of the run last decoded from the first chunk.
    head: Option<Run>,
    /// How far the first chunk has been decoded.
    decoded: Coder,
    chunks: VecDeque<Chunk>,
    /// The end of the last chunk.
    encoded: Coder,
    /// The newest run, which may still grow.
    tail: Option<Run>,
    len: u64,
    /// Offsets below this have been queued or passed over, and are not taken again.
    watermark: Offset,
    /// Stored chunks that are no longer in `chunks`.
    retired: Vec<Offset>,
}

#[derive(Clone)]
struct Run {
    offsets: Range<Offset>,
    terms: Terms,
}

#[derive(Clone)]
struct Chunk {
    /// Its first offset.
    id: Offset,
    bytes: Vec<u8>,
    stored_len: usize,
}

/// A place in a chunk, and what the next run is coded against.
#[derive(Clone, Default)]
struct Coder {
    at: usize,
    end: Offset,
    terms: Terms,
}

impl Coder {
    fn encode(&mut self, run: Run, out: &mut Vec<u8>) {
        let count = run.offsets.end - run.offsets.start;
        let (has_count, has_terms) = (count > 1, run.terms != self.terms);
        let gap = run.offsets.start - self.end;
        out.put_varint(gap << 2 | u64::from(has_count) << 1 | u64::from(has_terms));
        if has_count {
            out.put_varint(count);
        }
        if has_terms {
            run.terms.encode(out);
        }
        (self.end, self.terms) = (run.offsets.end, run.terms);
    }

    fn decode(&mut self, chunk: &[u8]) -> Result<Option<Run>, Malformed> {
        let mut input = Decoder::new(&chunk[self.at..]);
        if input.is_empty() {
            return Ok(None);
        }
        let header = input.varint()?;
        let count = if header & 2 == 0 { 1 } else { input.varint()? };
        if header & 1 == 1 {
            self.terms = Terms::decode(&mut input)?;
        }
        let start = self.end.saturating_add(header >> 2);
        self.end = start.saturating_add(count);
        self.at = chunk.len() - input.rest().len();
        Ok(Some(Run {
            offsets: start..self.end,
            terms: self.terms.clone(),
        }))
    }

    fn next_run(&mut self, chunk: &Chunk) -> Option<Run> {
        self.decode(&chunk.bytes).expect("we encoded this chunk")
    }
}

impl Backlog {
    #[inline]
    pub fn len(&self) -> u64 {
        self.len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub fn push(&mut self, offset: Offset, terms: &Terms) {
        self.push_run(offset..offset + 1, terms);
    }

    #[inline]
    fn push_run(&mut self, offsets: Range<Offset>, terms: &Terms) {
        let offsets = offsets.start.max(self.watermark)..offsets.end;
        if offsets.is_empty() {
            return;
        }
        self.len += offsets.end - offsets.start;
        self.watermark = offsets.end;
        match &mut self.tail {
            Some(tail) if tail.offsets.end == offsets.start && tail.terms == *terms => {
                tail.offsets.end = offsets.end;
            }
            _ => {
                self.encode_tail();
                let terms = terms.clone();
                self.tail = Some(Run { offsets, terms });
            }
        }
    }

    fn encode_tail(&mut self) {
        let Some(run) = self.tail.take() else { return };
        if (self.chunks.back()).is_none_or(|last| last.bytes.len() >= CHUNK_BYTES) {
            self.encoded = Coder::default();
            self.chunks.push_back(Chunk {
                id: run.offsets.start,
                bytes: Vec::new(),
                stored_len: 0,
            });
        }
        let last = self.chunks.back_mut().expect("one was just added");
        self.encoded.encode(run, &mut last.bytes);
        if self.head.is_none() {
            self.decode_head();
        }
    }

    /// Leaves `head` empty only if there are no chunks.
    fn decode_head(&mut self) {
        self.head = None;
        while let Some(first) = self.chunks.front() {
            self.head = self.decoded.next_run(first);
            if self.head.is_some() {
                return;
            }
            if first.stored_len > 0 {
                self.retired.push(first.id);
            }
            self.chunks.pop_front();
            self.decoded = Coder::default();
        }
    }

    #[inline]
    pub fn front(&self) -> Option<(Offset, &Terms)> {
        let run = self.head.as_ref().or(self.tail.as_ref())?;
        Some((run.offsets.start, &run.terms))
    }

    pub fn pop(&mut self) {
        if let Some((offset, _)) = self.front() {
            self.discard_below(offset + 1);
        }
    }

    pub fn discard_below(&mut self, next: Offset) {
        self.watermark = self.watermark.max(next);
        while let Some(run) = self.head.as_mut().or(self.tail.as_mut()) {
            let start = next.clamp(run.offsets.start, run.offsets.end);
            self.len -= start - run.offsets.start;
            run.offsets.start = start;
            if !run.offsets.is_empty() {
                return;
            } else if self.head.is_some() {
                self.decode_head();
            } else {
                self.tail = None;
            }
        }
    }

    /// The queued offsets, oldest first.
    pub fn ranges(&self) -> impl Iterator<Item = Range<Offset>> {
        let mut first = Some(self.decoded.clone());
        let coded = self.chunks.iter().flat_map(move |chunk| {
            let mut coder = first.take().unwrap_or_default();
            std::iter::from_fn(move || coder.next_run(chunk))
        });
        (self.head.clone().into_iter())
            .chain(coded)
            .chain(self.tail.clone())
            .map(|run| run.offsets)
    }

    /// Reports the chunks that have gone (`None`) or changed since the last call.
    pub fn store(&mut self, mut write: impl FnMut(Offset, Option<&[u8]>)) {
        self.encode_tail();
        for id in std::mem::take(&mut self.retired) {
            write(id, None);
        }
        for chunk in &mut self.chunks {
            if chunk.stored_len != chunk.bytes.len() {
                chunk.stored_len = chunk.bytes.len();
                write(chunk.id, Some(&chunk.bytes));
            }
        }
    }

    /// The ids of all that `store` has written and not yet taken back.
    pub fn stored_chunks(&self) -> impl Iterator<Item = Offset> {
        let present = self.chunks.iter().filter(|chunk| chunk.stored_len > 0);
        (self.retired.iter().copied()).chain(present.map(|chunk| chunk.id))
    }

    /// Queues what a stored chunk holds beyond the watermark. It is coded anew, so the next `store`
    /// replaces the stored chunk.
    pub fn restore(&mut self, id: Offset, chunk: &[u8]) -> Result<(), Malformed> {
        self.retired.push(id);
        let mut coder = Coder::default();
        while let Some(run) = coder.decode(chunk)? {
            self.push_run(run.offsets, &run.terms);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::mqtt::QoS;

    fn drain(mut backlog: Backlog) -> VecDeque<(Offset, Terms)> {
        std::iter::from_fn(|| {
            let (offset, terms) = backlog.front()?;
            let entry = (offset, terms.clone());
            backlog.pop();
            Some(entry)
        })
        .collect()
    }

    #[test]
    fn behaves_as_a_plain_queue_also_across_storage() {
        for seed in 0..40 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut backlog, mut model) = (Backlog::default(), VecDeque::new());
            let mut stored = BTreeMap::new();
            let mut store = |backlog: &mut Backlog| {
                backlog.store(|id, chunk| match chunk {
                    Some(chunk) => drop(stored.insert(id, chunk.to_vec())),
                    None => drop(stored.remove(&id)),
                });
            };
            let (mut offset, pops) = (0, rng.u8(10..60));
            for _ in 0..3000 {
                match rng.u8(..100) {
                    0 => store(&mut backlog),
                    roll if roll < pops => {
                        let front = backlog.front().map(|(at, terms)| (at, terms.clone()));
                        assert_eq!(front, model.pop_front(), "seed {seed}");
                        backlog.pop();
                    }
                    _ => {
                        offset += if rng.bool() { 1 } else { rng.u64(1..500) };
                        let terms = Terms {
                            qos: QoS::AtLeastOnce,
                            retain: rng.u8(..10) == 0,
                            ids: (0..rng.u32(..40) / 12).collect(),
                        };
                        backlog.push(offset, &terms);
                        model.push_back((offset, terms));
                    }
                }
                assert_eq!(backlog.len(), model.len() as u64, "seed {seed}");
            }
            let offsets = model.iter().map(|(offset, _)| *offset);
            assert!(backlog.ranges().flatten().eq(offsets), "seed {seed}");

            store(&mut backlog);
            assert!(backlog.stored_chunks().eq(stored.keys().copied()));
            let mut restored = Backlog::default();
            restored.discard_below(model.front().map_or(offset + 1, |(offset, _)| *offset));
            for (id, chunk) in &stored {
                restored.restore(*id, chunk).unwrap();
            }
            assert_eq!(drain(restored), model, "seed {seed}");
            assert_eq!(drain(backlog), model, "seed {seed}");
        }
    }

    #[test]
    fn consecutive_offsets_take_a_few_bytes() {
        let mut backlog = Backlog::default();
        for offset in 1..=100_000 {
            backlog.push(offset, &Terms::default());
        }
        let mut bytes = 0;
        backlog.store(|_, chunk| bytes += chunk.unwrap().len());
        assert_eq!(bytes, 4);
    }
}
