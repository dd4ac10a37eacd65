//! Copies of a node's folder in the object store, and trimming the stream below them.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use async_nats::jetstream::object_store::{ObjectInfo, ObjectMetadata, ObjectStore};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::bucket::snapshot_name;
use super::charter::{Charter, Stored};
use super::folder::Contents;
use super::joining::Extent;
use super::{DataFolder, Fault, Relation, Stream};
use crate::broker::Fingerprint;
use crate::log::{self, Snapshot, TransferError};

const CHUNK_BYTES: usize = 512 << 10;
/// Long enough for the store to elect another leader.
const STALL: Duration = Duration::from_secs(15);

impl Stream {
    /// Halves the stream if it has outgrown its size, after a snapshot if that takes one.
    ///
    /// `rank` is this node's place among the living. Each waits for the stream to grow further than
    /// the one before it does, so that the first does the work unless it cannot.
    pub async fn trim(&self, rank: u64, folder: &Arc<DataFolder>) -> Result<(), Fault> {
        let extent = self.extent().await?;
        let is_over = |size: u64| extent.bytes > size.saturating_mul(1 + rank);
        if !is_over(self.engine.settings.stream_size) {
            return Ok(());
        }
        let (mut snapshot, charter) = self.current_snapshot().await?;
        // Otherwise a large folder would be copied again and again for a little traffic.
        if !is_over(2 * snapshot.bytes) {
            return Ok(());
        }
        // The newer half stays, for nodes that are a little behind.
        let middle = extent.sequences.start.midpoint(extent.sequences.end);
        if snapshot.sequence < middle || !self.goes_on_from(&extent, &snapshot).await? {
            snapshot = self.store_snapshot(charter, folder).await?;
        }
        self.engine.remove_old_snapshots(&snapshot).await?;
        // The snapshot's last entry stays too, to be compared with it.
        (self
            .engine
            .purge(self.name(), middle.min(snapshot.sequence)))
        .await
    }

    /// Replaces a snapshot whose past the stream has lost, since no node could start from it.
    pub async fn mend_snapshot(&self, folder: &Arc<DataFolder>) -> Result<(), Fault> {
        let (snapshot, charter) = self.current_snapshot().await?;
        if !self.goes_on_from(&self.extent().await?, &snapshot).await? {
            tracing::warn!("the stream does not go on from the snapshot, which this node replaces");
            self.store_snapshot(charter, folder).await?;
        }
        Ok(())
    }

    async fn current_snapshot(&self) -> Result<(Stored, Charter), Fault> {
        let charter = self.engine.read_charter().await?;
        let charter = charter.filter(|charter| charter.id() == self.id);
        let found = charter.and_then(|it| Some((it.snapshot.clone()?, it)));
        found.ok_or_else(|| Fault::passing("the object store has lost the charter"))
    }

    /// Whether a node that restores the snapshot can read on from there.
    pub(super) async fn goes_on_from(
        &self,
        extent: &Extent,
        snapshot: &Stored,
    ) -> Result<bool, Fault> {
        match self.compare(extent, &snapshot.past()).await {
            Ok(relation) => Ok(relation == Relation::Continued),
            Err(Fault::Mismatch(_)) => Ok(false),
            Err(fault) => Err(fault),
        }
    }

    /// Makes a copy of the folder the current snapshot, unless `charter` is out of date by then.
    pub(super) async fn store_snapshot(
        &self,
        mut charter: Charter,
        folder: &Arc<DataFolder>,
    ) -> Result<Stored, Fault> {
        let (snapshot, past) = folder.with(take_snapshot).await?;
        let (sequence, extent) = (past.sequence, self.extent().await?);
        if self.compare(&extent, &past).await? == Relation::Trimmed {
            return Err(Fault::passing("this node is behind the stream's start"));
        }
        if let Some(current) = charter
            .snapshot
            .as_ref()
            .filter(|it| it.sequence >= sequence)
            && self.goes_on_from(&extent, current).await?
        {
            return Err(Fault::passing("this node is behind the current snapshot"));
        }
        let store = self.engine.describe(&self.engine.store_stream()).await?;
        let starts_at = store.map_or(0, |store| store.state.last_sequence + 1);
        let object = snapshot_name(sequence);
        let info = match self.upload(&object, snapshot, folder).await {
            Ok(info) => info,
            Err(fault) => {
                let _tried_again_next_time = self.engine.remove_stray_chunks(charter).await;
                return Err(fault);
            }
        };
        let bytes = info.size as u64;
        let stored = Stored {
            object,
            chunks: info.nuid,
            sequence,
            fingerprint: Some(past),
            bytes,
            starts_at,
        };
        charter.snapshot = Some(stored.clone());
        self.engine.write_charter(&mut charter).await?;
        tracing::info!(sequence, bytes, "stored a snapshot");
        Ok(stored)
    }

    async fn upload(
        &self,
        object: &str,
        snapshot: Snapshot,
        folder: &Arc<DataFolder>,
    ) -> Result<ObjectInfo, Fault> {
        let chunk_bytes = CHUNK_BYTES.min(self.engine.max_entry_bytes());
        let metadata = ObjectMetadata {
            name: object.to_owned(),
            chunk_size: Some(chunk_bytes),
            ..ObjectMetadata::default()
        };
        let store = self.store().await?;
        let (mut near, mut far) = pipe(chunk_bytes);
        let export = folder.with(move |_| Ok(snapshot.export(&mut far)?));
        let put = async { store.put(metadata, &mut near).await.map_err(interrupted) };
        let ((), info) = tokio::try_join!(export, put)?;
        Ok(info)
    }

    /// Replaces what the folder holds.
    pub(super) async fn restore(
        &self,
        snapshot: &Stored,
        folder: &Arc<DataFolder>,
    ) -> Result<(), Fault> {
        let Stored {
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
            (Err(Fault::Passing(_)), Err(cause)) => Err(interrupted(cause)),
            (imported, _) => imported,
        }
    }

    async fn store(&self) -> Result<ObjectStore, Fault> {
        let store = self.engine.jetstream.get_object_store(self.name());
        store.await.map_err(interrupted)
    }
}

fn take_snapshot(folder: &DataFolder) -> Result<(Snapshot, Fingerprint), Fault> {
    let snapshot = Snapshot::take(folder.disk.clone())?;
    match Contents::of(&snapshot)? {
        Contents::Node(_, past) => Ok((snapshot, past)),
        _ => Err(Fault::passing(
            "the data folder is damaged: restart this node, which then restores it",
        )),
    }
}

fn interrupted(cause: impl std::fmt::Display) -> Fault {
    Fault::Passing(format!("a snapshot's transfer broke off ({cause})"))
}

impl From<TransferError> for Fault {
    fn from(error: TransferError) -> Self {
        match error {
            TransferError::Interrupted(_) => Self::passing(error),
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
