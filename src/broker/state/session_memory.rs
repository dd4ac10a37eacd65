//! The memory that sessions take, and the limits on it.
//!
//! Sizes are counted from lengths and fixed costs, and not asked of the allocator, so that every
//! node refuses the same commands.

use super::{ConnectRequest, Refusal, Session, SessionKey, State, Will};

/// A session, its outbox, its rights and its places in the state's maps.
const SESSION_BYTES: usize = 768;
/// A subscription, its share of the trie, and its scan of retained messages.
const SUBSCRIPTION_BYTES: usize = 384;
/// What a replay or a shared subscription takes on top of that.
const CONSUMER_BYTES: usize = 1024;
const WILL_BYTES: usize = 192;
/// The packet id of a QoS 2 publish that awaits its PUBREL.
pub(super) const PACKET_ID_BYTES: usize = 8;
/// A session may have this many of those whatever room is left.
const ASSURED_PACKET_IDS: usize = 128;
/// The most that an ordinary device's session takes. Larger ones must leave room for these.
pub const SMALL_SESSION_BYTES: usize = 4096;

/// The id is also in the session's rights, and twice in its presence message.
fn session_size(client_id: &str) -> usize {
    SESSION_BYTES + 4 * client_id.len()
}

/// The session and the trie each have the text, and a consumer has it once more.
pub(super) fn subscription_size(name: &str, has_consumer: bool) -> usize {
    SUBSCRIPTION_BYTES + 2 * name.len() + usize::from(has_consumer) * (CONSUMER_BYTES + name.len())
}

/// A will can outlive its session, so it has its own copy of the client id.
pub(super) fn will_size(client_id: &str, will: &Will) -> usize {
    WILL_BYTES + client_id.len() + will.message_size() + will.identity.size()
}

impl Session {
    /// What it counts for towards the limits, apart from its will.
    pub fn size(&self) -> usize {
        session_size(&self.client_id)
            + self.identity.size()
            + self.subscription_bytes
            + self.received.len() * PACKET_ID_BYTES
    }
}

impl State {
    /// What all sessions and wills count for towards `limits.max_session_memory`.
    pub fn session_memory(&self) -> usize {
        self.session_memory
    }

    /// Works `session_memory` out afresh.
    pub(super) fn count_session_memory(&self) -> usize {
        let wills = self.wills.iter().map(|(id, will)| will_size(id, will));
        let bridges = self.consumers.values().filter_map(|it| it.bridge.as_ref());
        let sessions = self.sessions.values().map(Session::size);
        (sessions
            .chain(wills)
            .chain(bridges.map(|it| it.session_size())))
        .sum()
    }

    /// Checks that there is room for `growth` more bytes, after which their holder has `size`.
    /// Only growth is refused, so a broker that is over a lowered limit can still be put right.
    pub(super) fn check_room(
        &self,
        size: usize,
        growth: usize,
        is_lasting: bool,
    ) -> Result<(), Refusal> {
        let (limits, is_small) = (&self.rules.limits, size <= SMALL_SESSION_BYTES);
        let (total, most) = (self.session_memory + growth, limits.max_session_memory);
        // What is small and ends with its connection is bounded by the connections. So an admin
        // can always get in.
        let why = if growth == 0 || is_small && !is_lasting {
            return Ok(());
        } else if size > limits.max_session_size {
            "limits.max_session_size is reached"
        } else if total > most {
            "limits.max_session_memory is reached"
        } else if total > most - most / 4 && !is_small {
            "what is left of limits.max_session_memory is kept for small sessions"
        } else {
            return Ok(());
        };
        Err(Refusal::quota(why))
    }

    pub(super) fn check_room_in(&self, session: &Session, growth: usize) -> Result<(), Refusal> {
        self.check_room(session.size() + growth, growth, session.is_durable)
    }

    #[inline]
    pub(super) fn check_room_for_packet_id(&self, session: &Session) -> Result<(), Refusal> {
        match session.received.len() < ASSURED_PACKET_IDS {
            true => Ok(()),
            false => self.check_room_in(session, PACKET_ID_BYTES),
        }
    }

    /// Notes or forgets a QoS 2 publish that awaits its PUBREL. Returns whether that changed anything.
    #[inline]
    pub(super) fn bind_packet_id(
        &mut self,
        key: SessionKey,
        packet_id: u16,
        is_bound: bool,
    ) -> bool {
        let received = &mut self.sessions[key].received;
        self.session_memory -= received.len() * PACKET_ID_BYTES;
        let has_changed = match is_bound {
            true => received.insert(packet_id),
            false => received.remove(&packet_id),
        };
        self.session_memory += received.len() * PACKET_ID_BYTES;
        has_changed
    }

    /// A durable session that is there already needs room only for its will and its token's rules.
    pub(super) fn check_room_to_connect(&self, request: &ConnectRequest) -> Result<(), Refusal> {
        let (id, will) = (&request.client_id, request.will.as_ref());
        let durable = self.session_of(id).filter(|it| it.is_durable);
        let is_new = durable.is_none();
        let size_of = |will: Option<&Will>| will.map_or(0, |it| will_size(id, it));
        let size = usize::from(is_new) * session_size(id) + size_of(will) + request.identity.size();
        let is_lasting =
            request.session_expiry > 0 && (is_new || will.is_some_and(Will::is_delayed));
        let replaced = size_of(self.wills.get(id)) + durable.map_or(0, |it| it.identity.size());
        let growth = size.saturating_sub(replaced);
        self.check_room(size, growth, is_lasting)
    }
}
