//! This node's part in bridges: reading what each has to send, and ordering what comes of that.
//!
//! A configured bridge is run by the driver, which asks for excerpts and reports steps. A served one
//! sends on its session's connection (`link.rs`).

mod excerpt;
mod handshake;
mod link;
mod refill;
mod report;
mod retained;

use std::collections::BTreeSet;

use foldhash::HashMap;

pub use excerpt::{Excerpt, ExcerptEntry};
pub use handshake::Handshake;
pub use link::{LinkPacket, ServedLink};
pub use refill::RefillSearch;
pub use report::BridgeReport;

use super::Delivery;
use super::fetch::Fetch;
use crate::broker::notice::Durability;
use crate::broker::state::{BridgeCommand, BridgeStep, Command, ConsumerKey, View, hash_of};
use crate::log::Ticket;
use crate::mqtt::bridge::{BridgePosition, BrokerId};
use retained::RetainedQueue;

#[derive(Default)]
pub struct Bridging {
    /// The serials of the last step that this node has proposed, and of the last that was applied.
    proposed: u64,
    applied: u64,
    /// The bridges that wait for the next sync.
    unsynced: BTreeSet<ConsumerKey>,
    /// Whether the driver's bridges may be able to go on.
    is_woken: bool,
    /// Whether the bridges' states under `$SYS` are known to be right.
    is_announced: bool,
    /// The bridges that the log has named for having left the configuration.
    unconfigured: BTreeSet<ConsumerKey>,
    /// The log's time of each configured bridge's oldest message, by its number, as of the last census.
    pub oldest_times: HashMap<u64, u64>,
}

/// What this node knows of one bridge beyond the state.
#[derive(Default)]
pub struct BridgeFeed {
    /// Whether it was last found with nothing to send, so that it must be woken.
    is_waiting: bool,
    /// It covers the bridge's last change, which must be on disk before more is sent.
    ticket: Ticket,
    retained: Option<RetainedQueue>,
    /// The last position whose drop has been counted.
    counted: BridgePosition,
    /// The serial of this node's last step that took fetched messages, and how many. Only one such
    /// step is under way at a time, and no other may replace its count.
    taken: (u64, usize),
}

impl Bridging {
    pub fn new(view: &View<'_>) -> Self {
        Self {
            is_announced: view.named_bridges().is_empty(),
            ..Self::default()
        }
    }
}

impl Delivery {
    fn feed(&mut self, key: ConsumerKey) -> &mut BridgeFeed {
        self.readers[key].feed.get_or_insert_default()
    }

    /// The id that this broker takes if it has none.
    fn new_broker_id(&self) -> BrokerId {
        BrokerId(hash_of(&[b"broker", &self.seed.to_be_bytes()]))
    }

    /// The step by which this node asks to run the bridge with this number.
    pub fn claim_for(&self, bridge: u64) -> BridgeStep {
        let token = hash_of(&[b"token", &self.seed.to_be_bytes(), &bridge.to_be_bytes()]);
        BridgeStep::Claim {
            broker: self.new_broker_id(),
            token,
        }
    }

    pub fn number_step(&mut self, bridge: u64, step: BridgeStep) -> BridgeCommand {
        self.bridging.proposed += 1;
        BridgeCommand {
            bridge,
            serial: self.bridging.proposed,
            step,
        }
    }

    /// Returns the step's serial.
    fn propose_bridge_step(&mut self, view: &View<'_>, key: ConsumerKey, step: BridgeStep) -> u64 {
        let command = self.number_step(view.consumers()[key].number, step);
        self.propose(Command::Bridge(command.into()));
        self.bridging.proposed
    }

    /// How many fetched messages a step has taken, once it has been applied. Until then the bridge waits.
    pub fn step_outcome(&mut self, key: ConsumerKey, serial: u64) -> Option<usize> {
        let is_applied = self.bridging.applied >= serial;
        let feed = self.feed(key);
        feed.is_waiting |= !is_applied;
        is_applied.then_some(if feed.taken.0 == serial {
            feed.taken.1
        } else {
            0
        })
    }

    /// The node has given up its proposals.
    pub(super) fn fence_bridges(&mut self) {
        (self.bridging.applied, self.bridging.is_woken) = (self.bridging.proposed, true);
    }

    pub(super) fn bridge_stepped(
        &mut self,
        view: &View<'_>,
        bridge: Option<ConsumerKey>,
        serial: u64,
        taken: usize,
    ) {
        if self.is_own(view) {
            self.bridging.applied = serial;
            if let Some(key) = bridge {
                if taken > 0 {
                    self.feed(key).taken = (serial, taken);
                }
                self.wake_bridge(view, key);
            }
        }
    }

    pub(super) fn bridge_changed(&mut self, view: &View<'_>, key: ConsumerKey) {
        self.feed(key).ticket = view.ticket();
        let consumer = &view.consumers()[key];
        if consumer.is_named_bridge() {
            (self.bridging.is_announced, self.bridging.is_woken) = (false, true);
            if !consumer.as_bridge().status.is_connected {
                self.free_feed(key);
            }
        }
        self.wake_consumer(view, key);
    }

    pub fn awaits_disk_for(&mut self, key: ConsumerKey) -> bool {
        self.readers[key].backlog_fetch.is_pending() || !self.is_change_durable(key)
    }

    /// A peer may be away for years.
    pub(super) fn free_feed(&mut self, key: ConsumerKey) {
        if let Some(reader) = self.readers.get_mut(key) {
            reader.backlog_fetch = Fetch::default();
            (reader.feed.iter_mut()).for_each(|feed| feed.retained = None);
        }
    }

    #[inline]
    pub(super) fn wake_bridge(&mut self, view: &View<'_>, key: ConsumerKey) {
        let feed = self.readers[key].feed.as_mut();
        if feed.is_some_and(|it| std::mem::take(&mut it.is_waiting)) {
            match view.consumers()[key].as_bridge().session {
                None => self.bridging.is_woken = true,
                Some(number) => {
                    let session = view.session_numbered(number);
                    let connection = session.and_then(|it| self.attached.get(it).copied());
                    connection.into_iter().for_each(|it| self.wake(it));
                }
            }
        }
    }

    /// Whether all that a ticket covers is durable. If not, the bridge is woken after the next sync.
    pub fn is_durable_for(&mut self, key: ConsumerKey, ticket: Ticket) -> bool {
        let is_durable =
            self.durability == Durability::Order || self.storage.needs(ticket).is_none();
        if !is_durable {
            self.feed(key).is_waiting = true;
            self.bridging.unsynced.insert(key);
        }
        is_durable
    }

    fn is_change_durable(&mut self, key: ConsumerKey) -> bool {
        let ticket = self.feed(key).ticket;
        self.is_durable_for(key, ticket)
    }

    pub fn wake_unsynced_bridges(&mut self, view: &View<'_>) {
        for key in std::mem::take(&mut self.bridging.unsynced) {
            if view.consumers().contains_key(key) {
                self.wake_bridge(view, key);
            }
        }
    }

    #[inline]
    pub fn has_woken_bridges(&self) -> bool {
        self.bridging.is_woken
    }

    #[inline]
    pub fn take_woken_bridges(&mut self) -> bool {
        std::mem::take(&mut self.bridging.is_woken)
    }
}
