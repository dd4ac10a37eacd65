//! Which of an ordered group's messages wait for which.
//!
//! The state knows a group's messages only by their offsets. So the node that plans assignments notes
//! their keys, and a node that takes over reads them from the log. This is only an index: whether a
//! message is assigned, waits or is done with is always asked of the state, so neither an
//! acknowledgement nor a stale plan has to be followed here.

use std::collections::{BTreeMap, VecDeque};
use std::hash::BuildHasher;

use foldhash::{HashMap, HashSet};

use crate::api::OrderBy;
use crate::broker::state::{Assignee, Consumer};
use crate::log::Offset;

/// A key that has been waiting gets at least this many messages at a time.
const MIN_RUN: usize = 4;
/// Lanes, and a lane's offsets, are cleared out once they have doubled and grown by this many.
const SPARE_LANES: usize = 16_384;
const SPARE_OFFSETS: usize = 8;

/// The hash of a key. Two keys with the same one are merely kept in order together.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct LaneId(u64);

pub struct KeyOrder {
    pub order_by: OrderBy,
    /// The group's messages from this offset on have yet to be read for their keys.
    pub unindexed: Option<Offset>,
    lanes: HashMap<LaneId, KeyLane>,
    /// How many lanes were left when they were last cleared out.
    kept_lanes: usize,
    /// The lanes whose parked messages may have something before them.
    blocked: HashSet<LaneId>,
    /// The parked messages that have nothing before them.
    heads: BTreeMap<Offset, LaneId>,
    /// It counts the plans.
    plan: u64,
    /// As of this plan, the group is done with all below this offset, which spares most look-ups.
    done_below: Offset,
}

/// One key's messages.
#[derive(Default)]
struct KeyLane {
    /// They ascend, and include some that the group is done with.
    offsets: VecDeque<Offset>,
    /// How many were left when they were last cleared out.
    kept: usize,
    head: Option<Offset>,
    /// The last plan that picked one of them, with that pick.
    pick: Option<(u64, Offset, Assignee)>,
}

/// Where a message is, unless the group is done with it.
#[inline]
fn place_of(group: &Consumer, offset: Offset) -> Option<Assignee> {
    match group.assigned.get(&offset) {
        Some(assigned) => Some(Assignee::Member(assigned.member)),
        None => group.holds_back(offset).then_some(Assignee::Parked),
    }
}

impl KeyLane {
    /// Drops what is done with, up to the first message that waits. Returns that one's index.
    fn clear_out(&mut self, group: &Consumer) -> usize {
        let oldest = group.assigned.keys().next().copied().unwrap_or(Offset::MAX);
        let (mut kept, mut seen) = (0, 0);
        while let Some(&offset) = (self.offsets.get(seen)).filter(|&&it| !group.holds_back(it)) {
            if offset >= oldest && group.assigned.contains_key(&offset) {
                self.offsets[kept] = offset;
                kept += 1;
            }
            seen += 1;
        }
        self.offsets.drain(kept..seen);
        self.kept = self.offsets.len();
        kept
    }

    /// The index at which an offset is, or would be.
    #[inline]
    fn index_of(&self, offset: Offset) -> usize {
        match self.offsets.back() {
            Some(&last) if last >= offset => self.offsets.partition_point(|&it| it < offset),
            _ => self.offsets.len(),
        }
    }

    #[inline]
    fn insert(&mut self, offset: Offset) {
        let index = self.index_of(offset);
        if self.offsets.get(index) != Some(&offset) {
            self.offsets.insert(index, offset);
        }
    }
}

impl KeyOrder {
    pub fn new(order_by: OrderBy) -> Self {
        Self {
            order_by,
            unindexed: Some(0),
            lanes: HashMap::default(),
            kept_lanes: 0,
            blocked: HashSet::default(),
            heads: BTreeMap::new(),
            plan: 0,
            done_below: 0,
        }
    }

    #[inline]
    pub fn lane_of(&self, topic: &str) -> LaneId {
        LaneId(self.lanes.hasher().hash_one(self.order_by.key(topic)))
    }

