//! Measures Caddis beside the peers that are installed. `docs/performance.md` has the method.

mod bystanders;
mod calls;
mod client;
mod crowd;
mod figures;
mod histogram;
mod load;
#[allow(dead_code, unused_imports, reason = "the broker uses the rest")]
#[path = "../../src/mqtt/mod.rs"]
mod mqtt;
mod net;
mod packets;
mod payloads;
mod process;
mod report;
mod scenarios;
mod server;
mod telemetry;

use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use clap::builder::{PossibleValue, PossibleValuesParser};
use clap::{Parser, ValueEnum};

use crate::figures::{Figures, MIB};
use crate::process::Cores;
use crate::report::{Origin, Outcome, Record, Runs};
use crate::scenarios::{Case, Scenario};
use crate::server::{BASELINE, Program, Server, Setup};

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
    /// The scenarios to run [default: all but the long ones]
    #[arg(value_name = "SCENARIO", value_parser = scenario_names())]
    scenarios: Vec<String>,
    /// Runs of each case, of which the median is shown [default: 1 to 5]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    runs: Option<u32>,
    /// The measured time of a run that is not a fixed amount of work [default: mostly 1]
    #[arg(long, value_parser = parse_seconds)]
    seconds: Option<Duration>,
    /// Runs only these programs
    #[arg(long, value_name = "PROGRAM", value_delimiter = ',')]
    only: Vec<Program>,
    /// Runs only the cases whose labels hold this text
    #[arg(
        long,
        value_name = "TEXT",
        default_value = "",
        hide_default_value = true
    )]
    case: String,
    /// Another build of Caddis, which `cluster` runs in turn with this one
    #[arg(long, value_name = "BINARY")]
    baseline: Option<PathBuf>,
    /// Lifts the cap on the server's memory, in the scenarios that have one
    #[arg(long)]
    no_cap: bool,
    /// Saves each scenario's figures in place of its last, and updates the manual from all that
    /// are saved
    #[arg(long, conflicts_with_all = ["case", "no_cap", "seconds"])]
    save: bool,
    /// The commit that the binary was built from [default: the one that is checked out]
    #[arg(long, value_name = "HASH")]
    commit: Option<String>,
    /// Only updates the manual from the saved figures
    #[arg(long)]
    redraw: bool,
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
    let scenarios = scenarios::all();
    // A fault in the manual or the saved figures should show before the measuring, too.
    if options.redraw || options.save {
        report::draw(&scenarios)?;
    }
    if options.redraw {
        return Ok(());
    }
    process::raise_file_limit()?;
    let cores = Cores::claim()?;
    let programs = find_programs(options)?;
    let origin = find_origin(options, &cores, &programs)?;
    println!("{}. {}\n", origin.machine, origin.peers.join(", "));

    let mut outcomes = Vec::new();
    for scenario in &scenarios {
        let is_named = options.scenarios.iter().any(|name| name == scenario.name);
        if !is_named && (scenario.is_long || !options.scenarios.is_empty()) {
            continue;
        }
        let started = Instant::now();
        let runs = run_scenario(scenario, options, &programs, &cores);
        let outcome = Outcome { scenario, runs };
        let record = Record::new(&outcome, origin.clone());
        if record.rows.is_empty() {
            continue;
        }
        let (title, seconds) = (scenario.title, started.elapsed().as_secs());
        println!(
            "## {title}, in {seconds} s\n\n{}",
            report::show(scenario, &record)
        );
        if options.save {
            report::save(record)?;
            report::draw(&scenarios)?;
        }
        outcomes.push(outcome);
    }
    conclude(&outcomes)
}

/// The programs to run, with their versions.
fn find_programs(options: &Options) -> Result<Vec<(Program, String)>> {
    if let Some(binary) = &options.baseline {
        BASELINE.get_or_init(|| binary.clone());
    }
    let mut found = Vec::new();
    for &program in Program::value_variants() {
        let is_named = options.only.contains(&program);
        if !is_named && !options.only.is_empty() {
            continue;
        }
        match program.version() {
            Some(version) => found.push((program, version)),
            None if program == Program::Baseline && options.baseline.is_none() => {}
            None if is_named || matches!(program, Program::Caddis | Program::Baseline) => {
                return Err(format!("cannot run {}", program.name()).into());
            }
            None => eprintln!("{} is not on PATH, so it is left out.", program.name()),
        }
    }
    Ok(found)
}

