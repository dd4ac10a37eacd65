//! `caddis data backup`.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use serde_json::json;

use super::*;

const SMALL_HISTORY: &str = "[history]\nmax_size = '8MiB'";

#[test]
fn backups_under_load_hold_all_that_was_acknowledged_before_them() {
    let broker = Broker::with_config(SMALL_HISTORY);
    let mut away = broker.connect(&durable(V5, "away"));
    away.subscribe("count", 1);
    away.disconnect();

    let acknowledged = AtomicUsize::new(0);
    let backups = thread::scope(|scope| {
        let backups = scope.spawn(|| {
            let back_up = |after: usize| {
                let count = || Some(acknowledged.load(Ordering::SeqCst));
                let count = eventually("load", || count().filter(|&count| count >= after));
                let folder = broker.path(&format!("backup-{after}"));
                let (status, said) = data("backup", &broker.data_dir(), &[&folder]);
                assert_eq!(status, 0, "{said}");
                (folder, count)
            };
            [1, 150, 300].map(back_up)
        });
        // The flood keeps segments rolling, and being rewritten for the backlog.
        let mut publisher = broker.client("publisher");
        for count in (0..5000).take_while(|_| !backups.is_finished()) {
            publisher.publish("flood", [0; 50_000], 0);
            publisher.publish("count", count.to_string(), 1);
            acknowledged.store(count + 1, Ordering::SeqCst);
        }
        backups.join().unwrap()
    });

    for (folder, count) in backups {
        assert_eq!(data("verify", &folder, &[]).0, 0);
        let restored = broker_on(&folder, SMALL_HISTORY);
        let mut away = restored.connect(&durable(V5, "away"));
        away.expect((0..count).map(|count| count.to_string()));
    }
}

#[test]
fn a_backup_overwrites_nothing_and_needs_a_data_folder() {
    let broker = Broker::start();
    let occupied = broker.path("occupied");
    fs::create_dir(&occupied).unwrap();
    fs::write(occupied.join("notes"), "mine").unwrap();
    let (status, said) = data("backup", &broker.data_dir(), &[&occupied]);
    assert!(status == 1 && said.contains("not empty"), "{said}");
    assert_eq!(occupied.read_dir().unwrap().count(), 1);

    let copy = broker.path("copy");
    let (status, said) = data("backup", &occupied, &[&copy]);
    assert!(status == 1 && said.contains("not a Caddis data"), "{said}");
    let (status, said) = data("backup", &broker.path("absent"), &[&copy]);
    assert!(status == 1 && said.contains("absent"), "{said}");
    assert!(!copy.exists() && !broker.path("absent").exists());
}

#[test]
fn a_restored_copy_reuses_no_number_and_wakes_those_who_wait() {
    let original = Broker::start();
    let write = |broker: &Broker, key: &str| {
        let request = |op, fields| broker.http().request(op, fields);
        [
            &request("kv/set", json!({"key": key, "value": 1}))["version"],
            &request("kv/list", json!({}))["revision"],
            &request("publish", json!({"topic": "t", "payload": ""}))["offset"],
        ]
        .map(|number| number.as_u64().unwrap())
    };
    write(&original, "old");
    let copy = original.path("copy");
    assert_eq!(data("backup", &original.data_dir(), &[&copy]).0, 0);
    let seen = ["old", "new"].map(|key| (key, [(); 5].map(|()| write(&original, key))[4]));

    // The jump must outlast a crash that follows the first start.
    let mut restored = broker_on(&copy, "");
    restored.restart();
    let mut waiter = restored.client("waiter");
    for (key, seen) in seen {
        let wait = json!({"key": key, "waitVersion": seen[0]});
        waiter.send_request("kv/get", wait);
        let next = write(&restored, key);
        for (seen, next) in seen.into_iter().zip(next) {
            assert!(seen < next && next < 1 << 53, "{key}: {seen}, then {next}");
        }
        assert_eq!(waiter.response()["version"], next[0]);
    }
    let last = write(&restored, "old");
    restored.stop();
    restored.restart();
    assert_eq!(
        write(&restored, "old")[0],
        last[0] + 1,
        "it jumps only once"
    );
}

#[test]
fn a_reader_of_the_original_is_told_that_the_copy_has_a_gap() {
    let original = Broker::start();
    original.client("writer").publish("t", "copied", 1);
    let copy = original.path("copy");
    assert_eq!(data("backup", &original.data_dir(), &[&copy]).0, 0);
    original.client("writer").publish_all("t", ["a", "b"], 1);
    let lost = history(&original, "t")[2].offset();

    let restored = broker_on(&copy, "");
    restored.client("writer").publish("t", "new", 1);
    let request = json!({"filter": "t", "from": lost});
    let page = restored.http().request("history/read", request);
    assert_eq!(page["gap"], true, "{page}");
}
