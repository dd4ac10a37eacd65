//! Building the core again from what the log holds.

use std::sync::Arc;

use super::Core;
use super::delivery::Delivery;
use super::order::{self, ClusterState, Order, Replica, Settings};
use super::state::{Restorer, Rules, State, View};
use crate::auth::Policy;
use crate::config::Config;
use crate::log::codec::Malformed;
use crate::log::{Journal, Recovered};
use crate::store::Now;

pub struct Recovery {
    restorer: Restorer,
    cluster: ClusterState,
    /// This broker's own settings, since the log may hold a cluster's.
    settings: Settings,
    seed: u64,
}

impl Recovery {
    /// `seed` should be random.
    pub fn new(config: &Config, policy: Arc<Policy>, seed: u64) -> Self {
        Self {
            restorer: Restorer::new(Rules::new(config, policy.clone()), order::LOCAL),
            cluster: ClusterState::default(),
            settings: Settings::new(config, policy),
            seed,
        }
    }

    pub fn visit(&mut self, entry: Recovered<'_>) -> Result<(), Malformed> {
        match self.cluster.restore(&mut self.restorer, &entry)? {
            true => Ok(()),
            false => self.restorer.visit(entry),
        }
    }

    /// Makes a lone broker's core, ready for clients. A folder that has a binding is left as it is.
    pub fn finish(self, mut journal: Journal, wall: u64) -> Core {
        let (state, orphans) = self.restorer.finish(&mut journal);
        let now = self.cluster.time_at_start(&state, &journal, wall);
        let order = Order::Local(self.cluster.binding);
        let mut core = assemble(state, order, journal, now, self.settings.rules, self.seed);
        if core.binding().is_none() {
            let (_, state, mut cx) = core.ordering();
            state.restart(&mut cx, orphans);
            core.exchange();
            // No client may find what expired during the downtime.
            while core.next_deadline().is_some_and(|at| at <= now.clock) {
                core.tick();
            }
        }
        core
    }

    /// Makes the core of the cluster's node with this name. It serves clients once it has joined.
    pub fn finish_as_replica(self, mut journal: Journal, wall: u64, node: &str) -> Core {
        let (mut state, _) = self.restorer.finish(&mut journal);
        let (now, rules) = (
            self.cluster.time_at_start(&state, &journal, wall),
            self.settings.rules.clone(),
        );
        let replica = Replica::new(&mut state, self.cluster, node, self.seed, self.settings);
        assemble(
            state,
            Order::Replicated(replica.into()),
            journal,
            now,
            rules,
            self.seed,
        )
    }
}

fn assemble(state: State, order: Order, journal: Journal, now: Now, own: Rules, seed: u64) -> Core {
    let (view, role) = (View::new(&state, &journal, now), order.role(now.clock));
    let delivery = Delivery::new(
        &view,
        own.limits,
        own.policy,
        seed,
        role,
        order.durability(),
    );
    Core {
        state,
        delivery,
        order,
        journal,
        now,
        clock_lead: 0,
        is_drafting: false,
    }
}