fn find_origin(options: &Options, cores: &Cores, programs: &[(Program, String)]) -> Result<Origin> {
    let commit = match options.commit.clone().or_else(built_commit) {
        Some(commit) => commit,
        None if options.save => return Err("--save needs --commit for this binary".into()),
        None => "unknown".to_owned(),
    };
    let peers = programs.iter().filter(|(it, _)| *it != Program::Caddis);
    let version = |(program, version): &(Program, String)| format!("{} {version}", program.name());
    Ok(Origin {
        commit,
        machine: describe_machine(cores)?,
        peers: peers.map(version).collect(),
    })
}

/// The commit that is checked out, if the binary is the one that Cargo has built from it.
fn built_commit() -> Option<String> {
    let mut git = Command::new("git");
    let output = git.args(["rev-parse", "--short", "HEAD"]).output().ok()?;
    let is_known = output.status.success() && std::env::var_os("BENCH_CADDIS").is_none();
    is_known.then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

fn describe_machine(cores: &Cores) -> Result<String> {
    // Not every architecture names its processor.
    let processor = process::field("/proc/cpuinfo", "model name");
    let processor = processor.unwrap_or_else(|_| std::env::consts::ARCH.to_owned());
    let memory = process::kibibytes_field("/proc/meminfo", "MemTotal")? / MIB / 1024.0;
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let kernel = kernel.split(['-', '+', '\n']).next().unwrap_or_default();
    let count = cores.count();
    Ok(format!(
        "{count} cores of {processor}, {memory:.0} GiB of memory, Linux {kernel}"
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
    for _ in 0..options.runs.unwrap_or(scenario.runs) {
        for (case, runs) in scenario.cases.iter().zip(&mut all_runs) {
            let is_wanted = programs.iter().any(|(program, _)| *program == case.program)
                && case.label.contains(&options.case);
            let lacks_nats = case.setup.is_cluster && Program::Nats.executable().is_none();
            // Failing can take long, and once is enough to know.
            if !is_wanted || lacks_nats || runs.fault.is_some() {
                continue;
            }
            let setup = Setup {
                memory_cap: case.setup.memory_cap.filter(|_| !options.no_cap),
                ..case.setup
            };
            match run_case(case, &setup, time, cores) {
                Ok(figures) => runs.figures.push(figures),
                Err(fault) => {
                    eprintln!("{}: {}: {fault}\n", scenario.name, case.label);
                    runs.fault = Some(fault.to_string());
                }
            }
        }
    }
    all_runs
}

fn run_case(case: &Case, setup: &Setup, time: Duration, cores: &Cores) -> Result<Figures> {
    let mut server = Server::start(case.program, setup, cores)?;
    (case.run)(&mut server, time).map_err(|fault| server.explain(&fault.to_string()).into())
}

/// A missed target is reported, as it depends on the machine. A fault of Caddis is an error.
fn conclude(outcomes: &[Outcome]) -> Result<()> {
    for (is_met, verdict) in outcomes.iter().flat_map(Outcome::verdicts) {
        println!("{} {verdict}", if is_met { "met   " } else { "MISSED" });
    }
    let has_failed = |outcome: &&Outcome| {
        let mut cases = outcome.scenario.cases.iter().zip(&outcome.runs);
        cases.any(|(case, runs)| case.program == Program::Caddis && runs.fault.is_some())
    };
    let failed = outcomes.iter().filter(has_failed);
    let failed: Vec<_> = failed.map(|outcome| outcome.scenario.name).collect();
    if failed.is_empty() {
        return Ok(());
    }
    Err(format!("Caddis failed in {}", failed.join(", ")).into())
}
