//! Commands as bytes in an entry: a kind, and then its [fields](super::fields).
//!
//! A kind or a tag that has been released keeps its meaning for ever. A node that meets a kind that
//! it does not know stops, and asks to be upgraded.

mod check;
mod decode;
mod encode;

pub use decode::decode;
pub use encode::{put_command, put_control, put_notice};

use super::entry::{FIRST_VERSION, Header};
use super::fields::FieldReader;
use super::upgrades::Build;
use super::{Replica, ReplicaError};
use crate::broker::notice::Notice;
use crate::broker::state::{Command, Context, DisconnectCause, State};
use crate::log::codec::Decoder;
use crate::store::Code;

pub const JOIN: u8 = 1;
const CONFIGURE: u8 = 2;
const LEAVE: u8 = 3;
const CONNECT: u8 = 4;
const DISCONNECT: u8 = 5;
const SET_EXPIRY: u8 = 6;
const PUBLISH: u8 = 7;
const RELEASE: u8 = 8;
const SUBSCRIBE: u8 = 9;
const UNSUBSCRIBE: u8 = 10;
const CALL: u8 = 11;
const FORWARD: u8 = 12;
const REPORT: u8 = 13;
const REPORTED: u8 = 14;
const ASSIGN: u8 = 15;
const END_OVERFLOWED: u8 = 16;
const EXPIRE: u8 = 17;
const TRIM_HISTORY: u8 = 18;
pub const REJOIN: u8 = 19;
const POSTPONE: u8 = 20;
const PURGE: u8 = 21;
const SEEK: u8 = 22;
const SHORTAGE: u8 = 23;
const ASK: u8 = 24;
const PROBE: u8 = 25;
const PROBED: u8 = 26;
const DIGEST: u8 = 27;
const END_SCRIPT: u8 = 32;
const ERASE: u8 = 40;
const PADDING: u8 = 41;
const TRIM_BUDGETS: u8 = 42;
const PIECE: u8 = 43;
const BRIDGE: u8 = 56;
const OPEN_LINK: u8 = 57;
const BARRIER: u8 = 50;

/// These are in the order that numbers them in the stream.
const DISCONNECT_CAUSES: [DisconnectCause; 8] = [
    DisconnectCause::Client { keeps_will: false },
    DisconnectCause::Client { keeps_will: true },
    DisconnectCause::ConnectionLost,
    DisconnectCause::Keepalive,
    DisconnectCause::Takeover,
    DisconnectCause::ProtocolError,
    DisconnectCause::Kicked,
    DisconnectCause::Removed,
];

/// The codes that a script can fail with, in the order that numbers them in the stream.
const SCRIPT_CODES: [Code; 6] = [
    Code::ScriptError,
    Code::BadRequest,
    Code::Forbidden,
    Code::NotFound,
    Code::TooLarge,
    Code::Limit,
];

/// What one node's `Order` says to the others'. An offer is a node's settings, with its intent.
pub enum Control<'a> {
    /// Its offer is empty if a `Configure` follows with it.
    Join(&'a [u8], Build),
    /// Joins as a process that has been a member. It never takes the name from another.
    Rejoin(Build),
    Configure(&'a [u8]),
    Leave,
    /// Asks the node with this id for a sign of life.
    Ask(u64),
    /// A part of a command that is larger than an entry may be.
    Piece {
        bytes: &'a [u8],
        is_last: bool,
    },
    /// Only takes up room in the stream.
    Padding(&'a [u8]),
    /// Gives the digest of the node's state after the entry with this sequence.
    Digest {
        sequence: u64,
        digest: u32,
    },
}

/// One of the things that an entry holds.
pub enum Item<'a> {
    Command(Command<'a>),
    Notice(Notice),
    Control(Control<'a>),
    /// It is a command for a session that has ended.
    Stale,
    /// Its kind is from a later version.
    Unknown,
}

impl Replica {
    pub(super) fn apply_encoded(
        &mut self,
        state: &mut State,
        cx: &mut Context<'_>,
        header: &Header<'_>,
        commands: &[u8],
        is_assembled: bool,
    ) -> Result<(), ReplicaError> {
        let (input, has_tags) = (Decoder::new(commands), header.version != FIRST_VERSION);
        let (mut fields, sequence) = (FieldReader { input, has_tags }, self.applied());
        while !fields.input.is_empty() {
            let mut parts = decode::Parts::default();
            match decode(&mut fields, state, &mut parts).or(Err(ReplicaError::Corrupt(sequence)))? {
                Item::Command(command) => state.apply(cx, &command),
                Item::Notice(notice) => self.apply_notice(cx.proposer, notice),
                Item::Control(Control::Piece { .. }) if is_assembled => {
                    return Err(ReplicaError::Corrupt(sequence));
                }
                Item::Control(control) => self.apply_control(state, cx, header, control)?,
                Item::Stale => {}
                Item::Unknown => return Err(ReplicaError::Newer(sequence)),
            }
        }
        Ok(())
    }
}
