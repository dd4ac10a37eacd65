//! What can be asked of the store, and what it answers. Durations are milliseconds.

use std::sync::Arc;

use bytes::Bytes;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::json::Json;
use super::key::{Key, Name};
use super::list::{ListPage, Paging};
use super::{Result, Txn};
use crate::mqtt::QoS;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    Get {
        key: Key,
    },
    Set(SetOp),
    Merge {
        key: Key,
        patch: Json,
        if_version: Option<u64>,
    },
    Add {
        key: Key,
        by: i64,
    },
    Delete {
        key: Key,
        if_version: Option<u64>,
    },
    List {
        prefix: String,
        paging: Paging,
    },
    Branch {
        conditions: Vec<Condition>,
        then: Vec<Op>,
        otherwise: Vec<Op>,
    },
    Publish(PublishOp),
    Register {
        service: Name,
        instance: Option<Name>,
        meta: Json,
        liveness: Liveness,
    },
    Deregister {
        service: Name,
        instance: Option<Name>,
    },
    ListInstances {
        service: Option<Name>,
        paging: Paging,
    },
    CreateRoom(NewRoom),
    ActivateRoom {
        id: Name,
        serial: String,
    },
    GetRoom {
        id: Name,
    },
    DeleteRoom {
        id: Name,
        serial: String,
        state: Option<RoomState>,
    },
    ListRooms {
        paging: Paging,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SetOp {
    pub key: Key,
    pub value: Json,
    pub if_version: Option<u64>,
    pub expire: Option<u64>,
    /// The grace of an ephemeral key, or `None` for a key that has no owner.
    pub grace: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Condition {
    pub key: Key,
    pub test: Test,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Test {
    Version(u64),
    Exists(bool),
    /// The value, or one member of it, is equal to `to`; or, with `is_equal` false, is not.
    Equals {
        field: Option<String>,
        to: Json,
        is_equal: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PublishOp {
    /// A valid topic that clients may publish to.
    pub topic: Arc<str>,
    pub payload: Bytes,
    pub qos: QoS,
    pub retain: bool,
}

/// What keeps a service's registration alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Liveness {
    Connection { grace: u64 },
    Heartbeat { expire: u64 },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct NewRoom {
    pub id: Name,
    pub serial: String,
    pub host: RoomHost,
    pub meta: Option<Json>,
    pub activate_within: u64,
}

/// The server on which a room is placed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum RoomHost {
    /// A server that the store knows nothing about.
    Server(String),
    /// A live instance: the one named, or else the one with the fewest rooms.
    Instance {
        service: Name,
        instance: Option<Name>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum RoomState {
    Creating,
    Active,
}

impl RoomState {
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Creating => "creating",
            Self::Active => "active",
        }
    }
}

/// The result of an op. Entries, instances and rooms are JSON objects.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum OpOutcome {
    Entry(Bytes),
    /// The entry of an absent key that was asked for.
    Absent(Bytes),
    Entries {
        page: ListPage,
        revision: u64,
    },
    Branch {
        succeeded: bool,
        results: Vec<OpOutcome>,
    },
    /// A message was published. It has an offset only once the transaction has committed.
    Published,
    Registered {
        service: Name,
        instance: Name,
    },
    Instances {
        page: ListPage,
        revision: u64,
    },
    Deleted(bool),
    Room {
        room: Bytes,
        created: Option<bool>,
    },
    Rooms(ListPage),
}

impl Txn<'_> {
    pub fn run(&mut self, op: &Op) -> Result<OpOutcome> {
        match op {
            Op::Get { key } => self.get(key),
            Op::Set(set) => self.set(set),
            Op::Merge {
                key,
                patch,
                if_version,
            } => self.merge(key, patch, *if_version),
            Op::Add { key, by } => self.add(key, *by),
            Op::Delete { key, if_version } => self.delete_key(key, *if_version),
            Op::List { prefix, paging } => self.list_keys(prefix, paging),
            Op::Branch {
                conditions,
                then,
                otherwise,
            } => self.branch(conditions, then, otherwise),
            Op::Publish(message) => self.publish(message).map(|()| OpOutcome::Published),
            Op::Register {
                service,
                instance,
                meta,
                liveness,
            } => self.register(service, instance.as_ref(), meta, *liveness),
            Op::Deregister { service, instance } => self.deregister(service, instance.as_ref()),
            Op::ListInstances { service, paging } => self.list_instances(service.as_ref(), paging),
            Op::CreateRoom(room) => self.create_room(room),
            Op::ActivateRoom { id, serial } => self.activate_room(id, serial),
            Op::GetRoom { id } => self.get_room(id),
            Op::DeleteRoom { id, serial, state } => self.delete_room(id, serial, *state),
            Op::ListRooms { paging } => self.list_rooms(paging),
        }
    }
}
