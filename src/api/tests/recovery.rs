//! Whatever happens, the log holds exactly what memory does, and a failure changes neither.

use fastrand::Rng;
use serde_json::{Value, json};

use super::{DAY_MS, Rig};
use crate::config::Limits;
use crate::log::codec::Malformed;
use crate::store::{Key, Store};

const KEYS: [&str; 8] = [
    "0",
    "1",
    "2",
    "$rooms/0",
    "$rooms/1",
    "$rooms/2",
    "$services/s/a",
    "$services/s/b",
];

fn dump(store: &Store) -> String {
    let entries = KEYS.map(|key| format!("{:?}", store.entry(&Key::readable(key).unwrap())));
    format!(
        "{entries:#?} {:?} {:?} {}",
        store.next_deadline(),
        store.usage(),
        store.revision()
    )
}

fn key_step(rng: &mut Rng) -> (&'static str, Value) {
    let key = rng.u8(..3);
    match rng.u8(..6) {
        0 => (
            "kv/set",
            json!({"key": key, "value": rng.u8(..), "expire": rng.u8(1..5)}),
        ),
        1 => (
            "kv/set",
            json!({"key": key, "value": 0, "ephemeral": true, "grace": rng.u8(..3)}),
        ),
        2 => (
            "kv/set",
            json!({"key": key, "value": "text", "ifVersion": 0}),
        ),
        3 => ("kv/merge", json!({"key": key, "value": {"n": rng.u8(..)}})),
        4 => ("kv/add", json!({"key": key, "by": 1})),
        _ => ("kv/delete", json!({"key": key})),
    }
}

fn request(rng: &mut Rng) -> (&'static str, Value) {
    let id = rng.u8(..3);
    match rng.u8(..9) {
        0 => (
            "service/register",
            json!({"service": "s", "grace": rng.u8(..3)}),
        ),
        1 => ("service/register", json!({"service": "s", "expire": 3})),
        2 => (
            "room/create",
            json!({"id": id, "serial": 1, "service": "s", "activateWithin": 2}),
        ),
        3 => ("room/activate", json!({"id": id, "serial": 1})),
        4 | 5 => {
            let as_step = |(op, mut step): (&str, Value)| {
                step["op"] = json!(op);
                step
            };
            (
                "txn",
                json!({"then": Value::from_iter((0..3).map(|_| as_step(key_step(rng))))}),
            )
        }
        _ => key_step(rng),
    }
}

#[test]
fn the_rows_rebuild_the_store_after_any_history() {
    for seed in 0..20 {
        let mut rng = Rng::with_seed(seed);
        let mut rig = Rig::with_limits(&Limits {
            max_keys: 5,
            ..Limits::default()
        });
        let mut failures = 0;
        for _ in 0..200 {
            let client_id = if rng.bool() { "a" } else { "b" };
            match rng.u8(..40) {
                0 => rig.pass(DAY_MS),
                1..=4 => rig.pass(rng.u64(..2000)),
                5..=8 => rig.disconnect(client_id),
                _ => {
                    rig.reconnect(client_id);
                    rig.client_id = Some(client_id);
                    let before = dump(&rig.store);
                    let (op, request) = request(&mut rng);
                    if rig.ask(op, request)["ok"] == false {
                        failures += 1;
                        assert_eq!(dump(&rig.store), before, "seed {seed}");
                    }
                }
            }
            assert_eq!(dump(&rig.twin), dump(&rig.store), "seed {seed}");
        }
        assert!(failures > 0);
    }
}

#[test]
fn the_stored_form_of_a_key_is_fixed() {
    let mut rig = Rig::new();
    rig.store
        .restore(
            33,
            b"$kv/k",
            Some(b"\x07\x05\x03\x90\x4e\xe8\x07\x02me\x03ann\x00[1]"),
        )
        .unwrap();
    let entry = json!({
        "ok": true, "key": "k", "exists": true, "version": 5, "value": [1],
        "expiresAt": "1970-01-01T00:00:01.000Z", "owner": "me",
    });
    assert_eq!(rig.get("k"), entry);
    assert_eq!(
        (rig.store.revision(), rig.store.next_deadline()),
        (7, Some(10_000))
    );
    assert_eq!(
        rig.store.restore(33, b"$kv/k", Some(b"\x07\x05\x01")),
        Err(Malformed)
    );
    assert_eq!(rig.store.restore(59, b"", None), Err(Malformed));
}
