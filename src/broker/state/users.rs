//! Stored users and roles, their rows, and which sessions each concerns.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;

use super::{SessionKey, State, rows};
use crate::auth::{Account, Identity, Rights, Roles, RuleList, StoredUser};
use crate::log::Journal;
use crate::log::codec::{Decoder, Encode, Malformed};

/// What a user or a role counts for in memory, beside its names and its rules.
const RECORD_BYTES: usize = 384;

#[derive(Default)]
pub struct Users {
    records: BTreeMap<Arc<str>, Arc<StoredUser>>,
    /// Those of the records that are tombstones.
    tombstones: BTreeMap<Arc<str>, Arc<StoredUser>>,
    roles: Arc<Roles>,
    /// How many users name each role, whether or not it still exists.
    holders: HashMap<Arc<str>, usize>,
    /// The admins who can log in with a stored password.
    admins: BTreeSet<Arc<str>>,
    /// Users' rules by id, each with the number of users who share them.
    shared_rules: HashMap<u64, (Arc<RuleList>, usize)>,
    /// What all users and roles count for in memory.
    bytes: usize,
    /// Every session that has a user, whether or not that one is stored.
    sessions_by_user: SessionsByName,
    sessions_by_role: SessionsByName,
}

/// Sessions by a name and their number, which is the same order on every node.
#[derive(Default)]
struct SessionsByName(BTreeMap<(Arc<str>, u64), SessionKey>);

impl SessionsByName {
    fn set(&mut self, name: &Arc<str>, number: u64, key: Option<SessionKey>) {
        _ = match key {
            Some(key) => self.0.insert((name.clone(), number), key),
            None => self.0.remove(&(name.clone(), number)),
        };
    }

    fn of(&self, name: &str) -> Vec<SessionKey> {
        let name = Arc::<str>::from(name);
        let found = self.0.range((name.clone(), 0)..=(name, u64::MAX));
        found.map(|(_, &key)| key).collect()
    }
}

pub(super) fn user_size(name: &str, user: &StoredUser) -> usize {
    let roles = user.roles.iter().map(|it| 48 + it.len());
    role_size(name, &user.rules) + roles.sum::<usize>()
}

pub(super) fn role_size(name: &str, rules: &RuleList) -> usize {
    RECORD_BYTES + name.len() + rules.size()
}

pub(super) fn encode_user(user: &StoredUser) -> Vec<u8> {
    let mut row = Vec::new();
    row.put_u8(
        u8::from(user.is_deleted) << 3
            | u8::from(user.only_disables) << 2
            | u8::from(user.is_disabled) << 1
            | u8::from(user.is_admin),
    );
    row.put_str(user.password.as_deref().unwrap_or_default());
    row.put_list(&user.roles, |row, role| row.put_str(role));
    row.extend(user.rules.encode());
    row
}

fn decode_user(row: &[u8]) -> Result<StoredUser, Malformed> {
    let input = &mut Decoder::new(row);
    let flags = input.u8()?;
    Ok(StoredUser {
        is_admin: flags & 1 != 0,
        is_disabled: flags & 2 != 0,
        only_disables: flags & 4 != 0,
        is_deleted: flags & 8 != 0,
        password: Some(input.str()?)
            .filter(|it| !it.is_empty())
            .map(Box::from),
        roles: input.list(|it| it.str().map(Arc::from))?.into(),
        rules: decode_rules(input.rest())?,
    })
}

fn decode_rules(row: &[u8]) -> Result<Arc<RuleList>, Malformed> {
    RuleList::parse(row).map(Arc::new).or(Err(Malformed))
}

fn write_row(journal: &mut Journal, prefix: &[u8], name: &str, row: Option<Vec<u8>>) {
    let key = [prefix, name.as_bytes()].concat();
    match row {
        Some(row) => journal.put(rows::BROKER, &key, &row),
        None => journal.delete(rows::BROKER, &key),
    }
}

