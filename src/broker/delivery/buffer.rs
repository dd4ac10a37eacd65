//! Packets for one connection: bytes of its own, with shared ones spliced in between them.

use std::io::IoSlice;
use std::ops::Range;
use std::sync::Arc;

use crate::broker::memory::{Charge, Memory, Purpose, Shared};

/// This many buffers are kept for reuse, so that a connection holds one only while it has something to send.
const POOLED_BUFFERS: usize = 1024;
const POOLED_BYTES: usize = 8 << 20;

/// Past this size a buffer does not double, or a crowd that is equally far behind would all at once.
const GROWS_IN_STEPS: usize = 8 << 10;

pub struct SendBuffer {
    own: Vec<u8>,
    splices: Vec<Splice>,
    spliced_len: usize,
    /// The size of all that the splices keep in memory, of which they may send only a part.
    pinned: usize,
    /// The address just after the last packet that was forwarded as it came.
    pub(super) forwarded_to: usize,
    sent: Sent,
    charge: Charge,
}

struct Splice {
    /// How many of the buffer's own bytes come before it.
    at: usize,
    source: Shared,
    range: Range<usize>,
}

/// How far the driver has come.
#[derive(Clone, Copy, Default)]
struct Sent {
    len: usize,
    own: usize,
    splices: usize,
}

impl SendBuffer {
    /// How many bytes are yet to be sent.
    #[inline]
    pub fn len(&self) -> usize {
        self.own.len() + self.spliced_len - self.sent.len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The memory that it keeps in use, of which it may share some with others.
    pub(super) fn memory(&self) -> usize {
        self.charge.bytes() + self.pinned
    }

    #[inline]
    pub(super) fn own(&mut self) -> &mut Vec<u8> {
        &mut self.own
    }

    /// Appends by `encode`, and counts what the buffer has grown by.
    #[inline]
    pub(super) fn fill(&mut self, encode: impl FnOnce(&mut Self)) {
        encode(self);
        if self.own.len() > GROWS_IN_STEPS
            && self.own.capacity() - self.own.len() < GROWS_IN_STEPS / 4
        {
            self.own.reserve_exact(self.own.len() / 4);
        }
        let splices = self.splices.capacity() * size_of::<Splice>();
        (self.charge).set(size_of::<Self>() + self.own.capacity() + splices);
    }

    #[inline]
    fn last_is_from(&self, source: &Shared) -> bool {
        (self.splices.last()).is_some_and(|last| Arc::ptr_eq(&last.source, source))
    }

    /// Whether splicing `len` bytes of `source` would keep no more than `slack` in memory, beyond
    /// twice what is to be sent.
    #[inline]
    pub(super) fn may_pin(&self, source: &Shared, len: usize, slack: usize) -> bool {
        self.last_is_from(source)
            || self.pinned + bytes_of(source).len() <= 2 * (self.len() + len) + slack
    }

    /// Appends `range` of `source` if it follows straight on from what was last spliced.
    #[inline]
    pub(super) fn extend_splice(&mut self, source: &Shared, range: &Range<usize>) -> bool {
        match self.splices.last_mut() {
            Some(last)
                if last.range.end == range.start
                    && last.at == self.own.len()
                    && std::ptr::addr_eq(Arc::as_ptr(&last.source), Arc::as_ptr(source)) =>
            {
                last.range.end = range.end;
                self.spliced_len += range.len();
                true
            }
            _ => false,
        }
    }

    pub(super) fn splice(&mut self, source: &Shared, range: Range<usize>) {
        if !self.last_is_from(source) {
            self.pinned += bytes_of(source).len();
        }
        self.spliced_len += range.len();
        self.splices.push(Splice {
            at: self.own.len(),
            source: source.clone(),
            range,
        });
    }

    /// Moves all of `other` to the end. Neither has been partly sent.
    pub(super) fn append(&mut self, other: &mut Self) {
        let before = self.own.len();
        self.own.append(&mut other.own);
        (self.splices).extend(other.splices.drain(..).map(|it| Splice {
            at: before + it.at,
            ..it
        }));
        self.spliced_len += std::mem::take(&mut other.spliced_len);
        self.pinned += std::mem::take(&mut other.pinned);
    }

    pub(super) fn prepend(&mut self, bytes: &[u8]) {
        self.own.splice(..0, bytes.iter().copied());
        self.splices.iter_mut().for_each(|it| it.at += bytes.len());
    }

    /// The unsent bytes in order, in pieces that are not empty.
    #[inline]
    pub fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        let splices = &self.splices[self.sent.splices..];
        let last = splices.last().map_or(self.sent.own, |it| it.at);
        let pairs = splices.iter().scan(self.sent.own, |from, it| {
            let own = &self.own[std::mem::replace(from, it.at)..it.at];
            Some([own, &bytes_of(&it.source)[it.range.clone()]])
        });
        (pairs.flatten().chain([&self.own[last..]])).filter(|piece| !piece.is_empty())
    }

