//! What is this node's own: connections, the packets that they send, and all that is sent to them.
//!
//! It reads the state and the log through a [`View`], hears of changes as events (`events.rs`), and
//! changes neither. What it wants changed it returns, or queues as a [`Proposal`].

mod admission;
mod aliases;
mod arrivals;
mod assigned;
mod bridges;
mod buffer;
mod catch_up;
mod census;
mod client_events;
mod connect;
mod connection;
mod consumers;
mod disconnect;
mod drops;
mod erasure;
mod events;
mod fetch;
mod giving_up;
mod gossip;
mod groups;
mod inbound;
mod input;
#[cfg(test)]
mod inspection;
mod key_order;
mod output;
mod pages;
mod plan;
mod pressure;
mod progress;
mod purge;
mod read_queue;
mod reads;
mod replay;
mod requests;
mod route;
mod scans;
mod seek;
mod send;
mod sharing;
pub mod stats;
mod storage;
mod timers;
mod trace;
mod unread;

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use foldhash::HashMap;
use slotmap::{SecondaryMap, SlotMap};

pub use bridges::{Excerpt, ExcerptEntry, Handshake, LinkPacket};
pub use buffer::{BufferSlot, SendBuffer};
pub use census::Census;
pub use connection::{ConnectionKey, Flow};
pub use inbound::Turn;
pub use input::{Decoded, Ending, Input, Packets};
pub use reads::{Answer, Read};
pub use requests::{Finished, PasswordJob, Task};
pub use storage::{PendingCheckpoint, SyncPoint};

use super::memory::Memory;
use super::notice::{Durability, Notice, Proposal, Role, Signal};
use super::state::{ClientAction, Command, ConsumerKey, Retained, SessionKey, View};
use crate::auth::Policy;
use crate::config::Limits;
use arrivals::Arrivals;
use bridges::Bridging;
use buffer::Pool;
use census::Holders;
use client_events::ClientEvents;
use connection::Connection;
use consumers::ConsumerReader;
use drops::LogLimiter;
use erasure::Erasing;
use gossip::UnsentGossip;
use pages::SharedPages;
use pressure::Pressure;
use progress::Reports;
use read_queue::ReadQueue;
use requests::Requests;
use route::SharedPacket;
use scans::ScanQueue;
use send::Stamper;
use sharing::Sharing;
use stats::Stats;
use storage::LocalStorage;
use timers::Timer;
use trace::TraceMeters;

pub struct Delivery {
    /// The limits in this broker's own files. Those that commands go by are the state's.
    limits: Limits,
    /// This broker's own policy, which says who is let in.
    login_policy: Arc<Policy>,
    /// When the logins of open connections expire, for those that do.
    login_ends: HashMap<ConnectionKey, u64>,
    /// It makes assigned client ids hard to guess.
    seed: u64,
    role: Role,
    durability: Durability,
    /// Whether the broker is shutting down, so that nothing new is started.
    is_stopping: bool,
    /// The core empties this after every call, so it holds no more than one call adds.
    proposals: VecDeque<Proposal>,

    connections: SlotMap<ConnectionKey, Connection>,
    /// The connection of each session that has one here.
    attached: SecondaryMap<SessionKey, ConnectionKey>,
    /// The connections whose connect has not been applied yet, by epoch.
    opening: HashMap<u64, ConnectionKey>,
    last_epoch: u64,
    /// What the connections' topic aliases count for together.
    alias_bytes: usize,
    /// The connections with news for their driver. Each is here once.
    woken: VecDeque<ConnectionKey>,
    arrivals: Arrivals,

    /// There is one for every consumer.
    readers: SecondaryMap<ConsumerKey, ConsumerReader>,
    /// The groups that may have messages to assign, and the cursors that have yet to be placed.
    to_plan: BTreeSet<ConsumerKey>,
    /// The last of them to have been planned. The next turn goes on from there.
    last_planned: ConsumerKey,
    /// It counts the changes to who may read what through a consumer.
    rights_changes: u64,
    /// There is at most one current read for each connection and request, and three for each consumer.
    reads: ReadQueue<Read>,
    read_serial: u64,
    /// The sessions whose end for a full backlog has been proposed since proposals were last empty.
    overflowed: BTreeSet<SessionKey>,
    scans: ScanQueue,
    reports: Reports,
    holders: Holders,
    storage: LocalStorage,
    requests: Requests,
    erasing: Erasing,
    bridging: Bridging,

