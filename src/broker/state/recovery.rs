//! Building the state again from a checkpoint's rows and the log after it.
//!
//! After damage to the disk any row may be missing, so one whose owner is not there is discarded.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::digest::Audit;
use super::disconnect::with_presence;
use super::expiry::Deadline;
use super::review::Review;
use super::rows::{
    self, decode_identity, decode_number, decode_optional, decode_ranges, split_key,
};
use super::session::Subscription;
use super::standing::StandingGroup;
use super::{
    Backlog, Context, DisconnectCause, Fullness, Link, Mode, OutboxProgress, OwnedMessage, Rules,
    SessionKey, State, SubscriptionOptions, Timeline, Will, is_shared,
};
use crate::auth::Rights;
use crate::config::SlowConsumer;
use crate::log::codec::{Decoder, Malformed};
use crate::log::{Journal, Recovered, Trimmed};
use crate::store::Now;

/// The rows whose owner is missing, by table and key.
type Orphans = BTreeSet<(u8, Vec<u8>)>;

/// A state that is being read back.
pub struct Restorer {
    state: State,
    /// The state's own functions do the restoring. What they write is in the log already, and goes here.
    scratch: Journal,
    orphans: Orphans,
    trimmed: Trimmed,
}

impl Restorer {
    pub fn new(rules: Rules, mode: Mode) -> Self {
        Self {
            state: State::new(rules, mode),
            scratch: Journal::default(),
            orphans: BTreeSet::new(),
            trimmed: Trimmed::default(),
        }
    }

    /// Calls `change` with a context in which nothing is logged and nobody listens.
    pub fn change<T>(&mut self, change: impl FnOnce(&mut State, &mut Context<'_>) -> T) -> T {
        if self.scratch.unsealed_bytes() >= self.scratch.max_unsealed() {
            self.scratch = Journal::default();
        }
        let nobody = &mut ();
        change(
            &mut self.state,
            &mut Context::new(Now::default(), Fullness::Nothing, &mut self.scratch, nobody),
        )
    }

    pub fn visit(&mut self, entry: Recovered<'_>) -> Result<(), Malformed> {
        match entry {
            Recovered::Message(message) if message.owed || !self.state.consumers.is_empty() => {
                self.change(|state, cx| {
                    let route = state.take_route(message.topic);
                    state.queue(cx, &route, &message);
                    state.router.put_back(route);
                });
            }
            Recovered::Message(_) => {}
            Recovered::Row {
                table: rows::BROKER,
                key: rows::TRIMMED,
                value: Some(value),
            } => self.trimmed = Trimmed::decode(&mut Decoder::new(value))?,
            Recovered::Row { table, key, value } => {
                let has_owner = self.change(|state, cx| state.restore(cx, table, key, value))?;
                if !has_owner && value.is_some() {
                    self.orphans.insert((table, key.to_vec()));
                }
            }
        }
        Ok(())
    }

    /// Also returns the rows whose owner is missing. It changes nothing that a command could have.
    pub fn finish(mut self, journal: &mut Journal) -> (State, Orphans) {
        self.change(|state, cx| {
            // The rows say what each session was given. Unless a review goes on, that is in force.
            let has_new_rules = (state.review.as_ref()).is_some_and(|it| it.has_new_rules);
            if has_new_rules {
                state.start_edition();
            }
            for key in state.session_keys() {
                state.update_session_deadline(key);
                if !has_new_rules {
                    state.settle_rights(key);
                }
                if state.sessions[key].link.is_some() {
                    state.restore_link(cx, key);
                }
            }
        });
        let Self {
            mut state,
            mut orphans,
            trimmed,
            ..
        } = self;
        state.is_recovering = false;
        journal.set_trimmed(trimmed);
        orphans.extend(
            state
                .replaced_sessions
                .drain(..)
                .map(|it| (rows::SESSIONS, rows::key(it, &[]))),
        );
        let wills = state.wills.iter();
        (state.deadlines)
            .extend(wills.filter_map(|(id, it)| Some((it.due?, Deadline::Will(id.clone())))));
        state.find_left_groups();
        if let Some((jump, from)) = journal.jump() {
            let skipped = from..journal.next_offset();
            state.change_timeline(journal, |timeline| timeline.forget(skipped));
            state.store.get_mut().jump(jump, journal);
        }
        (state, orphans)
    }
}

impl State {
    /// Takes in what is stored with each entry of a stream. See [`State::counters`].
    pub fn restore_counters(&mut self, [last_number, serial]: [u64; 2]) {
        (self.last_number, self.retained.serial) = (last_number, serial);
    }

