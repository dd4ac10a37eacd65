//! Who is in the cluster: joining, heartbeats, leases and death.
//!
//! The stream's order decides everything. An entry counts only if it is the next of a living
//! incarnation, so a node that was paused or cut off can do no harm when it returns. Its lease only
//! makes it close its connections in time for its clients to try another node.

use std::sync::Arc;

use super::entry::Header;
use super::sharing::Intent;
use super::wire::{self, Control};
use super::{ClusterState, Replica, ReplicaError};
use crate::broker::notice::Role;
use crate::broker::state::{Context, State, rows};
use crate::log::Journal;
use crate::log::codec::{Decoder, Encode, Malformed};

const HEARTBEAT_MS: u64 = 2_000;
/// Losing the stream's leader stalls writes for up to 8 s, and must not cost a node its clients.
const LEASE_MS: u64 = 15_000;
const DEAD_AFTER_MS: u64 = 18_000;

/// The latest incarnation of a node's name, as every node knows it.
#[derive(Clone, Copy, Default)]
pub struct Member {
    /// The sequence of the entry that it joined with.
    pub id: u64,
    process: u64,
    incarnation: u64,
    /// The number of its last entry that counted.
    number: u64,
    seen_at: u64,
    /// How many entries it had yet to apply when it wrote that one.
    lag: u64,
    /// The last entry that it had applied by then. It is 0 until this process has seen one.
    applied: u64,
    is_alive: bool,
}

/// This node's present attempt to be a member.
#[derive(Default)]
pub struct Incarnation {
    /// It is 0 until the node first tries to join.
    pub number: u64,
    /// This is `Member::id`, once the node has joined.
    pub id: Option<u64>,
    /// When the node took the last entry that has been confirmed.
    confirmed_at: u64,
    /// Whether it has been declared dead, or its join was stale.
    is_out: bool,
}

/// The cluster as one node sees it.
pub struct ClusterStatus {
    pub is_member: bool,
    /// The sequence of the last entry applied.
    pub sequence: u64,
    /// Whether this node's files differ from the settings that it serves by.
    pub has_other_settings: bool,
    /// The nodes that are alive.
    pub nodes: Vec<NodeStatus>,
}

pub struct NodeStatus {
    pub name: Arc<str>,
    pub is_self: bool,
    pub silent_ms: u64,
    pub lag: u64,
    pub clients: usize,
}

impl Member {
    fn store(&self, name: &str, journal: &mut Journal) {
        let mut row = Vec::new();
        row.put_varints([
            self.id,
            self.process,
            self.incarnation,
            self.number,
            self.seen_at,
        ]);
        row.put_u8(self.is_alive.into());
        journal.put(rows::NODES, name.as_bytes(), &row);
    }

    pub fn decode(row: &[u8]) -> Result<Self, Malformed> {
        let input = &mut Decoder::new(row);
        Ok(Self {
            id: input.varint()?,
            process: input.varint()?,
            incarnation: input.varint()?,
            number: input.varint()?,
            seen_at: input.varint()?,
            lag: 0,
            applied: 0,
            is_alive: input.u8()? != 0,
        })
    }
}

impl ClusterState {
    /// The nodes that are alive, by name.
    pub(super) fn living(&self) -> impl Iterator<Item = (&Arc<str>, &Member)> {
        self.members.iter().filter(|(_, member)| member.is_alive)
    }

    /// The fewest nodes that are more than half of the living.
    pub(super) fn majority(&self) -> usize {
        self.living().count() / 2 + 1
    }

    /// Whether the stream has gone on for so long without this node that it has missed a heartbeat.
    pub(super) fn is_overdue(&self, id: u64) -> bool {
        (self.members.values()).any(|it| it.id == id && it.seen_at + 2 * HEARTBEAT_MS < self.clock)
    }

