//! A cluster's stream in memory, and the engine that ties a `Rig` to it.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::fmt::Write;
use std::rc::Rc;

use bytes::Bytes;
use fastrand::Rng;

use super::rig::Rig;
use crate::broker::order::ReplicaError;
use crate::broker::{Binding, Core, Lineage};
use crate::log::Snapshot;
use crate::log::sim::SimDisk;

pub const MAX_ENTRY_BYTES: usize = 8 << 10;
const MAX_UNCONFIRMED: usize = 3;
/// The nodes' states are compared after every so many entries.
const COMPARE_EVERY: u64 = 5;

#[derive(Default)]
pub struct Stream {
    pub entries: Vec<Bytes>,
    /// Sent, and not yet appended.
    in_transit: VecDeque<Bytes>,
    /// By sequence: the state of the first node to get that far.
    states: BTreeMap<u64, String>,
    /// All that the nodes have said outside the stream.
    gossip: Vec<Vec<u8>>,
    /// How often it has lost its tail.
    losses: u64,
    /// The highest sequence that any node has applied.
    furthest: usize,
    /// How often a node has discarded an entry that was written on another past.
    pub discarded: u64,
}

impl Stream {
    /// Its sequences are then handed out again. What is in transit still arrives.
    pub fn lose_tail(&mut self, count: usize) {
        let len = self.entries.len().saturating_sub(count);
        self.entries.truncate(len);
        self.states.retain(|&sequence, _| sequence <= len as u64);
        self.losses += 1;
    }

    /// Loses only what no node has read, and so what no client has been promised.
    pub fn lose_unread_tail(&mut self) {
        self.lose_tail(self.entries.len() - self.furthest);
    }
}

pub struct Seat {
    pub name: String,
    stream: Rc<RefCell<Stream>>,
    pub is_cut_off: bool,
    /// How much of the gossip it has heard.
    heard: usize,
    /// The process that last compared its past with the stream, and the stream's losses by then.
    compared: Option<(u64, u64)>,
    /// The entries that the node has applied, by which its own comparison is judged. A crash may
    /// have undone the last of them, and a fixture's folder leaves the first out.
    applied: BTreeMap<u64, Bytes>,
}

/// Nodes that share a stream, each with a copy of one bound folder. They have yet to be started.
pub fn cluster(size: u64, seed: u64) -> Vec<Rig> {
    let stream = Rc::default();
    let node = |index| {
        let mut rig = Rig::stopped(seed);
        rig.seat = Some(Seat {
            name: format!("node-{index}"),
            stream: Rc::clone(&stream),
            is_cut_off: false,
            heard: 0,
            compared: None,
            applied: BTreeMap::new(),
        });
        // So that a test's changes to a node's settings take effect when it starts.
        rig.config.apply_settings = true;
        rig
    };
    let mut founder = node(0);
    founder.start().unwrap();
    while founder.step_writer() {}
    let copy = |index| {
        let mut rig = node(index);
        rig.restore_from(&founder, seed * size + index);
        rig
    };
    (0..size).map(copy).collect()
}

/// Runs all that are active until none has anything to do.
pub fn settle_all(rigs: &mut [Rig]) {
    for _ in 0..100_000 {
        let active = rigs.iter_mut().filter(|rig| rig.is_active());
        if !active.fold(false, |has_run, rig| rig.settle() | has_run) {
            return;
        }
    }
    panic!("the cluster never comes to rest");
}

/// Lets time pass a second at a time.
pub fn advance_all(rigs: &mut [Rig], ms: u64) {
    for start in (0..ms).step_by(1000) {
        settle_all(rigs);
        (rigs.iter_mut()).for_each(|rig| rig.skip((ms - start).min(1000)));
    }
    settle_all(rigs);
}

pub fn join(core: &mut Core) {
    if core.binding().is_none() {
        let (stream, sequence) = (1, 0);
        core.bind(Binding { stream, sequence });
    }
    core.start_proposing(MAX_ENTRY_BYTES).unwrap();
}

impl Rig {
    pub fn stream(&self) -> Option<Rc<RefCell<Stream>>> {
        let seat = self.seat.as_ref().filter(|seat| !seat.is_cut_off)?;
        Some(seat.stream.clone())
    }

    pub fn cut_off(&mut self, is_cut_off: bool) {
        self.seat.as_mut().expect("it is a node").is_cut_off = is_cut_off;
    }

    /// Gives a stopped node a copy of another's data folder.
    pub fn restore_from(&mut self, other: &Self, seed: u64) {
        self.disk = SimDisk::new(seed);
        let snapshot = Snapshot::take(other.disk.disk()).unwrap();
        snapshot.copy(self.disk.disk(), self.wall, |_| {}).unwrap();
        self.history = other.history.clone();
        if let (Some(seat), Some(other)) = (&mut self.seat, &other.seat) {
            seat.applied = other.applied.clone();
        }
    }

