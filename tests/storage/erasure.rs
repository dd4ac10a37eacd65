//! What `history/erase` leaves of secrets, through `kill -9` and damage.

use std::thread;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;

use super::*;
use crate::support::secrets::{CONFIG, Secrets};

fn planted() -> (Broker, Secrets) {
    let brokers = [Broker::with_config(CONFIG)];
    let secrets = Secrets::plant(&brokers, fastrand::u64(..));
    let [broker] = brokers;
    let missing = secrets.missing_under(&broker.data_dir());
    assert!(missing.is_empty(), "the search overlooks {missing:?}");
    (broker, secrets)
}

fn await_clean_folder(broker: &Broker, secrets: &Secrets) {
    secrets.await_gone_from(&broker.data_dir(), Duration::from_mins(1));
}

#[test]
fn secrets_are_in_no_file_and_reach_nobody_after_crashes_at_random_points() {
    let (mut broker, mut secrets) = planted();
    for request in secrets.requests() {
        // The acknowledgement alone is a promise, and the kill may come before the reply.
        broker
            .client("admin")
            .send_request("history/erase", request);
        for _ in 0..secrets.rng.u8(1..3) {
            thread::sleep(Duration::from_micros(1 << secrets.rng.u8(..18)));
            broker.restart();
        }
    }
    // Requests are done in order, so this reply follows all of theirs.
    let reply = (broker.http()).request("history/erase", json!({"filter": "nothing"}));
    assert_eq!(reply, json!({"ok": true, "messages": 0, "retained": 0}));
    secrets.assert_unreachable(&broker);
    await_clean_folder(&broker, &secrets);
    broker.restart();
    secrets.assert_unreachable(&broker);
    secrets.assert_undelivered(&broker);
    assert_eq!(data("verify", &broker.data_dir(), &[]).0, 0);
}

#[test]
fn secrets_reach_nobody_from_the_reply_on() {
    let (broker, secrets) = planted();
    for request in secrets.requests() {
        assert_eq!(broker.http().request("history/erase", request)["ok"], true);
    }
    secrets.assert_unreachable(&broker);
    secrets.assert_undelivered(&broker);
    await_clean_folder(&broker, &secrets);
}

#[test]
fn secrets_reach_no_peer_of_a_bridge_and_stay_in_none_of_its_dead_letters() {
    let (late, refusing) = (
        Broker::start(),
        Broker::with_config("[limits]\nmax_payload_size = 1"),
    );
    late.signal(Signal::STOP);
    let bridge = |name, peer: &Broker| {
        let url = peer.url("mqtt");
        format!("[[bridge]]\nname = '{name}'\nurl = '{url}'\nout = [{{ filter = 'dev/#' }}]\n")
    };
    let config = [
        CONFIG.into(),
        bridge("late", &late),
        bridge("refused", &refusing),
    ]
    .concat();
    let brokers = [Broker::with_config(&config)];
    let (secrets, [broker]) = (Secrets::plant(&brokers, fastrand::u64(..)), &brokers);
    let count =
        |metric, name| broker.metric(&format!("caddis_bridge_{metric}{{bridge=\"{name}\"}}"));
    eventually("there are dead letters", || {
        (count("dead_letters_total", "refused") > 3.0).then_some(())
    });
    for request in secrets.requests() {
        assert_eq!(broker.http().request("history/erase", request)["ok"], true);
    }
    await_clean_folder(broker, &secrets);
    late.signal(Signal::CONT);
    eventually("the bridge has caught up", || {
        (count("pending_messages", "late") == 0.0).then_some(())
    });
    assert!(count("messages_sent_total", "late") > 0.0);
    assert_eq!(
        secrets.missing_under(&late.data_dir()).len(),
        secrets.all.len()
    );
}

#[test]
fn secrets_go_from_damaged_bytes_and_from_their_copies() {
    let (mut broker, mut secrets) = planted();
    // Only this message is damaged. Lost rows could bring back a will or a value, which would stay.
    let noise = Vec::from_iter((0..500).map(|_| secrets.rng.u8(..)));
    let mut device = broker.client("device");
    device.publish("dev/x/a", [secrets.secret().as_bytes(), &noise].concat(), 1);
    device.publish("dev/y/a", "after it", 1);
    broker.stop();
    for entry in broker.data_dir().read_dir().unwrap().map(Result::unwrap) {
        let mut bytes = fs::read(entry.path()).unwrap();
        if let Some(at) = bytes.windows(32).position(|it| it == &noise[200..232]) {
            bytes[at] ^= 1;
            fs::write(entry.path(), bytes).unwrap();
        }
    }
    broker.restart();
    broker
        .http()
        .request("history/read", json!({"filter": "#", "limit": 1000}));
    let holders = secrets.files_under(&broker.data_dir());
    let is_set_aside = |path: &Path| path.extension().is_some_and(|it| it == "damaged");
    assert!(holders.iter().any(|it| is_set_aside(&it.0)), "{holders:?}");

    for request in secrets.requests() {
        assert_eq!(broker.http().request("history/erase", request)["ok"], true);
    }
    await_clean_folder(&broker, &secrets);
}

#[test]
fn an_erasure_is_logged_with_its_user() {
    let broker = Setup::new(AUTH).users(&[], "").start();
    let mut admin = broker.log_in("ops");
    admin.retain("dev/x", "secret");
    let reply = admin.request("history/erase", json!({"filter": "dev/#"}));
    assert_eq!(reply, json!({"ok": true, "messages": 1, "retained": 1}));
    broker.wait_for_log(&["erased messages", "ops", "dev/#"]);
}
