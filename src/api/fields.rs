//! Strict reading of one JSON object, with errors that name the field.

use std::borrow::Cow;
use std::fmt::{self, Display};
use std::ops::RangeInclusive;
use std::str::FromStr;

use serde::Deserialize;
use serde::de::{Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::Action;
use crate::mqtt::QoS;
use crate::store::{Code, Error, Json, KeyError, MAX_KEY_LEN, Name, Op, Paging, Result, Watch};

/// No op takes this many members, so a larger object is refused for an unknown one.
const MAX_MEMBERS: usize = 32;
const DEFAULT_LIMIT: usize = 1000;
const MAX_LIMIT: usize = 10_000;
const DEFAULT_WAIT_MS: u64 = 60_000;
const MAX_WAIT_SECONDS: u32 = 3600;
/// The longest lease, which is ten years.
const MAX_LEASE_SECONDS: u32 = 315_360_000;

/// The fields whose values the broker's log may show. It gets only the name of any other, so a new
/// field is secret until it is listed here.
const LOGGED_FIELDS: &str = "acl admin after clientId disabled dryRun filter from generatePassword \
    group limit maxDeliveries name online orderBy qos roles search sha to";
const MAX_LOGGED_LEN: usize = 512;

/// The members of an object that have not been read yet. A getter gives `None` for one that is
/// missing or `null`, except where `null` is a value.
pub(super) struct Fields<'a>(Vec<(Cow<'a, str>, &'a RawValue)>);

impl<'a> Fields<'a> {
    pub fn parse(payload: &'a [u8]) -> Result<Self> {
        match without_bom(payload) {
            blank if blank.trim_ascii().is_empty() => Ok(Self(Vec::new())),
            json => serde_json::from_slice(json)
                .map_err(|error| not_json("the request is not a JSON object", &error)),
        }
    }

    /// Reads an object that is nested in the request.
    pub fn nested(raw: &'a RawValue) -> Result<Self> {
        serde_json::from_str(raw.get())
            .map_err(|_| Code::BadRequest.because("must be a JSON object"))
    }

    /// Refuses any member that is not `allowed`. `what` names the kind of object in the error.
    pub fn allow_only(&self, what: &str, allowed: &[&str]) -> Result<()> {
        for (index, (name, _)) in self.0.iter().enumerate() {
            if !allowed.contains(&&**name) {
                let takes = if allowed.is_empty() {
                    "none".to_owned()
                } else {
                    allowed.join(", ")
                };
                let name = excerpt(name);
                return Err(Code::BadRequest
                    .because(format!("unexpected field {name:?}: {what} takes {takes}")));
            }
            if self.0[..index].iter().any(|(earlier, _)| earlier == name) {
                return Err(invalid(name, "is given twice"));
            }
        }
        Ok(())
    }

    /// The unread members as `name=value`, for the broker's log.
    pub fn summary(&self) -> Box<str> {
        let members = self.0.iter().map(|(name, value)| {
            match (LOGGED_FIELDS.split(' ').any(|it| it == name), value.get()) {
                (true, json) if json.len() > MAX_LOGGED_LEN => {
                    format!(
                        "{name}={}...",
                        &json[..json.floor_char_boundary(MAX_LOGGED_LEN)]
                    )
                }
                (true, json) => format!("{name}={json}"),
                (false, _) => format!("{}=(not shown)", excerpt(name)),
            }
        });
        Vec::from_iter(members).join(" ").into()
    }

    /// Reads a field with `get`, and fails if it is missing.
    pub fn need<T>(
        &mut self,
        name: &str,
        get: impl FnOnce(&mut Self, &str) -> Result<Option<T>>,
    ) -> Result<T> {
        get(self, name)?.ok_or_else(|| invalid(name, "is required"))
    }

    /// Reads any JSON value, `null` included.
    pub fn json(&mut self, name: &str) -> Result<Option<Json>> {
        self.take(name).map(|raw| Json::new(raw, name)).transpose()
    }

    /// Reads a value as it was written.
    pub fn raw(&mut self, name: &str) -> Option<&'a str> {
        self.take(name)
            .map(RawValue::get)
            .filter(|raw| *raw != "null")
    }

    /// A value as it was written, `null` included. It is left to be read.
    pub fn peek(&self, name: &str) -> Option<&'a str> {
        self.members().find(|it| it.0 == name).map(|it| it.1)
    }

    pub fn members(&self) -> impl Iterator<Item = (&str, &'a str)> {
        self.0.iter().map(|(name, raw)| (&**name, raw.get()))
    }

    pub fn flag(&mut self, name: &str) -> Result<Option<bool>> {
        self.convert(name, "must be true or false", |raw| raw.parse().ok())
    }

    pub fn text(&mut self, name: &str) -> Result<Option<String>> {
        self.convert(name, "must be a string", |raw| {
            serde_json::from_str(raw).ok()
        })
    }

    /// Reads a string, or a whole number as its digits.
    pub fn word(&mut self, name: &str) -> Result<Option<Cow<'a, str>>> {
        self.convert(name, "must be a string or a whole number", |raw| {
            let is_whole = raw
                .trim_start_matches('-')
                .bytes()
                .all(|byte| byte.is_ascii_digit());
            if is_whole {
                Some(raw.into())
            } else {
                unquote(raw)
            }
        })
    }

    /// Reads a string or number, which `check` turns into a key or a name.
    pub fn checked<T>(
        &mut self,
        name: &str,
        check: impl FnOnce(&str) -> std::result::Result<T, KeyError>,
    ) -> Result<Option<T>> {
        self.word(name)?
            .map(|word| check(&word).map_err(|why| invalid(name, why)))
            .transpose()
    }

    pub fn name(&mut self, name: &str) -> Result<Option<Name>> {
        self.checked(name, Name::new)
    }

    /// Reads a string or number that is stored and compared, but is no part of a topic.
    pub fn label(&mut self, name: &str) -> Result<Option<String>> {
        self.checked(name, |text| match text.len() {
            0 => Err(KeyError::Empty),
            1..=MAX_KEY_LEN => Ok(text.to_owned()),
            _ => Err(KeyError::TooLong),
        })
    }

    pub fn integer<T: FromStr + PartialOrd + Display>(
        &mut self,
        name: &str,
        range: RangeInclusive<T>,
    ) -> Result<Option<T>> {
        let expected = format_args!(
            "must be a whole number from {} to {}",
            range.start(),
            range.end()
        );
        self.convert(name, expected, |raw| {
            number(raw).filter(|number| range.contains(number))
        })
    }

    /// Reads a version or a revision.
    pub fn counter(&mut self, name: &str) -> Result<Option<u64>> {
        self.integer(name, 0..=u64::MAX)
    }

    pub fn qos(&mut self) -> Result<QoS> {
        Ok(self
            .integer("qos", 0..=2)?
            .and_then(QoS::from_level)
            .unwrap_or(QoS::AtLeastOnce))
    }

    pub fn limit(&mut self) -> Result<usize> {
        Ok(self
            .integer("limit", 1..=MAX_LIMIT)?
            .unwrap_or(DEFAULT_LIMIT))
    }

    /// Reads a list's paging. `max_len` bounds `after`, which a waiting request keeps in memory.
    pub fn paging(&mut self, max_len: usize) -> Result<Paging> {
        let after = self.word("after")?;
        if after.as_ref().is_some_and(|after| after.len() > max_len) {
            let why = format_args!("cannot be longer than {max_len} bytes");
            return Err(invalid("after", why));
        }
        Ok(Paging {
            after: after.map(Cow::into_owned),
            limit: self.limit()?,
        })
    }

    /// Reads how long something lasts, and returns it in milliseconds.
    pub fn lifetime(&mut self, name: &str) -> Result<Option<u64>> {
        match self.duration(name, MAX_LEASE_SECONDS)? {
            Some(0) => Err(invalid(name, "must be more than 0 seconds")),
            lifetime => Ok(lifetime),
        }
    }

    pub fn grace(&mut self) -> Result<Option<u64>> {
        self.duration("grace", MAX_LEASE_SECONDS)
    }

    /// Makes the action that runs `op`, at once or after a wait that `waitTimeout` bounds.
    pub fn after_wait(&mut self, watch: Option<Watch>, op: Op) -> Result<Action> {
        let timeout = self
            .duration("waitTimeout", MAX_WAIT_SECONDS)?
            .unwrap_or(DEFAULT_WAIT_MS);
        Ok(match watch {
            Some(watch) => Action::Wait { op, watch, timeout },
            None => Action::Store(op),
        })
    }

    /// Reads at most `max + 1` items of an array, so that the caller can tell if it is too long.
    pub fn list(&mut self, name: &str, max: usize) -> Result<Vec<&'a RawValue>> {
        let read = |raw| {
            serde_json::Deserializer::from_str(raw)
                .deserialize_seq(FirstItems(max + 1))
                .ok()
        };
        Ok(self
            .convert(name, "must be a list", read)?
            .unwrap_or_default())
    }

    /// Reads seconds, and returns milliseconds. It rounds up, so nothing positive becomes 0.
    fn duration(&mut self, name: &str, max_seconds: u32) -> Result<Option<u64>> {
        self.convert(
            name,
            format_args!("must be a number of seconds from 0 to {max_seconds}"),
            |raw| {
                let seconds = number::<f64>(raw)
                    .filter(|seconds| (0.0..=f64::from(max_seconds)).contains(seconds))?;
                Some(((seconds * 1000.0).round() as u64).max(u64::from(seconds > 0.0)))
            },
        )
    }

    fn convert<T>(
        &mut self,
        name: &str,
        expected: impl Display,
        read: impl FnOnce(&'a str) -> Option<T>,
    ) -> Result<Option<T>> {
        let raw = self.raw(name);
        raw.map(|raw| read(raw).ok_or_else(|| invalid(name, expected)))
            .transpose()
    }

    fn take(&mut self, name: &str) -> Option<&'a RawValue> {
        let index = self.0.iter().position(|(found, _)| found == name)?;
        Some(self.0.remove(index).1)
    }
}

