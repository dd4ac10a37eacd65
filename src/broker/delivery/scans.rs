//! Sending retained messages to new subscriptions, and sharing out the time that searching takes.
//!
//! A turn for each of thousands of connections would add up to a stall. So searches that find
//! nothing draw on one budget, and when that is spent they go on from `tick`, one after another.

use std::collections::VecDeque;
use std::sync::Arc;

use super::catch_up::Progress;
use super::output::Lane;
use super::sharing::Backing;
use super::{ConnectionKey, Delivery};
use crate::broker::state::{
    DeliveryOptions, InFlight, Scan, ScanStep, SessionKey, Source, Via, View,
};

/// How many messages all searches together look at between two ticks.
pub const TICK_EFFORT: usize = 4096;
/// One search that has had to wait does this much before the next.
const QUEUED_EFFORT: usize = 512;
/// A search may always do this much, which is enough to find a message that is near.
const FREE_EFFORT: usize = 6;

#[derive(Default)]
pub struct ScanQueue {
    /// The connections whose search is waiting. Each is here once.
    waiting: VecDeque<ConnectionKey>,
    /// How much of `TICK_EFFORT` connections have used in their own turns.
    spent: usize,
}

impl Delivery {
    /// Starts what a SUBSCRIBE sets off on its own node.
    pub(super) fn subscribed(
        &mut self,
        view: &View<'_>,
        session: SessionKey,
        name: &Arc<str>,
        sends_retained: bool,
    ) {
        let Some(&key) = self.attached.get(session) else {
            return;
        };
        let session = &view.sessions()[session];
        let subscription = session.subscriptions[name];
        if let Some(consumer) = subscription.consumer {
            self.release_cursor(view, consumer);
        }
        if !sends_retained {
            return;
        }
        // It looks with a copy, so that of a session's scans only the first holds a topic.
        let (scan, effort) = (Scan::new(view, name.clone(), subscription.options), &mut {
            FREE_EFFORT
        });
        if let ScanStep::End =
            (scan.clone()).peek(view, &self.sys_retained, session.rights(), effort)
        {
            return;
        }
        (self.connections[key].outgoing().outbox.scans).push_back(scan);
        if self.connections[key].is_durable {
            // SUBACK promises the retained messages too.
            let ticket = self.report_ticket(key);
            self.write(key, Lane::Barrier, ticket, |_, _| {});
        }
    }

    pub(super) fn cancel_scan(&mut self, session: SessionKey, name: &str) {
        if let Some(&key) = self.attached.get(session)
            && (self.connections[key].outgoing.as_mut())
                .is_some_and(|it| it.outbox.cancel_scan(name))
        {
            self.touch(key);
        }
    }

    /// Goes on with an open connection's first scan. Also returns the effort that it took.
    fn search(&mut self, view: &View<'_>, key: ConnectionKey, most: usize) -> (ScanStep, usize) {
        let (rights, mut left) = (self.session_of(view, key).rights(), most);
        let step = match self.connections[key].outgoing().outbox.scans.front_mut() {
            Some(scan) => scan.peek(view, &self.sys_retained, rights, &mut left),
            None => ScanStep::End,
        };
        (step, most - left)
    }

    pub(super) fn send_next_retained(&mut self, view: &View<'_>, key: ConnectionKey) -> Progress {
        if self.connections[key].outgoing().is_scan_queued {
            return Progress::Blocked;
        }
        self.touch(key);
        let (step, effort) = self.search(view, key, FREE_EFFORT + TICK_EFFORT - self.scans.spent);
        self.scans.spent += effort.saturating_sub(FREE_EFFORT);
        let session = self.session_of(view, key);
        let outgoing = self.connections[key].outgoing();
        let scans = &mut outgoing.outbox.scans;
        let owned = match step {
            ScanStep::Found(message) => message,
            ScanStep::Pause => {
                outgoing.is_scan_queued = true;
                self.scans.waiting.push_back(key);
                return Progress::Blocked;
            }
            ScanStep::End => {
                scans.pop_front();
                return Progress::Made(1 + effort);
            }
        };
        let (message, options) = (owned.get(), scans[0].options);
        // A subscription that has a cursor gets by it all that history keeps.
        let is_replayed = !session.consumers.is_empty()
            && (session.subscriptions.get(&scans[0].filter))
                .is_some_and(|it| it.consumer.is_some())
            && view.is_in_history(message.topic);
        if !is_replayed && !options.declines(&message, session.number) {
            let options = DeliveryOptions {
                retain: true,
                ..DeliveryOptions::of(&message, options)
            };
            if !self.has_room(key, options.qos) {
                return Progress::Blocked;
            }
            let Ok(shared) = self.hold_retained(view, key, &owned) else {
                return Progress::Blocked;
            };
            let entry = InFlight::new(Source::Retained(owned.for_window()), options, Via::Plain);
            let backing = shared.as_ref().map_or(Backing::Nothing, Backing::Buffer);
            self.send(view, key, &message, backing, entry);
        }
        self.connections[key].outgoing().outbox.scans[0].pass(message.topic);
        Progress::Made(4 + effort)
    }

    #[inline]
    pub(super) fn has_searches(&self) -> bool {
        !self.scans.waiting.is_empty() || self.has_listings()
    }

    /// Does one tick's share of the searches that wait, and wakes the connections whose have ended.
    pub(super) fn continue_searches(&mut self, view: &View<'_>) {
        let mut spent = 0;
        while spent < TICK_EFFORT
            && let Some(key) = self.scans.waiting.pop_front()
        {
            if (self.connections.get(key)).is_none_or(|it| it.session.is_none()) {
                continue;
            }
            let (step, effort) = self.search(view, key, QUEUED_EFFORT);
            spent += FREE_EFFORT + effort;
            if let ScanStep::Pause = step {
                self.scans.waiting.push_back(key);
            } else {
                self.connections[key].outgoing().is_scan_queued = false;
                self.wake(key);
            }
        }
        self.scans.spent = spent.min(TICK_EFFORT);
        self.continue_listing(view);
    }
}
