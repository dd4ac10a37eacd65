//! Making sure that a node's past is the stream's.
//!
//! JetStream hands the sequences of lost entries out again, so the stream's length proves nothing.
//! Whatever may hide such a loss raises a doubt: a reconnection, another consumer, an entry that has
//! to be sent again, or one that was written on another past. A node applies, appends and trims
//! nothing until it has compared its last entries with the stream's.

use std::sync::atomic::{AtomicU64, Ordering};

use tokio::sync::Mutex;

use super::fault::{Patience, persist};
use super::joining::Extent;
use super::{Fault, Stream};
use crate::broker::Fingerprint;

/// Counts doubts, so that one raised during a comparison is not cleared by it.
#[derive(Default)]
pub(super) struct Doubts {
    raised: AtomicU64,
    /// What `Stream::doubts_so_far` was when the last successful comparison began.
    cleared: AtomicU64,
    comparing: Mutex<()>,
}

/// How a past stands to the stream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Relation {
    /// The stream has its end, and goes on from there.
    Continued,
    /// The stream has been trimmed past it, so it takes a snapshot to go on.
    Trimmed,
}

impl Stream {
    pub fn doubt(&self) {
        self.doubts.raised.fetch_add(1, Ordering::SeqCst);
    }

    /// Grows with every doubt, and with every connection to NATS.
    pub fn doubts_so_far(&self) -> u64 {
        let connects = self.engine.statistics.connects.load(Ordering::SeqCst);
        self.doubts.raised.load(Ordering::SeqCst) + connects
    }

    pub fn is_in_doubt(&self) -> bool {
        self.doubts.cleared.load(Ordering::SeqCst) != self.doubts_so_far()
    }

    /// Returns once no doubt is left, which is at once unless one has been raised. Fails if the
    /// stream has lost the past that `fingerprint` gives.
    pub async fn clear_doubts(
        &self,
        fingerprint: impl Fn() -> Fingerprint,
    ) -> Result<Relation, Fault> {
        if !self.is_in_doubt() {
            return Ok(Relation::Continued);
        }
        let _one_at_a_time = self.doubts.comparing.lock().await;
        while self.is_in_doubt() {
            let doubts = self.doubts_so_far();
            if self.confirm(&fingerprint()).await? == Relation::Trimmed {
                return Ok(Relation::Trimmed);
            }
            self.doubts.cleared.store(doubts, Ordering::SeqCst);
        }
        Ok(Relation::Continued)
    }

    /// Compares a past with the stream, for as long as it takes to get an answer.
    pub async fn confirm(&self, past: &Fingerprint) -> Result<Relation, Fault> {
        let mut patience = Patience::default();
        loop {
            let extent = persist(|| self.extent()).await?;
            match self.compare(&extent, past).await {
                Ok(relation) => return Ok(relation),
                Err(fault) => patience.bear(fault).await?,
            }
        }
    }

    /// Fails with `Fault::Mismatch` if the stream has lost the past.
    pub(super) async fn compare(
        &self,
        extent: &Extent,
        past: &Fingerprint,
    ) -> Result<Relation, Fault> {
        // A past whose last entry has been trimmed can no longer be compared.
        let is_comparable = extent.sequences.contains(&past.sequence);
        if !self.continues(extent, past.sequence)? || (past.is_chained() && !is_comparable) {
            return Ok(Relation::Trimmed);
        }
        let mut has_compared = false;
        let covered = past.sequences().rev();
        for sequence in covered.take_while(|it| extent.sequences.contains(it)) {
            match self.engine.read_at(self.name(), sequence).await? {
                Some(entry) if past.matches(sequence, &entry) => has_compared = true,
                Some(_) => {
                    let finding = format!("has another entry {sequence} than this node applied");
                    return Err(self.has_lost(&finding));
                }
                None => {}
            }
        }
        if past.is_chained() && !has_compared {
            return Err(Fault::passing(
                "the stream lacks the entries that this node applied last, so they cannot be compared",
            ));
        }
        Ok(Relation::Continued)
    }

    /// Whether the stream still has all that follows entry `applied`, going by its length alone.
    pub(super) fn continues(&self, extent: &Extent, applied: u64) -> Result<bool, Fault> {
        if applied >= extent.sequences.end {
            let last = extent.sequences.end - 1;
            let finding = format!("ends at entry {last}, though this node applied entry {applied}");
            return Err(self.has_lost(&finding));
        }
        Ok(applied + 1 >= extent.sequences.start)
    }

    fn has_lost(&self, finding: &str) -> Fault {
        Fault::Mismatch(format!(
            "the stream {} {finding}, so NATS has lost acknowledged writes. This node's data folder \
             still has them. To keep them, stop every node, run `caddis data detach` on the folder, \
             and found a new cluster from it under another cluster.stream. To give them up, start \
             this node on an empty folder. Either way, check that NATS has sync_interval: always",
            self.name(),
        ))
    }
}
