//! Nodes on three NATS servers, which share two cores with the generator.

use std::time::{Duration, Instant};

use serde_json::Value;

use super::Bound::{AtLeast, AtMost};
use super::{Case, Scenario};
use crate::Result;
use crate::client::Client;
use crate::figures::{Figures, MESSAGE_RATE, Metric, P50, P99, milliseconds};
use crate::load::{Load, Shape};
use crate::mqtt::QoS;
use crate::net::http;
use crate::packets::Session;
use crate::server::{Program, Server, Setup};

const CLUSTER: Setup = Setup {
    cores: 2,
    is_cluster: true,
    ..Setup::USUAL
};

const NATS_CPU: Metric = "cores of all NATS servers";
/// What `usage` counts, for one message.
const COSTS: [Metric; 6] = [
    "node CPU µs",
    "node bytes to and from NATS",
    "node disk bytes",
    "NATS CPU µs",
    "NATS network bytes",
    "NATS disk bytes",
];
const NODE_LOST: Metric = "ms after a node is killed";
const LEADER_LOST: Metric = "ms after the stream's leader is killed";

pub fn scenarios() -> Vec<Scenario> {
    const PAIRS: Shape = Shape::PAIRS.at(QoS::AtLeastOnce);
    const DEEP: Shape = Shape {
        unacknowledged: 10 * PAIRS.unacknowledged,
        window: 10 * PAIRS.window,
        ..PAIRS
    };
    let rate = |program, shape, variant| {
        let run = move |server: &mut Server, time| saturate(shape, server, time);
        (Case::new(program, run).variant(variant)).with(CLUSTER)
    };
    let rates = [
        rate(Program::Caddis, PAIRS, "clean sessions"),
        rate(Program::Baseline, PAIRS, "clean sessions"),
        rate(Program::Caddis, PAIRS.durable(), "durable sessions"),
        rate(Program::Caddis, DEEP, "10,000 in flight"),
        rate(Program::Baseline, DEEP, "10,000 in flight"),
    ];
    let latencies = [Program::Caddis, Program::Baseline]
        .map(|program| Case::new(program, |server, time| send_alone(server, time)).with(CLUSTER));
    let sizes = [1, 2, 3, 5].map(|nodes| {
        Case::new(Program::Caddis, |server, time| {
            count_costs(PAIRS, server, time)
        })
        .sized(nodes.into(), if nodes == 1 { "node" } else { "nodes" })
        .with(Setup { nodes, ..CLUSTER })
    });
    vec![
        Scenario::new(
            "cluster",
            "A cluster's rate",
            "50 pairs at QoS 1, each across two of three nodes, with 1,000 messages in flight. The \
             server figures are one node's",
            rates,
        )
        .expect(MESSAGE_RATE, AtLeast(50_000.0))
        .expect_ratio(MESSAGE_RATE, AtLeast(2.0), 1),
        Scenario::new(
            "cluster-latency",
            "A cluster's latency",
            "50 messages a second at QoS 1, each from one of three nodes to another",
            latencies,
        ),
        Scenario {
            has_rivals: false,
            ..Scenario::new(
                "cluster-costs",
                "A cluster's costs",
                "What one message of 64 bytes costs the average node and NATS server, under the \
                 load of `cluster`",
                sizes,
            )
        },
        Scenario::new(
            "failover",
            "Failing over",
            "From a kill -9 until a client's next QoS 1 message is acknowledged",
            [Case::new(Program::Caddis, |server, _| fail_over(server)).with(CLUSTER)],
        )
        .expect(LEADER_LOST, AtMost(15_000.0)),
    ]
}

fn saturate(shape: Shape, server: &Server, time: Duration) -> Result<Figures> {
    let nats_seconds = || -> Result<f64> {
        let engines = server.engines.iter();
        engines.map(|it| it.process().cpu_seconds()).sum()
    };
    let mut load = Load::connected(shape, server)?;
    let (started, before) = (Instant::now(), nats_seconds()?);
    let mut figures = load.saturate(time)?;
    let cores = (nats_seconds()? - before) / started.elapsed().as_secs_f64();
    figures.push((NATS_CPU, cores));
    Ok(figures)
}

fn send_alone(server: &Server, time: Duration) -> Result<Figures> {
    let mut load = Load::connected(Shape::PAIRS.at(QoS::AtLeastOnce), server)?;
    let mut figures = load.trickle(time, 50)?;
    figures.retain(|(metric, _)| [P50, P99].contains(metric));
    Ok(figures)
}

fn count_costs(shape: Shape, server: &Server, time: Duration) -> Result<Figures> {
    let mut load = Load::connected(shape, server)?;
    let before = usage(server)?;
    let mut figures = load.saturate(time)?;
    figures.retain(|(metric, _)| *metric == MESSAGE_RATE);
    let used = usage(server)?.into_iter().zip(before);
    let each = used.map(|(after, before)| (after - before) / load.delivered() as f64);
    figures.extend(COSTS.into_iter().zip(each));
    Ok(figures)
}

/// What the average node and NATS server have used so far, in the order of `COSTS`.
fn usage(server: &Server) -> Result<[f64; 6]> {
    let page = |engine: &Server, path| -> Result<Value> {
        Ok(serde_json::from_str(&http::get(engine.ports.http, path)?)?)
    };
    let traffic = |of: &Value| -> Result<f64> {
        let bytes = of["in_bytes"].as_f64().zip(of["out_bytes"].as_f64());
        Ok(bytes.map(|(a, b)| a + b).ok_or("NATS counts no bytes")?)
    };
    let nodes = Vec::from_iter(server.other_nodes.iter().chain([server]));
    let mut sums = [0.0; 6];
    for node in &nodes {
        sums[0] += node.process().cpu_seconds()? * 1e6;
        sums[2] += node.process().bytes_written()?;
    }
    for engine in &server.engines {
        let clients = page(engine, "/connz")?;
        for node in clients["connections"].as_array().into_iter().flatten() {
            sums[1] += traffic(node)?;
        }
        sums[3] += engine.process().cpu_seconds()? * 1e6;
        sums[4] += traffic(&page(engine, "/varz")?)?;
        sums[5] += engine.process().bytes_written()?;
    }
    let counts = [nodes.len(), server.engines.len()];
    Ok(std::array::from_fn(|at| sums[at] / counts[at / 3] as f64))
}

fn fail_over(server: &mut Server) -> Result<Figures> {
    let doomed = server.other_nodes.pop().ok_or("there is only one node")?;
    let mut client = Client::connect(doomed.ports.plain, "mover", Session::Durable)?;
    client.publish("t", b"before")?;
    drop(doomed);
    let started = Instant::now();
    let mut client = Client::connect(server.ports.plain, "mover", Session::Durable)?;
    client.publish("t", b"after the node")?;
    let node_lost = started.elapsed();

    server.kill_leader()?;
    let started = Instant::now();
    client.set_patience(Duration::from_secs(30))?;
    client.publish("t", b"after the leader")?;
    Ok(vec![
        (LEADER_LOST, milliseconds(started.elapsed())),
        (NODE_LOST, milliseconds(node_lost)),
    ])
}
