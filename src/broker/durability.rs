//! The core's interface for what makes things durable: the log's files, and a cluster's stream.

use std::ops::Range;

use bytes::Bytes;

use super::delivery::{Answer, Delivery, PendingCheckpoint, Read};
use super::order::{Order, Replica, ReplicaError};
use super::state::{Backlog, Command, Pass};
use super::{Binding, Census, ClusterStatus, Core, Fingerprint, Lineage, SharedPart, SyncPoint};
use crate::log::{Batch, Offset, Retention, Space, Trim, Trims};

/// This much is worth writing even though nobody waits for it.
const WRITE_BYTES: usize = 512 << 10;
/// A step of the clock that is smaller than this is within the slack of a keepalive.
const SMALL_STEP_MS: u64 = 100;

/// What a checkpoint has to keep. It is gathered in turns, so that the mark has only what has changed
/// since to see to.
#[derive(Default)]
pub struct CheckpointDraft {
    pass: Pass,
    pins: (Vec<Range<Offset>>, Vec<Backlog>),
}

pub struct Commit {
    pub batch: Option<Batch>,
    /// It is to be given to `synced` once this batch and all before it are.
    pub point: SyncPoint,
    /// Whether the sync should follow at once.
    pub is_awaited: bool,
}

/// These are for the threads that write, read and compact the log.
impl Core {
    /// Whether the writer should call `seal` now. It must do so every fraction of a second anyway.
    #[inline]
    pub fn wants_commit(&self) -> bool {
        self.delivery.awaits_sync()
            || self.journal.unsealed_bytes() >= WRITE_BYTES
            || self.is_disk_behind()
    }

    #[inline]
    pub fn is_disk_behind(&self) -> bool {
        self.journal.unsealed_bytes() >= self.journal.max_unsealed()
    }

    /// Whether a node must stop applying entries. Its own heavy publishers were stopped well before,
    /// so only those of other nodes bring it to this.
    #[inline]
    pub fn is_disk_far_behind(&self) -> bool {
        self.journal.unsealed_bytes() >= 3 * self.journal.max_unsealed()
    }

    /// Whether what clients send has to wait for the writer, for room, or for the order.
    #[inline]
    pub fn is_backed_up(&self) -> bool {
        self.awaits_room() || self.is_disk_behind() || self.order.is_backed_up()
    }

    /// Whether writes wait for history to make room, or for a census to say whose are refused.
    #[inline]
    pub fn awaits_room(&self) -> bool {
        self.delivery.awaits_room()
    }

    /// Takes all that has been logged since the last call.
    pub fn seal(&mut self) -> Commit {
        let (takes_progress, is_last) = (
            self.delivery.takes_progress(self.now.clock),
            self.delivery.is_stopping(),
        );
        if takes_progress {
            self.deliver(Delivery::report_for_log);
        }
        let (order, state, mut cx) = self.ordering();
        order.change_alone(state, &mut cx, |state, cx| {
            if takes_progress {
                state.store_progress(cx.journal);
            }
            // The next start measures its downtime from the last record.
            if is_last {
                state.store_timeline(cx.journal);
            }
        });
        self.exchange();
        let batch = self.journal.seal();
        let point = SyncPoint {
            ticket: self.journal.ticket(),
            next_offset: self.journal.next_offset(),
        };
        Commit {
            batch,
            point,
            is_awaited: self.delivery.sealed(point.ticket),
        }
    }

    pub fn written(&mut self, batch: Batch) {
        self.journal.written(batch);
    }

    pub fn synced(&mut self, point: SyncPoint) {
        self.delivery.synced(point);
        self.deliver(Delivery::wake_unsynced_bridges);
    }

    pub fn set_space(&mut self, space: Space) {
        self.delivery.set_space(space);
    }

    /// Has the writer commit at once if writes wait for room, since it then measures the disk.
    pub fn measure_again(&mut self) {
        if self.awaits_room() {
            self.delivery.sync_soon();
        }
    }

    /// Takes a turn at a checkpoint. The last one marks a place that recovery can start from.
    pub fn continue_checkpoint(
        &mut self,
        draft: &mut CheckpointDraft,
    ) -> Option<PendingCheckpoint> {
        self.deliver(Delivery::report_for_log);
        let (order, state, mut cx) = self.ordering();
        // This gives the checkpoint the time of now, where that is this broker's to decide.
        order.change_alone(state, &mut cx, |_, _| {});
        let CheckpointDraft { pass, pins } = draft;
        self.state.prepare_checkpoint(pass, pins, &mut self.journal);
        self.is_drafting = !pass.is_done();
        if self.is_drafting {
            return None;
        }
        self.state.complete_checkpoint(pins, &mut self.journal);
        let checkpoint = self.journal.checkpoint();
        Some(self.deliver(|it, view| it.pin(view, checkpoint, std::mem::take(pins))))
    }

