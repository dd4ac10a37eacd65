//! This node's side of requests: the reads that only a reply needs, waits, scripts and replies.

mod admin_log;
mod client_queries;
mod cluster;
mod counts;
mod describe;
mod erase;
mod groups;
mod history;
mod passwords;
mod pending;
mod replies;
mod retained;
mod scripts;
mod session_list;
mod status;
mod waitlist;
mod waits;

use std::collections::VecDeque;

use foldhash::HashSet;

pub use counts::CountingRead;
use describe::SessionRead;
pub use history::HistoryRead;
pub use passwords::PasswordJob;
pub use replies::ReplyQueue;
pub use scripts::{Finished, Task};

use super::fetch::{Fetch, ReadFor};
use super::reads::Question;
use super::{ConnectionKey, Delivery};
use crate::api::{Action, BridgeOp, GroupOp, Reply, RetainedOp, SET_USER, SessionOp};
use crate::auth::Identity;
use crate::broker::state::{CallId, Caller, ConsumerKey, Origin, Reveals, View};
use crate::log::Ticket;
use crate::store::{Code, Error, Json, Result};
use pending::Pending;

#[derive(Default)]
pub struct Requests {
    pending: Pending,
    /// The calls that have been proposed and not yet applied.
    unordered: HashSet<CallId>,
    /// It covers the store's last change. An answer from the store waits for this, and not for the
    /// messages since.
    store_ticket: Ticket,
    /// The answered calls, which leave in order as their tickets are released.
    answered: VecDeque<(Ticket, CallId, Reply, Option<Json>)>,
    /// A wrapping count of the bytes of replies that the store has not counted as its own effort.
    effort: usize,
    retained: retained::RetainedRequests,
    scripts: scripts::Jobs,
    passwords: passwords::PasswordsByConnection,
    searches: session_list::SessionSearches,
    client_queries: client_queries::ClientQueries,
    logged_reads: admin_log::LoggedReads,
}

/// A caller whom this node answers.
struct Requester {
    caller: Caller,
    /// A will has none, and nor has a client whose connection has ended.
    channel: Option<Channel>,
}

/// What a pending request ends with.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Channel {
    Connection(ConnectionKey),
    Call(CallId),
}

impl Delivery {
    /// Returns whether a call may be proposed. If not, it has been answered. A barrier has no caller.
    pub fn begin_call(&mut self, view: &View<'_>, call: CallId, caller: Option<&Identity>) -> bool {
        if let Some(why) = self.why_unavailable() {
            self.refuse_call(call, Code::Unavailable.because(why));
        } else if let Some(Err(why)) = caller.map(|it| self.admit_login(view, it)) {
            self.refuse_call(call, Code::Forbidden.because(why));
        } else {
            return self.requests.unordered.insert(call);
        }
        false
    }

    pub(super) fn barrier_passed(&mut self, view: &View<'_>, call: CallId) {
        if self.is_own(view) && self.requests.unordered.remove(&call) {
            self.answer_call(call, Reply::done(), None, Ticket::default());
        }
    }

    pub fn refuse_call(&mut self, call: CallId, error: Error) {
        self.requests.unordered.remove(&call);
        self.answer_call(call, error.into(), None, Ticket::default());
    }

    pub fn abandon_call(&mut self, call: CallId) {
        self.requests.pending.forget(Channel::Call(call));
        self.requests.unordered.remove(&call);
    }

    /// Returns `None` if the caller of the command being applied is not this node's to answer.
    fn requester(&mut self, view: &View<'_>, caller: Caller) -> Option<Requester> {
        let channel = match caller.origin {
            // Every node runs a will, and answers its own subscribers.
            Origin::Will(_) => None,
            _ if !self.is_own(view) => return None,
            Origin::Client(_, session) => self
                .attached
                .get(session)
                .map(|&it| Channel::Connection(it)),
            Origin::Call(call) => Some(Channel::Call(self.requests.unordered.take(&call)?)),
        };
        Some(Requester { caller, channel })
    }

    /// A wrapping count of the bytes that requests have gone through, to share out time by.
    #[inline]
    pub(super) fn effort(&self, view: &View<'_>) -> usize {
        view.store().effort().wrapping_add(self.requests.effort)
    }

    pub(super) fn replied(
        &mut self,
        view: &View<'_>,
        caller: Caller,
        reply: Reply,
        reveals: Reveals,
    ) {
        if let Some(requester) = self.requester(view, caller) {
            let sets_user = requester.caller.spec.is_some_and(|it| it.name == SET_USER);
            let reply = match requester.channel {
                Some(Channel::Connection(key)) if sets_user => self.add_password(key, reply),
                _ => reply,
            };
            self.reply(view, requester, reply, reveals);
        }
    }

