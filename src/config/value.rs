//! Readers for single values. Each starts from text, so a value means the same in a file and in a
//! variable, and each says what it expected.

use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use jiff::{Span, SpanRelativeTo};
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use crate::mqtt::topic;

/// This is long enough to mean "for ever", and short enough to add to any clock.
const LONGEST_DURATION: Duration = Duration::from_hours(100 * 366 * 24);

pub(super) fn parsed<'de, D: Deserializer<'de>, T>(
    input: D,
    parse: impl FnOnce(&str) -> Result<T, String>,
) -> Result<T, D::Error> {
    parse(String::deserialize(input)?.trim()).map_err(D::Error::custom)
}

pub(super) fn one_of<'de, D: Deserializer<'de>, T: Copy>(
    input: D,
    choices: &[(&str, T)],
) -> Result<T, D::Error> {
    parsed(input, |text| {
        let chosen = choices.iter().find(|c| c.0.eq_ignore_ascii_case(text));
        chosen.map(|&(_, value)| value).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
            format!("{text:?} is not one of {}", names.join(", "))
        })
    })
}

/// Reads a boolean more strictly than the `config` crate, which takes any number but 0 for true.
pub(super) fn boolean<'de, D: Deserializer<'de>>(input: D) -> Result<bool, D::Error> {
    one_of(input, &[("true", true), ("false", false)])
}

/// Reads a whole number from 1 up.
pub(super) fn count<'de, D: Deserializer<'de>, T: TryFrom<u64>>(input: D) -> Result<T, D::Error> {
    parsed(input, |text| match text.parse::<u64>() {
        Ok(count @ 1..) => T::try_from(count).map_err(|_| format!("{count} is too large")),
        _ => Err(format!("{text:?} is not a whole number of at least 1")),
    })
}

pub(super) fn some_count<'de, D: Deserializer<'de>, T: TryFrom<u64>>(
    input: D,
) -> Result<Option<T>, D::Error> {
    count(input).map(Some)
}

/// Reads a number of bytes from `MIN` to `MAX`, with or without a unit.
pub(super) fn size<'de, D: Deserializer<'de>, T: TryFrom<u64>, const MIN: u64, const MAX: u64>(
    input: D,
) -> Result<T, D::Error> {
    parsed(input, |text| match text.parse() {
        Ok(ByteSize(bytes)) if bytes < MIN => {
            Err(format!("{text:?} is below the least, {}", ByteSize(MIN)))
        }
        Ok(ByteSize(bytes)) if bytes > MAX => {
            Err(format!("{text:?} is above the most, {}", ByteSize(MAX)))
        }
        Ok(ByteSize(bytes)) => T::try_from(bytes).map_err(|_| format!("{text:?} is too large")),
        Err(_) => Err(format!("{text:?} is not a size such as \"64MiB\"")),
    })
}

pub(super) fn some_size<'de, D: Deserializer<'de>, const MIN: u64>(
    input: D,
) -> Result<Option<u64>, D::Error> {
    size::<D, u64, MIN, { u64::MAX }>(input).map(Some)
}

pub(super) fn parse_duration(text: &str) -> Result<Duration, String> {
    let duration = text
        .parse::<Span>()
        .and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()))
        .and_then(Duration::try_from);
    match duration {
        Ok(duration) if duration <= LONGEST_DURATION => Ok(duration),
        Ok(_) => Err(format!("{text:?} is longer than 100 years")),
        Err(_) => Err(format!(
            "{text:?} is not a duration such as \"30s\" (units: ms, s, m, h, d, w)"
        )),
    }
}

pub(super) fn duration<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    parsed(input, parse_duration)
}

pub(super) fn positive_duration<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    match duration(input)? {
        Duration::ZERO => Err(D::Error::custom("must be longer than zero")),
        positive => Ok(positive),
    }
}

pub(super) fn some_positive_duration<'de, D: Deserializer<'de>>(
    input: D,
) -> Result<Option<Duration>, D::Error> {
    positive_duration(input).map(Some)
}

pub(super) fn path<'de, D: Deserializer<'de>>(input: D) -> Result<PathBuf, D::Error> {
    parsed(input, |text| match text {
        "" => Err("the path is empty".to_owned()),
        path => Ok(path.into()),
    })
}

pub(super) fn some_path<'de, D: Deserializer<'de>>(input: D) -> Result<Option<PathBuf>, D::Error> {
    path(input).map(Some)
}

pub(super) fn filters<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    let filters = Vec::<String>::deserialize(input)?;
    for filter in &filters {
        topic::validate_filter(filter)
            .map_err(|error| D::Error::custom(format_args!("{filter:?}: {error}")))?;
    }
    Ok(filters)
}

/// Reads a name of letters, digits and `marks`.
pub(super) fn name<'de, D: Deserializer<'de>>(input: D, marks: &str) -> Result<String, D::Error> {
    parsed(input, |text| {
        let is_allowed = |it: char| it.is_ascii_alphanumeric() || marks.contains(it);
        if (1..=128).contains(&text.len()) && text.chars().all(is_allowed) {
            return Ok(text.to_owned());
        }
        Err(format!(
            "{text:?} is not 1 to 128 letters, digits and any of {marks:?}"
        ))
    })
}
