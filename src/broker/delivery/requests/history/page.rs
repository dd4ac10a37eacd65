//! `history/read`: the selected messages in order, as many as fit a page.

use std::ops::ControlFlow;

use super::Gather;
use super::selection::Selection;
use crate::api::{MessageWriter, Reply};
use crate::log::{self, Effort, Reader, Visited};
use crate::store::ListPage;

/// After this many turns the page is sent as it is, so that a caller whose filter matches little
/// still sees progress.
const MAX_TURNS: usize = 256;

pub struct MessagePage {
    page: ListPage,
    writer: MessageWriter,
    turns: usize,
    is_complete: bool,
}

impl MessagePage {
    pub fn new(limit: usize) -> Self {
        Self {
            page: ListPage::new(limit),
            writer: MessageWriter::default(),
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
                        self.page.push(self.writer.write(message, wall))
                    }
                    Visited::Message(_) => true,
                };
                match goes_on {
                    true => ControlFlow::Continue(()),
                    false => ControlFlow::Break(()),
                }
            },
        )?;
        self.turns += 1;
        self.is_complete = flow.is_break() || unseen.is_empty() || self.turns >= MAX_TURNS;
        (selection.unseen, selection.gap) = (unseen, gap);
        Ok(self.is_complete)
    }

    fn reply(&self, selection: &Selection) -> Reply {
        Reply::success(|reply| {
            reply.raw("messages", self.page.as_json());
            reply.put("next", selection.unseen.start);
            reply.put("more", !selection.unseen.is_empty());
            selection.put_end(reply.put("gap", selection.gap));
        })
    }

    fn may_reply_early(&self) -> bool {
        !self.page.is_empty()
    }
}
