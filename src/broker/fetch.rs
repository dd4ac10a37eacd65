//! Getting messages back from the log for subscribers that are behind: from memory at once, or from
//! disk through a read that the driver does outside the lock.

use std::sync::Arc;

use super::Core;
use super::keys::{FeedKey, SessionKey};
use super::requests::{HistoryRead, SessionRead};
use super::view::{HistoryView, Lookup, Start};
use crate::api::Reply;
use crate::auth::Rights;
use crate::log::{self, Found, Message, Offset, Query, Reader, Ticket};
use crate::store::Code;

/// A subscriber that is behind holds one page of about this size.
const PAGE_BYTES: usize = 256 << 10;
const PAGE_OFFSETS: usize = 1024;

#[derive(Clone, Copy)]
pub enum Requester {
    Outbox(SessionKey),
    /// For a group's backlog, and what members gave back.
    Group(FeedKey),
    Parked(FeedKey),
    Cursor(FeedKey),
    /// A request, by its number.
    Request(u64),
}

/// One reader's page, or its wait for one.
#[derive(Default)]
pub struct Fetch {
    pub page: Option<Box<Page>>,
    /// The serial of the read that is under way. The answer to any other is stale.
    pending: Option<u64>,
}

impl Fetch {
    pub fn is_pending(&self) -> bool {
        self.pending.is_some()
    }

    /// Takes its page, if that can say what is at `offset`.
    pub fn take_at(&mut self, offset: Offset) -> Option<Box<Page>> {
        self.page
            .take()
            .and_then(|mut page| page.seek(offset).then_some(page))
    }

    pub fn is_in_use(&self) -> bool {
        self.is_pending() || self.page.is_some()
    }
}

pub struct Page {
    pub found: Found,
    /// Its reader has not looked at it yet.
    pub is_new: bool,
    /// For a query by offsets: those asked for, and how many have been passed.
    asked: Vec<Offset>,
    passed: usize,
}

impl Page {
    fn new(query: Query, found: Found) -> Box<Self> {
        let asked = match query {
            Query::Offsets { offsets, .. } => offsets,
            Query::Scan { .. } => Vec::new(),
        };
        Box::new(Self {
            found,
            is_new: true,
            asked,
            passed: 0,
        })
    }

    fn starts_at(&self, offset: Offset) -> bool {
        self.asked.get(self.passed) == Some(&offset) && offset < self.found.next()
    }

    /// Moves on to `offset`. False if this page cannot say what is there.
    #[inline]
    pub fn seek(&mut self, offset: Offset) -> bool {
        while self.asked.get(self.passed).is_some_and(|&at| at < offset) {
            self.passed += 1;
        }
        while self.found.peek().is_some_and(|first| first.offset < offset) {
            self.found.advance();
        }
        self.starts_at(offset)
    }

    /// After `seek`: the message, unless the log has lost it.
    #[inline]
    pub fn message(&self, offset: Offset) -> Option<Message<'_>> {
        self.found.peek().filter(|first| first.offset == offset)
    }
}

/// Asks for as many of `offsets` as fit a page and ascend.
pub fn query_offsets(offsets: impl Iterator<Item = Offset>) -> Query {
    let mut last = 0;
    let ascending = offsets.take_while(|&offset| std::mem::replace(&mut last, offset) < offset);
    Query::Offsets {
        offsets: ascending.take(PAGE_OFFSETS).collect(),
        max_bytes: PAGE_BYTES,
    }
}

pub fn query_history(filter: Arc<str>, from: Offset, is_owed: bool, max_messages: usize) -> Query {
    Query::Scan {
        filter,
        from,
        is_owed,
        max_messages,
        max_bytes: PAGE_BYTES,
    }
}

pub enum Question {
    Messages(Query),
    /// Where a cursor starts that can read from `bound` on.
    Start {
        lookup: Lookup,
        bound: Offset,
        filter: Arc<str>,
        readers: Vec<Rights>,
        view: HistoryView,
    },
    History(Box<HistoryRead>),
    Session(Box<SessionRead>),
}

