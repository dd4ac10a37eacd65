//! The stored form of what sessions may read.
//!
//! A session's row only names its rule sets and its lists of rules. Each of those has one row, for as
//! long as any session names it, so a fleet under one ACL or one role shares its rules on disk and
//! after a restart.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use foldhash::HashMap;

use super::{SessionKey, State, rows};
use crate::auth::{Rights, RuleList, RuleSet};
use crate::log::Journal;
use crate::log::codec::Malformed;

/// What a session may read, given its user and its client id.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredRights {
    /// The ids of its `topic` lines and of its `pattern` lines.
    rule_sets: [u64; 2],
    /// Whether the ACL names its user.
    is_named: bool,
    /// The ids of its lists of rules, in their order.
    rule_lists: Box<[u64]>,
}

impl StoredRights {
    /// It is `None` for a client that may read everything.
    pub(super) fn of(rights: &Rights) -> Option<Self> {
        Some(Self {
            rule_sets: rights.rule_sets()?.map(|it| it.id()),
            is_named: rights.is_named(),
            rule_lists: rights.rule_lists().iter().map(|it| it.id()).collect(),
        })
    }

    fn encode(&self) -> Vec<u8> {
        let mut row = self.rule_sets.map(u64::to_be_bytes).concat();
        row.push(self.is_named.into());
        row.extend(self.rule_lists.iter().flat_map(|id| id.to_be_bytes()));
        row
    }

    fn decode(row: &[u8]) -> Result<Self, Malformed> {
        let (topics, rest) = rows::split_key(row)?;
        let (patterns, rest) = rows::split_key(rest)?;
        let (&is_named, rest) = rest.split_first().ok_or(Malformed)?;
        let (ids, []) = rest.as_chunks() else {
            return Err(Malformed);
        };
        Ok(Self {
            rule_sets: [topics, patterns],
            is_named: is_named != 0,
            rule_lists: ids.iter().map(|&id| u64::from_be_bytes(id)).collect(),
        })
    }
}

/// Rules of one kind that have a row, by id, each with the number of times that sessions name it.
struct RuleRows<T> {
    /// A row's key is this, and then the id.
    prefix: &'static [u8],
    by_id: HashMap<u64, (Arc<T>, usize)>,
}

impl<T> RuleRows<T> {
    fn new(prefix: &'static [u8]) -> Self {
        let by_id = HashMap::default();
        Self { prefix, by_id }
    }

    fn get(&self, id: u64) -> Option<Arc<T>> {
        self.by_id.get(&id).map(|(rules, _)| rules.clone())
    }

    fn hold(&mut self, journal: &mut Journal, id: u64, rules: &Arc<T>, encode: fn(&T) -> Vec<u8>) {
        let (_, holders) = self.by_id.entry(id).or_insert_with(|| {
            let key = [self.prefix, &id.to_be_bytes()].concat();
            journal.put(rows::BROKER, &key, &encode(rules));
            (rules.clone(), 0)
        });
        *holders += 1;
    }

    fn release(&mut self, journal: &mut Journal, ids: &[u64]) {
        for &id in ids {
            if let Entry::Occupied(mut entry) = self.by_id.entry(id) {
                entry.get_mut().1 -= 1;
                if entry.get().1 == 0 {
                    entry.remove();
                    journal.delete(rows::BROKER, &[self.prefix, &id.to_be_bytes()].concat());
                }
            }
        }
    }
}

/// All the rules that stored sessions name.
pub(super) struct StoredRules {
    sets: RuleRows<RuleSet>,
    lists: RuleRows<RuleList>,
}

impl Default for StoredRules {
    fn default() -> Self {
        Self {
            sets: RuleRows::new(rows::RULE_SET),
            lists: RuleRows::new(rows::RULE_LIST),
        }
    }
}

impl StoredRules {
    /// Writes the row of the stored session with this number, which had `old` until now.
    pub fn store(
        &mut self,
        journal: &mut Journal,
        number: u64,
        old: Option<StoredRights>,
        new: &Rights,
    ) {
        for set in new.rule_sets().into_iter().flatten() {
            (self.sets).hold(journal, set.id(), set, RuleSet::encode_reading);
        }
        for list in new.rule_lists() {
            self.lists.hold(journal, list.id(), list, RuleList::encode);
        }
        let key = rows::key(number, &[]);
        match StoredRights::of(new) {
            Some(stored) => journal.put(rows::RIGHTS, &key, &stored.encode()),
            None if old.is_some() => journal.delete(rows::RIGHTS, &key),
            None => {}
        }
        if let Some(old) = old {
            self.sets.release(journal, &old.rule_sets);
            self.lists.release(journal, &old.rule_lists);
        }
    }

    /// Takes in the row of a set or a list. A deletion needs no restoring, since it follows the last use.
    pub fn restore(&mut self, key: &[u8], row: &[u8]) -> Result<(), Malformed> {
        if key.starts_with(rows::RULE_SET) {
            let set = RuleSet::decode_reading(row).ok_or(Malformed)?;
            self.sets.by_id.entry(set.id()).or_insert((set.into(), 0));
        } else {
            let list = RuleList::parse(row).or(Err(Malformed))?;
            (self.lists.by_id.entry(list.id())).or_insert((list.into(), 0));
        }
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
        let (session, rules) = (&mut self.sessions[key], &mut self.stored_rules);
        let restore = |stored: StoredRights| {
            let [topics, patterns] = stored.rule_sets.map(|id| rules.sets.get(id));
            let lists = stored.rule_lists.iter().map(|&id| rules.lists.get(id));
            Some(Rights::from_stored(
                &session.identity,
                &session.client_id,
                [topics?, patterns?],
                lists.collect::<Option<_>>()?,
                stored.is_named,
            ))
        };
        let rights = row.map(StoredRights::decode).transpose()?.and_then(restore);
        let rights = rights.unwrap_or(Rights::unrestricted());
        let old = std::mem::replace(&mut session.stored_rights, StoredRights::of(&rights));
        rules.store(journal, session.number, old, &rights);
        session.give_rights(rights, &self.edition);
        self.router.forget_rights();
        Ok(())
    }
}
