//! The settings that apply to the whole broker.

use std::str::FromStr;

use super::directives::{Directive, Directives, Scope};
use super::listeners::ImportedListener;
use super::toml::{self, Document};
use crate::config::{Config, FileError};

const SMALLEST_PACKET: u32 = 64;
const LARGEST_PACKET: u32 = 256 << 20;
/// Room in a packet for the longest topic, and as much again for properties.
const PUBLISH_OVERHEAD: u32 = 128 << 10;

const HOUR: u64 = 3600;
const DAY: u64 = 24 * HOUR;
const YEAR: u64 = 365 * DAY;
/// The units of `persistent_client_expiration`, in seconds. Its `m` is a month, not a minute.
const UNITS: [(char, u64); 6] = [
    ('s', 1),
    ('h', HOUR),
    ('d', DAY),
    ('w', 7 * DAY),
    ('m', 30 * DAY),
    ('y', YEAR),
];

/// Caddis's log levels, quietest first, with the `log_type` values that each covers.
const LEVELS: [(&str, &[&str]); 5] = [
    ("off", &["none"]),
    ("error", &["error"]),
    ("warn", &["warning"]),
    ("info", &["notice", "information"]),
    (
        "debug",
        &["debug", "subscribe", "unsubscribe", "websockets", "all"],
    ),
];

pub fn write_data_dir(directives: &Directives, out: &mut Document) -> Result<(), FileError> {
    let all = directives.all();
    if let Some(persistence) = all.last_of(&["persistence", "retained_persistence"])
        && persistence.flag()?
    {
        persistence.carry();
    }
    if let Some(location) = all.get("persistence_location") {
        location.carry();
        location.remark("Caddis keeps a folder of its own there, and does not read mosquitto.db");
        out.set(
            "data_dir",
            toml::path(&location.path()?.join("caddis-data")),
        );
    }
    Ok(())
}

pub fn write_tables(
    directives: &Directives,
    listeners: &[ImportedListener],
    out: &mut Document,
) -> Result<(), FileError> {
    out.gap();
    out.comment(
        "Whoever may read a topic may replay its past messages. To keep some out of history:",
    );
    out.comment("[history]");
    out.comment("exclude = [\"private/#\"]");

    let all = directives.all();
    let sessions = [
        ("max_backlog", max_backlog(&all)?.map(|n| n.to_string())),
        ("max_inflight", max_inflight(&all)?.map(|n| n.to_string())),
        ("max_absence", max_absence(&all)?),
    ];
    out.table_if_any("[sessions]", &sessions);

    let (packet_size, payload_size) = size_limits(&all)?;
    let max_clients = max_clients(&all)?;
    let max_connections = max_connections(&all, listeners)?
        .into_iter()
        .chain(max_clients)
        .min();
    let limits = [
        ("max_packet_size", packet_size.map(u64::from)),
        ("max_payload_size", payload_size.map(u64::from)),
        ("max_connections", max_connections),
        ("max_sessions", max_clients),
    ];
    out.table_if_any("[limits]", &limits);

    if let Some(level) = log_level(&all) {
        out.table("[log]");
        out.set("level", toml::string(level));
    }
    Ok(())
}

/// Carries over a directive whose value is a number, if the file has it.
fn number<T: FromStr>(all: &Scope, name: &str) -> Result<Option<T>, FileError> {
    all.carry(&[name]);
    all.get(name).map(Directive::number).transpose()
}

/// Mosquitto takes 0 or less as no limit, which is Caddis's default.
fn max_backlog(all: &Scope) -> Result<Option<i64>, FileError> {
    let most = number(all, "max_queued_messages")?.filter(|most| *most > 0);
    if let Some(directive) = most.and(all.get("max_queued_messages")) {
        directive.remark(
            "a full queue drops its oldest message, not its newest; \
             remove sessions.max_backlog to lose none",
        );
    }
    Ok(most)
}

/// Mosquitto takes 0 or less as no limit, and then only the supply of packet ids is one.
fn max_inflight(all: &Scope) -> Result<Option<u16>, FileError> {
    let Some(directive) = all.get("max_inflight_messages") else {
        return Ok(None);
    };
    directive.carry();
    match directive.number::<i64>()? {
        ..=0 => Ok(Some(u16::MAX)),
        most => (most.try_into().map(Some)).map_err(|_| directive.invalid("at most 65535")),
    }
}

