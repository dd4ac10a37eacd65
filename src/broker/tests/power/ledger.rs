//! What was sent and acknowledged, and the promises that follow from it.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use serde_json::{Value, json};

use super::actor::{Actor, Role};
use super::erasures::{self, Erasures, is_erasable};
use super::estates::Estates;
use super::users::{Registry, all_may_read};
use crate::broker::state::Filter;
use crate::broker::tests::client::Received;
use crate::broker::tests::rig::{Logged, Rig};
use crate::log::Offset;
use crate::mqtt::{QoS, topic};

/// Counts all that the clients publish, in the order first sent.
pub type Number = usize;

/// A transaction is followed as the retained message of this key, which it sets to its number.
const KEY_TOPIC: &str = "$kv/a";

#[derive(Default)]
pub struct Ledger {
    pub estates: Estates,
    pub erasures: Erasures,
    pub registry: Registry,
    /// The highest offset at which history has started on any node.
    pub floor: Offset,
    /// The broker runs with files that lack its subscribers.
    pub lacks_users: bool,
    /// The filters that a durable subscriber who may read everything has subscribed to.
    pub fully_read: BTreeSet<&'static str>,
    entries: Vec<Entry>,
    /// What any client has been shown under an offset, and under a key's version.
    offsets: BTreeMap<Offset, (String, String)>,
    versions: BTreeMap<(String, u64), Value>,
}

#[derive(Debug)]
pub struct Entry {
    publisher: usize,
    pub topic: String,
    pub payload: String,
    pub qos: u8,
    pub retain: bool,
    is_acknowledged: bool,
}

impl Entry {
    pub fn is_transaction(&self) -> bool {
        self.topic == KEY_TOPIC
    }
}

fn parse(payload: &str) -> Value {
    serde_json::from_str(payload).unwrap()
}

pub fn number_of(message: &Received) -> Option<Number> {
    match message.topic.as_str() {
        KEY_TOPIC => parse(&message.payload)["value"].as_u64().map(|it| it as _),
        name if name.matches('/').count() == 2 => message.payload.trim_end().parse().ok(),
        _ => None,
    }
}

impl Ledger {
    pub fn next_number(&self) -> Number {
        self.entries.len()
    }

    pub fn entry(&self, number: Number) -> &Entry {
        &self.entries[number]
    }

    pub fn add_message(&mut self, publisher: usize, qos: u8, rng: &mut Rng) -> Number {
        let (tree, qos) = match rng.u8(..8) {
            0 => ("casual", 0),
            1..3 => ("unkept", qos),
            _ => ("t", qos),
        };
        let (number, width) = (self.next_number(), rng.choice([0, 40, 200, 900]).unwrap());
        let (level, text) = match rng.u8(..5) {
            4 => ("secret".into(), erasures::payload_of(number)),
            level => (level.to_string(), number.to_string()),
        };
        self.entries.push(Entry {
            publisher,
            topic: format!("{tree}/{publisher}/{level}"),
            payload: format!("{text:<width$}"),
            qos,
            retain: qos > 0 && rng.u8(..4) == 0,
            is_acknowledged: false,
        });
        number
    }

    pub fn add_transaction(&mut self, publisher: usize, qos: u8) -> Number {
        let number = self.next_number();
        let steps = json!([
            {"op": "kv/set", "key": "a", "value": number},
            {"op": "publish", "topic": "txn", "payload": number.to_string()},
            {"op": "kv/add", "key": "count", "by": 1},
            {"op": "kv/set", "key": "b", "value": number},
        ]);
        self.entries.push(Entry {
            publisher,
            topic: KEY_TOPIC.into(),
            payload: json!({"then": steps, "replyTo": "reply"}).to_string(),
            qos,
            retain: true,
            is_acknowledged: false,
        });
        number
    }

    pub fn acknowledge(&mut self, number: Number) {
        match is_erasable(&self.entries[number].topic) {
            true => self.erasures.note_message(number),
            false => self.entries[number].is_acknowledged = true,
        }
    }

    fn acknowledged(&self) -> impl Iterator<Item = (Number, &Entry)> {
        (self.entries.iter().enumerate()).filter(|(_, entry)| entry.is_acknowledged)
    }

