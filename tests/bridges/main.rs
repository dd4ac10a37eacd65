//! Bridges, through real sockets: to Caddis, to Mosquitto, and to stand-ins for the clouds.

#[path = "../support/mod.rs"]
mod support;

mod clouds;
mod connecting;
mod database;
mod fetching;
mod ledger;
mod mosquitto;
mod postgres;
mod proxy;
mod stand_in;
mod to_caddis;
mod webhook;

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;

/// A `[[bridge]]` called `link`.
fn bridge_to(url: &str, keys: &str) -> String {
    format!("[[bridge]]\nname = 'link'\nurl = '{url}'\n{keys}\n")
}

/// The first bridge in `bridge/list`, or null.
#[track_caller]
fn status(broker: &Broker) -> Value {
    let http = broker.http().login("ops", PASSWORD);
    http.request("bridge/list", json!({}))["bridges"][0].clone()
}

/// Waits until a field of the first bridge has this value.
#[track_caller]
fn await_status(broker: &Broker, field: &str, value: impl Into<Value>) {
    let value = value.into();
    eventually(&format!("the bridge's {field} is {value}"), || {
        (status(broker)[field] == value).then_some(())
    });
}

/// Waits until the first bridge shows an error that holds `text`, and returns all of it.
#[track_caller]
fn await_error(broker: &Broker, text: &str) -> String {
    eventually(&format!("the bridge's error says {text:?}"), || {
        let error = status(broker)["error"].as_str()?.to_owned();
        error.contains(text).then_some(error)
    })
}

/// Replaces a folder with a plain copy of another.
fn copy_folder(from: &Path, to: &Path) {
    _ = fs::remove_dir_all(to);
    let copied = Command::new("cp").arg("-a").args([from, to]).status();
    assert!(copied.unwrap().success());
}

/// Makes a CA, and certificates for the server and for the user `site`.
fn make_certificates(folder: &Path) {
    let mut command = caddis();
    command
        .args(["cert", "--client", "site", "--dir"])
        .arg(folder);
    assert!(command.output().unwrap().status.success());
}
