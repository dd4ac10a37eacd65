//! Sessions: what the broker knows of a client id, for one connection or for many.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;

use super::Core;
use super::drops::DropCause;
use super::keys::{ConnectionKey, FeedKey, SessionKey};
use super::outbox::Outbox;
use super::presence::Departure;
use super::replica::Link;
use super::rows::{self, put_identity, put_optional};
use super::terms::Wishes;
use super::timers::Timer;
use crate::auth::{Identity, Rights};

use crate::log::codec::Encode;
use crate::mqtt::Reason;

/// A session expiry that means never.
const NEVER: u32 = u32::MAX;

pub struct Session {
    /// Names it in the log, and is never used again.
    pub number: u64,
    pub client_id: Arc<str>,
    pub identity: Identity,
    /// While its user is missing from the files, these are the last that it had.
    pub rights: Rights,
    /// A hash of its row of rights, or 0 if it has none.
    pub stored_rights: u64,
    /// It is connected, here or to another node.
    pub link: Option<Link>,
    /// It is connected here.
    pub connection: Option<ConnectionKey>,
    /// It can outlast its connection. This is settled when it is created.
    pub is_durable: bool,
    /// It has rows in the log: it is durable, or in a cluster, where it outlasts other nodes' restarts.
    pub is_stored: bool,
    /// It is among those whose progress is to be stored.
    pub is_dirty: bool,
    /// One of `feeds` may have messages waiting.
    pub has_lagging_feed: bool,
    /// Seconds from the end of a connection to the end of the session.
    pub expiry: u32,
    pub ends_at: Option<u64>,
    /// When its last connection ended, while it has none.
    pub left_at: Option<u64>,
    /// When its timer fires: at `ends_at`, or sooner by `sessions.max_absence`.
    pub timer_at: Option<u64>,
    pub dropped: u64,
    /// By `Filter::name`.
    pub subscriptions: HashMap<Arc<str>, Subscription>,
    /// The feeds of `subscriptions`.
    pub feeds: Vec<FeedKey>,
    /// Made on first use, since many sessions never need one.
    pub outbox: Option<Box<Outbox>>,
    /// While a durable session is connected to this node of a cluster: its outbox as all know it.
    pub agreed: Option<Box<Outbox>>,
    /// The packet ids of QoS 2 publishes that await their PUBREL.
    pub received: BTreeSet<u16>,
}

#[derive(Clone, Copy)]
pub struct Subscription {
    pub wishes: Wishes,
    /// For a replay or a shared subscription.
    pub feed: Option<FeedKey>,
}

impl Session {
    #[inline]
    pub fn may_read(&self, topic: &str) -> bool {
        self.rights.may_read(topic)
    }

    #[inline]
    pub fn outbox(&mut self) -> &mut Outbox {
        self.outbox.get_or_insert_default()
    }

    /// The outbox that the log holds.
    pub fn stored_outbox(&mut self) -> &mut Outbox {
        match &mut self.agreed {
            Some(agreed) => agreed,
            None => self.outbox.get_or_insert_default(),
        }
    }

    pub fn outboxes_mut(&mut self) -> impl Iterator<Item = &mut Outbox> {
        self.outbox
            .as_deref_mut()
            .into_iter()
            .chain(self.agreed.as_deref_mut())
    }

    #[inline]
    pub fn is_on_another_node(&self) -> bool {
        self.connection.is_none() && self.link.is_some()
    }

    /// Messages owed on plain subscriptions, those in flight included.
    #[inline]
    pub fn backlog_len(&self) -> u64 {
        self.outbox.as_ref().map_or(0, |outbox| outbox.owed())
    }
}

impl Core {
    pub(super) fn add_session(
        &mut self,
        number: u64,
        client_id: Arc<str>,
        identity: Identity,
        is_durable: bool,
    ) -> SessionKey {
        let is_stored = is_durable || self.is_replica() || self.durability.is_recovering;
        let key = self.sessions.insert(Session {
            number,
            client_id: client_id.clone(),
            identity,
            rights: Rights::unrestricted(),
            stored_rights: 0,
            link: None,
            connection: None,
            is_durable,
            is_stored,
            is_dirty: false,
            has_lagging_feed: false,
            expiry: 0,
            ends_at: None,
            left_at: None,
            timer_at: None,
            dropped: 0,
            subscriptions: HashMap::default(),
            feeds: Vec::new(),
            outbox: None,
            agreed: None,
            received: BTreeSet::new(),
        });
        self.clients.insert(client_id, key);
        if is_stored {
            self.session_numbers.insert(number, key);
        }
        self.stats.durable_sessions += usize::from(is_durable);
        key
    }

    /// Sets when the session ends, and stores it.
    pub(super) fn set_session_end(&mut self, key: SessionKey, ends_at: Option<u64>) {
        let session = &mut self.sessions[key];
        session.ends_at = ends_at;
        session.left_at.take_if(|_| session.link.is_some());
        if session.is_stored {
            let mut row = Vec::new();
            row.put_str(&session.client_id);
            put_identity(&mut row, &session.identity);
            row.put_varint(session.expiry.into());
            put_optional(&mut row, ends_at);
            row.put_u8(u8::from(session.left_at.is_some()) << 1 | u8::from(session.is_durable));
            session
                .left_at
                .into_iter()
                .for_each(|at| row.put_varint(at));
            if let Some(link) = session.link.filter(|_| self.replica.is_some()) {
                link.encode(&mut row);
            }
            (self.journal).put(rows::SESSIONS, &rows::key(session.number, &[]), &row);
        }
        self.arm_session_timer(key);
    }

