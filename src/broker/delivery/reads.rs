//! Work for the disk. The driver does it outside the lock, a bounded turn at a time.

use std::sync::Arc;

use super::Delivery;
use super::fetch::{Fetch, Page, ReadFor};
use super::read_queue::{Queued, ReadClass};
use super::requests::{Channel, HistoryRead, SessionRead};
use crate::api::Reply;
use crate::auth::Rights;
use crate::broker::state::{HistoryView, Lookup, SeekStepKind, Start, View};
use crate::log::{self, Found, Offset, Query, Reader, Ticket};
use crate::store::Code;

pub enum Question {
    Messages(Query),
    /// Asks where a cursor starts that can read from `bound` on.
    Start {
        lookup: Lookup,
        bound: Offset,
        filter: Arc<str>,
        readers: Vec<Rights>,
        history: HistoryView,
    },
    History(Box<HistoryRead>),
    Session(Box<SessionRead>),
}

pub enum Answer {
    Messages(Found),
    Start(Start),
    Reply(Reply),
}

pub struct Read {
    read_for: ReadFor,
    /// Whose turns it takes. All who are not connected here share those of `None`.
    client: Option<Channel>,
    serial: u64,
    question: Question,
    /// It must see all that this ticket covers.
    after: Ticket,
}

impl Read {
    /// It blocks on the disk. Without an answer, the read goes back to `queue_read`.
    pub fn take_turn(&mut self, reader: &Reader) -> Result<Option<Answer>, log::Error> {
        let reply = |reply: Result<Reply, log::Error>| {
            Answer::Reply(reply.unwrap_or_else(|error| {
                tracing::error!("cannot read the log for a request: {error}");
                Code::Unavailable
                    .because("history cannot be read now: see the broker's log")
                    .into()
            }))
        };
        Ok(Some(match &self.question {
            Question::Messages(query) => Answer::Messages(reader.read(query)?),
            Question::Start {
                lookup,
                bound,
                filter,
                readers,
                history,
            } => Answer::Start(history.look_up(reader, *lookup, *bound, filter, readers)?),
            Question::History(read) => reply(read.run(reader)),
            Question::Session(read) => reply(read.run(reader)),
        }))
    }
}

impl Queued for Read {
    type Client = Option<Channel>;

    fn client(&self) -> Option<Channel> {
        self.client
    }

    fn class(&self) -> ReadClass {
        match self.question {
            Question::Messages(Query::Offsets { .. }) => ReadClass::Backlog,
            Question::Messages(Query::Scan { .. }) | Question::Start { .. } => ReadClass::Search,
            Question::History(_) | Question::Session(_) => ReadClass::Summary,
        }
    }

    fn held_bytes(&self) -> usize {
        0
    }
}

impl Delivery {
    pub(super) fn ask_disk(
        &mut self,
        view: &View<'_>,
        read_for: ReadFor,
        question: Question,
        after: Ticket,
    ) {
        self.read_serial += 1;
        let serial = self.read_serial;
        if let Some(fetch) = self.fetch_of(read_for) {
            fetch.pending = Some(serial);
        }
        self.queue_read(Read {
            read_for,
            client: self.client_of(view, read_for),
            serial,
            question,
            after,
        });
    }

    fn client_of(&self, view: &View<'_>, read_for: ReadFor) -> Option<Channel> {
        match read_for {
            ReadFor::Outbox(key) => Some(Channel::Connection(key)),
            ReadFor::Request(read) => self.request_channel(read),
            ReadFor::Group(key) | ReadFor::Parked(key) | ReadFor::Cursor(key) => {
                let mut members = view.consumers()[key].members.iter();
                let connection = members.find_map(|&(session, _)| self.attached.get(session));
                connection.copied().map(Channel::Connection)
            }
        }
    }

    pub fn queue_read(&mut self, read: Read) {
        if read.after > self.storage.synced.ticket {
            self.storage.sync_soon();
            return self.storage.waiting_reads.push(read);
        }
        if self.reads.needs_sweep() {
            let mut reads = std::mem::take(&mut self.reads);
            reads.sweep(|read| self.awaiting(read).is_some());
            self.reads = reads;
        }
        self.reads.push(read);
    }

    #[inline]
    pub fn has_reads(&self) -> bool {
        !self.reads.is_empty()
    }

    /// A read that nobody waits for any more is dropped here, before its next turn.
    pub fn next_read(&mut self) -> Option<Read> {
        while let Some(read) = self.reads.pop() {
            if self.awaiting(&read).is_some() {
                return Some(read);
            }
        }
        None
    }

    fn awaiting(&mut self, read: &Read) -> Option<&mut Fetch> {
        (self.fetch_of(read.read_for)).filter(|fetch| fetch.pending == Some(read.serial))
    }

    pub fn finish_read(&mut self, view: &View<'_>, read: Read, answer: Answer) {
        let Some(fetch) = self.awaiting(&read) else {
            return;
        };
        fetch.pending = None;
        match (read.question, answer, read.read_for) {
            (Question::Messages(query), Answer::Messages(found), _) => {
                fetch.page = Some(Page::new(query, found))
            }
            (_, Answer::Start(start), ReadFor::Cursor(key)) => {
                self.propose_step(view, key, SeekStepKind::Start(start))
            }
            (_, Answer::Reply(reply), ReadFor::Request(read)) => {
                self.answer_read(view, read, reply)
            }
            _ => unreachable!("an answer fits its question"),
        }
        match read.read_for {
            ReadFor::Outbox(key) => self.wake(key),
            ReadFor::Group(key) | ReadFor::Parked(key) | ReadFor::Cursor(key) => {
                self.wake_consumer(view, key)
            }
            ReadFor::Request(_) => {}
        }
    }
}
