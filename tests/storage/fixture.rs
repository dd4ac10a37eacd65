//! A data folder that an earlier build wrote, which every later one must open.
//!
//! `WRITE_FIXTURE=1 cargo test format_1` writes it if it is not there. Never write that of a
//! released format again: add one for the new format beside it.
//!
//! Nothing in it expires within a century. Wills and ephemeral keys wait for `restart_grace`, which
//! starts when the folder is opened.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::*;

const HISTORY: &str = "[history]\nmax_size = '8MiB'\nmax_age = '36500d'\nexclude = ['bulk']";
/// The same state is in the checkpoint under the first name, and in the log under the second.
const NAMES: [&str; 2] = ["early", "late"];
const HEADER_LEN: usize = 64;
const RECORD_HEADER_LEN: usize = 32;

fn fixture() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/storage/format-1")
}

fn config(restart_grace: &str) -> String {
    format!("{HISTORY}\n[sessions]\nrestart_grace = '{restart_grace}'")
}

#[track_caller]
fn ask(client: &mut Client, op: &str, fields: Value) -> Value {
    let reply = client.request(op, fields);
    assert_eq!(reply["ok"], true, "{op}: {reply}");
    reply
}

fn write_fixture() {
    let mut broker = Broker::with_config(&config("1h"));
    leave_sessions(&broker, "early");
    let _stays = leave_store(&broker, "early");
    let mut bulk = broker.connect(&durable(V5, "bulk"));
    bulk.subscribe("bulk", 1);
    for _ in 0..30 {
        bulk.publish("bulk", [0; 100_000], 1);
        bulk.receive();
    }
    bulk.disconnect();
    // Ends the last segment, so that a checkpoint can leave the bulk out of that one too.
    broker.stop();
    broker.restart();
    eventually("the bulk is compacted away", || {
        (broker.disk_usage() < 100_000).then_some(())
    });
    leave_sessions(&broker, "late");
    let _stays = leave_store(&broker, "late");
    broker.stop();
    assert_eq!(data("backup", &broker.data_dir(), &[&fixture()]).0, 0);
}

fn leave_sessions(broker: &Broker, name: &str) {
    let topic = |leaf| format!("{name}/{leaf}");
    let mut publisher = broker.client("publisher");
    let mut client = broker.connect(&durable(V5, name));
    client.subscribe(&topic("news"), 2);
    let mut readers = readers(name).map(|(client_id, filter)| {
        let mut reader = broker.connect(&durable(V5, &client_id));
        reader.subscribe(&filter, 1);
        reader
    });
    publisher.publish(&topic("news"), "read", 2);
    publisher.publish(&topic("news"), "in flight", 2);

    let released = client.receive_unacked();
    client.receive_unacked();
    client.send_ack(AckKind::PubRec, released.packet_id);
    client.expect_ack(AckKind::PubRel, released.packet_id);
    send_without_release(&mut client, &topic("once"));
    client.disconnect();
    readers.iter_mut().for_each(|it| _ = it.expect(["read"]));
    readers.into_iter().for_each(Client::disconnect);

    publisher.publish(&topic("news"), "queued", 1);
    let mut properties = Vec::new();
    mqtt::properties::put_user_property(&mut properties, "unit", "metre");
    publisher.publish_with(Publish {
        retain: true,
        expiry: Some(u32::MAX),
        properties: properties.into(),
        ..message(&topic("status"), "retained", 1)
    });
}

/// The client ids and filters of a shared subscription, a consumer group and a replay.
fn readers(name: &str) -> [(String, String); 3] {
    [
        ("sharer", "$share/s/"),
        ("member", "$share/g/$replay/earliest/"),
        ("reader", "$replay/earliest/"),
    ]
    .map(|(id, prefix)| (format!("{name}/{id}"), format!("{prefix}{name}/news")))
}

fn send_without_release(client: &mut Client, topic: &str) {
    let packet_id = 1000;
    client.send(&Packet::Publish(Publish {
        packet_id,
        ..message(topic, "once", 2)
    }));
    client.expect_ack(AckKind::PubRec, packet_id);
}

/// Returns the client that has a will and owns the service, which is to stay connected.
fn leave_store(broker: &Broker, name: &str) -> Client {
    let will = Will {
        topic: &format!("{name}/will"),
        payload: b"gone",
        ..Will::default()
    };
    let mut server = broker.connect(&Connect {
        will: Some(will),
        ..Connect::new(V5, &format!("{name}-server"))
    });
    let source = format!(
        "redis.call('SADD', KEYS[1], ARGV[1]) return {{'{name}', redis.call('SMEMBERS', KEYS[1])}}"
    );
    let sha = ask(&mut server, "script/load", json!({ "source": source }))["sha"].take();
    let room = json!({ "id": name, "serial": "s1", "service": name });
    for (op, fields) in [
        ("kv/set", json!({ "key": name, "value": 1 })),
        ("kv/set", json!({ "key": name, "value": { "script": sha } })),
        (
            "script/run",
            json!({ "sha": sha, "keys": [format!("{name}/set")], "args": ["a"] }),
        ),
        (
            "service/register",
            json!({ "service": name, "instance": "one", "meta": 7 }),
        ),
        ("room/create", room),
        ("room/activate", json!({ "id": name, "serial": "s1" })),
    ] {
        ask(&mut server, op, fields);
    }
    server
}

