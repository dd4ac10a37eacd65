//! The core: all of the broker that does no I/O and reads no clock.
//!
//! It has three parts, and imports point one way: from [`delivery`] and [`order`] to [`state`].
//!
//! - `State` is what every node agrees on. Clients and timers change it by commands.
//! - `Delivery` has this node's connections. It reads the state, and returns commands.
//! - `Order` gives each command its place, alone or in a cluster, and has the state apply it.
//!
//! [`Core`] only carries things between them and its driver. The driver sets the time, tells the core
//! what has happened, and then collects what the core wants done:
//!
//! | about | tell | collect |
//! | --- | --- | --- |
//! | connections | `connect`, `receive`, `note_unsent`, `connection_lost`, `continue_probe` | `next_woken`, `take_output`, `flow` |
//! | time | `tick`, `pulse` | `next_deadline` |
//! | the log | `written`, `synced`, `set_space` | `wants_commit`, `seal`, `continue_checkpoint` |
//! | retention | `finish_census`, `trim_history`, `yield_history` | `is_census_due`, `census`, `continue_census`, `retention` |
//! | reads | `finish_read` | `next_read` |
//! | HTTP | `call`, `abandon_call` | `next_answered_call` |
//! | bridges | `claim_bridge`, `step_bridge` | `take_woken_bridges`, `take_excerpt` |
//! | new passwords | `resume` | `take_password_job`, `password_to_hash` |
//! | scripts | `finish_script` | `next_script` |
//! | the stream | `apply_entry` | `wants_entry`, `next_entry` |
//! | gossip | `hear_gossip` | `has_gossip`, `next_gossip` |

mod bridges;
mod clients;
mod delivery;
mod durability;
mod memory;
mod notice;
mod order;
mod recovery;
mod state;
#[cfg(test)]
mod tests;
mod turns;

use std::sync::Arc;

pub use bridges::BridgeRun;
pub use delivery::{
    BufferSlot, Census, ConnectionKey, Excerpt, ExcerptEntry, Flow, Handshake, Input, Packets,
    PasswordJob, SendBuffer, SyncPoint, stats,
};
pub use durability::{CheckpointDraft, Commit};
pub use memory::{Charge, Memory, Purpose, SMALL_BYTES, UploadMeter};
pub use notice::{ClusterStatus, NodeStatus};
#[cfg(any(test, fuzzing))]
pub use order::fuzzing::fuzz_cluster_formats;
pub use order::{Binding, Chain, Fingerprint, Lineage, SharedPart};
pub use recovery::Recovery;
pub use state::{
    BridgeProgress, BridgeRules, BridgeStatus, BridgeStep, CallId, Fetched, FetchedMessage,
    OwnedMessage, is_bridged, trace_topic,
};

use crate::auth::Policy;
use crate::log::{Journal, Message};
use crate::store::Now;
use delivery::Delivery;
use order::Order;
use state::{Command, Context, State, View};
use stats::{BacklogCount, Gauges, Stats};

pub struct Core {
    state: State,
    delivery: Delivery,
    order: Order,
    /// The head of the log, which the state writes and delivery reads.
    journal: Journal,
    now: Now,
    /// How far the order's clock is ahead of the driver's.
    clock_lead: u64,
    /// Whether a checkpoint is between two of its turns.
    is_drafting: bool,
}

