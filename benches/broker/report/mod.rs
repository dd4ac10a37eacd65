//! Results: summed up, kept in a file, and shown in a terminal, on the page and in its chart.

mod chart;
mod page;
mod record;
mod table;

use std::fs;

pub use self::record::{Origin, Record};
pub use self::table::grouped;
use self::table::rounded;
use crate::Result;
use crate::figures::{Figures, Metric, median};
use crate::scenarios::{Bound, Scenario, Target};

/// One record a line. The page, its chart and the README's table are drawn from this alone.
const RESULTS: &str = "benches/results.jsonl";

/// The runs of one case.
#[derive(Default)]
pub struct Runs {
    pub figures: Vec<Figures>,
    pub fault: Option<String>,
}

impl Runs {
    fn values(&self, metric: Metric) -> Vec<f64> {
        let figures = self.figures.iter().flatten();
        let matching = figures.filter(|(name, _)| *name == metric);
        matching.map(|&(_, value)| value).collect()
    }

    fn median(&self, metric: Metric) -> Option<f64> {
        median(self.values(metric))
    }

    /// The distance between the lowest and the highest run, as a percentage of the median.
    fn spread(&self, metric: Metric) -> Option<f64> {
        let values = Some(self.values(metric)).filter(|values| values.len() > 1)?;
        let lowest = values.iter().copied().reduce(f64::min)?;
        let highest = values.iter().copied().reduce(f64::max)?;
        Some(100.0 * (highest - lowest) / median(values)?)
    }

    /// The median of the ratios of runs that took turns, which a drift in the machine's speed
    /// touches less than it does the ratio of their medians.
    fn ratio_to(&self, other: &Self, metric: Metric) -> Option<f64> {
        let pairs = self.values(metric).into_iter().zip(other.values(metric));
        median(pairs.map(|(ours, theirs)| ours / theirs).collect())
    }
}

/// A scenario, with the runs of each of its cases. A case that was left out has none.
pub struct Outcome<'a> {
    pub scenario: &'a Scenario,
    pub runs: Vec<Runs>,
}

impl Outcome<'_> {
    /// For each target that was measured, whether it was met, and a sentence that says so.
    pub fn verdicts(&self) -> Vec<(bool, String)> {
        let mut verdicts = Vec::new();
        for target in &self.scenario.targets {
            let cases = if target.is_for_all {
                self.runs.len()
            } else {
                1
            };
            verdicts.extend((0..cases).filter_map(|case| self.verdict(target, case)));
        }
        verdicts
    }

    fn verdict(&self, target: &Target, case: usize) -> Option<(bool, String)> {
        let (runs, cases) = (&self.runs[case], &self.scenario.cases);
        let (value, relation) = match target.baseline {
            None => (runs.median(target.metric)?, String::new()),
            Some(baseline) => (
                runs.ratio_to(&self.runs[baseline], target.metric)?,
                format!(" times that of {}", cases[baseline].label),
            ),
        };
        let (is_met, side, bound) = match target.bound {
            Bound::AtLeast(bound) => (value >= bound, "least", bound),
            Bound::AtMost(bound) => (value <= bound, "most", bound),
        };
        let (name, label, metric) = (self.scenario.name, &cases[case].label, target.metric);
        let (value, bound) = (rounded(value), rounded(bound));
        let text = format!("{name}: {label}: {metric} is {value}{relation} (at {side} {bound})");
        Some((is_met, text))
    }
}

/// A record as Markdown, which reads well in a terminal too.
pub fn show(scenario: &Scenario, record: &Record) -> String {
    table::section(&[(scenario, record)])
}

/// Puts a record in the place of its scenario's last, and keeps those of all other scenarios.
pub fn save(record: Record) -> Result<()> {
    let mut records = load()?;
    records.retain(|old| old.scenario != record.scenario);
    records.push(record);
    records.sort_by(|one, other| one.scenario.cmp(&other.scenario));
    let line = |record| Ok(serde_json::to_string(record)? + "\n");
    let lines = records.iter().map(line).collect::<Result<String>>()?;
    write(RESULTS, &lines)
}

/// Draws the page's tables, its chart and the README's table from the saved records.
pub fn draw(scenarios: &[Scenario]) -> Result<()> {
    let records = load()?;
    let measured = scenarios.iter().filter_map(|scenario| {
        let record = records.iter().find(|it| it.scenario == scenario.name)?;
        Some((scenario, record))
    });
    page::draw(scenarios, &measured.collect::<Vec<_>>())
}

/// A scenario and its figures.
type Measured<'a> = (&'a Scenario, &'a Record);

fn load() -> Result<Vec<Record>> {
    let parse = |line| serde_json::from_str(line).map_err(|it| format!("{RESULTS}: {it}").into());
    read(RESULTS)?.lines().map(parse).collect()
}

fn read(path: &str) -> Result<String> {
    Ok(fs::read_to_string(path).map_err(|error| format!("{path}: {error}"))?)
}

fn write(path: &str, text: &str) -> Result<()> {
    Ok(fs::write(path, text).map_err(|error| format!("{path}: {error}"))?)
}
