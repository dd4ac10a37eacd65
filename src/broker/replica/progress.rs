//! A subscriber's progress, which its node makes alone and then reports.
//!
//! While a durable session is connected here, its outbox and cursors are working copies, and the
//! `agreed` ones are what the other nodes have. When the connection ends the copies are thrown away.

use super::Notice;
use crate::broker::Core;
use crate::broker::keys::{FeedKey, SessionKey};
use crate::broker::presence::Departure;
use crate::broker::rows;
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::log::{Offset, Ticket};
use crate::mqtt::Reason;

/// Cursors that have only followed the head are reported while a report has no more than this many.
const MAX_IDLE_CURSORS: usize = 4096;

/// One session's progress. It is applied whole: a message that has left a cursor or a group must be
/// in the session's window.
#[derive(Default)]
pub struct Report {
    /// The row of its outbox. Empty if the session is not durable.
    outbox: Vec<u8>,
    cursors: Vec<Place>,
    /// By the number of the group that lent them.
    settled: Vec<(u64, Offset)>,
}

/// Where a feed's cursor is.
#[derive(Clone, Copy)]
pub struct Place {
    pub feed: u64,
    /// `Feed::version`. A place from before the cursor was last put somewhere is stale.
    pub version: u64,
    pub next: Offset,
    pub after_gap: bool,
}

impl Place {
    pub fn encode(self, out: &mut Vec<u8>) {
        for number in [self.feed, self.version, self.next, self.after_gap.into()] {
            out.put_varint(number);
        }
    }

    pub fn decode(input: &mut Decoder<'_>) -> Result<Self, Malformed> {
        Ok(Self {
            feed: input.varint()?,
            version: input.varint()?,
            next: input.varint()?,
            after_gap: input.varint()? != 0,
        })
    }
}

impl Report {
    pub fn encode(&self, out: &mut Vec<u8>) {
        out.put_bytes(&self.outbox);
        out.put_varint(self.cursors.len() as u64);
        self.cursors.iter().for_each(|place| place.encode(out));
        out.put_varint(self.settled.len() as u64);
        for &(group, offset) in &self.settled {
            out.put_varint(group);
            out.put_varint(offset);
        }
    }

    pub fn decode(input: &mut Decoder<'_>) -> Result<Self, Malformed> {
        Ok(Self {
            outbox: input.bytes()?.to_vec(),
            cursors: (0..input.varint()?)
                .map(|_| Place::decode(input))
                .collect::<Result<_, _>>()?,
            settled: (0..input.varint()?)
                .map(|_| Ok((input.varint()?, input.varint()?)))
                .collect::<Result<_, _>>()?,
        })
    }
}

impl Core {
    /// The session has just been given a connection on this node.
    pub(in crate::broker) fn start_working_copies(&mut self, key: SessionKey) {
        let session = &mut self.sessions[key];
        if session.is_durable {
            // A report can be ordered after the UNSUBSCRIBE that ended one of its scans.
            let subscriptions = &session.subscriptions;
            if let Some(outbox) = &mut session.outbox {
                outbox.scans.retain(|scan| {
                    subscriptions
                        .get(&scan.filter)
                        .is_some_and(|it| it.feed.is_none_or(|feed| self.feeds[feed].is_plain()))
                });
            }
            session.agreed = Some(Box::new(session.outbox().copy()));
        }
        for feed in session.feeds.clone() {
            self.agree_on_cursor(key, feed);
        }
    }

    /// Takes a session's own cursor, as it is now, for what every node has.
    pub(in crate::broker) fn agree_on_cursor(&mut self, key: SessionKey, feed: FeedKey) {
        let feed = &mut self.feeds[feed];
        if self.sessions[key].connection.is_some() && !feed.is_shared() {
            feed.agreed = (feed.cursor.as_ref())
                .map(|cursor| Box::new(cursor.copy_at(self.journal.next_offset())));
        }
    }

    pub(in crate::broker) fn drop_working_copies(&mut self, key: SessionKey) {
        self.replica().settled.remove(&key);
        let session = &mut self.sessions[key];
        session.outbox = session.agreed.take();
        session.is_dirty = false;
        for &feed in &session.feeds {
            let feed = &mut self.feeds[feed];
            if let Some(agreed) = feed.agreed.take() {
                (feed.cursor, feed.is_dirty) = (Some(*agreed), false);
            }
        }
    }

