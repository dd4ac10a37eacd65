//! Commands on hashes, which are stored as JSON objects of strings in insertion order.

use std::collections::BTreeSet;

use serde_json::Value;

use super::long_double::{self, LongDouble, NOT_A_FLOAT};
use super::workspace::{Data, DeclaredKey, HashFields, KeyAccess};
use super::{Arguments, RedisError, RedisReply, RedisResult, WRONG_TYPE, Workspace};
use super::{add, integer, is, pairs, parse_count, parse_integer, text};

pub fn hget(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let hash = hash(workspace.open(arguments[0], KeyAccess::Read)?)?;
    Ok(RedisReply::text_or_nil(field(hash, arguments[1])))
}

pub fn hmget(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let mut room = workspace.reply_room();
    let hash = hash(workspace.open(arguments[0], KeyAccess::Read)?)?;
    let values = arguments[1..]
        .iter()
        .map(|name| room.text(field(hash, name)));
    values.collect::<RedisResult<_>>().map(RedisReply::List)
}

pub fn hgetall(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let mut room = workspace.reply_room();
    let hash = hash(workspace.open(arguments[0], KeyAccess::Read)?)?;
    room.list(entries(hash).flat_map(<[&str; 2]>::from))
}

pub fn hkeys(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let mut room = workspace.reply_room();
    let hash = hash(workspace.open(arguments[0], KeyAccess::Read)?)?;
    room.list(entries(hash).map(|(name, _)| name))
}

pub fn hvals(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let mut room = workspace.reply_room();
    let hash = hash(workspace.open(arguments[0], KeyAccess::Read)?)?;
    room.list(entries(hash).map(|(_, value)| value))
}

pub fn hlen(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let hash = hash(workspace.open(arguments[0], KeyAccess::Read)?)?;
    Ok(RedisReply::count(hash.map_or(0, HashFields::len)))
}

pub fn hstrlen(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let hash = hash(workspace.open(arguments[0], KeyAccess::Read)?)?;
    Ok(RedisReply::count(
        field(hash, arguments[1]).map_or(0, str::len),
    ))
}

pub fn hexists(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let hash = hash(workspace.open(arguments[0], KeyAccess::Read)?)?;
    Ok(RedisReply::flag(field(hash, arguments[1]).is_some()))
}

pub fn hset(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    set_fields(workspace, arguments, "hset").map(RedisReply::count)
}

pub fn hmset(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    set_fields(workspace, arguments, "hmset").map(|_| RedisReply::OK)
}

pub fn hsetnx(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let (name, value) = (text(arguments[1])?, text(arguments[2])?);
    let slot = workspace.open(arguments[0], KeyAccess::Update)?;
    let is_new = field(hash(slot)?, arguments[1]).is_none();
    if is_new {
        edit(slot)?.insert(name.to_owned(), value.into());
    }
    Ok(RedisReply::flag(is_new))
}

pub fn hincrby(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let (name, increment) = (text(arguments[1])?, integer(arguments[2])?);
    let slot = workspace.open(arguments[0], KeyAccess::Update)?;
    let value = field(hash(slot)?, arguments[1]).unwrap_or("0");
    let value = parse_integer(value.as_bytes()).ok_or("ERR hash value is not an integer")?;
    let sum = add(value, increment)?;
    edit(slot)?.insert(name.to_owned(), sum.to_string().into());
    Ok(RedisReply::Integer(sum))
}

pub fn hincrbyfloat(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let (name, increment) = (
        text(arguments[1])?,
        LongDouble::parse(arguments[2], NOT_A_FLOAT)?,
    );
    if matches!(increment, LongDouble::Infinite) {
        return Err("ERR value is NaN or Infinity".into());
    }
    let slot = workspace.open(arguments[0], KeyAccess::Update)?;
    let value = field(hash(slot)?, arguments[1]).unwrap_or("0");
    let value = LongDouble::parse(value.as_bytes(), "ERR hash value is not a float")?;
    let sum = long_double::sum(value, increment)?;
    edit(slot)?.insert(name.to_owned(), sum.as_str().into());
    Ok(RedisReply::Text(sum.into()))
}

pub fn hgetdel(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let (mut room, key, names) = (workspace.reply_room(), &arguments[..1], &arguments[3..]);
    let hash = hash(workspace.open(key[0], KeyAccess::Update)?)?;
    if !is(arguments[1], "FIELDS") {
        return Err("ERR Mandatory argument FIELDS is missing or not at the right position".into());
    } else if parse_count(
        arguments[2],
        1,
        "ERR Number of fields must be a positive integer",
    )? != names.len()
    {
        return Err("ERR The `numfields` parameter must match the number of arguments".into());
    }
    // A field that is named twice is gone the second time.
    let mut seen = BTreeSet::new();
    let values = names
        .iter()
        .map(|name| room.text(field(hash, name).filter(|_| seen.insert(name))));
    let values = values.collect::<RedisResult<_>>()?;
    hdel(workspace, &[key, names].concat()).map(|_| RedisReply::List(values))
}

pub fn hdel(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let slot = workspace.open(arguments[0], KeyAccess::Update)?;
    let hash = hash(slot)?;
    let mut doomed = arguments[1..].to_vec();
    doomed.retain(|name| field(hash, name).is_some());
    doomed.sort_unstable();
    doomed.dedup();
    if !doomed.is_empty() {
        // This takes one pass, since each removal on its own would shift all the later fields.
        let fields = edit(slot)?;
        fields.retain(|name, _| doomed.binary_search(&name.as_bytes()).is_err());
        if fields.is_empty() {
            slot.replace(Data::Absent, None);
        }
    }
    Ok(RedisReply::count(doomed.len()))
}

/// Sets fields, and returns how many of them are new.
fn set_fields(
    workspace: &mut Workspace,
    arguments: Arguments,
    command: &str,
) -> RedisResult<usize> {
    let pairs = pairs(&arguments[1..], command)?;
    let fields = edit(workspace.open(arguments[0], KeyAccess::Update)?)?;
    let before = fields.len();
    for [name, value] in pairs {
        fields.insert(text(name)?.to_owned(), text(value)?.into());
    }
    Ok(fields.len() - before)
}

pub fn entries(hash: Option<&HashFields>) -> impl Iterator<Item = (&str, &str)> {
    let fields = hash.into_iter().flatten();
    fields.map(|(name, value)| (name.as_str(), value.as_str().unwrap_or_default()))
}

pub fn hash(slot: &DeclaredKey) -> Result<Option<&HashFields>, RedisError> {
    match slot.data() {
        Data::Absent => Ok(None),
        Data::Hash(fields) => Ok(Some(fields)),
        _ => Err(WRONG_TYPE.into()),
    }
}

/// The hash to change, which is created if the key is absent.
fn edit(slot: &mut DeclaredKey) -> Result<&mut HashFields, RedisError> {
    if hash(slot)?.is_none() {
        slot.replace(Data::Hash(HashFields::new()), None);
    }
    match slot.edit() {
        Data::Hash(fields) => Ok(fields),
        _ => Err(WRONG_TYPE.into()),
    }
}

fn field<'a>(hash: Option<&'a HashFields>, name: &[u8]) -> Option<&'a str> {
    hash?
        .get(str::from_utf8(name).ok()?)
        .and_then(Value::as_str)
}
