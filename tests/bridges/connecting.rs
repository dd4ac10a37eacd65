//! URLs, TLS, logins, and secrets.

use std::fs;
use std::io::ErrorKind;
use std::net::TcpListener;

use crate::ledger::Ledger;
use crate::proxy::Proxy;
use crate::support::*;
use crate::{await_error, await_status, bridge_to, make_certificates, status};

const BOTH_WAYS: &str = "out = [{ filter = 'up' }]\nin = [{ filter = 'down' }]";

#[test]
fn a_bridge_runs_over_tls_and_websocket() {
    let tls = "tls = { cert = 'server.crt', key = 'server.key', client_ca = 'ca.crt' }";
    let listener = |protocol, more| {
        format!("[[listener]]\nprotocol = '{protocol}'\nbind = '127.0.0.1:0'\n{more}\n")
    };
    let listeners = [("mqtt", ""), ("mqtt", tls), ("http", ""), ("http", tls)];
    let setup = Setup::new(
        &listeners
            .map(|(protocol, more)| listener(protocol, more))
            .concat(),
    );
    make_certificates(&setup.path(""));
    let hub = setup.start();
    let [ca, cert, key] = ["ca.crt", "site.crt", "site.key"].map(|name| hub.path(name));
    let files = format!("tls = {{ ca = {ca:?}, cert = {cert:?}, key = {key:?} }}");
    let mut operator = hub.client("operator");
    operator.subscribe("up", 1);

    for (scheme, listener, tls) in [
        ("mqtts", "mqtts", &*files),
        ("ws", "http", ""),
        ("wss", "https", &files),
    ] {
        let url = format!("{scheme}://{}", hub.address(listener));
        let edge = Broker::with_config(&bridge_to(&url, &format!("{tls}\n{BOTH_WAYS}")));
        await_status(&edge, "connected", true);
        let (mut device, large) = (edge.client("device"), bulky(0, 300_000));
        device.subscribe("down", 1);
        device.publish("up", &large, 1);
        operator.expect([&large]);
        operator.publish("down", &large, 1);
        device.expect([&large]);
    }

    let distrustful = Broker::with_config(&bridge_to(&hub.url("mqtts"), BOTH_WAYS));
    await_error(&distrustful, "UnknownIssuer");
}

#[test]
fn urls_are_tried_in_order() {
    let hub = Broker::start();
    let [first, second] = [(); 2].map(|()| Proxy::to(hub.address("mqtt")));
    let urls = format!("['{}', '{}']", first.url("mqtt"), second.url("mqtt"));
    let edge = Broker::with_config(&format!(
        "[[bridge]]\nname = 'b'\nurl = {urls}\n{BOTH_WAYS}"
    ));
    let (mut ledger, mut sensor) = (Ledger::on("up"), edge.client("sensor"));
    let mut write = || {
        ledger.write(&mut sensor, 20);
        ledger.assert_exactly_once(&ledger.replay(&hub, "up"));
        [first.connections(), second.connections()]
    };
    assert_eq!(write(), [1, 0]);
    first.cut();
    assert_eq!(write(), [1, 1]);
    first.lead_to(hub.address("mqtt"));
    second.cut_and_mend();
    assert_eq!(write(), [2, 1]);
}

#[test]
fn a_wrong_password_is_shown_nowhere_and_its_file_is_read_again() {
    let hub = Setup::new(AUTH)
        .users(&["site"], "user site\ntopic up\ntopic down")
        .start();
    let url = format!("ws://site@{}/mqtt?token=hunter2", hub.address("http"));
    let bridge = bridge_to(&url, &format!("password_file = 'secret'\n{BOTH_WAYS}"));
    let setup = Setup::new(&format!("[log]\nlevel = 'trace'\n{bridge}"));
    let mut edge = setup.file("secret", "hunter2\n").start();
    await_error(&edge, "refused");
    let shown = format!("{} {}", status(&edge), edge.http().get("/metrics").body);

    fs::write(edge.path("secret"), format!("\u{FEFF}{PASSWORD} \r\n")).unwrap();
    await_status(&edge, "connected", true);
    edge.stop();
    let shown = [shown, edge.log(), edge.stdout()].concat();
    assert!(
        !shown.contains("hunter2") && !shown.contains(PASSWORD),
        "{shown}"
    );
}

#[test]
fn check_reads_every_file_and_connects_nowhere() {
    let peer = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("mqtts://{}", peer.local_addr().unwrap());
    let files =
        "password_file = 'secret'\ntls = { ca = 'ca.crt', cert = 'site.crt', key = 'site.key' }";
    let setup = Setup::new(&bridge_to(&url, &format!("{files}\n{BOTH_WAYS}")));
    let check = || {
        let mut command = caddis();
        command
            .args(["check", "--config"])
            .arg(setup.path("caddis.toml"));
        let output = command.output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        (output.status.code().unwrap(), text)
    };
    let assert_says = |code, text: &str| {
        let said = check();
        assert!(said.0 == code && said.1.contains(text), "{said:?}");
    };
    assert_says(1, "secret");
    fs::write(setup.path("secret"), "hunter2").unwrap();
    assert_says(1, "ca.crt");
    make_certificates(&setup.path(""));
    assert_says(0, &format!("bridge link goes to {url}"));
    fs::copy(setup.path("server.key"), setup.path("site.key")).unwrap();
    assert_says(1, "site.key");

    peer.set_nonblocking(true).unwrap();
    assert_eq!(peer.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn a_fetched_message_over_the_packet_limit_is_a_dead_letter() {
    // In 3.1.1 the hub counts as any other broker.
    for (version, left_out_by_hub) in [("5", 2.0), ("3.1.1", 0.0)] {
        let hub = Broker::start();
        let bridge = bridge_to(
            &hub.url("mqtt"),
            &format!("version = '{version}'\n{BOTH_WAYS}"),
        );
        let edge = Broker::with_config(&format!("[limits]\nmax_packet_size = '64KiB'\n{bridge}"));
        await_status(&edge, "connected", true);
        let mut device = edge.client("device");
        device.subscribe("down", 1);
        device.subscribe("$dead/#", 1);
        let [large, huge, fitting] = [70_000, 500_000, 60_000].map(|size| bulky(0, size));
        hub.client("operator")
            .publish_all("down", [&large, &huge, &fitting], 1);
        for _ in [large, huge] {
            assert_eq!(device.receive_on("$dead/bridge/link/down").text(), "");
        }
        assert_eq!(device.receive_on("down").text(), fitting);
        let drops = hub.metric("caddis_messages_dropped_total{cause=\"too-large\"}");
        assert_eq!(drops, left_out_by_hub);
    }
}
