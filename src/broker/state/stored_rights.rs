//! The stored form of what sessions may read.
//!
//! A session's row only names its rule sets. Each of those has one row, for as long as any session
//! names it, so a fleet under one ACL shares its rules on disk and after a restart.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use foldhash::HashMap;

use super::{SessionKey, State, rows};
use crate::auth::{Rights, RuleSet};
use crate::log::Journal;
use crate::log::codec::Malformed;

/// What a session may read, given its user and its client id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StoredRights {
    /// The ids of its `topic` lines and of its `pattern` lines.
    rule_sets: [u64; 2],
    /// Whether the ACL names its user.
    is_named: bool,
}

impl StoredRights {
    /// It is `None` for a client that may read everything.
    pub(super) fn of(rights: &Rights) -> Option<Self> {
        Some(Self {
            rule_sets: rights.rule_sets()?.map(|it| it.id()),
            is_named: rights.is_named(),
        })
    }

    fn encode(self) -> Vec<u8> {
        let [topics, patterns] = self.rule_sets.map(u64::to_be_bytes);
        [&topics[..], &patterns, &[self.is_named.into()]].concat()
    }

    fn decode(row: &[u8]) -> Result<Self, Malformed> {
        let (topics, rest) = rows::split_key(row)?;
        let (patterns, rest) = rows::split_key(rest)?;
        Ok(Self {
            rule_sets: [topics, patterns],
            is_named: *rest.first().ok_or(Malformed)? != 0,
        })
    }
}

/// The rule sets that have a row, by id, each with the number of sessions that name it.
#[derive(Default)]
pub(super) struct RuleSets(HashMap<u64, (Arc<RuleSet>, usize)>);

fn row_key(id: u64) -> Vec<u8> {
    [rows::RULE_SET, &id.to_be_bytes()].concat()
}

impl RuleSets {
    /// Writes the row of the stored session with this number, which had `old` until now.
    pub fn store(
        &mut self,
        journal: &mut Journal,
        number: u64,
        old: Option<StoredRights>,
        new: &Rights,
    ) {
        for rules in new.rule_sets().into_iter().flatten() {
            let (_, sessions) = self.0.entry(rules.id()).or_insert_with(|| {
                journal.put(rows::BROKER, &row_key(rules.id()), &rules.encode_reading());
                (rules.clone(), 0)
            });
            *sessions += 1;
        }
        let key = rows::key(number, &[]);
        match StoredRights::of(new) {
            Some(stored) => journal.put(rows::RIGHTS, &key, &stored.encode()),
            None if old.is_some() => journal.delete(rows::RIGHTS, &key),
            None => {}
        }
        self.release(journal, old);
    }

    fn release(&mut self, journal: &mut Journal, old: Option<StoredRights>) {
        for id in old.into_iter().flat_map(|it| it.rule_sets) {
            if let Entry::Occupied(mut entry) = self.0.entry(id) {
                entry.get_mut().1 -= 1;
                if entry.get().1 == 0 {
                    entry.remove();
                    journal.delete(rows::BROKER, &row_key(id));
                }
            }
        }
    }

    /// Takes in a rule set's row. Its deletion needs no restoring, since it follows its last use.
    pub fn restore(&mut self, row: &[u8]) -> Result<(), Malformed> {
        let rules = RuleSet::decode_reading(row).ok_or(Malformed)?;
        self.0.entry(rules.id()).or_insert((rules.into(), 0));
        Ok(())
    }
}

impl State {
    /// A session whose rules were lost to damage collects everything, and is judged on delivery.
    pub(super) fn restore_rights(
        &mut self,
        journal: &mut Journal,
        key: SessionKey,
        row: Option<&[u8]>,
    ) -> Result<(), Malformed> {
        let session = &mut self.sessions[key];
        let restore = |stored: StoredRights| {
            let [topics, patterns] = (stored.rule_sets).map(|id| self.rule_sets.0.get(&id));
            Some(Rights::from_rule_sets(
                &session.identity,
                &session.client_id,
                [topics?.0.clone(), patterns?.0.clone()],
                stored.is_named,
            ))
        };
        let rights = row.map(StoredRights::decode).transpose()?.and_then(restore);
        let rights = rights.unwrap_or(Rights::unrestricted());
        let old = std::mem::replace(&mut session.stored_rights, StoredRights::of(&rights));
        self.rule_sets.store(journal, session.number, old, &rights);
        session.give_rights(rights, &self.edition);
        self.router.forget_rights();
        Ok(())
    }
}
