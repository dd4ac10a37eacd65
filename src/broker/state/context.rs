//! What a command is applied with, and how the state is seen from outside.

use std::ops::Deref;
use std::sync::Arc;

use super::{Event, Events, Refusal, State};
use crate::log::{Erasures, Found, Journal, Message, Offset, Query, Ticket};
use crate::store::Now;

/// The few choices that depend on how commands are ordered. `Order` makes them.
#[derive(Clone, Copy)]
pub struct Mode {
    /// Whether links outlast a restart of this process. If so, they and all that would end with them
    /// are logged: clean sessions, assignments and graces.
    pub logs_links: bool,
    /// Whether this is the only copy of the state, so that a command may ask [`Events`] for help.
    pub may_ask: bool,
    /// How many messages may be on their way to a backlog when backpressure begins.
    pub backlog_slack: u64,
    /// How many bytes requests may write in one context.
    pub max_written: usize,
}

/// What has no room left where a command was proposed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fullness {
    #[default]
    Nothing,
    Disk,
    BacklogMemory,
}

impl Fullness {
    #[inline]
    pub fn check(self) -> Result<(), Refusal> {
        match self {
            Self::Nothing => Ok(()),
            Self::Disk => Err(Refusal::quota("the disk or storage.max_size is full")),
            Self::BacklogMemory => Err(Refusal::quota("limits.max_backlog_memory is reached")),
        }
    }
}

/// All that applying a command may depend on or touch, apart from the state itself.
pub struct Context<'a> {
    /// The command's time, which need not be this machine's.
    pub now: Now,
    /// The id of the node that proposed the command.
    pub proposer: u64,
    pub fullness: Fullness,
    pub journal: &'a mut Journal,
    pub(super) events: &'a mut dyn Events,
    /// How many bytes requests have written in this context.
    pub(super) written: usize,
}

impl<'a> Context<'a> {
    #[inline]
    pub fn new(
        now: Now,
        fullness: Fullness,
        journal: &'a mut Journal,
        events: &'a mut dyn Events,
    ) -> Self {
        Self {
            now,
            proposer: 0,
            fullness,
            journal,
            events,
            written: 0,
        }
    }

    #[inline]
    pub(super) fn view<'s>(&'s self, state: &'s State) -> View<'s> {
        View {
            state,
            journal: self.journal,
            now: self.now,
            proposer: self.proposer,
        }
    }

    /// Calls `tell` with the receiver of events and a view of the state as it is now.
    #[inline]
    pub(super) fn with_events<T>(
        &mut self,
        state: &State,
        tell: impl FnOnce(&mut dyn Events, &View<'_>) -> T,
    ) -> T {
        let (journal, now, proposer) = (&*self.journal, self.now, self.proposer);
        tell(
            self.events,
            &View {
                state,
                journal,
                now,
                proposer,
            },
        )
    }

    #[inline]
    pub(super) fn emit(&mut self, state: &State, event: Event<'_>) {
        self.with_events(state, |events, view| events.handle(view, event));
    }

    pub(super) fn may_log(&mut self) -> bool {
        self.events.may_log(self.now.clock)
    }
}

/// The state and the head of the log, for reading only.
pub struct View<'a> {
    state: &'a State,
    journal: &'a Journal,
    pub now: Now,
    /// During an event, the id of the node that proposed its command.
    pub proposer: u64,
}

impl<'a> View<'a> {
    #[inline]
    pub fn new(state: &'a State, journal: &'a Journal, now: Now) -> Self {
        Self {
            state,
            journal,
            now,
            proposer: 0,
        }
    }

    /// The offset that the next message will get.
    #[inline]
    pub fn head(&self) -> Offset {
        self.journal.next_offset()
    }

    #[inline]
    pub fn history_start(&self) -> Offset {
        self.journal.history_start()
    }

    #[inline]
    pub fn trimmed(&self) -> &'a std::sync::Arc<crate::log::Trimmed> {
        self.journal.trimmed()
    }

    /// Once this is synced, all commands so far are on disk.
    #[inline]
    pub fn ticket(&self) -> Ticket {
        self.journal.ticket()
    }

    /// How much waits for the writer.
    #[inline]
    pub fn unsealed_bytes(&self) -> usize {
        self.journal.unsealed_bytes()
    }

    /// The size at which that is a full batch.
    #[inline]
    pub fn max_unsealed(&self) -> usize {
        self.journal.max_unsealed()
    }

    /// Whether so much waits for the writer that what can be put off should be.
    #[inline]
    pub fn is_log_busy(&self) -> bool {
        self.journal.unsealed_bytes() >= self.journal.max_unsealed() / 4
    }

    /// The time, with the wall clock that messages are stamped by. In a cluster that is one node's.
    pub fn shared_now(&self) -> Now {
        let wall = self.timeline.wall(Offset::MAX, self.log_time(self.now));
        Now { wall, ..self.now }
    }

    pub fn erasures(&self) -> Arc<Erasures> {
        self.journal.erasures()
    }

    /// Answers from memory, or with `None` if the query starts on disk.
    pub fn read(&self, query: &Query) -> Option<Found> {
        self.journal.read(query)
    }

    #[inline]
    pub fn has_expired(&self, message: &Message<'_>) -> bool {
        self.timeline.has_expired(message, self.now.clock)
    }
}

impl Deref for View<'_> {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        self.state
    }
}