pub enum Answer {
    Messages(Found),
    Start(Start),
    Reply(Reply),
}

/// Work for the disk.
pub struct Read {
    requester: Requester,
    serial: u64,
    question: Question,
    /// It must see all that this ticket covers.
    after: Ticket,
}

impl Read {
    pub fn run(&self, reader: &Reader) -> Result<Answer, log::Error> {
        let reply = |reply: Result<Reply, log::Error>| {
            Answer::Reply(reply.unwrap_or_else(|error| {
                tracing::error!("cannot read the log for a request: {error}");
                Code::Unavailable
                    .because("history cannot be read now: see the broker's log")
                    .into()
            }))
        };
        Ok(match &self.question {
            Question::Messages(query) => Answer::Messages(reader.read(query)?),
            Question::Start {
                lookup,
                bound,
                filter,
                readers,
                view,
            } => Answer::Start(view.look_up(reader, *lookup, *bound, filter, readers)?),
            Question::History(read) => reply(read.run(reader)),
            Question::Session(read) => reply(read.run(reader)),
        })
    }
}

impl Core {
    fn fetch_of(&mut self, requester: Requester) -> Option<&mut Fetch> {
        Some(match requester {
            Requester::Outbox(key) => &mut self.sessions.get_mut(key)?.outbox.as_mut()?.fetch,
            Requester::Request(read) => self.history_fetch(read)?,
            Requester::Group(key) => &mut self.feeds.get_mut(key)?.fetch,
            Requester::Parked(key) => &mut self.feeds.get_mut(key)?.parked_fetch,
            Requester::Cursor(key) => &mut self.feeds.get_mut(key)?.cursor.as_mut()?.fetch,
        })
    }

    /// A page from memory, or else `None`, and the requester is woken when the disk has answered.
    pub(super) fn fetch(&mut self, requester: Requester, query: Query) -> Option<Box<Page>> {
        match self.journal.read(&query) {
            Some(found) => Some(Page::new(query, found)),
            None => {
                self.ask_disk(requester, Question::Messages(query), Ticket::default());
                None
            }
        }
    }

    pub(super) fn ask_disk(&mut self, requester: Requester, question: Question, after: Ticket) {
        self.read_serial += 1;
        let serial = self.read_serial;
        if let Some(fetch) = self.fetch_of(requester) {
            fetch.pending = Some(serial);
        }
        self.queue_read(Read {
            requester,
            serial,
            question,
            after,
        });
    }

    /// Also takes back a read that failed, to be tried again.
    pub fn queue_read(&mut self, read: Read) {
        if read.after > self.durability.synced.ticket {
            self.durability.sync_soon();
            self.durability.waiting_reads.push(read);
        } else {
            self.reads.push_back(read);
        }
    }

    pub fn has_reads(&self) -> bool {
        !self.reads.is_empty()
    }

    pub fn next_read(&mut self) -> Option<Read> {
        while let Some(read) = self.reads.pop_front() {
            if self.awaiting(&read).is_some() {
                return Some(read);
            }
        }
        None
    }

    fn awaiting(&mut self, read: &Read) -> Option<&mut Fetch> {
        (self.fetch_of(read.requester)).filter(|fetch| fetch.pending == Some(read.serial))
    }

    pub fn finish_read(&mut self, read: Read, answer: Answer) {
        let Some(fetch) = self.awaiting(&read) else {
            return;
        };
        fetch.pending = None;
        match (read.question, answer, read.requester) {
            (Question::Messages(query), Answer::Messages(found), _) => {
                fetch.page = Some(Page::new(query, found));
            }
            (_, Answer::Start(start), Requester::Cursor(key)) => self.found_start(key, start),
            (_, Answer::Reply(reply), Requester::Request(read)) => self.answer_history(read, reply),
            _ => unreachable!("an answer fits its question"),
        }
        match read.requester {
            Requester::Outbox(key) => self.wake_session(key),
            Requester::Group(key) | Requester::Parked(key) | Requester::Cursor(key) => {
                self.wake_members(key)
            }
            Requester::Request(_) => {}
        }
    }
}
