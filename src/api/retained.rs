//! The `retained/*` ops.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::messages::PayloadJson;
use super::values::{FilterText, MaxPayload, PageLimit, ShortText, paging};
use super::{Action, OpRequest};
use crate::store::{Encoded, Paging, Result, WallTime};

#[derive(Debug)]
pub enum RetainedOp {
    List {
        filter: Arc<str>,
        paging: Paging,
        max_payload: Option<usize>,
    },
    Delete {
        filter: Arc<str>,
    },
}

/// Lists retained messages in topic order.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct ListRetained {
    filter: FilterText,
    /// The last topic of the page before.
    after: Option<ShortText>,
    limit: Option<PageLimit>,
    max_payload: Option<MaxPayload>,
}

#[derive(Serialize, JsonSchema)]
pub struct RetainedList<'a> {
    pub messages: Encoded<'a, Vec<RetainedJson<'a>>>,
    pub more: bool,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "RetainedMessage")]
pub struct RetainedJson<'a> {
    /// It is null for keys, for `$SYS` and for what 0.1.0 stored.
    pub time: Option<WallTime>,
    pub topic: &'a str,
    pub qos: u8,
    #[serde(flatten)]
    pub payload: PayloadJson<'a>,
}

impl OpRequest for ListRetained {
    type Reply = RetainedList<'static>;

    fn action(self) -> Result<Action> {
        Ok(Action::Retained(RetainedOp::List {
            filter: self.filter.0.into(),
            paging: paging(self.after, self.limit),
            max_payload: self.max_payload.map(usize::from),
        }))
    }
}

/// Clears the retained messages that match. Subscribers get the empty messages.
#[derive(Deserialize, JsonSchema)]
pub(super) struct DeleteRetained {
    filter: FilterText,
}

#[derive(Serialize, JsonSchema)]
pub struct DeletedCount {
    pub deleted: u64,
}

impl OpRequest for DeleteRetained {
    type Reply = DeletedCount;

    fn action(self) -> Result<Action> {
        let filter = self.filter.0.into();
        Ok(Action::Retained(RetainedOp::Delete { filter }))
    }
}
