//! How a request gets its answer over MQTT.

use serde_json::json;

use crate::support::mqtt::properties;
use crate::support::{
    AckKind, Broker, Connect, Packet, Publish, Reason, V5, V311, VERSIONS, Will, durable, message,
};
use crate::{code, exists, ok, set};

#[test]
fn every_mqtt_version_gets_its_reply_at_the_requests_qos() {
    let broker = Broker::start();
    for version in VERSIONS {
        let mut client = broker.connect(&Connect::new(version, "asker"));
        client.subscribe("me/+", 2);
        for qos in 0..=2 {
            let request =
                json!({"key": "k", "value": qos, "replyTo": "me/reply", "requestId": [qos]});
            client.publish("$request/kv/set", request.to_string(), qos);
            let reply = client.receive();
            assert_eq!(
                (reply.topic.as_str(), reply.qos, reply.retain),
                ("me/reply", qos, false)
            );
            assert_eq!(
                (&reply.json()["value"], &reply.json()["requestId"]),
                (&json!(qos), &json!([qos]))
            );
        }
    }
}

#[test]
fn the_response_topic_outranks_reply_to_and_brings_back_the_correlation_data() {
    let broker = Broker::start();
    let mut client = broker.client("asker");
    client.subscribe("#", 1);
    let mut raw = Vec::new();
    properties::put_response_topic(&mut raw, "me/reply");
    properties::put_correlation_data(&mut raw, b"\x00\xff");
    for (payload, is_ok) in [
        (r#"{"replyTo":"elsewhere"}"#, true),
        ("", true),
        ("not JSON", false),
    ] {
        client.publish_with(Publish {
            properties: raw.clone().into(),
            ..message("$request/kv/list", payload, 1)
        });
        let reply = client.receive();
        assert_eq!(
            (reply.topic.as_str(), &reply.json()["ok"]),
            ("me/reply", &json!(is_ok))
        );
        assert_eq!(
            properties::correlation_data(&reply.properties),
            Some(&b"\x00\xff"[..])
        );
    }
}

#[test]
fn without_a_reply_topic_the_acknowledgement_says_what_went_wrong() {
    let broker = Broker::start();
    let mut client = broker.client("asker");
    let huge = json!({"key": "k", "value": "x".repeat(1 << 20)});
    let cases = [
        ("kv/set", json!({"key": "k", "value": 1}), 0x00, ""),
        (
            "kv/set",
            json!({"key": "k", "value": 1, "ifVersion": 0}),
            0x83,
            "conflict",
        ),
        ("kv/set", json!({"key": "k", "vlaue": 1}), 0x99, "vlaue"),
        ("kv/set", huge, 0x97, "too-large"),
        ("kv/nope", json!({}), 0x83, "kv/nope"),
        (
            "publish",
            json!({"topic": "$kv/k", "payload": ""}),
            0x87,
            "forbidden",
        ),
    ];
    for (op, request, reason, why) in cases {
        for qos in [1, 2] {
            let answer = client.try_publish(message(
                &format!("$request/{op}"),
                &request.to_string(),
                qos,
            ));
            assert_eq!(answer.reason, Reason(reason), "{answer:?}");
            assert!(answer.why.unwrap_or_default().contains(why));
        }
    }
    assert_eq!(client.request("kv/get", json!({"key": "k"}))["version"], 2);
    broker.wait_for_log(&["refused", "$request/kv/set", "vlaue"]);
}

#[test]
fn a_request_whose_reply_topic_is_refused_does_not_run() {
    let broker = Broker::start();
    let mut client = broker.client("asker");
    for reply_to in [json!("$aws/reply"), json!("me/#"), json!(""), json!(7)] {
        let request = json!({"key": "k", "value": 1, "replyTo": reply_to}).to_string();
        assert!(
            client
                .try_publish(message("$request/kv/set", &request, 1))
                .reason
                .is_failure()
        );
    }
    assert!(!exists(&mut client, "k"));
    broker.wait_for_log(&["refused", "$request/kv/set", "reply topic"]);
}

#[test]
fn requests_and_replies_are_not_stored() {
    let broker = Broker::start();
    let mut away = broker.connect(&durable(V5, "away"));
    away.subscribe("reply/#", 1);
    away.disconnect();
    let mut watcher = broker.client("watcher");
    watcher.subscribe("reply/#", 1);
    watcher.try_subscribe("$request/#", 1);

    let mut client = broker.client("asker");
    client.publish_with(Publish {
        retain: true,
        ..message("$request/kv/list", "", 1)
    });
    let reply = set(&mut client, "k", 1);
    assert_eq!(
        watcher
            .drain()
            .iter()
            .map(|message| message.json())
            .collect::<Vec<_>>(),
        [reply]
    );
    broker.connect(&durable(V5, "away")).expect_silence();
    for filter in ["#", "$request/#"] {
        let found = client.request("history/read", json!({"filter": filter}));
        assert!(
            found["messages"].as_array().is_none_or(Vec::is_empty),
            "{found}"
        );
    }
}

#[test]
fn a_qos_2_request_that_is_sent_again_runs_once_even_after_a_crash() {
    let mut broker = Broker::start();
    let add = Publish {
        packet_id: 7,
        ..message("$request/kv/add", r#"{"key":"n","by":1}"#, 2)
    };
    for dup in [false, true] {
        let mut client = broker.connect(&durable(V5, "asker"));
        client.send(&Packet::Publish(Publish { dup, ..add.clone() }));
        assert!(!client.expect_ack(AckKind::PubRec, 7).reason.is_failure());
        broker.restart();
    }
    assert_eq!(
        broker.http().request("kv/get", json!({"key": "n"}))["value"],
        1
    );
}

#[test]
fn a_pipeline_of_requests_takes_effect_and_is_answered_in_order() {
    let broker = Broker::start();
    let mut client = broker.connect(&Connect {
        receive_maximum: 3,
        ..Connect::new(V5, "asker")
    });
    client.subscribe("me", 1);
    let add = r#"{"key":"n","by":1,"replyTo":"me"}"#;
    client.publish_all("$request/kv/add", [add; 300], 1);
    for count in 1..=300 {
        assert_eq!(client.receive().json()["value"], count);
    }
}

#[test]
fn a_reply_that_is_too_large_for_the_client_becomes_an_error() {
    let broker = Broker::start();
    set(&mut broker.client("writer"), "big", "x".repeat(2000));
    let mut small = broker.connect(&Connect {
        maximum_packet_size: 1000,
        ..Connect::new(V5, "small")
    });
    let reply = small.request("kv/get", json!({"key": "big", "requestId": 1}));
    assert_eq!(
        (code(&reply), &reply["requestId"]),
        ("too-large", &json!(1))
    );
}

#[test]
fn a_client_that_takes_no_replies_is_refused_rather_than_buffered_for() {
    let broker = Broker::start();
    let mut writer = broker.client("writer");
    set(&mut writer, "big", "x".repeat(1_000_000));
    let mut stuck = broker.connect(&Connect {
        receive_maximum: 1,
        ..Connect::new(V5, "stuck")
    });
    stuck.subscribe("me", 1);
    let get = message("$request/kv/get", r#"{"key":"big","replyTo":"me"}"#, 1);
    stuck.try_publish_all(vec![get; 20]);
    broker.wait_for_log(&["refused", "stuck", "unsent replies"]);
    set(&mut writer, "other", 1);

    // One is in flight, and nine take the queue past 8 MiB.
    for _ in 0..10 {
        ok(stuck.receive().json());
    }
    for _ in 0..10 {
        assert_eq!(code(&stuck.receive().json()), "limit");
    }
    assert!(exists(&mut stuck, "other"));
}

#[test]
fn a_failure_that_nobody_can_be_told_of_is_logged_and_counted() {
    let broker = Broker::start();
    let (topic, stale) = ("$request/kv/set", r#"{"key":"k","value":1,"ifVersion":7}"#);
    let mut told = broker.client("told");
    assert_ne!(
        told.try_publish(message(topic, stale, 1)).reason,
        Reason::SUCCESS
    );

    let mut old = broker.connect(&Connect::new(V311, "old"));
    old.publish(topic, stale, 1);
    let mut hasty = broker.client("hasty");
    hasty.publish("$request/session/get", r#"{"clientId":"nobody"}"#, 0);
    drop(broker.connect(&Connect {
        will: Some(Will {
            topic,
            payload: stale.as_bytes(),
            ..Default::default()
        }),
        ..Connect::new(V5, "testator")
    }));
    for client in ["old", "hasty", "testator"] {
        broker.wait_for_log(&["refused a request", &format!("{client:?}")]);
    }
    assert!(!broker.log().contains("\"told\""));
    let metrics = broker.http().get("/metrics").body;
    let refused = metrics
        .lines()
        .find(|it| it.starts_with("caddis_") && it.contains("refused"));
    assert!(refused.unwrap().ends_with(" 3"), "{refused:?}");
}
