//! The one lock. Taking it sets the core's time, and letting go wakes whoever has work to do.

use std::ops::{Deref, DerefMut};
use std::task::Waker;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::{Condvar, MutexGuard};
use slotmap::SecondaryMap;
use smallvec::SmallVec;
use tokio::sync::{Notify, oneshot};

use super::cadence::Cadence;
use super::pacer::{Pacer, WAKE_COST};
use super::requests::{CallReply, Callers};
use super::{FailOnPanic, Runtime};
use crate::broker::{ConnectionKey, Core};
use crate::log::Ticket;
use crate::monitor::Activity;
use crate::store::Now;

/// How many connections may get ahead of whoever speaks next, each time that the lock is let go.
const WOKEN_AT_ONCE: usize = 256;

pub struct LockedState {
    pub core: Core,
    pub(super) wakers: Wakers,
    pub callers: Callers,
    pub is_stopping: bool,
    pub has_ended: bool,
    pub is_replacing_core: bool,
    /// How many times the core has been replaced.
    pub generation: u64,
    pub is_appender_idle: bool,
    pub(super) cadence: Cadence,
    /// When the dispatcher will wake by itself, or 0 if it has already been notified.
    pub dispatch_at: u64,
    pub is_writer_idle: bool,
    pub is_script_thread_called: bool,
    /// The last ticket that is really synced, and the one that the compactor waits for. With a
    /// `sync` interval, the core is told of a sync before there is one.
    pub on_disk: Ticket,
    pub wanted_on_disk: Ticket,
    pub activity: Activity,
}

impl LockedState {
    pub fn new(core: Core) -> Self {
        Self {
            core,
            wakers: Wakers::default(),
            callers: Callers::default(),
            is_stopping: false,
            has_ended: false,
            is_replacing_core: false,
            generation: 0,
            is_appender_idle: false,
            cadence: Cadence::default(),
            dispatch_at: 0,
            is_writer_idle: false,
            is_script_thread_called: false,
            on_disk: Ticket::default(),
            wanted_on_disk: Ticket::default(),
            activity: Activity::default(),
        }
    }
}

/// The waker of each connection's task.
#[derive(Default)]
pub(super) struct Wakers(SecondaryMap<ConnectionKey, Waker>);

impl Wakers {
    pub fn set(&mut self, key: ConnectionKey, waker: &Waker) {
        match self.0.get_mut(key) {
            Some(known) => known.clone_from(waker),
            None => _ = self.0.insert(key, waker.clone()),
        }
    }

    pub fn remove(&mut self, key: ConnectionKey) {
        self.0.remove(key);
    }

    fn get(&self, key: ConnectionKey) -> Option<&Waker> {
        self.0.get(key)
    }
}

/// The broker's clock, which goes on from where recovery put it.
pub struct Clock {
    start: Instant,
    start_ms: u64,
}

impl Clock {
    pub fn starting_at(start_ms: u64) -> Self {
        // With both clocks' milliseconds in step, the wall clock's lead does not flicker.
        let now = Instant::now();
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let phase = Duration::from_nanos((since_epoch.subsec_nanos() % 1_000_000).into());
        let start = now.checked_sub(phase).unwrap_or(now);
        Self { start, start_ms }
    }

    pub fn uptime(&self) -> Duration {
        self.start.elapsed()
    }

    fn at(&self, instant: Instant) -> u64 {
        self.start_ms + (instant - self.start).as_millis() as u64
    }

    /// The instant at which the clock reads `ms`, or an earlier one if that is far off.
    pub fn instant_of(&self, ms: u64) -> Instant {
        let at_the_latest = self.start.elapsed() + Duration::from_hours(1);
        self.start + Duration::from_millis(ms.saturating_sub(self.start_ms)).min(at_the_latest)
    }
}

pub fn wall_ms() -> u64 {
    (SystemTime::UNIX_EPOCH.elapsed()).map_or(0, |since| since.as_millis() as u64)
}

pub struct Locked<'a> {
    // Fields drop in this order: a panic is noted, the lock is let go, and then tasks are woken.
    _fails_on_panic: FailOnPanic<'a>,
    state: MutexGuard<'a, LockedState>,
    woken: Woken<'a>,
    runtime: &'a Runtime,
    since: Instant,
    wakes_tasks: bool,
    wakes_dispatcher: bool,
}

struct Woken<'a> {
    connections: SmallVec<[Waker; 4]>,
    /// The connections past `WOKEN_AT_ONCE`, which are for the pacer.
    crowd: Vec<(Waker, usize)>,
    pacer: &'a Pacer,
    callers: Vec<(oneshot::Sender<CallReply>, CallReply)>,
    bridges: Option<&'a Notify>,
    dispatcher: Option<&'a Notify>,
}

