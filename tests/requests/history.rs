//! `publish` and `history/*`.

use serde_json::{Value, json};

use crate::support::{Broker, Publish, bulky, eventually, message};
use crate::{code, column, ok};

#[test]
fn a_published_message_is_delivered_and_can_be_read_back_by_its_offset() {
    let broker = Broker::start();
    let mut client = broker.client("client");
    client.subscribe("t/#", 2);
    let http = broker.http();
    let text = ok(http.request("publish", json!({"topic": "t/a", "payload": "é\n"})));
    ok(http.request(
        "publish",
        json!({"topic": "t/b", "payloadBase64": "/wA=", "qos": 2}),
    ));
    assert_eq!(client.expect(["é\n"])[0].qos, 1);
    assert_eq!(client.receive().payload, [0xff, 0]);

    let mut read = ok(client.request(
        "history/read",
        json!({"filter": "t/+", "from": text["offset"]}),
    ));
    for message in read["messages"].as_array_mut().unwrap() {
        let time = message.as_object_mut().unwrap().remove("time").unwrap();
        time.as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    }
    let messages = json!([
        {"offset": 1, "topic": "t/a", "qos": 1, "payload": "é\n"},
        {"offset": 2, "topic": "t/b", "qos": 2, "payloadBase64": "/wA="},
    ]);
    assert_eq!(
        read,
        json!({"ok": true, "messages": messages, "next": 3, "more": false, "gap": false})
    );
    let info = ok(http.request("history/info", json!({})));
    assert_eq!((&info["earliest"], &info["next"]), (&json!(1), &json!(3)));
    assert!(info["bytes"].as_u64().unwrap() > 0);
}

#[test]
fn reading_pages_through_history_on_disk_from_any_position() {
    let mut broker = Broker::start();
    let mut client = broker.client("client");
    for n in 0..5 {
        client.publish("wanted", n.to_string(), 1);
        client.publish_all("noise", vec!["x"; 600], 0);
    }
    broker.restart();
    let read = |from: Value, limit: u32| {
        ok(broker.http().request(
            "history/read",
            json!({"filter": "wanted", "from": from, "limit": limit}),
        ))
    };
    let payloads = |page: &Value| (column(&page["messages"], "payload"), page["more"] == true);

    let first = read(json!("earliest"), 3);
    assert_eq!(payloads(&first), (json!(["0", "1", "2"]), true));
    assert_eq!(
        payloads(&read(first["next"].clone(), 2)),
        (json!(["3", "4"]), false)
    );
    assert_eq!(payloads(&read(json!("last-2"), 9)).0, json!(["3", "4"]));
    assert_eq!(payloads(&read(json!("1h"), 1)).0, json!(["0"]));
    assert_eq!(
        payloads(&read(first["messages"][0]["time"].clone(), 1)).0,
        json!(["0"])
    );
    assert_eq!(payloads(&read(json!("latest"), 9)), (json!([]), false));
}

#[test]
fn a_read_that_cannot_be_done_says_why() {
    let broker = Broker::with_config("[history]\ntopics = [\"kept/#\"]");
    for (request, field) in [
        (json!({"filter": "kept/#", "from": "yesterday"}), "from"),
        (json!({"filter": "kept/#", "from": 99}), "from"),
        (json!({"filter": "other/#"}), "filter"),
    ] {
        let reply = broker.http().request("history/read", request);
        assert_eq!(code(&reply), "bad-request");
        assert!(
            reply["error"]["message"]
                .as_str()
                .unwrap()
                .starts_with(field),
            "{reply}"
        );
    }
}

#[test]
fn expired_messages_are_left_out() {
    let broker = Broker::start();
    let mut client = broker.client("client");
    client.publish_with(Publish {
        expiry: Some(1),
        ..message("t", "brief", 1)
    });
    client.publish("t", "lasting", 1);
    eventually("the message expires", || {
        let read = client.request("history/read", json!({"filter": "t"}));
        (column(&read["messages"], "payload") == json!(["lasting"])).then_some(())
    });
}

#[test]
fn a_page_stops_at_four_mebibytes_and_retention_shows_as_a_gap() {
    let broker = Broker::with_config("[history]\nmax_size = \"8MiB\"");
    let mut client = broker.client("client");
    client.publish_all("t", (0..16).map(|it| bulky(it, 1_000_000)), 1);
    let http = broker.http();
    eventually("history is trimmed", || {
        (http.request("history/info", json!({}))["earliest"] != 1).then_some(())
    });
    let page = ok(http.request("history/read", json!({"filter": "t", "from": 1})));
    assert_eq!([&page["gap"], &page["more"]], [true, true]);
    assert!((1..=4).contains(&page["messages"].as_array().unwrap().len()));
    assert_eq!(
        http.request("history/read", json!({"filter": "t", "limit": 1}))["gap"],
        false
    );
}
