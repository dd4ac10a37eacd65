//! Dead letters: messages that a group or a bridge has given up on, published again under `$dead/`.
//!
//! A command cannot read the log, so it carries a copy of the message. The same command moves past
//! the original, and a crash keeps both changes or neither.

use std::sync::Arc;

use super::{Context, Event, OwnedMessage, State, rows};
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::log::{Message, Offset};
use crate::mqtt::properties::{DEAD_OFFSET, put_user_property};
use crate::mqtt::topic;

/// A reason may come from a peer, so it is cut to this length.
const MAX_REASON_BYTES: usize = 512;

/// What kind of subscriber gave up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeadSource {
    Group,
    Bridge,
}

impl DeadSource {
    pub const ALL: [Self; 2] = [Self::Group, Self::Bridge];

    /// The second level of its dead letters' topics.
    pub fn label(self) -> &'static str {
        match self {
            Self::Group => "group",
            Self::Bridge => "bridge",
        }
    }
}

#[derive(Clone)]
pub struct DeadLetter {
    pub offset: Offset,
    message: OwnedMessage,
    reason: Arc<str>,
    /// How many erasures the log had had when the message was read.
    erasure_count: u64,
}

impl DeadLetter {
    pub fn new(message: &Message<'_>, reason: &str, erasure_count: u64) -> Self {
        let reason = &reason[..reason.floor_char_boundary(MAX_REASON_BYTES)];
        Self {
            offset: message.offset,
            // Erasure finds a dead letter by its original's time too.
            message: OwnedMessage::new(
                &Message {
                    origin: message.time,
                    ..*message
                },
                0,
            ),
            reason: reason.replace(|it| !topic::is_clean_char(it), " ").into(),
            erasure_count,
        }
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        out.put_varints([self.offset, self.erasure_count]);
        out.put_str(&self.reason);
        out.put_bytes(self.message.topic());
        out.put_bytes(self.message.stored());
    }

    pub fn decode(input: &mut Decoder<'_>) -> Result<Self, Malformed> {
        Ok(Self {
            offset: input.varint()?,
            erasure_count: input.varint()?,
            reason: (Some(input.str()?).filter(|it| it.len() <= MAX_REASON_BYTES))
                .ok_or(Malformed)?
                .into(),
            message: OwnedMessage::restore(input.bytes()?, input.bytes()?)?,
        })
    }
}

impl State {
    /// Publishes a dead letter, whatever room there is. `name` must be one level of a topic.
    ///
    /// A copy must not escape an erasure of its original. So this does nothing, and returns false, if
    /// an erasure has come since the message was read, or one that may name it is under way.
    #[must_use]
    pub(super) fn publish_dead_letter(
        &mut self,
        cx: &mut Context<'_>,
        source: DeadSource,
        name: &str,
        letter: &DeadLetter,
    ) -> bool {
        let original = letter.message.get();
        if letter.erasure_count != cx.journal.erasures().count() || self.is_erasing(original.topic)
        {
            return false;
        }
        // One that fails again would otherwise come back for ever.
        let is_published = topic::dead_letter_origin(original.topic).is_none();
        if is_published {
            let mut dead_topic = format!("$dead/{}/{name}/{}", source.label(), original.topic);
            dead_topic.truncate(dead_topic.floor_char_boundary(topic::MAX_LEN));
            let mut properties = original.properties.to_vec();
            put_user_property(&mut properties, "dead-reason", &letter.reason);
            put_user_property(&mut properties, DEAD_OFFSET, &letter.offset.to_string());
            self.note_first_dead_letter(cx);
            let message = Message {
                topic: dead_topic.as_str(),
                qos: 1,
                properties: &properties,
                origin: original.origin,
                payload: original.payload,
                ..Message::default()
            };
            self.announce(cx, &message);
        }
        let event = Event::DeadLetter {
            source,
            name,
            offset: letter.offset,
            topic: original.topic,
            reason: &letter.reason,
            is_published,
        };
        cx.emit(self, event);
        true
    }

    /// Whether an erasure that has steps left may name messages on this topic.
    pub fn is_erasing(&self, name: &str) -> bool {
        (self.erasures.values()).any(|job| topic::matches_either(&job.filter, name))
    }

    fn note_first_dead_letter(&mut self, cx: &mut Context<'_>) {
        if self.first_dead_letter.is_none() {
            let offset = *self.first_dead_letter.insert(cx.journal.next_offset());
            (cx.journal).put(rows::BROKER, rows::FIRST_DEAD_LETTER, &offset.to_be_bytes());
        }
    }
}
