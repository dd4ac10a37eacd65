//! A seeded simulation: clients, the broker's threads and power cuts take turns at random.
//!
//! The wall clock steps both ways, and retention runs past durable cursors. It runs on a lone broker,
//! which is also started with wrong ACLs, and on a cluster that also has outages and a bad network.
//! `actor` is a client that keeps to the protocol, and `ledger` judges what the clients saw.

mod actor;
mod archive;
mod cast;
mod erasures;
mod estates;
mod ledger;
mod lost_tail;
mod users;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use fastrand::Rng;

use super::for_each_seed;
use super::rig::Rig;
use super::stream::{advance_all, cluster, settle_all};
use crate::auth::Identity;
use crate::broker::state::DropCause;
use crate::log::Ticket;
use crate::log::sim::Skip;
use actor::Actor;
use archive::Archive;
use cast::cast;
use ledger::Ledger;
use users::Acl;

const STEPS: usize = 4000;
const DAY_MS: i64 = 24 * 60 * 60 * 1000;
/// How wrong a wall clock can be. Any two differ by more than a downtime that is believed at once.
const CLOCK_ERRORS: [i64; 6] = [
    0,
    0,
    8 * DAY_MS,
    -8 * DAY_MS,
    3650 * DAY_MS,
    -20_000 * DAY_MS,
];

struct World {
    rng: Rng,
    /// A lone broker, or the nodes of a cluster.
    rigs: Vec<Rig>,
    actors: Vec<Actor>,
    ledger: Ledger,
    /// Half of the seeds have a bridge. The others have no holder that pins nearly everything.
    archive: Option<Archive>,
    /// How often each kind of step is taken, which differs from seed to seed.
    weights: [(Step, u32); 15],
    /// How wrong each node's wall clock is.
    clock_errors: Vec<i64>,
    /// The disk may hold narrowed rights until this run has synced this ticket.
    narrowed_until: Option<Ticket>,
    coverage: Coverage,
}

#[derive(Clone, Copy)]
enum Step {
    Client,
    Connection,
    Writer,
    Reader,
    Time,
    BeginCheckpoint,
    Keeper,
    Hangup,
    Fault,
    Engine,
    Outage,
    Timers,
    Census,
    WallClock,
    Bridge,
}

/// Shows that the runs reach what they are meant to test.
#[derive(Clone, Copy, Debug, Default)]
struct Coverage {
    cuts_in_appends: u64,
    cuts_in_checkpoints: u64,
    cuts_in_recovery: u64,
    compactions: u64,
    compressions: u64,
    gaps: u64,
    wills: u64,
    owed_past_retention: u64,
    parked: u64,
    doubts: u64,
    wrong_acls: u64,
    erased: u64,
    bridged: u64,
    cuts_in_wipes: u64,
    records: u64,
}

impl World {
    fn new(mut rigs: Vec<Rig>, seed: u64, coverage: Coverage) -> Self {
        let mut rng = Rng::with_seed(seed);
        let history_size = rng.choice([8 << 10, 24 << 10, 1 << 20]).unwrap();
        for rig in &mut rigs {
            rig.config.history.max_size = history_size;
            rig.config.history.rules =
                Vec::from_iter((seed % 2 == 1).then(|| crate::config::HistoryRule {
                    topics: vec!["t/1/#".into(), "+/2/#".into()],
                    max_size: Some(history_size / 2),
                    max_age: None,
                }));
            rig.config.history.exclude = vec!["unkept/#".into()];
            rig.config.history.max_age = Duration::from_hours(48);
            rig.identity = Identity::Certificate(users::ADMIN.into());
            rig.wall += rng.u64(..500);
        }
        let roles = cast(&mut rng).into_iter().enumerate();
        let actors = Vec::from_iter(roles.map(|(index, role)| Actor::new(index, role, &mut rng)));
        let mut ledger = Ledger::default();
        ledger.registry = users::Registry::new(&actors);
        let in_cluster = u32::from(rigs.len() > 1);
        Self {
            actors,
            archive: (seed % 4 >= 2).then(|| Archive::new(&mut rigs)),
            clock_errors: vec![0; rigs.len()],
            narrowed_until: None,
            weights: [
                (Step::Timers, rng.u32(10..100)),
                (Step::Census, rng.u32(0..6)),
                (Step::WallClock, rng.u32(0..4)),
                (Step::Client, rng.u32(200..500)),
                (Step::Connection, rng.u32(100..500)),
                (Step::Writer, rng.u32(40..300)),
                (Step::Reader, rng.u32(10..100)),
                (Step::Time, rng.u32(1..20)),
                (Step::BeginCheckpoint, rng.u32(0..8)),
                (Step::Keeper, rng.u32(3..30)),
                (Step::Bridge, rng.u32(5..100)),
                (Step::Hangup, rng.u32(0..10)),
                (Step::Fault, rng.u32(1..4)),
                (Step::Engine, rng.u32(500..1500) * in_cluster),
                (Step::Outage, rng.u32(1..5) * in_cluster),
            ],
            rng,
            rigs,
            ledger,
            coverage,
        }
    }

