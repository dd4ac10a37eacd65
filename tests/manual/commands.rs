//! Shell commands, with only their addresses and system paths changed.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::read;
use crate::support::manual::{Shell, block, blocks};
use crate::support::{Broker, Client, Connect, Peer, Setup, V5, eventually};

#[test]
#[ignore = "needs mosquitto_pub and mosquitto_sub"]
fn the_readme_message_survives_kill_9() {
    let readme = read("README.md");
    let mut broker = Broker::start();
    broker.stop();
    let (mut printed, mut kills) = (String::new(), 0);
    for line in block(&readme, "Publish, kill it, read it back", "sh").lines() {
        match line {
            "caddis & sleep 1" => broker.restart(),
            "kill -9 $!; wait $!" => {
                broker.kill();
                kills += 1;
            }
            _ => printed = Shell::against(&broker).run(line),
        }
    }
    assert_eq!(kills, 1);
    assert_eq!(printed, "sensor/1/temp 21.5\n");
}

#[test]
#[ignore = "needs curl, mosquitto_rr and mosquitto_sub"]
fn the_readme_tour_prints_what_it_says() {
    let readme = read("README.md");
    let (_, tour) = readme.split_once("## Replay, keys and discovery").unwrap();
    let tour: Vec<_> = blocks(tour.split("\n## ").next().unwrap(), "sh").collect();
    let broker = Broker::start();
    let mut client = broker.client("sensor");
    client.publish("sensor/1/temp", "21.5", 1);

    let shell = Shell::against(&broker);
    assert_eq!(shell.run(tour[0]), "sensor/1/temp 21.5\n");
    for commands in &tour[1..] {
        let promised = commands.split_once("# ").unwrap().1.lines().next().unwrap();
        let printed = shell.run(commands);
        assert!(printed.contains(promised), "{printed}");
    }
    eventually("the instance leaves", || {
        (client.request("service/list", json!({}))["instances"] == json!([])).then_some(())
    });
}

#[test]
#[ignore = "needs mosquitto_sub"]
fn every_way_to_replay_gets_an_earlier_message() {
    let broker = Broker::start();
    let mut client = broker.client("publisher");
    client.publish("sensor/1/temp", "21.5", 1);

    let shell = Shell::against(&broker).replacing(" -v ", " -v -C 1 ");
    let page = read("docs/replay.md");
    let printed: String = blocks(&page, "sh").map(|line| shell.run(line)).collect();
    assert_eq!(printed, "sensor/1/temp 21.5\nsensor/1/temp 21.5\n");
}

#[test]
#[cfg(feature = "scripts")]
fn a_script_is_loaded_and_run() {
    let page = read("docs/scripts.md");
    let broker = Broker::start();
    let session = block(&page, "Scripts", "console").lines();
    let (commands, promised): (Vec<_>, Vec<_>) = session.partition(|it| it.starts_with("$ "));
    let commands = commands.join("\n").replace("$ ", "");
    let shell = Shell::against(&broker).replacing(
        "examples/",
        concat!(env!("CARGO_MANIFEST_DIR"), "/examples/"),
    );
    assert_eq!(shell.run(&commands).trim(), promised.join("\n"));
}

#[test]
fn a_running_broker_is_verified_and_backed_up() {
    let page = read("docs/storage.md");
    let broker = Broker::start();
    broker.client("publisher").publish("kept", "safe", 1);
    let shell = Shell::against(&broker).replacing("/mnt/", "");
    shell.run(block(&page, "Verifying and backing up", "sh"));

    let copy = broker.path("backups/monday");
    let restored = Setup::new("").args(&["--data-dir", copy.to_str().unwrap()]);
    let restored = restored.start();
    let mut reader = restored.client("reader");
    reader.subscribe("$replay/earliest/#", 1);
    reader.expect(["safe"]);
}

