//! `caddis request`, and the request client that the other commands are built on.

use std::collections::HashMap;
use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::connection::{ClientConnection, ClientEvent};
use super::connector::{ConnectOptions, Connector};
use super::output::{self, TablePrinter, TableRow};
use super::{Error, Result, parse_topic, text_argument};
use crate::api::{self, Action};
use crate::mqtt::{Publish, QoS, Reason, properties, topic};
use crate::store::Object;

/// How long a reply may take, beyond any wait that the request asks for.
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
#[command(after_help = help())]
pub(in crate::cli) struct Args {
    /// What to ask for, such as kv/add
    #[arg(value_parser = parse_topic)]
    op: String,
    /// The request's fields as a JSON object, or - to read them from standard input
    #[arg(value_name = "JSON", default_value = "{}")]
    fields: String,
    #[command(flatten)]
    options: ConnectOptions,
}

fn help() -> String {
    let ops: String = api::OPS
        .iter()
        .map(|op| {
            format!("  {:20}{}", op.name, op.fields().join(", "))
                .trim_end()
                .to_owned()
                + "\n"
        })
        .collect();
    format!(
        r#"Ops and their fields:
{ops}
Examples:
  caddis request history/info
  caddis request kv/add '{{"key":"visits","by":1}}'
  caddis request txn - < transaction.json"#
    )
}

pub(super) async fn run(args: Args) -> Result {
    let fields = text_argument(args.fields)?;
    with_requester(&args.options, async |requester| {
        let reply = requester
            .send(&args.op, fields.trim_start_matches('\u{FEFF}').as_bytes())
            .await?;
        if requester.prints_json {
            return Ok(());
        }
        // JSON may hold what a `Value` cannot, such as half a surrogate pair.
        let indented = serde_json::from_str::<serde_json::Value>(&reply)
            .map_or(reply, |value| format!("{value:#}"));
        indented.lines().try_for_each(output::line)
    })
    .await
}

/// Connects, does the work, and disconnects whatever came of it.
pub(super) async fn with_requester(
    options: &ConnectOptions,
    work: impl AsyncFnOnce(&mut RequestClient) -> Result,
) -> Result {
    let mut requester = RequestClient::open(&Connector::new(options)?, options.json).await?;
    let outcome = work(&mut requester).await;
    if !matches!(outcome, Err(Error::Unreachable(_))) {
        requester.connection.disconnect().await;
    }
    outcome
}

/// Sends one request at a time. With `--json` it prints each reply, and nothing for people.
pub(super) struct RequestClient {
    pub connection: ClientConnection,
    reply_topic: String,
    /// The correlation data, which tells our replies from others on the same reply topic.
    correlation: String,
    prints_json: bool,
    /// Whether a reply has come, which shows that the ACL lets them through.
    has_had_reply: bool,
}

impl RequestClient {
    pub(super) async fn open(connector: &Connector, prints_json: bool) -> Result<Self> {
        let reply_topic = connector.reply_topic.clone();
        topic::validate_name(&reply_topic)
            .map_err(|why| Error::Usage(format!("this client id needs a --reply-topic: {why}")))?;
        let mut connection = ClientConnection::connect(connector, false).await?;
        connection.subscribe(&reply_topic, QoS::AtLeastOnce, None);
        Ok(Self {
            connection,
            reply_topic,
            correlation: connector.client_id.clone(),
            prints_json,
            has_had_reply: false,
        })
    }

    /// Sends a request, and reads the reply as a `T`. A reply that reports failure is an error.
    pub(super) async fn ask<T: DeserializeOwned>(
        &mut self,
        op: &str,
        fill: impl FnOnce(&mut Object),
    ) -> Result<T> {
        read(&self.send(op, &Object::with(fill)).await?)
    }

    /// Prints every page of a list, whose items are in the reply's `member`.
    pub(super) async fn list<T: ListItem>(
        &mut self,
        op: &str,
        member: &str,
        fill: impl Fn(&mut Object),
    ) -> Result {
        let mut table = TablePrinter::default();
        let mut after = None;
        loop {
            let fill_page = |fields: &mut Object| {
                fill(fields);
                put_some(fields, "after", after);
            };
            let reply: HashMap<String, Box<RawValue>> = self.ask(op, fill_page).await?;
            let source = |name| reply.get(name).map_or("", |value| value.get());
            let items: Vec<T> = read(source(member))?;
            self.show_page(&mut table, &items).await?;
            after = items.last().map(T::position);
            if after.is_none() || source("more") != "true" {
                return Ok(());
            }
        }
    }

    pub(super) async fn show_page(
        &mut self,
        table: &mut TablePrinter,
        rows: &[impl TableRow],
    ) -> Result {
        if self.prints_json {
            return Ok(());
        }
        output::write_while_connected(table.render(rows).into(), &mut self.connection).await
    }

    /// The offset at which `latest`, an age or a count lies at this moment.
    pub(super) async fn locate(&mut self, filter: &str, position: &str) -> Result<u64> {
        #[derive(Deserialize)]
        struct Located {
            next: u64,
            end: Option<u64>,
        }
        let request = Object::with(|fields| {
            fields
                .put("filter", filter)
                .put("from", "latest")
                .put("to", position);
        });
        let Located { next, end } = read(&String::from_utf8_lossy(
            &self.exchange("history/read", &request).await?,
        ))?;
        Ok(end.unwrap_or(next))
    }

