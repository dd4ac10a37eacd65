//! Commands that pick some of a hash or a set: by a pattern, or at random.

use super::hashes::{entries, hash};
use super::sets::{SetOverlay, in_order, set, srem};
use super::workspace::KeyAccess;
use super::{Arguments, RedisReply, RedisResult, SYNTAX, Workspace};
use super::{integer, is, parse_count, unsupported};

/// Matching cannot be interrupted, and may compare each byte of a pattern with each of a name.
const MAX_MATCHING_WORK: usize = 1 << 28;

pub fn hscan(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    check_cursor(arguments[1])?;
    let mut room = workspace.reply_room();
    let hash = hash(workspace.open(arguments[0], KeyAccess::Read)?)?;
    let mut scan = ScanOptions::parse(hash.map_or(&[], |_| &arguments[2..]))?;
    let mut words = Vec::new();
    for (name, value) in entries(hash) {
        if scan.wants(name.as_bytes())? {
            words.push(name);
            words.extend(scan.with_values.then_some(value));
        }
    }
    room.list(words).map(last_page)
}

pub fn sscan(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    check_cursor(arguments[1])?;
    let mut room = workspace.reply_room();
    let set = set(workspace.open(arguments[0], KeyAccess::Read)?)?;
    let mut scan = ScanOptions::parse(set.map_or(&[], |_| &arguments[2..]))?;
    if !scan.with_values {
        return Err("ERR NOVALUES option can only be used in HSCAN".into());
    }
    let mut members = Vec::new();
    for member in set.into_iter().flat_map(SetOverlay::members) {
        members.extend(scan.wants(member)?.then_some(member));
    }
    room.list(in_order(members)).map(last_page)
}

fn check_cursor(word: &[u8]) -> RedisResult<()> {
    let is_number = str::from_utf8(word).is_ok_and(|it| it.parse::<u64>().is_ok());
    is_number
        .then_some(())
        .ok_or_else(|| "ERR invalid cursor".into())
}

/// One page has everything, whatever `COUNT` says, as it has in Redis for a small hash or set.
fn last_page(items: RedisReply) -> RedisReply {
    RedisReply::List(vec![RedisReply::Text("0".into()), items])
}

struct ScanOptions<'a> {
    pattern: &'a [u8],
    with_values: bool,
    work: usize,
}

impl<'a> ScanOptions<'a> {
    fn parse(words: Arguments<'a>) -> RedisResult<Self> {
        let mut scan = Self {
            pattern: b"*",
            with_values: true,
            work: 0,
        };
        let mut words = words.iter();
        while let Some(word) = words.next() {
            if is(word, "NOVALUES") {
                scan.with_values = false;
            } else if is(word, "MATCH") {
                scan.pattern = words.next().ok_or(SYNTAX)?;
            } else if !is(word, "COUNT") || integer(words.next().ok_or(SYNTAX)?)? < 1 {
                return Err(SYNTAX.into());
            }
        }
        Ok(scan)
    }

    fn wants(&mut self, name: &[u8]) -> RedisResult<bool> {
        self.work = self
            .work
            .saturating_add(self.pattern.len().saturating_mul(name.len()));
        match self.work {
            _ if self.pattern == b"*" => Ok(true),
            MAX_MATCHING_WORK.. => Err(unsupported("a MATCH this long on this much text")),
            // In Redis no other pattern of stars matches an empty name.
            _ => Ok(glob_matches(self.pattern, name) && name.is_empty() == self.pattern.is_empty()),
        }
    }
}

/// Matches `*`, `?`, `[a-z]`, `[^a]` and `\`.
fn glob_matches(mut pattern: &[u8], mut text: &[u8]) -> bool {
    // Only the last star ever needs to take more.
    let mut after_star = None;
    while let [byte, rest @ ..] = text {
        if let [b'*', later @ ..] = pattern {
            (pattern, after_star) = (later, Some((later, text)));
        } else if let Some(later) = match_byte(pattern, *byte) {
            (pattern, text) = (later, rest);
        } else if let Some((later, [_, shorter @ ..])) = after_star {
            (pattern, text, after_star) = (later, shorter, Some((later, shorter)));
        } else {
            return false;
        }
    }
    pattern.iter().all(|&it| it == b'*')
}

/// Returns the rest of the pattern, if its first item matches `byte`.
fn match_byte(pattern: &[u8], byte: u8) -> Option<&[u8]> {
    let (is_negated, mut class) = match pattern {
        [] => return None,
        [b'?', rest @ ..] => return Some(rest),
        [b'[', b'^', class @ ..] => (true, class),
        [b'[', class @ ..] => (false, class),
        [b'\\', literal, rest @ ..] | [literal, rest @ ..] => {
            return (*literal == byte).then_some(rest);
        }
    };
    let mut is_listed = false;
    loop {
        let (a, b);
        (a, b, class) = match class {
            [b'\\', literal, rest @ ..] => (literal, literal, rest),
            [b']', rest @ ..] | rest @ [] => return (is_listed != is_negated).then_some(rest),
            [a, b'-', b, rest @ ..] => (a, b, rest),
            [literal, rest @ ..] => (literal, literal, rest),
        };
        is_listed |= (a.min(b)..=a.max(b)).contains(&&byte);
    }
}

pub fn hrandfield(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let count = arguments.get(1).map(|it| integer(it)).transpose()?;
    let width = match arguments {
        [_] | [_, _] => 1,
        [_, _, option] if is(option, "WITHVALUES") => 2,
        _ => return Err(SYNTAX.into()),
    };
    let mut room = workspace.reply_room();
    let all = Vec::from_iter(entries(hash(
        workspace.open(arguments[0], KeyAccess::Read)?,
    )?));
    match count {
        None => room.text(fastrand::choice(all).map(|it| it.0)),
        Some(count) => room.list(
            sample(all, count).flat_map(|(name, value)| [name, value].into_iter().take(width)),
        ),
    }
}

pub fn srandmember(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    let count = match arguments {
        [_] => None,
        [_, count] => Some(integer(count)?),
        _ => return Err(SYNTAX.into()),
    };
    let mut room = workspace.reply_room();
    let set = set(workspace.open(arguments[0], KeyAccess::Read)?)?;
    match count {
        None => room.text(set.and_then(|it| it.members().nth(fastrand::usize(..it.size().max(1))))),
        Some(count) => room.list(sample(
            in_order(set.into_iter().flat_map(SetOverlay::members)),
            count,
        )),
    }
}

pub fn spop(workspace: &mut Workspace, arguments: Arguments) -> RedisResult {
    if let [_, count] = arguments {
        parse_count(count, 0, "ERR value is out of range, must be positive")?;
    }
    let reply = srandmember(workspace, arguments)?;
    let members = match &reply {
        RedisReply::List(members) => &members[..],
        member => std::slice::from_ref(member),
    };
    let members = members.iter().filter_map(|member| match member {
        RedisReply::Text(member) => Some(&member[..]),
        _ => None,
    });
    let words = Vec::from_iter([arguments[0]].into_iter().chain(members));
    workspace.charge(&words[1..])?;
    srem(workspace, &words)?;
    Ok(reply)
}

/// Picks `count` different items, or as many with repeats if it is negative.
fn sample<T: Copy>(mut items: Vec<T>, count: i64) -> impl Iterator<Item = T> {
    let wanted = usize::try_from(count.unsigned_abs()).unwrap_or(usize::MAX);
    if count > 0 && wanted < items.len() {
        fastrand::shuffle(&mut items);
    }
    (0..wanted).map_while(move |index| match count {
        0.. => items.get(index).copied(),
        _ => fastrand::choice(&items).copied(),
    })
}
