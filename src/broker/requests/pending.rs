//! Requests that will be answered later, and the bounds on them for each connection.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;

use super::asker::{Asker, CallId, Origin};
use super::waitlist::{WaitId, Waitlist};
use crate::broker::fetch::Fetch;
use crate::broker::keys::ConnectionKey;
use crate::store::{Code, Op, Result, Watch};

const MAX_WAITS: usize = 16_384;
/// Fewer, as they queue for the same threads as subscribers that are behind.
const MAX_READS: usize = 64;
/// For reply topics, Correlation Data and request ids.
pub const MAX_PENDING_BYTES: usize = 16 << 20;

/// What a pending request ends with.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Holder {
    Connection(ConnectionKey),
    Call(CallId),
}

impl From<ConnectionKey> for Holder {
    fn from(key: ConnectionKey) -> Self {
        Self::Connection(key)
    }
}

impl From<CallId> for Holder {
    fn from(call: CallId) -> Self {
        Self::Call(call)
    }
}

impl Holder {
    fn of(asker: &Asker) -> Option<Self> {
        match asker.origin {
            Origin::Client { connection, .. } => Some(connection.into()),
            Origin::Call(call) => Some(call.into()),
            Origin::Will { .. } | Origin::Remote { .. } => None,
        }
    }
}

pub struct Waiter {
    pub asker: Asker,
    /// Gives the answer, when it is due.
    pub op: Op,
}

impl Waiter {
    pub fn wants_list(&self) -> bool {
        matches!(self.op, Op::List { .. } | Op::ListInstances { .. })
    }

    /// All who ask the same thing get the same answer, unless it is a list that rights may shorten.
    pub fn may_share_answer(&self) -> bool {
        !self.wants_list() || self.asker.rights.may_read_everything()
    }
}

#[derive(Default)]
struct Holdings {
    waits: BTreeSet<WaitId>,
    reads: BTreeSet<u64>,
    bytes: usize,
}

#[derive(Default)]
pub struct Pending {
    waits: Waitlist<Waiter>,
    /// Those who wait for the disk.
    reads: BTreeMap<u64, (Asker, Fetch)>,
    last_read: u64,
    /// Only for holders who have something.
    holdings: HashMap<Holder, Holdings>,
}

impl Pending {
    #[inline]
    pub fn waits(&self) -> &Waitlist<Waiter> {
        &self.waits
    }

    pub fn waiters_mut(&mut self) -> impl Iterator<Item = (WaitId, &Watch, &mut Waiter)> {
        self.waits.iter_mut()
    }

    pub fn check_room_for_wait(&self, asker: &Asker) -> Result<()> {
        self.check_room(asker, "waits", MAX_WAITS, |held| held.waits.len())
    }

    pub fn check_room_for_read(&self, asker: &Asker) -> Result<()> {
        self.check_room(asker, "reads of history", MAX_READS, |held| {
            held.reads.len()
        })
    }

    fn check_room(
        &self,
        asker: &Asker,
        what: &str,
        max: usize,
        count: fn(&Holdings) -> usize,
    ) -> Result<()> {
        let holder = Holder::of(asker).ok_or_else(|| {
            Code::BadRequest.because(format!("{what} need a connection, which a will lacks"))
        })?;
        match self.holdings.get(&holder) {
            Some(held) if count(held) >= max => {
                Err(Code::Limit.because(format!("the connection has {max} {what} already")))
            }
            Some(held) if held.bytes >= MAX_PENDING_BYTES => {
                Err(Code::Limit.because("the connection's unanswered requests take 16 MiB already"))
            }
            _ => Ok(()),
        }
    }

    pub fn add_wait(&mut self, watch: Watch, deadline: u64, waiter: Waiter) {
        let held = Self::hold(&mut self.holdings, &waiter.asker);
        held.waits
            .insert(self.waits.insert(watch, deadline, waiter));
    }

    pub fn add_read(&mut self, asker: Asker) -> u64 {
        self.last_read += 1;
        Self::hold(&mut self.holdings, &asker)
            .reads
            .insert(self.last_read);
        self.reads.insert(self.last_read, (asker, Fetch::default()));
        self.last_read
    }

    pub fn fetch(&mut self, read: u64) -> Option<&mut Fetch> {
        self.reads.get_mut(&read).map(|(_, fetch)| fetch)
    }

    pub fn wake(&mut self, id: WaitId) {
        self.waits.wake(id);
    }

    pub fn take_wait(&mut self, id: WaitId) -> Option<Waiter> {
        let waiter = self.waits.remove(id)?;
        self.release(&waiter.asker, |held| held.waits.remove(&id));
        Some(waiter)
    }

    pub fn take_read(&mut self, read: u64) -> Option<Asker> {
        let (asker, _) = self.reads.remove(&read)?;
        self.release(&asker, |held| held.reads.remove(&read));
        Some(asker)
    }

    pub fn take_all(&mut self) -> impl Iterator<Item = Asker> + use<> {
        self.holdings.clear();
        let waiters = self.waits.take_all().map(|waiter| waiter.asker);
        waiters.chain(
            std::mem::take(&mut self.reads)
                .into_values()
                .map(|(asker, _)| asker),
        )
    }

    /// Drops all that a holder was waiting for.
    pub fn forget(&mut self, holder: Holder) {
        let Holdings { waits, reads, .. } = self.holdings.remove(&holder).unwrap_or_default();
        for id in waits {
            self.waits.remove(id);
        }
        for read in reads {
            self.reads.remove(&read);
        }
    }

    fn hold<'h>(holdings: &'h mut HashMap<Holder, Holdings>, asker: &Asker) -> &'h mut Holdings {
        let held = holdings
            .entry(Holder::of(asker).expect("its room was checked"))
            .or_default();
        held.bytes += asker.size();
        held
    }

    fn release(&mut self, asker: &Asker, remove: impl FnOnce(&mut Holdings) -> bool) {
        let holder = Holder::of(asker).expect("it was held");
        let held = self.holdings.get_mut(&holder).expect("it was held");
        remove(held);
        held.bytes -= asker.size();
        if held.waits.is_empty() && held.reads.is_empty() {
            self.holdings.remove(&holder);
        }
    }
}
