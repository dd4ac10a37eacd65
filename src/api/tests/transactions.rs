use serde_json::json;

use super::{Rig, column};

#[test]
fn one_branch_runs_and_its_steps_see_each_other() {
    let mut rig = Rig::new();
    let txn = json!({
        "if": [{"key": "n", "exists": false}],
        "then": [
            {"op": "kv/set", "key": "n", "value": 1},
            {"op": "publish", "topic": "events", "payload": "counted"},
            {"op": "kv/add", "key": "n", "by": 2, },
            {"op": "kv/list"},
        ],
        "else": [{"op": "kv/get", "key": "n"}],
    });
    let first = rig.ok("txn", txn.clone());
    assert_eq!(first["succeeded"], true);
    assert_eq!(column(&first["results"][3]["entries"], "value"), json!([3]));
    assert_eq!(first["results"][3]["revision"], rig.store.revision());
    assert_eq!(rig.topics(), ["$kv/n", "events", "$kv/n"]);

    let got = json!({"ok": true, "key": "n", "exists": true, "version": 2, "value": 3});
    assert_eq!(
        rig.ok("txn", txn),
        json!({"ok": true, "succeeded": false, "results": [got]})
    );
    assert_eq!(
        rig.ok("txn", json!({})),
        json!({"ok": true, "succeeded": true, "results": []})
    );
}

#[test]
fn a_failing_step_undoes_those_before_it() {
    let mut rig = Rig::new();
    let before = rig.ok("kv/set", json!({"key": "a", "value": "text", "expire": 5}));
    rig.messages();
    let steps = json!([
        {"op": "kv/delete", "key": "a"},
        {"op": "kv/set", "key": "b", "value": "text", "expire": 1},
        {"op": "publish", "topic": "events", "payload": ""},
        {"op": "kv/add", "key": "b", "by": 1},
    ]);
    assert!(
        rig.fails("conflict", "txn", json!({"then": steps}))
            .starts_with("then[3]: ")
    );
    assert_eq!(rig.get("a"), before);
    assert_eq!(rig.get("b")["version"], 0);
    assert_eq!(rig.store.next_deadline(), Some(rig.now.clock + 5000));
    assert!(rig.messages().is_empty());
}

#[test]
fn conditions_compare_meaning_not_spelling() {
    let mut rig = Rig::new();
    rig.ask_text(
        "kv/set",
        r#"{"key":"k","value":{"n":150,"id":9007199254740993,"zero":0,"s":"é","none":null,"o":{"a":1,"b":[2]}}}"#,
    );
    let cases = [
        ("n", "1.5e2", true),
        ("n", "150.000", true),
        ("n", "15000E-2", true),
        ("n", "15", false),
        ("n", "-150", false),
        ("n", r#""150""#, false),
        ("id", "9007199254740992", false),
        ("zero", "-0.0", true),
        ("zero", "false", false),
        ("s", r#""\u00e9""#, true),
        ("none", "null", true),
        ("missing", "null", false),
        ("o", r#"{"b":[2.0],"a":1}"#, true),
        ("o", r#"{"a":1}"#, false),
        ("o", r#"{"a":1,"c":[2]}"#, false),
        ("o", r#"{"a":1,"b":[2,2]}"#, false),
    ];
    for (field, value, is_equal) in cases {
        for (test, holds) in [("equals", is_equal), ("notEquals", !is_equal)] {
            let reply = rig.ask_text(
                "txn",
                &format!(r#"{{"if":[{{"key":"k","field":"{field}","{test}":{value}}}]}}"#),
            );
            assert!(
                reply.contains(&format!(r#""succeeded":{holds}"#)),
                "{field} {test} {value}: {reply}"
            );
        }
    }
    let mut holds = |condition| rig.ok("txn", json!({"if": [condition]}))["succeeded"] == true;
    assert!(!holds(json!({"key": "absent", "equals": null})));
    assert!(holds(json!({"key": "absent", "notEquals": null})));
    assert!(holds(json!({"key": "absent", "version": 0})));
    assert!(holds(json!({"key": "k", "version": 1})) && !holds(json!({"key": "k", "version": 0})));
}

#[test]
fn a_transaction_is_bounded_in_items_and_in_bytes() {
    let mut rig = Rig::new();
    let gets = |count| vec![json!({"op": "kv/get", "key": "k"}); count];
    rig.ok("txn", json!({"then": gets(100), "else": gets(28)}));
    rig.fails(
        "too-large",
        "txn",
        json!({"then": gets(100), "else": gets(29)}),
    );
    rig.fails("too-large", "txn", json!({"then": gets(500)}));
    rig.set("k", json!("x".repeat(1_000_000)));
    rig.fails("too-large", "txn", json!({"then": gets(17)}));
}

#[test]
fn a_wait_on_a_lists_revision_sees_the_steps_after_it() {
    let mut rig = Rig::new();
    let set = |key| json!({"op": "kv/set", "key": key, "value": 1});
    let list = json!({"op": "kv/list"});
    let reply = rig.ok("txn", json!({"then": [set("a"), list, set("b"), list]}));
    for (step, has_missed) in [(1, true), (3, false)] {
        let wait = json!({"waitRevision": reply["results"][step]["revision"]});
        assert_eq!(rig.is_ready("kv/list", wait), has_missed);
    }
}
