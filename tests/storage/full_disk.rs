//! A file system that really fills up: a small one in memory, which only the broker has mounted.

use std::io::{self, Read};
use std::path::PathBuf;

use super::*;

fn on_a_disk_of(mib: usize, config: &str) -> Broker {
    let mount = format!("mount -t tmpfs -o size={mib}m none caddis-data");
    let script = format!(r#"mkdir caddis-data && {mount} && exec "$@""#);
    let setup = Setup::new(config).file("mount.sh", script);
    let wrapper = "unshare --map-root-user --mount sh mount.sh";
    setup.under(wrapper).start()
}

fn on_a_small_disk() -> Broker {
    let broker = on_a_disk_of(16, "[history]\ntopics = []");
    let mut away = broker.connect(&durable(V5, "away"));
    away.subscribe("t", 1);
    away.disconnect();
    broker
}

/// Publishes until that is refused, and returns what was accepted.
fn publish_until_refused(client: &mut Client, len: usize) -> Vec<String> {
    let mut accepted = Vec::new();
    loop {
        let payload = bulky(accepted.len(), len);
        match client.try_publish(message("t", &payload, 1)).reason {
            Reason::QUOTA_EXCEEDED => return accepted,
            reason => assert!(!reason.is_failure(), "{reason}"),
        }
        accepted.push(payload);
    }
}

fn publish_once_accepted(client: &mut Client) {
    eventually("writes are accepted again", || {
        let answer = client.try_publish(message("t", "again", 1));
        (!answer.reason.is_failure()).then_some(())
    });
}

#[test]
#[ignore = "needs unshare, and leave to make user namespaces"]
fn a_backlog_that_fills_the_disk_is_refused_more_until_it_is_drained() {
    let broker = on_a_small_disk();
    let mut publisher = broker.client("publisher");
    let accepted = publish_until_refused(&mut publisher, 100_000);
    assert!(accepted.len() > 100, "{}", accepted.len());
    let mut away = broker.connect(&durable(V5, "away"));
    away.expect(accepted);
    publish_once_accepted(&mut publisher);
    away.expect(["again"]);
}

#[test]
#[ignore = "needs unshare, and leave to make user namespaces"]
fn a_disk_that_another_program_fills_recovers_when_it_lets_go() {
    let broker = on_a_small_disk();
    let mut publisher = broker.client("publisher");
    let hog = PathBuf::from(format!("/proc/{}/cwd/caddis-data/hog", broker.pid()));
    let mut zeros = io::repeat(0).take(32 << 20);
    let filled = io::copy(&mut zeros, &mut fs::File::create(&hog).unwrap());
    assert_eq!(filled.unwrap_err().kind(), io::ErrorKind::StorageFull);

    let accepted = publish_until_refused(&mut publisher, 10_000);
    let mut away = broker.connect(&durable(V5, "away"));
    away.expect(accepted);
    fs::remove_file(hog).unwrap();
    publish_once_accepted(&mut publisher);
    away.expect(["again"]);
}

#[test]
#[ignore = "needs unshare, and leave to make user namespaces"]
fn default_settings_on_a_disk_of_256_mib_go_through_every_stage() {
    let broker = on_a_disk_of(256, "");
    shortage::check_that_history_yields(&broker, 256 << 20);
    shortage::check_that_only_the_largest_holder_is_refused(&broker, "big");
    shortage::check_that_room_can_be_freed_when_full(&broker);
}
