//! Going through all sessions and consumers a turn at a time.

use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use super::{RouteTarget, State, turn_work};

/// The work of looking at a session or a consumer.
const LOOK_WORK: usize = 4;
/// Copying this many bytes of a backlog is one unit of work.
const BYTES_PER_WORK: usize = 128;

/// How far a pass has come. It meets all that exist from its start to its end, each of them once.
#[derive(Default)]
pub struct Pass {
    client_id: Option<Arc<str>>,
    /// It is set once the sessions are done.
    consumer: Option<u64>,
    is_done: bool,
}

impl Pass {
    pub fn is_done(&self) -> bool {
        self.is_done
    }

    /// The sessions and consumers for the next turn.
    pub fn next_turn(&mut self, state: &State) -> Vec<RouteTarget> {
        let (mut targets, mut work) = (Vec::new(), 0);
        if self.consumer.is_none() {
            let after = self.client_id.take();
            let start = after.as_deref().map_or(Unbounded, Excluded);
            for (client_id, &key) in state.clients.range::<str, _>((start, Unbounded)) {
                let outbox = state.sessions[key].outbox.as_ref();
                work += LOOK_WORK + outbox.map_or(0, |it| it.backlog.memory()) / BYTES_PER_WORK;
                targets.push(RouteTarget::Session(key));
                if work >= turn_work() {
                    self.client_id = Some(client_id.clone());
                    return targets;
                }
            }
        }
        let after = self.consumer.get_or_insert(0);
        for (&number, &key) in state.consumer_numbers.range(*after + 1..) {
            let consumer = &state.consumers[key];
            work += LOOK_WORK + consumer.members.len() + consumer.memory() / BYTES_PER_WORK;
            targets.push(RouteTarget::Consumer(key));
            *after = number;
            if work >= turn_work() {
                return targets;
            }
        }
        self.is_done = true;
        targets
    }
}
