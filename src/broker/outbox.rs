//! What a session is owed on its plain subscriptions, and how it catches up with that.

use std::collections::VecDeque;

use super::Core;
use super::backlog::Backlog;
use super::deliver::PACED_BYTES;
use super::drops::DropCause;
use super::fetch::{Fetch, Page, Requester, query_offsets};
use super::keys::{ConnectionKey, FeedKey, SessionKey};
use super::output::Lane;
use super::replica::Loan;
use super::retained::{Scan, Step};
use super::terms::Terms;
use super::window::{InFlight, Source, Via, Window};
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::log::{Message, Offset};
use crate::mqtt::{QoS, Reason};

/// How many messages a subscriber goes through in one turn under the core's lock.
pub const TURN_EFFORT: usize = 4096;
/// What reading a page, or a fruitless step through retained messages, counts as.
pub const SEARCH_EFFORT: usize = 1024;

#[derive(Default)]
pub struct Outbox {
    pub window: Window,
    pub backlog: Backlog,
    /// At most one for each subscription, oldest first.
    pub scans: VecDeque<Scan>,
    /// No more from each group than the client's Receive Maximum.
    pub loans: VecDeque<Loan>,
    pub fetch: Fetch,
    /// The backlog below this offset was there when the connection began.
    resumed_below: Offset,
}

/// How a step of catching up ended.
pub enum Progress {
    /// It took this much effort.
    Made(usize),
    /// There is nothing to do until an acknowledgement, a sync or a read.
    Blocked,
}

impl Outbox {
    #[inline]
    pub fn owed(&self) -> u64 {
        self.backlog.len() + self.window.backlog()
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.backlog.is_empty()
            && self.scans.is_empty()
            && self.loans.is_empty()
            && !self.window.has_unsent()
    }

    /// The lowest offset that is owed, unless a group answers for it.
    pub fn oldest(&self) -> Option<Offset> {
        let own = self.window.iter().filter(|entry| entry.lender.is_none());
        let queued = self.backlog.front().map(|(offset, _)| offset);
        own.filter_map(InFlight::offset).chain(queued).min()
    }

    /// About how many bytes it holds on disk.
    pub fn bytes(&self) -> u64 {
        self.backlog.mean_size() * self.owed()
    }

    pub fn copy(&self) -> Self {
        Self {
            window: self.window.clone(),
            backlog: self.backlog.clone(),
            scans: self.scans.clone(),
            ..Self::default()
        }
    }

    /// Drops the oldest until no more than `limit` are owed.
    pub fn trim(&mut self, limit: u64) {
        while self.owed() > limit && !self.backlog.is_empty() {
            self.backlog.pop();
        }
    }

    /// Whether it holds anything that a live QoS 0 message must not overtake.
    #[inline]
    pub fn is_resuming(&self) -> bool {
        let is_old = |(offset, _)| offset < self.resumed_below;
        self.window.has_unsent()
            || !self.scans.is_empty()
            || self.backlog.front().is_some_and(is_old)
    }

    pub fn resume(&mut self, next_offset: Offset) {
        self.resumed_below = next_offset;
    }

    /// The connection has ended. Returns what groups had lent.
    pub fn interrupt(&mut self) -> Vec<(FeedKey, Offset)> {
        self.fetch = Fetch::default();
        let mut lent = self.window.interrupt();
        lent.extend(self.loans.drain(..).map(|loan| (loan.group, loan.offset)));
        lent
    }

    /// Its row: all but the backlog, of which only the start is given.
    pub fn encode(&self, dropped: u64, next_offset: Offset, out: &mut Vec<u8>) {
        out.put_varint(dropped);
        out.put_varint(self.backlog.start(next_offset));
        self.window.encode(out);
        out.put_varint(self.scans.len() as u64);
        self.scans.iter().for_each(|scan| scan.encode(out));
    }
}

impl Core {
    pub(super) fn restore_outbox(&mut self, key: SessionKey, row: &[u8]) -> Result<(), Malformed> {
        let (session, input) = (&mut self.sessions[key], &mut Decoder::new(row));
        session.dropped = session.dropped.max(input.varint()?);
        let outbox = session.stored_outbox();
        outbox.backlog.discard_below(input.varint()?);
        outbox.window = Window::decode(input, |topic, serial| {
            self.retained.find_again(topic, serial)
        })?;
        outbox.scans.clear();
        for _ in 0..input.varint()? {
            let scan = Scan::decode(input)?;
            self.retained.serial = self.retained.serial.max(scan.serial);
            outbox.scans.push_back(scan);
        }
        Ok(())
    }

