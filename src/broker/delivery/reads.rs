//! Work for the disk. The driver does it outside the lock, a bounded turn at a time.

use std::sync::Arc;

use super::Delivery;
use super::bridges::RefillSearch;
use super::erasure::Survey;
use super::fetch::{Fetch, Page, ReadFor};
use super::read_queue::{Queued, ReadClass};
use super::requests::{Channel, CountingRead, HistoryRead};
use crate::api::Reply;
use crate::auth::Rights;
use crate::broker::state::{Audience, HistoryView, Locator, SeekStepKind, Start, View};
use crate::log::{self, Found, Offset, Query, Reader, Ticket};
use crate::store::Code;

pub enum Question {
    Messages(Query),
    /// Asks where a cursor starts.
    Start {
        locator: Locator,
        filter: Arc<str>,
        readers: Vec<Rights>,
        history: HistoryView,
    },
    History(Box<HistoryRead>),
    Counts(Box<CountingRead>),
    Erasure(Box<Survey>),
    Refill(Box<RefillSearch>),
}

pub enum Answer {
    Messages(Found),
    Start(Start),
    Reply(Reply),
    /// The question itself has what it has found.
    Surveyed,
}

pub struct Read {
    read_for: ReadFor,
    /// Whose turns it takes. All who are not connected here share those of `None`.
    client: Option<Channel>,
    serial: u64,
    question: Question,
    /// It must see all that this ticket covers.
    after: Ticket,
    has_had_turn: bool,
    /// Whether many others were waiting when its turn came.
    is_crowded: bool,
}

impl Read {
    pub(super) fn serial(&self) -> u64 {
        self.serial
    }

    /// The offsets that it asks for, if it asks by offsets.
    pub(super) fn offsets(&self) -> Option<&[Offset]> {
        match &self.question {
            Question::Messages(Query::Offsets { offsets, .. }) => Some(offsets),
            _ => None,
        }
    }

    /// It blocks on the disk. Without an answer, the read goes back to `Core::queue_read`.
    pub fn take_turn(&mut self, reader: &Reader) -> Result<Option<Answer>, log::Error> {
        let reply = |reply: Result<Option<Reply>, log::Error>| {
            let reply = reply.unwrap_or_else(|error| {
                tracing::error!("cannot read the log for a request: {error}");
                let why = "history cannot be read now: see the broker's log";
                Some(Code::Unavailable.because(why).into())
            });
            reply.map(Answer::Reply)
        };
        self.has_had_turn = true;
        Ok(match &mut self.question {
            Question::Messages(query) => Some(Answer::Messages(reader.read(query)?)),
            Question::Start {
                locator,
                filter,
                readers,
                history,
            } => {
                let audience = Audience {
                    history,
                    filter,
                    readers,
                };
                (locator.advance(reader, audience, &mut reader.turn())?).map(Answer::Start)
            }
            Question::History(read) => reply(read.take_turn(reader, self.is_crowded)),
            Question::Counts(read) => reply(read.take_turn(reader)),
            Question::Refill(search) => search.take_turn(reader)?.then_some(Answer::Surveyed),
            Question::Erasure(survey) => survey.take_turn(reader)?.then_some(Answer::Surveyed),
        })
    }

    /// Returns false if history has changed so during a turn that its answer may not be given.
    fn review(&mut self, view: &View<'_>) -> bool {
        match &mut self.question {
            Question::History(read) => read.review(view.history()),
            _ => true,
        }
    }
}

impl Queued for Read {
    type Client = Option<Channel>;

    fn client(&self) -> Option<Channel> {
        self.client
    }

    fn class(&self) -> ReadClass {
        match &self.question {
            Question::Messages(Query::Offsets { .. }) => ReadClass::Backlog,
            Question::Messages(Query::Scan { .. })
            | Question::Start { .. }
            | Question::Refill(_)
            | Question::Erasure(_) => ReadClass::Search,
            Question::History(read) => read.class(),
            Question::Counts(_) => ReadClass::Request,
        }
    }

