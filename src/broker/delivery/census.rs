//! Who holds messages: the largest lag, who has held one for a day, and whom to refuse more when
//! the disk or memory runs short.
//!
//! The driver fills a `Census` in turns under the lock, runs it against the disk, and hands back the result.

use std::cmp::Reverse;

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;

use super::Delivery;
use super::consumers::Oldest;
use super::purge::{FirstExpiries, Purges};
use super::unread::{Budget, Unread};
use crate::broker::state::{
    Command, ConsumerKey, HistoryView, Pass, RouteTarget, SessionKey, Shortage, View,
};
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
/// The metrics show the lag of this many standing groups, those that are furthest behind.
const MAX_SHOWN_GROUPS: usize = 100;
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
    /// The time of the oldest that each standing group holds, by the name of their subscription.
    pub group_times: Vec<(Arc<str>, Option<u64>)>,
    /// Who holds that message.
    pub furthest_behind: Option<RouteTarget>,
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

impl Holder {
    fn size(&self, is_of_memory: bool) -> u64 {
        if is_of_memory {
            self.memory as u64
        } else {
            self.bytes
        }
    }
}

pub struct Census {
    pass: Pass,
    history: HistoryView,
    rights_changes: u64,
    /// The lowest offset that is held, and who holds it.
    oldest: Option<(Offset, RouteTarget)>,
    searches: Vec<(ConsumerKey, u64, Unread, Oldest)>,
    purges: Purges,
    /// After `run`, these are only those to refuse, the largest first.
    holders: Vec<Holder>,
    memory: usize,
    /// The numbers of the holders that are being refused.
    throttled: Vec<u64>,
    /// The oldest owed cursors, each with its position and its index in `holders`.
    cursors: BTreeSet<(Offset, usize, ConsumerKey)>,
    to_measure: Vec<(usize, Unread)>,
    is_disk_short: bool,
    is_memory_short: bool,
    oldest_time: Option<u64>,
    /// Standing groups, each after the lowest offset that it holds.
    groups: BTreeSet<(Offset, Arc<str>)>,
    group_times: Vec<(Arc<str>, Option<u64>)>,
    day_old_below: Offset,
    /// Each configured bridge's number and oldest offset, and after `run` that message's time.
    bridges: Vec<(u64, Offset, Option<u64>)>,
}

impl Census {
    /// It blocks on the disk.
    pub fn run(&mut self, reader: &Reader) -> Result<(), log::Error> {
        let outcome = self.read(reader);
        self.choose_largest();
        outcome
    }

    fn note_oldest(&mut self, offset: Offset, holder: RouteTarget) {
        self.oldest = self.oldest.into_iter().chain([(offset, holder)]).min();
    }

    /// One that was the largest stays refused while it is comparable, or two would grow in turn.
    fn choose_largest(&mut self) {
        let is_for_memory = self.is_memory_short;
        let mut holders = std::mem::take(&mut self.holders);
        holders.retain(|it| match is_for_memory {
            true => it.memory > 0,
            false => self.is_disk_short && it.bytes >= LEAST_HELD_BYTES,
        });
        holders.sort_unstable_by_key(|it| (Reverse(it.size(is_for_memory)), it.number));
        let largest = holders.first().map_or(0, |it| it.size(is_for_memory));
        let is_chosen = |(rank, it): &(usize, Holder)| {
            *rank == 0
                || it.size(is_for_memory) >= largest / 2 && self.throttled.contains(&it.number)
        };
        let chosen = holders.into_iter().enumerate().filter(is_chosen);
        self.holders
            .extend(chosen.map(|(_, it)| it).take(MAX_THROTTLED));
    }

