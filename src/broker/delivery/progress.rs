//! Reporting how far this node's subscribers have come, so that the state can follow.

use std::collections::VecDeque;

use super::{ConnectionKey, Delivery};
use crate::broker::notice::{Durability, Notice};
use crate::broker::state::{ClientAction, CursorMove, DisconnectCause, Report, SessionKey, View};
use crate::log::Ticket;
use crate::mqtt::Reason;

/// How far subscribers' QoS 1 progress may lag on disk. A crash repeats that much.
pub const REPORT_INTERVAL_MS: u64 = 100;
/// Cursors that have only followed the head are reported while a report has no more than this many.
const MAX_IDLE_CURSORS: usize = 4096;

/// How many reports that nothing waits for are made in one turn.
const REPORTS_PER_TURN: usize = 1024;

#[derive(Default)]
pub struct Reports {
    /// The connections that have something to report, or had until they reported on their own.
    dirty: VecDeque<ConnectionKey>,
    /// How many of them, from the front, the round that is under way has yet to take.
    left: usize,
    /// Those whose reports something waits for. Each is here at most once for each message.
    urgent: Vec<ConnectionKey>,
    /// When the next round is due.
    due: u64,
}

impl Delivery {
    /// Notes that a connection's outbox has changed, which a durable session has to report.
    #[inline]
    pub(super) fn touch(&mut self, key: ConnectionKey) {
        if self.connections[key].is_durable {
            self.report_later(key);
        }
    }

    #[inline]
    pub(super) fn report_later(&mut self, key: ConnectionKey) {
        if !std::mem::replace(&mut self.connections[key].outgoing().is_dirty, true) {
            self.reports.dirty.push_back(key);
        }
    }

    pub(super) fn report_soon(&mut self, key: ConnectionKey) {
        self.report_later(key);
        if self.reports.urgent.last() != Some(&key) {
            self.reports.urgent.push(key);
        }
        self.reports.due = 0;
    }

    /// The ticket that is released once the connection's next report is durable.
    pub(super) fn report_ticket(&mut self, key: ConnectionKey) -> Ticket {
        self.report_soon(key);
        self.hurry();
        self.storage.next_report
    }

    #[inline]
    pub fn report_deadline(&self) -> Option<u64> {
        (!self.reports.dirty.is_empty()).then_some(self.reports.due)
    }

    /// Proposes all reports if it is the log that makes them durable.
    pub fn report_for_log(&mut self, view: &View<'_>) {
        if self.durability == Durability::Sync {
            self.report_all(view);
        }
    }

    /// Proposes the reports that something waits for, and a turn of the others.
    pub(super) fn report_all(&mut self, view: &View<'_>) {
        if self.reports.dirty.is_empty() {
            return;
        }
        let Reports {
            dirty,
            left,
            urgent,
            ..
        } = &mut self.reports;
        let round = if *left == 0 { dirty.len() } else { *left };
        *left = round.saturating_sub(REPORTS_PER_TURN);
        let mut keys = Vec::from_iter(dirty.drain(..round - *left));
        keys.append(urgent);
        for key in keys {
            let outgoing = self
                .connections
                .get(key)
                .and_then(|it| it.outgoing.as_ref());
            if outgoing.is_some_and(|it| it.is_dirty) {
                self.report(view, key, false);
            }
        }
        let pause = if self.reports.left == 0 {
            REPORT_INTERVAL_MS
        } else {
            0
        };
        self.reports.due = view.now.clock + pause;
        if self.durability == Durability::Order {
            self.notify(Notice::Reported(self.storage.next_report));
            self.storage.next_report.0 += 1;
        }
    }

    /// `is_last` says that the connection may not have another chance.
    pub(super) fn report(&mut self, view: &View<'_>, key: ConnectionKey, is_last: bool) {
        if let Some(report) = self.make_report(view, key, is_last) {
            self.propose(self.connections[key].command(ClientAction::Report(report.into())));
        }
    }

    pub(super) fn make_report(
        &mut self,
        view: &View<'_>,
        key: ConnectionKey,
        is_last: bool,
    ) -> Option<Report> {
        let (session, head) = (self.session_of(view, key), view.head());
        let counts_deliveries = is_last && !self.is_stopping();
        let outgoing = self.connections[key].outgoing.as_mut()?;
        outgoing.is_dirty = false;
        if counts_deliveries {
            outgoing.note_in_flight();
        }
        let mut report = Report {
            outbox: session.is_durable.then(|| outgoing.outbox.progress(head)),
            acknowledged: std::mem::take(&mut outgoing.acknowledged),
            setbacks: std::mem::take(&mut outgoing.setbacks),
            cursors: Vec::new(),
        };
        for &key in &session.consumers {
            let (consumer, reader) = (&view.consumers()[key], &mut self.readers[key]);
            let is_wanted = reader.is_dirty || (is_last && report.cursors.len() < MAX_IDLE_CURSORS);
            if let Some((position, cursor)) = reader.position.zip(consumer.cursor.as_ref())
                && is_wanted
                && cursor.is_placed()
                && (cursor.is_owed || session.is_durable)
            {
                reader.is_dirty = false;
                report.cursors.push(CursorMove {
                    consumer: consumer.number,
                    version: consumer.version,
                    to: position.at(head),
                });
            }
        }
        let is_empty = report.acknowledged.is_empty()
            && report.setbacks.is_empty()
            && report.cursors.is_empty();
        (session.is_durable || !is_empty).then_some(report)
    }

    pub(super) fn refuse_large_report(&mut self, view: &View<'_>, session: SessionKey) {
        if let Some(&key) = self.attached.get(session) {
            let why = "the session's progress is larger than the cluster's stream allows";
            self.disconnect_for(
                view,
                key,
                DisconnectCause::Kicked,
                Reason::QUOTA_EXCEEDED,
                why,
            );
        }
    }
}
