//! Getting messages back from the log for subscribers that are behind: from memory at once, or from
//! disk through a read that the driver does outside the lock.

use std::sync::Arc;

use super::reads::Question;
use super::{ConnectionKey, Delivery};
use crate::broker::state::{ConsumerKey, View};
use crate::log::{Found, Message, Offset, Query, Ticket};

/// A subscriber that is behind holds one page of about this size.
const PAGE_BYTES: usize = 256 << 10;
const PAGE_OFFSETS: usize = 1024;

#[derive(Clone, Copy)]
pub enum ReadFor {
    Outbox(ConnectionKey),
    /// It is for a group's backlog and its requeued messages.
    Group(ConsumerKey),
    Parked(ConsumerKey),
    Cursor(ConsumerKey),
    /// It is for the request with this number.
    Request(u64),
}

/// One reader's page, or its wait for one.
#[derive(Default)]
pub struct Fetch {
    pub page: Option<Box<Page>>,
    /// The serial of the read that is under way. The answer to any other is stale.
    pub pending: Option<u64>,
}

impl Fetch {
    pub fn is_pending(&self) -> bool {
        self.pending.is_some()
    }

    pub fn is_in_use(&self) -> bool {
        self.is_pending() || self.page.is_some()
    }
}

pub struct Page {
    pub found: Found,
    /// Whether its reader has not looked at it yet.
    pub is_new: bool,
    /// For a query by offsets, these are the offsets asked for, and how many have been passed.
    asked: Vec<Offset>,
    passed: usize,
}

impl Page {
    pub fn new(query: Query, found: Found) -> Box<Self> {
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

    /// Moves on to `offset`. Returns false if this page cannot say what is there.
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

    /// The message that `seek` has moved to, unless the log has lost it.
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

impl Delivery {
    pub(super) fn fetch_of(&mut self, read_for: ReadFor) -> Option<&mut Fetch> {
        Some(match read_for {
            ReadFor::Outbox(key) => &mut self.connections.get_mut(key)?.outgoing.as_mut()?.fetch,
            ReadFor::Request(read) => self.request_fetch(read)?,
            ReadFor::Group(key) => &mut self.readers.get_mut(key)?.backlog_fetch,
            ReadFor::Parked(key) => &mut self.readers.get_mut(key)?.parked_fetch,
            ReadFor::Cursor(key) => &mut self.readers.get_mut(key)?.cursor_fetch,
        })
    }

    /// Returns a page from memory. If there is none, the reader is woken when the disk has answered.
    pub(super) fn fetch(
        &mut self,
        view: &View<'_>,
        read_for: ReadFor,
        query: Query,
    ) -> Option<Box<Page>> {
        match view.read(&query) {
            Some(found) => Some(Page::new(query, found)),
            None => {
                self.ask_disk(view, read_for, Question::Messages(query), Ticket::default());
                None
            }
        }
    }

    /// Takes the reader's page if that starts at the first of `offsets`, and otherwise fetches one.
    pub(super) fn page_for(
        &mut self,
        view: &View<'_>,
        read_for: ReadFor,
        offsets: &[Offset],
    ) -> Option<Box<Page>> {
        let fetch = self.fetch_of(read_for).filter(|it| !it.is_pending())?;
        let page = (fetch.page.take()).and_then(|mut page| page.seek(offsets[0]).then_some(page));
        page.or_else(|| self.fetch(view, read_for, query_offsets(offsets.iter().copied())))
    }
}
