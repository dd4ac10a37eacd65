//! A node that starts, and a NATS that is not as it should be.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener};
use std::panic::catch_unwind;
use std::process::Command;
use std::thread;

use serde_json::json;

use crate::nats::JETSTREAM;
use crate::proxy::Proxy;
use crate::support::{Connect, Http, Reason, Setup, V5, caddis};
use crate::{Nats, await_health, config, config_for, is_healthy};

#[test]
fn mistakes_in_the_table_are_named() {
    let unchecked = "node = 'a'\nservers = ['nats://127.0.0.1:1']";
    let server = "servers = ['nats://127.0.0.1:1']\ntrust_sync = true";
    for (table, expected) in [
        (server.to_owned(), "cluster.node: is missing"),
        ("node = 'a'".into(), "cluster.servers: is missing"),
        (unchecked.to_owned(), "cluster.monitor: is missing"),
        (
            format!("{unchecked}\nmonitor = ['127.0.0.1:1']"),
            "expected a URL",
        ),
        (
            format!("{unchecked}\nmonitor = ['http://127.0.0.1:99999']"),
            "expected a URL",
        ),
        (
            format!("{unchecked}\nmonitor = ['http://u:secret@127.0.0.1:1']"),
            "with no login",
        ),
        (format!("node = 'a b'\n{server}"), "cluster.node"),
        (
            format!("node = 'a'\nstream = 'x.y'\n{server}"),
            "cluster.stream",
        ),
        (
            format!("node = 'a'\ntls.alpn = 'x'\n{server}"),
            "cluster.tls.alpn: is for bridges only",
        ),
        (format!("node = 'a'\nreplicas = 6\n{server}"), "at most 5"),
        (
            format!("node = 'a'\ncredentials = 'caddis.toml'\n{server}"),
            "not a NATS credentials",
        ),
        (
            format!("node = 'a'\ntls = {{ ca = 'none.crt' }}\n{server}"),
            "none.crt",
        ),
        (
            "node = 'a'\nservers = ['http://u:secret@127.0.0.1']".into(),
            "expected a URL",
        ),
    ] {
        let setup = Setup::new(&format!("[cluster]\n{table}"));
        let check = caddis()
            .arg("check")
            .arg("-c")
            .arg(setup.path("caddis.toml"))
            .output();
        let said = String::from_utf8(check.unwrap().stderr).unwrap();
        assert!(
            said.contains(expected) && !said.contains("secret"),
            "{table}: {said}"
        );
    }
}

#[test]
fn a_nats_that_is_too_old_is_refused() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("nats://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        let (mut socket, _) = listener.accept().unwrap();
        let info = json!({"version": "2.9.10", "max_payload": 1 << 20, "jetstream": true});
        write!(socket, "INFO {info}\r\n").unwrap();
        for line in BufReader::new(&socket).lines().map_while(Result::ok) {
            if line == "PING" {
                let _ = (&socket).write_all(b"PONG\r\n");
            }
        }
    });
    let said = Setup::new(&config_for("a", &[url], 1, "")).refusal();
    assert!(
        said.contains("\"2.9.10\" is too old") && said.contains("2.10.27"),
        "{said}"
    );
}

#[test]
#[ignore = "needs nats-server"]
fn a_nats_without_jetstream_or_without_peers_is_refused() {
    let single = Nats::single();
    let said = Setup::new(&config_for("a", &single.urls(), 3, "")).refusal();
    assert!(said.contains("cluster.replicas = 1"), "{said}");
    let plain = Nats::configured("").started();
    let said = Setup::new(&config("a", &plain, "")).refusal();
    assert!(said.contains("NATS has no JetStream"), "{said}");
}

