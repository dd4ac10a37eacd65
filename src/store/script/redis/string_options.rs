//! `SET`, and the commands on strings that share its options.

use super::expiry::{TimeUnit, expire_in, persist};
use super::keys::del;
use super::strings::{get, put, string};
use super::workspace::{Data, KeyAccess};
use super::{Arguments, RedisReply, RedisResult, SYNTAX, Workspace};
use super::{is, parse_count, quoted, text, unsupported, wrong_count};

pub fn set(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let allowed = ["NX", "XX", "IFEQ", "IFNE", "GET", "KEEPTTL"];
    let options = StringOptions::parse(&arguments[2..], &allowed)?;
    let (key, lifetime) = (arguments[0], options.lifetime(workspace, "set")?);
    let old = (options.returns_old.then(|| get(workspace, arguments))).transpose()?;
    if !options.holds_for(workspace, key)? {
        return Ok(old.unwrap_or(RedisReply::Nil));
    }
    options.write(workspace, key, arguments[1], lifetime)?;
    Ok(old.unwrap_or(RedisReply::OK))
}

pub fn msetex(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    const INVALID: &str = "ERR invalid numkeys value";
    let count = parse_count(arguments[0], 1, INVALID)?;
    let count = Some(count)
        .filter(|&it| i32::try_from(it).is_ok())
        .ok_or(INVALID)?;
    let words = arguments[1..].split_at_checked(2 * count);
    let (pairs, options) = words.ok_or("ERR wrong number of key-value pairs")?;
    let options = StringOptions::parse(options, &["NX", "XX", "KEEPTTL"])?;
    let lifetime = options.lifetime(workspace, "msetex")?;
    for [key, _] in pairs.as_chunks().0 {
        if !options.holds_for(workspace, key)? {
            return Ok(RedisReply::flag(false));
        }
    }
    for [key, value] in pairs.as_chunks().0 {
        options.write(workspace, key, value, lifetime)?;
    }
    Ok(RedisReply::flag(true))
}

pub fn getex(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let options = StringOptions::parse(&arguments[1..], &["PERSIST"])?;
    let value = get(workspace, arguments)?;
    if value != RedisReply::Nil {
        if let Some(lifetime) = options.lifetime(workspace, "getex")? {
            expire_in(workspace, arguments[0], lifetime, KeyAccess::Update)?;
        } else if options.expiry.is_some() {
            persist(workspace, arguments)?;
        }
    }
    Ok(value)
}

pub fn delex(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let (key, condition) = match arguments {
        [_] => return del(workspace, arguments),
        [key, condition @ ..] if condition.len() == 2 => (key, condition),
        _ => return Err(wrong_count("delex")),
    };
    let value = match workspace.open(key, KeyAccess::Update)?.data() {
        Data::Absent => return Ok(RedisReply::flag(false)),
        Data::Text(value) => value.as_bytes(),
        _ => return Err("ERR Key should be of string type if conditions are specified".into()),
    };
    refuse_digest(condition[0])?;
    if !compares(condition[0]) {
        return Err("ERR Invalid condition. Use IFEQ, IFNE, IFDEQ, or IFDNE".into());
    }
    match (value == condition[1]) == is(condition[0], "IFEQ") {
        true => del(workspace, &arguments[..1]),
        false => Ok(RedisReply::flag(false)),
    }
}

fn compares(option: &[u8]) -> bool {
    is(option, "IFEQ") || is(option, "IFNE")
}

fn refuse_digest(option: &[u8]) -> RedisResult<()> {
    match is(option, "IFDEQ") || is(option, "IFDNE") {
        true => Err(unsupported(format_args!("the option {}", quoted(option)))),
        false => Ok(()),
    }
}

/// An option, with the word after it if it takes one.
type Choice<'a> = Option<(&'a [u8], &'a [u8])>;

#[derive(Default)]
struct StringOptions<'a> {
    /// It is `NX`, `XX`, `IFEQ` or `IFNE`.
    condition: Choice<'a>,
    /// It is a [`TimeUnit`], `KEEPTTL` or `PERSIST`.
    expiry: Choice<'a>,
    returns_old: bool,
}

impl<'a> StringOptions<'a> {
    /// Takes a [`TimeUnit`], and the `allowed` options. As in Redis, an option may be repeated but not
    /// contradicted.
    fn parse(words: Arguments<'a>, allowed: &[&str]) -> RedisResult<Self> {
        let mut options = Self::default();
        let mut words = words.iter().copied();
        while let Some(word) = words.next() {
            refuse_digest(word)?;
            let is_any = |names: &[&str]| names.iter().any(|name| is(word, name));
            let is_time = TimeUnit::named(word).is_some();
            let choice = if !is_time && !is_any(allowed) {
                return Err(SYNTAX.into());
            } else if is(word, "GET") {
                options.returns_old = true;
                continue;
            } else if is_time || is_any(&["KEEPTTL", "PERSIST"]) {
                &mut options.expiry
            } else {
                &mut options.condition
            };
            let value = match is_time || compares(word) {
                true => words.next().ok_or(SYNTAX)?,
                false => &[],
            };
            match choice.replace((word, value)) {
                Some((earlier, _)) if compares(earlier) && !compares(word) => {
                    // Redis takes these in one order only, which it does not document.
                    return Err(unsupported("NX or XX after IFEQ or IFNE"));
                }
                Some((earlier, _)) if !earlier.eq_ignore_ascii_case(word) => {
                    return Err(SYNTAX.into());
                }
                _ => {}
            }
        }
        Ok(options)
    }

    fn lifetime(&self, workspace: &Workspace, command: &str) -> RedisResult<Option<i64>> {
        let time = (self.expiry).and_then(|(name, amount)| Some((TimeUnit::named(name)?, amount)));
        time.map(|(unit, amount)| unit.positive_lifetime(workspace, amount, command))
            .transpose()
    }

    fn holds_for(&self, workspace: &mut Workspace, key: &[u8]) -> RedisResult<bool> {
        let Some((name, expected)) = self.condition else {
            return Ok(true);
        };
        let slot = workspace.open(key, KeyAccess::Update)?;
        Ok(match compares(name) {
            false => slot.exists() == is(name, "XX"),
            true => (string(slot)?.map(str::as_bytes) == Some(expected)) == is(name, "IFEQ"),
        })
    }

    fn write(
        &self,
        workspace: &mut Workspace,
        key: &[u8],
        value: &[u8],
        lifetime: Option<i64>,
    ) -> RedisResult<()> {
        if !self.expiry.is_some_and(|(name, _)| is(name, "KEEPTTL")) {
            return put(workspace, key, value, lifetime);
        }
        let slot = workspace.open(key, KeyAccess::Update)?;
        slot.replace(Data::Text(text(value)?.into()), slot.deadline());
        Ok(())
    }
}
