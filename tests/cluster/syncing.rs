//! A node checks that NATS syncs what it acknowledges.

use serde_json::Value;

use crate::nats::{JETSTREAM, free_address};
use crate::support::{Setup, caddis};
use crate::{Nats, await_health, is_healthy};

fn monitoring(nats: &Nats, urls: &[String], more: &str) -> Setup {
    let servers = nats.urls();
    Setup::new(&format!(
        "[cluster]\nnode = 'a'\nservers = {servers:?}\nreplicas = 1\nmonitor = {urls:?}\n{more}"
    ))
}

#[test]
#[ignore = "needs nats-server"]
fn a_node_does_not_join_a_nats_with_the_default_sync() {
    let port = free_address();
    let nats = Nats::configured(&format!(
        "jetstream {{ store_dir: store }}\nhttp: \"{port}\""
    ));
    let nats = nats.started();
    let said = monitoring(&nats, &[format!("http://{port}")], "").refusal();
    assert!(said.contains("sync_interval: always"), "{said}");
    assert_eq!(nats.state("OBJ_caddis"), Value::Null);
}

#[test]
#[ignore = "needs nats-server"]
fn a_monitor_that_does_not_answer_delays_only_the_founding() {
    let (port, silent) = (free_address(), free_address());
    let nats = Nats::configured(&format!("{JETSTREAM}http: \"{port}\"")).started();
    let urls = [port, silent].map(|it| format!("http://{it}"));
    let mut early = monitoring(&nats, &urls, "").start();
    early.wait_for_log(&["waiting for the cluster", &urls[1], "does not answer"]);
    assert!(!is_healthy(&early));
    assert_eq!(nats.state("OBJ_caddis"), Value::Null);
    early.stop();

    let mut founder = monitoring(&nats, &urls[..1], "").start();
    await_health(&founder);
    founder.stop();
    early.restart();
    await_health(&early);
    early.wait_for_log(&["WARN", "cannot check", &urls[1]]);
}

#[test]
#[ignore = "needs nats-server"]
fn a_monitor_is_read_over_tls() {
    let certs = tempfile::tempdir().unwrap();
    let made = caddis().args(["cert", "--dir"]).arg(certs.path()).output();
    assert!(made.unwrap().status.success());
    let [ca, cert, key] = ["ca.crt", "server.crt", "server.key"].map(|it| certs.path().join(it));
    let port = free_address();
    let nats = Nats::configured(&format!(
        "{JETSTREAM}https: \"{port}\"\ntls {{ cert_file: {cert:?}, key_file: {key:?} }}"
    ));
    let (nats, tls) = (nats.started(), format!("tls = {{ ca = {ca:?} }}"));
    await_health(&monitoring(&nats, &[format!("https://{port}/")], &tls).start());
}