    /// Takes all of a checkpoint's turns, for a core that serves nobody.
    pub fn checkpoint(&mut self) -> PendingCheckpoint {
        let draft = &mut CheckpointDraft::default();
        loop {
            if let Some(pending) = self.continue_checkpoint(draft) {
                return pending;
            }
        }
    }

    pub fn retention(&self) -> Retention {
        self.view().retention()
    }

    pub fn trim_budgets(&mut self, trims: Trims) {
        if self.delivery.may_propose() {
            self.propose(&Command::TrimBudgets(trims.into()));
        }
    }

    /// Trims history for want of room.
    pub fn yield_history(&mut self, trim: Trim) {
        self.deliver(|it, _| it.yield_history(trim));
    }

    pub fn is_census_due(&self) -> bool {
        self.delivery.is_census_due(&self.view())
    }

    /// Starts a census. The driver gives it turns, and then runs it outside the lock.
    pub fn census(&mut self) -> Census {
        self.deliver(Delivery::census)
    }

    /// Takes a turn at a census, and returns whether that was the last.
    pub fn continue_census(&mut self, census: &mut Census) -> bool {
        self.deliver(|it, view| it.continue_census(view, census))
    }

    pub fn finish_census(&mut self, census: Census) {
        self.deliver(|it, view| it.finish_census(view, census));
    }

    #[inline]
    pub fn has_reads(&self) -> bool {
        self.delivery.has_reads()
    }

    pub fn next_read(&mut self) -> Option<Read> {
        self.deliver(Delivery::next_read)
    }

    /// Takes back a read that needs another turn, or has failed and is to be tried again.
    pub fn queue_read(&mut self, read: Read) {
        self.deliver(|it, view| it.resume_read(view, read));
    }

    pub fn finish_read(&mut self, read: Read, answer: Answer) {
        self.deliver(|it, view| it.finish_read(view, read, answer));
    }
}

/// These are for the task that carries entries between a node and its stream.
impl Core {
    pub fn binding(&self) -> Option<Binding> {
        self.order.binding()
    }

    /// Whether this broker can have commands applied. A lone one always can.
    pub fn is_member(&self) -> bool {
        self.order.role(self.now.clock).is_member
    }

    /// Whether this node leaves with `entry`, and so puts features in force that it does not know.
    /// It could not store that entry, so it stops short of it.
    pub fn is_outdating_leave(&self, entry: &[u8]) -> bool {
        self.delivery.is_stopping()
            && (self.order.replica()).is_some_and(|it| it.is_last_entry_of_version(entry))
    }

    /// It is `None` in a lone broker.
    pub fn cluster_status(&self) -> Option<ClusterStatus> {
        Some(self.order.replica()?.status(&self.state, self.now.clock))
    }

    /// Whether what was last reloaded of this part is in force, or `None` while it is on its way.
    pub fn is_in_force(&self, part: SharedPart) -> Option<bool> {
        (self.order.replica()).map_or(Some(true), |it| it.is_in_force(&self.state, part))
    }

    /// The end of what this node has applied, or of that up to `limit`.
    pub fn fingerprint(&self, limit: u64) -> Fingerprint {
        (self.order.replica().map(|it| it.fingerprint(limit))).unwrap_or_default()
    }

    /// How many erasures, from the first on, have left nothing in this node's files.
    pub fn wiped_erasures(&self) -> u64 {
        self.journal.erasures().wiped()
    }

    /// The last entry that every living node is known to have applied.
    pub fn applied_by_all(&self) -> u64 {
        self.order.replica().map_or(0, Replica::applied_by_all)
    }

    /// Proposes bytes that mean nothing, unless entries are waiting as it is.
    pub fn pad_stream(&mut self, padding: &[u8]) {
        if self.delivery.may_propose() && !self.has_full_entry() {
            self.order.node().pad(padding);
        }
    }

    /// Goes on from this core's own time, while the driver's clock reads `driver_clock`.
    pub fn lead_clock(&mut self, driver_clock: u64) {
        self.clock_lead = self.now.clock.saturating_sub(driver_clock);
    }

    /// Goes on for a driver that had another core until now, and may have reloaded its files meanwhile.
    pub fn take_over_from(&mut self, earlier: &Self) {
        self.lead_clock(earlier.now.clock - earlier.clock_lead);
        self.set_policy(earlier.delivery.login_policy().clone());
        if let Some(earlier) = earlier.order.replica() {
            self.order.node().take_over_from(earlier);
        }
    }

