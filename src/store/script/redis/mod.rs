//! Redis's commands, run on a private copy of a script's keys. Nothing here knows of Lua.
//!
//! A command does what Redis 8 does, and checks its arguments in the same order. Where it cannot, it
//! ends the script with [`RedisError::Unsupported`].

mod expiry;
mod hashes;
mod keys;
mod lcs;
mod long_double;
mod scan;
mod set_algebra;
mod sets;
mod string_options;
mod strings;
mod table;
mod workspace;

pub use workspace::Workspace;

use super::budget::ScriptFailure;

/// A reply in Redis's terms.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum RedisReply {
    Nil,
    Status(&'static str),
    Integer(i64),
    Text(Vec<u8>),
    List(Vec<RedisReply>),
}

impl RedisReply {
    const OK: Self = Self::Status("OK");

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

/// What is left of the memory budget for one reply. A command can ask for one large value any number
/// of times.
#[derive(Clone, Copy)]
struct ReplyRoom {
    left: usize,
    budget: usize,
}

impl ReplyRoom {
    fn spend(&mut self, bytes: usize) -> Result<(), ScriptFailure> {
        self.left = (self.left.checked_sub(bytes)).ok_or(ScriptFailure::Memory(self.budget))?;
        Ok(())
    }

    fn text(&mut self, text: Option<impl AsRef<[u8]>>) -> RedisResult {
        let text = text.as_ref().map(AsRef::as_ref);
        self.spend(size_of::<RedisReply>() + text.map_or(0, <[u8]>::len))?;
        Ok(text.map_or(RedisReply::Nil, |text| RedisReply::Text(text.into())))
    }

    fn list(&mut self, texts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> RedisResult {
        let items = texts.into_iter().map(|text| self.text(Some(text)));
        items.collect::<Result<_, _>>().map(RedisReply::List)
    }
}

/// Why a command did nothing.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum RedisError {
    /// An error reply that Redis gives too, which the script may catch.
    Reply(String),
    /// Redis would have done it. A script that caught this would commit the wrong thing, so it ends.
    Unsupported(String),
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

type RedisResult<T = RedisReply> = Result<T, RedisError>;
/// A command's arguments, after its name.
type Arguments<'a> = &'a [&'a [u8]];

const WRONG_TYPE: &str = "WRONGTYPE Operation against a key holding the wrong kind of value";
const SYNTAX: &str = "ERR syntax error";

pub fn has_command(name: &str) -> bool {
    table::find(name.as_bytes()).is_some()
}

/// Runs one command: its name, then its arguments.
pub fn execute(workspace: &mut Workspace, words: &[&[u8]]) -> RedisResult {
    let (name, arguments) = words
        .split_first()
        .ok_or("ERR Please specify at least one argument for this redis lib call")?;
    let Some(command) = table::find(name) else {
        return Err(RedisError::Unsupported(format!(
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
    if command.writes && workspace.is_read_only {
        return Err("ERR Write commands are not allowed from read-only scripts.".into());
    } else if command.writes {
        workspace.charge(arguments)?;
    }
    (command.run)(workspace, arguments)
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

fn unsupported(what: impl std::fmt::Display) -> RedisError {
    RedisError::Unsupported(format!("ERR {what} is not supported"))
}

/// Checks that a word is UTF-8. Strings and hashes are stored as JSON, which has no binary.
fn text(word: &[u8]) -> RedisResult<&str> {
    str::from_utf8(word)
        .map_err(|_| RedisError::Unsupported(format!("ERR {} is not UTF-8", quoted(word))))
}

fn wrong_count(command: &str) -> RedisError {
    RedisError::Reply(format!(
        "ERR wrong number of arguments for '{command}' command"
    ))
}

/// Reads words as names and values.
fn pairs<'a>(words: Arguments<'a>, command: &str) -> RedisResult<&'a [[&'a [u8]; 2]]> {
    match words.as_chunks() {
        (pairs, []) => Ok(pairs),
        _ => Err(wrong_count(command)),
    }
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

fn integer(word: &[u8]) -> RedisResult<i64> {
    parse_integer(word).ok_or_else(|| "ERR value is not an integer or out of range".into())
}

/// Parses a count of at least `least`, or fails with `error`.
fn parse_count(word: &[u8], least: i64, error: &str) -> RedisResult<usize> {
    let count = parse_integer(word).filter(|&it| it >= least).ok_or(error)?;
    Ok(usize::try_from(count).unwrap_or(usize::MAX))
}

fn add(value: i64, increment: i64) -> RedisResult<i64> {
    let sum = value.checked_add(increment);
    sum.ok_or_else(|| "ERR increment or decrement would overflow".into())
}
