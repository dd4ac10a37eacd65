//! `caddis room`: lists rooms.

use serde::Deserialize;

use super::Result;
use super::connector::ConnectOptions;
use super::output::TableRow;
use super::request::{ListItem, with_requester};

#[derive(clap::Args)]
#[command(after_help = r#"Examples:
  caddis room list
  caddis request room/create '{"id":"1004","serial":"a1","service":"chat"}'"#)]
pub(in crate::cli) struct Args {
    #[command(subcommand)]
    command: RoomCommand,
    #[command(flatten)]
    options: ConnectOptions,
}

#[derive(clap::Subcommand)]
enum RoomCommand {
    /// List rooms in id order
    #[command(after_help = "Example:\n  caddis room list --json | jq '.rooms[].server'")]
    List,
}

pub(super) async fn run(
    Args {
        command: RoomCommand::List,
        options,
    }: Args,
) -> Result {
    with_requester(&options, async |requester| {
        requester
            .list::<RoomRow>("room/list", "rooms", |_| {})
            .await
    })
    .await
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RoomRow {
    id: String,
    state: String,
    service: Option<String>,
    server: String,
    serial: String,
    created_at: String,
}

impl TableRow for RoomRow {
    const TITLES: &[&str] = &["ID", "STATE", "SERVICE", "SERVER", "SERIAL", "CREATED"];

    fn cells(&self) -> Vec<String> {
        let service = self.service.as_deref().unwrap_or("-");
        [
            &self.id,
            &self.state,
            service,
            &self.server,
            &self.serial,
            &self.created_at,
        ]
        .map(str::to_owned)
        .into()
    }
}

impl ListItem for RoomRow {
    fn position(&self) -> String {
        self.id.clone()
    }
}
