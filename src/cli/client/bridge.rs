//! `caddis bridge`: shows bridges, moves them, and deletes those that have left the configuration.

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::connector::ConnectOptions;
use super::output::TableRow;
use super::request::{RequestClient, with_requester};
use super::{Error, Result, parse_position};

#[derive(clap::Args)]
#[command(after_help = "These commands are for admins.

Examples:
  caddis bridge list
  caddis bridge seek cloud 2h")]
pub(in crate::cli) struct Args {
    #[command(subcommand)]
    command: BridgeAction,
    #[command(flatten)]
    options: ConnectOptions,
}

#[derive(clap::Subcommand)]
enum BridgeAction {
    /// List bridges, with what each has yet to send
    #[command(
        after_help = "Example:\n  caddis bridge list --json | jq '.bridges[] | select(.connected | not)'"
    )]
    List,
    /// Have a bridge send from a position on. Its peer takes the messages as new
    #[command(after_help = "Example:\n  caddis bridge seek cloud 2026-12-25T10:00:00Z")]
    Seek {
        /// The bridge's name
        name: String,
        /// earliest, latest, an offset, a time (2026-12-25T10:00:00Z), an age (15m) or last-50
        #[arg(value_parser = parse_position)]
        from: String,
    },
    /// Discard a bridge that has left the configuration, with all that it was owed
    #[command(after_help = "Example:\n  caddis bridge delete old-cloud")]
    Delete {
        /// The bridge's name
        name: String,
    },
}

pub(super) async fn run(Args { command, options }: Args) -> Result {
    with_requester(&options, async |requester| match command {
        BridgeAction::List => {
            let BridgeRows { bridges } = requester.ask("bridge/list", |_| {}).await?;
            requester.show(&bridges)
        }
        BridgeAction::Seek { name, from } => {
            let request = requester.ask::<IgnoredAny>("bridge/seek", |fields| {
                fields.put("name", &name).put("from", &from);
            });
            request.await?;
            requester.say(&format!("{name} now sends from {from}"))
        }
        BridgeAction::Delete { name } => delete(requester, &name).await,
    })
    .await
}

async fn delete(requester: &mut RequestClient, name: &str) -> Result {
    let request = requester.ask("bridge/delete", |fields| _ = fields.put("name", name));
    match request.await? {
        BridgeDeletion { deleted: true } => requester.say(&format!("deleted the bridge {name}")),
        BridgeDeletion { deleted: false } => {
            Err(Error::Failed(format!("there is no bridge {name:?}")))
        }
    }
}

#[derive(Deserialize)]
struct BridgeDeletion {
    deleted: bool,
}

#[derive(Deserialize)]
struct BridgeRows {
    bridges: Vec<BridgeRow>,
}

#[derive(Deserialize)]
struct BridgeRow {
    name: String,
    connected: bool,
    pending: u64,
    lag: u64,
    sent: u64,
    received: u64,
    dead: u64,
    error: Option<String>,
}

impl TableRow for BridgeRow {
    const TITLES: &[&str] = &[
        "BRIDGE", "STATE", "PENDING", "LAG", "SENT", "RECEIVED", "DEAD", "ERROR",
    ];

    fn cells(&self) -> Vec<String> {
        vec![
            self.name.clone(),
            if self.connected { "up" } else { "down" }.into(),
            self.pending.to_string(),
            format!("{}s", self.lag),
            self.sent.to_string(),
            self.received.to_string(),
            self.dead.to_string(),
            self.error.clone().unwrap_or("-".into()),
        ]
    }
}
