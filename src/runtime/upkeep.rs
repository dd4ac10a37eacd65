//! Which node trims the stream and replaces the snapshot, and when.
//!
//! The node that stored the last snapshot goes first, since NATS has most of its files. The others
//! follow by name, each after a longer wait, and so step in if it cannot.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::sleep;

use super::Runtime;
use super::stream_erasure::StreamErasure;
use crate::broker::ClusterStatus;
use crate::cluster::{DataFolder, EntryStream, Fault, SnapshotStatus};

const INTERVAL: Duration = Duration::from_secs(1);
const RETRY_AFTER: Duration = Duration::from_secs(10);
/// How often the cluster metadata is read.
const LOOK_INTERVAL: Duration = Duration::from_secs(3);
/// How much longer than the one before it a node waits, when NATS is full or damaged.
const STEP_IN_AFTER: Duration = Duration::from_secs(5);
/// A node that has been silent for this long is passed over.
const ABSENT_AFTER_MS: u64 = 5_000;

#[derive(Default)]
struct Upkeep {
    /// How many checks had been requested when the snapshot was last compared with the stream.
    compared_at: Option<u64>,
    looked: Option<(Instant, SnapshotStatus)>,
    damaged_since: Option<Instant>,
    erasure: StreamErasure,
}

impl Runtime {
    pub(super) async fn keep_up(
        &self,
        stream: &EntryStream,
        folder: &Arc<DataFolder>,
    ) -> Infallible {
        let mut upkeep = Upkeep::default();
        loop {
            sleep(INTERVAL).await;
            if let Err(fault) = upkeep.tend(self, stream, folder).await {
                tracing::warn!(cause = ?fault.to_string(), "trimming the stream is put off");
                sleep(RETRY_AFTER).await;
            }
        }
    }
}

/// How many nodes go before this one.
fn rank(cluster: &ClusterStatus, uploader: &str) -> u32 {
    // To a node that is no member, all are silent.
    let nodes = cluster.nodes.iter();
    let present =
        nodes.filter(|it| it.is_self || !cluster.is_member || it.silent_ms < ABSENT_AFTER_MS);
    let mut nodes = Vec::from_iter(present);
    nodes.sort_by_key(|it| *it.name != *uploader);
    nodes.iter().take_while(|it| !it.is_self).count() as u32
}

impl Upkeep {
    async fn tend(
        &mut self,
        runtime: &Runtime,
        stream: &EntryStream,
        folder: &Arc<DataFolder>,
    ) -> Result<(), Fault> {
        let cluster = runtime.lock().core.cluster_status().unwrap_or_default();
        let health = &runtime.0.health;
        // A node cannot stay a member while NATS is full, and must make room all the same.
        if stream.needs_check() || !(cluster.is_member || health.read().is_full) {
            return Ok(());
        }
        let (looked_at, snapshot) = match self.looked.take() {
            Some((at, snapshot)) if at.elapsed() < LOOK_INTERVAL => (at, snapshot),
            _ => {
                // This takes a lock of the log's, and the task that waits here also applies entries.
                let reader = runtime
                    .reader()
                    .ok_or(Fault::fatal("the data folder is closed"))?;
                let bytes = folder.with(move |_| Ok(reader.usage().total_bytes)).await?;
                (
                    Instant::now(),
                    stream.snapshot_status(cluster.sequence, bytes).await?,
                )
            }
        };
        let rank = rank(&cluster, &snapshot.node);
        let is_due = |lasted: Duration| lasted >= STEP_IN_AFTER * rank;
        if health.take_refusals().is_some_and(is_due) {
            return stream.halve(folder).await;
        } else if !cluster.is_member {
            return Ok(());
        }
        self.damaged_since =
            (snapshot.needs_repair).then(|| self.damaged_since.unwrap_or(looked_at));
        let checks = Some(stream.checks_requested());
        if self.damaged_since.is_some_and(|it| is_due(it.elapsed()))
            || self.compared_at != checks && !snapshot.needs_repair
        {
            stream.repair_snapshot(folder).await?;
            self.compared_at = checks;
        } else if snapshot.is_bloated && rank == 0 {
            stream.renew_snapshot(folder).await?;
        } else {
            self.looked = Some((looked_at, snapshot));
        }
        stream.trim(rank.into(), folder).await?;
        self.erasure.tend(runtime, stream, folder, rank).await
    }
}
