//! The access rules in force: `[auth]` with the files that it names.

use foldhash::HashSet;

use super::acl::Acl;
use super::rights::ClientAcl;
use super::{Identity, Rights};

/// Immutable. A reload makes a new one.
#[derive(Debug, Default)]
pub(crate) struct Policy {
    /// There is no `[auth]` table.
    is_open: bool,
    allow_anonymous: bool,
    admins: HashSet<String>,
    users: HashSet<String>,
    acl: Option<Acl>,
}

impl Policy {
    /// The policy of a broker with no `[auth]` table.
    pub(crate) fn open() -> Self {
        Self {
            is_open: true,
            ..Self::default()
        }
    }

    /// A policy that lets in anonymous clients and every certificate user, under this ACL.
    #[cfg(test)]
    pub(crate) fn with_acl(acl: &str, admins: &[&str]) -> Self {
        Self {
            allow_anonymous: true,
            admins: admins.iter().map(|&name| name.to_owned()).collect(),
            acl: Some(Acl::parse(acl).unwrap()),
            ..Self::default()
        }
    }

    /// What `identity` may do, or `None` if it is no longer let in. HTTP has no client id.
    pub(crate) fn rights(&self, identity: &Identity, client_id: Option<&str>) -> Option<Rights> {
        let is_let_in = match identity {
            Identity::Open => return self.is_open.then(Rights::unrestricted),
            Identity::Anonymous => self.allow_anonymous,
            Identity::Password(name) => self.users.contains(&**name),
            Identity::Certificate(_) => true,
        };
        is_let_in.then(|| {
            let user = identity.user();
            let is_admin = user.is_some_and(|name| self.admins.contains(name));
            let acl = self
                .acl
                .as_ref()
                .filter(|_| !is_admin)
                .map(|acl| ClientAcl {
                    topics: acl.topics(user),
                    patterns: acl.patterns(user, client_id),
                });
            Rights::new(identity.clone(), is_admin, acl)
        })
    }

    /// Whether `claimant` may have the session that `owner` created.
    ///
    /// Adding or removing `[auth]` changes who everyone is, and must not lock a fleet out of its
    /// sessions.
    pub(crate) fn may_claim(&self, owner: &Identity, claimant: &Identity) -> bool {
        owner.same_user(claimant)
            || match owner {
                Identity::Open => !self.is_open,
                Identity::Anonymous | Identity::Password(_) => self.is_open,
                Identity::Certificate(_) => false,
            }
    }
}
