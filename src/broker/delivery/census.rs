//! Who holds messages: the largest lag, who has held one for a day, and whom to refuse more when
//! the disk or memory runs short.
//!
//! The driver takes a `Census` under the lock, runs it against the disk, and hands back the result.

use std::cmp::Reverse;

use std::sync::Arc;

use foldhash::HashMap;

use super::Delivery;
use super::consumers::Oldest;
use super::purge::{self, FirstExpiries, PurgeSearch};
use super::unread::{Budget, Unread};
use crate::broker::state::{Command, ConsumerKey, HistoryView, Shortage, View};
use crate::log::{self, Offset, Reader, Space, Trim};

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
    /// At most this many messages have been queued since the last census.
    pub queued: usize,

    /// Whether a census has been taken since room last ran short.
    pub has_judged: bool,

    /// The log's time of the oldest message that a subscriber has yet to acknowledge.
    pub oldest_time: Option<u64>,
    pub first_expiries: FirstExpiries,
    /// What this node last asked for, and under which id.
    shortage: (u64, Shortage),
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
    /// The lowest offset that it holds.
    oldest: Offset,
    bytes: u64,
    memory: usize,
}

pub struct Census {
    history: HistoryView,
    rights_changes: u64,
    oldest: Option<Offset>,
    searches: Vec<(ConsumerKey, u64, Unread, Oldest)>,
    purges: Vec<PurgeSearch>,
    /// These two are filled only while room is short.
    holders: Vec<Holder>,
    to_measure: Vec<(usize, Unread)>,
    is_disk_short: bool,
    is_memory_short: bool,
    oldest_time: Option<u64>,
    day_old_below: Offset,
}

impl Census {
    /// It blocks on the disk.
    pub fn run(&mut self, reader: &Reader) -> Result<(), log::Error> {
        for (.., unread, found) in &mut self.searches {
            *found = unread.find_oldest(reader, &self.history)?;
            if let Oldest::At(offset) = *found {
                self.oldest = Some(self.oldest.map_or(offset, |it| it.min(offset)));
            }
        }
        for (index, unread) in &self.to_measure {
            let budget = &mut Budget(READS_PER_MEASURE);
            self.holders[*index].bytes += unread.tally(reader, &self.history, budget)?.bytes;
        }
        purge::search(&mut self.purges, reader, &self.history)?;
        if let Some(offset) = self.oldest {
            self.oldest_time = reader.time_of(offset)?;
            let day_ago = self.history.ago(DAY_MS);
            if self.oldest_time.is_some_and(|time| time < day_ago) {
                self.day_old_below = reader.offset_at(day_ago, 1)?;
            }
        }
        Ok(())
    }
}

impl Delivery {
    pub fn is_census_due(&self, view: &View<'_>) -> bool {
        let holders = &self.holders;
        let is_stale = match self.storage.space {
            Space::Enough => holders.has_judged,
            Space::Reclaiming => false,
            Space::Tight | Space::Full => !holders.has_judged,
        };
        is_stale
            || view.now.clock >= holders.due
            || holders.queued * BYTES_PER_QUEUED > view.rules().limits.max_backlog_memory / 8
    }