#[test]
#[ignore = "needs curl, mosquitto_pub and mosquitto_sub"]
fn a_fleet_with_tls_keeps_each_device_to_its_topics() {
    let page = read("docs/tls.md");
    let (_, section) = page.split_once("## A fleet with TLS").unwrap();
    let [setting_up, using] = blocks(section, "sh").collect::<Vec<_>>()[..] else {
        panic!("the section has changed");
    };

    let config = read("config/fleet.toml");
    let on_loopback = |text: String, port| text.replace(&format!("0.0.0.0:{port}"), "127.0.0.1:0");
    let config = [8883, 8884, 8443].into_iter().fold(config, on_loopback);
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("config/fleet.toml");
    fs::create_dir(file.parent().unwrap()).unwrap();
    fs::write(&file, &config).unwrap();
    fs::write(file.with_extension("acl"), read("config/fleet.acl")).unwrap();
    Shell::within(folder.path())
        .replacing("caddis passwd", "<<< PASSWORD caddis passwd --iterations 1")
        .replacing("caddis --config", "caddis check --config")
        .run(setting_up);

    // The test's broker reads its configuration from a folder of its own.
    let beside = format!("{}/config/", folder.path().display());
    let rooted =
        |text: String, start| text.replace(&format!("\"{start}"), &format!("\"{beside}{start}"));
    let broker = Broker::with_config(
        &["../", "passwd", "fleet.acl"]
            .into_iter()
            .fold(config, rooted),
    );
    let mqtts = broker.addresses("mqtts");
    let printed = Shell::within(folder.path())
        .replacing("-p 8883", &format!("-h 127.0.0.1 -p {}", mqtts[0].port()))
        .replacing(
            "-p 8884",
            &format!("-h 127.0.0.1 -C 1 -p {}", mqtts[1].port()),
        )
        .replacing("localhost:8443", &broker.address("https").to_string())
        .replacing("-u ops", "-u ops:PASSWORD")
        .run(using);

    let (replayed, sessions) = printed.split_once('\n').unwrap();
    assert_eq!(replayed, "devices/sensor-1/telemetry/temp 21.5");
    assert_eq!(serde_json::from_str::<Value>(sessions).unwrap()["ok"], true);
    broker.wait_for_log(&["sensor-1", "devices/sensor-2/telemetry/temp"]);
}

#[test]
fn a_mosquitto_configuration_is_imported_and_checked() {
    let folder = TempDir::new().unwrap();
    let original = "listener 1883\nallow_anonymous true\n";
    fs::write(folder.path().join("mosquitto.conf"), original).unwrap();
    let page = read("docs/how-to/mosquitto.md");
    let (on_files, _switching) = block(&page, "Coming from Mosquitto", "sh")
        .split_once("systemctl")
        .unwrap();
    let shell = Shell::within(folder.path()).replacing("/etc/mosquitto/", "");
    shell.run(on_files);
    assert!(shell.run("cat caddis.toml").contains("0.0.0.0:1883"));
}

#[test]
fn the_service_and_the_container_have_valid_configurations() {
    let folder = TempDir::new().unwrap();
    let shell = Shell::within(folder.path());
    shell.run("caddis passwd passwd ops --iterations 1 <<< secret");
    for sample in ["config/network.toml", "config/container.toml"] {
        let config = read(sample).replace("/var/lib/caddis/", "");
        fs::write(folder.path().join("caddis.toml"), config).unwrap();
        shell.run("caddis check --config caddis.toml");
    }
}

#[test]
fn completions_are_installed() {
    let home = TempDir::new().unwrap();
    let page = read("docs/how-to/install.md");
    let commands = blocks(&page, "sh").find(|block| block.contains("caddis completions"));
    let shell = Shell::within(home.path());
    shell.run(commands.unwrap());
    shell.run("source ~/.local/share/bash-completion/completions/caddis; complete -p caddis");
}

#[test]
#[ignore = "needs jq"]
fn the_game_page_prints_what_it_says() {
    let page = read("docs/how-to/game-back-end.md");
    let broker = Broker::start();
    let printed = Shell::against(&broker).run(&String::from_iter(blocks(&page, "sh")));
    assert_eq!(printed, String::from_iter(blocks(&page, "text")));
}

#[test]
#[ignore = "needs mosquitto"]
fn the_bridge_for_leaving_emqx_joins_two_brokers() {
    // Mosquitto stands in for EMQX.
    let folder = TempDir::new().unwrap();
    let old = Peer::start("mosquitto", " running", |command, port| {
        let config = format!("listener {port} 127.0.0.1\nallow_anonymous true\n");
        fs::write(folder.path().join("mosquitto.conf"), config).unwrap();
        command.args(["-c", "mosquitto.conf"]).current_dir(&folder);
    });
    let address = ([127, 0, 0, 1], old.port).into();
    let mut staying = Client::reach(address, &Connect::new(V5, "staying")).unwrap();
    staying.subscribe("devices/+/down", 1);
    let on_old = format!("caddis pub --url mqtt://{address} --retain devices/1/up before");
    Shell::within(folder.path()).run(&on_old);

    let page = read("docs/how-to/emqx.md");
    let config = block(&page, "Moving over", "toml");
    let config = config.replace("emqx.example.com:1883", &address.to_string());
    let broker = Setup::new(&config).file("emqx.password", "secret").start();
    let mut moved = broker.client("moved");
    moved.subscribe("devices/+/up", 1);
    moved.expect(["before"]);
    moved.publish("devices/1/down", "command", 1);
    staying.expect(["command"]);
    staying.publish("devices/1/up", "after", 1);
    moved.expect(["after"]);

    let retained = Shell::against(&broker).run("caddis retained list 'devices/#'");
    assert!(retained.contains("before"), "{retained}");
}
