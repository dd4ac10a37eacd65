//! The commands that talk to a running broker, over MQTT 5.

mod bridge;
mod client_events;
mod cluster;
mod connection;
mod connector;
mod erase;
mod exec;
mod group;
mod history;
mod kv;
mod message_row;
mod output;
mod publish;
mod request;
mod retained;
mod room;
mod script;
mod series;
mod service;
mod session;
mod state;
mod subscribe;
mod trace;
mod user;

use std::io::{self, Read};

use clap::error::ErrorKind;
use serde_json::value::RawValue;
use tokio::signal::unix::{SignalKind, signal};

use super::{CliError, CliResult};
use crate::mqtt::{QoS, topic};

/// What the help of a command that takes positions says about them.
const POSITIONS: &str = "A position is earliest, latest, an offset, a time (2026-12-25T10:00:00Z), \
    a date (2026-12-25, at midnight UTC), an age (15m, 1h30m, 2w) or a count (last-50).";

#[derive(clap::Subcommand)]
pub(super) enum ClientCommand {
    /// Publish a message
    Pub(publish::Args),
    /// Print messages as they arrive, or replay history
    Sub(subscribe::Args),
    /// Export history as CSV or JSON lines
    History(history::Args),
    /// Show what each topic held at some moment
    State(state::Args),
    /// Sum up numeric payloads over time, for a plot
    Series(series::Args),
    /// Erase messages for good
    Erase(erase::Args),
    /// List and clear retained messages
    Retained(retained::Args),
    /// Read, write and wait for keys
    Kv(kv::Args),
    /// Register and find services
    Service(service::Args),
    /// List rooms
    Room(room::Args),
    /// Load and run Lua scripts, as written for Redis
    Script(script::Args),
    /// Inspect, rewind and end sessions
    Session(session::Args),
    /// Show what has happened to one client
    Client(client_events::Args),
    /// Print one client's packets as they pass
    Trace(trace::Args),
    /// Inspect, rewind and delete bridges
    Bridge(bridge::Args),
    /// Set, list and delete consumer groups
    Group(group::Args),
    /// Make, change and delete users
    User(user::UserArgs),
    /// Name rules that users share
    Role(user::RoleArgs),
    /// Show a cluster's nodes
    Cluster(cluster::Args),
    /// Send any request
    Request(request::Args),
}

impl ClientCommand {
    pub(super) fn run(self) -> CliResult {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let result = runtime.block_on(async {
            match self {
                Self::Pub(args) => publish::run(args).await,
                Self::Sub(args) => subscribe::run(args).await,
                Self::History(args) => history::run(args).await,
                Self::State(args) => state::run(args).await,
                Self::Series(args) => series::run(args).await,
                Self::Erase(args) => erase::run(args).await,
                Self::Retained(args) => retained::run(args).await,
                Self::Kv(args) => kv::run(args).await,
                Self::Service(args) => service::run(args).await,
                Self::Room(args) => room::run(args).await,
                Self::Script(args) => script::run(args).await,
                Self::Session(args) => session::run(args).await,
                Self::Client(args) => client_events::run(args).await,
                Self::Trace(args) => trace::run(args).await,
                Self::Bridge(args) => bridge::run(args).await,
                Self::Group(args) => group::run(args).await,
                Self::User(args) => user::run_user(args).await,
                Self::Role(args) => user::run_role(args).await,
                Self::Cluster(args) => cluster::run(args).await,
                Self::Request(args) => request::run(args).await,
            }
        });
        // A name lookup that timed out must not delay the exit.
        runtime.shutdown_background();
        match result {
            Ok(()) | Err(Error::OutputClosed) => Ok(()),
            Err(Error::Usage(why)) => clap::Error::raw(ErrorKind::InvalidValue, why + "\n").exit(),
            Err(error) => Err(CliError::new(output::escape(error.to_string().as_bytes()))),
        }
    }
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("{0}")]
    Usage(String),
    /// The command failed, and trying again would not help.
    #[error("{0}")]
    Failed(String),
    /// The broker is away, and may come back.
    #[error("{0}")]
    Unreachable(String),
    /// The reader of the output, such as `head`, has closed it.
    #[error("standard output is closed")]
    OutputClosed,
}

type Result<T = ()> = std::result::Result<T, Error>;

fn parse_qos(text: &str) -> std::result::Result<QoS, &'static str> {
    text.parse()
        .ok()
        .and_then(QoS::from_level)
        .ok_or("QoS is 0, 1 or 2")
}

fn parse_topic(text: &str) -> std::result::Result<String, topic::TopicError> {
    topic::validate_name(text).map(|()| text.to_owned())
}

fn parse_filter(text: &str) -> std::result::Result<String, topic::TopicError> {
    topic::validate_filter(text).map(|()| text.to_owned())
}

fn parse_position(text: &str) -> std::result::Result<String, crate::mqtt::position::BadPosition> {
    text.parse::<crate::mqtt::position::Position>()
        .map(|_| text.to_owned())
}

fn parse_seconds(text: &str) -> std::result::Result<f64, &'static str> {
    let seconds = text
        .parse()
        .ok()
        .filter(|&s| std::time::Duration::try_from_secs_f64(s).is_ok());
    seconds.ok_or("expected a number of seconds, such as 10 or 0.5")
}

/// Reads standard input, up to one byte more than MQTT can carry.
fn read_standard_input() -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut input = io::stdin().take(crate::mqtt::MAX_PACKET_SIZE as u64 + 1);
    input.read_to_end(&mut bytes).map_err(input_failed)?;
    Ok(bytes)
}

fn input_failed(error: io::Error) -> Error {
    Error::Failed(format!("cannot read standard input: {error}"))
}

/// An argument's text, where `-` stands for standard input.
fn text_argument(argument: String) -> Result<String> {
    if argument != "-" {
        return Ok(argument);
    }
    String::from_utf8(read_standard_input()?)
        .map_err(|error| Error::Usage(format!("standard input is not text: {error}")))
}

/// Checks JSON that a person wrote, and keeps it as written.
fn parse_json(text: &str) -> serde_json::Result<Box<RawValue>> {
    serde_json::from_str(text.trim_start_matches('\u{FEFF}'))
}

/// Starts listening for SIGINT and SIGTERM at once. The future ends at the first of them.
fn stop_signal() -> Result<impl Future<Output = ()>> {
    let listen = |kind| {
        signal(kind).map_err(|error| Error::Failed(format!("cannot handle signals: {error}")))
    };
    let (mut interrupt, mut terminate) = (
        listen(SignalKind::interrupt())?,
        listen(SignalKind::terminate())?,
    );
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