impl Core {
    #[inline]
    fn view(&self) -> View<'_> {
        View::new(&self.state, &self.journal, self.now)
    }

    /// Borrows what `Delivery` may touch.
    #[inline]
    fn delivering(&mut self) -> (&mut Delivery, View<'_>) {
        (
            &mut self.delivery,
            View::new(&self.state, &self.journal, self.now),
        )
    }

    /// Borrows what `Order` may touch. `Delivery` is in the context, to hear of what happens.
    #[inline]
    fn ordering(&mut self) -> (&mut Order, &mut State, Context<'_>) {
        let fullness = self.delivery.fullness();
        let cx = Context::new(self.now, fullness, &mut self.journal, &mut self.delivery);
        (&mut self.order, &mut self.state, cx)
    }

    /// Calls `Delivery`, and then has what it proposed ordered.
    #[inline]
    fn deliver<T>(&mut self, call: impl FnOnce(&mut Delivery, &View<'_>) -> T) -> T {
        let (delivery, view) = self.delivering();
        let outcome = call(delivery, &view);
        if self.delivery.has_proposals() {
            self.exchange();
        }
        outcome
    }

    /// Has a command ordered. Returns false if it is too large for that.
    #[inline(always)]
    fn propose(&mut self, command: &Command<'_>) -> bool {
        debug_assert!(
            !self.delivery.has_proposals(),
            "no command overtakes another"
        );
        let (order, state, mut cx) = self.ordering();
        let fits = order.propose(state, &mut cx, command);
        if self.delivery.has_proposals() {
            self.exchange();
        }
        fits
    }

    /// Carries proposals to `Order` and signals to `Delivery`, until neither has any left.
    fn exchange(&mut self) {
        loop {
            let outcome = if let Some(proposal) = self.delivery.next_proposal() {
                let (order, state, mut cx) = self.ordering();
                order.take(state, &mut cx, proposal)
            } else if let Some(signal) = self.order.next_signal() {
                Ok(Some(signal))
            } else {
                return;
            };
            let (delivery, view) = self.delivering();
            match outcome {
                Ok(None) => {}
                Ok(Some(signal)) => delivery.take_signal(&view, signal),
                Err(proposal) => delivery.refuse_proposal(&view, proposal),
            }
        }
    }

    pub fn now(&self) -> Now {
        self.now
    }

    /// The time that the log gives to what happens now.
    pub fn log_time(&self) -> u64 {
        self.state.log_time(self.now)
    }

    /// What `set_time` adds to the driver's clock.
    pub fn clock_lead(&self) -> u64 {
        self.clock_lead
    }

    /// Sets the time for the calls that follow. The clock never goes back, though the wall may.
    #[inline]
    pub fn set_time(&mut self, now: Now) {
        self.now = Now {
            clock: (now.clock + self.clock_lead).max(self.now.clock),
            wall: now.wall,
        };
        self.delivery.set_role(self.order.role(self.now.clock));
    }

    /// When `tick` is next due.
    #[inline]
    pub fn next_deadline(&self) -> Option<u64> {
        let own = self.delivery.next_deadline(&self.view());
        let order = self.order.next_deadline(self.delivery.held_until());
        let departures = (self.delivery.are_departures_due(&self.view())).then_some(self.now.clock);
        own.into_iter()
            .chain(order)
            .chain(departures)
            .min()
            .filter(|_| !self.delivery.is_stopping())
    }

    pub fn tick(&mut self) {
        if self.delivery.is_stopping() {
            return;
        }
        self.check_membership();
        self.order
            .tick(&self.state, self.now, self.delivery.held_until());
        self.exchange();
        self.deliver(Delivery::continue_departures);
        self.deliver(Delivery::fire_timers);
        self.deliver(Delivery::answer_due_waits);
        self.deliver(Delivery::plan);
        self.announce_bridges();
    }

    /// The driver calls this several times a second, and before it lets a client in. A long gap means
    /// that the whole broker stood still, with clients' renewals and CONNECTs waiting unread.
    pub fn pulse(&mut self) {
        self.delivery.pulse(self.now.clock);
    }

    pub fn has_just_stalled(&self) -> bool {
        self.delivery.has_just_stalled()
    }

    /// Rights change at once, and a user who is no longer let in is disconnected.
    pub fn set_policy(&mut self, policy: Arc<Policy>) {
        self.delivery.set_login_policy(policy.clone());
        let (order, state, mut cx) = self.ordering();
        order.reload(state, &mut cx, |rules| rules.policy = policy);
        self.deliver(Delivery::review_rights);
    }

    /// The limits then apply to what is already stored, too.
    pub fn set_history(&mut self, history: crate::config::History) {
        let (order, state, mut cx) = self.ordering();
        order.reload(state, &mut cx, |rules| rules.history = history);
        self.exchange();
    }

    /// Closes every connection as a crash would: its will and its keys wait for it to return.
    pub fn stop(&mut self) {
        self.deliver(Delivery::stop);
        self.order.leave();
    }

    /// Publishes a retained statistic under `$SYS/`. It describes this run of this broker alone.
    pub fn announce(&mut self, topic: &str, payload: &[u8]) {
        let message = Message {
            topic,
            payload,
            retain: true,
            ..Message::default()
        };
        let (order, state, mut cx) = self.ordering();
        let is_published = order.announce(state, &mut cx, &message);
        self.deliver(|delivery, view| {
            delivery.retain_statistic(&message);
            if !is_published {
                delivery.route_locally(view, &message);
            }
        });
    }

    #[inline]
    pub fn has_gossip(&self) -> bool {
        self.delivery.has_gossip()
    }

    /// A message for all other nodes, which need not arrive and must not be stored.
    pub fn next_gossip(&mut self) -> Option<Vec<u8>> {
        self.delivery.next_gossip()
    }

    pub fn hear_gossip(&mut self, message: &[u8]) {
        self.deliver(|it, view| it.hear_gossip(view, message));
    }

    pub fn stats(&self) -> Stats {
        self.delivery.stats(&self.view())
    }

    /// Takes a turn at counting what is owed. The last one gives all the gauges.
    pub fn continue_gauges(&self, count: &mut BacklogCount) -> Option<Gauges> {
        self.delivery.continue_gauges(&self.view(), count)
    }

    #[cfg(test)]
    fn gauges(&self) -> Gauges {
        let count = &mut BacklogCount::default();
        std::iter::repeat_with(|| self.continue_gauges(count))
            .flatten()
            .next()
            .expect("it never ends")
    }
}
