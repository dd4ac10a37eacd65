//! Who is in the cluster: joining, heartbeats, leases and death.
//!
//! The stream's order decides everything. An entry counts only if it is the next of a living
//! incarnation, so a node that was paused or cut off can do no harm when it returns. Its lease only
//! makes it close its connections in time for its clients to try another node.
//!
//! The lease runs from when the node wrote the last entry that it has read back, so a node that is
//! behind gets only the end of one. It therefore starts to serve only once an entry comes back soon.

use std::sync::Arc;

use super::entry::Header;
use super::upgrades::Build;
use super::wire::{self, Control};
use super::{ClusterState, Replica, ReplicaError};
use crate::broker::notice::{ClusterStatus, NodeStatus, Role, Signal};
use crate::broker::state::{Context, Features, State, rows};
use crate::log::Journal;
use crate::log::codec::{Decoder, Encode, Malformed};

const HEARTBEAT_MS: u64 = 2_000;
/// Losing the stream's leader stalls writes for up to 8 s, and must not cost a node its clients.
const LEASE_MS: u64 = 15_000;
const DEAD_AFTER_MS: u64 = 18_000;
/// A node has caught up when its entry comes back within this time. What is left of the lease is
/// then enough for the next one to take twice as long.
const CAUGHT_UP_MS: u64 = LEASE_MS / 3;

/// The latest incarnation of a node's name, as every node knows it.
#[derive(Default)]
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
    /// Whether its last entry was its join, or came long after the one before. It may not be serving.
    is_behind: bool,
    pub(super) build: Build,
    /// The digest of the settings in its files, or 0 if it has not offered any.
    pub(super) settings: u64,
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
    /// Whether it has been declared dead, its join was stale, or NATS cannot take its next entries.
    is_out: bool,
    /// Whether its settings follow its join, and have yet to be read back. It serves nobody so long.
    pub(super) is_offering: bool,
    /// Whether it has begun to serve. Until then it has no clients, and so needs no lease.
    has_served: bool,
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
        row.put_u8(u8::from(self.is_alive) | u8::from(self.is_behind) << 1);
        row.put_str(&self.build.version);
        row.put_varints([self.build.features.0, self.settings]);
        journal.put(rows::NODES, name.as_bytes(), &row);
    }

    pub fn decode(row: &[u8]) -> Result<Self, Malformed> {
        let input = &mut Decoder::new(row);
        let mut member = Self {
            id: input.varint()?,
            process: input.varint()?,
            incarnation: input.varint()?,
            number: input.varint()?,
            seen_at: input.varint()?,
            ..Self::default()
        };
        let flags = input.u8()?;
        (member.is_alive, member.is_behind) = (flags & 1 != 0, flags & 2 != 0);
        // Format 1 ends here.
        if !input.is_empty() {
            member.build.version = input.str()?.into();
            (member.build.features, member.settings) = (Features(input.varint()?), input.varint()?);
        }
        Ok(member)
    }
}

impl ClusterState {
    /// The nodes that are alive, by name.
    pub(super) fn living(&self) -> impl Iterator<Item = (&Arc<str>, &Member)> {
        self.members.iter().filter(|(_, member)| member.is_alive)
    }

    /// The id of the node that does the work that only one should. It is the first by name of those
    /// that keep up, since one that is behind can stay alive for ever without serving.
    fn first(&self) -> Option<u64> {
        let (_, first) = self.living().min_by_key(|(_, it)| it.is_behind)?;
        Some(first.id)
    }

    /// Changes what is known of a node whose entry counts.
    pub(super) fn update_member(
        &mut self,
        journal: &mut Journal,
        name: &str,
        change: impl FnOnce(&mut Member),
    ) {
        let member = (self.members.get_mut(name)).expect("only a member's entry counts");
        change(member);
        member.store(name, journal);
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
            self.pieces.remove(cx.journal, id);
            self.count_members(state);
            state.forget_proposer(cx, id);
        }
    }
}

impl Replica {
    #[inline]
    pub(super) fn is_member(&self, clock: u64) -> bool {
        self.incarnation.has_served && !self.must_fence(clock)
    }

    /// Whether its join and its settings have been read back. It may have yet to catch up.
    pub(super) fn is_admitted(&self) -> bool {
        let it = &self.incarnation;
        it.id.is_some() && !it.is_out && !it.is_offering
    }

