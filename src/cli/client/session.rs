//! `caddis session`: inspects, rewinds and ends sessions.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::connector::ConnectOptions;
use super::output::TableRow;
use super::request::{ListItem, RequestClient, put_some, with_requester};
use super::{Error, Result, parse_filter, parse_position, parse_qos};
use crate::mqtt::QoS;

#[derive(clap::Args)]
#[command(after_help = "These commands are for admins.

Examples:
  caddis session list
  caddis session get billing
  caddis session seek billing 'orders/#' 2h")]
pub(in crate::cli) struct Args {
    #[command(subcommand)]
    command: SessionCommand,
    #[command(flatten)]
    options: ConnectOptions,
}

#[derive(clap::Subcommand)]
enum SessionCommand {
    /// List sessions, connected or not
    #[command(
        after_help = "Example:\n  caddis session list --json | jq '.sessions[] | select(.backlog > 0)'"
    )]
    List {
        /// Only those with this in their client id or user name, in any case
        #[arg(long, value_name = "TEXT")]
        search: Option<String>,
        /// Only those that are connected
        #[arg(long)]
        online: bool,
        /// Only those that are not
        #[arg(long, conflicts_with = "online")]
        offline: bool,
    },
    /// Show a session with its subscriptions
    #[command(after_help = "Example:\n  caddis session get billing")]
    Get {
        /// The session's client id
        client: String,
    },
    /// Move a subscription's cursor, so that the client receives everything from there on
    #[command(
        after_help = "Example:\n  caddis session seek billing 'orders/#' 2026-12-25T10:00:00Z"
    )]
    Seek {
        /// The session's client id
        client: String,
        /// The subscription, which is created if need be
        #[arg(value_parser = parse_filter)]
        filter: String,
        /// earliest, latest, an offset, a time (2026-12-25T10:00:00Z), an age (15m) or last-50
        #[arg(value_parser = parse_position)]
        from: String,
        /// The subscription's QoS
        #[arg(short, long, default_value = "1", value_parser = parse_qos)]
        qos: QoS,
    },
    /// Disconnect a client, and keep its session
    #[command(after_help = "Example:\n  caddis session disconnect sensor-7")]
    Disconnect {
        /// The session's client id
        client: String,
    },
    /// Disconnect a client and discard its session
    #[command(after_help = "Example:\n  caddis session delete old-sensor")]
    Delete {
        /// The session's client id
        client: String,
    },
}

pub(super) async fn run(Args { command, options }: Args) -> Result {
    with_requester(&options, async |requester| match command {
        SessionCommand::List {
            search,
            online,
            offline,
        } => {
            let list = requester.list::<SessionRow>("session/list", "sessions", |fields| {
                put_some(fields, "search", search.as_ref());
                put_some(fields, "online", (online || offline).then_some(online));
            });
            list.await
        }
        SessionCommand::Disconnect { client } => disconnect(requester, &client).await,
        SessionCommand::Get { client } => get(requester, &client).await,
        SessionCommand::Seek {
            client,
            filter,
            from,
            qos,
        } => {
            let request = requester.ask::<IgnoredAny>("session/seek", |fields| {
                fields
                    .put("clientId", &client)
                    .put("filter", &filter)
                    .put("from", &from)
                    .put("qos", qos as u8);
            });
            request.await?;
            requester.say(&format!("{client} now reads {filter} from {from}"))
        }
        SessionCommand::Delete { client } => delete(requester, &client).await,
    })
    .await
}

async fn get(requester: &mut RequestClient, client: &str) -> Result {
    #[derive(Deserialize)]
    struct Reply {
        session: SessionRow,
    }
    let Reply { session } = requester
        .ask("session/get", |fields| _ = fields.put("clientId", client))
        .await?;
    requester.show(std::slice::from_ref(&session))?;
    requester.say("")?;
    requester.show(std::slice::from_ref(&session.connection))?;
    requester.say("")?;
    requester.show(&session.subscriptions)?;
    if session.partial {
        requester.say(
            "\nOnly the node that this client is connected to knows all that it has pending.",
        )?;
    }
    Ok(())
}

async fn disconnect(requester: &mut RequestClient, client: &str) -> Result {
    #[derive(Deserialize)]
    struct Reply {
        disconnected: bool,
    }
    let Reply { disconnected } = requester
        .ask("session/disconnect", |fields| {
            _ = fields.put("clientId", client)
        })
        .await?;
    requester.say(&match disconnected {
        true => format!("disconnected {client}"),
        false => format!("{client} is not connected"),
    })
}

async fn delete(requester: &mut RequestClient, client: &str) -> Result {
    #[derive(Deserialize)]
    struct Reply {
        deleted: bool,
    }
    let Reply { deleted } = requester
        .ask("session/delete", |fields| {
            _ = fields.put("clientId", client)
        })
        .await?;
    if !deleted {
        return Err(Error::Failed(format!("there is no session {client:?}")));
    }
    requester.say(&format!("deleted the session of {client}"))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct SessionRow {
    client_id: String,
    online: bool,
    subscriptions: Vec<SubscriptionRow>,
    backlog: u64,
    dropped: u64,
    #[serde(default)]
    partial: bool,
    #[serde(flatten)]
    connection: ConnectionRow,
}

/// A session's open connection, or else its last one. `session/list` has only the user.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ConnectionRow {
    user: Option<Value>,
    address: Option<Value>,
    protocol: Option<Value>,
    keepalive: Option<Value>,
    #[serde(alias = "disconnectedAt")]
    connected_at: Option<Value>,
    received: Option<Value>,
    sent: Option<Value>,
}

impl TableRow for ConnectionRow {
    const TITLES: &[&str] = &[
        "USER",
        "ADDRESS",
        "MQTT",
        "KEEPALIVE",
        "SINCE",
        "RECEIVED",
        "SENT",
    ];

    fn cells(&self) -> Vec<String> {
        let values = [
            &self.user,
            &self.address,
            &self.protocol,
            &self.keepalive,
            &self.connected_at,
            &self.received,
            &self.sent,
        ];
        Vec::from(values.map(|value| match value {
            None => "-".into(),
            Some(Value::String(text)) => text.clone(),
            Some(number) => number.to_string(),
        }))
    }
}

impl TableRow for SessionRow {
    const TITLES: &[&str] = &["CLIENT", "STATE", "SUBSCRIPTIONS", "BACKLOG", "DROPPED"];

    fn cells(&self) -> Vec<String> {
        let count = |number: u64| match self.partial {
            true => "?".into(),
            false => number.to_string(),
        };
        vec![
            self.client_id.clone(),
            if self.online { "online" } else { "offline" }.into(),
            self.subscriptions.len().to_string(),
            count(self.backlog),
            count(self.dropped),
        ]
    }
}

impl ListItem for SessionRow {
    fn position(&self) -> String {
        self.client_id.clone()
    }
}

#[derive(Deserialize)]
struct SubscriptionRow {
    filter: String,
    qos: u8,
    cursor: Option<u64>,
    /// `session/list` leaves this and `lag` out.
    pending: Option<u64>,
    lag: Option<u64>,
}

impl TableRow for SubscriptionRow {
    const TITLES: &[&str] = &["FILTER", "QOS", "CURSOR", "PENDING", "LAG"];

    fn cells(&self) -> Vec<String> {
        let cell =
            |number: Option<u64>, unit| number.map_or("-".into(), |it| format!("{it}{unit}"));
        vec![
            self.filter.clone(),
            self.qos.to_string(),
            cell(self.cursor, ""),
            cell(self.pending, ""),
            cell(self.lag, "s"),
        ]
    }
}
