//! What the state says while it applies a command.

use std::ops::Range;
use std::sync::Arc;

use super::{
    CallId, Caller, ConnectRequest, ConsumerKey, DeadSource, DisconnectCause, DisconnectReason,
    ErasureJob, Postponement, Refusal, Report, Route, ScriptEnd, SessionKey, SubscriptionOptions,
    View,
};
use crate::api::{Action, LuaOp, Reply};
use crate::auth::Identity;
use crate::log::{Message, Offset};
use crate::mqtt::bridge::Opened;
use crate::mqtt::{AckKind, Reason};
use crate::store::{self, Effect};

/// Whoever acts on what commands do. It is called in the middle of a command, and cannot change it.
pub trait Events {
    /// A message has been published, and the sessions in `route` may want it.
    fn published(&mut self, _: &View<'_>, _route: &Route, _: &Message<'_>) {}

    fn handle(&mut self, _: &View<'_>, _: Event<'_>) {}

    /// Whether the rate limit on diagnostic lines allows one more about a client.
    fn may_log(&mut self, _clock: u64) -> bool {
        false
    }

    /// Whether these messages together would overflow a backlog. It is asked only in `Mode::may_ask`.
    fn would_overflow(&self, _: &View<'_>, _: &[Message<'_>]) -> bool {
        false
    }

    /// The progress of a session that is about to be disconnected. It is asked only in `Mode::may_ask`.
    fn last_report(&mut self, _: &View<'_>, _: SessionKey) -> Option<Report> {
        None
    }
}

/// Nobody listens during recovery.
impl Events for () {}

