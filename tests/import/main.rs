//! The move from Mosquitto, as `docs/mosquitto.md` describes it.

#[path = "../support/mod.rs"]
mod support;

mod strictness;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use support::*;
use tempfile::TempDir;

fn import(file: &Path) -> Output {
    caddis().arg("import").arg(file).output().unwrap()
}

/// Mosquitto on `config`, where `PORT` stands for its port.
fn mosquitto(folder: &Path, config: &str) -> Peer {
    Peer::start("mosquitto", " running", |command, port| {
        // Started by root, it would otherwise become a user who cannot read the folder.
        let config = format!("user root\n{}", config.replace("PORT", &port.to_string()));
        fs::write(folder.join("mosquitto.conf"), config).unwrap();
        command.args(["-c", "mosquitto.conf"]).current_dir(folder);
    })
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

/// For each login: `None` if it is refused, or else whether each topic takes its message.
fn access(dial: impl Fn() -> Client) -> Vec<Option<[bool; 3]>> {
    let logins = [
        None,
        Some(("ann", "secret")),
        Some(("ann", "wrong")),
        Some(("eve", "x")),
    ];
    let try_login = |login: Option<(&str, &str)>| {
        let mut client = dial();
        let connect = Connect {
            user_name: login.map(|(user, _)| user),
            password: login.map(|(_, password)| password.as_bytes()),
            ..Connect::new(V5, "")
        };
        client.try_connect(&connect).ok()?;
        let is_taken = |topic| {
            !client
                .try_publish(message(topic, &"", 1))
                .reason
                .is_failure()
        };
        Some(["public", "ann/x", "other"].map(is_taken))
    };
    logins.map(try_login).into()
}

#[test]
#[ignore = "needs mosquitto"]
fn the_same_clients_get_the_same_access() {
    let folder = TempDir::new().unwrap();
    let mut passwd = Command::new("mosquitto_passwd");
    passwd
        .args(["-c", "-b", "passwd", "ann", "secret"])
        .current_dir(&folder);
    assert!(passwd.status().unwrap().success());
    fs::write(folder.path().join("acl"), "topic public\npattern %u/#\n").unwrap();

    fs::create_dir(folder.path().join("conf.d")).unwrap();
    for (name, flag) in [("default", true), ("_local", false)] {
        let file = folder.path().join(format!("conf.d/{name}.conf"));
        fs::write(file, format!("allow_anonymous {flag}\n")).unwrap();
    }

    for rules in [
        "",
        "allow_anonymous true",
        "password_file passwd",
        "password_file passwd\nacl_file acl",
        "password_file passwd\nallow_anonymous true\nuse_username_as_clientid true",
        "password_file passwd\nallow_anonymous true\nuse_identity_as_username true",
        "password_file passwd\ninclude_dir conf.d",
        "password_file passwd\nacl_file acl\nallow_anonymous true",
    ] {
        let original = mosquitto(
            folder.path(),
            &format!("listener PORT 127.0.0.1\n{rules}\n"),
        );
        let toml = String::from_utf8(import(&folder.path().join("mosquitto.conf")).stdout).unwrap();
        let broker = Broker::with_config(&toml.replace(&format!(":{}\"", original.port), ":0\""));
        assert_eq!(
            access(|| broker.dial()),
            access(|| dial(&original)),
            "{rules}"
        );
    }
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
    let page = include_str!("../../docs/mosquitto.md");
    let config = page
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
