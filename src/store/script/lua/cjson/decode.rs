//! Decoding JSON text into Lua values.

use mlua::{Lua, Value};

use super::{Error, MAX_DEPTH};
use crate::store::script::lua::meter::Meter;

pub fn decode(lua: &Lua, json: &[u8], meter: &Meter) -> Result<Value, Error> {
    let mut decoder = JsonDecoder {
        lua,
        meter,
        json,
        position: 0,
        token_start: 0,
    };
    let first = decoder.next();
    let value = decoder.value(first, 0)?;
    match decoder.next() {
        JsonToken::End => Ok(value),
        other => Err(decoder.expected("the end", &other)),
    }
}

enum JsonToken {
    Punctuation(u8),
    Text(Vec<u8>),
    Number(f64),
    Boolean(bool),
    Null,
    End,
    Invalid(&'static str),
}

impl JsonToken {
    fn name(&self) -> &'static str {
        match self {
            Self::Punctuation(b'{') => "T_OBJ_BEGIN",
            Self::Punctuation(b'}') => "T_OBJ_END",
            Self::Punctuation(b'[') => "T_ARR_BEGIN",
            Self::Punctuation(b']') => "T_ARR_END",
            Self::Punctuation(b':') => "T_COLON",
            Self::Punctuation(_) => "T_COMMA",
            Self::Text(_) => "T_STRING",
            Self::Number(_) => "T_NUMBER",
            Self::Boolean(_) => "T_BOOLEAN",
            Self::Null => "T_NULL",
            Self::End => "T_END",
            Self::Invalid(fault) => fault,
        }
    }
}

struct JsonDecoder<'a> {
    lua: &'a Lua,
    meter: &'a Meter,
    json: &'a [u8],
    position: usize,
    /// Where the last token began, or where it went wrong.
    token_start: usize,
}

