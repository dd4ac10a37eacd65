//! Requests that will be answered later, and the bounds on them for each connection.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use foldhash::HashMap;

use super::waitlist::{Change, WaitId, Waitlist};
use super::{Channel, Requester};
use crate::broker::delivery::fetch::Fetch;
use crate::store::{Code, Op, Result, Watch};

const MAX_WAITS: usize = 16_384;
/// There may be fewer reads, as they queue for the same threads as subscribers that are behind.
const MAX_READS: usize = 64;
/// This bounds their reply topics, Correlation Data and request ids.
pub const MAX_PENDING_BYTES: usize = 16 << 20;

pub struct Waiter {
    pub requester: Requester,
    /// This gives the answer, when it is due.
    pub op: Op,
}

impl Waiter {
    pub fn wants_list(&self) -> bool {
        matches!(self.op, Op::List { .. } | Op::ListInstances { .. })
    }

    /// All who ask the same thing get the same answer, unless it is a list that rights may shorten.
    pub fn may_share_answer(&self) -> bool {
        !self.wants_list() || self.requester.caller.rights.may_read_everything()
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
    /// The changes that concern more waits than their own turn could look at.
    pub changes: VecDeque<Change>,
    /// After a reload, the first wait that has yet to be given its new rights.
    pub unreviewed: Option<WaitId>,
    /// The requests that wait for the disk, or for a seek.
    reads: BTreeMap<u64, (Requester, Fetch)>,
    last_read: u64,
    /// Only a channel that has something pending is here.
    holdings: HashMap<Channel, Holdings>,
}

impl Pending {
    #[inline]
    pub fn waits(&self) -> &Waitlist<Waiter> {
        &self.waits
    }

    pub fn waiters_mut(
        &mut self,
        from: WaitId,
    ) -> impl Iterator<Item = (WaitId, &Watch, &mut Waiter)> {
        self.waits.iter_mut(from)
    }

    pub fn check_room_for_wait(&self, requester: &Requester) -> Result<()> {
        self.check_room(requester, "waits", MAX_WAITS, |held| held.waits.len())
    }

    pub fn check_room_for_read(&self, requester: &Requester) -> Result<()> {
        self.check_room(requester, "reads of history", MAX_READS, |held| {
            held.reads.len()
        })
    }

    fn check_room(
        &self,
        requester: &Requester,
        what: &str,
        max: usize,
        count: fn(&Holdings) -> usize,
    ) -> Result<()> {
        let channel = requester.channel.ok_or_else(|| {
            Code::BadRequest.because(format!("{what} need a connection, which a will lacks"))
        })?;
        match self.holdings.get(&channel) {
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
        let held = Self::hold(&mut self.holdings, &waiter.requester);
        held.waits
            .insert(self.waits.insert(watch, deadline, waiter));
    }

    pub fn add_read(&mut self, requester: Requester) -> u64 {
        self.last_read += 1;
        Self::hold(&mut self.holdings, &requester)
            .reads
            .insert(self.last_read);
        self.reads
            .insert(self.last_read, (requester, Fetch::default()));
        self.last_read
    }

    pub fn fetch(&mut self, read: u64) -> Option<&mut Fetch> {
        self.reads.get_mut(&read).map(|(_, fetch)| fetch)
    }

    pub fn channel_of(&self, read: u64) -> Option<Channel> {
        self.reads.get(&read)?.0.channel
    }

    pub fn wake(&mut self, id: WaitId, at: u64) {
        self.waits.wake(id, at);
    }

    pub fn take_wait(&mut self, id: WaitId) -> Option<Waiter> {
        let waiter = self.waits.remove(id)?;
        self.release(&waiter.requester, |held| held.waits.remove(&id));
        Some(waiter)
    }

    pub fn take_read(&mut self, read: u64) -> Option<Requester> {
        let (requester, _) = self.reads.remove(&read)?;
        self.release(&requester, |held| held.reads.remove(&read));
        Some(requester)
    }

    pub fn take_all(&mut self) -> impl Iterator<Item = Requester> + use<> {
        self.holdings.clear();
        let waiters = self.waits.take_all().map(|waiter| waiter.requester);
        waiters.chain(
            std::mem::take(&mut self.reads)
                .into_values()
                .map(|(requester, _)| requester),
        )
    }

    /// Drops all that a channel was waiting for.
    pub fn forget(&mut self, channel: Channel) {
        let Holdings { waits, reads, .. } = self.holdings.remove(&channel).unwrap_or_default();
        for id in waits {
            self.waits.remove(id);
        }
        for read in reads {
            self.reads.remove(&read);
        }
    }

    fn hold<'h>(
        holdings: &'h mut HashMap<Channel, Holdings>,
        requester: &Requester,
    ) -> &'h mut Holdings {
        let held = holdings
            .entry(requester.channel.expect("its room was checked"))
            .or_default();
        held.bytes += requester.caller.size();
        held
    }

    fn release(&mut self, requester: &Requester, remove: impl FnOnce(&mut Holdings) -> bool) {
        let channel = requester.channel.expect("it was held");
        let held = self.holdings.get_mut(&channel).expect("it was held");
        remove(held);
        held.bytes -= requester.caller.size();
        if held.waits.is_empty() && held.reads.is_empty() {
            self.holdings.remove(&channel);
        }
    }
}
