//! Histories of concurrent clients, with a crash in the middle, under stateright's checker.

use std::sync::{Condvar, Mutex};
use std::thread;

use fastrand::Rng;
use serde_json::Value;

use crate::model::{Entry, Event, Op, answer_in, is_linearizable};
use crate::support::{Broker, Client, PATIENCE, Packet, Reply, message};

const ROUNDS: u64 = 8;
const CLIENTS: usize = 4;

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
