//! Mosquitto's ACL format, and the rules that it gives one client.

use std::sync::Arc;

use foldhash::HashMap;

use super::RuleSet;
use super::pattern::Names;
use crate::config::{LineError, significant_lines};
use crate::mqtt::topic;

/// Bounds the depth of a `FilterSet`'s recursion. Mosquitto accepts no topic deeper than 200.
const MAX_LEVELS: usize = 1024;

/// These topics name every client, so a rule grants them only if it starts this way itself.
pub(super) const PRESENCE: &str = "$SYS/clients/";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Access {
    Read,
    Write,
    ReadWrite,
    Deny,
}

/// One `topic` or `pattern` line.
#[derive(Debug)]
pub(super) struct AclLine {
    pub access: Access,
    pub filter: String,
}

impl AclLine {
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
        validate_filter(filter)?;
        let filter = filter.to_owned();
        Ok(Self { access, filter })
    }
}

pub(super) fn validate_filter(filter: &str) -> Result<(), String> {
    topic::validate_filter(filter).map_err(|error| format!("{filter:?}: {error}"))?;
    if filter.split('/').count() > MAX_LEVELS {
        return Err(format!("the filter has more than {MAX_LEVELS} levels"));
    }
    Ok(())
}

/// Splits at any white space, so `deny` and a pasted no-break space are not read as a filter.
fn first_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    (word, rest.trim_start())
}

/// A whole ACL file.
#[derive(Debug, Default)]
pub(super) struct Acl {
    pub source: Box<str>,
    anonymous: Arc<RuleSet>,
    users: HashMap<Box<str>, Arc<RuleSet>>,
    /// The empty rules of a user whom the file does not name.
    nothing: Arc<RuleSet>,
    patterns: Arc<RuleSet>,
    /// Only those of the patterns that deny.
    pattern_denials: Arc<RuleSet>,
}

impl Acl {
    pub(super) fn parse(text: &str) -> Result<Self, LineError> {
        let mut topics = HashMap::<Option<&str>, Vec<AclLine>>::default();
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
                    let rule = AclLine::parse(rule).map_err(fault)?;
                    topics.entry(user).or_default().push(rule);
                }
                ("pattern", rule) => patterns.push(AclLine::parse(rule).map_err(fault)?),
                // The line is not quoted, in case the file named is really the password file.
                _ => {
                    let cause = "a line must start with user, topic, pattern or #";
                    return Err(fault(cause.to_owned()));
                }
            }
        }
        let compile = |rules: &[AclLine]| Arc::new(RuleSet::compile(rules, false));
        let users = topics.iter();
        let all_patterns = Arc::new(RuleSet::compile(&patterns, true));
        patterns.retain(|it| it.access == Access::Deny);
        Ok(Self {
            source: text.into(),
            anonymous: compile(topics.get(&None).map_or(&[], Vec::as_slice)),
            users: users
                .filter_map(|(&name, rules)| Some((name?.into(), compile(rules))))
                .collect(),
            nothing: Arc::default(),
            patterns: all_patterns,
            pattern_denials: Arc::new(RuleSet::compile(&patterns, true)),
        })
    }

    /// Whether the file has `topic` lines for this user.
    pub(super) fn names(&self, user: &str) -> bool {
        self.users.contains_key(user)
    }

    /// The `topic` lines for a user, or for anonymous clients.
    pub(super) fn topics(&self, user: Option<&str>) -> Arc<RuleSet> {
        Arc::clone(match user {
            Some(name) => self.users.get(name).unwrap_or(&self.nothing),
            None => &self.anonymous,
        })
    }

    /// The `pattern` lines that apply to a client. As in Mosquitto, a wildcard in either name
    /// forfeits them all. One that has rules keeps the denials, or it could choose to be rid of them.
    pub(super) fn patterns(&self, names: Names<'_>, has_rules: bool) -> Arc<RuleSet> {
        Arc::clone(match (names.has_wildcard(), has_rules) {
            (false, _) => &self.patterns,
            (true, true) => &self.pattern_denials,
            (true, false) => &self.nothing,
        })
    }
}
