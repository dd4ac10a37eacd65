//! JSON values kept as text, so that numbers, escapes and member order come back as they were sent.
//!
//! `serde_json` checks the syntax on the way in. Comparing and merging then work on a tree of
//! slices of the text, as `serde_json::Value` would respell numbers and strings.

use std::borrow::Cow;
use std::collections::BTreeMap;

use bytes::Bytes;

use serde_json::value::RawValue;

use super::{Code, Result};

/// The largest value in bytes, without the white space between its tokens.
pub const MAX_VALUE_LEN: usize = 1 << 20;
/// How many arrays and objects may enclose each other.
pub const MAX_DEPTH: usize = 64;

/// Valid JSON within the limits above, with no white space between tokens.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Json(Bytes);

impl Json {
    pub const NULL: Self = Self(Bytes::from_static(b"null"));

    /// Checks and compacts a value. `field` names it in an error.
    pub fn new(raw: &RawValue, field: &str) -> Result<Self> {
        let mut rest = raw.get().as_bytes();
        let mut text = Vec::with_capacity(rest.len().min(MAX_VALUE_LEN));
        let mut depth = 0;
        while let Some(&first) = rest.first() {
            let token = take(
                &mut rest,
                |rest| if first == b'"' { string_len(rest) } else { 1 },
            );
            match first {
                b' ' | b'\t' | b'\r' | b'\n' => continue,
                b'[' | b'{' => depth += 1,
                b']' | b'}' => depth -= 1,
                _ => {}
            }
            if depth > MAX_DEPTH {
                return Err(
                    Code::TooLarge.because(format!("{field} is more than {MAX_DEPTH} levels deep"))
                );
            }
            if text.len() + token.len() > MAX_VALUE_LEN {
                return Err(Code::TooLarge.because(format!("{field} is larger than 1 MiB")));
            }
            text.extend_from_slice(token);
        }
        Ok(Self(text.into()))
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

/// A parsed value. Strings and names keep their quotes and escapes.
#[derive(Debug)]
pub(super) enum JsonNode<'a> {
    Scalar(&'a [u8]),
    Array(Vec<JsonNode<'a>>),
    Object(Vec<(&'a [u8], JsonNode<'a>)>),
}

impl<'a> JsonNode<'a> {
    /// Parses text that was once a [`Json`], or that the store wrote itself.
    pub fn parse(mut text: &'a [u8]) -> Self {
        Self::read(&mut text)
    }

    fn read(rest: &mut &'a [u8]) -> Self {
        match rest.first() {
            Some(b'[') => Self::Array(read_items(rest, Self::read)),
            Some(b'{') => Self::Object(read_items(rest, |rest| {
                let name = take(rest, string_len);
                take(rest, |_| ":".len());
                (name, Self::read(rest))
            })),
            Some(b'"') => Self::Scalar(take(rest, string_len)),
            _ => Self::Scalar(take(rest, |rest| {
                rest.iter().take_while(|b| !b",]}".contains(b)).count()
            })),
        }
    }

    /// A member of an object. Of two with one name the later counts, as in most parsers.
    pub fn member(&self, name: &str) -> Option<&Self> {
        let Self::Object(members) = self else {
            return None;
        };
        let found = members
            .iter()
            .rfind(|(quoted, _)| *unquote(quoted) == *name.as_bytes());
        found.map(|(_, value)| value)
    }

    /// Whether a member of an object is the string `text`.
    pub fn member_is(&self, name: &str, text: &str) -> bool {
        matches!(self.member(name), Some(Self::Scalar(quoted @ [b'"', ..])) if *unquote(quoted) == *text.as_bytes())
    }

    /// Whether both mean the same: numbers by value, strings unescaped, members in any order.
    pub fn equals(&self, other: &JsonNode<'_>) -> bool {
        match (self, other) {
            (Self::Scalar(a), JsonNode::Scalar(b)) => match (a.first(), b.first()) {
                (Some(b'"'), Some(b'"')) => unquote(a) == unquote(b),
                (Some(b'-' | b'0'..=b'9'), Some(b'-' | b'0'..=b'9')) => a == b || same_number(a, b),
                _ => a == b,
            },
            (Self::Array(a), JsonNode::Array(b)) => {
                a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.equals(b))
            }
            (Self::Object(a), JsonNode::Object(b)) => {
                let (a, b) = (by_name(a), by_name(b));
                a.len() == b.len() && a.iter().zip(&b).all(|(a, b)| a.0 == b.0 && a.1.equals(b.1))
            }
            _ => false,
        }
    }

    /// Applies an RFC 7396 merge patch. Members keep their places, and new ones go last.
    pub fn merge(target: Option<Self>, patch: Self) -> Self {
        let Self::Object(changes) = patch else {
            return patch;
        };
        let old = match target {
            Some(Self::Object(members)) => members,
            _ => Vec::new(),
        };
        let mut places = BTreeMap::new();
        let mut members = Vec::with_capacity(old.len());
        let old = old.into_iter().map(|member| (member, false));
        for ((name, value), is_change) in
            old.chain(changes.into_iter().map(|member| (member, true)))
        {
            let place = *places.entry(unquote(name)).or_insert_with(|| {
                members.push((name, None));
                members.len() - 1
            });
            let slot = &mut members[place].1;
            *slot = match value {
                value if !is_change => Some(value),
                Self::Scalar(b"null") => None,
                change => Some(Self::merge(slot.take(), change)),
            };
        }
        Self::Object(
            members
                .into_iter()
                .filter_map(|(name, value)| Some((name, value?)))
                .collect(),
        )
    }

    fn write(&self, out: &mut Vec<u8>) {
        match self {
            Self::Scalar(text) => out.extend_from_slice(text),
            Self::Array(items) => join(out, *b"[]", items, |out, item| item.write(out)),
            Self::Object(members) => join(out, *b"{}", members, |out, (name, value)| {
                out.extend_from_slice(name);
                out.push(b':');
                value.write(out);
            }),
        }
    }
}

/// The text of `target` with a merge patch applied.
pub(super) fn merged(target: Option<&[u8]>, patch: &[u8]) -> Vec<u8> {
    let mut out = Vec::with_capacity(target.map_or(0, <[u8]>::len) + patch.len());
    JsonNode::merge(target.map(JsonNode::parse), JsonNode::parse(patch)).write(&mut out);
    out
}

fn join<T>(
    out: &mut Vec<u8>,
    [open, close]: [u8; 2],
    items: impl IntoIterator<Item = T>,
    mut write: impl FnMut(&mut Vec<u8>, T),
) {
    out.push(open);
    for (index, item) in items.into_iter().enumerate() {
        if index > 0 {
            out.push(b',');
        }
        write(out, item);
    }
    out.push(close);
}

/// Reads the items between a pair of brackets.
fn read_items<'a, T>(rest: &mut &'a [u8], read: impl Fn(&mut &'a [u8]) -> T) -> Vec<T> {
    let mut items = Vec::new();
    while let b"[" | b"{" | b"," = take(rest, |_| 1) {
        if !matches!(rest.first(), Some(b']' | b'}')) {
            items.push(read(rest));
        }
    }
    items
}

fn take<'a>(rest: &mut &'a [u8], len: impl FnOnce(&[u8]) -> usize) -> &'a [u8] {
    let token;
    (token, *rest) = rest.split_at(len(rest).min(rest.len()));
    token
}