impl JsonDecoder<'_> {
    fn value(&mut self, token: JsonToken, depth: usize) -> Result<Value, Error> {
        self.meter.check()?;
        match token {
            JsonToken::Punctuation(b'{' | b'[') if depth == MAX_DEPTH => {
                Err(Error::Invalid(format!(
                    "Found too many nested data structures ({}) at character {}",
                    depth + 1,
                    self.position
                )))
            }
            JsonToken::Punctuation(b'{') => self.object(depth + 1),
            JsonToken::Punctuation(b'[') => self.array(depth + 1),
            JsonToken::Text(text) => Ok(Value::String(self.lua.create_string(text)?)),
            JsonToken::Number(number) => Ok(Value::Number(number)),
            JsonToken::Boolean(flag) => Ok(Value::Boolean(flag)),
            JsonToken::Null => Ok(Value::NULL),
            other => Err(self.expected("value", &other)),
        }
    }

    fn array(&mut self, depth: usize) -> Result<Value, Error> {
        let table = self.lua.create_table()?;
        let mut item = self.first_item(b']');
        while let Some(token) = item {
            table.raw_push(self.value(token, depth)?)?;
            item = self.next_item(b']', "comma or array end")?;
        }
        Ok(Value::Table(table))
    }

    fn object(&mut self, depth: usize) -> Result<Value, Error> {
        let table = self.lua.create_table()?;
        let mut item = self.first_item(b'}');
        while let Some(token) = item {
            let JsonToken::Text(name) = token else {
                return Err(self.expected("object key string", &token));
            };
            let token = match self.next() {
                JsonToken::Punctuation(b':') => self.next(),
                other => return Err(self.expected("colon", &other)),
            };
            table.raw_set(self.lua.create_string(name)?, self.value(token, depth)?)?;
            item = self.next_item(b'}', "comma or object end")?;
        }
        Ok(Value::Table(table))
    }

    fn first_item(&mut self, close: u8) -> Option<JsonToken> {
        Some(self.next()).filter(|token| !matches!(token, JsonToken::Punctuation(p) if *p == close))
    }

    fn next_item(&mut self, close: u8, wanted: &str) -> Result<Option<JsonToken>, Error> {
        match self.next() {
            JsonToken::Punctuation(b',') => Ok(Some(self.next())),
            JsonToken::Punctuation(punctuation) if punctuation == close => Ok(None),
            other => Err(self.expected(wanted, &other)),
        }
    }

    fn expected(&self, wanted: &str, found: &JsonToken) -> Error {
        let (found, at) = (found.name(), self.token_start + 1);
        Error::Invalid(format!(
            "Expected {wanted} but found {found} at character {at}"
        ))
    }

    fn next(&mut self) -> JsonToken {
        self.take_while(|byte| b" \t\r\n".contains(&byte));
        self.token_start = self.position;
        let Some(&first) = self.json.get(self.position) else {
            return JsonToken::End;
        };
        if b"{}[]:,".contains(&first) {
            self.position += 1;
            JsonToken::Punctuation(first)
        } else if self.take("\"") {
            self.text().map_or_else(JsonToken::Invalid, JsonToken::Text)
        } else if self.take("true") {
            JsonToken::Boolean(true)
        } else if self.take("false") {
            JsonToken::Boolean(false)
        } else if self.take("null") {
            JsonToken::Null
        } else {
            self.number()
        }
    }

    /// Reads a number. Like cjson, it also takes `+1`, `01`, `0x10`, `inf` and `nan`.
    fn number(&mut self) -> JsonToken {
        let word = self.take_while(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(&byte));
        let word = String::from_utf8_lossy(word);
        let hexadecimal = word.strip_prefix("0x").or_else(|| word.strip_prefix("0X"));
        let number = match hexadecimal {
            Some(digits) => u64::from_str_radix(digits, 16).ok().map(|n| n as f64),
            None => word.parse().ok().filter(|_| !word.starts_with('.')),
        };
        match number {
            Some(number) => JsonToken::Number(number),
            None if word.starts_with(['-', '+']) => JsonToken::Invalid("invalid number"),
            None => JsonToken::Invalid("invalid token"),
        }
    }

    /// Reads the rest of a string, after its opening quote.
    fn text(&mut self) -> Result<Vec<u8>, &'static str> {
        let start = self.token_start;
        let mut text = Vec::new();
        loop {
            text.extend(self.take_while(|byte| !b"\"\\\0".contains(&byte)));
            self.token_start = self.position;
            if self.take("\"") {
                self.token_start = start;
                return Ok(text);
            } else if self.take("\\u") {
                let character = self.unicode().ok_or("invalid unicode escape code")?;
                text.extend(character.encode_utf8(&mut [0; 4]).as_bytes());
            } else if self.take("\\") {
                text.push(match self.json.get(self.position) {
                    Some(&byte @ (b'"' | b'\\' | b'/')) => byte,
                    Some(b'b') => 0x08,
                    Some(b't') => b'\t',
                    Some(b'n') => b'\n',
                    Some(b'f') => 0x0c,
                    Some(b'r') => b'\r',
                    _ => return Err("invalid escape code"),
                });
                self.position += 1;
            } else {
                return Err("unexpected end of string");
            }
        }
    }

    /// Reads the character after `\u`, which may be a surrogate pair.
    fn unicode(&mut self) -> Option<char> {
        let first = self.code_unit()?;
        char::from_u32(first.into()).or_else(|| {
            let second = self.take("\\u").then(|| self.code_unit())??;
            char::decode_utf16([first, second]).next()?.ok()
        })
    }

    fn code_unit(&mut self) -> Option<u16> {
        let digits = self.json.get(self.position..self.position + 4)?;
        self.position += 4;
        digits.iter().try_fold(0, |unit, &digit| {
            Some(unit << 4 | char::from(digit).to_digit(16)? as u16)
        })
    }

    fn take(&mut self, word: &str) -> bool {
        let found = self.json[self.position..].starts_with(word.as_bytes());
        if found {
            self.position += word.len();
        }
        found
    }

    fn take_while(&mut self, wanted: impl Fn(u8) -> bool) -> &[u8] {
        let rest = &self.json[self.position..];
        let length = rest.iter().take_while(|&&byte| wanted(byte)).count();
        self.position += length;
        &rest[..length]
    }
}