    fn has_begun(&self) -> bool {
        self.has_had_turn && matches!(self.class(), ReadClass::Request | ReadClass::Summary)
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
            has_had_turn: false,
            is_crowded: false,
        });
    }

    fn client_of(&self, view: &View<'_>, read_for: ReadFor) -> Option<Channel> {
        match read_for {
            ReadFor::Outbox(key) => Some(Channel::Connection(key)),
            ReadFor::Request(read) => self.request_channel(read),
            ReadFor::Erasure => None,
            ReadFor::Group(key) | ReadFor::Parked(key) | ReadFor::Cursor(key) => {
                let mut members = view.consumers()[key].members.iter();
                let connection = members.find_map(|&(session, _)| self.attached.get(session));
                connection.copied().map(Channel::Connection)
            }
        }
    }

    /// Takes back a read after a turn that did not end it.
    pub fn resume_read(&mut self, view: &View<'_>, mut read: Read) {
        read.review(view);
        self.queue_read(read);
    }

    pub(super) fn queue_read(&mut self, read: Read) {
        if read.after > self.storage.synced.ticket {
            self.storage.sync_soon();
            return self.storage.waiting_reads.push(read);
        }
        if self.reads.needs_sweep() {
            let mut reads = std::mem::take(&mut self.reads);
            reads.sweep(|read| self.is_awaited(read));
            self.reads = reads;
        }
        self.reads.push(read);
    }

    #[inline]
    pub fn has_reads(&self) -> bool {
        !self.reads.is_empty()
    }

    /// A read that nobody waits for any more is dropped here, before its next turn. So is one that
    /// another reader's page now answers.
    pub fn next_read(&mut self, view: &View<'_>) -> Option<Read> {
        while let Some(mut read) = self.reads.pop() {
            read.is_crowded = self.reads.is_crowded();
            let (page, need) = match &mut read.question {
                Question::Messages(query) => (self.shared_page(query), self.known_need(query)),
                _ => (None, None),
            };
            match (page, need) {
                _ if !self.is_awaited(&read) => {}
                (Some(page), _) => self.hand_over(view, &read, page),
                (None, Some(size)) => self.await_page_room(read, size, view.now.clock),
                (None, None) => return Some(read),
            }
        }
        None
    }

    pub(super) fn is_awaited(&mut self, read: &Read) -> bool {
        self.awaiting(read).is_some()
    }

    fn finish_page(&mut self, view: &View<'_>, read: Read, found: Found) {
        let Question::Messages(query) = &read.question else {
            unreachable!("an answer fits its question")
        };
        let size = found.messages().content_len();
        match self.admit_page(query, found) {
            Some(page) => {
                self.hand_over(view, &read, page);
                self.retry_reads_of_size(size);
            }
            None => self.await_page_room(read, size, view.now.clock),
        }
    }

    fn hand_over(&mut self, view: &View<'_>, read: &Read, page: Box<Page>) {
        let fetch = self.awaiting(read).expect("the caller has checked");
        (fetch.page, fetch.pending) = (Some(page), None);
        self.wake_reader(view, read.read_for);
    }

    fn awaiting(&mut self, read: &Read) -> Option<&mut Fetch> {
        (self.fetch_of(read.read_for)).filter(|fetch| fetch.pending == Some(read.serial))
    }

    pub fn finish_read(&mut self, view: &View<'_>, mut read: Read, answer: Answer) {
        if !read.review(view) {
            return self.queue_read(read);
        }
        let Some(fetch) = self.awaiting(&read) else {
            return;
        };
        if let Answer::Messages(found) = answer {
            return self.finish_page(view, read, found);
        }
        fetch.pending = None;
        match (read.question, answer, read.read_for) {
            (_, Answer::Start(start), ReadFor::Cursor(key)) => {
                self.propose_step(view, key, SeekStepKind::Start(start))
            }
            (_, Answer::Reply(reply), ReadFor::Request(read)) => {
                self.answer_read(view, read, reply)
            }
            (Question::Refill(search), _, ReadFor::Cursor(key)) => {
                self.propose_refill(view, key, *search)
            }
            (Question::Erasure(survey), Answer::Surveyed, read_for) => {
                self.surveyed(view, read_for, survey)
            }
            _ => unreachable!("an answer fits its question"),
        }
        self.wake_reader(view, read.read_for);
    }

    fn wake_reader(&mut self, view: &View<'_>, read_for: ReadFor) {
        match read_for {
            ReadFor::Outbox(key) => self.wake(key),
            ReadFor::Group(key) | ReadFor::Parked(key) | ReadFor::Cursor(key) => {
                self.wake_consumer(view, key)
            }
            ReadFor::Request(_) | ReadFor::Erasure => {}
        }
    }
}
