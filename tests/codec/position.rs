//! Replay positions and times.

use crate::mqtt::position::*;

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
        ("2w", Position::Ago(1_209_600_000)),
        ("1h30m", Position::Ago(5_400_000)),
        ("1w1d1h1m1s", Position::Ago(694_861_000)),
        ("9999999999999999w1s", Position::Ago(u64::MAX)),
        ("1970-01-02", Position::Time(86_400_000)),
        ("20261225", Position::Offset(20_261_225)),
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
        "5y",
        "30m1h",
        "1h1h",
        "1h30",
        "h30m",
        "1h 30m",
        "1h+30m",
        "1ms",
        "1.5h",
        "last-",
        "last--1",
        "2026-02-30",
        "2026-12",
        "2026-12-25T10",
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

#[test]
fn format_1_knew_no_dates_weeks_or_mixed_ages() {
    for text in ["2w", "1h30m", "2026-12-25"] {
        assert!(!is_in_format_1(text), "{text}");
    }
    for text in ["earliest", "7", "15m", "last-5", "2026-12-25T10:00:00Z"] {
        assert!(is_in_format_1(text), "{text}");
    }
}
