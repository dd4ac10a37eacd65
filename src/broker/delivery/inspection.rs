//! What the simulations look at that no client could see.

use super::timers::Timer;
use super::{Delivery, SyncPoint};
use crate::broker::state::{SessionKey, View};

impl Delivery {
    pub fn seed(&self) -> u64 {
        self.seed
    }

    pub fn sync_point(&self) -> SyncPoint {
        self.storage.synced
    }

    pub fn is_attached(&self, session: SessionKey) -> bool {
        self.attached.contains_key(session)
    }

    /// Whether someone waits for room under `limits.max_buffered`, which only a timer finds.
    pub fn is_looking_for_room(&self) -> bool {
        self.timers.iter().any(|(_, it)| *it == Timer::Room)
    }

    /// How many consumers hold a page, or wait for one.
    pub fn count_pages(&self) -> usize {
        let fetches = (self.readers.values())
            .map(|it| [&it.cursor_fetch, &it.backlog_fetch, &it.parked_fetch]);
        fetches
            .filter(|all| all.iter().any(|it| it.is_in_use()))
            .count()
    }

    /// The sizes of all tables that hold something for a client.
    pub fn table_sizes(&self) -> [usize; 5] {
        [
            self.connections.len(),
            self.attached.len(),
            self.opening.len(),
            self.readers.len(),
            self.timers.len(),
        ]
    }

    /// Once everyone has acknowledged everything, nothing may wait for a client that is connected.
    pub fn assert_nothing_waits(&self, view: &View<'_>) {
        for connection in self.attached.values().map(|&key| &self.connections[key]) {
            assert_eq!(
                connection.output.len() + connection.output.deferred_len(),
                0
            );
            assert!(connection.replies.is_none() && connection.upload.is_none());
            assert!(
                connection
                    .outgoing
                    .as_ref()
                    .is_none_or(|it| it.is_idle() && it.held_back.is_none())
            );
        }
        for (key, consumer) in view.consumers() {
            let awaits_subscribe = self.timers.iter().any(|(_, it)| *it == Timer::Cursor(key));
            let mut members = (consumer.members.iter()).map(|&(key, _)| &view.sessions()[key]);
            let has_reader =
                (members.clone()).any(|it| it.rights().may_read_some_of(&consumer.filter));
            // The first member's node is the one that knows.
            let is_stalled = self.is_lagging(view, key)
                && (has_reader || consumer.is_seeking() || !consumer.is_shared())
                && !awaits_subscribe
                && consumer
                    .members
                    .first()
                    .is_some_and(|&(it, _)| self.is_attached(it))
                && members.all(|it| it.link.is_some());
            assert!(!is_stalled, "{} is stalled", consumer.name);
        }
    }
}
