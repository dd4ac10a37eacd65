//! Copies of a node's folder in the object store, and trimming the stream below them.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use async_nats::jetstream::object_store::{ObjectInfo, ObjectMetadata, ObjectStore};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::bucket::snapshot_name;
use super::folder::Contents;
use super::joining::Extent;
use super::metadata::{Metadata, StoredSnapshot};
use super::{Continuity, DataFolder, EntryStream, Fault};
use crate::broker::Fingerprint;
use crate::log::{self, ErasureRows, Snapshot, TransferError};

const CHUNK_BYTES: usize = 512 << 10;
/// How long a transfer may stall, which is enough for the store to elect another leader.
const STALL: Duration = Duration::from_secs(15);

impl EntryStream {
    /// Halves the stream if it has outgrown its size, taking a snapshot first if one is needed.
    ///
    /// `rank` is this node's place among the live nodes. Each waits for the stream to grow further
    /// than the one before it does, so that the first does the work unless it cannot.
    pub async fn trim(&self, rank: u64, folder: &Arc<DataFolder>) -> Result<(), Fault> {
        let extent = self.extent().await?;
        let is_over = |size: u64| extent.bytes > size.saturating_mul(1 + rank);
        if !is_over(self.nats.settings.stream_size) {
            return Ok(());
        }
        let (mut snapshot, metadata) = self.current_snapshot().await?;
        // Without this rule, a large folder would be copied again and again for a little traffic.
        if !is_over(2 * snapshot.bytes) {
            return Ok(());
        }
        // The newer half stays, for nodes that are a little behind.
        let middle = extent.sequences.start.midpoint(extent.sequences.end);
        if snapshot.sequence < middle || !self.goes_on_from(&extent, &snapshot).await? {
            snapshot = self.store_snapshot(metadata, folder).await?;
        }
        self.nats.remove_old_snapshots(&snapshot).await?;
        // The snapshot's last entry stays too, to be compared with it.
        (self
            .nats
            .purge(self.name(), None, middle.min(snapshot.sequence)))
        .await
    }

