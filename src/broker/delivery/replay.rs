//! Sending a session its own replays, from the log until they reach the head and from then on live.
//!
//! Both ways of moving happen under the lock, so the seam has no gap and no repeat.

use super::catch_up::{Progress, SEARCH_EFFORT, TURN_EFFORT};
use super::consumers::Oldest;
use super::fetch::{Fetch, Page, ReadFor, query_history};
use super::sharing::Backing;
use super::timers::Timer;
use super::{ConnectionKey, Delivery};
use crate::broker::state::{
    ConsumerKey, Cursor, CursorPosition, DeliveryOptions, InFlight, Source, Via, View,
};
use crate::log::Message;

/// How long a subscription that `session/seek` has made waits for a SUBSCRIBE to follow.
const HOLD_MS: u64 = 1000;
/// How many of a session's replays hold a page at once. The others wait for one to catch up.
const PAGES_PER_SESSION: usize = 16;

fn cursor_of<'v>(view: &'v View<'_>, key: ConsumerKey) -> &'v Cursor {
    (view.consumers()[key].cursor.as_ref()).expect("a replay has a cursor")
}

impl Delivery {
    fn position(&mut self, key: ConsumerKey) -> &mut CursorPosition {
        (self.readers[key].position.as_mut()).expect("the replay's session is connected here")
    }

    fn connection_of_replay(&self, view: &View<'_>, key: ConsumerKey) -> ConnectionKey {
        self.attached[view.consumers()[key].members[0].0]
    }

    /// Does nothing for a group.
    pub(super) fn attach_replay(
        &mut self,
        view: &View<'_>,
        connection: ConnectionKey,
        key: ConsumerKey,
    ) {
        if !view.consumers()[key].is_shared() {
            self.restart_cursor(view, key);
            self.connections[connection].outgoing().outbox.dropped +=
                std::mem::take(&mut self.readers[key].gaps);
        }
    }

    /// Has a replay's position reported, if anything depends on it.
    fn touch_replay(&mut self, view: &View<'_>, key: ConsumerKey) {
        let connection = self.connection_of_replay(view, key);
        self.readers[key].is_dirty = true;
        if self.connections[connection].is_durable || cursor_of(view, key).is_owed {
            self.report_later(connection);
        }
    }

    /// Libraries that route messages by filter learn the filter at SUBSCRIBE, and would discard what
    /// came before it.
    pub(super) fn hold_cursor(&mut self, key: ConsumerKey, clock: u64) {
        let reader = &mut self.readers[key];
        if let Some(position) = &mut reader.position {
            (reader.is_held, position.is_live) = (true, false);
            self.timers.insert((clock + HOLD_MS, Timer::Cursor(key)));
        }
    }

    pub(super) fn release_cursor(&mut self, view: &View<'_>, key: ConsumerKey) {
        if (self.readers.get_mut(key)).is_some_and(|it| std::mem::take(&mut it.is_held)) {
            self.wake_consumer(view, key);
        }
    }

    /// What retention passed while a cursor was not owed is gone, and its pages may be stale.
    pub(super) fn skip_to_history(&mut self, view: &View<'_>, key: ConsumerKey) {
        let reader = &mut self.readers[key];
        reader.cursor_fetch = Fetch::default();
        if let Some(position) = &mut reader.position {
            position.skip_trimmed(view.trimmed(), &view.consumers()[key].filter);
            self.touch_replay(view, key);
        }
    }

    /// A replayed message in flight is gone: by damage, or by retention on a node that had not yet
    /// heard of its delivery. Which replay it was for is not known.
    #[cold]
    pub(super) fn note_gap_in_replays(&mut self, view: &View<'_>, connection: ConnectionKey) {
        self.connections[connection]
            .outgoing()
            .outbox
            .window
            .note_gap();
        self.touch(connection);
        for &key in &self.session_of(view, connection).consumers {
            if let Some(position) = &mut self.readers[key].position {
                position.after_gap = true;
                self.touch_replay(view, key);
            }
        }
    }

    /// A message that was to tell of a gap is withheld, so the next one from its consumer tells instead.
    #[cold]
    pub(super) fn pass_gap_on(&mut self, view: &View<'_>, connection: ConnectionKey, number: u64) {
        self.touch(connection);
        let outgoing = self.connections[connection].outgoing();
        if outgoing.outbox.window.note_gap_for(number) {
            return;
        }
        let mut consumers = self.session_of(view, connection).consumers.iter();
        let Some(&key) = consumers.find(|&&it| view.consumers()[it].number == number) else {
            return;
        };
        let untold = &mut self.connections[connection].outgoing().untold_gaps;
        if let Some(position) = &mut self.readers[key].position {
            position.after_gap = true;
            self.touch_replay(view, key);
        } else if !untold.contains(&number) {
            untold.push(number);
        }
    }

    /// Offers a new message to a live replay. If that returns false, the replay has fallen behind.
    pub(super) fn offer_live(
        &mut self,
        view: &View<'_>,
        key: ConsumerKey,
        message: &Message<'_>,
    ) -> bool {
        let connection = self.connection_of_replay(view, key);
        let is_taken = self.sharing.has_room_for_routed(message)
            && self.offer(view, connection, key, message, Backing::Routed);
        if !is_taken {
            let position = self.position(key);
            (position.next, position.is_live) = (message.offset, false);
        }
        self.touch_replay(view, key);
        is_taken
    }