    /// Notes the topic of a message that was assigned, requeued or parked before there was an index.
    pub fn index(&mut self, offset: Offset, topic: &str) {
        let id = self.lane_of(topic);
        self.lanes.entry(id).or_default().insert(offset);
        self.blocked.insert(id);
    }

    /// Finds the parked messages whose turn has come since the last plan, and returns the oldest.
    pub fn begin_plan(&mut self, group: &Consumer) -> Option<Offset> {
        self.plan += 1;
        self.done_below = group.oldest().unwrap_or(Offset::MAX);
        // `sessions.max_backlog` drops the oldest that are parked.
        while let Some(head) =
            (self.heads.first_entry()).filter(|it| !group.parked.contains(it.key()))
        {
            self.blocked.insert(head.remove());
        }
        let mut oldest = None;
        self.blocked.retain(|id| {
            let Some(lane) = self.lanes.get_mut(id) else {
                return false;
            };
            let assigned = lane.clear_out(group);
            let first = lane.offsets.get(assigned).copied();
            let head = first.filter(|it| assigned == 0 && group.parked.contains(it));
            let old = std::mem::replace(&mut lane.head, head);
            if old != head {
                old.inspect(|it| _ = self.heads.remove(it));
                self.heads.extend(head.map(|it| (it, *id)));
                oldest = oldest.into_iter().chain(head).min();
            }
            first.is_some() && head.is_none()
        });
        if self.lanes.len() >= 2 * self.kept_lanes + SPARE_LANES {
            self.lanes.retain(|_, lane| {
                lane.clear_out(group);
                !lane.offsets.is_empty()
            });
            self.kept_lanes = self.lanes.len();
        }
        oldest
    }

    pub fn is_head(&self, offset: Offset) -> bool {
        self.heads.contains_key(&offset)
    }

    /// About `most` parked messages that may go now: the heads from an offset on, and some that follow each.
    pub fn take_ready(&mut self, group: &Consumer, from: Offset, most: usize) -> Vec<Offset> {
        // Short runs keep the lanes in step, so that one read of the log serves many.
        let run = (most / (self.heads.len() + self.blocked.len()).max(1)).max(MIN_RUN);
        let mut ready = Vec::new();
        for (_, id) in self.heads.range(from..).take(most.div_ceil(run)) {
            let offsets = self.lanes.get(id).into_iter().flat_map(|it| &it.offsets);
            ready.extend(offsets.take(run).filter(|it| group.parked.contains(it)));
            self.blocked.insert(*id);
        }
        ready.sort_unstable();
        ready
    }

    /// Where the last unacknowledged message of the lane before `offset` is, with this plan applied. If a
    /// member has that one, it has all before it.
    #[inline]
    pub fn predecessor(
        &mut self,
        group: &Consumer,
        id: LaneId,
        offset: Offset,
    ) -> Option<Assignee> {
        let lane = self.lanes.get_mut(&id)?;
        let pick = lane.pick.filter(|&(plan, ..)| plan == self.plan);
        if pick.is_none() && lane.offsets.len() >= 2 * lane.kept + SPARE_OFFSETS {
            lane.clear_out(group);
        }
        for index in (0..lane.index_of(offset)).rev() {
            let place = match pick {
                Some((_, picked, assignee)) if picked == lane.offsets[index] => Some(assignee),
                _ if lane.offsets[index] < self.done_below => None,
                _ => place_of(group, lane.offsets[index]),
            };
            match place {
                None => lane.offsets.remove(index),
                Some(_) => return place,
            };
        }
        None
    }

    /// A plan's picks must come in the order of their offsets.
    #[inline]
    pub fn note_pick(&mut self, id: LaneId, offset: Offset, assignee: Assignee) {
        let lane = self.lanes.entry(id).or_default();
        lane.insert(offset);
        lane.pick = Some((self.plan, offset, assignee));
        if assignee == Assignee::Parked {
            self.blocked.insert(id);
        }
    }
}
