//! The log on standard error.

use std::io::{self, IsTerminal};

use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::config::{Log, LogFormat};

pub(super) fn start(log: &Log) {
    let stream = tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_max_level(log.level)
        .with_target(false)
        // Otherwise a closed standard error would panic the thread that logged.
        .log_internal_errors(false);
    let wants_colour = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    // The NATS client's own lines repeat ours, and its traces show credentials.
    let ours = (Targets::new().with_default(log.level)).with_target("async_nats", LevelFilter::OFF);
    match log.format {
        LogFormat::Text => stream.with_ansi(wants_colour).finish().with(ours).init(),
        LogFormat::Json => stream.json().flatten_event(true).finish().with(ours).init(),
    }
}
