//! The core: connections, sessions, subscriptions, retained messages and wills, as a state machine.
//!
//! It does no I/O and reads no clock. Its driver sets the time, feeds it bytes and the results of
//! disk work, and collects what it wants done:
//!
//! | in | out |
//! | --- | --- |
//! | `connect`, `receive`, `connection_lost` | `next_woken`, `take_output`, `flow` |
//! | `continue_probe`, `pulse`, `await_login`, `await_retry`, `forfeit_reprieves` | |
//! | `finish_census`, `trim_history`, `yield_history` | `is_census_due`, `census`, `retention` |
//! | `written`, `synced` | `wants_commit`, `seal`, `checkpoint` |
//! | `call`, `abandon_call` | `next_answered_call` |
//! | `finish_read` | `next_read` |
//! | `finish_script` | `next_script` |
//! | `tick` | `next_deadline` |
//! | `apply_entry` | `wants_entry`, `next_entry` (in a cluster) |

mod access;
mod arrivals;
mod backlog;
mod clocks;
mod command;
mod commit;
mod connect;
mod connection;
mod cursor;
mod deliver;
mod depart;
mod drops;
mod feed;
mod fetch;
mod filter;
mod history;
mod holders;
mod keys;
mod lapses;
mod live;
mod message;
mod outbox;
mod output;
mod presence;
mod publish;
mod recovery;
mod replica;
mod requests;
mod retained;
mod route;
mod router;
mod rows;
mod seek;
mod session;
mod shortage;
pub mod stats;
mod subscribe;
mod terms;
#[cfg(test)]
mod tests;
mod timeline;
mod timers;
mod trie;
mod turns;
mod unread;
mod view;
mod will;
mod window;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use foldhash::HashMap;

pub use commit::{Commit, SyncPoint};
pub use connection::Flow;
pub use holders::Census;
pub use keys::{ConnectionKey, Key};
pub use recovery::Recovery;
pub use replica::{Binding, Chain, ClusterStatus, Fingerprint, Lineage, NodeStatus};
pub use requests::CallId;

use crate::auth::Policy;
use crate::config::{Config, History, Limits, Sessions};
use crate::log::{Journal, Offset};
use crate::store::{Now, Store};
use arrivals::Arrivals;
use commit::Durability;
use connection::Connection;
use deliver::Stamper;
use drops::Reports;
use feed::Feed;
use fetch::Read;
use history::HistoryTopics;
use holders::Holders;
use keys::{FeedKey, SessionKey, Table};
use live::SharedPacket;
use output::Pool;
use replica::{Membership, Replica};
use requests::Requests;
use retained::Retained;
use router::Router;
use session::Session;
use shortage::Shortages;
use stats::Stats;
use timeline::Timeline;
use timers::Timer;
use will::Will;

pub struct Core {
    limits: Limits,
    session_rules: Sessions,
    history: History,
    /// What commands are judged by. In a cluster it is the same on every node, and lets everyone in.
    policy: Arc<Policy>,
    /// This broker's own, which says who is let in.
    door: Arc<Policy>,
    /// Makes assigned client ids hard to guess.
    seed: u64,
    now: Now,
    /// How far the cluster's clock is ahead of the driver's.
    clock_lead: u64,
    /// The broker is shutting down: clients are let go as they are, and no timer fires.
    is_stopping: bool,

    // What the log holds.
    journal: Journal,
    durability: Durability,
    sessions: Table<SessionKey, Session>,
    clients: BTreeMap<Arc<str>, SessionKey>,
    feeds: Table<FeedKey, Feed>,
    groups: HashMap<Arc<str>, FeedKey>,
    /// Stored sessions and all feeds, by the numbers that rows and other nodes know them by.
    session_numbers: HashMap<u64, SessionKey>,
    feed_numbers: HashMap<u64, FeedKey>,
    router: Router,
    retained: Retained,
    /// By client id, since a will can outlive its session.
    wills: HashMap<Arc<str>, Will>,
    store: Store,
    /// Those of wills and sessions.
    deadlines: BTreeSet<(u64, Timer)>,
    timeline: Arc<Timeline>,
    /// No message below history's floor is later than this time of the log.
    trimmed_until: u64,
    /// Below this offset, a group's cursor may have read messages that retention did not keep for it.
    unkept_below: Offset,
    holders: Holders,
    shortages: Shortages,
    /// Counts the changes to who may read what through a feed.
    rights_changes: u64,
    /// Groups that may have messages to assign, and cursors that have yet to be placed.
    feeds_to_serve: BTreeSet<FeedKey>,
    membership: Membership,
    replica: Option<Box<Replica>>,
    connections: Table<ConnectionKey, Connection>,
    arrivals: Arrivals,
    requests: Requests,
    timers: BTreeSet<(u64, Timer)>,
    /// Connections with news for their driver. Each is here once.
    woken: VecDeque<ConnectionKey>,
    /// Sessions that the current command took past their backlog limit.
    overflowed: Vec<SessionKey>,
    /// What requests have written in the current command, or in a cluster the current entry.
    written_bytes: usize,
    /// At most one that is current for each session and two for each feed.
    reads: VecDeque<Read>,
    read_serial: u64,
    pool: Pool,
    stamper: Stamper,
    shared_packet: SharedPacket,
    reports: Reports,
    pub stats: Stats,
}

impl Core {
    fn new(config: &Config, policy: Arc<Policy>, seed: u64) -> Self {
        Self {
            limits: config.limits.clone(),
            session_rules: config.sessions.clone(),
            history: config.history.clone(),
            door: policy.clone(),
            policy,
            seed,
            now: Now::default(),
            clock_lead: 0,
            is_stopping: false,
            journal: Journal::default(),
            durability: Durability::default(),
            sessions: Table::new(),
            clients: BTreeMap::new(),
            feeds: Table::new(),
            groups: HashMap::default(),
            session_numbers: HashMap::default(),
            feed_numbers: HashMap::default(),
            router: Router::new(HistoryTopics::new(&config.history)),
            retained: Retained::default(),
            wills: HashMap::default(),
            store: Store::new(&config.limits),
            deadlines: BTreeSet::new(),
            timeline: Arc::default(),
            trimmed_until: view::UNKNOWN_TIME,
            unkept_below: 0,
            holders: Holders::default(),
            shortages: Shortages::default(),
            rights_changes: 0,
            feeds_to_serve: BTreeSet::new(),
            membership: Membership::default(),
            replica: None,
            connections: Table::new(),
            arrivals: Arrivals::default(),
            requests: Requests::default(),
            timers: BTreeSet::new(),
            woken: VecDeque::new(),
            overflowed: Vec::new(),
            written_bytes: 0,
            reads: VecDeque::new(),
            read_serial: 0,
            pool: Pool::default(),
            stamper: Stamper::default(),
            shared_packet: SharedPacket::default(),
            reports: Reports::default(),
            stats: Stats::default(),
        }
    }

    pub fn now(&self) -> Now {
        self.now
    }

    /// What `set_time` adds to the driver's clock. Always 0 in a lone broker.
    pub fn clock_lead(&self) -> u64 {
        self.clock_lead
    }

    /// Sets the time for the calls that follow. The clock never goes back; the wall may.
    #[inline]
    pub fn set_time(&mut self, now: Now) {
        self.now = Now {
            clock: (now.clock + self.clock_lead).max(self.now.clock),
            wall: now.wall,
        };
    }
}