    /// Sends what the session has room for. True if it stopped only to let others have a turn.
    #[inline]
    pub(super) fn catch_up(&mut self, connection: ConnectionKey, key: SessionKey) -> bool {
        if self.connections[connection].replies.is_some() {
            self.drain_replies(connection, key);
        }
        let mut has_more = false;
        if (self.sessions[key].outbox.as_ref()).is_some_and(|outbox| !outbox.is_idle())
            && !self.awaits_release(key)
        {
            has_more = self.drain_outbox(connection, key);
        }
        if self.connections[connection].output.deferred_len() > 0
            && !self.sessions[key].outbox().is_resuming()
        {
            let (deferred, ticket) = self.connections[connection].output.take_deferred();
            self.write(connection, Lane::Deferred, ticket, |out, _| {
                out.extend_from_slice(&deferred);
            });
        }
        if self.sessions[key].has_lagging_feed {
            has_more |= self.drain_feeds(connection, key);
        }
        has_more
    }

    fn drain_outbox(&mut self, connection: ConnectionKey, key: SessionKey) -> bool {
        let mut page = self.sessions[key].outbox().fetch.page.take();
        let mut effort = 0;
        while effort < TURN_EFFORT && self.connections[connection].output.len() < PACED_BYTES {
            let outbox = self.sessions[key].outbox();
            let owed = outbox.backlog.front().map(|(offset, _)| offset);
            let is_scan_next = |scan: &Scan| owed.is_none_or(|offset| offset >= scan.offset);
            let progress = if outbox.window.has_unsent() {
                self.resend_next(connection, key, &mut page)
            } else if !outbox.loans.is_empty() {
                self.send_next_loan(connection, key, &mut page)
            } else if outbox.scans.front().is_some_and(is_scan_next) {
                self.scan_next(connection, key)
            } else {
                self.send_next_owed(connection, key, &mut page)
            };
            match progress {
                Progress::Made(cost) => effort += cost,
                Progress::Blocked => break,
            }
        }
        let outbox = self.sessions[key].outbox();
        outbox.fetch.page = page.filter(|_| !outbox.is_idle());
        effort >= TURN_EFFORT
    }

    /// Replaces a page that has run out.
    pub(super) fn turn_page(&mut self, key: SessionKey, page: &mut Option<Box<Page>>) -> Progress {
        *page = None;
        let outbox = self.sessions[key].outbox();
        if !outbox.fetch.is_pending() {
            let query = if outbox.window.has_unsent() {
                query_offsets(outbox.window.unsent().filter_map(InFlight::offset))
            } else if outbox.loans.is_empty() {
                query_offsets(outbox.backlog.ranges().flatten())
            } else {
                query_offsets(outbox.loans.iter().map(|loan| loan.offset))
            };
            *page = self.fetch(Requester::Outbox(key), query);
        }
        match page {
            Some(_) => Progress::Made(SEARCH_EFFORT),
            None => Progress::Blocked,
        }
    }

    fn resend_next(
        &mut self,
        connection: ConnectionKey,
        key: SessionKey,
        page: &mut Option<Box<Page>>,
    ) -> Progress {
        let window = &self.sessions[key].outbox().window;
        let is_full = window.sent() >= self.connections[connection].receive_maximum.into();
        let Some(entry) = window.unsent().next().cloned() else {
            return Progress::Blocked;
        };
        let message = match &entry.source {
            _ if entry.is_released => None,
            _ if is_full => return Progress::Blocked,
            Source::Log(offset) => {
                if !page.as_mut().is_some_and(|page| page.seek(*offset)) {
                    return self.turn_page(key, page);
                }
                let is_there = page
                    .as_ref()
                    .is_some_and(|it| it.message(*offset).is_some());
                if is_there || entry.via == Via::Plain {
                    self.message_in(page, *offset, key, entry.via)
                } else {
                    self.note_gap_in_replays(key);
                    None
                }
            }
            Source::Retained(message) => Some(message.get()),
            Source::Gone => None,
        };
        self.sessions[key].outbox().window.resent();
        let packet_id = entry.packet_id();
        let is_sent = message.is_some_and(|message| {
            self.may_deliver(key, &message, entry.via)
                && self.transmit(connection, key, &message, &entry, packet_id, true)
        });
        if !is_sent && entry.terms.qos == QoS::ExactlyOnce {
            // The client may hold this packet id, and only PUBREL frees it.
            self.in_flight(key, packet_id)
                .expect("it was resent")
                .is_released = true;
            self.send_pubrel(connection, key, packet_id, Reason::SUCCESS);
        } else if !is_sent {
            self.complete(key, packet_id);
        }
        Progress::Made(1)
    }