impl Users {
    /// The user of this name, unless it has been deleted.
    pub fn get(&self, name: &str) -> Option<&StoredUser> {
        let record = self.records.get(name)?;
        (!record.is_deleted).then_some(&**record)
    }

    pub fn has_any(&self) -> bool {
        self.records.len() > self.tombstones.len()
    }

    /// Tombstones are among them.
    pub fn records(&self) -> &BTreeMap<Arc<str>, Arc<StoredUser>> {
        &self.records
    }

    pub(super) fn tombstones(&self) -> &BTreeMap<Arc<str>, Arc<StoredUser>> {
        &self.tombstones
    }

    pub fn roles(&self) -> &Arc<Roles> {
        &self.roles
    }

    pub(super) fn count_holders(&self, role: &str) -> usize {
        self.holders.get(role).copied().unwrap_or(0)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn record_of(&self, identity: &Identity) -> Option<&Arc<StoredUser>> {
        self.records.get(identity.user()?)
    }

    pub(super) fn account<'a>(&'a self, user: Option<&'a StoredUser>) -> Option<Account<'a>> {
        let roles = &self.roles;
        user.map(|user| Account { user, roles })
    }

    pub(super) fn account_of(&self, identity: &Identity) -> Option<Account<'_>> {
        self.account(self.record_of(identity).map(|it| &**it))
    }

    pub(super) fn has_admin_besides(&self, name: &str) -> bool {
        self.admins.iter().any(|it| **it != *name)
    }

    /// The sessions of this name, whatever proved it.
    pub fn sessions_of(&self, name: &str) -> Vec<SessionKey> {
        self.sessions_by_user.of(name)
    }

    fn remove(&mut self, name: &str) {
        let Some(old) = self.records.remove(name) else {
            return;
        };
        self.bytes -= user_size(name, &old);
        self.tombstones.remove(name);
        self.admins.remove(name);
        for role in &old.roles {
            match self.holders.get_mut(role) {
                Some(count @ 2..) => *count -= 1,
                _ => _ = self.holders.remove(role),
            }
        }
        if let Entry::Occupied(mut shared) = self.shared_rules.entry(old.rules.id()) {
            shared.get_mut().1 -= 1;
            if shared.get().1 == 0 {
                shared.remove();
            }
        }
    }

    fn insert(&mut self, name: Arc<str>, mut user: StoredUser) {
        let shared = self.shared_rules.entry(user.rules.id());
        let (rules, users) = shared.or_insert((user.rules, 0));
        (user.rules, *users) = (rules.clone(), *users + 1);
        self.bytes += user_size(&name, &user);
        for role in &user.roles {
            *self.holders.entry(role.clone()).or_default() += 1;
        }
        if user.is_admin && !user.is_disabled && user.password.is_some() {
            self.admins.insert(name.clone());
        }
        let user = Arc::new(user);
        if user.is_deleted {
            self.tombstones.insert(name.clone(), user.clone());
        }
        self.records.insert(name, user);
    }
}

impl State {
    pub fn users(&self) -> &Users {
        &self.users
    }

    /// What `identity` may do now, or `None` if it is not let in. HTTP has no client id.
    pub fn rights_of(&self, identity: &Identity, client_id: Option<&str>) -> Option<Rights> {
        (self.rules.policy).rights_with(identity, client_id, self.users.account_of(identity))
    }