/// The duration as TOML. With 0, or more than the century that Caddis takes, sessions never end.
fn max_absence(all: &Scope) -> Result<Option<String>, FileError> {
    let Some(directive) = all.get("persistent_client_expiration") else {
        return Ok(None);
    };
    directive.carry();
    let seconds = UNITS.iter().find_map(|&(unit, seconds)| {
        let count: u64 = directive.value.strip_suffix(unit)?.parse().ok()?;
        Some(count.saturating_mul(seconds))
    });
    let duration = match seconds {
        None => return Err(directive.invalid("a whole number and one of s, h, d, w, m or y")),
        Some(seconds) if seconds == 0 || seconds > 100 * YEAR => return Ok(None),
        Some(seconds) if seconds % DAY == 0 => format!("{}d", seconds / DAY),
        Some(seconds) if seconds % HOUR == 0 => format!("{}h", seconds / HOUR),
        Some(seconds) => format!("{seconds}s"),
    };
    Ok(Some(toml::string(&duration)))
}

/// The largest packet and the largest payload. Mosquitto takes 0 as no limit for either.
fn size_limits(all: &Scope) -> Result<(Option<u32>, Option<u32>), FileError> {
    let payload = number::<u32>(all, "message_size_limit")?;
    let packet = number(all, "max_packet_size")?.or_else(|| {
        // Caddis's default must not refuse a payload that the file allows in so many words.
        let needed = match payload? {
            0 => LARGEST_PACKET,
            size => size.saturating_add(PUBLISH_OVERHEAD),
        };
        (needed as usize > Config::default().limits.max_packet_size).then_some(needed)
    });
    let packet = packet.map(|size| match size {
        0 => LARGEST_PACKET,
        size => size.clamp(SMALLEST_PACKET, LARGEST_PACKET),
    });
    Ok((packet, payload.filter(|size| *size > 0)))
}

/// Mosquitto counts connected clients and absent ones together.
fn max_clients(all: &Scope) -> Result<Option<u64>, FileError> {
    let most = number::<i64>(all, "global_max_clients")?.filter(|most| *most > 0);
    if let Some(directive) = most.and(all.get("global_max_clients")) {
        directive.remark("it now bounds connections and durable sessions, each by itself");
    }
    Ok(most.map(i64::unsigned_abs))
}

/// The sum of Mosquitto's limits for each listener, if all have one. Caddis has a single limit.
fn max_connections(all: &Scope, listeners: &[ImportedListener]) -> Result<Option<u64>, FileError> {
    if let Some(global) = all.get("global_max_connections") {
        global.carry();
        if let Ok(limit @ 1..) = u64::try_from(global.number::<i32>()?) {
            return Ok(Some(limit));
        }
    }
    let mut limits = Vec::new();
    for directive in listeners
        .iter()
        .filter_map(|l| l.scope.get("max_connections"))
    {
        match u64::try_from(directive.number::<i32>()?) {
            Ok(limit @ 1..) => limits.push((directive, limit)),
            _ => directive.carry(),
        }
    }
    for directive in all.every("max_connections") {
        directive.drop_because("limits.max_connections would apply to all listeners");
    }
    if limits.is_empty() || limits.len() < listeners.len() {
        return Ok(None);
    }
    for (directive, _) in &limits {
        directive.carry();
        if limits.len() > 1 {
            directive.remark("the listeners now share the sum of their limits");
        }
    }
    Ok(Some(limits.iter().map(|(_, limit)| limit).sum()))
}

fn log_level(all: &Scope) -> Option<&'static str> {
    let to_stderr = all.every("log_dest").filter(|to| to.value == "stderr");
    to_stderr.for_each(|directive| directive.carry());
    let ranks = all.every("log_type").filter_map(|directive| {
        let covers = |(_, types): &(&str, &[&str])| types.contains(&directive.value.as_str());
        LEVELS
            .iter()
            .position(covers)
            .inspect(|_| directive.carry())
    });
    ranks.max().map(|rank| LEVELS[rank].0)
}
