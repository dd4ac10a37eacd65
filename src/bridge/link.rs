//! What a target is given to work with: the sender and the inbox of its bridge, on the runtime.

use std::sync::Arc;
use std::time::Duration;

use super::sender::Sender;
use super::{Inbox, LinkFault, Parcel, PeerMemory, Target, Verdict};
use crate::broker::{BridgeRun, BridgeStep};
use crate::config::{BridgeConfig, TargetConfig};
use crate::mqtt::bridge::BrokerId;
use crate::runtime::Runtime;

/// How long a bridge waits if the broker is stopping, which will end its task.
const STOPPING_MS: u64 = 1000;

pub struct BridgeLink {
    runtime: Runtime,
    config: Arc<BridgeConfig>,
    run: BridgeRun,
    sender: Sender,
    inbox: Inbox,
}

impl BridgeLink {
    pub(super) fn new(runtime: Runtime, config: Arc<BridgeConfig>, run: BridgeRun) -> Self {
        let max_rate = match &config.target {
            TargetConfig::Mqtt(mqtt) => mqtt.max_rate,
            TargetConfig::Postgres { .. } | TargetConfig::Http { .. } => None,
        };
        Self {
            sender: Sender::new(run, &config.name, &config.out, max_rate, fastrand::u64(..)),
            inbox: Inbox::new(runtime.clone(), config.clone(), run),
            runtime,
            config,
            run,
        }
    }

    /// Runs a target again and again.
    pub(super) async fn carry(&mut self, target: &mut impl Target) {
        loop {
            self.inbox = Inbox::new(self.runtime.clone(), self.config.clone(), self.run);
            (self.runtime.attempt(|core| self.sender.prepare(core))).await;
            let inbox = self.inbox.clone();
            let Err(fault) = tokio::select! {
                ended = target.run(self) => ended,
                never = inbox.store() => match never {},
            };
            let pause_ms = (self.runtime).with_core(|core| self.sender.disconnected(core, &fault));
            tokio::time::sleep(Duration::from_millis(pause_ms.unwrap_or(STOPPING_MS))).await;
        }
    }

    pub fn name(&self) -> &str {
        &self.config.name
    }

    /// This broker's id, which is the same on every node of a cluster.
    pub fn broker(&self) -> BrokerId {
        self.run.broker
    }

    /// The size of the largest message that this broker takes from the peer.
    pub fn max_packet_size(&self) -> usize {
        self.run.max_packet_size
    }

    /// Whether the peer is known to store positions, even from before a restart or on another node.
    pub fn has_shaken_hands(&self) -> bool {
        self.runtime
            .with_core(|core| core.has_shaken_hands(self.run))
            == Some(true)
    }

    /// A target says this once in each `run`, when it has logged in, before it asks for messages.
    pub async fn connected(&mut self, memory: PeerMemory) -> Result<(), LinkFault> {
        (self
            .runtime
            .with_core(|core| self.sender.connected(core, memory)))
        .ok_or_else(|| LinkFault::new("the broker is stopping"))
    }

    /// Waits for the next messages to send. It is safe to cancel.
    ///
    /// Each must be given a verdict, in order, unless the connection ends first.
    pub async fn next(&mut self, most: usize) -> Parcel {
        (self.runtime.attempt(|core| self.sender.poll(core, most))).await
    }

    /// Gives the verdict on the oldest `count` messages that have none.
    pub fn settle(&mut self, count: usize, verdict: Verdict) {
        self.sender.settle(count, verdict);
        if self.sender.is_report_due() {
            self.runtime.with_core(|core| self.sender.report(core));
        }
    }

    /// Where the messages that the peer sends go, during this `run`.
    pub fn inbox(&self) -> Inbox {
        self.inbox.clone()
    }
}

/// What the peer has taken is not sent again, and another node can take over at once.
impl Drop for BridgeLink {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.runtime.with_core(|core| {
                self.sender.report(core);
                core.step_bridge(self.run, BridgeStep::Release);
            });
        }
    }
}
