//! Positions in history, such as the `<from>` of a replay, and the text form of message times.

use std::fmt::Display;
use std::str::FromStr;

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::Offset;

const UNITS: [(char, u64); 5] = [
    ('w', 604_800_000),
    ('d', 86_400_000),
    ('h', 3_600_000),
    ('m', 60_000),
    ('s', 1_000),
];

/// Where a replay starts, or where a range of history starts or ends.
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
        a time such as 2026-12-25T10:00:00Z, a date such as 2026-12-25, \
        an age such as 15m, 1h30m or 2w, or a count such as last-50";
}

impl Position {
    /// Whether it is plain from the two positions alone that nothing lies between them.
    pub fn is_at_or_after(self, other: Self) -> bool {
        match (self, other) {
            (Self::Offset(this), Self::Offset(other)) | (Self::Time(this), Self::Time(other)) => {
                this >= other
            }
            (Self::Ago(this), Self::Ago(other)) | (Self::Last(this), Self::Last(other)) => {
                this <= other
            }
            _ => false,
        }
    }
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

/// Reads numbers with units, each unit smaller than the one before.
fn age(mut text: &str) -> Option<u64> {
    let mut total = None;
    for (unit, ms) in UNITS {
        if let Some((count, rest)) = text.split_once(unit) {
            let part = number(count)?.saturating_mul(ms);
            (total, text) = (Some(part.saturating_add(total.unwrap_or(0))), rest);
        }
    }
    total.filter(|_| text.is_empty())
}

/// Reads a date as its midnight in UTC.
fn midnight(text: &str) -> Option<Timestamp> {
    // The parser would also take a time of day with no zone, and drop it.
    let date = text
        .parse::<Date>()
        .ok()
        .filter(|it| it.to_string() == text)?;
    Offset::UTC.to_timestamp(date.into()).ok()
}

/// Whether the release that wrote format 1 could read a position. It knew no dates, no weeks and no
/// ages of several units.
pub fn is_in_format_1(text: &str) -> bool {
    let is_one_unit = || {
        text.strip_suffix(['d', 'h', 'm', 's'])
            .and_then(number)
            .is_some()
    };
    midnight(text).is_none() && (age(text).is_none() || is_one_unit())
}

fn time(text: &str) -> Option<u64> {
    let nanoseconds = text
        .parse()
        .ok()
        .or_else(|| midnight(text))?
        .as_nanosecond();
    // The time is rounded up, since a message of the millisecond below is before it.
    u64::try_from(u128::try_from(nanoseconds).unwrap_or(0).div_ceil(1_000_000)).ok()
}
