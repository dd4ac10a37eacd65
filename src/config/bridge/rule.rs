//! A bridge's `out` and `in` rules: which topics cross, and what they are called on the other side.

use std::borrow::Cow;

use serde::{Deserialize, Deserializer};

use crate::config::value;
use crate::mqtt::{QoS, topic};

/// A topic is `local_prefix` and the filtered part here, and `remote_prefix` and the same there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct BridgeRule {
    /// The filter that selects messages on the side that they come from, with that side's prefix.
    pub source_filter: String,
    source_prefix: String,
    destination_prefix: String,
    /// What an `in` rule subscribes with. It is always 1 in an `out` rule.
    pub qos: QoS,
}

impl BridgeRule {
    pub(crate) fn new(
        filter: &str,
        source_prefix: &str,
        destination_prefix: &str,
        qos: QoS,
    ) -> Result<Self, String> {
        for prefix in [source_prefix, destination_prefix] {
            if !prefix.is_empty() {
                topic::validate_name(prefix).map_err(|why| format!("{prefix:?}: {why}"))?;
            }
        }
        let source_filter = format!("{source_prefix}{filter}");
        topic::validate_filter(&source_filter)
            .map_err(|why| format!("{source_filter:?}: {why}"))?;
        if filter.is_empty() && destination_prefix.is_empty() {
            return Err("an empty filter needs both prefixes, which are then whole topics".into());
        }
        if let Some(form @ ("$share" | "$replay")) = source_filter.split('/').next() {
            return Err(format!("a bridge takes plain filters, without {form}/"));
        }
        Ok(Self {
            source_filter,
            source_prefix: source_prefix.to_owned(),
            destination_prefix: destination_prefix.to_owned(),
            qos,
        })
    }

    /// What a topic is called on the other side, by the first of `rules` that carries it.
    pub(crate) fn map_by_first<'a>(rules: &[Self], topic: &'a str) -> Option<Cow<'a, str>> {
        rules.iter().find_map(|rule| rule.map(topic))
    }

    /// As `map_by_first`, for a message that was owed under earlier rules too. If no filter matches it
    /// now, it is named by the first rule whose prefix it has.
    pub(crate) fn map_owed<'a>(rules: &[Self], topic: &'a str) -> Option<Cow<'a, str>> {
        if rules
            .iter()
            .any(|it| topic::matches(&it.source_filter, topic))
        {
            return Self::map_by_first(rules, topic);
        }
        let mut fitting = rules
            .iter()
            .filter(|it| topic.starts_with(&it.source_prefix));
        fitting.find_map(|rule| rule.rename(topic))
    }

    /// All that decides which topics it carries, and what it calls them.
    pub(crate) fn parts(&self) -> [&str; 3] {
        [
            &self.source_filter,
            &self.source_prefix,
            &self.destination_prefix,
        ]
    }

    /// What a topic is called on the other side, or `None` if this rule does not carry it.
    pub(crate) fn map<'a>(&self, topic: &'a str) -> Option<Cow<'a, str>> {
        topic::matches(&self.source_filter, topic).then(|| self.rename(topic))?
    }

    fn rename<'a>(&self, topic: &'a str) -> Option<Cow<'a, str>> {
        let prefix = &self.destination_prefix;
        let mapped = match topic.strip_prefix(&self.source_prefix) {
            Some(rest) if prefix.is_empty() => {
                // A wildcard must not lead to `$kv/` or `$SYS/`, just as it would not match them.
                let filter = &self.source_filter[self.source_prefix.len()..];
                if rest.starts_with('$') && !filter.starts_with('$') {
                    return None;
                }
                Cow::Borrowed(rest)
            }
            Some(rest) => Cow::Owned([prefix, rest].concat()),
            // `a/#` also matches `a`, which is the prefix without its slash.
            None => Cow::Owned(prefix.strip_suffix('/').unwrap_or(prefix).to_owned()),
        };
        (1..=topic::MAX_LEN)
            .contains(&mapped.len())
            .then_some(mapped)
    }
}

/// A rule as it is written.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RuleTable {
    filter: String,
    #[serde(default)]
    local_prefix: String,
    #[serde(default)]
    remote_prefix: String,
    #[serde(default, deserialize_with = "qos")]
    qos: Option<QoS>,
}

impl RuleTable {
    pub(super) fn outward(&self) -> Result<BridgeRule, String> {
        if self.qos.is_some() {
            return Err("qos is for `in` rules. Messages go out at QoS 1, or at max_qos".into());
        }
        let (source, destination) = (&self.local_prefix, &self.remote_prefix);
        BridgeRule::new(&self.filter, source, destination, QoS::AtLeastOnce)
    }

    pub(super) fn inward(&self) -> Result<BridgeRule, String> {
        let qos = self.qos.unwrap_or(QoS::AtLeastOnce);
        BridgeRule::new(&self.filter, &self.remote_prefix, &self.local_prefix, qos)
    }
}

/// Reads a QoS of 0 or 1.
pub(super) fn qos<'de, D: Deserializer<'de>>(input: D) -> Result<Option<QoS>, D::Error> {
    value::parsed(input, |text| match text {
        "0" => Ok(Some(QoS::AtMostOnce)),
        "1" => Ok(Some(QoS::AtLeastOnce)),
        "2" => Err("a bridge uses QoS 0 or 1. Between Caddis brokers 1 is exactly once".into()),
        _ => Err(format!("{text:?} is not 0 or 1")),
    })
}
