//! Topic names and topic filters.
//!
//! Only the validators take arbitrary text. The other functions expect valid names and filters;
//! given anything else they do not panic, but their answer means nothing.

/// The longest name or filter in bytes, as its length travels in 16 bits.
pub const MAX_LEN: usize = u16::MAX as usize;

/// The topics of dead letters, which are `$dead/<kind>/<name>/<the message's own topic>`.
pub const DEAD_LETTERS: &str = "$dead/#";

/// Why text is not a topic name or filter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", self.as_str())]
pub enum TopicError {
    Empty,
    TooLong,
    UncleanText,
    WildcardInName,
    MisplacedPlus,
    MisplacedHash,
}

impl TopicError {
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Empty => "the topic is empty",
            Self::TooLong => "the topic is longer than 65535 bytes",
            Self::UncleanText => "the topic holds a control character or a non-character",
            Self::WildcardInName => "a topic name cannot hold + or #",
            Self::MisplacedPlus => "+ must be a whole level of a filter",
            Self::MisplacedHash => "# must be the whole last level of a filter",
        }
    }
}

/// Whether `text` is free of control characters and Unicode non-characters, on receiving which
/// clients may disconnect.
#[inline]
pub fn is_clean_text(text: &str) -> bool {
    every_byte(text, is_printable_ascii) || text.chars().all(is_clean_char)
}

/// Checks a topic that a message is published to.
#[inline]
pub fn validate_name(name: &str) -> Result<(), TopicError> {
    validate_length(name)?;
    if every_byte(name, |b| is_printable_ascii(b) & (b != b'+') & (b != b'#')) {
        Ok(())
    } else if name.contains(['+', '#']) {
        Err(TopicError::WildcardInName)
    } else if !name.chars().all(is_clean_char) {
        Err(TopicError::UncleanText)
    } else {
        Ok(())
    }
}

/// Checks a filter. Prefixes such as `$share/` are ordinary levels here.
pub fn validate_filter(filter: &str) -> Result<(), TopicError> {
    validate_length(filter)?;
    if !is_clean_text(filter) {
        return Err(TopicError::UncleanText);
    }
    let bytes = filter.as_bytes();
    for (at, &byte) in bytes.iter().enumerate() {
        let starts_level = || at == 0 || bytes[at - 1] == b'/';
        match (byte, bytes.get(at + 1)) {
            (b'#', None) | (b'+', None | Some(b'/')) if starts_level() => {}
            (b'#', _) => return Err(TopicError::MisplacedHash),
            (b'+', _) => return Err(TopicError::MisplacedPlus),
            _ => {}
        }
    }
    Ok(())
}

/// Whether `filter` matches `topic`. A leading wildcard matches no topic that starts with `$`.
#[inline]
pub fn matches(filter: &str, topic: &str) -> bool {
    if hides(filter, topic) {
        return false;
    }
    let (mut filter, mut topic) = (filter.as_bytes(), topic.as_bytes());
    loop {
        match (filter, topic) {
            ([b'#', ..], _) | ([] | [b'/', b'#'], []) => return true,
            ([b'+', rest @ ..], _) => {
                let level = topic.iter().position(|&b| b == b'/');
                (filter, topic) = (rest, &topic[level.unwrap_or(topic.len())..]);
            }
            ([wanted, filter_rest @ ..], [found, topic_rest @ ..]) if wanted == found => {
                (filter, topic) = (filter_rest, topic_rest);
            }
            _ => return false,
        }
    }
}

/// The topic that a dead letter was first published on, if this is a dead letter's.
#[inline]
pub fn dead_letter_origin(topic: &str) -> Option<&str> {
    topic.strip_prefix("$dead/")?.splitn(3, '/').nth(2)
}

/// Whether `filter` matches `topic`, or the topic that a dead letter there was first published on.
#[inline]
pub fn matches_either(filter: &str, topic: &str) -> bool {
    matches(filter, topic) || dead_letter_origin(topic).is_some_and(|it| matches(filter, it))
}

/// Whether `outer` matches every topic that `inner` matches.
pub fn covers(outer: &str, inner: &str) -> bool {
    if hides(outer, inner) {
        return false;
    }
    let (mut outer, mut inner) = (levels(outer), levels(inner));
    loop {
        match (outer.next(), inner.next()) {
            (Some("#"), _) | (None, None) => return true,
            (_, Some("#")) => return false,
            (Some(wide), Some(narrow)) if wide == "+" || wide == narrow => {}
            _ => return false,
        }
    }
}

/// Whether some topic matches both filters.
pub fn overlaps(a: &str, b: &str) -> bool {
    if hides(a, b) || hides(b, a) {
        return false;
    }
    let (mut a, mut b) = (levels(a), levels(b));
    loop {
        match (a.next(), b.next()) {
            (Some("#"), _) | (_, Some("#")) | (None, None) => return true,
            (Some(x), Some(y)) if x == y || x == "+" || y == "+" => {}
            _ => return false,
        }
    }
}

/// A filter for the topics that match both, unless there are none.
pub fn intersection(a: &str, b: &str) -> Option<String> {
    if !overlaps(a, b) {
        return None;
    }
    let (mut a, mut b, mut both) = (levels(a), levels(b), Vec::new());
    loop {
        match (a.next(), b.next()) {
            (Some("#"), level) => break both.extend(level.into_iter().chain(b)),
            (level, Some("#")) => break both.extend(level.into_iter().chain(a)),
            (Some("+"), Some(level)) | (Some(level), Some(_)) => both.push(level),
            _ => break,
        }
    }
    Some(both.join("/"))
}

/// The longest text that every topic matching `filter` starts with.
///
/// That is `a/` for `a/+`, but `a` for `a/#`, which matches its parent level too.
pub fn literal_prefix(filter: &str) -> &str {
    let literal = filter.strip_suffix("/#").unwrap_or(filter);
    &literal[..literal.find(['+', '#']).unwrap_or(literal.len())]
}

/// The levels of a filter. No topic is empty, so `#` and `/#` need one more level than they
/// spell, and are respelled to say so.
fn levels(filter: &str) -> std::str::Split<'_, char> {
    match filter {
        "#" => "+/#",
        "/#" => "/+/#",
        other => other,
    }
    .split('/')
}

#[inline]
fn hides(filter: &str, topic: &str) -> bool {
    topic.starts_with('$') && matches!(filter.as_bytes(), [b'+' | b'#', ..])
}

#[inline]
fn validate_length(topic: &str) -> Result<(), TopicError> {
    match topic.len() {
        0 => Err(TopicError::Empty),
        1..=MAX_LEN => Ok(()),
        _ => Err(TopicError::TooLong),
    }
}

/// Whether every byte passes `test`. It takes eight at a time, and the last eight may overlap.
#[inline]
fn every_byte(text: &str, test: impl Fn(u8) -> bool) -> bool {
    let all_of = |bytes: &[u8]| bytes.iter().fold(true, |all, &byte| all & test(byte));
    let bytes = text.as_bytes();
    match bytes.last_chunk::<8>() {
        Some(last) => {
            (bytes.as_chunks::<8>().0.iter()).fold(all_of(last), |all, it| all & all_of(it))
        }
        None => all_of(bytes),
    }
}

#[inline]
fn is_printable_ascii(byte: u8) -> bool {
    matches!(byte, b' '..=b'~')
}

pub fn is_clean_char(c: char) -> bool {
    let non_character = matches!(c, '\u{FDD0}'..='\u{FDEF}') || u32::from(c) & 0xFFFE == 0xFFFE;
    !c.is_control() && !non_character
}
