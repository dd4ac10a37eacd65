//! How a command gets its place among all others. Only this knows whether there is a cluster.
//!
//! A lone broker's order is the order of proposal, and each command is applied at once. In a cluster
//! commands go out in *entries*, NATS puts all nodes' entries in one stream, and every node applies
//! them all. So offsets, sessions and keys are the same everywhere, and the local log is a cache of
//! that, and history.

mod agreement;
mod binding;
mod chain;
mod entry;
mod fields;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod membership;
mod moves;
mod pieces;
mod proposals;
mod rendezvous;
mod replica;
mod settings;
mod sharing;
mod time;
mod upgrades;
mod wire;

pub use binding::{Binding, ClusterState};
pub use chain::{Chain, Fingerprint, Lineage};
pub use replica::{Replica, ReplicaError};
pub use settings::{Settings, SharedPart};

use super::notice::{Durability, Proposal, Role, Signal};
use super::state::{Command, Context, Mode, Rules, State};
use crate::log::Message;
use crate::store::Now;

/// The state of a lone broker.
pub const LOCAL: Mode = Mode {
    logs_links: false,
    may_ask: true,
    backlog_slack: 0,
    max_written: usize::MAX,
};

/// The state of a cluster's node.
const REPLICATED: Mode = Mode {
    logs_links: true,
    may_ask: false,
    // A publish is refused before it is ordered, and those on their way must not push others out.
    backlog_slack: 1 << 20,
    // An entry becomes one record of the log, and a short `kv/merge` writes its key's whole value.
    max_written: 32 << 20,
};

pub enum Order {
    /// A folder that has a binding is a node's, and no lone broker may change it.
    Local(Option<Binding>),
    Replicated(Box<Replica>),
}

impl Order {
    #[inline]
    pub fn replica(&self) -> Option<&Replica> {
        match self {
            Self::Local(_) => None,
            Self::Replicated(replica) => Some(replica),
        }
    }

    /// It panics in a lone broker, whose driver has no stream to ask about.
    pub fn node(&mut self) -> &mut Replica {
        match self {
            Self::Local(_) => panic!("a lone broker has no stream"),
            Self::Replicated(replica) => replica,
        }
    }

    pub fn binding(&self) -> Option<Binding> {
        match self {
            Self::Local(binding) => *binding,
            Self::Replicated(replica) => replica.binding(),
        }
    }

    pub fn durability(&self) -> Durability {
        match self {
            Self::Local(_) => Durability::Sync,
            Self::Replicated(_) => Durability::Order,
        }
    }

    #[inline]
    pub fn role(&self, clock: u64) -> Role {
        match self {
            Self::Local(_) => Role {
                node: 0,
                is_member: true,
                is_first: true,
                other_nodes: 0,
            },
            Self::Replicated(replica) => replica.role(clock),
        }
    }

    /// Applies a command, or queues it for the stream. Returns false if it is too large for that.
    #[inline(always)]
    pub fn propose(
        &mut self,
        state: &mut State,
        cx: &mut Context<'_>,
        command: &Command<'_>,
    ) -> bool {
        match self {
            Self::Local(_) => {
                state.begin(cx);
                state.apply(cx, command);
                true
            }
            Self::Replicated(replica) => replica.propose(state, command),
        }
    }

    /// Takes what `Delivery` has queued. Returns what it is to be told at once, or else what is too large.
    pub fn take(
        &mut self,
        state: &mut State,
        cx: &mut Context<'_>,
        proposal: Proposal,
    ) -> Result<Option<Signal>, Proposal> {
        let fits = match (proposal, &mut *self) {
            (Proposal::Clear(request), Self::Local(_)) => {
                return Ok(Some(Signal::Cleared(request)));
            }
            (Proposal::Clear(request), Self::Replicated(replica)) => {
                replica.clear(state, request);
                return Ok(None);
            }
            (Proposal::Rendezvous(request), Self::Local(_)) => {
                return Ok(request.map(Signal::AllInStep));
            }
            (Proposal::Rendezvous(request), Self::Replicated(replica)) => {
                replica.rendezvous(request);
                return Ok(None);
            }
            (Proposal::Status(request), order) => {
                let status = order.replica().map(|it| it.status(state, cx.now.clock));
                return Ok(Some(Signal::Status(
                    request,
                    status.unwrap_or_default().into(),
                )));
            }
            (Proposal::Command(command), _) => (
                self.propose(state, cx, &command),
                Proposal::Command(command),
            ),
            (Proposal::Notice(notice), _) => {
                (self.node().notify(&notice), Proposal::Notice(notice))
            }
        };
        match fits {
            (true, _) => Ok(None),
            (false, proposal) => Err(proposal),
        }
    }

    pub fn next_signal(&mut self) -> Option<Signal> {
        match self {
            Self::Local(_) => None,
            Self::Replicated(replica) => replica.next_signal(),
        }
    }

    /// Whether proposals are made faster than they can be ordered.
    #[inline]
    pub fn is_backed_up(&self) -> bool {
        self.replica().is_some_and(Replica::is_backed_up)
    }

    /// Whether what has been proposed is so much work that no more fan-out should join it yet.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.replica().is_some_and(|it| it.proposals.is_busy())
    }

    /// Calls `change` as a command of its own, if this broker decides alone what the log holds.
    /// Returns whether it did.
    pub fn change_alone(
        &self,
        state: &mut State,
        cx: &mut Context<'_>,
        change: impl FnOnce(&mut State, &mut Context<'_>),
    ) -> bool {
        let is_alone = matches!(self, Self::Local(_));
        if is_alone {
            state.begin(cx);
            change(state, cx);
        }
        is_alone
    }

    /// Returns false if a statistic is for this node's own subscribers, and so has not been published.
    pub fn announce(&self, state: &mut State, cx: &mut Context<'_>, message: &Message<'_>) -> bool {
        self.change_alone(state, cx, |state, cx| state.announce(cx, message))
    }

    /// Puts reloaded settings in force, or offers them to the cluster.
    pub fn reload(
        &mut self,
        state: &mut State,
        cx: &mut Context<'_>,
        change: impl FnOnce(&mut Rules),
    ) {
        match self {
            Self::Local(_) => {
                let mut rules = state.rules().clone();
                change(&mut rules);
                state.begin(cx);
                state.set_rules(cx, rules);
            }
            Self::Replicated(replica) => replica.share_reloaded(change),
        }
    }

    /// Nothing is given up on before `held_until`.
    #[inline]
    pub fn next_deadline(&self, held_until: u64) -> Option<u64> {
        self.replica()?.next_deadline(held_until)
    }

    pub fn tick(&mut self, state: &State, now: Now, held_until: u64) {
        if let Self::Replicated(replica) = self {
            replica.tick(state, now.clock, held_until);
        }
    }

    /// Whether this broker must give up its connections and its proposals, and then join again.
    pub fn must_fence(&self, clock: u64) -> bool {
        self.replica().is_some_and(|it| it.must_fence(clock))
    }

    /// Tells the others that this broker has gone, so that they need not wait for its silence.
    pub fn leave(&mut self) {
        if let Self::Replicated(replica) = self {
            replica.leave();
        }
    }
}