#[test]
#[ignore = "needs nats-server"]
fn a_node_logs_in_over_tls_and_never_shows_its_password() {
    let certs = tempfile::tempdir().unwrap();
    let made = caddis()
        .args(["cert", "--client", "a", "--dir"])
        .arg(certs.path())
        .output();
    assert!(made.unwrap().status.success());
    let [ca, cert, key, own_cert, own_key] =
        ["ca.crt", "server.crt", "server.key", "a.crt", "a.key"]
            .map(|name| certs.path().join(name));
    let nats = Nats::configured(&format!(
        "{JETSTREAM}authorization {{ user: caddis, password: \"se@cret\" }}\n\
         tls {{ cert_file: {cert:?}, key_file: {key:?}, ca_file: {ca:?}, verify: true }}"
    ));
    let nats = nats.started();
    let setup = |password: &str| {
        let url = format!("tls://caddis:{password}@{}", nats.servers[0].address);
        let more = format!(
            "tls = {{ ca = {ca:?}, cert = {own_cert:?}, key = {own_key:?} }}\n[log]\nlevel = 'trace'"
        );
        Setup::new(&config_for("a", &[url], 1, &more))
    };
    let said = setup("no-secret").refusal();
    assert!(
        said.contains("refuses this node's credentials") && !said.contains("cret"),
        "{said}"
    );
    let mut node = setup("se%40cret").start();
    await_health(&node);
    node.stop();
    assert!(!node.log().contains("cret"));
}

#[test]
#[ignore = "needs nats-server"]
fn a_node_waits_for_nats_listening_but_unhealthy() {
    let nats = Nats::configured(JETSTREAM);
    let mut node = Setup::new(&config("a", &nats, "")).start();
    node.wait_for_log(&["waiting for the cluster", "cannot be reached"]);
    assert!(!is_healthy(&node));
    let refusal = node.dial().try_connect(&Connect::new(V5, "early"));
    assert_eq!(refusal.unwrap_err().reason, Reason::SERVER_UNAVAILABLE);
    let reply = node.http().request("kv/get", json!({"key": "k"}));
    assert_eq!(reply["error"]["code"], "unavailable");
    node.stop();

    node.restart();
    let nats = nats.started();
    await_health(&node);
    node.client("late").publish("t", "", 1);

    let twin = Setup::new(&config("a", &nats, "")).start();
    assert!(!node.wait().success());
    assert!(
        node.log()
            .contains("another broker has joined as node \"a\"")
    );
    await_health(&twin);
}

#[test]
#[ignore = "needs nats-server"]
fn a_node_whose_clock_is_ahead_waits_until_it_is_not() {
    let nats = Nats::single();
    let proxy = Proxy::to(nats.servers[0].address);
    proxy.set_clock_slow(true);
    let node = Setup::new(&config_for("a", std::slice::from_ref(&proxy.url), 1, "")).start();
    node.wait_for_log(&["clock is more than 5 s ahead", "NTP"]);
    assert!(!is_healthy(&node));
    proxy.set_clock_slow(false);
    await_health(&node);
}

#[test]
#[ignore = "needs nats-server, curl and ps"]
fn the_example_script_starts_and_stops_a_cluster() {
    // Below the ports that the system hands out, and above those of the other tests.
    const SHIFT: u16 = 23_000;
    let folder = tempfile::tempdir().unwrap();
    let script = |verb: &str| {
        Command::new(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/examples/cluster/cluster"
        ))
        .arg(verb)
        .env("CADDIS", env!("CARGO_BIN_EXE_caddis"))
        .env("CLUSTER_DIR", folder.path())
        .env("PORT_SHIFT", SHIFT.to_string())
        .output()
        .unwrap()
    };
    let address = |port: u16| SocketAddr::from(([127, 0, 0, 1], port + SHIFT));
    let started = script("start");
    let value = catch_unwind(|| {
        Http::new(address(8083)).request("kv/set", json!({"key": "k", "value": 7}));
        Http::new(address(8085)).request("kv/get", json!({"key": "k"}))["value"].take()
    });
    let stopped = script("stop");
    assert!(
        started.status.success() && stopped.status.success(),
        "{started:?} {stopped:?}"
    );
    assert_eq!(value.unwrap(), 7);
    for port in [1883, 1884, 1885, 4222, 4223, 4224] {
        TcpListener::bind(address(port)).expect("its server has gone");
    }
}
