//! Taking what has been erased out of NATS: a clean snapshot replaces the others, and the stream is
//! purged up to it.
//!
//! JetStream keeps messages in block files, and a purge removes only those that it empties. Raft's
//! own log does the same. So each stream first gets a block of padding, which ends every file that has
//! erased bytes, and the parts of the snapshot that lie before it are moved past it. Each step can be
//! repeated, and the metadata records only the last.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, sleep};

use super::bucket::PADDING;
use super::joining::random;
use super::{DataFolder, EntryStream, Fault};

/// JetStream's largest block is 8 MiB.
const PADDING_BYTES: u64 = (8 << 20) + (256 << 10);
/// Padding goes in pieces of this size, so that clients' commands pass between them.
const PIECE_BYTES: usize = 128 << 10;
const PIECE_INTERVAL: Duration = Duration::from_millis(20);
const POLL: Duration = Duration::from_millis(500);
/// How long the others get to read the padding. One that is still behind restores the snapshot.
const LAGGARD_WAIT: Duration = Duration::from_secs(30);
/// How long any other step waits, before all of them are tried again later.
const STEP_WAIT: Duration = Duration::from_secs(60);

/// What the procedure needs of the running node.
pub trait ErasingNode {
    /// Proposes a command that only takes up room, unless proposals are backed up.
    fn pad(&self, padding: &[u8]);
    /// The last entry that every living node is known to have applied.
    fn applied_by_all(&self) -> u64;
}

impl EntryStream {
    /// How many erasures, from the cluster's first on, have left nothing in NATS.
    pub async fn erased(&self) -> Result<u64, Fault> {
        Ok(self.current_snapshot().await?.1.erased)
    }

    /// Removes what the first `count` erasures have left. This node must have wiped them.
    pub async fn erase(
        &self,
        count: u64,
        node: &impl ErasingNode,
        folder: &Arc<DataFolder>,
    ) -> Result<(), Fault> {
        // Random bytes stay as large in Raft's log, which is compressed.
        let words = PIECE_BYTES.min(self.nats.max_entry_bytes() / 2) / 8;
        let piece = Bytes::from_iter((0..words).flat_map(|_| random().to_le_bytes()));
        let padded = self.pad_entries(&piece, node).await?;
        let floor = self.pad_store(&piece).await?;

        let (deadline, mut copy) = (Instant::now() + STEP_WAIT, folder.copy().await?);
        while copy.wiped < count || copy.prefix.sequence < padded {
            if Instant::now() > deadline {
                return Err(Fault::transient("the data folder is behind the erasure"));
            }
            sleep(2 * POLL).await;
            copy = folder.copy().await?;
        }
        let (_, mut metadata) = self.current_snapshot().await?;
        self.check_is_newer(&copy, &metadata).await?;
        // The first round only replaces what the wipe has changed, which may be much.
        let mut snapshot = self.upload(&mut metadata, &copy, 0, folder).await?;
        while snapshot.starts_at < floor {
            snapshot = self.upload(&mut metadata, &copy, floor, folder).await?;
        }

        let deadline = Instant::now() + LAGGARD_WAIT;
        while node.applied_by_all() < padded && Instant::now() < deadline {
            sleep(POLL).await;
        }
        // Another node may have replaced the snapshot meanwhile, or NATS have lost entries.
        if self.current_snapshot().await?.1.revision != metadata.revision || self.needs_check() {
            return Err(Fault::transient("the snapshot may have been replaced"));
        }
        self.nats.purge(self.name(), None, padded).await?;
        metadata.erased = count;
        self.nats.write_metadata(&mut metadata).await?;
        tracing::info!("what was erased is gone from the stream and the snapshots");
        Ok(())
    }

    /// Returns the sequence of an entry that is a block away from all that the stream has now.
    async fn pad_entries(&self, piece: &[u8], node: &impl ErasingNode) -> Result<u64, Fault> {
        let (mut deadline, mut last) = (Instant::now() + STEP_WAIT, self.extent().await?);
        let mut grown = 0;
        while grown < PADDING_BYTES {
            node.pad(piece);
            sleep(PIECE_INTERVAL).await;
            let extent = self.extent().await?;
            if extent.bytes > last.bytes {
                (grown, deadline) = (
                    grown + extent.bytes - last.bytes,
                    Instant::now() + STEP_WAIT,
                );
            } else if Instant::now() > deadline {
                return Err(Fault::transient("the stream takes no entries"));
            }
            last = extent;
        }
        Ok(last.sequences.end - 1)
    }

    /// Returns the sequence of a chunk that is a block away from all that the store has now.
    async fn pad_store(&self, piece: &Bytes) -> Result<u64, Fault> {
        let mut last = 0;
        for _ in 0..PADDING_BYTES.div_ceil(piece.len() as u64) {
            last = self.nats.store_chunk(PADDING, piece.clone()).await?;
        }
        Ok(last)
    }
}
