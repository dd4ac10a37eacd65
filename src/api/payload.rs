//! The members and numbers in payloads that are JSON.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::fields::{unquote, without_bom};

/// Each level of a path may take a pass over the payload.
const MAX_PATH_DEPTH: usize = 16;

/// Says what is wrong with a path such as `a.b`, if anything is.
pub fn check_path(path: &str) -> Result<(), &'static str> {
    if path.split('.').any(str::is_empty) {
        Err("must name a JSON member, such as temp, or one inside another, such as a.b")
    } else if path.split('.').count() > MAX_PATH_DEPTH {
        Err("cannot go more than 16 members deep")
    } else {
        Ok(())
    }
}

/// The member of a payload at a path such as `a.b`. A member may also have dots in its own name. Of
/// two that fit, the later counts.
pub fn member<'a>(payload: &'a [u8], path: &str) -> Option<&'a RawValue> {
    member_of(str::from_utf8(without_bom(payload)).ok()?, path)
}

fn member_of<'a>(json: &'a str, path: &str) -> Option<&'a RawValue> {
    // Making the parser's error would cost more than parsing does.
    if !json.trim_ascii_start().starts_with('{') {
        return None;
    }
    let mut parser = serde_json::Deserializer::from_str(json);
    let found = parser.deserialize_map(MemberSearch(path)).ok()?;
    parser.end().ok().and(found)
}

/// The finite number that a payload is, or that its member at `path` is. It may be in a string.
#[inline]
pub fn number_in(payload: &[u8], path: Option<&str>) -> Option<f64> {
    let text = match path {
        Some(path) => member(payload, path)?.get(),
        None => str::from_utf8(without_bom(payload)).ok()?.trim_ascii(),
    };
    let number = (text.parse().ok()).or_else(|| unquote(text)?.trim_ascii().parse().ok());
    number.filter(|it: &f64| it.is_finite())
}

/// Goes through an object for the member at a path.
struct MemberSearch<'p>(&'p str);

impl<'de> Visitor<'de> for MemberSearch<'_> {
    type Value = Option<&'de RawValue>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut found = None;
        while let Some(rest) = map.next_key_seed(RestOfPath(self.0))? {
            match rest.map(|rest| (rest, rest.strip_prefix('.'))) {
                Some(("", _)) => found = Some(map.next_value()?),
                Some((_, Some(inner))) => {
                    found = member_of(map.next_value::<&RawValue>()?.get(), inner).or(found)
                }
                _ => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        Ok(found)
    }
}

/// Reads a member's name, and gives what follows it in a path that starts with it.
struct RestOfPath<'p>(&'p str);

impl<'de, 'p> DeserializeSeed<'de> for RestOfPath<'p> {
    type Value = Option<&'p str>;

    fn deserialize<D: Deserializer<'de>>(self, name: D) -> Result<Self::Value, D::Error> {
        name.deserialize_str(self)
    }
}

impl<'p> Visitor<'_> for RestOfPath<'p> {
    type Value = Option<&'p str>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a name")
    }

    fn visit_str<E>(self, name: &str) -> Result<Self::Value, E> {
        Ok(self.0.strip_prefix(name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_payload_is_a_number_bare_or_in_a_string() {
        for payload in [
            "21.5",
            " 21.5\r\n",
            "\"21.5\"",
            "\" 2.15e1\"",
            "\u{FEFF}+21.5",
        ] {
            assert_eq!(number_in(payload.as_bytes(), None), Some(21.5), "{payload}");
        }
        for payload in [
            "", "on", "true", "NaN", "\"inf\"", "1e999", "21.5 C", "[1]", "\"1", "0x10",
        ] {
            assert_eq!(number_in(payload.as_bytes(), None), None, "{payload}");
        }
    }

    #[test]
    fn a_path_goes_inside_objects() {
        for (payload, expected) in [
            (
                r#"{"x":{"b":1},"a":{"c":[{"b":2}],"b":3},"ab":4}"#,
                Some(3.0),
            ),
            (r#" {"\u0061" : {"b" : "-3"}} "#, Some(-3.0)),
            (r#"{"a.b":3}"#, Some(3.0)),
            (r#"{"a":{"b":1,"b":3}}"#, Some(3.0)),
            (r#"{"a":{"b":null}}"#, None),
            (r#"{"a":{"b":{"b":3}}}"#, None),
            (r#"{"a":3,"b":3}"#, None),
            (r#"{"a":{"b":3}"#, None),
            (r#"{"a":{"b":3}} x"#, None),
            ("3", None),
        ] {
            assert_eq!(
                number_in(payload.as_bytes(), Some("a.b")),
                expected,
                "{payload}"
            );
        }
    }
}
