//! The access rules in force: `[auth]` with the files that it names.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use foldhash::HashSet;
use tracing::warn;

use super::acl::Acl;
use super::passwords::Passwords;
use super::pattern::Names;
use super::rights::ClientAcl;
use super::{Account, Identity, Rights, StoredUser};
use crate::config::{Config, FileError, LineError, read_text, significant_lines};

pub(crate) const NOT_LET_IN: &str = "the user is no longer let in";
const DELETED: &str = "an admin deleted the user: user/set makes it again";
const NAME_IS_TAKEN: &str =
    "a token or the login service cannot name an admin, or a user who has a password";

/// Those who have only what they are granted are under this where there is no ACL file.
static EMPTY_ACL: LazyLock<Acl> = LazyLock::new(Acl::default);

/// The access rules at one moment. They never change: a reload makes a new policy.
#[derive(Clone, Debug, Default)]
pub(crate) struct Policy {
    /// Whether the configuration has no `[auth]` table.
    is_open: bool,
    allow_anonymous: bool,
    /// Whether this policy judges users whom another node of a cluster has let in.
    is_shared: bool,
    /// Whether it is certain that nothing but a password proves a name.
    has_only_passwords: bool,
    admins: HashSet<String>,
    passwords: Option<Arc<Passwords>>,
    acl: Option<Arc<Acl>>,
}

impl Policy {
    /// The policy of a broker with no `[auth]` table.
    pub(crate) fn open() -> Self {
        Self {
            is_open: true,
            ..Self::default()
        }
    }

    /// Reads the files that `[auth]` names. Without that table, the policy is open.
    pub(crate) fn load(config: &Config) -> Result<Self, FileError> {
        let Some(auth) = &config.auth else {
            return Ok(Self::open());
        };
        let mut policy = Self {
            // Another node may have other listeners.
            has_only_passwords: config.cluster.is_none()
                && auth.jwt.is_none()
                && auth.http.is_none()
                && !(config.listeners.iter()).any(|it| it.wants_client_certificate()),
            allow_anonymous: auth.allow_anonymous,
            admins: auth.admins.iter().cloned().collect(),
            ..Self::default()
        };
        if let Some(path) = &auth.password_file {
            policy.read_passwords(path)?;
        }
        if let Some(path) = &auth.acl_file {
            policy.read_acl(path)?;
        }
        Ok(policy)
    }

    /// Replaces the users, or changes nothing if the file is broken.
    pub(crate) fn read_passwords(&mut self, path: &Path) -> Result<(), FileError> {
        self.passwords = Some(parse_file(path, Passwords::parse)?);
        Ok(())
    }

    /// Replaces the ACL, or changes nothing if the file is broken.
    pub(crate) fn read_acl(&mut self, path: &Path) -> Result<(), FileError> {
        self.acl = Some(parse_file(path, Acl::parse)?);
        Ok(())
    }

