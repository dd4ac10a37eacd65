//! Strict reading of a request's JSON object into its type, with errors that name the field.
//!
//! `serde_json` alone would quote users' values in its errors, passwords included, and could not
//! find `replyTo` in a request that it refuses.

use std::borrow::Cow;
use std::fmt::{self, Display};

use serde::de::{
    self, DeserializeOwned, DeserializeSeed, Deserializer, Error as _, IntoDeserializer, MapAccess,
    Visitor,
};
use serde::{Deserialize, forward_to_deserialize_any};
use serde_json::value::RawValue;

use crate::store::{Code, Error, Result};

/// No op takes this many members, so a larger object is refused for an unknown one.
const MAX_MEMBERS: usize = 32;

/// The members of an object that have not been read yet.
#[derive(Default)]
pub(super) struct Fields<'a> {
    members: Vec<(Cow<'a, str>, &'a RawValue)>,
    /// What an error calls the object.
    kind: &'static str,
    /// The fields of the type that the object was last read as.
    expected: &'static [&'static str],
}

impl<'a> Fields<'a> {
    pub fn parse(payload: &'a [u8]) -> Result<Self> {
        match without_bom(payload) {
            blank if blank.trim_ascii().is_empty() => Ok(Self::default()),
            json => serde_json::from_slice(json)
                .map_err(|error| not_json("the request is not a JSON object", &error)),
        }
    }

    /// Splits an object that is nested in the request.
    pub fn nested(raw: &'a RawValue) -> Result<Self> {
        serde_json::from_str(raw.get())
            .map_err(|_| Code::BadRequest.because("must be a JSON object"))
    }

    /// Reads all members as the fields of a `T`. An error calls the object `kind`.
    pub fn read<T: DeserializeOwned>(&mut self, kind: &'static str) -> Result<T> {
        self.kind = kind;
        T::deserialize(self)
    }

    pub fn expected(&self) -> &'static [&'static str] {
        self.expected
    }

    /// Removes one member, and gives its JSON.
    pub fn take(&mut self, name: &str) -> Option<&'a RawValue> {
        let index = self.members.iter().position(|(found, _)| found == name)?;
        Some(self.members.remove(index).1)
    }

    /// Removes one member, which must be a string if it is given.
    pub fn take_text(&mut self, name: &str) -> Result<Option<String>> {
        self.take(name)
            .map_or(Ok(None), |raw| read_value(name, raw))
    }

    /// A member's JSON, which is left to be read.
    pub fn peek(&self, name: &str) -> Option<&'a str> {
        self.members().find(|it| it.0 == name).map(|it| it.1)
    }

    /// Each member's name and JSON.
    pub fn members(&self) -> impl Iterator<Item = (&str, &'a str)> {
        self.members.iter().map(|(name, raw)| (&**name, raw.get()))
    }

    /// An unknown field is reported before a missing one, as it is usually that one misspelt.
    fn refuse_unexpected(&self) -> Result<()> {
        for (index, (name, _)) in self.members.iter().enumerate() {
            if !self.expected.contains(&&**name) {
                let takes = match self.expected {
                    [] => "none".to_owned(),
                    expected => expected.join(", "),
                };
                let (name, kind) = (excerpt(name), self.kind);
                let why = format!("unexpected field {name:?}: {kind} takes {takes}");
                return Err(Code::BadRequest.because(why));
            }
            if self.members[..index]
                .iter()
                .any(|(earlier, _)| earlier == name)
            {
                return Err(invalid(name, "is given twice"));
            }
        }
        Ok(())
    }
}

/// Reads one JSON value, which an error calls `name`.
pub(super) fn read_value<T: DeserializeOwned>(name: impl Display, raw: &RawValue) -> Result<T> {
    T::deserialize(FieldValue(raw)).map_err(|why| invalid(name, why))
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

pub(super) fn invalid(name: impl Display, why: impl Display) -> Error {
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
    fn deserialize<D: Deserializer<'de>>(input: D) -> std::result::Result<Self, D::Error> {
        input.deserialize_map(Self::default())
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
            if self.members.len() < MAX_MEMBERS * if is_address { 2 } else { 1 } {
                self.members.push((name, value));
            }
        }
        Ok(self)
    }
}

impl de::Error for Error {
    fn custom<T: Display>(why: T) -> Self {
        Code::BadRequest.because(why.to_string())
    }

    fn missing_field(name: &'static str) -> Self {
        invalid(name, "is required")
    }
}

impl<'de> Deserializer<'de> for &mut Fields<'de> {
    type Error = Error;

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        expected: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        self.expected = expected;
        self.deserialize_any(visitor)
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.refuse_unexpected()?;
        visitor.visit_map(self)
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}

impl<'de> MapAccess<'de> for Fields<'de> {
    type Error = Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>> {
        let name = self.members.first().map(|(name, _)| &**name);
        name.map(|name| seed.deserialize(name.into_deserializer()))
            .transpose()
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value> {
        let (name, raw) = self.members.remove(0);
        seed.deserialize(FieldValue(raw))
            .map_err(|why| match raw.get() {
                "null" => invalid(&name, "is required"),
                _ => invalid(&name, why),
            })
    }
}

/// Reads the value of a field. Its errors are what follows the field's name in a sentence.
struct FieldValue<'a>(&'a RawValue);

impl<'de> Deserializer<'de> for FieldValue<'de> {
    type Error = serde_json::Error;

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> serde_json::Result<V::Value> {
        match self.0.get() {
            "null" => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> serde_json::Result<V::Value> {
        let flag = self.0.get().parse();
        visitor.visit_bool(flag.map_err(|_| Self::Error::custom("must be true or false"))?)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> serde_json::Result<V::Value> {
        let text = unquote(self.0.get()).ok_or_else(|| Self::Error::custom("must be a string"))?;
        visitor.visit_string(text.into_owned())
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        choices: &'static [&'static str],
        visitor: V,
    ) -> serde_json::Result<V::Value> {
        let chosen = unquote(self.0.get()).filter(|text| choices.contains(&&**text));
        let expected = || Self::Error::custom(format_args!("must be {}", choices.join(" or ")));
        visitor.visit_enum(chosen.ok_or_else(expected)?.into_deserializer())
    }

    /// The types in `values` come this way, to ask for the `RawValue`.
    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> serde_json::Result<V::Value> {
        self.0.deserialize_newtype_struct(name, visitor)
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> serde_json::Result<V::Value> {
        self.0.deserialize_any(visitor)
    }

    forward_to_deserialize_any! {
        i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str bytes byte_buf unit unit_struct seq tuple
        tuple_struct map struct identifier ignored_any
    }
}
