//! The fields of `publish` and `history/*`.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::fields::{Fields, excerpt, invalid};
use super::{Action, REQUEST_PREFIX};
use crate::auth;
use crate::mqtt::position::Position;
use crate::mqtt::topic;
use crate::store::{Code, Op, PublishOp, Result};

#[derive(Debug)]
pub enum HistoryOp {
    Read {
        filter: Arc<str>,
        from: Position,
        limit: usize,
    },
    Info,
}

pub(super) fn publish(fields: &mut Fields<'_>) -> Result<Action> {
    let topic = fields.need("topic", Fields::word)?;
    topic::validate_name(&topic)
        .map_err(|why| invalid("topic", format_args!("is not valid: {why}")))?;
    if auth::is_reserved(&topic) || topic.starts_with(REQUEST_PREFIX) {
        return Err(Code::Forbidden.because(format!(
            "topic {:?} is reserved for the broker",
            excerpt(&topic)
        )));
    }
    let payload = match (fields.text("payload")?, fields.text("payloadBase64")?) {
        (Some(text), None) => text.into_bytes(),
        (None, Some(encoded)) => BASE64_STANDARD
            .decode(encoded)
            .map_err(|why| invalid("payloadBase64", format_args!("is not base64: {why}")))?,
        _ => {
            return Err(invalid(
                "publish",
                "needs exactly one of payload and payloadBase64",
            ));
        }
    };
    Ok(Action::Store(Op::Publish(PublishOp {
        topic: topic.into(),
        payload: payload.into(),
        qos: fields.qos()?,
        retain: fields.flag("retain")?.unwrap_or(false),
    })))
}

pub(super) fn read(fields: &mut Fields<'_>) -> Result<Action> {
    Ok(Action::History(HistoryOp::Read {
        filter: filter(fields)?.into(),
        from: fields
            .label("from")?
            .map_or(Ok(Position::Earliest), |from| position(&from))?,
        limit: fields.limit()?,
    }))
}

pub(super) fn info(_: &mut Fields<'_>) -> Result<Action> {
    Ok(Action::History(HistoryOp::Info))
}

pub(super) fn filter(fields: &mut Fields<'_>) -> Result<String> {
    let filter = fields.need("filter", Fields::word)?;
    topic::validate_filter(&filter)
        .map_err(|why| invalid("filter", format_args!("is not valid: {why}")))?;
    Ok(filter.into_owned())
}

pub(super) fn position(from: &str) -> Result<Position> {
    from.parse()
        .map_err(|why| invalid("from", format_args!("is not valid: {why}")))
}
