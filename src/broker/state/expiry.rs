//! What ends with time: deadlines, putting them off, and messages that expire while they are owed.

use std::sync::Arc;

use super::work::SESSION_WORK;
use super::{Backlog, Context, CursorPosition, DropCause, Event, SessionKey, State, turn_work};
use crate::auth::Identity;
use crate::log::Offset;
use crate::store::{Now, Owner, Store};

/// How many deadlines one command meets in format 1, whatever their work.
const DEADLINES_PER_COMMAND: usize = 1024;
/// A will can be a large transaction, and a command is one record of the log.
const WRITTEN_BYTES_PER_COMMAND: usize = 8 << 20;

/// Deadlines that fall together are met in this order.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Deadline {
    Will(Arc<str>),
    /// The number orders sessions the same way on every node.
    Session(u64, SessionKey),
}

/// Puts off the will, the session's end and the keys of a client that waits to be let in.
pub struct Postponement {
    pub client_id: Arc<str>,
    pub user: Option<Arc<str>>,
    pub until: u64,
    /// No proposer goes past this, so that going from node to node gains a stranger nothing.
    pub limit: u64,
}

/// Says that all that an absent subscriber holds below an offset has expired.
pub struct Purge {
    /// The number of a session or a consumer.
    pub holder: u64,
    pub below: Offset,
    /// If it is about a cursor rather than a backlog, this is `Consumer::version`.
    pub version: Option<u64>,
    /// How many of them were erased instead, which is no drop.
    pub erased: u64,
}

#[inline]
pub fn seconds_after(now: Now, seconds: u32) -> u64 {
    now.clock + u64::from(seconds) * 1000
}

impl State {
    /// Whether `Command::Expire` has a sweep, a review or a clearing to go on with. None has a deadline.
    #[inline]
    pub fn is_sweeping(&self) -> bool {
        self.review.is_some() || self.store().is_sweeping() || self.retained.is_clearing()
    }

    /// When `Command::Expire` next has a deadline to meet.
    #[inline]
    pub fn next_expiry(&self) -> Option<u64> {
        let first = self.deadlines.first().map(|(at, _)| *at);
        let all = [
            first,
            self.retained.next_expiry(),
            self.store().next_deadline(),
        ];
        all.into_iter().flatten().min()
    }

    pub(super) fn expire(&mut self, cx: &mut Context<'_>) {
        cx.emit(self, Event::Expiring);
        let (written_before, clock) = (cx.written, cx.now.clock);
        let has_due = |state: &Self| state.deadlines.first().is_some_and(|(at, _)| *at <= clock);
        let is_format_1 = self.rules.is_format_1;
        let mut work = if is_format_1 {
            DEADLINES_PER_COMMAND
        } else {
            turn_work()
        };
        while work > 0 && has_due(self) && cx.written - written_before < WRITTEN_BYTES_PER_COMMAND {
            let (_, deadline) = self.deadlines.pop_first().expect("one is due");
            work = work.saturating_sub(match &deadline {
                _ if is_format_1 => 1,
                Deadline::Will(client_id) => SESSION_WORK + self.work_of_will(client_id),
                Deadline::Session(_, key) => self.work_of_leaving(*key),
            });
            match deadline {
                Deadline::Will(client_id) => self.publish_will_of(cx, &client_id),
                Deadline::Session(_, key) => self.expire_session(cx, key),
            }
            self.follow_up(cx);
        }
        self.expire_retained(cx);
        self.continue_clearing(cx);
        // Keys come last, so that a will goes out before its client's keys are deleted.
        let has_keys = self.store().is_sweeping()
            || self.store().next_deadline().is_some_and(|at| at <= clock);
        if !has_due(self) && has_keys {
            self.delete_keys(cx, turn_work(), Store::delete_due);
        }
        self.continue_review(cx, work);
    }

    /// Moves a deadline from one time to another. Either may be none.
    pub(super) fn move_deadline(&mut self, deadline: Deadline, from: Option<u64>, to: Option<u64>) {
        if let Some(at) = from {
            self.deadlines.remove(&(at, deadline.clone()));
        }
        self.deadlines.extend(to.map(|at| (at, deadline)));
    }

    /// The deadlines of the will and of the session that this user may have under a client id.
    fn deadlines_of(&self, client_id: &str, user: Option<&str>) -> [Option<u64>; 2] {
        // What has no user yet can be claimed by any.
        let may_own = |identity: &Identity| identity.user().is_none_or(|it| Some(it) == user);
        let will = self.wills.get(client_id).filter(|it| may_own(&it.identity));
        let session = self
            .session_of(client_id)
            .filter(|it| may_own(&it.identity));
        [
            will.and_then(|it| it.due),
            session.and_then(|it| it.deadline),
        ]
    }

    /// When an absent client first loses something: its will, its session or a key.
    pub fn first_deadline_of(&self, client_id: &str, user: Option<&str>) -> Option<u64> {
        let keys = self.store().owner_deadline(&Owner::new(client_id, user));
        let others = self.deadlines_of(client_id, user).into_iter();
        others.flatten().chain(keys).min()
    }

    pub(super) fn postpone(&mut self, cx: &mut Context<'_>, postponement: &Postponement) {
        let Postponement {
            ref client_id,
            ref user,
            until,
            ..
        } = *postponement;
        let [will, session] = self.deadlines_of(client_id, user.as_deref());
        if will.is_some_and(|due| due < until) {
            self.postpone_will(cx, client_id, until);
        }
        if session.is_some_and(|due| due < until) {
            self.postpone_session_end(cx, self.clients[client_id], until);
        }
        // A grace that is not logged is given whole again after another restart.
        let journal = self.mode.logs_links.then_some(&mut *cx.journal);
        (self.store.get_mut()).extend_grace(
            &Owner::new(client_id, user.as_deref()),
            until,
            journal,
        );
        cx.emit(self, Event::Postponed(postponement));
    }

    /// It does nothing to a subscriber that has returned, which passes over those messages by itself.
    pub(super) fn purge(&mut self, cx: &mut Context<'_>, purge: &Purge) {
        let discard = |backlog: &mut Backlog| {
            let before = backlog.len();
            backlog.discard_below(purge.below);
            (before - backlog.len()).saturating_sub(purge.erased)
        };
        let cause = DropCause::Expired;
        if let Some(&key) = self.session_numbers.get(&purge.holder)
            && self.sessions[key].link.is_none()
        {
            let count = discard(&mut self.sessions[key].outbox_mut().backlog);
            let whose = &self.sessions[key].client_id;
            cx.emit(
                self,
                Event::Dropped {
                    whose,
                    cause,
                    count,
                },
            );
            self.outbox_changed(cx, key);
        } else if let Some(&key) = self.consumer_numbers.get(&purge.holder)
            && self.is_unattended(key)
        {
            let consumer = &mut self.consumers[key];
            match (purge.version, &mut consumer.cursor) {
                (None, _) => {
                    let count = discard(&mut consumer.backlog);
                    let whose = &self.consumers[key].name;
                    cx.emit(
                        self,
                        Event::Dropped {
                            whose,
                            cause,
                            count,
                        },
                    );
                }
                (Some(version), Some(cursor))
                    if version == consumer.version && !cursor.position.is_live =>
                {
                    let next = purge.below.max(cursor.position.next);
                    cursor.position = CursorPosition {
                        next,
                        ..cursor.position
                    };
                    cx.emit(self, Event::CursorMoved(key));
                }
                _ => return,
            }
            self.store_consumer_now(cx, key);
        }
    }
}
