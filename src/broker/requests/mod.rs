//! Requests: where the store meets sessions, wills and the log.

use super::Core;
use super::keys::{ConnectionKey, SessionKey};
use super::terms::qos_of;
use crate::auth::Rights;
use crate::log::Message;
use crate::mqtt::Reason;

impl Core {
    /// A client published to `$request/`. Runs inside its command, and must `acknowledge` it.
    pub(super) fn request(&mut self, session: SessionKey, message: &Message<'_>, packet_id: u16) {
        let reason = Reason::IMPLEMENTATION_SPECIFIC_ERROR;
        self.acknowledge(session, qos_of(message), packet_id, reason, None);
    }

    /// A will on `$request/` is being published. Runs inside a command.
    pub(super) fn request_by_will(
        &mut self,
        _client_id: &str,
        _rights: Rights,
        _will: &Message<'_>,
    ) {
    }

    /// Runs inside the command, before CONNACK.
    pub(super) fn client_connected(&mut self, _session: SessionKey) {}

    /// Runs inside the command, after the will, which may have ended the session.
    pub(super) fn client_left(&mut self, _session: SessionKey, _connection: ConnectionKey) {}

    pub(super) fn policy_changed(&mut self) {}

    pub(super) fn requests_recovered(&mut self) {}

    pub(super) fn requests_synced(&mut self) {}

    #[inline]
    pub(super) fn requests_deadline(&self) -> Option<u64> {
        None
    }

    pub(super) fn requests_tick(&mut self) {}
}