    pub fn set_mode(&mut self, mode: Mode) {
        self.mode = mode;
    }

    /// Returns false if the row's owner is missing.
    fn restore(
        &mut self,
        cx: &mut Context<'_>,
        table: u8,
        key: &[u8],
        value: Option<&[u8]>,
    ) -> Result<bool, Malformed> {
        match (table, value) {
            (rows::FIRST_OF_STORE.., _) => self.store.get_mut().restore(table, key, value)?,
            (rows::BROKER, _)
                if key.starts_with(rows::RULE_SET) || key.starts_with(rows::RULE_LIST) =>
            {
                value.map_or(Ok(()), |row| self.stored_rules.restore(key, row))?
            }
            (rows::BROKER, _) if key.starts_with(rows::USER) || key.starts_with(rows::ROLE) => {
                self.restore_user_or_role(cx.journal, key, value)?
            }
            (rows::BROKER, _) if key == rows::REVIEW => {
                self.review = value.map(Review::decode).transpose()?
            }
            (rows::BROKER, Some(value)) => match key {
                rows::CLOCK_SKEW => self.skew = split_key(value)?.0.cast_signed(),
                rows::RESERVED_NUMBERS => {
                    self.last_number = self.last_number.max(split_key(value)?.0)
                }
                rows::TIMELINE => self.timeline = Arc::new(Timeline::decode(value)?),

                rows::BROKER_ID => self.restore_broker_id(value)?,
                rows::UNPINNED_BELOW => self.unpinned_below = split_key(value)?.0,
                rows::FIRST_DEAD_LETTER => self.first_dead_letter = Some(split_key(value)?.0),
                rows::SHORTAGES => self.shortages.restore(value)?,
                rows::AUDIT => self.audit = Audit::decode(value)?,
                _ => return Err(Malformed),
            },
            (rows::BROKER, None) if key == rows::SHORTAGES => self.shortages.restore(&[])?,
            (rows::RETAINED, Some(value)) => {
                self.retained.insert(OwnedMessage::restore(key, value)?)
            }
            (rows::RETAINED, None) => _ = self.retained.remove(key),
            (rows::CLEARINGS, _) => self.restore_clearing(split_key(key)?.0, value)?,
            (rows::WILLS, Some(value)) => {
                self.insert_will(rows::text(key)?.into(), Will::decode(value)?)
            }
            (rows::ERASURES, _) => self.restore_erasure(split_key(key)?.0, value)?,
            (rows::WILLS, None) => _ = self.remove_will(rows::text(key)?),
            (rows::SESSIONS, _) => self.restore_session(cx, split_key(key)?.0, value)?,
            (rows::CONSUMERS, _) => self.restore_consumer(cx, split_key(key)?.0, value)?,
            (rows::BRIDGES | rows::BRIDGE_SOURCES | rows::ADDITIONS, _) => {
                return self.restore_for_bridge(table, split_key(key)?.0, value);
            }
            (rows::GROUPS, _) => {
                let Some(&key) = self.consumer_numbers.get(&split_key(key)?.0) else {
                    return Ok(false);
                };
                self.consumers[key].standing =
                    value.map(StandingGroup::decode).transpose()?.map(Box::new);
            }
            (rows::BACKLOG_CHUNKS, _) => return self.restore_chunk(key, value),
            (rows::PARKED, _) => {
                let (number, offset) = split_key(key)?;
                let Some(&key) = self.consumer_numbers.get(&number) else {
                    return Ok(false);
                };
                let (parked, offset) = (&mut self.consumers[key].parked, split_key(offset)?.0);
                _ = if value.is_some() {
                    parked.insert(offset)
                } else {
                    parked.remove(&offset)
                };
            }
            (rows::RELEASES, _) => {
                if let (Some(backlog), Some(row)) = (self.backlog_of(split_key(key)?.0), value) {
                    backlog.remove(&decode_ranges(&mut Decoder::new(row))?);
                }
            }
            (rows::SUBSCRIPTIONS | rows::OUTBOXES | rows::RECEIVED | rows::RIGHTS, _) => {
                let (number, rest) = split_key(key)?;
                let Some(session) = self.session_numbered(number) else {
                    return Ok(false);
                };
                return self.restore_in_session(cx, session, table, rest, value);
            }
            _ => return Err(Malformed),
        }
        Ok(true)
    }

