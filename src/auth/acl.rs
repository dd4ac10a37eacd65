//! Mosquitto's ACL format, and the rules that it gives one client.

use std::sync::Arc;

use foldhash::HashMap;

use super::filter_set::FilterSet;
use crate::config::{LineError, significant_lines};
use crate::mqtt::topic;

/// Bounds the depth of a [`FilterSet`]'s recursion. Mosquitto accepts no topic deeper than 200.
const MAX_LEVELS: usize = 1024;

/// These topics name every client, so a rule grants them only if it starts this way itself.
pub(super) const PRESENCE: &str = "$SYS/clients/";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Access {
    Read,
    Write,
    ReadWrite,
    Deny,
}

/// One `topic` or `pattern` line.
#[derive(Debug)]
struct Rule {
    access: Access,
    filter: String,
}

impl Rule {
    /// Reads `[access] filter`, in which the filter may hold spaces.
    fn parse(text: &str) -> Result<Self, String> {
        let (access, filter) = match first_word(text) {
            ("", _) => return Err("the topic filter is missing".to_owned()),
            (filter, "") => (Access::ReadWrite, filter),
            ("read", filter) => (Access::Read, filter),
            ("write", filter) => (Access::Write, filter),
            ("readwrite", filter) => (Access::ReadWrite, filter),
            ("deny", filter) => (Access::Deny, filter),
            _ if !text.contains([' ', '\t']) => (Access::ReadWrite, text),
            (other, _) => {
                return Err(format!("{other:?} is not read, write, readwrite or deny"));
            }
        };
        topic::validate_filter(filter).map_err(|error| format!("{filter:?}: {error}"))?;
        if filter.split('/').count() > MAX_LEVELS {
            return Err(format!("the filter has more than {MAX_LEVELS} levels"));
        }
        let filter = filter.to_owned();
        Ok(Self { access, filter })
    }

    /// Fills in this pattern for one client. Returns `None` if it does not apply to that client.
    fn expand(&self, user: Option<&str>, client_id: Option<&str>) -> Option<Self> {
        let grants = self.access != Access::Deny;
        let mut filter = String::new();
        let mut rest = self.filter.as_str();
        while let Some((before, after)) = rest.split_once('%') {
            filter.push_str(before);
            let (name, after) = match after.split_at_checked(1) {
                Some(("u", after)) => (user?, after),
                Some(("c", after)) => (client_id?, after),
                _ => ("%", after),
            };
            // The user `ann/private` must not be granted a corner of the tree of the user `ann`.
            if grants && (name.is_empty() || name.contains('/')) {
                return None;
            }
            filter.push_str(name);
            rest = after;
        }
        filter.push_str(rest);
        // The client id `$kv` must not turn `%c/#` into a grant of every key.
        let gained_dollar = filter.starts_with('$') && !self.filter.starts_with('$');
        let is_topic = filter.split('/').count() <= MAX_LEVELS;
        let gained_presence = filter.starts_with(PRESENCE) && !self.filter.starts_with(PRESENCE);
        (is_topic && !(grants && (gained_dollar || gained_presence))).then_some(Self {
            access: self.access,
            filter,
        })
    }
}

/// Splits at any white space, so `deny` and a pasted no-break space are not read as a filter.
fn first_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    (word, rest.trim_start())
}

/// Rules of equal rank, among which a denial beats a grant.
#[derive(Debug, Default)]
pub(super) struct AclRules {
    pub deny: FilterSet,
    pub read: FilterSet,
    pub write: FilterSet,
}

impl AclRules {
    /// Makes rules that deny and grant reading. Returns `None` if a filter is not valid.
    pub(super) fn for_reading(deny: &[String], read: &[String]) -> Option<Self> {
        let set = |filters: &[String]| {
            let are_valid = filters.iter().all(|it| {
                topic::validate_filter(it).is_ok() && it.split('/').count() <= MAX_LEVELS
            });
            are_valid.then(|| FilterSet::new(filters.iter().map(String::as_str)))
        };
        Some(Self {
            deny: set(deny)?,
            read: set(read)?,
            write: FilterSet::default(),
        })
    }

