//! Putting off the will, the session's end and the keys of a client that waits to be let in.
//!
//! Until its password has been checked, a client is only a stranger who names a client id and a
//! user. So postponements have a limit, and end with a wrong password.

use std::sync::Arc;

use crate::broker::delivery::Delivery;
use crate::broker::delivery::timers::Timer;
use crate::broker::notice::Durability;
use crate::broker::state::{Command, ConnectRequest, Postponement, View};

/// How far ahead a waiting client's deadlines are moved.
const WAIT_MS: u64 = 10_000;
/// How far ahead they are moved for a client that has to try again. Paho backs off for two minutes.
const RETRY_MS: u64 = 130_000;
/// A deadline is moved only by more than this, which bounds what strangers have the broker write.
const LEAST_STEP_MS: u64 = 5_000;
/// How far all postponements together can move a deadline.
const LIMIT_MS: u64 = 600_000;
/// An allowance outlasts its limit by this much, so that what was due then has been done.
const REMEMBERED_MS: u64 = 60_000;
/// A longer gap between two pulses is a stall.
const STALL_MS: u64 = 500;
/// How long nothing expires after a stall, while the sockets that filled meanwhile are read.
const STALL_HOLD_MS: u64 = 1_000;

/// How much longer a client id's deadlines may be put off.
pub(super) struct Allowance {
    limit: u64,
    is_forfeited: bool,
}

impl Delivery {
    pub fn await_login(&mut self, view: &View<'_>, client_id: &str, user: Option<&str>) {
        self.postpone(view, client_id, user, WAIT_MS - LEAST_STEP_MS, WAIT_MS);
    }

    pub fn await_retry(&mut self, view: &View<'_>, client_id: &str, user: Option<&str>) {
        self.postpone(view, client_id, user, RETRY_MS - LEAST_STEP_MS, RETRY_MS);
    }

    pub fn forfeit_allowance(&mut self, client_id: &str) {
        if let Some(allowance) = self.arrivals.allowances.get_mut(client_id) {
            allowance.is_forfeited = true;
        }
    }

    /// Covers the time until a connect is applied.
    pub(super) fn await_connect(&mut self, view: &View<'_>, request: &ConnectRequest) {
        let (client_id, user) = (&request.client_id, request.identity.user());
        if self.durability == Durability::Order {
            self.await_login(view, client_id, user);
        } else if self.has_just_stalled() {
            // It is applied at once, but its keys may have fallen due during the stall.
            self.postpone(view, client_id, user, 0, STALL_HOLD_MS);
        }
    }

    pub fn pulse(&mut self, clock: u64) {
        let last = self.arrivals.last_pulse.replace(clock);
        // A hold is never prolonged, or a broker that keeps stalling would expire nothing.
        if last.is_some_and(|last| last + STALL_MS < clock) && !self.has_just_stalled() {
            self.arrivals.held_until = clock + STALL_HOLD_MS;
            (self.timers).insert((self.arrivals.held_until, Timer::StallHold));
        }
    }

    #[inline]
    pub fn has_just_stalled(&self) -> bool {
        self.held_until() > 0
    }

    /// Nothing may be given up on before this time.
    #[inline]
    pub fn held_until(&self) -> u64 {
        self.arrivals.held_until
    }

    /// If a deadline of the client's is due within `within_ms`, gives it `for_ms` from now.
    fn postpone(
        &mut self,
        view: &View<'_>,
        client_id: &str,
        user: Option<&str>,
        within_ms: u64,
        for_ms: u64,
    ) {
        let (allowance, clock) = (self.arrivals.allowances.get(client_id), view.now.clock);
        if allowance.is_some_and(|it| it.is_forfeited) || !self.may_propose() {
            return;
        }
        let Some(due) =
            (view.first_deadline_of(client_id, user)).filter(|&due| due <= clock + within_ms)
        else {
            return;
        };
        let limit = allowance.map_or(due.max(clock) + LIMIT_MS, |it| it.limit);
        let until = limit.min(clock + for_ms);
        if until > due {
            let (client_id, user) = (client_id.into(), user.map(Arc::from));
            self.propose(Command::Postpone(Postponement {
                client_id,
                user,
                until,
                limit,
            }));
        }
    }

    pub(in crate::broker::delivery) fn note_allowance(&mut self, postponement: &Postponement) {
        let Postponement {
            ref client_id,
            limit,
            ..
        } = *postponement;
        self.arrivals
            .allowances
            .entry(client_id.clone())
            .or_insert_with(|| {
                let timer = Timer::Allowance(client_id.clone());
                self.timers
                    .insert((limit.saturating_add(REMEMBERED_MS), timer));
                Allowance {
                    limit,
                    is_forfeited: false,
                }
            });
    }

    /// The client has returned, or its allowance ran out a while ago.
    pub(in crate::broker::delivery) fn forget_allowance(&mut self, client_id: &str) {
        if let Some((client_id, allowance)) = self.arrivals.allowances.remove_entry(client_id) {
            let at = allowance.limit.saturating_add(REMEMBERED_MS);
            self.timers.remove(&(at, Timer::Allowance(client_id)));
        }
    }
}
