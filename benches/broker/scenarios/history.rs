//! Reading history back.

use std::time::{Duration, Instant};

use serde_json::json;

use super::Bound::AtLeast;
use super::{ABOUT_THE_SAME, SMALLER, Scenario};
use crate::Result;
use crate::client::Client;
use crate::figures::{Figures, MEMORY, MESSAGE_RATE, MIB, Meter, Metric, median, milliseconds};
use crate::load::{Load, Shape};
use crate::mqtt::QoS;
use crate::packets::Session;
use crate::server::Server;

/// Fills 10,000 topics quickly. Its one subscriber replays them all at QoS 0.
pub const FILLER: Shape = Shape {
    publishers: 10,
    qos: QoS::AtLeastOnce,
    unacknowledged: 1000,
    filters: |_| vec!["$replay/earliest/bench/#".into()],
    ..Shape::FAN_IN
};

/// The same with small messages of JSON, which history compresses as it would those of sensors.
const READINGS: Shape = FILLER.json(128);

pub const RESTART: Metric = "restart ms";
const CACHED_RATE: Metric = "from the page cache, messages/s";
const ONE_TOPIC: Metric = "one topic, ms";
const LAST: Metric = "last-50, ms";
const BY_TIME: Metric = "by time, ms";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::at_two_sizes(
            "replay",
            "Replaying history",
            "One subscriber replays 128-byte messages of JSON after a restart, with an empty page cache",
            (5_000_000, "messages"),
            replay,
        )
        .expect(MESSAGE_RATE, AtLeast(1.5e6)),
        Scenario::at_two_sizes(
            "lookup",
            "Finding a few messages",
            "A restart after `kill -9`, then finding 50 messages among 128-byte ones of JSON on 10,000 topics",
            (5_000_000, "messages"),
            lookup,
        )
        .expect_ratio(ONE_TOPIC, ABOUT_THE_SAME, SMALLER)
        .expect_ratio(LAST, ABOUT_THE_SAME, SMALLER)
        .expect_ratio(BY_TIME, ABOUT_THE_SAME, SMALLER)
        .expect_ratio(RESTART, ABOUT_THE_SAME, SMALLER)
        .expect_ratio(MEMORY, ABOUT_THE_SAME, SMALLER),
    ]
}

/// Publishes, and restarts the broker so that none of it is left in its memory.
pub fn fill_and_restart(server: &mut Server, shape: Shape, messages: u64) -> Result<Load> {
    let mut load = Load::new(shape, server)?;
    load.connect(load.publishers())?;
    load.publish(messages)?;
    load.abandon_connections();
    server.settle()?;
    server.crash_and_restart()?;
    Ok(load)
}

fn replay(server: &mut Server, messages: u64, _: Duration) -> Result<Figures> {
    let mut load = fill_and_restart(server, READINGS, messages)?;
    server.evict_page_cache()?;
    let mut read_all = || {
        let meter = Meter::start(server.process())?;
        load.connect(load.subscribers())?;
        load.drain()?;
        let figures = meter.rate(MESSAGE_RATE, messages);
        load.leave(load.subscribers())?;
        load.rewind();
        figures
    };
    let mut figures = read_all()?;
    figures.push((CACHED_RATE, read_all()?[0].1));
    Ok(figures)
}

fn lookup(server: &mut Server, messages: u64, _: Duration) -> Result<Figures> {
    /// A rare topic has this many messages, spread evenly through history.
    const FOUND: u64 = 50;
    /// Each kind of lookup is timed this often, and never twice for the same thing.
    const SAMPLES: usize = 21;

    let mut load = Load::new(READINGS, server)?;
    load.connect(load.publishers())?;
    let mut client = Client::connect(server.ports.plain, "finder", Session::Clean)?;
    let mut times = Vec::new();
    for _ in 0..FOUND {
        times.push(format!("{:.3}", jiff::Timestamp::now()));
        for rare in 0..2 * SAMPLES {
            client.publish(&format!("rare/{rare}"), b"needle")?;
        }
        load.publish(messages / FOUND)?;
    }
    server.settle()?;
    let restart = server.crash_and_restart()?;
    let memory = server.process().memory()?;

    let mut client = Client::connect(server.ports.plain, "finder", Session::Clean)?;
    let mut replay_rare = |from: &str, rare: usize| {
        client.subscribe(&format!("$replay/{from}/rare/{rare}"))?;
        (0..FOUND).try_for_each(|_| client.receive(&format!("rare/{rare}")).map(drop))
    };
    let one_topic = median_time(SAMPLES, |n| replay_rare("earliest", n))?;
    let last = median_time(SAMPLES, |n| replay_rare("last-50", SAMPLES + n))?;
    client.subscribe_to_replies()?;
    let by_time = median_time(SAMPLES, |n| {
        let fields = json!({ "filter": "#", "from": times[2 * n], "limit": FOUND });
        let reply = client.request("history/read", &fields)?;
        let messages = reply["messages"].as_array().map_or(&[][..], Vec::as_slice);
        let is_in_time = |m: &serde_json::Value| m["time"].as_str() >= Some(&times[2 * n]);
        if messages.len() as u64 == FOUND && messages.iter().all(is_in_time) {
            return Ok(());
        }
        Err(format!("history/read found the wrong messages for {fields}").into())
    })?;
    Ok(vec![
        (ONE_TOPIC, one_topic),
        (LAST, last),
        (BY_TIME, by_time),
        (RESTART, milliseconds(restart)),
        (MEMORY, memory / MIB),
    ])
}

pub fn median_time(samples: usize, mut work: impl FnMut(usize) -> Result<()>) -> Result<f64> {
    let mut times = Vec::new();
    for sample in 0..samples {
        let started = Instant::now();
        work(sample)?;
        times.push(milliseconds(started.elapsed()));
    }
    Ok(median(times).ok_or("no samples")?)
}
