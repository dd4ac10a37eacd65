//! The manual is true: its commands work, its programs are real, and its links lead somewhere.
//!
//! The pages on requests, client commands and Mosquitto's bridge are run by those areas' tests.

#[path = "../support/mod.rs"]
mod support;

#[allow(dead_code, reason = "the tests of bridges use the rest")]
#[path = "../bridges/database.rs"]
mod database;

mod commands;
mod edge;
mod fleet;
mod history;
mod home;
mod pages;

use std::fs;
use std::path::{Path, PathBuf};

/// A path from the top of the repository.
fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(name)
}

fn read(name: &str) -> String {
    fs::read_to_string(path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
}
