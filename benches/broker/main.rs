//! Measures Caddis beside the peers that are installed. `docs/performance.md` has the method.

mod calls;
mod client;
mod figures;
mod histogram;
mod load;
#[allow(dead_code, unused_imports, reason = "the broker uses the rest")]
#[path = "../../src/mqtt/mod.rs"]
mod mqtt;
mod net;
mod packets;
mod process;
mod report;
mod scenarios;
mod server;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::builder::{PossibleValue, PossibleValuesParser};
use clap::{Parser, ValueEnum};

use crate::figures::{Figures, MIB};
use crate::process::Cores;
use crate::report::{Outcome, Runs, chart, page};
use crate::scenarios::{Case, Scenario};
use crate::server::{Program, Server};

/// Every fault here ends a run and is shown as text, so none needs a type.
type Error = Box<dyn std::error::Error + Send + Sync>;
type Result<T> = std::result::Result<T, Error>;

const WARM_UP: Duration = Duration::from_millis(300);

/// Measures Caddis beside the peers that are on PATH.
///
/// BENCH_CADDIS names another binary to measure than the one that Cargo has built.
#[derive(Parser)]
#[command(bin_name = "cargo bench --")]
struct Options {
    /// The scenarios to run [default: all but churn]
    #[arg(value_name = "SCENARIO", value_parser = scenario_names())]
    scenarios: Vec<String>,
    /// Runs of each case, of which the median is shown [default: 3, and 1 for churn]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    runs: Option<u32>,
    /// The measured time of a run that is not a fixed amount of work [default: 1.5]
    #[arg(long, value_parser = parse_seconds)]
    seconds: Option<Duration>,
    /// Runs only these programs
    #[arg(long, value_name = "PROGRAM", value_delimiter = ',')]
    only: Vec<Program>,
    /// Updates the tables in this Markdown page, or adds them to it
    #[arg(long, value_name = "FILE")]
    markdown: Option<PathBuf>,
    /// Draws the rates as an SVG chart
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Cargo passes this, except to a test run.
    #[arg(long, hide = true)]
    bench: bool,
}

fn scenario_names() -> PossibleValuesParser {
    let value = |scenario: Scenario| PossibleValue::new(scenario.name).help(scenario.about);
    scenarios::all().into_iter().map(value).into()
}

fn parse_seconds(text: &str) -> Result<Duration> {
    match text.parse()? {
        seconds @ 0.1..=86_400.0 => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("it must be between 0.1 and 86400".into()),
    }
}

