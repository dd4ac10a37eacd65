//! Changing passwords, the ACL and certificates under a running broker.

use std::fs;
use std::os::unix::fs::symlink;
use std::thread;

use serde_json::json;

use crate::fixtures::{AUTH, PASSWORD, *};
use crate::support::*;

const EVERYONE: &str = "pattern readwrite $marker/#\npattern readwrite reply/%c\n";

fn allowing(rules: &str) -> String {
    format!("{EVERYONE}user ann\n{rules}")
}

/// Replaces a file and sends SIGHUP. It must be the test's first reload.
fn replace(broker: &Broker, name: &str, text: &str) {
    fs::write(broker.path(name), text).unwrap();
    broker.reload();
    broker.wait_for_log(&["reloaded", name]);
}

#[test]
fn a_removed_user_is_disconnected_and_nobody_else() {
    let broker = guarded("", &["ann", "bob", "eve"], EVERYONE).start();
    let [mut ann, mut bob, mut eve] = ["ann", "bob", "eve"].map(|u| broker.connect(&login(u, u)));
    replace(
        &broker,
        "passwd",
        &(passwords(&["ann", "new"]) + &entry("eve", "changed")),
    );

    bob.expect_disconnect(Reason::NOT_AUTHORIZED);
    ann.ping();
    eve.ping();
    let logins = [
        ("bob", PASSWORD),
        ("eve", PASSWORD),
        ("eve", "changed"),
        ("new", PASSWORD),
    ];
    let is_let_in =
        logins.map(|(user, word)| try_login(broker.address("mqtt"), user, word).is_ok());
    assert_eq!(is_let_in, [false, false, true, true]);
}

#[test]
fn a_withdrawn_right_stops_at_once_on_every_kind_of_subscription() {
    let broker = guarded("", &["ann", "admin"], &allowing("topic readwrite t/#")).start();
    let mut admin = broker.connect(&login("admin", "admin"));
    let mut away = broker.connect(&durable_login("ann", "away"));
    away.subscribe("t/#", 1);
    away.disconnect();
    let mut readers = ["t/#", "$replay/latest/t/#", "$share/g/t/#"].map(|filter| {
        let mut reader = broker.connect(&login("ann", ""));
        reader.subscribe(filter, 1);
        reader
    });
    // Often enough for the topic's route to be cached.
    for _ in 0..3 {
        admin.publish("t/secret", "before", 1);
        for reader in &mut readers {
            reader.expect(["before"]);
        }
    }

    replace(&broker, "acl", &allowing("topic read t/public"));
    admin.publish("t/secret", "after", 1);
    admin.publish("t/public", "end", 1);
    for reader in &mut readers {
        reader.expect(["end"]);
    }
    broker
        .connect(&durable_login("ann", "away"))
        .expect(["end"]);
    let answer = readers[0].try_publish(message("t/secret", "x", 1));
    assert_eq!(answer.reason, Reason::NOT_AUTHORIZED);
}

#[test]
fn a_granted_right_starts_without_subscribing_again() {
    let broker = guarded("", &["ann"], EVERYONE).start();
    let mut ann = broker.connect(&login("ann", "ann"));
    ann.subscribe("t", 1);
    replace(&broker, "acl", &allowing("topic t"));
    ann.publish("t", "now", 1);
    ann.expect(["now"]);
}

#[test]
fn a_withdrawn_right_ends_waits_and_cancels_wills() {
    let acl = allowing("topic read $kv/k\ntopic write wills/ann");
    let broker = guarded("", &["ann", "admin"], &acl).start();
    let mut admin = broker.connect(&login("admin", "admin"));
    admin.subscribe("wills/#", 1);
    admin.subscribe("$SYS/clients/ann", 0);
    let mut ann = broker.connect(&Connect {
        will: Some(Will {
            topic: "wills/ann",
            ..Will::default()
        }),
        ..login("ann", "ann")
    });
    let wait = json!({"key": "k", "waitVersion": 0, "waitTimeout": 3600});
    ann.send_request("kv/get", wait.clone());
    let http = broker.http().login("ann", PASSWORD);
    let over_http = thread::spawn(move || http.request("kv/get", wait));

    replace(&broker, "acl", EVERYONE);
    for reply in [ann.response(), over_http.join().unwrap()] {
        assert_eq!(reply["error"]["code"], "forbidden");
    }
    ann.reset();
    while admin.receive_on("$SYS/clients/ann").json()["online"] == true {}
    admin.expect_silence();
}

#[test]
fn a_broken_file_stays_out_and_does_not_hold_up_the_others() {
    let broker = guarded("", &["ann", "bob"], &allowing("topic round/trip")).start();
    let [mut ann, mut bob] = ["ann", "bob"].map(|user| broker.connect(&login(user, user)));
    fs::write(broker.path("acl"), "user ann\ntopic reed #").unwrap();
    replace(&broker, "passwd", &passwords(&["ann"]));
    broker.wait_for_log(&["acl: line 2", "stays in force"]);
    bob.expect_disconnect(Reason::NOT_AUTHORIZED);
    assert_round_trip(&mut ann, b"x");

    fs::remove_file(broker.path("passwd")).unwrap();
    broker.wait_for_log(&["passwd: No such file", "stays in force"]);
    broker.connect(&login("ann", "again")).ping();
}

#[test]
fn a_change_is_noticed_without_a_signal_even_behind_a_symlink() {
    let setup = Setup::new(AUTH)
        .file("acl", "")
        .file("first", passwords(&["ann"]))
        .file("second", passwords(&["bob"]));
    symlink("first", setup.path("passwd")).unwrap();
    let broker = setup.start();
    let mut ann = broker.connect(&login("ann", "ann"));

    symlink("second", broker.path("link")).unwrap();
    fs::rename(broker.path("link"), broker.path("passwd")).unwrap();
    ann.expect_disconnect(Reason::NOT_AUTHORIZED);
    broker.wait_for_log(&["reloaded"]);
    let mut bob = broker.connect(&login("bob", "bob"));

    fs::write(broker.path("second"), passwords(&["eve"])).unwrap();
    bob.expect_disconnect(Reason::NOT_AUTHORIZED);
}

#[test]
fn new_certificates_serve_new_clients_and_old_connections_go_on() {
    let setup = Setup::new(&listener("mqtt", MUTUAL_TLS));
    make_certificates(&folder_of(&setup));
    make_certificates(&setup.path("next"));
    let broker = setup.start();
    let [old, new] = ["", "next"].map(|folder| TlsClient::new(&broker.path(folder), Some("ann")));
    let connect = |tls: &TlsClient| {
        let mut client = tls.dial(broker.address("mqtts"));
        client.send_connect(&Connect::new(V5, ""));
        client.read().map(|_connack| client)
    };
    let install =
        |name: &str| fs::rename(broker.path("next").join(name), broker.path(name)).unwrap();
    let mut first = connect(&old).unwrap();

    install("server.crt");
    broker.reload();
    broker.wait_for_log(&["not the key", "stays in force"]);
    assert!(connect(&old).is_some());

    install("ca.crt");
    install("server.key");
    broker.wait_for_log(&["reloaded"]);
    assert!(connect(&new).is_some() && connect(&old).is_none());
    first.ping();
}