    fn read(&mut self, reader: &Reader) -> Result<(), log::Error> {
        for index in 0..self.searches.len() {
            let (key, _, unread, found) = &mut self.searches[index];
            *found = unread.find_oldest(reader, &self.history)?;
            if let (key, Oldest::At(offset)) = (*key, *found) {
                self.note_oldest(offset, RouteTarget::Consumer(key));
            }
        }
        for (index, unread) in &self.to_measure {
            let budget = &mut Budget(READS_PER_MEASURE);
            self.holders[*index].bytes += unread.tally(reader, &self.history, budget)?.bytes;
        }
        for (_, offset, time) in self
            .bridges
            .iter_mut()
            .filter(|it| it.1 < self.history.head)
        {
            *time = reader.time_of(*offset)?;
        }
        self.purges.search(reader, &self.history)?;
        for (oldest, name) in std::mem::take(&mut self.groups) {
            let time = (oldest < self.history.head).then(|| reader.time_of(oldest));
            self.group_times.push((name, time.transpose()?.flatten()));
        }
        if let Some((offset, _)) = self.oldest {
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
        let clock = view.now.clock;
        self.holders.queued = 0;
        self.holders.due = clock + INTERVAL_MS + view.sessions().len() as u64 / 100;
        self.holders.named_at.retain(|_, at| clock < *at + DAY_MS);
        Census {
            pass: Pass::default(),
            history: view.history(),
            rights_changes: self.rights_changes,
            oldest: None,
            searches: Vec::new(),
            purges: Purges::new(std::mem::take(&mut self.holders.first_expiries)),
            holders: Vec::new(),
            memory: 0,
            throttled: self.own_shortage().holders,
            cursors: BTreeSet::new(),
            to_measure: Vec::new(),
            is_disk_short: false,
            is_memory_short: false,
            groups: BTreeSet::new(),
            group_times: Vec::new(),
            oldest_time: None,
            day_old_below: 0,
            bridges: Vec::new(),
        }
    }

    /// Takes a turn at a census, and returns whether that was the last.
    pub fn continue_census(&mut self, view: &View<'_>, census: &mut Census) -> bool {
        for target in census.pass.next_turn(view) {
            let holder = match target {
                RouteTarget::Session(key) => self.session_holder(view, key),
                RouteTarget::Consumer(key) => self.consumer_holder(view, key, census),
            };
            if let Some(holder) = holder {
                self.name_if_old(&holder, view.now.clock);
                census.note_oldest(holder.oldest, target);
                census.memory += holder.memory;
                census.holders.push(holder);
            }
            self.consider_purge(view, target, &mut census.purges);
        }
        if census.pass.is_done() {
            self.close_census(view, census);
        }
        census.pass.is_done()
    }

    fn session_holder(&self, view: &View<'_>, key: SessionKey) -> Option<Holder> {
        let (session, outbox) = (&view.sessions()[key], self.outbox_of(view, key)?);
        Some(Holder {
            oldest: outbox.oldest()?,
            number: session.number,
            name: session.client_id.clone(),
            bytes: outbox.bytes(),
            memory: outbox.backlog.memory(),
        })
    }

    /// It also notes what the census has to ask the disk about the consumer's cursor.
    fn consumer_holder(
        &mut self,
        view: &View<'_>,
        key: ConsumerKey,
        census: &mut Census,
    ) -> Option<Holder> {
        let consumer = &view.consumers()[key];
        let is_owed = consumer.cursor.as_ref().is_some_and(|it| it.is_owed);
        let (mut unread, mut oldest) = (self.oldest_unread(view, key), consumer.oldest());
        let of_bridge = oldest.filter(|_| consumer.is_named_bridge());
        (census.bridges).extend(of_bridge.map(|it| (consumer.number, it, None)));
        if consumer.is_seeking() {
            // The node that was placing it may have gone.
            self.to_plan.insert(key);
            unread = Oldest::None;
        }
        match unread {
            Oldest::From(from) if census.searches.len() < MAX_SEARCHES => {
                let unread = Unread::new(view, key, from);
                (census.searches).push((key, consumer.version, unread, Oldest::None));
            }
            Oldest::At(at) if !is_owed => {
                census.note_oldest(at.max(view.history_start()), RouteTarget::Consumer(key))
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
            census.cursors.insert((from, census.holders.len(), key));
            if census.cursors.len() > MAX_MEASURED {
                census.cursors.pop_last();
            }
        }
        if consumer.standing.is_some() {
            (census.groups).insert((oldest.unwrap_or(Offset::MAX), consumer.name.clone()));
            if census.groups.len() > MAX_SHOWN_GROUPS {
                census.groups.pop_last();
            }
        }
        if consumer.given_up().next().is_some() {
            // It may have waited for an erasure, or for a node that has gone.
            self.to_plan.insert(key);
        }
        let name = (consumer.owner()).map_or(&consumer.name, |it| &view.sessions()[it].client_id);
        Some(Holder {
            oldest: oldest?,
            number: consumer.number,
            name: name.clone(),
            bytes: consumer.bytes(),
            memory: consumer.memory(),
        })
    }

    /// Judges the totals, once every holder has been seen.
    fn close_census(&mut self, view: &View<'_>, census: &mut Census) {
        let most = view.rules().limits.max_backlog_memory;
        self.set_memory_full(census.memory >= most);
        census.is_memory_short = census.memory >= most / 4 * 3;
        census.is_disk_short = match self.storage.space {
            Space::Enough => false,
            Space::Reclaiming => self.holders.has_judged,
            Space::Tight | Space::Full => true,
        };
        for &(from, index, key) in census.cursors.iter().filter(|_| census.is_disk_short) {
            if (view.consumers().get(key)).is_some_and(|it| it.cursor.is_some()) {
                census
                    .to_measure
                    .push((index, Unread::new(view, key, from)));
            }
        }
        census.history = view.history();
        // The files may not have the rest yet.
        census.history.head = self.storage.synced.next_offset;
        census.oldest.take_if(|(it, _)| *it >= census.history.head);
    }

    fn name_if_old(&mut self, holder: &Holder, clock: u64) {
        if holder.oldest < self.holders.day_old_below
            && !self.holders.named_at.contains_key(&holder.number)
            && self.has_room_to_name(clock)
        {
            self.holders.named_at.insert(holder.number, clock);
            tracing::warn!(
                           subscriber = ?holder.name,
                           "a message has been owed for over a day, and stays on disk until it is acknowledged: if the subscriber has gone for good, use session/delete or bridge/delete"
            );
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
            self.finish_purges(census.purges);
        }
        let times = census.bridges.iter().filter_map(|it| Some((it.0, it.2?)));
        self.bridging.oldest_times = times.collect();
        self.holders.oldest_time = census.oldest_time;
        self.holders.group_times = census.group_times;
        self.holders.furthest_behind = census.oldest_time.and(census.oldest).map(|(_, it)| it);
        self.holders.day_old_below = census.day_old_below;
        self.holders.has_judged = census.is_disk_short;
        if self.may_propose() {
            self.throttle(&census.holders, census.is_memory_short);
        }
        self.wake_paused();
    }

    fn throttle(&mut self, holders: &[Holder], is_for_memory: bool) {
        let Shortage {
            trim,
            holders: before,
        } = self.own_shortage();
        let mut numbers = Vec::new();
        for holder in holders {
            numbers.push(holder.number);
            if !before.contains(&holder.number) {
                let short = if is_for_memory {
                    "limits.max_backlog_memory"
                } else {
                    "the disk or storage.max_size"
                };
                tracing::error!(
                    subscriber = ?holder.name,
                    bytes = holder.size(is_for_memory),
                    "{short} is nearly full, so messages for the largest holder are refused: let it catch up, or use session/seek, session/delete or bridge/seek"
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
