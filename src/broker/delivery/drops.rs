//! Counting what is dropped or refused, and logging it at a bounded rate.

use std::sync::Arc;

use super::timers::Timer;
use super::{ConnectionKey, Delivery};
use crate::auth::Identity;
use crate::broker::state::{DropCause, View};

const LOG_INTERVAL_MS: u64 = 10_000;
/// How many lines about single clients, such as refusals, one interval may have.
const LINES_PER_INTERVAL: u32 = 1000;

impl DropCause {
    pub const ALL: [Self; 9] = [
        Self::BacklogFull,
        Self::BufferFull,
        Self::TooLarge,
        Self::Expired,
        Self::StorageFull,
        Self::Damaged,
        Self::Forbidden,
        Self::Retention,
        Self::Absence,
    ];

    pub fn label(self) -> &'static str {
        match self {
            Self::BacklogFull => "backlog-full",
            Self::BufferFull => "buffer-full",
            Self::TooLarge => "too-large",
            Self::Expired => "expired",
            Self::StorageFull => "storage-full",
            Self::Damaged => "damaged",
            Self::Forbidden => "forbidden",
            Self::Retention => "retention",
            Self::Absence => "absence",
        }
    }

    fn explanation(self) -> &'static str {
        match self {
            Self::BacklogFull => "sessions.max_backlog is reached",
            Self::BufferFull => "QoS 0, and limits.max_output_buffer is reached",
            Self::TooLarge => "larger than the subscriber's maximum packet size",
            Self::Expired => "they expired before they could be sent",
            Self::StorageFull => "QoS 0, delivered but not stored, since storage is full",
            Self::Absence => "the session was away for sessions.max_absence",
            Self::Damaged => "the log no longer holds them",
            Self::Forbidden => "the subscriber may not read them now",
            Self::Retention => "retention passed a replay that is not durable at QoS 1 or 2",
        }
    }
}

#[derive(Default)]
pub struct LogLimiter {
    /// Whether an interval is running, and `Timer::LogInterval` will end it.
    is_open: bool,
    lines: u32,
    /// For each cause that has been logged in this interval, this has the drops since, and whose was last.
    drops: [Option<(u64, Arc<str>)>; DropCause::ALL.len()],
}

impl Delivery {
    /// Counts a message that a connection's session does not get.
    #[cold]
    pub(super) fn count_drop_for(&mut self, view: &View<'_>, key: ConnectionKey, cause: DropCause) {
        self.connections[key].outgoing().outbox.dropped += u64::from(cause != DropCause::Expired);
        self.count_drops(view, &self.session_of(view, key).client_id, cause, 1);
    }

    /// `whose` is a client id, a group or a topic.
    #[cold]
    pub(super) fn count_drops(
        &mut self,
        view: &View<'_>,
        whose: &Arc<str>,
        cause: DropCause,
        count: u64,
    ) {
        if count == 0 {
            return;
        }
        self.stats.dropped[cause as usize] += count;
        self.start_log_interval(view.now.clock);
        match &mut self.log_limiter.drops[cause as usize] {
            Some(since) => *since = (since.0 + count, whose.clone()),
            first => {
                log_drops(cause, count, whose);
                *first = Some((0, whose.clone()));
            }
        }
    }

    pub(super) fn log_refusal(
        &mut self,
        view: &View<'_>,
        what: &str,
        client: &str,
        identity: &Identity,
        topic: &str,
        why: &str,
    ) {
        // Every node judges a will.
        if self.role.is_first || self.connection_of(view, client).is_some() {
            self.note_refused_topic(view, client, identity.user(), topic, why);
        }
        if self.has_log_room(view.now.clock) {
            let user = identity.user().unwrap_or_default();
            tracing::warn!(?client, ?user, ?topic, "refused {what}: {why}");
        }
    }

    /// Whether there is room in this interval for one more line about a client.
    pub(super) fn has_log_room(&mut self, clock: u64) -> bool {
        self.start_log_interval(clock);
        self.log_limiter.lines = self.log_limiter.lines.saturating_add(1);
        self.log_limiter.lines <= LINES_PER_INTERVAL
    }

    /// As `has_log_room`, for a line that is tried again later, and so is not counted as left out.
    pub(super) fn has_room_to_name(&mut self, clock: u64) -> bool {
        self.log_limiter.lines < LINES_PER_INTERVAL && self.has_log_room(clock)
    }

    fn start_log_interval(&mut self, clock: u64) {
        if !std::mem::replace(&mut self.log_limiter.is_open, true) {
            (self.timers).insert((clock + LOG_INTERVAL_MS, Timer::LogInterval));
        }
    }

    pub(super) fn end_log_interval(&mut self) {
        let LogLimiter { lines, drops, .. } = std::mem::take(&mut self.log_limiter);
        for (cause, since) in DropCause::ALL.into_iter().zip(drops) {
            if let Some((count @ 1.., whose)) = since {
                log_drops(cause, count, &whose);
            }
        }
        if lines > LINES_PER_INTERVAL {
            let count = lines - LINES_PER_INTERVAL;
            tracing::warn!(count, "left out further lines about clients");
        }
    }
}

fn log_drops(cause: DropCause, count: u64, last_for: &str) {
    let why = cause.explanation();
    tracing::warn!(
        count,
        cause = cause.label(),
        ?last_for,
        "dropped messages: {why}"
    );
}
