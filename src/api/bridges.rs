//! The `bridge/*` ops.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::values::{LooseText, PositionText};
use super::{Action, Deleted, Done, OpRequest};
use crate::mqtt::position::Position;
use crate::store::Result;

#[derive(Debug)]
pub enum BridgeOp {
    List,
    Seek { name: String, from: Position },
    Delete { name: String },
}

/// Lists the bridges, with how far behind each is.
#[derive(Deserialize, JsonSchema)]
pub(super) struct ListBridges {}

#[derive(Serialize, JsonSchema)]
pub struct BridgeList<'a> {
    pub bridges: Vec<BridgeJson<'a>>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Bridge")]
pub struct BridgeJson<'a> {
    pub name: &'a str,
    pub connected: bool,
    /// The messages that it has yet to send.
    pub pending: u64,
    /// The age of the oldest in seconds, or 0.
    pub lag: u64,
    pub sent: u64,
    pub received: u64,
    /// How many of its messages have become dead letters.
    pub dead: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<&'a str>,
}

impl OpRequest for ListBridges {
    type Reply = BridgeList<'static>;

    fn action(self) -> Result<Action> {
        Ok(Action::Bridge(BridgeOp::List))
    }
}

/// Has a bridge send from a position on. Its peer takes those messages as new.
#[derive(Deserialize, JsonSchema)]
pub(super) struct SeekBridge {
    name: LooseText,
    from: PositionText,
}

impl OpRequest for SeekBridge {
    type Reply = Done;

    fn action(self) -> Result<Action> {
        let (name, from) = (self.name.0, self.from.position);
        Ok(Action::Bridge(BridgeOp::Seek { name, from }))
    }
}

/// Forgets a bridge that has left the configuration, and lets go of what it was owed.
#[derive(Deserialize, JsonSchema)]
pub(super) struct DeleteBridge {
    name: LooseText,
}

impl OpRequest for DeleteBridge {
    type Reply = Deleted;

    fn action(self) -> Result<Action> {
        Ok(Action::Bridge(BridgeOp::Delete { name: self.name.0 }))
    }
}
