//! Keeps the figures in the manual up to date, and leaves its prose alone.

use super::record::Row;
use super::table::{self, aligned, cell, distinct};
use super::{Measured, chart, read, write};
use crate::Result;
use crate::figures::is_rate;
use crate::scenarios::Scenario;
use crate::server::Program::{Caddis, FlashMq, Mosquitto};

const PAGE: &str = "docs/performance.md";
const CHART: &str = "docs/performance.svg";
const README: &str = "README.md";

/// The scenarios of the page's first table and of its chart.
const SUMMARY: [&str; 12] = [
    "pairs0-256",
    "durable1-256",
    "offline",
    "pairs0-1k",
    "durable1-1k",
    "fanout0-1k",
    "pairs0",
    "durable1",
    "fanout0",
    "tls",
    "random-1k",
    "random-64k",
];
/// The scenarios of the README's table.
const HEADLINES: [&str; 6] = [
    "pairs0-256",
    "durable1-256",
    "pairs0-1k",
    "fanout0-1k",
    "pairs0",
    "random-1k",
];

pub fn draw(scenarios: &[Scenario], measured: &[Measured]) -> Result<()> {
    let pick = |names: &[&str]| -> Vec<Measured> {
        let find = |name: &&str| measured.iter().find(|(it, _)| it.name == *name).copied();
        names.iter().filter_map(find).collect()
    };
    let summary = pick(&SUMMARY);
    let introduction = format!("{}\n{}\n", rates(&summary), table::provenance(&summary));
    let mut sections = vec![
        ("summary", introduction),
        ("behind", behind(measured)),
        ("machine", machines(measured)),
    ];
    for name in distinct(scenarios.iter().map(|scenario| scenario.section)) {
        let members = measured.iter().filter(|(it, _)| it.section == name);
        let content = match &members.copied().collect::<Vec<_>>()[..] {
            [] => "This has not been measured.\n".to_owned(),
            members => table::section(members),
        };
        sections.push((name, content));
    }
    update(PAGE, &sections)?;
    update(README, &[("speed", rates(&pick(&HEADLINES)))])?;
    write(CHART, &chart::draw(&summary))
}

/// Replaces what stands between each `<!-- name -->` and its `<!-- /name -->`.
fn update(path: &str, sections: &[(&str, String)]) -> Result<()> {
    let mut page = read(path)?;
    for (name, content) in sections {
        let (start, end) = (format!("<!-- {name} -->\n"), format!("<!-- /{name} -->"));
        let place = page.find(&start).zip(page.find(&end));
        let (from, to) = place.ok_or_else(|| format!("{path} has no section {name:?}"))?;
        page.replace_range(from + start.len()..to, content);
    }
    write(path, &page)
}

fn rates(measured: &[Measured]) -> String {
    let headings = ["", "Caddis", "FlashMQ", "Mosquitto", "Caddis ÷ FlashMQ"];
    let mut lines = vec![headings.map(String::from).to_vec()];
    for (scenario, record) in measured {
        let rate = |program| cell(record.row(program).and_then(|row| Some(row.headline()?.1)));
        let mut line = vec![scenario.title.to_owned()];
        line.extend([Caddis, FlashMq, Mosquitto].map(rate));
        line.push(cell(record.row(FlashMq).and_then(|row| row.ratio)));
        lines.push(line);
    }
    aligned(lines, 1)
}

/// Every scenario in which a peer has the better headline, with the peer that leads by most.
fn behind(measured: &[Measured]) -> String {
    let headings = ["", "figure", "ahead", "Caddis", "theirs", "Caddis ÷ theirs"];
    let mut lines = vec![headings.map(String::from).to_vec()];
    for (scenario, record) in measured {
        let Some((metric, ours)) = record.row(Caddis).and_then(Row::headline) else {
            continue;
        };
        // A higher rate is better, and a lower cost.
        let lead = |ratio: f64| {
            if is_rate(metric) {
                ratio.recip()
            } else {
                ratio
            }
        };
        let peers = record.rows.iter().filter(|row| !row.is_of_caddis());
        let leads = peers.filter_map(|row| Some((lead(row.ratio?), row)));
        let best = leads.max_by(|one, other| one.0.total_cmp(&other.0));
        if let Some((_, peer)) = best.filter(|&(lead, _)| lead > 1.0) {
            let mut line = [scenario.title, metric, &peer.label]
                .map(String::from)
                .to_vec();
            line.extend([Some(ours), peer.figure(metric), peer.ratio].map(cell));
            lines.push(line);
        }
    }
    aligned(lines, 3)
}

fn machines(measured: &[Measured]) -> String {
    let origins = || measured.iter().map(|(_, record)| &record.origin);
    let machines = distinct(origins().map(|origin| origin.machine.as_str()));
    let peers = distinct(origins().flat_map(|it| &it.peers).map(String::as_str));
    format!("{}.\n{}.\n", machines.join(". Or: "), peers.join(", "))
}
