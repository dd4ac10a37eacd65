//! `client/events`, traces and the log of admin ops, on a broker with users.

use serde_json::{Value, json};

use crate::support::{
    AUTH, Broker, Client, Connect, PASSWORD, Publish, Reason, Setup, V5, V311, Will, durable,
    message,
};
use crate::{column, ok};

fn start() -> Broker {
    let acl = "user ann\ntopic readwrite own/#\ntopic deny other/#\ntopic read $SYS/trace/#\n";
    Setup::new(AUTH).users(&["ann"], acl).start()
}

fn login<'a>(user: &'a str, password: &'a str, connect: Connect<'a>) -> Connect<'a> {
    Connect {
        user_name: Some(user),
        password: Some(password.as_bytes()),
        ..connect
    }
}

fn events(admin: &mut Client, client_id: &str) -> Value {
    ok(admin.request("client/events", json!({"clientId": client_id})))["events"].take()
}

#[test]
fn refusals_are_events_even_for_a_client_that_never_had_a_session() {
    let broker = start();
    let mut ops = broker.log_in("ops");
    let device = || Connect::new(V311, "device");
    (broker.dial().try_connect(&login("ann", "guess", device()))).unwrap_err();
    let mut broken = broker.dial();
    let will = Some(Will {
        topic: "own/#",
        ..Will::default()
    });
    broken.send_connect(&Connect { will, ..device() });
    broken.expect_close();
    let mut ann = broker.connect(&login("ann", PASSWORD, device()));
    ann.publish("other/a", "x", 1);
    ann.try_subscribe("other/#", 1);
    ann.disconnect();

    let events = events(&mut ops, "device");
    assert_eq!(
        column(&events, "event"),
        json!([
            "disconnected",
            "refused",
            "refused",
            "connected",
            "refused",
            "refused"
        ])
    );
    assert_eq!(
        column(&events, "topic"),
        json!([null, "other/#", "other/a", null, null, null])
    );
    assert_eq!(
        column(&events, "user"),
        json!(["ann", "ann", "ann", "ann", null, "ann"])
    );
    for (index, word) in [
        (0, "DISCONNECT"),
        (1, "ACL"),
        (2, "publish"),
        (4, "+"),
        (5, "password"),
    ] {
        assert!(
            events[index]["reason"].as_str().unwrap().contains(word),
            "{events:#}"
        );
        assert!(
            events[index]["address"]
                .as_str()
                .unwrap()
                .starts_with("127.0.0.1:")
        );
    }
}

#[test]
fn a_flood_of_refusals_does_not_hide_why_a_client_was_disconnected() {
    let broker = start();
    let mut ops = broker.log_in("ops");
    let _taken_over = broker.log_in("ann");
    let mut ann = broker.log_in("ann");
    ann.try_publish_all((0..500).map(|_| message("other/a", "x", 1)));
    let events = events(&mut ops, "ann");
    let events = events.as_array().unwrap();
    assert_eq!(events.len(), 32 + 3);
    assert!(
        events[33]["reason"]
            .as_str()
            .unwrap()
            .starts_with("takeover")
    );
}

#[test]
fn sessions_are_searched_by_id_and_user_and_a_disconnected_one_stays() {
    let broker = start();
    let mut ops = broker.log_in("ops");
    let will = Some(Will {
        topic: "own/will",
        payload: b"gone",
        ..Will::default()
    });
    let connect = login(
        "ann",
        PASSWORD,
        Connect {
            will,
            ..durable(V5, "Küche")
        },
    );
    let (mut kitchen, mut ann) = (broker.connect(&connect), broker.log_in("ann"));
    ann.subscribe("own/will", 1);
    let reply = ops.request("session/disconnect", json!({"clientId": "Küche"}));
    assert_eq!(reply["disconnected"], true);
    kitchen.expect_disconnect(Reason::ADMINISTRATIVE_ACTION);
    ann.expect(["gone"]);
    for (query, found) in [
        (json!({"search": "KÜ"}), json!(["Küche"])),
        (json!({"search": "An"}), json!(["Küche", "ann"])),
        (json!({"search": "An", "online": true}), json!(["ann"])),
        (json!({"online": false}), json!(["Küche"])),
    ] {
        let reply = ok(ops.request("session/list", query));
        assert_eq!(column(&reply["sessions"], "clientId"), found);
    }
    assert_eq!(
        ann.request("session/get", json!({}))["session"]["user"],
        "ann"
    );
}

#[test]
fn a_trace_is_for_admins_and_ends_when_its_subscriber_stops_being_one() {
    let mut broker = start();
    let answer = broker.log_in("ann").try_subscribe("$SYS/trace/ops", 0);
    assert_eq!(answer.reason, Reason::NOT_AUTHORIZED);

    broker.log_in("ops").subscribe("$SYS/trace/ann", 0);
    broker.set_config(&AUTH.replace("['ops']", "['ann']"));
    broker.restart();
    let mut former_admin = broker.log_in("ops");
    broker.log_in("ann").ping();
    former_admin.expect_silence();
}

#[test]
fn a_trace_shows_no_credential() {
    let broker = start();
    let mut tracer = broker.log_in("ops");
    tracer.subscribe("$SYS/trace/tool", 0);
    let tool = || Connect::new(V5, "tool");
    (broker.dial().try_connect(&login("ops", "hunter2", tool()))).unwrap_err();
    let mut tool = broker.connect(&login("ops", PASSWORD, tool()));
    let escaped = r#"{"name":"bob","pass\u0077ord":"hunter2"}"#;
    for topic in ["$request/user/set", "", "$request/users/set"] {
        tool.try_publish(Publish {
            alias: Some(1),
            ..message(topic, escaped, 1)
        });
    }
    let reply = tool.request("user/set", json!({"name": "bob", "generatePassword": true}));
    tool.publish("shown", "hello", 0);
    tool.disconnect();

    let mut lines = String::new();
    while !lines.contains("disconnected") {
        lines += tracer.receive().text();
    }
    assert!(
        lines.contains("hello") && lines.contains(r#""code":134"#),
        "{lines}"
    );
    for secret in [PASSWORD, "hunter2", reply["password"].as_str().unwrap()] {
        assert!(
            !lines.contains(secret) && !broker.log().contains(secret),
            "{lines}"
        );
    }
}

#[test]
fn admin_ops_are_logged_with_their_user_and_a_repeated_read_only_once() {
    let broker = start();
    let (mut ops, mut ann) = (broker.log_in("ops"), broker.log_in("ann"));
    ann.request("session/delete", json!({"clientId": "ops"}));
    ann.request("session/get", json!({}));
    for _ in 0..2 {
        ok(ops.request("session/list", json!({})));
        ok(ops.request(
            "session/seek",
            json!({"clientId": "ann", "filter": "own/a", "from": "1h"}),
        ));
    }
    ops.request("script/load", json!({"source": "return 'hunter2'"}));
    ok(ops.request("session/delete", json!({"clientId": "ann"})));
    broker.wait_for_log(&["admin op", "session/delete", r#"user="ops""#, "ann"]);
    let log = broker.log();
    let count = |op| {
        log.lines()
            .filter(|it| it.contains("admin op") && it.contains(op))
            .count()
    };
    assert_eq!(
        [
            "session/list",
            "session/seek",
            "session/delete",
            "session/get"
        ]
        .map(count),
        [1, 2, 1, 0]
    );
    assert!(!log.contains("hunter2"));
}