    /// Makes what the folder holds the cluster's state as of `binding`.
    pub fn bind(&mut self, binding: Binding) {
        (self.order.node()).bind(&self.state, &mut self.journal, self.now, binding);
        self.delivery.sync_soon();
    }

    /// Makes this node's settings those that a new cluster starts with, whichever node joins first.
    pub fn found_settings(&mut self) {
        let (order, state, mut cx) = self.ordering();
        order.node().found_settings(state, &mut cx);
    }

    /// Turns a node into a lone broker that has crashed. The core is then fit only for a checkpoint.
    pub fn unbind(&mut self) {
        self.add_downtime();
        let (order, state, mut cx) = self.ordering();
        order.node().unbind(state, &mut cx);
        self.order = Order::Local(None);
    }

    /// The wall clock's time of the last record.
    pub fn last_wall(&self) -> u64 {
        (self.journal.time()).saturating_add_signed(self.state.timeline().anchor)
    }

    /// Joins the cluster. The folder must be bound to its stream.
    pub fn start_proposing(&mut self, max_entry_bytes: usize) -> Result<(), ReplicaError> {
        self.order
            .node()
            .prepare_to_join(&self.state, max_entry_bytes)?;
        self.add_downtime();
        self.order.node().join(self.now.clock);
        Ok(())
    }

    /// Takes note of how large an entry may be now, once the node proposes.
    pub fn follow_entry_limit(&mut self, max_entry_bytes: usize) {
        if self.order.node().follow_entry_limit(max_entry_bytes) {
            self.check_membership();
        }
    }

    fn add_downtime(&mut self) {
        let clock =
            (self.order.node()).clock_after_downtime(&self.state, &self.journal, self.now.wall);
        self.catch_up_with(clock);
    }

    fn catch_up_with(&mut self, clock: u64) {
        let ahead = clock.saturating_sub(self.now.clock);
        self.now.clock += ahead;
        self.clock_lead += ahead;
        if ahead > SMALL_STEP_MS {
            self.delivery.excuse_jump(ahead);
        }
    }

    /// Has a node that is no longer a member give up its clients, and join again.
    pub(super) fn check_membership(&mut self) {
        if self.order.must_fence(self.now.clock) && !self.delivery.is_stopping() {
            let (delivery, view) = self.delivering();
            delivery.fence(&view);
            self.order.node().join(self.now.clock);
        }
        self.delivery.set_role(self.order.role(self.now.clock));
    }

    /// Whether `next_entry` may have one.
    #[inline]
    pub fn wants_entry(&self) -> bool {
        (self.order.replica())
            .is_some_and(|it| it.has_unsent() || self.delivery.is_report_due(self.now.clock))
    }

    /// Whether the next entry would gain nothing by waiting.
    pub fn has_full_entry(&self) -> bool {
        self.order.replica().is_some_and(Replica::has_full_entry)
    }

    /// How many commands the entry that is still growing has.
    #[inline]
    pub fn waiting_commands(&self) -> usize {
        self.order.replica().map_or(0, Replica::waiting_commands)
    }

    /// The next entry to append to the stream.
    pub fn next_entry(&mut self) -> Option<Bytes> {
        self.check_membership();
        self.deliver(Delivery::report_if_due);
        self.delivery.wake_paused();
        self.order
            .node()
            .next_entry(self.now, self.delivery.fullness())
    }

    /// How many entries were taken and have not been read back.
    #[inline]
    pub fn unconfirmed_count(&self) -> usize {
        self.order.replica().map_or(0, Replica::unconfirmed_count)
    }

    /// The incarnation and number of the oldest entry that was taken and has not been read back.
    pub fn oldest_unconfirmed(&self) -> Option<(u64, u64)> {
        self.order.replica()?.oldest_unconfirmed()
    }

    /// The entries that were taken and have not been read back, oldest first.
    pub fn entries_to_resend(&mut self) -> Vec<Bytes> {
        self.order.node().entries_to_resend(self.now)
    }

    /// Applies the stream's next entry, whoever wrote it.
    ///
    /// One that was written on another past does not count. The driver must then find out whether
    /// this node's past is still the stream's, before it applies or appends anything else.
    pub fn apply_entry(&mut self, sequence: u64, entry: &[u8]) -> Result<Lineage, ReplicaError> {
        // A node that was paused learns here that it has been away, before it sends anything.
        self.check_membership();
        let was_busy = self.order.is_busy();
        let (order, state, mut cx) = self.ordering();
        let lineage = order.node().apply_entry(state, &mut cx, sequence, entry)?;
        let clock = self.order.node().clock();
        self.catch_up_with(clock);
        self.check_membership();
        self.exchange();
        if was_busy {
            self.delivery.wake_paused();
        }
        Ok(lineage)
    }
}
