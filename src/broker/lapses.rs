//! Letting go of expired messages that absent subscribers would otherwise hold for ever.
//!
//! Only the log knows when a message expires, so a census reads from the start of what each holds,
//! up to the first message that has not.

use foldhash::HashMap;

use super::Core;
use super::backlog::Backlog;
use super::command::Command;
use super::cursor::Oldest;
use super::drops::DropCause;
use super::fetch::query_offsets;
use super::keys::FeedKey;
use super::unread::{Budget, Unread};
use super::view::HistoryView;
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::log::{self, Message, Offset, Reader};

/// One census looks into at most this many holders, and reads at most this many pages for them.
const MAX_SEARCHES: usize = 256;
const MAX_PAGES: usize = 512;

/// All that a session's or a feed's backlog, or a cursor, holds below an offset has expired.
pub struct Lapse {
    holder: u64,
    below: Offset,
    /// `Feed::version`, if it is about a cursor.
    version: Option<u64>,
}

/// By holder and whether it is a cursor: its first message, and the clock at which that expires.
pub type FirstExpiries = HashMap<(u64, bool), (Offset, u64)>;

pub struct LapseSearch {
    lapse: Lapse,
    start: Offset,
    source: Source,
    /// When the message at `lapse.below` expires, once the search has come to one that has not.
    next_expiry: Option<u64>,
}

enum Source {
    Backlog(Box<Backlog>),
    Cursor(Unread),
}

impl Lapse {
    pub fn encode(&self, out: &mut Vec<u8>) {
        for number in [self.holder, self.below, self.version.map_or(0, |it| it + 1)] {
            out.put_varint(number);
        }
    }

    pub fn decode(input: &mut Decoder<'_>) -> Result<Self, Malformed> {
        Ok(Self {
            holder: input.varint()?,
            below: input.varint()?,
            version: input.varint()?.checked_sub(1),
        })
    }
}

/// Blocks on the disk.
pub fn search(
    searches: &mut [LapseSearch],
    reader: &Reader,
    view: &HistoryView,
) -> Result<(), log::Error> {
    let mut budget = Budget(MAX_PAGES);
    for search in searches {
        while search.next_expiry.is_none() && search.lapse.below < view.head && budget.spend() {
            let (from, mut first_live) = (search.lapse.below, None);
            let mut visit = |message: &Message<'_>| {
                first_live = first_live.or(view.expiry_of(message).map(|at| (message.offset, at)));
            };
            let next = match &search.source {
                Source::Cursor(unread) => unread.read_readable(reader, view, from, visit)?,
                Source::Backlog(backlog) => {
                    let offsets = backlog.offsets_from(from).take_while(|&it| it < view.head);
                    // Most first messages have not expired, so the first read is of that one alone.
                    let most = if from == search.start { 1 } else { usize::MAX };
                    let mut found = reader.read(&query_offsets(offsets.take(most)))?;
                    found.for_each(&mut visit);
                    // What the log has lost stays, to be reported when it is due.
                    first_live = found.lost().then_some((from, u64::MAX)).or(first_live);
                    found.next().min(view.head)
                }
            };
            search.lapse.below = first_live.map_or(next, |(offset, _)| offset);
            search.next_expiry = first_live.map(|(_, at)| at);
        }
    }
    Ok(())
}

impl Core {
    /// Only one node searches, and none while a downtime is in doubt.
    pub(super) fn lapse_searches(&mut self) -> Vec<LapseSearch> {
        let (mut searches, mut known) = (Vec::new(), FirstExpiries::default());
        if self.timeline.doubt.is_some() || self.rank().is_some_and(|rank| rank > 0) {
            return searches;
        }
        let mut consider = |holder, version: Option<u64>, start, source: &dyn Fn() -> Source| {
            let key = (holder, version.is_some());
            match self.holders.first_expiries.get(&key) {
                Some(&(first, at)) if first == start && at > self.now.clock => {
                    _ = known.insert(key, (first, at))
                }
                _ if searches.len() < MAX_SEARCHES => {
                    let lapse = Lapse {
                        holder,
                        below: start,
                        version,
                    };
                    searches.push(LapseSearch {
                        lapse,
                        start,
                        source: source(),
                        next_expiry: None,
                    });
                }
                _ => {}
            }
        };
        for session in self.sessions.values().filter(|it| it.link.is_none()) {
            if let Some(backlog) = session.outbox.as_ref().map(|it| &it.backlog)
                && let Some((start, _)) = backlog.front()
            {
                consider(session.number, None, start, &|| {
                    Source::Backlog(Box::new(backlog.clone()))
                });
            }
        }
        for key in self
            .feeds
            .keys()
            .into_iter()
            .filter(|&key| self.is_unattended(key))
        {
            let feed = &self.feeds[key];
            if let Some((start, _)) = feed.backlog.front() {
                consider(feed.number, None, start, &|| {
                    Source::Backlog(Box::new(feed.backlog.clone()))
                });
            }
            let cursor = feed
                .cursor
                .as_ref()
                .filter(|it| it.is_owed && it.is_placed());
            if let Some(Oldest::At(start)) = cursor.map(|it| it.oldest(self.journal.next_offset()))
            {
                let source = || Source::Cursor(self.unread_by_cursor(key, start));
                consider(feed.number, Some(feed.version), start, &source);
            }
        }
        self.holders.first_expiries = known;
        searches
    }

    pub(super) fn finish_lapse_searches(&mut self, searches: Vec<LapseSearch>) {
        for LapseSearch {
            lapse,
            start,
            next_expiry,
            ..
        } in searches
        {
            let key = (lapse.holder, lapse.version.is_some());
            self.holders
                .first_expiries
                .extend(next_expiry.map(|at| (key, (lapse.below, at))));
            if lapse.below > start && self.is_member() && !self.is_stopping {
                self.propose(Command::Lapse(&lapse));
            }
        }
    }

    fn is_unattended(&self, key: FeedKey) -> bool {
        self.feeds[key]
            .members
            .iter()
            .all(|&(member, _)| self.sessions[member].link.is_none())
    }

    /// A subscriber that has returned meanwhile passes over those messages by itself.
    pub(super) fn apply_lapse(&mut self, lapse: &Lapse) {
        let discard = |backlog: &mut Backlog| {
            let before = backlog.len();
            backlog.discard_below(lapse.below);
            before - backlog.len()
        };
        if let Some(&key) = self.session_numbers.get(&lapse.holder)
            && self.sessions[key].link.is_none()
        {
            let count = discard(&mut self.sessions[key].outbox().backlog);
            self.count_drops(
                self.sessions[key].client_id.clone(),
                DropCause::Expired,
                count,
            );
            self.store_changed_outbox(key);
        } else if let Some(&key) = self.feed_numbers.get(&lapse.holder)
            && self.is_unattended(key)
        {
            let feed = &mut self.feeds[key];
            match (lapse.version, &mut feed.cursor) {
                (None, _) => {
                    let (name, count) = (feed.name.clone(), discard(&mut feed.backlog));
                    self.count_drops(name, DropCause::Expired, count);
                }
                (Some(version), Some(cursor)) if version == feed.version && !cursor.is_live => {
                    cursor.move_to(lapse.below.max(cursor.next), cursor.after_gap);
                }
                _ => return,
            }
            self.store_changed_feed(key);
        }
    }
}
