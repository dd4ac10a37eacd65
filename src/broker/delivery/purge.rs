//! Letting go of expired messages that absent subscribers would otherwise hold for ever.
//!
//! Only the log knows when a message expires, so a census reads from the start of what each holds,
//! up to the first message that has not.

use foldhash::HashMap;

use super::Delivery;
use super::consumers::Oldest;
use super::fetch::query_offsets;
use super::unread::{Budget, Unread};
use crate::broker::state::{Backlog, Command, HistoryView, Purge, RouteTarget, Session, View};
use crate::log::{self, Message, Offset, Reader};

/// One census looks into at most this many holders, and reads at most this many pages for them.
const MAX_SEARCHES: usize = 256;
const MAX_PAGES: usize = 512;

/// The first message of each holder, or of its cursor, and the clock at which that expires.
pub type FirstExpiries = HashMap<(u64, bool), (Offset, u64)>;

/// The searches of one census.
pub struct Purges {
    searches: Vec<PurgeSearch>,
    /// What the last census knew, and what of that still holds.
    earlier: FirstExpiries,
    known: FirstExpiries,
}

struct PurgeSearch {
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

impl Purges {
    pub fn new(earlier: FirstExpiries) -> Self {
        // With room for all, it never rehashes under the lock.
        let mut known = FirstExpiries::default();
        known.reserve(earlier.len() + MAX_SEARCHES);
        Self {
            searches: Vec::new(),
            earlier,
            known,
        }
    }

    /// Plans a search of what a holder is `owed` from `purge.below`, unless that is known to be live.
    fn consider(&mut self, purge: Purge, clock: u64, owed: impl FnOnce() -> Owed) {
        let (key, start) = ((purge.holder, purge.version.is_some()), purge.below);
        match self.earlier.get(&key) {
            Some(&(first, at)) if first == start && at > clock => {
                _ = self.known.insert(key, (first, at))
            }
            _ if self.searches.len() < MAX_SEARCHES => self.searches.push(PurgeSearch {
                purge,
                start,
                owed: owed(),
                next_expiry: None,
            }),
            _ => {}
        }
    }

    /// It blocks on the disk.
    pub fn search(&mut self, reader: &Reader, history: &HistoryView) -> Result<(), log::Error> {
        // This frees it outside the lock.
        self.earlier = FirstExpiries::default();
        let mut budget = Budget(MAX_PAGES);
        // A fleet is often owed the same message first, and it may be large.
        let mut expiries = HashMap::<Offset, u64>::default();
        for search in &mut self.searches {
            search.next_expiry = expiries.get(&search.start).copied();
            while search.next_expiry.is_none()
                && search.purge.below < history.head
                && budget.spend()
            {
                let (from, mut first_live) = (search.purge.below, None);
                let mut visit = |message: &Message<'_>| match first_live {
                    None if message.is_erased() => search.purge.erased += 1,
                    None => first_live = history.expiry_of(message).map(|at| (message.offset, at)),
                    Some(_) => {}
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
                expiries.extend(first_live);
            }
        }
        Ok(())
    }
}

impl Delivery {
    /// Only one node searches, and none while a downtime is in doubt.
    pub(super) fn consider_purge(&self, view: &View<'_>, target: RouteTarget, purges: &mut Purges) {
        let clock = view.now.clock;
        let (holder, backlog) = match target {
            _ if view.timeline().doubt.is_some() || !self.role.is_first => return,
            RouteTarget::Session(key) => match &view.sessions()[key] {
                Session {
                    number,
                    link: None,
                    outbox: Some(outbox),
                    ..
                } => (*number, &outbox.backlog),
                _ => return,
            },
            RouteTarget::Consumer(key) if view.is_unattended(key) => {
                let consumer = &view.consumers()[key];
                if (consumer.cursor.as_ref()).is_some_and(|it| it.is_owed && it.is_placed())
                    && let Oldest::At(below) = self.oldest_unread(view, key)
                {
                    let purge = Purge {
                        holder: consumer.number,
                        below,
                        version: Some(consumer.version),
                        erased: 0,
                    };
                    purges.consider(purge, clock, || Owed::Cursor(Unread::new(view, key, below)));
                }
                (consumer.number, &consumer.backlog)
            }
            RouteTarget::Consumer(_) => return,
        };
        if let Some((below, _)) = backlog.front() {
            let purge = Purge {
                holder,
                below,
                version: None,
                erased: 0,
            };
            purges.consider(purge, clock, || Owed::Backlog(backlog.clone().into()));
        }
    }

    pub(super) fn finish_purges(&mut self, purges: Purges) {
        self.holders.first_expiries = purges.known;
        for PurgeSearch {
            purge,
            start,
            next_expiry,
            ..
        } in purges.searches
        {
            let key = (purge.holder, purge.version.is_some());
            (self.holders.first_expiries).extend(next_expiry.map(|at| (key, (purge.below, at))));
            if purge.below > start && self.may_propose() {
                self.propose(Command::Purge(purge));
            }
        }
    }
}
