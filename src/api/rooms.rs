//! The fields of `room/*`.

use super::Action;
use super::fields::{Fields, invalid};
use crate::store::{Key, MAX_KEY_LEN, NewRoom, Op, Result, RoomHost, RoomState, Watch};

const DEFAULT_ACTIVATE_WITHIN_MS: u64 = 30_000;

pub(super) fn create(fields: &mut Fields<'_>) -> Result<Action> {
    Ok(Action::Store(Op::CreateRoom(NewRoom {
        id: fields.need("id", Fields::name)?,
        serial: fields.need("serial", Fields::label)?,
        host: match fields.name("service")? {
            Some(service) => RoomHost::Instance {
                service,
                instance: fields.name("server")?,
            },
            None => RoomHost::Server(
                fields
                    .label("server")?
                    .ok_or_else(|| invalid("server or service", "is required"))?,
            ),
        },
        meta: fields.json("meta")?,
        activate_within: fields
            .lifetime("activateWithin")?
            .unwrap_or(DEFAULT_ACTIVATE_WITHIN_MS),
    })))
}

pub(super) fn activate(fields: &mut Fields<'_>) -> Result<Action> {
    Ok(Action::Store(Op::ActivateRoom {
        id: fields.need("id", Fields::name)?,
        serial: fields.need("serial", Fields::label)?,
    }))
}

pub(super) fn get(fields: &mut Fields<'_>) -> Result<Action> {
    let id = fields.need("id", Fields::name)?;
    let watch = fields
        .flag("waitActive")?
        .unwrap_or(false)
        .then(|| Watch::Activation {
            room: Key::room(&id),
        });
    fields.after_wait(watch, Op::GetRoom { id })
}

pub(super) fn delete(fields: &mut Fields<'_>) -> Result<Action> {
    let state_named = |name: String| {
        let state = [RoomState::Creating, RoomState::Active]
            .into_iter()
            .find(|state| state.as_str() == name);
        state.ok_or_else(|| invalid("state", "must be \"creating\" or \"active\""))
    };
    Ok(Action::Store(Op::DeleteRoom {
        id: fields.need("id", Fields::name)?,
        serial: fields.need("serial", Fields::label)?,
        state: fields.text("state")?.map(state_named).transpose()?,
    }))
}

pub(super) fn list(fields: &mut Fields<'_>) -> Result<Action> {
    Ok(Action::Store(Op::ListRooms {
        paging: fields.paging(MAX_KEY_LEN)?,
    }))
}
