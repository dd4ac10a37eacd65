//! What history no longer gives: `gap`, and `history.exclude`.

use serde_json::{Value, json};

use crate::support::{Broker, bulky, eventually};
use crate::{column, ok, set};

#[track_caller]
fn read(broker: &Broker, filter: &str, from: impl Into<Value>) -> Value {
    let request = json!({"filter": filter, "from": from.into()});
    ok(broker.http().request("history/read", request))
}

#[test]
fn gap_is_right_for_every_kind_of_position() {
    let mut broker = Broker::with_config("history.max_size = '8MiB'");
    let mut writer = broker.client("writer");
    writer.publish("t", "evicted", 1);
    let old = read(&broker, "t", "earliest")["messages"][0].take();
    for from in ["1h", "2020-01-01T00:00:00Z", "last-5", "1"] {
        assert_eq!(read(&broker, "t", from)["gap"], false, "{from}");
    }
    writer.publish_all("flood", (0..200).map(|it| bulky(it, 64 << 10)), 1);
    writer.publish("t", "kept", 1);
    let new = eventually("the first is evicted", || {
        let first = read(&broker, "t", "earliest")["messages"][0].take();
        (first["payload"] == "kept").then_some(first)
    });

    for _ in 0..2 {
        for (from, has_gap) in [
            (&json!("1h"), true),
            (&old["time"], true),
            (&old["offset"], true),
            (&json!("last-2"), true),
            (&json!("earliest"), false),
            (&new["time"], false),
            (&new["offset"], false),
            (&json!("last-1"), false),
        ] {
            let page = read(&broker, "t", from.clone());
            assert_eq!(page["gap"], has_gap, "{from}");
            let from = from.to_string().replace('"', "");
            let mut reader = broker.client("reader");
            reader.subscribe(&format!("$replay/{from}/t"), 1);
            assert_eq!(reader.expect(["kept"])[0].follows_gap(), has_gap, "{from}");
        }
        assert_eq!(read(&broker, "t", "latest")["gap"], false);
        broker.restart();
    }
}

#[test]
fn an_excluded_topic_cannot_be_read_though_it_was_stored_earlier() {
    let mut broker = Broker::start();
    let mut writer = broker.client("writer");
    writer.publish("home/lamp/config", "lamp", 1);
    writer.publish("home/wifi/config", "secret", 1);
    broker.set_config("history.exclude = ['home/wifi/#']");
    broker.restart();
    for from in ["earliest", "1h", "last-1"] {
        let page = read(&broker, "home/+/config", from);
        assert_eq!(column(&page["messages"], "payload"), json!(["lamp"]));
    }
    broker.client("writer").publish("home/end", "end", 1);
    for filter in ["$replay/earliest/#", "$share/g/$replay/earliest/#"] {
        let mut reader = broker.client("reader");
        reader.subscribe(filter, 1);
        reader.expect(["lamp", "end"]);
    }
}

#[test]
fn excluded_keys_work_but_leave_no_history() {
    let mut broker = Broker::with_config("history.exclude = ['$kv/#']");
    let mut client = broker.client("client");
    client.subscribe("$kv/secret", 1);
    set(&mut client, "secret", "hunter2");
    assert_eq!(client.receive_on("$kv/secret").json()["value"], "hunter2");
    ok(client.request("kv/delete", json!({"key": "secret"})));
    set(&mut client, "kept", 1);
    broker.restart();

    let request = json!({"filter": "$kv/#"});
    let reply = broker.http().request("history/read", request);
    assert_eq!(crate::code(&reply), "bad-request");
    let answer = broker.client("reader").try_subscribe("$replay/1/$kv/+", 1);
    assert!(answer.reason.is_failure(), "{answer:?}");
    assert_eq!(broker.http().get("/v1/kv/keys/kept").status, 200);

    broker.set_config("");
    broker.restart();
    assert_eq!(read(&broker, "$kv/#", "earliest")["messages"], json!([]));
}
