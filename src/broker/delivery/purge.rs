//! Letting go of expired messages that absent subscribers would otherwise hold for ever.
//!
//! Only the log knows when a message expires, so a census reads from the start of what each holds,
//! up to the first message that has not.

use foldhash::HashMap;

use super::Delivery;
use super::consumers::Oldest;
use super::fetch::query_offsets;
use super::unread::{Budget, Unread};
use crate::broker::state::{Backlog, Command, HistoryView, Purge, View};
use crate::log::{self, Message, Offset, Reader};

/// One census looks into at most this many holders, and reads at most this many pages for them.
const MAX_SEARCHES: usize = 256;
const MAX_PAGES: usize = 512;

/// The first message of each holder, or of its cursor, and the clock at which that expires.
pub type FirstExpiries = HashMap<(u64, bool), (Offset, u64)>;

pub struct PurgeSearch {
    purge: Purge,
    start: Offset,
    owed: Owed,
    /// When the message at `purge.below` expires, once the search has come to one that has not.
    next_expiry: Option<u64>,
}

enum Owed {
    Backlog(Box<Backlog>),
    Cursor(Unread),
}

/// It blocks on the disk.
pub fn search(
    searches: &mut [PurgeSearch],
    reader: &Reader,
    history: &HistoryView,
) -> Result<(), log::Error> {
    let mut budget = Budget(MAX_PAGES);
    for search in searches {
        while search.next_expiry.is_none() && search.purge.below < history.head && budget.spend() {
            let (from, mut first_live) = (search.purge.below, None);
            let mut visit = |message: &Message<'_>| {
                first_live =
                    first_live.or(history.expiry_of(message).map(|at| (message.offset, at)));
            };
            let next = match &search.owed {
                Owed::Cursor(unread) => unread.read_readable(reader, history, from, visit)?,
                Owed::Backlog(backlog) => {
                    let offsets = backlog
                        .offsets_from(from)
                        .take_while(|&it| it < history.head);
                    // Most first messages have not expired, so the first read is of that one alone.
                    let most = if from == search.start { 1 } else { usize::MAX };
                    let mut found = reader.read(&query_offsets(offsets.take(most)))?;
                    found.for_each(&mut visit);
                    // What the log has lost stays, to be reported when it is due.
                    first_live = found.lost().then_some((from, u64::MAX)).or(first_live);
                    found.next().min(history.head)
                }
            };
            search.purge.below = first_live.map_or(next, |(offset, _)| offset);
            search.next_expiry = first_live.map(|(_, at)| at);
        }
    }
    Ok(())
}

impl Delivery {
    /// Only one node searches, and none while a downtime is in doubt.
    pub(super) fn purge_searches(&mut self, view: &View<'_>) -> Vec<PurgeSearch> {
        let (mut searches, mut known) = (Vec::new(), FirstExpiries::default());
        if view.timeline().doubt.is_some() || !self.role.is_first {
            return searches;
        }
        let mut consider = |holder, version: Option<u64>, start, owed: &dyn Fn() -> Owed| {
            let key = (holder, version.is_some());
            match self.holders.first_expiries.get(&key) {
                Some(&(first, at)) if first == start && at > view.now.clock => {
                    _ = known.insert(key, (first, at))
                }
                _ if searches.len() < MAX_SEARCHES => {
                    let purge = Purge {
                        holder,
                        below: start,
                        version,
                    };
                    searches.push(PurgeSearch {
                        purge,
                        start,
                        owed: owed(),
                        next_expiry: None,
                    });
                }
                _ => {}
            }
        };
        let absent = view.sessions().values().filter(|it| it.link.is_none());
        let of_sessions = absent.filter_map(|it| Some((it.number, &it.outbox.as_ref()?.backlog)));
        let unattended = || {
            view.consumers()
                .iter()
                .filter(|&(key, _)| view.is_unattended(key))
        };
        for (number, backlog) in
            of_sessions.chain(unattended().map(|(_, it)| (it.number, &it.backlog)))
        {
            if let Some((start, _)) = backlog.front() {
                consider(number, None, start, &|| {
                    Owed::Backlog(backlog.clone().into())
                });
            }
        }
        for (key, consumer) in unattended() {
            if (consumer.cursor.as_ref()).is_some_and(|it| it.is_owed && it.is_placed())
                && let Oldest::At(start) = self.oldest_unread(view, key)
            {
                let owed = || Owed::Cursor(Unread::new(view, key, start));
                consider(consumer.number, Some(consumer.version), start, &owed);
            }
        }
        self.holders.first_expiries = known;
        searches
    }

    pub(super) fn finish_purge_searches(&mut self, searches: Vec<PurgeSearch>) {
        for PurgeSearch {
            purge,
            start,
            next_expiry,
            ..
        } in searches
        {
            let key = (purge.holder, purge.version.is_some());
            (self.holders.first_expiries).extend(next_expiry.map(|at| (key, (purge.below, at))));
            if purge.below > start && self.may_propose() {
                self.propose(Command::Purge(purge));
            }
        }
    }
}