    /// Says why `identity` is not let in, as far as every node knows.
    pub fn admit_user(&self, identity: &Identity) -> Result<(), &'static str> {
        let record = self.users.record_of(identity);
        self.rules.policy.admit(identity, record.map(|it| &**it))
    }

    /// Stores or deletes a user, and returns its sessions. They have yet to be given new rights.
    pub(super) fn put_user(
        &mut self,
        journal: &mut Journal,
        name: &str,
        user: Option<StoredUser>,
    ) -> Vec<SessionKey> {
        write_row(journal, rows::USER, name, user.as_ref().map(encode_user));
        self.users.remove(name);
        if let Some(user) = user {
            self.users.insert(name.into(), user);
        }
        let sessions = self.users.sessions_of(name);
        for &key in &sessions {
            self.leave_user(key);
            self.join_user(key);
        }
        sessions
    }

    /// Stores or deletes a role, and returns its users' sessions, as `put_user` does.
    pub(super) fn put_role(
        &mut self,
        journal: &mut Journal,
        name: &str,
        rules: Option<Arc<RuleList>>,
    ) -> Vec<SessionKey> {
        write_row(
            journal,
            rows::ROLE,
            name,
            rules.as_ref().map(|it| it.encode()),
        );
        let mut roles = self.users.roles.write();
        self.users.bytes -= roles.remove(name).map_or(0, |old| role_size(name, &old));
        if let Some(rules) = rules {
            self.users.bytes += role_size(name, &rules);
            roles.insert(name.into(), rules);
        }
        self.users.sessions_by_role.of(name)
    }

    /// Gives a session its user's record, and lists it under that user and its roles.
    pub(super) fn join_user(&mut self, key: SessionKey) {
        self.sessions[key].record = self.users.record_of(&self.sessions[key].identity).cloned();
        self.list_under_user(key, Some(key));
    }

    /// It must be called before a session ends, or its identity or its user's record changes.
    pub(super) fn leave_user(&mut self, key: SessionKey) {
        self.list_under_user(key, None);
    }

    fn list_under_user(&mut self, key: SessionKey, entry: Option<SessionKey>) {
        let (session, users) = (&self.sessions[key], &mut self.users);
        if let Some(name) = session.identity.name() {
            users.sessions_by_user.set(name, session.number, entry);
        }
        for role in session.record.iter().flat_map(|it| &it.roles) {
            users.sessions_by_role.set(role, session.number, entry);
        }
    }

    /// Takes in the row of a user or a role. Other rows say what its sessions were then given.
    pub(super) fn restore_user_or_role(
        &mut self,
        journal: &mut Journal,
        key: &[u8],
        row: Option<&[u8]>,
    ) -> Result<(), Malformed> {
        let sessions = match (key.strip_prefix(rows::USER), key.strip_prefix(rows::ROLE)) {
            (Some(name), _) => self.put_user(
                journal,
                rows::text(name)?,
                row.map(decode_user).transpose()?,
            ),
            (_, name) => {
                let name = rows::text(name.ok_or(Malformed)?)?;
                self.put_role(journal, name, row.map(decode_rules).transpose()?)
            }
        };
        for key in sessions {
            self.sessions[key].later_rights.take();
            self.router.forget_rights();
        }
        Ok(())
    }

    pub(super) fn assert_users(&self) {
        let Users { records, roles, .. } = &self.users;
        let of_roles: usize = (roles.read().iter())
            .map(|(name, it)| role_size(name, it))
            .sum();
        let of_users: usize = records.iter().map(|(name, it)| user_size(name, it)).sum();
        assert_eq!(self.users.bytes, of_users + of_roles);
        let mut holders = HashMap::default();
        for role in records.values().flat_map(|it| &it.roles) {
            *holders.entry(role.clone()).or_default() += 1;
        }
        assert_eq!(self.users.holders, holders);
        let tombstones = records.iter().filter(|(_, it)| it.is_deleted);
        assert!(tombstones.eq(&self.users.tombstones));
        let (mut named, mut in_roles) = (0, 0);
        for session in self.sessions.values() {
            assert!(session.record.as_ref() == self.users.record_of(&session.identity));
            named += usize::from(session.identity.user().is_some());
            in_roles += session.record.as_ref().map_or(0, |it| it.roles.len());
        }
        assert_eq!(named, self.users.sessions_by_user.0.len());
        assert_eq!(in_roles, self.users.sessions_by_role.0.len());
    }
}
