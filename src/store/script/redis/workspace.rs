//! A script's own copy of its keys, and the record of what it has done to them.

use bytes::Bytes;
use serde_json::Value;

use super::hashes::entries;
use super::sets::SetOverlay;
use super::{Arguments, RedisError, RedisResult, ReplyRoom, quoted};
use crate::auth::{self, Rights};
use crate::mqtt::{QoS, topic};
use crate::store::script::budget::{ScriptBudget, ScriptFailure};
use crate::store::script::plan::{Content, KeySnapshot, Plan, SnapshotKey, Write, may_use};
use crate::store::{Now, PublishOp};

/// A hash. Every value is a string.
pub type HashFields = serde_json::Map<String, Value>;

#[derive(Debug)]
pub enum Data {
    Absent,
    Text(String),
    Hash(HashFields),
    Set(SetOverlay),
    /// JSON that is none of Redis's types, such as a number.
    Other(Box<[u8]>),
}

/// What a command does with a key. It decides the rights that the caller needs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KeyAccess {
    Read,
    /// The command writes, and replies with something about what was stored.
    Update,
    /// The command writes without regard to what was stored.
    Overwrite,
    /// The command writes, and tells only whether the key existed, as `kv/delete` does.
    Delete,
}

pub struct Workspace {
    now: Now,
    /// Whether the script has the flag `no-writes`.
    pub is_read_only: bool,
    /// The declared keys, in order.
    slots: Vec<DeclaredKey>,
    messages: Vec<PublishOp>,
    rights: Rights,
    budget: ScriptBudget,
    written: usize,
}

/// One declared key.
pub struct DeclaredKey {
    stored: SnapshotKey,
    data: Data,
    /// Whether the value has been parsed, which happens only once a command uses it.
    is_open: bool,
    /// Whether the script's course may depend on what was stored.
    is_seen: bool,
    is_changed: bool,
    is_replaced: bool,
}

impl Workspace {
    pub fn new(snapshot: KeySnapshot, rights: Rights, budget: ScriptBudget) -> Self {
        Self {
            now: snapshot.now,
            is_read_only: false,
            slots: snapshot.keys.into_iter().map(DeclaredKey::new).collect(),
            messages: Vec::new(),
            rights,
            budget,
            written: 0,
        }
    }

    /// Ends the run, and lets go of the store's sets so that the commit can change them in place.
    pub fn into_plan(self) -> Plan {
        let mut plan = Plan {
            messages: self.messages,
            ..Plan::default()
        };
        let is_usable = |slot: &DeclaredKey| may_use(&self.rights, &slot.stored.key);
        for slot in self.slots.into_iter().filter(is_usable) {
            let seen = slot.is_seen.then_some(slot.stored.version);
            plan.declared.push((slot.stored.key.clone(), seen));
            if slot.is_changed {
                plan.writes.push(slot.into_write());
            }
        }
        plan
    }

    pub(super) fn open(
        &mut self,
        key: &[u8],
        access: KeyAccess,
    ) -> Result<&mut DeclaredKey, RedisError> {
        let index = self.index_of(key)?;
        let slot = &mut self.slots[index];
        let topic = slot.stored.key.topic();
        if matches!(access, KeyAccess::Read | KeyAccess::Update) {
            permit(self.rights.may_read(topic), "read", topic)?;
        }
        if access != KeyAccess::Read {
            permit(self.rights.may_write(topic), "write", topic)?;
        }
        if !slot.is_open {
            slot.is_open = true;
            if access != KeyAccess::Overwrite {
                slot.load();
            }
        }
        Ok(slot)
    }

    /// A key that `open` has been called for.
    pub(super) fn opened(&self, key: &[u8]) -> RedisResult<&DeclaredKey> {
        Ok(&self.slots[self.index_of(key)?])
    }

    fn index_of(&self, key: &[u8]) -> RedisResult<usize> {
        let by_name = |slot: &DeclaredKey| slot.stored.key.text().as_bytes().cmp(key);
        self.slots.binary_search_by(by_name).map_err(|_| {
            RedisError::Unsupported(match key {
                [] => "ERR a key cannot be empty".into(),
                _ => format!("ERR the key {} is not declared in KEYS", quoted(key)),
            })
        })
    }

    /// The time of the snapshot. It stands still while the script runs.
    pub(super) fn now(&self) -> Now {
        self.now
    }

    pub(super) fn reply_room(&self) -> ReplyRoom {
        let budget = self.budget.memory;
        ReplyRoom {
            left: budget,
            budget,
        }
    }

    /// Counts the arguments of a command that writes.
    pub(super) fn charge(&mut self, arguments: Arguments) -> Result<(), ScriptFailure> {
        self.charge_bytes(arguments.iter().copied().map(cost_of).sum())
    }

