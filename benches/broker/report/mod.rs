//! Results as tables for a terminal or a Markdown page, and as a chart.

pub mod chart;
pub mod page;

use crate::figures::{Figures, GENERATOR_CPU, Metric, is_rate, median};
use crate::scenarios::{Bound, Scenario, Target};

/// A generator that is this busy may have held the server back.
const BUSY_GENERATOR: f64 = 0.9;

/// The runs of one case.
#[derive(Default)]
pub struct Runs {
    pub figures: Vec<Figures>,
    pub faults: Vec<String>,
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
        let values = self.values(metric);
        let lowest = values.iter().copied().reduce(f64::min)?;
        let highest = values.iter().copied().reduce(f64::max)?;
        Some(100.0 * (highest - lowest) / median(values)?)
    }
}

/// A scenario, with the runs of each of its cases. A case that was left out has none.
pub struct Outcome {
    pub scenario: Scenario,
    pub runs: Vec<Runs>,
}

impl Outcome {
    fn cases(&self) -> impl Iterator<Item = (&str, &Runs)> {
        let labels = self.scenario.cases.iter().map(|case| case.label.as_str());
        labels.zip(&self.runs)
    }

    /// The headline comes first.
    fn metrics(&self) -> Vec<Metric> {
        let mut metrics = Vec::new();
        for (metric, _) in self.runs.iter().flat_map(|runs| &runs.figures).flatten() {
            if !metrics.contains(metric) {
                metrics.push(*metric);
            }
        }
        metrics
    }

    /// A table and a list of remarks: Markdown that reads well in a terminal too.
    pub fn markdown(&self) -> String {
        let Scenario { name, about, .. } = self.scenario;
        let mut parts = vec![format!("**`{name}`**: {about}.\n")];
        parts.extend(self.table());
        let remarks = self.remarks();
        if !remarks.is_empty() {
            parts.push(remarks.iter().map(|text| format!("- {text}\n")).collect());
        }
        parts.join("\n")
    }

    fn table(&self) -> Option<String> {
        let metrics = self.metrics();
        let headline = metrics.first()?;
        let mut headings = vec![""];
        headings.extend(&metrics);
        headings.insert(2, "spread");
        let mut rows = vec![headings.into_iter().map(String::from).collect()];
        for (label, runs) in self.cases().filter(|(_, runs)| !runs.figures.is_empty()) {
            let mut row = vec![label.to_owned()];
            let cell = |metric: &Metric| runs.median(metric).map(rounded).unwrap_or_default();
            row.extend(metrics.iter().map(cell));
            let spread = runs.spread(headline).filter(|_| runs.figures.len() > 1);
            row.insert(2, spread.map(|it| format!("{it:.0}%")).unwrap_or_default());
            rows.push(row);
        }
        Some(aligned(rows))
    }

    fn remarks(&self) -> Vec<String> {
        let mut remarks: Vec<_> = self.verdicts().map(|(_, text)| text).collect();
        let is_rate = self.metrics().first().is_some_and(|&it| is_rate(it));
        for (label, runs) in self.cases() {
            if is_rate && runs.median(GENERATOR_CPU) > Some(BUSY_GENERATOR) {
                remarks.push(format!("The generator is the limit for {label}."));
            }
            for fault in &runs.faults {
                let summary = fault.lines().next().unwrap_or_default();
                remarks.push(format!("**Failed**: {label}: {summary}"));
            }
        }
        remarks
    }

    /// For each target that was measured, whether it was met, and a sentence that says so.
    pub fn verdicts(&self) -> impl Iterator<Item = (bool, String)> {
        let targets = self.scenario.targets.iter();
        targets.filter_map(|target| self.verdict(target))
    }

    fn verdict(&self, target: &Target) -> Option<(bool, String)> {
        let mut value = self.runs[0].median(target.metric)?;
        let mut relation = String::new();
        if let Some(baseline) = target.baseline {
            value /= self.runs[baseline].median(target.metric)?;
            relation = format!(" times that of {}", self.scenario.cases[baseline].label);
        }
        let (is_met, side, bound) = match target.bound {
            Bound::AtLeast(bound) => (value >= bound, "least", bound),
            Bound::AtMost(bound) => (value <= bound, "most", bound),
        };
        let verdict = if is_met { "Met" } else { "**Missed**" };
        let (metric, value, bound) = (target.metric, rounded(value), rounded(bound));
        let text = format!("{verdict}: {metric} is {value}{relation} (target: at {side} {bound}).");
        Some((is_met, text))
    }
}

/// A Markdown table whose first column is text and whose others are numbers.
fn aligned(mut rows: Vec<Vec<String>>) -> String {
    let mut rule = Vec::new();
    for column in 0..rows[0].len() {
        let lengths = rows.iter().map(|row| row[column].chars().count());
        let width = lengths.fold(3, usize::max);
        for cell in rows.iter_mut().map(|row| &mut row[column]) {
            *cell = match column {
                0 => format!("{cell:width$}"),
                _ => format!("{cell:>width$}"),
            };
        }
        rule.push(format!("{:->width$}", if column == 0 { "" } else { ":" }));
    }
    rows.insert(1, rule);
    let lines = rows.iter().map(|row| format!("| {} |\n", row.join(" | ")));
    lines.collect()
}

/// To three or four significant digits, which is more than two runs agree on.
fn rounded(value: f64) -> String {
    if value < 999.5 {
        let decimals = [9.995, 99.95].iter().filter(|&&edge| value < edge).count();
        let text = format!("{value:.decimals$}");
        // Parsing drops the trailing zeros.
        return text.parse().unwrap_or(value).to_string();
    }
    let step = match value {
        ..10_000.0 => 1.0,
        _ => 10_f64.powf(value.log10().floor() - 2.0),
    };
    match (value / step).round() * step {
        whole if whole.is_finite() => grouped(whole as u64),
        _ => "?".to_owned(),
    }
}

/// With commas between the thousands.
pub fn grouped(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}
