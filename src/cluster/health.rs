//! How NATS is serving this node, as the log and the metrics tell the operator.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::fault::Streak;

/// A fault that lasts this long is no election.
const UNREACHABLE_AFTER: Duration = Duration::from_secs(10);
/// NATS counts as full for this long after a refusal, which is more than the time between tries.
const FULL_FOR: Duration = Duration::from_secs(12);

/// What the metrics show.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StreamHealth {
    pub is_unreachable: bool,
    pub is_full: bool,
    pub is_damaged: bool,
    /// What a node that is joining has yet to do.
    pub bytes_to_restore: u64,
    pub entries_to_catch_up: u64,
}

/// These are judged apart, since a server may describe the stream and yet take no entries.
#[derive(Clone, Copy)]
pub(super) enum Service {
    Calls,
    Appends,
}

#[derive(Default)]
pub struct Health(Mutex<Observations>);

#[derive(Default)]
struct Observations {
    shown: StreamHealth,
    /// The failures of each `Service`, on whichever servers.
    failures: [Streak; 2],
    /// The first and the last of a run of refusals for want of room.
    refusals: Option<(Instant, Instant)>,
    /// Whether there has been one since room was last made.
    wants_room: bool,
}

impl Observations {
    fn refused_since(&self, now: Instant) -> Option<Instant> {
        let (first, last) = self.refusals?;
        (now < last + FULL_FOR).then_some(first)
    }
}

impl Health {
    pub fn read(&self) -> StreamHealth {
        let seen = self.0.lock();
        StreamHealth {
            is_full: seen.refused_since(Instant::now()).is_some(),
            ..seen.shown
        }
    }

    pub(super) fn note_success(&self, service: Service) {
        let mut seen = self.0.lock();
        seen.failures[service as usize] = Streak::default();
        if seen.failures == [Streak::default(); 2] && std::mem::take(&mut seen.shown.is_unreachable)
        {
            tracing::info!("the stream can be reached again");
        }
    }

    pub(super) fn note_failure(&self, service: Service, cause: &str, now: Instant) {
        let mut seen = self.0.lock();
        let lasted = seen.failures[service as usize].extend(now);
        if lasted >= UNREACHABLE_AFTER && !std::mem::replace(&mut seen.shown.is_unreachable, true) {
            tracing::error!(
                ?cause,
                "the stream cannot be reached, so this node acknowledges nothing: bring most of the \
                 NATS servers back. If their stores are lost, `caddis data detach` makes a node's \
                 folder the start of a new cluster"
            );
        }
    }

    pub(super) fn note_full(&self, cause: &str, now: Instant) {
        let mut seen = self.0.lock();
        let first = seen.refused_since(now).unwrap_or_else(|| {
            tracing::error!(
                ?cause,
                "NATS is full, and takes no entries. The nodes trim the stream if a snapshot fits. \
                 If this lasts, give NATS more disk or raise its limit, and then lower \
                 cluster.stream_size or history.max_size"
            );
            now
        });
        (seen.refusals, seen.wants_room) = (Some((first, now)), true);
    }

    /// For how long NATS has been refusing entries for want of room.
    pub(super) fn full_for(&self, now: Instant) -> Option<Duration> {
        Some(now - self.0.lock().refused_since(now)?)
    }

    /// The same, if it has refused one since the last call.
    pub fn take_refusals(&self) -> Option<Duration> {
        let wants_room = std::mem::take(&mut self.0.lock().wants_room);
        self.full_for(Instant::now()).filter(|_| wants_room)
    }

    /// Returns whether that is news.
    pub(super) fn set_damaged(&self, is_damaged: bool) -> bool {
        std::mem::replace(&mut self.0.lock().shown.is_damaged, is_damaged) != is_damaged
    }

    pub(super) fn set_bytes_to_restore(&self, bytes: u64) {
        self.0.lock().shown.bytes_to_restore = bytes;
    }

    pub fn set_entries_to_catch_up(&self, entries: u64) {
        self.0.lock().shown.entries_to_catch_up = entries;
    }
}

/// Logs how far a long step of joining has come, every few seconds.
pub struct JoinProgress {
    activity: &'static str,
    total: u64,
    logged_at: Instant,
}

impl JoinProgress {
    const INTERVAL: Duration = Duration::from_secs(5);

    pub fn new(activity: &'static str, total: u64) -> Self {
        Self {
            activity,
            total,
            logged_at: Instant::now(),
        }
    }

    pub fn note(&mut self, left: u64) {
        if self.logged_at.elapsed() >= Self::INTERVAL {
            self.logged_at = Instant::now();
            let percent = self.total.saturating_sub(left) * 100 / self.total.max(1);
            tracing::info!(
                left,
                total = self.total,
                "{}: {percent}% done",
                self.activity
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_that_is_described_and_takes_no_entries_is_unreachable_after_10_s() {
        let (health, start) = (Health::default(), Instant::now());
        for second in 0..=10 {
            assert!(!health.read().is_unreachable);
            health.note_success(Service::Calls);
            health.note_failure(Service::Appends, "", start + Duration::from_secs(second));
        }
        assert!(health.read().is_unreachable);
        health.note_success(Service::Appends);
        assert_eq!(health.read(), StreamHealth::default());
    }
}
