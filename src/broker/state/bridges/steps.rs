//! What the node that runs a bridge reports of it.

use super::{BridgeStatus, Fetched, RefillStep};
use crate::broker::state::{ConsumerKey, Context, DeadLetter, DeadSource, Event, State};
use crate::mqtt::bridge::{BridgePosition, BrokerId};

pub struct BridgeCommand {
    /// The number of the bridge's consumer.
    pub bridge: u64,
    /// It tells the proposer which of its steps has been applied.
    pub serial: u64,
    pub step: BridgeStep,
}

pub enum BridgeStep {
    /// Asks to run the bridge. The id and the token count only where there are none yet.
    Claim {
        broker: BrokerId,
        token: u64,
    },
    Release,
    Status(BridgeStatus),
    /// Gives the last position that the peer has stored, at the start of a connection.
    Handshake {
        stored: Option<BridgePosition>,
        /// Whether the peer had that from another past, so that it may lack messages before it.
        has_diverged: bool,
    },
    Advance(BridgeProgress),
    /// Gives up on the message at this position, which is the next.
    DeadLetter(BridgePosition, DeadLetter),
    Refill(RefillStep),
    Receive(Fetched),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BridgeProgress {
    /// Nothing up to and including this is left to send.
    pub through: Option<BridgePosition>,
    /// The last message that the peer has taken. Later ones may have expired or been erased.
    pub delivered: Option<BridgePosition>,
    /// How many the peer has taken since the last report.
    pub sent: u64,
}

impl State {
    pub(in crate::broker::state) fn take_bridge_step(
        &mut self,
        cx: &mut Context<'_>,
        command: &BridgeCommand,
    ) {
        let key = self.consumer_numbers.get(&command.bridge).copied();
        let key = key.filter(|&it| self.consumers[it].bridge.is_some());
        let taken = key.map_or(0, |key| self.step_bridge(cx, key, &command.step));
        let event = Event::BridgeStepped {
            bridge: key,
            serial: command.serial,
            taken,
        };
        cx.emit(self, event);
    }

    /// Returns how many fetched messages it has taken.
    fn step_bridge(&mut self, cx: &mut Context<'_>, key: ConsumerKey, step: &BridgeStep) -> usize {
        let (bridge, head) = (self.consumers[key].as_bridge(), cx.journal.next_offset());
        let served_at = self.session_served(bridge).and_then(|it| it.link);
        let runner = bridge.runner.or(served_at.map(|link| link.node));
        let consumer = &mut self.consumers[key];
        match step {
            BridgeStep::Refill(step) => self.take_refill_step(cx, key, step),
            &BridgeStep::Claim { broker, token } => {
                let bridge = consumer.bridge_mut();
                if bridge.is_active && bridge.runner.is_none() {
                    bridge.runner = Some(cx.proposer);
                    bridge.token = if bridge.token == 0 {
                        token
                    } else {
                        bridge.token
                    };
                    self.identify(cx, broker);
                    self.bridge_changed(cx, key);
                }
            }
            BridgeStep::Advance(progress) if *progress == BridgeProgress::default() => {}
            // What the peer has taken stays so, whoever runs the bridge by now.
            BridgeStep::Advance(progress) => {
                (progress.through).inspect(|&it| _ = consumer.pass(it, head));
                (progress.delivered).inspect(|&it| consumer.note_delivered(it));
                consumer.bridge_mut().counts.sent += progress.sent;
                self.store_bridge(cx, key);
            }
            _ if runner != Some(cx.proposer) => {}
            BridgeStep::Release => {
                consumer.bridge_mut().release();
                self.bridge_changed(cx, key);
            }
            BridgeStep::Status(status) => {
                consumer.bridge_mut().status = status.clone();
                self.bridge_changed(cx, key);
            }
            &BridgeStep::Handshake {
                stored,
                has_diverged,
            } => self.take_handshake(cx, key, stored, has_diverged),
            BridgeStep::DeadLetter(position, letter) => {
                if consumer.is_owed(*position) && self.give_up(cx, key, letter) {
                    self.consumers[key].pass(*position, head);
                    self.bridge_changed(cx, key);
                }
            }
            BridgeStep::Receive(fetched) => return self.receive(cx, key, fetched),
        }
        0
    }

    /// Publishes and counts a dead letter. Returns false if an erasure is in the way.
    pub(super) fn give_up(
        &mut self,
        cx: &mut Context<'_>,
        key: ConsumerKey,
        letter: &DeadLetter,
    ) -> bool {
        let name = self.consumers[key].bridge_name().to_owned();
        let is_published = self.publish_dead_letter(cx, DeadSource::Bridge, &name, letter);
        self.consumers[key].bridge_mut().counts.dead += u64::from(is_published);
        is_published
    }
}
