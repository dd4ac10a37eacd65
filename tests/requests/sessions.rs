//! `session/*`.

use serde_json::json;

use crate::support::{Broker, Connect, Packet, Publish, Reason, V5, V311, durable, message};
use crate::{code, column, ok};

#[test]
fn a_session_shows_its_subscriptions_backlog_and_drops() {
    let broker = Broker::with_config("[sessions]\nmax_backlog = 2");
    let mut away = broker.connect(&durable(V5, "away"));
    away.subscribe("jobs", 1);
    away.subscribe("$replay/latest/events", 0);
    away.disconnect();
    let mut client = broker.client("client");
    client.publish_all("jobs", ["1", "2", "3"], 1);

    let session = &ok(client.request("session/get", json!({"clientId": "away"})))["session"];
    assert_eq!(
        [&session["online"], &session["backlog"], &session["dropped"]],
        [&json!(false), &json!(2), &json!(1)]
    );
    assert_eq!(
        column(&session["subscriptions"], "filter"),
        json!(["events", "jobs"])
    );
    assert_eq!(column(&session["subscriptions"], "qos"), json!([0, 1]));
    assert!(
        session["subscriptions"][0]["cursor"].is_u64()
            && session["subscriptions"][1]["cursor"].is_null()
    );

    let own = &ok(client.request("session/get", json!({})))["session"];
    assert_eq!(
        (&own["clientId"], &own["online"]),
        (&json!("client"), &json!(true))
    );
    assert_eq!(
        code(&client.request("session/get", json!({"clientId": "nobody"}))),
        "not-found"
    );
    assert_eq!(
        code(&broker.http().request("session/get", json!({}))),
        "bad-request"
    );
}

#[test]
fn sessions_are_listed_in_pages() {
    let broker = Broker::start();
    let _clients = ["c", "a", "d", "b"].map(|id| broker.client(id));
    let list = |request| {
        let reply = ok(broker.http().request("session/list", request));
        (
            column(&reply["sessions"], "clientId"),
            reply["more"] == true,
        )
    };
    assert_eq!(list(json!({"limit": 3})), (json!(["a", "b", "c"]), true));
    assert_eq!(
        list(json!({"limit": 1, "after": "c"})),
        (json!(["d"]), false)
    );
}

#[test]
fn an_mqtt_3_client_seeks_and_then_subscribes_to_the_plain_filter() {
    let broker = Broker::start();
    broker
        .client("sensor")
        .publish_all("temp", ["1", "2", "3"], 1);
    let mut client = broker.connect(&Connect::new(V311, "reader"));
    ok(client.request("session/seek", json!({"filter": "temp", "from": "last-2"})));
    client.subscribe("temp", 1);
    client.expect(["2", "3"]);
    client.publish("temp", "4", 1);
    client.expect(["4"]);
    for request in [
        json!({"filter": "temp", "from": "soon"}),
        json!({"filter": "temp", "from": 99}),
    ] {
        assert_eq!(
            code(&client.request("session/seek", request)),
            "bad-request"
        );
    }
}

#[test]
fn an_admin_rewinds_an_offline_session_and_a_group_for_good() {
    let mut broker = Broker::start();
    let mut worker = broker.connect(&durable(V5, "worker"));
    worker.publish("events", "event", 1);
    worker.publish("jobs", "job", 1);
    worker.subscribe("$share/pool/$replay/latest/jobs", 1);
    worker.disconnect();
    for filter in ["events", "$share/pool/jobs"] {
        ok(broker.http().request(
            "session/seek",
            json!({"clientId": "worker", "filter": filter, "from": "earliest"}),
        ));
    }
    broker.restart();
    let mut worker = broker.connect(&durable(V5, "worker"));
    assert_eq!(
        [
            worker.receive_on("events").text(),
            worker.receive_on("jobs").text()
        ],
        ["event", "job"]
    );
}

#[test]
fn deleting_a_session_disconnects_its_client_for_good() {
    let mut broker = Broker::start();
    let mut client = broker.connect(&durable(V5, "device"));
    ok(client.request("kv/set", json!({"key": "k", "value": 1, "ephemeral": true})));
    for deleted in [true, false] {
        assert_eq!(
            broker
                .http()
                .request("session/delete", json!({"clientId": "device"}))["deleted"],
            deleted
        );
    }
    client.expect_disconnect(Reason::ADMINISTRATIVE_ACTION);
    broker.restart();
    assert_eq!(broker.http().get("/v1/kv/keys/k").status, 404);
    assert!(
        !broker
            .connect(&durable(V5, "device"))
            .accepted
            .session_present
    );
}

#[test]
fn a_client_may_delete_its_own_session() {
    let broker = Broker::start();
    let mut client = broker.connect(&durable(V5, "device"));
    let request = message(
        "$request/session/delete",
        r#"{"clientId":"device","replyTo":"me"}"#,
        2,
    );
    client.send(&Packet::Publish(Publish {
        packet_id: 1,
        ..request
    }));
    while client.read().is_some() {}
    assert!(
        !broker
            .connect(&durable(V5, "device"))
            .accepted
            .session_present
    );
}