    /// A policy that lets in anonymous clients and every certificate user, under this ACL.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn try_with_acl(acl: &str) -> Result<Self, LineError> {
        Ok(Self {
            allow_anonymous: true,
            acl: Some(Arc::new(Acl::parse(acl)?)),
            ..Self::default()
        })
    }

    #[cfg(test)]
    pub(crate) fn with_acl(acl: &str, admins: &[&str]) -> Self {
        Self {
            admins: admins.iter().map(|&name| name.to_owned()).collect(),
            ..Self::try_with_acl(acl).unwrap()
        }
    }

    /// Lets in these users by password, and no anonymous client.
    #[cfg(test)]
    pub(crate) fn with_passwords(self, users: &[&str]) -> Self {
        let hash = format!("$6$c2FsdHNhbHRzYWx0${}==", "A".repeat(86));
        let file: String = users
            .iter()
            .map(|user| format!("{user}:{hash}\n"))
            .collect();
        Self {
            allow_anonymous: false,
            passwords: Some(Arc::new(Passwords::parse(&file).unwrap())),
            ..self
        }
    }

    /// Encodes what users may do, for the other nodes of a cluster. It leaves out who may log in.
    pub(crate) fn encode_rules(&self, out: &mut Vec<u8>) {
        let admins = BTreeSet::from_iter(&self.admins);
        let rules = (
            self.is_open,
            admins,
            self.acl.as_ref().map(|acl| &acl.source),
        );
        serde_json::to_writer(out, &rules).expect("plain data always serializes");
    }

    pub(crate) fn decode_rules(encoded: &[u8]) -> Option<Self> {
        let (is_open, admins, acl): (_, Vec<String>, Option<String>) =
            serde_json::from_slice(encoded).ok()?;
        Some(Self {
            is_open,
            is_shared: true,
            admins: admins.into_iter().collect(),
            acl: acl
                .map(|text| Acl::parse(&text).map(Arc::new))
                .transpose()
                .ok()?,
            ..Self::default()
        })
    }

    pub(super) fn passwords(&self) -> Option<&Passwords> {
        self.passwords.as_deref()
    }

    pub(crate) fn is_open(&self) -> bool {
        self.is_open
    }

    pub(crate) fn has_in_file(&self, user: &str) -> bool {
        self.passwords().is_some_and(|it| it.get(user).is_some())
    }

    /// Whether a stored password is the only way to prove this name.
    pub(crate) fn needs_stored_password(&self, user: &str) -> bool {
        self.has_only_passwords && !self.has_in_file(user)
    }

    pub(crate) fn admins_in_file(&self) -> Vec<String> {
        let admins = self.admins.iter().filter(|name| self.has_in_file(name));
        admins.cloned().collect()
    }

    pub(crate) fn is_admin(&self, user: &str, record: Option<&StoredUser>) -> bool {
        self.admins.contains(user) || record.is_some_and(|it| it.is_admin)
    }

    /// The identity of a client that proves no name, or `None` if such clients are not let in.
    pub(crate) fn anonymous_identity(&self) -> Option<Identity> {
        match (self.is_open, self.allow_anonymous) {
            (true, _) => Some(Identity::Open),
            (false, true) => Some(Identity::Anonymous),
            (false, false) => None,
        }
    }

    /// The rights of a client whose user has no record.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn rights(&self, identity: &Identity, client_id: Option<&str>) -> Option<Rights> {
        self.rights_with(identity, client_id, None)
    }

    /// What `identity` may do, or `None` if it is not let in. HTTP has no client id.
    pub(crate) fn rights_with(
        &self,
        identity: &Identity,
        client_id: Option<&str>,
        account: Option<Account<'_>>,
    ) -> Option<Rights> {
        let account = account.filter(|_| !self.is_open);
        let (user, record) = (identity.user(), account.map(|it| it.user));
        self.admit(identity, record).ok()?;
        if *identity == Identity::Open {
            return Some(Rights::unrestricted());
        }
        let is_admin = user.is_some_and(|name| self.is_admin(name, record));
        let needs_grants = record.is_some_and(|it| !it.only_disables) || identity.is_external();
        let file = (self.acl.as_deref()).or_else(|| needs_grants.then(|| &*EMPTY_ACL));
        let acl = file.filter(|_| !is_admin).map(|file| {
            // What an admin has stored outranks what a token or the service says.
            let mut rules = account.map(Account::rule_lists).unwrap_or_default();
            rules.extend(identity.external().map(|login| login.rules.clone()));
            rules.retain(|list| !list.is_empty());
            let names = Names::new(user, client_id);
            let sets = [file.topics(user), file.patterns(names, !rules.is_empty())];
            ClientAcl::new(
                names,
                sets,
                rules,
                user.is_some_and(|name| file.names(name)),
            )
        });
        Some(Rights::new(identity.clone(), is_admin, acl))
    }

    /// Says why `identity` is not let in, given the record that is stored under its name.
    pub(crate) fn admit(
        &self,
        identity: &Identity,
        record: Option<&StoredUser>,
    ) -> Result<(), &'static str> {
        self.admit_by_files(identity)?;
        let record = record.filter(|_| !self.is_open);
        let has_password = record.is_some_and(|it| it.password.is_some());
        match identity {
            _ if record.is_some_and(|it| it.is_deleted) => Err(DELETED),
            _ if record.is_some_and(|it| it.is_disabled) => Err("the user is disabled"),
            Identity::Stored(_) if !has_password => Err(NOT_LET_IN),
            Identity::External(_) if has_password || record.is_some_and(|it| it.is_admin) => {
                Err(NAME_IS_TAKEN)
            }
            _ => Ok(()),
        }
    }

    /// Says why `identity` is not let in, whatever is stored under its name.
    pub(crate) fn admit_by_files(&self, identity: &Identity) -> Result<(), &'static str> {
        let is_let_in = match identity {
            Identity::Open => self.is_open,
            Identity::Anonymous | Identity::Password(_) if self.is_shared => true,
            Identity::Anonymous => self.allow_anonymous,
            Identity::Password(name) => self.has_in_file(name),
            Identity::Certificate(_) => true,
            Identity::External(it)
                if self.has_in_file(&it.name) || self.is_admin(&it.name, None) =>
            {
                return Err(NAME_IS_TAKEN);
            }
            Identity::Stored(_) | Identity::External(_) => !self.is_open,
        };
        is_let_in.then_some(()).ok_or(NOT_LET_IN)
    }

    pub(crate) fn lets_in(&self, identity: &Identity) -> bool {
        self.admit_by_files(identity).is_ok()
    }

    /// Whether it is plain, without a look at any user, that all whom `earlier` lets in still are.
    pub(crate) fn lets_in_all_of(&self, earlier: &Self) -> bool {
        let key = |it: &Self| {
            (
                it.is_open,
                it.allow_anonymous,
                it.is_shared,
                it.passwords.as_ref().map(Arc::as_ptr),
            )
        };
        key(self) == key(earlier) && self.admins == earlier.admins
    }

    /// What the session of `owner` may collect while its client is away, or `None` if its user is
    /// missing from the files, so that it keeps its `last` rights. A file that is wrong for a while
    /// then costs no message, and each is checked again on delivery.
    pub(crate) fn rights_while_away(
        &self,
        owner: &Identity,
        client_id: &str,
        account: Option<Account<'_>>,
        last: &Rights,
    ) -> Option<Rights> {
        if self.has_changed_kind(owner) {
            return Some(Rights::unrestricted());
        }
        let rights = self.rights_with(owner, Some(client_id), account)?;
        let is_known = account.is_some_and(|it| !it.user.only_disables)
            || owner.user().is_some_and(|name| self.has_in_file(name));
        let has_left_acl = last.is_named() && !rights.is_named() && !rights.may_read_everything();
        (is_known || !has_left_acl).then_some(rights)
    }

    /// Whether `claimant` may have the session that `owner` created.
    pub(crate) fn may_claim(&self, owner: &Identity, claimant: &Identity) -> bool {
        let was_anonymous = *owner == Identity::Anonymous && !self.lets_in(owner);
        owner.same_user(claimant) || self.has_changed_kind(owner) || was_anonymous
    }

    /// Whether `[auth]` was added or removed since `owner` logged in. That changes who everyone is,
    /// and must not lock a fleet out of its sessions.
    fn has_changed_kind(&self, owner: &Identity) -> bool {
        match owner {
            Identity::Open => !self.is_open,
            Identity::Certificate(_) => false,
            _ => self.is_open,
        }
    }
}

fn parse_file<T>(
    path: &Path,
    parse: fn(&str) -> Result<T, LineError>,
) -> Result<Arc<T>, FileError> {
    let text = read_text(path)?;
    if significant_lines(&text).next().is_none() {
        warn!(file = ?path, "the file has no entries, so it allows nothing");
    }
    let parsed = parse(&text).map_err(|error| FileError::new(path, error))?;
    Ok(Arc::new(parsed))
}
