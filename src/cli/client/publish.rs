//! `caddis pub`: publishes messages.

use std::ffi::OsString;
use std::io::{self, BufRead, Read};
use std::os::unix::ffi::OsStringExt;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::IgnoredAny;
use tokio::sync::mpsc;

use super::connection::{ClientConnection, ClientEvent};
use super::connector::{ConnectOptions, Connector};
use super::request::{RequestClient, with_requester};
use super::{Error, Result, input_failed, parse_qos, parse_topic, read_standard_input};
use crate::mqtt::{MAX_PACKET_SIZE, Publish, QoS};

/// How many lines may be read ahead of the connection.
const READ_AHEAD: usize = 256;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  caddis pub sensor/1/temp 21.5
  caddis pub --retain config/logo < logo.png
  caddis pub --retain config/logo ''      # clears the retained message
  tail -f app.log | caddis pub --lines logs/app")]
pub(in crate::cli) struct Args {
    /// Where to publish
    #[arg(value_parser = parse_topic)]
    topic: String,
    /// The payload [default: all of standard input]
    #[arg(allow_negative_numbers = true)]
    message: Option<OsString>,
    /// At 1 or 2, success means that the broker has the message on disk
    #[arg(short, long, default_value = "1", value_parser = parse_qos)]
    qos: QoS,
    /// Keep the message for later subscribers
    #[arg(short, long)]
    retain: bool,
    /// Publish each line of standard input that is not empty
    #[arg(short, long, conflicts_with = "message")]
    lines: bool,
    #[command(flatten)]
    options: ConnectOptions,
}

type Payloads = mpsc::Receiver<Result<Vec<u8>>>;

pub(super) async fn run(mut args: Args) -> Result {
    let message = args.message.take();
    if args.options.json {
        return with_requester(&args.options, async |requester| {
            by_request(requester, &args, payloads(message, args.lines)).await
        })
        .await;
    }
    let mut connection = ClientConnection::connect(&Connector::new(&args.options)?, false).await?;
    let mut payloads = payloads(message, args.lines);
    let mut has_input = true;
    while has_input || !connection.is_settled() {
        tokio::select! {
            biased;
            payload = payloads.recv(), if has_input && connection.has_room() => match payload {
                Some(payload) => connection.publish(Publish {
                    topic: &args.topic,
                    qos: args.qos,
                    retain: args.retain,
                    payload: &payload?,
                    ..Publish::default()
                })?,
                None => has_input = false,
            },
            event = connection.next() => if let ClientEvent::Refused(_, why) = event? {
                return Err(Error::Failed(format!("the broker refused the message: {why}")));
            },
        }
    }
    connection.disconnect().await;
    Ok(())
}

/// Publishes through the `publish` op, as only its reply has the offset.
async fn by_request(requester: &mut RequestClient, args: &Args, mut payloads: Payloads) -> Result {
    loop {
        let payload = tokio::select! {
            payload = payloads.recv() => payload,
            event = requester.connection.next() => {
                event?;
                continue;
            }
        };
        let Some(payload) = payload.transpose()? else {
            return Ok(());
        };
        let request = requester.ask::<IgnoredAny>("publish", |fields| {
            fields
                .put("topic", &args.topic)
                .put("qos", args.qos as u8)
                .put("retain", args.retain);
            fields.put("payloadBase64", BASE64_STANDARD.encode(payload));
        });
        request.await?;
    }
}

/// Reads on a thread of its own, so that the connection stays alive while standard input is quiet.
fn payloads(message: Option<OsString>, by_lines: bool) -> Payloads {
    let (sender, receiver) = mpsc::channel(READ_AHEAD);
    std::thread::spawn(move || {
        if by_lines {
            let mut input = io::stdin().lock();
            std::iter::from_fn(|| read_line(&mut input).transpose())
                .try_for_each(|line| sender.blocking_send(line))
        } else {
            sender.blocking_send(
                message.map_or_else(read_standard_input, |message| Ok(message.into_vec())),
            )
        }
    });
    receiver
}

/// The next line that is not empty, without its line ending or a byte order mark.
fn read_line(input: &mut impl BufRead) -> Result<Option<Vec<u8>>> {
    let mut line = Vec::new();
    while input
        .take(MAX_PACKET_SIZE as u64 + 1)
        .read_until(b'\n', &mut line)
        .map_err(input_failed)?
        > 0
    {
        let text = line.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&line);
        let text = text.strip_suffix(b"\n").unwrap_or(text);
        let text = text.strip_suffix(b"\r").unwrap_or(text);
        if !text.is_empty() {
            return Ok(Some(text.to_owned()));
        }
        line.clear();
    }
    Ok(None)
}
