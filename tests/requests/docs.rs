//! The documentation's commands, run with the programs that it names.

use serde_json::{Value, json};

use crate::support::Broker;
use crate::support::manual::{Shell, block};
use crate::{await_waits, set};

const REFERENCE: &str = include_str!("../../docs/requests.md");
const RECIPES: &str = include_str!("../../docs/how-to/recipes.md");

fn check_wait_with(program: &str) {
    let broker = Broker::start();
    let mut writer = broker.client("writer");
    let command = block(REFERENCE, "Waiting", "sh")
        .lines()
        .find(|line| line.starts_with(program));
    let waiter = Shell::against(&broker).start(command.unwrap());
    for value in 1..=4 {
        await_waits(&broker.http(), 1);
        set(&mut writer, "k1", value);
    }
    await_waits(&broker.http(), 1);
    set(&mut writer, "k1", 124);
    let reply: Value = serde_json::from_str(&waiter.output()).unwrap();
    assert_eq!(
        reply,
        json!({"ok": true, "key": "k1", "exists": true, "version": 5, "value": 124})
    );
}

fn check_example(page: &str, heading: &str) {
    let broker = Broker::start();
    assert_eq!(
        Shell::against(&broker)
            .run(block(page, heading, "sh"))
            .trim_end(),
        block(page, heading, "text").trim_end()
    );
}

#[test]
#[ignore = "needs curl"]
fn curl_waits_through_version_4_for_version_5() {
    check_wait_with("curl");
}

#[test]
#[ignore = "needs mosquitto_rr"]
fn mosquitto_rr_waits_through_version_4_for_version_5() {
    check_wait_with("mosquitto_rr");
}

#[test]
#[ignore = "needs curl and mosquitto_rr"]
fn the_first_example() {
    check_example(REFERENCE, "Requests");
}

#[test]
#[ignore = "needs curl and jq"]
fn the_lock_recipe() {
    check_example(RECIPES, "A lock with a fencing version");
}

#[test]
#[ignore = "needs curl, jq, mosquitto_sub and mosquitto_pub"]
fn the_configuration_recipe() {
    check_example(RECIPES, "Rolling out a configuration");
}

#[test]
#[ignore = "needs curl, jq, mosquitto_rr and mosquitto_pub"]
fn the_discovery_recipe() {
    check_example(RECIPES, "Discovery");
}

#[test]
fn the_example_transaction() {
    let broker = Broker::start();
    let mut client = broker.client("client");
    set(&mut client, "door", json!({"state": "closed"}));
    let txn: Value = serde_json::from_str(block(REFERENCE, "Transactions", "json")).unwrap();
    assert_eq!(client.request("txn", txn.clone())["succeeded"], true);
    assert_eq!(client.request("txn", txn)["results"][0]["owner"], "client");
}
