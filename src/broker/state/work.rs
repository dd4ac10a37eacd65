//! How much one turn under the lock may do, and what things cost.
//!
//! Work is counted and never timed, so every node of a cluster ends a turn at the same place. That
//! makes these numbers part of the stream's format. A unit is about what it takes to route a message
//! to one subscriber.

use super::router::Router;
use super::{ClientAction, Command, Context, SessionKey, State};
use crate::log::Journal;
use crate::store::{Effect, Now, Pace, Store};

const TURN_WORK: usize = 8192;
pub(super) const KEY_WORK: usize = 16;
pub(super) const SESSION_WORK: usize = 32;
pub(super) const SUBSCRIPTION_WORK: usize = 8;
/// A message for fewer subscribers costs little beside reading it, so its bytes bound its work.
const WIDE_FAN_OUT: usize = 32;

#[cfg(test)]
thread_local! {
    /// Tests shorten turns, so that a few clients are enough to need many.
    pub static TEST_TURN_WORK: std::cell::Cell<usize> = const { std::cell::Cell::new(TURN_WORK) };
}

/// A turn ends with the step that takes it to this much work.
#[inline]
pub fn turn_work() -> usize {
    #[cfg(test)]
    return TEST_TURN_WORK.get();
    #[cfg(not(test))]
    TURN_WORK
}

/// The work of a SUBSCRIBE or an UNSUBSCRIBE. It is 0 unless there are many filters.
pub fn work_of_filters(count: usize) -> usize {
    if count < WIDE_FAN_OUT {
        0
    } else {
        count * SUBSCRIPTION_WORK
    }
}

/// Counts what it is extended with, and keeps none of it.
struct Counter(usize);

impl<T> Extend<T> for Counter {
    fn extend<I: IntoIterator<Item = T>>(&mut self, items: I) {
        self.0 += items.into_iter().count();
    }
}

fn fan_out(router: &Router, topic: &str) -> usize {
    let mut counter = Counter(0);
    router.collect(topic, &mut counter);
    counter.0
}

impl State {
    /// The work of a message beyond reading it. It is 0 unless the message has many subscribers.
    #[inline]
    pub fn work_of_publish(&self, topic: &str) -> usize {
        let may_be_wide = self.subscriptions >= WIDE_FAN_OUT;
        let count = may_be_wide.then(|| fan_out(&self.router, topic));
        count.filter(|&it| it >= WIDE_FAN_OUT).unwrap_or(0)
    }

    pub(super) fn work_of_will(&self, client_id: &str) -> usize {
        (self.wills.get(client_id)).map_or(0, |will| fan_out(&self.router, will.topic()))
    }

    /// The work of ending a session's link, or the session, with all that may follow from it.
    pub fn work_of_leaving(&self, key: SessionKey) -> usize {
        let session = &self.sessions[key];
        let assigned = (session.consumers.iter()).map(|&it| self.consumers[it].assigned.len() / 8);
        SESSION_WORK
            + self.work_of_will(&session.client_id)
            + self.work_of_publish(&super::disconnect::presence_topic(&session.client_id))
            + session.subscriptions.len() * SUBSCRIPTION_WORK
            + self.store().count_owned(&session.owner()) * KEY_WORK
            + assigned.sum::<usize>()
    }

    /// About how much work a command would be now, where its size does not tell.
    #[inline]
    pub fn work_of(&self, command: &Command<'_>) -> usize {
        match command {
            Command::Client {
                command: ClientAction::Publish(it),
                ..
            } => self.work_of_publish(it.message.topic),
            Command::Client {
                session,
                command: ClientAction::Disconnect(_),
                ..
            }
            | Command::EndOverflowed(session)
                if self.sessions.contains_key(*session) =>
            {
                self.work_of_leaving(*session)
            }
            Command::Client {
                command: ClientAction::Subscribe(it),
                ..
            } => work_of_filters(it.filters.len()),
            Command::Client {
                command: ClientAction::Unsubscribe(it),
                ..
            } => work_of_filters(it.filters.len()),
            Command::Expire => turn_work(),
            _ => 0,
        }
    }

    /// Has the store delete keys for at most `work`, and publishes the deletions.
    pub(super) fn delete_keys(
        &mut self,
        cx: &mut Context<'_>,
        work: usize,
        delete: impl FnOnce(&mut Store, Now, &mut Pace<'_>, &mut Journal) -> Vec<Effect>,
    ) {
        let logged_before = cx.journal.unsealed_bytes();
        let work_of = &|topic: &str| KEY_WORK + fan_out(&self.router, topic);
        let effects = delete(
            self.store.get_mut(),
            cx.now,
            &mut Pace { work, work_of },
            cx.journal,
        );
        self.publish_effects(cx, &effects, logged_before);
    }
}