    pub(super) fn show(&self, rows: &[impl TableRow]) -> Result {
        if self.prints_json {
            Ok(())
        } else {
            TablePrinter::default().print(rows)
        }
    }

    pub(super) fn say(&self, text: &str) -> Result {
        if self.prints_json {
            Ok(())
        } else {
            output::line(text)
        }
    }

    /// Runs `work` without printing its replies, for requests that only prepare the real one.
    pub(super) async fn quietly<T>(&mut self, work: impl AsyncFnOnce(&mut Self) -> T) -> T {
        let prints_json = std::mem::take(&mut self.prints_json);
        let outcome = work(self).await;
        self.prints_json = prints_json;
        outcome
    }

    async fn send(&mut self, op: &str, fields: &[u8]) -> Result<String> {
        let reply = self.send_patiently(op, fields).await?;
        if self.prints_json {
            let line = output::escape(&reply) + "\n";
            output::write_while_connected(line.into(), &mut self.connection).await?;
        }
        check(&reply)?;
        Ok(String::from_utf8_lossy(&reply).into_owned())
    }

    /// Sends a request, and returns its reply unread and unprinted, unless it reports failure.
    pub(super) async fn exchange(&mut self, op: &str, fields: &[u8]) -> Result<Vec<u8>> {
        let reply = self.send_patiently(op, fields).await?;
        check(&reply).map(|()| reply)
    }

    /// Work on history or on retained messages takes as long as they are large. So it has no time
    /// limit, once a quick request has shown that replies come.
    async fn send_patiently(&mut self, op: &str, fields: &[u8]) -> Result<Vec<u8>> {
        let max_wait = match api::Request::parse(op, fields).action {
            Ok(Action::Wait { timeout, .. }) => REPLY_TIMEOUT + Duration::from_millis(timeout),
            Ok(_) if op.starts_with("history/") || op.starts_with("retained/") => {
                if !self.has_had_reply {
                    self.send_within("session/get", b"", REPLY_TIMEOUT).await?;
                }
                Duration::MAX
            }
            _ => REPLY_TIMEOUT,
        };
        self.send_within(op, fields, max_wait).await
    }

    async fn send_within(
        &mut self,
        op: &str,
        fields: &[u8],
        max_wait: Duration,
    ) -> Result<Vec<u8>> {
        let topic = format!("{}{op}", api::REQUEST_PREFIX);
        topic::validate_name(&topic).map_err(|why| Error::Usage(format!("bad op: {why}")))?;
        let mut properties = Vec::new();
        properties::put_response_topic(&mut properties, &self.reply_topic);
        properties::put_correlation_data(&mut properties, self.correlation.as_bytes());
        self.connection.publish(Publish {
            topic: &topic,
            qos: QoS::AtLeastOnce,
            properties: properties.into(),
            payload: fields,
            ..Publish::default()
        })?;
        let Ok(reply) = tokio::time::timeout(max_wait, self.reply()).await else {
            return Err(Error::Failed(format!(
                "no reply in {max_wait:?}, though the request may have run; {}",
                self.advice()
            )));
        };
        self.has_had_reply = true;
        reply
    }

    async fn reply(&mut self) -> Result<Vec<u8>> {
        loop {
            match self.connection.next().await? {
                ClientEvent::Message(message)
                    if properties::correlation_data(&message.properties)
                        == Some(self.correlation.as_bytes()) =>
                {
                    return Ok(message.payload);
                }
                ClientEvent::Refused(Reason::NOT_AUTHORIZED, why) => {
                    return Err(Error::Failed(format!("{why}; {}", self.advice())));
                }
                ClientEvent::Refused(_, why) => return Err(Error::Failed(why)),
                _ => {}
            }
        }
    }

    fn advice(&self) -> String {
        format!(
            "the ACL must let you read and write the reply topic, {:?} (see --reply-topic)",
            self.reply_topic
        )
    }
}

/// An item of a list.
pub(super) trait ListItem: TableRow + DeserializeOwned {
    /// The `after` that continues the list behind this item.
    fn position(&self) -> String;
}

/// Adds a field only if it was given.
pub(super) fn put_some(
    fields: &mut Object,
    name: &'static str,
    value: Option<impl serde::Serialize>,
) {
    if let Some(value) = value {
        fields.put(name, value);
    }
}

#[derive(Deserialize)]
struct ReplyStatus {
    error: Option<ReplyError>,
}

#[derive(Deserialize)]
struct ReplyError {
    code: String,
    message: String,
}

/// Turns a reply that reports failure into an error.
fn check(reply: &[u8]) -> Result {
    if reply.starts_with(br#"{"ok":true"#) {
        return Ok(());
    }
    match read::<ReplyStatus>(&String::from_utf8_lossy(reply))?.error {
        Some(ReplyError { code, message }) => Err(Error::Failed(format!("{code}: {message}"))),
        None => Ok(()),
    }
}

fn read<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json)
        .map_err(|error| Error::Failed(format!("cannot read the broker's reply: {error}")))
}
