//! What a subscription's filter means: `[$share/<group>/][$replay/<from>/]<filter>`.

use std::sync::Arc;

use super::Refusal;

const SHARE: &str = "$share/";
const REPLAY: &str = "$replay/";

pub struct Filter<'a> {
    pub group: Option<&'a str>,
    pub from: Option<&'a str>,
    pub inner: &'a str,
}

impl<'a> Filter<'a> {
    /// `text` must be a valid filter with its prefixes taken as ordinary levels.
    pub fn parse(text: &'a str) -> Result<Self, Refusal> {
        let (group, rest) = split_prefix(text, SHARE).ok_or(Refusal::invalid_filter(
            "a shared subscription is $share/<group>/<filter>",
        ))?;
        let (from, inner) = split_prefix(rest, REPLAY).ok_or(Refusal::invalid_filter(
            "a replay is $replay/<from>/<filter>",
        ))?;
        if inner.starts_with(SHARE) || inner.starts_with(REPLAY) {
            return Err(Refusal::invalid_filter(
                "$share/ comes before $replay/, and each only once",
            ));
        }
        Ok(Self { group, from, inner })
    }

    /// What a session knows the subscription by: the filter without its `$replay/<from>/`.
    pub fn name(&self) -> Arc<str> {
        match self.group {
            Some(group) => format!("{SHARE}{group}/{}", self.inner).into(),
            None => self.inner.into(),
        }
    }
}

pub fn is_shared(name: &str) -> bool {
    name.starts_with(SHARE)
}

/// The group in a subscription's name, which is empty unless it is shared.
pub fn group_of(name: &str) -> &str {
    (split_prefix(name, SHARE).and_then(|(group, _)| group)).unwrap_or_default()
}

/// The inner filter of a subscription's name.
pub fn inner_of(name: &str) -> &str {
    split_prefix(name, SHARE).map_or(name, |(_, inner)| inner)
}

/// The level after `prefix`, if `text` has that prefix, and the rest.
fn split_prefix<'a>(text: &'a str, prefix: &str) -> Option<(Option<&'a str>, &'a str)> {
    let Some(rest) = text.strip_prefix(prefix) else {
        return Some((None, text));
    };
    let (level, rest) = rest.split_once('/')?;
    (!matches!(level, "" | "+") && !rest.is_empty()).then_some((Some(level), rest))
}
