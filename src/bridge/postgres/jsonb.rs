//! A payload as a `jsonb` value.
//!
//! That type refuses some valid JSON, which would make a dead letter of a message that fits every
//! other column.

use serde::de::IgnoredAny;

/// The version of `jsonb`'s binary form, which is otherwise the text.
const VERSION: u8 = 1;
/// The server's parser recurses, and its smallest stack holds this many levels.
const MAX_DEPTH: usize = 200;
/// `numeric` has room for this many digits after the point, and for more before it.
const MAX_DIGITS: usize = 16_383;

/// Fills `out` with the binary form of a payload, and returns that unless `jsonb` cannot hold it.
pub fn encode<'a>(payload: &[u8], out: &'a mut Vec<u8>) -> Option<&'a [u8]> {
    let text = str::from_utf8(payload).ok()?.trim_start_matches('\u{FEFF}');
    serde_json::from_str::<IgnoredAny>(text).ok()?;
    out.clear();
    out.push(VERSION);
    let (bytes, mut at, mut copied) = (text.as_bytes(), 0, 0);
    let (mut depth, mut is_in_string) = (0, false);
    while let Some(&byte) = bytes.get(at) {
        at += match (is_in_string, byte) {
            (_, b'"') => {
                is_in_string = !is_in_string;
                1
            }
            (true, b'\\') if bytes[at + 1] == b'u' => {
                let (letter, len) = unescape(&text[at..]).filter(|&(it, _)| it != '\0')?;
                // A database whose encoding is SQL_ASCII takes the letter, and not its escape.
                if !letter.is_ascii() {
                    out.extend_from_slice(&bytes[copied..at]);
                    out.extend_from_slice(letter.encode_utf8(&mut [0; 4]).as_bytes());
                    copied = at + len;
                }
                len
            }
            (true, b'\\') => 2,
            (false, b'[' | b'{') => {
                depth = Some(depth + 1).filter(|&it| it <= MAX_DEPTH)?;
                1
            }
            (false, b']' | b'}') => {
                depth -= 1;
                1
            }
            (false, b'0'..=b'9') => len_of_number(&text[at..])?,
            _ => 1,
        };
    }
    out.extend_from_slice(&bytes[copied..]);
    Some(out)
}

/// Reads the `\u` escape that a text starts with, and says how long that is. Half a surrogate pair is none.
fn unescape(text: &str) -> Option<(char, usize)> {
    let unit = |at: usize| u16::from_str_radix(text.get(at..at + 6)?.strip_prefix("\\u")?, 16).ok();
    let letter = char::decode_utf16([0, 6].into_iter().map_while(unit))
        .next()?
        .ok()?;
    Some((letter, 6 * letter.len_utf16()))
}

/// The length of the number that a text starts with, unless `numeric` may not hold it.
fn len_of_number(text: &str) -> Option<usize> {
    let is_part = |byte: &u8| matches!(byte, b'0'..=b'9' | b'.' | b'e' | b'E' | b'+' | b'-');
    let number = &text[..text.bytes().take_while(is_part).count()];
    let exponent = match number.bytes().position(|it| it | 0x20 == b'e') {
        Some(at) => number[at + 1..].parse::<i16>().ok()?,
        None => 0,
    };
    (number.len() + usize::from(exponent.unsigned_abs()) <= MAX_DIGITS).then_some(number.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text_of(payload: &[u8]) -> Option<String> {
        encode(payload, &mut Vec::new()).map(|it| String::from_utf8(it[1..].to_vec()).unwrap())
    }

    #[test]
    fn json_is_kept_but_for_the_escapes_of_letters_beyond_ascii() {
        for json in [
            "21.5",
            " {\"a\": [true, -1E+300]}\n",
            r#""\\u0000 \u0022 \" [ 1e99999""#,
        ] {
            assert_eq!(text_of(json.as_bytes()).as_deref(), Some(json));
        }
        let escaped = "\u{FEFF}{\"\\u00e9\":\"a\\ud83d\\uDE00\\u6e29\"}";
        assert_eq!(
            text_of(escaped.as_bytes()).as_deref(),
            Some("{\"é\":\"a😀温\"}")
        );
    }

    #[test]
    fn what_jsonb_would_refuse_is_no_json() {
        let deep = "[".repeat(MAX_DEPTH + 1) + &"]".repeat(MAX_DEPTH + 1);
        let long = format!("0.{}", "1".repeat(MAX_DIGITS + 1));
        for payload in [
            "",
            "on",
            "{} x",
            r#"["\u0000"]"#,
            r#""\ud83d""#,
            r#""\ud83d\u0041""#,
            r#""\ude00""#,
            "1e-20000",
            "1e999999",
            &deep,
            &long,
        ] {
            assert_eq!(text_of(payload.as_bytes()), None, "{payload}");
        }
        assert_eq!(text_of(b"\"\xFF\""), None);
    }
}
