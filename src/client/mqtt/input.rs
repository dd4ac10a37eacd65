//! Cutting what a broker sends into packets.

use super::connection::{LinkError, MAX_IDLE_CAPACITY, explain};
use crate::mqtt::client::Incoming;
use crate::mqtt::{self, Version};

pub(super) const READ_SIZE: usize = 64 * 1024;
/// Room for a PUBLISH's fixed header, its longest topic and its packet id.
const HEAD_BYTES: usize = 5 + 2 + mqtt::topic::MAX_LEN + 2;

/// What has been read. It holds one packet, and one read more.
pub(crate) struct PacketInput {
    version: Version,
    pub(super) bytes: Vec<u8>,
    /// How much of `bytes` has been handed out.
    consumed: usize,
    /// The most of a packet that is kept, and how much more of the next one has been passed over.
    most_kept: usize,
    skipped: usize,
}

impl PacketInput {
    pub(super) fn new(version: Version) -> Self {
        Self {
            version,
            bytes: Vec::new(),
            consumed: 0,
            most_kept: mqtt::MAX_PACKET_SIZE,
            skipped: 0,
        }
    }

    /// Keeps only the start of a PUBLISH that is far over `size`. It is handed out with no properties, and
    /// a payload that means nothing but is still over `size`. Any other packet that long is an error.
    pub(crate) fn cut_messages_over(&mut self, size: usize) {
        self.most_kept = size.saturating_add(HEAD_BYTES + 1);
    }

    /// The next packet that has arrived whole. A refusal or a DISCONNECT is an error.
    #[inline]
    pub(crate) fn next(&mut self) -> Result<Option<Incoming<'_>>, LinkError> {
        let rest = &self.bytes[self.consumed..];
        if let Some(len) = mqtt::announced_len(rest).filter(|&len| len > self.most_kept)
            && mqtt::starts_with_publish(rest)
        {
            return self.next_cut(len);
        }
        let Some(frame) = mqtt::frame(&self.bytes[self.consumed..], self.most_kept)? else {
            return Ok(None);
        };
        self.consumed += frame.len();
        match Incoming::decode(frame, self.version)? {
            Incoming::Refused { reason, why } => {
                Err(LinkError::Refused(reason, explain(reason, why)))
            }
            Incoming::Disconnect { reason, why } => {
                Err(LinkError::Disconnected(reason, explain(reason, why)))
            }
            packet => Ok(Some(packet)),
        }
    }

    /// Drops the end of a PUBLISH of `len` bytes as it arrives, and then hands out its start.
    #[cold]
    fn next_cut(&mut self, len: usize) -> Result<Option<Incoming<'_>>, LinkError> {
        let (start, end) = (self.consumed, self.consumed + self.most_kept);
        let arrived = self.bytes.len().min(start + len - self.skipped);
        if arrived > end {
            self.skipped += self.bytes.drain(end..arrived).len();
        }
        if self.most_kept + self.skipped < len {
            return Ok(None);
        }
        (self.consumed, self.skipped) = (end, 0);
        let frame = mqtt::truncated_frame(&self.bytes[start..end]);
        // The properties may have been cut too, and in 3.1.1 they pass for payload.
        let version = self.version.min(Version::V311);
        Ok(frame.map(|it| Incoming::decode(it, version)).transpose()?)
    }

    /// Drops all that has been read, once no more packets are wanted.
    pub(super) fn discard(&mut self) {
        self.consumed = self.bytes.len();
    }

    pub(super) fn make_room(&mut self) {
        self.bytes.drain(..std::mem::take(&mut self.consumed));
        if self.bytes.is_empty() {
            self.bytes.shrink_to(MAX_IDLE_CAPACITY);
        }
        self.bytes.reserve(READ_SIZE);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mqtt::encode::OutgoingPublish;
    use crate::mqtt::{QoS, properties};

    #[test]
    fn a_message_far_over_the_limit_is_never_held_whole_and_keeps_its_topic_and_id() {
        const LIMIT: usize = 1000;
        let (long, mut list) = ("t".repeat(mqtt::topic::MAX_LEN), Vec::new());
        (0..3).for_each(|_| properties::put_user_property(&mut list, "name", &long));
        let sent: [(&str, &[u8], usize); 5] = [
            ("a", &[], 1 << 20),
            (&long, &[], 1 << 20),
            ("b", &[], LIMIT / 2),
            ("c", &list, 0),
            ("d", &[], 1),
        ];
        let mut wire = Vec::new();
        for (packet_id, (topic, properties, size)) in (1..).zip(sent) {
            let packet = OutgoingPublish {
                topic,
                qos: QoS::AtLeastOnce,
                packet_id,
                properties,
                payload: &vec![0; size],
                ..OutgoingPublish::default()
            };
            packet.encode(Version::V5, &mut wire);
        }
        for read_size in [777, READ_SIZE, wire.len()] {
            let (mut input, mut got) = (PacketInput::new(Version::V5), Vec::new());
            input.cut_messages_over(LIMIT);
            for read in wire.chunks(read_size) {
                input.make_room();
                assert!(input.bytes.len() <= LIMIT + HEAD_BYTES + 1);
                input.bytes.extend_from_slice(read);
                while let Some(Incoming::Publish { publish, .. }) = input.next().unwrap() {
                    assert!(publish.topic == sent[got.len()].0);
                    got.push((publish.packet_id, publish.payload.len() > LIMIT));
                }
            }
            assert_eq!(
                got,
                [(1, true), (2, true), (3, false), (4, true), (5, false)]
            );
        }
    }
}
