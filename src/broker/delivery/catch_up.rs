//! How a connection catches up with what its session is owed, at the pace at which it reads.

use std::collections::VecDeque;

use super::assigned::AssignedMessage;
use super::bridges::ServedLink;
use super::fetch::{Fetch, Page, ReadFor, backing_of, query_offsets};
use super::output::Lane;
use super::send::Numbering;
use super::sharing::{Backing, MIN_SPLICED};
use super::{ConnectionKey, Delivery};
use crate::broker::memory::Shared;
use crate::broker::state::{
    DropCause, InFlight, Outbox, OwnedMessage, Scan, Setback, Source, Via, View,
};
use crate::log::{Message, Offset};
use crate::mqtt::{QoS, Reason};

/// How many messages a subscriber goes through in one turn under the lock.
pub const TURN_EFFORT: usize = 4096;
/// What reading a page counts as.
pub const SEARCH_EFFORT: usize = 1024;

/// What a connection has yet to send, or to have acknowledged.
#[derive(Default)]
pub struct Outgoing {
    /// The connection's own copy of its session's outbox.
    pub outbox: Outbox,
    /// There are no more from each group than the client's Receive Maximum, and what an ordered one adds.
    pub assigned: VecDeque<AssignedMessage>,
    /// While a message has to be sent alone, assigned ones wait here for those before them to be acknowledged.
    pub held_back: Option<VecDeque<AssignedMessage>>,
    /// What has gone wrong with standing groups' messages since its last report.
    pub setbacks: Vec<Setback>,
    /// The assigned messages that it has finished with since its last report, by their group's number.
    pub acknowledged: Vec<(u64, Offset)>,
    /// The numbers of the groups whose next message must tell of a gap. Each is here once.
    pub untold_gaps: Vec<u64>,
    pub fetch: Fetch,
    /// Another broker's bridge has one, if it has asked to be sent anything.
    pub link: Option<Box<ServedLink>>,
    /// The backlog below this offset was there when the connection began.
    resumed_below: Offset,
    /// Whether one of the session's replays may have messages waiting.
    pub has_lagging_replay: bool,
    /// The index among the session's consumers of the one that goes first next time.
    pub next_replay: usize,
    pub partial_ack: Option<Box<PartialAck>>,
    /// Whether its first scan waits in the `ScanQueue`.
    pub is_scan_queued: bool,
    /// Whether it has made progress since its last report.
    pub is_dirty: bool,
}

/// The answer so far to a SUBSCRIBE or an UNSUBSCRIBE that is taken in parts.
#[derive(Default)]
pub struct PartialAck {
    pub reasons: Vec<Reason>,
    pub why: Option<String>,
}

pub struct NoRoom;

/// How a step of catching up ended.
pub enum Progress {
    /// It took this much effort.
    Made(usize),
    /// There is nothing to do until an acknowledgement, a sync or a read.
    Blocked,
}

impl Outgoing {
    pub fn resume(&mut self, outbox: Outbox, head: Offset) {
        (self.outbox, self.resumed_below) = (outbox, head);
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        let Outbox {
            window,
            backlog,
            scans,
            ..
        } = &self.outbox;
        backlog.is_empty() && scans.is_empty() && self.assigned.is_empty() && !window.has_unsent()
    }

    /// Whether it holds anything that a live QoS 0 message must not overtake.
    #[inline]
    pub fn is_resuming(&self) -> bool {
        let Outbox {
            window,
            backlog,
            scans,
            ..
        } = &self.outbox;
        let is_old = |(offset, _)| offset < self.resumed_below;
        window.has_unsent() || !scans.is_empty() || backlog.front().is_some_and(is_old)
    }
}