    /// Fills `slices` with up to `most` unsent bytes, and returns those that it has filled.
    pub fn slices<'a, 's>(
        &'a self,
        slices: &'s mut [IoSlice<'a>],
        mut most: usize,
    ) -> &'s [IoSlice<'a>] {
        let mut count = 0;
        for (slice, piece) in slices.iter_mut().zip(self.pieces()) {
            *slice = IoSlice::new(&piece[..piece.len().min(most)]);
            (count, most) = (count + 1, most - slice.len());
            if most == 0 {
                break;
            }
        }
        &slices[..count]
    }

    /// Notes that `count` more bytes have been sent. With the last of them, it lets go of what it shares.
    pub fn advance(&mut self, mut count: usize) {
        if count == self.len() {
            return self.clear();
        }
        self.sent.len += count;
        for splice in &mut self.splices[self.sent.splices..] {
            let own = count.min(splice.at - self.sent.own);
            let spliced = (count - own).min(splice.range.len());
            self.sent.own += own;
            splice.range.start += spliced;
            count -= own + spliced;
            if !splice.range.is_empty() {
                return;
            }
            self.sent.splices += 1;
        }
        self.sent.own += count;
    }

    pub fn clear(&mut self) {
        self.own.clear();
        self.splices.clear();
        (self.spliced_len, self.pinned, self.forwarded_to, self.sent) = Default::default();
    }
}

#[inline]
pub(super) fn bytes_of(shared: &Shared) -> &[u8] {
    (**shared).as_ref()
}

/// A connection's hold on a buffer, which it has only while there is something in it.
pub type BufferSlot = Option<Box<SendBuffer>>;

pub(super) struct Pool {
    memory: Arc<Memory>,
    #[expect(clippy::vec_box, reason = "the boxes are what is reused")]
    buffers: Vec<Box<SendBuffer>>,
    bytes: usize,
}

impl Pool {
    pub fn new(memory: Arc<Memory>) -> Self {
        Self {
            memory,
            buffers: Vec::new(),
            bytes: 0,
        }
    }

    #[inline]
    pub fn supply<'a>(&mut self, slot: &'a mut BufferSlot) -> &'a mut SendBuffer {
        slot.get_or_insert_with(|| self.take())
    }

    fn take(&mut self) -> Box<SendBuffer> {
        if let Some(pooled) = self.buffers.pop() {
            self.bytes -= pooled.charge.bytes();
            return pooled;
        }
        Box::new(SendBuffer {
            own: Vec::new(),
            splices: Vec::new(),
            spliced_len: 0,
            pinned: 0,
            forwarded_to: 0,
            sent: Sent::default(),
            charge: self.memory.charge(Purpose::Output, 0),
        })
    }

    pub fn recycle(&mut self, slot: BufferSlot) {
        let most = POOLED_BYTES.min(self.memory.harmless_output());
        if let Some(mut buffer) = slot
            && self.buffers.len() < POOLED_BUFFERS
            && self.bytes + buffer.charge.bytes() <= most
        {
            buffer.clear();
            self.bytes += buffer.charge.bytes();
            self.buffers.push(buffer);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_leave_in_order_however_they_are_added_and_sent() {
        let source: Shared = Arc::new(Vec::from_iter(0..=255u8));
        let mut pool = Pool::new(Memory::new(1 << 20));
        for seed in 0..500 {
            let (mut rng, mut expected) = (fastrand::Rng::with_seed(seed), vec![1, 2]);
            let mut parts = [pool.take(), pool.take()];
            for buffer in &mut parts {
                for _ in 0..rng.usize(..8) {
                    let start = 8 * rng.usize(..3);
                    let range = start..start + 8;
                    expected.extend(&bytes_of(&source)[range.clone()]);
                    if rng.bool() {
                        buffer.own().extend(&bytes_of(&source)[range]);
                    } else if !buffer.extend_splice(&source, &range) {
                        buffer.splice(&source, range);
                    }
                }
            }
            let [mut buffer, mut second] = parts;
            buffer.append(&mut second);
            buffer.prepend(&[1, 2]);
            let mut sent = Vec::new();
            while !buffer.is_empty() {
                let (before, mut slices) = (sent.len(), [IoSlice::new(&[]); 3]);
                (buffer.slices(&mut slices, rng.usize(1..30)).iter())
                    .for_each(|it| sent.extend_from_slice(it));
                buffer.advance(sent.len() - before);
            }
            assert_eq!(sent, expected, "seed {seed}");
            assert_eq!(Arc::strong_count(&source), 1);
        }
    }
}
