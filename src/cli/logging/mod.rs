//! The log on standard error, which never makes the broker wait.

mod queue;

use std::backtrace::{Backtrace, BacktraceStatus};
use std::io::{self, IsTerminal};
use std::panic::{self, PanicHookInfo};
use std::thread;

use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::config::{Log, LogFormat};
pub(super) use queue::flush;

pub(super) fn start(log: &Log) {
    queue::start();
    panic::set_hook(Box::new(report_panic));
    let stream = tracing_subscriber::fmt()
        .with_writer(|| queue::QueueWriter)
        .with_max_level(log.level)
        .with_target(false)
        // Internal errors would go straight to standard error, past the queue.
        .log_internal_errors(false);
    let wants_colour = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    // The NATS client's own lines repeat ours, and its traces show credentials.
    let ours = (Targets::new().with_default(log.level)).with_target("async_nats", LevelFilter::OFF);
    match log.format {
        LogFormat::Text => stream.with_ansi(wants_colour).finish().with(ours).init(),
        LogFormat::Json => stream.json().flatten_event(true).finish().with(ours).init(),
    }
}

/// Prints why the broker ends, after the lines before it and whatever the log's level.
pub(super) fn print_fatal(message: &str) {
    queue::start();
    queue::push_urgent(&format!("{message}\n"));
    flush();
}

/// Queues a panic's report. The standard hook would write it while the thread holds its locks.
fn report_panic(panic: &PanicHookInfo) {
    let thread = thread::current();
    let name = thread.name().unwrap_or("<unnamed>");
    let trace = Backtrace::capture();
    print_fatal(&match trace.status() {
        BacktraceStatus::Captured => format!("thread '{name}' {panic}\n{trace}"),
        _ => format!("thread '{name}' {panic}"),
    });
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::process::{Command, Stdio};

    use super::*;

    const IS_CHILD: &str = "LOGGING_TEST_CHILD";

    /// The subscriber and the hook belong to a whole process, so the test runs itself in another.
    #[test]
    fn a_panic_is_reported_and_never_waits_for_a_reader() {
        if std::env::var_os(IS_CHILD).is_some() {
            start(&Log::default());
            let text = "x".repeat(4000);
            (0..1000).for_each(|_| tracing::warn!(text));
            panic!("on purpose");
        }
        let spawn = || {
            let mut child = Command::new(std::env::current_exe().unwrap());
            child.args(["--exact", "--nocapture", thread::current().name().unwrap()]);
            child.env(IS_CHILD, "1").stdout(Stdio::null());
            child.stderr(Stdio::piped()).spawn().unwrap()
        };

        let mut unread = spawn();
        assert_eq!(unread.wait().unwrap().code(), Some(101));

        let (mut read, mut log) = (spawn(), String::new());
        let mut pipe = read.stderr.take().unwrap();
        pipe.read_to_string(&mut log).unwrap();
        assert_eq!(read.wait().unwrap().code(), Some(101));
        assert!(log.contains("panicked at") && log.contains("on purpose"));
    }
}
