//! Commands on keys of any type.

use super::workspace::{Data, KeyAccess};
use super::{Arguments, RedisReply, RedisResult, SYNTAX, Workspace, is, unsupported};

pub fn del(workspace: &mut Workspace, keys: Arguments) -> RedisResult {
    let mut deleted = 0;
    for key in keys {
        let slot = workspace.open(key, KeyAccess::Delete)?;
        if slot.exists() {
            slot.replace(Data::Absent, None);
            deleted += 1;
        }
    }
    Ok(RedisReply::Integer(deleted))
}

pub fn exists(workspace: &mut Workspace, keys: Arguments) -> RedisResult {
    let mut found = 0;
    for key in keys {
        found += i64::from(workspace.open(key, KeyAccess::Read)?.exists());
    }
    Ok(RedisReply::Integer(found))
}

pub fn type_of(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let name = match workspace.open(arguments[0], KeyAccess::Read)?.data() {
        Data::Absent => "none",
        Data::Text(_) => "string",
        Data::Hash(_) => "hash",
        Data::Set(_) => "set",
        Data::Other(_) => return Err(unsupported("TYPE of JSON that is none of Redis's types")),
    };
    Ok(RedisReply::Status(name))
}

pub fn rename(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    move_key(workspace, arguments, true).map(|_| RedisReply::OK)
}

pub fn renamenx(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    move_key(workspace, arguments, false).map(RedisReply::flag)
}

fn move_key(workspace: &mut Workspace, arguments: Arguments, replaces: bool) -> RedisResult<bool> {
    let (from, to) = (arguments[0], arguments[1]);
    if !workspace.open(from, KeyAccess::Update)?.exists() {
        return Err("ERR no such key".into());
    }
    let is_moved = from != to && copy_key(workspace, from, to, replaces)?;
    if is_moved {
        workspace
            .open(from, KeyAccess::Update)?
            .replace(Data::Absent, None);
    }
    Ok(is_moved)
}

pub fn copy(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let (from, to, options) = (arguments[0], arguments[1], &arguments[2..]);
    match options.iter().find(|word| !is(word, "REPLACE")) {
        Some(word) if is(word, "DB") => Err(unsupported("COPY to another database")),
        Some(_) => Err(SYNTAX.into()),
        None if from == to => Err("ERR source and destination objects are the same".into()),
        None => copy_key(workspace, from, to, !options.is_empty()).map(RedisReply::flag),
    }
}

/// Copies a key with its deadline. That writes all of it, a set's members too.
fn copy_key(
    workspace: &mut Workspace,
    from: &[u8],
    to: &[u8],
    replaces: bool,
) -> RedisResult<bool> {
    if !workspace.open(from, KeyAccess::Read)?.exists()
        || !replaces && workspace.open(to, KeyAccess::Update)?.exists()
    {
        return Ok(false);
    }
    let size = workspace.open(from, KeyAccess::Read)?.data().cost();
    workspace.charge_bytes(size)?;
    let source = workspace.open(from, KeyAccess::Read)?;
    let (data, deadline) = (source.data().duplicate(), source.deadline());
    workspace
        .open(to, KeyAccess::Overwrite)?
        .replace(data, deadline);
    Ok(true)
}
