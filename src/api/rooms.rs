//! The `room/*` ops.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::fields::invalid;
use super::values::{
    AnyJson, Label, Lifetime, NameText, PageLimit, ShortText, WaitTimeout, after_wait, paging,
};
use super::{Action, Deleted, OpRequest};
use crate::store::{
    Encoded, Key, MAX_KEY_LEN, Name, NewRoom, Op, Result, RoomHost, RoomJson, RoomState, Watch,
};

const DEFAULT_ACTIVATE_WITHIN_MS: u64 = 30_000;

/// Creates a room, or gives the one that has this id already.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct CreateRoom {
    id: NameText,
    /// Any text that is unique to this attempt.
    serial: Label,
    /// The server, or with `service` its instance. One of the two is required.
    server: Option<Label>,
    /// The room goes to a live instance of this, by default the one with the fewest rooms.
    service: Option<NameText>,
    #[serde(default, deserialize_with = "AnyJson::given")]
    meta: Option<AnyJson>,
    /// The seconds after which the room is deleted, unless it is active: 30 by default.
    activate_within: Option<Lifetime>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct RoomReply<'a> {
    /// Only `room/create` has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub created: Option<bool>,
    pub room: Encoded<'a, RoomJson<'a>>,
}

impl OpRequest for CreateRoom {
    type Reply = RoomReply<'static>;

    fn action(self) -> Result<Action> {
        let host = match (self.service, self.server) {
            (Some(NameText(service)), server) => {
                let instance = server.map(|it| Name::new(&it.0)).transpose();
                let instance = instance.map_err(|why| invalid("server", why))?;
                RoomHost::Instance { service, instance }
            }
            (None, Some(Label(server))) => RoomHost::Server(server),
            (None, None) => return Err(invalid("server or service", "is required")),
        };
        Ok(Action::Store(Op::CreateRoom(NewRoom {
            id: self.id.0,
            serial: self.serial.0,
            host,
            meta: self.meta.map(|it| it.checked("meta")).transpose()?,
            activate_within: (self.activate_within).map_or(DEFAULT_ACTIVATE_WITHIN_MS, |it| it.ms),
        })))
    }
}

/// Makes a room active, if it is still the same creation.
#[derive(Deserialize, JsonSchema)]
pub(super) struct ActivateRoom {
    id: NameText,
    serial: Label,
}

impl OpRequest for ActivateRoom {
    type Reply = RoomReply<'static>;

    fn action(self) -> Result<Action> {
        let (id, serial) = (self.id.0, self.serial.0);
        Ok(Action::Store(Op::ActivateRoom { id, serial }))
    }
}

/// Reads a room.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct GetRoom {
    id: NameText,
    /// Waits until the room is active, or has gone.
    wait_active: Option<bool>,
    wait_timeout: Option<WaitTimeout>,
}

impl OpRequest for GetRoom {
    type Reply = RoomReply<'static>;

    fn action(self) -> Result<Action> {
        let id = self.id.0;
        let watch = (self.wait_active == Some(true)).then(|| Watch::Activation {
            room: Key::room(&id),
        });
        Ok(after_wait(watch, self.wait_timeout, Op::GetRoom { id }))
    }
}

/// Deletes a room, if its serial and any state that is given are the same.
#[derive(Deserialize, JsonSchema)]
pub(super) struct DeleteRoom {
    id: NameText,
    serial: Label,
    state: Option<RoomState>,
}

impl OpRequest for DeleteRoom {
    type Reply = Deleted;

    fn action(self) -> Result<Action> {
        Ok(Action::Store(Op::DeleteRoom {
            id: self.id.0,
            serial: self.serial.0,
            state: self.state,
        }))
    }
}

/// Lists rooms in the order of their ids.
#[derive(Deserialize, JsonSchema)]
pub(super) struct ListRooms {
    /// The last id of the page before.
    after: Option<ShortText<MAX_KEY_LEN>>,
    limit: Option<PageLimit>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct RoomList<'a> {
    pub rooms: Encoded<'a, Vec<RoomJson<'a>>>,
    pub more: bool,
}

impl OpRequest for ListRooms {
    type Reply = RoomList<'static>;

    fn action(self) -> Result<Action> {
        let paging = paging(self.after, self.limit);
        Ok(Action::Store(Op::ListRooms { paging }))
    }
}
