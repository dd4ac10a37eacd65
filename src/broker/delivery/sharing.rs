//! Putting a message in a connection's output without a copy of its own.

use std::ops::Range;
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use smallvec::SmallVec;

use super::buffer::{SendBuffer, bytes_of};
use crate::broker::memory::{Memory, Shared};
use crate::broker::state::OwnedMessage;
use crate::log::Message;
use crate::mqtt::Version;
use crate::mqtt::encode::{OutgoingPublish, Sink};

/// Fewer bytes than this are copied sooner than they are spliced and gathered again.
pub const MIN_SPLICED: usize = 512;
/// How much of others' input one connection may keep in memory without being sent it.
const SLACK: usize = 128 << 10;

type WeakShared = Weak<dyn AsRef<[u8]> + Send + Sync>;

/// Where a message that is being sent lies.
#[derive(Clone, Copy)]
pub enum Backing<'a> {
    /// It has just been published, and is wherever its command had it.
    Routed,
    Buffer(&'a Shared),
    /// It is too small to share.
    Nothing,
}

pub struct Sharing {
    memory: Arc<Memory>,
    /// The input that the core is going through.
    pub input: Option<Shared>,
    /// The PUBLISH that is being handled, if a subscriber could be sent the very same bytes.
    pub verbatim: Option<Verbatim>,
    /// The parts of the routed message that had to be copied, by their address and length.
    copies: SmallVec<[((usize, usize), WeakShared); 3]>,
    /// The large retained messages that are in someone's output, by their address.
    retained: HashMap<usize, WeakShared>,
}

#[derive(Clone)]
pub struct Verbatim {
    /// Where it is in the input.
    pub bytes: Range<usize>,
    pub is_v5: bool,
    /// The address of its topic, which tells it from the other messages that its command publishes.
    pub topic: usize,
}

impl Verbatim {
    #[inline]
    pub fn is_of(&self, message: &Message<'_>) -> bool {
        self.topic == message.topic.as_ptr().addr()
    }
}

impl Sharing {
    pub fn new(memory: Arc<Memory>) -> Self {
        Self {
            memory,
            input: None,
            verbatim: None,
            copies: SmallVec::new(),
            retained: HashMap::default(),
        }
    }

    /// It must be called before each new message is sent as `Backing::Routed`.
    #[inline]
    pub fn begin_message(&mut self) {
        if !self.copies.is_empty() {
            self.copies.clear();
        }
    }

    /// Whether the routed message may stay in memory, for one subscriber and so for all.
    #[inline]
    pub fn has_room_for_routed(&self, message: &Message<'_>) -> bool {
        self.memory.has_room_for_output(message.size()) || !self.copies.is_empty()
    }

    /// Returns `None` if nobody is being sent the message yet, and there is no room to begin.
    pub fn share_retained(&mut self, message: &OwnedMessage) -> Option<Shared> {
        let address = message.as_ref().as_ptr().addr();
        if let Some(shared) = self.retained.get(&address).and_then(Weak::upgrade) {
            return Some(shared);
        }
        if !self.memory.has_room_for_output(message.size()) {
            return None;
        }
        if self.retained.len() == self.retained.capacity() {
            self.retained.retain(|_, it| it.strong_count() > 0);
            self.retained.reserve(self.retained.len());
        }
        // It counts although it is stored, as it may be replaced while it is being sent.
        let shared = self.memory.share(message.clone(), message.size());
        self.retained.insert(address, Arc::downgrade(&shared));
        Some(shared)
    }

    #[inline]
    pub fn put(
        &mut self,
        out: &mut SendBuffer,
        packet: &OutgoingPublish<'_>,
        version: Version,
        backing: Backing<'_>,
    ) {
        if packet.topic.len() + packet.properties.len() + packet.payload.len() < MIN_SPLICED {
            packet.encode(version, out.own());
        } else {
            packet.encode_into(
                version,
                &mut Splicer {
                    sharing: self,
                    out,
                    backing,
                },
            );
        }
    }

    /// Finds a part in the input, or else makes the one copy that all its subscribers share.
    fn routed_source(&mut self, out: &SendBuffer, part: &[u8]) -> (Shared, Range<usize>) {
        if let Some(input) = &self.input
            && let Some(range) = range_in(input, part)
            && out.may_pin(input, part.len(), self.slack())
        {
            return (input.clone(), range);
        }
        let place = (part.as_ptr().addr(), part.len());
        let earlier = self.copies.iter().find(|(it, _)| *it == place);
        let copy = earlier.and_then(|(_, it)| it.upgrade()).unwrap_or_else(|| {
            let copy = self.memory.share(part.to_vec(), part.len());
            self.copies.push((place, Arc::downgrade(&copy)));
            copy
        });
        (copy, 0..part.len())
    }

    fn slack(&self) -> usize {
        match self.memory.output_room() > self.memory.limit() / 4 {
            true => SLACK,
            false => 0,
        }
    }

    /// Appends the packet that is being handled, as it came. Returns false if it has to be encoded.
    #[inline]
    pub fn forward(&self, out: &mut SendBuffer, bytes: &Range<usize>) -> bool {
        (self.input.as_ref()).is_some_and(|input| {
            out.extend_splice(input, bytes) || self.begin_run(out, input, bytes)
        })
    }

    fn begin_run(&self, out: &mut SendBuffer, input: &Shared, range: &Range<usize>) -> bool {
        let packet = &bytes_of(input)[range.clone()];
        let addresses = packet.as_ptr_range();
        // Small packets are worth a splice only if they come one after another.
        let follows = std::mem::replace(&mut out.forwarded_to, addresses.end.addr())
            == addresses.start.addr();
        let is_large = packet.len() >= MIN_SPLICED;
        if (follows || is_large) && out.may_pin(input, packet.len(), self.slack()) {
            out.splice(input, range.clone());
        } else if is_large {
            return false;
        } else {
            out.own().extend_from_slice(packet);
        }
        true
    }
}

/// Encodes a large message, with its large parts spliced in.
struct Splicer<'a> {
    sharing: &'a mut Sharing,
    out: &'a mut SendBuffer,
    backing: Backing<'a>,
}

impl Sink for Splicer<'_> {
    fn own(&mut self) -> &mut Vec<u8> {
        self.out.own()
    }

    fn put_part(&mut self, part: &[u8]) {
        let source = match self.backing {
            _ if part.len() < MIN_SPLICED => None,
            Backing::Routed => Some(self.sharing.routed_source(self.out, part)),
            Backing::Buffer(source) => range_in(source, part).map(|it| (source.clone(), it)),
            Backing::Nothing => None,
        };
        match source {
            Some((source, range)) => self.out.splice(&source, range),
            None => self.out.own().extend_from_slice(part),
        }
    }
}

/// Where `part` is in `whole`, if it is a part of that very memory.
fn range_in(whole: &Shared, part: &[u8]) -> Option<Range<usize>> {
    let whole = bytes_of(whole);
    let start = part.as_ptr().addr().checked_sub(whole.as_ptr().addr())?;
    (start + part.len() <= whole.len()).then(|| start..start + part.len())
}
