//! Configuration, starting and stopping.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::process::Signal;
use serde_json::Value;

use crate::fixtures::{AUTH, PASSWORD, *};
use crate::support::*;

#[test]
fn a_bad_configuration_stops_the_start_and_names_the_file_and_the_key() {
    let mqtt = |more| listener("mqtt", more);
    let cases: &[(&str, &[&str])] = &[
        ("data_dri = 'x'", &["data_dri", "data_dir"]),
        ("[histroy]\nmax_age = '1d'", &["histroy"]),
        ("[history]\nmax_ago = '1d'", &["history", "max_ago"]),
        ("[history]\nmax_age = 7", &["history.max_age", "30s"]),
        ("[history]\nmax_age = '-1d'", &["history.max_age"]),
        ("[history]\nmax_size = '1MiB'", &["history.max_size", "8"]),
        (
            "[history]\ntopics = ['a/#/b']",
            &["history.topics", "a/#/b"],
        ),
        ("[history]\ntopics = '#'", &["history.topics"]),
        ("[storage]\nsync = 'never'", &["storage.sync", "always"]),
        ("[sessions]\nmax_backlog = -1", &["sessions.max_backlog"]),
        (
            "[sessions]\nslow_consumer = 'x'",
            &["slow_consumer", "drop"],
        ),
        ("[limits]\nmax_keys = 1.5", &["limits.max_keys"]),
        ("[limits]\nmax_packet_size = '1GiB'", &["max_packet_size"]),
        ("[limits]\nconnect_timeout = '0s'", &["connect_timeout"]),
        ("[auth]\nallow_anonymous = 2", &["auth.allow_anonymous"]),
        ("[auth]", &["auth", "password_file", "allow_anonymous"]),
        ("[log]\nlevel = 'loud'", &["log.level", "debug"]),
        ("\n\ndata_dir = ", &["line 3"]),
        ("[listener]\nprotocol = 'mqtt'", &["[[listener]]"]),
        ("[[listener]]\nprotocol = 'mqtt'", &["listener[0].bind"]),
        (&listener("amqp", ""), &["listener[0].protocol", "amqp"]),
        (&mqtt("").replace(":0", ""), &["listener[0].bind", "port"]),
        (&mqtt("tls = { cert = 'a' }"), &["listener[0].tls.key"]),
        (
            &mqtt("allowed_origins = ['*']"),
            &["allowed_origins", "http"],
        ),
        (
            &listener("http", "allowed_origins = ['a.example']"),
            &["a.example"],
        ),
    ];
    for (config, parts) in cases {
        let setup = Setup::new(config);
        let message = setup.refusal();
        assert_says(&message, &["caddis.toml"]);
        assert_says(&message, parts);
        assert!(!setup.path("caddis-data").exists(), "{config}");
    }
}

#[test]
fn a_bad_variable_is_named() {
    for (name, value) in [
        ("CADDIS_HISTORY__MAX_AGE", "soon"),
        ("CADDIS_NO__SUCH", "1"),
        ("CADDIS_HISTORY_MAX_AGE", "1d"),
    ] {
        let message = Setup::new("").env(name, value).refusal();
        assert!(
            message.contains(name) && !message.contains("caddis.toml"),
            "{message}"
        );
    }
}

#[test]
fn flags_beat_variables_which_beat_the_file() {
    let file = "data_dir = 'by-file'\n[limits]\nmax_packet_size = '1KiB'";
    let with_variables = || {
        Setup::new(file)
            .env("CADDIS_DATA_DIR", "by-variable")
            .env("CADDIS_LIMITS__MAX_PACKET_SIZE", "2048")
            .env("CADDIS_HISTORY__TOPICS", "a/#, b/#")
            .env("CADDIS_URL", "mqtt://localhost")
            .env("CADDIS_SERVICE_PORT", "1883")
    };
    let cases = [
        (Setup::new(file), "by-file", 1024),
        (with_variables(), "by-variable", 2048),
        (
            with_variables().args(&["--data-dir", "by-flag"]),
            "by-flag",
            2048,
        ),
    ];
    for (setup, folder, packet_size) in cases {
        let broker = setup.start();
        let folders = ["by-file", "by-variable", "by-flag"].into_iter();
        let made: Vec<_> = folders.filter(|name| broker.path(name).exists()).collect();
        assert_eq!(made, [folder]);
        assert_eq!(broker.client("c").accepted.maximum_packet_size, packet_size);
    }
}

#[test]
fn a_flag_replaces_the_listeners_of_its_own_protocol_only() {
    let config = [
        listener("mqtt", ""),
        listener("mqtt", ""),
        listener("http", ""),
    ]
    .concat();
    let count = |broker: Broker| ["mqtt", "http"].map(|scheme| broker.addresses(scheme).len());
    assert_eq!(count(Broker::with_config(&config)), [2, 1]);
    let flagged = Setup::new(&config).args(&["--mqtt", "127.0.0.1:0"]);
    assert_eq!(count(flagged.start()), [1, 1]);
    assert_eq!(count(Broker::with_config(&listener("http", ""))), [0, 1]);
}

