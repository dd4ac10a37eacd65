//! Getting messages back from the log for subscribers that are behind: from memory at once, or from
//! disk through a read that the driver does outside the lock.

use std::sync::Arc;

use super::reads::Question;
use super::sharing::Backing;
use super::{ConnectionKey, Delivery};
use crate::broker::memory::{SMALL_BYTES, Shared};
use crate::broker::state::{ConsumerKey, View};
use crate::log::{Found, Message, Offset, Query, Ticket};

/// A subscriber that is behind holds one page of up to this size, or less while memory is short.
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
    /// It is for the next step of the erasure whose turn it is.
    Erasure,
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

    /// Frees a page for want of memory, unless its reader has not had a moment to use it.
    pub fn drop_used_page(&mut self) {
        self.page
            .take_if(|page| std::mem::replace(&mut page.is_old, true));
    }
}

pub struct Page {
    pub found: Found,
    /// The same messages' bytes, as output holds them.
    pub bytes: Shared,
    /// Whether it was there when memory was last taken back.
    is_old: bool,
    /// Whether its reader has not looked at it yet.
    pub is_new: bool,
    /// For a query by offsets, these are the offsets that it answers for, and how many have been passed.
    asked: Vec<Offset>,
    passed: usize,
}

impl Page {
    fn new(asked: &[Offset], found: Found, bytes: Shared) -> Box<Self> {
        Box::new(Self {
            found,
            bytes,
            is_old: false,
            is_new: true,
            asked: asked.to_vec(),
            passed: 0,
        })
    }

    fn starts_at(&self, offset: Offset) -> bool {
        self.asked.get(self.passed) == Some(&offset)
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

/// Where the messages that are taken from `page` lie.
#[inline]
pub fn backing_of(page: &Option<Box<Page>>) -> Backing<'_> {
    (page.as_ref()).map_or(Backing::Nothing, |page| Backing::Buffer(&page.bytes))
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
            ReadFor::Erasure => &mut self.erasing.fetch,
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
        mut query: Query,
    ) -> Option<Box<Page>> {
        if let Some(page) = self.shared_page(&mut query) {
            return Some(page);
        }
        let mut lacks_room = self.known_need(&query).is_some();
        if !lacks_room && let Some(found) = view.read(&query) {
            match self.admit_page(&query, found) {
                Some(page) => return Some(page),
                None => lacks_room = true,
            }
        }
        // By the time that there is room, only the disk may have it.
        let after = if lacks_room {
            view.ticket()
        } else {
            Ticket::default()
        };
        self.ask_disk(view, read_for, Question::Messages(query), after);
        None
    }

    /// Answers from a page that another reader holds, or else fits `query` to the memory as it is now.
    pub(super) fn shared_page(&self, query: &mut Query) -> Option<Box<Page>> {
        let (Query::Offsets { max_bytes, .. } | Query::Scan { max_bytes, .. }) = query;
        *max_bytes = (self.memory.output_room() / 16).clamp(SMALL_BYTES, PAGE_BYTES);
        let Query::Offsets { offsets, .. } = query else {
            return None;
        };
        if let Some((found, bytes, count)) = self.pages.find(offsets) {
            return Some(Page::new(&offsets[..count], found, bytes));
        }
        offsets.truncate(self.pages.count_unshared(offsets));
        None
    }

    /// The room that `query` needs, if that is known to be more than there is.
    pub(super) fn known_need(&self, query: &Query) -> Option<usize> {
        let first = match query {
            Query::Offsets { offsets, .. } => *offsets.first()?,
            Query::Scan { from, .. } => *from,
        };
        self.pages.known_need(first, &self.memory)
    }

    /// Returns `None` if there is no room for what has been found.
    pub(super) fn admit_page(&mut self, query: &Query, mut found: Found) -> Option<Box<Page>> {
        let bytes = self.pages.admit(&mut found, &self.memory)?;
        let asked = match query {
            Query::Offsets { offsets, .. } => {
                &offsets[..offsets.partition_point(|&it| it < found.next())]
            }
            Query::Scan { .. } => &[],
        };
        Some(Page::new(asked, found, bytes))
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
