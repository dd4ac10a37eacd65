//! Counting what is dropped or refused, and logging it at a bounded rate.

use std::sync::Arc;

use super::Core;
use super::keys::SessionKey;
use super::timers::Timer;

const REPORT_INTERVAL_MS: u64 = 10_000;
/// Lines about single clients, such as refusals, in one interval.
const LINES_PER_INTERVAL: u32 = 1000;

/// Why a subscriber did not get a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DropCause {
    BacklogFull,
    BufferFull,
    TooLarge,
    Expired,
    StorageFull,
    Damaged,
    Forbidden,
    Retention,
    Absence,
}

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
pub struct Reports {
    /// An interval is running, and `Timer::Report` will end it.
    is_open: bool,
    lines: u32,
    /// For each cause that has been logged in this interval: the drops since, and whose was last.
    drops: [Option<(u64, Arc<str>)>; DropCause::ALL.len()],
}

impl Core {
    #[cold]
    pub(super) fn drop_for_session(&mut self, key: SessionKey, cause: DropCause) {
        let session = &mut self.sessions[key];
        if cause != DropCause::Expired {
            session.dropped += 1;
        }
        let client_id = session.client_id.clone();
        self.count_drop(client_id, cause);
    }

    /// `whose` is a client id, a group or a topic.
    #[cold]
    pub(super) fn count_drop(&mut self, whose: Arc<str>, cause: DropCause) {
        self.count_drops(whose, cause, 1);
    }

    pub(super) fn count_drops(&mut self, whose: Arc<str>, cause: DropCause, count: u64) {
        if count == 0 {
            return;
        }
        self.stats.dropped[cause as usize] += count;
        self.open_report_interval();
        match &mut self.reports.drops[cause as usize] {
            Some(since) => *since = (since.0 + count, whose),
            first => {
                log_drops(cause, count, &whose);
                *first = Some((0, whose));
            }
        }
    }

    /// Whether there is room in this interval for one more line about a client.
    pub(super) fn may_log(&mut self) -> bool {
        self.open_report_interval();
        self.reports.lines = self.reports.lines.saturating_add(1);
        self.reports.lines <= LINES_PER_INTERVAL
    }

    fn open_report_interval(&mut self) {
        if !std::mem::replace(&mut self.reports.is_open, true) {
            (self.timers).insert((self.now.clock + REPORT_INTERVAL_MS, Timer::Report));
        }
    }

    pub(super) fn close_report_interval(&mut self) {
        let Reports { lines, drops, .. } = std::mem::take(&mut self.reports);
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
