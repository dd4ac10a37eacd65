//! Moving messages, beside other brokers.

use std::time::{Duration, Instant};

use super::Bound::{AtLeast, AtMost};
use super::{Case, Scenario};
use crate::figures::{
    CPU_EACH, Figures, MEMORY_GROWTH, MESSAGE_RATE, MIB, Meter, Metric, P50, P99,
};
use crate::load::{Load, Shape};
use crate::mqtt::{QoS, Version};
use crate::server::{Access, Listener, Program, Server, Setup};
use crate::{Result, WARM_UP};

const BROKERS: [Program; 3] = [Program::Caddis, Program::FlashMq, Program::Mosquitto];
const FLASHMQ: usize = 1;
const MOSQUITTO: usize = 2;

const CONNECT_RATE: Metric = "connections/s";
const CONNECTION_SIZE: Metric = "bytes a connection";
const PUBLISH_RATE: Metric = "publishes/s";
const LOCK_SHARE: Metric = "% of time under the lock";
const USEFUL_CORES: Metric = "cores that the lock allows";

pub fn scenarios() -> Vec<Scenario> {
    let mut scenarios = basics();
    scenarios.extend(variations());
    scenarios.extend([two_cores(), acl()]);
    scenarios
}

fn basics() -> Vec<Scenario> {
    vec![
        saturated(
            "pairs0",
            "50 publishers to 50 subscribers, a topic each, QoS 0, 256 in flight each",
            Shape::PAIRS,
        )
        .expect_ratio(MESSAGE_RATE, AtLeast(1.5), FLASHMQ)
        .expect_ratio(MESSAGE_RATE, AtLeast(5.0), MOSQUITTO),
        saturated(
            "fanout0",
            "One publisher to 200 subscribers, QoS 0, 256 in flight",
            Shape::fan_out(200),
        )
        .expect_ratio(MESSAGE_RATE, AtLeast(1.5), FLASHMQ),
        saturated(
            "fanin0",
            "200 publishers on 10,000 topics to one wildcard subscriber, QoS 0, 32 in flight each",
            Shape::FAN_IN,
        )
        .expect_ratio(MESSAGE_RATE, AtLeast(1.5), FLASHMQ),
        saturated(
            "pairs1",
            "50 pairs at QoS 1, with at most 20 unacknowledged for each publisher",
            Shape::PAIRS.at(QoS::AtLeastOnce),
        )
        .expect_ratio(MESSAGE_RATE, AtLeast(1.25), FLASHMQ),
        saturated(
            "durable1",
            "50 pairs at QoS 1, whose subscribers have durable sessions",
            Shape::PAIRS.durable(),
        )
        .expect_ratio(MESSAGE_RATE, AtLeast(1.25), FLASHMQ)
        .expect_ratio(MESSAGE_RATE, AtLeast(5.0), MOSQUITTO),
        compared(
            "sparse",
            "5,000 publishers send 20,000 lone messages a second to 10 wildcard subscribers",
            sparse,
        )
        .expect_ratio(CPU_EACH, AtMost(1.0), FLASHMQ)
        .expect(P99, AtMost(1000.0)),
        saturated(
            "pingpong",
            "One QoS 0 message in flight",
            Shape {
                window: 1,
                ..Shape::fan_out(1)
            },
        )
        .expect_ratio(P50, AtMost(1.1), FLASHMQ),
        compared("idle", "15,000 connections with a subscription each", idle)
            .expect(CONNECTION_SIZE, AtMost(2048.0))
            .expect_ratio(CONNECT_RATE, AtLeast(0.9), FLASHMQ),
        compared(
            "offline",
            "1,000 QoS 1 messages to 1,000 offline sessions, which then return and drain them",
            offline,
        )
        .expect_ratio(PUBLISH_RATE, AtLeast(25.0), FLASHMQ)
        .expect_ratio(MESSAGE_RATE, AtLeast(3.0), FLASHMQ)
        .expect(MEMORY_GROWTH, AtMost(10.0)),
    ]
}

