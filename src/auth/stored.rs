//! Users and roles that are made by requests, and kept in the broker's state.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::RwLock;

use super::RuleList;
use crate::mqtt::topic::is_clean_text;

const MAX_NAME_LEN: usize = 1024;

/// What is stored under a user's name. It applies however that name is proved.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct StoredUser {
    /// The text of its password's hash.
    pub password: Option<Box<str>>,
    pub rules: Arc<RuleList>,
    /// A role that has been deleted stays here, and grants nothing.
    pub roles: Box<[Arc<str>]>,
    pub is_admin: bool,
    pub is_disabled: bool,
    /// Whether nothing but `disabled` has ever been set. Such a record limits no right, so that
    /// enabling a user of the files leaves it as it was.
    pub only_disables: bool,
    /// Whether it is a [tombstone](Self::tombstone).
    pub is_deleted: bool,
}

impl StoredUser {
    /// What is left of a deleted user whose name can still be proved. With no record at all, its
    /// certificate or token would be let in again, and free of its rules.
    pub(crate) fn tombstone() -> Self {
        Self {
            is_disabled: true,
            only_disables: true,
            is_deleted: true,
            ..Self::default()
        }
    }
}

/// The rules of each role. Sessions share it, since they work out their rights only when asked.
pub(crate) type Roles = RwLock<BTreeMap<Arc<str>, Arc<RuleList>>>;

/// What the state knows of one client's user.
#[derive(Clone, Copy)]
pub(crate) struct Account<'a> {
    pub user: &'a StoredUser,
    pub roles: &'a Roles,
}

impl Account<'_> {
    /// The user's own rules, and then those of each of its roles.
    pub(super) fn rule_lists(self) -> Vec<Arc<RuleList>> {
        let roles = self.roles.read();
        let of_roles = self.user.roles.iter().filter_map(|name| roles.get(name));
        let own = std::iter::once(&self.user.rules);
        own.chain(of_roles).cloned().collect()
    }
}

/// Checks the name of a stored user, a role, or a user whom a token or the login service names.
pub(crate) fn validate_name(name: &str) -> Result<(), &'static str> {
    match (1..=MAX_NAME_LEN).contains(&name.len()) && is_clean_text(name) {
        true => Ok(()),
        false => Err("must have 1 to 1,024 bytes, and no control character"),
    }
}