    /// Every delivery to anyone comes through here.
    pub fn observe(&mut self, message: &Received) {
        if let Some(offset) = message.offset {
            let content = (message.topic.clone(), message.payload.clone());
            let known = self.offsets.entry(offset).or_insert(content.clone());
            assert_eq!(*known, content, "offset {offset} names two messages");
        }
        if message.topic.starts_with("$kv/") && !message.payload.is_empty() {
            self.observe_key(&parse(&message.payload));
        } else if message.topic == "erased" {
            let reply = parse(&message.payload);
            if reply["ok"] == true {
                (self.erasures).note_answer(reply["requestId"].as_u64().unwrap() as usize);
            }
        } else if message.topic == "reply" {
            let reply = parse(&message.payload);
            assert_eq!(reply["succeeded"], true, "{reply}");
            for step in [0, 2, 3] {
                self.observe_key(&reply["results"][step]);
            }
            let number = reply["results"][0]["value"].as_u64().unwrap() as Number;
            // At QoS 1, an earlier request whose PUBACK is lost may yet run again and overwrite it.
            if self.entries[number].qos == 2 {
                self.acknowledge(number);
            }
        } else if let Some(number) = number_of(message) {
            let sent = &self.entries[number];
            assert_eq!(
                (&sent.topic, &sent.payload),
                (&message.topic, &message.payload)
            );
        }
    }

    fn observe_key(&mut self, entry: &Value) {
        let version = (entry["key"].to_string(), entry["version"].as_u64().unwrap());
        let known = self
            .versions
            .entry(version)
            .or_insert(entry["value"].clone());
        assert_eq!(
            *known, entry["value"],
            "a version names two values: {entry}"
        );
    }

    fn look(&mut self, rig: &mut Rig, filters: [&str; 2]) -> Vec<Received> {
        let messages = filters.map(|filter| rig.look(filter)).concat();
        messages.iter().for_each(|message| self.observe(message));
        for number in messages.iter().filter_map(number_of) {
            self.erasures.check_delivery(self.erasures.answered, number);
        }
        messages
    }

    /// Checks what the broker holds now, as a new client finds it.
    pub fn audit(&mut self, rig: &mut Rig) {
        // Whatever is waiting in a socket would otherwise change things between two looks.
        rig.settle();
        let retained = self.look(rig, ["#", "$kv/#"]);
        self.registry.audit(rig);
        self.check_retained("#", &retained);
        self.check_retained(KEY_TOPIC, &retained);

        let history = self.look(rig, ["$replay/earliest/#", "$replay/earliest/$kv/#"]);
        let trimmed = rig.core().journal.trimmed().clone();
        let offsets: BTreeSet<_> = history.iter().filter_map(|it| it.offset).collect();
        assert_eq!(offsets.len(), history.len(), "history repeats an offset");
        assert!(history.iter().all(|it| !it.after_gap), "history has a hole");
        for (offset, Logged { topic: name, .. }) in &rig.history {
            let is_trimmed = trimmed.hides(*offset, name);
            assert!(
                offsets.contains(offset) || is_trimmed || is_erasable(name),
                "history lost {offset} on {name}"
            );
            assert!(
                !offsets.contains(offset) || !is_trimmed,
                "{offset} is back on {name}"
            );
        }
        let numbers: Vec<_> = history.iter().filter_map(number_of).collect();
        for (number, entry) in self.acknowledged() {
            let copies = numbers.iter().filter(|&&it| it == number).count();
            let must_be_there = trimmed.end() == 1 && !entry.topic.starts_with("unkept/");
            assert!(copies > 0 || !must_be_there, "history lost {number}");
            assert!(copies < 2 || entry.qos < 2, "history repeats {number}");
        }
        Self::check_transactions(&retained, &history, trimmed.end() == 1);
    }

