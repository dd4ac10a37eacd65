//! `history/read` and `history/export`: the selected messages in order, as many as fit a page.

use std::ops::ControlFlow;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::Gather;
use super::selection::Selection;
use crate::api::{
    ExportedRows, HistoryPage, MessageWriter, PagePlace, PayloadStart, Reply, RowLayout, RowWriter,
};
use crate::log::{self, Effort, Message, Reader, Visited};
use crate::store::{Encoded, ListPage};

/// After this many turns the page is sent as it is, so that a caller whose filter matches little
/// still sees progress.
const MAX_TURNS: usize = 256;

/// A page of an export ends with the row that takes it to this size.
const EXPORT_PAGE_BYTES: usize = 512 << 10;
/// It also ends once this much JSON has been searched for fields, which keeps its turns short.
const EXPORT_PARSED_BYTES: usize = 4 << 20;

pub struct MessagePage {
    page: PageContent,
    turns: usize,
    is_complete: bool,
}

enum PageContent {
    Messages {
        page: ListPage,
        writer: MessageWriter,
        max_payload: Option<usize>,
    },
    Rows {
        writer: RowWriter,
        not_before: u64,
        is_empty: bool,

        parsed_bytes: usize,
    },
}

impl PageContent {
    fn is_empty(&self) -> bool {
        match self {
            Self::Messages { page, .. } => page.is_empty(),
            Self::Rows { is_empty, .. } => *is_empty,
        }
    }

    /// Returns false if there is no room for the message.
    fn push(&mut self, message: &Message<'_>, wall: u64) -> bool {
        match self {
            Self::Messages {
                page,
                writer,
                max_payload,
            } => {
                let start = PayloadStart::of(message.payload, *max_payload);
                return page.push(writer.write_start(message, wall, start));
            }
            Self::Rows { writer, .. } if writer.bytes().len() >= EXPORT_PAGE_BYTES => return false,
            Self::Rows { parsed_bytes, .. } if *parsed_bytes >= EXPORT_PARSED_BYTES => {
                return false;
            }
            Self::Rows { not_before, .. } if wall < *not_before => {}
            Self::Rows {
                writer,
                is_empty,
                parsed_bytes,
                ..
            } => {
                *parsed_bytes += writer.bytes_to_parse(message);
                writer.write(message, wall);
                *is_empty = false;
            }
        }
        true
    }

    fn reply(&self, place: PagePlace) -> Reply {
        match self {
            Self::Messages { page, .. } => Reply::success(&HistoryPage {
                messages: page.items(),
                place,
            }),
            // Escaping the rows' quotes for JSON would take longer than making them does.
            Self::Rows { writer, .. } => {
                let mut json = String::from('"');
                BASE64_STANDARD.encode_string(writer.bytes(), &mut json);
                json.push('"');
                let rows_base64 = Encoded::new(json.as_bytes());
                Reply::success(&ExportedRows { rows_base64, place })
            }
        }
    }
}

impl MessagePage {
    pub fn new(limit: usize, max_payload: Option<usize>) -> Self {
        Self::of(PageContent::Messages {
            page: ListPage::new(limit),
            writer: MessageWriter::default(),
            max_payload,
        })
    }

    pub fn of_rows(layout: &RowLayout, not_before: u64) -> Self {
        Self::of(PageContent::Rows {
            writer: RowWriter::new(layout),
            not_before,
            is_empty: true,

            parsed_bytes: 0,
        })
    }

    fn of(page: PageContent) -> Self {
        Self {
            page,
            turns: 0,
            is_complete: false,
        }
    }
}

impl Gather for MessagePage {
    fn advance(
        &mut self,
        reader: &Reader,
        selection: &mut Selection,
        effort: &mut Effort,
    ) -> Result<bool, log::Error> {
        if self.is_complete {
            return Ok(true);
        }
        let (mut unseen, mut gap) = (selection.unseen.clone(), selection.gap);
        let flow = reader.visit(
            Some(&selection.query.filter),
            &mut unseen,
            effort,
            |visited| {
                let goes_on = match visited {
                    // A hole ends the page, so that `gap` is always about what comes before its messages.
                    Visited::Hole => {
                        gap |= self.page.is_empty();
                        self.page.is_empty()
                    }
                    Visited::Message(message) if selection.shows(message) => {
                        let wall = selection.history.timeline.wall_of(message);
                        self.page.push(message, wall)
                    }
                    Visited::Message(_) => true,
                };
                match goes_on {
                    true => ControlFlow::Continue(()),
                    false => ControlFlow::Break(()),
                }
            },
        )?;
        if let PageContent::Rows { writer, .. } = &mut self.page {
            writer.flush();
        }
        self.turns += 1;
        self.is_complete = flow.is_break() || unseen.is_empty() || self.turns >= MAX_TURNS;
        (selection.unseen, selection.gap) = (unseen, gap);
        Ok(self.is_complete)
    }

    fn reply(&self, selection: &Selection) -> Reply {
        self.page.reply(PagePlace {
            next: selection.unseen.start,
            more: !selection.unseen.is_empty(),
            gap: selection.gap,
            end: selection.moving_end(),
            trims: selection.trims(),
        })
    }

    fn may_reply_early(&self) -> bool {
        !self.page.is_empty()
    }
}