#[test]
fn localhost_is_every_loopback_address_on_one_port() {
    let broker = Setup::new("").args(&["--mqtt", "localhost:0"]).start();
    let addresses = broker.addresses("mqtt");
    let has_ipv6 = TcpListener::bind("[::1]:0").is_ok();
    assert_eq!(addresses.len(), 1 + usize::from(has_ipv6));
    for &address in &addresses {
        assert_eq!(address.port(), addresses[0].port());
        Client::dial(address).connect(&Connect::new(V311, ""));
    }
}

#[test]
fn an_open_listener_must_be_on_loopback() {
    let check = |config: &str, address: &str| {
        let setup = Setup::new(config);
        let arguments = ["check", "--config", "caddis.toml", "--http", address];
        output(caddis().current_dir(folder_of(&setup)).args(arguments), "")
    };
    for address in ["0.0.0.0:0", "[::]:0"] {
        let message = String::from_utf8(check("", address).stderr).unwrap();
        assert_says(&message, &[address, "[auth]", "password_file"]);
        assert!(
            check("[auth]\nallow_anonymous = true", address)
                .status
                .success()
        );
    }
}

#[test]
fn check_finds_listeners_that_need_the_same_port() {
    for (mqtt, http, is_valid) in [
        ("127.0.0.1:7", "127.0.0.1:7", false),
        ("localhost:7", "[::1]:7", false),
        ("127.0.0.1:7", "0.0.0.0:7", false),
        ("[::]:7", "localhost:7", false),
        ("[::]:7", "0.0.0.0:7", true),
        ("127.0.0.2:7", "localhost:7", true),
    ] {
        let mut check = caddis();
        check.env("CADDIS_AUTH__ALLOW_ANONYMOUS", "true");
        check.args(["check", "--mqtt", mqtt, "--http", http]);
        match is_valid {
            true => assert_says(&succeed(&mut check, ""), &["valid"]),
            false => assert_says(&fail(&mut check, "", 1), &[mqtt, http, "own port"]),
        }
    }
}

#[test]
fn a_port_in_use_or_a_locked_folder_stops_the_start() {
    let broker = Broker::start();
    let taken = broker.address("mqtt").to_string();
    let message = Setup::new("").args(&["--mqtt", &taken]).refusal();
    assert_says(&message, &[&taken, "in use", "--mqtt"]);
    assert_says(&broker.refusal(), &["caddis-data"]);
    broker.client("still-served").ping();
}

#[test]
fn files_are_relative_to_the_configuration_and_may_be_untidy_or_symlinks() {
    let config = format!("{AUTH}{}", listener("mqtt", MUTUAL_TLS));
    let setup = Setup::new(&untidy(&config))
        .file(
            "real-passwd",
            untidy(&passwords(&["bob", "eve"])).replace('\n', ""),
        )
        .file("acl", untidy("# ann\nuser ann\ntopic readwrite round/trip"));
    std::os::unix::fs::symlink("real-passwd", setup.path("passwd")).unwrap();
    make_certificates(&folder_of(&setup));
    let tls = TlsClient::new(&folder_of(&setup), Some("ann"));
    for name in ["ca.crt", "server.crt", "server.key"] {
        let pem = fs::read_to_string(setup.path(name)).unwrap();
        fs::write(setup.path(name), untidy(&pem)).unwrap();
    }

    let mut check = caddis();
    check.current_dir("/").args(["check", "--config"]);
    assert_says(
        &succeed(check.arg(setup.path("caddis.toml")), ""),
        &["valid"],
    );

    let broker = setup.args(&["--http", "127.0.0.1:0"]).start();
    let mut ann = tls.dial(broker.address("mqtts"));
    ann.connect(&Connect::new(V5, "ann"));
    assert_round_trip(&mut ann, b"x");
    for user in ["bob", "eve"] {
        assert_eq!(
            broker.http().login(user, PASSWORD).get("/nowhere").status,
            404
        );
    }
}

#[test]
fn a_broken_password_or_acl_file_is_reported_with_its_line_and_no_secret() {
    let good = entry("ann", PASSWORD);
    let cases = [
        ("passwd", format!("{good}bob:hunter2"), "line 2"),
        ("passwd", "# users\n\nhunter2".to_owned(), "line 3"),
        ("passwd", good[..good.len() - 9].to_owned(), "line 1"),
        ("passwd", good.replace("$7$1$", "$7$0$"), "line 1"),
        ("acl", "user ann\ntopic reed a/b".to_owned(), "line 2"),
        ("acl", "topic read a/#/b".to_owned(), "line 1"),
        ("acl", "\nuser".to_owned(), "line 2"),
        ("acl", "bob:hunter2".to_owned(), "line 1"),
    ];
    for (name, text, line) in cases {
        let setup = guarded("", &["ann"], "").file(name, text);
        let mut check = caddis();
        check
            .args(["check", "--config"])
            .arg(setup.path("caddis.toml"));
        for message in [setup.refusal(), fail(&mut check, "", 1)] {
            assert_says(&message, &[&format!("{name}: {line}")]);
            assert!(!message.contains("hunter2"), "{message}");
        }
    }
    assert_says(&Setup::new(AUTH).refusal(), &["passwd", "No such file"]);
}

