//! What this node knows of each consumer beyond the state: its pages, and how far it really is.

use foldhash::HashMap;

use super::Delivery;
use super::bridges::BridgeFeed;
use super::fetch::Fetch;
use super::key_order::KeyOrder;
use crate::api::Reply;
use crate::broker::state::{ConsumerKey, CursorPosition, DropCause, View};
use crate::log::{Message, Offset, Trimmed};

/// How far this node has read the log for one consumer.
#[derive(Default)]
pub struct ConsumerReader {
    /// While a replay's session is connected here, this is where its cursor really is.
    pub position: Option<CursorPosition>,
    /// Whether `position` has moved since it was last reported.
    pub is_dirty: bool,
    /// Whether the replay waits for its client's SUBSCRIBE.
    pub is_held: bool,
    /// What this node has learned of the first message that the cursor has yet to read.
    pub oldest: Oldest,
    /// How often retention has passed the replay while its session was away.
    pub gaps: u64,
    pub feed: Option<Box<BridgeFeed>>,
    pub cursor_fetch: Fetch,
    pub backlog_fetch: Fetch,
    pub parked_fetch: Fetch,
    /// The member with each session number may read none of the parked messages below the offset.
    pub parked_seen: HashMap<u64, Offset>,
    /// The member that is asked first for a live message that another has no room for.
    pub spare_turn: usize,
    /// Whether this node's assignment, or its step of a seek, is on its way.
    pub is_planning: bool,
    /// It is there while this node plans for an ordered group.
    pub key_order: Option<Box<KeyOrder>>,
    /// The requests that are answered once the cursor is placed, with their replies.
    pub seeks: Vec<(u64, Reply)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Oldest {
    /// There is none below this offset, and the rest has not been searched.
    From(Offset),
    At(Offset),
    None,
}

impl Default for Oldest {
    fn default() -> Self {
        Self::From(0)
    }
}

impl Oldest {
    pub fn offset(self) -> Option<Offset> {
        match self {
            Self::From(offset) | Self::At(offset) => Some(offset),
            Self::None => None,
        }
    }
}

impl ConsumerReader {
    pub fn fetches(&mut self) -> [&mut Fetch; 3] {
        [
            &mut self.cursor_fetch,
            &mut self.backlog_fetch,
            &mut self.parked_fetch,
        ]
    }

    pub fn note_parked(&mut self, offset: Offset) {
        (self.parked_seen.values_mut()).for_each(|seen| *seen = offset.min(*seen));
    }
}

impl Delivery {
    /// Where a consumer's cursor is, as well as this node knows.
    pub(super) fn position_of(&self, view: &View<'_>, key: ConsumerKey) -> Option<CursorPosition> {
        let agreed = view.consumers()[key].cursor.as_ref()?.position;
        Some(self.readers[key].position.unwrap_or(agreed))
    }

    pub(super) fn oldest_unread(&self, view: &View<'_>, key: ConsumerKey) -> Oldest {
        let next = self
            .position_of(view, key)
            .map_or(Offset::MAX, |it| it.offset(view.head()));
        match self.readers[key].oldest {
            _ if next >= view.head() => Oldest::None,
            Oldest::None => Oldest::None,
            Oldest::At(offset) if offset >= next => Oldest::At(offset),
            Oldest::At(offset) | Oldest::From(offset) => Oldest::From(offset.max(next)),
        }
    }

    /// Whether a consumer has anything that it could send.
    pub(super) fn is_lagging(&self, view: &View<'_>, key: ConsumerKey) -> bool {
        view.consumers()[key].has_waiting()
            || self.position_of(view, key).is_some_and(|it| !it.is_live)
    }

    pub(super) fn wake_consumer(&mut self, view: &View<'_>, key: ConsumerKey) {
        let consumer = &view.consumers()[key];
        if consumer.is_shared() || consumer.is_seeking() {
            self.to_plan.insert(key);
        }
        if consumer.bridge.is_some() {
            self.wake_bridge(view, key);
        } else if let Some(&connection) = consumer.owner().and_then(|it| self.attached.get(it)) {
            self.connections[connection].outgoing().has_lagging_replay = true;
            self.wake(connection);
        }
    }

    pub(super) fn readers_changed(
        &mut self,
        view: &View<'_>,
        key: ConsumerKey,
        is_by_rights: bool,
    ) {
        let reader = &mut self.readers[key];
        reader.parked_seen.clear();
        reader.oldest = Oldest::default();
        self.rights_changes += u64::from(is_by_rights || view.consumers()[key].is_shared());
        // What was parked for one member may now be for another, or for nobody.
        self.wake_consumer(view, key);
        self.free_pages_if_unattended(view, key);
    }

