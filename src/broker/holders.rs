//! Who holds messages: the largest lag, who has held one for a day, and whom to refuse more when
//! the disk or memory runs short.
//!
//! The driver takes a `Census` under the lock, runs it against the disk, and hands back the result.

use std::cmp::Reverse;

use std::sync::Arc;

use foldhash::HashMap;

use super::Core;

use super::cursor::Oldest;
use super::keys::FeedKey;
use super::lapses::{self, FirstExpiries, LapseSearch};
use super::shortage::Shortage;
use super::unread::{Budget, Unread};
use super::view::HistoryView;

use crate::log::{self, Offset, Reader, Space};

const DAY_MS: u64 = 24 * 60 * 60 * 1000;
/// A census is taken this often, and a millisecond later for every hundred sessions.
const INTERVAL_MS: u64 = 1000;
/// A queued message takes about this many bytes of a backlog at most.
const BYTES_PER_QUEUED: usize = 8;
/// One census searches for the first message of at most this many cursors.
const MAX_SEARCHES: usize = 256;
/// When room is short, it also measures what this many of the oldest cursors hold.
const MAX_MEASURED: usize = 16;
const READS_PER_MEASURE: usize = 8;
const MAX_THROTTLED: usize = 256;
/// Refusing a holder of fewer bytes would free nothing.
const LEAST_HELD_BYTES: u64 = 16 << 10;

#[derive(Default)]
pub struct Holders {
    /// How many messages have been queued since the last census.
    pub queued: usize,

    /// Whether a census has been taken since room last ran short.
    pub has_judged: bool,
    pub is_memory_full: bool,
    /// The log's time of the oldest message that a subscriber has yet to acknowledge.
    pub oldest_time: Option<u64>,
    pub first_expiries: FirstExpiries,
    due: u64,
    /// Messages below this offset are over a day old.
    day_old_below: Offset,
    /// When each holder of such a message was last named in the log.
    named_at: HashMap<u64, u64>,
}

/// A session's backlog, a group or a session's own replay.
#[derive(Clone)]
struct Holder {
    number: u64,
    name: Arc<str>,
    bytes: u64,
    memory: usize,
}

pub struct Census {
    view: HistoryView,
    rights_changes: u64,
    oldest: Option<Offset>,
    searches: Vec<(FeedKey, u64, Unread, Oldest)>,
    lapses: Vec<LapseSearch>,
    /// These two are filled only while room is short.
    holders: Vec<Holder>,
    to_measure: Vec<(usize, Unread)>,
    is_disk_short: bool,
    is_memory_short: bool,
    oldest_time: Option<u64>,
    day_old_below: Offset,
}

impl Census {
    /// Blocks on the disk.
    pub fn run(&mut self, reader: &Reader) -> Result<(), log::Error> {
        for (.., unread, found) in &mut self.searches {
            *found = unread.find_oldest(reader, &self.view)?;
            if let Oldest::At(offset) = *found {
                self.oldest = Some(self.oldest.map_or(offset, |it| it.min(offset)));
            }
        }
        for (index, unread) in &self.to_measure {
            let budget = &mut Budget(READS_PER_MEASURE);
            self.holders[*index].bytes += unread.tally(reader, &self.view, budget)?.bytes;
        }
        lapses::search(&mut self.lapses, reader, &self.view)?;
        if let Some(offset) = self.oldest {
            self.oldest_time = reader.time_of(offset)?;
            let day_ago = self.view.ago(DAY_MS);
            if self.oldest_time.is_some_and(|time| time < day_ago) {
                self.day_old_below = reader.offset_at(day_ago, 1)?;
            }
        }
        Ok(())
    }
}

impl Core {
    pub fn is_census_due(&self) -> bool {
        let holders = &self.holders;
        let is_stale = match self.durability.space {
            Space::Enough => holders.has_judged,
            Space::Reclaiming => false,
            Space::Tight | Space::Full => !holders.has_judged,
        };
        is_stale
            || self.now.clock >= holders.due
            || holders.queued * BYTES_PER_QUEUED > self.limits.max_backlog_memory / 8
    }

