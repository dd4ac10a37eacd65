//! Redis's commands, run on a private copy of a script's keys. Nothing here knows of Lua.

mod hashes;
mod keys;
mod sets;
mod strings;
mod workspace;

pub use workspace::Workspace;

use super::budget::ScriptFailure;

/// A reply in Redis's terms.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum RedisReply {
    Nil,
    /// The status `OK`.
    Ok,
    Integer(i64),
    Text(Vec<u8>),
    List(Vec<RedisReply>),
}

impl RedisReply {
    fn count(count: usize) -> Self {
        Self::Integer(count as i64)
    }

    fn flag(flag: bool) -> Self {
        Self::Integer(flag.into())
    }

    fn text_or_nil(text: Option<&str>) -> Self {
        text.map_or(Self::Nil, |text| Self::Text(text.into()))
    }
}

/// Why a command did nothing.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum RedisError {
    /// An error reply, which the script may catch.
    Reply(String),
    /// A failure that ends the script.
    Fatal(ScriptFailure),
}

impl From<&str> for RedisError {
    fn from(reply: &str) -> Self {
        Self::Reply(reply.to_owned())
    }
}

impl From<ScriptFailure> for RedisError {
    fn from(failure: ScriptFailure) -> Self {
        Self::Fatal(failure)
    }
}

type RedisResult = Result<RedisReply, RedisError>;

/// A command's arguments, after its name.
type Arguments<'a> = &'a [&'a [u8]];

const WRONG_TYPE: &str = "WRONGTYPE Operation against a key holding the wrong kind of value";

struct RedisCommand {
    name: &'static str,
    min_arguments: usize,
    max_arguments: usize,
    /// Whether the command's arguments count against the write budget.
    writes: bool,
    run: fn(&mut Workspace, Arguments) -> RedisResult,
}

const fn command(
    name: &'static str,
    (min_arguments, max_arguments): (usize, usize),
    writes: bool,
    run: fn(&mut Workspace, Arguments) -> RedisResult,
) -> RedisCommand {
    RedisCommand {
        name,
        min_arguments,
        max_arguments,
        writes,
        run,
    }
}

const ANY: usize = usize::MAX;
const READS: bool = false;
const WRITES: bool = true;

const COMMANDS: &[RedisCommand] = &[
    command("GET", (1, 1), READS, strings::get),
    command("SET", (2, ANY), WRITES, strings::set),
    command("INCR", (1, 1), WRITES, strings::incr),
    command("INCRBY", (2, 2), WRITES, strings::incrby),
    command("DECR", (1, 1), WRITES, strings::decr),
    command("DEL", (1, ANY), WRITES, keys::del),
    command("EXISTS", (1, ANY), READS, keys::exists),
    command("EXPIRE", (2, ANY), WRITES, keys::expire),
    command("TTL", (1, 1), READS, keys::ttl),
    command("HGET", (2, 2), READS, hashes::hget),
    command("HMGET", (2, ANY), READS, hashes::hmget),
    command("HGETALL", (1, 1), READS, hashes::hgetall),
    command("HSET", (3, ANY), WRITES, hashes::hset),
    command("HMSET", (3, ANY), WRITES, hashes::hmset),
    command("HSETNX", (3, 3), WRITES, hashes::hsetnx),
    command("HDEL", (2, ANY), WRITES, hashes::hdel),
    command("HEXISTS", (2, 2), READS, hashes::hexists),
    command("HINCRBY", (3, 3), WRITES, hashes::hincrby),
    command("SADD", (2, ANY), WRITES, sets::sadd),
    command("SREM", (2, ANY), WRITES, sets::srem),
    command("SISMEMBER", (2, 2), READS, sets::sismember),
    command("SCARD", (1, 1), READS, sets::scard),
    command("SMEMBERS", (1, 1), READS, sets::smembers),
    command("PUBLISH", (2, 2), WRITES, publish),
];

/// Runs one command: its name, then its arguments.
pub fn execute(workspace: &mut Workspace, words: &[&[u8]]) -> RedisResult {
    let (name, arguments) = words
        .split_first()
        .ok_or("ERR Please specify at least one argument for this redis lib call")?;
    let Some(command) = COMMANDS.iter().find(|command| is(name, command.name)) else {
        return Err(RedisError::Reply(format!(
            "ERR Unknown Redis command called from script: {} is not supported",
            quoted(name)
        )));
    };
    if !(command.min_arguments..=command.max_arguments).contains(&arguments.len()) {
        return Err(RedisError::Reply(format!(
            "ERR Wrong number of args calling Redis command from script: {}",
            command.name
        )));
    }
    if command.writes {
        workspace.charge(arguments)?;
    }
    (command.run)(workspace, arguments)
}

/// Runs PUBLISH. Redis replies with the number of receivers, which is unknown before the commit.
fn publish(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    workspace.publish(text(arguments[0])?, arguments[1])?;
    Ok(RedisReply::Integer(0))
}

fn is(word: &[u8], keyword: &str) -> bool {
    word.eq_ignore_ascii_case(keyword.as_bytes())
}

/// A script's bytes, made short and safe enough for an error message.
fn quoted(word: &[u8]) -> String {
    format!(
        "{:?}",
        String::from_utf8_lossy(&word[..word.len().min(128)])
    )
}

/// Checks that a word is UTF-8. Strings and hashes are stored as JSON, which has no binary.
fn text(word: &[u8]) -> Result<&str, RedisError> {
    str::from_utf8(word)
        .map_err(|_| RedisError::Reply(format!("ERR {} is not UTF-8", quoted(word))))
}

/// Parses an integer only as Redis would print it: no `+`, no leading zero and no `-0`.
fn parse_integer(word: &[u8]) -> Option<i64> {
    match word {
        [b'0'] | [b'1'..=b'9', ..] | [b'-', b'1'..=b'9', ..] => {
            str::from_utf8(word).ok()?.parse().ok()
        }
        _ => None,
    }
}

fn integer(word: &[u8]) -> Result<i64, RedisError> {
    parse_integer(word).ok_or_else(|| "ERR value is not an integer or out of range".into())
}

fn add(value: i64, increment: i64) -> Result<i64, RedisError> {
    let sum = value.checked_add(increment);
    sum.ok_or_else(|| "ERR increment or decrement would overflow".into())
}
