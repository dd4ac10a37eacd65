//! Commands on hashes, which are stored as JSON objects of strings in insertion order.

use serde_json::Value;

use super::workspace::{Data, DeclaredKey, HashFields, KeyAccess};
use super::{Arguments, RedisError, RedisReply, RedisResult, WRONG_TYPE, Workspace};
use super::{add, integer, parse_integer, text};

pub fn hget(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let hash = hash(workspace.open(arguments[0], KeyAccess::Read)?)?;
    Ok(RedisReply::text_or_nil(field(hash, arguments[1])))
}

pub fn hmget(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    // The reply is bounded, since one large field can be asked for any number of times.
    let (mut room, exceeded) = workspace.reply_budget();
    let hash = hash(workspace.open(arguments[0], KeyAccess::Read)?)?;
    let mut values = Vec::new();
    for name in &arguments[1..] {
        let value = field(hash, name);
        let Some(left) = room.checked_sub(value.map_or(0, str::len)) else {
            return Err(exceeded.into());
        };
        room = left;
        values.push(RedisReply::text_or_nil(value));
    }
    Ok(RedisReply::List(values))
}

pub fn hgetall(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let hash = hash(workspace.open(arguments[0], KeyAccess::Read)?)?;
    let pairs = hash.into_iter().flatten();
    let words = pairs.flat_map(|(name, value)| [Some(name.as_str()), value.as_str()]);
    Ok(RedisReply::List(
        words.map(RedisReply::text_or_nil).collect(),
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
    set_fields(workspace, arguments, "hmset").map(|_| RedisReply::Ok)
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
) -> Result<usize, RedisError> {
    let words = arguments[1..].iter().map(|word| text(word));
    let words = words.collect::<Result<Vec<_>, _>>()?;
    let (pairs, []) = words.as_chunks() else {
        let reply = format!("ERR wrong number of arguments for '{command}' command");
        return Err(RedisError::Reply(reply));
    };
    let fields = edit(workspace.open(arguments[0], KeyAccess::Update)?)?;
    let before = fields.len();
    for &[name, value] in pairs {
        fields.insert(name.to_owned(), value.into());
    }
    Ok(fields.len() - before)
}

fn hash(slot: &DeclaredKey) -> Result<Option<&HashFields>, RedisError> {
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
