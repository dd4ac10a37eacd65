//! `caddis cluster`: shows a cluster's nodes.

use serde::Deserialize;

use super::Result;
use super::connector::ConnectOptions;
use super::output::TableRow;
use super::request::with_requester;

#[derive(clap::Args)]
#[command(after_help = "This command is for admins.\n\nExample:\n  caddis cluster status")]
pub(in crate::cli) struct Args {
    #[command(subcommand)]
    command: ClusterCommand,
    #[command(flatten)]
    options: ConnectOptions,
}

#[derive(clap::Subcommand)]
enum ClusterCommand {
    /// Show the nodes, their versions and lag, and whether their settings and state agree
    #[command(after_help = "Example:\n  caddis cluster status --json | jq '.nodes[].version'")]
    Status,
}

#[derive(Deserialize)]
struct StatusReply {
    nodes: Vec<NodeRow>,
}

pub(super) async fn run(Args { command, options }: Args) -> Result {
    let ClusterCommand::Status = command;
    with_requester(&options, async |requester| {
        let StatusReply { nodes } = requester.ask("cluster/status", |_| {}).await?;
        match nodes.is_empty() {
            true => requester.say("this broker is not a node of a cluster"),
            false => requester.show(&nodes),
        }
    })
    .await
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct NodeRow {
    node: String,
    version: Option<String>,
    features: Vec<String>,
    lag: u64,
    silence: f64,
    connections: u64,
    settings_agree: Option<bool>,
    state_agrees: Option<bool>,
}

impl TableRow for NodeRow {
    const TITLES: &[&str] = &[
        "NODE", "VERSION", "FEATURES", "LAG", "SILENCE", "CLIENTS", "SETTINGS", "STATE",
    ];

    fn cells(&self) -> Vec<String> {
        let verdict = |agrees| match agrees {
            Some(true) => "same",
            Some(false) => "different",
            None => "-",
        };
        let features = Some(self.features.join(",")).filter(|it| !it.is_empty());
        vec![
            self.node.clone(),
            self.version.clone().unwrap_or("-".into()),
            features.unwrap_or("-".into()),
            self.lag.to_string(),
            format!("{:.1}s", self.silence),
            self.connections.to_string(),
            verdict(self.settings_agree).into(),
            verdict(self.state_agrees).into(),
        ]
    }
}