    /// Each topic has one publisher, so its newest message has its highest number.
    fn check_retained<'a>(&self, filter: &str, seen: impl IntoIterator<Item = &'a Received>) {
        let mut newest = BTreeMap::new();
        for message in seen {
            let known = newest.entry(&message.topic).or_default();
            *known = number_of(message).max(*known);
        }
        for (number, entry) in self.acknowledged() {
            if entry.retain && topic::matches(filter, &entry.topic) {
                let found = newest.get(&entry.topic).copied().flatten();
                assert!(found >= Some(number), "{filter} lacks retained {number}");
            }
        }
    }

    fn check_transactions(retained: &[Received], history: &[Received], is_whole: bool) {
        let values = |messages: &[Received], name: &str| -> Vec<Value> {
            let payloads = messages.iter().filter(|it| it.topic == name);
            let entries = payloads.map(|it| parse(&it.payload));
            (entries.map(|it| it.get("value").unwrap_or(&it).clone())).collect()
        };
        let (now, past) = (values(retained, "$kv/a"), values(history, "$kv/a"));
        assert_eq!(now, values(retained, "$kv/b"), "half a transaction");
        assert_eq!(past, values(history, "$kv/b"), "half a transaction");
        // Keys and messages have different budgets, so either may reach further back.
        let sent = values(history, "txn");
        let is_tail = past.ends_with(&sent) || sent.ends_with(&past);
        assert!(
            past == sent || is_tail && !is_whole,
            "keys {past:?} without their messages {sent:?}"
        );
        assert!(
            past.is_empty() || past.last() == now.last(),
            "keys left their history"
        );
    }

    /// Once all is quiet: everyone has had what they were owed, in order.
    pub fn judge(&self, actors: &[Actor], rig: &mut Rig) {
        let mut audiences: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for actor in actors {
            let role = actor.role;
            assert!(
                actor.sending.is_empty(),
                "{role:?} awaits {:?}",
                actor.sending
            );
            assert!(actor.unreleased.is_empty(), "{role:?} awaits a PUBREL");
            if let Role::Subscriber { filter, .. } = role {
                audiences.entry(filter).or_default().push(actor);
            }
        }
        for (text, members) in audiences {
            // Outages can take up so much of a run that a subscriber's user is never made.
            if self.registry.lacks(&members[0].user()) && members[0].owed_from.is_none() {
                continue;
            }
            let filter = Filter::parse(text).unwrap();
            let seen: Vec<_> = members.iter().flat_map(|actor| &actor.seen).collect();
            let mut once = BTreeSet::new();
            for message in seen
                .iter()
                .filter(|it| it.qos == QoS::ExactlyOnce && !it.retain)
            {
                let is_new = number_of(message).is_none_or(|number| once.insert(number));
                assert!(is_new, "{text} repeated at QoS 2: {message:?}");
            }
            match filter.from {
                // The first member is durable.
                Some(_) => Self::judge_replay(&filter, members[0].first_floor, &seen, rig),
                None => self.judge_backlog(&filter, members[0].owed_from.unwrap(), &seen),
            }
        }

        let mut transactions = self
            .entries
            .iter()
            .filter(|it| it.is_transaction())
            .peekable();
        if transactions.peek().is_some_and(|it| it.qos == 2) {
            let count = &rig.request("kv/get", json!({"key": "count"}))["value"];
            assert_eq!(*count, transactions.count(), "a QoS 2 request ran twice");
        }
    }

    fn judge_backlog(&self, filter: &Filter<'_>, owed_from: Number, seen: &[&Received]) {
        let inner = filter.inner;
        let (mut arrived, mut last) = (BTreeSet::new(), BTreeMap::new());
        let routed = seen.iter().filter(|it| !it.retain);
        for number in routed.filter_map(|it| number_of(it)) {
            let Entry { publisher, qos, .. } = self.entries[number];
            // What a publisher sends again at QoS 1 comes late if the first copy was erased.
            let may_be_late = qos == 1 && is_erasable(&self.entries[number].topic);
            if number >= owed_from
                && arrived.insert(number)
                && filter.group.is_none()
                && !may_be_late
            {
                let before = last.insert((publisher, qos), number);
                assert!(
                    before < Some(number),
                    "{inner}: {number} came after {before:?}"
                );
            }
        }
        for (number, entry) in self.acknowledged().filter(|(it, _)| *it >= owed_from) {
            let is_owed = topic::matches(inner, &entry.topic);
            assert!(
                !is_owed || arrived.contains(&number),
                "{inner} lost {number}"
            );
        }
        if filter.group.is_none() {
            self.check_retained(inner, seen.iter().copied());
        }
    }

    fn judge_replay(filter: &Filter<'_>, owed_from: Offset, seen: &[&Received], rig: &mut Rig) {
        let inner = filter.inner;
        let floor = rig.core().journal.trimmed().reach(inner).start_offset;
        let mut gaps: BTreeMap<Offset, bool> = BTreeMap::new();
        for message in seen {
            let offset = message.offset.unwrap();
            let is_in_order = gaps.contains_key(&offset) || gaps.range(offset..).next().is_none();
            assert!(
                is_in_order || filter.group.is_some(),
                "{inner}: {offset} came late"
            );
            assert!(
                !message.after_gap || floor > 1,
                "{inner}: a false gap at {offset}"
            );
            *gaps.entry(offset).or_default() |= message.after_gap;
        }
        let wanted = rig
            .history
            .iter()
            .filter(|(_, it)| topic::matches(inner, &it.topic) && !is_erasable(&it.topic));
        for (offset, _) in wanted.filter(|(offset, _)| !gaps.contains_key(offset)) {
            assert!(
                *offset < owed_from,
                "{inner} missed {offset}, which it was owed"
            );
            // A crash can take back a group's QoS 1 progress, after some members have had theirs.
            // Retention may then overtake it, and the gap shows further on. So it does if a message
            // passes one that is parked.
            let is_final = |it: &&&Received| {
                let is_in_turn = it.qos == QoS::ExactlyOnce && all_may_read(&it.topic);
                filter.group.is_none() || it.after_gap || is_in_turn
            };
            let later = seen.iter().filter(is_final).filter_map(|it| it.offset);
            let is_told = (later.filter(|it| it > offset).min()).is_none_or(|next| gaps[&next]);
            assert!(is_told, "{inner} missed {offset} and was not told");
        }
    }
}
