//! Rules as JSON, for stored users, roles, tokens and the login service. The first match decides.

use std::borrow::Cow;
use std::hash::{Hash, Hasher};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::value::RawValue;

use super::acl::{PRESENCE, validate_filter};
use super::filter_set::CompiledFilter;
use super::pattern::{Names, Pattern};
use super::rule_set::id_of;

const MAX_RULES: usize = 1024;
const MAX_JSON_BYTES: usize = 256 << 10;
/// What a rule counts for in memory, beside its text.
const RULE_BYTES: usize = 256;
const PLACEHOLDERS: [&str; 2] = ["${username}", "${clientid}"];

/// Rules in their order. Two lists with the same rules are equal.
#[derive(Debug)]
pub(crate) struct RuleList {
    id: u64,
    rules: Box<[Rule]>,
}

#[derive(Debug)]
pub(super) struct Rule {
    pub allows: bool,
    action: RuleAction,
    filter: RuleFilter,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum RuleAction {
    Publish,
    Subscribe,
    All,
}

#[derive(Debug)]
enum RuleFilter {
    Fixed(CompiledFilter),
    Named(Pattern),
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Permission {
    Allow,
    Deny,
}

#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Rule")]
pub(crate) struct WrittenRule<'a> {
    permission: Permission,
    action: RuleAction,
    topic: Cow<'a, str>,
}

impl Rule {
    fn parse(json: &str) -> Result<Self, String> {
        if !json.starts_with('{') {
            return Err("a rule is an object with permission, action and topic".to_owned());
        }
        let written: WrittenRule<'_> = serde_json::from_str(json).map_err(|error| {
            let text = error.to_string();
            let (cause, _position) = text.rsplit_once(" at line ").unwrap_or((&text, ""));
            cause.to_owned()
        })?;
        let (topic, allows) = (&*written.topic, written.permission == Permission::Allow);
        validate_filter(topic)?;
        // These mean something in EMQX or in the ACL file. Taken as text, they would make a denial deny nothing.
        let is_known = |(at, _)| PLACEHOLDERS.iter().any(|it| topic[at..].starts_with(it));
        if !topic.match_indices("${").all(is_known) || topic.contains("%u") || topic.contains("%c")
        {
            return Err("the only placeholders are ${username} and ${clientid}".to_owned());
        } else if topic.starts_with("eq ") {
            return Err("a topic that starts with \"eq \" is not supported".to_owned());
        }
        Ok(Self {
            allows,
            action: written.action,
            filter: match Pattern::with_placeholders(topic, allows, PLACEHOLDERS) {
                Some(pattern) => RuleFilter::Named(pattern),
                None => RuleFilter::Fixed(CompiledFilter::new(topic)),
            },
        })
    }

    fn text(&self) -> &str {
        match &self.filter {
            RuleFilter::Fixed(filter) => &filter.text,
            RuleFilter::Named(pattern) => &pattern.text,
        }
    }

    #[inline]
    fn matches(&self, topic: &str, names: Names<'_>) -> bool {
        match &self.filter {
            RuleFilter::Fixed(filter) => filter.matches(topic),
            RuleFilter::Named(pattern) => pattern.matches(topic, names),
        }
    }

    #[inline]
    pub(super) fn decides_writing(&self, topic: &str, names: Names<'_>) -> bool {
        self.action != RuleAction::Subscribe && self.matches(topic, names)
    }

    #[inline]
    pub(super) fn decides_reading(&self, topic: &str, names: Names<'_>) -> bool {
        self.action != RuleAction::Publish
            && self.matches(topic, names)
            && (!self.allows || !topic.starts_with(PRESENCE) || self.text().starts_with(PRESENCE))
    }

    /// The filter whose reading it decides for this client, if there is one.
    pub(super) fn read_filter(&self, names: Names<'_>) -> Option<Cow<'_, str>> {
        match &self.filter {
            _ if self.action == RuleAction::Publish => None,
            RuleFilter::Fixed(filter) => Some(Cow::from(&*filter.text)),
            RuleFilter::Named(pattern) => pattern.expand(names).map(Cow::from),
        }
    }
}

impl RuleList {
    /// Reads a JSON list. An error is what follows the list's name in a sentence.
    pub(crate) fn parse(json: &[u8]) -> Result<Self, String> {
        if json.len() > MAX_JSON_BYTES {
            return Err(" is larger than 256 KiB".to_owned());
        }
        let items: Vec<&RawValue> =
            serde_json::from_slice(json).or(Err(" must be a list of rules"))?;
        if items.len() > MAX_RULES {
            return Err(format!(" has more than {MAX_RULES} rules"));
        }
        let parse = |(index, item): (usize, &RawValue)| {
            Rule::parse(item.get())
                .map_err(|why| format!("[{index}]: {}", &why[..why.floor_char_boundary(200)]))
        };
        let rules = items.into_iter().enumerate().map(parse);
        rules.collect::<Result<_, _>>().map(Self::of)
    }

    fn of(rules: Box<[Rule]>) -> Self {
        let mut list = Self { id: 0, rules };
        list.id = id_of(&list.encode());
        list
    }

    /// The JSON that `parse` reads.
    pub(crate) fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("plain data always serializes")
    }

    /// A hash of its rules, which is the same in every process.
    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    pub(crate) fn has_denial(&self) -> bool {
        self.iter().any(|rule| !rule.allows)
    }

    /// What it counts for towards limits on memory, which is the same on every machine.
    pub(crate) fn size(&self) -> usize {
        self.iter().map(|it| RULE_BYTES + 2 * it.text().len()).sum()
    }

    #[inline]
    pub(super) fn iter(&self) -> std::slice::Iter<'_, Rule> {
        self.rules.iter()
    }
}

impl Default for RuleList {
    fn default() -> Self {
        Self::of(Box::default())
    }
}

impl Serialize for RuleList {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(self.iter().map(|rule| WrittenRule {
            permission: match rule.allows {
                true => Permission::Allow,
                false => Permission::Deny,
            },
            action: rule.action,
            topic: rule.text().into(),
        }))
    }
}

impl PartialEq for RuleList {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for RuleList {}

impl Hash for RuleList {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.id.hash(hasher);
    }
}