    /// Answers a request that only reads, at once or when the disk has been read.
    pub(super) fn read_for(&mut self, view: &View<'_>, caller: Caller, action: Action) {
        let Some(requester) = self.requester(view, caller) else {
            return;
        };
        let caller = &requester.caller;
        let reply: Reply = match action {
            _ if requester.channel.is_none() && matches!(caller.origin, Origin::Client(..)) => {
                return;
            }
            Action::Store(op) => return self.query(view, requester, &op),
            Action::Wait { op, watch, timeout } => {
                return self.wait(view, requester, op, watch, timeout);
            }
            Action::History(op) => {
                let question = (view.validate_history(caller, &op))
                    .map(|()| HistoryRead::new(view, op, caller.rights.clone()));
                return self.ask_disk_for(
                    view,
                    requester,
                    question.map(|it| Question::History(it.into())),
                );
            }
            Action::Retained(RetainedOp::List {
                filter,
                paging,
                max_payload,
            }) => {
                return self.list_retained(view, requester, filter, paging, max_payload);
            }
            Action::Status => self.broker_status(view, &caller.rights),
            Action::Bridge(BridgeOp::List) => self.list_bridges(view),
            Action::Group(GroupOp::List(paging)) => {
                return self.count_for(view, requester, self.list_groups(view, &paging));
            }
            Action::User(op) => view.read_users(&op),
            Action::ClusterStatus => return self.ask_for_status(view, requester),
            Action::Erase(op) => return self.dry_run(view, requester, &op),
            Action::Session(SessionOp::List(query)) => {
                return self.list_sessions(view, requester, query);
            }
            Action::Session(SessionOp::Events { client_id }) => {
                return self.query_client(view, requester, &client_id, None);
            }
            Action::Session(SessionOp::Get { client_id }) => {
                match view.session_named(caller, client_id.as_deref()) {
                    Err(error) => error.into(),
                    Ok(key) => {
                        let read = Some(self.session_read(view, key).into());
                        let client_id = &view.sessions()[key].client_id;
                        return self.query_client(view, requester, client_id, read);
                    }
                }
            }
            Action::Session(
                SessionOp::Seek { .. } | SessionOp::Disconnect { .. } | SessionOp::Delete { .. },
            )
            | Action::Group(GroupOp::Set { .. } | GroupOp::Delete { .. })
            | Action::Retained(RetainedOp::Delete { .. })
            | Action::Bridge(_)
            | Action::Script(_) => {
                unreachable!("the state handles what may write")
            }
        };
        self.requests.effort = self.requests.effort.wrapping_add(reply.size());
        self.reply(view, requester, reply, Reveals::Everything);
    }

    fn count_for(&mut self, view: &View<'_>, requester: Requester, read: CountingRead) {
        let Some(reply) = read.finished() else {
            return self.ask_disk_for(view, requester, Ok(Question::Counts(read.into())));
        };
        self.requests.effort = self.requests.effort.wrapping_add(reply.size());
        self.reply(view, requester, reply, Reveals::Everything);
    }

    fn ask_disk_for(&mut self, view: &View<'_>, requester: Requester, question: Result<Question>) {
        let pending = &mut self.requests.pending;
        match question.and_then(|it| pending.check_room_for_read(&requester).and(Ok(it))) {
            Ok(question) => {
                let read_for = ReadFor::Request(pending.add_read(requester));
                self.ask_disk(view, read_for, question, view.ticket());
            }
            Err(error) => self.reply(view, requester, error.into(), Reveals::Nothing),
        }
    }

    pub(super) fn request_fetch(&mut self, read: u64) -> Option<&mut Fetch> {
        self.requests.pending.fetch(read)
    }

    pub(super) fn request_channel(&self, read: u64) -> Option<Channel> {
        self.requests.pending.channel_of(read)
    }

    /// The read began only once all that it could see was synced.
    pub(super) fn answer_read(&mut self, view: &View<'_>, read: u64, reply: Reply) {
        if let Some(requester) = self.requests.pending.take_read(read) {
            self.reply(view, requester, reply, Reveals::Nothing);
        }
    }

    /// Whoever has the reply to a seek finds the cursor in its place, and what lay before it let go.
    pub(super) fn sought(
        &mut self,
        view: &View<'_>,
        caller: Caller,
        reply: Reply,
        consumer: ConsumerKey,
        is_new: bool,
    ) {
        if is_new {
            self.hold_cursor(consumer, view.now.clock);
        }
        let Some(requester) = self.requester(view, caller) else {
            return;
        };
        let pending = &mut self.requests.pending;
        if view.consumers()[consumer].is_seeking()
            && requester.caller.is_listening()
            && pending.check_room_for_read(&requester).is_ok()
        {
            self.readers[consumer]
                .seeks
                .push((pending.add_read(requester), reply));
        } else {
            self.reply(view, requester, reply, Reveals::Everything);
        }
    }

    pub(super) fn answer_seeks(&mut self, view: &View<'_>, consumer: ConsumerKey) {
        for (seek, reply) in std::mem::take(&mut self.readers[consumer].seeks) {
            if let Some(requester) = self.requests.pending.take_read(seek) {
                self.reply(view, requester, reply, Reveals::Everything);
            }
        }
    }

    /// A connection's waits and unsent replies end with it.
    pub(super) fn forget_requests(&mut self, key: ConnectionKey) {
        self.requests.pending.forget(Channel::Connection(key));
        self.requests.passwords.remove(&key);
        self.connections[key].replies = None;
    }

    /// Tells callers who still wait. MQTT clients are told by their DISCONNECT.
    pub(super) fn fail_requests(&mut self, view: &View<'_>, why: &str) {
        self.erasing.fence();
        let error = || Code::Unavailable.because(why);
        for requester in self
            .abandon_scripts()
            .into_iter()
            .chain(self.requests.pending.take_all())
        {
            self.reply(view, requester, error().into(), Reveals::Nothing);
        }
        for call in std::mem::take(&mut self.requests.unordered) {
            self.refuse_call(call, error());
        }
    }
}
