//! What a session is owed on its plain subscriptions, and its reports of how far it has come.
//!
//! Sending is not a command. A connection works on a copy of its session's outbox and cursors, and
//! reports now and then. The state follows those reports as recovery follows rows, so to a session
//! the death of its node is just a crash.

use std::collections::VecDeque;
use std::ops::Range;

use super::window::Window;
use super::{Backlog, Context, CursorMove, Event, InFlight, Scan, SessionKey, Setback, State};
use crate::log::Offset;
use crate::log::codec::{Decoder, Encode, Malformed};

#[derive(Clone, Default)]
pub struct Outbox {
    pub window: Window,
    pub backlog: Backlog,
    /// There is at most one for each subscription, and the oldest is first.
    pub scans: VecDeque<Scan>,
    /// How many messages the session has lost, apart from those that expired.
    pub dropped: u64,
}

/// An outbox without its backlog, of which only the start is given. It is also the outbox's row.
#[derive(Clone)]
pub struct OutboxProgress {
    dropped: u64,
    backlog_start: Offset,
    window: Window,
    scans: VecDeque<Scan>,
}

/// One session's progress. It is applied whole, since a message that has left a cursor or a group
/// must be in the session's window.
#[derive(Default)]
pub struct Report {
    /// Only a durable session reports its outbox.
    pub outbox: Option<OutboxProgress>,
    pub cursors: Vec<CursorMove>,
    /// The assigned messages that it has finished with, each with the number of its group.
    pub acknowledged: Vec<(u64, Offset)>,
    pub setbacks: Vec<Setback>,
}

impl Outbox {
    /// How many messages count towards `sessions.max_backlog`, those in flight included.
    #[inline]
    pub fn owed(&self) -> u64 {
        self.backlog.len() + self.window.backlog()
    }

    /// The lowest offset that is owed, unless a group answers for it.
    pub fn oldest(&self) -> Option<Offset> {
        let own = self.window.iter().filter(|entry| !entry.is_assigned);
        let queued = self.backlog.front().map(|(offset, _)| offset);
        own.filter_map(InFlight::offset).chain(queued).min()
    }

    /// About how many bytes it holds on disk.
    pub fn bytes(&self) -> u64 {
        self.backlog.mean_size() * self.owed()
    }

    /// Returns whether the subscription with this name had a scan.
    pub fn cancel_scan(&mut self, name: &str) -> bool {
        let index = self.scans.iter().position(|scan| &*scan.filter == name);
        index.and_then(|index| self.scans.remove(index)).is_some()
    }

    /// Lets go of what a seek has passed, as `Event::Swept` describes it.
    pub fn sweep(
        &mut self,
        consumer: u64,
        by_consumer: &[Range<Offset>],
        by_backlog: &[Range<Offset>],
    ) {
        self.window.release(consumer, by_consumer);
        self.window.release(0, by_backlog);
        self.backlog.remove(by_backlog);
    }

    pub fn progress(&self, head: Offset) -> OutboxProgress {
        OutboxProgress {
            dropped: self.dropped,
            backlog_start: self.backlog.start(head),
            window: self.window.to_resend(),
            scans: self.scans.clone(),
        }
    }

    pub(super) fn follow(&mut self, progress: OutboxProgress) {
        self.dropped = self.dropped.max(progress.dropped);
        self.backlog.discard_below(progress.backlog_start);
        (self.window, self.scans) = (progress.window, progress.scans);
    }
}

impl OutboxProgress {
    pub fn encode(&self, out: &mut Vec<u8>) {
        out.put_varint(self.dropped);
        out.put_varint(self.backlog_start);
        self.window.encode(out);
        out.put_list(&self.scans, |out, scan| scan.encode(out));
    }

    pub fn decode(input: &mut Decoder<'_>) -> Result<Self, Malformed> {
        Ok(Self {
            dropped: input.varint()?,
            backlog_start: input.varint()?,
            window: Window::decode(input)?,
            scans: input.list(Scan::decode)?.into(),
        })
    }
}

impl State {
    pub(super) fn accept_report(&mut self, cx: &mut Context<'_>, key: SessionKey, report: &Report) {
        if let Some(progress) = &report.outbox {
            debug_assert!(progress.backlog_start <= cx.journal.next_offset());
            let outbox = self.sessions[key].outbox_mut();
            outbox.follow(progress.clone());
            self.retained.resolve_references(outbox);
            self.outbox_changed(cx, key);
        }
        for moved in &report.cursors {
            if let Some(&consumer) = self.consumer_numbers.get(&moved.consumer)
                && self.consumers[consumer].move_cursor(moved, cx.journal.next_offset())
            {
                self.touch_consumer(consumer);
            }
        }
        let member = self.sessions[key].number;
        for of_group in report.acknowledged.chunk_by(|a, b| a.0 == b.0) {
            if let Some(&group) = self.consumer_numbers.get(&of_group[0].0) {
                for &(_, offset) in of_group {
                    self.consumers[group].acknowledge(offset, member);
                }
                self.touch_consumer(group);
                cx.emit(self, Event::ConsumerChanged(group));
            }
        }
        for setback in &report.setbacks {
            self.take_setback(cx, member, setback);
        }
    }
}