    /// Compares the node's past with the stream, as the hub does after a start or a reconnection.
    /// `None` while the stream is out of reach, or too short to tell.
    fn compare_past(&mut self) -> Option<bool> {
        let stream = self.stream()?;
        let stream = stream.borrow();
        let occasion = Some((self.core().delivery.seed(), stream.losses));
        if self.seat.as_ref()?.compared == occasion {
            return Some(true);
        }
        let past = self.core().fingerprint(u64::MAX);
        let entries = stream.entries.get(..past.sequence as usize)?;
        let entry = |sequence: u64| &entries[sequence as usize - 1];
        let is_same = (past.sequences()).all(|sequence| past.matches(sequence, entry(sequence)));
        let seat = self.seat.as_mut()?;
        let mut applied = seat.applied.range(..=past.sequence);
        let is_truly_same = applied.all(|(&sequence, bytes)| bytes == entry(sequence));
        assert_eq!(is_same, is_truly_same, "it misjudges its past");
        seat.compared = occasion.filter(|_| is_same);
        Some(is_same)
    }

    pub fn is_in_step(&mut self) -> bool {
        self.compare_past() == Some(true)
    }

    /// Whether the hub would stop the node, since the stream has other entries than it applied.
    pub fn has_lost_its_past(&mut self) -> bool {
        self.compare_past() == Some(false)
    }

    /// Applies the stream until it ends, or until the node must stop.
    pub fn read_to_the_end(&mut self) -> Result<(), ReplicaError> {
        let entries = self.stream().unwrap().borrow().entries.clone();
        let applied = self.core().binding().unwrap().sequence;
        let mut unread = (1..).zip(entries).skip(applied as usize);
        unread.try_for_each(|(sequence, entry)| self.core().apply_entry(sequence, &entry).map(drop))
    }

    pub fn send_entry(&mut self) -> bool {
        let (Some(stream), core) = (self.stream(), self.core()) else {
            return false;
        };
        let is_due = core.wants_entry() && core.unconfirmed_count() < MAX_UNCONFIRMED;
        if is_due {
            stream.borrow_mut().in_transit.extend(core.next_entry());
        }
        is_due
    }

    fn send_again(&mut self) -> bool {
        let Some(stream) = self.stream() else {
            return false;
        };
        let unconfirmed = self.core().entries_to_resend();
        let has_any = !unconfirmed.is_empty();
        stream.borrow_mut().in_transit.extend(unconfirmed);
        has_any
    }

    pub fn append_entry(&mut self) -> bool {
        let Some(stream) = self.stream() else {
            return false;
        };
        let stream = &mut *stream.borrow_mut();
        let entry = stream.in_transit.pop_front();
        entry.map(|entry| stream.entries.push(entry)).is_some()
    }

    pub fn apply_entry(&mut self) -> bool {
        if !self.is_in_step() {
            return false;
        }
        let (Some(stream), core) = (self.stream(), self.core()) else {
            return false;
        };
        let stream = &mut *stream.borrow_mut();
        let sequence = core.binding().expect("it is bound").sequence + 1;
        let Some(entry) = stream.entries.get(sequence as usize - 1) else {
            return false;
        };
        let lineage = core.apply_entry(sequence, entry).unwrap();
        stream.discarded += u64::from(lineage != Lineage::Same);
        stream.furthest = stream.furthest.max(sequence as usize);
        if sequence % COMPARE_EVERY == 0 {
            let state = shared_state(core);
            let first = stream.states.entry(sequence).or_insert(state.clone());
            let differences = first.lines().zip(state.lines()).filter(|(a, b)| a != b);
            let difference = differences.into_iter().next();
            assert!(*first == state, "at entry {sequence}: {difference:#?}");
        }
        let seat = self.seat.as_mut().expect("it is a node");
        seat.applied.insert(sequence, entry.clone());
        true
    }

    /// Sends one message of gossip, or else hears one.
    fn carry_gossip(&mut self) -> bool {
        let Some(stream) = self.stream() else {
            return false;
        };
        let gossip = &mut stream.borrow_mut().gossip;
        gossip.extend(self.core().next_gossip());
        let heard = &mut self.seat.as_mut().expect("it is a node").heard;
        let next = gossip.get(*heard).inspect(|_| *heard += 1);
        next.map(|it| self.core().hear_gossip(it)).is_some()
    }

    /// One step of an engine on a sound network.
    pub fn step_engine(&mut self) -> bool {
        let has_moved =
            self.apply_entry() || self.append_entry() || self.send_entry() || self.carry_gossip();
        // A node that has been declared dead would never read its last entry back.
        has_moved || (!self.core().delivery.is_stopping() && self.send_again())
    }

