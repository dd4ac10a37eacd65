//! `caddis room`.

use serde::Deserialize;

use super::Result;
use super::dial::Options;
use super::output::Row;
use super::request::{Listed, with_requester};

#[derive(clap::Args)]
#[command(after_help = r#"Examples:
  caddis room list
  caddis request room/create '{"id":"1004","serial":"a1","service":"chat"}'"#)]
pub(in crate::cli) struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List rooms in id order
    #[command(after_help = "Example:\n  caddis room list --json | jq '.rooms[].server'")]
    List,
}

pub(super) async fn run(
    Args {
        command: Command::List,
        options,
    }: Args,
) -> Result {
    with_requester(&options, async |requester| {
        requester.list::<Room>("room/list", "rooms", |_| {}).await
    })
    .await
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Room {
    id: String,
    state: String,
    service: Option<String>,
    server: String,
    serial: String,
    created_at: String,
}

impl Row for Room {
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

impl Listed for Room {
    fn position(&self) -> String {
        self.id.clone()
    }
}
