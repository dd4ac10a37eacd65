//! Encoding Lua values as JSON text.

use mlua::{Integer, Table, Value};

use super::{Error, MAX_DEPTH};
use crate::store::script::lua::meter::Meter;
use crate::store::script::lua::number;

/// The significant digits of a number.
const DIGITS: usize = 14;

pub fn encode(value: &Value, meter: &Meter) -> Result<Vec<u8>, Error> {
    let mut encoder = JsonEncoder {
        json: Vec::new(),
        meter,
    };
    encoder.value(value, 0)?;
    Ok(encoder.json)
}

struct JsonEncoder<'a> {
    json: Vec<u8>,
    meter: &'a Meter,
}

impl JsonEncoder<'_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        self.check_size()?;
        match value {
            _ if value.is_nil() || value.is_null() => self.json.extend(b"null"),
            Value::Boolean(true) => self.json.extend(b"true"),
            Value::Boolean(false) => self.json.extend(b"false"),
            Value::Integer(whole) => self.push(&number::format_integer(*whole, DIGITS)),
            Value::Number(real) if real.is_finite() => self.push(&number::format(*real, DIGITS)),
            Value::Number(_) => return Err(unfit(value, "must not be NaN or Inf")),
            Value::String(text) => self.string(&text.as_bytes())?,
            Value::Table(table) => self.table(table, depth + 1)?,
            _ => return Err(unfit(value, "type not supported")),
        }
        Ok(())
    }

    fn table(&mut self, table: &Table, depth: usize) -> Result<(), Error> {
        self.meter.check()?;
        if depth > MAX_DEPTH {
            let message = format!("Cannot serialise, excessive nesting ({depth})");
            return Err(Error::Invalid(message));
        }
        match array_length(table)? {
            0 => self.object(table, depth),
            length => self.array(table, length, depth),
        }
    }

    fn array(&mut self, table: &Table, length: Integer, depth: usize) -> Result<(), Error> {
        for index in 1..=length {
            self.json.push(if index == 1 { b'[' } else { b',' });
            self.value(&table.raw_get(index)?, depth)?;
        }
        self.json.push(b']');
        Ok(())
    }

    fn object(&mut self, table: &Table, depth: usize) -> Result<(), Error> {
        self.json.push(b'{');
        for (index, pair) in table.pairs::<Value, Value>().enumerate() {
            let (key, value) = pair?;
            if index > 0 {
                self.json.push(b',');
            }
            match &key {
                Value::String(name) => self.string(&name.as_bytes())?,
                Value::Integer(_) | Value::Number(_) => {
                    self.json.push(b'"');
                    self.value(&key, depth)?;
                    self.json.push(b'"');
                }
                _ => return Err(unfit(&key, "table key must be a number or string")),
            }
            self.json.push(b':');
            self.value(&value, depth)?;
        }
        self.json.push(b'}');
        Ok(())
    }

    fn string(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.json.push(b'"');
        for &byte in bytes {
            match byte {
                b'"' | b'\\' | b'/' => self.json.extend([b'\\', byte]),
                0x08 => self.push("\\b"),
                b'\t' => self.push("\\t"),
                b'\n' => self.push("\\n"),
                0x0c => self.push("\\f"),
                b'\r' => self.push("\\r"),
                _ if byte.is_ascii_control() => self.push(&format!("\\u{byte:04x}")),
                _ => self.json.push(byte),
            }
            self.check_size()?;
        }
        self.json.push(b'"');
        Ok(())
    }

    fn push(&mut self, text: &str) {
        self.json.extend(text.as_bytes());
    }

    /// Bounds the text, which is built outside the Lua heap and may repeat one value many times.
    fn check_size(&self) -> Result<(), Error> {
        if self.json.len() > self.meter.budget.memory {
            return Err(self.meter.out_of_memory().into());
        }
        Ok(())
    }
}

/// The greatest key if all are positive integers, or else 0. So an empty table is an object.
fn array_length(table: &Table) -> Result<Integer, Error> {
    let (mut length, mut items) = (0, 0);
    for pair in table.pairs::<Value, Value>() {
        let index = match pair?.0 {
            Value::Integer(index @ 1..) => index,
            // It is too large for an `Integer`, which on a small machine has 32 bits.
            Value::Number(index @ 1.0..) if index.fract() == 0.0 => Integer::MAX,
            _ => return Ok(0),
        };
        length = length.max(index);
        items += 1;
    }
    if length > 10 && length > items * 2 {
        let message = "Cannot serialise table: excessively sparse array";
        return Err(Error::Invalid(message.to_owned()));
    }
    Ok(length)
}

fn unfit(value: &Value, why: &str) -> Error {
    Error::Invalid(format!("Cannot serialise {}: {why}", value.type_name()))
}