    #[inline]
    pub(super) fn grants_reading(&self, name: &str) -> bool {
        if name.starts_with(PRESENCE) {
            return (self.read.iter())
                .any(|it| it.starts_with(PRESENCE) && topic::matches(it, name));
        }
        self.read.matches(name)
    }

    fn compile(rules: &[Rule]) -> Self {
        let with = |wanted: &[Access]| {
            let chosen = rules.iter().filter(|rule| wanted.contains(&rule.access));
            FilterSet::new(chosen.map(|rule| rule.filter.as_str()))
        };
        Self {
            deny: with(&[Access::Deny]),
            read: with(&[Access::Read, Access::ReadWrite]),
            write: with(&[Access::Write, Access::ReadWrite]),
        }
    }
}

/// A whole ACL file.
#[derive(Debug)]
pub(super) struct Acl {
    pub source: Box<str>,
    anonymous: Arc<AclRules>,
    users: HashMap<Box<str>, Arc<AclRules>>,
    /// The empty rules of a user whom the file does not name.
    nothing: Arc<AclRules>,
    patterns: Vec<Rule>,
}

impl Acl {
    pub(super) fn parse(text: &str) -> Result<Self, LineError> {
        let mut topics = HashMap::<Option<&str>, Vec<Rule>>::default();
        let mut patterns = Vec::new();
        let mut user = None;
        for (line, content) in significant_lines(text) {
            let fault = |cause: String| LineError { line, cause };
            match first_word(content) {
                // A misread `deny` would deny nothing.
                _ if content.contains(char::REPLACEMENT_CHARACTER) => {
                    return Err(fault(
                        "this is not UTF-8; save the file as UTF-8".to_owned(),
                    ));
                }
                ("user", "") => return Err(fault("the user's name is missing".to_owned())),
                ("user", name) => user = Some(name),
                ("topic", rule) => {
                    let rule = Rule::parse(rule).map_err(fault)?;
                    topics.entry(user).or_default().push(rule);
                }
                ("pattern", rule) => patterns.push(Rule::parse(rule).map_err(fault)?),
                // The line is not quoted, in case the file named is really the password file.
                _ => {
                    let cause = "a line must start with user, topic, pattern or #";
                    return Err(fault(cause.to_owned()));
                }
            }
        }
        let compile = |rules: &[Rule]| Arc::new(AclRules::compile(rules));
        let users = topics.iter();
        Ok(Self {
            source: text.into(),
            anonymous: compile(topics.get(&None).map_or(&[], Vec::as_slice)),
            users: users
                .filter_map(|(&name, rules)| Some((name?.into(), compile(rules))))
                .collect(),
            nothing: Arc::default(),
            patterns,
        })
    }

    /// Whether the file has `topic` lines for this user.
    pub(super) fn names(&self, user: &str) -> bool {
        self.users.contains_key(user)
    }

    /// The `topic` lines for a user, or for anonymous clients.
    pub(super) fn topics(&self, user: Option<&str>) -> Arc<AclRules> {
        Arc::clone(match user {
            Some(name) => self.users.get(name).unwrap_or(&self.nothing),
            None => &self.anonymous,
        })
    }

    /// The `pattern` lines, filled in for one client.
    pub(super) fn patterns(&self, user: Option<&str>, client_id: Option<&str>) -> AclRules {
        // As in Mosquitto, a wildcard in either name forfeits every pattern.
        let mut names = user.iter().chain(&client_id);
        if names.any(|name| name.contains(['+', '#'])) {
            return AclRules::default();
        }
        let expanded = self
            .patterns
            .iter()
            .filter_map(|p| p.expand(user, client_id));
        AclRules::compile(&expanded.collect::<Vec<_>>())
    }
}
