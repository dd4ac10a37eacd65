//! The fields of `retained/*`.

use std::sync::Arc;

use super::fields::Fields;
use super::{Action, messages};
use crate::mqtt::topic;
use crate::store::{Paging, Result};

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

pub(super) fn list(fields: &mut Fields<'_>) -> Result<Action> {
    Ok(Action::Retained(RetainedOp::List {
        filter: messages::filter(fields)?.into(),
        paging: fields.paging(topic::MAX_LEN)?,
        max_payload: messages::max_payload(fields)?,
    }))
}

pub(super) fn delete(fields: &mut Fields<'_>) -> Result<Action> {
    let filter = messages::filter(fields)?.into();
    Ok(Action::Retained(RetainedOp::Delete { filter }))
}
