//! Commands that combine sets.

use std::collections::BTreeSet;

use super::sets::{SetOverlay, in_order, set};
use super::workspace::{Data, KeyAccess};
use super::{Arguments, RedisReply, RedisResult, SYNTAX, Workspace, is, parse_count};

/// Combines sets, of which an absent one is `None`. None does more work than the sets have members.
type Combine = for<'a> fn(&[Option<&'a SetOverlay>]) -> BTreeSet<&'a [u8]>;

pub fn sinter(workspace: &mut Workspace, keys: Arguments) -> RedisResult {
    list(workspace, keys, intersection)
}

pub fn sunion(workspace: &mut Workspace, keys: Arguments) -> RedisResult {
    list(workspace, keys, union)
}

pub fn sdiff(workspace: &mut Workspace, keys: Arguments) -> RedisResult {
    list(workspace, keys, difference)
}

pub fn sinterstore(workspace: &mut Workspace, keys: Arguments) -> RedisResult {
    store(workspace, keys, intersection)
}

pub fn sunionstore(workspace: &mut Workspace, keys: Arguments) -> RedisResult {
    store(workspace, keys, union)
}

pub fn sdiffstore(workspace: &mut Workspace, keys: Arguments) -> RedisResult {
    store(workspace, keys, difference)
}

pub fn sintercard(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let count = parse_count(arguments[0], 1, "ERR numkeys should be greater than 0")?;
    let words = arguments[1..].split_at_checked(count);
    let (keys, options) = words.ok_or("ERR Number of keys can't be greater than number of args")?;
    let mut limit = 0;
    for option in options.chunks(2) {
        limit = match option {
            [name, limit] if is(name, "LIMIT") => {
                parse_count(limit, 0, "ERR LIMIT can't be negative")?
            }
            _ => return Err(SYNTAX.into()),
        };
    }
    let size = combined(workspace, keys, intersection)?.len();
    Ok(RedisReply::count(if limit == 0 {
        size
    } else {
        size.min(limit)
    }))
}

fn list(workspace: &mut Workspace, keys: Arguments, combine: Combine) -> RedisResult {
    let mut room = workspace.reply_room();
    room.list(in_order(combined(workspace, keys, combine)?))
}

fn store(workspace: &mut Workspace, keys: Arguments, combine: Combine) -> RedisResult {
    let members = combined(workspace, &keys[1..], combine)?;
    let (size, data) = match members.len() {
        0 => (0, Data::Absent),
        size => (size, Data::Set(SetOverlay::of(members))),
    };
    workspace.charge_bytes(data.cost())?;
    let slot = workspace.open(keys[0], KeyAccess::Delete)?;
    if size > 0 || slot.exists() {
        slot.replace(data, None);
    }
    Ok(RedisReply::count(size))
}

fn combined<'w>(
    workspace: &'w mut Workspace,
    keys: Arguments,
    combine: Combine,
) -> RedisResult<BTreeSet<&'w [u8]>> {
    for key in keys {
        set(workspace.open(key, KeyAccess::Read)?)?;
    }
    // A key that is named again and again after the first changes nothing more.
    let others = BTreeSet::from_iter(&keys[1..]);
    let sets = [&keys[0]]
        .into_iter()
        .chain(others)
        .map(|key| set(workspace.opened(key)?));
    Ok(combine(&sets.collect::<RedisResult<Vec<_>>>()?))
}

fn intersection<'a>(sets: &[Option<&'a SetOverlay>]) -> BTreeSet<&'a [u8]> {
    let smallest = sets
        .iter()
        .min_by_key(|set| set.map_or(0, SetOverlay::size));
    let members = smallest
        .copied()
        .flatten()
        .into_iter()
        .flat_map(SetOverlay::members);
    members
        .filter(|member| sets.iter().flatten().all(|set| set.contains(member)))
        .collect()
}

fn union<'a>(sets: &[Option<&'a SetOverlay>]) -> BTreeSet<&'a [u8]> {
    sets.iter()
        .flatten()
        .flat_map(|set| set.members())
        .collect()
}

fn difference<'a>(sets: &[Option<&'a SetOverlay>]) -> BTreeSet<&'a [u8]> {
    let mut left = union(&sets[..1]);
    for other in sets[1..].iter().flatten() {
        match other.size() < left.len() {
            true => other.members().for_each(|member| _ = left.remove(member)),
            false => left.retain(|member| !other.contains(member)),
        }
    }
    left
}
