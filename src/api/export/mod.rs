//! Exporting history as CSV or JSON lines, for `caddis history` and `GET /v1/history` alike.
//!
//! An export is a series of `history/export` requests, which its driver carries. So it holds one page
//! at a time, takes fair turns at the disk, and each page is read under the rights of that moment.

mod rows;
#[cfg(test)]
mod tests;

use base64::prelude::{BASE64_STANDARD, Engine};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

pub use rows::{ExportFormat, RowLayout, RowWriter};

use super::fields::invalid;
use super::values::{FilterText, Items, Label, PositionText, Whole, position_or};
use super::{Action, HistoryOp, HistoryQuery, OpRequest, PagePlace, QueryKind};
use crate::log::Offset;
use crate::mqtt::position::Position;
use crate::store::{Code, Encoded, Error, Result, to_json};

/// Reads a page of messages as the rows of an export. It pages as `history/read` does.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct ExportPage {
    filter: FilterText,
    from: Option<PositionText>,
    to: Option<PositionText>,
    format: Option<ExportFormat>,
    /// The members of each payload to show in its place.
    fields: Option<Items<String, { rows::MAX_FIELDS }>>,
    /// Leaves out messages from before this Unix time in milliseconds.
    not_before: Option<Whole>,
    /// The `trims` of the page before, if it had one.
    trims: Option<Whole>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ExportedRows<'a> {
    /// About 512 KiB of rows, without the titles.
    pub rows_base64: Encoded<'a, String>,
    #[serde(flatten)]
    pub place: PagePlace,
}

impl OpRequest for ExportPage {
    type Reply = ExportedRows<'static>;

    fn action(self) -> Result<Action> {
        let paths = self.fields.unwrap_or_default().read("fields")?;
        Ok(Action::History(HistoryOp::Query(HistoryQuery {
            filter: self.filter.0.into(),
            from: position_or(self.from, Position::Earliest),
            to: position_or(self.to, Position::Latest),
            known_trims: self.trims.map(u64::from),
            max_payload: None,
            kind: QueryKind::Export {
                layout: RowLayout::new(self.format.unwrap_or_default(), paths)?,
                not_before: self.not_before.map_or(0, u64::from),
            },
        })))
    }
}

fn parse_position(name: &str, text: &str) -> Result<Position> {
    let parsed = PositionText::try_from(Label(text.into()));
    parsed
        .map(|it| it.position)
        .map_err(|why| invalid(name, why))
}

/// Streams messages as CSV or as JSON lines.
#[derive(Default, JsonSchema)]
pub struct ExportOptions {
    #[schemars(with = "FilterText")]
    pub filter: String,
    #[schemars(with = "Option<PositionText>")]
    pub from: Option<String>,
    #[schemars(with = "Option<PositionText>")]
    pub to: Option<String>,
    #[schemars(default)]
    pub format: ExportFormat,
    /// The members of each payload to show in its place.
    #[schemars(default, rename = "field")]
    pub fields: Vec<String>,
}

pub struct Export {
    filter: String,
    from: String,
    to: Option<String>,
    layout: RowLayout,
    /// This is `from`, if that is a time. The wall clock may have stepped back since.
    not_before: u64,
    /// The offset that it stops at, once the first reply has given the head of the log.
    end: Option<Offset>,
    /// Where its first page ended, and where its last did.
    done: Option<(Offset, Offset)>,
    /// The count of trims that came before, and so took nothing from this export.
    trims: Option<u64>,
    is_complete: bool,
}

/// A reply to `history/export`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ExportReply<'a> {
    rows_base64: &'a str,
    next: Offset,
    more: bool,
    gap: bool,
    trims: Option<u64>,
    end: Option<Offset>,
}

impl Export {
    /// The op that each of its requests is sent to.
    pub const OP: &str = "history/export";

    /// The broker judges the filter, at the first request.
    pub fn new(options: ExportOptions) -> Result<Self> {
        let from = options.from.unwrap_or_else(|| "earliest".into());
        let not_before = match parse_position("from", &from)? {
            Position::Time(unix_ms) => unix_ms,
            _ => 0,
        };
        let to = options.to.as_ref().map(|it| parse_position("to", it));
        let has_own_end = to.transpose()?.is_some_and(|it| it != Position::Latest);
        Ok(Self {
            filter: options.filter,
            from,
            to: options.to.filter(|_| has_own_end),
            layout: RowLayout::new(options.format, options.fields)?,
            not_before,
            end: None,
            trims: None,
            done: None,
            is_complete: false,
        })
    }

    /// The JSON of the next request, or `None` once the export is complete.
    pub fn next_request(&self) -> Option<Vec<u8>> {
        let (from, to) = match (self.end, &self.to) {
            // This asks only where the log ends, so that an export of a busy broker does too.
            // A count is located at the same moment, or later messages would push it past that end.
            (None, _) if matches!(self.from.parse(), Ok(Position::Last(_))) => {
                ("latest", Some(self.from.clone()))
            }
            (None, _) => ("latest", None),
            (Some(end), None) => (&*self.from, Some(end.to_string())),
            (Some(_), to) => (&*self.from, to.clone()),
        };
        let request = json!({
            "filter": self.filter,
            "from": from,
            "to": to,
            "format": self.layout.format,
            "fields": self.layout.fields,
            "notBefore": self.not_before,
            "trims": self.trims,
        });
        (!self.is_complete).then(|| to_json(&request))
    }

    /// How many offsets it has gone through since its first page, and of how many.
    pub fn progress(&self) -> Option<(u64, u64)> {
        let ((first, next), end) = self.done.zip(self.end)?;
        Some((next.saturating_sub(first), end.saturating_sub(first)))
    }

    /// Takes the successful reply to the last request, and returns the output that it makes.
    pub fn take_reply(&mut self, reply: &[u8]) -> Result<Vec<u8>> {
        let page: ExportReply<'_> = serde_json::from_slice(reply).map_err(unreadable)?;
        let Some(head) = self.end else {
            self.end = Some(page.next);
            if let Some(first) = page.end {
                self.from = first.to_string();
            }
            return Ok(Vec::new());
        };
        if page.gap {
            return Err(self.gap());
        }
        self.trims = page.trims.or(self.trims);
        let mut output = match self.done {
            None => self.layout.header(),
            Some(_) => Vec::new(),
        };
        (BASE64_STANDARD.decode_vec(page.rows_base64, &mut output)).map_err(unreadable)?;
        let (next, end) = (page.next, page.end.map_or(head, |end| end.min(head)));
        self.to.take_if(|_| page.end.is_some());
        self.is_complete = next >= end || !page.more;
        self.done = Some((self.done.map_or(next, |(first, _)| first), next));
        (self.from, self.end) = (next.to_string(), Some(end));
        Ok(output)
    }

    fn gap(&self) -> Error {
        let from = &self.from;
        Code::Conflict.because(match self.done {
            None if from != "earliest" => format!( "history no longer has all that matches from {from} on: export from earliest to get what is left"
            ),
            _ => format!( "the export is incomplete: retention overtook it, or the log is damaged, from {from} on"
            ),
        })
    }

    /// The last line of an export that has failed, for output that has no exit status.
    pub fn last_line(&self, error: Error) -> Vec<u8> {
        self.layout.error_line(error)
    }
}

fn unreadable(error: impl std::error::Error) -> Error {
    Code::Unavailable.because(format!("cannot read a page of history: {error}"))
}
