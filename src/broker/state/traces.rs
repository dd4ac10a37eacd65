//! Which clients are traced: an index of the subscriptions to `$SYS/trace/<client id>`.

use foldhash::HashMap;
use percent_encoding::percent_decode_str;

use super::disconnect::client_topic;
use super::{Session, SessionKey, State};

pub const TRACE_PREFIX: &str = "$SYS/trace/";

pub fn trace_topic(client_id: &str) -> String {
    client_topic(TRACE_PREFIX, client_id)
}

/// The client id whose trace has exactly this topic.
pub(super) fn traced_by(topic: &str) -> Option<String> {
    let level = topic.strip_prefix(TRACE_PREFIX)?;
    let client_id = percent_decode_str(level).decode_utf8().ok()?;
    (trace_topic(&client_id) == topic).then(|| client_id.into())
}

/// The subscribers of each client's trace. No list is empty.
#[derive(Default)]
pub(super) struct Traces(HashMap<String, Vec<SessionKey>>);

impl Traces {
    pub fn add(&mut self, subscription: &str, subscriber: SessionKey) {
        if let Some(client_id) = traced_by(subscription) {
            self.0.entry(client_id).or_default().push(subscriber);
        }
    }

    pub fn remove(&mut self, subscription: &str, subscriber: SessionKey) {
        if let Some(client_id) = traced_by(subscription)
            && let Some(subscribers) = self.0.get_mut(&client_id)
        {
            subscribers.retain(|&it| it != subscriber);
            if subscribers.is_empty() {
                self.0.remove(&client_id);
            }
        }
    }
}

impl State {
    #[inline]
    pub fn has_traces(&self) -> bool {
        !self.traces.0.is_empty()
    }

    /// The subscribers of a client's trace who are connected, and are admins now.
    pub fn tracers_of(&self, client_id: &str) -> impl Iterator<Item = (SessionKey, &Session)> {
        let subscribers = self.traces.0.get(client_id).into_iter().flatten();
        (subscribers.map(|&key| (key, &self.sessions[key])))
            .filter(|(_, it)| it.link.is_some() && it.rights().is_admin())
    }
}