    /// Takes a pass over all sessions and feeds.
    pub fn census(&mut self) -> Census {
        self.holders.queued = 0;
        self.holders.due = self.now.clock + INTERVAL_MS + self.sessions.len() as u64 / 100;
        let (mut view, mut all, head) = (self.view(), Vec::new(), self.journal.next_offset());
        // The files may not have the rest yet.
        view.head = self.durability.synced.next_offset;
        for session in self.sessions.values() {
            let Some(outbox) = &session.outbox else {
                continue;
            };
            if let Some(oldest) = outbox.oldest() {
                let (bytes, memory) = (outbox.bytes(), outbox.backlog.memory());
                let name = session.client_id.clone();
                all.push((
                    Holder {
                        number: session.number,
                        name,
                        bytes,
                        memory,
                    },
                    oldest,
                ));
            }
        }
        let (mut searches, mut cursors, mut unowed) = (Vec::new(), Vec::new(), None::<Offset>);
        for key in self.feeds.keys() {
            if self.feeds[key].is_seeking() {
                // The node that was placing it may have gone.
                self.serve_later(key);
            }
            let feed = &self.feeds[key];
            let cursor = feed.cursor.as_ref().filter(|cursor| cursor.is_placed());
            let mut oldest = feed.oldest();
            match cursor.map(|cursor| (cursor.oldest(head), cursor.is_owed)) {
                Some((Oldest::From(from), _)) if searches.len() < MAX_SEARCHES => {
                    let unread = self.unread_by_cursor(key, from);
                    searches.push((key, feed.version, unread, Oldest::None));
                }
                Some((Oldest::At(at), false)) => {
                    let at = at.max(view.floor);
                    unowed = Some(unowed.map_or(at, |it| it.min(at)));
                }
                _ => {}
            }
            if let Some(cursor) = cursor.filter(|cursor| cursor.is_owed) {
                match cursor.oldest(head) {
                    Oldest::At(at) => {
                        oldest = Some(oldest.map_or(at, |it| it.min(at)));
                        cursors.push((at, all.len(), key));
                    }
                    // It is moving, or has yet to be searched, so it is only measured.
                    Oldest::From(from) => {
                        oldest = oldest.or(Some(Offset::MAX));
                        cursors.push((from, all.len(), key));
                    }
                    Oldest::None => {}
                }
            }
            if let Some(oldest) = oldest {
                let name = match feed.members.first().filter(|_| !feed.is_shared()) {
                    Some(&(session, _)) => self.sessions[session].client_id.clone(),
                    None => feed.name.clone(),
                };
                let (bytes, memory) = (feed.bytes(), feed.memory());
                all.push((
                    Holder {
                        number: feed.number,
                        name,
                        bytes,
                        memory,
                    },
                    oldest,
                ));
            }
        }
        self.name_old_holders(&all);
        let memory: usize = all.iter().map(|(holder, _)| holder.memory).sum();
        self.set_memory_full(memory >= self.limits.max_backlog_memory);
        let is_memory_short = memory >= self.limits.max_backlog_memory / 4 * 3;
        let is_disk_short = match self.durability.space {
            Space::Enough => false,
            Space::Reclaiming => self.holders.has_judged,
            Space::Tight | Space::Full => true,
        };
        cursors.sort_unstable();
        cursors.truncate(if is_disk_short { MAX_MEASURED } else { 0 });
        let oldest = all.iter().map(|&(_, oldest)| oldest).chain(unowed).min();
        all.retain(|_| is_disk_short || is_memory_short);
        Census {
            oldest: oldest.filter(|&oldest| oldest < view.head),
            view,
            rights_changes: self.rights_changes,
            searches,
            lapses: self.lapse_searches(),
            holders: all.into_iter().map(|(holder, _)| holder).collect(),
            to_measure: (cursors.into_iter())
                .map(|(from, index, key)| (index, self.unread_by_cursor(key, from)))
                .collect(),
            is_disk_short,
            is_memory_short,
            oldest_time: None,
            day_old_below: 0,
        }
    }

