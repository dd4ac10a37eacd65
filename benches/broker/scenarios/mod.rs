//! Every scenario: the cases that it compares, and the targets that Caddis should meet.

mod bridges;
mod churn;
mod cluster;
mod disk;
mod groups;
mod growth;
mod history;
mod keys;
mod live;
mod memory;
mod messages;
mod queries;
mod scripts;
mod turns;
mod users;

use std::time::Duration;

use crate::figures::{Figures, Metric};
use crate::report::grouped;
use crate::server::{Program, Server, Setup};
use crate::{Result, bystanders};

pub const BROKERS: [Program; 3] = [Program::Caddis, Program::FlashMq, Program::Mosquitto];

pub fn all() -> Vec<Scenario> {
    let groups = [
        messages::scenarios,
        groups::scenarios,
        disk::scenarios,
        history::scenarios,
        queries::scenarios,
        growth::scenarios,
        live::scenarios,
        memory::scenarios,
        turns::scenarios,
        users::scenarios,
        keys::scenarios,
        scripts::scenarios,
        bridges::scenarios,
        cluster::scenarios,
        churn::scenarios,
    ];
    groups.into_iter().flat_map(|group| group()).collect()
}

pub struct Scenario {
    /// What the command line calls it.
    pub name: &'static str,
    /// What the page calls it.
    pub title: &'static str,
    pub about: &'static str,
    /// The place on the page that it has, alone or with others.
    pub section: &'static str,
    /// How often each case runs by default.
    pub runs: u32,
    /// The measured time of a run, where the load is not a fixed amount of work.
    pub time: Duration,
    /// Whether it runs only when named.
    pub is_long: bool,
    /// Whether the cases do the same work, so that their ratios mean something.
    pub has_rivals: bool,
    pub cases: Vec<Case>,
    pub targets: Vec<Target>,
}

type Run = dyn Fn(&mut Server, Duration) -> Result<Figures>;

/// One row of a scenario's table.
pub struct Case {
    pub label: String,
    pub program: Program,
    pub setup: Setup,
    pub run: Box<Run>,
}

impl Case {
    fn new(
        program: Program,
        run: impl Fn(&mut Server, Duration) -> Result<Figures> + 'static,
    ) -> Self {
        Self {
            label: program.name().to_owned(),
            program,
            setup: Setup::USUAL,
            run: Box::new(run),
        }
    }

    fn variant(mut self, variant: &str) -> Self {
        self.label = format!("{}, {variant}", self.label);
        self
    }

    fn sized(self, size: u64, unit: &str) -> Self {
        self.variant(&format!("{} {unit}", grouped(size)))
    }

    fn with(self, setup: Setup) -> Self {
        Self { setup, ..self }
    }
}

/// A bound on a figure of the first case, or on its ratio to that of the case at `baseline`.
pub struct Target {
    pub metric: Metric,
    pub baseline: Option<usize>,
    pub bound: Bound,
    /// Whether it holds for every case.
    pub is_for_all: bool,
}

#[derive(Clone, Copy)]
pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

impl Scenario {
    fn new(
        name: &'static str,
        title: &'static str,
        about: &'static str,
        cases: impl Into<Vec<Case>>,
    ) -> Self {
        Self {
            name,
            title,
            about,
            section: name,
            runs: 5,
            time: Duration::from_secs(1),
            is_long: false,
            has_rivals: true,
            cases: cases.into(),
            targets: Vec::new(),
        }
    }

    /// Caddis at a size and at a tenth of it, in that order.
    fn at_two_sizes(
        name: &'static str,
        title: &'static str,
        about: &'static str,
        (size, unit): (u64, &str),
        run: fn(&mut Server, u64, Duration) -> Result<Figures>,
    ) -> Self {
        let cases = [size, size / 10].map(|size| {
            Case::new(Program::Caddis, move |server, time| run(server, size, time))
                .sized(size, unit)
        });
        Self {
            has_rivals: false,
            ..Self::new(name, title, about, cases).with_runs(3)
        }
    }

    /// Caddis with its memory capped, at each size of a load that must not hold bystanders up.
    fn under_watch<const N: usize>(
        name: &'static str,
        title: &'static str,
        (sizes, unit): ([usize; N], &str),
        run: fn(&mut Server, usize) -> Result<Figures>,
    ) -> Self {
        let cases = sizes.map(|size| {
            let case = Case::new(Program::Caddis, move |server, _| run(server, size));
            case.sized(size as u64, unit).with(CAPPED)
        });
        Self::new(name, title, title, cases)
            .in_section("hard-loads")
            .with_runs(1)
            .expect_of_all(bystanders::WORST, Bound::AtMost(100.0))
    }

    /// Puts its cases in one table with those of other scenarios.
    fn in_section(self, section: &'static str) -> Self {
        Self {
            section,
            has_rivals: false,
            ..self
        }
    }

    fn with_runs(self, runs: u32) -> Self {
        Self { runs, ..self }
    }

    fn and(mut self, case: Case) -> Self {
        self.cases.push(case);
        self
    }

    /// Makes it run only when named, and by default once.
    fn long(self) -> Self {
        Self {
            is_long: true,
            ..self.with_runs(1)
        }
    }

    /// Changes the setup of every case.
    fn with_each(mut self, change: impl Fn(&mut Setup)) -> Self {
        self.cases.iter_mut().for_each(|it| change(&mut it.setup));
        self
    }

    /// Bounds a figure of the first case.
    fn expect(self, metric: Metric, bound: Bound) -> Self {
        self.target(metric, bound, None, false)
    }

    /// Bounds a figure of every case.
    fn expect_of_all(self, metric: Metric, bound: Bound) -> Self {
        self.target(metric, bound, None, true)
    }

    /// Bounds the ratio of a figure of the first case to that of the case at `baseline`.
    fn expect_ratio(self, metric: Metric, bound: Bound, baseline: usize) -> Self {
        self.target(metric, bound, Some(baseline), false)
    }

    fn target(
        mut self,
        metric: Metric,
        bound: Bound,
        baseline: Option<usize>,
        is_for_all: bool,
    ) -> Self {
        self.targets.push(Target {
            metric,
            baseline,
            bound,
            is_for_all,
        });
        self
    }
}

/// A small machine's memory.
const CAPPED: Setup = Setup {
    memory_cap: Some(512),
    ..Setup::USUAL
};

/// Where [`Scenario::at_two_sizes`] puts the smaller case.
const SMALLER: usize = 1;
/// What "about the same cost" allows when the size grows tenfold.
const ABOUT_THE_SAME: Bound = Bound::AtMost(2.0);
