//! The core as one node of a cluster.
//!
//! Proposed commands go out in *entries*, an engine puts all nodes' entries in one order, and every
//! node applies them all. What `apply` does depends only on the entries so far, so offsets, sessions
//! and keys are the same everywhere. The local log is a cache of that, and history.
//!
//! Only delivery is a node's own affair. The node that has a session's connection works on a copy of
//! its outbox and cursors, and reports their `progress` in commands. The others follow those reports
//! as recovery follows rows, so to a session the death of its node is just a crash.

mod chain;
mod detach;
mod entry;
#[cfg(any(test, fuzzing))]
mod fuzzing;
mod groups;
mod moves;
mod nodes;
mod progress;
mod proposals;
mod settings;
mod sharing;
mod time;
mod wire;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;

pub use chain::{Chain, Fingerprint, Lineage};
pub use groups::{Assignment, Loan};
pub use nodes::{ClusterStatus, Link, NodeStatus};
pub use progress::Place;
pub use settings::Settings;
pub use wire::Notice;

use super::Core;
use super::command::Command;
use super::keys::{ConnectionKey, FeedKey, SessionKey};
use super::publish::Refusal;
use super::rows;
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::log::{Offset, Recovered, Ticket};

use entry::Header;
use moves::Inquiries;
use nodes::{Node, Standing};
use proposals::Proposals;
use sharing::Intent;

/// In a cluster, output waits for a report to be ordered, never for the local disk. Those tickets
/// start above all of the log's, which so count as released.
pub const FIRST_REPORT_TICKET: Ticket = Ticket(1 << 62);

/// An entry becomes one record of the log, and a short `kv/merge` writes its key's whole value.
const MAX_WRITTEN_BYTES: usize = 32 << 20;

/// Which stream a data folder follows, and how far.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Binding {
    pub stream: u128,
    /// Of the last entry applied.
    pub sequence: u64,
}

impl Binding {
    /// The one that a row holds, if it is that row.
    #[inline]
    pub fn of(entry: &Recovered<'_>) -> Option<Self> {
        match *entry {
            Recovered::Row {
                table: rows::BROKER,
                key: rows::BINDING,
                value: Some(row),
            } => Some(Self::decode(row).ok()?.0),
            _ => None,
        }
    }

    /// Also returns the rest of the row.
    fn decode(row: &[u8]) -> Result<(Self, Decoder<'_>), Malformed> {
        let (stream, rest) = row.split_first_chunk().ok_or(Malformed)?;
        let mut input = Decoder::new(rest);
        let (stream, sequence) = (u128::from_be_bytes(*stream), input.varint()?);
        Ok((Self { stream, sequence }, input))
    }
}

/// After any of these the node must stop.
#[derive(Debug, thiserror::Error)]
pub enum ReplicaError {
    #[error("the stream went from entry {applied} to entry {next}, so entries are missing")]
    Gap { applied: u64, next: u64 },
    #[error("entry {0} of the stream fails its checksum, or was not written by Caddis")]
    Corrupt(u64),
    #[error("entry {0} of the stream was written by a newer version of Caddis: upgrade this node")]
    Newer(u64),
    #[error("another broker has joined as node {0:?}: give each its own cluster.node")]
    NameTaken(Arc<str>),
    #[error(
        "the settings and the ACL take {0} bytes, which is more than NATS's max_payload allows"
    )]
    SettingsTooLarge(usize),
    #[error(
        "the cluster has [auth] and this node has none, so it would let everyone in: give it the \
         [auth] table of the other nodes"
    )]
    NodeLacksAuth,
    #[error(
        "this node has [auth] and the cluster has none, so its ACL would not hold: start it with \
         --apply-settings, which stops every node that has no [auth]"
    )]
    ClusterLacksAuth,
}

/// What the log holds only in a cluster.
#[derive(Default)]
pub struct Membership {
    pub binding: Option<Binding>,
    /// The time of the last entry applied.
    pub clock: u64,
    /// Those in force, encoded.
    settings: Vec<u8>,
    chain: Chain,
    /// One for each name that has ever joined.
    nodes: BTreeMap<Arc<str>, Node>,
}