    /// Counts what a command writes beyond its arguments.
    pub(super) fn charge_bytes(&mut self, bytes: usize) -> Result<(), ScriptFailure> {
        self.written = self.written.saturating_add(bytes);
        if self.written > self.budget.written {
            return Err(ScriptFailure::Written(self.budget.written));
        }
        Ok(())
    }

    pub(super) fn publish(&mut self, topic: &str, payload: &[u8]) -> Result<(), RedisError> {
        if let Err(fault) = topic::validate_name(topic) {
            let topic = quoted(topic.as_bytes());
            return Err(RedisError::Unsupported(format!(
                "ERR cannot publish to {topic}: {fault}"
            )));
        }
        let is_ordinary = !auth::is_reserved(topic) && !topic.starts_with("$request/");
        permit(is_ordinary && self.rights.may_write(topic), "write", topic)?;
        if self.messages.len() == self.budget.messages {
            return Err(ScriptFailure::Messages(self.budget.messages).into());
        }
        self.messages.push(PublishOp {
            topic: topic.into(),
            payload: Bytes::copy_from_slice(payload),
            qos: QoS::AtLeastOnce,
            retain: false,
        });
        Ok(())
    }
}

impl DeclaredKey {
    fn new(stored: SnapshotKey) -> Self {
        Self {
            stored,
            data: Data::Absent,
            is_open: false,
            is_seen: false,
            is_changed: false,
            is_replaced: false,
        }
    }

    pub fn data(&self) -> &Data {
        &self.data
    }

    pub fn exists(&self) -> bool {
        !matches!(self.data, Data::Absent)
    }

    pub fn deadline(&self) -> Option<u64> {
        self.stored.deadline
    }

    /// Gives access to the data, for a change that keeps the key's deadline and owner.
    pub fn edit(&mut self) -> &mut Data {
        self.is_changed = true;
        &mut self.data
    }

    pub fn set_deadline(&mut self, deadline: Option<u64>) {
        self.is_changed = true;
        self.stored.deadline = deadline;
    }

    /// Starts the key afresh.
    pub fn replace(&mut self, data: Data, deadline: Option<u64>) {
        *self.edit() = data;
        self.is_replaced = true;
        self.stored.deadline = deadline;
    }

    fn load(&mut self) {
        self.is_seen = true;
        self.data = match (self.stored.members.take(), self.stored.value.take()) {
            (Some(members), _) => Data::Set(SetOverlay::over(members)),
            (None, Some(json)) => Data::parse(json),
            (None, None) => {
                // A deleted key's deadline is when it will be forgotten.
                self.stored.deadline = None;
                Data::Absent
            }
        };
    }

    fn into_write(self) -> Write {
        let to_json = |value: Value| Content::Json(value.to_string().into_bytes());
        Write {
            key: self.stored.key,
            content: match self.data {
                Data::Absent => Content::Absent,
                Data::Text(text) => to_json(text.into()),
                Data::Hash(fields) => to_json(fields.into()),
                Data::Set(set) => Content::Set(set.into_change()),
                Data::Other(json) => Content::Json(json.into()),
            },
            deadline: self.stored.deadline,
            keeps_owner: !self.is_replaced,
        }
    }
}

impl Data {
    /// What writing all of it counts for in the budget.
    pub fn cost(&self) -> usize {
        match self {
            Self::Absent => 0,
            Self::Text(text) => text.len(),
            Self::Hash(fields) => (entries(Some(fields)))
                .map(|(name, value)| cost_of(name.as_bytes()) + value.len())
                .sum(),
            Self::Set(set) => set.members().map(cost_of).sum(),
            Self::Other(json) => json.len(),
        }
    }

    /// The same data for another key, which has none of a set's stored members.
    pub fn duplicate(&self) -> Self {
        match self {
            Self::Absent => Self::Absent,
            Self::Text(text) => Self::Text(text.clone()),
            Self::Hash(fields) => Self::Hash(fields.clone()),
            Self::Set(set) => Self::Set(SetOverlay::of(set.members())),
            Self::Other(json) => Self::Other(json.clone()),
        }
    }

    fn parse(json: Box<[u8]>) -> Self {
        let parsed = match json.first() {
            Some(b'"') => serde_json::from_slice(&json).ok().map(Self::Text),
            Some(b'{') => serde_json::from_slice(&json)
                .ok()
                .filter(|fields: &HashFields| fields.values().all(Value::is_string))
                .map(Self::Hash),
            _ => None,
        };
        parsed.unwrap_or(Self::Other(json))
    }
}

fn cost_of(word: &[u8]) -> usize {
    word.len() + ScriptBudget::ITEM_COST
}

fn permit(is_allowed: bool, right: &'static str, topic: &str) -> Result<(), ScriptFailure> {
    if is_allowed {
        return Ok(());
    }
    let topic = topic.to_owned();
    Err(ScriptFailure::Forbidden { right, topic })
}
