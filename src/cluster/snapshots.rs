//! When to take a snapshot, and trimming the stream below it.

use std::sync::Arc;

use super::joining::Extent;
use super::metadata::{Metadata, StoredSnapshot};
use super::upload::FolderCopy;
use super::{Continuity, DataFolder, EntryStream, Fault};

/// A snapshot is not replaced to save less than this.
const WORTH_SAVING_BYTES: u64 = 4 << 20;

/// What the nodes need to know of the current snapshot, to share out the work on it.
pub struct SnapshotStatus {
    /// The node that stored it, and so has the most of its files.
    pub node: String,
    /// Whether a node has found it or the stream damaged, and this one can replace it.
    pub needs_repair: bool,
    /// Whether it is over a quarter larger than this node's folder.
    pub is_bloated: bool,
}

impl EntryStream {
    /// `applied` and `folder_bytes` say how far this node is, and how large its folder.
    pub async fn snapshot_status(
        &self,
        applied: u64,
        folder_bytes: u64,
    ) -> Result<SnapshotStatus, Fault> {
        let (snapshot, metadata) = self.current_snapshot().await?;
        Ok(SnapshotStatus {
            needs_repair: metadata.needs_repair() && metadata.missing <= applied,
            is_bloated: snapshot.bytes > folder_bytes + (folder_bytes / 4).max(WORTH_SAVING_BYTES),
            node: snapshot.node,
        })
    }

    /// Halves the stream if it has outgrown its size.
    ///
    /// `rank` is this node's place among the live nodes. Each waits for the stream to grow further
    /// than the one before it does, so that the first does the work unless it cannot.
    pub async fn trim(&self, rank: u64, folder: &Arc<DataFolder>) -> Result<(), Fault> {
        let bytes = self.extent().await?.bytes;
        let is_over = |size: u64| bytes > size.saturating_mul(1 + rank);
        if !is_over(self.nats.settings.stream_size) {
            return Ok(());
        }
        // Without this rule, a large state would be copied again and again for a little traffic.
        match is_over(2 * self.current_snapshot().await?.0.unfinished_bytes) {
            true => self.halve(folder).await,
            false => Ok(()),
        }
    }

    /// Removes the stream's older half, taking a snapshot first if one is needed.
    pub async fn halve(&self, folder: &Arc<DataFolder>) -> Result<(), Fault> {
        let extent = self.extent().await?;
        let (snapshot, metadata) = self.current_snapshot().await?;
        // The newer half stays, for nodes that are a little behind.
        let middle = extent.sequences.start.midpoint(extent.sequences.end);
        // The snapshot's last entry stays too, to be compared with it.
        let purge = |to: u64| self.nats.purge(self.name(), None, middle.min(to));
        if self.goes_on_from(&extent, &snapshot).await? {
            // This comes first, since a new snapshot may need the room.
            purge(snapshot.sequence).await?;
            if snapshot.sequence >= middle {
                return Ok(());
            }
        }
        purge(self.store_snapshot(metadata, folder).await?.sequence).await
    }

    /// Replaces a snapshot that some node could not start from.
    pub async fn repair_snapshot(&self, folder: &Arc<DataFolder>) -> Result<(), Fault> {
        let (snapshot, metadata) = self.current_snapshot().await?;
        if metadata.needs_repair() {
            tracing::warn!(
                "a node has found damage in NATS, so this node stores a snapshot past it"
            );
        } else if !self.goes_on_from(&self.extent().await?, &snapshot).await? {
            tracing::warn!("the stream does not go on from the snapshot, which this node replaces");
        } else {
            return Ok(());
        }
        self.store_snapshot(metadata, folder).await.map(drop)
    }

    /// Replaces the snapshot with one of the folder as it is now.
    pub async fn renew_snapshot(&self, folder: &Arc<DataFolder>) -> Result<(), Fault> {
        let (_, metadata) = self.current_snapshot().await?;
        self.store_snapshot(metadata, folder).await.map(drop)
    }

    pub(super) async fn current_snapshot(&self) -> Result<(StoredSnapshot, Metadata), Fault> {
        let metadata = self.nats.read_metadata().await?;
        let metadata = metadata.filter(|metadata| metadata.id() == self.id);
        let found = metadata.and_then(|it| Some((it.snapshot.clone()?, it)));
        found.ok_or_else(|| Fault::transient("the object store has lost the charter"))
    }

    /// Whether a node that restores the snapshot can read on from there.
    pub(super) async fn goes_on_from(
        &self,
        extent: &Extent,
        snapshot: &StoredSnapshot,
    ) -> Result<bool, Fault> {
        match self.compare(extent, &snapshot.prefix()).await {
            Ok(relation) => Ok(relation == Continuity::Continued),
            Err(Fault::Mismatch(_) | Fault::Incomparable) => Ok(false),
            Err(fault) => Err(fault),
        }
    }

    /// Makes a copy of the folder the current snapshot, unless `metadata` is out of date by then.
    pub(super) async fn store_snapshot(
        &self,
        mut metadata: Metadata,
        folder: &Arc<DataFolder>,
    ) -> Result<StoredSnapshot, Fault> {
        let copy = folder.copy().await?;
        self.check_is_newer(&copy, &metadata).await?;
        self.upload(&mut metadata, &copy, 0, folder).await
    }

    /// Fails unless the stream goes on from the copy, and from no snapshot that is further.
    pub(super) async fn check_is_newer(
        &self,
        copy: &FolderCopy,
        metadata: &Metadata,
    ) -> Result<(), Fault> {
        let extent = self.extent().await?;
        if self.compare(&extent, &copy.prefix).await? == Continuity::Trimmed {
            return Err(Fault::transient("this node is behind the stream's start"));
        }
        if let Some(current) = &metadata.snapshot
            && current.sequence > copy.prefix.sequence
            && self.goes_on_from(&extent, current).await?
        {
            return Err(Fault::transient("this node is behind the current snapshot"));
        }
        Ok(())
    }
}
