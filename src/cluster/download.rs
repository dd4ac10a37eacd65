//! Replacing what a folder holds with the current snapshot.
//!
//! Files that the folder has already are kept. So a download that breaks off goes on where it was,
//! and one that a newer snapshot overtakes still comes to an end.

use std::io::{self, Read};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::fault::{Backoff, Streak};
use super::health::JoinProgress;
use super::metadata::{Metadata, StoredSnapshot};
use super::parts::{Part, PartError, PartList, PartReader, digest_of};
use super::{DataFolder, EntryStream, Fault};
use crate::log::{self, Import, TransferError};

/// How long the download of an object may stall, which is enough to elect another leader.
const STALL: Duration = Duration::from_secs(15);
/// A try may download much, so these pauses are far longer than those between looks at the metadata.
const DOWNLOADS: Backoff = Backoff {
    shortest: Duration::from_secs(2),
    longest: Duration::from_secs(300),
    divisor: 1,
};

/// When to download a damaged snapshot again. Another replica may have it whole, or NATS's store be
/// restored, and there may be no running node to replace it.
#[derive(Default)]
pub(super) struct DamageRetry {
    failures: Streak,
    due_at: Option<Instant>,
}

impl DamageRetry {
    /// Fails until the next try is due, unless the snapshot has been replaced.
    pub fn check_is_due(&mut self, metadata: &Metadata) -> Result<(), Fault> {
        if metadata.damaged_part.is_none() {
            *self = Self::default();
        }
        match self.due_at.is_none_or(|at| Instant::now() >= at) {
            true => Ok(()),
            false => Err(awaits_repair()),
        }
    }

    fn put_off(&mut self) {
        let now = Instant::now();
        self.due_at = Some(now + DOWNLOADS.pause(self.failures.extend(now)));
    }
}

fn awaits_repair() -> Fault {
    Fault::transient(
        "the snapshot is damaged, so a running node must make another. If no node can run, start \
         this one on a backup",
    )
}

impl EntryStream {
    /// Restores the snapshot of `metadata`.
    pub(super) async fn restore(
        &self,
        snapshot: &StoredSnapshot,
        metadata: &Metadata,
        folder: &Arc<DataFolder>,
        retry: &mut DamageRetry,
    ) -> Result<(), Fault> {
        tracing::info!(
            sequence = snapshot.sequence,
            bytes = snapshot.bytes,
            "restoring a snapshot"
        );
        let restored = match (&snapshot.list, &snapshot.object) {
            (Some(list), _) => self.download_parts(list, folder).await,
            (None, Some(object)) => self.restore_object(object, folder).await,
            (None, None) => Err(TransferError::Unreadable.into()),
        };
        match restored {
            Ok(()) => {
                self.nats.health.set_damaged(false);
                Ok(())
            }
            Err(PartError::Fault(fault)) => Err(fault),
            Err(PartError::Damaged(id)) => {
                // A second report would fail the upload of a node that is already making another.
                if metadata.damaged_part.is_none() {
                    // This fails if the part has gone because the snapshot has been replaced.
                    let damaged_part = Some(id);
                    let report = &mut Metadata {
                        damaged_part,
                        ..metadata.clone()
                    };
                    let replaced =
                        |_| Fault::transient("the snapshot has changed during its download");
                    self.nats.write_metadata(report).await.map_err(replaced)?;
                }
                if self.nats.health.set_damaged(true) {
                    tracing::error!("{}", awaits_repair());
                }
                retry.put_off();
                Err(awaits_repair())
            }
        }
    }

    async fn download_parts(&self, list: &Part, folder: &Arc<DataFolder>) -> Result<(), PartError> {
        let parts = self.nats.read_part_list(list).await?;
        let total = parts.values().map(|it| it.len).sum();
        let mut progress = JoinProgress::new("restoring the snapshot's bytes", total);
        self.nats.health.set_bytes_to_restore(total);
        let (import, lacking) = folder.with(move |folder| begin(folder, parts)).await?;
        let mut left: u64 = lacking.values().map(|it| it.len).sum();
        for (name, part) in lacking {
            let import = import.clone();
            let mut file = folder.with(move |_| Ok(import.create(&name)?)).await?;
            let mut reader = PartReader::new(&self.nats, &part);
            while let Some(chunk) = reader.next().await? {
                self.nats.health.set_bytes_to_restore(left);
                progress.note(left);
                left = left.saturating_sub(chunk.len() as u64);
                file = folder
                    .with(move |_| Ok(file.append(&chunk).map(|()| file)?))
                    .await?;
            }
            folder.with(move |_| Ok(file.finish()?)).await?;
        }
        folder.with(move |_| Ok(import.finish()?)).await?;
        self.nats.health.set_bytes_to_restore(0);
        Ok(())
    }

    /// A node of format 1 stored its folder as one object. The client's errors do not tell damage from
    /// a broken connection, so after a failure the object is read again as a part.
    async fn restore_object(&self, name: &str, folder: &Arc<DataFolder>) -> Result<(), PartError> {
        let Err(fault) = self.download_object(name, folder).await else {
            return Ok(());
        };
        let part = self.nats.object_as_part(name).await?;
        let part = part.ok_or_else(|| PartError::Damaged(name.to_owned()))?;
        let mut reader = PartReader::new(&self.nats, &part);
        while reader.next().await?.is_some() {}
        Err(fault.into())
    }

    async fn download_object(&self, name: &str, folder: &Arc<DataFolder>) -> Result<(), Fault> {
        let store = self.nats.jetstream.get_object_store(self.name());
        let store = store.await.map_err(interrupted)?;
        let object = store.get(name).await.map_err(interrupted)?;
        let mut input = BlockingRead(object, Handle::current());
        (folder.with(move |folder| Ok(log::import(folder.disk.clone(), &mut input)?))).await
    }
}

/// Also returns the parts that the folder lacks.
fn begin(folder: &DataFolder, mut parts: PartList) -> Result<(Import, PartList), Fault> {
    let import = Import::begin(folder.disk.clone(), |file| {
        let Some(part) = parts.get(&file.name).filter(|it| it.len == file.len) else {
            return false;
        };
        let is_same = digest_of(file).is_ok_and(|digest| digest == part.digest);
        is_same && parts.remove(&file.name).is_some()
    })?;
    Ok((import, parts))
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

/// Lets a thread read what a task would.
struct BlockingRead<R>(R, Handle);

impl<R: AsyncRead + Unpin> Read for BlockingRead<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.1
            .block_on(async { timeout(STALL, self.0.read(buffer)).await? })
    }
}
