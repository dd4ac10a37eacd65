//! Requests from outside MQTT, as futures.

use std::time::Duration;

use foldhash::HashMap;
use tokio::sync::oneshot;

use super::Hub;
use crate::api::Reply;
use crate::auth::Identity;
use crate::broker::CallId;
use crate::store::{Code, Json};

/// How often a caller looks again while the writer is too far behind, or a script needs its key.
const RETRY: Duration = Duration::from_millis(5);

/// A reply, and the `requestId` that goes with it.
pub type Answer = (Reply, Option<Json>);

/// Those who await the core's answer: at most one for each HTTP connection.
#[derive(Default)]
pub struct Callers {
    last: u64,
    waiting: HashMap<CallId, oneshot::Sender<Answer>>,
}

impl Callers {
    pub fn take(&mut self, call: CallId) -> Option<oneshot::Sender<Answer>> {
        self.waiting.remove(&call)
    }
}

impl Hub {
    /// Resolves once all that the reply reveals is on disk. Dropping the future frees a wait.
    pub async fn request(&self, identity: &Identity, op: &str, payload: &[u8]) -> Answer {
        let answer = async {
            loop {
                match self.try_call(identity, op, payload) {
                    Some(call) => return call.answer().await,
                    None => tokio::time::sleep(RETRY).await,
                }
            }
        };
        let answer = match self.has_failed() {
            true => None,
            false => tokio::select! {
                biased;
                answer = answer => answer,
                _ = self.failed() => None,
            },
        };
        answer.unwrap_or_else(|| {
            (
                Code::Unavailable
                    .because("the broker has failed: see its log")
                    .into(),
                None,
            )
        })
    }

    fn try_call(&self, identity: &Identity, op: &str, payload: &[u8]) -> Option<Call<'_>> {
        let (sender, receiver) = oneshot::channel();
        let mut state = self.lock();
        if (state.core.is_backed_up() || state.core.is_fenced_off(op, payload))
            && !state.is_stopping
        {
            return None;
        }
        state.callers.last += 1;
        let id = CallId(state.callers.last);
        state.callers.waiting.insert(id, sender);
        state.core.call(id, identity, op, payload);
        Some(Call {
            hub: self,
            id,
            receiver,
        })
    }
}

struct Call<'a> {
    hub: &'a Hub,
    id: CallId,
    receiver: oneshot::Receiver<Answer>,
}

impl Call<'_> {
    async fn answer(mut self) -> Option<Answer> {
        (&mut self.receiver).await.ok()
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        if !self.receiver.is_terminated() && !self.hub.has_failed() {
            let mut state = self.hub.lock();
            state.callers.take(self.id);
            state.core.abandon_call(self.id);
        }
    }
}
