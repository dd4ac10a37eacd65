//! How a message goes to one subscriber.

use smallvec::{SmallVec, smallvec};

use super::rows::decode_number;
use crate::log::Message;
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::mqtt::{QoS, SubscribeOptions};

/// What a client asked for in one subscription.
#[derive(Clone, Copy, Debug)]
pub struct SubscriptionOptions {
    pub flags: SubscribeOptions,
    pub id: Option<u32>,
    /// Whether a cursor brings the messages that are in history, so that only the others are routed.
    pub skips_history: bool,
}

impl SubscriptionOptions {
    pub fn new(flags: SubscribeOptions, id: Option<u32>) -> Self {
        Self {
            flags,
            id,
            skips_history: false,
        }
    }

    #[inline]
    pub fn qos(self) -> QoS {
        self.flags.qos
    }

    pub fn encode(self, out: &mut Vec<u8>) {
        out.put_u8(self.flags.to_byte());
        out.put_varint(self.id.unwrap_or(0).into());
    }

    pub fn decode(input: &mut Decoder<'_>) -> Result<Self, Malformed> {
        Ok(Self {
            flags: SubscribeOptions::from_byte(input.u8()?).ok_or(Malformed)?,
            id: Some(decode_number(input)?).filter(|&id| id != 0),
            skips_history: false,
        })
    }

    /// Whether the subscription takes `message` with the default [`DeliveryOptions`], whoever published it.
    #[inline]
    pub fn has_default_options_for(self, message: &Message<'_>) -> bool {
        let flags = self.flags;
        (message.qos == 0 || flags.qos == QoS::AtMostOnce)
            && !(message.retain && flags.retain_as_published)
            && !flags.no_local
            && self.id.is_none()
            && !self.skips_history
    }

    /// Whether the session with this number does not want `message` by this subscription.
    #[inline]
    pub fn declines(self, message: &Message<'_>, session_number: u64) -> bool {
        self.flags.no_local && message.origin == session_number
            || self.skips_history && message.in_history
    }
}

/// The parts of a delivery that the matching subscriptions decide.
#[derive(Clone, Debug, Default, Eq)]
pub struct DeliveryOptions {
    pub qos: QoS,
    pub retain: bool,
    pub ids: SmallVec<[u32; 2]>,
}

/// This is written by hand, since the derived one calls `memcmp` for the identifiers that there hardly ever are.
impl PartialEq for DeliveryOptions {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        (self.qos, self.retain) == (other.qos, other.retain) && self.ids.iter().eq(&other.ids)
    }
}

impl DeliveryOptions {
    #[inline]
    pub fn of(message: &Message<'_>, options: SubscriptionOptions) -> Self {
        Self {
            qos: options.qos().min(qos_of(message)),
            retain: message.retain && options.flags.retain_as_published,
            ids: options.id.map_or_else(SmallVec::new, |id| smallvec![id]),
        }
    }

    /// Overlapping subscriptions share one copy, at the highest QoS and with every identifier.
    pub fn of_all<'w, All: Iterator<Item = &'w SubscriptionOptions>>(
        message: &Message<'_>,
        all: impl Fn() -> All,
    ) -> Option<Self> {
        let (mut qos, mut keeps_retain, mut has_ids) = (None, false, false);
        for options in all() {
            qos = qos.max(Some(options.flags.qos));
            keeps_retain |= options.flags.retain_as_published;
            has_ids |= options.id.is_some();
        }
        Some(Self {
            qos: qos?.min(qos_of(message)),
            retain: message.retain && keeps_retain,
            ids: match has_ids {
                true => all().filter_map(|options| options.id).collect(),
                false => SmallVec::new(),
            },
        })
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        out.put_varint(
            (self.ids.len() as u64) << 3 | u64::from(self.retain) << 2 | self.qos as u64,
        );
        for &id in &self.ids {
            out.put_varint(id.into());
        }
    }

    pub fn decode(input: &mut Decoder<'_>) -> Result<Self, Malformed> {
        let header = input.varint()?;
        let mut ids = SmallVec::new();
        for _ in 0..header >> 3 {
            ids.push(decode_number(input)?);
        }
        Ok(Self {
            qos: QoS::from_level(header as u8 & 3).ok_or(Malformed)?,
            retain: header & 4 != 0,
            ids,
        })
    }
}

#[inline]
pub fn qos_of(message: &Message<'_>) -> QoS {
    QoS::from_level(message.qos).unwrap_or(QoS::ExactlyOnce)
}
