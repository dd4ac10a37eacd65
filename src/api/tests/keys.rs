use serde_json::json;

use super::{DAY_MS, Rig, column};
use crate::config::Limits;

#[test]
fn every_write_and_deletion_adds_one_to_the_version() {
    let mut rig = Rig::new();
    assert_eq!(
        rig.ask_text("kv/get", r#"{"key":"k"}"#),
        r#"{"ok":true,"key":"k","exists":false,"version":0}"#
    );
    assert_eq!(
        rig.ask_text("kv/set", r#"{"key":"k","value":124}"#),
        r#"{"ok":true,"key":"k","exists":true,"version":1,"value":124}"#
    );
    assert_eq!(rig.set("k", json!(124))["version"], 2);
    let deleted = json!({"ok": true, "key": "k", "exists": false, "version": 3});
    assert_eq!(rig.ok("kv/delete", json!({"key": "k"})), deleted);
    assert_eq!(rig.ok("kv/delete", json!({"key": "k"})), deleted);
    assert_eq!(
        rig.set("k", json!(null)),
        json!({"ok": true, "key": "k", "exists": true, "version": 4, "value": null})
    );

    let payloads: Vec<_> = rig
        .messages()
        .into_iter()
        .map(|(_, payload)| payload)
        .collect();
    assert_eq!(payloads.len(), 4);
    assert_eq!(
        payloads[1..3],
        [r#"{"key":"k","exists":true,"version":2,"value":124}"#, ""]
    );
}

#[test]
fn if_version_must_match_and_zero_matches_any_absent_key() {
    let mut rig = Rig::new();
    let set_if = |version: u64| json!({"key": "k", "value": 1, "ifVersion": version});
    rig.fails("conflict", "kv/set", set_if(1));
    rig.ok("kv/set", set_if(0));
    rig.fails("conflict", "kv/set", set_if(0));
    rig.fails("conflict", "kv/merge", set_if(2));
    rig.fails("conflict", "kv/delete", json!({"key": "k", "ifVersion": 2}));
    rig.ok("kv/delete", json!({"key": "k", "ifVersion": 1}));
    assert_eq!(rig.ok("kv/set", set_if(0))["version"], 3);
    rig.ok("kv/delete", json!({"key": "k"}));
    assert_eq!(rig.ok("kv/set", set_if(4))["version"], 5);
}

#[test]
fn a_forgotten_key_reads_as_new_but_never_repeats_a_version() {
    let mut rig = Rig::new();
    rig.set("k", json!(1));
    rig.ok("kv/delete", json!({"key": "k"}));
    rig.pass(DAY_MS - 1);
    assert_eq!(rig.get("k")["version"], 2);
    rig.pass(1);
    rig.restart(0);
    assert_eq!(rig.get("k")["version"], 0);
    assert_eq!(rig.set("k", json!(1))["version"], 3);
    assert_eq!(rig.store.next_deadline(), None);
}

#[test]
fn values_come_back_as_they_were_spelled() {
    let mut rig = Rig::new();
    let sent = r#"{ "z": 1.50, "a": [1E400, -0, 12345678901234567890123], "s": "a \" \u00e9\ud800 ]",
                   "$serde_json::private::Number": "1" }"#;
    let kept = r#"{"z":1.50,"a":[1E400,-0,12345678901234567890123],"s":"a \" \u00e9\ud800 ]","$serde_json::private::Number":"1""#;
    assert!(
        rig.ask_text("kv/set", &format!(r#"{{"key":"k","value":{sent}}}"#))
            .contains(kept)
    );
    let merged = rig.ask_text("kv/merge", r#"{"key":"k","value":{"new":1e2}}"#);
    assert!(
        merged.ends_with(&format!(r#"{kept},"new":1e2}}}}"#)),
        "{merged}"
    );
}

#[test]
fn merging_follows_the_merge_patch_rules() {
    let cases = [
        (
            r#"{"a":1,"b":2,"c":3}"#,
            r#"{"b":null,"a":[],"d":{}}"#,
            r#"{"a":[],"c":3,"d":{}}"#,
        ),
        (
            r#"{"a":{"x":1,"y":2}}"#,
            r#"{"a":{"x":null,"z":{"n":null}}}"#,
            r#"{"a":{"y":2,"z":{}}}"#,
        ),
        (
            r#"{"kept":null}"#,
            r#"{"list":[null,{"n":null}]}"#,
            r#"{"kept":null,"list":[null,{"n":null}]}"#,
        ),
        (r#"{"é":1}"#, r#"{"\u00e9":2}"#, r#"{"é":2}"#),
        (r#"{"a":1,"a":2}"#, r#"{"a":null}"#, "{}"),
        ("[1]", r#"{"a":"}"}"#, r#"{"a":"}"}"#),
        (r#"{"a":1}"#, "null", "null"),
        (r#"{"a":1}"#, r#""text""#, r#""text""#),
    ];
    for (target, patch, result) in cases {
        let mut rig = Rig::new();
        rig.ask_text("kv/set", &format!(r#"{{"key":"k","value":{target}}}"#));
        let reply = rig.ask_text("kv/merge", &format!(r#"{{"key":"k","value":{patch}}}"#));
        assert_eq!(
            reply,
            format!(r#"{{"ok":true,"key":"k","exists":true,"version":2,"value":{result}}}"#)
        );
    }
    let absent = Rig::new().ok(
        "kv/merge",
        json!({"key": "k", "value": {"a": 1, "b": null}}),
    );
    assert_eq!(absent["value"], json!({"a": 1}));
}

#[test]
fn a_merge_cannot_grow_a_value_past_the_limit() {
    let mut rig = Rig::new();
    rig.set("k", json!({"a": "x".repeat(600_000)}));
    rig.fails(
        "too-large",
        "kv/merge",
        json!({"key": "k", "value": {"b": "x".repeat(600_000)}}),
    );
    assert_eq!(rig.get("k")["version"], 1);
}

#[test]
fn adding_needs_an_integer_and_room_for_the_sum() {
    let mut rig = Rig::new();
    assert_eq!(rig.ok("kv/add", json!({"key": "n", "by": -2}))["value"], -2);
    assert_eq!(
        rig.ok("kv/add", json!({"key": "n", "by": i64::MAX}))["value"],
        i64::MAX - 2
    );
    rig.fails("conflict", "kv/add", json!({"key": "n", "by": 3}));
    for value in [json!("1"), json!(1.5), json!(null), json!(u64::MAX)] {
        rig.set("n", value);
        rig.fails("conflict", "kv/add", json!({"key": "n", "by": 1}));
    }
}

#[test]
fn lists_page_through_existing_keys_in_byte_order() {
    let mut rig = Rig::new();
    for key in ["a/é", "a/2", "a/10", "a/gone", "a", "b", " "] {
        rig.set(key, json!(0));
    }
    rig.ok("kv/delete", json!({"key": "a/gone"}));
    rig.ok("service/register", json!({"service": "s"}));
    let mut list = |request| {
        let reply = rig.ok("kv/list", request);
        (column(&reply["entries"], "key"), reply["more"] == true)
    };
    assert_eq!(
        list(json!({})),
        (json!([" ", "a", "a/10", "a/2", "a/é", "b"]), false)
    );
    assert_eq!(
        list(json!({"prefix": "a/", "limit": 2})),
        (json!(["a/10", "a/2"]), true)
    );
    assert_eq!(
        list(json!({"prefix": "a/", "limit": 1, "after": "a/2"})),
        (json!(["a/é"]), false)
    );
    assert_eq!(
        list(json!({"prefix": "b", "after": "a"})),
        (json!(["b"]), false)
    );
    assert_eq!(
        list(json!({"prefix": "a", "after": "c"})),
        (json!([]), false)
    );
}

#[test]
fn a_list_stops_at_four_mebibytes() {
    let mut rig = Rig::new();
    for key in ["a", "b", "c", "d", "e"] {
        rig.set(key, json!("x".repeat(1_000_000)));
    }
    let reply = rig.ok("kv/list", json!({}));
    assert_eq!(
        (column(&reply["entries"], "key"), &reply["more"]),
        (json!(["a", "b", "c", "d"]), &json!(true))
    );
}

#[test]
fn a_wait_on_a_revision_is_over_only_for_changes_under_its_prefix() {
    let mut rig = Rig::new();
    rig.set("a/1", json!(0));
    let wait = json!({"prefix": "a/", "waitRevision": rig.ok("kv/list", json!({}))["revision"]});
    rig.set("b", json!(0));
    assert!(!rig.is_ready("kv/list", wait.clone()));
    rig.ok("kv/delete", json!({"key": "a/1"}));
    assert!(rig.is_ready("kv/list", wait.clone()));
    rig.pass(DAY_MS);
    assert!(
        rig.is_ready("kv/list", wait),
        "the deletion was forgotten, but not missed"
    );
    let revision = &rig.ok("kv/list", json!({}))["revision"];
    assert!(!rig.is_ready("kv/list", json!({"waitRevision": revision})));
}

#[test]
fn a_full_store_refuses_growth_and_nothing_else() {
    let mut rig = Rig::with_limits(&Limits {
        max_keys: 2,
        max_key_bytes: 100,
        ..Limits::default()
    });
    rig.set("a", json!(1));
    rig.set("b", json!(1));
    assert!(
        rig.fails("limit", "kv/set", json!({"key": "c", "value": 1}))
            .contains("max_keys")
    );
    assert!(
        rig.fails(
            "limit",
            "kv/set",
            json!({"key": "a", "value": "x".repeat(99)})
        )
        .contains("max_key_bytes")
    );
    assert_eq!(rig.set("a", json!(2))["version"], 2);
    rig.ok("kv/delete", json!({"key": "b"}));
    rig.set("c", json!(1));
}

#[test]
fn deleted_keys_are_bounded_too() {
    let mut rig = Rig::with_limits(&Limits {
        max_keys: 2,
        ..Limits::default()
    });
    for key in ["a", "b", "c"] {
        rig.set(key, json!(1));
        rig.ok("kv/delete", json!({"key": key}));
        rig.pass(1);
    }
    assert_eq!([&rig.get("a")["version"], &rig.get("b")["version"]], [0, 2]);
    assert_eq!(rig.set("a", json!(1))["version"], 3);
}

#[test]
fn a_wait_on_an_old_revision_is_judged_as_exactly_as_one_on_a_recent_one() {
    let mut rig = Rig::new();
    rig.set("quiet", json!(0));
    rig.set("deleted", json!(0));
    rig.ok("kv/delete", json!({"key": "deleted"}));
    let steps = vec![json!({"op": "kv/add", "key": "busy", "by": 1}); 100];
    for _ in 0..45 {
        rig.ok("txn", json!({"then": steps}));
        for (prefix, revision, is_ready) in [
            ("quiet", 0, true),
            ("quiet", 1, false),
            ("deleted", 2, true),
            ("deleted", 3, false),
        ] {
            assert_eq!(
                rig.is_ready(
                    "kv/list",
                    json!({"prefix": prefix, "waitRevision": revision})
                ),
                is_ready
            );
        }
    }
}
