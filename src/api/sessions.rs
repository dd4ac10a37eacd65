//! The fields of `session/*`.

use super::fields::Fields;
use super::{Action, messages};
use crate::mqtt::QoS;
use crate::store::{Paging, Result};

/// An op on sessions. A `client_id` of `None` means the caller's own session.
#[derive(Debug)]
pub enum SessionOp {
    Get {
        client_id: Option<String>,
    },
    List(Paging),
    Seek {
        client_id: Option<String>,
        filter: String,
        from: String,
        qos: QoS,
    },
    Delete {
        client_id: String,
    },
}

pub(super) fn get(fields: &mut Fields<'_>) -> Result<Action> {
    Ok(Action::Session(SessionOp::Get {
        client_id: fields.word("clientId")?.map(String::from),
    }))
}

pub(super) fn list(fields: &mut Fields<'_>) -> Result<Action> {
    Ok(Action::Session(SessionOp::List(
        fields.paging(u16::MAX.into())?,
    )))
}

pub(super) fn seek(fields: &mut Fields<'_>) -> Result<Action> {
    let from = fields.need("from", Fields::label)?;
    messages::parse_position("from", &from)?;
    Ok(Action::Session(SessionOp::Seek {
        client_id: fields.word("clientId")?.map(String::from),
        filter: messages::filter(fields)?,
        from,
        qos: fields.qos()?,
    }))
}

pub(super) fn delete(fields: &mut Fields<'_>) -> Result<Action> {
    Ok(Action::Session(SessionOp::Delete {
        client_id: fields.need("clientId", Fields::word)?.into_owned(),
    }))
}
