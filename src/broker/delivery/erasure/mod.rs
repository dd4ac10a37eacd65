//! This node's part in `history/erase`: proposing a job's steps, letting go of what it has read
//! already, and the reply.

mod survey;

use std::collections::BTreeMap;

pub use survey::Survey;

use super::Delivery;
use super::consumers::Oldest;
use super::fetch::{Fetch, ReadFor};
use super::reads::Question;
use crate::api::Reply;
use crate::broker::notice::Proposal;
use crate::broker::state::{Command, ErasureJob, OwnedMessage, View, is_store_topic};

/// How often a node looks whether a job has fallen to it, or may go on.
const LOOK_INTERVAL_MS: u64 = 1000;
/// Jobs wait while the log has this many erasures that it has yet to wipe.
const MAX_UNWIPED: usize = 4096;

#[derive(Default)]
pub struct Erasing {
    /// The number of the pending request, for each job that this node has to answer.
    pub requests: BTreeMap<u64, u64>,
    pub fetch: Fetch,
    /// Whether this node's step is on its way.
    is_proposing: bool,
    /// The replies that wait for the other nodes, by the number of their request.
    replies: BTreeMap<u64, Reply>,
    /// When `drive_erasure` is next due, if there is a job.
    pub due: u64,
    /// The last serial of a retained message, and the store's revision, as of the last erasure.
    erased_at: Option<(u64, u64)>,
}

impl Erasing {
    /// Recovery finds a window's retained messages as of its row, which an erasure may have followed.
    pub fn new(view: &View<'_>) -> Self {
        Self {
            erased_at: (view.erasures().pending() > 0).then(|| counters(view)),
            ..Self::default()
        }
    }

    /// The node has given up its proposals and its requests.
    pub fn fence(&mut self) {
        self.is_proposing = false;
        self.requests.clear();
        self.replies.clear();
    }
}

fn counters(view: &View<'_>) -> (u64, u64) {
    (view.retained().serial, view.store().revision())
}

impl Delivery {
    #[inline]
    pub(super) fn erasure_deadline(&self, view: &View<'_>) -> Option<u64> {
        view.next_erasure().map(|_| self.erasing.due)
    }

    /// A job falls to its caller's node, and in case that has gone, to the first.
    pub(super) fn drive_erasure(&mut self, view: &View<'_>) {
        let erasing = &mut self.erasing;
        let Some((number, job)) = view
            .next_erasure()
            .filter(|_| erasing.due <= view.now.clock)
        else {
            return;
        };
        erasing.due = view.now.clock + LOOK_INTERVAL_MS;
        if self.role.is_member
            && (self.role.is_first || erasing.requests.contains_key(&number))
            && !erasing.is_proposing
            && !erasing.fetch.is_pending()
            && view.erasures().pending() < MAX_UNWIPED
        {
            let survey = Survey::new(view, number, job.clone());
            match job.has_messages_left() {
                true => self.ask_disk(
                    view,
                    ReadFor::Erasure,
                    Question::Erasure(survey),
                    view.ticket(),
                ),
                false => self.surveyed(view, ReadFor::Erasure, survey),
            }
        }
    }

    /// A dry run takes the same steps, on its own copy of a job.
    pub(super) fn surveyed(&mut self, view: &View<'_>, read_for: ReadFor, mut survey: Box<Survey>) {
        match (survey.conclude(view), read_for) {
            (None, _) => {}
            (Some(step), ReadFor::Request(request)) => {
                survey.job.advance(view, &step);
                if survey.job.is_done() {
                    return self.answer_read(view, request, survey.job.reply());
                }
                survey = Survey::new(view, 0, survey.job);
            }
            (Some(step), _) => {
                if self.may_propose() {
                    self.erasing.is_proposing = true;
                    self.propose(Command::Erase(step.into()));
                }
                return;
            }
        }
        self.ask_disk(
            view,
            read_for,
            Question::Erasure(survey),
            Default::default(),
        );
    }

    /// Whoever proposed it, what this node has found so far may be out of date.
    pub(super) fn erasure_stepped(&mut self, view: &View<'_>, is_stale: bool) {
        self.erasing.is_proposing &= !self.is_own(view);
        self.erasing.due = 0;
        if !is_stale {
            self.erasing.fetch = Fetch::default();
        }
    }

    pub(super) fn erasure_ended(&mut self, number: u64, job: &ErasureJob) {
        tracing::info!(
            user = ?job.user,
            filter = ?job.filter,
            from = %job.from,
            to = %job.to,
            messages = job.messages,
            retained = job.retained,
            "erased messages"
        );
        // A node that has yet to apply this could still send the messages.
        let request = self.erasing.requests.remove(&number);
        (self.erasing.replies).extend(request.map(|it| (it, job.reply())));
        self.proposals.push_back(Proposal::Rendezvous(request));
    }

    pub(super) fn all_have_erased(&mut self, view: &View<'_>, request: u64) {
        if let Some(reply) = self.erasing.replies.remove(&request) {
            self.answer_erase(view, request, reply);
        }
    }

    /// The log hides more messages from now on.
    pub(super) fn erased(&mut self, view: &View<'_>) {
        self.erasing.erased_at = Some(counters(view));
        self.holders.first_expiries.clear();
        self.restart_listings();
        self.forget_pages(view);
    }

    /// Drops all that has been read ahead for subscribers, and has them read it again.
    fn forget_pages(&mut self, view: &View<'_>) {
        self.pages = Default::default();
        let mut behind = Vec::new();
        for (key, connection) in &mut self.connections {
            if let Some(outgoing) = &mut connection.outgoing
                && std::mem::take(&mut outgoing.fetch).is_in_use()
            {
                behind.push(key);
            }
        }
        behind.into_iter().for_each(|key| self.wake(key));
        for key in view.consumers().keys() {
            let reader = &mut self.readers[key];
            let fetches = reader.fetches();
            let was_reading = fetches.map(std::mem::take).iter().any(Fetch::is_in_use);
            if let Oldest::At(offset) = reader.oldest {
                reader.oldest = Oldest::From(offset);
            }
            reader.parked_seen.clear();
            if was_reading || !view.consumers()[key].parked.is_empty() {
                self.wake_consumer(view, key);
            }
        }
    }

    /// The retained message to send again for one that a window holds. A copy from before an erasure
    /// may be of an erased one, so as after a restart, it counts only if it is still the retained one.
    pub(super) fn retained_to_resend(
        &self,
        view: &View<'_>,
        held: &OwnedMessage,
    ) -> Option<OwnedMessage> {
        let is_older = |(serial, revision)| match is_store_topic(held.name()) {
            true => held.serial() <= revision,
            false => held.serial() <= serial,
        };
        match self.erasing.erased_at.is_some_and(is_older) {
            true => {
                view.retained_in_flight(&OwnedMessage::reference(held.topic(), held.serial()).ok()?)
            }
            false => view.retained_in_flight(held),
        }
    }
}