#[test]
fn only_the_comments_of_an_acl_may_be_in_another_encoding() {
    let utf16 = "\u{FEFF}# ann\nuser ann".encode_utf16();
    let utf16: Vec<_> = utf16.flat_map(u16::to_le_bytes).collect();
    let latin1 = b"# caf\xE9\ntopic #\ntopic deny caf\xE9/#".to_vec();
    for (acl, place) in [(latin1, "acl: line 3"), (utf16, "acl: line 1")] {
        let setup = guarded("", &["ann"], "").file("acl", acl);
        assert_says(&setup.refusal(), &[place, "UTF-8"]);
    }
}

#[test]
fn every_sample_configuration_is_valid() {
    let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("config");
    let copy = tempfile::tempdir().unwrap();
    let folder = copy.path().join("config");
    make_certificates(&copy.path().join("certs"));
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("passwd"), passwords(&["ops"])).unwrap();
    let names = fs::read_dir(&samples)
        .unwrap()
        .map(|f| f.unwrap().file_name())
        .filter(|name| samples.join(name).is_file());
    let names: Vec<_> = names.map(|name| name.into_string().unwrap()).collect();
    for name in &names {
        // The container's volume stands for the folder here.
        let text = fs::read_to_string(samples.join(name)).unwrap();
        fs::write(folder.join(name), text.replace("/var/lib/caddis/", "")).unwrap();
    }
    let configurations = names.iter().filter(|name| name.ends_with(".toml"));
    assert!(configurations.clone().count() >= 3);
    for name in configurations {
        succeed(
            caddis().args(["check", "--config"]).arg(folder.join(name)),
            "",
        );
    }
}

#[test]
fn either_signal_stops_it_cleanly_with_clients_connected() {
    for signal in [Signal::TERM, Signal::INT] {
        let mut broker = Broker::start();
        let mut client = broker.client("c");
        client.publish("kept", "yes", 0);
        let _silent = ["mqtt", "http"].map(|scheme| socket(broker.address(scheme)));
        broker.signal(signal);
        assert!(broker.wait().success());

        broker.restart();
        let mut client = broker.client("c");
        client.subscribe("$replay/earliest/kept", 0);
        client.expect(["yes"]);
    }
}

#[test]
fn the_data_folder_is_for_its_owner_alone() {
    let broker = Broker::start();
    let mode = fs::metadata(broker.data_dir())
        .unwrap()
        .permissions()
        .mode();
    assert_eq!(mode & 0o077, 0);
}

#[test]
fn a_client_cannot_forge_a_log_line_in_either_format() {
    let forged = "ann\" \u{202E} ERROR forged";
    for format in ["text", "json"] {
        let mut broker = guarded(&format!("[log]\nformat = '{format}'"), &["ann"], "").start();
        let user = format!("{forged}\n\x1b[2J");
        assert_eq!(broker.http().login(&user, "x").get("/nowhere").status, 401);
        broker.stop();
        let log = broker.log();
        assert!(!log.contains('\x1b'));
        let line = log.lines().find(|line| line.contains("forged")).unwrap();
        assert_says(line, &["[2J", "wrong user name"]);
        if format == "json" {
            assert!(
                log.lines()
                    .all(|l| serde_json::from_str::<Value>(l).is_ok())
            );
            assert_eq!(serde_json::from_str::<Value>(line).unwrap()["user"], user);
        }
    }
}

#[test]
fn completions_know_the_commands() {
    for shell in ["bash", "zsh", "fish"] {
        let script = succeed(caddis().args(["completions", shell]), "");
        assert_says(&script, &["passwd", "data-dir"]);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn an_embedded_broker_can_be_stopped_and_started_again() {
    let folder = tempfile::tempdir().unwrap();
    let config = caddis::Config::default()
        .with_data_dir(folder.path().join("data"))
        .with_mqtt([([127, 0, 0, 1], 0).into()])
        .with_http([]);
    for was_there in [false, true] {
        let server = caddis::Server::start(config.clone()).await.unwrap();
        assert_eq!(server.listeners().count(), 1);
        let mut client = Client::dial(server.address("mqtt").unwrap());
        client.connect(&durable(V5, "c"));
        assert_eq!(client.accepted.session_present, was_there);
        server.shutdown().await.unwrap();
        client.expect_close();
    }
}
