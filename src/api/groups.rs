//! The fields of the `group/*` ops.

use std::sync::Arc;

use super::fields::{Fields, invalid};
use super::{Action, REQUEST_PREFIX, messages};
use crate::mqtt::topic;
use crate::store::{Paging, Result};

/// An op on groups. A `name` is the group's subscription, `$share/<group>/<filter>`.
#[derive(Debug)]
pub enum GroupOp {
    Set {
        name: Arc<str>,
        from: String,
        settings: GroupSettings,
    },
    List(Paging),
    Delete {
        name: Arc<str>,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GroupSettings {
    pub order_by: Option<OrderBy>,
    pub max_deliveries: Option<u32>,
}

/// Which part of a topic is the key that a group keeps in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OrderBy {
    Topic,
    /// This many leading levels, and at least one.
    Levels(u16),
}

impl OrderBy {
    #[inline]
    pub fn key(self, topic: &str) -> &str {
        let Self::Levels(levels) = self else {
            return topic;
        };
        let mut slashes = (topic.bytes().enumerate()).filter(|&(_, byte)| byte == b'/');
        (slashes.nth(usize::from(levels) - 1)).map_or(topic, |(end, _)| &topic[..end])
    }
}

impl std::str::FromStr for OrderBy {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        match text.parse() {
            Ok(levels @ 1..) => Ok(Self::Levels(levels)),
            _ if text == "topic" => Ok(Self::Topic),
            _ => Err("must be \"topic\", or a number of levels from 1 to 65535"),
        }
    }
}

pub(super) fn set(fields: &mut Fields<'_>) -> Result<Action> {
    let name = subscription_name(fields)?;
    let from = fields.label("from")?.unwrap_or_else(|| "latest".to_owned());
    messages::parse_position("from", &from)?;
    let order_by = fields.word("orderBy")?.map(|it| it.parse()).transpose();
    let settings = GroupSettings {
        order_by: order_by.map_err(|why| invalid("orderBy", why))?,
        max_deliveries: fields.integer("maxDeliveries", 2..=u32::MAX)?,
    };
    Ok(Action::Group(GroupOp::Set {
        name,
        from,
        settings,
    }))
}

pub(super) fn list(fields: &mut Fields<'_>) -> Result<Action> {
    Ok(Action::Group(GroupOp::List(fields.paging(topic::MAX_LEN)?)))
}

pub(super) fn delete(fields: &mut Fields<'_>) -> Result<Action> {
    let name = subscription_name(fields)?;
    Ok(Action::Group(GroupOp::Delete { name }))
}

fn subscription_name(fields: &mut Fields<'_>) -> Result<Arc<str>> {
    let group = fields.need("group", Fields::word)?;
    if group.contains('/') || topic::validate_name(&group).is_err() {
        let why =
            "must be one level of a topic: not empty, and without /, +, # or control characters";
        return Err(invalid("group", why));
    }
    let filter = messages::filter(fields)?;
    let prefixes = ["$share/", "$replay/", REQUEST_PREFIX];
    if let Some(prefix) = prefixes.iter().find(|it| filter.starts_with(*it)) {
        return Err(invalid(
            "filter",
            format_args!("cannot start with {prefix}"),
        ));
    }
    let name = format!("$share/{group}/{filter}");
    match name.len() {
        ..=topic::MAX_LEN => Ok(name.into()),
        _ => Err(invalid(
            "filter",
            "is too long to subscribe to in this group",
        )),
    }
}
