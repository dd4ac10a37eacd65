use serde_json::json;

use super::{Rig, column};
use crate::auth::{Identity, Policy, Rights};

fn ann(rules: &str) -> Rights {
    let policy = Policy::with_acl(&format!("user ann\n{rules}"), &[]);
    policy
        .rights(&Identity::Certificate("ann".into()), Some("me"))
        .unwrap()
}

#[test]
fn each_op_needs_exactly_its_documented_rights() {
    let cases = [
        ("kv/get", json!({"key": "k"}), "read"),
        ("kv/get", json!({"key": "$rooms/r"}), "read"),
        (
            "txn",
            json!({"if": [{"key": "k", "exists": false}]}),
            "read",
        ),
        ("room/get", json!({"id": "r"}), "read"),
        (
            "kv/set",
            json!({"key": "k", "value": 1, "ifVersion": 1}),
            "write",
        ),
        ("kv/delete", json!({"key": "absent"}), "write"),
        ("publish", json!({"topic": "t", "payload": ""}), "write"),
        ("service/register", json!({"service": "s"}), "write"),
        ("service/deregister", json!({"service": "absent"}), "write"),
        ("room/delete", json!({"id": "r", "serial": "s"}), "write"),
        ("kv/merge", json!({"key": "k", "value": 1}), "readwrite"),
        ("kv/add", json!({"key": "k", "by": 1}), "readwrite"),
        (
            "room/create",
            json!({"id": "r", "serial": "s", "server": "x"}),
            "readwrite",
        ),
        (
            "room/activate",
            json!({"id": "r", "serial": "s"}),
            "readwrite",
        ),
    ];
    for (op, request, needed) in cases {
        for granted in ["deny", "read", "write", "readwrite"] {
            let mut rig = Rig::new();
            rig.set("k", json!(1));
            rig.ok("service/register", json!({"service": "s"}));
            rig.ok(
                "room/create",
                json!({"id": "r", "serial": "s", "server": "x"}),
            );
            rig.rights = ann(&["#", "$kv/#", "$rooms/#", "$services/#"]
                .map(|f| format!("topic {granted} {f}\n"))
                .concat());
            if granted.contains(needed) {
                rig.ok(op, request.clone());
            } else {
                rig.fails("forbidden", op, request.clone());
            }
        }
    }
}

#[test]
fn a_conflict_tells_nothing_to_one_who_may_not_write() {
    let mut rig = Rig::new();
    rig.set("k", json!("text"));
    rig.rights = ann("topic readwrite #");
    rig.fails(
        "forbidden",
        "kv/set",
        json!({"key": "k", "value": 1, "ifVersion": 9}),
    );
    rig.fails(
        "forbidden",
        "kv/delete",
        json!({"key": "k", "ifVersion": 9}),
    );
    rig.fails("forbidden", "kv/add", json!({"key": "k", "by": 1}));
    rig.fails(
        "forbidden",
        "room/activate",
        json!({"id": "none", "serial": "s"}),
    );
}

#[test]
fn lists_and_waits_know_nothing_of_unreadable_keys() {
    let mut rig = Rig::new();
    for key in ["a", "mine/1", "z"] {
        rig.set(key, json!(1));
    }
    rig.rights = ann("topic read $kv/mine/#");
    let reply = rig.ok("kv/list", json!({"limit": 1}));
    assert_eq!(
        (column(&reply["entries"], "key"), &reply["more"]),
        (json!(["mine/1"]), &json!(false))
    );
    assert!(rig.is_ready("kv/list", json!({"waitRevision": 1})));
    assert!(!rig.is_ready("kv/list", json!({"waitRevision": 2})));
}

#[test]
fn a_list_finds_each_readable_key_once_however_the_grants_overlap() {
    let mut rig = Rig::new();
    for key in [
        "a", "a-", "a/1", "a/1/x", "a/2", "b/1/x", "b/1/y", "c/ann", "c/anna", "d",
    ] {
        rig.set(key, json!(1));
    }
    rig.rights = ann(
        "topic read #\ntopic read $kv/a/1/#\ntopic read $kv/a/#\ntopic deny $kv/a/2\n\
        topic read $kv/b/+/x\npattern read $kv/c/%u",
    );
    for (request, keys) in [
        (json!({}), json!(["a", "a/1", "a/1/x", "b/1/x", "c/ann"])),
        (
            json!({"after": "a/1", "limit": 2}),
            json!(["a/1/x", "b/1/x"]),
        ),
        (json!({"prefix": "a/1/"}), json!(["a/1/x"])),
        (json!({"prefix": "d"}), json!([])),
    ] {
        assert_eq!(column(&rig.ok("kv/list", request)["entries"], "key"), keys);
    }
}

#[test]
fn rooms_are_placed_only_on_readable_instances() {
    let mut rig = Rig::new();
    for instance in [1, 2] {
        rig.ok(
            "service/register",
            json!({"service": "chat", "instance": instance}),
        );
    }
    let create = json!({"id": "r", "serial": "s", "service": "chat"});
    rig.rights = ann("topic readwrite $rooms/#");
    rig.fails("forbidden", "room/create", create.clone());
    rig.rights = ann("topic readwrite $rooms/#\ntopic read $services/chat/2");
    assert_eq!(rig.ok("room/create", create)["room"]["server"], "2");
}

#[test]
fn another_user_with_the_same_client_id_does_not_keep_a_key() {
    let mut rig = Rig::new();
    rig.rights = ann("topic readwrite $kv/#");
    rig.ok(
        "kv/set",
        json!({"key": "k", "value": 1, "ephemeral": true, "grace": 1}),
    );
    rig.disconnect("me");
    rig.rights = Rights::unrestricted();
    rig.reconnect("me");
    rig.pass(1000);
    assert!(!rig.exists("k"));
}