    fn restore_session(
        &mut self,
        cx: &mut Context<'_>,
        number: u64,
        value: Option<&[u8]>,
    ) -> Result<(), Malformed> {
        self.last_number = self.last_number.max(number);
        let known = self.session_numbered(number);
        let Some(value) = value else {
            known
                .into_iter()
                .for_each(|key| self.remove_session(cx, key));
            return Ok(());
        };
        let input = &mut Decoder::new(value);
        let (client_id, identity) = (input.str()?, decode_identity(input)?);
        if let Some(&older) = self.clients.get(client_id).filter(|&&it| Some(it) != known) {
            // Its deletion was lost to damage.
            self.replaced_sessions.push(self.sessions[older].number);
            self.remove_session(cx, older);
        }
        let (expiry, ends_at) = (decode_number::<u32>(input)?, decode_optional(input)?);
        let flags = input.u8()?;
        let left_at = match flags & 2 {
            // Format 1 says only when the session ends.
            0 => ends_at.map(|at| at.saturating_sub(u64::from(expiry) * 1000)),
            _ => Some(input.varint()?),
        };
        let key = known.unwrap_or_else(|| {
            self.add_session(number, client_id.into(), identity.clone(), flags & 1 != 0)
        });
        if *self.sessions[key].client_id != *client_id {
            self.rename_ended(key, client_id.into());
        }
        self.set_identity(key, &identity);
        let (session, account) = (&mut self.sessions[key], self.users.account_of(&identity));
        // Format 1 stored no rights. Where links are logged, so are the rules. Elsewhere the files may
        // have changed since, so sessions collect everything and are judged on delivery.
        if session.stored_rights.is_none()
            && self.mode.logs_links
            && let Some(rights) = (self.rules.policy).rights_while_away(
                &identity,
                client_id,
                account,
                &Rights::unrestricted(),
            )
        {
            session.give_rights(rights, &self.edition);
            self.router.forget_rights();
        }
        session.expiry = expiry;
        (session.ends_at, session.left_at) = (ends_at, left_at);
        session.link = (!input.is_empty())
            .then(|| Link::decode(input))
            .transpose()?;
        Ok(())
    }

    fn restore_consumer(
        &mut self,
        cx: &mut Context<'_>,
        number: u64,
        value: Option<&[u8]>,
    ) -> Result<(), Malformed> {
        self.last_number = self.last_number.max(number);
        match (self.consumer_numbers.get(&number).copied(), value) {
            (known, Some(value)) => {
                let input = &mut Decoder::new(value);
                let name = input.str()?;
                let key = known.unwrap_or_else(|| self.add_consumer(cx, number, name.into()));
                self.consumers[key].restore(input)?;
            }
            (Some(key), None) => self.dissolve(cx, key),
            (None, None) => {}
        }
        Ok(())
    }

    /// The backlog of the session or the consumer with this number.
    fn backlog_of(&mut self, owner: u64) -> Option<&mut Backlog> {
        match self.session_numbered(owner) {
            Some(session) => Some(&mut self.sessions[session].outbox_mut().backlog),
            None => Some(&mut self.consumers[*self.consumer_numbers.get(&owner)?].backlog),
        }
    }