    /// One step of an engine whose appends are delayed, lost, repeated and reordered. It
    /// appends even on a lost past, as a node does that has yet to notice anything.
    pub fn step_engine_at_random(&mut self, rng: &mut Rng) {
        let Some(stream) = self.stream() else { return };
        match rng.u8(..100) {
            0..25 => _ = self.send_entry(),
            25..50 => _ = self.append_entry(),
            50..95 => (0..rng.u8(1..6)).for_each(|_| _ = self.apply_entry()),
            95..97 => _ = self.send_again(),
            roll => {
                let in_transit = &mut stream.borrow_mut().in_transit;
                let entry = in_transit.pop_front();
                let copies = usize::from(roll - 97);
                in_transit.extend(entry.into_iter().cycle().take(copies));
            }
        }
    }
}

/// What must be the same on every node that has applied the same entries.
fn shared_state(core: &mut Core) -> String {
    let clocks = (core.order.node().clock(), core.journal.time());
    let (view, mut state) = (core.view(), String::new());
    let mut line = |text: std::fmt::Arguments<'_>| writeln!(state, "{text}").unwrap();
    let (head, start) = (view.head(), view.history_start());
    line(format_args!(
        "{head} {start} {:?} {clocks:?}",
        view.counters()
    ));
    line(format_args!("{:?}", core.fingerprint(u64::MAX)));
    line(format_args!(
        "{:?} {:?}",
        view.timeline().encode(),
        view.throttled()
    ));
    line(format_args!(
        "{:?} {}",
        view.review(),
        view.store().is_sweeping()
    ));
    line(format_args!("{:?}", view.next_erasure()));
    line(format_args!(
        "{:?} {}",
        view.broker_id(),
        view.count_bridge_sources()
    ));
    for (name, user) in view.users().records() {
        let (rules, flags) = (
            user.rules.id(),
            (user.is_admin, user.is_disabled, user.is_deleted),
        );
        line(format_args!(
            "{name} {:?} {rules} {:?} {flags:?}",
            user.password, user.roles
        ));
    }
    line(format_args!("{:?}", *view.users().roles().read()));
    for (id, &key) in view.clients() {
        let session = &view.sessions()[key];
        let (number, link, received) = (session.number, session.link, &session.received);
        let ends = (
            session.expiry,
            session.ends_at,
            session.left_at,
            &session.stored_rights,
        );
        line(format_args!("{id} {number} {link:?} {received:?} {ends:?}"));
        for (name, subscription) in BTreeMap::from_iter(&session.subscriptions) {
            let consumer = subscription.consumer.map(|it| view.consumers()[it].number);
            line(format_args!(
                "{name} {:?} {consumer:?}",
                subscription.options
            ));
        }
        let outbox = session.outbox.as_deref().cloned().unwrap_or_default();
        let owed = (
            outbox.backlog.len(),
            outbox.backlog.start(head),
            outbox.dropped,
        );
        let window = Vec::from_iter(outbox.window.iter().map(|it| (it.packet_id(), it.offset())));
        line(format_args!("{id} owed {owed:?} {window:?}"));
    }
    let consumers = view.consumers().values().map(|it| (it.number, it));
    for it in BTreeMap::from_iter(consumers).into_values() {
        let cursor = it.cursor.as_ref().map(|it| {
            let position = (
                it.position.offset(head),
                it.position.is_live,
                it.position.after_gap,
            );
            (
                it.is_owed,
                it.is_plain,
                it.is_placed(),
                position,
                it.last_match,
            )
        });
        line(format_args!(
            "{} {} {} {cursor:?}",
            it.name, it.version, it.turn
        ));
        let assigned = Vec::from_iter(it.assigned.iter().map(|(at, it)| (at, it.member)));
        let owed = (
            it.backlog.len(),
            it.waiting().next(),
            &it.requeued,
            &it.parked,
        );
        let standing = (it.standing.as_ref()).map(|it| (it.settings, it.failures()));
        let mut bridge = Vec::new();
        it.bridge.iter().for_each(|it| it.encode(true, &mut bridge));
        line(format_args!(
            "{} {assigned:?} {owed:?} {bridge:?} {standing:?}",
            it.name
        ));
    }
    for (id, will) in BTreeMap::from_iter(view.wills()) {
        line(format_args!("will of {id} {:?}", will.due));
    }
    let (retained, store) = (view.retained(), view.store());
    let sizes = (retained.count, retained.bytes, retained.next_expiry());
    line(format_args!(
        "retained {sizes:?} store {:?}",
        (store.revision(), store.next_deadline())
    ));
    for entry in store.entries_under("$", None) {
        line(format_args!(
            "{}",
            String::from_utf8_lossy(&entry.payload())
        ));
    }
    state
}
