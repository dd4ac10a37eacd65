//! Rooms: keys under `$rooms/` that expire until they are activated, and go with their server.

use bytes::Bytes;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::json;

use super::encode::{Encoded, WallTime, to_json};
use super::json::{self, JsonNode};
use super::key::{Key, Name, ROOMS};
use super::list::Paging;
use super::ops::{NewRoom, OpOutcome, RoomHost, RoomState};
use super::record::Lease;
use super::{Code, Result, SKIP_EFFORT, Txn, services};

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Room")]
#[serde(rename_all = "camelCase")]
pub struct RoomJson<'a> {
    id: &'a str,
    serial: &'a str,
    server: &'a str,
    state: RoomState,
    created_at: WallTime,
    accessed_at: WallTime,
    #[serde(skip_serializing_if = "Option::is_none")]
    service: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    meta: Option<Encoded<'a>>,
}

/// A copy of a room that exists.
struct StoredRoom {
    json: Bytes,
    lease: Lease,
}

impl StoredRoom {
    fn has(&self, member: &str, text: &str) -> bool {
        JsonNode::parse(&self.json).member_is(member, text)
    }

    fn check(&self, member: &str, text: &str) -> Result<()> {
        if self.has(member, text) {
            Ok(())
        } else {
            Err(Code::Conflict.because(format!("the room's {member} is not {text:?}")))
        }
    }
}

impl Txn<'_> {
    pub(super) fn create_room(&mut self, new: &NewRoom) -> Result<OpOutcome> {
        let key = Key::room(&new.id);
        self.check_read(&key)?;
        self.check_write(key.topic())?;
        let now = self.now;
        if let Some(room) = self.room(&key) {
            let patch = to_json(&json!({"accessedAt": WallTime(now.wall)}));
            let room = self.put(&key, &json::merged(Some(&room.json), &patch), room.lease)?;
            return Ok(OpOutcome::Room {
                room,
                created: Some(false),
            });
        }

        let parent = match &new.host {
            RoomHost::Server(_) => None,
            RoomHost::Instance { service, instance } => {
                Some(self.place(service, instance.as_ref())?)
            }
        };
        let (server, service) = match &new.host {
            RoomHost::Server(server) => (server.as_str(), None),
            RoomHost::Instance { service, .. } => {
                let instance = parent.as_ref().and_then(|it| it.topic().rsplit('/').next());
                (instance.unwrap_or_default(), Some(service.as_str()))
            }
        };
        let room = to_json(&RoomJson {
            id: new.id.as_str(),
            serial: &new.serial,
            server,
            state: RoomState::Creating,
            created_at: WallTime(now.wall),
            accessed_at: WallTime(now.wall),
            service,
            meta: new.meta.as_ref().map(|it| Encoded::new(it.as_bytes())),
        });
        let lease = Lease {
            expiry: Some(now.after(new.activate_within)),
            ownership: None,
            parent,
        };
        Ok(OpOutcome::Room {
            room: self.put(&key, &room, lease)?,
            created: Some(true),
        })
    }

    pub(super) fn activate_room(&mut self, id: &Name, serial: &str) -> Result<OpOutcome> {
        let key = Key::room(id);
        self.check_write(key.topic())?;
        let mut room = self.existing_room(id, &key)?;
        room.check("serial", serial)?;
        if !is_active(&room.json) {
            let patch = to_json(&json!({"state": RoomState::Active}));
            let lease = Lease {
                expiry: None,
                ..room.lease
            };
            room.json = self.put(&key, &json::merged(Some(&room.json), &patch), lease)?;
        }
        Ok(OpOutcome::Room {
            room: room.json,
            created: None,
        })
    }

    pub(super) fn get_room(&mut self, id: &Name) -> Result<OpOutcome> {
        Ok(OpOutcome::Room {
            room: self.existing_room(id, &Key::room(id))?.json,
            created: None,
        })
    }

    pub(super) fn delete_room(
        &mut self,
        id: &Name,
        serial: &str,
        state: Option<RoomState>,
    ) -> Result<OpOutcome> {
        let key = Key::room(id);
        self.check_write(key.topic())?;
        if let Some(room) = self.room(&key) {
            room.check("serial", serial)?;
            if let Some(state) = state {
                room.check("state", state.as_str())?;
            }
        }
        self.delete(&key).map(OpOutcome::Deleted)
    }

    pub(super) fn list_rooms(&mut self, paging: &Paging) -> Result<OpOutcome> {
        self.page_under(ROOMS, "", paging).map(OpOutcome::Rooms)
    }

    fn room(&mut self, key: &Key) -> Option<StoredRoom> {
        let entry = self.store.entry(key);
        let room = StoredRoom {
            json: Bytes::copy_from_slice(entry.value?),
            lease: entry.lease,
        };
        self.store.count_effort(room.json.len());
        Some(room)
    }

    fn existing_room(&mut self, id: &Name, key: &Key) -> Result<StoredRoom> {
        self.check_read(key)?;
        self.room(key)
            .ok_or_else(|| Code::NotFound.because(format!("there is no room {:?}", id.as_str())))
    }

    /// Picks the instance for a new room. Of equally loaded ones the first by name wins.
    fn place(&mut self, service: &Name, instance: Option<&Name>) -> Result<Key> {
        let (table, mut effort) = (&self.store.table, 0);
        let chosen = match instance {
            Some(instance) => Some(Key::instance(service, instance)),
            // An instance that the caller may not read is chosen last, and then refused.
            None => table
                .live
                .under(&services::prefix_of(service.as_str()), None)
                .filter(|record| !table.has_lapsed(&record.entry()))
                .map(|record| Key::stored(record.topic()))
                .inspect(|key| effort += SKIP_EFFORT + key.topic().len())
                .min_by_key(|key| {
                    (
                        !self.caller.rights.may_read(key.topic()),
                        table.children.count(key),
                    )
                }),
        };
        self.store.count_effort(effort);
        let service = service.as_str();
        if chosen
            .as_ref()
            .is_some_and(|key| self.check_read(key).is_err())
        {
            return Err(Code::Forbidden.because(format!(
                "no right to read the instances of service {service:?}"
            )));
        }
        chosen
            .filter(|key| self.store.entry(key).value.is_some())
            .ok_or_else(|| {
                let named = instance
                    .map(|name| format!(" {:?}", name.as_str()))
                    .unwrap_or_default();
                Code::NotFound.because(format!("service {service:?} has no live instance{named}"))
            })
    }
}

pub(super) fn is_active(room: &[u8]) -> bool {
    JsonNode::parse(room).member_is("state", RoomState::Active.as_str())
}
