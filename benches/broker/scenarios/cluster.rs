//! Three nodes on three NATS servers, which share two cores with the generator.

use std::time::{Duration, Instant};

use super::Bound::{AtLeast, AtMost};
use super::{Case, Scenario};
use crate::Result;
use crate::client::Client;
use crate::figures::{Figures, MESSAGE_RATE, Metric, milliseconds};
use crate::load::{Load, Shape};
use crate::mqtt::QoS;
use crate::packets::Session;
use crate::server::{Program, Server, Setup};

const CLUSTER: Setup = Setup {
    cores: 2,
    is_cluster: true,
    ..Setup::USUAL
};

const NATS_CPU: Metric = "cores of all NATS servers";
const NODE_LOST: Metric = "ms after a node is killed";
const LEADER_LOST: Metric = "ms after the stream's leader is killed";

pub fn scenarios() -> Vec<Scenario> {
    let rate = |shape, variant| {
        let run = move |server: &mut Server, time| saturate(shape, server, time);
        (Case::new(Program::Caddis, run).variant(variant)).with(CLUSTER)
    };
    let cases = [
        rate(Shape::PAIRS.at(QoS::AtLeastOnce), "clean sessions"),
        rate(Shape::PAIRS.durable(), "durable sessions"),
    ];
    vec![
        Scenario::new(
            "cluster",
            "A cluster's rate",
            "50 pairs at QoS 1, each across two of three nodes. The server figures are one node's",
            cases,
        )
        .expect(MESSAGE_RATE, AtLeast(50_000.0)),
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
