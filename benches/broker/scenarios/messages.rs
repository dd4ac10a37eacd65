//! Moving messages, beside other brokers.

use std::time::{Duration, Instant};

use super::Bound::{AtLeast, AtMost};
use super::{BROKERS, Case, Scenario};
use crate::figures::{
    CPU_EACH, Figures, MEMORY_GROWTH, MESSAGE_RATE, MIB, Meter, Metric, P50, P99,
};
use crate::load::{Load, Shape};
use crate::mqtt::{QoS, Version};
use crate::server::{Access, Listener, Program, Server, Setup};
use crate::{Result, WARM_UP};

const FLASHMQ: usize = 1;
const MOSQUITTO: usize = 2;

const CONNECT_RATE: Metric = "connections/s";
const CONNECTION_SIZE: Metric = "bytes a connection";
const PUBLISH_RATE: Metric = "publishes/s";
const LOCK_SHARE: Metric = "% of CPU under the lock";

pub fn scenarios() -> Vec<Scenario> {
    let mut scenarios = usual_sizes();
    scenarios.extend(basics());
    scenarios.extend(variations());
    scenarios.extend([two_cores(), acl()]);
    scenarios
}

fn usual_sizes() -> Vec<Scenario> {
    let beside_flashmq = |name, title, about, shape, ratio| {
        saturated(name, title, about, shape).expect_ratio(MESSAGE_RATE, AtLeast(ratio), FLASHMQ)
    };
    let pairs = "50 publishers to 50 subscribers, a topic each, QoS 0, 256 in flight each";
    let durable = "50 pairs at QoS 1, whose subscribers have durable sessions";
    vec![
        beside_flashmq(
            "pairs0-256",
            "QoS 0, 256 bytes of JSON",
            pairs,
            Shape::PAIRS.json(256),
            1.3,
        ),
        beside_flashmq(
            "pairs0-1k",
            "QoS 0, 1 KiB of JSON",
            pairs,
            Shape::PAIRS.json(1 << 10),
            0.75,
        ),
        beside_flashmq(
            "durable1-256",
            "Durable QoS 1, 256 bytes of JSON",
            durable,
            Shape::PAIRS.durable().json(256),
            1.5,
        ),
        beside_flashmq(
            "durable1-1k",
            "Durable QoS 1, 1 KiB of JSON",
            durable,
            Shape::PAIRS.durable().json(1 << 10),
            1.0,
        ),
        beside_flashmq(
            "fanout0-1k",
            "One to 200, 1 KiB of JSON",
            "One publisher to 200 subscribers, QoS 0, 256 in flight",
            Shape::fan_out(200).json(1 << 10),
            1.4,
        ),
    ]
}

fn basics() -> Vec<Scenario> {
    vec![
        saturated(
            "pairs0",
            "QoS 0, 64 bytes",
            "50 publishers to 50 subscribers, a topic each, QoS 0, 256 in flight each",
            Shape::PAIRS,
        )
        .expect(LOCK_SHARE, AtMost(25.0))
        .expect_ratio(MESSAGE_RATE, AtLeast(1.5), FLASHMQ)
        .expect_ratio(MESSAGE_RATE, AtLeast(5.0), MOSQUITTO),
        saturated(
            "fanout0",
            "One to 200, 64 bytes",
            "One publisher to 200 subscribers, QoS 0, 256 in flight",
            Shape::fan_out(200),
        )
        .expect(LOCK_SHARE, AtMost(25.0))
        .expect_ratio(MESSAGE_RATE, AtLeast(1.5), FLASHMQ),
        saturated(
            "fanin0",
            "200 to one, 64 bytes",
            "200 publishers on 10,000 topics to one wildcard subscriber, QoS 0, 32 in flight each",
            Shape::FAN_IN,
        )
        .expect_ratio(MESSAGE_RATE, AtLeast(1.5), FLASHMQ),
        saturated(
            "pairs1",
            "QoS 1, 64 bytes",
            "50 pairs at QoS 1, with at most 20 unacknowledged for each publisher",
            Shape::PAIRS.at(QoS::AtLeastOnce),
        )
        .expect_ratio(MESSAGE_RATE, AtLeast(1.25), FLASHMQ),
        saturated(
            "durable1",
            "Durable QoS 1, 64 bytes",
            "50 pairs at QoS 1, whose subscribers have durable sessions",
            Shape::PAIRS.durable(),
        )
        .expect(LOCK_SHARE, AtMost(25.0))
        .expect_ratio(MESSAGE_RATE, AtLeast(1.25), FLASHMQ)
        .expect_ratio(MESSAGE_RATE, AtLeast(5.0), MOSQUITTO),
        compared(
            "sparse",
            "Many quiet devices",
            "5,000 publishers send 20,000 lone messages a second to 10 wildcard subscribers",
            sparse,
        )
        .expect_ratio(CPU_EACH, AtMost(1.0), FLASHMQ)
        .expect(LOCK_SHARE, AtMost(8.0))
        .expect(P99, AtMost(1000.0)),
        saturated(
            "pingpong",
            "One message at a time",
            "One QoS 0 message in flight",
            Shape {
                window: 1,
                ..Shape::fan_out(1)
            },
        )
        .expect_ratio(P50, AtMost(1.1), FLASHMQ),
        compared(
            "idle",
            "Idle connections",
            "15,000 connections with a subscription each",
            idle,
        )
        .with_runs(3)
        .expect(CONNECTION_SIZE, AtMost(2048.0))
        .expect_ratio(CONNECT_RATE, AtLeast(0.9), FLASHMQ),
        compared(
            "offline",
            "Devices that were offline",
            "1,000 QoS 1 messages to 1,000 offline sessions, which then return and drain them",
            offline,
        )
        .with_runs(3)
        .expect_ratio(PUBLISH_RATE, AtLeast(25.0), FLASHMQ)
        .expect_ratio(MESSAGE_RATE, AtLeast(3.0), FLASHMQ)
        .expect(MEMORY_GROWTH, AtMost(10.0)),
    ]
}

