//! Storing a copy of a node's folder as a snapshot, by sending the files that the last one lacks.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::folder::Contents;
use super::metadata::{Metadata, StoredSnapshot};
use super::parts::{CHUNK_BYTES, Part, PartError, PartList, PartWriter, digest_of};
use super::{DataFolder, EntryStream, Fault};
use crate::broker::Fingerprint;
use crate::log::{ErasureRows, FileVersion, Snapshot, SnapshotFile};

/// The digests of the files of the last snapshot that this process stored. Without them, each
/// snapshot would have to read all of history to find what is new.
pub(super) type KnownDigests = HashMap<FileVersion, String>;

/// A node's folder as of one moment.
pub(super) struct FolderCopy {
    files: Vec<Arc<SnapshotFile>>,
    pub prefix: Fingerprint,
    /// How many erasures have left nothing in it.
    pub wiped: u64,
}

impl DataFolder {
    pub(super) async fn copy(self: &Arc<Self>) -> Result<FolderCopy, Fault> {
        self.with(take_snapshot).await
    }

    /// Whether a file has the same bytes as a part.
    async fn is_stored_as(
        self: &Arc<Self>,
        file: &Arc<SnapshotFile>,
        part: &Part,
    ) -> Result<bool, Fault> {
        if file.len != part.len {
            return Ok(false);
        }
        let known = (file.version).and_then(|it| self.digests.lock().get(&it).cloned());
        let file = Arc::clone(file);
        let digest = match known {
            Some(digest) => digest,
            None => self.with(move |_| Ok(digest_of(&file)?)).await?,
        };
        Ok(digest == part.digest)
    }
}

fn take_snapshot(folder: &DataFolder) -> Result<FolderCopy, Fault> {
    let snapshot = Snapshot::take(folder.disk.clone())?;
    let (mut erasures, mut is_readable) = (ErasureRows::default(), true);
    match Contents::visiting(&snapshot, |it| is_readable &= erasures.visit(it).is_ok())? {
        Contents::Node(_, prefix) if is_readable => Ok(FolderCopy {
            files: snapshot.files()?.into_iter().map(Arc::new).collect(),
            prefix,
            wiped: erasures.finish().wiped(),
        }),
        _ => Err(Fault::transient(
            "the data folder is damaged: restart this node, which then restores it",
        )),
    }
}

/// Drops the parts that start first, as far as they start before `floor`, so that they are sent
/// again. It stops at a quarter of the snapshot, since NATS holds both copies for a moment.
fn drop_oldest(parts: &mut PartList, floor: u64) {
    let mut budget = parts.values().map(|it| it.len).sum::<u64>() / 4;
    let starts = parts
        .values()
        .filter_map(|it| Some((it.starts_at?, it.len)));
    let mut old = Vec::from_iter(starts.filter(|&(start, _)| start < floor));
    old.sort_unstable();
    let mut cut = 0;
    for (start, len) in old {
        if cut > 0 && len > budget {
            break;
        }
        (cut, budget) = (start, budget.saturating_sub(len));
    }
    parts.retain(|_, part| part.starts_at.is_none_or(|start| start > cut));
}

impl EntryStream {
    /// Makes the copy the current snapshot, unless `metadata` is out of date by then, and removes the
    /// last one. Some of the parts that start before `floor` in the store's stream are moved past it.
    pub(super) async fn upload(
        &self,
        metadata: &mut Metadata,
        copy: &FolderCopy,
        floor: u64,
        folder: &Arc<DataFolder>,
    ) -> Result<StoredSnapshot, Fault> {
        let mut reusable = self.current_parts(metadata).await?;
        reusable.retain(|_, part| Some(&part.id) != metadata.damaged_part.as_ref());
        drop_oldest(&mut reusable, floor);
        let mut started = Vec::new();
        let sent = self.send_files(copy, reusable, folder, &mut started).await;
        let (parts, list) = match sent {
            Ok(sent) => sent,
            Err(fault) => {
                let _tried_again_next_time = self.abandon(metadata, &started).await;
                return Err(fault);
            }
        };
        let all = || parts.values().chain([&list]);
        let unfinished = copy.files.iter().filter(|file| !file.is_finished);
        let stored = StoredSnapshot {
            object: None,
            sequence: copy.prefix.sequence,
            fingerprint: Some(copy.prefix.clone()),
            node: self.nats.settings.node.clone(),
            bytes: parts.values().map(|it| it.len).sum(),
            unfinished_bytes: unfinished.map(|it| it.len).sum(),
            starts_at: all().filter_map(|it| it.starts_at).min().unwrap_or(0),
            list: Some(list.clone()),
        };
        (metadata.snapshot, metadata.damaged_part) = (Some(stored.clone()), None);
        // A node that has yet to wipe its folder puts erased bytes back.
        metadata.erased = metadata.erased.min(copy.wiped);
        if let Err(fault) = self.nats.write_metadata(metadata).await {
            let _left_to_the_next_snapshot = self.withdraw(metadata.revision, &started).await;
            return Err(fault);
        }

        let digests = copy
            .files
            .iter()
            .filter_map(|file| Some((file.version?, parts[&file.name].digest.clone())));
        *folder.digests.lock() = digests.collect();
        let sent: u64 = all()
            .filter(|it| started.contains(&it.id))
            .map(|it| it.len)
            .sum();
        tracing::info!(
            sequence = stored.sequence,
            bytes = stored.bytes,
            sent,
            "stored a snapshot"
        );
        self.nats.remove_obsolete(metadata, &parts).await?;
        Ok(stored)
    }

