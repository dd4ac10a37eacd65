//! The `history/erase` op.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::fields::invalid;
use super::values::{FilterText, PositionText, position_or};
use super::{Action, OpRequest};
use crate::mqtt::position::Position;
use crate::store::Result;

#[derive(Debug)]
pub struct EraseOp {
    pub filter: Arc<str>,
    pub from: Position,
    pub to: Position,
    pub is_dry_run: bool,
}

/// Removes messages for good: from history, backlogs, retained messages and the data folder.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct EraseHistory {
    filter: FilterText,
    from: Option<PositionText>,
    to: Option<PositionText>,
    /// Only counts the messages.
    dry_run: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
pub struct ErasedCounts {
    pub messages: u64,
    pub retained: u64,
}

impl OpRequest for EraseHistory {
    type Reply = ErasedCounts;

    fn action(self) -> Result<Action> {
        let filter = self.filter.0;
        // As a topic filter it would be valid, and erase nothing.
        if filter.starts_with("$share/") || filter.starts_with("$replay/") {
            return Err(invalid("filter", "cannot start with $share/ or $replay/"));
        }
        Ok(Action::Erase(EraseOp {
            filter: filter.into(),
            from: position_or(self.from, Position::Earliest),
            to: position_or(self.to, Position::Latest),
            is_dry_run: self.dry_run.unwrap_or(false),
        }))
    }
}
