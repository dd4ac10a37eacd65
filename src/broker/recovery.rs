//! Building the core again from a checkpoint's rows and the log after it.
//!
//! After damage to the disk any row may be missing, so one whose owner is not there is discarded.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Core;
use super::backlog::Backlog;
use super::commit::SyncPoint;
use super::drops::DropCause;
use super::filter::is_shared;
use super::keys::SessionKey;
use super::message::OwnedMessage;
use super::replica::{Link, Settings};
use super::rows::{
    self, decode_identity, decode_number, decode_optional, decode_ranges, split_key,
};
use super::session::Subscription;
use super::terms::Wishes;
use super::timeline::Timeline;
use super::timers::Timer;
use super::will::Will;
use crate::auth::{Policy, Rights};
use crate::config::{Config, SlowConsumer};
use crate::log::codec::{Decoder, Malformed};
use crate::log::{Journal, Recovered};
use crate::store::Now;

pub struct Recovery {
    core: Core,
    /// This broker's own, since the log may hold a cluster's.
    settings: Settings,

    /// Rows whose owner is missing, by table and key.
    orphans: BTreeSet<(u8, Vec<u8>)>,
}

impl Recovery {
    /// `seed` should be random.
    pub fn new(config: &Config, policy: Arc<Policy>, seed: u64) -> Self {
        let mut core = Core::new(config, policy.clone(), seed);
        core.durability.is_recovering = true;
        Self {
            core,
            settings: Settings::new(config, policy),

            orphans: BTreeSet::new(),
        }
    }

    pub fn visit(&mut self, entry: Recovered<'_>) -> Result<(), Malformed> {
        match entry {
            Recovered::Message(message) if message.owed => self.core.queue_recovered(&message),
            Recovered::Message(_) => {}
            Recovered::Row { table, key, value } => {
                if !self.restore(table, key, value)? && value.is_some() {
                    self.orphans.insert((table, key.to_vec()));
                }
            }
        }
        // The core's own functions do the restoring, and what they log is in the log already.
        if self.core.is_disk_behind() {
            self.core.journal = Journal::default();
        }
        Ok(())
    }

    /// False if the row's owner is missing.
    fn restore(&mut self, table: u8, key: &[u8], value: Option<&[u8]>) -> Result<bool, Malformed> {
        let core = &mut self.core;
        match (table, value) {
            (rows::FIRST_OF_STORE.., _) => core.store.restore(table, key, value)?,
            (rows::BROKER, Some(value)) => match key {
                rows::CLOCK_SKEW => core.durability.skew = split_key(value)?.0.cast_signed(),
                rows::RESERVED_NUMBERS => self.note_number(split_key(value)?.0),
                rows::TIMELINE => core.timeline = Arc::new(Timeline::decode(value)?),
                rows::TRIMMED_UNTIL => core.trimmed_until = split_key(value)?.0,
                rows::UNKEPT_BELOW => core.unkept_below = split_key(value)?.0,
                rows::SHORTAGES => core.restore_shortages(value)?,
                rows::BINDING => core.restore_binding(value)?,
                rows::SETTINGS => core.adopt_settings(value)?,
                _ => return Err(Malformed),
            },
            (rows::BROKER, None) if key == rows::SHORTAGES => core.restore_shortages(&[])?,
            (rows::NODES, Some(value)) => core.restore_node(rows::text(key)?, value)?,
            (rows::RETAINED, Some(value)) => {
                core.retained.insert(OwnedMessage::restore(key, value)?)
            }
            (rows::RETAINED, None) => _ = core.retained.remove(key),
            (rows::WILLS, Some(value)) => {
                core.wills
                    .insert(rows::text(key)?.into(), Will::decode(value)?);
            }
            (rows::WILLS, None) => drop(core.wills.remove(rows::text(key)?)),
            (rows::SESSIONS, _) => self.restore_session(split_key(key)?.0, value)?,
            (rows::FEEDS, _) => self.restore_feed(split_key(key)?.0, value)?,
            (rows::BACKLOG_CHUNKS, _) => return self.restore_chunk(key, value),
            (rows::PARKED, _) => {
                let (number, offset) = split_key(key)?;
                let Some(&feed) = core.feed_numbers.get(&number) else {
                    return Ok(false);
                };
                let (parked, offset) = (&mut core.feeds[feed].parked, split_key(offset)?.0);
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
                let Some(&session) = core.session_numbers.get(&number) else {
                    return Ok(false);
                };
                return self.restore_in_session(session, table, rest, value);
            }
            _ => return Err(Malformed),
        }
        Ok(true)
    }

