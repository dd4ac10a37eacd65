//! The fields of `publish` and `history/*`.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::export::RowLayout;
use super::fields::{Fields, excerpt, invalid};
use super::payload::check_path;
use super::{Action, REQUEST_PREFIX};
use crate::auth;
use crate::mqtt::position::Position;
use crate::mqtt::topic;
use crate::store::{Code, Op, Paging, PublishOp, Result};

const DEFAULT_POINTS: usize = 500;
const MAX_POINTS: usize = 5000;

#[derive(Debug)]
pub enum HistoryOp {
    Query(HistoryQuery),
    Info,
}

/// Asks about the messages that match a filter, from one position up to another.
#[derive(Clone, Debug)]
pub struct HistoryQuery {
    pub filter: Arc<str>,
    pub from: Position,
    /// It is exclusive.
    pub to: Position,
    /// With this count of trims, only later ones are a gap at an offset.
    pub known_trims: Option<u64>,
    /// Longer payloads are shown cut.
    pub max_payload: Option<usize>,
    pub kind: QueryKind,
}

#[derive(Clone, Debug)]
pub enum QueryKind {
    Read {
        limit: usize,
    },
    /// A page of `Read` as the rows of an export, without those that show an earlier Unix time.
    Export {
        layout: RowLayout,
        not_before: u64,
    },
    State(Paging),
    Series {
        field: Option<String>,
        points: usize,
    },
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
    Ok(Action::History(HistoryOp::Query(HistoryQuery {
        filter: filter(fields)?.into(),
        from: position(fields, "from")?.unwrap_or(Position::Earliest),
        to: position(fields, "to")?.unwrap_or(Position::Latest),
        known_trims: fields.integer("trims", 0..=u64::MAX)?,
        max_payload: max_payload(fields)?,
        kind: QueryKind::Read {
            limit: fields.limit()?,
        },
    })))
}

pub(super) fn state(fields: &mut Fields<'_>) -> Result<Action> {
    Ok(Action::History(HistoryOp::Query(HistoryQuery {
        filter: filter(fields)?.into(),
        from: position(fields, "from")?.unwrap_or(Position::Earliest),
        to: position(fields, "at")?.unwrap_or(Position::Latest),
        known_trims: None,
        max_payload: max_payload(fields)?,
        kind: QueryKind::State(fields.paging(u16::MAX.into())?),
    })))
}

pub(super) fn series(fields: &mut Fields<'_>) -> Result<Action> {
    let path = |path: String| match check_path(&path) {
        Ok(()) => Ok(path),
        Err(why) => Err(invalid("field", format_args!("{:?} {why}", excerpt(&path)))),
    };
    Ok(Action::History(HistoryOp::Query(HistoryQuery {
        filter: filter(fields)?.into(),
        from: fields.need("from", position)?,
        to: position(fields, "to")?.unwrap_or(Position::Latest),
        known_trims: None,
        max_payload: None,
        kind: QueryKind::Series {
            field: fields.label("field")?.map(path).transpose()?,
            points: fields
                .integer("points", 1..=MAX_POINTS)?
                .unwrap_or(DEFAULT_POINTS),
        },
    })))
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

pub(super) fn max_payload(fields: &mut Fields<'_>) -> Result<Option<usize>> {
    fields.integer("maxPayload", 0..=u32::MAX as usize)
}

pub(super) fn position(fields: &mut Fields<'_>, name: &str) -> Result<Option<Position>> {
    (fields.label(name)?.map(|text| parse_position(name, &text))).transpose()
}

pub(super) fn parse_position(name: &str, text: &str) -> Result<Position> {
    text.parse()
        .map_err(|why| invalid(name, format_args!("is not valid: {why}")))
}
