//! A model of two keys, and the check that a history of ops on them is linearizable.

use fastrand::Rng;
use serde_json::{Value, json};
use stateright::semantics::{ConsistencyTester, LinearizabilityTester, SequentialSpec};

/// An op on one of two keys, or on both.
#[derive(Clone, Copy, Debug)]
pub enum Op {
    Get(usize),
    Set(usize, i64),
    SetIf(usize, i64, u64),
    Add(usize),
    Delete(usize),
    /// A transaction that moves 1 from the first key to the second if the first exists, and
    /// otherwise reads both.
    Transfer,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Entry {
    pub version: u64,
    pub value: Option<i64>,
}

/// The entries in the reply: none for a conflict.
pub type Answer = Vec<Entry>;

/// What the documentation says that the two keys do.
#[derive(Clone, Default)]
struct Model([Entry; 2], VersionFloor);

/// Every new version is above this, which a restore raises.
type VersionFloor = u64;

#[derive(Clone, Copy, Debug)]
enum Step {
    Request(Op),
    Restore(VersionFloor),
}

impl Model {
    fn write(&mut self, key: usize, value: Option<i64>) -> Entry {
        self.0[key] = Entry {
            version: self.0[key].version.max(self.1) + 1,
            value,
        };
        self.0[key]
    }

    fn add(&mut self, key: usize, by: i64) -> Entry {
        self.write(key, Some(self.0[key].value.unwrap_or(0) + by))
    }
}

impl SequentialSpec for Model {
    type Op = Step;
    type Ret = Answer;

    fn invoke(&mut self, step: &Step) -> Answer {
        let op = match *step {
            Step::Request(op) => op,
            Step::Restore(floor) => {
                self.1 = floor;
                return Answer::new();
            }
        };
        let keys = self.0;
        match op {
            Op::Get(key) => vec![keys[key]],
            Op::SetIf(key, _, version)
                if version != keys[key].version && (version, keys[key].value) != (0, None) =>
            {
                vec![]
            }
            Op::Set(key, value) | Op::SetIf(key, value, _) => vec![self.write(key, Some(value))],
            Op::Add(key) => vec![self.add(key, 1)],
            Op::Delete(key) if keys[key].value.is_none() => vec![keys[key]],
            Op::Delete(key) => vec![self.write(key, None)],
            Op::Transfer if keys[0].value.is_none() => keys.to_vec(),
            Op::Transfer => vec![self.add(0, -1), self.add(1, 1)],
        }
    }
}

impl Op {
    pub fn random(rng: &mut Rng, last_version_seen: u64) -> Self {
        let (key, value) = (rng.usize(..2), rng.i64(0..1_000_000));
        match rng.u8(..8) {
            0 => Self::Get(key),
            1 => Self::Set(key, value),
            2 | 3 => Self::SetIf(key, value, last_version_seen),
            4 => Self::Add(key),
            5 => Self::Delete(key),
            _ => Self::Transfer,
        }
    }

    pub fn request(self, round: u64) -> (&'static str, Value) {
        let keys = [0, 1].map(|key| format!("{round}/{key}"));
        match self {
            Self::Get(key) => ("kv/get", json!({"key": keys[key]})),
            Self::Set(key, value) => ("kv/set", json!({"key": keys[key], "value": value})),
            Self::SetIf(key, value, version) => (
                "kv/set",
                json!({"key": keys[key], "value": value, "ifVersion": version}),
            ),
            Self::Add(key) => ("kv/add", json!({"key": keys[key], "by": 1})),
            Self::Delete(key) => ("kv/delete", json!({"key": keys[key]})),
            Self::Transfer => (
                "txn",
                json!({
                    "if": [{"key": keys[0], "exists": true}],
                    "then": [{"op": "kv/add", "key": keys[0], "by": -1}, {"op": "kv/add", "key": keys[1], "by": 1}],
                    "else": [{"op": "kv/get", "key": keys[0]}, {"op": "kv/get", "key": keys[1]}],
                }),
            ),
        }
    }
}

pub fn answer_in(reply: &Value) -> Answer {
    let entry = |entry: &Value| Entry {
        version: entry["version"].as_u64().unwrap(),
        value: entry["value"].as_i64(),
    };
    match reply["results"].as_array() {
        Some(results) => results.iter().map(entry).collect(),
        None if reply["error"]["code"] == "conflict" => Vec::new(),
        None => vec![entry(reply)],
    }
}

/// What one client did or saw. An op that a crash cut off has no `Return`, and the checker lets it
/// take effect or not.
#[derive(Clone, Debug)]
pub enum Event {
    Invoke(usize, Op),
    Return(usize, Answer),
    /// The data was restored, and versions jumped past this one.
    #[allow(dead_code, reason = "only the cluster's tests restore")]
    Restore(VersionFloor),
}

pub fn is_linearizable(events: &[Event]) -> bool {
    let mut checker = LinearizabilityTester::new(Model::default());
    for event in events.iter().cloned() {
        match event {
            Event::Invoke(client, op) => checker.on_invoke(client, Step::Request(op)).unwrap(),
            Event::Restore(floor) => checker
                .on_invret(usize::MAX - 1, Step::Restore(floor), Answer::new())
                .unwrap(),
            Event::Return(client, answer) => checker.on_return(client, answer).unwrap(),
        };
    }
    checker.is_consistent()
}
