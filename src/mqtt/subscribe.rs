//! Decoding SUBSCRIBE and UNSUBSCRIBE.

use super::properties::{self, PropertyContext, SUBSCRIPTION_ID, Value};
use super::wire::PacketReader;
use super::{QoS, Reason, Version, Violation, topic};

const NO_FILTER: Violation = Violation::protocol("the packet names no filter");

/// Which of the filters of a SUBSCRIBE or an UNSUBSCRIBE to decode, so that a long one can be taken a
/// part at a time. Every part but the last has the packet id 0.
#[derive(Clone, Copy)]
pub struct FilterWindow {
    /// How many bytes at the end of the packet have yet to be decoded, or 0 for all of its filters.
    pub left: usize,
    /// A part ends with the filter that takes it to this many bytes.
    pub most: usize,
}

impl FilterWindow {
    #[cfg(any(test, fuzzing))]
    pub const WHOLE: Self = Self {
        left: 0,
        most: usize::MAX,
    };

    /// Calls `read` for each filter of the next part, and returns that part's packet id.
    fn read<'a>(
        &mut self,
        mut body: PacketReader<'a>,
        packet_id: u16,
        mut read: impl FnMut(&mut PacketReader<'a>) -> Result<(), Violation>,
    ) -> Result<u16, Violation> {
        if body.is_empty() {
            return Err(NO_FILTER);
        } else if self.left > 0 {
            body.take(body.rest().len() - self.left)?;
        }
        let end = body.rest().len().saturating_sub(self.most);
        while body.rest().len() > end {
            read(&mut body)?;
        }
        self.left = body.rest().len();
        Ok(if self.left == 0 { packet_id } else { 0 })
    }
}

/// When a subscription is sent the retained messages that match it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RetainHandling {
    #[default]
    Always = 0,
    IfNew = 1,
    Never = 2,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SubscribeOptions {
    pub qos: QoS,
    pub no_local: bool,
    pub retain_as_published: bool,
    pub retain_handling: RetainHandling,
}

impl SubscribeOptions {
    const NO_LOCAL: u8 = 0x04;
    const RETAIN_AS_PUBLISHED: u8 = 0x08;

    /// The options as MQTT 5 encodes them.
    pub const fn to_byte(self) -> u8 {
        self.qos as u8
            | (self.no_local as u8 * Self::NO_LOCAL)
            | (self.retain_as_published as u8 * Self::RETAIN_AS_PUBLISHED)
            | ((self.retain_handling as u8) << 4)
    }

    pub fn from_byte(byte: u8) -> Option<Self> {
        Some(Self {
            qos: QoS::from_level(byte & 3)?,
            no_local: byte & Self::NO_LOCAL != 0,
            retain_as_published: byte & Self::RETAIN_AS_PUBLISHED != 0,
            retain_handling: match byte >> 4 {
                0 => RetainHandling::Always,
                1 => RetainHandling::IfNew,
                2 => RetainHandling::Never,
                _ => return None,
            },
        })
    }
}

impl From<QoS> for SubscribeOptions {
    fn from(qos: QoS) -> Self {
        Self {
            qos,
            ..Self::default()
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Subscribe<'a> {
    pub packet_id: u16,
    pub identifier: Option<u32>,
    /// One or more valid filters, in which `$share/` and `$replay/` count as ordinary levels.
    pub filters: Vec<(&'a str, SubscribeOptions)>,
    pub user_properties: Vec<(&'a str, &'a str)>,
}

impl<'a> Subscribe<'a> {
    /// The value of the first user property called `name`.
    pub fn user_property(&self, name: &str) -> Option<&'a str> {
        let mut properties = self.user_properties.iter();
        properties.find_map(|&(found, value)| (found == name).then_some(value))
    }

    pub(super) fn decode(
        mut body: PacketReader<'a>,
        version: Version,
        window: &mut FilterWindow,
    ) -> Result<Self, Violation> {
        let mut subscribe = Self {
            packet_id: body.packet_id()?,
            ..Self::default()
        };
        properties::read(
            &mut body,
            version,
            PropertyContext::Subscribe,
            |property| match (property.id, property.value) {
                (SUBSCRIPTION_ID, Value::Number(id)) => subscribe.identifier = Some(id),
                (_, Value::Pair(name, value)) => subscribe.user_properties.push((name, value)),
                _ => {}
            },
        )?;
        subscribe.packet_id = window.read(body, subscribe.packet_id, |body| {
            let filter = read_filter(body)?;
            let options = match (version, body.u8()?) {
                (Version::V5, byte) => SubscribeOptions::from_byte(byte),
                (_, level) => QoS::from_level(level).map(SubscribeOptions::from),
            }
            .ok_or(Violation::malformed("a subscription's options are invalid"))?;
            if options.no_local && filter.starts_with("$share/") {
                return Err(Violation::protocol("a shared subscription has No Local"));
            }
            subscribe.filters.push((filter, options));
            Ok(())
        })?;
        Ok(subscribe)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unsubscribe<'a> {
    pub packet_id: u16,
    pub filters: Vec<&'a str>,
}

impl<'a> Unsubscribe<'a> {
    pub(super) fn decode(
        mut body: PacketReader<'a>,
        version: Version,
        window: &mut FilterWindow,
    ) -> Result<Self, Violation> {
        let packet_id = body.packet_id()?;
        properties::read(&mut body, version, PropertyContext::Unsubscribe, |_| {})?;
        let mut filters = Vec::new();
        let packet_id = window.read(body, packet_id, |body| {
            read_filter(body).map(|filter| filters.push(filter))
        })?;
        Ok(Self { packet_id, filters })
    }
}

fn read_filter<'a>(body: &mut PacketReader<'a>) -> Result<&'a str, Violation> {
    let filter = body.utf8()?;
    topic::validate_filter(filter)
        .map_err(|error| Violation::topic(Reason::TOPIC_FILTER_INVALID, error))?;
    Ok(filter)
}
