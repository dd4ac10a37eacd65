//! What one client may do. Every operation is authorized here.

use std::borrow::Cow;
use std::sync::Arc;

use smallvec::SmallVec;

use super::acl::PRESENCE;
use super::pattern::{NameSet, Names};
use super::rule_list::Rule;
use super::{Identity, RuleList, RuleSet};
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
    /// The client's part of the ACL, or `None` if it is not limited to what is granted.
    acl: Option<ClientAcl>,
}

/// The lines of the ACL file that concern one client, and its rules.
///
/// The file's denials come first, then the first rule that matches, and then the file's grants.
/// Within the file, the client's own `topic` lines outrank the patterns.
#[derive(Debug)]
pub(super) struct ClientAcl {
    topics: Arc<RuleSet>,
    patterns: Arc<RuleSet>,
    rule_lists: Box<[Arc<RuleList>]>,
    client_id: Option<Box<str>>,
    /// Whether the file names the user.
    is_named: bool,
    odd_names: NameSet,
}

impl ClientAcl {
    pub(super) fn new(
        names: Names<'_>,
        [topics, patterns]: [Arc<RuleSet>; 2],
        rule_lists: Vec<Arc<RuleList>>,
        is_named: bool,
    ) -> Self {
        Self {
            topics,
            patterns,
            rule_lists: rule_lists.into(),
            client_id: names.client_id.map(Box::from),
            is_named,
            odd_names: names.odd,
        }
    }

