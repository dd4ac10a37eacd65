//! A seeded simulation: clients, the broker's threads and power cuts take turns at random.
//!
//! `actor` is a client that keeps to the protocol, and `ledger` judges what the clients saw.

mod actor;
mod ledger;

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;

use super::for_each_seed;
use super::rig::Rig;
use crate::log::sim::Skip;
use actor::{Actor, Role};
use ledger::Ledger;

const STEPS: usize = 4000;

struct World {
    rng: Rng,
    rig: Rig,
    actors: Vec<Actor>,
    ledger: Ledger,
    /// How often each kind of step is taken, which differs from seed to seed.
    weights: [(Step, u32); 9],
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
}

/// Shows that the runs reach what they are meant to test.
#[derive(Clone, Copy, Debug, Default)]
struct Coverage {
    cuts_in_appends: u64,
    cuts_in_checkpoints: u64,
    cuts_in_recovery: u64,
    compactions: u64,
    gaps: u64,
}

fn cast(rng: &mut Rng) -> Vec<Role> {
    let mut roles = vec![Role::Publisher(1), Role::Publisher(2), Role::Drifter];
    roles.push(Role::Clerk(rng.u8(1..3)));
    let mut subscriber = |filter, is_durable: bool| Role::Subscriber {
        filter,
        qos: if is_durable { rng.u8(1..3) } else { 1 },
        is_durable,
    };
    let mut others = vec![];
    for filter in [
        "#",
        "t/#",
        "unkept/#",
        "$kv/#",
        "$replay/1/t/#",
        "$replay/1/$kv/a",
    ] {
        others.push(vec![subscriber(filter, true)]);
    }
    for filter in ["$share/queue/+/+/+", "$share/log/$replay/1/t/#"] {
        others.push([true, true, false].map(|it| subscriber(filter, it)).into());
    }
    rng.shuffle(&mut others);
    roles.extend(others.into_iter().take(rng.usize(2..6)).flatten());
    roles
}

impl World {
    fn new(seed: u64, coverage: Coverage) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut rig = Rig::stopped(seed);
        rig.config.history.max_size = rng.choice([8 << 10, 24 << 10, 1 << 20]).unwrap();
        rig.config.history.exclude = vec!["unkept/#".into()];

        let roles = cast(&mut rng).into_iter().enumerate();
        let actors = roles.map(|(index, role)| Actor::new(index, role, &mut rng));
        Self {
            actors: actors.collect(),
            weights: [
                (Step::Client, rng.u32(200..500)),
                (Step::Connection, rng.u32(100..500)),
                (Step::Writer, rng.u32(40..300)),
                (Step::Reader, rng.u32(10..100)),
                (Step::Time, rng.u32(1..20)),
                (Step::BeginCheckpoint, rng.u32(0..8)),
                (Step::Keeper, rng.u32(3..30)),
                (Step::Hangup, rng.u32(0..10)),
                (Step::Fault, rng.u32(1..4)),
            ],
            rng,
            rig,
            ledger: Ledger::default(),
            coverage,
        }
    }

    fn run(&mut self) {
        self.start();
        for _ in 0..STEPS {
            self.step();
        }
        self.restart();
        self.drain();
        self.ledger.audit(&mut self.rig);
        self.ledger.judge(&self.actors, &mut self.rig);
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
        let Self { rng, rig, .. } = self;
        let actor = rng.usize(..self.actors.len());
        match step {
            Step::Client => self.actors[actor].step(rig, rng, &mut self.ledger),
            Step::Hangup => self.actors[actor].hang_up(rig, rng),
            Step::Connection => _ = rig.step_connection(|count| rng.usize(..count)),
            Step::Writer => {
                rig.step_writer();
                self.coverage.cuts_in_appends += u64::from(rig.disk.has_crashed());
            }
            Step::Reader => _ = rig.step_reader(),
            Step::Time => {
                rig.skip(rng.u64(..150));
                rig.step_timers();
            }
            Step::BeginCheckpoint => rig.begin_checkpoint(),
            Step::Keeper => {
                let stats = rig.step_keeper().unwrap_or_default();
                self.coverage.compactions += stats.segments_rewritten;
                self.coverage.cuts_in_checkpoints += u64::from(rig.disk.has_crashed());
            }
            Step::Fault => return self.fault(),
        }
        if self.rig.disk.has_crashed() {
            self.restart();
        } else if let Some(error) = &self.rig.failure {
            panic!("the broker failed on a sound disk: {error}");
        }
    }

    fn fault(&mut self) {
        match self.rng.u8(..10) {
            0..3 => self.restart(),
            3..6 => self.rig.disk.crash_after(self.rng.u64(..20)),
            6..9 => {
                // Checkpoints are rare among the disk's changes, so this aims at one.
                self.rig.begin_checkpoint();
                while self.rig.step_writer() {}
                self.rig.disk.crash_after(self.rng.u64(..16));
                self.rig.step_keeper();
                self.coverage.cuts_in_checkpoints += u64::from(self.rig.disk.has_crashed());
                self.restart();
            }
            _ => {
                self.rig.stop();
                self.restart();
            }
        }
    }

    fn crash(&mut self) {
        match self.rng.u8(..4) {
            0 => self.rig.kill(),
            _ => self.rig.cut_power(),
        }
        self.rig.wall += self.rng.u64(..2000);
    }

    fn restart(&mut self) {
        self.crash();
        self.start();
        // Not every time, since it syncs what a second crash might otherwise lose.
        if self.rng.u8(..3) == 0 {
            self.ledger.audit(&mut self.rig);
        }
    }

    fn start(&mut self) {
        while self.rng.u8(..4) == 0 {
            self.rig.disk.crash_after(self.rng.u64(..14));
            if let Err(error) = self.rig.start() {
                assert!(self.rig.disk.has_crashed(), "it cannot start: {error}");
                self.coverage.cuts_in_recovery += 1;
            }
            self.crash();
        }
        self.rig.start().expect("it cannot start");
    }

    /// With no more faults and no new messages, lets everyone finish. No time passes, so only
    /// wake-ups move the broker.
    fn drain(&mut self) {
        loop {
            self.rig.settle();
            let mut is_busy = false;
            for actor in &mut self.actors {
                is_busy |= actor.catch_up(&mut self.rig, &mut self.rng, &mut self.ledger);
            }
            if !is_busy {
                return;
            }
        }
    }
}

#[test]
fn power_cuts_break_no_promise() {
    let mut total = Coverage::default();
    let runs = for_each_seed(24, |seed| {
        let mut world = World::new(seed, total);
        world.run();
        total = world.coverage;
    });
    println!("{runs} seeds: {total:?}");
    let Coverage {
        cuts_in_appends,
        cuts_in_checkpoints,
        cuts_in_recovery,
        compactions,
        gaps,
    } = total;
    let counts = [
        cuts_in_appends,
        cuts_in_checkpoints,
        cuts_in_recovery,
        compactions,
        gaps,
    ];
    assert!(runs < 20 || !counts.contains(&0), "{total:?}");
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
            let mut world = World::new(seed, Coverage::default());
            sabotage(&mut world.rig);
            catch_unwind(AssertUnwindSafe(|| world.run())).is_err()
        };
        assert!((0..10).any(fails), "sabotage {index} went unnoticed");
    }
}
