//! What `history/erase` leaves of secrets on three nodes, and in NATS's own files.

use super::*;
use crate::nats::CHARTER;
use crate::support::secrets::{CONFIG, Secrets};

/// Node `c` is away meanwhile, and `a` is killed at a random point. With `returns_late`, `c` returns to
/// a stream that has been purged, and otherwise reads the erasures from it.
fn erase_on_three_nodes(nats: &Nats, returns_late: bool, patience: Duration) {
    let mut nodes = start_nodes(nats, CONFIG);
    let mut secrets = Secrets::plant(&nodes, fastrand::u64(..));
    for folder in (nodes.iter().map(Broker::data_dir)).chain([nats.servers[0].store()]) {
        eventually("the search finds every secret", || {
            secrets.missing_under(&folder).is_empty().then_some(())
        });
    }
    let [a, b, c] = &mut nodes;
    c.stop();
    await_nodes(b, 2);
    for request in secrets.requests() {
        ok(b.http().request("history/erase", request));
    }
    secrets.assert_unreachable(a);
    thread::sleep(Duration::from_millis(1 << secrets.rng.u8(..13)));
    a.restart();
    await_health(a);
    if returns_late {
        // The work falls to whichever node stored the last snapshot.
        eventually("an erasure is gone from the stream", || {
            let charter: Value = serde_json::from_str(&nats.stored(CHARTER)).unwrap();
            (charter["erased"] != 0).then_some(())
        });
    }
    c.restart();
    await_health(c);
    assert!(!returns_late || c.log().contains("restoring a snapshot"));

    for node in &nodes {
        secrets.assert_unreachable(node);
        secrets.await_gone_from(&node.data_dir(), Duration::from_mins(1));
    }
    for server in &nats.servers {
        secrets.await_gone_from(&server.store(), patience);
    }
    secrets.assert_undelivered(&nodes[2]);
}

#[test]
#[ignore = "needs nats-server"]
fn secrets_go_from_every_node_and_from_the_store_of_nats() {
    erase_on_three_nodes(&Nats::single(), true, Duration::from_mins(2));
}

#[test]
#[ignore = "needs nats-server"]
fn secrets_go_from_the_replicas_and_the_raft_logs_of_nats() {
    erase_on_three_nodes(&Nats::three(), false, Duration::from_mins(10));
}
