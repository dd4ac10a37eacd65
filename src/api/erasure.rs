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
    pub as_of: Option<AsOf>,
    pub is_dry_run: bool,
}

/// The moment of a dry run. No position could name it, since a retained message that is not logged
/// takes no offset, and many messages share a millisecond.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(try_from = "String", into = "String")]
#[schemars(inline, with = "String")]
pub struct AsOf {
    /// The next offset.
    pub head: u64,
    /// The serial of the newest retained message.
    pub serial: u64,
    /// The log's time, and the Unix time.
    pub time: u64,
    pub wall: u64,
    /// How many long downtimes there had been, which an age is measured across.
    pub downtimes: u64,
}

impl From<AsOf> for String {
    fn from(it: AsOf) -> Self {
        format!(
            "{:x}-{:x}-{:x}-{:x}-{:x}",
            it.head, it.serial, it.time, it.wall, it.downtimes
        )
    }
}

impl TryFrom<String> for AsOf {
    type Error = &'static str;

    fn try_from(text: String) -> std::result::Result<Self, Self::Error> {
        let parts = text.splitn(5, '-').map(|it| u64::from_str_radix(it, 16));
        match Vec::from_iter(parts)[..] {
            [Ok(head), Ok(serial), Ok(time), Ok(wall), Ok(downtimes)] => Ok(Self {
                head,
                serial,
                time,
                wall,
                downtimes,
            }),
            _ => Err("must come from the reply to a dry run"),
        }
    }
}

/// Removes messages for good: from history, backlogs, retained messages and the data folder.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct EraseHistory {
    filter: FilterText,
    from: Option<PositionText>,
    to: Option<PositionText>,
    /// From the reply to a dry run. Positions mean what they did then, and later messages stay.
    as_of: Option<AsOf>,
    /// Only counts the messages.
    dry_run: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ErasedCounts {
    pub messages: u64,
    pub retained: u64,
    /// After a dry run, what has the same request erase just what was counted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub as_of: Option<AsOf>,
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
            as_of: self.as_of,
            is_dry_run: self.dry_run.unwrap_or(false),
        }))
    }
}