fn main() -> ExitCode {
    // `cargo test --all-targets` runs benchmarks too, with arguments meant for tests.
    if !std::env::args().any(|argument| argument == "--bench") {
        return ExitCode::SUCCESS;
    }
    match run(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<()> {
    let started = Instant::now();
    process::raise_file_limit()?;
    let cores = Cores::claim()?;
    let show = |name, text: String| {
        println!("{text}");
        let Some(path) = &options.markdown else {
            return Ok(());
        };
        page::update(path, name, &text).map_err(|error| format!("{}: {error}", path.display()))
    };
    let programs = find_programs(options)?;
    show("machine", describe(&cores, &programs)?)?;

    let mut outcomes = Vec::new();
    for scenario in scenarios::all() {
        let is_named = options.scenarios.iter().any(|name| name == scenario.name);
        if is_named || (options.scenarios.is_empty() && !scenario.is_long) {
            let runs = run_scenario(&scenario, options, &programs, &cores);
            let outcome = Outcome { scenario, runs };
            show(outcome.scenario.name, outcome.markdown())?;
            outcomes.push(outcome);
        }
    }
    if let Some(path) = &options.chart {
        let written = std::fs::write(path, chart::draw(&outcomes));
        written.map_err(|error| format!("{}: {error}", path.display()))?;
    }
    conclude(&outcomes, started.elapsed())
}

/// The programs to run, with their versions.
fn find_programs(options: &Options) -> Result<Vec<(Program, String)>> {
    let mut found = Vec::new();
    for &program in Program::value_variants() {
        let is_named = options.only.contains(&program);
        if !is_named && !options.only.is_empty() {
            continue;
        }
        match program.version() {
            Some(version) => found.push((program, version)),
            None if is_named || program == Program::Caddis => {
                return Err(format!("cannot run {}", program.name()).into());
            }
            None => eprintln!("{} is not on PATH, so it is left out.", program.name()),
        }
    }
    Ok(found)
}

fn describe(cores: &Cores, programs: &[(Program, String)]) -> Result<String> {
    // Not every architecture names its processor.
    let processor = process::field("/proc/cpuinfo", "model name");
    let processor = processor.unwrap_or_else(|_| std::env::consts::ARCH.to_owned());
    let memory = process::kibibytes_field("/proc/meminfo", "MemTotal")? / MIB / 1024.0;
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let kernel = kernel.split(['-', '+', '\n']).next().unwrap_or_default();
    let version = |(program, version): &(Program, String)| format!("{} {version}", program.name());
    let versions: Vec<_> = programs.iter().map(version).collect();
    Ok(format!(
        "{} cores of {processor}, {memory:.0} GiB of memory, Linux {kernel}.\n{}.\n",
        cores.count(),
        versions.join(", "),
    ))
}

/// Cases take turns, so that a change in the machine's speed touches them alike.
fn run_scenario(
    scenario: &Scenario,
    options: &Options,
    programs: &[(Program, String)],
    cores: &Cores,
) -> Vec<Runs> {
    let time = options.seconds.unwrap_or(scenario.time);
    let mut all_runs: Vec<_> = scenario.cases.iter().map(|_| Runs::default()).collect();
    for _ in 0..options.runs.unwrap_or(if scenario.is_long { 1 } else { 3 }) {
        for (case, runs) in scenario.cases.iter().zip(&mut all_runs) {
            let is_wanted = programs.iter().any(|(program, _)| *program == case.program);
            let lacks_nats = case.setup.is_cluster && Program::Nats.executable().is_none();
            // Failing can take long, and once is enough to know.
            if !is_wanted || lacks_nats || !runs.faults.is_empty() {
                continue;
            }
            match run_case(case, time, cores) {
                Ok(figures) => runs.figures.push(figures),
                Err(fault) => {
                    eprintln!("{}: {}: {fault}\n", scenario.name, case.label);
                    runs.faults.push(fault.to_string());
                }
            }
        }
    }
    all_runs
}

fn run_case(case: &Case, time: Duration, cores: &Cores) -> Result<Figures> {
    let mut server = Server::start(case.program, &case.setup, cores)?;
    (case.run)(&mut server, time).map_err(|fault| server.explain(&fault.to_string()).into())
}

/// A missed target is reported, as it depends on the machine. A fault of Caddis is an error.
fn conclude(outcomes: &[Outcome], took: Duration) -> Result<()> {
    let (mut met, mut missed, mut failed) = (0, Vec::new(), Vec::new());
    for outcome in outcomes {
        let Scenario { name, cases, .. } = &outcome.scenario;
        for (is_met, verdict) in outcome.verdicts() {
            if is_met {
                met += 1;
            } else {
                missed.push(format!("- `{name}`: {verdict}\n"));
            }
        }
        let mut cases = cases.iter().zip(&outcome.runs);
        if cases.any(|(case, runs)| case.program == Program::Caddis && !runs.faults.is_empty()) {
            failed.push(*name);
        }
    }
    let (targets, seconds) = (met + missed.len(), took.as_secs());
    print!(
        "Met {met} of {targets} targets in {seconds} s.\n{}",
        missed.concat()
    );
    if failed.is_empty() {
        return Ok(());
    }
    Err(format!("Caddis failed in {}", failed.join(", ")).into())
}
