//! When a client id goes to another user.

use std::fs;

use crate::*;

const ACL: &str = "topic read t\npattern read t";

fn device(version: Version, user: &str) -> Connect<'_> {
    Connect {
        user_name: Some(user),
        password: Some(PASSWORD.as_bytes()),
        ..durable(version, "device")
    }
}

#[track_caller]
fn expect_refusal(broker: &Broker, connect: &Connect) {
    let refusal = broker.dial().try_connect(connect).unwrap_err();
    assert_eq!(refusal.reason, Reason::CLIENT_IDENTIFIER_NOT_VALID);
}

/// A broker on which ann has left a session, and has then been removed from the password file.
fn orphaned(filter: &str, owed: &[&str]) -> Broker {
    let mut broker = Setup::new(AUTH).users(&["ann", "bob"], ACL).start();
    let mut ann = broker.connect(&device(V5, "ann"));
    ann.subscribe(filter, 1);
    ann.disconnect();
    broker.log_in("ops").publish_all("t", owed, 1);
    expect_refusal(&broker, &device(V5, "bob"));
    broker.stop();
    let users = fs::read_to_string(broker.path("passwd")).unwrap();
    let others = users.lines().filter(|line| !line.starts_with("ann:"));
    fs::write(broker.path("passwd"), Vec::from_iter(others).join("\n")).unwrap();
    broker.restart();
    broker
}

#[test]
fn an_anonymous_device_that_is_given_a_password_keeps_its_session() {
    for version in [V311, V5] {
        let setup = Setup::new(&format!("{AUTH}allow_anonymous = true"));
        let mut broker = setup.users(&["ann", "bob"], ACL).start();
        subscribe_and_leave(&broker, "device", "t", 1);
        broker.log_in("ops").publish("t", "before", 1);
        expect_refusal(&broker, &device(version, "ann"));

        broker.set_config(AUTH);
        broker.restart();
        broker.log_in("ops").publish("t", "between", 1);
        let mut ann = broker.connect(&device(version, "ann"));
        ann.expect(["before", "between"]);
        broker.restart();
        expect_refusal(&broker, &device(version, "bob"));
    }
}

#[test]
fn a_removed_user_who_is_owed_nothing_gives_up_the_id_but_not_the_session() {
    for filter in ["t", "$share/g/t", "$replay/latest/t"] {
        let broker = orphaned(filter, &[]);
        let mut bob = broker.connect(&device(V5, "bob"));
        assert!(!bob.accepted.session_present);
        broker.log_in("ops").publish("t", "not for bob", 1);
        bob.expect_silence();
    }
}

#[test]
fn a_removed_user_who_is_owed_a_message_keeps_the_id_until_the_session_is_deleted() {
    for filter in ["t", "$share/g/t", "$replay/latest/t"] {
        let broker = orphaned(filter, &["owed"]);
        let clean = Connect {
            clean_start: true,
            ..device(V5, "bob")
        };
        expect_refusal(&broker, &clean);
        broker.wait_for_log(&["device", "session/delete"]);
        let request = json!({"clientId": "device"});
        let reply = broker.log_in("ops").request("session/delete", request);
        assert_eq!(reply["deleted"], true);
        broker.connect(&clean).expect_silence();
    }
}