fn variations() -> Vec<Scenario> {
    let pairs_over = |name, title, about, listener| {
        saturated(name, title, about, Shape::PAIRS).with_each(|setup| setup.listener = listener)
    };
    vec![
        pairs_over(
            "tls",
            "TLS, 64 bytes",
            "50 pairs at QoS 0 over TLS 1.3",
            Listener::Tls,
        )
        .expect(LOCK_SHARE, AtMost(8.0)),
        pairs_over(
            "websocket",
            "WebSocket, 64 bytes",
            "50 pairs at QoS 0 over WebSocket",
            Listener::WebSocket,
        ),
        saturated(
            "mqtt5",
            "MQTT 5 properties",
            "50 pairs at QoS 0 in MQTT 5, with correlation data and two user properties",
            Shape {
                version: Version::V5,
                ..Shape::PAIRS
            },
        ),
        saturated(
            "qos2",
            "Durable QoS 2, 64 bytes",
            "50 pairs at QoS 2, whose subscribers have durable sessions",
            Shape::PAIRS.durable().at(QoS::ExactlyOnce),
        ),
        saturated(
            "pairs0-256k",
            "QoS 0, 256 KiB of JSON",
            "50 pairs at QoS 0, 2 in flight each",
            Shape::PAIRS.json(256 << 10),
        ),
        saturated(
            "wildcards",
            "100,000 wildcard filters",
            "200 publishers on 100,000 topics, to 100 subscribers with 1,000 wildcard filters each",
            Shape {
                topics: 100_000,
                topic: |n| format!("bench/{}/{n}/temp", n % 100),
                window: 64,
                subscribers: 100,
                filters: wildcard_filters,
                ..Shape::FAN_IN
            },
        ),
        saturated(
            "fresh-topics",
            "Topics that never repeat",
            "50 pairs at QoS 0, with every message on a topic that was never used before",
            Shape {
                fresh_topics: true,
                filters: |n| vec![format!("bench/device/{n}/+")],
                ..Shape::PAIRS
            },
        ),
    ]
}

/// One filter for each of the subscriber's topics, with the wildcard in three different places.
fn wildcard_filters(subscriber: usize) -> Vec<String> {
    let filter = |topic| match topic % 3 {
        0 => format!("bench/+/{topic}/temp"),
        1 => format!("bench/{subscriber}/{topic}/+"),
        _ => format!("+/{subscriber}/{topic}/#"),
    };
    (subscriber..100_000).step_by(100).map(filter).collect()
}

pub fn compared(
    name: &'static str,
    title: &'static str,
    about: &'static str,
    run: impl Fn(&mut Server, Duration) -> Result<Figures> + Copy + 'static,
) -> Scenario {
    Scenario::new(
        name,
        title,
        about,
        BROKERS.map(|broker| Case::new(broker, run)),
    )
}

fn saturated(
    name: &'static str,
    title: &'static str,
    about: &'static str,
    shape: Shape,
) -> Scenario {
    compared(name, title, about, move |server, time| {
        saturate(server, shape, time)
    })
}