    pub(super) fn mark_silent_nodes_dead(&mut self, state: &mut State, cx: &mut Context<'_>) {
        let silent = self
            .living()
            .filter(|(_, it)| it.seen_at + DEAD_AFTER_MS <= self.clock);
        for name in Vec::from_iter(silent.map(|(name, _)| name.clone())) {
            tracing::warn!(node = ?name, "a node is silent, and is declared dead");
            self.mark_dead(state, cx, &name);
        }
    }

    /// To its clients' sessions, wills and keys, a node's end is what a restart is to a lone broker.
    pub(super) fn mark_dead(&mut self, state: &mut State, cx: &mut Context<'_>, name: &str) {
        if let Some(member) = self.members.get_mut(name).filter(|it| it.is_alive) {
            member.is_alive = false;
            member.store(name, cx.journal);
            let id = member.id;
            state.set_quorum(self.majority());
            state.forget_proposer(cx, id);
        }
    }
}

impl Replica {
    #[inline]
    pub(super) fn is_member(&self, clock: u64) -> bool {
        let Incarnation {
            id,
            confirmed_at,
            is_out,
            ..
        } = self.incarnation;
        id.is_some() && !is_out && clock < confirmed_at + LEASE_MS
    }

    #[inline]
    pub(super) fn role(&self, clock: u64) -> Role {
        Role {
            node: self.incarnation.id.unwrap_or(u64::MAX),
            is_member: self.is_member(clock),
            is_first: self.rank(clock) == Some(0),
            other_nodes: self.cluster.living().count().saturating_sub(1),
        }
    }

    /// This node's place among the living, by name, while it is a member.
    pub fn rank(&self, clock: u64) -> Option<usize> {
        let own = self.incarnation.id.filter(|_| self.is_member(clock))?;
        self.cluster.living().position(|(_, it)| it.id == own)
    }

    pub fn status(&self, state: &State, clock: u64) -> ClusterStatus {
        let nodes = self.cluster.living().map(|(name, member)| NodeStatus {
            name: name.clone(),
            is_self: self.incarnation.id == Some(member.id),
            silent_ms: clock.saturating_sub(member.seen_at),
            lag: member.lag,
            clients: state.count_links(member.id),
        });
        ClusterStatus {
            is_member: self.is_member(clock),
            sequence: self.applied(),
            has_other_settings: !self.differences.is_empty(),
            nodes: nodes.collect(),
        }
    }

    /// The last entry that every living node is known to have applied.
    pub fn applied_by_all(&self) -> u64 {
        let others = self
            .cluster
            .living()
            .filter(|(name, _)| **name != self.name);
        others.fold(self.applied(), |least, (_, it)| least.min(it.applied))
    }

    /// Starts a new incarnation, and gives up all that an earlier one has proposed.
    pub fn join(&mut self, clock: u64) {
        if self.incarnation.id.is_some() {
            tracing::error!(
                "this node has lost touch with the cluster, and closes its connections"
            );
        }
        let known = (self.cluster.members.get(&self.name)).map_or(0, |it| it.incarnation);
        self.incarnation = Incarnation {
            // A node that is behind does not know its last incarnation, but the clock is past it.
            number: (known.max(self.incarnation.number) + 1).max(clock),
            ..Incarnation::default()
        };
        self.proposals.reset();
        self.inquiries.clear();
        self.signals.clear();
        self.awaiting_nodes.clear();
        let offer = &self.intent.offer(&self.settings.encode());
        if !self.has_joined {
            self.control(&Control::Join(offer));
        } else if self.control(&Control::Rejoin) && self.intent != Intent::Keep {
            self.control(&Control::Configure(offer));
        }
    }

    pub(super) fn leave(&mut self) {
        if self.incarnation.id.is_some() {
            self.control(&Control::Leave);
        }
    }

