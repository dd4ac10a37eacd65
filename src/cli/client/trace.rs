//! `caddis trace`: prints one client's packets as they pass.

use std::fmt::Write as _;
use std::io::{self, Write};
use std::pin::pin;

use serde_json::{Map, Value};

use super::connection::{ClientConnection, ClientEvent};
use super::connector::{ConnectOptions, Connector};
use super::{Error, Result, output, stop_signal};
use crate::broker::trace_topic;
use crate::mqtt::{QoS, topic};

#[derive(clap::Args)]
#[command(
    after_help = "This command is for admins. The client need not be connected yet.

Examples:
  caddis trace sensor-7
  caddis trace sensor-7 --json | jq 'select(.packet == \"PUBLISH\")'"
)]
pub(in crate::cli) struct Args {
    /// The id of the client to trace
    client: String,
    /// Exit after this many lines
    #[arg(short = 'n', long, value_name = "N")]
    count: Option<u64>,
    #[command(flatten)]
    options: ConnectOptions,
}

pub(super) async fn run(args: Args) -> Result {
    let filter = trace_topic(&args.client);
    topic::validate_name(&filter).map_err(|why| Error::Usage(format!("bad client id: {why}")))?;
    let mut connection = ClientConnection::connect(&Connector::new(&args.options)?, false).await?;
    connection.subscribe(&filter, QoS::AtMostOnce, None);
    let mut stop = pin!(stop_signal()?);
    let outcome = tokio::select! {
        outcome = print_lines(&mut connection, &args) => outcome,
        () = &mut stop => Ok(()),
    };
    if outcome.is_ok() {
        connection.disconnect().await;
    }
    outcome
}

async fn print_lines(connection: &mut ClientConnection, args: &Args) -> Result {
    let (mut remaining, mut gaps) = (args.count.unwrap_or(u64::MAX), GapFinder::default());
    while remaining > 0 {
        match connection.next().await? {
            ClientEvent::Message(message) => {
                let line: Map<_, _> = serde_json::from_slice(&message.payload).unwrap_or_default();
                if let count @ 1.. = gaps.dropped_before(&line) {
                    output::warn(&format!(
                        "the broker dropped {}",
                        output::count(count, "line")
                    ));
                }
                let text = match args.options.json {
                    true => output::escape(&message.payload),
                    false => output::escape(for_people(line).as_bytes()),
                };
                output::write_while_connected((text + "\n").into(), connection).await?;
                remaining -= 1;
            }
            ClientEvent::Subscribed => {
                let client = output::escape(args.client.as_bytes());
                let _ = writeln!(io::stderr(), "tracing {client}");
            }
            ClientEvent::Refused(_, why) => {
                return Err(Error::Failed(format!(
                    "the broker refused the trace: {why}"
                )));
            }
            _ => {}
        }
    }
    Ok(())
}

/// The address and the number of the last line.
#[derive(Default)]
struct GapFinder(Option<(Value, u64)>);

impl GapFinder {
    /// Each node numbers its own lines, so only those of one connection can be compared.
    fn dropped_before(&mut self, line: &Map<String, Value>) -> u64 {
        let address = line.get("address").cloned().unwrap_or_default();
        let seq = line.get("seq").and_then(Value::as_u64).unwrap_or(0);
        match self.0.replace((address.clone(), seq)) {
            Some((last_address, last)) if last_address == address => seq.saturating_sub(last + 1),
            _ => 0,
        }
    }
}

/// The time, the address, the direction and the packet, and then all else as `name=value`.
fn for_people(mut line: Map<String, Value>) -> String {
    let mut take = |name| match line.shift_remove(name) {
        Some(Value::String(text)) => Some(text),
        _ => None,
    };
    let _number = take("seq");
    let what = take("packet").or_else(|| take("event"));
    let [time, address, direction, what] = [take("time"), take("address"), take("direction"), what]
        .map(|it| it.unwrap_or_else(|| "-".into()));
    let mut text = format!("{time} {address} {direction:3} {what}");
    for (name, value) in line {
        let _ = write!(text, " {name}={value}");
    }
    text
}