impl Delivery {
    /// Sends what the connection has room for. Returns true if it stopped only to let others have a turn.
    #[inline]
    pub(super) fn catch_up(&mut self, view: &View<'_>, key: ConnectionKey) -> bool {
        if self.connections[key].replies.is_some() {
            self.drain_replies(view, key);
        }
        let Some(outgoing) = &self.connections[key].outgoing else {
            return false;
        };
        let (has_lagging_replay, has_link) = (outgoing.has_lagging_replay, outgoing.link.is_some());
        let must_wait = || has_lagging_replay && self.awaits_sweep(view, key);
        let has_more = !outgoing.is_idle() && !must_wait() && self.drain_outbox(view, key);
        let connection = &mut self.connections[key];
        if !connection.outgoing().is_resuming()
            && let Some((mut deferred, ticket)) = connection.output.take_deferred()
        {
            self.write_shared(key, Lane::Deferred, ticket, |out, _| {
                out.append(&mut deferred)
            });
        }
        has_more
            | (has_lagging_replay && self.drain_replays(view, key))
            | (has_link && self.drain_link(view, key))
    }

    /// Whether the backlog may hold messages that a seek is about to let go.
    fn awaits_sweep(&self, view: &View<'_>, key: ConnectionKey) -> bool {
        let mut consumers =
            (self.session_of(view, key).consumers.iter()).map(|&it| &view.consumers()[it]);
        consumers
            .any(|it| !it.is_shared() && it.cursor.as_ref().is_some_and(|it| it.sweep.is_some()))
    }

    fn drain_outbox(&mut self, view: &View<'_>, key: ConnectionKey) -> bool {
        let (mut page, mut effort) = (self.connections[key].outgoing().fetch.page.take(), 0);
        while effort < TURN_EFFORT && self.output_has_room(key) {
            let Outgoing {
                outbox, assigned, ..
            } = self.connections[key].outgoing();
            let owed = outbox.backlog.front().map(|(offset, _)| offset);
            let is_scan_next = |scan: &Scan| owed.is_none_or(|offset| offset >= scan.offset);
            let progress = if outbox.window.has_unsent() {
                self.resend_next(view, key, &mut page)
            } else if !assigned.is_empty() {
                self.send_next_assigned(view, key, &mut page)
            } else if outbox.scans.front().is_some_and(is_scan_next) {
                self.send_next_retained(view, key)
            } else {
                self.send_next_owed(view, key, &mut page)
            };
            match progress {
                Progress::Made(cost) => effort += cost,
                Progress::Blocked => break,
            }
        }
        let outgoing = self.connections[key].outgoing();
        outgoing.fetch.page = page.filter(|_| !outgoing.is_idle());
        effort >= TURN_EFFORT
    }

    /// Replaces a page that has run out.
    pub(super) fn turn_page(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        page: &mut Option<Box<Page>>,
    ) -> Progress {
        *page = None;
        let Outgoing {
            outbox,
            assigned,
            fetch,
            ..
        } = self.connections[key].outgoing();
        if !fetch.is_pending() {
            let query = if outbox.window.has_unsent() {
                query_offsets(outbox.window.unsent().filter_map(InFlight::offset))
            } else if assigned.is_empty() {
                query_offsets(outbox.backlog.ranges().flatten())
            } else {
                query_offsets(assigned.iter().map(|it| it.offset))
            };
            *page = self.fetch(view, ReadFor::Outbox(key), query);
        }
        match page {
            Some(_) => Progress::Made(SEARCH_EFFORT),
            None => Progress::Blocked,
        }
    }

