//! Requests under an ACL.

use std::fs;
use std::io::Write;
use std::process::Stdio;

use serde_json::json;

use crate::support::{Broker, Client, Connect, Reason, Setup, V5, caddis, message};
use crate::{code, column, exists, expect_no_reply, ok, set};

const CONFIG: &str = "[auth]\npassword_file = \"passwd\"\nacl_file = \"acl\"\nadmins = [\"ops\"]";
const FOR_ALL: &str = "pattern readwrite reply/#\npattern readwrite $marker/#\n";
const PASSWORD: &str = "sesame";

/// A broker whose users are ann, bob and the admin ops.
fn broker_with(acl: &str) -> Broker {
    let setup = Setup::new(CONFIG).file("acl", format!("{FOR_ALL}{acl}"));
    for user in ["ann", "bob", "ops"] {
        let mut passwd = caddis();
        passwd
            .arg("passwd")
            .arg(setup.path("passwd"))
            .args([user, "--iterations", "1"]);
        let mut passwd = passwd
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        writeln!(passwd.stdin.take().unwrap(), "{PASSWORD}").unwrap();
        assert!(passwd.wait().unwrap().success());
    }
    setup.start()
}

fn log_in(broker: &Broker, user: &str) -> Client {
    let (user_name, password) = (Some(user), Some(PASSWORD.as_bytes()));
    broker.connect(&Connect {
        user_name,
        password,
        ..Connect::new(V5, user)
    })
}

#[test]
fn one_acl_judges_requests_over_mqtt_and_http_and_refusals_are_logged() {
    let broker = broker_with("pattern readwrite $kv/devices/%u/#");
    let mut ann = log_in(&broker, "ann");
    set(&mut ann, "devices/ann/state", 1);
    assert_eq!(
        code(&ann.request("kv/get", json!({"key": "devices/bob/state"}))),
        "forbidden"
    );
    broker.wait_for_log(&[
        "refused",
        "ann",
        "$request/kv/get",
        "no right to read",
        "$kv/devices/bob/state",
    ]);

    let path = "/v1/kv/keys/devices/ann/state";
    assert_eq!(broker.http().get(path).status, 401);
    assert_eq!(broker.http().login("ann", PASSWORD).get(path).status, 200);
    assert_eq!(
        broker
            .http()
            .login("bob", PASSWORD)
            .send("PUT", path, "2")
            .status,
        403
    );
    broker.wait_for_log(&[
        "refused",
        "bob",
        "no right to write",
        "$kv/devices/ann/state",
    ]);
}

#[test]
fn a_reply_reaches_only_the_user_who_asked() {
    let broker = broker_with("user ann\ntopic readwrite $kv/#");
    let mut others = ["bob", "ops"].map(|user| log_in(&broker, user));
    others
        .iter_mut()
        .for_each(|other| other.subscribe("reply/#", 1));
    others[0].subscribe("$share/group/reply/#", 1);
    let mut ann = log_in(&broker, "ann");
    set(&mut ann, "secret", 1);
    others.iter_mut().for_each(Client::expect_silence);

    let request = r#"{"key":"k","value":1,"replyTo":"not/granted"}"#;
    assert_eq!(
        ann.try_publish(message("$request/kv/set", request, 1))
            .reason,
        Reason::NOT_AUTHORIZED
    );
    assert!(!exists(&mut ann, "k"));
}

#[test]
fn waiters_on_one_list_each_get_only_what_they_may_read() {
    let broker = broker_with("pattern read $kv/%u");
    let [mut ann, mut bob, mut ops] = ["ann", "bob", "ops"].map(|user| log_in(&broker, user));
    for client in [&mut ops, &mut ann, &mut bob] {
        client.send_request("kv/list", json!({"waitRevision": 0}));
    }
    let steps = ["ann", "other"].map(|key| json!({"op": "kv/set", "key": key, "value": 1}));
    ok(broker
        .http()
        .login("ops", PASSWORD)
        .request("txn", json!({"then": steps})));
    assert_eq!(
        column(&ops.response()["entries"], "key"),
        json!(["ann", "other"])
    );
    assert_eq!(column(&ann.response()["entries"], "key"), json!(["ann"]));
    expect_no_reply(&mut bob);
    let history = ann.request("history/read", json!({"filter": "$kv/#"}));
    assert_eq!(column(&history["messages"], "topic"), json!(["$kv/ann"]));
}

#[test]
fn a_wait_ends_when_its_right_is_withdrawn() {
    let broker = broker_with("user ann\ntopic read $kv/#");
    let mut ann = log_in(&broker, "ann");
    for key in ["kept", "withdrawn"] {
        ann.send_request(
            "kv/get",
            json!({"key": key, "waitVersion": 0, "requestId": key}),
        );
    }
    ann.send_request("kv/list", json!({"prefix": "withdrawn", "waitRevision": 0}));
    let http = broker.http().login("ann", PASSWORD);
    let over_http = std::thread::spawn(move || http.get("/v1/kv/keys/withdrawn?waitVersion=0"));
    let admin = broker.http().login("ops", PASSWORD);
    crate::await_waits(&admin, 4);

    let replacement = broker.path("acl.new");
    fs::write(
        &replacement,
        format!("{FOR_ALL}user ann\ntopic read $kv/kept"),
    )
    .unwrap();
    fs::rename(replacement, broker.path("acl")).unwrap();
    broker.reload();
    let reply = ann.response();
    assert_eq!(
        (code(&reply), &reply["requestId"]),
        ("forbidden", &json!("withdrawn"))
    );
    assert_eq!(over_http.join().unwrap().status, 403);

    for key in ["withdrawn", "kept"] {
        ok(admin.request("kv/set", json!({"key": key, "value": 1})));
    }
    assert_eq!(ann.response()["key"], "kept");
}

#[test]
fn other_sessions_and_groups_are_for_admins() {
    let broker = broker_with("user ann\ntopic deny secret/#\ntopic read #");
    let [mut ann, mut ops] = ["ann", "ops"].map(|user| log_in(&broker, user));
    ann.subscribe("$share/pool/$replay/latest/jobs", 1);
    ok(ann.request("session/get", json!({"clientId": "ann"})));
    assert_eq!(
        code(&ann.request(
            "session/seek",
            json!({"filter": "secret/#", "from": "earliest"})
        )),
        "forbidden"
    );
    for (op, request) in [
        ("session/get", json!({"clientId": "ops"})),
        ("session/list", json!({})),
        (
            "session/seek",
            json!({"clientId": "ops", "filter": "t", "from": "latest"}),
        ),
        (
            "session/seek",
            json!({"clientId": "ann", "filter": "$share/pool/jobs", "from": "latest"}),
        ),
        ("session/delete", json!({"clientId": "nobody"})),
    ] {
        assert_eq!(code(&ann.request(op, request.clone())), "forbidden", "{op}");
        ok(ops.request(op, request));
    }
}