/// The length of the string that `text` starts with, quotes included.
fn string_len(text: &[u8]) -> usize {
    let mut at = 1;
    while let Some(&byte) = text.get(at) {
        at += if byte == b'\\' { 2 } else { 1 };
        if byte == b'"' {
            break;
        }
    }
    at
}

fn unquote(quoted: &[u8]) -> Cow<'_, [u8]> {
    match quoted {
        [_, plain @ .., _] if !plain.contains(&b'\\') => Cow::Borrowed(plain),
        // The string is read as bytes, so that half a surrogate pair is no error.
        _ => serde_json::from_slice::<Unescaped>(quoted)
            .map_or(Cow::Borrowed(quoted), |text| Cow::Owned(text.0)),
    }
}

struct Unescaped(Vec<u8>);

impl<'de> serde::Deserialize<'de> for Unescaped {
    fn deserialize<D: serde::Deserializer<'de>>(
        deserializer: D,
    ) -> std::result::Result<Self, D::Error> {
        struct Visitor;
        impl serde::de::Visitor<'_> for Visitor {
            type Value = Unescaped;

            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str("a string")
            }

            fn visit_bytes<E>(self, bytes: &[u8]) -> std::result::Result<Unescaped, E> {
                Ok(Unescaped(bytes.to_vec()))
            }
        }
        deserializer.deserialize_bytes(Visitor)
    }
}

fn by_name<'n, 'a>(
    members: &'n [(&'a [u8], JsonNode<'a>)],
) -> BTreeMap<Cow<'a, [u8]>, &'n JsonNode<'a>> {
    members
        .iter()
        .map(|(name, value)| (unquote(name), value))
        .collect()
}

/// Compares exactly, as going through `f64` would confuse large integers such as ids.
fn same_number(a: &[u8], b: &[u8]) -> bool {
    decimal(a).is_some_and(|a| Some(a) == decimal(b))
}

/// A number's sign, significant digits and power of ten, or `None` for an absurd exponent.
fn decimal(number: &[u8]) -> Option<(bool, String, i128)> {
    let number = str::from_utf8(number).ok()?;
    let (mantissa, exponent) = number.split_once(['e', 'E']).unwrap_or((number, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let all = [whole, fraction].concat();
    let digits = all.trim_start_matches(['-', '0']);
    let significant = digits.trim_end_matches('0');
    if significant.is_empty() {
        return Some((false, String::new(), 0));
    }
    let shift = (digits.len() - significant.len()) as i128 - fraction.len() as i128;
    let power = exponent.parse::<i128>().ok()?.checked_add(shift)?;
    Some((number.starts_with('-'), significant.to_owned(), power))
}
