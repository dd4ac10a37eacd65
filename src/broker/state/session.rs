//! Sessions: what the broker knows of a client id, for one connection or for many.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;

use super::expiry::{Deadline, seconds_after};
use super::rights::{Edition, LaterRights};
use super::rows::{self, put_identity, put_optional};
use super::session_memory::PACKET_ID_BYTES;
use super::stored_rights::StoredRights;
use super::{
    ConsumerKey, Context, DisconnectCause, DropCause, Event, Link, Outbox, State,
    SubscriptionOptions,
};
use crate::auth::{Identity, Rights, StoredUser};
use crate::log::codec::Encode;
use crate::mqtt::Reason;
use crate::store::Owner;

/// A session expiry that means never.
const NEVER: u32 = u32::MAX;

slotmap::new_key_type! {
    /// A session's handle in this process. Its number names it everywhere else.
    pub struct SessionKey;
}

pub struct Session {
    /// It names the session in rows and commands, and is never used again.
    pub number: u64,
    pub client_id: Arc<str>,
    pub identity: Identity,
    /// What is stored under its user's name.
    pub(super) record: Option<Arc<StoredUser>>,
    /// The rights that it was last given, which it keeps while its user is missing from the files.
    /// [`Self::rights`] has those in force.
    pub(super) rights: Rights,
    /// The edition of the policy that they are from.
    pub(super) edition: Arc<Edition>,
    pub(super) later_rights: OnceCell<Box<LaterRights>>,
    /// What its row of rights says, or would say if it were stored.
    pub stored_rights: Option<StoredRights>,
    pub link: Option<Link>,
    /// Whether it can outlast its connection. This is decided when it is created.
    pub is_durable: bool,
    /// Whether it has rows in the log.
    pub(super) is_stored: bool,
    /// Whether it is in `State::dirty_sessions`.
    pub(super) is_dirty: bool,
    /// Whether its outbox is as the latest draft of a checkpoint found it.
    pub(super) is_drafted: bool,
    /// The seconds from the end of a connection to the end of the session.
    pub expiry: u32,
    pub ends_at: Option<u64>,
    /// When its last connection ended, while it has none.
    pub left_at: Option<u64>,
    /// When it really ends: at `ends_at`, or sooner by `sessions.max_absence`.
    pub(super) deadline: Option<u64>,
    /// Its subscriptions, by `Filter::name`.
    pub subscriptions: HashMap<Arc<str>, Subscription>,
    /// What those count for in its `size`.
    pub(super) subscription_bytes: usize,
    /// The consumers of `subscriptions`.
    pub consumers: Vec<ConsumerKey>,
    /// Groups that it has left during this connection with messages still assigned to it.
    pub(super) left_groups: Vec<ConsumerKey>,
    /// Only a durable session has one, made on first use. While the session has a link, this is the
    /// outbox as of its last report.
    pub outbox: Option<Box<Outbox>>,
    /// The packet ids of QoS 2 publishes that await their PUBREL.
    pub received: BTreeSet<u16>,
}

#[derive(Clone, Copy)]
pub struct Subscription {
    pub options: SubscriptionOptions,
    /// Only a replay or a shared subscription has one.
    pub consumer: Option<ConsumerKey>,
}

impl Session {
    #[inline]
    pub fn may_read(&self, topic: &str) -> bool {
        self.rights().may_read(topic)
    }

    /// Whether its plain subscriptions are owed nothing.
    pub fn is_owed_nothing(&self) -> bool {
        self.outbox.as_ref().is_none_or(|it| it.oldest().is_none())
    }

    #[inline]
    pub(super) fn outbox_mut(&mut self) -> &mut Outbox {
        self.is_drafted = false;
        self.outbox.get_or_insert_default()
    }

    pub(super) fn owner(&self) -> Owner {
        Owner::new(&self.client_id, self.identity.user())
    }
}

impl State {
    /// The sessions in an order that is the same on every node, for changing them one by one.
    pub(super) fn session_keys(&self) -> Vec<SessionKey> {
        self.clients.values().copied().collect()
    }

