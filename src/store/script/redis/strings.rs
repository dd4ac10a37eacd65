//! Commands on strings, which are stored as JSON strings.

use super::workspace::{Data, DeclaredKey, KeyAccess};
use super::{Arguments, RedisError, RedisReply, RedisResult, WRONG_TYPE, Workspace};
use super::{add, integer, is, quoted, text};

pub fn get(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let slot = workspace.open(arguments[0], KeyAccess::Read)?;
    Ok(RedisReply::text_or_nil(string(slot)?))
}

pub fn set(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let options = SetOptions::parse(&arguments[2..])?;
    let deadline = match options.lifetime {
        Some((amount, unit_ms)) => {
            let lifetime = integer(amount)?.checked_mul(unit_ms).filter(|ms| *ms > 0);
            let deadline = lifetime.and_then(|ms| workspace.deadline_after(ms));
            Some(deadline.ok_or("ERR invalid expire time in 'set' command")?)
        }
        None => None,
    };
    let value = text(arguments[1])?;
    let access = match options.if_exists {
        Some(_) => KeyAccess::Update,
        None => KeyAccess::Overwrite,
    };
    let slot = workspace.open(arguments[0], access)?;
    if options.if_exists == Some(!slot.exists()) {
        return Ok(RedisReply::Nil);
    }
    slot.replace(Data::Text(value.to_owned()), deadline);
    Ok(RedisReply::Ok)
}

pub fn incr(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    increase(workspace, arguments[0], 1)
}

pub fn decr(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    increase(workspace, arguments[0], -1)
}

pub fn incrby(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    increase(workspace, arguments[0], integer(arguments[1])?)
}

fn increase(workspace: &mut Workspace, key: &[u8], increment: i64) -> RedisResult {
    let slot = workspace.open(key, KeyAccess::Update)?;
    let value = string(slot)?.map_or(Ok(0), |value| integer(value.as_bytes()))?;
    let sum = add(value, increment)?;
    *slot.edit() = Data::Text(sum.to_string());
    Ok(RedisReply::Integer(sum))
}

fn string(slot: &DeclaredKey) -> Result<Option<&str>, RedisError> {
    match slot.data() {
        Data::Absent => Ok(None),
        Data::Text(text) => Ok(Some(text)),
        _ => Err(WRONG_TYPE.into()),
    }
}

#[derive(Default)]
struct SetOptions<'a> {
    /// Whether the key must exist (`XX`) or must not (`NX`).
    if_exists: Option<bool>,
    /// The amount of `EX` or `PX`, and its unit in milliseconds.
    lifetime: Option<(&'a [u8], i64)>,
}

impl<'a> SetOptions<'a> {
    /// As in Redis, an option may be repeated but not contradicted.
    fn parse(words: Arguments<'a>) -> Result<Self, RedisError> {
        const SYNTAX: &str = "ERR syntax error";
        const UNSUPPORTED: [&str; 4] = ["GET", "KEEPTTL", "EXAT", "PXAT"];

        let mut options = Self::default();
        let mut words = words.iter();
        while let Some(word) = words.next() {
            let contradicts = if is(word, "NX") || is(word, "XX") {
                let if_exists = is(word, "XX");
                options.if_exists.replace(if_exists) == Some(!if_exists)
            } else if is(word, "EX") || is(word, "PX") {
                let unit_ms = if is(word, "EX") { 1000 } else { 1 };
                let amount = words.next().ok_or(SYNTAX)?;
                let earlier = options.lifetime.replace((amount, unit_ms));
                earlier.is_some_and(|(_, unit)| unit != unit_ms)
            } else if UNSUPPORTED.iter().any(|option| is(word, option)) {
                let reply = format!("ERR the SET option {} is not supported", quoted(word));
                return Err(RedisError::Reply(reply));
            } else {
                true
            };
            if contradicts {
                return Err(SYNTAX.into());
            }
        }
        Ok(options)
    }
}
