//! Bridges: a task for each `[[bridge]]`, which carries messages between the core and a peer.
//!
//! The core says what a bridge is owed. [`sender`] is the one retry loop, and [`receiver`] stores
//! what comes back. Neither does I/O: that is left to a [`Target`] for each kind of peer.

mod batch;
mod http;
mod inbox;
mod link;
mod mqtt;
mod pace;
mod parcel;
mod postgres;
pub mod receiver;
pub mod sender;
mod supervisor;
mod suspects;
mod target;

use std::sync::Arc;
use std::time::Duration;

pub use inbox::Inbox;
pub use link::BridgeLink;
pub use parcel::Parcel;

pub use supervisor::{BridgeSettings, Supervisor};
pub use target::{LinkFault, PeerMemory, Target, Verdict};

use self::mqtt::MqttTarget;
use crate::broker::{BridgeRules, BridgeRun};
use crate::config::{BridgeConfig, TargetConfig};
use crate::runtime::Runtime;
use http::HttpTarget;
use postgres::PostgresTarget;

/// How often a node looks whether a bridge has fallen to it, or has been taken from it.
const CLAIM_INTERVAL: Duration = Duration::from_millis(250);

async fn run_bridge(runtime: Runtime, config: Arc<BridgeConfig>) {
    match &config.target {
        TargetConfig::Mqtt(mqtt) => {
            let target = MqttTarget::new(&config, mqtt);
            run_target(runtime, config.clone(), target).await;
        }
        TargetConfig::Postgres { table } => {
            let target = PostgresTarget::new(config.clone(), table.clone());
            run_target(runtime, config, target).await
        }
        TargetConfig::Http { headers } => {
            let target = HttpTarget::new(config.clone(), headers.clone());
            run_target(runtime, config, target).await
        }
    }
}

/// Runs a bridge whenever it falls to this broker, which for a lone one is always.
async fn run_target(runtime: Runtime, config: Arc<BridgeConfig>, mut target: impl Target) {
    let rules = BridgeRules::of(&config);
    loop {
        let run = await_claim(&runtime, &rules, |it| it).await;
        let mut link = BridgeLink::new(runtime.clone(), config.clone(), run);
        tokio::select! {
            biased;
            () = await_claim(&runtime, &rules, |it| (it != Some(run)).then_some(())) => {}
            () = link.carry(&mut target) => {}
        }
    }
}

/// Looks at the right to run a bridge at intervals, until `judge` finds what it waits for.
async fn await_claim<T>(
    runtime: &Runtime,
    rules: &BridgeRules,
    judge: impl Fn(Option<BridgeRun>) -> Option<T>,
) -> T {
    loop {
        if let Some(found) = judge(runtime.with_core(|core| core.claim_bridge(rules)).flatten()) {
            return found;
        }
        tokio::time::sleep(CLAIM_INTERVAL).await;
    }
}
