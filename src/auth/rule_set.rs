//! Lines of an ACL, compiled once for all the clients that they concern.

use std::borrow::Cow;
use std::sync::OnceLock;

use aws_lc_rs::digest::{SHA256, digest};

use super::acl::{Access, AclLine, PRESENCE, validate_filter};
use super::filter_set::FilterSet;
use super::pattern::{Names, Pattern};
use crate::mqtt::topic;

/// Rules of equal rank, among which a denial beats a grant.
#[derive(Debug, Default)]
pub(crate) struct RuleSet {
    pub(super) deny: RuleFilters,
    pub(super) read: RuleFilters,
    pub(super) write: RuleFilters,
    /// Whether these are `pattern` lines. In a `topic` line, `%u` is only text.
    has_names: bool,
    id: OnceLock<u64>,
}

/// The filters of one kind of rule.
#[derive(Debug, Default)]
pub(super) struct RuleFilters {
    fixed: FilterSet,
    patterns: Box<[Pattern]>,
}

impl RuleFilters {
    fn new<'a>(filters: impl Iterator<Item = &'a str>, has_names: bool, is_grant: bool) -> Self {
        let (mut fixed, mut patterns) = (Vec::new(), Vec::new());
        for filter in filters {
            match has_names.then(|| Pattern::new(filter, is_grant)).flatten() {
                Some(pattern) => patterns.push(pattern),
                None => fixed.push(filter),
            }
        }
        Self {
            fixed: FilterSet::new(fixed),
            patterns: patterns.into(),
        }
    }

    #[inline]
    pub(super) fn matches(&self, topic: &str, names: Names<'_>) -> bool {
        self.fixed.matches(topic) || self.patterns.iter().any(|it| it.matches(topic, names))
    }

    /// The filters as they are for one client.
    pub(super) fn expand<'a>(&'a self, names: Names<'a>) -> impl Iterator<Item = Cow<'a, str>> {
        let expanded = self.patterns.iter().filter_map(move |it| it.expand(names));
        (self.fixed.iter().map(Cow::from)).chain(expanded.map(Cow::from))
    }

    fn texts(&self) -> Vec<&str> {
        let patterns = self.patterns.iter().map(|it| &*it.text);
        self.fixed.iter().chain(patterns).collect()
    }
}

impl RuleSet {
    pub(super) fn compile(rules: &[AclLine], has_names: bool) -> Self {
        let with = |wanted: &[Access]| {
            let chosen = rules.iter().filter(|rule| wanted.contains(&rule.access));
            let is_grant = wanted != [Access::Deny];
            RuleFilters::new(chosen.map(|it| it.filter.as_str()), has_names, is_grant)
        };
        Self {
            deny: with(&[Access::Deny]),
            read: with(&[Access::Read, Access::ReadWrite]),
            write: with(&[Access::Write, Access::ReadWrite]),
            has_names,
            id: OnceLock::new(),
        }
    }

    #[inline]
    pub(super) fn grants_reading(&self, name: &str, names: Names<'_>) -> bool {
        if name.starts_with(PRESENCE) {
            return (self.read.expand(names))
                .any(|it| it.starts_with(PRESENCE) && topic::matches(&it, name));
        }
        self.read.matches(name, names)
    }

    /// What it says about reading, in the form that is stored.
    pub(crate) fn encode_reading(&self) -> Vec<u8> {
        let stored = (self.has_names, self.deny.texts(), self.read.texts());
        serde_json::to_vec(&stored).expect("plain data always serializes")
    }

    /// Decodes what `encode_reading` stored. The result allows nothing but reading.
    pub(crate) fn decode_reading(stored: &[u8]) -> Option<Self> {
        let (has_names, deny, read): (_, Vec<String>, Vec<String>) =
            serde_json::from_slice(stored).ok()?;
        let rule = |access, filter: String| {
            validate_filter(&filter).ok()?;
            Some(AclLine { access, filter })
        };
        let denials = deny.into_iter().map(|it| rule(Access::Deny, it));
        let grants = read.into_iter().map(|it| rule(Access::Read, it));
        let rules: Option<Vec<_>> = denials.chain(grants).collect();
        Some(Self::compile(&rules?, has_names))
    }

    /// A hash of `encode_reading`, which is the same in every process.
    pub(crate) fn id(&self) -> u64 {
        *self.id.get_or_init(|| id_of(&self.encode_reading()))
    }
}

/// Names rules by their stored form.
pub(super) fn id_of(stored: &[u8]) -> u64 {
    let hash = digest(&SHA256, stored);
    u64::from_be_bytes(*hash.as_ref().first_chunk().expect("it has 32 bytes"))
}