    fn name_old_holders(&mut self, all: &[(Holder, Offset)]) {
        let (clock, below) = (self.now.clock, self.holders.day_old_below);
        self.holders.named_at.retain(|_, at| clock < *at + DAY_MS);
        for (holder, _) in all.iter().filter(|&&(_, oldest)| oldest < below) {
            if !self.holders.named_at.contains_key(&holder.number) {
                if !self.may_log() {
                    return;
                }
                self.holders.named_at.insert(holder.number, clock);
                tracing::warn!(
                    subscriber = ?holder.name,
                    "a message has been owed for over a day, and stays on disk until it is acknowledged: if the subscriber has gone for good, use session/delete"
                );
            }
        }
    }

    /// Takes back a census that has been run.
    pub fn finish_census(&mut self, census: Census) {
        for (key, version, unread, found) in census.searches {
            let feed = self
                .feeds
                .get_mut(key)
                .filter(|feed| feed.version == version);
            if let Some(cursor) = feed.and_then(|feed| feed.cursor.as_mut())
                && cursor.oldest(Offset::MAX) == Oldest::From(unread.start())
                && census.rights_changes == self.rights_changes
            {
                cursor.oldest = match found {
                    Oldest::None if cursor.last_match >= census.view.head => {
                        Oldest::From(census.view.head)
                    }
                    found => found,
                };
            }
        }
        if census.rights_changes == self.rights_changes {
            self.finish_lapse_searches(census.lapses);
        }
        self.holders.oldest_time = census.oldest_time;
        self.holders.day_old_below = census.day_old_below;
        self.holders.has_judged = census.is_disk_short;
        if self.is_member() && !self.is_stopping {
            let size = |it: &Holder| {
                if census.is_memory_short {
                    it.memory as u64
                } else {
                    it.bytes
                }
            };
            let least = if census.is_memory_short {
                1
            } else {
                LEAST_HELD_BYTES
            };
            let holders = census.holders.into_iter().map(|it| (size(&it), it));
            self.throttle_largest(
                holders.filter(|&(size, _)| size >= least).collect(),
                census.is_memory_short,
            );
        }
        self.wake_paused();
    }

    /// One that was the largest stays refused while it is comparable, or two would grow in turn.
    fn throttle_largest(&mut self, mut holders: Vec<(u64, Holder)>, is_for_memory: bool) {
        let Shortage {
            trim,
            holders: before,
        } = self.own_shortage();
        holders.sort_unstable_by_key(|(size, holder)| (Reverse(*size), holder.number));
        let largest = holders.first().map_or(0, |&(size, _)| size);
        let is_chosen = |(rank, (size, holder)): &(usize, &(u64, Holder))| {
            *rank == 0 || *size >= largest / 2 && before.contains(&holder.number)
        };
        let chosen = holders
            .iter()
            .enumerate()
            .filter(is_chosen)
            .take(MAX_THROTTLED);
        let mut numbers = Vec::new();
        for (_, (bytes, holder)) in chosen {
            numbers.push(holder.number);
            if !before.contains(&holder.number) {
                let short = if is_for_memory {
                    "limits.max_backlog_memory"
                } else {
                    "the disk or storage.max_size"
                };
                tracing::error!(
                    subscriber = ?holder.name,
                    bytes,
                    "{short} is nearly full, so messages for the largest holder are refused: let it catch up, or use session/seek or session/delete"
                );
            }
        }
        numbers.sort_unstable();
        if numbers.is_empty() && !before.is_empty() {
            tracing::info!("messages are accepted for every subscriber again");
        }
        self.report_shortage(Shortage {
            trim,
            holders: numbers,
        });
    }
}