    fn run(&mut self) {
        let nodes = 0..self.rigs.len();
        nodes.clone().for_each(|node| self.start(node));
        for _ in 0..STEPS * nodes.len() {
            self.step();
        }
        for node in nodes {
            self.end_outage(node);
            self.restart(node);
        }
        if self.ledger.lacks_users {
            self.crash(0);
            self.start_with(0, Acl::Right);
        }
        self.drain();
        for rig in &mut self.rigs {
            let core = rig.core();
            let here = core
                .state
                .sessions()
                .keys()
                .filter(|&it| core.delivery.is_attached(it));
            let owed = here
                .map(|it| core.delivery.backlog_len(&core.view(), it))
                .chain(
                    core.state
                        .consumers()
                        .values()
                        .filter(|it| it.bridge.is_none())
                        .map(|it| it.backlog_len()),
                );
            assert_eq!(owed.sum::<u64>(), 0, "something is still owed");
            self.ledger.audit(rig);
        }
        // Nothing is two days old, so only its size can have cut history.
        let is_ample = self.rigs[0].config.history.max_size >= 1 << 20;
        assert!(!is_ample || self.ledger.floor == 1, "history has aged");
        self.ledger.judge(&self.actors, &mut self.rigs[0]);

        advance_all(&mut self.rigs, 40_000);
        self.coverage.wills += self.ledger.estates.judge(&mut self.rigs[0]);
        self.coverage.bridged += self
            .archive
            .as_mut()
            .map_or(0, |it| it.judge(&mut self.rigs));
        for rig in &mut self.rigs {
            // The first may only finish a wipe that began before the last erasure.
            (0..2).for_each(|_| rig.checkpoint());
            assert_eq!(rig.core().stats().dropped[DropCause::Damaged as usize], 0);
        }
        self.coverage.erased += self.ledger.erasures.judge(&self.rigs);
        self.coverage.records += self.ledger.registry.audit(&mut self.rigs[0]);
        let first = &self.rigs[0].history;
        assert!(self.rigs.iter().all(|rig| rig.history == *first));
        self.coverage.owed_past_retention +=
            self.actors.iter().map(|it| it.below_floor).sum::<u64>();
        let seen = self.actors.iter().flat_map(|actor| &actor.seen);
        self.coverage.gaps += seen.filter(|it| it.after_gap).count() as u64;
    }

    fn choose_step(&mut self) -> Step {
        let total: u32 = self.weights.iter().map(|(_, weight)| weight).sum();
        let mut roll = self.rng.u32(..total);
        let chosen = self.weights.iter().find(|(_, weight)| {
            let is_chosen = roll < *weight;
            roll = roll.saturating_sub(*weight);
            is_chosen
        });
        chosen.unwrap().0
    }

