//! Commands on keys' deadlines, and `TIME`.

use super::workspace::{Data, KeyAccess};
use super::{Arguments, RedisError, RedisReply, RedisResult, Workspace, integer, is, unsupported};

/// The longest lifetime is a century. Much later deadlines could not be written as RFC 3339 times.
const MAX_LIFETIME_MS: i64 = 100 * 366 * 24 * 60 * 60 * 1000;

/// How a command gives a time. The names are those of `SET`'s options.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TimeUnit {
    Ex,
    Px,
    ExAt,
    PxAt,
}

impl TimeUnit {
    pub fn named(word: &[u8]) -> Option<Self> {
        let units = [
            ("EX", Self::Ex),
            ("PX", Self::Px),
            ("EXAT", Self::ExAt),
            ("PXAT", Self::PxAt),
        ];
        units.iter().find(|it| is(word, it.0)).map(|it| it.1)
    }

    fn ms(self) -> i64 {
        match self {
            Self::Ex | Self::ExAt => 1000,
            Self::Px | Self::PxAt => 1,
        }
    }

    /// The Unix time from which it counts.
    fn origin(self, workspace: &Workspace) -> i64 {
        match self {
            Self::Ex | Self::Px => workspace.now().wall.cast_signed(),
            Self::ExAt | Self::PxAt => 0,
        }
    }

    /// How many milliseconds from now a time is.
    fn lifetime(self, workspace: &Workspace, amount: i64, command: &str) -> RedisResult<i64> {
        let at =
            (amount.checked_mul(self.ms())).and_then(|ms| ms.checked_add(self.origin(workspace)));
        let at = at.ok_or_else(|| invalid_time(command))?;
        Ok(at.saturating_sub(workspace.now().wall.cast_signed()))
    }

    /// Reads the time of `SET` or one of its kin, which must be positive.
    pub fn positive_lifetime(
        self,
        workspace: &Workspace,
        amount: &[u8],
        command: &str,
    ) -> RedisResult<i64> {
        match integer(amount)? {
            ..=0 => Err(invalid_time(command)),
            amount => self.lifetime(workspace, amount, command),
        }
    }
}

fn invalid_time(command: &str) -> RedisError {
    RedisError::Reply(format!("ERR invalid expire time in '{command}' command"))
}

/// Has a key that exists expire in `lifetime` milliseconds, or deletes it if that time has come.
pub fn expire_in(
    workspace: &mut Workspace,
    key: &[u8],
    lifetime: i64,
    access: KeyAccess,
) -> RedisResult<()> {
    let clock = workspace.now().clock;
    let slot = workspace.open(key, access)?;
    match lifetime {
        ..=0 => slot.replace(Data::Absent, None),
        1..=MAX_LIFETIME_MS => slot.set_deadline(Some(clock + lifetime.cast_unsigned())),
        _ => return Err(unsupported("an expiry that is more than 100 years off")),
    }
    Ok(())
}

pub fn expire(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    set_expiry(workspace, arguments, TimeUnit::Ex, "expire")
}

pub fn pexpire(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    set_expiry(workspace, arguments, TimeUnit::Px, "pexpire")
}

pub fn expireat(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    set_expiry(workspace, arguments, TimeUnit::ExAt, "expireat")
}

pub fn pexpireat(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    set_expiry(workspace, arguments, TimeUnit::PxAt, "pexpireat")
}

fn set_expiry(
    workspace: &mut Workspace,
    arguments: Arguments,
    unit: TimeUnit,
    command: &str,
) -> RedisResult {
    let options = ExpireOptions::parse(&arguments[2..])?;
    let lifetime = unit.lifetime(workspace, integer(arguments[1])?, command)?;
    let deadline = workspace.now().clock.saturating_add_signed(lifetime);
    let slot = workspace.open(arguments[0], KeyAccess::Update)?;
    let applies = slot.exists() && options.allow(slot.deadline(), deadline);
    if applies {
        expire_in(workspace, arguments[0], lifetime, KeyAccess::Update)?;
    }
    Ok(RedisReply::flag(applies))
}

pub fn persist(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let slot = workspace.open(arguments[0], KeyAccess::Update)?;
    let had_deadline = slot.deadline().is_some();
    if had_deadline {
        slot.set_deadline(None);
    }
    Ok(RedisReply::flag(had_deadline))
}

pub fn ttl(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    get_expiry(workspace, arguments[0], TimeUnit::Ex)
}

pub fn pttl(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    get_expiry(workspace, arguments[0], TimeUnit::Px)
}

pub fn expiretime(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    get_expiry(workspace, arguments[0], TimeUnit::ExAt)
}

pub fn pexpiretime(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    get_expiry(workspace, arguments[0], TimeUnit::PxAt)
}

fn get_expiry(workspace: &mut Workspace, key: &[u8], unit: TimeUnit) -> RedisResult {
    let (now, origin) = (workspace.now(), unit.origin(workspace));
    let slot = workspace.open(key, KeyAccess::Read)?;
    Ok(RedisReply::Integer(match slot.deadline() {
        _ if !slot.exists() => -2,
        None => -1,
        Some(deadline) => {
            let at = now.wall + deadline.saturating_sub(now.clock);
            (at.cast_signed() - origin + unit.ms() / 2) / unit.ms()
        }
    }))
}

/// Gives seconds and microseconds, of which the broker knows only the milliseconds.
pub fn time(workspace: &mut Workspace, _: Arguments) -> RedisResult {
    let wall = workspace.now().wall;
    let parts = [wall / 1000, wall % 1000 * 1000].map(|it| it.to_string());
    workspace.reply_room().list(parts)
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
