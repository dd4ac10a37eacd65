//! Histories of concurrent clients, with a crash in the middle, under stateright's checker.

use std::sync::{Condvar, Mutex};
use std::thread;

use fastrand::Rng;
use serde_json::{Value, json};
use stateright::semantics::{ConsistencyTester, LinearizabilityTester, SequentialSpec};

use crate::support::{Broker, Client, PATIENCE, Packet, Reply, message};

const ROUNDS: u64 = 8;
const CLIENTS: usize = 4;

/// An op on one of two keys, or on both.
#[derive(Clone, Copy, Debug)]
enum Op {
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
struct Entry {
    version: u64,
    value: Option<i64>,
}

/// The entries in the reply: none for a conflict.
type Answer = Vec<Entry>;

/// What the documentation says that the two keys do.
#[derive(Clone, Default)]
struct Model([Entry; 2]);

impl Model {
    fn write(&mut self, key: usize, value: Option<i64>) -> Entry {
        self.0[key] = Entry {
            version: self.0[key].version + 1,
            value,
        };
        self.0[key]
    }

    fn add(&mut self, key: usize, by: i64) -> Entry {
        self.write(key, Some(self.0[key].value.unwrap_or(0) + by))
    }
}

impl SequentialSpec for Model {
    type Op = Op;
    type Ret = Answer;

    fn invoke(&mut self, op: &Op) -> Answer {
        let keys = self.0;
        match *op {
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
    fn random(rng: &mut Rng, last_version_seen: u64) -> Self {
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

    fn request(self, round: u64) -> (&'static str, Value) {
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

fn answer_in(reply: &Value) -> Answer {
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
enum Event {
    Invoke(usize, Op),
    Return(usize, Answer),
}

fn is_linearizable(events: &[Event]) -> bool {
    let mut checker = LinearizabilityTester::new(Model::default());
    for event in events.iter().cloned() {
        match event {
            Event::Invoke(client, op) => checker.on_invoke(client, op).unwrap(),
            Event::Return(client, answer) => checker.on_return(client, answer).unwrap(),
        };
    }
    checker.is_consistent()
}

#[derive(Default)]
struct History {
    round: u64,
    events: Mutex<Vec<Event>>,
    grew: Condvar,
}

impl History {
    /// Does up to `count` ops, for as long as `ask` gets replies.
    fn run(&self, client: usize, count: usize, mut ask: impl FnMut(&str, Value) -> Option<Value>) {
        let mut rng = Rng::with_seed(self.round * 100 + client as u64);
        let mut version = 0;
        for _ in 0..count {
            let op = Op::random(&mut rng, version);
            let (name, request) = op.request(self.round);
            self.record(Event::Invoke(client, op));
            let Some(reply) = ask(name, request) else {
                return;
            };
            let answer = answer_in(&reply);
            version = answer.last().map_or(0, |entry| entry.version);
            self.record(Event::Return(client, answer));
        }
    }

    fn record(&self, event: Event) {
        self.events.lock().unwrap().push(event);
        self.grew.notify_all();
    }

    fn await_events(&self, count: usize) {
        let events = self.events.lock().unwrap();
        let (_events, waited) = self
            .grew
            .wait_timeout_while(events, PATIENCE, |events| events.len() < count)
            .unwrap();
        assert!(!waited.timed_out());
    }
}

/// A way to ask over MQTT that gives `None` once the broker has died.
fn over_mqtt(broker: &Broker, client: usize) -> impl FnMut(&str, Value) -> Option<Value> + use<> {
    let reply_to = format!("reply/{client}");
    let mut client: Client = broker.client(&client.to_string());
    client.subscribe(&reply_to, 0);
    move |op, mut request| {
        request["replyTo"] = reply_to.as_str().into();
        client.send(&Packet::Publish(message(
            &format!("$request/{op}"),
            &request.to_string(),
            0,
        )));
        match client.read()? {
            Reply::Message(reply) => Some(reply.json()),
            other => panic!("expected a reply, got {other:?}"),
        }
    }
}

#[test]
fn concurrent_clients_see_one_order_through_crashes() {
    let mut broker = Broker::start();
    let mut cut_off = 0;
    for round in 0..ROUNDS {
        let history = &History {
            round,
            ..History::default()
        };
        thread::scope(|scope| {
            let askers: Vec<_> = (0..CLIENTS)
                .map(|client| over_mqtt(&broker, client))
                .collect();
            for (client, ask) in askers.into_iter().enumerate() {
                scope.spawn(move || history.run(client, 40, ask));
            }
            history.await_events(40 + 3 * round as usize);
            broker.kill();
        });
        broker.restart();
        thread::scope(|scope| {
            for client in CLIENTS..CLIENTS + 2 {
                let (ask, http) = (over_mqtt(&broker, client), broker.http());
                scope.spawn(move || history.run(client, 5, ask));
                scope.spawn(move || {
                    history.run(client + 2, 5, |op, request| Some(http.request(op, request)))
                });
            }
        });
        let events = history.events.lock().unwrap();
        assert!(is_linearizable(&events), "round {round}: {events:?}");
        cut_off += events.len()
            - 2 * events
                .iter()
                .filter(|event| matches!(event, Event::Return(..)))
                .count();
    }
    assert!(cut_off > 0, "no crash caught a request in flight");
}

#[test]
fn the_checker_rejects_stale_reads_lost_writes_and_torn_transactions() {
    use Event::{Invoke, Return};
    let entry = |version, value| Entry {
        version,
        value: Some(value),
    };
    let written = [Invoke(0, Op::Set(0, 5)), Return(0, vec![entry(1, 5)])];
    let read = |key, seen| [Invoke(1, Op::Get(key)), Return(1, vec![seen])];
    let cut_off = [Invoke(2, Op::Transfer)];
    let absent = Entry::default();

    assert!(is_linearizable(
        &[&written[..], &read(0, entry(1, 5))].concat()
    ));
    assert!(
        !is_linearizable(&[&written[..], &read(0, absent)].concat()),
        "an acknowledged write was lost"
    );

    let after_crash = |first: [Event; 2], second: [Event; 2]| {
        is_linearizable(&[&written[..], &cut_off, &first, &second].concat())
    };
    assert!(after_crash(read(0, entry(1, 5)), read(1, absent)));
    assert!(after_crash(read(0, entry(2, 4)), read(1, entry(1, 1))));
    assert!(
        !after_crash(read(0, entry(2, 4)), read(1, absent)),
        "half a transaction was kept"
    );
    assert!(
        !after_crash(read(0, entry(2, 4)), read(0, entry(1, 5))),
        "a read went back in time"
    );
}
