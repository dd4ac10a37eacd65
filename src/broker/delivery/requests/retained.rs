//! `retained/*`: a list that is gathered over as many turns as it takes, and a deletion's reply.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;

use super::Requester;
use crate::api::{DeletedCount, PayloadStart, Reply, RetainedJson, RetainedList};
use crate::auth::Rights;
use crate::broker::delivery::Delivery;
use crate::broker::delivery::scans::TICK_EFFORT;
use crate::broker::state::{Caller, OwnedMessage, Retained, Reveals, Scan, ScanStep, View};
use crate::store::{Code, ListPage, Paging, WallTime, to_json};

/// A listing whose page is larger than this keeps the turn, so that only one such page is held.
const SMALL_PAGE: usize = 64 << 10;

#[derive(Default)]
pub struct RetainedRequests {
    /// The listings that take turns, each with the number of its pending request.
    listings: VecDeque<(u64, Listing)>,
    /// The pending request of each clearing that is to be answered here, by the clearing's number.
    clearings: HashMap<u64, u64>,
}

struct Listing {
    filter: Arc<str>,
    paging: Paging,
    max_payload: Option<usize>,
    scan: Scan,
    rights: Rights,
    page: ListPage,
}

impl Listing {
    fn new(filter: Arc<str>, paging: Paging, max_payload: Option<usize>, rights: Rights) -> Self {
        Self {
            scan: Scan::of_all(filter.clone(), paging.after.clone().unwrap_or_default()),
            page: ListPage::new(paging.limit),
            filter,
            paging,
            max_payload,
            rights,
        }
    }

    /// Does one turn's work. Returns the reply if that completes it.
    fn advance(&mut self, view: &View<'_>, others: &Retained) -> Option<Reply> {
        let mut effort = TICK_EFFORT;
        loop {
            match self.scan.peek(view, others, &self.rights, &mut effort) {
                ScanStep::Pause => return None,
                ScanStep::Found(_) if effort == 0 => return None,
                ScanStep::Found(message)
                    if self.page.push(&retained_json(&message, self.max_payload)) =>
                {
                    self.scan.pass(message.name());
                    effort = effort.saturating_sub(4 + message.size() / 256);
                }
                ScanStep::Found(_) | ScanStep::End => break,
            }
        }
        Some(Reply::success(&RetainedList {
            messages: self.page.items(),
            more: self.page.has_more(),
        }))
    }
}

fn retained_json(owned: &OwnedMessage, max_payload: Option<usize>) -> Vec<u8> {
    let message = owned.get();
    to_json(&RetainedJson {
        time: owned.stamp().map(|stamp| WallTime(stamp.wall)),
        topic: message.topic,
        qos: message.qos,
        payload: PayloadStart::of(message.payload, max_payload).to_json(),
    })
}

impl Delivery {
    pub(super) fn list_retained(
        &mut self,
        view: &View<'_>,
        requester: Requester,
        filter: Arc<str>,
        paging: Paging,
        max_payload: Option<usize>,
    ) {
        let pending = &mut self.requests.pending;
        let checked = view.validate_filter(&requester.caller, &filter);
        if let Err(error) = checked.and_then(|()| pending.check_room_for_read(&requester)) {
            return self.reply(view, requester, error.into(), Reveals::Nothing);
        }
        let listing = Listing::new(filter, paging, max_payload, requester.caller.rights.clone());
        let read = pending.add_read(requester);
        self.requests.retained.listings.push_back((read, listing));
    }

    #[inline]
    pub(in crate::broker::delivery) fn has_listings(&self) -> bool {
        !self.requests.retained.listings.is_empty()
    }

    /// Has the listings start again, since what they have gathered may have been erased.
    pub(in crate::broker::delivery) fn restart_listings(&mut self) {
        for (_, it) in &mut self.requests.retained.listings {
            *it = Listing::new(
                it.filter.clone(),
                it.paging.clone(),
                it.max_payload,
                it.rights.clone(),
            );
        }
    }

    /// Gives a turn to the next listing whose caller is still there.
    pub(in crate::broker::delivery) fn continue_listing(&mut self, view: &View<'_>) {
        let (listings, pending) = (&mut self.requests.retained.listings, &self.requests.pending);
        let mut all = std::iter::from_fn(|| listings.pop_front());
        let Some((read, mut listing)) = all.find(|(it, _)| pending.channel_of(*it).is_some())
        else {
            return;
        };
        match listing.advance(view, &self.sys_retained) {
            Some(reply) => self.answer_pending(view, read, reply),
            None if listing.page.size() > SMALL_PAGE => listings.push_front((read, listing)),
            None => listings.push_back((read, listing)),
        }
    }

    pub(in crate::broker::delivery) fn await_clearing(
        &mut self,
        view: &View<'_>,
        caller: Caller,
        number: u64,
    ) {
        let Some(requester) = self.requester(view, caller) else {
            return;
        };
        let pending = &mut self.requests.pending;
        let reply = match pending.check_room_for_read(&requester) {
            _ if !requester.caller.is_listening() => Reply::done(),
            Ok(()) => {
                let read = pending.add_read(requester);
                self.requests.retained.clearings.insert(number, read);
                return;
            }
            Err(error) => {
                let why = format!("the deletion goes on without a reply: {}", error.message);
                Code::Unavailable.because(why).into()
            }
        };
        self.reply(view, requester, reply, Reveals::Everything);
    }

    pub(in crate::broker::delivery) fn cleared(
        &mut self,
        view: &View<'_>,
        number: u64,
        deleted: u64,
    ) {
        if let Some(read) = self.requests.retained.clearings.remove(&number) {
            let reply = Reply::success(&DeletedCount { deleted });
            self.answer_pending(view, read, reply);
        }
    }

    fn answer_pending(&mut self, view: &View<'_>, read: u64, reply: Reply) {
        if let Some(requester) = self.requests.pending.take_read(read) {
            self.reply(view, requester, reply, Reveals::Everything);
        }
    }
}