fn variations() -> Vec<Scenario> {
    let pairs_over = |name, about, listener| {
        let mut scenario = saturated(name, about, Shape::PAIRS);
        for case in &mut scenario.cases {
            case.setup.listener = listener;
        }
        scenario
    };
    vec![
        pairs_over("tls", "50 pairs at QoS 0 over TLS 1.3", Listener::Tls),
        pairs_over(
            "websocket",
            "50 pairs at QoS 0 over WebSocket",
            Listener::WebSocket,
        ),
        saturated(
            "mqtt5",
            "50 pairs at QoS 0 in MQTT 5, with correlation data and two user properties",
            Shape {
                version: Version::V5,
                ..Shape::PAIRS
            },
        ),
        saturated(
            "qos2",
            "50 pairs at QoS 2, whose subscribers have durable sessions",
            Shape::PAIRS.durable().at(QoS::ExactlyOnce),
        ),
        saturated(
            "1kib",
            "50 pairs at QoS 0 with payloads of 1 KiB, 64 in flight each",
            Shape {
                payload: 1 << 10,
                window: 64,
                ..Shape::PAIRS
            },
        ),
        saturated(
            "256kib",
            "50 pairs at QoS 0 with payloads of 256 KiB, 2 in flight each",
            Shape {
                payload: 256 << 10,
                window: 2,
                ..Shape::PAIRS
            },
        ),
        saturated(
            "wildcards",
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

fn compared(
    name: &'static str,
    about: &'static str,
    run: impl Fn(&mut Server, Duration) -> Result<Figures> + Copy + 'static,
) -> Scenario {
    Scenario::new(name, about, BROKERS.map(|broker| Case::new(broker, run)))
}

fn saturated(name: &'static str, about: &'static str, shape: Shape) -> Scenario {
    compared(name, about, move |server, time| {
        Load::connected(shape, server)?.saturate(time)
    })
}

fn sparse(server: &mut Server, time: Duration) -> Result<Figures> {
    let shape = Shape {
        publishers: 5000,
        topics: 5000,
        subscribers: 10,
        filters: |n| vec![format!("bench/{n}/+/temp")],
        ..Shape::FAN_IN
    };
    let mut figures = Load::connected(shape, server)?.trickle(time, 20_000)?;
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
    figures.push((CONNECTION_SIZE, growth / CONNECTIONS as f64));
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
    let pairs = |server: &mut Server, time| Load::connected(Shape::PAIRS, server)?.saturate(time);
    Scenario::new(
        "two-cores",
        "50 pairs at QoS 0 with two cores, one of them the generator's unless there are more",
        [
            Case::new(Program::Caddis, under_the_lock).with(two),
            Case::new(Program::FlashMq, pairs).with(two),
            Case::new(Program::Caddis, under_the_lock).variant("one core"),
        ],
    )
}

fn under_the_lock(server: &mut Server, time: Duration) -> Result<Figures> {
    const BUSY: &str = "caddis_core_busy_seconds_total";
    let mut load = Load::connected(Shape::PAIRS, server)?;
    let (before, meter) = (server.metric(BUSY)?, Meter::start(server.process())?);
    let mut figures = load.saturate(time)?;
    let busy = server.metric(BUSY)? - before;
    figures.push((LOCK_SHARE, 100.0 * busy / meter.seconds()));
    figures.push((USEFUL_CORES, meter.server_cpu_seconds()? / busy));
    Ok(figures)
}

fn acl() -> Scenario {
    let shape = Shape {
        logs_in: true,
        ..Shape::PAIRS
    };
    let case = |access, variant| {
        let run = move |server: &mut Server, time| Load::connected(shape, server)?.saturate(time);
        let setup = Setup {
            access,
            ..Setup::USUAL
        };
        Case::new(Program::Caddis, run).with(setup).variant(variant)
    };
    Scenario::new(
        "acl",
        "50 pairs at QoS 0, under an ACL of 1,000 users with four rules each and two patterns",
        [
            case(Access::PasswordsAndAcl, "with the ACL"),
            case(Access::Passwords, "without"),
        ],
    )
    .expect_ratio(MESSAGE_RATE, AtLeast(0.9), 1)
}
