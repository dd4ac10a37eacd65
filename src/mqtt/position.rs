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
    /// Milliseconds since 1970.
    Time(u64),
    /// Milliseconds before now.
    Ago(u64),
    /// The newest so many messages that match.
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

/// RFC 3339 in UTC, with milliseconds.
pub fn format_time(unix_ms: u64) -> impl Display {
    let time = (i64::try_from(unix_ms).ok())
        .and_then(|ms| Timestamp::from_millisecond(ms).ok())
        .unwrap_or(Timestamp::MAX);
    std::fmt::from_fn(move |f| write!(f, "{time:.3}"))
}

fn number(text: &str) -> Option<u64> {
    // `parse` alone would take a sign.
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
    // Rounded up: a message stamped with the millisecond below is before this time.
    u64::try_from(u128::try_from(nanoseconds).unwrap_or(0).div_ceil(1_000_000)).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_every_kind_of_position() {
        for (text, position) in [
            ("earliest", Position::Earliest),
            ("latest", Position::Latest),
            ("1234", Position::Offset(1234)),
            ("last-50", Position::Last(50)),
            ("90s", Position::Ago(90_000)),
            ("15m", Position::Ago(900_000)),
            ("2h", Position::Ago(7_200_000)),
            ("1d", Position::Ago(86_400_000)),
            ("1970-01-01T00:00:01Z", Position::Time(1_000)),
            ("1970-01-01T01:00:01+01:00", Position::Time(1_000)),
            ("1970-01-01T00:00:01.0001Z", Position::Time(1_001)),
            ("1900-01-01T00:00:00Z", Position::Time(0)),
        ] {
            assert_eq!(text.parse(), Ok(position), "{text}");
        }
    }

    #[test]
    fn refuses_other_text() {
        for text in [
            "",
            "m",
            "-5",
            "+5",
            "5w",
            "1.5h",
            "last-",
            "last--1",
            "2026-12-25",
            "2026-12-25T10:00:00",
            "99999999999999999999",
        ] {
            assert_eq!(text.parse::<Position>(), Err(BadPosition), "{text}");
        }
    }

    #[test]
    fn times_always_have_milliseconds() {
        assert_eq!(format_time(1_000).to_string(), "1970-01-01T00:00:01.000Z");
    }
}