    /// Whether an entry counts. Duplicates do not, nor those that overtook an earlier one, which
    /// their node sends again.
    pub(super) fn admit_entry(
        &self,
        header: &Header<'_>,
        commands: &[u8],
    ) -> Result<bool, ReplicaError> {
        let known = self
            .cluster
            .members
            .get(header.node)
            .copied()
            .unwrap_or_default();
        if header.incarnation <= known.incarnation {
            let is_its = (header.incarnation, header.process) == (known.incarnation, known.process);
            return Ok(is_its && known.is_alive && header.number == known.number + 1);
        }
        let is_join = header.is_join() && commands.first() == Some(&wire::JOIN);
        let is_rejoin = header.is_join() && commands.first() == Some(&wire::REJOIN);
        let has_kept_name = header.process == known.process;
        let came_back_too_late = is_rejoin && !has_kept_name && self.is_own_entry(header);
        let replaces_us = header.node == &*self.name && self.incarnation.id.is_some();
        if came_back_too_late || (is_join && replaces_us && header.process != self.process) {
            return Err(ReplicaError::NameTaken(self.name.clone()));
        }
        Ok(is_join || (is_rejoin && has_kept_name))
    }

    /// Notes an entry that counts, and makes its node the proposer of what follows.
    pub(super) fn note_entry(
        &mut self,
        state: &mut State,
        cx: &mut Context<'_>,
        header: &Header<'_>,
    ) {
        let (sequence, cluster) = (self.applied(), &mut self.cluster);
        if header.is_join() {
            cx.proposer = sequence;
            cluster.mark_dead(state, cx, header.node);
            let member = Member {
                id: sequence,
                process: header.process,
                incarnation: header.incarnation,
                is_alive: true,
                ..Member::default()
            };
            cluster.members.insert(header.node.into(), member);
            state.set_quorum(cluster.majority());
        }
        let member = (cluster.members.get_mut(header.node)).expect("only a member's entry counts");
        (member.number, member.seen_at) = (header.number, cluster.clock);
        member.lag = (sequence - 1).saturating_sub(header.applied);
        member.applied = header.applied;
        member.store(header.node, cx.journal);
        cx.proposer = member.id;
        if self.is_own_entry(header) {
            (self.incarnation.id, self.has_joined) = (Some(cx.proposer), true);
            self.proposals.confirm();
            // An entry that followed a join can be older than the copy of the join that counted.
            self.incarnation.confirmed_at = self.incarnation.confirmed_at.max(header.now.clock);
        }
    }

    pub(super) fn is_own_entry(&self, header: &Header<'_>) -> bool {
        (header.node, header.process, header.incarnation)
            == (&*self.name, self.process, self.incarnation.number)
    }

    /// Finds out after each entry whether this incarnation is over.
    pub(super) fn review_membership(&mut self, header: &Header<'_>) {
        self.incarnation.is_out |= match self.incarnation.id {
            Some(_) => !self.cluster.members[&self.name].is_alive,
            None => self.is_own_entry(header),
        };
    }

    pub(super) fn must_fence(&self, clock: u64) -> bool {
        self.incarnation.is_out || self.incarnation.id.is_some() && !self.is_member(clock)
    }

    pub(super) fn next_deadline(&self, held_until: u64) -> Option<u64> {
        self.incarnation.id?;
        let wait = if self.proposals.is_idle() {
            HEARTBEAT_MS
        } else {
            LEASE_MS
        };
        // After a stall of this node's own, an answer may be waiting unread.
        let inquiry = self
            .inquiry_deadline()
            .map_or(u64::MAX, |at| at.max(held_until));
        Some(inquiry.min(self.incarnation.confirmed_at + wait))
    }

    pub(super) fn tick(&mut self, state: &State, clock: u64, held_until: u64) {
        if self.next_deadline(held_until).is_some_and(|at| at <= clock) {
            if clock >= held_until {
                self.end_overdue_inquiries(state, clock);
            }
            // An entry with no commands is the heartbeat.
            self.proposals.open_entry();
        }
    }
}