pub struct Replica {
    name: Arc<str>,
    /// Tells this process's entries from those of an earlier one.
    process: u64,
    /// Whether this process has ever been a member.
    has_joined: bool,
    /// From this node's files.
    settings: Settings,
    /// What this node wants done with them, until that has been read back from the stream.
    intent: Intent,
    /// How they differ from the cluster's, at most a line for each key.
    differences: Vec<String>,
    standing: Standing,
    proposals: Proposals,
    /// Whose entry is being applied, if it is this node's.
    is_applying_own: bool,
    is_expiring: bool,
    last_epoch: u64,
    /// Connections whose Connect is not applied yet, by epoch.
    opening: HashMap<u64, ConnectionKey>,
    inquiries: Inquiries,
    last_report: Ticket,
    /// Loans that members here have finished with, until that is reported.
    settled: HashMap<SessionKey, Vec<(FeedKey, Offset)>>,

    /// Groups that may have lent to a session that is no longer a member.
    other_lenders: BTreeSet<FeedKey>,
}

impl Core {
    #[inline]
    pub(super) fn is_replica(&self) -> bool {
        self.replica.is_some()
    }

    fn replica(&mut self) -> &mut Replica {
        self.replica.as_mut().expect("this is a node of a cluster")
    }

    /// Whether the command being applied came from this broker.
    pub(super) fn is_own_command(&self) -> bool {
        (self.replica.as_ref()).is_none_or(|replica| replica.is_applying_own)
    }

    /// Ends recovery without changing anything, since only entries may.
    pub(super) fn become_replica(&mut self, name: &str, settings: Settings) {
        self.durability.become_replica();
        self.replica = Some(Box::new(Replica {
            name: name.into(),
            process: self.seed,
            has_joined: false,
            intent: Intent::at_start(&settings),
            settings,
            differences: Vec::new(),
            standing: Standing::default(),
            proposals: Proposals::default(),
            is_applying_own: false,
            is_expiring: false,
            last_epoch: 0,
            opening: HashMap::default(),
            inquiries: Inquiries::new(),
            last_report: FIRST_REPORT_TICKET,
            settled: HashMap::default(),

            other_lenders: self.groups.values().copied().collect(),
        }));
    }

    pub fn binding(&self) -> Option<Binding> {
        self.membership.binding
    }

    /// The end of what this node has applied, or of that up to `limit`.
    pub fn fingerprint(&self, limit: u64) -> Fingerprint {
        let applied = self.binding().map_or(0, |binding| binding.sequence);
        self.membership.chain.fingerprint(applied.min(limit))
    }

    /// Goes on from this core's own time, while the driver's clock reads `driver_clock`.
    pub fn lead_clock(&mut self, driver_clock: u64) {
        self.clock_lead = self.now.clock.saturating_sub(driver_clock);
    }

    /// For a driver that had another core until now, and may have reloaded its files meanwhile.
    pub fn take_over_from(&mut self, earlier: &Self) {
        self.lead_clock(earlier.now.clock - earlier.clock_lead);
        self.set_policy(earlier.door.clone());
        if let (Some(replica), Some(earlier)) = (&mut self.replica, &earlier.replica) {
            replica.process = earlier.process;
            replica.has_joined = earlier.has_joined;
            replica.intent = earlier.intent.clone();
        }
    }

    /// Makes what the folder holds the cluster's state as of `binding`.
    pub fn bind(&mut self, binding: Binding) {
        self.membership.binding = Some(binding);
        // An empty folder takes its time from the stream alone.
        if self.journal.time() > 0 {
            self.membership.clock = self.now.clock;
            self.journal.begin(self.log_time());
        }
        self.store_binding();
        self.durability.sync_soon();
    }

