//! `caddis state`: what each topic held at a past moment.

use serde::Deserialize;

use super::connector::ConnectOptions;
use super::message_row::MessageRow;
use super::output::{self, TablePrinter};
use super::request::{ListItem, put_some, with_requester};
use super::{POSITIONS, Result, parse_filter, parse_position};
use crate::mqtt::position::Position;

#[derive(clap::Args)]
#[command(after_help = format!("{POSITIONS}

Examples:
  caddis state 'sensor/#'
  caddis state 'plant/+/valve' --at 2026-12-25T03:00:00Z"))]
pub(in crate::cli) struct Args {
    /// A topic, or a filter with + and #
    #[arg(value_parser = parse_filter)]
    filter: String,
    /// Show each topic's newest message before this position [default: now]
    #[arg(long, value_name = "POS", value_parser = parse_position)]
    at: Option<String>,
    #[command(flatten)]
    options: ConnectOptions,
}

#[derive(Deserialize)]
struct StateReply {
    messages: Vec<MessageRow>,
    more: bool,
    gap: bool,
}

pub(super) async fn run(args: Args) -> Result {
    with_requester(&args.options, async |requester| {
        // Every page must be of the same moment.
        let mut at = args.at.unwrap_or_else(|| "latest".into());
        if let Ok(Position::Latest | Position::Ago(_) | Position::Last(_)) = at.parse() {
            at = requester.locate(&args.filter, &at).await?.to_string();
        }
        let (mut table, mut after, mut has_gap) = (TablePrinter::default(), None, false);
        loop {
            let request = requester.ask("history/state", |fields| {
                fields
                    .put("filter", &args.filter)
                    .put("at", &at)
                    .put("limit", 10_000);
                put_some(fields, "after", after);
            });
            let page: StateReply = request.await?;
            requester.show_page(&mut table, &page.messages).await?;
            has_gap |= page.gap;
            after = page
                .messages
                .last()
                .filter(|_| page.more)
                .map(MessageRow::position);
            if after.is_none() {
                break;
            }
        }
        if has_gap {
            output::warn("topics may be missing: history no longer has their earlier messages");
        }
        Ok(())
    })
    .await
}