/// Parses a body that is one JSON value.
pub(super) fn parse_value(body: &[u8]) -> Result<&RawValue> {
    serde_json::from_slice(without_bom(body)).map_err(|error| {
        not_json(
            "the body, which is the value, is not JSON (a string needs its quotes)",
            &error,
        )
    })
}

pub(super) fn invalid(name: &str, why: impl Display) -> Error {
    Code::BadRequest.because(format!("{name} {why}"))
}

/// Enough of a user's text to recognise it in an error.
pub fn excerpt(text: &str) -> &str {
    &text[..text.floor_char_boundary(80)]
}

/// Says where the trouble is. `serde_json`'s own message may quote the whole request.
fn not_json(what: &str, error: &serde_json::Error) -> Error {
    Code::BadRequest.because(if error.is_data() {
        what.to_owned()
    } else {
        format!("{what}: {error}")
    })
}

pub(super) fn without_bom(json: &[u8]) -> &[u8] {
    json.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(json)
}

/// Parses a number, or a string that holds one.
fn number<T: FromStr>(raw: &str) -> Option<T> {
    unquote(raw).as_deref().unwrap_or(raw).parse().ok()
}

/// A string's text, which is copied only if it has escapes.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

pub(super) fn unquote(raw: &str) -> Option<Cow<'_, str>> {
    raw.starts_with('"')
        .then(|| serde_json::from_str(raw).ok())
        .flatten()
        .map(|Text(text)| text)
}

impl<'de> Deserialize<'de> for Fields<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        deserializer.deserialize_map(Fields(Vec::with_capacity(8)))
    }
}

impl<'de> Visitor<'de> for Fields<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> std::result::Result<Self, A::Error> {
        while let Some((Text(name), value)) = map.next_entry()? {
            // These two are always kept, so that even a refusal can be sent to the caller.
            let is_address = name == "replyTo" || name == "requestId";
            if self.0.len() < MAX_MEMBERS * if is_address { 2 } else { 1 } {
                self.0.push((name, value));
            }
        }
        Ok(self)
    }
}

struct FirstItems(usize);

impl<'de> Visitor<'de> for FirstItems {
    type Value = Vec<&'de RawValue>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(
        self,
        mut list: A,
    ) -> std::result::Result<Self::Value, A::Error> {
        let mut items = Vec::new();
        while items.len() < self.0 {
            let Some(item) = list.next_element()? else {
                return Ok(items);
            };
            items.push(item);
        }
        while list.next_element::<IgnoredAny>()?.is_some() {}
        Ok(items)
    }
}