    fn store_binding(&mut self) {
        let Some(binding) = self.membership.binding else {
            return;
        };
        let mut row = binding.stream.to_be_bytes().to_vec();
        let counters = [self.durability.last_number, self.retained.serial];
        for number in [binding.sequence, self.membership.clock]
            .into_iter()
            .chain(counters)
        {
            row.put_varint(number);
        }
        self.journal.put(rows::BROKER, rows::BINDING, &row);
    }

    pub(super) fn restore_binding(&mut self, row: &[u8]) -> Result<(), Malformed> {
        let (binding, mut input) = Binding::decode(row)?;
        self.membership.binding = Some(binding);
        self.membership.clock = input.varint()?;
        self.durability.last_number = input.varint()?;
        self.retained.serial = input.varint()?;
        Ok(())
    }

    /// Whether `next_entry` may have one.
    #[inline]
    pub fn wants_entry(&self) -> bool {
        self.replica.as_ref().is_some_and(|replica| {
            replica.proposals.has_unsent() || (self.is_member() && self.is_report_due())
        })
    }

    /// Whether the next entry would gain nothing by waiting.
    pub fn has_full_entry(&self) -> bool {
        (self.replica.as_ref()).is_some_and(|replica| replica.proposals.has_full_entry())
    }

    /// The next entry to append to the stream.
    pub fn next_entry(&mut self) -> Option<Bytes> {
        self.check_lease();
        if self.is_member() && self.is_report_due() {
            self.report_progress();
        }
        self.wake_paused();
        let (now, is_full) = (self.now, self.durability.is_full);
        let applied = self.membership.binding?.sequence;
        let hash = self.membership.chain.hash_at(applied);
        let replica = self.replica();
        replica.proposals.cut(|number| Header {
            version: entry::VERSION,
            node: &replica.name,
            process: replica.process,
            incarnation: replica.standing.incarnation,
            number,
            now,
            applied,
            hash,
            is_full,
        })
    }

    /// The incarnation and number of the oldest entry that was taken and has not been read back.
    pub fn oldest_unconfirmed(&self) -> Option<(u64, u64)> {
        let replica = self.replica.as_ref()?;
        let number = replica.proposals.oldest_unconfirmed_number()?;
        Some((replica.standing.incarnation, number))
    }

    /// The entries that were taken and have not been read back, oldest first.
    pub fn entries_to_resend(&mut self) -> Vec<Bytes> {
        let (now, is_joining) = (self.now, self.own_node().is_none());
        let applied = self.binding().map_or(0, |binding| binding.sequence);
        let hash = self.membership.chain.hash_at(applied);
        let proposals = &mut self.replica().proposals;
        proposals.rebase(applied, hash);
        // A Join starts the grace of its node's old clients, which an outage must not use up.
        if is_joining {
            proposals.redate(now);
        }
        proposals.unconfirmed().collect()
    }

    pub fn unconfirmed_count(&self) -> usize {
        (self.replica.as_ref()).map_or(0, |replica| replica.proposals.unconfirmed().len())
    }

    /// Applies the stream's next entry, whoever wrote it.
    ///
    /// One that was written on another past does not count. The driver must then find out whether
    /// this node's past is still the stream's, before it applies or appends anything else.
    pub fn apply_entry(&mut self, sequence: u64, entry: &[u8]) -> Result<Lineage, ReplicaError> {
        let binding = self.membership.binding.as_mut().expect("it is bound first");
        if sequence != binding.sequence + 1 {
            let (applied, next) = (binding.sequence, sequence);
            return Err(ReplicaError::Gap { applied, next });
        }
        let (header, commands) = Header::decode(entry, sequence)?;
        binding.sequence = sequence;
        // A node that was paused learns here that it has been away, before it sends anything.
        self.check_lease();

        // The whole entry is one command to the log, evaluated as its proposer saw the world.
        let (own_now, own_is_full) = (self.now, self.durability.is_full);
        let lineage = self.membership.chain.lineage(&header, sequence);
        let outcome = match lineage {
            Lineage::Same => match self.admit_entry(&header, commands) {
                Ok(true) => self.apply_commands(&header, commands, sequence),
                other => other.map(drop),
            },
            Lineage::Unknown | Lineage::Forked(_) => Ok(()),
        };
        (self.membership.chain).extend(sequence, entry, &mut self.journal);
        self.store_binding();
        self.replica().is_applying_own = false;
        self.durability.is_full = own_is_full;
        self.now = own_now;
        self.catch_up_with_clock(self.membership.clock);
        self.start_awaiting_answers();
        self.review_standing(&header);
        outcome?;
        // Until a node proposes it is catching up, through settings that may no longer hold.
        if self.replica().standing.incarnation != 0 {
            self.check_auth()?;
        }
        Ok(lineage)
    }