    pub fn census(&mut self, view: &View<'_>) -> Census {
        self.holders.queued = 0;
        self.holders.due = view.now.clock + INTERVAL_MS + view.sessions().len() as u64 / 100;
        let mut all = Vec::from_iter(view.sessions().iter().filter_map(|(key, session)| {
            let outbox = self.outbox_of(view, key)?;
            let (oldest, bytes, memory) =
                (outbox.oldest()?, outbox.bytes(), outbox.backlog.memory());
            Some(Holder {
                number: session.number,
                name: session.client_id.clone(),
                oldest,
                bytes,
                memory,
            })
        }));
        let (mut searches, mut cursors, mut oldest_unowed) = (Vec::new(), Vec::new(), Offset::MAX);
        for (key, consumer) in view.consumers() {
            let is_owed = consumer.cursor.as_ref().is_some_and(|it| it.is_owed);
            let (mut unread, mut oldest) = (self.oldest_unread(view, key), consumer.oldest());
            if consumer.is_seeking() {
                // The node that was placing it may have gone.
                self.to_plan.insert(key);
                unread = Oldest::None;
            }
            match unread {
                Oldest::From(from) if searches.len() < MAX_SEARCHES => {
                    searches.push((
                        key,
                        consumer.version,
                        Unread::new(view, key, from),
                        Oldest::None,
                    ));
                }
                Oldest::At(at) if !is_owed => {
                    oldest_unowed = oldest_unowed.min(at.max(view.history_start()))
                }
                _ => {}
            }
            if let Some(from) = unread.offset().filter(|_| is_owed) {
                // A cursor that is moving, or has yet to be searched, is only measured.
                let known = if unread == Oldest::At(from) {
                    from
                } else {
                    Offset::MAX
                };
                oldest = Some(oldest.map_or(known, |it| it.min(known)));
                cursors.push((from, all.len(), key));
            }
            if let Some(oldest) = oldest {
                let name = (consumer.owner())
                    .map_or(&consumer.name, |it| &view.sessions()[it].client_id)
                    .clone();
                all.push(Holder {
                    number: consumer.number,
                    name,
                    oldest,
                    bytes: consumer.bytes(),
                    memory: consumer.memory(),
                });
            }
        }
        self.name_old_holders(&all, view.now.clock);

        let memory: usize = all.iter().map(|holder| holder.memory).sum();
        let most = view.rules().limits.max_backlog_memory;
        self.set_memory_full(memory >= most);
        let is_memory_short = memory >= most / 4 * 3;
        let is_disk_short = match self.storage.space {
            Space::Enough => false,
            Space::Reclaiming => self.holders.has_judged,
            Space::Tight | Space::Full => true,
        };
        cursors.sort_unstable();
        cursors.truncate(if is_disk_short { MAX_MEASURED } else { 0 });
        let oldest = all
            .iter()
            .fold(oldest_unowed, |oldest, it| oldest.min(it.oldest));
        all.retain(|_| is_disk_short || is_memory_short);
        let mut history = view.history();
        // The files may not have the rest yet.
        history.head = self.storage.synced.next_offset;
        Census {
            oldest: (oldest < history.head).then_some(oldest),
            history,
            rights_changes: self.rights_changes,
            searches,
            purges: self.purge_searches(view),
            holders: all,
            to_measure: (cursors.into_iter())
                .map(|(from, index, key)| (index, Unread::new(view, key, from)))
                .collect(),
            is_disk_short,
            is_memory_short,
            oldest_time: None,
            day_old_below: 0,
        }
    }

    fn name_old_holders(&mut self, all: &[Holder], clock: u64) {
        let below = self.holders.day_old_below;
        self.holders.named_at.retain(|_, at| clock < *at + DAY_MS);
        for holder in all.iter().filter(|holder| holder.oldest < below) {
            if !self.holders.named_at.contains_key(&holder.number) {
                if !self.has_log_room(clock) {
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

    pub fn finish_census(&mut self, view: &View<'_>, census: Census) {
        if census.rights_changes == self.rights_changes {
            let searched = census.history.head;
            for (key, version, unread, found) in census.searches {
                let consumer = view.consumers().get(key).filter(|it| it.version == version);
                if let Some(cursor) = consumer.and_then(|it| it.cursor.as_ref())
                    && self.oldest_unread(view, key) == Oldest::From(unread.start())
                {
                    self.readers[key].oldest = match found {
                        Oldest::None if cursor.last_match >= searched => Oldest::From(searched),
                        found => found,
                    };
                }
            }
            self.finish_purge_searches(census.purges);
        }
        self.holders.oldest_time = census.oldest_time;
        self.holders.day_old_below = census.day_old_below;
        self.holders.has_judged = census.is_disk_short;
        if self.may_propose() {
            let sized = census
                .holders
                .into_iter()
                .filter_map(|it| match census.is_memory_short {
                    true => (it.memory > 0).then_some((it.memory as u64, it)),
                    false => (it.bytes >= LEAST_HELD_BYTES).then_some((it.bytes, it)),
                });
            self.throttle_largest(sized.collect(), census.is_memory_short);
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

    /// What this node is asking for.
    fn own_shortage(&self) -> Shortage {
        let (node, shortage) = &self.holders.shortage;
        match *node == self.role.node {
            true => shortage.clone(),
            false => Shortage::default(),
        }
    }

    pub fn yield_history(&mut self, trim: Trim) {
        self.report_shortage(Shortage {
            trim,
            ..self.own_shortage()
        });
    }

    fn report_shortage(&mut self, shortage: Shortage) {
        if shortage != self.own_shortage() && self.may_propose() {
            self.holders.shortage = (self.role.node, shortage.clone());
            self.propose(Command::Shortage(shortage));
        }
    }
}
