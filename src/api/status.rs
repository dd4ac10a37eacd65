//! The `broker/status` op.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Action, OpRequest};
use crate::store::{Result, WallTime};

/// Gives the broker's time, and says who the caller is. It is cheap enough to ask often.
#[derive(Deserialize, JsonSchema)]
pub(super) struct GetStatus {}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BrokerStatus<'a> {
    pub time: WallTime,
    pub user: Option<&'a str>,
    pub admin: bool,
    /// Only admins get it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub furthest_behind: Option<FurthestBehind<'a>>,
}

/// Whoever has been owed a message for longest.
#[derive(Serialize, JsonSchema)]
pub struct FurthestBehind<'a> {
    #[schemars(extend("enum" = ["client", "group", "bridge"]))]
    pub kind: &'a str,
    pub name: &'a str,
    /// The age of that message in seconds.
    pub lag: u64,
}

impl OpRequest for GetStatus {
    type Reply = BrokerStatus<'static>;

    fn action(self) -> Result<Action> {
        Ok(Action::Status)
    }
}
