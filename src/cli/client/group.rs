//! `caddis group`: sets, lists and deletes consumer groups.

use serde::Deserialize;
use serde_json::Value;

use super::connector::ConnectOptions;
use super::output::TableRow;
use super::request::{ListItem, put_some, with_requester};
use super::{Error, Result, parse_filter, parse_position};
use crate::api::OrderBy;

#[derive(clap::Args)]
#[command(after_help = "These commands are for admins.

Examples:
  caddis group set billing 'orders/#' --order-by 2 --max-deliveries 5
  caddis group list
  caddis group delete billing 'orders/#'")]
pub(in crate::cli) struct Args {
    #[command(subcommand)]
    command: GroupCommand,
    #[command(flatten)]
    options: ConnectOptions,
}

#[derive(clap::Subcommand)]
enum GroupCommand {
    /// Make a group that lasts with no members, or replace its settings
    #[command(after_help = "Clients join it by subscribing to $share/GROUP/FILTER.

Example:
  caddis group set billing 'orders/#' --from earliest --order-by topic")]
    Set {
        #[command(flatten)]
        name: GroupName,
        /// Where a new group starts: earliest, latest, an offset, a time, an age (15m) or last-50
        #[arg(short, long, value_name = "POS", default_value = "latest", value_parser = parse_position)]
        from: String,
        /// Keep each key's messages in order. The key is the topic, or this many leading levels of it
        #[arg(long, value_name = "topic|LEVELS", value_parser = parse_order_by)]
        order_by: Option<String>,
        /// Make a message a dead letter once it has been sent this often without an acknowledgement
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(2..))]
        max_deliveries: Option<u32>,
    },
    /// List groups, with what each has yet to acknowledge
    #[command(
        after_help = "Example:\n  caddis group list --json | jq '.groups[] | select(.lag > 60)'"
    )]
    List,
    /// End a group and its members' subscriptions, and let go of what it is owed
    #[command(after_help = "Example:\n  caddis group delete billing 'orders/#'")]
    Delete(GroupName),
}

#[derive(clap::Args)]
struct GroupName {
    /// The group's name
    group: String,
    /// A topic, or a filter with + and #
    #[arg(value_parser = parse_filter)]
    filter: String,
}

fn parse_order_by(text: &str) -> std::result::Result<String, &'static str> {
    text.parse::<OrderBy>().map(|_| text.to_owned())
}

pub(super) async fn run(Args { command, options }: Args) -> Result {
    #[derive(Deserialize)]
    struct Reply {
        #[serde(rename = "created", alias = "deleted")]
        has_changed: bool,
    }
    with_requester(&options, async |requester| match command {
        GroupCommand::Set {
            name: GroupName { group, filter },
            from,
            order_by,
            max_deliveries,
        } => {
            let request = requester.ask("group/set", |fields| {
                fields
                    .put("group", &group)
                    .put("filter", &filter)
                    .put("from", &from);
                put_some(fields, "orderBy", order_by);
                put_some(fields, "maxDeliveries", max_deliveries);
            });
            let Reply { has_changed } = request.await?;
            let verb = if has_changed { "created" } else { "updated" };
            requester.say(&format!("{verb} $share/{group}/{filter}"))
        }
        GroupCommand::List => {
            requester
                .list::<GroupRow>("group/list", "groups", |_| {})
                .await
        }
        GroupCommand::Delete(GroupName { group, filter }) => {
            let request = requester.ask("group/delete", |fields| {
                fields.put("group", &group).put("filter", &filter);
            });
            match request.await? {
                Reply { has_changed: true } => {
                    requester.say(&format!("deleted $share/{group}/{filter}"))
                }
                _ => Err(Error::Failed(format!(
                    "there is no group {group:?} on {filter:?}"
                ))),
            }
        }
    })
    .await
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct GroupRow {
    group: String,
    filter: String,
    members: u64,
    pending: u64,
    lag: u64,
    order_by: Option<Value>,
    max_deliveries: Option<u32>,
}

impl TableRow for GroupRow {
    const TITLES: &[&str] = &[
        "GROUP",
        "FILTER",
        "MEMBERS",
        "PENDING",
        "LAG",
        "ORDER-BY",
        "MAX-DELIVERIES",
    ];

    fn cells(&self) -> Vec<String> {
        let order_by =
            (self.order_by.as_ref()).map(|it| it.as_str().map_or(it.to_string(), String::from));
        vec![
            self.group.clone(),
            self.filter.clone(),
            self.members.to_string(),
            self.pending.to_string(),
            format!("{}s", self.lag),
            order_by.unwrap_or("-".into()),
            self.max_deliveries.map_or("-".into(), |it| it.to_string()),
        ]
    }
}

impl ListItem for GroupRow {
    fn position(&self) -> String {
        format!("{}/{}", self.group, self.filter)
    }
}