    fn note_number(&mut self, number: u64) {
        let durability = &mut self.core.durability;
        durability.last_number = durability.last_number.max(number);
    }

    fn restore_session(&mut self, number: u64, value: Option<&[u8]>) -> Result<(), Malformed> {
        self.note_number(number);
        let core = &mut self.core;
        let Some(value) = value else {
            if let Some(&key) = core.session_numbers.get(&number) {
                core.remove_session(key);
            }
            return Ok(());
        };
        let input = &mut Decoder::new(value);
        let (client_id, identity) = (input.str()?, decode_identity(input)?);
        if let Some(&older) = core.clients.get(client_id)
            && let older_number = core.sessions[older].number
            && older_number != number
        {
            // Its deletion was lost to damage.

            self.orphans
                .insert((rows::SESSIONS, rows::key(older_number, &[])));
            core.remove_session(older);
        }
        let (expiry, ends_at) = (decode_number::<u32>(input)?, decode_optional(input)?);
        let flags = input.u8()?;
        let is_durable = flags & 1 != 0;
        let left_at = match flags & 2 {
            // Format 1 says only when the session ends.
            0 => ends_at.map(|at| at.saturating_sub(u64::from(expiry) * 1000)),
            _ => Some(input.varint()?),
        };
        let key = (core.session_numbers.get(&number).copied()).unwrap_or_else(|| {
            core.add_session(number, client_id.into(), identity.clone(), is_durable)
        });
        let session = &mut core.sessions[key];
        // Format 1 stored no rights. A cluster's are in its log, and a lone broker's files may have
        // changed since, so its sessions collect everything and are judged on delivery.
        if session.stored_rights == 0
            && core.membership.binding.is_some()
            && let Some(rights) =
                core.policy
                    .rights_while_away(&identity, client_id, &Rights::unrestricted())
        {
            session.rights = rights;
            core.router.forget_rights();
        }
        (session.identity, session.expiry) = (identity, expiry);
        (session.ends_at, session.left_at) = (ends_at, left_at);
        session.link = (!input.is_empty())
            .then(|| Link::decode(input))
            .transpose()?;
        Ok(())
    }

    fn restore_feed(&mut self, number: u64, value: Option<&[u8]>) -> Result<(), Malformed> {
        self.note_number(number);
        let core = &mut self.core;
        let Some(value) = value else {
            if let Some(&key) = core.feed_numbers.get(&number) {
                let name = core.feeds[key].name.clone();
                for (session, _) in core.feeds[key].members.clone() {
                    core.remove_subscription(session, &name);
                }
                core.remove_feed(key);
            }
            return Ok(());
        };
        let input = &mut Decoder::new(value);
        let name = input.str()?;
        let key = (core.feed_numbers.get(&number).copied())
            .unwrap_or_else(|| core.add_feed(number, name.into()));
        core.feeds[key].is_stored = true;
        core.feeds[key].restore(input)
    }

