//! What `Delivery` and `Order` say to each other, through the core. Neither imports the other.

use std::sync::Arc;

use bytes::Bytes;

use super::state::{Command, ConnectRequest, DeliveryOptions, Features};
use crate::log::Ticket;

/// What `Delivery` wants done. The core takes these in order.
pub enum Proposal {
    Command(Command<'static>),
    /// Asks whether a connect may be proposed. The answer is a `Signal::Cleared`.
    Clear(Box<ConnectRequest>),
    Notice(Notice),
    /// Has this node tell the others how far it is. With the number of a request, it also asks for a
    /// `Signal::AllInStep` once every living node is as far.
    Rendezvous(Option<u64>),
    /// Asks for a `Signal::Status` for the request with this number.
    Status(u64),
}

/// A message from one node's `Delivery` to another's. It is ordered with the commands, and changes
/// no state.
pub enum Notice {
    /// Follows a round of reports, and releases the output that waited for them.
    Reported(Ticket),
    /// Has the node `holder` read a client's connection to its end, before that is taken over.
    Probe {
        holder: u64,
        client_id: String,
        successor: Successor,
    },
    /// Answers a `Probe`. It follows the commands of all that was read.
    Probed(Successor),
    Forward(Box<ForwardedReply>),
}

/// A new connection that waits on its own node for the old one to be read.
#[derive(Clone, Copy)]
pub struct Successor {
    pub node: u64,
    pub epoch: u64,
}

/// A reply for subscribers on other nodes.
pub struct ForwardedReply {
    pub payload: Bytes,
    pub topic: String,
    pub properties: Vec<u8>,
    /// Each session is given by its number.
    pub recipients: Vec<(u64, DeliveryOptions)>,
    /// The payload that goes instead if this one is too large. Only the proposer has it.
    pub fallback: Option<Bytes>,
}

/// What `Order` has for `Delivery`.
pub enum Signal {
    Cleared(Box<ConnectRequest>),
    /// A notice for this node has been ordered.
    Notice(Notice),
    /// A node has joined, and so may be the one to take up what another left.
    Joined,
    AllInStep(u64),
    Status(u64, Box<ClusterStatus>),
}

/// This broker's part in the order, which is all that `Delivery` knows of other brokers.
#[derive(Clone, Copy)]
pub struct Role {
    /// The id that its commands are proposed under.
    pub node: u64,
    /// Whether it can have commands applied now.
    pub is_member: bool,
    /// Whether it does the work that only one broker should.
    pub is_first: bool,
    /// How many other nodes are taken to be alive.
    pub other_nodes: usize,
}

/// The cluster as one node sees it. A lone broker's is the default.
#[derive(Default)]
pub struct ClusterStatus {
    pub is_member: bool,
    /// The sequence of the last entry applied.
    pub sequence: u64,
    /// Whether this node's files differ from the settings that it serves by.
    pub has_other_settings: bool,
    /// What all of the nodes have.
    pub features: Features,
    /// The nodes that are alive, by name.
    pub nodes: Vec<NodeStatus>,
}

/// What is `None` here, the node has yet to say.
pub struct NodeStatus {
    pub name: Arc<str>,
    pub is_self: bool,
    pub version: Option<Arc<str>>,
    pub features: Features,
    pub silent_ms: u64,
    pub lag: u64,
    pub clients: usize,
    /// Whether the settings in its files are the cluster's.
    pub settings_agree: Option<bool>,
    /// Whether its last digest is the same as this node's.
    pub state_agrees: Option<bool>,
}

/// What makes a command durable, and so what output waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Durability {
    /// A command is applied at once, and is durable when the log has been synced.
    Sync,
    /// A command is applied later, and is durable by then.
    Order,
}

/// This bounds a probe whose connection waits for the disk, a script or the order.
pub const LONGEST_PROBE_MS: u64 = 30_000;
