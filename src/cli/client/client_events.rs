//! `caddis client`: what has happened to one client.

use serde::Deserialize;

use super::Result;
use super::connector::ConnectOptions;
use super::output::{self, TableRow};
use super::request::with_requester;

#[derive(clap::Args)]
#[command(after_help = "These commands are for admins.

Example:
  caddis client events sensor-7")]
pub(in crate::cli) struct Args {
    #[command(subcommand)]
    command: EventsCommand,
    #[command(flatten)]
    options: ConnectOptions,
}

#[derive(clap::Subcommand)]
enum EventsCommand {
    /// Show when a client connected, why it was disconnected, and what it was refused, newest first
    #[command(after_help = "Example:\n  caddis client events sensor-7")]
    Events {
        /// The client's id
        client: String,
    },
}

pub(super) async fn run(Args { command, options }: Args) -> Result {
    #[derive(Deserialize)]
    struct Reply {
        events: Vec<EventRow>,
        #[serde(default)]
        partial: bool,
    }
    let EventsCommand::Events { client } = command;
    with_requester(&options, async |requester| {
        let Reply { events, partial } = requester
            .ask("client/events", |fields| {
                _ = fields.put("clientId", &client)
            })
            .await?;
        if partial {
            output::warn("a node did not answer, so its events are missing");
        }
        match events.is_empty() {
            true => requester.say(&format!("the broker remembers nothing of {client}")),
            false => requester.show(&events),
        }
    })
    .await
}

#[derive(Deserialize)]
struct EventRow {
    time: String,
    event: String,
    address: Option<String>,
    user: Option<String>,
    topic: Option<String>,
    reason: Option<String>,
}

impl TableRow for EventRow {
    const TITLES: &[&str] = &["TIME", "EVENT", "ADDRESS", "USER", "TOPIC", "REASON"];

    fn cells(&self) -> Vec<String> {
        let optional = [&self.address, &self.user, &self.topic, &self.reason];
        let optional = optional.map(|it| it.as_deref().unwrap_or("-").to_owned());
        [self.time.clone(), self.event.clone()]
            .into_iter()
            .chain(optional)
            .collect()
    }
}
