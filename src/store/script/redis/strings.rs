//! Commands on strings, which are stored as JSON strings.

use super::expiry::{TimeUnit, expire_in};
use super::long_double::{self, LongDouble, NOT_A_FLOAT};
use super::workspace::{Data, DeclaredKey, KeyAccess};
use super::{Arguments, RedisReply, RedisResult, WRONG_TYPE, Workspace};
use super::{add, integer, pairs, text};

/// Redis refuses a longer string itself. Our own limits end the script well before it.
const MAX_LEN_IN_REDIS: u64 = 512 << 20;

pub fn get(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let slot = workspace.open(arguments[0], KeyAccess::Read)?;
    Ok(RedisReply::text_or_nil(string(slot)?))
}

/// A key of another type counts as absent.
pub fn mget(workspace: &mut Workspace, keys: Arguments) -> RedisResult {
    let mut room = workspace.reply_room();
    let value =
        |key: &&[u8]| room.text(string(workspace.open(key, KeyAccess::Read)?).unwrap_or(None));
    keys.iter()
        .map(value)
        .collect::<RedisResult<_>>()
        .map(RedisReply::List)
}

pub fn strlen(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let value = string(workspace.open(arguments[0], KeyAccess::Read)?)?;
    Ok(RedisReply::count(value.map_or(0, str::len)))
}

pub fn getrange(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let (first, last) = (integer(arguments[1])?, integer(arguments[2])?);
    let value = string(workspace.open(arguments[0], KeyAccess::Read)?)?.unwrap_or_default();
    let len = value.len() as i64;
    let position = |index: i64| (index + if index < 0 { len } else { 0 }).clamp(0, len) as usize;
    let range = position(first)..value.len().min(position(last) + 1);
    let is_backwards = first < 0 && first > last;
    let part = value.as_bytes().get(range).filter(|_| !is_backwards);
    Ok(RedisReply::Text(part.unwrap_or_default().into()))
}

pub fn setex(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let lifetime = TimeUnit::Ex.positive_lifetime(workspace, arguments[1], "setex")?;
    put(workspace, arguments[0], arguments[2], Some(lifetime)).map(|()| RedisReply::OK)
}

pub fn psetex(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let lifetime = TimeUnit::Px.positive_lifetime(workspace, arguments[1], "psetex")?;
    put(workspace, arguments[0], arguments[2], Some(lifetime)).map(|()| RedisReply::OK)
}

pub fn mset(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    for [key, value] in pairs(arguments, "mset")? {
        put(workspace, key, value, None)?;
    }
    Ok(RedisReply::OK)
}

pub fn msetnx(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    for [key, _] in pairs(arguments, "msetnx")? {
        if workspace.open(key, KeyAccess::Update)?.exists() {
            return Ok(RedisReply::flag(false));
        }
    }
    mset(workspace, arguments).map(|_| RedisReply::flag(true))
}

pub fn getset(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let old = get(workspace, arguments)?;
    put(workspace, arguments[0], arguments[1], None).map(|()| old)
}

pub fn getdel(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let old = get(workspace, arguments)?;
    super::keys::del(workspace, arguments).map(|_| old)
}

pub fn append(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let slot = workspace.open(arguments[0], KeyAccess::Update)?;
    let (len, more) = (string(slot)?.map_or(0, str::len), text(arguments[1])?);
    match slot.edit() {
        Data::Text(value) => value.push_str(more),
        absent => *absent = Data::Text(more.into()),
    }
    Ok(RedisReply::count(len + more.len()))
}

pub fn setrange(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let offset = u64::try_from(integer(arguments[1])?).or(Err("ERR offset is out of range"))?;
    let (key, part) = (arguments[0], arguments[2]);
    let old = string(workspace.open(key, KeyAccess::Update)?)?.unwrap_or_default();
    if part.is_empty() {
        return Ok(RedisReply::count(old.len()));
    } else if offset + part.len() as u64 > MAX_LEN_IN_REDIS {
        return Err("ERR string exceeds maximum allowed size (proto-max-bulk-len)".into());
    }
    let (mut value, offset) = (old.as_bytes().to_vec(), offset as usize);
    workspace.charge_bytes(offset.saturating_sub(value.len()))?;
    value.resize(value.len().max(offset + part.len()), 0);
    value[offset..][..part.len()].copy_from_slice(part);
    *workspace.open(key, KeyAccess::Update)?.edit() = Data::Text(text(&value)?.into());
    Ok(RedisReply::count(value.len()))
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

pub fn decrby(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let increment = integer(arguments[1])?.checked_neg();
    increase(
        workspace,
        arguments[0],
        increment.ok_or("ERR decrement would overflow")?,
    )
}

fn increase(workspace: &mut Workspace, key: &[u8], increment: i64) -> RedisResult {
    let slot = workspace.open(key, KeyAccess::Update)?;
    let value = string(slot)?.map_or(Ok(0), |value| integer(value.as_bytes()))?;
    let sum = add(value, increment)?;
    *slot.edit() = Data::Text(sum.to_string());
    Ok(RedisReply::Integer(sum))
}

pub fn incrbyfloat(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let slot = workspace.open(arguments[0], KeyAccess::Update)?;
    let value = LongDouble::parse(string(slot)?.unwrap_or("0").as_bytes(), NOT_A_FLOAT)?;
    let sum = long_double::sum(value, LongDouble::parse(arguments[1], NOT_A_FLOAT)?)?;
    *slot.edit() = Data::Text(sum.clone());
    Ok(RedisReply::Text(sum.into()))
}

/// Replaces a key of any type. It expires in `lifetime` milliseconds, if that is given.
pub fn put(
    workspace: &mut Workspace,
    key: &[u8],
    value: &[u8],
    lifetime: Option<i64>,
) -> RedisResult<()> {
    let data = Data::Text(text(value)?.to_owned());
    workspace
        .open(key, KeyAccess::Overwrite)?
        .replace(data, None);
    lifetime.map_or(Ok(()), |ms| {
        expire_in(workspace, key, ms, KeyAccess::Overwrite)
    })
}

pub fn string(slot: &DeclaredKey) -> RedisResult<Option<&str>> {
    match slot.data() {
        Data::Absent => Ok(None),
        Data::Text(text) => Ok(Some(text)),
        _ => Err(WRONG_TYPE.into()),
    }
}
