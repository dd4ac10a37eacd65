//! The `session/*` ops, and `client/events`.

use std::net::SocketAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::values::{
    FilterText, LooseText, PageLimit, PositionText, QosLevel, ShortText, paging, qos,
};
use super::{Action, Deleted, Done, OpRequest};
use crate::log::Offset;
use crate::mqtt::QoS;
use crate::store::{Encoded, Paging, Result, WallTime};

/// An op on sessions. A `client_id` of `None` means the caller's own session.
#[derive(Debug)]
pub enum SessionOp {
    Get {
        client_id: Option<String>,
    },
    List(SessionQuery),
    Seek {
        client_id: Option<String>,
        filter: String,
        from: String,
        qos: QoS,
    },
    Disconnect {
        client_id: String,
    },
    Delete {
        client_id: String,
    },
    Events {
        client_id: String,
    },
}

#[derive(Debug)]
pub struct SessionQuery {
    /// A part of the client id or of the user's name, in lower case.
    pub search: Option<String>,
    pub online: Option<bool>,
    pub paging: Paging,
}

/// Describes a session, its connection and what it has pending. Another's takes an admin.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct GetSession {
    /// By default it is the caller's.
    client_id: Option<LooseText>,
}

#[derive(Serialize, JsonSchema)]
pub struct SessionReply<'a> {
    pub session: SessionDetails<'a>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Session")]
#[serde(rename_all = "camelCase")]
pub struct SessionJson<'a> {
    pub client_id: &'a str,
    pub user: Option<&'a str>,
    pub online: bool,
    pub subscriptions: Vec<SubscriptionJson<'a>>,
    pub backlog: u64,
    pub dropped: u64,
    /// It is true if the session is connected to another node and is not durable. Only that node
    /// knows all of its `backlog`, `dropped`, `pending` and `lag`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub partial: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Subscription")]
pub struct SubscriptionJson<'a> {
    pub filter: &'a str,
    pub qos: u8,
    /// It is null for a plain subscription.
    pub cursor: Option<Offset>,
    /// Only `session/get` has these.
    #[serde(flatten)]
    pub owed: Option<PendingJson>,
}

#[derive(Clone, Copy, Serialize, JsonSchema)]
pub struct PendingJson {
    /// The matching messages that are yet to be acknowledged. Above 100,000 it is an estimate.
    pub pending: u64,
    /// The age of the oldest in seconds, or 0.
    pub lag: u64,
}

/// A session with its open or last connection, whose fields are null if that is not remembered.
#[derive(Serialize, JsonSchema)]
pub struct SessionDetails<'a> {
    #[serde(flatten)]
    pub session: SessionJson<'a>,
    #[serde(flatten)]
    pub since: ConnectionTime,
    pub address: Option<SocketAddr>,
    pub protocol: Option<&'a str>,
    pub keepalive: Option<u16>,
    pub received: Option<u64>,
    pub sent: Option<u64>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum ConnectionTime {
    ConnectedAt(Option<WallTime>),
    DisconnectedAt(Option<WallTime>),
}

impl OpRequest for GetSession {
    type Reply = SessionReply<'static>;

    fn action(self) -> Result<Action> {
        let client_id = self.client_id.map(String::from);
        Ok(Action::Session(SessionOp::Get { client_id }))
    }
}

/// Lists sessions in the order of their client ids.
#[derive(Deserialize, JsonSchema)]
pub(super) struct ListSessions {
    /// Any part of the client id or of the user's name, in any case.
    search: Option<ShortText<1024>>,
    online: Option<bool>,
    /// The last client id of the page before.
    after: Option<ShortText>,
    limit: Option<PageLimit>,
}

#[derive(Serialize, JsonSchema)]
pub struct SessionPage<'a> {
    pub sessions: Encoded<'a, Vec<SessionJson<'a>>>,
    pub more: bool,
}

impl OpRequest for ListSessions {
    type Reply = SessionPage<'static>;

    fn action(self) -> Result<Action> {
        let lower = |ShortText(text)| text.chars().flat_map(char::to_lowercase).collect();
        Ok(Action::Session(SessionOp::List(SessionQuery {
            search: self.search.map(lower),
            online: self.online,
            paging: paging(self.after, self.limit),
        })))
    }
}

/// Moves a subscription or a group to a position. A subscription that is missing is created.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct SeekSession {
    /// By default it is the caller's.
    client_id: Option<LooseText>,
    filter: FilterText,
    from: PositionText,
    qos: Option<QosLevel>,
}

impl OpRequest for SeekSession {
    type Reply = Done;

    fn action(self) -> Result<Action> {
        Ok(Action::Session(SessionOp::Seek {
            client_id: self.client_id.map(String::from),
            filter: self.filter.0,
            from: self.from.text,
            qos: qos(self.qos),
        }))
    }
}

/// Closes a client's connection. Its session stays.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct DisconnectSession {
    client_id: LooseText,
}

#[derive(Serialize, JsonSchema)]
pub struct Disconnected {
    pub disconnected: bool,
}

impl OpRequest for DisconnectSession {
    type Reply = Disconnected;

    fn action(self) -> Result<Action> {
        let client_id = self.client_id.0;
        Ok(Action::Session(SessionOp::Disconnect { client_id }))
    }
}

/// Disconnects a client, and ends its session.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct DeleteSession {
    client_id: LooseText,
}

impl OpRequest for DeleteSession {
    type Reply = Deleted;

    fn action(self) -> Result<Action> {
        let client_id = self.client_id.0;
        Ok(Action::Session(SessionOp::Delete { client_id }))
    }
}

/// Lists a client's recent connections and refusals, newest first.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct ListClientEvents {
    client_id: LooseText,
}

#[derive(Serialize, JsonSchema)]
pub struct ClientEventList<'a> {
    pub events: Vec<ClientEventJson<'a>>,
    /// It is true if a node of the cluster did not answer in time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub partial: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ClientEvent")]
pub struct ClientEventJson<'a> {
    pub time: WallTime,
    #[schemars(extend("enum" = ["connected", "disconnected", "refused"]))]
    pub event: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<&'a str>,
    /// The topic or the filter that was refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topic: Option<&'a str>,
    pub address: Option<SocketAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<&'a str>,
}

impl OpRequest for ListClientEvents {
    type Reply = ClientEventList<'static>;

    fn action(self) -> Result<Action> {
        let client_id = self.client_id.0;
        Ok(Action::Session(SessionOp::Events { client_id }))
    }
}
