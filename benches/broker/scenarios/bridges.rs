//! Publishers at an edge, subscribers at a hub, and a bridge between the two.

mod postgres;

use std::time::Duration;

use super::Bound::{AtLeast, AtMost};
use super::{Case, Scenario};
use crate::Result;
use crate::client::Client;
use crate::figures::{Figures, MEMORY_GROWTH, MESSAGE_RATE, MIB, Meter};
use crate::load::{Load, Shape};
use crate::mqtt::QoS;
use crate::net::relay::Relay;
use crate::packets::Session;
use crate::server::{Program, Server};

const SHAPE: Shape = Shape {
    qos: QoS::AtLeastOnce,
    unacknowledged: 256,
    ..Shape::PAIRS
};
const DELAY: Duration = Duration::from_millis(100);
const STATE: &str = "$SYS/broker/connection/link/state";
/// Mosquitto's window, which is 20 by default.
const WIDE: &str = "max_inflight_messages 2000\n";

pub fn scenarios() -> Vec<Scenario> {
    let cases = |delay| {
        let case =
            |program, more| Case::new(program, move |hub, time| saturate(hub, more, delay, time));
        [
            case(Program::Caddis, ""),
            case(Program::Mosquitto, ""),
            case(Program::Mosquitto, WIDE).variant("2,000 in flight"),
        ]
    };
    let near = Scenario::new(
        "bridge",
        "A bridge",
        "50 publishers at QoS 1 on one broker, to 50 subscribers on another of its kind. Both \
         share two cores with the generator, and the server figures are the sender's",
        cases(None),
    );
    // At 100 messages a second, the default window would take minutes to drain the load.
    let [caddis, _, wide] = cases(Some(DELAY));
    let far = Scenario {
        time: Duration::from_secs(3),
        ..Scenario::new(
            "bridge-delay",
            "A bridge with delay",
            "The same across a link that takes 100 ms in each direction",
            [caddis, wide],
        )
    };
    let to_brokers = [
        near.with_each(|setup| setup.cores = 2)
            .expect(MESSAGE_RATE, AtLeast(200_000.0))
            .expect_ratio(MESSAGE_RATE, AtLeast(5.0), 1)
            .expect_ratio(MESSAGE_RATE, AtLeast(5.0), 2),
        far.with_each(|setup| setup.cores = 2)
            .with_runs(3)
            .expect(MESSAGE_RATE, AtLeast(10_000.0)),
        Scenario::at_two_sizes(
            "bridge-outage",
            "A bridge after an outage",
            "Messages arrive while the link is down. Memory is the sender's, and the rate is that \
             of catching up",
            (1_000_000, "pending"),
            outage,
        )
        .with_each(|setup| setup.cores = 2)
        .expect(MEMORY_GROWTH, AtMost(16.0)),
    ];
    to_brokers.into_iter().chain(postgres::scenario()).collect()
}

/// Starts a server of the hub's kind, with a bridge to `port`.
fn start_edge<'a>(hub: &Server<'a>, port: u16, more: &str) -> Result<Server<'a>> {
    hub.start_another(&if hub.is_caddis() {
        format!(
            "[[bridge]]\nname = 'link'\nurl = 'mqtt://127.0.0.1:{port}'\n\
             out = [{{ filter = 'bench/#' }}]\n"
        )
    } else {
        format!(
            "{more}connection link\naddress 127.0.0.1:{port}\nremote_clientid link\n\
             notifications_local_only true\nrestart_timeout 1\ntopic bench/# out 1\n"
        )
    })
}

fn await_link(edge: &Server) -> Result<()> {
    let mut watcher = Client::connect(edge.ports.plain, "watcher", Session::Clean)?;
    watcher.subscribe(STATE)?;
    while watcher.receive(STATE)? != b"1" {}
    watcher.leave()
}

fn saturate(hub: &Server, more: &str, delay: Option<Duration>, time: Duration) -> Result<Figures> {
    let relay = Relay::closed()?;
    let edge = start_edge(hub, delay.map_or(hub.ports.plain, |_| relay.port), more)?;
    if let Some(delay) = delay {
        relay.open(hub.ports.plain, delay)?;
    }
    await_link(&edge)?;
    Load::across(SHAPE, &edge, hub)?.saturate(time)
}

fn outage(hub: &mut Server, count: u64, _: Duration) -> Result<Figures> {
    let relay = Relay::closed()?;
    let edge = start_edge(hub, relay.port, "")?;
    let mut load = Load::across(SHAPE.at(QoS::AtLeastOnce), &edge, hub)?;
    let before = edge.process().memory()?;
    load.publish(count)?;
    let growth = (edge.process().peak_memory()? - before) / MIB;

    relay.open(hub.ports.plain, Duration::ZERO)?;
    let meter = Meter::start(edge.process())?;
    load.drain()?;
    let mut figures = meter.rate(MESSAGE_RATE, count)?;
    figures.insert(0, (MEMORY_GROWTH, growth));
    Ok(figures)
}