    /// That of the session or the feed with this number.
    fn backlog_of(&mut self, owner: u64) -> Option<&mut Backlog> {
        let core = &mut self.core;
        match (
            core.session_numbers.get(&owner),
            core.feed_numbers.get(&owner),
        ) {
            (Some(&session), _) => Some(&mut core.sessions[session].outbox().backlog),
            (_, Some(&feed)) => Some(&mut core.feeds[feed].backlog),
            _ => None,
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
        session: SessionKey,
        table: u8,
        key: &[u8],
        value: Option<&[u8]>,
    ) -> Result<bool, Malformed> {
        let core = &mut self.core;
        match (table, value.map(Decoder::new).as_mut()) {
            (rows::SUBSCRIPTIONS, Some(input)) => {
                let (name, wishes) = (rows::text(key)?, Wishes::decode(input)?);
                let number = decode_optional(input)?;
                let feed = number.and_then(|number| core.feed_numbers.get(&number).copied());
                if feed.is_none() && (number.is_some() || is_shared(name)) {
                    return Ok(false);
                }
                core.put_subscription(session, name.into(), Subscription { wishes, feed });
            }
            (rows::SUBSCRIPTIONS, None) => {
                core.remove_subscription(session, rows::text(key)?);
            }
            (rows::RIGHTS, _) => core.restore_rights(session, value)?,
            (rows::OUTBOXES, Some(input)) => core.restore_outbox(session, input.rest())?,
            (rows::RECEIVED, value) => {
                let packet_id = u16::from_be_bytes(key.try_into().map_err(|_| Malformed)?);
                let received = &mut core.sessions[session].received;
                match value {
                    Some(_) => received.insert(packet_id),
                    None => received.remove(&packet_id),
                };
            }
            // An outbox goes only with its session.
            _ => {}
        }
        Ok(true)
    }

    /// A lone broker's core, ready for clients. A folder that has a `binding` is left as it is.
    pub fn finish(self, journal: Journal, wall: u64) -> Core {
        let (mut core, _, orphans) = self.resume(journal, wall);
        if core.binding().is_some() {
            return core;
        }
        core.journal.begin(core.log_time());
        core.follow_wall_from_start(core.now);
        core.renew_rights();
        for (table, key) in orphans {
            core.journal.delete(table, &key);
        }
        core.trim_recovered_backlogs();
        core.await_absent_clients();
        for feed in core.feeds.keys() {
            core.review_cursor(feed);
            core.wake_members(feed);
        }
        core.queue_owed_wills();
        // No client may find what expired during the downtime.
        while core.next_deadline().is_some_and(|at| at <= core.now.clock) {
            core.tick();
        }
        core
    }

    /// The core of the cluster's node with this name. It serves clients once it has joined.
    pub fn finish_as_replica(self, journal: Journal, wall: u64, node: &str) -> Core {
        let (mut core, settings, _) = self.resume(journal, wall);
        core.become_replica(node, settings);
        core.recompile_rights();
        core.count_shortages();
        let drops = core.session_rules.overflow() == SlowConsumer::Drop;
        for key in core.sessions.keys() {
            let session = &mut core.sessions[key];
            // What every node drops alike is in no report.
            if let Some(outbox) = session.outbox.as_mut().filter(|_| drops) {
                outbox.trim(core.session_rules.backlog_limit());
            }
            if session.link.is_some() {
                let client_id = session.client_id.clone();
                core.restore_presence(&client_id);
            }
        }
        core
    }

    /// The core's clock has gone on by the time that the broker was down.
    fn resume(self, journal: Journal, wall: u64) -> (Core, Settings, BTreeSet<(u8, Vec<u8>)>) {
        let mut core = self.core;

        core.durability.is_recovering = false;
        core.durability.synced = SyncPoint {
            next_offset: journal.next_offset(),
            ..SyncPoint::default()
        };
        core.journal = journal;
        let clock = match core.binding() {
            // A node adds its downtime once it has caught up, since the others may have been running.
            Some(_) => core.membership.clock,
            None if core.journal.time() == 0 => wall,
            None => {
                core.journal
                    .time()
                    .saturating_add_signed(core.durability.skew)
                    + core.believed_downtime(wall)
            }
        };
        core.now = Now { clock, wall };
        if let Some((jump, from)) = core.journal.jump() {
            let skipped = from..core.journal.next_offset();
            core.change_timeline(|timeline, _| timeline.forget(skipped));
            core.store.jump(jump, &mut core.journal);
        }
        for key in core.sessions.keys() {
            core.arm_session_timer(key);
        }
        let wills = core.wills.iter();
        (core.deadlines)
            .extend(wills.filter_map(|(id, it)| Some((it.due?, Timer::Will(id.clone())))));
        (core, self.settings, self.orphans)
    }
}

impl Core {
    /// Stored rights say only what may be read, and a client of another node also writes.
    fn recompile_rights(&mut self) {
        for session in self.sessions.values_mut().filter(|it| it.link.is_some()) {
            if let Some(rights) = self
                .policy
                .rights(&session.identity, Some(&session.client_id))
            {
                session.rights = rights;
            }
        }
        self.router.forget_rights();
    }

    /// A drop is stored a little after the message that caused it, so a crash can bring it back.
    ///
    /// What was in flight does not count here. It too is stored late, and may have been acknowledged
    /// long before the backlog filled, in which case nothing was due to be dropped.
    fn trim_recovered_backlogs(&mut self) {
        let (policy, limit) = (self.session_rules.overflow(), self.backlog_limit());
        let sessions = self.sessions.keys().into_iter();
        for key in sessions.filter(|_| policy == SlowConsumer::Drop) {
            while let Some(outbox) = &mut self.sessions[key].outbox
                && outbox.backlog.len() > limit
            {
                outbox.backlog.pop();
                self.drop_for_session(key, DropCause::BacklogFull);
                self.touch_session(key);
            }
        }
        // A group drops under `disconnect` too.
        let feeds = self.feeds.keys().into_iter();
        for key in feeds.filter(|_| policy != SlowConsumer::Backpressure) {
            while self.feeds[key].backlog.len() > limit && self.feeds[key].drop_oldest() {
                self.count_drop(self.feeds[key].name.clone(), DropCause::BacklogFull);
                self.touch_feed(key);
            }
        }
    }
}