    pub(super) fn add_session(
        &mut self,
        number: u64,
        client_id: Arc<str>,
        identity: Identity,
        is_durable: bool,
    ) -> SessionKey {
        let is_stored = is_durable || self.mode.logs_links || self.is_recovering;
        let key = self.sessions.insert(Session {
            number,
            client_id: client_id.clone(),
            identity,
            record: None,
            rights: Rights::unrestricted(),
            edition: self.edition.clone(),
            later_rights: OnceCell::new(),
            stored_rights: None,
            link: None,
            is_durable,
            is_stored,
            is_dirty: false,
            is_drafted: false,
            expiry: 0,
            ends_at: None,
            left_at: None,
            deadline: None,
            subscriptions: HashMap::default(),
            subscription_bytes: 0,
            consumers: Vec::new(),
            left_groups: Vec::new(),
            outbox: None,
            received: BTreeSet::new(),
        });
        let replaced = self.clients.insert(client_id, key);
        debug_assert!(replaced.is_none(), "a client id has one session");
        if is_stored {
            self.session_numbers.insert(number, key);
        }
        self.durable_sessions += usize::from(is_durable);
        self.session_memory += self.sessions[key].size();
        self.join_user(key);
        key
    }

    /// Gives a session the identity of its latest connection.
    pub(super) fn set_identity(&mut self, key: SessionKey, identity: &Identity) {
        if self.sessions[key].identity != *identity {
            self.leave_user(key);
            let old = std::mem::replace(&mut self.sessions[key].identity, identity.clone());
            self.session_memory = self.session_memory + identity.size() - old.size();
            self.join_user(key);
        }
    }

