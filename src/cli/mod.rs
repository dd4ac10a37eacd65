//! The command line: one module a command, each with its `Args` and a `run`.

mod cert;
mod check;
mod client;
mod data;
mod import;
mod passwd;
mod serve;

use std::fmt;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// An MQTT broker on a durable log. With no command, it serves.
#[derive(Parser)]
#[command(name = "caddis", version, args_conflicts_with_subcommands = true)]
struct CommandLine {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    serve: serve::Args,
}

#[derive(Subcommand)]
enum Command {
    /// Run the broker (the default)
    Serve(serve::Args),
    #[command(flatten)]
    Client(Box<client::Command>),
    /// Check a configuration and every file that it names
    Check(serve::Args),
    /// Set a user's password, from a prompt or standard input
    Passwd(passwd::Args),
    /// Make a development CA, with server and client certificates
    Cert(cert::Args),
    /// Convert a mosquitto.conf, and name what does not carry over
    Import(import::Args),
    /// Verify or back up a data folder
    Data(data::Args),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

impl Command {
    fn run(self) -> Outcome {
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

type Outcome = Result<(), Failure>;

/// Why a command failed. It is printed, and the exit status is 1. Any error converts with `?`.
#[derive(Debug)]
struct Failure(String);

impl Failure {
    fn new(message: impl fmt::Display) -> Self {
        Self(message.to_string())
    }
}

impl<E: std::error::Error> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::new(error)
    }
}

/// Runs the command that the process's arguments name.
pub fn run() -> ExitCode {
    let CommandLine { command, serve } = CommandLine::parse();
    match command.unwrap_or(Command::Serve(serve)).run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(Failure(message)) => {
            eprintln!("error: {message}");
            ExitCode::FAILURE
        }
    }
}

fn print_completions(shell: clap_complete::Shell) -> Outcome {
    // Through a buffer, since the generator panics when a write fails.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut CommandLine::command(), "caddis", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