impl Runtime {
    #[inline]
    pub fn lock(&self) -> Locked<'_> {
        self.lock_with(true)
    }

    /// Takes the lock from a thread outside tokio. Waking a task from there costs a system call, so
    /// the thread wakes only the dispatcher, which wakes the rest.
    pub fn lock_from_thread(&self) -> Locked<'_> {
        self.lock_with(false)
    }

    #[inline]
    fn lock_with(&self, wakes_tasks: bool) -> Locked<'_> {
        let mut locked = Locked {
            _fails_on_panic: FailOnPanic(self),
            state: self.0.state.lock(),
            woken: Woken {
                connections: SmallVec::new(),
                crowd: Vec::new(),
                pacer: &self.0.turn_pacer,
                callers: Vec::new(),
                bridges: None,
                dispatcher: None,
            },
            runtime: self,
            since: self.0.clock.start,
            wakes_tasks,
            wakes_dispatcher: true,
        };
        locked.begin();
        locked
    }
}

impl Locked<'_> {
    #[inline]
    fn begin(&mut self) {
        self.since = Instant::now();
        let clock = self.runtime.0.clock.at(self.since);
        self.state.core.set_time(Now {
            clock,
            wall: wall_ms(),
        });
    }

    #[inline]
    fn end(&mut self) {
        let (shared, state) = (&self.runtime.0, &mut *self.state);
        while self.wakes_tasks
            && let Some(key) = state.core.next_woken()
        {
            // A task that has not run yet has no waker, and needs none.
            let waker = state.wakers.get(key).cloned();
            match self.woken.connections.len() < WOKEN_AT_ONCE {
                true => self.woken.connections.extend(waker),
                false => self.woken.crowd.extend(waker.map(|it| (it, WAKE_COST))),
            }
        }
        while self.wakes_tasks
            && let Some((call, reply, request_id)) = state.core.next_answered_call()
        {
            let caller = state.callers.take(call);
            (self.woken.callers).extend(caller.map(|caller| (caller, (reply, request_id))));
        }
        if state.core.has_gossip() {
            shared.wake_gossip.notify_one();
        }
        if self.wakes_tasks && state.core.take_woken_bridges() {
            self.woken.bridges = Some(&shared.wake_bridges);
        }
        if state.core.has_reads() {
            shared.wake_reader.notify_one();
        }
        let is_dispatch_due = state.core.has_woken()
            || state.core.has_answered_calls()
            || state.core.has_woken_bridges()
            || state.wants_append()
            || (state.is_writer_idle && state.core.wants_commit())
            || state
                .core
                .next_deadline()
                .is_some_and(|at| at < state.dispatch_at);
        let is_dispatch_due = is_dispatch_due || state.has_unattended_scripts();
        self.woken.dispatcher = (is_dispatch_due && self.wakes_dispatcher && state.dispatch_at > 0)
            .then(|| {
                state.dispatch_at = 0;
                &shared.wake_dispatcher
            });
        state.activity.busy += self.since.elapsed();
    }

    /// Unlocks without waking the dispatcher, for a thread that knows it will run soon anyway.
    pub fn unlock_quietly(mut self) {
        self.wakes_dispatcher = false;
    }

    /// Lets go of the lock until `signal` is notified, or at most for `timeout`. It may return
    /// early, so the caller checks again what it waits for.
    pub fn wait(&mut self, signal: &Condvar, timeout: Duration) {
        self.end();
        if let Some(dispatcher) = self.woken.dispatcher.take() {
            MutexGuard::unlocked(&mut self.state, || dispatcher.notify_one());
        } else {
            signal.wait_for(&mut self.state, timeout);
        }
        self.begin();
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        self.end();
    }
}

impl Drop for Woken<'_> {
    #[inline]
    fn drop(&mut self) {
        self.connections.drain(..).for_each(Waker::wake);
        if !self.crowd.is_empty() {
            self.pacer.enqueue(self.crowd.drain(..));
        }
        while let Some((caller, answer)) = self.callers.pop() {
            let _caller_has_gone = caller.send(answer);
        }
        if let Some(bridges) = self.bridges {
            bridges.notify_waiters();
        }
        // The dispatcher is woken last, so that one commit covers all that the other tasks do.
        if let Some(dispatcher) = self.dispatcher {
            dispatcher.notify_one();
        }
    }
}

impl Deref for Locked<'_> {
    type Target = LockedState;

    #[inline]
    fn deref(&self) -> &LockedState {
        &self.state
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut LockedState {
        &mut self.state
    }
}
