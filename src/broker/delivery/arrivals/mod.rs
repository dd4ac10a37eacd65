//! No client is judged before what it has sent is read, nor while it waits for the broker.
//!
//! A connection is read to its end by a [`probe`] before it is timed out or taken over. A client
//! that is on its way back has its deadlines put off by [`postpone`]. When many leave at once,
//! their [`departures`] take turns.

mod departures;
mod postpone;
mod probe;

use std::sync::Arc;

use foldhash::HashMap;

pub use probe::ProbeStage;

use super::ConnectionKey;
use crate::auth::Policy;
use departures::Departures;
use postpone::Allowance;
use probe::Probe;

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
    departures: Departures,
    /// The state's policy and this broker's own, as they were when connections were last judged.
    pub judged_by: Option<[Arc<Policy>; 2]>,
}
