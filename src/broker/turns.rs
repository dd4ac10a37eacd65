//! How a session's replays take turns at its room, and how much they may hold in memory meanwhile.

use super::Core;
use super::deliver::PACED_BYTES;
use super::feed::Feed;
use super::fetch::Fetch;

use super::keys::{ConnectionKey, FeedKey, SessionKey};
use super::outbox::TURN_EFFORT;

/// How many of a session's own replays hold a page at once. The others wait for one to catch up.
const PAGES_PER_SESSION: usize = 16;

/// A group's page does not count, since it is not the member that reads it.
fn holds_own_page(feed: &Feed) -> bool {
    feed.is_reading() && !feed.is_shared()
}

impl Core {
    /// Moves the session's feeds on. True if it stopped only to let others have a turn.
    pub(super) fn drain_feeds(&mut self, connection: ConnectionKey, key: SessionKey) -> bool {
        let feeds = self.sessions[key].feeds.iter();
        let mut pages = (feeds.filter(|&&feed| holds_own_page(&self.feeds[feed]))).count();
        let (mut effort, mut first_next_time) = (0, 0);
        let (mut is_lagging, mut lacks_page) = (false, false);
        for index in 0..self.sessions[key].feeds.len() {
            let feed = self.sessions[key].feeds[index];
            if !self.feeds[feed].is_lagging() || self.feeds[feed].is_shared() {
                continue;
            }
            if self.has_older_backlog(key, feed) {
                is_lagging = true;
                continue;
            }
            if effort >= TURN_EFFORT || self.connections[connection].output.len() >= PACED_BYTES {
                (first_next_time, is_lagging) = (index, true);
                break;
            }
            let had_page = holds_own_page(&self.feeds[feed]);
            if pages >= PAGES_PER_SESSION && !had_page {
                lacks_page = true;
                continue;
            }
            let sent_before = self.stats.messages_sent;
            let cost = self.drain_cursor(feed);
            if self.stats.messages_sent > sent_before {
                first_next_time = index + 1;
            }
            effort += cost;
            pages = pages - usize::from(had_page) + usize::from(holds_own_page(&self.feeds[feed]));
            is_lagging |= self.feeds[feed].is_lagging();
        }
        let session = &mut self.sessions[key];
        session.feeds.rotate_left(first_next_time);
        session.has_lagging_feed = is_lagging || lacks_page;
        effort >= TURN_EFFORT || (lacks_page && pages < PAGES_PER_SESSION)
    }

    /// Whether a plain subscription that was sought is still owed messages from before its cursor.
    fn has_older_backlog(&self, key: SessionKey, feed: FeedKey) -> bool {
        let first = self.sessions[key]
            .outbox
            .as_ref()
            .and_then(|it| it.backlog.front());
        let cursor = self.feeds[feed].cursor.as_ref().filter(|it| it.is_plain);
        first
            .zip(cursor)
            .is_some_and(|((first, _), cursor)| first < cursor.next)
    }

    /// Frees the pages of a feed that no member is connected to, perhaps for years.
    pub(super) fn rest_if_unattended(&mut self, key: FeedKey) {
        let feed = &mut self.feeds[key];
        let is_away = |&(member, _): &(SessionKey, _)| self.sessions[member].connection.is_none();
        if feed.is_reading() && !feed.is_seeking() && feed.members.iter().all(is_away) {
            (feed.fetch, feed.parked_fetch) = Default::default();
            if let Some(cursor) = &mut feed.cursor {
                cursor.fetch = Fetch::default();
            }
        }
    }
}
