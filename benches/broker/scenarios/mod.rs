//! Every scenario: the cases that it compares, and the targets that Caddis should meet.

mod churn;
mod cluster;
mod growth;
mod history;
mod keys;
mod messages;
mod scripts;
mod stalls;

use std::time::Duration;

use crate::Result;
use crate::figures::{Figures, Metric};
use crate::report::grouped;
use crate::server::{Program, Server, Setup};

pub fn all() -> Vec<Scenario> {
    let groups = [
        messages::scenarios,
        history::scenarios,
        growth::scenarios,
        stalls::scenarios,
        keys::scenarios,
        scripts::scenarios,
        cluster::scenarios,
        churn::scenarios,
    ];
    groups.into_iter().flat_map(|group| group()).collect()
}

pub struct Scenario {
    pub name: &'static str,
    pub about: &'static str,
    /// The measured time of a run, where the load is not a fixed amount of work.
    pub time: Duration,
    /// It runs only when named, and by default once.
    pub is_long: bool,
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

    fn with(self, setup: Setup) -> Self {
        Self { setup, ..self }
    }
}

/// A bound on a figure of the first case, or on its ratio to that of the case at `baseline`.
pub struct Target {
    pub metric: Metric,
    pub baseline: Option<usize>,
    pub bound: Bound,
}

#[derive(Clone, Copy)]
pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

impl Scenario {
    fn new(name: &'static str, about: &'static str, cases: impl Into<Vec<Case>>) -> Self {
        Self {
            name,
            about,
            time: Duration::from_millis(1500),
            is_long: false,
            cases: cases.into(),
            targets: Vec::new(),
        }
    }

    /// Caddis at a size and at a tenth of it, in that order.
    fn at_two_sizes(
        name: &'static str,
        about: &'static str,
        (size, unit): (u64, &str),
        run: fn(&mut Server, u64, Duration) -> Result<Figures>,
    ) -> Self {
        let cases = [size, size / 10].map(|size| {
            Case::new(Program::Caddis, move |server, time| run(server, size, time))
                .variant(&format!("{} {unit}", grouped(size)))
        });
        Self::new(name, about, cases)
    }

    /// Bounds a figure of the first case.
    fn expect(self, metric: Metric, bound: Bound) -> Self {
        self.target(metric, bound, None)
    }

    /// Bounds the ratio of a figure of the first case to that of the case at `baseline`.
    fn expect_ratio(self, metric: Metric, bound: Bound, baseline: usize) -> Self {
        self.target(metric, bound, Some(baseline))
    }

    fn target(mut self, metric: Metric, bound: Bound, baseline: Option<usize>) -> Self {
        self.targets.push(Target {
            metric,
            baseline,
            bound,
        });
        self
    }
}

/// Where [`Scenario::at_two_sizes`] puts the smaller case.
const SMALLER: usize = 1;
/// What "about the same cost" allows when the size grows tenfold.
const ABOUT_THE_SAME: Bound = Bound::AtMost(2.0);

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}
