//! The fields of `bridge/*`.

use super::fields::Fields;
use super::{Action, messages};
use crate::mqtt::position::Position;
use crate::store::Result;

#[derive(Debug)]
pub enum BridgeOp {
    List,
    Seek { name: String, from: Position },
    Delete { name: String },
}

pub(super) fn list(_: &mut Fields<'_>) -> Result<Action> {
    Ok(Action::Bridge(BridgeOp::List))
}

pub(super) fn seek(fields: &mut Fields<'_>) -> Result<Action> {
    Ok(Action::Bridge(BridgeOp::Seek {
        name: fields.need("name", Fields::word)?.into_owned(),
        from: fields.need("from", messages::position)?,
    }))
}

pub(super) fn delete(fields: &mut Fields<'_>) -> Result<Action> {
    let name = fields.need("name", Fields::word)?.into_owned();
    Ok(Action::Bridge(BridgeOp::Delete { name }))
}
