//! Runs a bridge's sender on whichever node has the right to, as the bridge's task does.

use std::collections::BTreeMap;

use crate::bridge::LinkFault;
use crate::bridge::sender::Sender;
use crate::broker::tests::rig::Rig;
use crate::broker::{BridgeRules, BridgeRun};
use crate::config::BridgeConfig;
use crate::runtime::Attempt;

/// `L` is a connection to the peer, and its default is none.
pub struct Driver<L> {
    pub config: BridgeConfig,
    pub max_rate: Option<u32>,
    rules: BridgeRules,
    nodes: BTreeMap<usize, NodeTask<L>>,
}

struct NodeTask<L> {
    /// Names the process, which the task ends with.
    process: u64,
    /// When it last asked for the bridge.
    claimed_at: Option<u64>,
    running: Option<Running<L>>,
}

pub struct Running<L> {
    pub run: BridgeRun,
    pub sender: Sender,
    pub link: L,
    retry_at: u64,
}

impl<L: Default> Driver<L> {
    pub fn new(config: &BridgeConfig) -> Self {
        Self {
            config: config.clone(),
            max_rate: None,
            rules: BridgeRules::of(config),
            nodes: BTreeMap::new(),
        }
    }

    /// The bridge as it runs on a node, if it does.
    pub fn on(&mut self, node: usize, rig: &mut Rig) -> Option<&mut Running<L>> {
        let process = rig.starts;
        let core = rig.is_active().then(|| rig.core())?;
        if self.nodes.get(&node).is_none_or(|it| it.process != process) {
            let task = NodeTask {
                process,
                claimed_at: None,
                running: None,
            };
            self.nodes.insert(node, task);
        }
        let (task, clock) = (self.nodes.get_mut(&node)?, core.now().clock);
        task.running.take_if(|it| !core.is_running(it.run));
        if task.running.is_none() && task.claimed_at.is_none_or(|at| at + 250 <= clock) {
            task.claimed_at = Some(clock);
            let (name, rules) = (&self.config.name, &self.config.out);
            task.running = core.claim_bridge(&self.rules).map(|run| Running {
                run,
                sender: Sender::new(run, name, rules, self.max_rate, process),
                link: L::default(),
                retry_at: 0,
            });
        }
        task.running.as_mut()
    }
}

impl<L: Default> Running<L> {
    pub fn may_connect(&mut self, rig: &mut Rig) -> bool {
        let core = rig.core();
        core.now().clock >= self.retry_at && matches!(self.sender.prepare(core), Attempt::Done(()))
    }

    pub fn fail(&mut self, rig: &mut Rig, fault: &LinkFault) {
        self.link = L::default();
        self.retry_at = rig.core().now().clock + self.sender.disconnected(rig.core(), fault);
    }
}
