//! Commands on one set. None but SMEMBERS walks or copies it.

use std::sync::Arc;

use super::workspace::{Data, DeclaredKey, KeyAccess};
use super::{Arguments, RedisError, RedisReply, RedisResult, WRONG_TYPE, Workspace, parse_integer};
use crate::store::members::MemberSet as Members;
use crate::store::script::plan::SetChange;

pub fn sadd(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let slot = workspace.open(arguments[0], KeyAccess::Update)?;
    if !slot.exists() {
        slot.replace(Data::Set(SetOverlay::default()), None);
    }
    let mut added = 0;
    for member in &arguments[1..] {
        if !contains(set(slot)?, member) {
            edit(slot)?.insert(member);
            added += 1;
        }
    }
    Ok(RedisReply::Integer(added))
}

pub fn srem(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let slot = workspace.open(arguments[0], KeyAccess::Update)?;
    let mut removed = 0;
    for member in &arguments[1..] {
        if contains(set(slot)?, member) {
            edit(slot)?.remove(member);
            removed += 1;
        }
    }
    if set(slot)?.is_some_and(|set| set.size() == 0) {
        slot.replace(Data::Absent, None);
    }
    Ok(RedisReply::Integer(removed))
}

pub fn sismember(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let set = set(workspace.open(arguments[0], KeyAccess::Read)?)?;
    Ok(RedisReply::flag(contains(set, arguments[1])))
}

pub fn scard(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let set = set(workspace.open(arguments[0], KeyAccess::Read)?)?;
    Ok(RedisReply::count(set.map_or(0, SetOverlay::size)))
}

pub fn smismember(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let set = set(workspace.open(arguments[0], KeyAccess::Read)?)?;
    let flags = arguments[1..]
        .iter()
        .map(|member| RedisReply::flag(contains(set, member)));
    Ok(RedisReply::List(flags.collect()))
}

pub fn smove(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let (from, to, member) = (arguments[0], arguments[1], arguments[2]);
    let Some(source) = set(workspace.open(from, KeyAccess::Update)?)? else {
        return Ok(RedisReply::flag(false));
    };
    let is_member = source.contains(member);
    set(workspace.open(to, KeyAccess::Update)?)?;
    if is_member && from != to {
        srem(workspace, &[from, member])?;
        sadd(workspace, &[to, member])?;
    }
    Ok(RedisReply::flag(is_member))
}

pub fn smembers(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let mut room = workspace.reply_room();
    let set = set(workspace.open(arguments[0], KeyAccess::Read)?)?;
    room.list(in_order(set.into_iter().flat_map(SetOverlay::members)))
}

/// Redis promises no order, but lists a small set of integers in theirs, and scripts rely on it.
pub fn in_order<'a>(members: impl IntoIterator<Item = &'a [u8]>) -> Vec<&'a [u8]> {
    let mut members = Vec::from_iter(members);
    members.sort_unstable_by_key(|&member| (parse_integer(member), member));
    members
}

/// The stored members, which are shared and never copied, under the script's changes.
#[derive(Debug, Default)]
pub struct SetOverlay {
    /// The stored members, or `None` for a set that the script has created.
    stored: Option<Arc<Members>>,
    /// The members that the script added, none of which is in `stored`.
    added: Members,
    /// The members that the script removed, all of which are in `stored`.
    removed: Members,
}

impl SetOverlay {
    pub fn over(stored: Arc<Members>) -> Self {
        Self {
            stored: Some(stored),
            ..Self::default()
        }
    }

    /// A new set with copies of these members.
    pub fn of<'a>(members: impl IntoIterator<Item = &'a [u8]>) -> Self {
        Self {
            added: members.into_iter().map(Box::from).collect(),
            ..Self::default()
        }
    }

    pub fn size(&self) -> usize {
        let stored = self.stored.as_ref().map_or(0, |stored| stored.len());
        stored + self.added.len() - self.removed.len()
    }

    pub fn into_change(self) -> SetChange {
        SetChange {
            starts_empty: self.stored.is_none(),
            added: self.added,
            removed: self.removed,
        }
    }

    pub fn contains(&self, member: &[u8]) -> bool {
        let is_stored = |stored: &Arc<Members>| stored.contains(member);
        self.added.contains(member)
            || (self.stored.as_ref().is_some_and(is_stored) && !self.removed.contains(member))
    }

    pub fn members(&self) -> impl Iterator<Item = &[u8]> {
        let stored = self.stored.iter().flat_map(|stored| stored.iter());
        let kept = stored.filter(|member| !self.removed.contains(*member));
        kept.chain(&self.added).map(|member| &**member)
    }

    /// Adds a member, which must be absent.
    fn insert(&mut self, member: &[u8]) {
        if !self.removed.remove(member) {
            self.added.insert(member.into());
        }
    }

    /// Removes a member, which must be present.
    fn remove(&mut self, member: &[u8]) {
        if !self.added.remove(member) {
            self.removed.insert(member.into());
        }
    }
}

pub fn set(slot: &DeclaredKey) -> Result<Option<&SetOverlay>, RedisError> {
    match slot.data() {
        Data::Absent => Ok(None),
        Data::Set(set) => Ok(Some(set)),
        _ => Err(WRONG_TYPE.into()),
    }
}

fn edit(slot: &mut DeclaredKey) -> Result<&mut SetOverlay, RedisError> {
    match slot.edit() {
        Data::Set(set) => Ok(set),
        _ => Err(WRONG_TYPE.into()),
    }
}

fn contains(set: Option<&SetOverlay>, member: &[u8]) -> bool {
    set.is_some_and(|set| set.contains(member))
}
