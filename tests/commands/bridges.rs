//! `caddis bridge`, and a bridge's life through reloads, as its operator sees it.

use super::*;

fn bridge_to(hub: &Broker) -> String {
    let url = hub.url("mqtt");
    format!("[[bridge]]\nname = 'hub'\nurl = '{url}'\nout = [{{ filter = 't' }}]")
}

#[track_caller]
fn await_row(edge: &Broker, row: &str) {
    eventually(row, || {
        let table = run(edge, &["bridge", "list"]).table();
        table.get(1)?.starts_with(row).then_some(())
    });
}

#[test]
fn a_bridge_is_added_sought_stopped_and_deleted() {
    let (mut hub, edge) = (Broker::start(), Broker::with_config(""));
    let (mut device, mut watcher) = (edge.client("device"), edge.client("watcher"));
    watcher.subscribe("$SYS/broker/connection/hub/state", 0);
    let reload = |config: &str| {
        edge.set_config(config);
        edge.signal(Signal::HUP);
    };
    reload(&bridge_to(&hub));
    while watcher.receive().text() != "1" {}
    device.publish_all("t", ["1", "2"], 1);
    await_row(&edge, "hub up 0 0s 2 0 0 -");
    assert_eq!(
        edge.metric("caddis_bridge_messages_sent_total{bridge=\"hub\"}"),
        2.0
    );

    let sought = run(&edge, &["bridge", "seek", "hub", "last-1"]).ok();
    assert_eq!(sought, ["hub now sends from last-1"]);
    await_row(&edge, "hub up 0 0s 3");
    let mut reader = hub.client("reader");
    reader.subscribe("$replay/earliest/t", 1);
    reader.expect(["1", "2", "2"]);
    run(&edge, &["bridge", "seek", "other", "1h"]).fails(1, "there is no bridge");
    run(&edge, &["bridge", "delete", "hub"]).fails(1, "is in the configuration");

    // A mistake in the file changes nothing.
    reload("[[bridge]]\nname = 'hub'");
    edge.wait_for_log(&["the bridges stay as they were"]);
    await_row(&edge, "hub up");
    reload(&bridge_to(&hub).replace("'t'", "'u'"));
    edge.wait_for_nth_log(2, &["a bridge has connected"]);
    reload("");
    edge.wait_for_log(&["is not in the configuration", "hub"]);
    hub.stop();
    device.publish("u", "not owed", 1);
    await_row(&edge, "hub down 0 0s 3 0 0 it is not in the configuration");
    assert_eq!(
        run(&edge, &["bridge", "delete", "hub"]).ok(),
        ["deleted the bridge hub"]
    );
    run(&edge, &["bridge", "delete", "hub"]).fails(1, "there is no bridge");
    assert_eq!(
        run(&edge, &["bridge", "list", "--json"]).json()["bridges"],
        serde_json::json!([])
    );
}
