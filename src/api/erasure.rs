//! The fields of `history/erase`.

use std::sync::Arc;

use super::fields::{Fields, invalid};
use super::{Action, messages};
use crate::mqtt::position::Position;
use crate::store::Result;

#[derive(Debug)]
pub struct EraseOp {
    pub filter: Arc<str>,
    pub from: Position,
    pub to: Position,
    pub is_dry_run: bool,
}

pub(super) fn erase(fields: &mut Fields<'_>) -> Result<Action> {
    let filter = messages::filter(fields)?;
    // As a topic filter it would be valid, and erase nothing.
    if filter.starts_with("$share/") || filter.starts_with("$replay/") {
        return Err(invalid("filter", "cannot start with $share/ or $replay/"));
    }

    Ok(Action::Erase(EraseOp {
        filter: filter.into(),
        from: messages::position(fields, "from")?.unwrap_or(Position::Earliest),
        to: messages::position(fields, "to")?.unwrap_or(Position::Latest),
        is_dry_run: fields.flag("dryRun")?.unwrap_or(false),
    }))
}
