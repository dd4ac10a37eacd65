use proptest::prelude::*;
use serde_json::{Value, json};

use super::Rig;
use crate::api::{OPS, Request};
use crate::store::Code;

#[test]
fn bad_input_is_refused_by_the_name_of_its_field() {
    let cases = [
        ("kv/get", "{}", "key is required"),
        ("kv/get", r#"{"kye":"k"}"#, r#"unexpected field "kye""#),
        ("kv/get", r#"{"key":"a","key":"b"}"#, "key is given twice"),
        ("kv/get", r#"{"key":""}"#, "key cannot be empty"),
        ("kv/get", r#"{"key":"a/+"}"#, "key cannot hold + or #"),
        ("kv/get", r#"{"key":"a\n"}"#, "key cannot hold a control"),
        ("kv/get", r#"{"key":"\uffff"}"#, "key cannot hold a control"),
        ("kv/get", r#"{"key":"$SYS/x"}"#, "key cannot start with $"),
        (
            "kv/get",
            r#"{"key":"$services/chat"}"#,
            "key must name both",
        ),
        ("kv/get", r#"{"key":1.5}"#, "key must be a string"),
        (
            "kv/get",
            r#"{"key":"k","waitVersion":-1}"#,
            "waitVersion must be",
        ),
        (
            "kv/get",
            r#"{"key":"k","waitVersion":18446744073709551616}"#,
            "waitVersion must be",
        ),
        (
            "kv/get",
            r#"{"key":"k","waitTimeout":3600.5}"#,
            "waitTimeout must be",
        ),
        (
            "kv/get",
            r#"{"key":"k","waitTimeout":"NaN"}"#,
            "waitTimeout must be",
        ),
        (
            "kv/get",
            r#"{"key":"k","replyTo":5}"#,
            "replyTo must be a string",
        ),
        ("kv/get", r#"["key"]"#, "the request is not a JSON object"),
        (
            "kv/get",
            r#"{"key":"k"} x"#,
            "the request is not a JSON object: trailing",
        ),
        ("kv/set", r#"{"key":"k"}"#, "value is required"),
        (
            "kv/set",
            r#"{"key":"$rooms/1","value":1}"#,
            "key cannot start with $",
        ),
        (
            "kv/set",
            r#"{"key":"k","value":1,"expire":0}"#,
            "expire must be more than 0",
        ),
        (
            "kv/set",
            r#"{"key":"k","value":1,"expire":1e30}"#,
            "expire must be",
        ),
        (
            "kv/set",
            r#"{"key":"k","value":1,"grace":1}"#,
            "grace needs",
        ),
        (
            "kv/set",
            r#"{"key":"k","value":1,"ephemeral":"yes"}"#,
            "ephemeral must be true or false",
        ),
        (
            "kv/add",
            r#"{"key":"k","by":0.5}"#,
            "by must be a whole number",
        ),
        (
            "kv/list",
            r#"{"limit":0}"#,
            "limit must be a whole number from 1 to 10000",
        ),
        ("kv/list", r#"{"limit":10001}"#, "limit must be"),
        ("kv/list", r#"{"prefix":"a/#"}"#, "prefix cannot hold"),
        ("txn", r#"{"if":{}}"#, "if must be a list"),
        ("txn", r#"{"if":[1]}"#, "if[0]: must be a JSON object"),
        (
            "txn",
            r#"{"if":[{"key":"k"}]}"#,
            "if[0]: a condition needs exactly one",
        ),
        (
            "txn",
            r#"{"if":[{"key":"k","exists":true,"equals":1}]}"#,
            "if[0]: a condition needs exactly one",
        ),
        (
            "txn",
            r#"{"if":[{"key":"k","exists":true,"field":"f"}]}"#,
            "if[0]: field needs",
        ),
        ("txn", r#"{"else":[{"op":"txn"}]}"#, "else[0]: op must be"),
        (
            "txn",
            r#"{"then":[{"op":"kv/get","key":"k","waitVersion":1}]}"#,
            "then[0]: a step cannot wait",
        ),
        (
            "txn",
            r#"{"then":[{"op":"kv/list","replyTo":"r"}]}"#,
            r#"then[0]: unexpected field "replyTo""#,
        ),
        (
            "publish",
            r#"{"topic":"a/#","payload":""}"#,
            "topic is not valid",
        ),
        ("publish", r#"{"topic":"t"}"#, "publish needs exactly one"),
        (
            "publish",
            r#"{"topic":"t","payload":{}}"#,
            "payload must be a string",
        ),
        (
            "publish",
            r#"{"topic":"t","payloadBase64":"*"}"#,
            "payloadBase64 is not base64",
        ),
        (
            "publish",
            r#"{"topic":"t","payload":"","qos":3}"#,
            "qos must be",
        ),
        ("history/read", r#"{"filter":"a#"}"#, "filter is not valid"),
        (
            "service/register",
            r#"{"service":"a/b"}"#,
            "service cannot hold /",
        ),
        (
            "service/register",
            r#"{"service":"s","expire":1,"grace":1}"#,
            "grace is for",
        ),
        (
            "room/create",
            r#"{"id":1,"serial":"s"}"#,
            "server or service is required",
        ),
        (
            "room/delete",
            r#"{"id":1,"serial":"s","state":"gone"}"#,
            "state must be",
        ),
    ];
    for (op, request, expected) in cases {
        let error = Request::parse(op, request.as_bytes()).action.unwrap_err();
        assert_eq!(error.code, Code::BadRequest, "{request}");
        assert!(error.message.starts_with(expected), "{request}: {error}");
    }
}

#[test]
fn keys_and_values_are_taken_up_to_their_limits() {
    let mut rig = Rig::new();
    rig.set(&"k".repeat(1024), json!("x".repeat((1 << 20) - 2)));
    rig.fails("bad-request", "kv/get", json!({"key": "k".repeat(1025)}));
    rig.fails(
        "too-large",
        "kv/set",
        json!({"key": "k", "value": "x".repeat((1 << 20) - 1)}),
    );
    let nested = |depth| {
        format!(
            r#"{{"key":"k","value":{}"[["{}}}"#,
            "[".repeat(depth),
            "]".repeat(depth)
        )
    };
    assert!(rig.ask_text("kv/set", &nested(64)).contains(r#""ok":true"#));
    for depth in [65, 100_000] {
        assert!(rig.ask_text("kv/set", &nested(depth)).contains("too-large"));
    }
}

#[test]
fn numbers_may_be_strings_and_names_may_be_numbers_but_values_stay() {
    let mut rig = Rig::new();
    let entry = rig.ok(
        "kv/set",
        json!({"key": 1004, "value": "4", "ifVersion": "0", "expire": "0.25", "grace": null}),
    );
    assert_eq!(
        (&entry["key"], &entry["value"]),
        (&json!("1004"), &json!("4"))
    );
    assert_eq!(entry["expiresAt"], "2026-12-25T10:00:00.250Z");
    for payload in ["", " \r\n", "\u{FEFF}{}\r\n"] {
        assert!(rig.ask_text("kv/list", payload).contains("1004"));
    }
}

#[test]
fn a_refusal_still_carries_the_request_id_and_finds_the_reply_topic() {
    let mut rig = Rig::new();
    let unknown = rig.ask("kv/nope", json!({"requestId": {"n": [1]}}));
    assert_eq!(
        (&unknown["error"]["code"], &unknown["requestId"]),
        (&json!("not-found"), &json!({"n": [1]}))
    );
    assert!(
        rig.ask_text("kv/list", r#"{"requestId":null}"#)
            .ends_with(r#","requestId":null}"#)
    );

    let noise: String = (0..1000).map(|n| format!(r#""field{n}":0,"#)).collect();
    let request = Request::parse("kv/get", format!(r#"{{{noise}"replyTo":"me"}}"#).as_bytes());
    assert_eq!(request.reply_to, Some(Ok("me".to_owned())));
    assert!(request.action.unwrap_err().message.contains("field0"));
}

#[test]
fn the_publish_op_keeps_out_of_the_brokers_topics() {
    for topic in ["$request/kv/set", "$kv/k", "$SYS/x", "$replay/earliest/t"] {
        Rig::new().fails(
            "forbidden",
            "publish",
            json!({"topic": topic, "payload": ""}),
        );
    }
}

fn any_json() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        r#"[a1é"\\\]}, /$\n]{0,4}"#.prop_map(Value::from),
    ];
    leaf.prop_recursive(3, 12, 3, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::vec((r#"[ab"]"#, inner), 0..3).prop_map(Value::from_iter),
        ]
    })
}

/// The algorithm as RFC 7396 describes it.
fn merge_patch(target: Value, patch: &Value) -> Value {
    let Value::Object(patch) = patch else {
        return patch.clone();
    };
    let mut members = target.as_object().cloned().unwrap_or_default();
    for (name, change) in patch {
        let old = members.remove(name).unwrap_or_default();
        if !change.is_null() {
            members.insert(name.clone(), merge_patch(old, change));
        }
    }
    members.into()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(4), ..ProptestConfig::default() })]

    #[test]
    fn any_value_in_any_field_is_parsed_or_refused(spec in prop::sample::select(OPS.iter().collect::<Vec<_>>()), values in prop::collection::vec(any_json(), 6)) {
        let request: Value = spec.fields().iter().copied().zip(values).collect();
        if let Err(error) = Request::parse(spec.name, request.to_string().as_bytes()).action {
            prop_assert!(!error.message.contains("unexpected field") || spec.name == "txn", "{error}");
            prop_assert!(matches!(error.code, Code::BadRequest | Code::Forbidden), "{error}");
        }
    }

    #[test]
    fn storing_and_merging_agree_with_a_tree_of_values(target in any_json(), patch in any_json()) {
        let mut rig = Rig::new();
        rig.ask_text("kv/set", &format!("{:#}", json!({"key": "k", "value": target})));
        prop_assert_eq!(&rig.get("k")["value"], &target);
        let merged = merge_patch(target, &patch);
        prop_assert_eq!(&rig.ok("kv/merge", json!({"key": "k", "value": patch}))["value"], &merged);
        prop_assert_eq!(&rig.ok("txn", json!({"if": [{"key": "k", "equals": merged}]}))["succeeded"], true);
    }
}

#[test]
fn the_manual_lists_every_op_with_every_field() {
    let manual = [
        include_str!("../../../docs/requests.md"),
        include_str!("../../../docs/scripts.md"),
        include_str!("../../../docs/groups.md"),
        include_str!("../../../docs/users.md"),
        include_str!("../../../docs/cluster.md"),
    ]
    .concat();
    for spec in OPS {
        let has_field = |row: &str, field| {
            row.contains(&format!("`{field}`")) || row.contains(&format!("`{field}?`"))
        };
        let mut rows = manual
            .lines()
            .filter(|row| row.starts_with(&format!("| `{}`", spec.name)));
        assert!(
            rows.any(|row| spec.fields().iter().all(|field| has_field(row, field))),
            "{}",
            spec.name
        );
    }
}
