//! What is owed stays on every node, through floods, seeks, crashes and a wrong clock.

use serde_json::{Value, json};

use crate::support::{AUTH, Broker, Reason, Setup, V5, bulky, durable, message};
use crate::{Nats, await_health, config, eventually, history, ok};

fn chunk(number: usize) -> String {
    bulky(number, 64 << 10)
}

fn two_nodes(nats: &Nats, more: &str, adjust: impl Fn(Setup) -> Setup) -> [Broker; 2] {
    let nodes = ["a", "b"].map(|name| adjust(Setup::new(&config(name, nats, more))).start());
    nodes.iter().for_each(await_health);
    nodes
}

fn subscribe_and_leave(node: &Broker, client_id: &str, filter: &str) {
    let mut client = node.connect(&durable(V5, client_id));
    client.subscribe(filter, 1);
    client.disconnect();
}

fn crash(node: &mut Broker) {
    node.restart();
    await_health(node);
}

fn pending(node: &Broker, client_id: &str) -> Value {
    let request = json!({ "clientId": client_id });
    ok(node.http().request("session/get", request))["session"]["subscriptions"][0]["pending"].take()
}

#[test]
#[ignore = "needs nats-server"]
fn a_durable_member_gets_its_orders_on_another_node_after_a_flood_and_a_crash() {
    let nats = Nats::single().claimed();
    let [a, mut b] = two_nodes(&nats, "[history]\nmax_size = '8MiB'", |it| it);
    subscribe_and_leave(&a, "member", "$share/g/$replay/latest/orders/#");
    let mut shop = a.client("shop");
    shop.publish_all("orders/1", ["1", "2", "3"], 1);
    shop.publish_all("flood", (0..320).map(chunk), 1);
    eventually("history has moved on", || {
        history(&b, "orders/#").is_empty().then_some(())
    });
    crash(&mut b);
    shop.publish("orders/1", "4", 1);
    let counts = [&a, &b].map(|node| pending(node, "member"));
    let mut member = b.connect(&durable(V5, "member"));
    member.expect(["1", "2", "3", "4"]);
    assert_eq!(counts, [4, 4]);
}

#[test]
#[ignore = "needs nats-server"]
fn seeks_on_one_node_hold_on_another_that_crashes() {
    let nats = Nats::single().claimed();
    let [a, mut b] = two_nodes(&nats, "", |it| it);
    let all = ["1", "2", "3", "4", "end"];
    let seeks = [
        ("back", "t", "15m", 0),
        ("latest", "t", "latest", 4),
        ("last", "t", "last-1", 3),
        ("member", "$share/g/t", "last-2", 2),
    ];
    for (id, filter, ..) in seeks {
        subscribe_and_leave(&a, id, filter);
    }
    let mut writer = a.client("writer");
    writer.publish_all("t", &all[..4], 1);
    for (id, filter, from, _) in seeks {
        let request = json!({"clientId": id, "filter": filter, "from": from});
        ok(a.http().request("session/seek", request));
    }
    crash(&mut b);
    writer.publish("t", "end", 1);
    for (id, .., first) in seeks {
        let mut client = b.connect(&durable(V5, id));
        client.expect(&all[first..]);
        client.expect_silence();
    }
}

#[test]
#[ignore = "needs nats-server"]
fn a_message_that_only_an_absent_member_may_read_holds_up_no_other_node() {
    const ACL: &str = "user ann\ntopic read a\nuser bob\ntopic read b";
    let nats = Nats::single().claimed();
    let [a, mut b] = two_nodes(&nats, AUTH, |it| it.users(&["ann", "bob"], ACL));
    let mut ann = a.log_in("ann");
    ann.subscribe("$share/g/#", 1);
    ann.disconnect();
    let mut bob = b.log_in("bob");
    bob.subscribe("$share/g/#", 1);
    let mut ops = a.log_in("ops");
    ops.publish("a", "for ann", 1);
    ops.publish("b", "for bob", 1);
    bob.expect(["for bob"]);
    crash(&mut b);
    b.log_in("ann").expect(["for ann"]);
}

#[test]
#[ignore = "needs nats-server"]
fn short_nodes_give_up_history_and_then_refuse_the_largest_holder() {
    let nats = Nats::single().claimed();
    let [a, b] = two_nodes(&nats, "[storage]\nmax_size = '16MiB'", |it| it);
    subscribe_and_leave(&b, "hoarder", "big");
    let mut writer = a.client("writer");
    (0..320).for_each(|it| writer.publish("flood", chunk(it), 1));
    let is_refused = |&it: &usize| {
        writer.try_publish(message("big", &chunk(it), 1)).reason == Reason::QUOTA_EXCEEDED
    };
    let accepted = (0..1000).find(is_refused).expect("room runs out");
    for node in [&a, &b] {
        node.client("other").publish("other", "passes", 1);
        assert_eq!(pending(node, "hoarder"), accepted);
    }
}

#[test]
#[cfg(target_os = "linux")]
#[ignore = "needs nats-server and libfaketime"]
fn a_clock_that_is_eight_days_ahead_for_a_moment_costs_no_node_anything() {
    let nats = Nats::single().claimed();
    let nodes = two_nodes(
        &nats,
        "[history]\nmax_size = '8MiB'",
        Setup::with_fake_clock,
    );
    let mut writer = nodes[0].client("writer");
    writer.publish("t", "before", 1);
    writer.publish_all("flood", (0..40).map(chunk), 1);
    let lease = json!({"key": "lease", "value": 1, "expire": 3600});
    ok(writer.request("kv/set", lease));
    nodes.iter().for_each(|node| node.upset_clock(8));
    for node in &nodes {
        assert_eq!(history(node, "t").len(), 1);
        assert_eq!(node.http().get("/v1/kv/keys/lease").status, 200);
    }
}
