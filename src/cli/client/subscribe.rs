//! `caddis sub`: prints messages as they arrive, or hands them to a command.

use std::io::{self, IsTerminal};
use std::pin::pin;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::connection::{ClientConnection, ClientEvent, ReceivedMessage};
use super::connector::{ConnectOptions, Connector};
use super::exec::Worker;
use super::request::put_some;
use super::{Error, Result, output, parse_filter, parse_position, parse_qos, stop_signal};
use crate::mqtt::{QoS, properties};
use crate::store::Object;

/// How long after a signal a reader that takes no output can delay the exit.
const STOP_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(
    after_help = "Each line has the offset, time, topic and payload. Only a replay knows offsets: without --from, \
a line starts with - and the time of arrival.

Examples:
  caddis sub 'sensor/#'                            # retained messages, then new ones
  caddis sub 'sensor/+/temp' --from 15m            # the last quarter of an hour, then new ones
  caddis sub '$kv/config' --from earliest --json   # every version of a key
  caddis sub 'jobs/#' --from earliest --durable -i worker   # goes on where it last stopped
  caddis sub '$share/billing/orders/#' --exec ./bill.sh     # a worker in a group"
)]
pub(in crate::cli) struct Args {
    /// A topic, or a filter with + and #
    #[arg(value_parser = parse_filter)]
    filter: String,
    /// Replay from: earliest, latest, an offset, a time (2026-12-25T10:00:00Z), an age (15m) or last-50
    #[arg(short, long, value_name = "POS", value_parser = parse_position)]
    from: Option<String>,
    /// Exit after this many messages
    #[arg(short = 'n', long, value_name = "N")]
    count: Option<u64>,
    /// The highest QoS to receive at
    #[arg(short, long, default_value = "1", value_parser = parse_qos)]
    qos: QoS,
    /// Keep the session after exit, so that the next run misses nothing
    #[arg(long, requires = "client_id")]
    durable: bool,
    /// Print only payloads
    #[arg(long, conflicts_with = "json")]
    raw: bool,
    /// Run this shell command for each message, with the payload on its standard input and CADDIS_TOPIC,
    /// CADDIS_OFFSET and CADDIS_TIME set. If it fails, exit with 1 and leave the message unacknowledged
    #[arg(long, value_name = "COMMAND", conflicts_with_all = ["raw", "json"])]
    exec: Option<String>,
    #[command(flatten)]
    options: ConnectOptions,
}

pub(super) async fn run(args: Args) -> Result {
    let connector = Connector::new(&args.options)?;
    if let Some(script) = &args.exec {
        // With one message at a time, a group's other members get the rest.
        let mut connection =
            ClientConnection::connect_with_window(&connector, args.durable, 1).await?;
        connection.subscribe(&args.filter, args.qos, args.from.as_deref());
        let worker = Worker {
            script,
            is_stamped: args.from.is_some()
                || args.filter.starts_with("$share/")
                || is_replay_filter(&args.filter),
            count: args.count.unwrap_or(u64::MAX),
        };
        return worker.run(connection).await;
    }
    let connection = ClientConnection::connect(&connector, args.durable).await?;
    let stop = stop_signal()?;
    let overdue = async {
        stop.await;
        tokio::time::sleep(STOP_TIMEOUT).await;
    };
    tokio::select! {
        outcome = print_messages(connection, &args) => outcome,
        () = overdue => Ok(()),
    }
}