    /// Sends a message of a replay, or passes over it. Returns false if it has to wait.
    #[inline]
    fn offer(
        &mut self,
        view: &View<'_>,
        connection: ConnectionKey,
        key: ConsumerKey,
        message: &Message<'_>,
        backing: Backing<'_>,
    ) -> bool {
        let (consumer, not_before) = (&view.consumers()[key], cursor_of(view, key).not_before);
        let (session, options) = consumer.members[0];
        let session = &view.sessions()[session];
        if not_before > 0 && view.timeline().wall_of(message) < not_before
            || !session.may_read(message.topic)
            || options.declines(message, session.number)
        {
            return true;
        }
        let options = DeliveryOptions::of(message, options);
        if !self.has_room(connection, options.qos) {
            return false;
        }
        let via = Via::Replay {
            after_gap: self.position(key).after_gap,
        };
        let mut entry = InFlight::new(Source::Log(message.offset), options, via);
        entry.consumer = consumer.number;
        if self.send(view, connection, message, backing, entry) {
            self.position(key).after_gap = false;
        }
        true
    }

    /// Moves the session's replays on in turn. Returns true if it stopped only to let others have one.
    pub(super) fn drain_replays(&mut self, view: &View<'_>, connection: ConnectionKey) -> bool {
        let consumers = &self.session_of(view, connection).consumers;
        let has_page = |delivery: &Self, key| {
            let reader = &delivery.readers[key];
            reader.position.is_some() && reader.cursor_fetch.is_in_use()
        };
        let mut pages = consumers.iter().filter(|&&key| has_page(self, key)).count();
        let first = self.connections[connection]
            .outgoing()
            .next_replay
            .min(consumers.len());
        let (mut effort, mut next_replay, mut is_lagging, mut lacks_page) =
            (0, first, false, false);
        for index in (first..consumers.len()).chain(0..first) {
            let key = consumers[index];
            if self.readers[key].position.is_none_or(|it| it.is_live) {
                continue;
            } else if self.has_older_backlog(view, connection, key) {
                is_lagging = true;
                continue;
            } else if effort >= TURN_EFFORT || !self.output_has_room(connection) {
                (next_replay, is_lagging) = (index, true);
                break;
            }
            let had_page = has_page(self, key);
            if pages >= PAGES_PER_SESSION && !had_page {
                lacks_page = true;
                continue;
            }
            let sent_before = self.stats.messages_sent;
            effort += self.drain_replay(view, connection, key);
            if self.stats.messages_sent > sent_before {
                next_replay = index + 1;
            }
            pages = pages - usize::from(had_page) + usize::from(has_page(self, key));
            is_lagging |= !self.position(key).is_live;
        }
        let outgoing = self.connections[connection].outgoing();
        (outgoing.next_replay, outgoing.has_lagging_replay) =
            (next_replay, is_lagging || lacks_page);
        effort >= TURN_EFFORT || (lacks_page && pages < PAGES_PER_SESSION)
    }

    /// Whether a plain subscription that was sought is still owed messages from before its cursor.
    fn has_older_backlog(
        &mut self,
        view: &View<'_>,
        connection: ConnectionKey,
        key: ConsumerKey,
    ) -> bool {
        let next = self.position(key).next;
        let first = self.connections[connection]
            .outgoing()
            .outbox
            .backlog
            .front();
        cursor_of(view, key).is_plain && first.is_some_and(|(first, _)| first < next)
    }

    /// Returns the effort that it took.
    fn drain_replay(
        &mut self,
        view: &View<'_>,
        connection: ConnectionKey,
        key: ConsumerKey,
    ) -> usize {
        let reader = &mut self.readers[key];
        if reader.is_held || !cursor_of(view, key).is_placed() || reader.cursor_fetch.is_pending() {
            return 0;
        }
        let (mut page, mut effort) = (reader.cursor_fetch.page.take(), 0);
        while effort < TURN_EFFORT
            && let Progress::Made(cost) = self.advance_replay(view, connection, key, &mut page)
        {
            effort += cost;
        }
        self.readers[key].cursor_fetch.page = page;
        if effort > 0 {
            self.touch_replay(view, key);
        }
        effort
    }

    #[inline]
    fn advance_replay(
        &mut self,
        view: &View<'_>,
        connection: ConnectionKey,
        key: ConsumerKey,
        page: &mut Option<Box<Page>>,
    ) -> Progress {
        let cursor = cursor_of(view, key);
        let is_owed = cursor.is_owed;
        cursor.note_trims(
            self.position(key),
            view.trimmed(),
            &view.consumers()[key].filter,
        );
        let Some(Page {
            found,
            bytes,
            is_new,
            ..
        }) = page.as_deref_mut()
        else {
            let position = self.position(key);
            position.is_live = position.next >= view.head();
            if !position.is_live {
                let query = query_history(
                    view.consumers()[key].filter.clone(),
                    position.next,
                    is_owed,
                    usize::MAX,
                );
                *page = self.fetch(view, ReadFor::Cursor(key), query);
            }
            return (page.as_ref()).map_or(Progress::Blocked, |_| Progress::Made(SEARCH_EFFORT));
        };
        if std::mem::take(is_new) && found.lost() {
            self.position(key).after_gap = true;
        }
        let Some(message) = found.peek() else {
            self.position(key).next = found.next();
            *page = None;
            return Progress::Made(1);
        };
        // Retention may have overtaken the page, and what it has trimmed could not be sent again.
        let is_gone = cursor.has_lost(&message, view.trimmed())
            || view.has_expired(&message)
            || self.is_excluded(view, key, &message);
        if !is_gone && !self.offer(view, connection, key, &message, Backing::Buffer(bytes)) {
            self.readers[key].oldest = Oldest::At(message.offset);
            return Progress::Blocked;
        }
        self.position(key).next = message.offset + 1;
        found.advance();
        Progress::Made(1)
    }
}
