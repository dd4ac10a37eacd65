//! `caddis retained`: lists and clears retained messages.

use serde::Deserialize;

use super::connector::ConnectOptions;
use super::message_row::MessageRow;
use super::request::with_requester;
use super::{Result, output, parse_filter};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  caddis retained list '#'
  caddis retained delete 'homeassistant/+/old-sensor/#'")]
pub(in crate::cli) struct Args {
    #[command(subcommand)]
    command: RetainedCommand,
    #[command(flatten)]
    options: ConnectOptions,
}

#[derive(clap::Subcommand)]
enum RetainedCommand {
    /// List retained messages in topic order
    #[command(after_help = "Example:\n  caddis retained list 'config/#'")]
    List {
        /// A topic, or a filter with + and #
        #[arg(value_parser = parse_filter)]
        filter: String,
    },
    /// Clear retained messages, as an admin. Subscribers get the empty messages
    #[command(after_help = "Example:\n  caddis retained delete 'site/7/#'")]
    Delete {
        /// A topic, or a filter with + and #
        #[arg(value_parser = parse_filter)]
        filter: String,
    },
}

#[derive(Deserialize)]
struct DeleteReply {
    deleted: u64,
}

pub(super) async fn run(Args { command, options }: Args) -> Result {
    with_requester(&options, async |requester| match command {
        RetainedCommand::List { filter } => {
            let listing = requester.list::<MessageRow>("retained/list", "messages", |fields| {
                _ = fields.put("filter", &filter)
            });
            listing.await
        }
        RetainedCommand::Delete { filter } => {
            let request = requester.ask("retained/delete", |fields| {
                _ = fields.put("filter", &filter)
            });
            let DeleteReply { deleted } = request.await?;
            requester.say(&format!(
                "deleted {}",
                output::count(deleted, "retained message")
            ))
        }
    })
    .await
}
