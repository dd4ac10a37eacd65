//! Tests of the store through its JSON requests, on virtual time.

mod access;
mod discovery;
mod effort;
mod keys;
mod leases;
mod parsing;
mod recovery;
mod transactions;

use serde_json::Value;

use super::{Action, Reply, Request};
use crate::auth::Rights;
use crate::config::Limits;
use crate::log::{Journal, Recovered};
use crate::store::{Effect, Now, Owner, Principal, Result, Store, Watch};

/// The tests start at 2026-12-25T10:00:00Z.
const START: Now = Now {
    clock: 5_000,
    wall: 1_798_192_800_000,
};
const DAY_MS: u64 = 86_400_000;

/// A store, and a twin that learns of everything from the log alone.
struct Rig {
    store: Store,
    twin: Store,
    journal: Journal,
    now: Now,
    rights: Rights,
    /// The caller's client id, or `None` for a caller over HTTP.
    client_id: Option<&'static str>,
    /// Topics and payloads not yet taken by [`Rig::messages`].
    published: Vec<(String, String)>,
}

impl Rig {
    fn new() -> Self {
        Self::with_limits(&Limits::default())
    }

    fn with_limits(limits: &Limits) -> Self {
        Self {
            store: Store::new(limits),
            twin: Store::new(limits),
            journal: Journal::default(),
            now: START,
            rights: Rights::unrestricted(),
            client_id: Some("me"),
            published: Vec::new(),
        }
    }

    /// Runs a request, and returns the reply as it is sent.
    fn ask_text(&mut self, op: &str, request: &str) -> String {
        let request = Request::parse(op, request.as_bytes());
        let reply = request
            .action
            .and_then(|action| self.run(action))
            .unwrap_or_else(Reply::from);
        String::from_utf8(reply.encode(request.id.as_ref()).into()).unwrap()
    }

    fn ask(&mut self, op: &str, request: Value) -> Value {
        serde_json::from_str(&self.ask_text(op, &request.to_string())).unwrap()
    }

    #[track_caller]
    fn ok(&mut self, op: &str, request: Value) -> Value {
        let reply = self.ask(op, request);
        assert_eq!(reply["ok"], true, "{reply}");
        reply
    }

    /// Expects a failure with this code, and returns its message.
    #[track_caller]
    fn fails(&mut self, code: &str, op: &str, request: Value) -> String {
        let reply = self.ask(op, request);
        assert_eq!(reply["error"]["code"], code, "{reply}");
        reply["error"]["message"].as_str().unwrap().to_owned()
    }

    fn set(&mut self, key: &str, value: Value) -> Value {
        self.ok("kv/set", serde_json::json!({"key": key, "value": value}))
    }

    fn get(&mut self, key: &str) -> Value {
        self.ok("kv/get", serde_json::json!({"key": key}))
    }

    fn exists(&mut self, key: &str) -> bool {
        self.get(key)["exists"] == true
    }

    /// Whether a request with a wait would be answered now.
    fn is_ready(&mut self, op: &str, request: Value) -> bool {
        self.store.has_happened(&watch(op, &request), &self.rights)
    }

    fn pass(&mut self, ms: u64) {
        self.now = self.now.after(ms);
        while self.store.is_sweeping()
            || (self.store.next_deadline()).is_some_and(|due| due <= self.now.clock)
        {
            let effects = self.store.expire(self.now, &mut self.journal);
            self.record(effects);
        }
    }

    fn disconnect(&mut self, client_id: &str) {
        let owner = Owner::new(client_id, self.rights.user());
        let effects =
            (self.store).owner_disconnected(&owner, self.now, &mut pace(), &mut self.journal);
        self.record(effects);
    }

    fn reconnect(&mut self, client_id: &str) {
        let owner = Owner::new(client_id, self.rights.user());
        let effects =
            (self.store).owner_reconnected(&owner, self.now, &mut pace(), &mut self.journal);
        self.record(effects);
    }

    /// Restarts the store from what the log holds. A test can do this only once.
    fn restart(&mut self, restart_grace_ms: u64) {
        std::mem::swap(&mut self.store, &mut self.twin);
        self.store
            .start_grace_of_owners(self.now, restart_grace_ms, |_| false, None);
    }

    fn messages(&mut self) -> Vec<(String, String)> {
        std::mem::take(&mut self.published)
    }

    fn topics(&mut self) -> Vec<String> {
        self.messages()
            .into_iter()
            .map(|(topic, _)| topic)
            .collect()
    }

    fn run(&mut self, action: Action) -> Result<Reply> {
        let Action::Store(op) = action else {
            panic!("{action:?} needs a broker")
        };
        let caller = Principal {
            rights: &self.rights,
            client_id: self.client_id,
            is_connected: self.client_id.is_some(),
        };
        let (outcome, draft) = self.store.transact(self.now, caller, |txn| txn.run(&op))?;
        let effects = self.store.commit(draft, &mut self.journal);
        self.record(effects);
        Ok(Reply::of(&outcome, &[], false))
    }

    fn record(&mut self, effects: Vec<Effect>) {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        self.published
            .extend(effects.iter().map(|effect| match effect {
                Effect::Changed { key, payload } => (key.topic().to_owned(), text(payload)),
                Effect::Publish(message) => (message.topic.to_string(), text(&message.payload)),
            }));
        let Some(batch) = self.journal.seal() else {
            return;
        };
        for entry in batch.entries() {
            if let Recovered::Row { table, key, value } = entry {
                self.twin.restore(table, key, value).unwrap();
            }
        }
        self.journal.written(batch);
    }
}

fn watch(op: &str, request: &Value) -> Watch {
    match Request::parse(op, request.to_string().as_bytes()).action {
        Ok(Action::Wait { watch, .. }) => watch,
        other => panic!("{other:?} is no wait"),
    }
}

/// Picks one member out of each object in a list.
fn column(list: &Value, name: &str) -> Value {
    list.as_array()
        .unwrap()
        .iter()
        .map(|item| item[name].clone())
        .collect()
}

/// Enough to delete 1,024 keys.
fn pace() -> crate::store::Pace<'static> {
    crate::store::Pace {
        work: 1024,
        work_of: &|_| 1,
    }
}
