//! What snapshots send to NATS, and what it keeps of them.

use serde_json::json;

use crate::nats::CHARTER;
use crate::proxy::Proxy;
use crate::support::{Broker, Setup, bulky};
use crate::{Nats, config, config_for, eventually, history, joined};

const MIB: u64 = 1 << 20;

/// The sum of a field over all of a node's snapshots.
fn total(node: &Broker, field: &str) -> u64 {
    let log = node.log();
    let lines = log.lines().filter(|it| it.contains("stored a snapshot"));
    let words = lines.flat_map(str::split_whitespace);
    let values = words.filter_map(|it| it.strip_prefix(field)?.strip_prefix('='));
    values.map(|it| it.parse::<u64>().unwrap()).sum()
}

#[test]
#[ignore = "needs nats-server"]
fn a_finished_segment_is_sent_once_and_nats_holds_little_more_than_the_folder() {
    const MORE: &str = "stream_size = '2MiB'\n[history]\nmax_size = '16MiB'";
    let nats = Nats::single();
    let node = joined(Setup::new(&config("a", &nats, MORE)));
    let mut client = node.client("publisher");
    let bytes_of = |stream| nats.state(stream)["bytes"].as_u64().unwrap();
    let (rounds, mut held) = (8, 0);
    for round in 0..rounds {
        (0..48).for_each(|it| client.publish("bulk", bulky(round * 100 + it, 64 << 10), 1));
        // It may hold twice the last segment, of 2 MiB, and the state files.
        eventually("the stream is trimmed", || {
            (bytes_of("caddis") < 5 * MIB).then_some(())
        });
        held = bytes_of("OBJ_caddis");
        assert!(held <= node.disk_usage() * 3 / 2, "round {round}: {held}");
    }
    let (published, sent) = (rounds as u64 * 3 * MIB, total(&node, "sent"));
    // Whole copies would have broken the bound on what is sent.
    assert!(held > 12 * MIB && total(&node, "bytes") > published * 3 / 2);
    assert!(sent < published * 3 / 2, "{sent}");

    let new = joined(Setup::new(&config("b", &nats, MORE)));
    assert!(new.log().contains("restoring a snapshot"));
    client.publish("last", "", 1);
    assert_eq!(history(&new, "last").len(), 1);
    // Retention may take a step between the two requests.
    eventually("history starts at the same offset on both nodes", || {
        let [old, new] =
            [&node, &new].map(|it| it.http().request("history/info", json!({}))["earliest"].take());
        (old.is_u64() && old == new).then_some(())
    });
}

#[test]
#[ignore = "needs nats-server"]
fn a_node_that_loses_the_race_to_store_a_snapshot_takes_its_parts_back() {
    const MORE: &str = "stream_size = '1MiB'\n[history]\nexclude = ['noise']";
    let nats = Nats::single();
    let proxy = Proxy::to(nats.servers[0].address);
    let urls = std::slice::from_ref(&proxy.url);
    let mut node = joined(Setup::new(&config_for("a", urls, 1, MORE)));
    let subjects = || {
        let info = nats.call("STREAM.INFO.OBJ_caddis", r#"{"subjects_filter":">"}"#);
        let subjects = info["state"]["subjects"].as_object().unwrap();
        Vec::from_iter(subjects.keys().cloned())
    };
    let (before, mut client) = (subjects(), node.client("noisy"));
    proxy.cut_at("HPUB $O.caddis.C.charter");
    std::thread::scope(|scope| {
        scope.spawn(|| {
            eventually("the upload is complete", || proxy.is_cut().then_some(()));
            assert!(subjects().len() > before.len());
            nats.publish(CHARTER, &nats.stored(CHARTER));
            proxy.set_cut(false);
        });
        (0..30).for_each(|_| client.publish("noise", [0; 50_000], 1));
    });
    node.wait_for_log(&["is put off", "the charter was not written"]);
    node.kill();
    assert_eq!(subjects(), before);
}