    /// Forgets all that was known of a cursor, which is now where the state has it.
    pub(super) fn restart_cursor(&mut self, view: &View<'_>, key: ConsumerKey) {
        let (consumer, reader) = (&view.consumers()[key], &mut self.readers[key]);
        let is_here = consumer
            .owner()
            .is_some_and(|it| self.attached.contains_key(it));
        reader.position =
            consumer
                .cursor
                .as_ref()
                .filter(|_| is_here)
                .map(|cursor| CursorPosition {
                    next: cursor.position.offset(view.head()),
                    is_live: cursor.position.is_live && !reader.is_held,
                    ..cursor.position
                });
        (reader.cursor_fetch, reader.oldest, reader.is_dirty) = Default::default();
    }

    /// Notes that a member's connection has ended.
    pub(super) fn detach_consumer(&mut self, view: &View<'_>, key: ConsumerKey) {
        if self.readers[key].position.is_some() {
            self.restart_cursor(view, key);
        }
        self.free_pages_if_unattended(view, key);
    }

    /// No member may be connected here for years.
    fn free_pages_if_unattended(&mut self, view: &View<'_>, key: ConsumerKey) {
        let (consumer, reader) = (&view.consumers()[key], &mut self.readers[key]);
        let mut fetches = reader.fetches();
        if fetches.iter().any(|it| it.is_in_use())
            && !consumer.is_seeking()
            && !consumer
                .members
                .iter()
                .any(|&(it, _)| self.attached.contains_key(it))
        {
            fetches.iter_mut().for_each(|it| **it = Fetch::default());
        }
    }

    /// `was_live` is about the state's cursor, which a replay that is connected here may be ahead of.
    pub(super) fn cursor_matched(
        &mut self,
        view: &View<'_>,
        key: ConsumerKey,
        message: &Message<'_>,
        mut was_live: bool,
        is_wanted: bool,
    ) {
        if let Some(position) = self.readers[key].position {
            was_live = position.is_live;
            if was_live && self.offer_live(view, key, message) {
                return;
            }
        }
        let reader = &mut self.readers[key];
        if was_live {
            reader.oldest = Oldest::None;
        }
        if is_wanted && reader.oldest == Oldest::None {
            reader.oldest = Oldest::At(message.offset);
        }
        if was_live || view.consumers()[key].is_shared() {
            self.wake_consumer(view, key);
        }
    }

    /// Counts a gap for each cursor that is not owed, if history is about to be trimmed past it.
    pub(super) fn count_passed_cursors(&mut self, view: &View<'_>, new: &Trimmed) {
        for (key, consumer) in view.consumers() {
            // One that an earlier trim has passed was counted then.
            let (old, filter) = (view.trimmed(), &*consumer.filter);
            let known = self.position_of(view, key).map_or(0, |it| it.trims);
            let is_passed = |oldest: Offset| {
                (oldest < new.lost_below(filter) || new.overtakes(filter, oldest, old.count()))
                    && oldest >= old.lost_below(filter)
                    && !old.overtakes(filter, oldest, known)
            };
            if consumer.cursor.as_ref().is_none_or(|it| it.is_owed)
                || !self
                    .oldest_unread(view, key)
                    .offset()
                    .is_some_and(is_passed)
            {
                continue;
            }
            match consumer
                .owner()
                .map(|it| (&view.sessions()[it], self.attached.get(it)))
            {
                None => self.count_drops(view, &consumer.name, DropCause::Retention, 1),
                Some((_, Some(&connection))) => {
                    self.count_drop_for(view, connection, DropCause::Retention)
                }
                Some((session, None)) if session.link.is_none() => {
                    self.readers[key].gaps += 1;
                    self.count_drops(view, &session.client_id, DropCause::Retention, 1);
                }
                // The session's own node counts it.
                Some(_) => {}
            }
        }
    }

    /// Whether history no longer has the message's topic. That is a drop if it was plainly owed.
    #[inline]
    pub(super) fn is_excluded(
        &mut self,
        view: &View<'_>,
        key: ConsumerKey,
        message: &Message<'_>,
    ) -> bool {
        let is_excluded = !view.is_in_history(message.topic);
        if is_excluded && view.consumers()[key].is_plain() {
            self.count_drops(view, &view.consumers()[key].name, DropCause::Forbidden, 1);
        }
        is_excluded
    }
}