    /// The limit on absence is not stored with the session, so that changing it takes effect.
    pub(super) fn arm_session_timer(&mut self, key: SessionKey) {
        let session = &mut self.sessions[key];
        let absence = session.left_at.zip(self.session_rules.max_absence);
        let overdue_at = absence.map(|(left_at, most)| left_at + most.as_millis() as u64);
        let at = session.ends_at.into_iter().chain(overdue_at).min();
        let before = std::mem::replace(&mut session.timer_at, at);
        if before != at {
            let timer = Timer::Session(session.number, key);
            self.move_timer(timer, before, at);
        }
    }

    /// Lets a session that is away last until then, whichever limit would end it sooner.
    pub(super) fn postpone_session_end(&mut self, key: SessionKey, until: u64) {
        let session = &mut self.sessions[key];
        if let Some((left_at, most)) = session.left_at.as_mut().zip(self.session_rules.max_absence)
        {
            *left_at = until.saturating_sub(most.as_millis() as u64).max(*left_at);
        }
        let ends_at = session.ends_at.map(|at| at.max(until));
        self.set_session_end(key, ends_at);
    }

    /// Brings forward by `ms` the end of each session that was away before the clock read `clock`.
    pub(super) fn age_sessions(&mut self, clock: u64, ms: u64) {
        let earlier = |at: u64| at.saturating_sub(ms).max(1);
        for key in Vec::from_iter(self.clients.values().copied()) {
            let session = &mut self.sessions[key];
            if session.left_at.is_some_and(|at| at < clock) {
                session.left_at = session.left_at.map(earlier);
                let ends_at = session.ends_at.map(earlier);
                self.set_session_end(key, ends_at);
            }
        }
    }

    /// The session has been left without a connection.
    pub(super) fn start_session_expiry(&mut self, key: SessionKey) {
        let session = &mut self.sessions[key];
        let was_away = session.left_at.is_some();
        session.left_at.get_or_insert(self.now.clock);
        match session.expiry {
            0 => self.end_session(key),
            NEVER if was_away => {}
            NEVER => self.set_session_end(key, None),
            seconds => self.set_session_end(key, Some(self.seconds_from_now(seconds))),
        }
    }

    /// Ends a session whether or not its client is connected.
    pub(super) fn evict(&mut self, key: SessionKey, reason: Reason, why: &str) {
        let session = &mut self.sessions[key];
        if session.link.is_none() {
            return self.end_session(key);
        }
        session.expiry = 0;
        self.expel_client(key, Departure::Kicked, Some((reason, why)));
    }

    /// The session's timer has fired.
    pub(super) fn expire_session(&mut self, key: SessionKey) {
        let session = &self.sessions[key];
        if session.timer_at != session.ends_at {
            let (client, count) = (session.client_id.clone(), session.backlog_len());
            if self.may_log() {
                tracing::warn!(
                    ?client,
                    "ending a session: it was away for sessions.max_absence"
                );
            }
            self.count_drops(client, DropCause::Absence, count);
        }
        self.end_session(key);
    }

    /// Ends a session that has no connection.
    pub(super) fn end_session(&mut self, key: SessionKey) {
        let client_id = self.sessions[key].client_id.clone();
        self.remove_session(key);
        self.publish_delayed_will(&client_id);
    }

    pub(super) fn remove_session(&mut self, key: SessionKey) {
        let mut names: Vec<_> = self.sessions[key].subscriptions.keys().cloned().collect();
        names.sort_unstable();
        // Emptied first, or leaving each feed would search it.
        self.sessions[key].feeds.clear();
        for name in names {
            self.remove_subscription(key, &name);
        }
        let session = self.sessions.remove(key);
        self.clients.remove(&session.client_id);
        self.move_timer(Timer::Session(session.number, key), session.timer_at, None);
        self.stats.durable_sessions -= usize::from(session.is_durable);
        if !session.is_stored {
            return;
        }
        self.session_numbers.remove(&session.number);
        let number = session.number;
        for packet_id in session.received {
            (self.journal).delete(rows::RECEIVED, &rows::key(number, &packet_id.to_be_bytes()));
        }
        if let Some(outbox) = session.outbox {
            rows::delete_backlog(&mut self.journal, number, &outbox.backlog);
        }
        if session.stored_rights != 0 {
            self.journal.delete(rows::RIGHTS, &rows::key(number, &[]));
        }
        self.journal.delete(rows::OUTBOXES, &rows::key(number, &[]));
        self.journal.delete(rows::SESSIONS, &rows::key(number, &[]));
        self.durability.hurry();
    }

    pub(super) fn wake_session(&mut self, key: SessionKey) {
        if let Some(connection) = self.sessions[key].connection {
            self.wake(connection);
        }
    }
}
