//! Who is in the cluster: joining, heartbeats, leases and death.
//!
//! The stream's order decides everything. An entry counts only if it is the next of a living
//! incarnation, so a node that was paused or cut off can do no harm when it returns. Its lease only
//! makes it let its clients go in time for them to try another node.

use std::sync::Arc;

use super::Notice;
use super::entry::Header;
use super::sharing::Intent;
use super::{ReplicaError, wire};
use crate::broker::Core;
use crate::broker::presence::Departure;
use crate::broker::rows::{self, decode_number};
use crate::broker::shortage::Shortage;
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::mqtt::Reason;

const HEARTBEAT_MS: u64 = 2_000;
/// Losing the stream's leader stalls writes for up to 8 s, and must not cost a node its clients.
const LEASE_MS: u64 = 15_000;
const DEAD_AFTER_MS: u64 = 18_000;
/// What a packet may grow by as a command.
const COMMAND_OVERHEAD: usize = 1024;

/// The connection that a session has, as every node knows it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Link {
    /// `Node::id`.
    pub node: u64,
    /// Counts that node's connections. A command from another epoch is stale.
    pub epoch: u64,
    pub is_v5: bool,
    pub receive_maximum: u16,
}

impl Link {
    pub fn encode(self, out: &mut Vec<u8>) {
        out.put_varint(self.node);
        out.put_varint(self.epoch);
        out.put_u8(self.is_v5.into());
        out.put_varint(self.receive_maximum.into());
    }

    pub fn decode(input: &mut Decoder<'_>) -> Result<Self, Malformed> {
        Ok(Self {
            node: input.varint()?,
            epoch: input.varint()?,
            is_v5: input.u8()? != 0,
            receive_maximum: decode_number(input)?,
        })
    }
}

/// A name's latest incarnation.
#[derive(Clone, Copy, Default)]
pub struct Node {
    /// The sequence of the entry that it joined with.
    id: u64,
    process: u64,
    incarnation: u64,
    /// Of its last entry that counted.
    number: u64,
    seen_at: u64,
    /// How many entries it had yet to apply when it wrote that one.
    lag: u64,
    is_alive: bool,
}

/// Where this node stands.
#[derive(Default)]
pub struct Standing {
    /// 0 until it first tries to join.
    pub incarnation: u64,
    /// `Node::id`, once it has joined.
    id: Option<u64>,
    /// When it took the last entry that has been confirmed.
    confirmed_at: u64,
}

/// The cluster as one node sees it.
pub struct ClusterStatus {
    pub is_member: bool,
    /// Of the last entry applied.
    pub sequence: u64,
    /// Whether this node's files differ from the settings that it serves by.
    pub has_other_settings: bool,
    pub nodes: Vec<NodeStatus>,
}

pub struct NodeStatus {
    pub name: Arc<str>,
    pub is_self: bool,
    pub silent_ms: u64,
    pub lag: u64,
    pub clients: usize,
}

impl Core {
    /// Whether this broker can have commands applied. A lone one always can.
    #[inline]
    pub fn is_member(&self) -> bool {
        (self.replica.as_ref()).is_none_or(|replica| {
            let standing = &replica.standing;
            standing.id.is_some() && self.now.clock < standing.confirmed_at + LEASE_MS
        })
    }

    /// Whether the stream has gone on for so long without this node that it has missed a heartbeat.
    pub(super) fn is_overdue(&self, id: u64) -> bool {
        let is_overdue = |node: &Node| node.seen_at + 2 * HEARTBEAT_MS < self.membership.clock;
        (self.membership.nodes.values()).any(|node| node.id == id && is_overdue(node))
    }

    pub(super) fn is_alive(&self, id: u64) -> bool {
        self.membership
            .nodes
            .values()
            .any(|node| node.id == id && node.is_alive)
    }

    /// The fewest nodes that are more than half of the living. It is 1 for a lone broker.
    pub(in crate::broker) fn majority(&self) -> usize {
        self.membership
            .nodes
            .values()
            .filter(|node| node.is_alive)
            .count()
            / 2
            + 1
    }

    pub(in crate::broker) fn own_node(&self) -> Option<u64> {
        self.replica.as_ref()?.standing.id
    }

    /// This node's place among the living, by name, while it is a member.
    pub fn rank(&self) -> Option<usize> {
        let own = self.own_node().filter(|_| self.is_member())?;
        let mut alive = self.membership.nodes.values().filter(|node| node.is_alive);
        alive.position(|node| node.id == own)
    }

    /// `None` in a lone broker.
    pub fn cluster_status(&self) -> Option<ClusterStatus> {
        self.is_replica().then(|| ClusterStatus {
            is_member: self.is_member(),
            sequence: self.binding().map_or(0, |binding| binding.sequence),
            has_other_settings: self.has_other_settings(),
            nodes: self.nodes(),
        })
    }

