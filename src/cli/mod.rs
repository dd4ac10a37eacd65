//! The command line: one module a command, each with its `Args` and a `run`.

mod cert;
mod check;
mod client;
mod data;
mod import;
mod logging;
mod passwd;
mod replace;
mod serve;

use std::fmt;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// An MQTT broker on a durable log. With no command, it serves.
#[derive(Parser)]
#[command(name = "caddis", version, args_conflicts_with_subcommands = true)]
#[command(after_help = "Examples:
  caddis                                  # MQTT on localhost:1883, the dashboard on localhost:8083
  caddis pub sensor/1/temp 21.5
  caddis sub 'sensor/#' --from earliest")]
struct CommandLine {
    #[command(subcommand)]
    command: Option<TopCommand>,
    #[command(flatten)]
    serve: serve::Args,
}

#[derive(Subcommand)]
enum TopCommand {
    /// Run the broker (the default)
    #[command(after_help = "Examples:
  caddis serve --config /etc/caddis/caddis.toml
  CADDIS_HISTORY__MAX_AGE=1d caddis serve --data-dir /tmp/caddis --mqtt localhost:1884")]
    Serve(serve::Args),
    #[command(flatten)]
    Client(Box<client::ClientCommand>),
    /// Check a configuration and every file that it names
    #[command(after_help = "Example:\n  caddis check --config /etc/caddis/caddis.toml")]
    Check(serve::Args),
    /// Set a user's password, from a prompt or standard input
    #[command(after_help = "Examples:
  caddis passwd /etc/caddis/passwd ann
  caddis passwd /etc/caddis/passwd sensor-1 --generate
  caddis passwd /etc/caddis/passwd ann --delete")]
    Passwd(passwd::Args),
    /// Make a development CA, with server and client certificates, or revoke one
    #[command(after_help = "Examples:
  caddis cert --host broker.example.com --client sensor-1
  caddis cert --revoke sensor-1")]
    Cert(cert::Args),
    /// Convert a mosquitto.conf, and name what does not carry over
    Import(import::Args),
    /// Verify or back up a data folder, or detach it from its cluster
    #[command(after_help = "Examples:
  caddis data verify --data-dir caddis-data
  caddis data backup --data-dir caddis-data /mnt/backups/monday
  caddis data detach --data-dir /mnt/backups/monday")]
    Data(data::Args),
    /// Print a shell's completion script
    #[command(after_help = "Example:
  caddis completions bash > ~/.local/share/bash-completion/completions/caddis")]
    Completions { shell: clap_complete::Shell },
}

impl TopCommand {
    fn run(self) -> CliResult {
        match self {
            Self::Serve(args) => serve::run(args),
            Self::Client(command) => command.run(),
            Self::Check(args) => check::run(args),
            Self::Passwd(args) => passwd::run(args),
            Self::Cert(args) => cert::run(args),
            Self::Import(args) => import::run(args),
            Self::Data(args) => data::run(args),
            Self::Completions { shell } => print_completions(shell),
        }
    }
}

type CliResult = Result<(), CliError>;

/// Why a command failed. It is printed, and the exit status is 1. Any error converts with `?`.
#[derive(Debug)]
struct CliError(String);

impl CliError {
    fn new(message: impl fmt::Display) -> Self {
        Self(message.to_string())
    }
}

impl<E: std::error::Error> From<E> for CliError {
    fn from(error: E) -> Self {
        Self::new(error)
    }
}

/// Runs the command that the process's arguments name.
pub fn run() -> ExitCode {
    let CommandLine { command, serve } = CommandLine::parse();
    let command = command.unwrap_or(TopCommand::Serve(serve));
    let is_broker = matches!(command, TopCommand::Serve(_));
    let Err(CliError(message)) = command.run() else {
        logging::flush();
        return ExitCode::SUCCESS;
    };
    let message = format!("error: {message}");
    if is_broker {
        logging::print_fatal(&message);
    } else {
        // Other commands may wait for their reader, which can be a pager. If it has gone, the exit
        // status has to do.
        let _ = writeln!(io::stderr(), "{message}");
    }
    ExitCode::FAILURE
}

fn print_completions(shell: clap_complete::Shell) -> CliResult {
    // The script goes through a buffer, since the generator panics when a write fails.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut CommandLine::command(), "caddis", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
