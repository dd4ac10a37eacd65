//! Commands on keys of any type.

use super::workspace::{Access, Data};
use super::{Arguments, Outcome, Refusal, Reply, Workspace, integer, is};

pub fn del(workspace: &mut Workspace, keys: Arguments) -> Outcome {
    // An undeclared key further on must leave the earlier ones alone.
    for key in keys {
        workspace.open(key, Access::Delete)?;
    }
    let mut deleted = 0;
    for key in keys {
        let slot = workspace.open(key, Access::Delete)?;
        if slot.exists() {
            slot.replace(Data::Absent, None);
            deleted += 1;
        }
    }
    Ok(Reply::Integer(deleted))
}

pub fn exists(workspace: &mut Workspace, keys: Arguments) -> Outcome {
    let mut found = 0;
    for key in keys {
        found += i64::from(workspace.open(key, Access::Read)?.exists());
    }
    Ok(Reply::Integer(found))
}

pub fn ttl(workspace: &mut Workspace, arguments: Arguments) -> Outcome {
    let now = workspace.clock();
    let slot = workspace.open(arguments[0], Access::Read)?;
    Ok(Reply::Integer(match slot.deadline() {
        _ if !slot.exists() => -2,
        None => -1,
        Some(deadline) => ((deadline.saturating_sub(now) + 500) / 1000) as i64,
    }))
}

pub fn expire(workspace: &mut Workspace, arguments: Arguments) -> Outcome {
    const INVALID: &str = "ERR invalid expire time in 'expire' command";

    let options = ExpireOptions::parse(&arguments[2..])?;
    let lifetime = integer(arguments[1])?.checked_mul(1000).ok_or(INVALID)?;
    let deadline = workspace.deadline_after(lifetime).ok_or(INVALID)?;
    let slot = workspace.open(arguments[0], Access::Update)?;
    if !slot.exists() || !options.allow(slot.deadline(), deadline) {
        return Ok(Reply::flag(false));
    }
    if lifetime > 0 {
        slot.expire_at(deadline);
    } else {
        slot.replace(Data::Absent, None);
    }
    Ok(Reply::flag(true))
}

struct ExpireOptions {
    if_none: bool,
    if_some: bool,
    if_later: bool,
    if_sooner: bool,
}

impl ExpireOptions {
    fn parse(words: Arguments) -> Result<Self, Refusal> {
        const NAMES: [&str; 4] = ["NX", "XX", "GT", "LT"];

        let is_known = |word: &[u8]| NAMES.iter().any(|name| is(word, name));
        if let Some(word) = words.iter().find(|word| !is_known(word)) {
            let word = String::from_utf8_lossy(word);
            return Err(Refusal::Reply(format!("ERR Unsupported option {word}")));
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

    /// A key with no deadline counts as one that expires last.
    fn allow(&self, current: Option<u64>, new: u64) -> bool {
        match current {
            None => !self.if_some && !self.if_later,
            Some(current) if self.if_later => new > current,
            Some(current) if self.if_sooner => new < current,
            Some(_) => !self.if_none,
        }
    }
}
