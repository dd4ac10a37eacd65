//! The move from Mosquitto, as `docs/how-to/mosquitto.md` describes it.

#[path = "../support/mod.rs"]
mod support;

mod certificates;
mod configurations;
mod strictness;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Output;

use support::*;
use tempfile::TempDir;

fn import(file: &Path) -> Output {
    caddis().arg("import").arg(file).output().unwrap()
}

const MOSQUITTO_2_1: &str = "mosquitto-2.1";
const PAGE: &str = include_str!("../../docs/how-to/mosquitto.md");

/// Who lets a client in. Where they differ, it has words from the manual's row that says why.
#[derive(Debug)]
enum Verdict {
    Both,
    Neither,
    OnlyMosquitto(&'static str),
    OnlyCaddis(&'static str),
}

impl Verdict {
    /// Mosquitto's answer, and that of Caddis.
    fn expected(&self) -> [bool; 2] {
        if let Self::OnlyMosquitto(words) | Self::OnlyCaddis(words) = self {
            let (_, section) = PAGE.split_once("## Who gets in\n").unwrap();
            let (list, _) = section.split_once("\n## ").unwrap();
            assert!(list.contains(words), "the manual does not mention {words}");
        }
        [
            matches!(self, Self::Both | Self::OnlyMosquitto(_)),
            matches!(self, Self::Both | Self::OnlyCaddis(_)),
        ]
    }
}

fn mosquitto(folder: &Path, config: &str) -> Peer {
    start_mosquitto("mosquitto", folder, config)
}

/// Mosquitto on `config`, where `PORT` stands for its port.
fn start_mosquitto(program: &str, folder: &Path, config: &str) -> Peer {
    Peer::start(program, " running", |command, port| {
        // Started by root, it would otherwise become a user who cannot read the folder.
        let config = format!("user root\n{}", config.replace("PORT", &port.to_string()));
        fs::write(folder.join("mosquitto.conf"), config).unwrap();
        command.args(["-c", "mosquitto.conf"]).current_dir(folder);
    })
}

/// The import of what `original` was started on, with a free port.
fn convert(folder: &Path, original: &Peer) -> String {
    let output = import(&folder.join("mosquitto.conf"));
    assert!(output.status.success(), "{output:?}");
    let toml = String::from_utf8(output.stdout).unwrap();
    toml.replace(&format!(":{}\"", original.port), ":0\"")
}

fn imported(folder: &Path, original: &Peer) -> Broker {
    Broker::with_config(&convert(folder, original))
}

fn dial(peer: &Peer) -> Client {
    Client::dial(([127, 0, 0, 1], peer.port).into())
}

#[test]
fn the_result_goes_to_standard_output_and_passes_the_check() {
    let folder = TempDir::new().unwrap();
    let (file, result) = (folder.path().join("m.conf"), folder.path().join("c.toml"));
    fs::write(&file, "listener 1883 127.0.0.1\npid_file p\n").unwrap();
    let output = import(&file);
    assert!(output.status.success());
    let notes = String::from_utf8(output.stderr).unwrap();
    assert!(notes.contains("m.conf:2: dropped pid_file"), "{notes}");
    assert!(notes.contains("admins = [\"ops\"]"), "{notes}");

    fs::write(&result, output.stdout).unwrap();
    let check = caddis()
        .args(["check", "--config"])
        .arg(result)
        .output()
        .unwrap();
    assert!(check.status.success(), "{check:?}");

    let missing = import(&folder.path().join("missing.conf"));
    assert_eq!((missing.status.code(), missing.stdout.len()), (Some(1), 0));
}

#[test]
#[ignore = "needs mosquitto"]
fn the_documented_bridge_carries_retained_messages_over() {
    // More than Mosquitto queues by default, and not all of it text.
    let retained: BTreeMap<_, _> = (0..2500_u32)
        .map(|n| (format!("site {}/é/{n}", n % 7), n.to_le_bytes().to_vec()))
        .collect();
    let folder = TempDir::new().unwrap();
    let old = mosquitto(
        folder.path(),
        "listener PORT 127.0.0.1\nallow_anonymous true\npersistence true\n",
    );
    let mut client = dial(&old);
    client.connect(&Connect::new(V311, "publisher"));
    client.try_publish_all(retained.iter().map(|(topic, payload)| Publish {
        retain: true,
        ..message(topic, payload, payload[0] % 2)
    }));
    client.ping();
    old.stop();

    let broker = Broker::start();
    let mut watcher = broker.client("watcher");
    watcher.subscribe("#", 1);
    let config = PAGE
        .split("```")
        .find(|block| block.contains("\nconnection caddis\n"))
        .unwrap();
    let port = broker.address("mqtt").port().to_string();
    let _carrier = mosquitto(
        folder.path(),
        &config.replace("18831", "PORT").replace("18830", &port),
    );
    for _ in &retained {
        watcher.receive();
    }

    let mut newcomer = broker.client("newcomer");
    newcomer.subscribe("#", 1);
    let found = (0..retained.len()).map(|_| newcomer.receive());
    let found: BTreeMap<_, _> = found
        .map(|message| (message.topic, message.payload))
        .collect();
    assert!(found == retained);
}
