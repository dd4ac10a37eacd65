//! What `Delivery` and `Order` say to each other, through the core. Neither imports the other.

use bytes::Bytes;

use super::state::{Command, ConnectRequest, DeliveryOptions};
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
