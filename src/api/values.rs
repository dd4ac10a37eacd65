//! The types of fields that several ops share. Their comments are also the API's description.
//!
//! A number may be sent as a string, and a name as a whole number. The schemas give the usual form.

use std::fmt::{self, Display};
use std::marker::PhantomData;
use std::ops::RangeInclusive;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::de::{DeserializeOwned, Error as _, IgnoredAny, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::Action;
use super::fields::{read_value, unquote};
use crate::mqtt::position::Position;
use crate::mqtt::{QoS, topic};
use crate::store::{self, Json, KeyError, MAX_KEY_LEN, Name, Op, Paging, Watch};

const DEFAULT_LIMIT: usize = 1000;
const DEFAULT_WAIT_MS: u64 = 60_000;
/// The longest lease, which is ten years.
const MAX_LEASE_SECONDS: u32 = 315_360_000;

fn convert<'de, D: Deserializer<'de>, T>(
    input: D,
    expected: impl Display,
    read: impl FnOnce(&'de str) -> Option<T>,
) -> Result<T, D::Error> {
    read(<&RawValue>::deserialize(input)?.get()).ok_or_else(|| D::Error::custom(expected))
}

/// Parses a number, or a string that holds one.
fn number<T: FromStr>(raw: &str) -> Option<T> {
    unquote(raw).as_deref().unwrap_or(raw).parse().ok()
}

pub(super) fn whole<'de, D: Deserializer<'de>, T: FromStr + PartialOrd + Display>(
    input: D,
    range: RangeInclusive<T>,
) -> Result<T, D::Error> {
    let (least, most) = (range.start(), range.end());
    let expected = format_args!("must be a whole number from {least} to {most}");
    convert(input, expected, |raw| {
        number(raw).filter(|it| range.contains(it))
    })
}

#[derive(Clone, Copy, JsonSchema)]
#[schemars(inline, extend("minimum" = MIN, "maximum" = MAX))]
pub(super) struct Whole<const MIN: u64 = 0, const MAX: u64 = { u64::MAX }>(pub u64);

impl<'de, const MIN: u64, const MAX: u64> Deserialize<'de> for Whole<MIN, MAX> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        whole(input, MIN..=MAX).map(Self)
    }
}

impl<const MIN: u64, const MAX: u64> From<Whole<MIN, MAX>> for u64 {
    fn from(whole: Whole<MIN, MAX>) -> Self {
        whole.0
    }
}

/// The most items in this page: 1,000 by default.
#[derive(Deserialize, JsonSchema)]
#[serde(transparent)]
pub(super) struct PageLimit(Whole<1, 10_000>);

pub(super) fn page_limit(limit: Option<PageLimit>) -> usize {
    limit.map_or(DEFAULT_LIMIT, |PageLimit(Whole(limit))| limit as usize)
}

pub(super) fn paging<const MAX: usize>(
    after: Option<ShortText<MAX>>,
    limit: Option<PageLimit>,
) -> Paging {
    Paging {
        after: after.map(|it| it.0),
        limit: page_limit(limit),
    }
}

/// Longer payloads are cut to this many bytes.
#[derive(Deserialize, JsonSchema)]
#[serde(transparent)]
pub(super) struct MaxPayload(Whole<0, { u32::MAX as u64 }>);

impl From<MaxPayload> for usize {
    fn from(MaxPayload(Whole(len)): MaxPayload) -> Self {
        len as usize
    }
}

/// The quality of service: 1 by default.
#[derive(Deserialize, JsonSchema)]
#[serde(transparent)]
pub(super) struct QosLevel(Whole<0, 2>);

pub(super) fn qos(level: Option<QosLevel>) -> QoS {
    let given = level.and_then(|QosLevel(Whole(level))| QoS::from_level(level as u8));
    given.unwrap_or(QoS::AtLeastOnce)
}

#[derive(Clone, Copy, JsonSchema)]
#[schemars(inline, with = "f64", extend("minimum" = 0, "maximum" = MAX))]
pub(super) struct Seconds<const MAX: u32 = MAX_LEASE_SECONDS> {
    pub ms: u64,
}

impl<'de, const MAX: u32> Deserialize<'de> for Seconds<MAX> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let expected = format_args!("must be a number of seconds from 0 to {MAX}");
        convert(input, expected, |raw| {
            let seconds = number(raw).filter(|it| (0.0..=f64::from(MAX)).contains(it))?;
            // Nothing that is positive becomes 0.
            let ms = ((seconds * 1000.0).round() as u64).max(u64::from(seconds > 0.0));
            Some(Self { ms })
        })
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(try_from = "Seconds")]
#[schemars(inline, with = "Seconds", extend("exclusiveMinimum" = 0))]
pub(super) struct Lifetime {
    pub ms: u64,
}

impl TryFrom<Seconds> for Lifetime {
    type Error = &'static str;

    fn try_from(Seconds { ms }: Seconds) -> Result<Self, Self::Error> {
        (ms > 0)
            .then_some(Self { ms })
            .ok_or("must be more than 0 seconds")
    }
}

/// The longest wait in seconds: 60 by default.
#[derive(Deserialize, JsonSchema)]
#[serde(transparent)]
pub(super) struct WaitTimeout(Seconds<3600>);

/// Makes the action that runs `op`, after a wait if there is something to `watch`.
pub(super) fn after_wait(watch: Option<Watch>, timeout: Option<WaitTimeout>, op: Op) -> Action {
    let timeout = timeout.map_or(DEFAULT_WAIT_MS, |it| it.0.ms);
    match watch {
        Some(watch) => Action::Wait { op, watch, timeout },
        None => Action::Store(op),
    }
}

