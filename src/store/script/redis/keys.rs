//! Commands on keys of any type.

use super::workspace::{Data, KeyAccess};
use super::{Arguments, RedisError, RedisReply, RedisResult, Workspace, integer, is};

pub fn del(workspace: &mut Workspace, keys: Arguments) -> RedisResult {
    // All keys are checked first, so that an undeclared one leaves the earlier ones alone.
    for key in keys {
        workspace.open(key, KeyAccess::Delete)?;
    }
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

pub fn ttl(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let now = workspace.clock();
    let slot = workspace.open(arguments[0], KeyAccess::Read)?;
    Ok(RedisReply::Integer(match slot.deadline() {
        _ if !slot.exists() => -2,
        None => -1,
        Some(deadline) => ((deadline.saturating_sub(now) + 500) / 1000) as i64,
    }))
}

pub fn expire(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    const INVALID: &str = "ERR invalid expire time in 'expire' command";

    let options = ExpireOptions::parse(&arguments[2..])?;
    let lifetime = integer(arguments[1])?.checked_mul(1000).ok_or(INVALID)?;
    let deadline = workspace.deadline_after(lifetime).ok_or(INVALID)?;
    let slot = workspace.open(arguments[0], KeyAccess::Update)?;
    if !slot.exists() || !options.allow(slot.deadline(), deadline) {
        return Ok(RedisReply::flag(false));
    }
    if lifetime > 0 {
        slot.expire_at(deadline);
    } else {
        slot.replace(Data::Absent, None);
    }
    Ok(RedisReply::flag(true))
}

struct ExpireOptions {
    if_none: bool,
    if_some: bool,
    if_later: bool,
    if_sooner: bool,
}

impl ExpireOptions {
    fn parse(words: Arguments) -> Result<Self, RedisError> {
        const NAMES: [&str; 4] = ["NX", "XX", "GT", "LT"];

        let is_known = |word: &[u8]| NAMES.iter().any(|name| is(word, name));
        if let Some(word) = words.iter().find(|word| !is_known(word)) {
            let word = String::from_utf8_lossy(word);
            return Err(RedisError::Reply(format!("ERR Unsupported option {word}")));
        }
        let [if_none, if_some, if_later, if_sooner] =
            NAMES.map(|name| words.iter().any(|word| is(word, name)));
        if if_none && (if_some || if_later || if_sooner) {
            return Err(
                "ERR NX and XX, GT or LT options at the same time are not compatible".into(),
            );
        }
        if if_later && if_sooner {
            return Err("ERR GT and LT options at the same time are not compatible".into());
        }
        Ok(Self {
            if_none,
            if_some,
            if_later,
            if_sooner,
        })
    }

    /// Whether the options allow the new deadline. A key with none counts as expiring last.
    fn allow(&self, current: Option<u64>, new: u64) -> bool {
        match current {
            None => !self.if_some && !self.if_later,
            Some(current) if self.if_later => new > current,
            Some(current) if self.if_sooner => new < current,
            Some(_) => !self.if_none,
        }
    }
}
