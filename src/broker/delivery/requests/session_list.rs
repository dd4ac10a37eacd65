//! `session/list`. A search may pass over every session, so it takes turns.

use std::collections::VecDeque;
use std::ops::Bound;

use super::Requester;
use crate::api::{Reply, SessionPage, SessionQuery};
use crate::broker::delivery::Delivery;
use crate::broker::delivery::timers::Timer;
use crate::broker::state::{Reveals, Session, View, is_ended};
use crate::store::{ListPage, to_json};

/// A turn passes over this many bytes of client ids and user names.
const TURN_BYTES: usize = 512 << 10;
/// What a look at a session counts for, beside those.
const SESSION_BYTES: usize = 64;

/// The searches that are unfinished, each with the number of its pending request. Only the first is
/// worked on, so the others stay as small as their first turn left them.
pub(super) type SessionSearches = VecDeque<(u64, SessionSearch)>;

pub(super) struct SessionSearch {
    /// Its `after` is moved on by each turn.
    query: SessionQuery,
    page: ListPage,
}

impl SessionSearch {
    fn wants(&self, session: &Session, scratch: &mut String) -> bool {
        let mut contains = |text: &str, part: &str| {
            scratch.clear();
            scratch.extend(text.chars().flat_map(char::to_lowercase));
            scratch.contains(part)
        };
        let user = session.identity.user().unwrap_or_default();
        !is_ended(&session.client_id)
            && (self.query.online).is_none_or(|online| online == session.link.is_some())
            && (self.query.search.as_deref())
                .is_none_or(|part| contains(&session.client_id, part) || contains(user, part))
    }

    fn reply(&self) -> Reply {
        Reply::success(&SessionPage {
            sessions: self.page.items(),
            more: self.page.has_more(),
        })
    }
}

impl Delivery {
    pub(super) fn list_sessions(
        &mut self,
        view: &View<'_>,
        requester: Requester,
        query: SessionQuery,
    ) {
        let page = ListPage::new(query.paging.limit);
        let mut search = SessionSearch { query, page };
        if self.advance_search(view, &mut search) {
            let reply = search.reply();
            self.requests.effort = self.requests.effort.wrapping_add(reply.size());
            return self.reply(view, requester, reply, Reveals::Everything);
        } else if let Err(error) = self.requests.pending.check_room_for_read(&requester) {
            return self.reply(view, requester, error.into(), Reveals::Nothing);
        }
        let number = self.requests.pending.add_read(requester);
        self.requests.searches.push_back((number, search));
        if self.requests.searches.len() == 1 {
            self.await_next_turn(view);
        }
    }

    pub(in crate::broker::delivery) fn continue_session_search(&mut self, view: &View<'_>) {
        let Some((number, mut search)) = self.requests.searches.pop_front() else {
            return;
        };
        let is_awaited = self.requests.pending.channel_of(number).is_some();
        if is_awaited && !self.advance_search(view, &mut search) {
            self.requests.searches.push_front((number, search));
        } else if let Some(requester) = self.requests.pending.take_read(number) {
            self.reply(view, requester, search.reply(), Reveals::Everything);
        }
        if !self.requests.searches.is_empty() {
            self.await_next_turn(view);
        }
    }

    /// The pause lets go of the lock in between.
    fn await_next_turn(&mut self, view: &View<'_>) {
        self.move_timer(Timer::SessionSearch, None, Some(view.now.clock + 1));
    }

    /// Takes one turn, and returns whether the page is complete.
    fn advance_search(&mut self, view: &View<'_>, search: &mut SessionSearch) -> bool {
        let after = search.query.paging.after.take();
        let start = after.as_deref().map_or(Bound::Unbounded, Bound::Excluded);
        let (mut passed, mut scratch) = (0, String::new());
        for (id, &key) in view.clients().range::<str, _>((start, Bound::Unbounded)) {
            let session = &view.sessions()[key];
            if !search.wants(session, &mut scratch) {
                passed += SESSION_BYTES + id.len() + session.identity.user().map_or(0, str::len);
            } else if !(search.page).push(&to_json(&self.describe(view, key).to_json(&[]))) {
                break;
            }
            if passed >= TURN_BYTES {
                search.query.paging.after = Some(id.to_string());
                break;
            }
        }
        self.requests.effort = self.requests.effort.wrapping_add(passed);
        search.query.paging.after.is_none()
    }
}
