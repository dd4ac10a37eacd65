//! Checking that the entries a node has applied, its prefix, are the ones that the stream has.
//!
//! JetStream hands the sequences of lost entries out again, so the stream's length proves nothing.
//! Whatever may hide such a loss requests a check: a reconnection, another consumer, an entry that
//! has to be sent again, or one that was written after another prefix. A node applies, appends and
//! trims nothing until it has compared its last entries with the stream's.

use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::{StreamExt, stream};
use tokio::sync::Mutex;

use super::fault::{Retry, retry_until_done};
use super::joining::Extent;
use super::{EntryStream, Fault};
use crate::broker::Fingerprint;

/// How many entries a comparison asks for at once. Every client waits for it after an election.
const READS_AT_ONCE: usize = 4;

/// Counts the checks requested, so that a request during a comparison is not cleared by it.
#[derive(Default)]
pub(super) struct ContinuityChecks {
    raised: AtomicU64,
    /// What `EntryStream::checks_requested` was when the last successful comparison began.
    cleared: AtomicU64,
    comparing: Mutex<()>,
}

/// Whether the stream continues a prefix.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Continuity {
    /// The stream has the prefix's last entry, and goes on from there.
    Continued,
    /// The stream has been trimmed beyond the prefix, so the node needs a snapshot.
    Trimmed,
}

impl EntryStream {
    pub fn request_check(&self) {
        self.checks.raised.fetch_add(1, Ordering::SeqCst);
    }

    /// A count that grows with every requested check, and with every connection to NATS.
    pub fn checks_requested(&self) -> u64 {
        self.checks.raised.load(Ordering::SeqCst) + self.nats.connects()
    }

    pub fn needs_check(&self) -> bool {
        self.checks.cleared.load(Ordering::SeqCst) != self.checks_requested()
    }

    /// Runs the checks that have been requested, if any. Fails if the stream has lost the prefix
    /// that `fingerprint` gives.
    pub async fn check_continuity(
        &self,
        fingerprint: impl Fn() -> Fingerprint,
    ) -> Result<Continuity, Fault> {
        if !self.needs_check() {
            return Ok(Continuity::Continued);
        }
        let _one_at_a_time = self.checks.comparing.lock().await;
        while self.needs_check() {
            let checks = self.checks_requested();
            if self.confirm(&fingerprint()).await? == Continuity::Trimmed {
                return Ok(Continuity::Trimmed);
            }
            self.checks.cleared.store(checks, Ordering::SeqCst);
        }
        Ok(Continuity::Continued)
    }

    /// Compares a prefix with the stream, for as long as it takes to get an answer.
    pub async fn confirm(&self, prefix: &Fingerprint) -> Result<Continuity, Fault> {
        let mut retry = Retry::default();
        loop {
            let extent = retry_until_done(|| self.extent()).await?;
            match self.compare(&extent, prefix).await {
                Ok(relation) => return Ok(relation),
                Err(fault) => retry.back_off(fault).await?,
            }
        }
    }

    /// Compares once. Fails with `Fault::Mismatch` if the stream has lost the prefix.
    pub(super) async fn compare(
        &self,
        extent: &Extent,
        prefix: &Fingerprint,
    ) -> Result<Continuity, Fault> {
        // A prefix whose last entry has been trimmed can no longer be compared.
        let is_comparable = extent.sequences.contains(&prefix.sequence);
        if !self.continues(extent, prefix.sequence)? || (prefix.is_chained() && !is_comparable) {
            return Ok(Continuity::Trimmed);
        }
        let mut has_compared = false;
        let covered = prefix.sequences().rev();
        let covered = Vec::from_iter(covered.take_while(|it| extent.sequences.contains(it)));
        let reads = Vec::from_iter(covered.iter().map(|&it| self.nats.read_at(self.name(), it)));
        let mut entries = stream::iter(reads).buffered(READS_AT_ONCE);
        for &sequence in &covered {
            match entries.next().await.transpose()?.flatten() {
                Some(entry) if prefix.matches(sequence, &entry) => has_compared = true,
                Some(_) => {
                    let finding = format!("has another entry {sequence} than this node applied");
                    return Err(self.has_lost(&finding));
                }
                None => {}
            }
        }
        if prefix.is_chained() && !has_compared {
            return Err(Fault::Incomparable);
        }
        Ok(Continuity::Continued)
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
        self.nats.doubt_server(finding);
        Fault::Mismatch(format!(
            "the stream {} {finding}, so NATS has lost acknowledged writes. This node's data folder \
             still has them. To keep them, stop every node, run `caddis data detach` on the folder that \
             `caddis data verify` shows to have got furthest, and found a new cluster from it under \
             another cluster.stream. To give them up, start this node on an empty folder. Either way, \
             check that NATS has sync_interval: always",
            self.name(),
        ))
    }
}
