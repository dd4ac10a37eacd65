//! Requests from outside MQTT, as futures.

use std::time::Duration;

use foldhash::HashMap;
use tokio::sync::oneshot;

use super::Runtime;
use super::lock::Locked;
use crate::api::{Reply, SET_USER};
use crate::auth::Identity;
use crate::broker::{CallId, Core};
use crate::store::{Code, Json};

/// How often a caller retries while the writer is too far behind, or a script needs its key.
const RETRY: Duration = Duration::from_millis(5);

/// A reply, and the `requestId` that goes with it.
pub type CallReply = (Reply, Option<Json>);

/// The callers that await the core's reply. There is at most one for each HTTP connection.
#[derive(Default)]
pub struct Callers {
    last: u64,
    waiting: HashMap<CallId, oneshot::Sender<CallReply>>,
}

impl Callers {
    pub fn take(&mut self, call: CallId) -> Option<oneshot::Sender<CallReply>> {
        self.waiting.remove(&call)
    }
}

impl Runtime {
    /// Runs a request, until all that its reply reveals is on disk. Dropping it ends a wait.
    /// The payload is let go as soon as the core has taken it.
    pub async fn request(
        &self,
        identity: &Identity,
        op: &str,
        payload: impl AsRef<[u8]>,
    ) -> CallReply {
        let answer = async move {
            let hashed = match op {
                SET_USER => self.hash_for_call(identity, op, payload.as_ref()).await,
                _ => None,
            };
            let (hash, generated) = hashed.map(|it| (it.hash, it.generated)).unzip();
            loop {
                match self.try_call(identity, op, payload.as_ref(), hash.as_ref()) {
                    Some(call) => {
                        drop(payload);
                        let (reply, request_id) = call.answer().await?;
                        return Some((reply.with_password(generated.flatten()), request_id));
                    }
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

    /// Returns whether this node has applied all that was ordered before the call.
    pub(super) async fn pass_barrier(&self) -> bool {
        let call = self.start_call(self.lock(), Core::call_barrier);
        (call.answer().await).is_some_and(|(reply, _)| reply.error().is_none())
    }

    fn try_call(
        &self,
        identity: &Identity,
        op: &str,
        payload: &[u8],
        hash: Option<&String>,
    ) -> Option<PendingCall<'_>> {
        let state = self.lock();
        if (state.core.is_backed_up() || state.core.is_claimed(op, payload)) && !state.is_stopping {
            return None;
        }
        Some(self.start_call(state, |core, id| {
            core.call(id, identity, op, payload, hash.cloned())
        }))
    }

    fn start_call(
        &self,
        mut state: Locked<'_>,
        call: impl FnOnce(&mut Core, CallId),
    ) -> PendingCall<'_> {
        let (sender, receiver) = oneshot::channel();
        state.callers.last += 1;
        let id = CallId(state.callers.last);
        state.callers.waiting.insert(id, sender);
        call(&mut state.core, id);
        PendingCall {
            runtime: self,
            id,
            receiver,
        }
    }
}

struct PendingCall<'a> {
    runtime: &'a Runtime,
    id: CallId,
    receiver: oneshot::Receiver<CallReply>,
}

impl PendingCall<'_> {
    async fn answer(mut self) -> Option<CallReply> {
        (&mut self.receiver).await.ok()
    }
}

impl Drop for PendingCall<'_> {
    fn drop(&mut self) {
        if !self.receiver.is_terminated() && !self.runtime.has_failed() {
            let mut state = self.runtime.lock();
            state.callers.take(self.id);
            state.core.abandon_call(self.id);
        }
    }
}
