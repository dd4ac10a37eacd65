//! Workers that share a backlog of telemetry, with and without each device's order.

use std::time::Duration;

use serde_json::json;

use super::Bound::AtLeast;
use super::{Case, Scenario};
use crate::Result;
use crate::client::Client;
use crate::figures::{Figures, MESSAGE_RATE, Meter};
use crate::mqtt::client::{self, Incoming};
use crate::mqtt::{Ack, Packet, QoS, Reason, Version};
use crate::net::{Sockets, Watchdog};
use crate::packets::{self, Session};
use crate::server::{Program, Server};
use crate::telemetry::Telemetry;

const WORKERS: usize = 8;
/// The backlog has this many messages for each second that a run is to take.
const MESSAGES_PER_SECOND: f64 = 1_000_000.0;

pub fn scenarios() -> Vec<Scenario> {
    let case = |order_by, variant| {
        Case::new(Program::Caddis, move |server, time| {
            work_off(server, order_by, time)
        })
        .variant(variant)
    };
    let scenario = Scenario::new(
        "ordered-group",
        "An ordered group",
        "8 workers at QoS 1 share a backlog of a million readings. They are from 10,000 devices at 100 sites, \
         and one device sends 12% of them",
        [
            case(Some("topic"), "by device"),
            case(None, "in any order"),
            case(Some("2"), "by site"),
        ],
    );
    vec![scenario.expect_ratio(MESSAGE_RATE, AtLeast(0.75), 1)]
}

fn work_off(server: &Server, order_by: Option<&str>, time: Duration) -> Result<Figures> {
    let mut admin = Client::connect(server.ports.plain, "admin", Session::Clean)?;
    admin.subscribe_to_replies()?;
    admin.request(
        "group/set",
        &json!({"group": "g", "filter": "site/#", "orderBy": order_by}),
    )?;
    let count = (MESSAGES_PER_SECOND * time.as_secs_f64()) as u64;
    Telemetry::new(server, 1)?.publish(count)?;

    let mut workers = Sockets::new(server.plain_endpoint(), WORKERS)?;
    let meter = Meter::start(server.process())?;
    for index in 0..WORKERS {
        workers.open(index)?;
        let out = workers.output(index);
        packets::connect(
            out,
            Version::V5,
            &format!("worker-{index}"),
            Session::Clean,
            None,
        );
        packets::subscribe(out, Version::V5, &["$share/g/site/#"], QoS::AtLeastOnce);
    }
    let (mut handled, mut watchdog) = (0, Watchdog::new("working off the backlog"));
    while handled < count {
        workers.poll(Duration::from_millis(10), |_, input, out| {
            let mut rest = input;
            while let Some(packet) = packets::take(&mut rest)? {
                match packet {
                    Incoming::Publish { publish, .. } => {
                        let ack = Ack {
                            packet_id: publish.packet_id,
                            reason: Reason::SUCCESS,
                        };
                        client::encode(out, Version::V5, &Packet::PubAck(ack));
                        handled += 1;
                    }
                    Incoming::Accepted(_) | Incoming::SubAck(_) => {}
                    other => return Err(packets::unexpected(&other)),
                }
            }
            Ok(input.len() - rest.len())
        })?;
        watchdog.check(handled)?;
    }
    let figures = meter.rate(MESSAGE_RATE, count)?;
    workers.flush()?;
    let mut watchdog = Watchdog::new("waiting for the last acknowledgements");
    while let Some(pending @ 1..) =
        admin.request("group/list", &json!({}))?["groups"][0]["pending"].as_u64()
    {
        watchdog.check(pending)?;
    }
    Ok(figures)
}
