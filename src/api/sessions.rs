//! The fields of `session/*` and `client/events`.

use super::fields::{Fields, invalid};
use super::{Action, messages};
use crate::mqtt::QoS;
use crate::store::{Paging, Result};

const MAX_SEARCH_LEN: usize = 1024;

/// An op on sessions. A `client_id` of `None` means the caller's own session.
#[derive(Debug)]
pub enum SessionOp {
    Get {
        client_id: Option<String>,
    },
    List(SessionQuery),
    Seek {
        client_id: Option<String>,
        filter: String,
        from: String,
        qos: QoS,
    },
    Disconnect {
        client_id: String,
    },
    Delete {
        client_id: String,
    },
    Events {
        client_id: String,
    },
}

#[derive(Debug)]
pub struct SessionQuery {
    /// A part of the client id or of the user's name, in lower case.
    pub search: Option<String>,
    pub online: Option<bool>,
    pub paging: Paging,
}

pub(super) fn get(fields: &mut Fields<'_>) -> Result<Action> {
    Ok(Action::Session(SessionOp::Get {
        client_id: fields.word("clientId")?.map(String::from),
    }))
}

pub(super) fn list(fields: &mut Fields<'_>) -> Result<Action> {
    let search = fields.word("search")?;
    if search.as_ref().is_some_and(|it| it.len() > MAX_SEARCH_LEN) {
        let why = format_args!("cannot be longer than {MAX_SEARCH_LEN} bytes");
        return Err(invalid("search", why));
    }
    Ok(Action::Session(SessionOp::List(SessionQuery {
        search: search.map(|it| it.chars().flat_map(char::to_lowercase).collect()),
        online: fields.flag("online")?,
        paging: fields.paging(u16::MAX.into())?,
    })))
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

pub(super) fn disconnect(fields: &mut Fields<'_>) -> Result<Action> {
    let client_id = fields.need("clientId", Fields::word)?.into_owned();
    Ok(Action::Session(SessionOp::Disconnect { client_id }))
}

pub(super) fn events(fields: &mut Fields<'_>) -> Result<Action> {
    let client_id = fields.need("clientId", Fields::word)?.into_owned();
    Ok(Action::Session(SessionOp::Events { client_id }))
}
