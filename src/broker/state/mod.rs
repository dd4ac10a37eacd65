//! What every node agrees on: sessions, subscriptions, retained messages, wills and keys.
//!
//! Commands change it, through [`State::apply`]. `Order` also sets its rules, time and membership, at
//! the same place in the order on every node. What it does depends only on the changes so far and on
//! each one's [`Context`]. It writes what it changes to the journal, and says what happened through
//! [`Events`]. Everything else sees it through a [`View`], which can change nothing.

// `clippy.toml` lists what would make one node's state differ from another's.
#![forbid(clippy::disallowed_types)]

mod backlog;
mod bridges;
mod clocks;
mod command;
mod connect;
mod consumer;
mod context;
mod cursor;
mod dead_letter;
mod digest;
mod disconnect;
mod ending;
mod erasure;
mod event;
mod expiry;
mod features;
mod filter;
mod groups;
mod history;
mod history_view;
mod invariants;
mod locator;
mod message;
mod options;
mod outbox;
mod pass;
mod publish;
mod recovery;
mod refusal;
mod requests;
mod retained;
mod review;
mod rights;
mod route;
mod router;
pub mod rows;
mod scan;
mod seek;
mod session;
mod session_memory;
mod shortage;
mod standing;
mod storage;
mod stored_rights;
mod subscribe;
mod timeline;
mod traces;
mod trie;
mod users;
mod will;
mod window;
mod work;

