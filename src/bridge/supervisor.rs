//! Starting, changing and stopping the bridges' tasks as the configuration says.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::{oneshot, watch};
use tokio::task::{JoinHandle, JoinSet};

use crate::broker::BridgeRules;
use crate::config::BridgeConfig;
use crate::runtime::Runtime;

/// The bridges run until it is stopped or dropped.
pub struct Supervisor {
    settings: BridgeSettings,
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

/// The `[[bridge]]` tables in force.
#[derive(Clone)]
pub struct BridgeSettings {
    runtime: Runtime,
    configured: watch::Sender<Vec<BridgeConfig>>,
}

impl BridgeSettings {
    /// Returns whether that has changed anything. A bridge that is as it was keeps its connection.
    pub fn replace(&self, bridges: Vec<BridgeConfig>) -> bool {
        let has_changed = *self.configured.borrow() != bridges;
        if has_changed {
            let rules = bridges.iter().map(BridgeRules::of).collect();
            self.runtime.lock().core.set_bridges(rules);
            self.configured.send_replace(bridges);
        }
        has_changed
    }
}

impl Supervisor {
    pub fn start(runtime: Runtime, bridges: Vec<BridgeConfig>) -> Self {
        let (configured, changes) = watch::channel(bridges);
        let (stop, stopped) = oneshot::channel();
        Self {
            task: tokio::spawn(supervise(runtime.clone(), changes, stopped)),
            settings: BridgeSettings {
                runtime,
                configured,
            },
            stop,
        }
    }

    pub fn settings(&self) -> BridgeSettings {
        self.settings.clone()
    }

    /// Ends every bridge, each with a last report of how far it has come.
    pub async fn stop(self) {
        drop(self.stop);
        let _a_panic_has_been_printed = self.task.await;
    }
}

async fn supervise(
    runtime: Runtime,
    mut configured: watch::Receiver<Vec<BridgeConfig>>,
    mut stopped: oneshot::Receiver<()>,
) {
    let mut running = BTreeMap::<String, (Arc<BridgeConfig>, JoinSet<()>)>::new();
    loop {
        let wanted = configured.borrow_and_update().clone();
        // A changed bridge's new task must not start until the old one has let go.
        let outdated = running.extract_if(.., |_, (config, _)| !wanted.contains(config));
        for (_, (_, mut task)) in Vec::from_iter(outdated) {
            task.shutdown().await;
        }
        for config in wanted.into_iter().map(Arc::new) {
            running.entry(config.name.clone()).or_insert_with(|| {
                let mut task = JoinSet::new();
                let (runtime, run) = (
                    runtime.clone(),
                    super::run_bridge(runtime.clone(), config.clone()),
                );
                task.spawn(async move { runtime.guard(run).await });
                (config, task)
            });
        }
        tokio::select! {
            Ok(()) = configured.changed() => {}
            _ = &mut stopped => break,
        }
    }
    for (_, mut task) in running.into_values() {
        task.shutdown().await;
    }
}
