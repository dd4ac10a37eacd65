//! `history/*`: answered from the disk, outside the lock.

use std::sync::Arc;

use base64::display::Base64Display;
use base64::prelude::BASE64_STANDARD;

use crate::api::{HistoryOp, Reply};
use crate::auth::Rights;
use crate::broker::state::{HistoryView, View};
use crate::log::{self, Message, Query, Reader};
use crate::mqtt::position::Position;
use crate::store::{ListPage, json};

/// One request takes at most this many steps of this size, so that a filter which matches little
/// does not keep a reader thread from subscribers. Its reply then says that there is more.
const MAX_STEPS: usize = 64;
const STEP_BYTES: usize = 256 << 10;

/// A request, with the state of the log at its place in the order of commands.
pub struct HistoryRead {
    op: HistoryOp,
    rights: Rights,
    history: HistoryView,
}

impl HistoryRead {
    pub fn new(view: &View<'_>, op: HistoryOp, rights: Rights) -> Self {
        Self {
            op,
            rights,
            history: view.history(),
        }
    }

    /// It blocks on the disk.
    pub fn run(&self, reader: &Reader) -> Result<Reply, log::Error> {
        match &self.op {
            HistoryOp::Info => Ok(Reply::success(|reply| {
                reply
                    .put("earliest", self.history.start)
                    .put("next", self.history.head);
                reply.put("bytes", reader.usage().history_bytes);
            })),
            HistoryOp::Read {
                filter,
                from,
                limit,
            } => self.read(reader, filter, *from, *limit),
        }
    }

    fn read(
        &self,
        reader: &Reader,
        filter: &Arc<str>,
        from: Position,
        limit: usize,
    ) -> Result<Reply, log::Error> {
        let (history, readers) = (&self.history, std::slice::from_ref(&self.rights));
        let start = (history.resolve(from, history.start))
            .or_else(|lookup| history.look_up(reader, lookup, history.start, filter, readers))?;
        let not_before = if let Position::Time(unix_ms) = from {
            unix_ms
        } else {
            0
        };
        let shows = |message: &Message<'_>| {
            history.timeline.wall_of(message) >= not_before
                && history.is_replayable(message)
                && history.is_deliverable(message, readers)
        };
        let (mut page, mut next, mut gap) = (
            ListPage::new(limit),
            start.offset.max(history.start),
            start.after_gap,
        );
        'steps: for _ in 0..MAX_STEPS {
            if next >= history.head {
                break;
            }

            let query = Query::Scan {
                filter: filter.clone(),
                from: next,
                is_owed: false,
                max_messages: usize::MAX,
                max_bytes: STEP_BYTES,
            };
            let mut found = reader.read(&query)?;
            // A hole ends the page, so that `gap` is always about what comes before its messages.
            if found.lost() && !page.is_empty() {
                break;
            }
            gap |= found.lost();
            while let Some(message) = found.peek().filter(|message| message.offset < history.head) {
                if shows(&message) && !page.push(&to_json(&message, history)) {
                    next = message.offset;
                    break 'steps;
                }
                found.advance();
            }
            // No progress means the end of the files, which after a crash is short of the head.
            next = if found.next() > next {
                found.next().min(history.head)
            } else {
                history.head
            };
        }
        Ok(Reply::success(|reply| {
            reply.raw("messages", page.as_json()).put("next", next);
            reply.put("more", next < history.head).put("gap", gap);
        }))
    }
}

fn to_json(message: &Message<'_>, history: &HistoryView) -> Vec<u8> {
    json::object(|object| {
        object
            .put("offset", message.offset)
            .time("time", history.timeline.wall_of(message));
        object.put("topic", message.topic).put("qos", message.qos);
        match str::from_utf8(message.payload) {
            Ok(text) => object.put("payload", text),
            Err(_) => object.put(
                "payloadBase64",
                format_args!("{}", Base64Display::new(message.payload, &BASE64_STANDARD)),
            ),
        };
    })
}