    /// Replaces a snapshot whose entries the stream has lost, since no node could start from it.
    pub async fn repair_snapshot(&self, folder: &Arc<DataFolder>) -> Result<(), Fault> {
        let (snapshot, metadata) = self.current_snapshot().await?;
        if !self.goes_on_from(&self.extent().await?, &snapshot).await? {
            tracing::warn!("the stream does not go on from the snapshot, which this node replaces");
            self.store_snapshot(metadata, folder).await?;
        }
        Ok(())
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
            Err(Fault::Mismatch(_)) => Ok(false),
            Err(fault) => Err(fault),
        }
    }

    /// Makes a copy of the folder the current snapshot, unless `metadata` is out of date by then.
    pub(super) async fn store_snapshot(
        &self,
        metadata: Metadata,
        folder: &Arc<DataFolder>,
    ) -> Result<StoredSnapshot, Fault> {
        self.store_copy(metadata, folder.copy().await?, folder)
            .await
    }

    pub(super) async fn store_copy(
        &self,
        mut metadata: Metadata,
        FolderCopy {
            snapshot,
            prefix,
            wiped,
        }: FolderCopy,
        folder: &Arc<DataFolder>,
    ) -> Result<StoredSnapshot, Fault> {
        let (sequence, extent) = (prefix.sequence, self.extent().await?);
        if self.compare(&extent, &prefix).await? == Continuity::Trimmed {
            return Err(Fault::transient("this node is behind the stream's start"));
        }
        if let Some(current) = metadata
            .snapshot
            .as_ref()
            .filter(|it| it.sequence >= sequence)
            && self.goes_on_from(&extent, current).await?
        {
            return Err(Fault::transient("this node is behind the current snapshot"));
        }
        let store = self.nats.describe(&self.nats.store_stream()).await?;
        let starts_at = store.map_or(0, |store| store.state.last_sequence + 1);
        let object = snapshot_name(sequence);
        let info = match self.upload(&object, snapshot, folder).await {
            Ok(info) => info,
            Err(fault) => {
                let _tried_again_next_time = self.nats.remove_stray_chunks(metadata).await;
                return Err(fault);
            }
        };
        let bytes = info.size as u64;
        let stored = StoredSnapshot {
            object,
            chunks: info.nuid,
            sequence,
            fingerprint: Some(prefix),
            bytes,
            starts_at,
        };
        metadata.snapshot = Some(stored.clone());
        // A node that has yet to wipe its folder puts erased bytes back.
        metadata.erased = metadata.erased.min(wiped);
        self.nats.write_metadata(&mut metadata).await?;
        tracing::info!(sequence, bytes, "stored a snapshot");
        Ok(stored)
    }

    async fn upload(
        &self,
        object: &str,
        snapshot: Snapshot,
        folder: &Arc<DataFolder>,
    ) -> Result<ObjectInfo, Fault> {
        let chunk_bytes = CHUNK_BYTES.min(self.nats.max_entry_bytes());
        let object = ObjectMetadata {
            name: object.to_owned(),
            chunk_size: Some(chunk_bytes),
            ..ObjectMetadata::default()
        };
        let store = self.store().await?;
        let (mut near, mut far) = pipe(chunk_bytes);
        let export = folder.with(move |_| Ok(snapshot.export(&mut far)?));
        let put = async { store.put(object, &mut near).await.map_err(interrupted) };
        let ((), info) = tokio::try_join!(export, put)?;
        Ok(info)
    }

    /// Replaces what the folder holds with the snapshot.
    pub(super) async fn restore(
        &self,
        snapshot: &StoredSnapshot,
        folder: &Arc<DataFolder>,
    ) -> Result<(), Fault> {
        let StoredSnapshot {
            sequence, bytes, ..
        } = snapshot;
        let store = self.store().await?;
        let mut object = store.get(&snapshot.object).await.map_err(interrupted)?;
        tracing::info!(sequence, bytes, "restoring a snapshot");
        let (mut near, mut far) = pipe(CHUNK_BYTES);
        let import = folder.with(move |folder| Ok(log::import(folder.disk.clone(), &mut far)?));
        let download = async move {
            let mut chunk = vec![0; CHUNK_BYTES];
            loop {
                let len = timeout(STALL, object.read(&mut chunk)).await??;
                if len == 0 {
                    return io::Result::Ok(());
                }
                near.write_all(&chunk[..len]).await?;
            }
        };
        // Both run to their end, so that nothing still writes to the folder at the next try.
        match tokio::join!(import, download) {
            (Err(Fault::Transient(_)), Err(cause)) => Err(interrupted(cause)),
            (imported, _) => imported,
        }
    }

    async fn store(&self) -> Result<ObjectStore, Fault> {
        let store = self.nats.jetstream.get_object_store(self.name());
        store.await.map_err(interrupted)
    }
}

/// A node's folder as of one moment.
pub(super) struct FolderCopy {
    snapshot: Snapshot,
    pub prefix: Fingerprint,
    /// How many erasures have left nothing in it.
    pub wiped: u64,
}

impl DataFolder {
    pub(super) async fn copy(self: &Arc<Self>) -> Result<FolderCopy, Fault> {
        self.with(take_snapshot).await
    }
}

fn take_snapshot(folder: &DataFolder) -> Result<FolderCopy, Fault> {
    let snapshot = Snapshot::take(folder.disk.clone())?;
    let (mut erasures, mut is_readable) = (ErasureRows::default(), true);
    match Contents::visiting(&snapshot, |it| is_readable &= erasures.visit(it).is_ok())? {
        Contents::Node(_, prefix) if is_readable => Ok(FolderCopy {
            snapshot,
            prefix,
            wiped: erasures.finish().wiped(),
        }),
        _ => Err(Fault::transient(
            "the data folder is damaged: restart this node, which then restores it",
        )),
    }
}

fn interrupted(cause: impl std::fmt::Display) -> Fault {
    Fault::Transient(format!("a snapshot's transfer broke off ({cause})"))
}

impl From<TransferError> for Fault {
    fn from(error: TransferError) -> Self {
        match error {
            TransferError::Interrupted(_) => Self::transient(error),
            TransferError::Disk(_) | TransferError::Unreadable => Self::fatal(error),
        }
    }
}

/// Connects a task to a thread. Dropping either end ends the other's wait.
fn pipe(capacity: usize) -> (DuplexStream, BlockingEnd) {
    let (near, far) = tokio::io::duplex(capacity);
    (near, BlockingEnd(far, Handle::current()))
}

struct BlockingEnd(DuplexStream, Handle);

impl Read for BlockingEnd {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.1.block_on(self.0.read(buffer))
    }
}

impl Write for BlockingEnd {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.1.block_on(self.0.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