    fn resend_next(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        page: &mut Option<Box<Page>>,
    ) -> Progress {
        let connection = &mut self.connections[key];
        let most = usize::from(connection.receive_maximum);
        let window = &connection.outgoing().outbox.window;
        let Some(entry) = window.unsent().next().cloned() else {
            return Progress::Blocked;
        };
        let mut retained = None;
        let found;
        let message = match &entry.source {
            _ if entry.is_released => None,
            _ if window.sent() >= most => return Progress::Blocked,
            &Source::Log(offset) => {
                if !page.as_mut().is_some_and(|page| page.seek(offset)) {
                    return self.turn_page(view, key, page);
                }
                if entry.via == Via::Plain
                    || page.as_ref().is_some_and(|it| it.message(offset).is_some())
                {
                    self.message_in(view, key, page, offset, entry.via)
                } else {
                    self.note_gap_in_replays(view, key);
                    None
                }
            }
            Source::Retained(held) => {
                found = self.retained_to_resend(view, held);
                if let Some(message) = &found {
                    let Ok(shared) = self.hold_retained(view, key, message) else {
                        return Progress::Blocked;
                    };
                    retained = shared;
                }
                found.as_ref().map(OwnedMessage::get)
            }
            Source::Gone => None,
        };
        self.connections[key].outgoing().outbox.window.resent();
        let packet_id = entry.packet_id();
        let backing = retained.as_ref().map_or(backing_of(page), Backing::Buffer);
        let is_sent = message.is_some_and(|message| {
            self.may_deliver(view, key, &message, entry.via)
                && self.transmit(
                    view,
                    key,
                    &message,
                    backing,
                    &entry,
                    Numbering::Again(packet_id),
                )
        });
        if !is_sent && entry.offset().is_some() && entry.via == (Via::Replay { after_gap: true }) {
            self.pass_gap_on(view, key, entry.consumer);
        }
        if !is_sent && entry.options.qos == QoS::ExactlyOnce {
            // The client may hold this packet id, and only PUBREL frees it.
            (self.in_flight(key, packet_id).expect("it was resent")).is_released = true;
            self.send_pubrel(key, packet_id, Reason::SUCCESS);
        } else if !is_sent {
            self.complete(key, packet_id);
        }
        Progress::Made(1)
    }

    /// Shares a retained message unless it is small. If there is no room, the connection will be woken.
    pub(super) fn hold_retained(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        message: &OwnedMessage,
    ) -> Result<Option<Shared>, NoRoom> {
        if message.size() < MIN_SPLICED {
            return Ok(None);
        }
        let shared = self.sharing.share_retained(message);
        if shared.is_none() {
            self.await_output_room(key, message.size(), view.now.clock);
        }
        shared.map(Some).ok_or(NoRoom)
    }

    /// Judges a message that was owed by the rights of now, and counts it if it is withheld.
    #[inline]
    fn may_deliver(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        message: &Message<'_>,
        via: Via,
    ) -> bool {
        let is_excluded =
            via != Via::Plain && message.in_history && !view.is_in_history(message.topic);
        let may_deliver = !is_excluded && self.session_of(view, key).may_read(message.topic);
        if !may_deliver {
            self.count_drop_for(view, key, DropCause::Forbidden);
        }
        may_deliver
    }

    /// Takes a message from a page that has been moved to it, and counts it if the log has lost it.
    #[inline]
    fn message_in<'p>(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        page: &'p Option<Box<Page>>,
        offset: Offset,
        via: Via,
    ) -> Option<Message<'p>> {
        let message = page.as_ref().and_then(|page| page.message(offset));
        if message.is_none() {
            self.count_drop_for(view, key, view.cause_of_absence(offset, via));
        }
        message.filter(|it| !it.is_erased())
    }

    /// Takes a message as `message_in` does, and also withholds one that may no longer be sent.
    #[inline]
    pub(super) fn deliverable<'p>(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        page: &'p Option<Box<Page>>,
        offset: Offset,
        via: Via,
    ) -> Option<Message<'p>> {
        let message = self.message_in(view, key, page, offset, via)?;
        if view.has_expired(&message) {
            self.count_drop_for(view, key, DropCause::Expired);
            return None;
        }
        self.may_deliver(view, key, &message, via)
            .then_some(message)
    }

    fn send_next_owed(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        page: &mut Option<Box<Page>>,
    ) -> Progress {
        let has_room = self.has_room(key, QoS::AtLeastOnce);
        let backlog = &mut self.connections[key].outgoing().outbox.backlog;
        let Some((offset, options)) = backlog.front().filter(|_| has_room) else {
            return Progress::Blocked;
        };
        if !page.as_mut().is_some_and(|page| page.seek(offset)) {
            return self.turn_page(view, key, page);
        }
        let entry = InFlight::new(Source::Log(offset), options.clone(), Via::Plain);
        backlog.pop();
        self.touch(key);
        if let Some(message) = self.deliverable(view, key, page, offset, Via::Plain) {
            self.send(view, key, &message, backing_of(page), entry);
        }
        Progress::Made(1)
    }
}
