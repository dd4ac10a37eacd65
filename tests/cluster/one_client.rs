//! An admin on one node looks at a client on another.

use serde_json::json;

use crate::support::{Reason, V311, durable};
use crate::{Nats, await_nodes, ok, start_nodes};

#[test]
#[ignore = "needs nats-server"]
fn a_client_is_traced_shown_and_disconnected_from_another_node() {
    let nats = Nats::single().claimed();
    let [a, b, c] = start_nodes(&nats, "");
    await_nodes(&a, 3);
    let mut admin = a.client("admin");
    admin.subscribe("$SYS/trace/device", 0);
    // A request that follows the subscription shows that this node has applied it.
    ok(b.http().request("history/info", json!({})));
    let _taken_over = b.connect(&durable(V311, "device"));
    for packet in ["CONNECT", "CONNACK"] {
        assert_eq!(admin.receive().json()["packet"], packet);
    }
    let mut device = c.client("device");
    device.publish("t", "x", 1);
    while admin.receive().json()["packet"] != "PUBACK" {}

    let fields = json!({"clientId": "device"});
    let session = &ok(admin.request("session/get", fields.clone()))["session"];
    assert_eq!(
        json!([session["protocol"], session["received"]]),
        json!(["5", 1])
    );
    assert_eq!(
        admin.request("session/disconnect", fields.clone())["disconnected"],
        true
    );
    device.expect_disconnect(Reason::ADMINISTRATIVE_ACTION);
    let events = &ok(admin.request("client/events", fields))["events"];
    for (index, cause) in [(0, "kicked"), (2, "takeover")] {
        assert!(
            events[index]["reason"].as_str().unwrap().starts_with(cause),
            "{events:#}"
        );
    }

    a.wait_for_log(&["admin op", "session/disconnect"]);
    assert!(!b.log().contains("session/disconnect"));
}
