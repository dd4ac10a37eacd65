//! `history/*`: checked under the lock, and answered from the disk outside it.

use std::sync::Arc;

use base64::display::Base64Display;
use base64::prelude::BASE64_STANDARD;

use super::asker::Asker;
use crate::api::{HistoryOp, Reply};
use crate::auth::Rights;
use crate::broker::Core;
use crate::broker::fetch::{Fetch, Question, Requester};
use crate::broker::view::HistoryView;
use crate::log::{self, Message, Query, Reader, Ticket};
use crate::mqtt::Reason;
use crate::mqtt::position::Position;
use crate::store::{Code, ListPage, Result, json};

/// One request takes at most this many steps of this size, so that a filter which matches little
/// does not keep a reader thread from subscribers. Its reply then says that there is more.
const MAX_STEPS: usize = 64;
const STEP_BYTES: usize = 256 << 10;

/// A request, with the state of the log at its place in the order of commands.
pub struct HistoryRead {
    op: HistoryOp,
    rights: Rights,
    view: HistoryView,
}

impl Core {
    pub(super) fn ask_history(&mut self, mut asker: Asker, op: HistoryOp) {
        if let Err(error) = self.vet_history(&asker, &op) {
            return self.refuse(asker, error);
        } else if !asker.is_listening() {
            return self.reply(asker, Reply::success(|_| {}), Ticket::default());
        }
        self.accept(&mut asker);
        let read = HistoryRead {
            op,
            rights: asker.rights.clone(),
            view: self.view(),
        };
        let requester = Requester::Request(self.requests.pending.add_read(asker));
        self.ask_disk(
            requester,
            Question::History(Box::new(read)),
            self.journal.ticket(),
        );
    }

    fn vet_history(&self, asker: &Asker, op: &HistoryOp) -> Result<()> {
        if let HistoryOp::Read { filter, from, .. } = op {
            self.check_levels(filter, Reason::TOPIC_FILTER_INVALID)?;
            if !asker.rights.may_subscribe(filter) {
                return Err(Code::Forbidden.because("the ACL denies the whole filter"));
            } else if !self.router.history.may_match(filter) {
                return Err(Code::BadRequest.because("filter matches no topic that history keeps"));
            }
            let head = self.journal.next_offset();
            if matches!(from, Position::Offset(offset) if *offset > head) {
                return Err(
                    Code::BadRequest.because(format!("from is beyond the next offset, {head}"))
                );
            }
        }
        match asker.is_listening() {
            true => self.requests.pending.check_room_for_read(asker),
            false => Ok(()),
        }
    }

    pub(in crate::broker) fn history_fetch(&mut self, read: u64) -> Option<&mut Fetch> {
        self.requests.pending.fetch(read)
    }

    /// The read began only once all that it could see was synced.
    pub(in crate::broker) fn answer_history(&mut self, read: u64, reply: Reply) {
        if let Some(asker) = self.requests.pending.take_read(read) {
            self.reply(asker, reply, Ticket::default());
        }
    }
}

impl HistoryRead {
    /// Blocks on the disk.
    pub fn run(&self, reader: &Reader) -> std::result::Result<Reply, log::Error> {
        match &self.op {
            HistoryOp::Info => Ok(Reply::success(|reply| {
                reply
                    .put("earliest", self.view.floor)
                    .put("next", self.view.head);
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
    ) -> std::result::Result<Reply, log::Error> {
        let (view, readers) = (&self.view, std::slice::from_ref(&self.rights));
        let start = (view.resolve(from, view.floor))
            .or_else(|lookup| view.look_up(reader, lookup, view.floor, filter, readers))?;
        let not_before = if let Position::Time(unix_ms) = from {
            unix_ms
        } else {
            0
        };
        let shows = |message: &Message<'_>| {
            view.timeline.wall_of(message) >= not_before
                && view.is_replayable(message)
                && view.is_deliverable(message, readers)
        };
        let (mut page, mut next, mut gap) = (
            ListPage::new(limit),
            start.offset.max(view.floor),
            start.after_gap,
        );
        'steps: for _ in 0..MAX_STEPS {
            if next >= view.head {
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
            while let Some(message) = found.peek().filter(|message| message.offset < view.head) {
                if shows(&message) && !page.push(&to_json(&message, view)) {
                    next = message.offset;
                    break 'steps;
                }
                found.advance();
            }
            // No progress means the end of the files, which after a crash is short of the head.
            next = if found.next() > next {
                found.next().min(view.head)
            } else {
                view.head
            };
        }
        Ok(Reply::success(|reply| {
            reply.raw("messages", page.as_json()).put("next", next);
            reply.put("more", next < view.head).put("gap", gap);
        }))
    }
}

fn to_json(message: &Message<'_>, view: &HistoryView) -> Vec<u8> {
    json::object(|object| {
        object
            .put("offset", message.offset)
            .time("time", view.timeline.wall_of(message));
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
