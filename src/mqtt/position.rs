//! The `<from>` of a replay, and the text form of message times.

use std::fmt::Display;
use std::str::FromStr;

use jiff::Timestamp;

/// Where a replay starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    Earliest,
    Latest,
    Offset(u64),
    /// A time, in milliseconds since 1970.
    Time(u64),
    /// An age, in milliseconds before now.
    Ago(u64),
    /// This many of the newest messages that match.
    Last(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", Self::TEXT)]
pub struct BadPosition;

impl BadPosition {
    pub const TEXT: &str = "a replay position is earliest, latest, an offset, \
        a time such as 2026-12-25T10:00:00Z, an age such as 15m, or a count such as last-50";
}

impl FromStr for Position {
    type Err = BadPosition;

    fn from_str(text: &str) -> Result<Self, BadPosition> {
        match text {
            "earliest" => Some(Self::Earliest),
            "latest" => Some(Self::Latest),
            _ => match text.strip_prefix("last-") {
                Some(count) => number(count).map(Self::Last),
                None => (number(text).map(Self::Offset))
                    .or_else(|| age(text).map(Self::Ago))
                    .or_else(|| time(text).map(Self::Time)),
            },
        }
        .ok_or(BadPosition)
    }
}

/// Formats a time as RFC 3339 in UTC, with milliseconds.
pub fn format_time(unix_ms: u64) -> impl Display {
    let time = (i64::try_from(unix_ms).ok())
        .and_then(|ms| Timestamp::from_millisecond(ms).ok())
        .unwrap_or(Timestamp::MAX);
    std::fmt::from_fn(move |f| write!(f, "{time:.3}"))
}

fn number(text: &str) -> Option<u64> {
    // `parse` alone would accept a plus sign.
    text.parse().ok().filter(|_| !text.starts_with('+'))
}

fn age(text: &str) -> Option<u64> {
    let (unit, ms) = [
        ('s', 1_000),
        ('m', 60_000),
        ('h', 3_600_000),
        ('d', 86_400_000),
    ]
    .into_iter()
    .find(|&(unit, _)| text.ends_with(unit))?;
    Some(number(text.strip_suffix(unit)?)?.saturating_mul(ms))
}

fn time(text: &str) -> Option<u64> {
    let nanoseconds = text.parse::<Timestamp>().ok()?.as_nanosecond();
    // The time is rounded up, since a message of the millisecond below is before it.
    u64::try_from(u128::try_from(nanoseconds).unwrap_or(0).div_ceil(1_000_000)).ok()
}