    /// The parts of the current snapshot. There are none if its list is damaged, or it has none.
    pub(super) async fn current_parts(&self, metadata: &Metadata) -> Result<PartList, Fault> {
        let Some(list) = metadata.snapshot.as_ref().and_then(|it| it.list.as_ref()) else {
            return Ok(PartList::new());
        };
        match self.nats.read_part_list(list).await {
            Ok(parts) => Ok(parts),
            Err(PartError::Damaged(_)) => Ok(PartList::new()),
            Err(PartError::Fault(fault)) => Err(fault),
        }
    }

    /// Returns the files' parts, and that of their list. `started` gets the id of each new part.
    async fn send_files(
        &self,
        copy: &FolderCopy,
        mut reusable: PartList,
        folder: &Arc<DataFolder>,
        started: &mut Vec<String>,
    ) -> Result<(PartList, Part), Fault> {
        let mut start = || {
            let writer = PartWriter::new(&self.nats);
            started.push(writer.id.clone());
            writer
        };
        let mut parts = PartList::new();
        for file in &copy.files {
            let part = match reusable.remove(&file.name) {
                Some(part) if folder.is_stored_as(file, &part).await? => part,
                _ => send_file(file, start(), folder).await?,
            };
            parts.insert(file.name.clone(), part);
        }
        let mut list = start();
        list.write(serde_json::to_vec(&parts).expect("it is plain data"))
            .await?;
        Ok((parts, list.finish()))
    }

    /// Removes the new parts of an upload that failed to replace the metadata of `revision`, as when
    /// another node was first. That failure may hide a success, so the current snapshot's parts stay.
    async fn withdraw(&self, revision: u64, started: &[String]) -> Result<(), PartError> {
        let (snapshot, mut metadata) = self.current_snapshot().await?;
        if metadata.revision <= revision {
            // The write may still be on its way, and after this one it cannot succeed.
            self.nats.write_metadata(&mut metadata).await?;
        }
        let parts = match &snapshot.list {
            Some(list) => self.nats.read_part_list(list).await?,
            None => PartList::new(),
        };
        let current =
            HashSet::<&String>::from_iter(parts.values().chain(&snapshot.list).map(|it| &it.id));
        for id in started {
            if !current.contains(id) {
                self.nats.remove_chunks(id, u64::MAX).await?;
            }
        }
        Ok(())
    }

    /// Removes what this upload and any earlier ones have left, which may leave no room for the next.
    async fn abandon(&self, metadata: &mut Metadata, started: &[String]) -> Result<(), Fault> {
        for id in started {
            self.nats.remove_chunks(id, u64::MAX).await?;
        }
        let parts = self.current_parts(metadata).await?;
        if parts.is_empty()
            && metadata
                .snapshot
                .as_ref()
                .is_some_and(|it| it.list.is_some())
        {
            return Ok(());
        }
        // After this, no upload that is under way can become current, so its chunks may go too.
        self.nats.write_metadata(metadata).await?;
        self.nats.remove_obsolete(metadata, &parts).await
    }
}

async fn send_file(
    file: &Arc<SnapshotFile>,
    mut writer: PartWriter<'_>,
    folder: &Arc<DataFolder>,
) -> Result<Part, Fault> {
    for position in (0..file.len).step_by(CHUNK_BYTES) {
        let file = Arc::clone(file);
        let read = folder.with(move |_| Ok(file.read(position, CHUNK_BYTES)?));
        writer.write(read.await?).await?;
    }
    Ok(writer.finish())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_parts_are_moved_from_the_front_a_quarter_at_a_time_and_at_least_one() {
        let left = |lens: [u64; 5], floor| {
            let part = |(start, len): (u64, u64)| {
                let (id, digest) = Default::default();
                let starts_at = Some(start);
                (
                    (9 - start).to_string(),
                    Part {
                        id,
                        len,
                        digest,
                        starts_at,
                    },
                )
            };
            let mut parts = PartList::from_iter((1..).zip(lens).map(part));
            drop_oldest(&mut parts, floor);
            Vec::from_iter(parts.values().rev().filter_map(|it| it.starts_at))
        };
        assert_eq!(left([1, 1, 1, 1, 4], 0), [1, 2, 3, 4, 5]);
        assert_eq!(left([1, 1, 1, 1, 4], 9), [3, 4, 5]);
        assert_eq!(left([1, 1, 1, 1, 4], 2), [2, 3, 4, 5]);
        assert_eq!(left([4, 1, 1, 1, 1], 9), [2, 3, 4, 5]);
    }
}
