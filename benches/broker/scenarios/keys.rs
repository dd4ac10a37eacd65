//! Versioned keys, beside Redis and etcd.

use std::time::{Duration, Instant};

use super::Bound::{AtLeast, AtMost};
use super::{Case, Scenario};
use crate::Result;
use crate::calls::{CaddisHttp, CaddisMqtt, Callers, Etcd, Redis, Requests, SetsKeys};
use crate::figures::{CPU_EACH, Figures, MEMORY_GROWTH, MIB, Metric, milliseconds};
use crate::server::{Program, Server};

pub const CONNECTIONS: usize = 64;
const VALUE: &str = "a value of sixty-four bytes, as long as the payload of a message";

const WRITE_RATE: Metric = "writes/s";
const ALL_ANSWERED: Metric = "all answered in, ms";
const KEY_SIZE: Metric = "bytes a key";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(
            "keys",
            "Writing keys",
            "Synced writes to 10,000 keys from 64 connections, one in flight on each",
            [
                Case::new(Program::Caddis, writes::<CaddisMqtt>),
                Case::new(Program::Redis, writes::<Redis>),
                Case::new(Program::Etcd, writes::<Etcd>),
                Case::new(Program::Caddis, writes::<CaddisHttp>).variant("over HTTP"),
            ],
        )
        .expect_ratio(WRITE_RATE, AtLeast(1.0), 1)
        .expect_ratio(WRITE_RATE, AtLeast(5.0), 2),
        Scenario::at_two_sizes(
            "waiters",
            "Waking waiters",
            "One write to a key for which many clients wait, each on a connection of its own",
            (10_000, "waiters"),
            waiters::<1>,
        )
        .expect(ALL_ANSWERED, AtMost(100.0)),
        Scenario::at_two_sizes(
            "shared-waiters",
            "Waking waiters that share connections",
            "One write to a key for which many wait, a hundred on each connection",
            (10_000, "waiters"),
            waiters::<100>,
        )
        .expect(ALL_ANSWERED, AtMost(100.0)),
        Scenario::new(
            "idle-waiters",
            "Writing beside waiters",
            "Synced writes from 64 connections while other clients wait for other keys",
            [
                Case::new(Program::Caddis, beside_waiters).variant("10,000 waits"),
                Case::new(Program::Caddis, writes::<CaddisMqtt>).variant("none"),
            ],
        )
        .expect_ratio(CPU_EACH, AtMost(1.1), 1),
        Scenario::new(
            "key-memory",
            "The memory of keys",
            "A million keys with values of 64 bytes",
            [
                Case::new(Program::Caddis, memory::<CaddisMqtt>),
                Case::new(Program::Redis, memory::<Redis>),
            ],
        ),
    ]
}

fn key(number: u64) -> String {
    format!("devices/{number}/state")
}

fn writes<P: SetsKeys>(server: &mut Server, time: Duration) -> Result<Figures> {
    Callers::<P>::connect(server, "writer", CONNECTIONS)?.saturate(
        time,
        WRITE_RATE,
        |store, n, out| {
            store.set(&key(n % 10_000), VALUE, out);
        },
    )
}

/// Leaves `each` waits on every connection, for keys that nobody has written.
fn start_waiting(
    server: &Server,
    connections: usize,
    each: usize,
    key: impl Fn(usize) -> String,
) -> Result<Callers<CaddisMqtt>> {
    let mut waiters = Callers::<CaddisMqtt>::connect(server, "waiter", connections)?;
    for index in 0..connections {
        for number in index * each..(index + 1) * each {
            let key = key(number);
            let wait = format!(r#"{{"key":"{key}","waitVersion":0,"waitTimeout":3600}}"#);
            waiters.send(index, |caddis, out| caddis.request("kv/get", &wait, out));
        }
        // Requests take effect in order, so the answer to this one shows that the waits are set.
        waiters.send(index, |caddis, out| {
            caddis.request("kv/get", r#"{"key":"any"}"#, out);
        });
    }
    waiters.wait((connections * each) as u64)?;
    Ok(waiters)
}

fn waiters<const EACH: usize>(server: &mut Server, count: u64, _: Duration) -> Result<Figures> {
    let mut waiters = start_waiting(server, count as usize / EACH, EACH, |_| key(0))?;
    if waiters.unanswered() != count {
        return Err("a wait was answered before the write".into());
    }
    let started = Instant::now();
    waiters.send(0, |caddis, out| caddis.set(&key(0), VALUE, out));
    waiters.wait(0)?;
    Ok(vec![(ALL_ANSWERED, milliseconds(started.elapsed()))])
}

fn beside_waiters(server: &mut Server, time: Duration) -> Result<Figures> {
    let mut waiters = start_waiting(server, 1000, 10, |n| format!("devices/{n}/command"))?;
    let figures = writes::<CaddisMqtt>(server, time)?;
    // Waits that had ended, or lost their connections, would have cost nothing.
    waiters.send(0, |caddis, out| caddis.set(&key(0), VALUE, out));
    waiters.wait(10_000)?;
    if waiters.unanswered() != 10_000 {
        return Err("a write to another key ended a wait".into());
    }
    Ok(figures)
}

fn memory<P: SetsKeys>(server: &mut Server, _: Duration) -> Result<Figures> {
    const KEYS: u64 = 1_000_000;
    let mut callers = Callers::<P>::connect(server, "writer", CONNECTIONS)?;
    let before = server.process().memory()?;
    callers.pipeline(KEYS, 64, |store, n, out| store.set(&key(n), VALUE, out))?;
    let growth = server.process().memory()? - before;
    Ok(vec![
        (KEY_SIZE, growth / KEYS as f64),
        (MEMORY_GROWTH, growth / MIB),
    ])
}