pub enum Event<'a> {
    Connected {
        session: SessionKey,
        request: &'a ConnectRequest,
        is_resumed: bool,
        /// Whether the connect left anything in the log, which its CONNACK must wait for.
        has_logged: bool,
    },
    ConnectRefused(&'a ConnectRequest, Refusal),
    /// The session is losing its link.
    Disconnecting(SessionKey, DisconnectCause, DisconnectReason<'a>),
    /// A client that waits to be let in has been given more time.
    Postponed(&'a Postponement),
    /// The node with this id has gone, with all its connections and scripts.
    ProposerGone(u64),
    RulesChanged,
    /// The record under this name has been written.
    UserChanged(&'a str),
    UserDeleted(&'a str),
    RoleChanged,
    BarrierPassed(CallId),
    /// A `Command::Expire` is being applied.
    Expiring,
    /// Nobody waits for this change, but a crash before it is on disk would be noticed.
    Urgent,

    /// A PUBLISH or a PUBREL is to be answered.
    Ack {
        session: SessionKey,
        kind: AckKind,
        packet_id: u16,
        reason: Reason,
        why: Option<&'a str>,
    },
    SubAck {
        session: SessionKey,
        packet_id: u16,
        reasons: &'a [Reason],
        why: Option<&'a str>,
    },
    UnsubAck {
        session: SessionKey,
        packet_id: u16,
        reasons: &'a [Reason],
    },
    /// One filter of a SUBSCRIBE has been granted.
    Subscribed {
        session: SessionKey,
        name: &'a Arc<str>,
        sends_retained: bool,
    },
    /// The subscription with this name is owed no more retained messages.
    ScanCancelled(SessionKey, &'a str),

    PublishRefused,
    /// Something was refused to a session. The first field says what, for the broker's log.
    Refused(&'static str, SessionKey, &'a str, &'a str),
    WillRefused {
        client_id: &'a str,
        identity: &'a Identity,
        topic: &'a str,
        why: &'a str,
    },
    /// `whose` is a client id, a group or a topic.
    Dropped {
        whose: &'a Arc<str>,
        cause: DropCause,
        count: u64,
    },
    /// The group or the bridge with this name has given up on a message.
    DeadLetter {
        source: DeadSource,
        name: &'a str,
        offset: Offset,
        topic: &'a str,
        reason: &'a str,
        /// It is false if the message was a dead letter already.
        is_published: bool,
    },
    /// An absent session is past `sessions.max_backlog`, and should be ended for it.
    Overflowed(SessionKey),
    EndingOverflowed(SessionKey),

    ConsumerAdded(ConsumerKey),
    ConsumerRemoved(ConsumerKey),
    /// The consumer may have something to send that it did not have before.
    ConsumerChanged(ConsumerKey),
    /// The consumer's members have changed, or what one of them may read has.
    ReadersChanged {
        consumer: ConsumerKey,
        is_by_rights: bool,
    },
    /// A command has put the cursor somewhere.
    CursorMoved(ConsumerKey),
    CursorBecameOwed(ConsumerKey),
    /// A message in history matches a cursor's filter. `was_live` is about the cursor before it.
    CursorMatched {
        consumer: ConsumerKey,
        message: &'a Message<'a>,
        was_live: bool,
        is_wanted: bool,
    },
    /// History is about to start at this offset.
    Trimming(&'a crate::log::Trimmed),
    /// It is this member's turn for a message that its group does not queue.
    SharedLive {
        consumer: ConsumerKey,
        member: usize,
        message: &'a Message<'a>,
    },
    Assigned {
        consumer: ConsumerKey,
        member: (SessionKey, SubscriptionOptions),
        offset: Offset,
        after_gap: bool,
    },
    Parked(ConsumerKey, Offset),
    /// An assignment or a step of a seek has been applied, or was stale.
    PlanApplied(ConsumerKey),
    /// A seek has let go of messages that a member was owed by the consumer, or by its own backlog.
    Swept {
        consumer: ConsumerKey,
        member: SessionKey,
        by_consumer: &'a [Range<Offset>],
        by_backlog: &'a [Range<Offset>],
    },

    /// A bridge has changed in a way that must be on disk before it sends more, or is about to be removed.
    BridgeChanged(ConsumerKey),
    /// A step of a bridge has been applied, and has taken this many fetched messages.
    BridgeStepped {
        bridge: Option<ConsumerKey>,
        serial: u64,
        taken: usize,
    },
    /// The session's connection has become a link, and is to be told this.
    LinkOpened(SessionKey, Opened),
    /// A session's request has its place in the order. The second field is its topic.
    RequestOrdered(SessionKey, &'a str),
    /// An op that takes an admin has been authorized. The second field says whether it only reads.
    AdminOp(&'a Caller, bool),
    Replied(Caller, Reply, Reveals),
    /// A request that changes nothing is left to whoever will send its reply.
    Read(Caller, Action),
    /// A `session/seek` or a `group/set` has succeeded, and is to be answered once the cursor is placed.
    Sought {
        caller: Caller,
        reply: Reply,
        consumer: ConsumerKey,
        is_new: bool,
    },
    /// A `retained/delete` has begun, and is to be answered when the clearing with this number ends.
    Clearing(Caller, u64),
    Cleared {
        number: u64,
        deleted: u64,
    },
    /// A `history/erase` has become the job with this number, and is to be answered when that ends.
    ErasureBegun(Caller, u64),
    ErasureStepped {
        is_stale: bool,
    },
    /// The log hides more messages than before.
    Erased,
    ErasureEnded(u64, &'a ErasureJob),
    StoreChanged {
        effects: &'a [Effect],
        has_logged: bool,
    },
    /// A request needs the interpreter. It is acknowledged by the command that ends the script.
    ScriptRequested(Caller, LuaOp),
    WillScriptOwed,
    /// What a script read has changed since, so it must run again.
    ScriptStale(&'a ScriptEnd),
    /// The second field is `None` if the script no longer counts, and otherwise says whether it wrote.
    ScriptEnded(&'a ScriptEnd, Option<store::Result<bool>>),
}

/// What a reply shows, and so what must be on disk before it leaves.
#[derive(Clone, Copy)]
pub enum Reveals {
    Nothing,
    Store,
    Everything,
}

/// Why a subscriber did not get a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DropCause {
    BacklogFull,
    BufferFull,
    TooLarge,
    Expired,
    StorageFull,
    Damaged,
    Forbidden,
    Retention,
    Absence,
}