    timers: BTreeSet<(u64, Timer)>,
    /// Whether this node has a `Command::Expire` under way.
    is_expiring: bool,
    /// The retained messages under `$SYS/` that describe this node.
    sys_retained: Retained,
    memory: Arc<Memory>,
    pressure: Pressure,
    sharing: Sharing,
    pages: SharedPages,
    pool: Pool,
    /// A wrapping count of the subscriptions that messages have been routed to, to share out time by.
    routed: usize,
    stamper: Stamper,
    shared_packet: SharedPacket,
    client_events: ClientEvents,
    trace_meters: TraceMeters,
    unsent_gossip: UnsentGossip,
    log_limiter: LogLimiter,
    stats: Stats,
}

impl Delivery {
    pub fn new(
        view: &View<'_>,
        limits: Limits,
        login_policy: Arc<Policy>,
        seed: u64,
        role: Role,
        durability: Durability,
    ) -> Self {
        let memory = Memory::new(limits.max_buffered());
        Self {
            limits,
            login_policy,
            login_ends: HashMap::default(),
            seed,
            role,
            durability,
            is_stopping: false,
            proposals: VecDeque::new(),
            connections: SlotMap::with_key(),
            attached: SecondaryMap::new(),
            opening: HashMap::default(),
            last_epoch: 0,
            alias_bytes: 0,
            woken: VecDeque::new(),
            arrivals: Arrivals::default(),
            readers: view
                .consumers()
                .keys()
                .map(|key| (key, ConsumerReader::default()))
                .collect(),
            to_plan: view.consumers().keys().collect(),
            last_planned: ConsumerKey::default(),
            rights_changes: 0,
            reads: ReadQueue::default(),
            read_serial: 0,
            overflowed: BTreeSet::new(),
            scans: ScanQueue::default(),
            reports: Reports::default(),
            holders: Holders::default(),
            storage: LocalStorage::new(view.head(), durability),
            requests: Requests::default(),
            erasing: Erasing::new(view),
            bridging: Bridging::new(view),
            timers: BTreeSet::new(),
            is_expiring: false,
            sys_retained: Retained::default(),
            pressure: Pressure::default(),
            sharing: Sharing::new(memory.clone()),
            pages: SharedPages::default(),
            pool: Pool::new(memory.clone()),
            memory,
            routed: 0,
            stamper: Stamper::default(),
            shared_packet: SharedPacket::default(),
            client_events: ClientEvents::default(),
            trace_meters: TraceMeters::default(),
            unsent_gossip: UnsentGossip::default(),
            log_limiter: LogLimiter::default(),
            stats: Stats::default(),
        }
    }

    pub fn memory(&self) -> &Arc<Memory> {
        &self.memory
    }

    #[inline]
    pub fn set_role(&mut self, role: Role) {
        self.role = role;
    }

    #[inline]
    pub fn is_stopping(&self) -> bool {
        self.is_stopping
    }

    #[inline]
    pub fn may_propose(&self) -> bool {
        self.role.is_member && !self.is_stopping
    }

    /// During an event, whether its command is this node's.
    fn is_own(&self, view: &View<'_>) -> bool {
        view.proposer == self.role.node
    }

    fn propose(&mut self, command: Command<'static>) {
        self.proposals.push_back(Proposal::Command(command));
    }

    fn notify(&mut self, notice: Notice) {
        self.proposals.push_back(Proposal::Notice(notice));
    }

    #[inline]
    pub fn has_proposals(&self) -> bool {
        !self.proposals.is_empty()
    }

    pub fn next_proposal(&mut self) -> Option<Proposal> {
        self.proposals.pop_front().or_else(|| {
            self.overflowed.clear();
            None
        })
    }

    /// Takes back a proposal that is too large to be ordered.
    pub fn refuse_proposal(&mut self, view: &View<'_>, proposal: Proposal) {
        match proposal {
            Proposal::Command(Command::Connect(request)) => {
                self.refuse_large_connect(view, &request)
            }
            Proposal::Command(Command::Client {
                session,
                command: ClientAction::Report(_),
                ..
            }) => {
                self.refuse_large_report(view, session);
            }
            Proposal::Command(Command::EndScript(end)) => self.refuse_large_script(end),
            Proposal::Notice(Notice::Forward(reply)) => self.refuse_large_reply(reply),
            _ => {}
        }
    }

    pub fn take_signal(&mut self, view: &View<'_>, signal: Signal) {
        match signal {
            Signal::Cleared(request) => self.propose_connect(view, request),
            Signal::Notice(Notice::Reported(ticket)) => self.release_output(ticket),
            Signal::Notice(Notice::Probe {
                client_id,
                successor,
                ..
            }) => self.probe_for(view, &client_id, successor),
            Signal::Notice(Notice::Forward(reply)) => self.deliver_forwarded(view, *reply),
            Signal::Notice(Notice::Probed(_)) => unreachable!("the order takes those itself"),
            Signal::Status(request, status) => self.answer_status(view, request, &status),
            Signal::AllInStep(request) => self.all_have_erased(view, request),
            Signal::Joined => self.queue_will_scripts(view),
        }
    }
}
