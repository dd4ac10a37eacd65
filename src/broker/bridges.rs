//! The core's interface for the tasks that run bridges.

use super::Core;
use super::delivery::Excerpt;
use super::state::{BridgeRules, BridgeStep, Command, ConsumerKey};

use crate::log::Ticket;
use crate::mqtt::bridge::{Bookmark, BridgePosition, BrokerId};

/// This broker's right to run a bridge. Once that has ended, calls with it do nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BridgeRun {
    node: u64,
    number: u64,
    /// The hashes of the peer and the rules that it goes by.
    settings: (u64, u64),
    pub broker: BrokerId,
    /// The secret that goes with the bridge's position at a Caddis peer.
    pub token: u64,
    /// This node's `limits.max_packet_size`, which bounds what the bridge fetches.
    pub max_packet_size: usize,
}

impl Core {
    /// Puts reloaded `[[bridge]]` tables in force, or offers them to the cluster.
    pub fn set_bridges(&mut self, bridges: Vec<BridgeRules>) {
        let (order, state, mut cx) = self.ordering();
        order.reload(state, &mut cx, |rules| rules.bridges = bridges);
        self.exchange();
    }

    /// Returns the right to run a bridge if this broker has it, and asks for it if nobody has.
    ///
    /// A node whose files say otherwise of the bridge than the cluster's settings gets none.
    pub fn claim_bridge(&mut self, rules: &BridgeRules) -> Option<BridgeRun> {
        let is_in_force = self.state.rules().bridges.contains(rules);
        let key = *self.state.named_bridges().get(&*rules.name)?;
        let number = self.state.consumers()[key].number;
        if !is_in_force || !self.delivery.may_propose() {
            return None;
        } else if self.state.consumers()[key].as_bridge().runner.is_none() {
            self.propose_for_bridge(number, self.delivery.claim_for(number));
        }
        let run = BridgeRun {
            node: self.order.role(self.now.clock).node,
            number,
            settings: (rules.peer, rules.mapping),
            broker: self.state.broker_id()?,
            token: self.state.consumers()[key].as_bridge().token,
            max_packet_size: self.delivery.max_packet_size(),
        };
        self.key_of(run).map(|_| run)
    }

    fn key_of(&self, run: BridgeRun) -> Option<ConsumerKey> {
        let key = self.state.consumer_key(run.number)?;
        let runner = self.state.consumers()[key].bridge.as_ref()?.runner;
        let is_ours = runner == Some(run.node) && self.order.role(self.now.clock).node == run.node;
        (is_ours && self.delivery.may_propose()).then_some(key)
    }

    /// A run whose rules have been replaced would give messages the wrong names, so it may only report.
    pub fn is_running(&self, run: BridgeRun) -> bool {
        self.key_of(run).is_some_and(|key| {
            let name = self.state.consumers()[key].bridge_name();
            let mut in_force = self.state.rules().bridges.iter();
            in_force.any(|it| it.name == name && (it.peer, it.mapping) == run.settings)
        })
    }

    /// Whether `take_excerpt` has found nothing because it waits for a read, or for a change of the
    /// bridge itself to be synced.
    pub fn bridge_awaits_disk(&mut self, run: BridgeRun) -> bool {
        (self.key_of(run)).is_some_and(|key| self.delivery.awaits_disk_for(key))
    }

    fn propose_for_bridge(&mut self, number: u64, step: BridgeStep) -> Option<u64> {
        let command = self.delivery.number_step(number, step);
        let serial = command.serial;
        (self.propose(&Command::Bridge(command.into()))).then_some(serial)
    }

    /// Has a step ordered, and returns its serial. There is none if the run has ended.
    pub fn step_bridge(&mut self, run: BridgeRun, step: BridgeStep) -> Option<u64> {
        let is_report = matches!(step, BridgeStep::Advance(_) | BridgeStep::Release);
        self.key_of(run)
            .filter(|_| is_report || self.is_running(run))?;
        self.propose_for_bridge(run.number, step)
    }

    /// Checks what a peer has stored, has that ordered as a step, and returns its serial. If the check
    /// has to wait, there is none, and the bridge is woken.
    pub fn shake_hands(&mut self, run: BridgeRun, stored: Option<Bookmark>) -> Option<u64> {
        let key = self.key_of(run).filter(|_| self.is_running(run))?;
        let step = self.deliver(|it, view| it.handshake_for(view, key, stored))?;
        self.step_bridge(run, step)
    }

    /// How many fetched messages a step has taken, once it and all earlier ones have been applied.
    pub fn bridge_step_outcome(&mut self, run: BridgeRun, serial: u64) -> Option<usize> {
        self.delivery.step_outcome(self.key_of(run)?, serial)
    }

    /// The next messages that a bridge has to send after a position, or else the first.
    pub fn take_excerpt(
        &mut self,
        run: BridgeRun,
        after: Option<BridgePosition>,
        most: usize,
    ) -> Option<Excerpt> {
        let key = self.key_of(run).filter(|_| self.is_running(run))?;
        self.deliver(|it, view| it.take_excerpt(view, key, after, most))
    }

    /// The last message that a bridge has stored from a Caddis peer.
    pub fn received_from(&self, run: BridgeRun, peer: BrokerId) -> Option<Bookmark> {
        let consumer = &self.state.consumers()[self.key_of(run)?];
        consumer.as_bridge().received_from(peer)
    }

    /// Whether a bridge's present peer is known to store positions.
    pub fn has_shaken_hands(&self, run: BridgeRun) -> bool {
        (self.key_of(run))
            .is_some_and(|key| self.state.consumers()[key].as_bridge().has_shaken_hands())
    }

    /// It covers all that has been applied so far.
    pub fn ticket(&self) -> Ticket {
        self.journal.ticket()
    }

    /// Whether all that a ticket covers is durable. If not, the bridges are woken after the next sync.
    pub fn is_durable_for(&mut self, run: BridgeRun, ticket: Ticket) -> bool {
        (self.key_of(run)).is_some_and(|key| self.delivery.is_durable_for(key, ticket))
    }

    #[inline]
    pub fn has_woken_bridges(&self) -> bool {
        self.delivery.has_woken_bridges()
    }

    /// Whether a bridge that had to wait may now be able to go on.
    #[inline]
    pub fn take_woken_bridges(&mut self) -> bool {
        self.delivery.take_woken_bridges()
    }

    /// Brings `$SYS/broker/connection/<name>/state` up to date.
    pub(super) fn announce_bridges(&mut self) {
        if self.delivery.must_announce_bridges() {
            for (topic, payload) in self.deliver(|it, view| it.bridge_announcements(view)) {
                self.announce(&topic, payload.as_bytes());
            }
        }
    }
}