    fn step(&mut self) {
        let step = self.choose_step();
        let Self {
            rng, rigs, ledger, ..
        } = self;
        let (actor, node) = (rng.usize(..self.actors.len()), rng.usize(..rigs.len()));
        let rig = &mut rigs[node];
        match step {
            Step::Client => self.actors[actor].step(rigs, rng, ledger),
            Step::Hangup => self.actors[actor].hang_up(rigs, rng, ledger),
            Step::Outage => self.outage(node),
            Step::WallClock => self.step_wall_clock(node),
            _ if !rig.is_active() => {}
            Step::Bridge => match &mut self.archive {
                Some(Archive(sink)) if rng.u8(..30) == 0 => sink.cut(node, rig),
                Some(Archive(sink)) => _ = sink.step(node, rig),
                None => {}
            },
            Step::Timers => _ = rig.step_timers(),
            Step::Census => rig.take_census(),
            Step::Connection => _ = rig.step_connection(|count| rng.usize(..count)),
            Step::Writer => {
                rig.step_writer();
                self.coverage.cuts_in_appends += u64::from(rig.disk.has_crashed());
            }
            Step::Reader => _ = rig.step_reader(),
            Step::Time => {
                let ms = rng.u64(..150);
                rigs.iter_mut().for_each(|rig| rig.skip(ms));
                rigs[node].step_timers();
            }
            Step::BeginCheckpoint => rig.begin_checkpoint(),
            Step::Keeper => {
                let stats = rig.step_keeper().unwrap_or_default();
                self.coverage.compactions += stats.segments_rewritten;
                self.coverage.compressions += u64::from(rig.step_compressor());
                self.coverage.cuts_in_checkpoints += u64::from(rig.disk.has_crashed());
                if !rig.disk.has_crashed() && rng.bool() {
                    rig.step_wipe();
                    self.coverage.cuts_in_wipes += u64::from(rig.disk.has_crashed());
                }
            }
            Step::Engine => rig.step_engine_at_random(rng),
            Step::Fault => self.fault(node),
        }
        for node in 0..self.rigs.len() {
            let rig = &self.rigs[node];
            if rig.disk.has_crashed() {
                self.restart(node);
            } else if let Some(error) = rig.failure.as_ref().filter(|_| rig.is_running()) {
                panic!("the broker failed on a sound disk: {error}");
            } else if rig.is_running() {
                self.observe(node);
            }
        }
    }

    fn observe(&mut self, node: usize) {
        let core = self.rigs[node].core();
        self.ledger.floor = self.ledger.floor.max(core.journal.trimmed().end());
        self.coverage.parked += u64::from(
            core.state
                .consumers()
                .values()
                .any(|it| !it.parked.is_empty()),
        );
        (self.narrowed_until).take_if(|ticket| *ticket <= core.delivery.sync_point().ticket);
    }

    fn step_wall_clock(&mut self, node: usize) {
        let error = self.rng.choice(CLOCK_ERRORS).unwrap();
        let before = std::mem::replace(&mut self.clock_errors[node], error);
        self.rigs[node].jump_wall(error - before);
    }

    fn fault(&mut self, node: usize) {
        let rig = &mut self.rigs[node];
        match self.rng.u8(..10) {
            0..3 => {}
            3..6 => return rig.disk.crash_after(self.rng.u64(..20)),
            6..9 => {
                // Checkpoints are rare among the disk's changes, so this aims at one.
                rig.begin_checkpoint();
                while rig.step_writer() {}
                rig.disk.crash_after(self.rng.u64(..16));
                rig.step_keeper();
                self.coverage.cuts_in_checkpoints += u64::from(rig.disk.has_crashed());
                while !rig.disk.has_crashed() && rig.step_wipe() {}
                self.coverage.cuts_in_wipes += u64::from(
                    rig.disk.has_crashed() && rig.core().journal.erasures().pending() > 0,
                );
            }
            _ => rig.stop(),
        }
        self.restart(node);
    }

    /// Outages last until one is ended, and some outlast the lease and the grace.
    fn outage(&mut self, node: usize) {
        let other = (node + 1) % self.rigs.len();
        match self.rng.u8(..13) {
            0 => self.rigs[node].is_paused = true,
            1 => self.rigs[node].cut_off(true),
            2 => self.crash(node),
            3..6 => advance_all(&mut self.rigs, self.rng.u64(..50_000)),
            6 if self.rigs[other].is_running() => {
                self.crash(node);
                let [rig, other] = self.rigs.get_disjoint_mut([node, other]).unwrap();
                rig.restore_from(other, self.rng.u64(..));
                self.start(node);
            }
            7 => {
                (self.rigs[node].stream().iter()).for_each(|it| it.borrow_mut().lose_unread_tail())
            }
            _ => (0..self.rigs.len()).for_each(|node| self.end_outage(node)),
        }
    }

    fn end_outage(&mut self, node: usize) {
        let rig = &mut self.rigs[node];
        rig.is_paused = false;
        rig.seat.iter_mut().for_each(|seat| seat.is_cut_off = false);
        if !rig.is_running() {
            self.start(node);
        }
    }

    fn crash(&mut self, node: usize) {
        match self.rng.u8(..4) {
            0 => self.rigs[node].kill(),
            _ => self.rigs[node].cut_power(),
        }
        let downtime = self.rng.u64(..2000);
        self.rigs.iter_mut().for_each(|rig| rig.skip(downtime));
    }

    fn restart(&mut self, node: usize) {
        self.crash(node);
        self.start(node);
        let rig = &mut self.rigs[node];
        let is_in_touch = rig.is_active() && !rig.seat.as_ref().is_some_and(|it| it.is_cut_off);
        // Not every time, since it syncs what a second crash might otherwise lose.
        if is_in_touch && self.rng.u8(..3) == 0 {
            self.ledger.audit(rig);
        }
    }

