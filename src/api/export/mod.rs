//! Exporting history as CSV or JSON lines, for `caddis history` and `GET /v1/history` alike.
//!
//! An export is a series of `history/read` requests, which its driver carries. So it holds one page
//! at a time, takes fair turns at the disk, and each page is read under the rights of that moment.

mod rows;
#[cfg(test)]
mod tests;

use serde::Deserialize;
use serde_json::value::RawValue;

pub use rows::ExportFormat;

use super::fields::{MAX_LIMIT, excerpt, invalid};
use super::messages::parse_position;
use super::payload::check_path;
use crate::log::Offset;
use crate::mqtt::position::{Position, format_time};
use crate::store::{Code, Error, Result, json};
use rows::{ExportRow, RowWriter};

const MAX_FIELDS: usize = 100;
/// Fields can make rows larger than their messages. Past this, the rest of a page is read again.
const MAX_CHUNK_BYTES: usize = 4 << 20;

/// What to export, as a person gave it.
#[derive(Default)]
pub struct ExportOptions {
    pub filter: String,
    pub from: Option<String>,
    pub to: Option<String>,
    pub format: ExportFormat,
    /// The members of each payload to show in its place.
    pub fields: Vec<String>,
}

pub struct Export {
    filter: String,
    from: String,
    to: Option<String>,
    writer: RowWriter,
    /// If `from` is a time, rows that show an earlier one are left out. The wall clock may have stepped.
    not_before: String,
    /// The offset that it stops at, once the first reply has given the head of the log.
    end: Option<Offset>,
    /// Its first offset and its next, once it has had a page.
    done: Option<(Offset, Offset)>,
    is_complete: bool,
}

/// A reply to `history/read`.
#[derive(Deserialize)]
struct ReadReply<'a> {
    #[serde(borrow)]
    messages: Vec<&'a RawValue>,
    next: Offset,
    more: bool,
    gap: bool,
    end: Option<Offset>,
}

impl Export {
    /// The op that each of its requests is sent to.
    pub const OP: &str = "history/read";

    /// The broker judges the filter, at the first request.
    pub fn new(options: ExportOptions) -> Result<Self> {
        if options.fields.len() > MAX_FIELDS {
            return Err(invalid(
                "field",
                format_args!("can be given at most {MAX_FIELDS} times"),
            ));
        }
        for (index, path) in options.fields.iter().enumerate() {
            let is_repeated = options.fields[..index].contains(path);
            if let Some(why) = check_path(path)
                .err()
                .or(is_repeated.then_some("is given twice"))
            {
                return Err(invalid("field", format_args!("{:?} {why}", excerpt(path))));
            }
        }
        let from = options.from.unwrap_or_else(|| "earliest".into());
        let not_before = match parse_position("from", &from)? {
            Position::Time(unix_ms) => format_time(unix_ms).to_string(),
            _ => String::new(),
        };
        let to = options.to.as_ref().map(|it| parse_position("to", it));
        let has_own_end = to.transpose()?.is_some_and(|it| it != Position::Latest);
        Ok(Self {
            filter: options.filter,
            from,
            to: options.to.filter(|_| has_own_end),
            writer: RowWriter::new(options.format, options.fields),
            not_before,
            end: None,
            done: None,
            is_complete: false,
        })
    }

    /// The JSON of the next request, or `None` once the export is complete.
    pub fn next_request(&self) -> Option<Vec<u8>> {
        (!self.is_complete).then(|| {
            json::object(|request| {
                request.put("filter", &self.filter).put("limit", MAX_LIMIT);
                match (self.end, &self.to) {
                    // This asks only where the log ends, so that an export of a busy broker does too.
                    (None, _) => request.put("from", "latest"),
                    (Some(end), None) => request.put("from", &self.from).put("to", end),
                    (Some(_), Some(to)) => request.put("from", &self.from).put("to", to),
                };
            })
        })
    }

    /// How many offsets it has gone through, and of how many. It is `None` before the first page.
    pub fn progress(&self) -> Option<(u64, u64)> {
        let ((first, next), end) = self.done.zip(self.end)?;
        Some((next.saturating_sub(first), end.saturating_sub(first)))
    }

    /// Takes the successful reply to the last request, and returns the output that it makes.
    pub fn take_reply(&mut self, reply: &[u8]) -> Result<Vec<u8>> {
        let page: ReadReply<'_> = serde_json::from_slice(reply).map_err(unreadable)?;
        let Some(head) = self.end else {
            self.end = Some(page.next);
            return Ok(Vec::new());
        };
        let parse = |raw| ExportRow::parse(raw).map_err(unreadable);
        let first = page.messages.first().copied().map(parse).transpose()?;
        let first = first.map_or(page.next, |row| row.offset);
        if page.gap {
            return Err(self.short_before(first));
        }
        let end = page.end.map_or(head, |end| end.min(head));
        let mut next = page.next;
        let mut chunk = self.writer.start_chunk(self.done.is_none(), reply.len());
        for &raw in &page.messages {
            let row = parse(raw)?;
            if row.offset >= end || row.offset > first && chunk.len() >= MAX_CHUNK_BYTES {
                next = row.offset;
                break;
            } else if row.time >= self.not_before.as_str() {
                chunk.write(&row, raw);
            }
        }
        self.to.take_if(|_| page.end.is_some());
        self.is_complete = next >= end || next == page.next && !page.more;
        self.done = Some((self.done.map_or(first, |(first, _)| first), next));
        (self.from, self.end) = (next.to_string(), Some(end));
        Ok(chunk.finish())
    }

    fn short_before(&self, offset: Offset) -> Error {
        let from = &self.from;
        Code::Conflict.because(match self.done {
            None => format!(
                "history no longer has all that matches from {from} on: export from earliest to get what is left"
            ),
            Some(_) => format!(
                "the export is incomplete: retention overtook it, or the log is damaged, between offsets {from} and {offset}"
            ),
        })
    }

    /// The last line of an export that has failed, for output that has no exit status.
    pub fn last_line(&self, error: Error) -> Vec<u8> {
        self.writer.error_line(error)
    }
}

fn unreadable(error: serde_json::Error) -> Error {
    Code::Unavailable.because(format!("cannot read a page of history: {error}"))
}
