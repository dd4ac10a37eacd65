//! What one client may do. Every operation is authorized here.

use std::sync::Arc;

use super::Identity;
use super::acl::{AclRules, PRESENCE};
use crate::mqtt::topic;

/// The policy as it applies to one client. It is cheap to clone.
#[derive(Clone, Debug)]
pub(crate) struct Rights {
    /// The user and its ACL. A client of an open listener has `None`, which saves an allocation.
    user: Option<Arc<UserRights>>,
}

#[derive(Debug)]
struct UserRights {
    identity: Identity,
    is_admin: bool,
    /// The client's part of the ACL, or `None` if every topic is allowed.
    acl: Option<Box<ClientAcl>>,
}

/// The lines of the ACL that concern one client. Its own `topic` lines outrank the patterns.
#[derive(Debug)]
pub(super) struct ClientAcl {
    pub topics: Arc<AclRules>,
    pub patterns: AclRules,
    /// Whether the ACL names the user.
    pub is_named: bool,
}

impl ClientAcl {
    #[inline]
    fn allows(&self, topic: &str, grants: impl Fn(&AclRules) -> bool) -> bool {
        !self.topics.deny.matches(topic)
            && (grants(&self.topics)
                || (!self.patterns.deny.matches(topic) && grants(&self.patterns)))
    }

    fn grants_some_of(&self, filter: &str) -> bool {
        let grants = |rules: &AclRules, denying: &[&AclRules]| {
            let spelled =
                |grant: &&str| grant.starts_with(PRESENCE) || !filter.starts_with(PRESENCE);
            let mut parts = (rules.read.iter().filter(spelled))
                .filter_map(|grant| topic::intersection(grant, filter));
            let denials = || denying.iter().flat_map(|rules| rules.deny.iter());
            parts.any(|part| !denials().any(|deny| topic::covers(deny, &part)))
        };
        grants(&self.topics, &[&self.topics])
            || grants(&self.patterns, &[&self.topics, &self.patterns])
    }

    fn denies_all_of(&self, filter: &str) -> bool {
        let covered_by =
            |rules: &AclRules| rules.deny.iter().any(|deny| topic::covers(deny, filter));
        let granted_in_part = || self.topics.read.iter().any(|r| topic::overlaps(r, filter));
        covered_by(&self.topics) || (covered_by(&self.patterns) && !granted_in_part())
    }
}

impl Rights {
    /// The rights of a client of an open listener.
    pub(crate) const fn unrestricted() -> Self {
        Self { user: None }
    }

    pub(super) fn new(identity: Identity, is_admin: bool, acl: Option<ClientAcl>) -> Self {
        let user = UserRights {
            identity,
            is_admin,
            acl: acl.map(Box::new),
        };
        Self {
            user: Some(Arc::new(user)),
        }
    }

    pub(crate) fn identity(&self) -> &Identity {
        static OPEN: Identity = Identity::Open;
        self.user.as_ref().map_or(&OPEN, |held| &held.identity)
    }

    pub(crate) fn user(&self) -> Option<&str> {
        self.identity().user()
    }

    pub(crate) fn is_admin(&self) -> bool {
        self.user.as_ref().is_none_or(|user| user.is_admin)
    }

    #[inline]
    pub(crate) fn may_read(&self, topic: &str) -> bool {
        self.acl()
            .is_none_or(|acl| acl.allows(topic, |r| r.grants_reading(topic)))
    }

    /// Prefixes that between them cover every readable topic that starts with `prefix`, so that a
    /// search can skip the rest. They are in order, and none starts with another.
    pub(crate) fn narrow<'a>(&'a self, prefix: &'a str) -> Vec<&'a str> {
        let Some(acl) = self.acl() else {
            return vec![prefix];
        };
        let grants = acl.topics.read.iter().chain(acl.patterns.read.iter());
        let mut parts: Vec<_> = grants
            .filter(|filter| !(prefix.starts_with('$') && filter.starts_with(['+', '#'])))
            .map(topic::literal_prefix)
            .filter_map(|part| match part.starts_with(prefix) {
                true => Some(part),
                false => prefix.starts_with(part).then_some(prefix),
            })
            .collect();
        parts.sort_unstable();
        parts.dedup_by(|later, earlier| later.starts_with(*earlier));
        parts
    }

    /// Whether some topic that matches `filter` may be read.
    pub(crate) fn may_read_some_of(&self, filter: &str) -> bool {
        self.acl().is_none_or(|acl| acl.grants_some_of(filter))
    }

    pub(super) fn is_named(&self) -> bool {
        self.acl().is_some_and(|acl| acl.is_named)
    }

    /// What may be read, in the form that is stored with a session. It is `None` for everything.
    pub(crate) fn encode_reading(&self) -> Option<Vec<u8>> {
        let acl = self.acl()?;
        let sets = [
            &acl.topics.deny,
            &acl.topics.read,
            &acl.patterns.deny,
            &acl.patterns.read,
        ];
        let stored = (acl.is_named, sets.map(|set| Vec::from_iter(set.iter())));
        Some(serde_json::to_vec(&stored).expect("plain data always serializes"))
    }

    /// Decodes what `encode_reading` stored. The result allows nothing but reading.
    pub(crate) fn decode_reading(identity: &Identity, stored: &[u8]) -> Option<Self> {
        let (is_named, sets): (bool, [Vec<String>; 4]) = serde_json::from_slice(stored).ok()?;
        let acl = ClientAcl {
            topics: Arc::new(AclRules::for_reading(&sets[0], &sets[1])?),
            patterns: AclRules::for_reading(&sets[2], &sets[3])?,
            is_named,
        };
        Some(Self::new(identity.clone(), false, Some(acl)))
    }

    /// Whether no ACL applies.
    pub(crate) fn may_read_everything(&self) -> bool {
        self.acl().is_none()
    }

    /// Whether the ACL allows writing. Publishing also needs a topic that is not [`is_reserved`].
    #[inline]
    pub(crate) fn may_write(&self, topic: &str) -> bool {
        self.acl()
            .is_none_or(|acl| acl.allows(topic, |r| r.write.matches(topic)))
    }

    /// Whether no `deny` rule covers the whole filter. Each delivery is checked as well.
    pub(crate) fn may_subscribe(&self, inner_filter: &str) -> bool {
        self.acl()
            .is_none_or(|acl| !acl.denies_all_of(inner_filter))
    }

    #[inline]
    fn acl(&self) -> Option<&ClientAcl> {
        self.user.as_ref()?.acl.as_deref()
    }
}

/// Whether `topic` is the broker's own, so that no client may publish there, admin or not.
#[inline]
pub(crate) fn is_reserved(topic: &str) -> bool {
    topic.starts_with('$')
        && match topic.split('/').next() {
            Some("$SYS") => !topic::matches("$SYS/broker/connection/+/state", topic),
            Some("$kv" | "$services" | "$rooms" | "$replay" | "$share") => true,
            _ => false,
        }
}
