//! The load and its checks through a partition of NATS, the loss of its tail or of all of it, and an
//! upgrade.

use std::fs;
use std::path::PathBuf;

use crate::load::Load;
use crate::nats::JETSTREAM;
use crate::support::{Broker, Setup, caddis};
use crate::{NAMES, Nats, await_health, config, eventually, history, joined, start_nodes};

#[cfg(target_os = "linux")]
mod partition {
    use super::*;
    use crate::network::Network;
    use crate::{await_service, config_for, expect_no_lost_connection};

    /// Cuts off the server that is `place` after the stream's leader, and returns once the nodes have
    /// got over that.
    fn cut_off(network: &Network, nats: &Nats, place: usize) -> ([Broker; 3], Load) {
        // Each node starts on a server of its own, and learns of the others from that.
        let nodes = [0, 1, 2].map(|index| {
            let urls = &nats.urls()[index..=index];
            Setup::new(&config_for(NAMES[index], urls, 3, "")).start()
        });
        nodes.iter().for_each(await_health);
        let load = Load::start(&nodes);
        let index = (nats.leader_index() + place) % 3;
        expect_no_lost_connection(&nodes, || {
            network.isolate(&nats.servers[index]);
            nats.servers[(index + 1) % 3].await_leaders();
        });
        load.await_progress();
        (nodes, load)
    }

    #[test]
    #[ignore = "needs nats-server, ip, unshare and root"]
    fn nodes_keep_their_clients_and_lose_nothing_when_the_leader_is_cut_off() {
        let (network, nats) = (Network::enter(), Nats::three_as_users());
        let (nodes, load) = cut_off(&network, &nats, 0);
        // The old leader comes back with entries that the others never got.
        network.heal();
        await_service(&nodes);
        load.check(&nodes);
    }

    #[test]
    #[ignore = "needs nats-server, ip, unshare and root"]
    fn nodes_keep_their_clients_and_lose_nothing_when_a_follower_is_cut_off() {
        let (network, nats) = (Network::enter(), Nats::three_as_users());
        let (nodes, load) = cut_off(&network, &nats, 1);
        load.check(&nodes);
    }
}

fn data(node: &Broker, command: &str) -> String {
    let mut data = caddis();
    let output = data
        .args(["data", command, "--data-dir"])
        .arg(node.data_dir());
    let output = output.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn last_entry(node: &Broker) -> u64 {
    let said = data(node, "verify");
    let (_, rest) = said.split_once("as of entry ").expect(&said);
    rest.split(' ').next().unwrap().parse().unwrap()
}

/// Takes the manual's steps from stopped nodes to a new cluster. Node `a` must have been left behind.
fn recover(nodes: &mut [Broker; 3], nats: &Nats, more: &str) {
    let mut order = [0, 1, 2];
    order.sort_by_cached_key(|&index| std::cmp::Reverse(last_entry(&nodes[index])));
    assert_eq!(order[2], 0);
    data(&nodes[order[0]], "detach");
    for index in order {
        let node = &mut nodes[index];
        if index != order[0] {
            fs::remove_dir_all(node.data_dir()).unwrap();
        }
        node.set_config(&config(NAMES[index], nats, more));
        node.restart();
        await_health(node);
    }
}

#[test]
#[ignore = "needs nats-server"]
fn the_loss_of_all_of_nats_loses_nothing_that_a_node_had() {
    let lost = Nats::three().claimed();
    let mut nodes = start_nodes(&lost, "");
    let load = Load::start(&nodes);
    nodes[0].kill();
    load.await_progress();
    load.hold();
    drop(lost);
    let nats = Nats::single();
    nodes[1..].iter_mut().for_each(Broker::stop);

    recover(&mut nodes, &nats, "");
    load.follow_restored(&nodes);
    load.check(&nodes);
}

#[test]
#[ignore = "needs nats-server"]
fn a_lost_tail_loses_nothing_that_a_node_had() {
    let mut nats = Nats::single().claimed();
    let mut nodes = start_nodes(&nats, "");
    let load = Load::start(&nodes);
    nats.servers[0].save_store();
    load.await_progress();
    nodes[0].kill();
    load.await_progress();
    load.hold();
    nats.servers[0].put_store_back();
    for node in &mut nodes[1..] {
        assert!(!node.wait().success());
        assert!(node.log().contains("has lost acknowledged writes"));
    }

    recover(&mut nodes, &nats, "stream = 'second'");
    load.follow_restored(&nodes);
    load.check(&nodes);
}

#[test]
#[ignore = "needs nats-server"]
fn a_node_that_stops_at_an_unreadable_entry_keeps_all_that_it_acknowledged() {
    let nats = Nats::single().claimed();
    let mut node = joined(Setup::new(&config("a", &nats, "")));
    let mut client = node.client("publisher");
    (0..20).for_each(|_| client.publish("kept", "x", 1));
    nats.publish("caddis.entries", "junk");
    assert!(!node.wait().success());
    assert!(node.log().contains("was not written by Caddis"));

    data(&node, "detach");
    node.set_config("");
    node.restart();
    assert_eq!(history(&node, "kept").len(), 20);
}

/// It runs on the oldest NATS that is supported, as a cluster of that release would.
#[test]
#[ignore = "needs nats-server-oldest, and the last release's binary in CADDIS_PREVIOUS"]
fn a_cluster_of_the_last_release_is_upgraded_with_nothing_lost() {
    const MORE: &str = "stream_size = '1MiB'\n[history]\nexclude = ['noise']";
    let previous = std::env::var_os("CADDIS_PREVIOUS").expect("CADDIS_PREVIOUS is set");
    let previous = std::path::absolute(PathBuf::from(previous)).unwrap();
    let nats = Nats::configured(JETSTREAM).oldest().started();
    let mut nodes = NAMES.map(|name| {
        let config = config(name, &nats, MORE).replace("trust_sync = true", "");
        Setup::new(&config).program(&previous).start()
    });
    nodes.iter().for_each(await_health);
    let load = Load::start(&nodes);
    let trim = |node: &Broker| {
        let (mut client, last) = (
            node.client("noisy"),
            nats.state("caddis")["last_seq"].as_u64(),
        );
        eventually("the stream is trimmed", || {
            client.publish("noise", [0; 50_000], 1);
            (nats.state("caddis")["first_seq"].as_u64() > last).then_some(())
        });
    };
    trim(&nodes[0]);

    // One node reads entries of the old format after its upgrade, and one a snapshot too.
    nodes[0].kill();
    load.await_progress();
    load.hold();
    nodes[1..].iter_mut().for_each(Broker::stop);
    fs::remove_dir_all(nodes[1].data_dir()).unwrap();
    for (node, name) in nodes.iter_mut().zip(NAMES) {
        node.set_config(&config(name, &nats, MORE));
        node.upgrade();
    }
    nodes.iter().for_each(await_health);
    load.follow(&nodes);
    load.await_progress();
    trim(&nodes[0]);
    load.check(&nodes);

    let new = joined(Setup::new(&config("d", &nats, MORE)));
    assert_eq!(history(&new, "load/#"), history(&nodes[0], "load/#"));
    let old = config("e", &nats, MORE).replace("trust_sync = true", "");
    let said = Setup::new(&old).program(&previous).refusal();
    assert!(said.contains("newer version"), "{said}");
}