    /// A cluster's ACL is in its stream, so only a lone broker can start with a wrong one.
    fn start(&mut self, node: usize) {
        if self.rng.u8(..6) == 0 {
            self.step_wall_clock(node);
        }
        let roll = self.rng.u8(..8);
        let is_wrong = roll < 2 && self.rigs.len() == 1;
        self.coverage.wrong_acls += u64::from(is_wrong);
        if is_wrong && roll == 0 {
            self.start_with(node, Acl::Narrowed);
            self.rigs[node].flush();
            self.crash(node);
        }
        // A missing user keeps its stored rights, and narrowed ones are rightly owed nothing.
        self.start_with(
            node,
            if is_wrong && roll == 1 && self.narrowed_until.is_none() {
                Acl::MissingUsers
            } else {
                Acl::Right
            },
        );
        self.coverage.doubts += u64::from(self.rigs[node].core().state.timeline().doubt.is_some());
    }

    fn start_with(&mut self, node: usize, acl: Acl) {
        self.rigs[node].policy = users::policy(&self.actors, acl);
        self.ledger.lacks_users = acl == Acl::MissingUsers;
        while self.rng.u8(..4) == 0 {
            let rig = &mut self.rigs[node];
            rig.disk.crash_after(self.rng.u64(..14));
            if let Err(error) = rig.start() {
                assert!(rig.disk.has_crashed(), "it cannot start: {error}");
                self.coverage.cuts_in_recovery += 1;
            }
            self.crash(node);
        }
        self.rigs[node].start().expect("it cannot start");
        if acl == Acl::Narrowed || self.narrowed_until.is_some() {
            self.narrowed_until = Some(self.rigs[node].core().journal.ticket());
        }
    }

    /// With no more faults and no new messages, lets everyone finish. No time passes until they
    /// have, so only wake-ups move the broker.
    fn drain(&mut self) {
        loop {
            settle_all(&mut self.rigs);
            let mut is_busy = false;
            for actor in &mut self.actors {
                is_busy |= actor.catch_up(&mut self.rigs, &mut self.rng, &mut self.ledger);
            }
            if !is_busy {
                return;
            }
        }
    }
}

/// Returns what the runs reached, unless they were fewer than usual.
fn simulate(usual_seeds: u64, rigs: impl Fn(u64) -> Vec<Rig>) -> Option<Coverage> {
    let mut total = Coverage::default();
    let runs = for_each_seed(usual_seeds, |seed| {
        let mut world = World::new(rigs(seed), seed, total);
        world.run();
        total = world.coverage;
    });
    println!("{runs} seeds: {total:?}");
    let cuts = [
        total.cuts_in_appends,
        total.cuts_in_checkpoints,
        total.cuts_in_recovery,
    ];
    let is_covered = !cuts.contains(&0)
        && ![
            total.compactions,
            total.compressions,
            total.gaps,
            total.wills,
            total.owed_past_retention,
            total.parked,
            total.doubts,
            total.erased,
            total.bridged,
            total.records,
        ]
        .contains(&0);
    let is_usual = runs >= usual_seeds as usize;
    assert!(is_covered || !is_usual, "{total:?}");
    is_usual.then_some(total)
}

#[test]
fn power_cuts_break_no_promise() {
    let total = simulate(20, |seed| vec![Rig::stopped(seed)]);
    assert!(total.is_none_or(|it| it.wrong_acls > 0));
}

#[test]
fn a_cluster_keeps_the_same_promises_through_outages() {
    simulate(8, |seed| cluster(3, seed));
}

#[test]
fn the_simulation_fails_when_a_sync_is_taken_out() {
    let sabotages: [fn(&mut Rig); 3] = [
        |rig| rig.skips_commit_syncs = true,
        |rig| rig.disk.skip(Some(Skip::FileSyncs)),
        |rig| rig.disk.skip(Some(Skip::FolderSyncs)),
    ];
    for (index, sabotage) in sabotages.into_iter().enumerate() {
        let fails = |seed| {
            let mut world = World::new(vec![Rig::stopped(seed)], seed, Coverage::default());
            sabotage(&mut world.rigs[0]);
            catch_unwind(AssertUnwindSafe(|| world.run())).is_err()
        };
        assert!((0..10).any(fails), "sabotage {index} went unnoticed");
    }
}
