//! Putting off the will, the session's end and the keys of a client that waits to be let in.
//!
//! Until its password has been checked, a client is only a stranger who names a client id and a
//! user. So its reprieves have a limit, and end with a wrong password.

use std::sync::Arc;

use super::Extension;
use crate::auth::Identity;
use crate::broker::Core;
use crate::broker::command::Command;
use crate::broker::connect::Hello;
use crate::broker::timers::Timer;
use crate::log::codec::{Decoder, Encode, Malformed};
use crate::store::Owner;

/// How far ahead a waiting client's deadlines are moved.
const WAIT_MS: u64 = 10_000;
/// The same for a client that has to try again. Paho backs off for up to two minutes.
const RETRY_MS: u64 = 130_000;
/// A deadline is moved only by more than this, which bounds what strangers have the broker write.
const LEAST_STEP_MS: u64 = 5_000;
/// How far all reprieves together can move a deadline.
const LIMIT_MS: u64 = 600_000;
/// An allowance outlasts its limit by this much, so that what was due then has been done.
const REMEMBERED_MS: u64 = 60_000;
/// A longer gap between two pulses is a stall.
const STALL_MS: u64 = 500;
/// How long nothing expires after a stall, while the sockets that filled meanwhile are read.
const STALL_HOLD_MS: u64 = 1_000;

pub struct Reprieve {
    client_id: Arc<str>,
    user: Option<Arc<str>>,
    until: u64,
    /// Every node learns the limit, so that going from node to node gains nothing.
    limit: u64,
}

/// How much longer a client id's deadlines may be put off. Only proposals depend on it.
pub(super) struct Allowance {
    limit: u64,
    is_forfeited: bool,
}

impl Reprieve {
    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        out.put_str(&self.client_id);
        out.put_str(self.user.as_deref().unwrap_or_default());
        out.put_varint(self.until);
        out.put_varint(self.limit);
    }

    pub(super) fn decode(input: &mut Decoder<'_>) -> Result<Self, Malformed> {
        Ok(Self {
            client_id: input.str()?.into(),
            user: Some(input.str()?)
                .filter(|it| !it.is_empty())
                .map(Arc::from),
            until: input.varint()?,
            limit: input.varint()?,
        })
    }
}

impl Allowance {
    fn forgotten_at(&self) -> u64 {
        self.limit.saturating_add(REMEMBERED_MS)
    }
}

/// What has no user yet can be claimed by any.
fn may_belong_to(identity: &Identity, user: Option<&str>) -> bool {
    identity.user().is_none_or(|owner| Some(owner) == user)
}

impl Core {
    /// The client's login waits for its hash. The driver says so again every second.
    pub fn await_login(&mut self, client_id: &str, user: Option<&str>) {
        self.reprieve(client_id, user, WAIT_MS - LEAST_STEP_MS, WAIT_MS);
    }

    /// The client's login waited in vain, so it has to come again.
    pub fn await_retry(&mut self, client_id: &str, user: Option<&str>) {
        self.reprieve(client_id, user, RETRY_MS - LEAST_STEP_MS, RETRY_MS);
    }

    /// The login that was awaited has turned out to be wrong.
    pub fn forfeit_reprieves(&mut self, client_id: &str) {
        if let Some(allowance) = self.arrivals.allowances.get_mut(client_id) {
            allowance.is_forfeited = true;
        }
    }

    /// The client's Connect is about to be proposed.
    pub(super) fn await_connect(&mut self, hello: &Hello) {
        let (client_id, user) = (&hello.client_id, hello.identity.user());
        if self.is_replica() {
            self.await_login(client_id, user);
        } else if self.has_just_stalled() {
            // It is applied at once, but its keys may have fallen due during the stall.
            self.reprieve(client_id, user, 0, STALL_HOLD_MS);
        }
    }

    /// The driver calls this several times a second, and before it lets a client in. A long gap means
    /// that the whole broker stood still, with clients' renewals and CONNECTs waiting unread.
    pub fn pulse(&mut self) {
        let clock = self.now.clock;
        let last = self.arrivals.last_pulse.replace(clock);
        // A hold is never prolonged, or a broker that keeps stalling would expire nothing.
        if last.is_some_and(|last| last + STALL_MS < clock) && !self.has_just_stalled() {
            self.arrivals.held_until = clock + STALL_HOLD_MS;
            (self.timers).insert((self.arrivals.held_until, Timer::StallHold));
        }
    }

    #[inline]
    pub fn has_just_stalled(&self) -> bool {
        self.arrivals.held_until > 0
    }

    /// If a deadline of the client's is due within `within_ms`, gives it `for_ms` from now.
    fn reprieve(&mut self, client_id: &str, user: Option<&str>, within_ms: u64, for_ms: u64) {
        let allowance = self.arrivals.allowances.get(client_id);
        if allowance.is_some_and(|it| it.is_forfeited) || self.why_unavailable().is_some() {
            return;
        }
        let deadlines = [
            self.will_deadline(client_id, user),
            self.session_deadline(client_id, user),
            self.store.owner_deadline(&Owner::new(client_id, user)),
        ];
        let due = deadlines.into_iter().flatten().min();
        let Some(due) = due.filter(|&due| due <= self.now.clock + within_ms) else {
            return;
        };
        let limit = allowance.map_or(due.max(self.now.clock) + LIMIT_MS, |it| it.limit);
        let until = limit.min(self.now.clock + for_ms);
        if until > due {
            self.propose(Command::Extend(&Extension::Reprieve(Reprieve {
                client_id: client_id.into(),
                user: user.map(Arc::from),
                until,
                limit,
            })));
        }
    }

    fn will_deadline(&self, client_id: &str, user: Option<&str>) -> Option<u64> {
        let will = self.wills.get(client_id)?;
        will.due.filter(|_| may_belong_to(&will.identity, user))
    }

    fn session_deadline(&self, client_id: &str, user: Option<&str>) -> Option<u64> {
        let session = &self.sessions[*self.clients.get(client_id)?];
        (session.timer_at).filter(|_| may_belong_to(&session.identity, user))
    }

    pub(super) fn apply_reprieve(&mut self, reprieve: &Reprieve) {
        let (client_id, user) = (&reprieve.client_id, reprieve.user.as_deref());
        let until = reprieve.until;
        let is_early = |due: Option<u64>| due.is_some_and(|due| due < until);
        if is_early(self.will_deadline(client_id, user)) {
            self.postpone_will(client_id, until);
        }
        if is_early(self.session_deadline(client_id, user)) {
            self.postpone_session_end(self.clients[client_id], until);
        }
        // A lone broker that restarts again gives the whole grace again, so it stores none.
        let journal = self.replica.is_some().then_some(&mut self.journal);
        (self.store).extend_grace(&Owner::new(client_id, user), until, journal);

        let allowances = &mut self.arrivals.allowances;
        allowances.entry(client_id.clone()).or_insert_with(|| {
            let allowance = Allowance {
                limit: reprieve.limit,
                is_forfeited: false,
            };
            let timer = Timer::Allowance(client_id.clone());
            self.timers.insert((allowance.forgotten_at(), timer));
            allowance
        });
    }

    /// The client has returned, or its allowance ran out a while ago.
    pub(in crate::broker) fn forget_allowance(&mut self, client_id: &str) {
        if let Some((client_id, allowance)) = self.arrivals.allowances.remove_entry(client_id) {
            let timer = Timer::Allowance(client_id);
            self.move_timer(timer, Some(allowance.forgotten_at()), None);
        }
    }
}
