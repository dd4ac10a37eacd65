//! The `cluster/status` op.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Action, OpRequest};
use crate::store::Result;

/// Shows a cluster's living nodes, as the one that answers sees them.
#[derive(Deserialize, JsonSchema)]
pub(super) struct GetClusterStatus {}

#[derive(Serialize, JsonSchema)]
pub struct ClusterOverview<'a> {
    /// The last entry of the stream that this node has applied.
    pub sequence: u64,
    /// The features that all nodes have.
    pub features: Vec<&'a str>,
    /// They are in name order. A lone broker has none.
    pub nodes: Vec<NodeOverview<'a>>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeOverview<'a> {
    pub node: &'a str,
    /// Whether it is the one that answers.
    #[serde(rename = "self")]
    pub is_self: bool,
    pub version: Option<&'a str>,
    pub features: Vec<&'a str>,
    /// How many entries it was behind when it wrote its last.
    pub lag: u64,
    /// The seconds since then.
    pub silence: f64,
    pub connections: usize,
    /// Whether the settings in its files are the cluster's.
    pub settings_agree: Option<bool>,
    /// Whether the last digest of its state was the same as this node's.
    pub state_agrees: Option<bool>,
}

impl OpRequest for GetClusterStatus {
    type Reply = ClusterOverview<'static>;

    fn action(self) -> Result<Action> {
        Ok(Action::ClusterStatus)
    }
}
