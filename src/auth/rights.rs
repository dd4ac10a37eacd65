//! What one client may do. Every operation is authorized here.

use std::sync::Arc;

use super::acl::PRESENCE;
use super::pattern::Names;
use super::{Identity, RuleSet};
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
    acl: Option<ClientAcl>,
}

/// The lines of the ACL that concern one client. Its own `topic` lines outrank the patterns.
#[derive(Debug)]
pub(super) struct ClientAcl {
    pub topics: Arc<RuleSet>,
    pub patterns: Arc<RuleSet>,
    pub client_id: Option<Box<str>>,
    /// Whether the ACL names the user.
    pub is_named: bool,
}

impl ClientAcl {
    #[inline]
    fn allows(&self, topic: &str, names: Names<'_>, grants: impl Fn(&RuleSet) -> bool) -> bool {
        !self.topics.deny.matches(topic, names)
            && (grants(&self.topics)
                || (!self.patterns.deny.matches(topic, names) && grants(&self.patterns)))
    }

    fn grants_some_of(&self, filter: &str, names: Names<'_>) -> bool {
        let grants = |rules: &RuleSet, denying: &[&RuleSet]| {
            let mut parts = (rules.read.expand(names))
                .filter(|grant| grant.starts_with(PRESENCE) || !filter.starts_with(PRESENCE))
                .filter_map(|grant| topic::intersection(&grant, filter));
            let denials = || denying.iter().flat_map(|rules| rules.deny.expand(names));
            parts.any(|part| !denials().any(|deny| topic::covers(&deny, &part)))
        };
        grants(&self.topics, &[&self.topics])
            || grants(&self.patterns, &[&self.topics, &self.patterns])
    }

    fn denies_all_of(&self, filter: &str, names: Names<'_>) -> bool {
        let covered_by =
            |rules: &RuleSet| (rules.deny.expand(names)).any(|deny| topic::covers(&deny, filter));
        let granted_in_part =
            || (self.topics.read.expand(names)).any(|grant| topic::overlaps(&grant, filter));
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
            acl,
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

    /// A dead letter also needs the right to read the topic that it was first published on.
    #[inline]
    pub(crate) fn may_read(&self, topic: &str) -> bool {
        self.acl().is_none_or(|(acl, names)| {
            let allows = |topic| acl.allows(topic, names, |r| r.grants_reading(topic, names));
            allows(topic) && topic::dead_letter_origin(topic).is_none_or(allows)
        })
    }

    /// Prefixes that between them cover every readable topic that starts with `prefix`, so that a
    /// search can skip the rest. They are in order, and none starts with another.
    pub(crate) fn narrow(&self, prefix: &str) -> Vec<String> {
        let Some((acl, names)) = self.acl() else {
            return vec![prefix.to_owned()];
        };
        let grants = (acl.topics.read.expand(names)).chain(acl.patterns.read.expand(names));
        let mut parts: Vec<_> = grants
            .filter(|filter| !(prefix.starts_with('$') && filter.starts_with(['+', '#'])))
            .filter_map(|filter| match topic::literal_prefix(&filter) {
                part if part.starts_with(prefix) => Some(part.to_owned()),
                part => prefix.starts_with(part).then(|| prefix.to_owned()),
            })
            .collect();
        parts.sort_unstable();
        parts.dedup_by(|later, earlier| later.starts_with(&*earlier));
        parts
    }

    /// Whether some topic that matches `filter` may be read.
    pub(crate) fn may_read_some_of(&self, filter: &str) -> bool {
        self.acl()
            .is_none_or(|(acl, names)| acl.grants_some_of(filter, names))
    }

    /// Whether the ACL has `topic` lines for the user.
    pub(crate) fn is_named(&self) -> bool {
        self.acl().is_some_and(|(acl, _)| acl.is_named)
    }

    /// The client's `topic` lines and its `pattern` lines, or `None` if no ACL applies.
    pub(crate) fn rule_sets(&self) -> Option<[&Arc<RuleSet>; 2]> {
        self.acl().map(|(acl, _)| [&acl.topics, &acl.patterns])
    }

    /// The rights of a session that had these `rule_sets` when it was stored.
    pub(crate) fn from_rule_sets(
        identity: &Identity,
        client_id: &str,
        [topics, patterns]: [Arc<RuleSet>; 2],
        is_named: bool,
    ) -> Self {
        let acl = ClientAcl {
            topics,
            patterns,
            client_id: Some(client_id.into()),
            is_named,
        };
        Self::new(identity.clone(), false, Some(acl))
    }

    /// Whether no ACL applies.
    pub(crate) fn may_read_everything(&self) -> bool {
        self.acl().is_none()
    }

    /// Whether the ACL allows writing. Publishing also needs a topic that is not [`is_reserved`].
    #[inline]
    pub(crate) fn may_write(&self, topic: &str) -> bool {
        self.acl()
            .is_none_or(|(acl, names)| acl.allows(topic, names, |r| r.write.matches(topic, names)))
    }

    /// Whether no `deny` rule covers the whole filter. Each delivery is checked as well.
    pub(crate) fn may_subscribe(&self, inner_filter: &str) -> bool {
        self.acl()
            .is_none_or(|(acl, names)| !acl.denies_all_of(inner_filter, names))
    }

    #[inline]
    fn acl(&self) -> Option<(&ClientAcl, Names<'_>)> {
        let held = self.user.as_ref()?;
        let acl = held.acl.as_ref()?;
        let names = Names {
            user: held.identity.user(),
            client_id: acl.client_id.as_deref(),
        };
        Some((acl, names))
    }
}

/// Whether `topic` is the broker's own, so that no client may publish there, admin or not.
#[inline]
pub(crate) fn is_reserved(topic: &str) -> bool {
    topic.starts_with('$')
        && match topic.split('/').next() {
            Some("$SYS") => !topic::matches("$SYS/broker/connection/+/state", topic),
            Some("$kv" | "$services" | "$rooms" | "$replay" | "$share" | "$dead") => true,
            _ => false,
        }
}
