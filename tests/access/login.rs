//! Who is let in.

use serde_json::json;

use crate::fixtures::{AUTH, PASSWORD, *};
use crate::support::*;

#[test]
fn an_open_listener_ignores_names_and_makes_everyone_one_admin() {
    let broker = Broker::start();
    broker.connect(&durable_login("ann", "c")).disconnect();
    let mut client = broker.connect(&durable_login("bob", "c"));
    assert!(client.accepted.session_present);
    assert_eq!(client.request("session/list", json!({}))["ok"], true);
}

#[test]
fn every_version_gets_the_right_refusal_and_an_unknown_user_is_not_told_apart() {
    let mut broker = guarded("[log]\nlevel = 'trace'", &["ann"], "").start();
    for version in VERSIONS {
        let attempt = |user_name, password: Option<&'static str>| {
            broker.dial().try_connect(&Connect {
                user_name,
                password: password.map(str::as_bytes),
                ..Connect::new(version, "c")
            })
        };
        assert_eq!(attempt(Some("ann"), Some(PASSWORD)), Ok(()));
        assert_eq!(
            attempt(None, None).unwrap_err().reason,
            Reason::NOT_AUTHORIZED
        );
        let wrong = attempt(Some("ann"), Some("hunter2")).unwrap_err();
        assert_eq!(wrong.reason, Reason::BAD_USER_NAME_OR_PASSWORD);
        // The unknown user is hashed against ann's entry, so this is the password that matches.
        assert_eq!(attempt(Some("nobody"), Some(PASSWORD)), Err(wrong.clone()));
        assert_eq!(attempt(Some("ann"), None), Err(wrong));
    }
    broker.stop();
    let log = broker.log();
    assert_says(&log, &["nobody", "wrong user name or password"]);
    assert!(!log.contains("hunter2") && !log.contains("horse"), "{log}");
}

#[test]
fn http_uses_the_same_users_and_health_needs_none() {
    let broker = guarded("", &["admin"], "").start();
    let list = |http: Http| http.send("POST", "/v1/kv/list", "");
    assert_eq!(broker.http().get("/healthz").status, 200);
    assert_eq!(list(broker.http().login("admin", PASSWORD)).status, 200);
    for http in [
        broker.http(),
        broker.http().login("admin", "wrong"),
        broker.http().login("nobody", PASSWORD),
        broker.http().header("Authorization", "Basic !!!"),
        broker.http().header("Authorization", "Bearer admin"),
    ] {
        assert_eq!(http.get("/metrics").status, 401);
        let response = list(http);
        assert_eq!(response.json()["error"]["code"], "unauthenticated");
        assert_says(response.header("WWW-Authenticate").unwrap(), &["Basic"]);
    }
}

#[test]
fn allowing_anonymous_clients_does_not_excuse_a_wrong_password() {
    let broker = guarded("allow_anonymous = true", &["ann"], "").start();
    let address = broker.address("mqtt");
    broker.client("anonymous").ping();
    assert!(try_login(address, "", "").is_ok());
    assert!(try_login(address, "ann", "wrong").is_err());
    assert!(try_login(address, "nobody", "").is_err());
}

#[test]
fn a_name_that_cannot_be_checked_is_not_believed() {
    let broker = Broker::with_config("[auth]\nallow_anonymous = true\nadmins = ['admin']");
    let over_mqtt = broker
        .connect(&login("admin", "c"))
        .request("session/list", json!({}));
    let over_http = broker
        .http()
        .login("admin", "x")
        .request("session/list", json!({}));
    for reply in [over_mqtt, over_http] {
        assert_eq!(reply["error"]["code"], "forbidden");
    }
}

#[test]
fn a_session_belongs_to_its_user_across_restarts() {
    let mut broker = guarded("", &["ann", "admin"], "").start();
    let mut ann = broker.connect(&durable_login("ann", "meter"));
    let intrude = |broker: &Broker| {
        for connect in [login("admin", "meter"), durable_login("admin", "meter")] {
            let refusal = broker.dial().try_connect(&connect).unwrap_err();
            assert_eq!(refusal.reason, Reason::CLIENT_IDENTIFIER_NOT_VALID);
        }
        broker.wait_for_log(&["meter", "another user"]);
    };
    intrude(&broker);
    ann.ping();
    broker.restart();
    intrude(&broker);
    assert!(
        broker
            .connect(&durable_login("ann", "meter"))
            .accepted
            .session_present
    );
}

