//! A digest of the state, by which two copies of it can tell that they differ.
//!
//! Hashing everything would take too long under the lock. Each digest covers all totals and counters,
//! and the next slice of the sessions, consumers, retained messages and keys. So a wrong count shows
//! at once, and a wrong value once the slices have come round to it.

use std::ops::Bound::{Excluded, Unbounded};

use super::users::encode_user;
use super::{Consumer, Session, State, rows};
use crate::log::Journal;
use crate::log::codec::{Decoder, Encode, Malformed};

/// A slice ends after this many items, or with the item that takes it past this many bytes.
const SLICE_ITEMS: usize = 256;
const SLICE_BYTES: usize = 256 << 10;

/// Where the last slices ended. It is stored, so that a restart does not put a node out of step.
#[derive(Default)]
pub(super) struct Audit {
    client_id: String,
    retained: String,
    key: String,
    consumer: u64,
}

impl Audit {
    pub fn decode(row: &[u8]) -> Result<Self, Malformed> {
        let input = &mut Decoder::new(row);
        Ok(Self {
            client_id: input.str()?.into(),
            retained: input.str()?.into(),
            key: input.str()?.into(),
            consumer: input.varint()?,
        })
    }
}

/// Hashes one slice of `items`, by the bytes that `describe` gives for each. Returns the last one's
/// name, or the default once the items have run out.
fn hash_slice<T, Name: Default>(
    hasher: &mut crc32fast::Hasher,
    mut items: impl Iterator<Item = T>,
    describe: impl Fn(&T, &mut Vec<u8>),
    name: impl Fn(T) -> Name,
) -> Name {
    let (mut bytes, mut count) = (Vec::new(), 0);
    let last = items.find(|item| {
        describe(item, &mut bytes);
        count += 1;
        count == SLICE_ITEMS || bytes.len() >= SLICE_BYTES
    });
    hasher.update(&bytes);
    last.map(name).unwrap_or_default()
}

impl State {
    /// Takes the next digest. Every copy of the state must do so after the same commands.
    pub fn next_digest(&mut self, journal: &mut Journal) -> u32 {
        let (store, mut totals) = (self.store(), Vec::new());
        let counts = [
            self.sessions.len(),
            self.durable_sessions,
            self.subscriptions,
            self.consumers.len(),
            self.wills.len(),
            self.retained.count,
            self.retained.bytes,
            store.usage().keys,
        ];
        let counters = [
            journal.next_offset(),
            journal.history_start(),
            journal.trimmed().count(),
            store.revision(),
        ];
        let erasures = self.erasures.values().map(|job| job.steps);
        let sources = Some(self.count_bridge_sources() as u64).filter(|&it| it > 0);
        let numbers = (counters.into_iter().chain(self.counters())).chain(erasures.chain(sources));
        (numbers.chain(counts.map(|it| it as u64))).for_each(|it| totals.put_varint(it));
        let (hasher, after) = (&mut crc32fast::Hasher::new(), &self.audit);
        hasher.update(&totals);
        // Without users it is as in format 1, whose nodes may have digested the same state.
        if self.users.bytes() > 0 {
            hasher.update(&(self.users.bytes() as u64).to_be_bytes());
        }

        let clients = (self.clients).range::<str, _>((Excluded(&*after.client_id), Unbounded));
        let audit = Audit {
            client_id: hash_slice(
                hasher,
                clients,
                |(_, key), out| self.describe_session(&self.sessions[**key], out),
                |(id, _)| id.to_string(),
            ),
            consumer: hash_slice(
                hasher,
                self.consumer_numbers.range(after.consumer + 1..),
                |(_, key), out| describe_consumer(&self.consumers[**key], out),
                |(&number, _)| number,
            ),
            retained: hash_slice(
                hasher,
                self.retained.from(Excluded(after.retained.as_bytes())),
                |it, out| out.extend([it.topic(), it.stored()].concat()),
                |it| it.get().topic.to_owned(),
            ),
            key: hash_slice(
                hasher,
                store.entries_under("", Some(&after.key)),
                |it, out| {
                    out.put_str(it.topic);
                    out.put_varint(it.version);
                    out.put_bytes(it.value.unwrap_or_default());
                },
                |it| it.topic.to_owned(),
            ),
        };
        let mut row = Vec::new();
        for name in [&audit.client_id, &audit.retained, &audit.key] {
            row.put_str(name);
        }
        row.put_varint(audit.consumer);
        journal.put(rows::BROKER, rows::AUDIT, &row);
        drop(store);
        self.audit = audit;
        hasher.clone().finalize()
    }

    /// It leaves out what nodes of format 1 did not agree on, so that an upgrade does not stop one.
    fn describe_session(&self, session: &Session, out: &mut Vec<u8>) {
        out.put_str(&session.client_id);
        session.link.unwrap_or_default().encode(out);
        out.extend(
            session
                .record
                .as_deref()
                .map(encode_user)
                .unwrap_or_default(),
        );
        let will = self.wills.get(&session.client_id);
        let outbox = session.outbox.as_ref();
        // The order of a hash map differs between nodes, and a sum does not depend on it.
        let subscriptions = session.subscriptions.iter().map(|(name, it)| {
            let mut bytes = name.as_bytes().to_vec();
            it.options.encode(&mut bytes);
            u64::from(crc32fast::hash(&bytes))
        });
        for number in [
            session.number,
            session.expiry.into(),
            session.ends_at.unwrap_or(0),
            session.received.len() as u64,
            will.map_or(0, |will| will.due.unwrap_or(1)),
            outbox
                .filter(|_| self.rules.sessions.max_backlog.is_none())
                .map_or(0, |it| it.owed()),
            subscriptions.sum(),
        ] {
            out.put_varint(number);
        }
    }
}

fn describe_consumer(consumer: &Consumer, out: &mut Vec<u8>) {
    out.put_str(&consumer.name);
    for number in [
        consumer.number,
        consumer.members.len() as u64,
        consumer.backlog_len(),
        consumer.oldest().unwrap_or(0),
    ] {
        out.put_varint(number);
    }
    consumer.bridge.iter().for_each(|it| it.encode(true, out));
    if let Some(standing) = &consumer.standing {
        out.put_varints([consumer.version, standing.failures().len() as u64]);
    }
}
