//! An edge whose peer has more for it than fits its memory.

use crate::ledger::Ledger;
use crate::support::*;
use crate::{await_status, bridge_to};

const LIMITS: &str =
    "[limits]\nmax_buffered = '1MiB'\nmax_packet_size = '256KiB'\nmax_retained = 1\n";
const RULES: &str = "out = [{ filter = 'up' }]\nin = [{ filter = 'down/#' }]";

/// The edge has no room for a retained message, so all that follows one has to wait.
pub fn check_an_edge_without_room(url: &str, keys: &str, mut operator: Client) {
    let bridge = bridge_to(url, &format!("{RULES}\n{keys}"));
    let edge = Broker::with_config(&format!("{LIMITS}{bridge}"));
    await_status(&edge, "connected", true);
    let mut device = edge.client("device");
    device.retain("taken", "x");
    operator.retain("down/first", "x");
    let payloads = Vec::from_iter((0..100).map(|it| bulky(it, 20_000)));
    operator.publish_all("down/bulk", payloads.clone(), 1);
    edge.wait_for_log(&["no room for what a bridge fetches"]);

    let mut up = Ledger::on("up");
    operator.subscribe("up", 1);
    up.write(&mut device, 10);
    await_status(&edge, "pending", 0);
    let mut found = up.read(&mut operator);
    let buffered = edge.metric("caddis_buffered_bytes") as usize;
    assert!((64 << 10..256 << 10).contains(&buffered), "{buffered}");

    let mut reader = edge.client("reader");
    reader.subscribe("down/bulk", 1);
    device.retain("taken", "");
    reader.expect(payloads);
    up.write(&mut device, 10);
    found.extend(up.read(&mut operator));
    up.assert_exactly_once(&found);
    await_status(&edge, "received", 101);
}

#[test]
fn an_edge_without_room_keeps_its_limit_goes_on_sending_and_gets_the_rest_later() {
    let hub = Broker::start();
    check_an_edge_without_room(&hub.url("mqtt"), "", hub.client("operator"));
}
