use serde_json::json;

use super::Rig;

fn with_ephemeral_keys() -> Rig {
    let mut rig = Rig::new();
    rig.ok(
        "kv/set",
        json!({"key": "now", "value": 1, "ephemeral": true}),
    );
    rig.ok(
        "kv/set",
        json!({"key": "later", "value": 1, "ephemeral": true, "grace": 60}),
    );
    rig
}

#[test]
fn a_key_expires_at_its_deadline_across_a_restart() {
    let mut rig = Rig::new();
    let entry = rig.ok("kv/set", json!({"key": "k", "value": 1, "expire": 1.5}));
    assert_eq!(entry["expiresAt"], "2026-12-25T10:00:01.500Z");
    rig.pass(1499);
    rig.restart(30_000);
    assert!(rig.exists("k"));
    rig.pass(1);
    assert_eq!(
        rig.get("k"),
        json!({"ok": true, "key": "k", "exists": false, "version": 2})
    );
    assert_eq!(rig.messages()[1], ("$kv/k".to_owned(), String::new()));
}

#[test]
fn set_replaces_expiry_and_owner_while_merge_and_add_keep_them() {
    let mut rig = Rig::new();
    let first = rig.ok(
        "kv/set",
        json!({"key": "k", "value": 1, "expire": 10, "ephemeral": true}),
    );
    rig.pass(1000);
    rig.client_id = Some("other");
    for kept in [
        rig.ok("kv/add", json!({"key": "k", "by": 1})),
        rig.ok("kv/merge", json!({"key": "k", "value": 5})),
    ] {
        assert_eq!(
            (&kept["expiresAt"], &kept["owner"]),
            (&first["expiresAt"], &json!("me"))
        );
    }
    rig.set("k", json!(1));
    rig.disconnect("me");
    rig.pass(10_000);
    assert_eq!(
        rig.get("k"),
        json!({"ok": true, "key": "k", "exists": true, "version": 4, "value": 1})
    );
}

#[test]
fn each_ephemeral_key_goes_after_its_own_grace() {
    let mut rig = with_ephemeral_keys();
    rig.disconnect("other");
    assert!(rig.exists("now"));
    rig.disconnect("me");
    assert!(!rig.exists("now"));
    rig.pass(59_999);
    assert!(rig.exists("later"));
    rig.pass(1);
    assert!(!rig.exists("later"));
}

#[test]
fn coming_back_within_the_grace_keeps_a_key_and_leaving_starts_it_afresh() {
    let mut rig = with_ephemeral_keys();
    rig.disconnect("me");
    rig.pass(59_000);
    rig.reconnect("me");
    rig.pass(100_000);
    rig.disconnect("me");
    rig.pass(59_000);
    assert_eq!(rig.get("later")["version"], 1);
    rig.now = rig.now.after(1000);
    rig.reconnect("me");
    assert!(
        !rig.exists("later"),
        "a late timer does not lengthen the grace"
    );
}

#[test]
fn after_a_restart_owners_who_were_connected_have_the_restart_grace() {
    let mut rig = with_ephemeral_keys();
    rig.client_id = Some("returns");
    rig.ok(
        "kv/set",
        json!({"key": "kept", "value": 1, "ephemeral": true}),
    );
    rig.restart(30_000);
    rig.pass(29_999);
    rig.reconnect("returns");
    assert!(rig.exists("now"));
    rig.pass(1);
    assert!(!rig.exists("now") && rig.exists("later"));
    rig.pass(30_000);
    assert!(!rig.exists("later") && rig.exists("kept"));
}

#[test]
fn a_restart_does_not_lengthen_a_grace_that_had_begun() {
    let mut rig = with_ephemeral_keys();
    rig.disconnect("me");
    rig.pass(59_000);
    rig.restart(30_000);
    rig.pass(1000);
    assert!(!rig.exists("later"));
}

#[test]
fn only_a_connection_can_own_a_key() {
    let mut rig = Rig::new();
    rig.client_id = None;
    let refusal = rig.fails(
        "bad-request",
        "kv/set",
        json!({"key": "k", "value": 1, "ephemeral": true}),
    );
    assert!(refusal.starts_with("ephemeral"));
    assert!(
        rig.fails(
            "bad-request",
            "service/register",
            json!({"service": "s", "instance": 1})
        )
        .starts_with("expire")
    );
    assert!(
        rig.fails(
            "bad-request",
            "service/register",
            json!({"service": "s", "expire": 1})
        )
        .starts_with("instance")
    );
}
