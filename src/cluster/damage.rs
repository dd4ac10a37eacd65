//! Getting past entries that the stream has lost from its middle.
//!
//! JetStream starts with a damaged block, and its consumers pass over the hole. A node that needs
//! those entries says so in the cluster metadata. One that has applied them then stores a snapshot,
//! which the first restores.

use std::time::Duration;

use tokio::time::sleep;

use super::fault::Retry;
use super::{EntryStream, Fault};

const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// After this many looks the stream is read again, since another replica may have the entries.
const LOOKS: usize = 30;

pub(super) enum Detour {
    Entry(Vec<u8>),
    /// Only a snapshot leads on from here.
    Snapshot,
    None,
}

impl EntryStream {
    /// Finds a way to the entry after `applied`, which a consumer has passed over, as it has all up to
    /// `last_missing`.
    pub(super) async fn find_passage(
        &self,
        applied: u64,
        last_missing: u64,
    ) -> Result<Detour, Fault> {
        let mut retry = Retry::default();
        loop {
            match self.try_passage(applied, last_missing).await {
                Ok(passage) => return Ok(passage),
                Err(fault) => retry.back_off(fault).await?,
            }
        }
    }

    async fn try_passage(&self, applied: u64, last_missing: u64) -> Result<Detour, Fault> {
        if let Some(entry) = self.nats.read_at(self.name(), applied + 1).await? {
            return Ok(Detour::Entry(entry));
        }
        let extent = self.extent().await?;
        if !self.continues(&extent, applied)? {
            return Ok(Detour::Snapshot);
        } else if !extent.sequences.contains(&last_missing) {
            // The consumer read a tail that the stream has lost since.
            return Ok(Detour::None);
        }
        if self.nats.health.set_damaged(true) {
            tracing::error!(
                first = applied + 1,
                last = last_missing,
                "the stream is damaged, and lacks entries that this node needs. It waits for a node \
                 that has applied them to store a snapshot. If none has, they are lost: run `caddis \
                 data detach` on the folder that got furthest, and found a new cluster from it"
            );
        }
        for _ in 0..LOOKS {
            let (snapshot, mut metadata) = self.current_snapshot().await?;
            if metadata.missing < last_missing {
                metadata.missing = last_missing;
                self.nats.write_metadata(&mut metadata).await?;
            }
            if snapshot.sequence >= metadata.missing {
                return Ok(Detour::Snapshot);
            }
            sleep(LOOK_INTERVAL).await;
        }
        Ok(Detour::None)
    }
}
