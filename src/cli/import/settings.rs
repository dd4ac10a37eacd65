//! The settings that apply to the whole broker.

use super::directives::{Directives, Scope};
use super::listeners::Listener;
use super::toml::{self, Document};
use crate::config::FileError;

/// Stands for Mosquitto's 0, which is no limit.
const ENDLESS_BACKLOG: u32 = u32::MAX;
const SMALLEST_PACKET: u32 = 64;
const LARGEST_PACKET: u32 = 256 << 20;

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
    if all.is_on("persistence")? {
        all.carry(&["persistence"]);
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
    listeners: &[Listener],
    out: &mut Document,
) -> Result<(), FileError> {
    out.gap();
    out.comment(
        "Whoever may read a topic may replay its past messages. To keep some out of history:",
    );
    out.comment("[history]");
    out.comment("exclude = [\"private/#\"]");

    let all = directives.all();
    if let Some(queue) = all.get("max_queued_messages") {
        queue.carry();
        out.table("[sessions]");
        // Mosquitto takes a negative number as 0.
        let most = u64::try_from(queue.number::<i64>()?)
            .ok()
            .filter(|n| *n > 0);
        out.set("max_backlog", most.unwrap_or(ENDLESS_BACKLOG.into()));
    }

    let packet_size = max_packet_size(&all)?.map(u64::from);
    let limits = [
        ("max_packet_size", packet_size),
        ("max_connections", max_connections(&all, listeners)?),
    ];
    if limits.iter().any(|(_, limit)| limit.is_some()) {
        out.table("[limits]");
    }
    for (key, limit) in limits {
        limit.into_iter().for_each(|limit| out.set(key, limit));
    }

    if let Some(level) = log_level(&all) {
        out.table("[log]");
        out.set("level", toml::string(level));
    }
    Ok(())
}

fn max_packet_size(all: &Scope) -> Result<Option<u32>, FileError> {
    let mut least = None;
    for name in ["max_packet_size", "message_size_limit"] {
        let Some(directive) = all.get(name) else {
            continue;
        };
        directive.carry();
        let size = match directive.number::<u32>()? {
            0 => LARGEST_PACKET,
            size => size.clamp(SMALLEST_PACKET, LARGEST_PACKET),
        };
        if name == "message_size_limit" && size < LARGEST_PACKET {
            directive
                .remark("as limits.max_packet_size, which counts the topic and properties too");
        }
        least = Some(size.min(least.unwrap_or(size)));
    }
    Ok(least)
}

/// Mosquitto limits each listener and Caddis the broker, so this is their sum if all have a limit.
fn max_connections(all: &Scope, listeners: &[Listener]) -> Result<Option<u64>, FileError> {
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
        directive.excuse("limits.max_connections would apply to all listeners");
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
