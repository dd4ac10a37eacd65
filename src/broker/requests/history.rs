//! `history/*`: checked under the lock, and answered from the disk outside it.

use std::sync::Arc;

use base64::display::Base64Display;
use base64::prelude::BASE64_STANDARD;

use super::asker::Asker;
use crate::api::{HistoryOp, Reply};
use crate::auth::Rights;
use crate::broker::Core;
use crate::broker::fetch::{Fetch, Question, Requester};
use crate::log::{self, Message, Offset, Query, Reader, Ticket};
use crate::mqtt::Reason;
use crate::mqtt::position::Position;
use crate::store::{Code, Page, Result, json};

/// One request takes at most this many steps of this size, so that a filter which matches little
/// does not keep a reader thread from subscribers. Its reply then says that there is more.
const MAX_STEPS: usize = 64;
const STEP_BYTES: usize = 256 << 10;

/// A request, with the state of the log at its place in the order of commands.
pub struct HistoryRead {
    op: HistoryOp,
    rights: Rights,
    floor: Offset,
    head: Offset,
    clock: u64,
    wall: u64,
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
            floor: self.journal.history_floor(),
            head: self.journal.next_offset(),
            clock: self.now.clock,
            wall: self.journal.time(),
        };
        let requester = Requester::Request(self.requests.pending.add_read(asker));
        self.ask_disk(
            requester,
            Question::Request(Box::new(read)),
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
    pub fn run(&self, reader: &Reader) -> Reply {
        match &self.op {
            HistoryOp::Info => Reply::success(|reply| {
                reply.put("earliest", self.floor).put("next", self.head);
                reply.put("bytes", reader.usage().history_bytes);
            }),
            HistoryOp::Read {
                filter,
                from,
                limit,
            } => self
                .read(reader, filter, *from, *limit)
                .unwrap_or_else(|error| {
                    tracing::error!("cannot read history: {error}");
                    Code::Unavailable
                        .because("history cannot be read now: see the broker's log")
                        .into()
                }),
        }
    }

    fn read(
        &self,
        reader: &Reader,
        filter: &Arc<str>,
        from: Position,
        limit: usize,
    ) -> std::result::Result<Reply, log::Error> {
        let mut next = self.locate(reader, filter, from)?.min(self.head);
        let (mut page, mut gap) = (Page::new(limit), false);
        'steps: for _ in 0..MAX_STEPS {
            if next >= self.head {
                break;
            }

            let query = Query::Scan {
                filter: filter.clone(),
                from: next,
                max_messages: usize::MAX,
                max_bytes: STEP_BYTES,
            };
            let mut found = reader.read(&query)?;
            // A hole ends the page, so that `gap` is always about what comes before its messages.
            if found.lost() && !page.is_empty() {
                break;
            }
            gap |= found.lost();
            while let Some(message) = found.peek().filter(|message| message.offset < self.head) {
                if self.shows(&message) && !page.push(&to_json(&message)) {
                    next = message.offset;
                    break 'steps;
                }
                found.advance();
            }
            // No progress means the end of the files, which after a crash is short of the head.
            next = if found.next() > next {
                found.next().min(self.head)
            } else {
                self.head
            };
        }
        Ok(Reply::success(|reply| {
            reply.raw("messages", page.as_json()).put("next", next);
            reply.put("more", next < self.head).put("gap", gap);
        }))
    }

    fn locate(
        &self,
        reader: &Reader,
        filter: &str,
        from: Position,
    ) -> std::result::Result<Offset, log::Error> {
        match from {
            Position::Earliest => Ok(self.floor),
            Position::Latest => Ok(self.head),
            Position::Offset(offset) => Ok(offset.max(1)),
            Position::Time(unix_ms) => reader.offset_at(unix_ms),
            Position::Ago(ms) => reader.offset_at(self.wall.saturating_sub(ms)),
            Position::Last(count) => {
                reader.offset_of_last(filter, count, self.head, |message| self.shows(message))
            }
        }
    }

    fn shows(&self, message: &Message<'_>) -> bool {
        !message.has_expired(self.clock) && self.rights.may_read(message.topic)
    }
}

fn to_json(message: &Message<'_>) -> Vec<u8> {
    json::object(|object| {
        object
            .put("offset", message.offset)
            .time("time", message.time);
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
