//! What stored state and unread messages cost as they grow.

use std::time::Duration;

use super::Bound::AtMost;
use super::Scenario;
use super::history::{FILLER, RESTART};
use crate::Result;
use crate::figures::{
    DISK, Figures, MEMORY, MEMORY_GROWTH, MESSAGE_RATE, MIB, Meter, milliseconds,
};
use crate::load::{Load, Shape};
use crate::server::Server;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::at_two_sizes(
            "restart",
            "Restarting",
            "A restart after `kill -9`, with one durable session for every ten retained messages",
            (1_000_000, "retained"),
            restart,
        ),
        Scenario::at_two_sizes(
            "stalled",
            "A subscriber that stops reading",
            "A QoS 1 subscriber stops reading while messages of 1 KiB arrive, then reads them all",
            (300, "MiB"),
            stalled,
        )
        .expect(MEMORY_GROWTH, AtMost(32.0)),
        Scenario::at_two_sizes(
            "backlog",
            "A shared backlog",
            "1,000 offline sessions are owed the same messages, then return and drain them",
            (10_000, "messages"),
            backlog,
        )
        .expect(MEMORY_GROWTH, AtMost(32.0)),
    ]
}

fn restart(server: &mut Server, messages: u64, _: Duration) -> Result<Figures> {
    /// Sessions connect and leave this many at a time.
    const WAVE: usize = 1000;
    let sessions = Shape {
        name: "device",
        publishers: 0,
        topics: 0,
        subscribers: messages as usize / 10,
        ..Shape::PAIRS.durable()
    };
    let mut sessions = Load::new(sessions, server)?;
    for first in sessions.subscribers().step_by(WAVE) {
        sessions.connect(first..first + WAVE)?;
        sessions.leave(first..first + WAVE)?;
    }
    let retained = Shape {
        retain: true,
        fresh_topics: true,
        filters: |_| vec!["bench/#".into()],
        ..FILLER
    };
    let mut retained = Load::new(retained, server)?;
    retained.connect(retained.publishers())?;
    retained.publish(messages)?;
    retained.abandon_connections();

    let restart = server.crash_and_restart()?;
    let figures = vec![
        (RESTART, milliseconds(restart)),
        (MEMORY, server.process().memory()? / MIB),
        (DISK, server.disk_usage()? / MIB),
    ];
    // A quick start counts only if the state came back.
    let last = sessions.subscribers().end;
    sessions.resume(last - WAVE..last)?;
    retained.connect(retained.subscribers())?;
    retained.drain()?;
    Ok(figures)
}

fn stalled(server: &mut Server, mebibytes: u64, _: Duration) -> Result<Figures> {
    let shape = Shape {
        unacknowledged: 1000,
        ..Shape::fan_out(1).durable().json(1 << 10)
    };
    let mut load = Load::connected(shape, server)?;
    load.set_reading(false);
    owe_then_drain(server, &mut load, mebibytes << 10, |load| {
        load.set_reading(true);
        Ok(())
    })
}

fn backlog(server: &mut Server, messages: u64, _: Duration) -> Result<Figures> {
    let mut load = Load::connected(Shape::fan_out(1000).durable(), server)?;
    load.leave(load.subscribers())?;
    owe_then_drain(server, &mut load, messages, |load| {
        load.resume(load.subscribers())
    })
}

/// Publishes to subscribers that take nothing until `wake` has run.
fn owe_then_drain(
    server: &Server,
    load: &mut Load,
    messages: u64,
    wake: fn(&mut Load) -> Result<()>,
) -> Result<Figures> {
    let before = server.process().memory()?;
    load.publish(messages)?;
    let mut figures = vec![
        (
            MEMORY_GROWTH,
            (server.process().peak_memory()? - before) / MIB,
        ),
        (DISK, server.disk_usage()? / MIB),
    ];
    let meter = Meter::start(server.process())?;
    wake(load)?;
    load.drain()?;
    figures.extend(meter.rate(MESSAGE_RATE, load.delivered())?);
    Ok(figures)
}
