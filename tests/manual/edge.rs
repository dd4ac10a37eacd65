//! The how-to for an edge and a hub.

use std::fs;

use crate::database::{DATABASE_PASSWORD, Database};
use crate::read;
use crate::support::manual::{Shell, blocks};
use crate::support::{Broker, Setup, eventually};

const PAGE: &str = "docs/how-to/edge-to-cloud.md";
const HUB: &str = "localhost:8883";

/// Follows the page up to PostgreSQL, and returns the hub.
fn cross_a_link_that_is_cut() -> Broker {
    let page = read(PAGE);
    let (steps, configs) = (blocks(&page, "sh"), blocks(&page, "toml"));
    let [setting_up, making_user, using, while_cut, comparing, ..] = Vec::from_iter(steps)[..]
    else {
        panic!("the page has changed");
    };
    let [hub_config, edge_config, _] = Vec::from_iter(configs)[..] else {
        panic!("the page has changed");
    };

    let setup = Setup::new(&hub_config.replace(HUB, "127.0.0.1:0"));
    let folder = setup.path("");
    Shell::within(&folder)
        .replacing("--config hub.toml", "check --config caddis.toml")
        .run(setting_up);
    let mut hub = setup.start();
    let mut address = hub.address("mqtts").to_string();
    Shell::within(&folder)
        .replacing(HUB, &address)
        .run(making_user);

    // The test's edge reads its configuration from a folder of its own.
    let edge_config = ["certs/", "site-7.password"]
        .into_iter()
        .fold(edge_config.to_owned(), |text, name| {
            text.replace(name, &folder.join(name).display().to_string())
        });
    let mut edge = Broker::with_config(&edge_config.replace(HUB, &address));
    let (function, _) = making_user.split_once('\n').unwrap();
    let run = |edge: &Broker, address: &str, commands: &str| {
        let script = format!("CADDIS_URL={}\n{function}\n{commands}", edge.url("mqtt"));
        Shell::within(&folder).replacing(HUB, address).run(&script)
    };
    assert_eq!(run(&edge, &address, using), "21.5\nopen\n");

    hub.stop();
    run(&edge, &address, while_cut);
    edge.kill();
    hub.restart();
    address = hub.address("mqtts").to_string();
    edge.set_config(&edge_config.replace(HUB, &address));
    edge.restart();
    assert_eq!(run(&edge, &address, comparing), "nothing is missing\n");
    hub
}

#[test]
fn nothing_is_missing_after_the_link_is_cut() {
    cross_a_link_that_is_cut();
}

#[test]
#[ignore = "needs PostgreSQL"]
fn the_readings_go_on_to_postgresql() {
    let (page, database, hub) = (read(PAGE), Database::start(), cross_a_link_that_is_cut());
    fs::write(hub.path("db.password"), DATABASE_PASSWORD).unwrap();
    let config = fs::read_to_string(hub.path("caddis.toml")).unwrap();
    let bridge = blocks(&page, "toml").last().unwrap();
    let url = format!("{}/postgres", database.address);
    hub.set_config(&(config + &bridge.replace("localhost/telemetry", &url)));
    hub.reload();

    let command = blocks(&page, "sh").last().unwrap();
    let query = command.split('\'').nth(1).unwrap();
    eventually("the table is made", || {
        (database.query("SELECT to_regclass('messages')") == ["messages"]).then_some(())
    });
    eventually("every reading is a row", || {
        let rows = ["site-7/sensor/count|1000", "site-7/sensor/temp|1"];
        (database.query(query) == rows).then_some(())
    });
}
