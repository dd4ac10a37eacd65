//! What is kept of a scenario's runs.

use serde::{Deserialize, Serialize};

use super::Outcome;
use crate::server::Program;

#[derive(Serialize, Deserialize)]
pub struct Record {
    pub scenario: String,
    pub origin: Origin,
    pub runs: usize,
    pub rows: Vec<Row>,
}

/// What was measured, and where.
#[derive(Clone, Serialize, Deserialize)]
pub struct Origin {
    pub commit: String,
    pub machine: String,
    /// The names and versions of the other programs.
    pub peers: Vec<String>,
}

/// One case.
#[derive(Serialize, Deserialize)]
pub struct Row {
    pub label: String,
    /// The median of each metric, the headline first.
    pub figures: Vec<(String, f64)>,
    /// The spread of the headline, as a percentage.
    pub spread: Option<f64>,
    /// The first case's headline, divided by this one's.
    pub ratio: Option<f64>,
    pub fault: Option<String>,
}

impl Record {
    pub fn new(outcome: &Outcome, origin: Origin) -> Self {
        let mut rows = Vec::new();
        let cases = outcome.scenario.cases.iter().zip(&outcome.runs);
        for (index, (case, runs)) in cases.enumerate() {
            let first_run = runs.figures.first().into_iter().flatten();
            let metrics: Vec<_> = first_run.map(|&(metric, _)| metric).collect();
            if metrics.is_empty() && runs.fault.is_none() {
                continue;
            }
            let figure = |&metric: &_| Some((str::to_owned(metric), trimmed(runs.median(metric))?));
            let headline = metrics.first().copied().unwrap_or_default();
            rows.push(Row {
                label: case.label.clone(),
                figures: metrics.iter().filter_map(figure).collect(),
                spread: trimmed(runs.spread(headline)),
                ratio: trimmed(outcome.runs[0].ratio_to(runs, headline)).filter(|_| index > 0),
                fault: (runs.fault.as_ref()).and_then(|it| Some(it.lines().next()?.to_owned())),
            });
        }
        let runs = outcome.runs.iter().map(|runs| runs.figures.len());
        Self {
            scenario: outcome.scenario.name.to_owned(),
            origin,
            runs: runs.max().unwrap_or(0),
            rows,
        }
    }

    /// The row of a program in its usual setup.
    pub fn row(&self, program: Program) -> Option<&Row> {
        self.rows.iter().find(|row| row.label == program.name())
    }
}

impl Row {
    pub fn headline(&self) -> Option<(&str, f64)> {
        let (metric, value) = self.figures.first()?;
        Some((metric, *value))
    }

    pub fn figure(&self, metric: &str) -> Option<f64> {
        let figure = self.figures.iter().find(|(name, _)| name == metric);
        figure.map(|&(_, value)| value)
    }

    pub fn is_of_caddis(&self) -> bool {
        self.label.starts_with(Program::Caddis.name())
    }
}

/// To four significant digits. JSON has no infinity, which a ratio to zero would be.
fn trimmed(value: Option<f64>) -> Option<f64> {
    let value = value.filter(|value| value.is_finite())?;
    format!("{value:.3e}").parse().ok()
}
