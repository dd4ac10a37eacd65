//! The `history/*` ops that read.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::export::RowLayout;
use super::fields::{excerpt, invalid};
use super::messages::MessageJson;
use super::payload::check_path;
use super::values::{
    FilterText, Label, MaxPayload, PageLimit, PositionText, ShortText, Whole, page_limit, paging,
    position_or,
};
use super::{Action, OpRequest};
use crate::log::Offset;
use crate::mqtt::position::Position;
use crate::store::{Encoded, Paging, Result, WallTime};

const DEFAULT_POINTS: usize = 500;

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

/// Reads a page of messages, from `earliest` up to `latest` by default.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct ReadHistory {
    filter: FilterText,
    from: Option<PositionText>,
    to: Option<PositionText>,
    limit: Option<PageLimit>,
    /// The `trims` of the page before, if it had one.
    trims: Option<Whole>,
    max_payload: Option<MaxPayload>,
}

#[derive(Serialize, JsonSchema)]
pub struct HistoryPage<'a> {
    pub messages: Encoded<'a, Vec<MessageJson<'a>>>,
    #[serde(flatten)]
    pub place: PagePlace,
}

#[derive(Serialize, JsonSchema)]
pub struct PagePlace {
    /// The `from` of the next page.
    pub next: Offset,
    pub more: bool,
    /// Whether messages before this page may have been removed.
    pub gap: bool,
    /// The offset to pass in later pages, in place of a `to` that is an age or a count.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end: Option<Offset>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trims: Option<u64>,
}

impl OpRequest for ReadHistory {
    type Reply = HistoryPage<'static>;

    fn action(self) -> Result<Action> {
        Ok(Action::History(HistoryOp::Query(HistoryQuery {
            filter: self.filter.0.into(),
            from: position_or(self.from, Position::Earliest),
            to: position_or(self.to, Position::Latest),
            known_trims: self.trims.map(u64::from),
            max_payload: self.max_payload.map(usize::from),
            kind: QueryKind::Read {
                limit: page_limit(self.limit),
            },
        })))
    }
}

/// Gives each topic's newest message before a position, in topic order.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct ReadState {
    filter: FilterText,
    /// Leaves out the topics that have had no message since this position.
    from: Option<PositionText>,
    at: Option<PositionText>,
    /// The last topic of the page before.
    after: Option<ShortText>,
    limit: Option<PageLimit>,
    max_payload: Option<MaxPayload>,
}

#[derive(Serialize, JsonSchema)]
pub struct StatePage<'a> {
    pub messages: Encoded<'a, Vec<MessageJson<'a>>>,
    pub more: bool,
    /// Whether a topic's newest message may have been removed.
    pub gap: bool,
    /// The offset to pass in later pages, in place of an `at` that is an age or a count.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end: Option<Offset>,
}

impl OpRequest for ReadState {
    type Reply = StatePage<'static>;

    fn action(self) -> Result<Action> {
        Ok(Action::History(HistoryOp::Query(HistoryQuery {
            filter: self.filter.0.into(),
            from: position_or(self.from, Position::Earliest),
            to: position_or(self.at, Position::Latest),
            known_trims: None,
            max_payload: self.max_payload.map(usize::from),
            kind: QueryKind::State(paging(self.after, self.limit)),
        })))
    }
}

/// Sums up the numbers in payloads as points to plot, for at most 100 topics.
#[derive(Deserialize, JsonSchema)]
pub(super) struct ReadSeries {
    filter: FilterText,
    from: PositionText,
    to: Option<PositionText>,
    /// The JSON member that holds the number, such as `a.b`. By default it is the whole payload.
    field: Option<Label>,
    /// The most points for each topic: 500 by default.
    points: Option<Whole<1, 5000>>,
}

#[derive(Serialize, JsonSchema)]
pub struct SeriesList<'a> {
    pub series: Vec<Encoded<'a, SeriesJson<'a>>>,
    /// The seconds that each point covers.
    pub step: Option<u64>,
    pub more: bool,
    pub gap: bool,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Series")]
pub struct SeriesJson<'a> {
    pub topic: &'a str,
    pub points: Vec<PointJson>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Point")]
pub struct PointJson {
    pub time: WallTime,
    pub count: u64,
    pub min: f64,
    pub max: f64,
    pub mean: f64,
    pub last: f64,
}

impl OpRequest for ReadSeries {
    type Reply = SeriesList<'static>;

    fn action(self) -> Result<Action> {
        if let Some(Label(path)) = &self.field {
            check_path(path)
                .map_err(|why| invalid("field", format_args!("{:?} {why}", excerpt(path))))?;
        }
        Ok(Action::History(HistoryOp::Query(HistoryQuery {
            filter: self.filter.0.into(),
            from: self.from.position,
            to: position_or(self.to, Position::Latest),
            known_trims: None,
            max_payload: None,
            kind: QueryKind::Series {
                field: self.field.map(|it| it.0),
                points: self.points.map_or(DEFAULT_POINTS, |it| it.0 as usize),
            },
        })))
    }
}

/// Says where history starts and ends, and how much room it takes.
#[derive(Deserialize, JsonSchema)]
pub(super) struct DescribeHistory {}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HistoryInfo<'a> {
    pub earliest: Offset,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub earliest_at: Option<WallTime>,
    pub next: Offset,
    pub bytes: u64,
    /// For admins, the first levels that take the most room.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trees: Option<Vec<TreeSize<'a>>>,
}

#[derive(Serialize, JsonSchema)]
pub struct TreeSize<'a> {
    pub prefix: &'a str,
    pub bytes: u64,
}

impl OpRequest for DescribeHistory {
    type Reply = HistoryInfo<'static>;

    fn action(self) -> Result<Action> {
        Ok(Action::History(HistoryOp::Info))
    }
}
