//! The `group/*` ops.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::fields::invalid;
use super::values::{FilterText, LooseText, PageLimit, PositionText, ShortText, Whole, paging};
use super::{Action, Deleted, OpRequest, PendingJson, REQUEST_PREFIX};
use crate::mqtt::topic;
use crate::store::{Encoded, Paging, Result};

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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "LooseText", rename_all = "lowercase")]
#[schemars(!try_from)]
pub enum OrderBy {
    Topic,
    /// This many leading levels, and at least one.
    #[serde(untagged)]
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

impl TryFrom<LooseText> for OrderBy {
    type Error = &'static str;

    fn try_from(text: LooseText) -> std::result::Result<Self, Self::Error> {
        text.0.parse()
    }
}

/// Makes or changes a group that lasts with no members. Clients join `$share/<group>/<filter>`.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct SetGroup {
    group: LooseText,
    filter: FilterText,
    /// Where a new group starts: `latest` by default.
    from: Option<PositionText>,
    order_by: Option<OrderBy>,
    /// A message that has been sent this often unacknowledged becomes a dead letter.
    max_deliveries: Option<Whole<2, { u32::MAX as u64 }>>,
}

#[derive(Serialize, JsonSchema)]
pub struct Created {
    /// It is false if the group was there already.
    pub created: bool,
}

impl OpRequest for SetGroup {
    type Reply = Created;

    fn action(self) -> Result<Action> {
        Ok(Action::Group(GroupOp::Set {
            name: subscription_name(self.group, self.filter)?,
            from: self.from.map_or_else(|| "latest".into(), |it| it.text),
            settings: GroupSettings {
                order_by: self.order_by,
                max_deliveries: self.max_deliveries.map(|it| it.0 as u32),
            },
        }))
    }
}

/// Lists groups, those that clients have made included.
#[derive(Deserialize, JsonSchema)]
pub(super) struct ListGroups {
    /// The last `<group>/<filter>` of the page before.
    after: Option<ShortText>,
    limit: Option<PageLimit>,
}

#[derive(Serialize, JsonSchema)]
pub struct GroupList<'a> {
    pub groups: Encoded<'a, Vec<GroupJson<'a>>>,
    pub more: bool,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Group")]
#[serde(rename_all = "camelCase")]
pub struct GroupJson<'a> {
    pub group: &'a str,
    pub filter: &'a str,
    pub members: usize,
    #[serde(flatten)]
    pub owed: PendingJson,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub order_by: Option<OrderBy>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_deliveries: Option<u32>,
}

impl OpRequest for ListGroups {
    type Reply = GroupList<'static>;

    fn action(self) -> Result<Action> {
        Ok(Action::Group(GroupOp::List(paging(self.after, self.limit))))
    }
}

/// Deletes a group, and lets go of what it was owed.
#[derive(Deserialize, JsonSchema)]
pub(super) struct DeleteGroup {
    group: LooseText,
    filter: FilterText,
}

impl OpRequest for DeleteGroup {
    type Reply = Deleted;

    fn action(self) -> Result<Action> {
        let name = subscription_name(self.group, self.filter)?;
        Ok(Action::Group(GroupOp::Delete { name }))
    }
}

fn subscription_name(
    LooseText(group): LooseText,
    FilterText(filter): FilterText,
) -> Result<Arc<str>> {
    if group.contains('/') || topic::validate_name(&group).is_err() {
        let why =
            "must be one level of a topic: not empty, and without /, +, # or control characters";
        return Err(invalid("group", why));
    }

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