    /// A replayed message in flight is gone: by damage, or in a cluster by retention on a node that
    /// had not yet heard of its delivery. Which replay it was for is not known.
    #[cold]
    fn note_gap_in_replays(&mut self, key: SessionKey) {
        self.sessions[key].outbox().window.note_gap();
        self.touch_session(key);
        for feed in self.sessions[key].feeds.clone() {
            if !self.feeds[feed].is_shared()
                && let Some(cursor) = &mut self.feeds[feed].cursor
            {
                cursor.after_gap = true;
                self.touch_feed(feed);
            }
        }
    }

    /// Judges a message that was owed by the rights of now, and counts it if it is withheld.
    #[inline]
    pub(super) fn may_deliver(&mut self, key: SessionKey, message: &Message<'_>, via: Via) -> bool {
        let is_excluded =
            via != Via::Plain && message.in_history && !self.router.history.includes(message.topic);
        let may_deliver = !is_excluded && self.sessions[key].may_read(message.topic);
        if !may_deliver {
            self.drop_for_session(key, DropCause::Forbidden);
        }
        may_deliver
    }

    pub(super) fn message_in<'p>(
        &mut self,
        page: &'p Option<Box<Page>>,
        offset: Offset,
        key: SessionKey,
        via: Via,
    ) -> Option<Message<'p>> {
        let message = page.as_ref().and_then(|page| page.message(offset));
        if message.is_none() {
            self.drop_for_session(key, self.cause_of_absence(offset, via));
        }
        message
    }

    fn send_next_owed(
        &mut self,
        connection: ConnectionKey,
        key: SessionKey,
        page: &mut Option<Box<Page>>,
    ) -> Progress {
        let has_room = self.has_room(connection, key, QoS::AtLeastOnce);
        let backlog = &mut self.sessions[key].outbox().backlog;
        let Some((offset, terms)) = backlog.front().filter(|_| has_room) else {
            return Progress::Blocked;
        };
        if !page.as_mut().is_some_and(|page| page.seek(offset)) {
            return self.turn_page(key, page);
        }
        let entry = InFlight::new(Source::Log(offset), terms.clone(), Via::Plain, None);
        backlog.pop();
        self.touch_session(key);
        match self.message_in(page, offset, key, Via::Plain) {
            Some(message) if self.has_expired(&message) => {
                self.drop_for_session(key, DropCause::Expired);
            }
            Some(message) if self.may_deliver(key, &message, Via::Plain) => {
                self.send(connection, key, &message, entry);
            }
            _ => {}
        }
        Progress::Made(1)
    }

    fn scan_next(&mut self, connection: ConnectionKey, key: SessionKey) -> Progress {
        self.touch_session(key);
        let scans = &mut self.sessions[key].outbox().scans;
        let wishes = scans[0].wishes;
        let owned = match scans[0].peek(&self.retained, &self.store) {
            Step::Found(message) => message,
            Step::Pause => return Progress::Made(SEARCH_EFFORT / 4),
            Step::End => {
                scans.pop_front();
                return Progress::Made(1);
            }
        };
        let message = owned.get();
        let session = &self.sessions[key];
        // A subscription that has a cursor gets by it all that history keeps.
        let filter = session
            .outbox
            .as_ref()
            .map(|outbox| &outbox.scans[0].filter);
        let has_cursor = || {
            filter
                .and_then(|it| session.subscriptions.get(it))
                .is_some_and(|it| it.feed.is_some())
        };
        let is_replayed = !session.feeds.is_empty()
            && has_cursor()
            && self.router.history.includes(message.topic);
        if !is_replayed
            && session.may_read(message.topic)
            && !wishes.declines(&message, session.number)
            && !self.has_retained_expired(&owned)
        {
            let terms = Terms {
                retain: true,
                ..Terms::of(&message, wishes)
            };
            if !self.has_room(connection, key, terms.qos) {
                return Progress::Blocked;
            }
            let entry = InFlight::new(Source::Retained(owned.clone()), terms, Via::Plain, None);
            self.send(connection, key, &message, entry);
        }
        self.sessions[key].outbox().scans[0].pass(message.topic);
        Progress::Made(4)
    }
}