use std::cell::{Ref, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;
use slotmap::SlotMap;

pub use backlog::Backlog;
pub use bridges::{
    BridgeCommand, BridgeCounts, BridgeProgress, BridgeRules, BridgeStatus, BridgeStep, Fetched,
    FetchedMessage, LinkRequest, Refill, RefillStep, hash_of, is_bridged,
};
pub use command::{ClientAction, Command, Publication};
pub use connect::{ConnectRequest, Inheritance, Link};
pub use consumer::{Consumer, ConsumerKey};
pub use context::{Context, Fullness, Mode, View};
pub use cursor::{Cursor, CursorMove, CursorPosition, Sweep};
pub use dead_letter::{DeadLetter, DeadSource};
pub use disconnect::{DisconnectCause, DisconnectReason};
pub use ending::is_ended;
pub use erasure::{Edge, ErasureJob, ErasureStep};
pub use event::{DropCause, Event, Events, Reveals};
pub use expiry::{Postponement, Purge, seconds_after};
pub use features::Features;
pub use filter::{Filter, group_of, inner_of, is_shared};
pub use groups::{Assignee, Assignment};
pub use history::is_store_topic;
pub use history_view::{HistoryView, Start};
pub use locator::{Audience, Locator, Lookup};
pub use message::{OwnedMessage, Stamp};
pub use options::{DeliveryOptions, SubscriptionOptions};
pub use outbox::{Outbox, OutboxProgress, Report};
pub use pass::Pass;
pub use publish::check_publish_right;
pub use recovery::Restorer;
pub use refusal::Refusal;
pub use requests::{
    CallId, Caller, JobNumber, Origin, Receipt, ReplyTopic, ScriptEnd, ScriptOutcome, USER_DELETED,
    asks_for_lua, unwritable,
};
pub use retained::{Retained, SearchStep, TopicSearch};
pub use router::{Matches, Route, RouteTarget};
pub use scan::{Scan, ScanStep};
pub use seek::{SeekStep, SeekStepKind};
pub use session::{Session, SessionKey};
pub use session_memory::SMALL_SESSION_BYTES;
pub use shortage::Shortage;
pub use standing::{Failure, Setback, SetbackKind};
pub use timeline::Timeline;
pub use traces::{TRACE_PREFIX, trace_topic};
pub use trie::Trie;
pub use will::Will;
pub use window::{InFlight, Source, Via};
#[cfg(test)]
pub use work::TEST_TURN_WORK;
pub use work::{turn_work, work_of_filters};

use crate::auth::Policy;
use crate::config::{Config, History, Limits, Sessions};
use crate::log::Offset;
use crate::store::{Now, Store};
use bridges::Bridges;
use digest::Audit;
use disconnect::FollowUp;
use expiry::Deadline;
use history::HistoryTopics;
use review::Review;
use rights::Edition;
use router::Router;
use shortage::Shortages;
use stored_rights::StoredRules;
use traces::Traces;
use users::Users;

/// The settings that decide what a command does.
#[derive(Clone)]
pub struct Rules {
    pub history: History,
    pub sessions: Sessions,
    pub limits: Limits,
    pub policy: Arc<Policy>,
    pub bridges: Vec<BridgeRules>,
    /// Whether these were stored in format 1. Commands then do exactly what they did in that release,
    /// since other nodes may have applied the same ones before they were upgraded.
    pub is_format_1: bool,
}

impl Rules {
    pub fn new(config: &Config, policy: Arc<Policy>) -> Self {
        Self {
            history: config.history.clone(),
            sessions: config.sessions.clone(),
            limits: config.limits.clone(),
            policy,
            bridges: config.bridges.iter().map(BridgeRules::of).collect(),
            is_format_1: false,
        }
    }
}

pub struct State {
    mode: Mode,
    rules: Rules,
    features: Features,
    edition: Arc<Edition>,
    review: Option<Review>,
    /// Whether the log is being read back, so that the rows to come say what follows from a change.
    is_recovering: bool,

    sessions: SlotMap<SessionKey, Session>,
    clients: BTreeMap<Arc<str>, SessionKey>,
    consumers: SlotMap<ConsumerKey, Consumer>,
    groups: BTreeMap<Arc<str>, ConsumerKey>,
    /// Stored sessions and all consumers, by the numbers that name them in rows and commands.
    session_numbers: HashMap<u64, SessionKey>,
    consumer_numbers: BTreeMap<u64, ConsumerKey>,
    /// The subscriptions that each ended session has left, in the reverse order of their removal.
    ending: BTreeMap<u64, Vec<(u32, Arc<str>)>>,
    last_number: u64,
    reserved_numbers: u64,
    durable_sessions: usize,
    /// How many sessions have a link to each node. No count is 0.
    links: BTreeMap<u64, usize>,
    subscriptions: usize,
    session_memory: usize,
    stored_rules: StoredRules,
    users: Users,
    router: Router,
    traces: Traces,
    retained: Retained,
    /// Wills are kept by client id, since one can outlive its session.
    wills: HashMap<Arc<str>, Will>,
    /// It is in a cell because even a read of keys is a transaction. See [`View::query`].
    store: RefCell<Store>,
    deadlines: BTreeSet<(u64, Deadline)>,
    /// The erasures that have steps left, by number.
    erasures: BTreeMap<u64, ErasureJob>,
    bridges: Bridges,
    shortages: Shortages,

    timeline: Arc<Timeline>,
    /// How far the clock is ahead of the log's time. It is 0 unless format 1 left another value.
    skew: i64,
    /// The time that `begin` was last given.
    last_begun: Now,
    /// Below this offset, a group's cursor may have read messages that no checkpoint pinned for it.
    unpinned_below: Offset,
    /// No dead letter is below this offset.
    first_dead_letter: Option<Offset>,

    /// These have changed since their rows were last written.
    dirty_sessions: Vec<SessionKey>,
    dirty_consumers: Vec<ConsumerKey>,
    /// What the current command has yet to do. It is empty between commands.
    follow_ups: Vec<FollowUp>,
    audit: Audit,
    /// During recovery, the numbers of sessions whose deletion was lost to damage.
    replaced_sessions: Vec<u64>,
}

impl State {
    fn new(rules: Rules, mode: Mode) -> Self {
        let users = Users::default();
        Self {
            mode,
            edition: Edition::of(&rules.policy, users.roles()),
            features: Features::default(),
            review: None,
            is_recovering: true,
            sessions: SlotMap::with_key(),
            clients: BTreeMap::new(),
            consumers: SlotMap::with_key(),
            groups: BTreeMap::new(),
            session_numbers: HashMap::default(),
            consumer_numbers: BTreeMap::new(),
            ending: BTreeMap::new(),
            last_number: 0,
            reserved_numbers: 0,
            durable_sessions: 0,
            links: BTreeMap::new(),
            subscriptions: 0,
            session_memory: 0,
            router: Router::new(HistoryTopics::new(&rules.history)),
            stored_rules: StoredRules::default(),
            users,
            traces: Traces::default(),
            retained: Retained::default(),
            wills: HashMap::default(),
            store: RefCell::new(Store::new(&rules.limits)),
            deadlines: BTreeSet::new(),
            erasures: BTreeMap::new(),
            bridges: Bridges::default(),
            shortages: Shortages::default(),
            timeline: Arc::default(),
            skew: 0,
            last_begun: Now::default(),

            unpinned_below: 0,
            first_dead_letter: None,
            dirty_sessions: Vec::new(),
            dirty_consumers: Vec::new(),
            follow_ups: Vec::new(),
            audit: Audit::default(),
            replaced_sessions: Vec::new(),
            rules,
        }
    }

    #[inline]
    pub fn rules(&self) -> &Rules {
        &self.rules
    }

    #[inline]
    pub fn sessions(&self) -> &SlotMap<SessionKey, Session> {
        &self.sessions
    }

    #[inline]
    pub fn consumers(&self) -> &SlotMap<ConsumerKey, Consumer> {
        &self.consumers
    }

    /// The sessions, by client id.
    pub fn clients(&self) -> &BTreeMap<Arc<str>, SessionKey> {
        &self.clients
    }

    /// The groups, by the name of their subscription.
    pub fn groups(&self) -> &BTreeMap<Arc<str>, ConsumerKey> {
        &self.groups
    }

    pub fn session_of(&self, client_id: &str) -> Option<&Session> {
        self.clients.get(client_id).map(|&key| &self.sessions[key])
    }

    /// Finds a stored session.
    #[inline]
    pub fn session_numbered(&self, number: u64) -> Option<SessionKey> {
        self.session_numbers.get(&number).copied()
    }

    pub fn consumer_numbered(&self, number: u64) -> Option<&Consumer> {
        self.consumer_numbers
            .get(&number)
            .map(|&key| &self.consumers[key])
    }

    pub fn consumer_key(&self, number: u64) -> Option<ConsumerKey> {
        self.consumer_numbers.get(&number).copied()
    }

    pub fn retained(&self) -> &Retained {
        &self.retained
    }

    #[inline]
    pub fn store(&self) -> Ref<'_, Store> {
        self.store.borrow()
    }

    #[inline]
    pub fn timeline(&self) -> &Timeline {
        &self.timeline
    }

    /// How many sessions have a link to the node with this id.
    pub fn count_links(&self, node: u64) -> usize {
        self.links.get(&node).copied().unwrap_or(0)
    }

    pub fn subscriptions(&self) -> usize {
        self.subscriptions
    }

    #[cfg(test)]
    pub fn wills(&self) -> &HashMap<Arc<str>, Will> {
        &self.wills
    }
}
