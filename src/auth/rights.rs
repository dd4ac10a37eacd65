//! What one client may do. Every door asks here.

use std::sync::Arc;

use super::Identity;
use super::acl::Rules;
use super::filter_set::FilterSet;
use crate::mqtt::topic;

/// The policy as it applies to one client. Cheap to clone.
#[derive(Clone, Debug)]
pub(crate) struct Rights {
    /// `None` for a client of an open listener, which so costs no allocation.
    holder: Option<Arc<Holder>>,
}

#[derive(Debug)]
struct Holder {
    identity: Identity,
    is_admin: bool,
    /// `None` allows every topic.
    acl: Option<Box<ClientAcl>>,
}

/// The lines of the ACL that concern one client. Its own `topic` lines outrank the patterns.
#[derive(Debug)]
pub(super) struct ClientAcl {
    pub topics: Arc<Rules>,
    pub patterns: Rules,
}

impl ClientAcl {
    #[inline]
    fn allows(&self, topic: &str, grants: impl Fn(&Rules) -> &FilterSet) -> bool {
        !self.topics.deny.matches(topic)
            && (grants(&self.topics).matches(topic)
                || (!self.patterns.deny.matches(topic) && grants(&self.patterns).matches(topic)))
    }

    fn denies_all_of(&self, filter: &str) -> bool {
        let covered_by = |rules: &Rules| rules.deny.iter().any(|deny| topic::covers(deny, filter));
        let granted_in_part = || self.topics.read.iter().any(|r| topic::overlaps(r, filter));
        covered_by(&self.topics) || (covered_by(&self.patterns) && !granted_in_part())
    }
}

impl Rights {
    /// The rights of a client of an open listener.
    pub(crate) const fn unrestricted() -> Self {
        Self { holder: None }
    }

    pub(super) fn new(identity: Identity, is_admin: bool, acl: Option<ClientAcl>) -> Self {
        let holder = Holder {
            identity,
            is_admin,
            acl: acl.map(Box::new),
        };
        Self {
            holder: Some(Arc::new(holder)),
        }
    }

    pub(crate) fn identity(&self) -> &Identity {
        static OPEN: Identity = Identity::Open;
        self.holder.as_ref().map_or(&OPEN, |held| &held.identity)
    }

    pub(crate) fn user(&self) -> Option<&str> {
        self.identity().user()
    }

    pub(crate) fn is_admin(&self) -> bool {
        self.holder.as_ref().is_none_or(|holder| holder.is_admin)
    }

    #[inline]
    pub(crate) fn may_read(&self, topic: &str) -> bool {
        self.acl().is_none_or(|acl| acl.allows(topic, |r| &r.read))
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

    /// True if no ACL applies.
    pub(crate) fn may_read_everything(&self) -> bool {
        self.acl().is_none()
    }

    /// This is the ACL's answer alone. Publishing also needs a topic that is not [`is_reserved`].
    #[inline]
    pub(crate) fn may_write(&self, topic: &str) -> bool {
        self.acl().is_none_or(|acl| acl.allows(topic, |r| &r.write))
    }

    /// False only where a `deny` rule covers the whole filter. Each delivery is checked as well.
    pub(crate) fn may_subscribe(&self, inner_filter: &str) -> bool {
        self.acl()
            .is_none_or(|acl| !acl.denies_all_of(inner_filter))
    }

    #[inline]
    fn acl(&self) -> Option<&ClientAcl> {
        self.holder.as_ref()?.acl.as_deref()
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