    /// Sets when the session ends, and writes its row.
    pub(super) fn set_session_end(
        &mut self,
        cx: &mut Context<'_>,
        key: SessionKey,
        ends_at: Option<u64>,
    ) {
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
            if let Some(link) = session.link.filter(|_| self.mode.logs_links) {
                link.encode(&mut row);
            }
            (cx.journal).put(rows::SESSIONS, &rows::key(session.number, &[]), &row);
        }
        self.update_session_deadline(key);
    }

    /// The limit on absence is not stored with the session, so that changing it takes effect.
    pub(super) fn update_session_deadline(&mut self, key: SessionKey) {
        let session = &mut self.sessions[key];
        let absence = session.left_at.zip(self.rules.sessions.max_absence);
        let overdue_at = absence.map(|(left_at, most)| left_at + most.as_millis() as u64);
        let at = session.ends_at.into_iter().chain(overdue_at).min();
        let before = std::mem::replace(&mut session.deadline, at);
        let deadline = Deadline::Session(session.number, key);
        self.move_deadline(deadline, before, at);
    }

    /// Lets a session that is away last until then, whichever limit would end it sooner.
    pub(super) fn postpone_session_end(
        &mut self,
        cx: &mut Context<'_>,
        key: SessionKey,
        until: u64,
    ) {
        let session = &mut self.sessions[key];
        if let Some((left_at, most)) = session
            .left_at
            .as_mut()
            .zip(self.rules.sessions.max_absence)
        {
            *left_at = until.saturating_sub(most.as_millis() as u64).max(*left_at);
        }
        let ends_at = session.ends_at.map(|at| at.max(until));
        self.set_session_end(cx, key, ends_at);
    }

    /// Brings forward by `ms` the end of each session that was away before the clock read `clock`.
    pub(super) fn age_sessions(&mut self, cx: &mut Context<'_>, clock: u64, ms: u64) {
        let earlier = |at: u64| at.saturating_sub(ms).max(1);
        for key in self.session_keys() {
            let session = &mut self.sessions[key];
            if session.left_at.is_some_and(|at| at < clock) {
                session.left_at = session.left_at.map(earlier);
                let ends_at = session.ends_at.map(earlier);
                self.set_session_end(cx, key, ends_at);
            }
        }
    }

    /// Starts the clock of a session that has been left without a link.
    pub(super) fn start_session_expiry(&mut self, cx: &mut Context<'_>, key: SessionKey) {
        let session = &mut self.sessions[key];
        let was_away = session.left_at.is_some();
        session.left_at.get_or_insert(cx.now.clock);
        match session.expiry {
            0 => self.end_session(cx, key),
            NEVER if was_away => {}
            NEVER => self.set_session_end(cx, key, None),
            seconds => self.set_session_end(cx, key, Some(seconds_after(cx.now, seconds))),
        }
    }

    /// Ends a session whether or not its client is connected.
    pub(super) fn evict(
        &mut self,
        cx: &mut Context<'_>,
        key: SessionKey,
        reason: Reason,
        why: &str,
    ) {
        let session = &mut self.sessions[key];
        if session.link.is_none() {
            return self.end_session(cx, key);
        }
        session.expiry = 0;
        self.disconnect(cx, key, DisconnectCause::Kicked, Some((reason, why)));
    }

    pub(super) fn end_overflowed(&mut self, cx: &mut Context<'_>, key: SessionKey) {
        if self.sessions.contains_key(key) {
            cx.emit(self, Event::EndingOverflowed(key));
            let why = "the session has reached sessions.max_backlog";
            self.evict(cx, key, Reason::QUOTA_EXCEEDED, why);
        }
    }

    pub(super) fn expire_session(&mut self, cx: &mut Context<'_>, key: SessionKey) {
        let session = &self.sessions[key];
        if session.deadline != session.ends_at {
            let whose = &session.client_id;
            if cx.may_log() {
                tracing::warn!(client = ?whose, "ending a session: it was away for sessions.max_absence");
            }
            let count = session.outbox.as_ref().map_or(0, |outbox| outbox.owed())
                + self.served_backlog(session);
            cx.emit(
                self,
                Event::Dropped {
                    whose,
                    cause: DropCause::Absence,
                    count,
                },
            );
        }
        self.end_session(cx, key);
    }

    /// Ends a session that has no link, and with it the delay of its will.
    pub(super) fn end_session(&mut self, cx: &mut Context<'_>, key: SessionKey) {
        debug_assert!(
            self.sessions[key].link.is_none(),
            "it is disconnected first"
        );
        let client_id = self.sessions[key].client_id.clone();
        self.end_link_of(cx, self.sessions[key].number);
        match self.ends_in_turns(key) {
            true => self.take_turn_at_ending(cx, key),
            false => self.remove_session(cx, key),
        }
        // The grace after a restart is not cut short.
        if self
            .wills
            .get(&client_id)
            .is_some_and(|will| !will.awaits_return)
        {
            self.publish_will_of(cx, &client_id);
        }
    }

    /// Deletes the rows of what an ending session is owed, and of what it has yet to release.
    pub(super) fn delete_messages(&mut self, cx: &mut Context<'_>, key: SessionKey) {
        let session = &mut self.sessions[key];
        let (number, received) = (session.number, std::mem::take(&mut session.received));
        self.session_memory -= received.len() * PACKET_ID_BYTES;
        if session.is_stored {
            for packet_id in received {
                (cx.journal).delete(rows::RECEIVED, &rows::key(number, &packet_id.to_be_bytes()));
            }
            if let Some(outbox) = &session.outbox {
                rows::delete_backlog(cx.journal, number, &outbox.backlog);
            }
            cx.journal.delete(rows::OUTBOXES, &rows::key(number, &[]));
        }
    }

    pub(super) fn remove_session(&mut self, cx: &mut Context<'_>, key: SessionKey) {
        let mut names: Vec<_> = self.sessions[key].subscriptions.keys().cloned().collect();
        names.sort_unstable();
        // This is emptied first, or leaving each consumer would search it.
        self.sessions[key].consumers.clear();
        for name in names {
            self.remove_subscription(cx, key, &name);
        }
        self.delete_messages(cx, key);
        self.leave_user(key);
        let session = self.sessions.remove(key).expect("it was just used");
        let number = session.number;
        self.ending.remove(&number);
        self.clients.remove(&session.client_id);
        self.move_deadline(Deadline::Session(number, key), session.deadline, None);
        self.durable_sessions -= usize::from(session.is_durable);
        self.session_memory -= session.size();
        if !session.is_stored {
            return;
        }
        self.session_numbers.remove(&number);

        let no_row = Rights::unrestricted();
        (self.stored_rules).store(cx.journal, number, session.stored_rights, &no_row);

        cx.journal.delete(rows::SESSIONS, &rows::key(number, &[]));
        cx.emit(self, Event::Urgent);
    }
}
