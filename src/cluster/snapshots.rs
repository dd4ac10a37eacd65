//! Copies of a node's folder in the object store, and trimming the stream below them.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use async_nats::jetstream::object_store::{ObjectInfo, ObjectMetadata, ObjectStore};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::charter::{Charter, Stored};
use super::folder::Contents;
use super::joining::random;
use super::{DataFolder, Fault, Stream};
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
        let charter = self.engine.read_charter().await?;
        let charter = charter.filter(|charter| charter.id() == self.id);
        let Some((mut snapshot, charter)) = charter.and_then(|it| Some((it.snapshot.clone()?, it)))
        else {
            return Err(Fault::passing("the object store has lost the charter"));
        };
        // Otherwise a large folder would be copied again and again for a little traffic.
        if !is_over(2 * snapshot.bytes) {
            return Ok(());
        }
        // The newer half stays, for nodes that are a little behind.
        let middle = extent.sequences.start.midpoint(extent.sequences.end);
        if snapshot.sequence + 1 < middle {
            snapshot = self.store_snapshot(charter, folder).await?;
        }
        let store = self.engine.store_stream();
        self.engine.purge(&store, snapshot.starts_at).await?;
        (self
            .engine
            .purge(self.name(), middle.min(snapshot.sequence + 1)))
        .await
    }

    /// Makes a copy of the folder the current snapshot, unless `charter` is out of date by then.
    pub(super) async fn store_snapshot(
        &self,
        mut charter: Charter,
        folder: &Arc<DataFolder>,
    ) -> Result<Stored, Fault> {
        let (snapshot, sequence) = folder.with(take_snapshot).await?;
        if (charter.snapshot.as_ref()).is_some_and(|current| current.sequence >= sequence) {
            return Err(Fault::passing("this node is behind the current snapshot"));
        }
        let store = self.engine.describe(&self.engine.store_stream()).await?;
        let starts_at = store.map_or(0, |store| store.state.last_sequence + 1);
        let object = format!("snapshot-{sequence}-{:016x}", random());
        let info = match self.upload(&object, snapshot, folder).await {
            Ok(info) => info,
            Err(fault) => {
                let _tried_again_next_time = self.remove_stray_chunks(charter).await;
                return Err(fault);
            }
        };
        let bytes = info.size as u64;
        let stored = Stored {
            object,
            chunks: info.nuid,
            sequence,
            bytes,
            starts_at,
        };
        charter.snapshot = Some(stored.clone());
        self.engine.write_charter(&mut charter).await?;
        tracing::info!(sequence, bytes, "stored a snapshot");
        Ok(stored)
    }

    /// An upload that broke off leaves them. The next success would remove them, if there is room for it.
    async fn remove_stray_chunks(&self, mut charter: Charter) -> Result<(), Fault> {
        // After this, no upload that is under way can become current, so its chunks may go too.
        self.engine.write_charter(&mut charter).await?;
        let (store, prefix) = (self.engine.store_stream(), format!("$O.{}.C.", self.name()));
        let request = json!({ "subjects_filter": format!("{prefix}>") });
        let info = (self.engine).try_call::<Value>(format!("STREAM.INFO.{store}"), &request, None);
        let info = info.await?.unwrap_or_default();
        let current = (charter.snapshot.as_ref()).map(|it| format!("{prefix}{}", it.chunks));
        for (subject, _) in info["state"]["subjects"].as_object().into_iter().flatten() {
            if Some(subject) != current.as_ref() && *subject != self.engine.charter_subject() {
                let request = json!({ "filter": subject, "seq": charter.revision });
                (self.engine.call(format!("STREAM.PURGE.{store}"), &request)).await?;
            }
        }
        Ok(())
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

fn take_snapshot(folder: &DataFolder) -> Result<(Snapshot, u64), Fault> {
    let snapshot = Snapshot::take(folder.disk.clone())?;
    match Contents::of(&snapshot)? {
        Contents::Node(binding) => Ok((snapshot, binding.sequence)),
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