#[derive(JsonSchema)]
#[schemars(inline)]
pub(super) struct LooseText(pub String);

impl<'de> Deserialize<'de> for LooseText {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        convert(input, "must be a string or a whole number", |raw| {
            let mut digits = raw.trim_start_matches('-').bytes();
            match digits.all(|byte| byte.is_ascii_digit()) {
                true => Some(Self(raw.into())),
                false => unquote(raw).map(|text| Self(text.into())),
            }
        })
    }
}

impl From<LooseText> for String {
    fn from(text: LooseText) -> Self {
        text.0
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(try_from = "LooseText")]
#[schemars(inline, with = "LooseText", extend("maxLength" = MAX))]
pub(super) struct ShortText<const MAX: usize = { topic::MAX_LEN }>(pub String);

impl<const MAX: usize> TryFrom<LooseText> for ShortText<MAX> {
    type Error = String;

    fn try_from(LooseText(text): LooseText) -> Result<Self, String> {
        match text.len() <= MAX {
            true => Ok(Self(text)),
            false => Err(format!("cannot be longer than {MAX} bytes")),
        }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(try_from = "LooseText")]
#[schemars(inline, with = "LooseText", extend("minLength" = 1, "maxLength" = MAX_KEY_LEN))]
pub(super) struct Label(pub String);

impl TryFrom<LooseText> for Label {
    type Error = KeyError;

    fn try_from(LooseText(text): LooseText) -> Result<Self, KeyError> {
        match text.len() {
            0 => Err(KeyError::Empty),
            1..=MAX_KEY_LEN => Ok(Self(text)),
            _ => Err(KeyError::TooLong),
        }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(try_from = "LooseText")]
#[schemars(inline, with = "LooseText", extend("pattern" = "^[^$/+#][^/+#]*$", "maxLength" = MAX_KEY_LEN))]
pub(super) struct NameText(pub Name);

impl TryFrom<LooseText> for NameText {
    type Error = KeyError;

    fn try_from(text: LooseText) -> Result<Self, KeyError> {
        Name::new(&text.0).map(Self)
    }
}

/// An MQTT topic filter.
#[derive(Deserialize, JsonSchema)]
#[serde(try_from = "LooseText")]
#[schemars(inline, with = "LooseText", extend("minLength" = 1, "examples" = ["sensor/#"]))]
pub(super) struct FilterText(pub String);

impl TryFrom<LooseText> for FilterText {
    type Error = String;

    fn try_from(LooseText(text): LooseText) -> Result<Self, String> {
        topic::validate_filter(&text).map_err(|why| format!("is not valid: {why}"))?;
        Ok(Self(text))
    }
}

/// A place in history: `earliest`, `latest`, an offset, an RFC 3339 time, a date, an age such as
/// `1h30m`, or a count such as `last-50`.
#[derive(Deserialize, JsonSchema)]
#[serde(try_from = "Label")]
#[schemars(inline, with = "Label", extend("examples" = ["15m", "earliest"]))]
pub(super) struct PositionText {
    pub position: Position,
    pub text: String,
}

impl TryFrom<Label> for PositionText {
    type Error = String;

    fn try_from(Label(text): Label) -> Result<Self, String> {
        let position = text.parse().map_err(|why| format!("is not valid: {why}"))?;
        Ok(Self { position, text })
    }
}

pub(super) fn position_or(given: Option<PositionText>, default: Position) -> Position {
    given.map_or(default, |it| it.position)
}

#[derive(Deserialize, JsonSchema)]
#[serde(transparent)]
pub(super) struct AnyJson(#[schemars(with = "serde_json::Value")] Box<RawValue>);

impl AnyJson {
    pub fn get(&self) -> &str {
        self.0.get()
    }

    /// Checks it as a value to store. An error calls it `name`.
    pub fn checked(self, name: &str) -> store::Result<Json> {
        Json::new(&self.0, name)
    }

    /// Reads an optional field in which `null` is a value.
    pub fn given<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Self>, D::Error> {
        Self::deserialize(input).map(Some)
    }
}

// It keeps one item more than `MAX`, which bounds its memory and still shows that it is too long.
#[derive(JsonSchema)]
#[schemars(inline, with = "Vec<T>", bound = "T: JsonSchema", extend("maxItems" = MAX))]
pub(super) struct Items<T, const MAX: usize>(pub Vec<Box<RawValue>>, PhantomData<T>);

impl<T, const MAX: usize> Default for Items<T, MAX> {
    fn default() -> Self {
        Self(Vec::new(), PhantomData)
    }
}

impl<T: DeserializeOwned, const MAX: usize> Items<T, MAX> {
    /// Reads each item. An error calls the list `name`.
    pub fn read(self, name: &str) -> store::Result<Vec<T>> {
        let items = self.0.iter().enumerate();
        items
            .map(|(index, raw)| read_value(format_args!("{name}[{index}]"), raw))
            .collect()
    }
}

impl<'de, T, const MAX: usize> Deserialize<'de> for Items<T, MAX> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        convert(input, "must be a list", |raw| {
            let mut parser = serde_json::Deserializer::from_str(raw);
            parser.deserialize_seq(Self::default()).ok()
        })
    }
}

impl<'de, T, const MAX: usize> Visitor<'de> for Items<T, MAX> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        while self.0.len() <= MAX {
            let Some(item) = list.next_element()? else {
                return Ok(self);
            };
            self.0.push(item);
        }
        while list.next_element::<IgnoredAny>()?.is_some() {}
        Ok(self)
    }
}