    #[inline]
    fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.rule_lists.iter().flat_map(|list| list.iter())
    }

    /// The filters of the rules about reading, in order, each with whether it allows.
    fn read_rules<'a>(&'a self, names: Names<'a>) -> impl Iterator<Item = (Cow<'a, str>, bool)> {
        (self.rules()).filter_map(move |rule| Some((rule.read_filter(names)?, rule.allows)))
    }

    #[inline]
    fn allows(
        &self,
        topic: &str,
        names: Names<'_>,
        decides: impl Fn(&Rule) -> bool,
        grants: impl Fn(&RuleSet) -> bool,
    ) -> bool {
        let by_rule = self.rules().find(|rule| decides(rule)).map(|it| it.allows);
        let by_rest = || by_rule.is_some() || grants(&self.patterns);
        by_rule != Some(false)
            && !self.topics.deny.matches(topic, names)
            && (grants(&self.topics) || (!self.patterns.deny.matches(topic, names) && by_rest()))
    }

    fn grants_some_of(&self, filter: &str, names: Names<'_>) -> bool {
        let part_of = |grant: &str| {
            let reaches = grant.starts_with(PRESENCE) || !filter.starts_with(PRESENCE);
            topic::intersection(grant, filter).filter(|_| reaches)
        };
        let is_open = |part: &str, denying: &[&RuleSet]| {
            let mut denials = denying.iter().flat_map(|rules| rules.deny.expand(names));
            !denials.any(|deny| topic::covers(&deny, part)) && !self.rules_deny_all_of(part, names)
        };
        let both = [&*self.topics, &*self.patterns];
        let mut own = self.topics.read.expand(names).filter_map(|it| part_of(&it));
        let by_rules = (self.read_rules(names)).filter_map(|(it, allows)| allows.then_some(it));
        let others = self.patterns.read.expand(names).chain(by_rules);
        own.any(|part| is_open(&part, &both[..1]))
            || (others.filter_map(|it| part_of(&it))).any(|part| is_open(&part, &both))
    }

    fn denies_all_of(&self, filter: &str, names: Names<'_>) -> bool {
        let covered_by =
            |rules: &RuleSet| (rules.deny.expand(names)).any(|deny| topic::covers(&deny, filter));
        let granted_in_part =
            || (self.topics.read.expand(names)).any(|grant| topic::overlaps(&grant, filter));
        covered_by(&self.topics)
            || (covered_by(&self.patterns) && !granted_in_part())
            || self.rules_deny_all_of(filter, names)
    }

    /// Whether a rule denies all of a filter before any allows a part of it.
    fn rules_deny_all_of(&self, filter: &str, names: Names<'_>) -> bool {
        let first = self.read_rules(names).find(|(rule, allows)| match allows {
            true => topic::overlaps(rule, filter),
            false => topic::covers(rule, filter),
        });
        first.is_some_and(|(_, allows)| !allows)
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
        let Some((acl, names)) = self.acl() else {
            let original = || topic::dead_letter_origin(topic).unwrap_or(topic);
            return self.is_admin() || !original().starts_with(PRESENCE);
        };
        let allows = |topic| {
            let decides = |rule: &Rule| rule.decides_reading(topic, names);
            acl.allows(topic, names, decides, |it| it.grants_reading(topic, names))
        };
        allows(topic) && topic::dead_letter_origin(topic).is_none_or(allows)
    }

    /// Prefixes that between them cover every readable topic that starts with `prefix`, so that a
    /// search can skip the rest. They are in order, and none starts with another.
    pub(crate) fn narrow(&self, prefix: &str) -> Vec<String> {
        let Some((acl, names)) = self.acl() else {
            return vec![prefix.to_owned()];
        };
        let grants = (acl.topics.read.expand(names)).chain(acl.patterns.read.expand(names));
        let by_rules = (acl.read_rules(names)).filter_map(|(it, allows)| allows.then_some(it));
        let mut parts: Vec<_> = grants
            .chain(by_rules)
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
        match self.acl() {
            None => self.is_admin() || !filter.starts_with(PRESENCE),
            Some((acl, names)) => acl.grants_some_of(filter, names),
        }
    }

    /// Whether the ACL has `topic` lines for the user.
    pub(crate) fn is_named(&self) -> bool {
        self.acl().is_some_and(|(acl, _)| acl.is_named)
    }

    /// The client's `topic` lines and its `pattern` lines, or `None` if no ACL applies.
    pub(crate) fn rule_sets(&self) -> Option<[&Arc<RuleSet>; 2]> {
        self.acl().map(|(acl, _)| [&acl.topics, &acl.patterns])
    }

    /// The client's rules, in their order.
    pub(crate) fn rule_lists(&self) -> &[Arc<RuleList>] {
        self.acl().map_or(&[], |(acl, _)| &acl.rule_lists)
    }

    /// The rights of a session that had these `rule_sets` and `rule_lists` when it was stored.
    pub(crate) fn from_stored(
        identity: &Identity,
        client_id: &str,
        rule_sets: [Arc<RuleSet>; 2],
        rule_lists: Vec<Arc<RuleList>>,
        is_named: bool,
    ) -> Self {
        let names = Names::new(identity.user(), Some(client_id));
        let acl = ClientAcl::new(names, rule_sets, rule_lists, is_named);
        Self::new(identity.clone(), false, Some(acl))
    }

    /// Whether no ACL applies. Even then only an admin reads `$SYS/clients/`, which nobody is owed.
    pub(crate) fn may_read_everything(&self) -> bool {
        self.acl().is_none()
    }

    /// Whether the ACL allows writing. Publishing also needs a topic that is not [`is_reserved`].
    #[inline]
    pub(crate) fn may_write(&self, topic: &str) -> bool {
        self.acl().is_none_or(|(acl, names)| {
            acl.allows(
                topic,
                names,
                |rule| rule.decides_writing(topic, names),
                |lines| lines.write.matches(topic, names),
            )
        })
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
            odd: acl.odd_names,
        };
        Some((acl, names))
    }
}

/// The last topic that a publisher was allowed to write to. A burst to one topic so costs one look
/// at the rules.
#[derive(Default)]
pub(crate) struct LastGrant {
    /// Whose it was. Rights never change in place, so any change to them shows as another address.
    user: Option<Arc<UserRights>>,
    topic: SmallVec<[u8; 64]>,
}

impl LastGrant {
    /// Gives what [`Rights::may_write`] does.
    #[inline]
    pub(crate) fn may_write(&mut self, rights: &Rights, topic: &str) -> bool {
        let Some(user) = rights.user.as_ref().filter(|it| it.acl.is_some()) else {
            return true;
        };
        let is_same_user = self.user.as_ref().is_some_and(|it| Arc::ptr_eq(it, user));
        if is_same_user && *self.topic == *topic.as_bytes() {
            return true;
        } else if !rights.may_write(topic) {
            return false;
        } else if !is_same_user {
            self.user = Some(user.clone());
        }
        self.topic.clear();
        self.topic.extend_from_slice(topic.as_bytes());
        true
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
