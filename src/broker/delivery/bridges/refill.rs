//! Searching history, outside the lock, for what a bridge is to send again.

use std::sync::Arc;

use crate::auth::Rights;
use crate::broker::delivery::Delivery;
use crate::broker::delivery::fetch::{ReadFor, query_history};
use crate::broker::delivery::reads::Question;
use crate::broker::state::{
    Audience, BridgeStep, ConsumerKey, HistoryView, Locator, Refill, RefillStep, Start, View,
};
use crate::log::{self, Reader};

/// A step ends once it has this many ranges, or after this many pages.
const MAX_RANGES: usize = 1024;
const MAX_PAGES: usize = 64;

/// The search for one step of a refill.
pub struct RefillSearch {
    refill: Refill,
    /// The filters that have yet to be looked up, or the one to search for.
    filters: Vec<Arc<str>>,
    locator: Option<Locator>,
    readers: [Rights; 1],
    echo_origin: u64,
    history: HistoryView,
    pages: usize,
    step: RefillStep,
}

impl RefillSearch {
    /// It blocks on the disk, and returns whether the step is complete.
    pub fn take_turn(&mut self, reader: &Reader) -> Result<bool, log::Error> {
        let Some(filter) = self.filters.last().cloned() else {
            return Ok(true);
        };
        let Some(lookup) = self.refill.lookup else {
            return self.search(reader, filter);
        };
        // A count is of each filter's own messages, and the bridge starts at the earliest of them.
        let locator = (self.locator)
            .get_or_insert_with(|| Locator::start(lookup, self.history.start_of(&filter)));
        let audience = Audience {
            history: &self.history,
            filter: &filter,
            readers: &self.readers,
        };
        if let Some(start) = locator.advance(reader, audience, &mut reader.turn())? {
            self.step.reached.offset = self.step.reached.offset.min(start.offset);
            self.step.reached.after_gap |= start.after_gap;
            self.locator = None;
            self.filters.pop();
        }
        Ok(self.filters.is_empty())
    }

    fn search(&mut self, reader: &Reader, filter: Arc<str>) -> Result<bool, log::Error> {
        let (history, end) = (&self.history, self.refill.offsets.end);
        let from = self.refill.next.max(history.start_of(&filter));
        let mut page = reader.read(&query_history(filter, from, false, usize::MAX))?;
        let RefillStep { found, bytes, .. } = &mut self.step;
        page.for_each(|message| {
            if message.offset < end
                && message.origin != self.echo_origin
                && history.timeline.wall_of(message) >= self.refill.not_before
                && history.shows(message, &self.readers)
            {
                *bytes += message.size() as u64;
                match found.last_mut().filter(|it| it.end == message.offset) {
                    Some(last) => last.end += 1,
                    None => found.push(message.offset..message.offset + 1),
                }
            }
        });
        self.pages += 1;
        self.refill.next = if page.next() > from {
            page.next().min(end)
        } else {
            end
        };
        self.step.reached.offset = self.refill.next;
        self.step.reached.after_gap |= page.lost();
        Ok(self.refill.next == end
            || self.pages == MAX_PAGES
            || self.step.found.len() >= MAX_RANGES)
    }
}

impl Delivery {
    pub(in crate::broker::delivery) fn plan_refill(&mut self, view: &View<'_>, key: ConsumerKey) {
        let consumer = &view.consumers()[key];
        let bridge = consumer.as_bridge();
        let is_free = !self.readers[key].cursor_fetch.is_pending();
        let Some(refill) = bridge.refill.clone().filter(|_| is_free) else {
            return;
        };
        let filters = bridge.filters.iter().map(|it| Arc::from(&**it));
        let session = view.session_served(bridge);
        let search = RefillSearch {
            filters: match refill.lookup {
                Some(_) => filters.collect(),
                None => filters.skip(refill.filter).take(1).collect(),
            },
            locator: None,
            readers: [session.map_or_else(Rights::unrestricted, |it| it.rights().clone())],
            echo_origin: consumer.echo_origin(),
            history: view.history(),
            pages: 0,
            step: RefillStep {
                version: consumer.version,
                history_version: view.history_version(),
                reached: Start {
                    offset: refill.offsets.end,
                    after_gap: false,
                },
                found: Vec::new(),
                bytes: 0,
            },
            refill,
        };
        let question = Question::Refill(search.into());
        self.ask_disk(view, ReadFor::Cursor(key), question, view.ticket());
    }

    pub(in crate::broker::delivery) fn propose_refill(
        &mut self,
        view: &View<'_>,
        key: ConsumerKey,
        search: RefillSearch,
    ) {
        if self.may_propose() {
            self.readers[key].is_planning = true;
            self.propose_bridge_step(view, key, BridgeStep::Refill(search.step));
        }
    }
}