    #[inline]
    pub(super) fn role(&self, clock: u64) -> Role {
        Role {
            node: self.incarnation.id.unwrap_or(u64::MAX),
            is_member: self.is_member(clock),
            is_first: self.is_member(clock) && self.cluster.first() == self.incarnation.id,
            other_nodes: self.cluster.living().count().saturating_sub(1),
        }
    }

    pub fn status(&self, state: &State, clock: u64) -> ClusterStatus {
        let nodes = self.cluster.living().map(|(name, member)| NodeStatus {
            name: name.clone(),
            is_self: self.incarnation.id == Some(member.id),
            silent_ms: clock.saturating_sub(member.seen_at),
            lag: member.lag,
            clients: state.count_links(member.id),
            version: Some(member.build.version.clone()).filter(|it| !it.is_empty()),
            features: member.build.features,
            settings_agree: (member.settings != 0)
                .then_some(member.settings == self.cluster.settings_digest),
            state_agrees: (*name == self.name)
                .then_some(true)
                .or_else(|| self.agreement.agrees(name)),
        });
        ClusterStatus {
            is_member: self.is_member(clock),
            sequence: self.applied(),
            has_other_settings: !self.differences.is_empty(),
            features: state.features(),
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
        if self.incarnation.has_served {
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
        // A join must be whole in its entry, so settings that are too large for that follow it.
        let is_whole = !self.has_joined && self.proposals.fits(offer.len());
        self.control(&match self.has_joined {
            true => Control::Rejoin(self.build.clone()),
            false => Control::Join(if is_whole { offer } else { &[] }, self.build.clone()),
        });
        if !is_whole {
            self.incarnation.is_offering = self.control(&Control::Configure(offer));
        }
    }

    /// Returns true if this incarnation ends by the new limit. Its entries count only in order, so
    /// none can pass one that is now too large.
    pub fn follow_entry_limit(&mut self, max_entry_bytes: usize) -> bool {
        let ends =
            self.incarnation.number != 0 && !self.proposals.set_max_entry_bytes(max_entry_bytes);
        if ends {
            tracing::warn!(
                max_payload = max_entry_bytes,
                "NATS's max_payload has fallen below an entry on its way, so this node joins again"
            );
            self.incarnation.is_out = true;
        }
        ends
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
        let known = self.cluster.members.get(header.node);
        if let Some(known) = known.filter(|it| header.incarnation <= it.incarnation) {
            let is_its = (header.incarnation, header.process) == (known.incarnation, known.process);
            return Ok(is_its && known.is_alive && header.number == known.number + 1);
        }
        let is_join = header.is_join() && commands.first() == Some(&wire::JOIN);
        let is_rejoin = header.is_join() && commands.first() == Some(&wire::REJOIN);
        let has_kept_name = known.is_some_and(|it| it.process == header.process);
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
            cluster.count_members(state);
        }
        let member = (cluster.members.get_mut(header.node)).expect("only a member's entry counts");
        member.is_behind = header.is_join() || cluster.clock > member.seen_at + CAUGHT_UP_MS;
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

    /// It follows each of this node's own entries that counts.
    pub(super) fn serve_if_caught_up(&mut self, clock: u64) {
        if self.incarnation.has_served || !self.is_admitted() {
            return;
        }
        let (sequence, behind_ms) = (self.applied(), clock - self.incarnation.confirmed_at);
        if behind_ms <= CAUGHT_UP_MS {
            tracing::info!(sequence, "joined the cluster");
            self.incarnation.has_served = true;
            self.signals.push_back(Signal::Joined);
        } else {
            tracing::info!(
                sequence,
                behind_ms,
                "this node is behind the stream, and serves once it has caught up"
            );
        }
    }

    #[inline]
    pub(super) fn must_fence(&self, clock: u64) -> bool {
        let it = &self.incarnation;
        it.is_out || it.has_served && clock >= it.confirmed_at + LEASE_MS
    }

    pub(super) fn next_deadline(&self, held_until: u64) -> Option<u64> {
        self.incarnation.id?;
        let wait = if self.proposals.is_idle() {
            HEARTBEAT_MS
        } else if self.incarnation.has_served {
            LEASE_MS
        } else {
            return None;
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