    /// The nodes that are alive. Takes a pass over all sessions.
    pub fn nodes(&self) -> Vec<NodeStatus> {
        let alive = self
            .membership
            .nodes
            .iter()
            .filter(|(_, node)| node.is_alive);
        let links = || self.sessions.values().filter_map(|session| session.link);
        alive
            .map(|(name, node)| NodeStatus {
                name: name.clone(),
                is_self: self.own_node() == Some(node.id),
                silent_ms: self.now.clock.saturating_sub(node.seen_at),
                lag: node.lag,
                clients: links().filter(|link| link.node == node.id).count(),
            })
            .collect()
    }

    /// The engine is there, and the folder is bound to its stream.
    pub fn start_proposing(&mut self, max_entry_bytes: usize) -> Result<(), ReplicaError> {
        self.check_auth()?;
        let replica = self.replica();
        replica.proposals.set_max_entry_bytes(max_entry_bytes);
        let most = replica
            .proposals
            .max_command_bytes
            .saturating_sub(COMMAND_OVERHEAD);
        let settings_bytes = replica.settings.encode().len();
        if settings_bytes > most {
            return Err(ReplicaError::SettingsTooLarge(settings_bytes));
        }
        self.limits.max_packet_size = self.limits.max_packet_size.min(most);
        self.add_downtime();
        self.join();
        Ok(())
    }

    fn join(&mut self) {
        let name = self.replica().name.clone();
        let known = self
            .membership
            .nodes
            .get(&name)
            .map_or(0, |node| node.incarnation);
        // A node that is behind does not know its last incarnation, but the clock is past it.
        let clock = self.now.clock;
        let replica = self.replica();
        replica.standing = Standing {
            incarnation: (known.max(replica.standing.incarnation) + 1).max(clock),
            ..Standing::default()
        };
        replica.proposals.reset();
        let (has_joined, has_offer) = (replica.has_joined, replica.intent != Intent::Keep);
        let settings = &self.settings_offer();
        if !has_joined {
            self.notify(Notice::Join { settings });
            return;
        }
        self.notify(Notice::Rejoin);
        if has_offer {
            self.notify(Notice::Configure { settings });
        }
    }

    /// Whether an entry counts. Duplicates do not, nor those that overtook an earlier one, which
    /// their node sends again.
    pub(super) fn admit_entry(
        &mut self,
        header: &Header<'_>,
        commands: &[u8],
    ) -> Result<bool, ReplicaError> {
        let known = self
            .membership
            .nodes
            .get(header.node)
            .copied()
            .unwrap_or_default();
        if header.incarnation <= known.incarnation {
            let is_its = (header.incarnation, header.process) == (known.incarnation, known.process);
            return Ok(is_its && known.is_alive && header.number == known.number + 1);
        }
        let is_join = header.number == 1 && wire::starts_with_join(commands);
        let is_rejoin = header.number == 1 && wire::starts_with_rejoin(commands);
        let has_kept_name = header.process == known.process;
        let came_back_too_late = is_rejoin && !has_kept_name && self.is_own_entry(header);
        let replica = self.replica();
        let replaces_us = header.node == &*replica.name && replica.standing.id.is_some();
        if came_back_too_late || (is_join && replaces_us && header.process != replica.process) {
            return Err(ReplicaError::NameTaken(replica.name.clone()));
        }
        Ok(is_join || (is_rejoin && has_kept_name))
    }

    /// Notes an entry that counts, and returns its node's id.
    pub(super) fn note_entry(&mut self, header: &Header<'_>, sequence: u64) -> u64 {
        if header.number == 1 {
            self.bury(header.node);
        }
        if !self.membership.nodes.contains_key(header.node) {
            self.membership
                .nodes
                .insert(header.node.into(), Node::default());
        }
        let node = self
            .membership
            .nodes
            .get_mut(header.node)
            .expect("it was just added");
        *node = Node {
            id: if header.number == 1 {
                sequence
            } else {
                node.id
            },
            process: header.process,
            incarnation: header.incarnation,
            number: header.number,
            seen_at: self.membership.clock,
            lag: (sequence - 1).saturating_sub(header.applied),
            is_alive: true,
        };
        let id = node.id;
        self.store_node(header.node);
        if header.number == 1 {
            self.count_shortages();
        }
        if self.is_own_entry(header) {
            let replica = self.replica();
            replica.is_applying_own = true;
            replica.standing.id = Some(id);
            replica.has_joined = true;
            replica.proposals.confirm();
            // An entry that followed a Join can be older than the copy of the Join that counted.
            replica.standing.confirmed_at = replica.standing.confirmed_at.max(header.now.clock);
        }
        id
    }