    pub(super) fn report_deadline(&self) -> Option<u64> {
        let durability = &self.durability;
        (!durability.dirty_sessions.is_empty()).then_some(durability.progress_due)
    }

    pub(super) fn is_report_due(&self) -> bool {
        self.report_deadline()
            .is_some_and(|at| at <= self.now.clock)
    }

    /// The ticket that is released once the session's next report has been ordered.
    pub(in crate::broker) fn report_ticket(&mut self, key: SessionKey) -> Ticket {
        self.mark_for_report(key);
        self.durability.progress_due = 0;
        Ticket(self.replica().last_report.0 + 1)
    }

    pub(in crate::broker) fn mark_for_report(&mut self, key: SessionKey) {
        let session = &mut self.sessions[key];
        if session.connection.is_some() && !std::mem::replace(&mut session.is_dirty, true) {
            self.durability.dirty_sessions.push(key);
        }
    }

    pub(in crate::broker) fn report_progress(&mut self) {
        if self.durability.dirty_sessions.is_empty() {
            return;
        }
        for key in std::mem::take(&mut self.durability.dirty_sessions) {
            // Recovery also marks sessions, which then have no connection.
            let connection = self.sessions.get_mut(key).and_then(|it| {
                let was_dirty = std::mem::take(&mut it.is_dirty);
                it.connection.filter(|_| was_dirty)
            });
            if let Some(connection) = connection
                && !self.report_session(key, false)
            {
                let why = "the session's progress is larger than NATS's max_payload";
                self.log_departure(connection, why);
                self.close(
                    connection,
                    Departure::Kicked,
                    Some((Reason::QUOTA_EXCEEDED, why)),
                );
            }
        }
        self.durability.postpone_progress(self.now.clock);
        let replica = self.replica();
        replica.last_report.0 += 1;
        let ticket = replica.last_report;
        self.notify(Notice::Reported(ticket));
    }

    /// False if the report does not fit an entry.
    pub(in crate::broker) fn report_session(&mut self, key: SessionKey, is_last: bool) -> bool {
        let head = self.journal.next_offset();
        let settled = self.replica().settled.remove(&key).unwrap_or_default();
        let number_of = |(feed, offset)| Some((self.feeds.get(feed)?.number, offset));
        let mut report = Report {
            settled: settled.into_iter().filter_map(number_of).collect(),
            ..Report::default()
        };
        let session = &mut self.sessions[key];
        session.is_dirty = false;
        if session.is_durable {
            let dropped = session.dropped;
            session.outbox().encode(dropped, head, &mut report.outbox);
        }
        for &feed in &session.feeds {
            let feed = &mut self.feeds[feed];
            let is_wanted = feed.is_dirty || (is_last && report.cursors.len() < MAX_IDLE_CURSORS);
            if is_wanted
                && feed
                    .agreed
                    .as_ref()
                    .is_some_and(|it| it.is_owed || session.is_durable)
            {
                feed.is_dirty = false;
                report.cursors.extend(feed.place(head));
            }
        }
        if !session.is_durable && report.settled.is_empty() && report.cursors.is_empty() {
            return true;
        }
        let report = &report;
        self.notify(Notice::Report {
            session: key,
            report,
        })
    }

    pub(super) fn apply_report(
        &mut self,
        key: SessionKey,
        report: &Report,
    ) -> Result<(), Malformed> {
        if !report.outbox.is_empty() {
            self.restore_outbox(key, &report.outbox)?;
            let row_key = rows::key(self.sessions[key].number, &[]);
            self.journal.put(rows::OUTBOXES, &row_key, &report.outbox);
        }
        for place in &report.cursors {
            if let Some(&feed) = self.feed_numbers.get(&place.feed)
                && self.feeds[feed].version == place.version
            {
                self.feeds[feed].move_agreed_cursor(place);
                self.store_feed(feed);
            }
        }
        for (group, offset) in &report.settled {
            if let Some(&feed) = self.feed_numbers.get(group) {
                self.end_loan(feed, *offset, self.sessions[key].number);
            }
        }
        Ok(())
    }
}