pub fn saturate(server: &Server, shape: Shape, time: Duration) -> Result<Figures> {
    let mut load = Load::connected(shape, server)?;
    with_lock_share(server, || load.saturate(time))
}

/// Adds to the figures of `work` how much of Caddis's CPU time it spent under the lock.
fn with_lock_share(server: &Server, work: impl FnOnce() -> Result<Figures>) -> Result<Figures> {
    const BUSY: &str = "caddis_core_busy_seconds_total";
    if !server.is_caddis() {
        return work();
    }
    let (before, meter) = (server.metric(BUSY)?, Meter::start(server.process())?);
    let mut figures = work()?;
    let busy = server.metric(BUSY)? - before;
    figures.push((LOCK_SHARE, 100.0 * busy / meter.server_cpu_seconds()?));
    Ok(figures)
}

fn sparse(server: &mut Server, time: Duration) -> Result<Figures> {
    let shape = Shape {
        publishers: 5000,
        topics: 5000,
        subscribers: 10,
        filters: |n| vec![format!("bench/{n}/+/temp")],
        ..Shape::FAN_IN
    };
    let mut load = Load::connected(shape, server)?;
    let mut figures = with_lock_share(server, || load.trickle(time, 20_000))?;
    // The rate is given, so the cost is the headline.
    figures.swap(0, 1);
    Ok(figures)
}

fn idle(server: &mut Server, _: Duration) -> Result<Figures> {
    const CONNECTIONS: usize = 15_000;
    // Once half of the local ports are taken, finding a free one costs more than the broker's work.
    const TIMED: usize = 10_000;
    let shape = Shape {
        publishers: 0,
        topics: 0,
        subscribers: CONNECTIONS,
        ..Shape::PAIRS
    };
    let mut load = Load::new(shape, server)?;
    let before = server.process().memory()?;
    let meter = Meter::start(server.process())?;
    load.connect(0..TIMED)?;
    let mut figures = meter.rate(CONNECT_RATE, TIMED as u64)?;
    load.connect(TIMED..CONNECTIONS)?;
    load.rest(WARM_UP)?;
    let growth = server.process().memory()? - before;
    figures.insert(0, (CONNECTION_SIZE, growth / CONNECTIONS as f64));
    Ok(figures)
}

fn offline(server: &mut Server, _: Duration) -> Result<Figures> {
    const MESSAGES: u64 = 1000;
    let mut load = Load::connected(Shape::fan_out(1000).durable(), server)?;
    load.leave(load.subscribers())?;
    load.rest(WARM_UP)?;

    let (before, started) = (server.process().memory()?, Instant::now());
    load.publish(MESSAGES)?;
    let publish_rate = MESSAGES as f64 / started.elapsed().as_secs_f64();
    load.rest(WARM_UP)?;
    let growth = server.process().memory()? - before;

    let meter = Meter::start(server.process())?;
    load.resume(load.subscribers())?;
    load.drain()?;
    let mut figures = meter.rate(MESSAGE_RATE, load.delivered())?;
    figures.extend([(PUBLISH_RATE, publish_rate), (MEMORY_GROWTH, growth / MIB)]);
    Ok(figures)
}

fn two_cores() -> Scenario {
    let two = Setup {
        cores: 2,
        ..Setup::USUAL
    };
    let pairs = |server: &mut Server, time| saturate(server, Shape::PAIRS, time);
    Scenario::new(
        "two-cores",
        "Two cores",
        "50 pairs at QoS 0 with two cores, one of them the generator's unless there are more",
        [
            Case::new(Program::Caddis, pairs).with(two),
            Case::new(Program::FlashMq, pairs).with(two),
            Case::new(Program::Caddis, pairs).variant("one core"),
        ],
    )
}

fn acl() -> Scenario {
    let shape = Shape {
        logs_in: true,
        ..Shape::PAIRS
    };
    let case = |access, variant| {
        let run = move |server: &mut Server, time| saturate(server, shape, time);
        let setup = Setup {
            access,
            ..Setup::USUAL
        };
        Case::new(Program::Caddis, run).with(setup).variant(variant)
    };
    Scenario::new(
        "acl",
        "The cost of an ACL",
        "50 pairs at QoS 0, under an ACL of 1,000 users with four rules each and two patterns",
        [
            case(Access::PasswordsAndAcl, "with the ACL"),
            case(Access::Passwords, "without"),
        ],
    )
    .expect_ratio(MESSAGE_RATE, AtLeast(0.9), 1)
}