    fn restore_chunk(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<bool, Malformed> {
        let (owner, rest) = split_key(key)?;
        let Some(backlog) = self.backlog_of(owner) else {
            return Ok(false);
        };
        match (split_key(rest)?.0, value) {
            (rows::MEAN_SIZE, Some(row)) => backlog.restore_mean_size(Decoder::new(row).varint()?),
            (id, Some(chunk)) => backlog.restore(id, chunk)?,
            // A chunk is deleted once it has been sent, which the owner's progress says too.
            (_, None) => {}
        }
        Ok(true)
    }

    fn restore_in_session(
        &mut self,
        cx: &mut Context<'_>,
        session: SessionKey,
        table: u8,
        key: &[u8],
        value: Option<&[u8]>,
    ) -> Result<bool, Malformed> {
        match (table, value.map(Decoder::new).as_mut()) {
            (rows::SUBSCRIPTIONS, Some(input)) => {
                let (name, options) = (rows::text(key)?, SubscriptionOptions::decode(input)?);
                let number = decode_optional(input)?;
                let consumer = number.and_then(|it| self.consumer_numbers.get(&it).copied());
                if consumer.is_none() && (number.is_some() || is_shared(name)) {
                    return Ok(false);
                }
                self.put_subscription(cx, session, name.into(), Subscription { options, consumer });
            }
            (rows::SUBSCRIPTIONS, None) => {
                _ = self.remove_subscription(cx, session, rows::text(key)?)
            }
            (rows::RIGHTS, _) => self.restore_rights(cx.journal, session, value)?,
            (rows::OUTBOXES, Some(input)) => {
                let outbox = self.sessions[session].outbox_mut();
                outbox.follow(OutboxProgress::decode(input)?);
                self.retained.resolve_references(outbox);
            }
            (rows::RECEIVED, value) => {
                let packet_id = u16::from_be_bytes(key.try_into().map_err(|_| Malformed)?);
                self.bind_packet_id(session, packet_id, value.is_some());
            }
            // An outbox is deleted only with its session.
            _ => {}
        }
        Ok(true)
    }

    /// No row holds the right to write, which a session with a link needs.
    fn settle_rights(&mut self, key: SessionKey) {
        let session = &self.sessions[key];
        let rights = (session.link)
            .and_then(|_| self.rights_of(&session.identity, Some(&session.client_id)));
        let rights = rights.unwrap_or_else(|| session.rights.clone());
        self.sessions[key].give_rights(rights, &self.edition);
        self.router.forget_rights();
    }

    /// Brings back what follows from a link: its node's count, and its client's presence.
    fn restore_link(&mut self, cx: &mut Context<'_>, key: SessionKey) {
        let (client_id, link) = (
            self.sessions[key].client_id.clone(),
            self.sessions[key].link.take(),
        );
        self.set_link(key, link);
        with_presence(&client_id, None, |message| self.retain(cx, message));
    }

    fn find_left_groups(&mut self) {
        for (key, group) in &self.consumers {
            for member in BTreeSet::from_iter(group.assigned.values().map(|it| it.member)) {
                if let Some(&session) = self.session_numbers.get(&member)
                    && !self.sessions[session].consumers.contains(&key)
                {
                    self.sessions[session].left_groups.push(key);
                }
            }
        }
    }

    /// The first command after a restart that has ended every connection.
    pub fn restart(&mut self, cx: &mut Context<'_>, orphans: Orphans) {
        cx.journal.begin(self.log_time(cx.now));
        self.follow_wall_from_start(cx, cx.now);
        self.set_rules(cx, self.rules.clone());
        self.continue_review(cx, usize::MAX);
        for (table, key) in orphans {
            cx.journal.delete(table, &key);
        }
        self.trim_recovered_backlogs(cx);
        self.start_graces(cx);
        for key in self.consumer_keys() {
            self.review_cursor(cx, key);
            if let Some(cursor) = &mut self.consumers[key].cursor {
                cursor.go_live_at(cx.journal.next_offset());
            }
        }
    }

    /// A drop is stored a little after the message that caused it, so a crash can bring it back.
    ///
    /// What was in flight does not count here. It too is stored late, and may have been acknowledged
    /// long before the backlog filled, in which case nothing was due to be dropped.
    fn trim_recovered_backlogs(&mut self, cx: &mut Context<'_>) {
        let (policy, limit) = (self.rules.sessions.overflow(), self.backlog_limit());
        for key in self
            .session_keys()
            .into_iter()
            .filter(|_| policy == SlowConsumer::Drop)
        {
            while (self.sessions[key].outbox.as_ref()).is_some_and(|it| it.backlog.len() > limit) {
                self.drop_oldest(cx, key);
            }
        }
        // A group drops under `disconnect` too.
        for key in self
            .consumer_keys()
            .into_iter()
            .filter(|_| policy != SlowConsumer::Backpressure)
        {
            while self.consumers[key].backlog.len() > limit
                && !self.consumers[key].is_named_bridge()
                && self.drop_oldest_of_group(cx, key)
            {}
        }
    }

    /// Leaves the state as a crash would have left it if links had never been logged. No grace starts
    /// here, since the next start gives clients all of theirs.
    pub fn end_all_links(&mut self, cx: &mut Context<'_>) {
        cx.journal.delete(rows::BROKER, rows::SHORTAGES);
        self.release_bridges(cx, None);
        if self.review.take().is_some() {
            cx.journal.delete(rows::BROKER, rows::REVIEW);
        }
        for key in self.session_keys() {
            if self.sessions[key].link.is_some() {
                self.unlink(cx, key, DisconnectCause::ConnectionLost, None);
            }
        }
        for (client_id, will) in self.wills.iter_mut().filter(|(_, it)| it.awaits_return) {
            let due = will
                .due
                .take()
                .map(|at| (at, Deadline::Will(client_id.clone())));
            due.inspect(|it| _ = self.deadlines.remove(it));
            will.awaits_return = false;
            (cx.journal).put(rows::WILLS, client_id.as_bytes(), &will.encode());
        }
        self.store.get_mut().forget_extensions(cx.journal);
        let last_number = self.last_number.to_be_bytes();
        (cx.journal).put(rows::BROKER, rows::RESERVED_NUMBERS, &last_number);
    }
}