fn check_sessions(broker: &Broker, name: &str) {
    let topic = |leaf| format!("{name}/{leaf}");
    let mut client = broker.connect(&durable(V5, name));
    client.expect_ack(AckKind::PubRel, 1);
    let owed = client.expect(["in flight", "queued"]);
    assert_eq!(
        (owed[0].packet_id, owed[0].dup, owed[1].dup),
        (2, true, false)
    );
    send_without_release(&mut client, &topic("once"));
    assert_eq!(texts(&history(broker, &topic("once"))), ["once"]);
    for (client_id, _) in readers(name) {
        broker
            .connect(&durable(V5, &client_id))
            .expect(["in flight", "queued"]);
    }

    client.subscribe(&topic("status"), 0);
    let status = client.expect(["retained"]).remove(0);
    assert!(status.retain && status.expiry.is_some());
    assert_eq!(status.user_properties(), [("unit", "metre")]);
    let news = history(broker, &topic("news"));
    assert_eq!(texts(&news), ["read", "in flight", "queued"]);
}

fn check_store(broker: &Broker, name: &str) {
    let client = &mut broker.client("asker");
    let entry = ask(client, "kv/get", json!({ "key": name }));
    assert_eq!(entry["version"], 2);
    let (sha, set) = (&entry["value"]["script"], format!("{name}/set"));
    let scripts = ask(client, "script/list", json!({}))["scripts"].take();
    assert!(scripts.as_array().unwrap().contains(sha));
    assert_eq!(
        ask(client, "kv/get", json!({ "key": set }))["value"],
        json!({ "setSize": 1 })
    );
    if cfg!(feature = "scripts") {
        let run = ask(
            client,
            "script/run",
            json!({ "sha": sha, "keys": [set], "args": ["b"] }),
        );
        assert_eq!(run["result"], json!([name, ["a", "b"]]));
    }

    let instances = ask(client, "service/list", json!({ "service": name }))["instances"].take();
    assert_eq!(
        instances,
        json!([{ "service": name, "instance": "one", "meta": 7 }])
    );
    let room = ask(client, "room/get", json!({ "id": name }))["room"].take();
    assert_eq!(
        [&room["serial"], &room["server"], &room["state"]],
        ["s1", "one", "active"]
    );
}

#[test]
fn a_folder_of_format_1_is_opened() {
    if std::env::var_os("WRITE_FIXTURE").is_some() && !fixture().exists() {
        write_fixture();
    }
    assert_eq!(data("verify", &fixture(), &[]).0, 0);
    let mut broker = broker_on(&fixture(), &config("1h"));
    for name in NAMES {
        check_sessions(&broker, name);
        check_store(&broker, name);
    }

    // The servers do not return, so their wills go out, and their services and rooms go.
    broker.set_config(&config("0s"));
    broker.restart();
    for name in NAMES {
        assert_eq!(texts(&history(&broker, &format!("{name}/will"))), ["gone"]);
    }
    let rooms = ask(&mut broker.client("asker"), "room/list", json!({}));
    assert_eq!(rooms["rooms"], json!([]));
}

#[test]
fn the_broker_starts_and_serves_whichever_record_is_lost() {
    for entry in fixture().read_dir().unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        if name.ends_with(".index") {
            continue;
        }
        let sound = fs::read(entry.path()).unwrap();
        let mut record = HEADER_LEN;
        while let Some(len) = sound.get(record + 8..record + 12) {
            let setup = setup_on(&fixture(), HISTORY);
            let mut damaged = sound.clone();
            damaged[record] ^= 1;
            let broker = setup.file(&format!("caddis-data/{name}"), damaged).start();
            for client_id in ["early", "early/member", "late", "late/member"] {
                let mut client = broker.connect(&durable(V5, client_id));
                client.send(&Packet::PingReq);
                while client.reply() != Reply::PingResp {}
            }
            assert_ne!(
                history(&broker, "early/news").len() + history(&broker, "late/news").len(),
                0
            );
            broker.wait_for_log(&[&name]);
            record += RECORD_HEADER_LEN + u32::from_le_bytes(len.try_into().unwrap()) as usize;
        }
    }
}