    fn apply_commands(
        &mut self,
        header: &Header<'_>,
        commands: &[u8],
        sequence: u64,
    ) -> Result<(), ReplicaError> {
        self.begin_entry(header);
        self.durability.is_full = header.is_full;
        self.written_bytes = 0;
        let node = self.note_entry(header, sequence);
        self.keep_time(header, node);
        self.note_sign_of_life(node, header.applied);
        let mut input = Decoder::new(commands);
        while !input.is_empty() {
            self.apply_encoded(node, header.node, &mut input)
                .map_err(|Malformed| ReplicaError::Corrupt(sequence))?;
        }
        // Backlogs differ a little between nodes, so ending a session for one is a new command.
        let overflowed = BTreeSet::from_iter(self.overflowed.drain(..));
        for session in overflowed {
            if self.is_member() && self.sessions.get(session).is_some() {
                self.propose(Command::EndOverflowed(session));
            }
        }
        // The settings may have changed while this node was not a member.
        if header.number == 1 && self.is_own_command() {
            self.log_differences();
        }
        self.bury_silent_nodes();
        // A group's state is shared, so unlike progress it is stored with the entry that changes it.
        self.store_dirty_feeds();
        Ok(())
    }

    /// Whether the entry being applied, if there is one, may write more.
    pub(super) fn check_entry_has_room(&self) -> Result<(), Refusal> {
        match self.is_replica() && self.written_bytes >= MAX_WRITTEN_BYTES {
            true => Err(Refusal::quota(
                "the requests that reached the node with this one have written 32 MiB: try again",
            )),
            false => Ok(()),
        }
    }

    /// False if what `encode` writes does not fit an entry.
    #[inline]
    pub(super) fn send_for_ordering(&mut self, encode: impl FnOnce(&Self, &mut Vec<u8>)) -> bool {
        let mut replica = self.replica.take().expect("this is a node of a cluster");
        let fits = replica.proposals.push(|out| encode(self, out));
        self.replica = Some(replica);
        fits
    }

    #[inline]
    pub(super) fn has_many_proposals(&self) -> bool {
        (self.replica.as_ref()).is_some_and(|replica| replica.proposals.is_backed_up())
    }

    /// Whether this broker may propose `Command::Expire` now. It has one under way at a time.
    #[inline]
    pub(super) fn may_expire(&self) -> bool {
        (self.replica.as_ref()).is_none_or(|replica| !replica.is_expiring && self.is_member())
    }

    pub(super) fn set_expiring(&mut self, is_expiring: bool) {
        if let Some(replica) = &mut self.replica {
            replica.is_expiring = is_expiring;
        }
    }

    /// Tells the others that this node has gone, so that they need not wait for its silence.
    pub(super) fn leave_cluster(&mut self) {
        if self.own_node().is_some() {
            self.notify(Notice::Leave);
        }
    }

    /// The link that a new connection will have. It waits here until its Connect is applied.
    pub(super) fn open_link(&mut self, key: ConnectionKey) -> Link {
        let connection = &self.connections[key];
        let mut link = Link {
            is_v5: connection.peer.version == crate::mqtt::Version::V5,
            receive_maximum: connection.receive_maximum,
            ..Link::default()
        };
        if let Some(replica) = &mut self.replica {
            replica.last_epoch += 1;
            link.epoch = replica.last_epoch;
            replica.opening.insert(link.epoch, key);
        }
        link
    }
}
