//! `caddis kv`: reads, writes and waits for keys.

use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::connector::ConnectOptions;
use super::output::{self, TableRow};
use super::request::{ListItem, RequestClient, put_some, with_requester};
use super::{Error, Result, parse_json, parse_seconds, text_argument};

/// The longest that the broker lets one request wait.
const MAX_WAIT_SECONDS: f64 = 3600.0;

#[derive(clap::Args)]
#[command(after_help = r#"Examples:
  caddis kv set config/limits '{"rate":100}'
  caddis kv set config/mode --text eco
  caddis kv set leader '"me"' --if-version 0 --expire 10
  caddis kv wait config/limits
  caddis kv list config/"#)]
pub(in crate::cli) struct Args {
    #[command(subcommand)]
    command: KvCommand,
    #[command(flatten)]
    options: ConnectOptions,
}

#[derive(clap::Subcommand)]
enum KvCommand {
    /// Show a key. Fails if it does not exist
    #[command(after_help = "Example:\n  caddis kv get config/limits --json | jq .value")]
    Get { key: String },
    /// Write a key
    #[command(
        after_help = "Examples:\n  caddis kv set limit 100 --if-version 4\n  caddis kv set config - < config.json"
    )]
    Set {
        key: String,
        /// Any JSON, or - to read it from standard input
        #[arg(allow_negative_numbers = true)]
        value: String,
        /// Store the value as a string, without reading it as JSON
        #[arg(short, long)]
        text: bool,
        /// Write only if the key is at this version. 0 means that it does not exist
        #[arg(long, value_name = "N")]
        if_version: Option<u64>,
        /// Delete the key this long after the write
        #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
        expire: Option<f64>,
    },
    /// Delete a key
    #[command(after_help = "Example:\n  caddis kv delete leader --if-version 7")]
    Delete {
        key: String,
        /// Delete only if the key is at this version
        #[arg(long, value_name = "N")]
        if_version: Option<u64>,
    },
    /// List keys in order
    #[command(after_help = "Example:\n  caddis kv list config/")]
    List {
        /// Only keys that start with this
        prefix: Option<String>,
    },
    /// Wait for a key to change, and show it
    #[command(after_help = "Example:\n  caddis kv wait config/limits --version 4 --timeout 60")]
    Wait {
        key: String,
        /// Wait for a version greater than this [default: the current one]
        #[arg(long, value_name = "N")]
        version: Option<u64>,
        /// Fail after this long [default: wait for good]
        #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
        timeout: Option<f64>,
    },
}

pub(super) async fn run(Args { command, options }: Args) -> Result {
    match command {
        KvCommand::Get { key } => {
            with_requester(&options, async |requester| {
                let entry = get(requester, &key).await?;
                if entry.value.is_none() {
                    return Err(Error::Failed(format!("there is no key {key:?}")));
                }
                requester.show(&[entry])
            })
            .await
        }
        KvCommand::Set {
            key,
            value,
            text,
            if_version,
            expire,
        } => {
            let value = read_value(value, text)?;
            with_requester(&options, async |requester| {
                let request = requester.ask("kv/set", |fields| {
                    fields.put("key", key).put("value", value);
                    put_some(fields, "ifVersion", if_version);
                    put_some(fields, "expire", expire);
                });
                let entry = Abridged(request.await?);
                requester.show(&[entry])
            })
            .await
        }
        KvCommand::Delete { key, if_version } => {
            with_requester(&options, async |requester| {
                let request = requester.ask("kv/delete", |fields| {
                    put_some(fields.put("key", key), "ifVersion", if_version)
                });
                let entry: KeyRow = request.await?;
                requester.show(&[entry])
            })
            .await
        }
        KvCommand::List { prefix } => {
            with_requester(&options, async |requester| {
                requester
                    .list::<Abridged>("kv/list", "entries", |fields| {
                        put_some(fields, "prefix", prefix.as_ref())
                    })
                    .await
            })
            .await
        }
        KvCommand::Wait {
            key,
            version,
            timeout,
        } => {
            with_requester(&options, async |requester| {
                wait(requester, &key, version, timeout).await
            })
            .await
        }
    }
}

fn read_value(argument: String, is_text: bool) -> Result<Box<RawValue>> {
    let source = text_argument(argument)?;
    let value = if is_text {
        serde_json::value::to_raw_value(&source)
    } else {
        parse_json(&source)
    };
    value.map_err(|why| {
        Error::Usage(format!(
            "the value is not JSON ({why}); use --text to store it as a string"
        ))
    })
}

async fn get(requester: &mut RequestClient, key: &str) -> Result<KeyRow> {
    requester
        .ask("kv/get", |fields| _ = fields.put("key", key))
        .await
}

async fn wait(
    requester: &mut RequestClient,
    key: &str,
    version: Option<u64>,
    timeout: Option<f64>,
) -> Result {
    let version = match version {
        Some(version) => version,
        None => {
            requester
                .quietly(async |requester| get(requester, key).await)
                .await?
                .version
        }
    };
    let mut remaining = timeout.unwrap_or(f64::INFINITY);
    loop {
        let seconds = remaining.min(MAX_WAIT_SECONDS);
        let request = requester.ask("kv/get", |fields| {
            fields
                .put("key", key)
                .put("waitVersion", version)
                .put("waitTimeout", seconds);
        });
        let entry: KeyRow = request.await?;
        if entry.version > version {
            return requester.show(&[entry]);
        }
        remaining -= seconds;
        if remaining <= 0.0 {
            return Err(Error::Failed(format!(
                "timed out: {key:?} is still at version {}",
                entry.version
            )));
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct KeyRow {
    key: String,
    version: u64,
    #[serde(default, deserialize_with = "even_null")]
    value: Option<Box<RawValue>>,
    expires_at: Option<String>,
    owner: Option<String>,
}

/// Reads a value that is present, even if it is `null`.
fn even_null<'de, D: Deserializer<'de>>(
    input: D,
) -> std::result::Result<Option<Box<RawValue>>, D::Error> {
    Box::deserialize(input).map(Some)
}

impl KeyRow {
    fn cells_with(&self, show_value: fn(&str) -> String) -> Vec<String> {
        let lifetime = match (&self.value, &self.owner, &self.expires_at) {
            (None, ..) => "absent".into(),
            (_, Some(owner), _) => format!("held by {owner}"),
            (_, _, Some(time)) => format!("until {time}"),
            _ => "permanent".into(),
        };
        let value = show_value(self.value.as_deref().map_or("", RawValue::get));
        vec![self.key.clone(), self.version.to_string(), lifetime, value]
    }
}

impl TableRow for KeyRow {
    const TITLES: &[&str] = &["KEY", "VERSION", "LIFETIME", "VALUE"];

    fn cells(&self) -> Vec<String> {
        self.cells_with(str::to_owned)
    }
}

/// An entry that is shown with only the start of its value.
#[derive(Deserialize)]
struct Abridged(KeyRow);

impl TableRow for Abridged {
    const TITLES: &[&str] = KeyRow::TITLES;

    fn cells(&self) -> Vec<String> {
        self.0.cells_with(output::excerpt)
    }
}

impl ListItem for Abridged {
    fn position(&self) -> String {
        self.0.key.clone()
    }
}