    fn is_own_entry(&mut self, header: &Header<'_>) -> bool {
        let replica = self.replica();
        (header.node, header.process, header.incarnation)
            == (
                &*replica.name,
                replica.process,
                replica.standing.incarnation,
            )
    }

    /// After each entry: joins again if this node has been declared dead, or its Join was stale.
    pub(super) fn review_standing(&mut self, header: &Header<'_>) {
        let name = self.replica().name.clone();
        let is_out = match self.own_node() {
            Some(_) => !self.membership.nodes[&name].is_alive,
            None => self.is_own_entry(header),
        };
        if is_out && !self.is_stopping {
            self.fence();
        }
    }

    pub(in crate::broker) fn replica_deadline(&self) -> Option<u64> {
        let replica = self
            .replica
            .as_ref()
            .filter(|it| it.standing.id.is_some())?;
        let wait = if replica.proposals.is_idle() {
            HEARTBEAT_MS
        } else {
            LEASE_MS
        };
        let own = replica.standing.confirmed_at + wait;
        let others = [self.report_deadline(), self.inquiry_deadline()];
        others.into_iter().flatten().chain([own]).min()
    }

    pub(in crate::broker) fn replica_tick(&mut self) {
        if self.replica_deadline().is_none_or(|at| at > self.now.clock) {
            return;
        }
        self.check_lease();
        if self.is_member() {
            self.end_overdue_inquiries();
            self.report_progress();
            // An entry with no commands is the heartbeat.
            self.replica().proposals.open_entry();
        }
    }

    pub(in crate::broker) fn check_lease(&mut self) {
        if self.own_node().is_some() && !self.is_member() && !self.is_stopping {
            self.fence();
        }
    }

    /// Gives up this incarnation, with its clients and all that it has proposed.
    fn fence(&mut self) {
        if self.own_node().is_some() {
            tracing::error!(
                "this node has lost touch with the cluster, and closes its connections"
            );
        }
        self.drop_clients(
            Reason::SERVER_BUSY,
            "the node has lost touch with the cluster",
        );
        self.feeds
            .values_mut()
            .for_each(|feed| feed.is_assigning = false);
        let replica = self.replica();
        replica.opening.clear();
        replica.inquiries.clear();
        replica.is_expiring = false;
        self.feeds_to_serve.extend(self.feeds.keys());
        self.join();
    }

    pub(super) fn bury_silent_nodes(&mut self) {
        let clock = self.membership.clock;
        while let Some((name, _)) = (self.membership.nodes.iter())
            .find(|(_, node)| node.is_alive && node.seen_at + DEAD_AFTER_MS <= clock)
        {
            let name = name.clone();
            tracing::warn!(node = ?name, "a node is silent, and is declared dead");
            self.bury(&name);
        }
    }

    /// To its clients' sessions, wills and keys, a node's end is what a restart is to a lone broker.
    pub(in crate::broker) fn bury(&mut self, name: &str) {
        let node = self
            .membership
            .nodes
            .get_mut(name)
            .filter(|node| node.is_alive);
        let Some(node) = node else {
            return;
        };
        node.is_alive = false;
        let id = node.id;
        self.store_node(name);
        self.set_shortage(id, Shortage::default());
        self.count_shortages();
        self.release_claims_of(id);
        let is_its = |link: Link| link.node == id;
        let orphans: Vec<_> = (self.clients.values().copied())
            .filter(|&key| self.sessions[key].link.is_some_and(is_its))
            .collect();
        for key in orphans {
            if let Some(connection) = self.sessions[key].connection {
                let why = "the cluster has declared this node dead";
                self.hang_up(connection, Some((Reason::SERVER_BUSY, why)));
            }
            self.unlink(key, Departure::ConnectionLost);
        }
        self.await_absent_clients();
    }

    fn store_node(&mut self, name: &str) {
        let node = self.membership.nodes[name];
        let mut row = Vec::new();
        for number in [
            node.id,
            node.process,
            node.incarnation,
            node.number,
            node.seen_at,
        ] {
            row.put_varint(number);
        }
        row.put_u8(node.is_alive.into());
        self.journal.put(rows::NODES, name.as_bytes(), &row);
    }

    pub(in crate::broker) fn restore_node(
        &mut self,
        name: &str,
        row: &[u8],
    ) -> Result<(), Malformed> {
        if self.membership.chain.restore(name, row)? {
            return Ok(());
        }
        let input = &mut Decoder::new(row);
        let node = Node {
            id: input.varint()?,
            process: input.varint()?,
            incarnation: input.varint()?,
            number: input.varint()?,
            seen_at: input.varint()?,
            lag: 0,
            is_alive: input.u8()? != 0,
        };
        self.membership.nodes.insert(name.into(), node);
        Ok(())
    }
}