async fn print_messages(mut connection: ClientConnection, args: &Args) -> Result {
    let printer = Printer {
        is_replay: args.from.is_some() || is_replay_filter(&args.filter),
        is_terminal: io::stdout().is_terminal(),
        style: match (args.options.json, args.raw) {
            (true, _) => Style::Json,
            (_, true) => Style::Payload,
            _ => Style::Line,
        },
    };
    let mut stop = pin!(stop_signal()?);
    connection.subscribe(&args.filter, args.qos, args.from.as_deref());
    let mut remaining = args.count.unwrap_or(u64::MAX);
    let mut is_subscribed = false;
    let mut printed = Vec::new();
    while remaining > 0 || !is_subscribed {
        let event = match connection.next_received() {
            Ok(Some(event)) => event,
            idle_or_failed => {
                // Waiting sends the acknowledgements, so what they acknowledge is printed first.
                output::write_while_connected(std::mem::take(&mut printed), &mut connection)
                    .await?;
                idle_or_failed?;
                tokio::select! {
                    event = connection.next() => event?,
                    () = &mut stop => break,
                }
            }
        };
        match event {
            ClientEvent::Message(message) => {
                printer.print(&message, &mut printed);
                remaining = remaining.saturating_sub(1);
                is_subscribed = true;
            }
            ClientEvent::Subscribed => is_subscribed = true,
            ClientEvent::Refused(_, why) => {
                output::write_while_connected(printed, &mut connection).await?;
                return Err(Error::Failed(format!(
                    "the broker refused the subscription: {why}"
                )));
            }
            _ => {}
        }
    }
    output::write_while_connected(printed, &mut connection).await?;
    connection.disconnect().await;
    Ok(())
}

fn is_replay_filter(filter: &str) -> bool {
    let shared = filter
        .strip_prefix("$share/")
        .and_then(|rest| rest.split_once('/'));
    shared
        .map_or(filter, |(_group, inner)| inner)
        .starts_with("$replay/")
}

enum Style {
    Line,
    Payload,
    Json,
}

struct Printer {
    style: Style,
    /// Whether this is a replay. Otherwise a publisher could have forged a replay's properties.
    is_replay: bool,
    is_terminal: bool,
}

impl Printer {
    fn print(&self, message: &ReceivedMessage, out: &mut Vec<u8>) {
        let property =
            |name| properties::user_property(&message.properties, name).filter(|_| self.is_replay);
        let offset = property("replay-offset").and_then(|text| text.parse::<u64>().ok());
        let time = property("replay-time")
            .map_or_else(|| format!("{:.3}", jiff::Timestamp::now()), str::to_owned);
        let has_gap = property("replay-gap") == Some("true");
        let offset_text = offset.map_or("-".into(), |offset| offset.to_string());
        let line = match self.style {
            Style::Line => [
                format!("{offset_text} {time} {} ", message.topic).as_bytes(),
                &message.payload,
            ]
            .concat(),
            Style::Payload => message.payload.clone(),
            Style::Json => to_json(message, offset, &time, has_gap),
        };
        if has_gap {
            output::warn(&format!(
                "history may have lost messages before offset {offset_text}"
            ));
        }
        out.extend(if self.is_terminal {
            output::escape(&line).into_bytes()
        } else {
            line
        });
        out.push(b'\n');
    }
}

/// A message as `history/read` gives it, with `retain` and `gap` where they are true.
fn to_json(message: &ReceivedMessage, offset: Option<u64>, time: &str, has_gap: bool) -> Vec<u8> {
    Object::with(|object| {
        put_some(object, "offset", offset);
        object
            .put("time", time)
            .put("topic", &message.topic)
            .put("qos", message.qos as u8);
        match str::from_utf8(&message.payload) {
            Ok(text) => object.put("payload", text),
            Err(_) => object.put("payloadBase64", BASE64_STANDARD.encode(&message.payload)),
        };
        put_some(object, "retain", message.retain.then_some(true));
        put_some(object, "gap", has_gap.then_some(true));
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn print(printer: &Printer) -> String {
        let mut message = ReceivedMessage {
            topic: "t".into(),
            qos: QoS::AtMostOnce,
            retain: false,
            properties: Vec::new(),
            payload: b"\x1B[2J\n".into(),
        };
        properties::put_user_property(&mut message.properties, "replay-offset", "7");
        let mut out = Vec::new();
        printer.print(&message, &mut out);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn a_payload_is_escaped_on_a_terminal_and_intact_in_a_pipe() {
        let printer = |is_terminal| Printer {
            style: Style::Payload,
            is_replay: false,
            is_terminal,
        };
        assert_eq!(print(&printer(true)), "\\u001b[2J\\n\n");
        assert_eq!(print(&printer(false)), "\x1B[2J\n\n");
    }

    #[test]
    fn only_a_replay_is_believed_about_offsets() {
        let printer = |is_replay| Printer {
            style: Style::Line,
            is_replay,
            is_terminal: false,
        };
        assert!(print(&printer(true)).starts_with("7 "));
        assert!(print(&printer(false)).starts_with("- "));
    }
}
