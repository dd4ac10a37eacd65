//! A data folder that an earlier build wrote, which every later one must open.
//!
//! `WRITE_FIXTURE=1 cargo test --test storage is_opened` writes it if it is not there. Never write
//! that of a released format again: add one for the new format beside it.

use std::path::PathBuf;

use serde_json::json;

use super::*;

const CONFIG: &str = "[history]\nmax_size = '8MiB'\nmax_age = '36500d'\nexclude = ['bulk']";
const HEADER_LEN: usize = 64;
const RECORD_HEADER_LEN: usize = 32;

fn fixture() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/storage/format-1")
}

/// Puts every kind of state in a checkpoint, and again in the log after it.
fn write_fixture() {
    let mut broker = Broker::with_config(CONFIG);
    leave_state(&broker, "early");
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
    leave_state(&broker, "late");
    broker.stop();
    assert_eq!(data("backup", &broker.data_dir(), &[&fixture()]).0, 0);
}

fn leave_state(broker: &Broker, name: &str) {
    let topic = |leaf| format!("{name}/{leaf}");
    let mut member = broker.connect(&durable(V5, &topic("member")));
    member.subscribe(&format!("$share/g/$replay/earliest/{name}/news"), 1);
    member.disconnect();

    let mut client = broker.connect(&durable(V5, name));
    client.subscribe(&topic("news"), 2);
    client.publish(&topic("news"), "in flight", 2);
    client.receive_unacked();
    client.disconnect();

    let mut publisher = broker.client("publisher");
    publisher.publish(&topic("news"), "queued", 1);
    publisher.retain(&topic("status"), "retained");
    for value in [1, 2] {
        let reply = publisher.request("kv/set", json!({ "key": name, "value": value }));
        assert_eq!(reply["ok"], true);
    }
}

#[test]
fn a_folder_of_format_1_is_opened() {
    if std::env::var_os("WRITE_FIXTURE").is_some() && !fixture().exists() {
        write_fixture();
    }
    assert_eq!(data("verify", &fixture(), &[]).0, 0);
    let broker = broker_on(&fixture(), CONFIG);
    for name in ["early", "late"] {
        let topic = |leaf| format!("{name}/{leaf}");
        let news = ["in flight", "queued"];
        let mut client = broker.connect(&durable(V5, name));
        assert!(client.expect(news)[0].dup);
        broker.connect(&durable(V5, &topic("member"))).expect(news);

        client.subscribe(&topic("status"), 0);
        assert!(client.expect(["retained"])[0].retain);
        let entry = client.request("kv/get", json!({ "key": name }));
        assert_eq!((&entry["version"], &entry["value"]), (&json!(2), &json!(2)));
        assert_eq!(texts(&history(&broker, &topic("news"))), news);
    }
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
            let setup = setup_on(&fixture(), CONFIG);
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
