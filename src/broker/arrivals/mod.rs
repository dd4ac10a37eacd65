//! No client is judged before what it has sent is read, nor while it waits for the broker.
//!
//! A connection is read to its end by a [`probe`] before it is timed out or taken over. A client
//! that is on its way back has its deadlines put off by a [`reprieve`].

mod probe;
mod reprieve;

use std::sync::Arc;

use foldhash::HashMap;

pub use probe::{LONGEST_PROBE_MS, ProbeStage};

use super::Core;
use super::keys::ConnectionKey;
use crate::log::codec::{Decoder, Encode, Malformed};
use probe::Probe;
use reprieve::{Allowance, Reprieve};

#[derive(Default)]
pub struct Arrivals {
    /// There is at most one for each connection.
    probes: HashMap<ConnectionKey, Probe>,
    /// The probed connection that newer ones with this client id wait behind.
    holders: HashMap<Arc<str>, ConnectionKey>,
    /// There is at most one for each client id that lately had a will, a session or keys.
    allowances: HashMap<Arc<str>, Allowance>,
    /// Nothing expires before this time. It is 0 unless the broker has just stalled.
    pub held_until: u64,
    last_pulse: Option<u64>,
}

/// A connection that waits on its node for another node to read the old one.
#[derive(Clone, Copy)]
pub struct Successor {
    pub node: u64,
    pub epoch: u64,
}

/// More time for a client that waits for the broker.
pub enum Extension {
    /// Puts off the deadlines of a client that is on its way back.
    Reprieve(Reprieve),
    /// Has the node `holder` read a client's connection to its end, before it is taken over.
    Probe {
        holder: u64,
        client_id: Arc<str>,
        successor: Successor,
    },
    /// The answer to a `Probe`. It follows the commands of all that was read.
    Probed { holder: u64, successor: Successor },
}

mod kind {
    pub const REPRIEVE: u8 = 1;
    pub const PROBE: u8 = 2;
    pub const PROBED: u8 = 3;
}

impl Successor {
    fn encode(self, out: &mut Vec<u8>) {
        out.put_varint(self.node);
        out.put_varint(self.epoch);
    }

    fn decode(input: &mut Decoder<'_>) -> Result<Self, Malformed> {
        let node = input.varint()?;
        let epoch = input.varint()?;
        Ok(Self { node, epoch })
    }
}

impl Extension {
    pub fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Reprieve(reprieve) => {
                out.put_u8(kind::REPRIEVE);
                reprieve.encode(out);
            }
            Self::Probe {
                holder,
                client_id,
                successor,
            } => {
                out.put_u8(kind::PROBE);
                out.put_varint(*holder);
                out.put_str(client_id);
                successor.encode(out);
            }
            Self::Probed { holder, successor } => {
                out.put_u8(kind::PROBED);
                out.put_varint(*holder);
                successor.encode(out);
            }
        }
    }

    pub fn decode(input: &mut Decoder<'_>) -> Result<Self, Malformed> {
        Ok(match input.u8()? {
            kind::REPRIEVE => Self::Reprieve(Reprieve::decode(input)?),
            kind::PROBE => Self::Probe {
                holder: input.varint()?,
                client_id: input.str()?.into(),
                successor: Successor::decode(input)?,
            },
            kind::PROBED => Self::Probed {
                holder: input.varint()?,
                successor: Successor::decode(input)?,
            },
            _ => return Err(Malformed),
        })
    }
}

impl Core {
    pub(super) fn apply_extension(&mut self, extension: &Extension) {
        let own = self.own_node();
        match *extension {
            Extension::Reprieve(ref reprieve) => self.apply_reprieve(reprieve),
            Extension::Probe {
                holder,
                ref client_id,
                successor,
            } if own == Some(holder) => self.probe_for_other_node(client_id, successor),
            Extension::Probed { holder, successor } if own == Some(successor.node) => {
                self.note_probed(holder, successor.epoch);
            }
            Extension::Probe { .. } | Extension::Probed { .. } => {}
        }
    }
}
