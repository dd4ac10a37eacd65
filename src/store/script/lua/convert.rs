//! Redis's conversions: Lua values to command arguments, replies to Lua values, and a script's
//! return value to the reply, which here is JSON.

use std::io::Write as _;

use mlua::{BorrowedBytes, Lua, LuaString, Table, Value};

use super::meter::Meter;
use super::number;
use crate::store::script::budget::ScriptFailure;
use crate::store::script::redis::RedisReply;

/// How deep a result may nest. Common JSON parsers stop at 128.
const MAX_DEPTH: usize = 64;

/// One argument of a command.
pub enum Word {
    Text(BorrowedBytes),
    Number(String),
}

impl Word {
    /// Returns `None` for anything but a string or a number.
    pub fn new(value: &Value) -> Option<Self> {
        Some(match value {
            Value::String(text) => Self::Text(text.as_bytes()),
            Value::Integer(whole) => Self::Number(number::format_argument(*whole as f64)),
            Value::Number(real) => Self::Number(number::format_argument(*real)),
            _ => return None,
        })
    }

    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Text(text) => text,
            Self::Number(text) => text.as_bytes(),
        }
    }
}

pub fn reply_to_lua(lua: &Lua, reply: RedisReply) -> mlua::Result<Value> {
    Ok(match reply {
        RedisReply::Nil => Value::Boolean(false),
        RedisReply::Status(status) => Value::Table(lua.create_table_from([("ok", status)])?),
        RedisReply::Integer(integer) => Value::Number(integer as f64),
        RedisReply::Text(text) => Value::String(lua.create_string(text)?),
        RedisReply::List(items) => {
            let table = lua.create_table_with_capacity(items.len(), 0)?;
            for (index, item) in (1..).zip(items) {
                table.raw_seti(index, reply_to_lua(lua, item)?)?;
            }
            Value::Table(table)
        }
    })
}

/// The text of what a script returned, if that is an error reply.
pub fn error_reply(value: &Value) -> mlua::Result<Option<LuaString>> {
    value
        .as_table()
        .map_or(Ok(None), |table| text_member(table, "err"))
}

/// The JSON for anything else that it returned.
pub fn result_to_json(value: &Value, meter: &Meter) -> mlua::Result<String> {
    let mut writer = ResultWriter {
        json: Vec::new(),
        meter,
    };
    writer.value(value, 0)?;
    writer.check_room(0)?;
    String::from_utf8(writer.json).map_err(mlua::Error::external)
}

struct ResultWriter<'a> {
    json: Vec<u8>,
    meter: &'a Meter,
}

impl ResultWriter<'_> {
    fn value(&mut self, value: &Value, depth: usize) -> mlua::Result<()> {
        self.check_room(0)?;
        match value {
            Value::Boolean(true) => self.json.push(b'1'),
            Value::Integer(whole) => write!(self.json, "{whole}")?,
            Value::Number(real) => write!(self.json, "{}", *real as i64)?,
            Value::String(text) => self.text(text)?,
            Value::Table(table) => self.table(table, depth + 1)?,
            _ => self.json.extend(b"null"),
        }
        Ok(())
    }

    fn table(&mut self, table: &Table, depth: usize) -> mlua::Result<()> {
        self.meter.check()?;
        if depth > MAX_DEPTH {
            return Err(self.refuse(format!("nests more than {MAX_DEPTH} levels deep")));
        }
        if let Some(error) = text_member(table, "err")? {
            self.json.extend(br#"{"err":"#);
            self.text(&error)?;
            self.json.push(b'}');
            return Ok(());
        }
        for name in ["ok", "big_number"] {
            if let Some(text) = text_member(table, name)? {
                return self.text(&text);
            }
        }
        if let Value::Table(verbatim) = table.raw_get("verbatim_string")?
            && let (Some(_), Some(text)) = (
                text_member(&verbatim, "format")?,
                text_member(&verbatim, "string")?,
            )
        {
            return self.text(&text);
        }
        let double = match table.raw_get("double")? {
            Value::Integer(whole) => Some(whole as f64),
            Value::Number(real) => Some(real),
            _ => None,
        };
        if let Some(text) = double.map(number::format_double) {
            return Ok(write!(self.json, "\"{text}\"")?);
        }

        self.json.push(b'[');
        let start = self.json.len();
        let mut item = |value: Value| {
            if self.json.len() > start {
                self.json.push(b',');
            }
            self.value(&value, depth)
        };
        if let Value::Table(map) = table.raw_get("map")? {
            map.for_each(|key, value| item(key).and_then(|()| item(value)))?;
        } else if let Value::Table(set) = table.raw_get("set")? {
            set.for_each(|member, _: Value| item(member))?;
        } else {
            // As in Redis, a list ends at its first nil.
            table.sequence_values().try_for_each(|value| item(value?))?;
        }
        self.json.push(b']');
        Ok(())
    }

    fn text(&mut self, text: &LuaString) -> mlua::Result<()> {
        let Ok(text) = text.to_str() else {
            return Err(self.refuse("holds a string that is not UTF-8".to_owned()));
        };
        self.check_room(text.len())?;
        serde_json::to_writer(&mut self.json, &*text).map_err(mlua::Error::external)
    }

    fn check_room(&self, more: usize) -> mlua::Result<()> {
        let limit = self.meter.budget.result;
        if self.json.len() + more > limit {
            return Err(self.meter.stop(ScriptFailure::Result(limit)));
        }
        Ok(())
    }

    fn refuse(&self, fault: String) -> mlua::Error {
        let message = format!("ERR the script's result {fault}");
        self.meter.stop(ScriptFailure::Raised(message))
    }
}

fn text_member(table: &Table, name: &str) -> mlua::Result<Option<LuaString>> {
    Ok(match table.raw_get(name)? {
        Value::String(text) => Some(text),
        _ => None,
    })
}