#[test]
fn turning_on_auth_does_not_lock_clients_out_of_their_sessions() {
    let files = Setup::new("").file("passwd", passwords(&["ann", "bob", "admin"]));
    let mut broker = files.file("acl", "pattern read orders/+").start();
    let mut client = broker.connect(&durable(V5, "meter"));
    client.subscribe("orders/#", 1);
    client.disconnect();
    broker.client("shop").publish("orders", "not for ann", 1);
    broker.client("shop").publish("orders/1", "one", 1);

    broker.set_config(AUTH);
    broker.restart();
    // Often enough for the topic's route to be cached while the session is nobody's.
    let mut admin = broker.connect(&login("admin", "admin"));
    (0..3).for_each(|_| admin.publish("orders", "not for ann", 1));
    let mut ann = broker.connect(&durable_login("ann", "meter"));
    ann.expect(["one"]);
    admin.publish("orders", "still not for ann", 1);
    admin.publish("orders/2", "two", 1);
    ann.expect(["two"]);
    assert!(
        broker
            .dial()
            .try_connect(&durable_login("bob", "meter"))
            .is_err()
    );
}

#[test]
fn slow_hashes_hold_up_neither_connected_clients_nor_proven_users() {
    let endless = entry("slow", "").replace("$7$1$", "$7$2000000000$");
    let broker = guarded("[limits]\nconnect_timeout = '2s'", &[], "")
        .file("passwd", passwords(&["admin"]) + &endless)
        .start();
    let mut connected = broker.connect(&login("admin", "early"));
    let mut flood: Vec<_> = (0..20).map(|_| broker.dial()).collect();
    for client in &mut flood {
        client.send_connect(&login("slow", ""));
    }
    // A passing fault, which must not read as a wrong password.
    for client in &mut flood {
        client.expect_disconnect(Reason::SERVER_BUSY);
    }

    // Every hashing thread is still taken.
    assert_round_trip(&mut connected, b"x");
    broker.connect(&login("admin", "late")).ping();
    let reply = broker
        .http()
        .login("admin", PASSWORD)
        .request("kv/list", json!({}));
    assert_eq!(reply["ok"], true);
}

fn with_will<'a>(connect: Connect<'a>, topic: &'a str) -> Connect<'a> {
    let will = Will {
        topic,
        payload: connect.client_id.as_bytes(),
        ..Will::default()
    };
    Connect {
        will: Some(will),
        ..connect
    }
}

#[test]
fn a_will_outside_the_grant_is_refused_when_it_is_due_and_not_at_connect() {
    let broker = guarded("", &["admin", "ann"], "user ann\ntopic ann/#").start();
    let mut admin = broker.connect(&login("admin", "admin"));
    admin.subscribe("#", 0);
    drop(broker.connect(&with_will(login("ann", "c"), "elsewhere")));
    broker.wait_for_log(&["refused a will", "elsewhere"]);
    admin.expect_silence();
}

#[test]
fn the_restart_grace_does_not_end_for_a_client_whose_login_waits() {
    let config = "[sessions]\nrestart_grace = '2s'\n[limits]\nconnect_timeout = '3s'";
    let mut broker = guarded(config, &["admin", "ann"], "pattern wills").start();
    let device = |id| with_will(login("ann", id), "wills");
    let _connected = ["busy", "impatient", "lost"].map(|id| broker.connect(&device(id)));
    broker.kill();
    // No hash of this entry ends while the test runs.
    let endless = entry("ann", PASSWORD).replace("$7$1$", "$7$2000000000$");
    std::fs::write(broker.path("passwd"), passwords(&["admin"]) + &endless).unwrap();
    broker.restart();
    let mut admin = broker.connect(&login("admin", "admin"));
    admin.subscribe("wills", 0);

    broker.dial().send_connect(&device("impatient"));
    let refusal = broker.dial().try_connect(&device("busy")).unwrap_err();
    assert_eq!(refusal.reason, Reason::SERVER_BUSY);
    admin.expect(["lost"]);
    admin.expect_silence();
}
