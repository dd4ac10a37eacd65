//! Records as Markdown tables.

use super::Measured;
use super::record::Row;
use crate::figures::{GENERATOR_CPU, is_rate};

/// A generator that is this busy may have held the server back.
const BUSY_GENERATOR: f64 = 0.9;

/// One table for scenarios that share a section, with what they do and where the figures are from.
pub fn section(measured: &[Measured]) -> String {
    let mut parts = Vec::new();
    let abouts = distinct(measured.iter().map(|(scenario, _)| scenario.about));
    if let [about] = abouts[..] {
        let names = measured.iter().map(|(it, _)| format!("`{}`", it.name));
        let names = names.collect::<Vec<_>>().join(", ");
        parts.push(format!("{about} ({names}). {}\n", provenance(measured)));
    } else {
        parts.push(provenance(measured) + "\n");
    }
    parts.push(table(measured));
    let remarks = measured.iter().flat_map(|(scenario, record)| {
        let remarks = record.rows.iter().filter_map(remark);
        remarks.map(|remark| format!("- `{}`: {remark}\n", scenario.name))
    });
    parts.extend(Some(remarks.collect::<String>()).filter(|it| !it.is_empty()));
    parts.join("\n")
}

/// Says of how many runs, and of which commit, the figures are.
pub fn provenance(measured: &[Measured]) -> String {
    let describe = |(_, record): &Measured| match record.runs {
        0 | 1 => format!("One run of commit {}", record.origin.commit),
        runs => format!("Medians of {runs} runs of commit {}", record.origin.commit),
    };
    let sources = distinct(measured.iter().map(describe));
    if let [source] = &sources[..] {
        return format!("{source}.");
    }
    let sentences = sources.iter().map(|source| {
        let members = measured.iter().filter(|it| describe(it) == *source);
        let names: Vec<_> = members.map(|(it, _)| format!("`{}`", it.name)).collect();
        format!("{source}: {}.", names.join(", "))
    });
    sentences.collect::<Vec<_>>().join("\n")
}

fn table(measured: &[Measured]) -> String {
    let rows = || measured.iter().flat_map(|(_, record)| &record.rows);
    let figures = rows().flat_map(|row| &row.figures);
    let metrics = distinct(figures.map(|(metric, _)| metric.as_str()));
    let has_titles = distinct(measured.iter().map(|(it, _)| it.title)).len() > 1;
    let has_rivals = measured.iter().all(|(scenario, _)| scenario.has_rivals);
    let has_ratios = has_rivals && rows().any(|row| row.ratio.is_some());
    let has_spreads = rows().any(|row| row.spread.is_some());

    let mut headings = vec![""; 1 + usize::from(has_titles)];
    let text_columns = headings.len();
    headings.extend(metrics.first());
    headings.extend(has_ratios.then_some("first ÷ this"));
    headings.extend(has_spreads.then_some("spread"));
    headings.extend(metrics.iter().skip(1));
    let mut lines = vec![headings.into_iter().map(String::from).collect()];
    for (scenario, record) in measured {
        let mut title = format!("{} (`{}`)", scenario.title, scenario.name);
        for row in &record.rows {
            let mut line = Vec::from_iter(has_titles.then(|| std::mem::take(&mut title)));
            line.push(row.label.clone());
            let mut cells = metrics.iter().map(|metric| cell(row.figure(metric)));
            line.extend(cells.next());
            line.extend(has_ratios.then(|| cell(row.ratio)));
            let spread = row.spread.map(|spread| format!("{spread:.0}%"));
            line.extend(has_spreads.then(|| spread.unwrap_or_default()));
            line.extend(cells);
            lines.push(line);
        }
    }
    aligned(lines, text_columns)
}

fn remark(row: &Row) -> Option<String> {
    if let Some(fault) = &row.fault {
        return Some(format!("**{} failed**: {fault}", row.label));
    }
    let is_limited = is_rate(row.headline()?.0) && row.figure(GENERATOR_CPU)? > BUSY_GENERATOR;
    is_limited.then(|| format!("The generator is the limit for {}.", row.label))
}

pub fn cell(value: Option<f64>) -> String {
    value.map(rounded).unwrap_or_default()
}

/// In the order of their first appearance.
pub fn distinct<T: PartialEq>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut found = Vec::new();
    for item in items {
        if !found.contains(&item) {
            found.push(item);
        }
    }
    found
}

/// A Markdown table whose first columns are text and whose others are numbers.
pub fn aligned(mut rows: Vec<Vec<String>>, text_columns: usize) -> String {
    let mut rule = Vec::new();
    for column in 0..rows[0].len() {
        let lengths = rows.iter().map(|row| row[column].chars().count());
        let (width, is_text) = (lengths.fold(3, usize::max), column < text_columns);
        for cell in rows.iter_mut().map(|row| &mut row[column]) {
            *cell = match is_text {
                true => format!("{cell:width$}"),
                false => format!("{cell:>width$}"),
            };
        }
        rule.push(format!("{:->width$}", if is_text { "" } else { ":" }));
    }
    rows.insert(1, rule);
    let lines = rows.iter().map(|row| format!("| {} |\n", row.join(" | ")));
    lines.collect()
}

/// To three or four significant digits, which is more than two runs agree on.
pub fn rounded(value: f64) -> String {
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
